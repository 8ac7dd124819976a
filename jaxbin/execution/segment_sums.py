"""Sums of the rows that share a code, such as the scores of a cluster."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
lazy from scipy.sparse import csc_array

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.execution.design_matrix import is_sparse


class PendingSums:
    """The segment sums of NumPy rows, deferred so that many blocks share one accumulator."""

    def __init__(self, rows: FloatArray, codes: NumericArray, segment_count: int) -> None:
        self._rows, self._codes, self._segment_count = rows, codes, segment_count

    def __add__(self, block: PendingSums) -> PendingSums:
        """Add a later block in place."""
        block._add_to(self.values)
        return self

    @cached_property
    def values(self) -> FloatArray:
        member_count, _, column_count = self._rows.shape
        sums = np.zeros((column_count, member_count, self._segment_count)).transpose(1, 2, 0)
        self._add_to(sums)
        return sums

    def _add_to(self, sums: FloatArray) -> None:
        indices = (self._codes + self._segment_count * np.arange(len(sums))[:, None]).ravel()
        columns = np.ascontiguousarray(self._rows.reshape(indices.size, -1).T)
        for total, column in zip(sums.transpose(2, 0, 1), columns, strict=True):
            np.add.at(total.reshape(-1), indices, column)


def sum_segments(rows: Any, codes: Any, segment_count: int) -> Any:
    """Sum `rows` by `codes`. Results can be added, and `resolve_sums` then gives the array.

    Args:
        rows: (members, rows, columns), or a sparse (rows, columns) matrix for one member.
        codes: (members, rows), each below `segment_count`.
    """
    codes = codes.astype(int, copy=False)
    if isinstance(rows, jax.Array):
        return jax.vmap(partial(jax.ops.segment_sum, num_segments=segment_count))(rows, codes)
    if is_sparse(rows):
        return sum_rows_by_code(rows, codes[0], segment_count)
    return PendingSums(rows, codes, segment_count)


def resolve_sums(sums: Any) -> Any:
    """Return an array of shape (members, segments, columns), or a sparse matrix."""
    return sums.values if isinstance(sums, PendingSums) else sums


def sum_rows_by_code(rows: Any, codes: NumericArray, code_count: int) -> Any:
    """Return the sums of dense or sparse (rows, columns), of shape (code_count, columns)."""
    entries = np.ones(codes.size), codes, np.arange(codes.size + 1)
    return csc_array(entries, shape=(code_count, codes.size)).tocsr() @ rows
