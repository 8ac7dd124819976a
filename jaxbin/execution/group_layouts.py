"""Two layouts of some whole groups, on which the same kernel runs.

A per-group array has shape (..., groups). The last axes of a per-row array are (rows,) in a
`FlatLayout`, and (rows of a group, groups) in a `LaneLayout`. An axis of nodes precedes those.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbin.core.design_blocks import vmap_rows
from jaxbin.execution.compilation import jit_on_host
from jaxbin.execution.group_chunks import build_sparse, map_elements, sum_by_code

_MAX_ITERATIONS = 200

type Step = Callable[[Any], tuple[Any, Any]]  # Returns the next state, and whether to continue.


class GroupLayout(Protocol):
    """The operations between rows, groups and nodes."""

    def expand_groups(self, values: Any) -> Any:
        """Return each row's entry of the per-group `values`."""

    def sum_rows(self, values: Any) -> Any:
        """Return each group's sum of the per-row `values`."""

    def sum_products(self, values: Any) -> Any:
        """Return `sum_rows` of `values` times each column of X, with a first axis of columns."""

    def sum_nodes(self, values: Any, axis: int = 0) -> Any:
        """Return the sum over an `axis` of nodes."""

    def map_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        """Apply a hashable function of scalars to per-row arrays. Only the first may have nodes."""

    def repeat_step(self, step: Step, state: Any) -> Any:
        """Apply `step` until it says to stop, and return the last state."""


@dataclass(frozen=True)
class FlatLayout(GroupLayout):
    """Groups of any sizes. Kernels run uncompiled, with the node axis innermost in memory."""

    x: Any  # (columns, rows)
    codes: Any
    group_count: int

    def expand_groups(self, values: Any) -> Any:
        return values.T.take(self.codes, axis=0).T

    def sum_rows(self, values: Any) -> Any:
        return sum_by_code(values.T, self.codes, self.group_count).T

    def sum_products(self, values: Any) -> Any:
        xp, (column_count, row_count), count = (
            self.x.__array_namespace__(),
            self.x.shape,
            self.group_count,
        )
        if values.ndim == 1:
            return sum_by_code(self.x.T, self.codes, count, values).T
        targets = (xp.arange(column_count)[:, None] * count + self.codes).ravel()
        sources = xp.tile(xp.arange(row_count), column_count)
        matrix = build_sparse(self.x.ravel(), targets, sources, (column_count * count, row_count))
        return (matrix @ values.T).reshape(column_count, count, len(values)).mT

    def sum_nodes(self, values: Any, axis: int = 0) -> Any:
        return values.__array_namespace__().ones(values.shape[axis]) @ values

    def map_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        return map_elements(function, *args)

    def repeat_step(self, step: Step, state: Any) -> Any:
        for _ in range(_MAX_ITERATIONS):
            state, is_running = step(state)
            if not is_running:
                break
        return state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LaneLayout(GroupLayout):
    """Groups that are padded to one size, across SIMD lanes. Kernels are compiled.

    Sums are unrolled, since XLA vectorizes those and not its reductions.
    """

    x: Any  # (columns, rows of a group, groups)

    def expand_groups(self, values: Any) -> Any:
        return jnp.broadcast_to(values[..., None, :], (*values.shape[:-1], *self.x.shape[1:]))

    def sum_rows(self, values: Any) -> Any:
        return self.sum_nodes(values, -2)

    def sum_products(self, values: Any) -> Any:
        return self.sum_rows((self.x if values.ndim == 2 else self.x[:, None]) * values)

    def sum_nodes(self, values: Any, axis: int = 0) -> Any:
        terms = (
            lax.index_in_dim(values, i, axis % values.ndim, False)
            for i in range(values.shape[axis])
        )
        return lax.optimization_barrier(reduce(operator.add, terms))

    def map_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        mapped = partial(vmap_rows, function)
        if args[0].ndim == 3:  # What depends only on the other arguments is computed once.
            return lax.optimization_barrier(
                jax.vmap(lambda first: mapped(first, *args[1:]))(args[0])
            )
        return lax.optimization_barrier(mapped(*args))

    def repeat_step(self, step: Step, state: Any) -> Any:
        def run_step(carry: Any) -> Any:
            return *step(carry[0]), carry[2] + 1

        initial = state, np.True_, 0
        return lax.while_loop(lambda c: c[1] & (c[2] < _MAX_ITERATIONS), run_step, initial)[0]


@jit_on_host("kernel")
def run_on_lanes(kernel: Callable[..., Any], layout: LaneLayout, args: Any) -> Any:
    """Return `kernel(layout, *args)`, compiled for the CPU."""
    return kernel(layout, *args)
