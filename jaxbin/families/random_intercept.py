"""The row terms of a random intercept: at the quadrature nodes, and at a group's mode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbin.core.likelihood import differentiate_row
from jaxbin.core.protocols import Family, Form, Point


def differentiate_at_node(
    family: Family, eta: Array, response: Any, *shapes: Array
) -> tuple[Array, Point, Form]:
    """Return a row's log-likelihood, and its gradient and Hessian, which are zero if it is -inf."""
    value, gradient, hessian = differentiate_row(family, "observed", (eta, *shapes), response, None)
    first, *others = jax.tree.leaves((gradient, hessian))
    is_finite = jnp.isfinite(sum(others, first)) & (value > -1e100)
    return value, *jax.tree.map(lambda v: jnp.where(is_finite, v, 0.0), (gradient, hessian))


def differentiate_at_mode(
    family: Family, eta: Array, response: Any, *shapes: Array
) -> tuple[Array, Point, Array, Point]:
    """Return the score and the expected information in `eta`, each followed by its gradient."""

    def compute_information(point: Point) -> tuple[Array, Array]:
        return (-differentiate_row(family, "expected", point, response, None).hessian[0][0],) * 2

    slopes, information = jax.jacfwd(compute_information, has_aux=True)((eta, *shapes))
    _, gradient, hessian = differentiate_at_node(family, eta, response, *shapes)
    slopes = tuple(jnp.where(jnp.isfinite(slope), slope, 0.0) for slope in slopes)
    return gradient[0], hessian[0], information, slopes
