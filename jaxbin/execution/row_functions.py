"""Evaluating a JAX function of scalars at every element of some arrays.

Traced arrays are vmapped. Short NumPy arrays go through the function's translation to NumPy, and
long ones through one compiled program. So code written with `map_rows` runs both inside a program
and, uncompiled, on the host.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.core.design_blocks import vmap_rows
from jaxbin.execution.compilation import jit_on_host
from jaxbin.execution.design_matrix import to_castable
from jaxbin.execution.numpy_programs import translate_function
from jaxbin.execution.program_cache import get_program
from jaxbin.execution.sources.cpu_buffers import allocate_aligned
from jaxbin.execution.threads import split_range

BLOCK_LENGTH, BUFFER_LENGTH = 1024, 32768
MAX_NUMPY_LENGTH = 8192  # Up to this, a compiled program would save under 1 ms in each call.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Structure:
    """A pytree definition that a compiled program can return."""

    treedef: Any


def map_rows(function: Callable[..., Any], *args: Any) -> Any:
    """Return the pytree of arrays that `vmap_rows` would, for NumPy or traced arrays."""
    stacked, structure = _evaluate(function, args)
    return jax.tree.unflatten(structure.treedef, list(stacked))


def map_rows_stacked(function: Callable[..., Any], *args: Any, total_size: float = 0) -> Any:
    """Return the leaves of `map_rows`, stacked along a new first axis.

    If the arrays are one block of a result, `total_size` is the size of the whole. Every block is
    then evaluated with the same rounding, so that equal rows have equal values.
    """
    return _evaluate(function, args, total_size)[0]


def _evaluate(
    function: Callable[..., Any], args: Any, total_size: float = 0
) -> tuple[Any, _Structure]:
    leaves, treedef = jax.tree.flatten(args)
    if isinstance(leaves[0], Array):
        return _stack_outputs(vmap_rows(function, *args))
    if max(leaves[0].size, total_size) <= MAX_NUMPY_LENGTH:
        program = get_program((function, treedef), translate_function, function, treedef)
        if program.output_treedef is not None:
            outputs = program([np.asarray(values, float) for values in leaves], leaves[0].shape)
            return outputs, _Structure(program.output_treedef)
    return _evaluate_compiled(function, treedef, leaves)


def _evaluate_compiled(function: Any, treedef: Any, leaves: list[Any]) -> tuple[Any, _Structure]:
    # The per-row vectors of a batch are transposed views, which are flattened in memory order.
    shape = leaves[0].shape
    order: Any = "F" if leaves[0].flags.fnc else "C"
    leaves = [
        to_castable(v if v.shape == shape else np.broadcast_to(v, shape)).ravel(order)
        if v.ndim
        else v
        for v in map(np.asarray, leaves)
    ]
    size, outputs = math.prod(shape), None
    buffer = allocate_aligned((len(leaves), BUFFER_LENGTH))
    for rows in split_range(0, max(size, 1), BUFFER_LENGTH):
        row_count = min(rows.stop, size) - rows.start
        block_count = math.ceil(row_count / BLOCK_LENGTH)
        for target, values in zip(buffer, leaves, strict=True):
            target[:row_count] = values[rows] if values.ndim else values
        buffer[:, row_count : block_count * BLOCK_LENGTH] = 0
        result, structure = _evaluate_buffer(function, treedef, buffer, block_count)
        outputs = np.empty((len(result), size)) if outputs is None else outputs
        outputs[:, rows] = result[:, :row_count]
    assert outputs is not None
    if order == "F":
        return np.moveaxis(outputs.reshape(-1, *shape[::-1]).T, -1, 0), structure
    return outputs.reshape(len(outputs), *shape), structure


def _stack_outputs(outputs: Any) -> tuple[Array, _Structure]:
    # If fused with the stacking, the arithmetic would not be vectorized.
    leaves, treedef = jax.tree.flatten(lax.optimization_barrier(outputs))
    return jnp.array(leaves), _Structure(treedef)


@jit_on_host("function", "treedef")
def _evaluate_buffer(
    function: Callable[..., Any], treedef: Any, buffer: Array, block_count: Array
) -> tuple[Array, _Structure]:
    """Evaluate the first `block_count` blocks of `BLOCK_LENGTH` columns."""

    @jax.jit  # So that `eval_shape` and the loop share one trace.
    def evaluate(block: Array) -> tuple[Array, _Structure]:
        return _stack_outputs(vmap_rows(function, *jax.tree.unflatten(treedef, list(block))))

    def fill_block(index: Array, outputs: Array) -> Array:
        result, _ = evaluate(
            lax.dynamic_slice_in_dim(buffer, index * BLOCK_LENGTH, BLOCK_LENGTH, 1)
        )
        return lax.dynamic_update_slice_in_dim(outputs, result, index * BLOCK_LENGTH, 1)

    result, structure = jax.eval_shape(evaluate, buffer[:, :BLOCK_LENGTH])
    outputs = lax.empty((len(result), BUFFER_LENGTH), float)
    return lax.fori_loop(0, block_count, fill_block, outputs), structure
