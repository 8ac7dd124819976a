"""The formula functions `bs` and `ns`, with the knots and extrapolation of R's splines package."""

from typing import Any

import numpy as np
from formulaic.materializers import FactorValues
from formulaic.transforms import basis_spline, stateful_transform
lazy from scipy.interpolate import BSpline

from jaxbin.array_types import FloatArray


@stateful_transform
def build_b_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
    *,
    intercept: bool = False,
    boundary_knots: Any = None,
    _state: Any = None,
) -> Any:
    """Return formulaic's B-spline basis of `x`.

    `intercept` and `boundary_knots` are R's names for `include_intercept` and the two bounds.
    formulaic supplies `_state`, which stores the knots of the training data for prediction.
    """
    x, has_intercept = np.asarray(x, float), bool(include_intercept or intercept)
    bounds = (lower_bound, upper_bound) if boundary_knots is None else sorted(boundary_knots)
    _learn_knots(_state, x, df, int(degree) + has_intercept, knots, bounds)
    interior, (lower, upper) = _get_interior_knots(_state), _state["bounds"]
    return basis_spline(x, None, interior, int(degree), has_intercept, lower, upper, extrapolation)


@stateful_transform
def build_natural_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = None,
    _state: Any = None,
) -> Any:
    """Return R's `ns` basis of `x`: cubic splines that are linear beyond the boundary knots."""
    x = np.asarray(x, float)
    bounds = (None, None) if boundary_knots is None else sorted(boundary_knots)
    _learn_knots(_state, x, df, 1 + bool(intercept), knots, bounds)
    interior, bounds = _get_interior_knots(_state), _state["bounds"]
    if set(interior) & set(bounds):
        raise ValueError("all interior knots equal a boundary knot; pass knots= or a smaller df")
    all_knots = np.sort([*bounds * 4, *interior])
    b_splines = np.eye(len(interior) + 4)[:, 0 if intercept else 1 :]
    # The natural splines are the combinations whose second derivative is zero at both bounds.
    constraints = BSpline(all_knots, b_splines, 3)(bounds, 2)
    null_space = np.linalg.qr(constraints.T, mode="complete").Q[:, 2:]
    spline, clipped = BSpline(all_knots, b_splines @ null_space, 3), x.clip(*bounds)
    basis, is_outside = spline(clipped), clipped != x
    basis[is_outside] += (x - clipped)[is_outside, None] * spline(clipped[is_outside], 1)
    return FactorValues(dict(enumerate(np.asfortranarray(basis).T, start=1)), kind="numerical")


def _learn_knots(
    state: dict[str, Any], x: FloatArray, df: int | None, min_df: int, knots: Any, bounds: Any
) -> None:
    """Fill an empty `state` with the interior `knots` and the `bounds`.

    With `df`, the knots are the quantiles of `x` at `state["knot_probabilities"]`. A bound that
    is None is the minimum or maximum of `x`. `min_df` is the basis size without knots.
    """
    if state:
        return
    if df is not None and (knots is not None or df < min_df):
        raise ValueError(f"df must be at least {min_df}, and cannot be given together with knots")
    lower, upper = (
        float(extremum(x) if bound is None else bound)
        for bound, extremum in zip(bounds, (np.min, np.max), strict=True)
    )
    probabilities = np.linspace(0, 1, 2 if df is None else int(df) - min_df + 2)[1:-1]
    if probabilities.size:
        knots = np.quantile(x[(x >= lower) & (x <= upper)], probabilities)
    interior = [] if knots is None else np.sort(np.ravel(knots).astype(float)).tolist()
    state.update(knots=interior, bounds=(lower, upper))
    state.update(knot_probabilities=probabilities, requested_bounds=tuple(bounds))


def _get_interior_knots(state: dict[str, Any]) -> list[float]:
    """Return the interior knots in `state`.

    As in R, a quantile knot that equals a bound moves by 1/8 of its distance to the nearest knot.
    """
    knots = np.array(state["knots"])
    for bound in state["bounds"] if state["knot_probabilities"].size else ():
        if 0 < (is_tied := knots == bound).sum() < knots.size:
            distances = knots[~is_tied] - bound
            knots[is_tied] += distances[np.abs(distances).argmin()] / 8
    return knots.tolist()
