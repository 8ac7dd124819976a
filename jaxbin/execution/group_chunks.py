"""Chunks of whole groups, and the array operations on them, on the host or on a device.

Code that uses these runs uncompiled, against the array API, so no shape of data needs a program of
its own. On the host the chunks are cache-sized, and are processed on threads.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.sparse import coo_array, csc_array

from jaxbin.array_types import IndexArray
from jaxbin.config import CONFIG
from jaxbin.core.design_blocks import vmap_rows
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_functions import map_rows
from jaxbin.execution.threads import map_parallel, single_threaded_blas

_DEVICE_CHUNK_MULTIPLIER = 512


class GroupRange(NamedTuple):
    """Some whole groups, whose rows are sorted by group."""

    rows: IndexArray
    codes: IndexArray  # Each row's group, renumbered from 0 without gaps.
    groups: IndexArray  # The original code of each of those groups.


class Backend(NamedTuple):
    """Where the chunks are: on the first device of `placement`, or on the host if that is None."""

    placement: Placement | None = None

    def enter_scope(self) -> AbstractContextManager[None]:
        """Return the context in which to compute with the chunks."""
        return single_threaded_blas if self.placement is None else self.placement.enter_scope()

    def put_arrays(self, arrays: Any) -> Any:
        """Return the pytree `arrays` on this backend."""
        return arrays if self.placement is None else jax.tree.map(jnp.asarray, arrays)

    def map_chunks(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """Return `function` of each chunk's entries in `columns`."""
        items = list(zip(*columns, strict=True))
        if self.placement is not None:
            return [function(*item) for item in items]
        return map_parallel(lambda item: function(*item), items)

    def split_groups(
        self, codes: IndexArray, rows: IndexArray, target_rows: int
    ) -> list[GroupRange]:
        """Sort `rows` by their `codes`, and split them into ranges of about `target_rows` rows."""
        codes = codes[rows]
        if (
            codes[1:] < codes[:-1]
        ).any():  # Sorting packed keys is several times as fast as argsort.
            keys = np.sort(codes.astype(np.int64) << 32 | rows)
            codes, rows = keys >> 32, keys & 0xFFFFFFFF
        starts = np.r_[0, np.flatnonzero(codes[1:] != codes[:-1]) + 1, rows.size]
        target_rows *= 1 if self.placement is None else _DEVICE_CHUNK_MULTIPLIER
        count = -(-rows.size // target_rows)
        count += -count % CONFIG.thread_count * (count > 1 and self.placement is None)
        bounds = np.unique(np.searchsorted(starts, np.linspace(0, rows.size, count + 1)))
        return [
            GroupRange(
                rows[starts[a] : starts[b]],
                np.repeat(np.arange(b - a), np.diff(starts[a : b + 1])),
                codes[starts[a:b]],
            )
            for a, b in pairwise(bounds.tolist())
        ]


@dataclass(frozen=True)
class _DeviceSparse:
    """The part of SciPy's `coo_array` that the chunks need, for JAX arrays."""

    data: Any
    rows: Any
    columns: Any
    shape: tuple[int, int]

    @property
    def T(self) -> _DeviceSparse:
        return _DeviceSparse(self.data, self.columns, self.rows, self.shape[::-1])

    def __matmul__(self, matrix: Any) -> Any:
        terms = (matrix[self.columns].T * self.data).T
        return jax.ops.segment_sum(terms, self.rows, self.shape[0])

    def toarray(self) -> Any:
        return jnp.zeros(self.shape).at[self.rows, self.columns].add(self.data)


def build_sparse(data: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> Any:
    """Return the sparse matrix with these entries. Those at the same position are summed."""
    if isinstance(data, jax.Array):
        return _DeviceSparse(data, jnp.asarray(rows), jnp.asarray(columns), shape)
    return coo_array((data, (rows, columns)), shape=shape)


def build_summations(codes: Sequence[Any], code_counts: Sequence[int]) -> list[Any]:
    """For each array of the same rows' `codes`, return the sparse matrix that sums rows by code."""
    xp, size = codes[0].__array_namespace__(), len(codes[0])
    ones, positions = xp.ones(size), xp.arange(size + 1)
    return [
        csc_array((ones, values, positions), shape=(count, size))
        if xp is np
        else _DeviceSparse(ones, values, positions[:-1], (count, size))
        for values, count in zip(codes, code_counts, strict=True)
    ]


def sum_by_code(values: Any, codes: Any, code_count: int, weights: Any = None) -> Any:
    """Return the sums of `values`, of shape (rows,) or (rows, columns), for each code.

    `weights` multiplies the rows of a matrix.
    """
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return np.bincount(codes, values, code_count)
    xp = values.__array_namespace__()
    weights = xp.ones(len(codes)) if weights is None else weights
    return build_sparse(weights, codes, xp.arange(len(codes)), (code_count, len(codes))) @ values


def map_elements(function: Callable[..., Any], *args: Any) -> Any:
    """Return `map_rows`, as one compiled program if the arrays are on a device."""
    if isinstance(args[0], jax.Array):
        return _map_on_device(function, args)
    return map_rows(function, *args)


@jit_on_device("function")
def _map_on_device(function: Callable[..., Any], args: Any) -> Any:
    return vmap_rows(function, *jax.tree.map(lambda values: values.astype(float), args))
