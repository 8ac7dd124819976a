"""The design matrix: a view of the caller's arrays, read in blocks to avoid a full copy."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.array_types import FloatArray, Mask, NumericArray, RowSelection
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.device_arrays import DeviceArrayProxy, apply_where_stored
from jaxbin.execution.placement import Placement
from jaxbin.execution.sparse_columns import SparseColumns, build_parts, hstack_sparse, stack_rows
from jaxbin.execution.threads import map_parallel, split_range

_MAX_SPARSE_DENSITY = 0.25  # A column with a higher fraction of nonzeros is faster as dense.
_READ_BLOCK_ELEMENTS = 2**16
_PRODUCT_BLOCK_ELEMENTS = 2**20


@dataclass(frozen=True)
class DesignMatrix:
    """The matrix `hstack([1, *parts]) @ basis`, where the ones and the basis are optional.

    Each part has shape (rows, its columns). It is a NumPy array of any real dtype and memory order,
    a CSR matrix, or a `DeviceArrayProxy`.
    """

    parts: tuple[Any, ...]
    intercept: bool = False
    basis: FloatArray | None = None
    # Marks the parts' leading columns that were rounded to float32, overriding their dtypes.
    float32_mask: Mask | None = None

    def __len__(self) -> int:
        return int(self.parts[0].shape[0])

    @cached_property
    def column_count(self) -> int:
        if self.basis is not None:
            return self.basis.shape[1]
        return self.intercept + sum(part.shape[1] for part in self.parts)

    @cached_property
    def is_sparse(self) -> bool:
        return self.basis is None and any(map(is_sparse, self.parts))

    @property
    def placement(self) -> Placement | None:
        """The placement of the first part that is on devices, or None if all are on the host."""
        return next(
            (part.placement for part in self.parts if isinstance(part, DeviceArrayProxy)), None
        )

    def is_finite(self) -> bool:
        """Return whether all stored values are finite, without densifying or transferring them."""
        arrays = (part.data if is_sparse(part) else part for part in self.parts)
        return all(
            apply_where_stored(lambda v: v.__array_namespace__().isfinite(v).all(), a)
            for a in arrays
        )

    def find_float32_columns(self) -> Mask:
        """Return the mask of columns rounded to float32. It is all false if there is a `basis`."""
        if self.basis is not None:
            return np.zeros(self.column_count, bool)
        is_float32 = [part.dtype == np.float32 for part in self.parts]
        mask = np.repeat(is_float32, [part.shape[1] for part in self.parts]).astype(bool)
        if self.float32_mask is not None:
            mask[: self.float32_mask.size] = self.float32_mask
        return np.r_[np.zeros(int(self.intercept), bool), mask]

    def find_dense_columns(self) -> Mask:
        """Return the mask of columns that are stored densely, or are faster to process densely."""

        def find_in_part(part: Any) -> Mask:
            if not is_sparse(part):
                return np.ones(part.shape[1], bool)
            return np.bincount(part.indices, minlength=part.shape[1]) > max_nonzeros

        max_nonzeros = _MAX_SPARSE_DENSITY * len(self)
        return np.concatenate([np.ones(int(self.intercept), bool), *map(find_in_part, self.parts)])

    def to_sparse(self) -> Any:
        """Return the intercept and the parts as one float64 CSR matrix, ignoring any `basis`."""
        return hstack_sparse(
            [np.ones((len(self), 1)), *self.parts] if self.intercept else self.parts
        )

    def write(self, rows: RowSelection, out: FloatArray) -> None:
        """Write the selected `rows` into `out`, of shape (selected rows, column_count)."""
        if self.basis is not None:
            np.matmul(replace(self, basis=None).read(rows), self.basis, out=out)
            return
        column = int(self.intercept)
        out[:, :column] = 1
        for part in self.parts:
            out[:, column : column + part.shape[1]] = to_castable(part[rows])
            column += part.shape[1]

    def read(self, rows: RowSelection) -> FloatArray:
        """Return a dense float64 copy of `rows`, of shape (selected rows, column_count)."""
        part = self.parts[0]
        is_row_major = part.shape[1] > 8 and (is_sparse(part) or part.strides[0] > part.strides[1])
        row_count = len(range(len(self))[rows] if isinstance(rows, slice) else rows)
        out = np.empty((row_count, self.column_count), order="C" if is_row_major else "F")
        self.write(rows, out)
        return out

    def read_sample(self, row_count: int) -> FloatArray:
        """Return at most `row_count` evenly spaced rows. Only they are copied from a device."""
        return self.take(slice(0, None, len(self) // row_count + 1)).read(slice(None))

    def concatenate_on_device(self) -> Array:
        """Return the parts as one device array. The caller enters the placement's scope."""
        arrays = [
            part.array if isinstance(part, DeviceArrayProxy) else to_castable(part)
            for part in self.parts
        ]
        return jnp.concatenate(arrays, axis=1) if len(arrays) > 1 else jnp.asarray(arrays[0])

    def read_on_device(self) -> Array:
        """Return all rows as a float64 device array. The caller enters the placement's scope."""
        if self.placement is None:
            return jnp.asarray(self.read(slice(None)))
        return expand_stored_rows(self.concatenate_on_device(), self.intercept, self.basis)

    def get_column(self, index: Any) -> Any:
        """Return a view of column `index`, of shape (rows,), ignoring any `basis`."""
        if self.intercept and index == 0:
            return np.broadcast_to(1.0, len(self))
        index -= self.intercept
        part_index = bisect_right(self._part_starts, index) - 1
        part, index = self._column_sources[part_index], index - self._part_starts[part_index]
        return part[index] if isinstance(part, SparseColumns) else part[:, index]

    def take(self, rows: RowSelection) -> DesignMatrix:
        """Return the matrix of the selected `rows`. Parts that are on devices stay there."""
        parts = (
            part.select(rows) if isinstance(part, DeviceArrayProxy) else part[rows]
            for part in self.parts
        )
        return replace(self, parts=tuple(parts))

    def select_columns(self, column_mask: Mask) -> DesignMatrix:
        """Return the matrix of the columns in `column_mask`. It must not have a `basis`."""
        if column_mask.all():
            return self
        indices = np.flatnonzero(column_mask[self.intercept :]) + self.intercept
        parts = build_parts(map(self.get_column, indices)) or (np.empty((len(self), 0)),)
        intercept = self.intercept and bool(column_mask[0])
        return DesignMatrix(parts, intercept, float32_mask=self.find_float32_columns()[indices])

    def change_basis(self, basis: FloatArray) -> DesignMatrix:
        """Return it with this `basis`, of shape (stored columns, new columns), replacing any."""
        return replace(self, basis=basis)

    def iterate_blocks(self) -> Iterator[tuple[slice, FloatArray]]:
        """Yield the row slice and the dense values of each cache-sized block."""
        length = max(_READ_BLOCK_ELEMENTS // max(self.column_count, 1), 4 * self.column_count)
        return ((rows, self.read(rows)) for rows in split_range(0, len(self), length))

    def __matmul__(self, vector: FloatArray) -> FloatArray:
        """Return the product with `vector`, as a NumPy array of shape (rows,)."""
        vector = vector if self.basis is None else self.basis @ vector
        slopes = vector[self.intercept :]
        if self.placement is not None:
            with self.placement.enter_scope():
                product = _matvec_on_device(self.concatenate_on_device(), slopes)
                return np.asarray(product) + (vector[0] if self.intercept else 0.0)
        stored, product = DesignMatrix(self.parts), np.empty(len(self))
        if stored.is_sparse:
            pairs = zip(self.parts, np.split(slopes, self._part_starts[1:]), strict=True)
            return sum((part @ beta for part, beta in pairs), vector[0] * self.intercept)

        def multiply_block(rows: slice) -> None:
            block = self.parts[0][rows] if len(self.parts) == 1 else stored.read(rows)
            # einsum avoids BLAS, whose threads would busy-wait after the call.
            np.einsum("ij,j->i", block, slopes, out=product[rows], casting="same_kind")
            if self.intercept:
                product[rows] += vector[0]

        block_length = max(_PRODUCT_BLOCK_ELEMENTS // (vector.size + 8), 1)
        map_parallel(multiply_block, split_range(0, len(self), block_length))
        return product

    @cached_property
    def _part_starts(self) -> list[int]:
        return [0, *accumulate(part.shape[1] for part in self.parts[:-1])]

    @cached_property
    def _column_sources(self) -> list[Any]:
        return [SparseColumns(part) if is_sparse(part) else part for part in self.parts]


def select_stored_rows(stored: Array, rows: Array, length: int) -> Array:
    """Return the rows at the indices `rows` or, if that is a scalar, `length` rows from it."""
    return stored[rows.ravel()] if rows.ndim else lax.dynamic_slice_in_dim(stored, rows, length)


def expand_stored_rows(stored: Array, intercept: bool, basis: Any) -> Array:
    """Return the float64 design of the rows `stored`, of shape (rows, the parts' columns)."""
    x = jnp.pad(stored.astype(float), ((0, 0), (int(intercept), 0)), constant_values=1)
    return x if basis is None else x @ basis


@jit_on_device()
def _matvec_on_device(x: Array, vector: Array) -> Array:
    return (x * vector).sum(axis=1)  # Unlike `@`, this fuses the conversion from float32.


def concatenate_matrices(matrices: Sequence[DesignMatrix]) -> DesignMatrix:
    """Concatenate the rows of `matrices` into one part, which is sparse if any of them is."""
    sparse = any(x.is_sparse for x in matrices)
    part = stack_rows([x.to_sparse() if sparse else x.read(slice(None)) for x in matrices])
    return DesignMatrix((part,), float32_mask=matrices[0].find_float32_columns())


def is_sparse(values: Any) -> bool:
    """Return whether `values` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(values, "toarray")


def to_castable(values: Any) -> NumericArray:
    """Return `values` as a dense array. Booleans become uint8, which casts to float 8× faster."""
    if is_sparse(values):
        return values.toarray()
    return values.view(np.uint8) if values.dtype == bool else values
