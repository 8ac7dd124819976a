"""Finite-difference derivatives of formula transforms, which use NumPy and so lack autodiff."""

from collections.abc import Callable

import numpy as np

from jaxbin.array_types import FloatArray, Mask, NumericArray

# Relative to a value's magnitude, or to the variable's standard deviation if that is smaller.
_RELATIVE_STEP = 2e-5
# A secant slope that exceeds its neighbor by this factor spans a discontinuity.
_DISCONTINUITY_RATIO = 100
# At a boundary, a secant slope that grows by this factor as the step halves is unbounded.
_SINGULARITY_RATIO = 1.05


def estimate_derivatives(
    function: Callable[[NumericArray], dict[str, NumericArray]],
    values: NumericArray,
    observed: NumericArray,
) -> dict[str, NumericArray]:
    """Differentiate `function` at `values` by three-point finite differences.

    Args:
        function: Maps a variable's values to named components, row by row.
        values: The evaluation points, shape (row_count,).
        observed: The variable's values in the data. They set the step size. Near their minimum
            and maximum the stencil is one-sided, because a spline may be undefined beyond them.

    Returns:
        Each component's derivative, shape (row_count,). It is 0 where `values` is NaN, and NaN
        where it is unbounded at a boundary.
    """
    values = values.astype(float)
    if (is_missing := np.isnan(values)).any() or np.isnan(observed.min()):
        # A term may impute a missing value, which stays missing when the variable is perturbed.
        observed = observed[~np.isnan(observed)]
        slopes = estimate_derivatives(function, np.where(is_missing, observed[0], values), observed)
        return {name: np.where(is_missing, 0.0, slope) for name, slope in slopes.items()}
    step, low, high = _compute_step_sizes(values, observed), observed.min(), observed.max()
    in_range = (values >= low) & (values <= high) & (low < high)
    # 1 for a forward stencil, -1 for a backward one and 0 for a central one.
    direction = in_range * np.select([values - step < low, values + 2 * step > high], [1, -1], 0)
    stencil = np.where(direction == 0, [[-1], [1], [2]], direction * np.array([[1], [2], [3]]))
    nodes = [values, *(values + stencil * step)]
    outputs, offsets = [function(node) for node in nodes], [node - values for node in nodes[1:]]
    with np.errstate(all="ignore"):
        return {
            name: _apply_stencil([y[name].astype(float) for y in outputs], offsets, direction != 0)
            for name in outputs[0]
        }


def _compute_step_sizes(values: FloatArray, observed: NumericArray) -> FloatArray:
    """Return the finite-difference step for each of `values`."""
    subsample = observed[:: len(observed) // 1000 + 1].astype(float)
    typical_magnitude = np.median(np.abs(subsample[subsample != 0])) if subsample.any() else 1.0
    # A variable of one sign may be log-transformed, so its steps must shrink with its values.
    min_magnitude = typical_magnitude * (1e-7 if observed.min() > 0 or observed.max() < 0 else 1e-3)
    magnitudes = np.maximum(np.abs(values), min_magnitude)
    return _RELATIVE_STEP * np.minimum(magnitudes, subsample.std() or np.inf)


def _apply_stencil(
    outputs: list[FloatArray], offsets: list[FloatArray], is_one_sided: Mask
) -> FloatArray:
    """Return the derivative from `outputs` at the evaluation point and at three `offsets` from it.

    The first two offsets give the three-point formula. The third only detects discontinuities.
    """
    (y0, y1, y2, y3), (h1, h2, h3) = outputs, offsets
    secant1, secant2, outer_secant = (y1 - y0) / h1, (y2 - y0) / h2, (y3 - y2) / (h3 - h2)
    slope = (secant1 * h2 - secant2 * h1) / (h2 - h1)
    min_secant = np.where(np.abs(secant1) < np.abs(secant2), secant1, secant2)
    is_discontinuous = np.abs(secant1 - secant2) > _DISCONTINUITY_RATIO * np.abs(min_secant)
    slope = np.where(~is_one_sided & is_discontinuous, min_secant, slope)
    # The derivative may be unbounded at a boundary, as that of sqrt is at zero.
    exceeds_rounding = np.abs((secant1 - secant2) * h1) > 1e-9 * np.abs(y2)
    is_diverging = np.abs(secant1) > _SINGULARITY_RATIO * np.abs(secant2)
    slope = np.where(is_one_sided & is_diverging & exceeds_rounding, np.nan, slope)
    both_discontinuous = np.abs(min_secant) > _DISCONTINUITY_RATIO * np.abs(outer_secant)
    return np.where(both_discontinuous, outer_secant, slope)
