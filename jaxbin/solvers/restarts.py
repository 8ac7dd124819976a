"""Restart a fit that did not converge, in rounds that each use a new preconditioner."""

import math
from itertools import chain, repeat

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.core.links import Link
from jaxbin.core.newton import TOLERANCE, IterationRecord, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.data.design import Design
from jaxbin.execution.placement import Placement
from jaxbin.families import get_family
from jaxbin.solvers.preconditioning import compute_curvature_root, has_usable_hessian, resume_fit
from jaxbin.solvers.rank import ColumnSpace
from jaxbin.solvers.separation.detection import find_separated_rows
from jaxbin.solvers.state import Problem, SolverResult

# The Newton decrements at which the first rounds stop to test for separation. Separation by a
# small margin is detectable only at the second.
FLATNESS_THRESHOLDS = (1e-6, 1e-12)
STEPS_PER_ROUND = 25
# Reset `params` to zero after this many stalled rounds; stop after more than twice as many.
_MAX_STALLED_ROUNDS = 3
_NOISY_TOLERANCE = 1e-5


def estimate_predictor_scale(design: Design) -> float:
    """Return the standard error of one average row's logit at a probability of 1/2."""
    return 2 / math.sqrt(design.response.mean_count)


def restart_solver(
    design: Design,
    link: Link,
    placement: Placement | None,
    excluded_mask: Mask,
    space: ColumnSpace,
    result: SolverResult,
    max_steps: int,
) -> tuple[SolverResult, Mask]:
    """Continue from `result` until it converges, stalls, takes `max_steps` or finds separation.

    The rows in `excluded_mask` are omitted, and `space` is the column space of the other rows.

    Returns:
        The extended result, and a mask of shape (rows,) of any newly detected separated rows.
    """
    row_data, max_iter = design.row_data.mask_rows(excluded_mask), result.step_count + max_steps
    # Move to the point with the same predictors that uses only the kept columns.
    result = result._replace(
        params=result.params - space.null_basis @ result.params[~space.kept_mask]
    )
    root = initial_root = space.whitener * estimate_predictor_scale(design)
    problem = Problem(Objective(get_family(link)), row_data, placement)
    # Whether `result` comes from iterating on these rows, so that its saturated rows are relevant.
    has_iterated, stalled_rounds = result.step_count > 0 and not excluded_mask.any(), 0
    for threshold in chain(FLATNESS_THRESHOLDS, repeat(0.0)):
        params, steps_left = result.params, max_iter - result.step_count
        if has_iterated:
            if (
                separated_mask := find_separated_rows(link, row_data, space.kept_mask, params)
            ).any():
                return result, separated_mask
            if steps_left <= 0 or stalled_rounds > 2 * _MAX_STALLED_ROUNDS:
                break
        if stalled_rounds == _MAX_STALLED_ROUNDS:  # The curvature at `params` may have underflowed.
            params, root, stalled_rounds = 0 * params, initial_root, stalled_rounds + 1
        flatness = threshold * min(design.response.mean_count, 1)
        round_steps, tolerance = min(steps_left, STEPS_PER_ROUND), _choose_tolerance(result)
        resumed = resume_fit(problem, params, root, flatness, round_steps, tolerance=tolerance)
        stopped_early = resumed.termination != TerminationReason.MAX_ITER and not threshold
        stalled_rounds += stopped_early or not has_usable_hessian(resumed)
        result, has_iterated = result.continue_with(resumed), True
        if result.termination == TerminationReason.CONVERGED:
            break
        root = compute_curvature_root(link, row_data, space.kept_mask, result, fallback=root)
    return result, np.zeros_like(excluded_mask)


def _choose_tolerance(result: SolverResult) -> float:
    """Return a looser tolerance if the recent steps of `result` are rounding noise.

    Far in a heavy tail, the predictor's rounding can keep `scaled_step_norm` above `TOLERANCE`.
    """
    step_norms = IterationRecord(*result.log[-STEPS_PER_ROUND:].T).scaled_step_norm
    is_noisy = np.count_nonzero((step_norms > 0) & (step_norms < _NOISY_TOLERANCE)) > 3
    return _NOISY_TOLERANCE if is_noisy else TOLERANCE
