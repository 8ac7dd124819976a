"""Steps in each group's own intercept, which are independent given the other parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbin.core.likelihood import differentiate_addends
from jaxbin.core.protocols import Family, bind_static
from jaxbin.execution.group_layouts import GroupLayout

TINY = 1e-300


class RowDerivatives(NamedTuple):
    """Each row's log-likelihood, and its derivatives in the linear predictor."""

    value: Any
    gradient: Any
    weight: Any  # The information: minus the second derivative, or its expectation.
    magnitude: Any  # The sum of the absolute gradients of the successes and of the failures.
    shape_gradients: tuple[Any, ...]  # For each of the link's shapes.
    shape_weights: tuple[tuple[Any, ...], ...]  # Its information with the predictor and the shapes.


def bind_row_derivatives(family: Family, information: str) -> Any:
    """Return the function from a row's predictor, response and shapes to its `RowDerivatives`.

    `information` is "observed" or "expected".
    """
    return bind_static(_differentiate_row, family, information)


def _differentiate_row(
    family: Family, information: str, eta: Any, response: Any, *shapes: Any
) -> RowDerivatives:
    total, addends = differentiate_addends(family, information, (eta, *shapes), response, None)
    magnitude = sum(abs(addend.gradient[0]) for addend in addends)
    weights, *shape_weights = (tuple(-entry for entry in row) for row in total.hessian)
    gradient, shape_gradients = total.gradient[0], total.gradient[1:]
    return RowDerivatives(
        total.value, gradient, weights[0], magnitude, shape_gradients, tuple(shape_weights)
    )


def compute_intercept_steps(gradient: Any, weight: Any, magnitude: Any) -> Any:
    """Return a safeguarded Newton step for each group, from its sums of `RowDerivatives`.

    The step approximately equates the logarithms of the score's positive and negative parts. Where
    every row is in a tail, that takes one step, and Newton's method one for each unit of distance.
    """
    xp = gradient.__array_namespace__()
    imbalance = xp.clip(abs(gradient) / (magnitude + TINY), 1e-9, 1 - 1e-15)
    log_ratio = 2 * xp.atanh(imbalance)
    length = abs(gradient) / weight * log_ratio / (2 * imbalance)
    return xp.sign(gradient) * xp.minimum(length, xp.maximum(log_ratio, 2))


def find_modes(
    family: Family,
    layout: GroupLayout,
    response: Any,
    eta: Any,
    start: Any,
    sd: Any,
    tolerance: float,
    shapes: Sequence[Any] = (),
) -> Any:
    """Return each group's u that maximizes its log-likelihood at eta + sd × u, minus u² / 2.

    `start` and `sd` have shape (groups,). An `sd` of None maximizes the log-likelihood at eta + u,
    with no prior. `tolerance` applies to the last step, in standard errors. `shapes` has
    each row's values of the link's shapes.
    """
    xp, differentiate_row = eta.__array_namespace__(), bind_row_derivatives(family, "observed")
    scale, precision = (xp.ones_like(start), 0.0) if sd is None else (sd, 1.0)

    def take_step(state: Any) -> tuple[Any, Any]:
        """Take a Newton step, within a radius and within the bracket of the mode."""
        mode, low, high, radius = state
        shifted = eta + layout.expand_groups(scale * mode)
        rows = layout.map_rows(differentiate_row, shifted, response, *shapes)
        gradient = scale * layout.sum_rows(rows.gradient) - precision * mode
        step = gradient / (abs(scale**2 * layout.sum_rows(rows.weight) + precision) + TINY)
        low, high = xp.where(gradient > 0, mode, low), xp.where(gradient < 0, mode, high)
        trial = mode + xp.clip(step, -radius, radius)
        mode = xp.where((trial < low) | (trial > high), (low + high) / 2, trial)
        radius = xp.where(xp.isinf(high - low), 2 * radius, (high - low) * 0.7)
        return (mode, low, high, radius), (step * gradient > tolerance**2).any()

    initial = start, start - np.inf, start + np.inf, 2 / xp.maximum(abs(scale), 0.1)
    return layout.repeat_step(take_step, initial)[0]
