"""Estimate a link's shapes with absorbed effects or a random intercept, from a fit without them."""

from dataclasses import replace

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.newton import TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.solvers.grouped.absorbed import resume_absorbed
from jaxbin.solvers.grouped.absorbed_newton import InitialShapes
from jaxbin.solvers.grouped.mixture_solver import MixtureSolver
from jaxbin.solvers.grouped.within_rank import remove_effects
from jaxbin.solvers.link_shapes import MAX_ATTEMPTS, build_shapes_error, find_identified_shapes
from jaxbin.solvers.preconditioning import compute_covariance_root
from jaxbin.solvers.solution import GroupEstimates, Solution
from jaxbin.solvers.state import SolverResult

_MIN_INITIAL_SD = 0.1  # The score of the SD vanishes at zero.


def estimate_grouped_shapes(design: Design, options: Options, initial_fit: Solution) -> Solution:
    """Return `link_shapes.estimate_shapes` for a `design` with groups.

    The rows' predictors, which decide whether a shape is identified, include their groups' effects.
    """
    link, split = options.link, design.x.column_count
    fixed_mask, shapes = options.get_fixed_mask(split)[split:], np.array(link.shapes)
    if options.fixed is not None:
        shapes[fixed_mask] = options.fixed[split:][fixed_mask]
    root, zeros = compute_covariance_root(initial_fit), np.zeros((shapes.size,) * 2)
    solution = replace(
        initial_fit,
        params=np.r_[initial_fit.params, shapes],
        inverse=block_diag(initial_fit.inverse, zeros),
        root=block_diag(root, zeros[:, :0]),
    )
    eta, previous_mask = _compute_predictor(design, solution), None
    if not (row_mask := np.isfinite(eta)).any():
        return solution
    for _ in range(MAX_ATTEMPTS):
        free_mask = find_identified_shapes(link, eta[row_mask], solution.shapes) & ~fixed_mask
        if previous_mask is not None and np.array_equal(free_mask, previous_mask):
            return solution
        result, groups = _resume_fit(design, options, solution, root, row_mask, free_mask)
        if result.termination != TerminationReason.CONVERGED:
            break
        solution = _update_solution(solution, result, groups, root, free_mask)
        eta, previous_mask = _compute_predictor(design, solution), free_mask
    raise build_shapes_error(link, result)


def _compute_predictor(design: Design, solution: Solution) -> FloatArray:
    """Return each row's predictor in its group, which is not finite if the row is not fitted."""
    groups, grouping = solution.groups, design.grouping
    assert groups is not None and grouping is not None  # noqa: PT018
    if groups.eta is not None:
        return groups.eta
    eta = design.row_data.compute_predictor(solution.coef)
    eta = eta + groups.sd * groups.modes[grouping.codes[0]]
    separated_mask = False if solution.separation is None else solution.separation.row_mask
    return np.where(separated_mask | ~groups.row_mask, np.nan, eta)


def _resume_fit(
    design: Design,
    options: Options,
    solution: Solution,
    root: FloatArray,
    row_mask: Mask,
    free_mask: Mask,
) -> tuple[SolverResult, GroupEstimates]:
    """Fit the shapes in `free_mask`, and the increments of the coefficients in the basis `root`."""
    groups, grouping, x = solution.groups, design.grouping, design.x.read(slice(None))
    assert groups is not None and grouping is not None  # noqa: PT018
    if is_absorbed := groups.eta is not None:
        x = remove_effects(design.x, grouping, row_mask)[0]
    whitened = replace(
        design,
        x=DesignMatrix((x @ root,)),
        terms=("",) * root.shape[1],
        constant=None,
        offset=design.row_data.compute_predictor(solution.coef),
    )
    if is_absorbed:
        shapes = InitialShapes(solution.shapes, free_mask)
        result, eta = resume_absorbed(whitened, options, groups.eta, shapes)
        return result, groups._replace(eta=eta)
    start = np.r_[np.zeros(root.shape[1]), solution.shapes, max(groups.sd, _MIN_INITIAL_SD)]
    solver = MixtureSolver([whitened], [row_mask], options)
    mask = np.r_[np.ones(root.shape[1], bool), free_mask, True]
    ((result, estimates),) = solver.solve_members(start[None], mask)
    return result, estimates._replace(
        row_mask=groups.row_mask,
        scores=estimates.scores[:, mask],
        joint_inverse=result.inverse[np.ix_(mask, mask)],
        sd=result.params[-1],
    )


def _update_solution(
    solution: Solution,
    result: SolverResult,
    groups: GroupEstimates,
    root: FloatArray,
    free_mask: Mask,
) -> Solution:
    """Return `solution` at the `result` of `_resume_fit`."""
    indices = np.flatnonzero(np.r_[np.ones(root.shape[1], bool), free_mask])
    origin = np.r_[solution.coef, np.where(free_mask, 0.0, solution.shapes)]
    solution = replace(
        solution,
        params=result.params[indices],
        inverse=result.inverse[np.ix_(indices, indices)],
        loglik=result.loglik,
        log=np.vstack([solution.log, result.log]),
        groups=groups,
    ).change_basis(block_diag(root, np.eye(free_mask.size)[:, free_mask]))
    return replace(solution, params=solution.params + origin)
