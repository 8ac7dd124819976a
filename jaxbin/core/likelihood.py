"""The log-likelihood of a block of rows, with its score and information, for any `Family`.

Autodiff differentiates one row with respect to its `Point`. The block's products then apply the
chain rule to the parameters, which are the coefficients followed by any auxiliary parameters.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbin.core.design_blocks import DesignBlock
from jaxbin.core.linalg import Triangle, concatenate_arrays, extend_triangle
from jaxbin.core.protocols import Family, Form, Point, RowBlock, bind_static, scale_response
from jaxbin.core.special import log

_MIN_LEVERAGE = 1e-30


class Curvature(NamedTuple):
    information: Triangle
    third_moment: Array  # Σ weight × |x|³ for each parameter, from which its scale follows.


class Evaluation(NamedTuple):
    """The objective at one parameter vector. The first three fields are sums over the rows."""

    loglik: Array
    score: Array
    curvature: Curvature | None
    auxiliary: Any = None  # Values that the penalty needs again if this point is accepted.


class Derivatives(NamedTuple):
    """One row's log-likelihood, and its derivatives with respect to its `Point`."""

    value: Any
    gradient: Point
    hessian: Form  # Empty if no information was requested.


class Likelihood(NamedTuple):
    """The kernel that evaluates a family's log-likelihood, without its constant terms."""

    family: Family
    information: Literal["observed", "expected"] | None = "observed"

    def __call__(self, block: RowBlock, params: Any, covariance: Any = None) -> Evaluation:
        """Evaluate `block` at `params`, of shape (parameters,).

        Given `covariance`, the inverse expected information, derivatives include Firth's penalty.
        """
        design, column_count = block.design, block.design.column_count
        point = design.matvec(params[:column_count]) + block.offset, *params[column_count:]
        point_covariance = None if covariance is None else project_covariance(design, covariance)
        row_function = bind_static(differentiate_row, *self)
        value, gradient, hessian = design.map_rows(
            row_function, point, block.response, point_covariance
        )
        curvature = _compute_curvature(design, hessian) if self.information else None
        return Evaluation(design.sum_rows(value), apply_chain_rule(design, gradient), curvature)


def apply_chain_rule(design: DesignBlock, gradient: Point) -> Any:
    """Convert per-row gradients in the `Point` to their sum's gradient, of shape (parameters,)."""
    auxiliary = (design.sum_rows(values)[None] for values in gradient[1:])
    return concatenate_arrays([design.rmatvec(gradient[0]), *auxiliary])


def sum_forms(design: DesignBlock, form: Form) -> Triangle:
    """Convert a per-row matrix over the `Point` to its sum over the parameters: Σ J' form J."""
    total = design.compute_gram(form[0][0])
    for length, form_row in enumerate(form[1:], start=2):
        total = extend_triangle(total, apply_chain_rule(design, form_row[:length]))
    return total


def project_covariance(design: DesignBlock, covariance: Any) -> Form:
    """Convert the covariance of the parameters to that of each row's `Point`."""
    split = design.column_count
    auxiliary = covariance[split:]
    cross = tuple(design.matvec(row[:split]) for row in auxiliary)
    first = design.compute_quadratic_forms(covariance[:split, :split]), *cross
    return first, *((c, *row[split:]) for c, row in zip(cross, auxiliary, strict=True))


def differentiate_fitted_row(
    family: Family, information: str, point: Point, response: Any
) -> tuple[Point, Form]:
    """Return one row's gradient and Hessian, which are zero if its predictor is not finite."""
    is_finite = jnp.isfinite(point[0])
    point = jnp.where(is_finite, point[0], 0.0), *point[1:]
    derivatives = differentiate_row(
        family, information, point, scale_response(response, is_finite), None
    )
    return derivatives.gradient, derivatives.hessian


def _compute_curvature(design: DesignBlock, hessian: Form) -> Curvature:
    form = jax.tree.map(lambda values: -values, hessian)
    auxiliary = (design.sum_rows(form[k][k])[None] for k in range(1, len(form)))
    third_moment = concatenate_arrays([design.sum_powers(abs(form[0][0]), 3), *auxiliary])
    return Curvature(sum_forms(design, form), third_moment)


def differentiate_row(
    family: Family, information: str | None, point: Point, response: Any, covariance: Form | None
) -> Derivatives:
    """Differentiate one row. `covariance` is that of `point`, and adds Firth's penalty."""
    return differentiate_addends(family, information, point, response, covariance)[0]


def differentiate_addends(
    family: Family, information: str | None, point: Point, response: Any, covariance: Form | None
) -> tuple[Derivatives, list[Derivatives]]:
    """Return `differentiate_row`, and the part of it that each field of `response` gives."""

    def compute_terms(point: Point) -> tuple[Array, ...]:
        return family.compute_loglik_terms(*point)

    def compute_leverage(point: Point) -> Array:
        hessian = family.compute_expected_hessian(*jax.jacfwd(compute_terms)(point))
        products = jax.tree.map(jnp.multiply, hessian, covariance)
        return -response.weights * sum(jax.tree.leaves(products))

    needs_hessian = information == "observed"
    terms = _differentiate(compute_terms, point, needs_hessian)
    addends = list(map(_multiply_present, response, terms, strict=True))
    if covariance is not None:
        # With the leverages constant, half the log determinant of the information has the same
        # gradient as the sum of these terms, and no greater curvature.
        leverage = compute_leverage(point)
        (penalty,) = _differentiate(lambda p: (log(compute_leverage(p)),), point, needs_hessian)
        penalty = _multiply_present(
            jnp.where(abs(leverage) > _MIN_LEVERAGE, leverage / 2, 0.0), penalty
        )
        addends.append(penalty._replace(value=jnp.zeros(())))
    total: Derivatives = jax.tree.map(lambda first, *others: sum(others, first), *addends)
    if information == "expected":
        expected = family.compute_expected_hessian(*(term.gradient for term in terms))
        total = total._replace(hessian=_multiply_present(response.weights, expected))
    return total, addends


def _differentiate(
    function: Callable[[Point], tuple[Array, ...]], point: Point, needs_hessian: bool
) -> list[Derivatives]:
    """Return the derivatives of each of the results of `function`, which is traced once."""

    def compute_gradients(point: Point) -> tuple[Any, Any]:
        gradients, values = jax.jacfwd(lambda point: (function(point),) * 2, has_aux=True)(point)
        return gradients, (values, gradients)

    if not needs_hessian:
        values, gradients = compute_gradients(point)[1]
        return [Derivatives(v, g, ()) for v, g in zip(values, gradients, strict=True)]
    hessians, (values, gradients) = jax.jacfwd(compute_gradients, has_aux=True)(point)
    return list(map(Derivatives, values, gradients, hessians, strict=True))


@jax.custom_jvp
def _multiply_present(weight: Array, terms: Any) -> Any:
    """Return `weight * terms`, or zero for a weight of zero even if a term is infinite."""
    return jax.tree.map(lambda term: jnp.where(weight != 0, weight * term, 0.0), terms)


@_multiply_present.defjvp
def _differentiate_product(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> Any:
    """Keep the one-sided derivative at a weight of zero, which `where` would lose."""
    (weight, terms), (weight_tangent, term_tangents) = primals, tangents

    def compute_tangent(term: Array, tangent: Array) -> Array:
        return weight * tangent + weight_tangent * jnp.where(jnp.isfinite(term), term, 0.0)

    return _multiply_present(weight, terms), jax.tree.map(compute_tangent, terms, term_tangents)
