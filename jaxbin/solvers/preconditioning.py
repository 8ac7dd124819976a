"""Resume a fit in coordinates where its information matrix is well conditioned.

A root of a matrix is any `root` for which `root @ root.T` equals it. The roots here are of the
inverse information, and have shape (parameters, rank).
"""

from contextlib import suppress

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.core.newton import TOLERANCE, IterationRecord
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.link_evaluation import compute_link_gradients, compute_link_hessians
from jaxbin.execution.row_data import RowData
from jaxbin.solvers.driver import maximize
from jaxbin.solvers.rank import compute_column_space
from jaxbin.solvers.solution import Solution
from jaxbin.solvers.state import InitialState, Problem, SolverResult

_MAX_CONDITION = 1e3  # Of a root. Its square is well below `newton.MAX_INFLATION`.
# Above these variance inflation factors, a sparse design is transformed, and its result has a root.
_MAX_INFLATION, _MAX_INFLATION_WITHOUT_ROOT = 3e6, 1e9
_MAX_SAMPLED_ROWS = 5000
_MIN_RELATIVE_WEIGHT = 1e-20
_MAX_BASIS_COLUMNS = 128
_MAX_SCALE = 1e50  # The cube of a column this large or small is still a normal number.


def resume_fit(
    problem: Problem,
    params: FloatArray,
    root: FloatArray,
    flatness: float,
    max_iter: int,
    fixed_mask: Mask | None = None,
    tolerance: float = TOLERANCE,
) -> SolverResult:
    """Continue to maximize `problem` from `params`, with `root` as the preconditioner.

    If `root` is ill-conditioned, the iteration runs in coordinates where the information is near
    the identity, which costs a matrix product in each pass. The result is always in the original
    coordinates. `flatness`, `max_iter` and `tolerance` are as in `newton.StoppingCriteria`.

    Args:
        root: An approximate root of the inverse information. A parameter whose row is zero is not
            estimated.
        fixed_mask: Further parameters that keep their values, of shape (parameters,).
    """
    objective, rows, placement = problem
    column_count, free_mask = rows.column_count, np.count_nonzero(root, axis=1) > 0
    fixed_mask = np.zeros_like(free_mask) if fixed_mask is None else fixed_mask & free_mask

    def maximize_from(problem: Problem, initial: InitialState, root: FloatArray) -> SolverResult:
        assert initial.fixed_mask is not None
        movable_count = root.shape[1] - initial.fixed_mask.sum()
        root = _isolate_fixed_rows(root, initial.fixed_mask)[:, :movable_count]
        initial = initial._replace(inverse=root @ root.T, tolerance=tolerance)
        return maximize(problem, initial, flatness, max_iter)

    dense_mask = rows.find_dense_columns()
    inflation = None if dense_mask is None else _compute_max_inflation(root[free_mask])
    if _is_well_conditioned(root) if inflation is None else inflation < _MAX_INFLATION:
        return maximize_from(problem, InitialState(params, free_mask, fixed_mask=fixed_mask), root)
    # Only the coefficients change basis, since the link takes its shapes untransformed.
    coef, shapes = params[:column_count], params[column_count:]
    free_columns, fixed_columns = free_mask[:column_count], fixed_mask[:column_count]
    basis = root[:column_count]
    if basis.shape[1] > free_columns.sum():
        basis = basis @ np.linalg.qr(basis[free_columns].T).Q
    basis = _isolate_fixed_rows(basis, fixed_columns)
    basis = basis if dense_mask is None else _preserve_sparsity(basis, dense_mask, fixed_columns)
    transform, origin = block_diag(basis, np.eye(shapes.size)), np.r_[coef, 0 * shapes]
    objective = objective.with_penalty(objective.penalty.change_basis(transform, origin))
    transformed = Problem(objective, rows.change_basis(basis, coef), placement)
    rank = basis.shape[1]
    initial = InitialState(
        np.r_[np.zeros(rank), shapes],
        np.r_[np.ones(rank, bool), free_mask[column_count:]],
        fixed_mask=np.r_[np.arange(rank) >= rank - fixed_columns.sum(), fixed_mask[column_count:]],
    )
    std_errors = np.r_[np.ones(rank), np.linalg.norm(root[column_count:], axis=1)]
    result = maximize_from(transformed, initial, np.diag(std_errors)[:, initial.free_mask])
    # A change of basis adds its log determinant to Firth's penalty.
    log_determinant = np.linalg.slogdet(basis[free_columns])[1] if objective.is_firth else 0.0
    final_root = result.inverse[:, :0]
    # With a root, a sparse design's statistics are dense, so it keeps one only if it must.
    if inflation is None or inflation > _MAX_INFLATION_WITHOUT_ROOT:
        final_root = _factor_inverse(result.inverse, fallback=final_root)
    return result._replace(
        params=origin + transform @ result.params,
        inverse=transform @ result.inverse @ transform.T,
        penalty=result.penalty - log_determinant,
        root=transform @ final_root if final_root.size else None,
    )


def _isolate_fixed_rows(root: FloatArray, fixed_mask: Mask) -> FloatArray:
    """Rotate `root` so that the rows in `fixed_mask` are nonzero only in its last columns."""
    if not fixed_mask.any():
        return root
    rotated = root @ np.flip(np.linalg.qr(root[fixed_mask].T, mode="complete").Q, axis=1)
    rotated[fixed_mask, : root.shape[1] - fixed_mask.sum()] = 0
    return rotated


def _preserve_sparsity(basis: FloatArray, dense_mask: Mask, fixed_mask: Mask) -> FloatArray:
    """Return a basis that keeps the sparse columns, or `basis` if they are ill-conditioned."""
    movable_mask = basis.any(axis=1) & ~fixed_mask
    root = basis[:, : basis.shape[1] - fixed_mask.sum()]
    dense_basis = np.linalg.qr(root[movable_mask & dense_mask].T).Q
    sparse_rows = root[movable_mask & ~dense_mask]
    residuals = sparse_rows - sparse_rows @ dense_basis @ dense_basis.T
    if _compute_max_inflation(residuals) > _MAX_INFLATION:
        return basis
    unchanged = np.r_[np.flatnonzero(movable_mask & ~dense_mask), np.flatnonzero(fixed_mask)]
    return np.hstack([root @ dense_basis, np.eye(dense_mask.size)[:, unchanged]])


def _compute_max_inflation(root: FloatArray) -> float:
    """Return the largest variance inflation factor of the covariance `root @ root.T`.

    Unlike the condition number, it does not grow with the number of a factor's levels.
    """
    if not root.size:
        return 1.0
    if not _is_in_scale_range(scales := np.abs(root).max(axis=1, keepdims=True)):
        return np.inf
    root = root / scales
    covariance = root @ root.T
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        factors = covariance.diagonal() * np.linalg.inv(covariance).diagonal()
        return float(factors.max()) if factors.min() > 0 else np.inf
    return np.inf


def _factor_inverse(inverse: FloatArray, fallback: FloatArray) -> FloatArray:
    """Return an upper triangular root of `inverse` on the parameters with positive variance.

    Return `fallback` if the factorization fails or has fewer columns than `fallback`.
    """
    mask = np.diag(inverse) > 0
    root = np.zeros((mask.size, mask.sum()))
    try:
        root[mask] = np.flip(np.linalg.cholesky(np.flip(inverse[mask][:, mask])))
    except np.linalg.LinAlgError:
        return fallback
    return root if np.isfinite(root).all() and root.shape >= fallback.shape else fallback


def compute_covariance_root(solution: Solution) -> FloatArray:
    """Return a root of `solution.inverse`, with no columns if it cannot be factored."""
    if solution.root is not None:
        return solution.root
    return _factor_inverse(solution.inverse, fallback=solution.inverse[:, :0])


def has_usable_hessian(result: SolverResult) -> bool:
    """Return whether the last iteration of `result` could invert the information."""
    return bool(IterationRecord(*result.log[-1:].T).scaled_step_norm.any())


def compute_curvature_root(
    link: Link, row_data: RowData, kept_mask: Mask, result: SolverResult, fallback: FloatArray
) -> FloatArray:
    """Return a root of the inverse information at `result.params`, or else `fallback`.

    If the iteration could not invert the information there, the root comes from a QR factorization
    of the weighted rows, in the columns of `kept_mask`.
    """
    if has_usable_hessian(result) or row_data.is_sparse:
        return _factor_inverse(result.inverse, fallback)
    counts, eta = np.array(row_data.response, float), row_data.compute_predictor(result.params)
    curvatures = np.abs(compute_link_hessians(link, eta, ())[:, 0, 0])
    # A row that is badly mispredicted has a gradient and no curvature. It gets the weight
    # |gradient| / |eta|, as in iteratively reweighted median regression.
    gradients = np.abs(compute_link_gradients(link, eta, ())[:, 0])
    weights = (counts * (curvatures + gradients / (1 + abs(eta)))).sum(axis=0)
    scales = np.sqrt(np.maximum(weights, _MIN_RELATIVE_WEIGHT * weights.max()))
    x = row_data.x.select_columns(kept_mask)
    space = compute_column_space(x, row_data.present_mask, scales=scales)
    if not space.kept_mask.all():
        return _factor_inverse(result.inverse, fallback)
    return np.eye(kept_mask.size)[:, kept_mask] @ space.whitener


def find_common_basis(example: BatchData) -> FloatArray | None:
    """Return a whitening basis, of shape (columns, columns), for all members of a batch.

    Return None unless the first member of `example` has full rank and is ill-conditioned.
    """
    x = example.get_member(0).x if example.shared_x is None else example.shared_x
    if not 4 * x.column_count <= len(x) or x.column_count > _MAX_BASIS_COLUMNS:
        return None
    # A small subsample usually suffices, and does not start BLAS threads, which then busy-wait.
    for row_count in (4 * x.column_count + 16, _MAX_SAMPLED_ROWS):
        subsample = x.take(slice(None, None, max(len(x) // row_count, 1)))
        if not np.isfinite(subsample.read(slice(None))).all():
            return None
        space = compute_column_space(subsample, np.ones(len(subsample), bool))
        if _is_well_conditioned(space.whitener):
            return None
    identity = np.eye(example.column_count - x.column_count)
    return block_diag(space.whitener, identity) if space.kept_mask.all() else None


def _is_well_conditioned(root: FloatArray) -> bool:
    """Return whether the nonzero rows of `root`, each scaled to 1, are well conditioned."""
    rows = root[root.any(axis=1)]
    if not rows.size:
        return True
    scales = np.abs(rows).max(axis=1, keepdims=True)
    return _is_in_scale_range(scales) and bool(np.linalg.cond(rows / scales) < _MAX_CONDITION)


def _is_in_scale_range(scales: FloatArray) -> bool:
    return bool(scales.min() > 1 / _MAX_SCALE and scales.max() < _MAX_SCALE)
