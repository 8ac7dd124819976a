"""Poisson's likelihood for a binary outcome: the estimating equations of Zou's risk ratios."""

from dataclasses import dataclass

from jax import Array

from jaxbin.core.protocols import Form, Point
from jaxbin.core.special import exp
from jaxbin.families.binomial import Binomial


@dataclass(frozen=True, eq=False)
class Poisson(Binomial):
    """successes × eta - trials × exp(eta). The mean is that of the log link, but may exceed 1."""

    @property
    def has_canonical_link(self) -> bool:
        return True

    def compute_loglik_terms(self, eta: Array, *shapes: Array) -> tuple[Array, ...]:
        mean = exp(eta)
        return eta - mean, -mean

    def compute_expected_hessian(self, *term_gradients: Point) -> Form:
        return (term_gradients[1],)
