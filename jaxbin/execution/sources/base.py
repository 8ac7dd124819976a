"""What the row sources of one model have in common, and sums over blocks of rows."""

import operator
from collections.abc import Callable
from copy import copy
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.core.protocols import Kernel, RowSource
from jaxbin.execution.compilation import jit_on_host
from jaxbin.execution.row_data import RowData


class HostSource(RowSource):
    """The rows of one model, as a row source that takes and returns NumPy arrays."""

    row_data: RowData
    is_resident = False  # Whether `run` compiles its function, with all of the rows as an argument.
    is_io_bound = False  # Whether reading the rows costs more than computing a Hessian from them.
    allows_subsampling = True  # Whether a fit to a subsample can save time.
    padded_column_count: int | None = None  # If the design has extra columns of zeros.

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(source, *args)` for a row source over the same rows."""
        return function(self, *args)

    def map_members(self, function: Callable[..., Any], *args: Any) -> Any:
        return _call_compiled(function, args)

    def with_rows(self, row_data: RowData) -> Self:
        """Return a source for other rows with the same columns, which shares any buffers."""
        source = copy(self)
        source.row_data = row_data
        return source


def reduce_source(kernel: Kernel, source: RowSource, *args: Any) -> Any:
    """`source.reduce_blocks`, as a function for `HostSource.run`."""
    return source.reduce_blocks(kernel, *args)


def add_pytrees[T](a: T, b: T) -> T:
    """Return the sum of two pytrees, without warnings of overflow."""
    with np.errstate(all="ignore"):
        return jax.tree.map(operator.add, a, b)


def sum_block_terms[T](compute_term: Callable[[Array], T], block_count: Array) -> T:
    """Inside a program, return the sum of `compute_term(index)` over the block indices."""
    compute_term = jax.jit(compute_term)  # So that `eval_shape` and the loop share one trace.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_term, block_count))

    def add_term(index: Array, total: T) -> T:
        return jax.tree.map(jnp.add, total, compute_term(index))

    return lax.fori_loop(0 * block_count, block_count, add_term, zeros)


@jit_on_host("function")
def _call_compiled(function: Callable[..., Any], args: tuple[Any]) -> Any:
    return function(*args)
