"""Weighted least squares, as a normal likelihood with unit variance and the identity link."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from jaxbin.core.protocols import Family, Form, Point


class WeightedOutcomes(NamedTuple):
    weights: Any
    weighted_outcomes: Any  # Each row's weight times its outcome.


@dataclass(frozen=True)
class LeastSquares(Family):
    """-weight × (outcome - eta)² / 2, without the constant term in the squared outcome."""

    has_canonical_link = is_quadratic = True

    def compute_loglik_terms(self, eta: Array, *auxiliary: Array) -> tuple[Array, ...]:
        return -(eta**2) / 2, eta

    def compute_expected_hessian(self, *term_gradients: Point) -> Form:
        (mean_derivative,) = term_gradients[1]
        return ((-(mean_derivative**2),),)

    def predict_mean(self, eta: Array, *auxiliary: Array) -> Array:
        return eta
