"""The recovery sequence, for a fit whose first Newton run does not converge.

A converged run proves that the design has full rank and is not separated, so nothing is checked in
advance. Otherwise these steps follow in order:

1. Reject values of X that are not finite (`require_column_space`).
2. Drop aliased columns, found by a QR factorization (`require_column_space`).
3. Resume in well-conditioned coordinates (`restarts`, `preconditioning`). A penalized likelihood
   has a maximum, so its recovery ends here (`recover_penalized`).
4. Between restarts, test the saturated rows for separation. Remove any that are separated, and
   return to step 2 for the remaining rows (`recover_unpenalized`).
5. Raise `NoMaximumError` with the cause if there is still no maximum (`convergence_checks`).

`remove_separated_levels` is a fast path that is tried before the first run on a sparse design.
"""

import numpy as np

from jaxbin.core.links import Link
from jaxbin.core.newton import TerminationReason
from jaxbin.core.penalties import Penalty, RidgePenalty
from jaxbin.data.design import Design
from jaxbin.errors import InputError
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData
from jaxbin.solvers.convergence_checks import NoMaximumError, require_converged, require_maximum
from jaxbin.solvers.driver import maximize
from jaxbin.solvers.preconditioning import resume_fit
from jaxbin.solvers.rank import ColumnSpace, compute_column_space
from jaxbin.solvers.restarts import estimate_predictor_scale, restart_solver
from jaxbin.solvers.separation.detection import (
    Separation,
    compute_margins,
    compute_separated_loglik,
    find_null_directions,
    find_separating_columns,
)
from jaxbin.solvers.solution import EMPTY_LOG, Solution
from jaxbin.solvers.state import InitialState, Problem, SolverResult


def recover_unpenalized(
    design: Design, link: Link, placement: Placement | None, result: SolverResult, max_iter: int
) -> Solution:
    """Continue from the unconverged `result` to the maximum or, under separation, to its limit."""
    row_data = design.row_data
    full_space = remaining_space = require_column_space(design)
    separated_mask, max_steps = np.zeros(row_data.row_count, bool), max_iter - result.step_count
    while True:
        result, detected_mask = restart_solver(
            design, link, placement, separated_mask, remaining_space, result, max_steps
        )
        if not detected_mask.any():
            break
        # The limit is the fit to the remaining rows, which may themselves be separated.
        separated_mask, max_steps = separated_mask | detected_mask, max_iter
        diverging_params = result.params
        remaining_space = compute_column_space(row_data.x, row_data.present_mask & ~separated_mask)
    remaining_rows = row_data.mask_rows(separated_mask)
    require_maximum(design, link, remaining_rows, remaining_space, result, max_iter)

    solution = Solution.from_result(result, full_space.kept_mask, full_space.aliases)
    if not separated_mask.any():
        return solution
    directions = find_null_directions(full_space.kept_mask, remaining_space)
    hint = diverging_params[full_space.kept_mask & ~remaining_space.kept_mask]
    separation = Separation.from_directions(row_data, separated_mask, directions, hint)
    return _add_separated_rows(solution, separation, link, row_data)


def recover_penalized(
    design: Design, link: Link, problem: Problem, initial: InitialState, max_iter: int
) -> Solution:
    """Refit from `initial` without the aliased columns, in well-conditioned coordinates."""
    penalty = problem.objective.penalty
    if isinstance(penalty, RidgePenalty) and design.constant and 0 in design.response.totals:
        return _solve_constant_outcome(design, link, penalty, design.constant.column)
    space = require_column_space(design, penalty)
    coef = initial.params - space.null_basis @ initial.params[~space.kept_mask]
    root = space.whitener * estimate_predictor_scale(design)
    result = resume_fit(problem, coef, root, 0.0, max_iter, fixed_mask=initial.fixed_mask)
    if link.has_boundary and result.termination != TerminationReason.CONVERGED:
        raise NoMaximumError(
            f"Under link {link.name!r} the maximum probably gives some rows a probability of 0 or "
            "1, which firth and ridge do not support. Omit the penalty, or use another link.",
            result.log,
        )
    require_converged(result, max_iter)
    return Solution.from_result(result, space.kept_mask, space.aliases, problem.objective.is_firth)


def remove_separated_levels(
    design: Design,
    link: Link,
    problem: Problem,
    initial: InitialState,
    flatness: float,
    max_iter: int,
) -> Solution | None:
    """Return the limit if the only defect is that some factor levels have a single outcome.

    That is usual among thousands of levels, where the full sequence takes several times as long.
    Otherwise return None. `flatness` and `max_iter` are as in `newton.StoppingCriteria`.
    """
    row_data, column_mask = design.row_data, find_separating_columns(design.row_data)
    if not column_mask.any() or column_mask.all():
        return None
    design.require_finite()
    directions = np.eye(column_mask.size)[:, column_mask]
    row_mask, _ = compute_margins(row_data, row_data.present_mask, directions)
    if not compute_column_space(row_data.x.select_columns(column_mask), row_mask).kept_mask.all():
        return None
    initial = initial._replace(params=initial.params * ~column_mask, free_mask=~column_mask)
    problem = problem._replace(rows=row_data.mask_rows(row_mask))
    result = maximize(problem, initial, flatness, max_iter)
    if result.termination != TerminationReason.CONVERGED:
        return None
    solution = Solution.from_result(result, np.ones_like(column_mask))
    separation = Separation.from_directions(row_data, row_mask, directions)
    return _add_separated_rows(solution, separation, link, row_data)


def require_column_space(design: Design, penalty: Penalty | None = None) -> ColumnSpace:
    """Return the column space of `design`, augmented with the rows of any ridge `penalty`.

    Raises:
        InputError: The design has a value that is not finite, or no nonzero column.
    """
    design.require_finite()
    ridge_rows = None
    if isinstance(penalty, RidgePenalty):
        ridge_rows = np.sqrt(penalty.compute_hessian()) * estimate_predictor_scale(design)
    space = compute_column_space(design.x, design.row_data.present_mask, ridge_rows)
    if not space.kept_mask.any():
        raise InputError("Every column of the design is zero. Add an intercept or a predictor.")
    return space


def _add_separated_rows(
    solution: Solution, separation: Separation, link: Link, row_data: RowData
) -> Solution:
    """Extend `solution`, the fit to the rows that are not separated, to all of `row_data`."""
    loglik = compute_separated_loglik(link, row_data.response, separation.row_mask)
    return solution.add_separation(separation, loglik)


def _solve_constant_outcome(
    design: Design, link: Link, penalty: RidgePenalty, intercept_index: int
) -> Solution:
    """Return the limit in which the unpenalized intercept diverges and the slopes shrink to 0."""
    design.require_finite()
    row_data, strengths, size = design.row_data, penalty.strengths, design.x.column_count
    directions = np.eye(size)[:, [intercept_index]]
    separation = Separation.from_directions(row_data, row_data.present_mask, directions)
    inverse = np.diag((strengths > 0) / strengths.max(initial=1e-300))
    solution = Solution(np.zeros(size), inverse, 0.0, EMPTY_LOG, np.ones(size, bool))
    return _add_separated_rows(solution, separation, link, row_data)
