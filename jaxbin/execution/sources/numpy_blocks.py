"""Design blocks whose products need no compilation: dense by the array API, and sparse by SciPy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.design_blocks import DesignBlock
from jaxbin.execution import products
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.row_functions import map_rows
from jaxbin.execution.sparse_columns import hstack_sparse


@dataclass(frozen=True)
class ArrayBlock(DesignBlock):
    """NumPy or traced rows. The transposes move a trailing member axis to the front and back."""

    x: Any  # (rows, columns), or (members, rows, columns).

    @property
    def column_count(self) -> int:
        return self.x.shape[-1]

    def matvec(self, coef: Any) -> Any:
        return self.x.__array_namespace__().einsum("...np,...p->...n", self.x, coef.T).T

    def rmatvec(self, values: Any) -> Any:
        return self.x.__array_namespace__().einsum("...n,...np->...p", values.T, self.x).T

    def compute_gram(self, weights: Any) -> Any:
        return products.compute_weighted_gram(self.x, weights.T).T

    def sum_powers(self, weights: Any, power: int) -> Any:
        return ArrayBlock(abs(self.x) ** power).rmatvec(weights)

    def compute_quadratic_forms(self, matrix: Any) -> Any:
        return products.compute_quadratic_forms(self.x, matrix.T).T

    def scale_rows(self, values: Any) -> Any:
        """Return each row times its value, of shape (members, rows, columns)."""
        return (self.x * values.T[..., None]).reshape(-1, *self.x.shape[-2:])

    def map_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        return map_rows(function, *args)


@dataclass(frozen=True)
class SparseBlock(DesignBlock):
    """The rows of one model, split into dense and sparse columns."""

    dense: FloatArray
    sparse: Any  # In CSR format.
    is_dense: Mask  # (columns,)

    @classmethod
    def from_matrix(cls, x: DesignMatrix, is_dense: Mask) -> SparseBlock:
        return cls(
            x.select_columns(is_dense).read(slice(None)),
            x.select_columns(~is_dense).to_sparse(),
            is_dense,
        )

    @property
    def column_count(self) -> int:
        return self.is_dense.size

    def matvec(self, coef: Any) -> Any:
        # einsum avoids BLAS, whose threads keep spinning after a call.
        dense_part = np.einsum("ij,j->i", self.dense, coef[self.is_dense])
        return dense_part + self.sparse @ coef[~self.is_dense]

    def rmatvec(self, values: Any) -> Any:
        sums = np.empty(self.column_count)
        sums[self.is_dense] = np.einsum("ij,i->j", self.dense, values)
        sums[~self.is_dense] = self.sparse.T @ values
        return sums

    def compute_gram(self, weights: Any) -> Any:
        dense, sparse = np.flatnonzero(self.is_dense), np.flatnonzero(~self.is_dense)
        gram, weighted = np.zeros((self.column_count,) * 2), np.multiply(self.dense.T, weights).T
        gram[np.ix_(dense, dense)] = self.dense.T @ weighted
        gram[np.ix_(sparse, dense)] = cross = self.sparse.T @ np.ascontiguousarray(weighted)
        gram[np.ix_(dense, sparse)] = cross.T
        entries = (self._transposed @ products.scale_sparse_rows(self.sparse, weights)).tocoo()
        gram[sparse[entries.row], sparse[entries.col]] = entries.data
        return gram

    def sum_powers(self, weights: Any, power: int) -> Any:
        sums, sparse = np.empty(self.column_count), abs(self.sparse)
        sparse.data = reduce(np.multiply, [sparse.data] * power)
        sums[~self.is_dense] = sparse.T @ weights
        for j, column in zip(np.flatnonzero(self.is_dense), self.dense.T, strict=True):
            factors = np.abs(column) * weights if power == 3 else weights
            sums[j] = np.einsum("i,i,i", factors, column, column)
        return sums

    def compute_quadratic_forms(self, matrix: Any) -> Any:
        dense, sparse = self.is_dense, ~self.is_dense
        cross = self.dense @ matrix[dense][:, dense] + self.sparse @ (2 * matrix[:, dense][sparse])
        forms = products.compute_sparse_quadratic_forms(self.sparse, matrix[np.ix_(sparse, sparse)])
        return forms + np.einsum("ij,ij->i", cross, self.dense)

    def scale_rows(self, values: Any) -> Any:
        """Return each row times its value, as one CSR matrix in the design's column order."""
        rows = products.scale_sparse_rows(hstack_sparse([self.dense, self.sparse]), values)
        columns = np.argsort(~self.is_dense, stable=True)[rows.indices]
        return type(rows)((rows.data, columns, rows.indptr), shape=rows.shape)

    def map_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        return map_rows(function, *args)

    @cached_property
    def _transposed(self) -> Any:
        return self.sparse.T.tocsr()
