"""Maximize a log-binomial or linear binomial likelihood, whose maximum may have p = 0 or p = 1.

A row with one outcome does not keep its probability in range. It gets a small count of the other
outcome, which is a logarithmic barrier. As that count shrinks, the rows that belong on the boundary
approach it. The last step holds those rows there and fits the others exactly.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
lazy from scipy import sparse
lazy from scipy.optimize import linprog

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link, log_link
from jaxbin.core.newton import TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.data.design import Design
from jaxbin.errors import ConvergenceError
from jaxbin.execution.link_evaluation import compute_log_probabilities
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData
from jaxbin.families.binomial import Binomial, BinomialCounts
from jaxbin.solvers.driver import maximize
from jaxbin.solvers.preconditioning import compute_curvature_root, resume_fit
from jaxbin.solvers.rank import compute_column_space, project_rows
from jaxbin.solvers.solution import Boundary, Solution
from jaxbin.solvers.state import InitialState, Problem, SolverResult

_FIRST_WEIGHT, _STAGE_COUNT = 0.1, 11  # The added count for each trial is divided by 10 in a stage.
_BOUNDARY_GAP = 1e-7  # A row this near the boundary is on it, and keeps its count.
_MIN_GAP = 1e-13  # The predictors stay this far inside the range, so that rounding cannot exit it.
_DEPENDENCE_TOLERANCE = 1e-7


def solve_with_boundary(
    design: Design,
    link: Link,
    placement: Placement | None,
    max_iter: int,
    solve_interior: Callable[[Design, FloatArray], Solution],
) -> Solution:
    """Return the maximum among the coefficients that give every row a probability in [0, 1].

    `solve_interior(design, start)` fits data whose maximum is not on the boundary.
    """
    successes, failures = _add_barrier(design.row_data, link, _FIRST_WEIGHT).response
    response = replace(design.response, successes=successes, failures=failures)
    first = solve_interior(replace(design, response=response), _find_valid_start(design, link))
    rows, free_mask = design.row_data, first.inverse.diagonal() > 0
    if first.separation is not None:  # The barrier does not change which rows are separated.
        rows = rows.mask_rows(first.separation.row_mask)
    if not free_mask.any():
        return first
    whitener = np.zeros((free_mask.size, free_mask.sum()))
    # Scales that vary like the information, since a balanced design would otherwise be orthogonal.
    scales = np.sqrt(rows.response.weights / _compute_gaps(rows, link, first.params))
    space = compute_column_space(rows.x.select_columns(free_mask), rows.present_mask, scales=scales)
    whitener[free_mask] = space.whitener
    problem = Problem(Objective(Binomial(link)), rows, placement)
    params, boundary_mask, log = _follow_path(problem, rows, link, first.params, whitener, max_iter)
    problem = problem._replace(rows=rows.mask_rows(boundary_mask))
    normals = rows.x.read(np.flatnonzero(boundary_mask))
    eta = rows.compute_predictor(params)[boundary_mask]
    exact = _maximize_on_face(problem, params, whitener, normals, np.rint(eta) - eta, max_iter)
    params = _move_inside(rows, link, exact.params, params, 10.0 ** np.arange(-12, 0))
    logs = compute_log_probabilities(link, rows.compute_predictor(params), ())
    counts = np.array(rows.response, float)
    boundary = None
    if boundary_mask.any():
        # The rows' constraints affect a coefficient if its estimate covaries with their predictors.
        affected_mask = project_rows(whitener, (normals @ whitener).T, _DEPENDENCE_TOLERANCE)
        boundary = Boundary(int(boundary_mask.sum()), affected_mask.any(axis=1))
    return replace(
        first,
        params=params,
        inverse=exact.inverse,
        loglik=float(counts[counts > 0] @ logs[counts > 0]),
        log=np.concatenate([first.log, log, exact.log]),
        root=None,
        boundary=boundary,
    )


def _follow_path(
    problem: Problem, rows: RowData, link: Link, params: FloatArray, root: FloatArray, max_iter: int
) -> tuple[FloatArray, Mask, FloatArray]:
    """Shrink the barrier. Return the last maximum, the rows on the boundary and the log."""
    weights, free_mask = np.full(rows.row_count, _FIRST_WEIGHT), root.any(axis=1)
    previous, gaps, logs = params, _compute_gaps(rows, link, params), []
    for _ in range(_STAGE_COUNT):
        weights[gaps > _BOUNDARY_GAP / 10] /= 10
        padded = _add_barrier(rows, link, weights)
        # The maximum is nearly linear in the weights, which predicts the next one.
        start = _move_inside(rows, link, params + (params - previous) / 10, params)
        problem, tolerance = problem._replace(rows=padded), gaps.min() / 200
        result = resume_fit(problem, start, root, 0.0, max_iter, tolerance=tolerance)
        root = compute_curvature_root(link, padded, free_mask, result, root)
        previous, params = params, _move_inside(rows, link, result.params, start)
        previous_gaps, gaps = gaps, _compute_gaps(rows, link, params)
        logs.append(result.log[1:])
    # Where a constraint barely binds, the gap is the square root of the weight.
    is_near = (gaps < _BOUNDARY_GAP) | (gaps < previous_gaps / 2)
    return params, is_near & (np.minimum(*rows.response) == 0), np.concatenate(logs)


def _move_inside(
    rows: RowData,
    link: Link,
    params: FloatArray,
    valid: FloatArray,
    shares: Iterable[float] = (0.05, 0.2, 0.5, 0.8),
) -> FloatArray:
    """Return `params`, or else its first mixture with `shares` of `valid` that is in range."""
    mixtures = (params + share * (valid - params) for share in (0.0, *shares))
    return next((v for v in mixtures if _compute_gaps(rows, link, v).min() > _MIN_GAP), valid)


def _maximize_on_face(
    problem: Problem,
    params: FloatArray,
    whitener: FloatArray,
    normals: FloatArray,
    shifts: FloatArray,
    max_iter: int,
) -> SolverResult:
    """Maximize `problem` subject to `normals @ (result - params) == shifts`."""
    constraints = normals @ whitener
    _, values, vectors = np.linalg.svd(np.linalg.qr(constraints, "r"))
    rank = np.count_nonzero(values > 1e-10 * values.max(initial=0))
    origin = params + whitener @ np.linalg.lstsq(constraints, shifts, 1e-10)[0]
    # If the constraints determine every coefficient, one fixed column yields the log-likelihood.
    is_vertex = rank == whitener.shape[1]
    basis = whitener[:, :1] if is_vertex else whitener @ vectors[rank:].T
    size = basis.shape[1]
    initial = InitialState(np.zeros(size), np.ones(size, bool), fixed_mask=np.full(size, is_vertex))
    reduced = problem._replace(rows=problem.rows.change_basis(basis, origin))
    result = maximize(reduced, initial, 0.0, max_iter)
    if not (is_vertex or result.termination == TerminationReason.CONVERGED):
        raise ConvergenceError(
            "The maximum with every probability in [0, 1] is not unique. Use fewer terms, "
            "jb.fit_risk_ratio for risk ratios, or jb.fit_lpm for risk differences."
        )
    inverse = np.zeros((size, size)) if is_vertex else result.inverse
    return result._replace(params=origin + basis @ result.params, inverse=basis @ inverse @ basis.T)


def _get_range(link: Link) -> tuple[float, float]:
    """Return the predictors at which p is 0 and 1."""
    return (-math.inf, 0.0) if link.function is log_link else (0.0, 1.0)


def _compute_gaps(rows: RowData, link: Link, coef: FloatArray) -> FloatArray:
    """Return each predictor's distance inside the range, which is infinite for an absent row."""
    (low, high), eta = _get_range(link), rows.compute_predictor(coef)
    return np.where(rows.present_mask, np.minimum(eta - low, high - eta), np.inf)


def _add_barrier(rows: RowData, link: Link, weights: FloatArray | float) -> RowData:
    successes, failures = rows.response
    added = weights * rows.response.weights
    has_lower_bound: Mask | bool = math.isfinite(_get_range(link)[0])
    counts = (
        successes + added * (successes == 0) * has_lower_bound,
        failures + added * (failures == 0),
    )
    return rows._replace(response=BinomialCounts(*counts))


def _find_valid_start(design: Design, link: Link) -> FloatArray:
    """Return coefficients that give every row a probability strictly between 0 and 1."""
    (low, high), rows = (
        _get_range(link),
        design.row_data.take(np.flatnonzero(design.row_data.present_mask)),
    )
    offset = np.zeros(rows.row_count) if rows.offset is None else rows.offset
    if design.constant is not None and np.ptp(offset) < high - low:
        coef, margin = np.zeros(rows.column_count), min((high - low - np.ptp(offset)) / 2, 0.5)
        coef[design.constant.column] = (high - margin - offset.max()) / design.constant.value
        return coef
    design.require_finite()
    # The last variable is the smallest distance from the boundary, which is maximized.
    x, ones = sparse.csr_array(rows.x.to_sparse()), np.ones((rows.row_count, 1))
    matrix, limits = sparse.block_array([[x, ones], [-x, ones]]), np.r_[high - offset, offset - low]
    is_bounded, bounds = np.isfinite(limits), [(None, None)] * rows.column_count + [(None, 0.5)]
    cost = np.r_[np.zeros(rows.column_count), -1.0]
    result = linprog(cost, matrix.tocsr()[is_bounded], limits[is_bounded], bounds=bounds)
    if not (result.success and result.x[-1] > _BOUNDARY_GAP):
        raise ConvergenceError(
            f"Under link {link.name!r}, no coefficients give every row a probability between 0 and "
            "1. Add an intercept, check the offset, or use another link."
        )
    return np.asarray(result.x[:-1])
