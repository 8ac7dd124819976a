"""Refit a model with some parameters fixed, for hypothesis tests and profile likelihoods."""

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.newton import TOLERANCE, TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.solvers.driver import maximize
from jaxbin.solvers.preconditioning import resume_fit
from jaxbin.solvers.single_fit import search_maxima, solve_model
from jaxbin.solvers.solution import Solution
from jaxbin.solvers.state import InitialState, Problem, SolverResult

_WARM_START_MAX_ITER = 30


def solve_restricted(
    design: Design, options: Options, full: Solution, fixed: FloatArray, exact: bool = False
) -> Solution:
    """Maximize the likelihood subject to `fixed`. Any penalty is that of the unrestricted model.

    Args:
        full: The unrestricted solution, which provides a warm start where possible.
        fixed: The fixed values, of shape (parameters,), with NaN for the free parameters.
        exact: Whether to converge fully. Otherwise only the log-likelihood is sure to be accurate.
    """
    fixed_mask, options = ~np.isnan(fixed), options._replace(firth=full.firth)
    if design.stream or design.grouping:  # Their solvers choose their own starting values.
        return solve_model(design, options._replace(start=None, fixed=fixed))
    separation, row_data = full.separation, design.row_data
    # A column that was aliased may be needed again, except that Firth's penalty excludes it.
    can_warm_start = full.firth or bool(fixed_mask[~full.estimated_mask].all())
    if separation is not None:  # The separation persists unless a diverging parameter is fixed.
        can_warm_start &= not separation.directions[fixed_mask[: full.kept_mask.size]].any()
        row_data = row_data.mask_rows(separation.row_mask)
    if can_warm_start and full.boundary is None:
        trials = max(sum(design.response.totals), 1)
        # The last step leaves a log-likelihood error of trials × scaled_step_norm³ or, under
        # Firth's penalty, trials × scaled_step_norm².
        loose_tolerance = 1e-3 / trials**0.5 if full.firth else 3e-3 / trials ** (1 / 3)
        tolerance = TOLERANCE if exact else max(loose_tolerance, TOLERANCE)
        objective = options.build_objective(design.x.column_count, design.constant)
        problem = Problem(objective, row_data, options.devices.create_placement())
        result = _refit_from_warm_start(problem, full, fixed, tolerance)
        if result.termination == TerminationReason.CONVERGED:
            solution = Solution.from_result(result, full.kept_mask, full.aliases, full.firth)
            solution = solution.add_separation(separation, full.separated_loglik)
            return search_maxima(design, options._replace(fixed=fixed), problem.placement, solution)
    return solve_model(design, options._replace(start=None, fixed=fixed))


def _refit_from_warm_start(
    problem: Problem, full: Solution, fixed: FloatArray, tolerance: float
) -> SolverResult:
    """Maximize `problem` subject to `fixed`, with starting values derived from `full`.

    They maximize the quadratic approximation of the log-likelihood at `full`, subject to `fixed`.
    """
    # `root` is None, or a matrix square root of an ill-conditioned inverse information.
    estimated_mask, root = full.inverse.diagonal() > 0, full.root
    fixed_mask = estimated_mask & ~np.isnan(fixed)
    shift, start = (fixed - full.params)[fixed_mask], np.where(np.isnan(fixed), full.params, fixed)
    if root is not None:
        std_errors = np.linalg.norm(root[fixed_mask], axis=1)
        step = root @ np.linalg.lstsq(root[fixed_mask] / std_errors[:, None], shift / std_errors)[0]
        start += np.where(fixed_mask, 0, step)
        return resume_fit(problem, start, root, 0.0, _WARM_START_MAX_ITER, fixed_mask, tolerance)
    fixed_rows = full.inverse[fixed_mask]
    slopes = np.linalg.solve(fixed_rows[:, fixed_mask], fixed_rows) * ~fixed_mask
    inverse = (full.inverse - fixed_rows.T @ slopes) * np.outer(~fixed_mask, ~fixed_mask)
    start += shift @ slopes
    initial = InitialState(
        start, estimated_mask, inverse, fixed_mask=fixed_mask, tolerance=tolerance
    )
    return maximize(problem, initial, 0.0, _WARM_START_MAX_ITER)
