"""Detect aliased columns, which are linear combinations of earlier ones, from a QR factor.

Forming X'X would lose half the digits, and with them the difference between a column that is
exactly aliased and one that is only nearly so, such as the cube of a calendar year.
"""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import cho_solve, lapack

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.execution.design_matrix import DesignMatrix, is_sparse
from jaxbin.execution.sparse_columns import hstack_sparse
from jaxbin.execution.threads import split_range

# A column is aliased if its residual is this small relative to the terms that cancel in it.
_RANK_TOLERANCE = 1e-12
_FLOAT32_TOLERANCE = 2.0**-22  # A few roundings, added for each such term from a float32 column.
# Loose, so that new data rounded to float32 still satisfy the linear relations among the columns.
ALIAS_TOLERANCE = 1e-6
_DENSE_ROUNDING_ERROR, _SPARSE_ROUNDING_ERROR = 1e-14, 1e-13
_MIN_CHOLESKY_PIVOT = 1e-5
_RESIDUAL_BLOCK_ELEMENTS = 2**19
_PANEL_COLUMNS = 64


class ColumnSpace(NamedTuple):
    """The column space and null space of a matrix x, restricted to some of its rows."""

    kept_mask: Mask  # The columns that are linearly independent of earlier ones.
    whitener: FloatArray  # (columns, rank). `x @ whitener` is orthonormal, and uses only `kept`.
    null_basis: (
        FloatArray  # (columns, columns - rank). A null vector for each aliased column, 1 at it.
    )

    @property
    def aliases(self) -> FloatArray | None:
        """The basis of the null space, or None at full rank."""
        return None if self.kept_mask.all() else self.null_basis


def compute_column_space(
    x: DesignMatrix,
    row_mask: Mask,
    extra_rows: FloatArray | None = None,
    scales: FloatArray | None = None,
) -> ColumnSpace:
    """Compute the column space of `x`, keeping independent columns from left to right.

    Args:
        x: The design matrix.
        row_mask: The rows of `x` to use.
        extra_rows: Rows to append, of shape (any, columns).
        scales: A multiplier for each row of `x`. Ignored if `x` is sparse.
    """
    root = np.zeros((0, x.column_count)) if extra_rows is None else extra_rows  # root' root = X'X.
    column_errors = _FLOAT32_TOLERANCE * find_rounded_columns(x)
    if x.is_sparse:
        root = np.concatenate([root, _compute_sparse_root(x.take(np.flatnonzero(row_mask)))])
    else:
        for rows, block in x.iterate_blocks():
            mask = row_mask[rows]
            block *= 1 if scales is None else scales[rows, None]
            root = compute_r_factor(np.concatenate([root, block if mask.all() else block[mask]]))
    norms = np.asarray(np.hypot.reduce(root, axis=0, initial=0))
    norms[norms == 0] = 1
    rounding_error = _SPARSE_ROUNDING_ERROR if x.is_sparse else _DENSE_ROUNDING_ERROR
    kept, whitener, null = _run_gram_schmidt(root / norms, rounding_error, column_errors)
    return ColumnSpace(kept, whitener / norms[:, None], null / norms[:, None] * norms[~kept])


def compute_residual_space(
    x: DesignMatrix, residuals: FloatArray, norms: FloatArray, errors: FloatArray
) -> ColumnSpace:
    """Compute the column space of the `residuals` of `x` from some other columns.

    `norms` are those of the columns of `x`, and `errors` bound those of the residuals' errors.
    """
    norms = np.where(norms > 0, norms, 1)
    errors = errors / norms + _FLOAT32_TOLERANCE * find_rounded_columns(x)
    root = compute_r_factor(residuals) / norms
    kept, whitener, null = _run_gram_schmidt(root, _DENSE_ROUNDING_ERROR, errors)
    return ColumnSpace(kept, whitener / norms[:, None], null / norms[:, None] * norms[~kept])


def find_rounded_columns(x: DesignMatrix) -> Mask:
    """Return a mask of the float32 columns that may be rounded. Small integers are exact."""

    def is_inexact(values: NumericArray) -> Mask:
        return (values % 1 != 0) | (np.abs(values) > 2**24)

    mask = x.find_float32_columns()
    if x.is_sparse and mask.any():
        matrix = x.to_sparse()
        return mask & (np.bincount(matrix.indices, is_inexact(matrix.data), x.column_count) > 0)
    for j in np.flatnonzero(mask):
        mask[j] = is_inexact(x.get_column(j)[:64]).any() or is_inexact(x.get_column(j)[:]).any()
    return mask


def compute_r_factor(x: FloatArray) -> FloatArray:
    """Return the upper-triangular factor of the QR decomposition of `x`."""
    return np.asarray(np.linalg.qr(x, mode="r"))


def project_rows(x: Any, directions: FloatArray, tolerance: float) -> Any:
    """Return `x @ directions`, with exact zeros where its terms cancel to relative `tolerance`."""
    if is_sparse(x):
        product, scale = (
            x @ hstack_sparse([directions]),
            abs(x) @ hstack_sparse([np.abs(directions)]),
        )
        return product.multiply(abs(product) > tolerance * scale).tocsr()
    product = x @ directions
    product[np.abs(product) <= tolerance * (np.abs(x) @ np.abs(directions))] = 0
    return product


def _compute_sparse_root(x: DesignMatrix) -> FloatArray:
    """Return a dense matrix with the same Gram matrix as `x`, and at most one row per column.

    Only a well-conditioned subset of the sparse columns is factored by Cholesky. The others are
    regressed on that subset, and QR of their residuals preserves their full precision.
    """
    indices, scales, basis, upper = _factor_sparse_columns(x)
    others = np.delete(np.arange(x.column_count), indices)
    other_x = x.select_columns(~np.isin(range(x.column_count), indices))
    slopes, max_residuals = np.zeros((indices.size, others.size)), np.zeros((2, others.size))
    blocks = split_range(
        0, len(x), max(_RESIDUAL_BLOCK_ELEMENTS // (others.size + 1), 4 * others.size)
    )
    for max_residual in max_residuals:  # The second pass is one step of iterative refinement.
        products = np.zeros_like(slopes)
        for rows in blocks:
            residuals = other_x.read(rows) - basis[rows] @ slopes
            products += basis[rows].T @ residuals
            np.maximum(max_residual, np.abs(residuals).max(axis=0), out=max_residual)
        slopes += cho_solve((upper, False), products) if slopes.size else 0
    # Nested factors can leave thousands of columns with zero residual, which need no QR.
    has_residual = max_residuals[1] > _SPARSE_ROUNDING_ERROR * max_residuals[0]
    other_x, r_factor = other_x.select_columns(has_residual), np.zeros((0, has_residual.sum()))
    for rows in blocks:
        residuals = other_x.read(rows) - basis[rows] @ slopes[:, has_residual]
        r_factor = compute_r_factor(np.vstack([r_factor, residuals]))
    root = np.zeros((indices.size + len(r_factor), x.column_count))
    top, bottom = root[: indices.size], root[indices.size :]
    top[:, others], bottom[:, others[has_residual]] = upper @ slopes, r_factor
    top[:, indices] = upper * scales
    return root


def _factor_sparse_columns(x: DesignMatrix) -> tuple[Any, FloatArray, Any, FloatArray]:
    """Select well-conditioned sparse columns of `x` by pivoted Cholesky.

    Returns:
        Their indices, their maximum absolute values, the columns divided by those, and the upper
        Cholesky factor of the scaled columns' Gram matrix.
    """
    indices = np.flatnonzero(~(is_dense := x.find_dense_columns()))
    sparse, scales = x.select_columns(~is_dense).to_sparse().copy(), np.zeros(indices.size)
    np.maximum.at(scales, sparse.indices, np.abs(sparse.data))
    sparse.data /= np.where(scales > 0, scales, 1)[sparse.indices]
    gram, selected = (sparse.T @ sparse).toarray(), np.flatnonzero(scales)
    if not selected.size:
        return selected, scales[selected], sparse[:, selected], gram[:0, :0]
    norms = np.sqrt(gram.diagonal()[selected])
    unit_gram = gram[np.ix_(selected, selected)] / norms / norms[:, None]
    upper, pivots, rank, _ = lapack.dpstrf(unit_gram, tol=_MIN_CHOLESKY_PIVOT)
    pivots = pivots[:rank] - 1
    upper, selected = np.triu(upper[:rank, :rank]) * norms[pivots], selected[pivots]
    return indices[selected], scales[selected], sparse[:, selected], upper


def _run_gram_schmidt(
    columns: FloatArray, rounding_error: float, column_errors: NumericArray
) -> ColumnSpace:
    """Orthogonalize unit `columns`, dropping each whose residual is within its error bound.

    `column_errors` is the relative error of each column's input data. Each row of `basis` is an
    orthonormal vector, followed by the coefficients of the combination of `columns` that gives it.
    """
    row_count, column_count = columns.shape
    kept, null_vectors, sensitivity = np.zeros(column_count, bool), [], np.zeros(column_count)
    basis, rank = np.zeros((column_count, row_count + column_count)), 0

    def orthogonalize(rows: FloatArray, against: FloatArray) -> FloatArray:
        for _ in range(2):  # The second pass removes the rounding error of the first.
            rows = rows - rows[..., :row_count] @ against[:, :row_count].T @ against
        return rows

    for panel in split_range(0, column_count, _PANEL_COLUMNS):
        identity, start_rank = np.eye(panel.stop - panel.start, column_count, panel.start), rank
        candidates = orthogonalize(np.hstack([columns.T[panel], identity]), basis[:rank])
        for j, candidate in enumerate(candidates, panel.start):
            row = orthogonalize(candidate, basis[start_rank:rank])
            if np.linalg.norm(row[:row_count]) < np.linalg.norm(candidate[:row_count]) / 100:
                row = orthogonalize(row, basis[:rank])  # Cancellation amplified the rounding error.
            residual_norm, weights = np.linalg.norm(row[:row_count]), row[row_count:]
            weight_norm, input_error = np.linalg.norm(weights), np.abs(weights) @ column_errors
            if rank < row_count and residual_norm > _RANK_TOLERANCE * weight_norm + input_error:
                kept[j], basis[rank] = True, row / residual_norm
                sensitivity, rank = np.hypot(sensitivity, weights / residual_norm), rank + 1
            else:
                error = rounding_error + np.minimum(4 * residual_norm, input_error) / weight_norm
                null_vectors.append(_sparsify_null_vector(weights, j, columns, error * sensitivity))
    null = np.reshape(null_vectors, (len(null_vectors), column_count)).T
    return ColumnSpace(kept, basis[:rank, row_count:].T.copy(), null)


def _sparsify_null_vector(
    vector: FloatArray, j: int, columns: FloatArray, errors: FloatArray
) -> FloatArray:
    """Zero the entries of column `j`'s null vector that are within their relative `errors`.

    The remaining entries are solved for again. Their sparsity pattern decides what is estimable.
    """
    support = np.abs(vector) > errors * np.linalg.norm(vector)
    if np.array_equal(support, vector != 0):
        return vector
    support[j] = False
    sparse = np.eye(1, vector.size, j)[0]
    sparse[support] = np.linalg.lstsq(columns[:, support], -columns[:, j], rcond=0)[0]
    return sparse
