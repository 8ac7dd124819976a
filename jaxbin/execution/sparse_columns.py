"""Lazy views of a sparse matrix's columns, and functions that combine sparse matrices."""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from itertools import groupby
from typing import Any

import numpy as np
lazy from scipy import sparse

from jaxbin.execution.lazy_arrays import LazyArray


class SparseColumns:
    """A CSR `matrix` as a sequence of its columns."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix

    def __getitem__(self, column_index: int) -> SparseColumn:
        return SparseColumn(self, column_index)

    @cached_property
    def csc_matrix(self) -> Any:
        return self.matrix.tocsc()


class SparseColumn(LazyArray):
    """One column of `owner`, of shape (rows,). Indexing it returns dense values."""

    def __init__(self, owner: SparseColumns, column_index: int) -> None:
        self.owner, self.column_index = owner, column_index
        self.shape, self.dtype = owner.matrix.shape[:1], owner.matrix.dtype

    def materialize(self) -> Any:
        return self[:]

    def __getitem__(self, index: Any) -> Any:
        matrix = self.owner.csc_matrix
        entries = slice(*matrix.indptr[self.column_index : self.column_index + 2])
        rows, values = matrix.indices[entries], matrix.data[entries]
        if isinstance(index, slice) and index.step is None:
            start, stop, _ = index.indices(len(self))
            subset, dense = slice(*rows.searchsorted([start, stop])), np.zeros(max(stop - start, 0))
            dense[rows[subset] - start] = values[subset]
            return dense
        if not isinstance(index, np.ndarray) or index.dtype == bool or not rows.size:
            return self.materialize()[index]
        positions = rows.searchsorted(index).clip(max=rows.size - 1)
        return np.where(rows[positions] == index, values[positions], 0.0)


def build_parts(columns: Iterable[Any]) -> tuple[Any, ...]:
    """Convert `columns`, each of shape (rows,), to the `parts` of a `DesignMatrix`.

    Consecutive columns of one sparse matrix form one sparse part. A dense column is one part.
    """
    parts = []
    for owner, group in groupby(columns, lambda column: getattr(column, "owner", None)):
        if owner is None:
            parts += [column[:, None] for column in group]
        else:
            indices = [column.column_index for column in group]
            has_all_columns = indices == list(range(owner.matrix.shape[1]))
            parts.append(owner.matrix if has_all_columns else owner.matrix[:, indices])
    return tuple(parts)


def hstack_sparse(parts: Sequence[Any]) -> Any:
    """Concatenate the columns of dense or sparse `parts` into one float64 CSR matrix."""
    matrices = [sparse.csr_array(part, dtype=float) for part in parts]
    return matrices[0] if len(matrices) == 1 else sparse.hstack(matrices, format="csr")


def stack_rows(parts: Sequence[Any]) -> Any:
    """Concatenate the rows of `parts`, which are all NumPy arrays or all sparse matrices."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return sparse.vstack(parts, format="csr")


def compute_rowwise_kronecker(factors: Sequence[Any]) -> Any:
    """Return the row-wise Kronecker product of CSR `factors` that have the same rows.

    It has a column for each choice of one column per factor. The first factor's varies fastest.
    """

    def multiply_pair(a: Any, b: Any) -> Any:
        a_counts, b_counts = np.diff(a.indptr), np.diff(b.indptr)
        indptr = np.r_[0, np.cumsum(a_counts * b_counts, dtype=np.int64)]
        rows = np.repeat(np.arange(a_counts.size), a_counts * b_counts)
        b_offsets, a_offsets = np.divmod(np.arange(rows.size) - indptr[rows], a_counts[rows])
        i, j = a.indptr[rows] + a_offsets, b.indptr[rows] + b_offsets
        entries = a.data[i] * b.data[j], a.indices[i] + a.shape[1] * b.indices[j], indptr
        return type(a)(entries, shape=(a.shape[0], a.shape[1] * b.shape[1]))

    return reduce(multiply_pair, factors)
