"""Weighted least squares on the dummies of several factors, which are never formed.

The factor with the most levels is the *primary* one. It is eliminated exactly, within each chunk of
its groups. The levels of the *secondary* factors are numbered consecutively, and their Schur
complement is solved densely if it is small, and otherwise by preconditioned conjugate gradients.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.config import CONFIG
from jaxbin.data.groups import Grouping
from jaxbin.execution.group_chunks import Backend, build_sparse, build_summations
from jaxbin.execution.scheduler import check_cancelled
from jaxbin.solvers.convergence_checks import NoMaximumError
from jaxbin.solvers.grouped.intercepts import TINY

EXACT_TOLERANCE = 1e-12
_MAX_CG_ITERATIONS = 50_000
_ROWS_PER_SECONDARY_LEVEL = 8  # So that a chunk's sums by level cost less than its rows.


class Chunk(NamedTuple):
    """Some whole groups of the primary factor."""

    rows: IndexArray  # On the host.
    groups: IndexArray  # On the host. The primary level of each group.
    codes: Any  # Each row's group in the chunk.
    secondary_codes: list[Any]
    # Sparse matrices that sum the rows by group, and by each secondary factor's level.
    group_sums: Any
    level_sums: list[Any]


class Elimination(NamedTuple):
    """A chunk's part of the normal equations, for some columns, without the primary factor."""

    group_weights: Any  # (groups,)
    means: Any  # (groups, columns)
    cross: list[Any]  # For each secondary factor, the weights by group and level.
    right_side: Any  # (levels, columns)
    diagonal: Any  # (levels,). Each secondary level's total weight.
    couplings: list[Any]  # The weights by pair of levels of two secondary factors.


@dataclass(frozen=True)
class Panel:
    """The factors of some rows. Use it inside `backend.enter_scope()`."""

    backend: Backend
    chunks: list[Chunk]
    primary: int  # The index of the primary factor.
    level_count: int  # Of all secondary factors.
    is_dense: bool

    @classmethod
    def from_grouping(cls, grouping: Grouping, row_mask: Mask, backend: Backend) -> Panel:
        """Split the rows in `row_mask`, of which there must be some, into chunks."""
        counts, rows = list(map(len, grouping.levels)), np.flatnonzero(row_mask)
        primary = int(np.argmax(counts))
        others = [index for index in range(len(counts)) if index != primary]
        *starts, level_count = np.cumsum([0, *(counts[index] for index in others)]).tolist()
        target_rows = max(CONFIG.group_chunk_rows, _ROWS_PER_SECONDARY_LEVEL * level_count)

        def build_chunk(part: Any) -> Chunk:
            codes = [grouping.codes[i][part.rows] + s for i, s in zip(others, starts, strict=True)]
            group_codes, codes = backend.put_arrays((part.codes, codes))
            counts = [part.groups.size, *[level_count] * len(codes)]
            group_sums, *level_sums = build_summations([group_codes, *codes], counts)
            return Chunk(part.rows, part.groups, group_codes, codes, group_sums, level_sums)

        parts = backend.split_groups(grouping.codes[primary], rows, target_rows)
        dense_cost = (counts[primary] + 10 * level_count) * level_count**2
        is_dense = dense_cost <= CONFIG.dense_effect_operations_per_row * (rows.size + 10_000)
        return cls(backend, backend.map_chunks(build_chunk, parts), primary, level_count, is_dense)

    def split_rows(self, values: FloatArray) -> list[Any]:
        """Return each chunk's part of `values`, which has an entry for every row of the design."""
        return [self.backend.put_arrays(values[chunk.rows]) for chunk in self.chunks]

    def merge_rows(self, parts: Sequence[Any], out: FloatArray) -> FloatArray:
        """Write the chunks' `parts` into their rows of `out`, and return it."""
        for chunk, part in zip(self.chunks, parts, strict=True):
            out[chunk.rows] = part
        return out

    def eliminate_groups(self, chunk: Chunk, weights: Any, products: Any) -> Elimination:
        """Eliminate the chunk's groups. `products`, (rows, columns), includes the `weights`."""
        group_count, level_count = len(chunk.groups), self.level_count
        group_weights = abs(chunk.group_sums @ weights) + TINY
        means = chunk.group_sums @ products / group_weights[:, None]
        if not (secondary := chunk.secondary_codes):
            return Elimination(group_weights, means, [], None, None, [])
        shape = group_count, level_count
        cross = [build_sparse(weights, chunk.codes, codes, shape) for codes in secondary]
        cross = [_add_all(matrix.toarray() for matrix in cross)] if self.is_dense else cross
        right_side = _add_all(matrix @ products for matrix in chunk.level_sums)
        right_side -= sum(matrix.T @ means for matrix in cross)
        diagonal = _add_all(matrix @ weights for matrix in chunk.level_sums)
        square = level_count, level_count
        couplings = [build_sparse(weights, *pair, square) for pair in permutations(secondary, 2)]
        return Elimination(group_weights, means, cross, right_side, diagonal, couplings)

    def solve_secondary(
        self, parts: Sequence[Elimination], start: Any, squares: Any, tolerance: float
    ) -> tuple[Any, FloatArray]:
        """Regress the columns on the secondary levels, within the primary groups.

        Args:
            parts: The chunks' `eliminate_groups`.
            start: An approximate solution, or None.
            squares: Each column's weighted sum of squares, which scales `tolerance`.
            tolerance: On the residual of conjugate gradients.

        Returns:
            The coefficients, of shape (levels, columns), and the explained part of the columns'
            Gram matrix, whose error is of second order in the residual.
        """
        column_count = parts[0].means.shape[1]
        if not self.level_count:
            return None, np.zeros((column_count, column_count))
        right_side: Any = sum(part.right_side for part in parts)
        diagonal: Any = sum(part.diagonal for part in parts)
        if self.is_dense:
            schur = np.diag(diagonal) + sum(self.backend.map_chunks(_compute_off_diagonal, parts))
            scale = 1 / np.sqrt(np.abs(diagonal) + TINY)
            values, vectors = np.linalg.eigh(np.asarray(schur) * scale * scale[:, None])
            root = (vectors * scale[:, None])[:, abs(values) > 1e-13]
            root /= np.sqrt(abs(values[abs(values) > 1e-13]))
            whitened = root.T @ np.asarray(right_side)
            return self.backend.put_arrays(root @ whitened), whitened.T @ whitened

        def multiply_schur(matrix: Any) -> Any:
            products = self.backend.map_chunks(
                lambda part: _multiply_off_diagonal(part, matrix), parts
            )
            return sum(products, diagonal[:, None] * matrix)

        solution, residual = _run_conjugate_gradients(
            multiply_schur,
            right_side,
            abs(diagonal) + TINY,
            start,
            self.backend.put_arrays(squares),
            tolerance,
        )
        explained = np.asarray(solution.T @ (right_side + residual))
        return solution, (explained + explained.T) / 2

    def project_columns(self, weights: Sequence[Any], columns: Sequence[Any]) -> list[Any]:
        """Return the fitted values of each chunk's `columns`, which have shape (rows, columns)."""
        return self.backend.map_chunks(
            expand_effects, self.chunks, *self.regress_columns(weights, columns)
        )

    def regress_columns(
        self, weights: Sequence[Any], columns: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Return each chunk's primary and secondary coefficients in `project_columns`."""

        def eliminate_chunk(chunk: Chunk, weights: Any, columns: Any) -> tuple[Elimination, Any]:
            products = columns * weights[:, None]
            return self.eliminate_groups(chunk, weights, products), abs(products * columns).sum(
                axis=0
            )

        results = self.backend.map_chunks(eliminate_chunk, self.chunks, weights, columns)
        parts, squares = zip(*results, strict=True)
        secondary, _ = self.solve_secondary(parts, None, sum(squares), EXACT_TOLERANCE)
        primary = self.backend.map_chunks(
            lambda p: p.means - compute_secondary_means(p, secondary), parts
        )
        return primary, [secondary] * len(parts)

    def drop_secondary(self) -> Panel:
        """Return the panel of the primary factor alone."""
        chunks = [chunk._replace(secondary_codes=[]) for chunk in self.chunks]
        return replace(self, chunks=chunks, level_count=0)


def compute_secondary_means(part: Elimination, secondary: Any) -> Any:
    """Return each group's weighted mean of `secondary`, of shape (levels,) or (levels, columns)."""
    if not part.cross:
        return 0.0
    totals = _add_all(matrix @ secondary for matrix in part.cross)
    return (totals.T / part.group_weights).T


def expand_effects(chunk: Chunk, primary: Any, secondary: Any) -> Any:
    """Return each row's sum of its `primary` and `secondary` effects."""
    terms = (secondary.take(codes, axis=0) for codes in chunk.secondary_codes)
    return sum(terms, primary.take(chunk.codes, axis=0))


def _add_all(arrays: Iterable[Any]) -> Any:
    """Return the sum. Unlike `sum`, it does not copy a single array."""
    return reduce(operator.add, arrays)


def _compute_off_diagonal(part: Elimination) -> Any:
    """Return a dense chunk's part of the Schur complement, without `part.diagonal`."""
    (cross,) = part.cross
    return sum(m.toarray() for m in part.couplings) - (cross.T / part.group_weights).dot(cross)


def _multiply_off_diagonal(part: Elimination, matrix: Any) -> Any:
    means = compute_secondary_means(part, matrix)
    return sum(m @ matrix for m in part.couplings) - sum(m.T @ means for m in part.cross)


def _run_conjugate_gradients(
    multiply_schur: Callable[[Any], Any],
    right_side: Any,
    diagonal: Any,
    start: Any,
    squares: Any,
    tolerance: float,
) -> tuple[Any, Any]:
    """Solve a consistent, semidefinite system for each column. Return the solution and residual.

    SciPy's `cg` takes one column at a time, and so would read the rows once for each.
    """
    xp, preconditioner = right_side.__array_namespace__(), 1 / diagonal[:, None]
    solution = xp.zeros_like(right_side) if start is None else start
    residual = right_side if start is None else right_side - multiply_schur(start)
    direction, previous_norms = 0.0, 1.0
    for _ in range(_MAX_CG_ITERATIONS):
        check_cancelled()
        scaled = residual * preconditioner
        norms = xp.einsum("lk,lk->k", residual, scaled)
        if not (is_active := norms > tolerance**2 * squares).any():
            return solution, residual
        direction = scaled + norms / (previous_norms + TINY) * direction
        product = multiply_schur(direction)
        curvatures = xp.einsum("lk,lk->k", direction, product)
        # A column stops at a direction without curvature, which a link that is not concave gives.
        squares = xp.where(curvatures > 0, squares, xp.inf)
        steps = norms / xp.where(is_active & (curvatures > 0), curvatures, xp.inf)
        solution, residual = solution + steps * direction, residual - steps * product
        previous_norms = norms
    raise NoMaximumError(
        f"The absorbed effects did not converge in {_MAX_CG_ITERATIONS:,} inner iterations, as few "
        "rows connect the levels. Merge levels, or absorb fewer factors."
    )
