"""The arrays of one model: its design matrix and its per-row vectors."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbin.array_types import FloatArray, Mask, RowSelection
from jaxbin.core.protocols import scale_response
from jaxbin.execution.design_matrix import DesignMatrix, concatenate_matrices
from jaxbin.execution.sparse_columns import build_parts


class RowData(NamedTuple):
    """The fields of `RowBlock`, for all rows. The per-row vectors have shape (rows,)."""

    x: DesignMatrix
    response: Any
    offset: FloatArray | None = None
    extras: Any = None

    @property
    def row_count(self) -> int:
        return len(self.x)

    @property
    def column_count(self) -> int:
        return self.x.column_count

    @property
    def is_sparse(self) -> bool:
        return self.x.is_sparse

    @property
    def vectors(self) -> tuple[Any, Any, Any]:
        """The per-row vectors, as the pytree that a row source slices."""
        return self.response, self.offset, self.extras

    @property
    def present_mask(self) -> Mask:
        """The rows that have a nonzero weight."""
        return find_present_rows(self.response)

    def take(self, rows: RowSelection) -> RowData:
        """Return the data of the selected `rows`."""
        return RowData(self.x.take(rows), *jax.tree.map(lambda values: values[rows], self.vectors))

    def mask_rows(self, excluded_mask: Mask) -> RowData:
        """Return a copy with zero weight in the rows of `excluded_mask`, of shape (rows,)."""
        return self._replace(response=scale_response(self.response, ~excluded_mask))

    def change_basis(self, basis: FloatArray, origin: FloatArray) -> RowData:
        """Reparametrize in coefficients z, where the current ones are `origin + basis @ z`."""
        x = self.x.change_basis(basis)
        if self.is_sparse:  # Trailing unit vectors of the basis select columns, which stay sparse.
            is_unit = (np.count_nonzero(basis, axis=0) == 1) & (basis.max(axis=0) == 1)
            if unit_count := int(np.cumprod(is_unit[::-1]).sum()):
                combined = [self.x @ column for column in basis.T[:-unit_count]]
                selected = map(self.x.get_column, basis.T[-unit_count:].argmax(axis=1))
                x = DesignMatrix(build_parts([*combined, *selected]))
        return self._replace(x=x, offset=self.compute_predictor(origin))

    def find_dense_columns(self) -> Mask | None:
        """Return the mask of columns that are processed densely, or None for a dense design."""
        return self.x.find_dense_columns() if self.is_sparse else None

    def fold[T](self, function: Callable[[RowData], T], combine: Callable[[T, T], T]) -> T:
        """Return `function(self)`: the interface of `StreamedRows`, with a single part."""
        return function(self)

    def compute_predictor(self, coef: FloatArray) -> FloatArray:
        """Return the linear predictor `x @ coef + offset`, of shape (rows,)."""
        eta = self.x @ coef
        return eta if self.offset is None else eta + self.offset


def find_present_rows(response: Any) -> Mask:
    """Return the mask of rows in which any field of `response` is nonzero."""
    return reduce(np.logical_or, response)


def concatenate_rows(parts: Sequence[RowData]) -> RowData:
    """Concatenate the rows of `parts`, which have the same columns."""
    vectors = jax.tree.map(lambda *arrays: np.concatenate(arrays), *(p.vectors for p in parts))
    return RowData(concatenate_matrices([part.x for part in parts]), *vectors)
