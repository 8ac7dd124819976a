"""Likelihoods, one in each module. `core.protocols.Family` is their interface."""

from jaxbin.core.links import LINEAR, POISSON, Link
from jaxbin.core.protocols import Family
from jaxbin.families.binomial import Binomial
from jaxbin.families.least_squares import LeastSquares
from jaxbin.families.poisson import Poisson


def get_family(link: Link) -> Family:
    """Return the family of a model with this link."""
    if link == LINEAR:
        return LeastSquares()
    return Poisson(link) if link == POISSON else Binomial(link)
