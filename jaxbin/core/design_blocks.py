"""Blocks of design-matrix rows, one class for each memory layout.

Kernels reach X only through the products of `DesignBlock`. A per-row vector has shape (rows,) for
one model and (rows, members) for a batch, and parameters likewise have a trailing member axis,
which is the axis that SIMD instructions vectorize.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.core.linalg import (
    PackedTriangle,
    Triangle,
    compute_weighted_gram,
    extend_triangle,
    get_packed_indices,
)

_MAX_ELEMENTWISE_COLUMNS = 8  # Above this, an accelerator's matrix-product kernels are faster.


def vmap_rows(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a function of scalars to pytrees of arrays, broadcast to the first array's shape."""
    shape = jax.tree.leaves(args)[0].shape
    for _ in shape:
        function = jax.vmap(function)
    return function(*jax.tree.map(lambda values: jnp.broadcast_to(values, shape), args))


class DesignBlock(Protocol):
    """The products of a block of X that kernels need. Shapes omit any trailing member axis."""

    @property
    def column_count(self) -> int: ...

    def matvec(self, coef: Any) -> Any:
        """Return X @ coef, of shape (rows,)."""

    def rmatvec(self, values: Any) -> Any:
        """Return X.T @ values, of shape (columns,)."""

    def compute_gram(self, weights: Any) -> Triangle:
        """Return the upper triangle of X.T @ diag(weights) @ X."""

    def sum_powers(self, weights: Any, power: int) -> Any:
        """Return Σ weight × |x| ** power for each column."""

    def compute_quadratic_forms(self, matrix: Any) -> Any:
        """Return x @ matrix @ x for each row x."""

    def sum_rows(self, values: Any) -> Any:
        """Return the sum of a per-row vector."""
        return values.sum(axis=0)

    def map_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        """Apply a hashable JAX function of scalars to each row, as `vmap_rows` does."""
        return vmap_rows(function, *args)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseBlock(DesignBlock):
    """The rows of one model. XLA copies `x` unless each product follows its memory order."""

    x: Array  # (rows, columns)
    is_column_major: bool = field(default=False, metadata={"static": True})

    @property
    def column_count(self) -> int:
        return self.x.shape[1]

    def matvec(self, coef: Array) -> Array:
        return coef @ self.x.T if self.is_column_major else self.x @ coef

    def rmatvec(self, values: Array) -> Array:
        return self.x.T @ values if self.is_column_major else values @ self.x

    def compute_gram(self, weights: Array) -> Triangle:
        return compute_weighted_gram(self.x, weights)

    def sum_powers(self, weights: Array, power: int) -> Array:
        return replace(self, x=jnp.abs(self.x) ** power).rmatvec(weights)

    def compute_quadratic_forms(self, matrix: Array) -> Array:
        return jnp.ones(self.column_count) @ (matrix @ self.x.T * self.x.T)

    def scale_rows(self, values: Array) -> Array:
        """Return each row times its value, with a leading axis of one member."""
        return (self.x * values[:, None])[None]


@dataclass(frozen=True)
class SharedBlock(DesignBlock):
    """Rows common to all members of a batch, so that each product is one matrix product."""

    x: Array  # (columns, rows)

    @property
    def column_count(self) -> int:
        return len(self.x)

    def matvec(self, coef: Array) -> Array:
        return self.x.T @ coef

    def rmatvec(self, values: Array) -> Array:
        return self.x @ values

    def compute_gram(self, weights: Array) -> Triangle:
        return PackedTriangle(self._multiply_column_pairs() @ weights)

    def sum_powers(self, weights: Array, power: int) -> Array:
        return jnp.abs(self.x) ** power @ weights

    def compute_quadratic_forms(self, matrix: Array) -> Array:
        i, j = get_packed_indices(self.column_count)
        multiplicity = np.where(i == j, 1.0, 2.0)[:, None]
        return self._multiply_column_pairs().T @ (matrix[i, j] * multiplicity)

    def sum_rows(self, values: Array) -> Array:
        # Two rows of ones select XLA's matrix-product kernel, which is faster than its reduction.
        return (jnp.ones((2, len(values))) @ values).max(axis=0)

    def _multiply_column_pairs(self) -> Array:
        i, j = get_packed_indices(self.column_count)
        return self.x[i] * self.x[j]


@dataclass(frozen=True)
class ExtendedBlock(DesignBlock):
    """Shared columns followed by one column that differs between members, as in a scan."""

    shared: SharedBlock
    last_column: Array  # (rows, members)

    @property
    def column_count(self) -> int:
        return self.shared.column_count + 1

    def matvec(self, coef: Array) -> Array:
        return self.shared.matvec(coef[:-1]) + self.last_column * coef[-1]

    def rmatvec(self, values: Array) -> Array:
        return jnp.vstack([self.shared.rmatvec(values), self.sum_rows(self.last_column * values)])

    def compute_gram(self, weights: Array) -> Triangle:
        return extend_triangle(
            self.shared.compute_gram(weights), self.rmatvec(self.last_column * weights)
        )

    def sum_powers(self, weights: Array, power: int) -> Array:
        last = self.sum_rows(jnp.abs(self.last_column) ** power * weights)
        return jnp.vstack([self.shared.sum_powers(weights, power), last])

    def compute_quadratic_forms(self, matrix: Array) -> Array:
        cross = 2 * self.shared.matvec(matrix[:-1, -1]) + self.last_column * matrix[-1, -1]
        return self.shared.compute_quadratic_forms(matrix[:-1, :-1]) + self.last_column * cross

    def sum_rows(self, values: Array) -> Array:
        return self.shared.sum_rows(values)


@dataclass(frozen=True)
class PerMemberBlock(DesignBlock):
    """A separate X for each member. The matrices are small, so the products are elementwise."""

    x: Array  # (rows, columns, members)
    is_unrolled: bool = True  # On a CPU, XLA vectorizes an unrolled sum but not always a reduction.

    @property
    def column_count(self) -> int:
        return self.x.shape[1]

    def matvec(self, coef: Array) -> Array:
        return (self.x * coef).sum(axis=1)

    def rmatvec(self, values: Array) -> Array:
        return self._sum_terms(jnp.multiply, self.x, values)

    def compute_gram(self, weights: Array) -> Triangle:
        if self.column_count > _MAX_ELEMENTWISE_COLUMNS and not self.is_unrolled:
            return jnp.einsum("nim,njm->ijm", self.x * weights[:, None], self.x)
        return self._sum_terms(lambda x, w: (x * w)[:, None] * x, self.x, weights)

    def sum_powers(self, weights: Array, power: int) -> Array:
        return self._sum_terms(lambda x, w: jnp.abs(x) ** (power - 2) * w * x * x, self.x, weights)

    def compute_quadratic_forms(self, matrix: Array) -> Array:
        def add_column(j: Array, total: Array) -> Array:
            return total + self.x[:, j] * self.matvec(matrix[j])

        return lax.fori_loop(0, self.column_count, add_column, jnp.zeros_like(self.x[:, 0]))

    def sum_rows(self, values: Array) -> Array:
        return self._sum_terms(lambda value: value, values)

    def _sum_terms(self, compute_term: Callable[..., Array], *arrays: Array) -> Array:
        if not self.is_unrolled:
            return jax.vmap(compute_term)(*arrays).sum(axis=0)
        terms = [compute_term(*row) for row in zip(*map(jnp.unstack, arrays), strict=True)]
        return sum(terms[1:], terms[0])
