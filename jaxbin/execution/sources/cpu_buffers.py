"""Fixed-shape buffers that pass dense rows to a compiled CPU program.

The number of rows in a buffer is data and not part of its shape. So one program serves every row
count, and the unused capacity is never read.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.array_types import NumericArray
from jaxbin.core.design_blocks import DenseBlock
from jaxbin.core.protocols import RowBlock
from jaxbin.execution.row_data import RowData

# On a CPU, JAX reads a NumPy buffer without copying it if it is aligned to 64 bytes: 8 floats.
ALIGNMENT = 8


class RowBuffer(NamedTuple):
    x: NumericArray  # (columns, capacity) or, if row-major, flat.
    vectors: Any  # The pytree `RowData.vectors`, with leaves of shape (capacity,).
    extent: NumericArray  # The row count, and the position of the first row in a flat `x`.


class BufferLayout(NamedTuple):
    """The shape of a `RowBuffer`. A row-major one omits the intercept, as callers' arrays do."""

    column_count: int
    capacity: int
    row_multiple: int  # Rows are zero-padded to a multiple of this, which block lengths divide.
    is_row_major: bool = False
    has_implicit_intercept: bool = False

    @property
    def stored_column_count(self) -> int:
        return self.column_count - self.has_implicit_intercept

    def allocate(self, treedef: Any) -> RowBuffer:
        """Return an uninitialized buffer for per-row vectors with this pytree structure."""
        # The extra elements avoid a power-of-two column stride, and let a flat window be shifted.
        flat_shape = (self.capacity * self.stored_column_count + ALIGNMENT,)
        shape = flat_shape if self.is_row_major else (self.column_count, self.capacity + ALIGNMENT)
        vectors = [allocate_aligned((self.capacity,)) for _ in range(treedef.num_leaves)]
        return RowBuffer(allocate_aligned(shape), treedef.unflatten(vectors), np.zeros(2, int))

    def load(self, buffer: RowBuffer, row_data: RowData, rows: slice) -> RowBuffer:
        """Copy `rows` of `row_data` into `buffer`. The result refers to X in place if it can."""
        row_count = rows.stop - rows.start
        padded_count = math.ceil(row_count / self.row_multiple) * self.row_multiple
        targets, vectors = jax.tree.leaves(buffer.vectors), jax.tree.leaves(row_data.vectors)
        for target, values in zip(targets, vectors, strict=True):
            target[:row_count], target[row_count:padded_count] = values[rows], 0
        buffer.extent[:] = row_count, 0
        if not self.is_row_major:
            used = row_data.x.column_count
            row_data.x.write(rows, buffer.x[:used, :row_count].T)
            buffer.x[:used, row_count:padded_count] = buffer.x[used:, :padded_count] = 0
            return buffer
        (values,) = row_data.x.parts
        if row_count == padded_count and (window := _find_window(values, rows, buffer.x.size)):
            flat, buffer.extent[1] = window
            return buffer._replace(x=flat)
        stored_shape = padded_count, self.stored_column_count
        staged = buffer.x[: math.prod(stored_shape)].reshape(stored_shape)
        staged[:row_count], staged[row_count:] = values[rows], 0
        return buffer

    def read_block(self, buffer: RowBuffer, index: Array, length: int) -> RowBlock:
        """Inside a program, return the block of `length` rows with this index."""

        def slice_block(values: Any, size: int = length, start: Array | int = 0) -> Array:
            start += index * size
            return lax.dynamic_slice_in_dim(values, start, size, -1, allow_negative_indices=False)

        if self.is_row_major:
            flat = slice_block(buffer.x, length * self.stored_column_count, buffer.extent[1])
            padding = (0, 0), (self.has_implicit_intercept, 0)
            x = jnp.pad(flat.reshape(length, -1), padding, constant_values=1)
        else:
            x = slice_block(buffer.x).T
        return build_block(
            DenseBlock(x, not self.is_row_major), *jax.tree.map(slice_block, buffer.vectors)
        )


def build_block(design: Any, response: Any, offset: Any, extras: Any = None) -> RowBlock:
    """Return a `RowBlock`, with a zero for a missing offset."""
    return RowBlock(design, response, 0.0 if offset is None else offset, extras)


def is_readable_in_place(values: NumericArray) -> bool:
    return values.dtype == np.float64 and values.flags.c_contiguous and values.flags.aligned


def allocate_aligned(shape: tuple[int, ...]) -> NumericArray:
    """Return an uninitialized float64 array that JAX can read without copying."""
    size = math.prod(shape)
    memory = np.empty(size + ALIGNMENT)
    start = -(memory.ctypes.data // 8) % ALIGNMENT
    return memory[start : start + size].reshape(shape)


def _find_window(values: NumericArray, rows: slice, size: int) -> tuple[NumericArray, int] | None:
    """Return an aligned view of `size` elements that contains `rows`, and their position in it."""
    if not is_readable_in_place(values):
        return None
    first, last = rows.start * values.shape[1], rows.stop * values.shape[1]
    start = min(first, values.size - size)
    start -= (values.ctypes.data // 8 + start) % ALIGNMENT
    if start < 0 or start + size < last:
        return None
    return values.reshape(-1)[start : start + size], first - start
