"""Profile-likelihood intervals, which invert the likelihood-ratio test of each parameter."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError
from jaxbin.fitted.model import Model
from jaxbin.inference.wald import compute_critical_value
from jaxbin.solvers.convergence_checks import NoMaximumError
from jaxbin.solvers.restricted_fit import solve_restricted

_MAX_ITERATIONS, _MAX_FAILED_FITS = 80, 4
_MAX_STANDARD_ERRORS = 1e6  # A limit that is farther from the estimate is reported as infinite.

type Profile = Callable[[IndexArray, FloatArray], FloatArray]


def compute_profile_limits(
    model: Model, options: Options, dispersion: float, level: float, selected: Mask | None
) -> FloatArray:
    """Compute the confidence limits of the `selected` parameters, or of all if that is None.

    Returns:
        The lower and upper limits, of shape (2, parameters). They are NaN for a parameter that is
        aliased or not selected, or if the refits fail. Under separation, an infinite estimate has
        one finite limit, and an estimate of undetermined sign has none.
    """
    solution, target = (
        model.require_solution(),
        compute_critical_value(level) * math.sqrt(dispersion),
    )
    model.require_unchanged()
    x = (model.design.stream.pilot if model.design.stream else model.design).x
    limits, maximum = np.full((2, solution.params.size), np.nan), solution.loglik + solution.penalty
    aliased = ~solution.estimated_mask
    if solution.shares_coding and solution.aliases is not None:
        aliased[: solution.kept_mask.size] |= solution.aliases.any(axis=1)

    def compute_statistics(j: int, _: IndexArray, values: FloatArray) -> FloatArray:
        fixed = np.where(solution.estimated_mask, np.nan, solution.params)
        (fixed[j],) = values
        try:
            objective = solve_restricted(model.design, options, solution, fixed).objective
        except ConvergenceError as error:
            objective = error.flat_objective if isinstance(error, NoMaximumError) else math.nan
        return np.array([2 * (maximum - objective)])

    if math.isnan(target):
        return limits
    for j in np.flatnonzero(~aliased if selected is None else selected & ~aliased).tolist():
        scale = math.sqrt(solution.inverse[j, j])
        if math.isinf(estimate := solution.estimates[j]):
            scale = 1 / np.abs(x.get_column(j), dtype=float).max()
        arrays = np.array([[estimate], [scale], [target]])
        limits[:, [j]] = find_limits(partial(compute_statistics, j), *arrays)
    return limits


def find_limits(
    compute_statistics: Profile, estimates: FloatArray, scales: FloatArray, targets: FloatArray
) -> FloatArray:
    """Return the lower and upper limits of one parameter in several models, shape (2, models).

    Args:
        compute_statistics: Gives the likelihood-ratio statistics of some models, by index, with
            the parameter fixed at a value for each.
        estimates: ±inf has one finite limit, and NaN has none.
        scales: The standard errors or, for an infinite estimate, the size of a first step.
        targets: The square roots of the critical values.
    """
    limits, is_finite = np.outer([-np.inf, np.inf], np.ones(estimates.size)), np.isfinite(estimates)
    for side, sign in enumerate((-1, 1)):
        models = np.flatnonzero(is_finite | (estimates * sign < 0))
        origins, steps = np.where(is_finite, estimates, 0)[models], sign * scales[models]

        def compute_roots(indices: IndexArray, t: FloatArray) -> FloatArray:
            statistics = compute_statistics(models[indices], origins[indices] + steps[indices] * t)  # noqa: B023
            return np.sqrt(np.maximum(statistics, 0))

        limits[side, models] = origins + steps * _solve_secant(
            compute_roots, targets[models], is_finite[models]
        )
    return limits


def _solve_secant(profile: Profile, targets: FloatArray, starts_at_zero: Mask) -> FloatArray:
    """Solve `profile(t) = targets` for increasing profiles, by a safeguarded secant method.

    Where `starts_at_zero`, `profile(0)` is 0 and its slope is about 1. NaN counts as too high.
    """
    # Each evaluation is a refit. This takes 2 to 3, against 4 to 5 for SciPy's `brentq` or
    # `find_root`, which need a bracket first and stop at the NaN of a failed refit.
    roots = np.full(targets.size, np.nan)
    active: Any = np.arange(targets.size)
    low, high = np.where(starts_at_zero, 0, -np.inf), np.full(targets.size, np.inf)
    t, last_t = np.where(starts_at_zero, targets, 0), np.where(starts_at_zero, 0, np.nan)
    last_error, failed_fits = last_t - targets, np.zeros(targets.size)
    for _ in range(_MAX_ITERATIONS):
        if not active.size:
            break
        error = profile(active, t) - targets[active]
        with np.errstate(all="ignore"):
            failed_fits = failed_fits + np.isnan(error)
            low, high = np.where(error < 0, (t, high), (low, t))
            secant = t - error * (t - last_t) / np.where(
                error == last_error, np.nan, error - last_error
            )
            # The error of a secant step is proportional to the product of the last two errors.
            is_solved = (
                (abs(error) < 1e-4)
                & (abs(error * last_error) < 2e-7)
                & (low <= secant)
                & (secant <= high)
            )
            is_bracketed, max_step = high - low < 1e-10 * (1 + abs(t)), 2 * (abs(t) + 1)
            next_t = np.where(
                high - low < np.inf, (low + high) / 2, t + np.where(error < 0, max_step, -max_step)
            )
            next_t = np.where(np.isnan(error) & (low > -np.inf), low + (t - low) / 8, next_t)
            next_t = np.where(
                (low < secant) & (secant < high) & (abs(secant - t) <= max_step), secant, next_t
            )
            endings = [
                failed_fits > _MAX_FAILED_FITS,
                is_solved,
                is_bracketed,
                abs(next_t) > _MAX_STANDARD_ERRORS,
            ]
            values = [np.nan, secant, t + 0 * (error + last_error), next_t * np.inf]
        is_done = np.any(endings, axis=0)
        roots[active[is_done]] = np.select(endings, values)[is_done]
        state = active, low, high, next_t, t, error, failed_fits
        active, low, high, t, last_t, last_error, failed_fits = (v[~is_done] for v in state)
    return roots
