"""Products of tall matrices: NumPy or traced with any leading axes, or sparse with none.

Each thread already has its own block of rows. BLAS threads would compete with them, so a narrow
NumPy product is computed in tiles that are too small for BLAS to parallelize.
"""

from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.threads import split_range

_TILE_ROWS = 1024
_MAX_TILED_COLUMNS = 32


def compute_cross_product(a: Any, b: Any) -> FloatArray:
    """Return `a.mT @ b`. For sparse matrices it is dense, with a leading axis of length 1."""
    if is_sparse(a):
        return (a.T @ b).toarray()[None]
    if not (_is_tileable(a) and _is_tileable(b)):
        return a.mT @ b
    return (_split_tiles(a).mT @ _split_tiles(b)).sum(axis=-3)


def compute_weighted_gram(rows: Any, weights: Any) -> Any:
    """Return `rows.mT @ diag(weights) @ rows` for dense `rows`."""
    if isinstance(weights, np.ndarray) and not (weights < 0).any():
        # A symmetric product takes half the work. Unweighted least squares needs no scaling.
        rows = rows if (weights == 1).all() else rows * np.sqrt(weights)[..., None]
        return compute_cross_product(rows, rows)
    return compute_cross_product(rows * weights[..., None], rows)


def compute_quadratic_forms(rows: Any, matrix: Any) -> Any:
    """Return `row @ matrix @ row` for each row. A sparse result has a leading axis of length 1."""
    if is_sparse(rows):
        return compute_sparse_quadratic_forms(rows, matrix.reshape(matrix.shape[-2:]))[None]
    if not isinstance(rows, np.ndarray):
        return (rows @ matrix * rows).sum(axis=-1)
    shape = rows.shape[:-1]
    if _is_tileable(rows):
        rows, matrix = _split_tiles(rows), matrix[..., None, :, :]
    # einsum is slow if its operands differ in memory order.
    product = np.matmul(rows, matrix, out=np.empty_like(rows))
    return np.einsum("...i,...i->...", product, rows).reshape(shape)


def scale_sparse_rows(rows: Any, factors: FloatArray) -> Any:
    """Return each row of a CSR matrix times its factor."""
    values = rows.data * np.repeat(factors, np.diff(rows.indptr))
    return type(rows)((values, rows.indices, rows.indptr), shape=rows.shape)


def compute_sparse_quadratic_forms(rows: Any, matrix: FloatArray) -> FloatArray:
    """Return `row @ matrix @ row` for each row of a CSR matrix, from its pairs of entries."""
    entry_counts, totals = np.diff(rows.indptr), np.zeros(rows.shape[0])
    for entry_count in np.unique(entry_counts[entry_counts > 0]).tolist():
        indices = np.flatnonzero(entry_counts == entry_count)
        for span in split_range(0, indices.size, 2**20 // entry_count**2 + 1):
            entries = rows.indptr[indices[span], None] + np.arange(entry_count)
            values, columns = rows.data[entries], rows.indices[entries]
            pairs = matrix[columns[:, :, None], columns[:, None]]
            totals[indices[span]] = np.einsum("ni,nij,nj->n", values, pairs, values)
    return totals


def _is_tileable(rows: Any) -> bool:
    row_count, column_count = rows.shape[-2:]
    is_divisible = row_count > _TILE_ROWS and row_count % _TILE_ROWS == 0
    return isinstance(rows, np.ndarray) and is_divisible and 0 < column_count <= _MAX_TILED_COLUMNS


def _split_tiles(rows: FloatArray) -> FloatArray:
    return rows.reshape(*rows.shape[:-2], -1, _TILE_ROWS, rows.shape[-1])
