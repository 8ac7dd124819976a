"""Execution of a sampler for a set of replicates.

The key of replicate r is `fold_in(key(seed), r)`, so its draws do not depend on the other
replicates or on how they are chunked.
"""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src import config as jax_config  # JAX exports no scope for most of these settings.
from jax.sharding import Mesh

from jaxbin.array_types import IndexArray
from jaxbin.config import CONFIG
from jaxbin.core.tracing import TracedFunction, compute_fingerprint, trace_in_float64
from jaxbin.core.windowed_keys import WINDOW_LENGTH, create_windowed_key
from jaxbin.errors import InputError
from jaxbin.execution.compilation import SHORT_SUM_OPTIONS, jit_on_device, jit_on_host
from jaxbin.execution.placement import REPLICATED, SHARDED, Placement
from jaxbin.execution.threads import split_range

_CHUNK_ELEMENTS = 2**18  # The target number of random values in one call of a program.
_WINDOW_BLOCK_ELEMENTS, _MAX_WINDOW_BLOCKS = 2**15, 24  # A block stays in cache.
MAX_COUNTED_ROWS = _WINDOW_BLOCK_ELEMENTS * _MAX_WINDOW_BLOCKS
_DEVICE_ELEMENTS = 2**26  # Caps the memory budget of a sharded call, to within a factor of two.
_RANDOM_SETTINGS: list[tuple[Any, Any]] = [
    (jax.threefry_partitionable, True),
    (jax_config.use_high_dynamic_range_gumbel, False),
    (jax_config.random_normal_mode, "low"),
    (jax_config.legacy_random_uniform, True),
]


def resolve_seed(seed: Any) -> int:
    """Validate `seed` and return it as an int, or return a new random seed if it is None."""
    if seed is None:
        return secrets.randbits(32)
    if isinstance(seed, int | np.integer) and 0 <= seed < 2**64:
        return int(seed)
    raise InputError(f"seed={seed!r} must be an integer from 0 to 2**64 - 1, or None.")


def draw_replicates(
    sampler: Callable[..., Any],
    seed: int,
    replicates: IndexArray,
    placement: Placement | None,
    element_count: int,
    *args: Any,
) -> Any:
    """Evaluate `sampler(key, *args)` with the key of each replicate.

    Args:
        sampler: A hashable JAX function that returns a pytree.
        seed: The seed that all replicates share.
        replicates: The replicate indices, of shape (replicates,).
        placement: The devices to draw on, or None for the CPU.
        element_count: The approximate number of values per replicate. It sets the chunk length.
        *args: Arrays that are the same for every replicate.

    Returns:
        The sampler's pytree with a first axis of replicates. Its leaves are sharded device arrays
        if `placement.keeps_results`, and otherwise NumPy arrays.
    """
    key_data = _to_key_data(seed)

    def draw_in_chunks(program: Callable[..., Any]) -> Any:
        # Every chunk is padded to one length, so that one program is compiled.
        exponent = max(int(math.log2(_CHUNK_ELEMENTS / max(element_count, 1))), 0)
        length = min(2**exponent, CONFIG.max_draws_per_call)
        padded = np.zeros(math.ceil(len(replicates) / length) * length, np.uint32)
        padded[: len(replicates)] = replicates
        parts = [program(sampler, key_data, chunk, args) for chunk in padded.reshape(-1, length)]
        draws = parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)
        return jax.tree.map(lambda values: np.asarray(values)[: len(replicates)], draws)

    if placement is None:
        return draw_in_chunks(_draw_on_host)
    with placement.enter_scope():
        if not placement.keeps_results:
            return draw_in_chunks(_draw_on_device)
        budget = 2 ** min(placement.query_free_bytes() // 256, _DEVICE_ELEMENTS).bit_length()
        sharded = placement.put(replicates.astype(np.uint32))
        return _draw_sharded(sampler, placement.mesh, budget, key_data, sharded, args)


def draw_rows(
    sampler: Callable[..., Any],
    seed: int,
    replicates: IndexArray,
    shape: tuple[int, int],
    *args: Any,
    counts_rows: bool = False,
) -> Any:
    """Return what `draw_replicates` would on the CPU, from a program that serves every row count.

    Args:
        sampler: Draws `WINDOW_LENGTH` independent rows, which are the last axis of each output.
            A scalar output is a flag, which is combined over a replicate's windows by `any`.
        seed: The seed that all replicates share.
        replicates: The replicate indices, of shape (replicates,).
        shape: The number of rows in a replicate, and the approximate number of values in a row.
        *args: Arrays that are the same for every row.
        counts_rows: Whether `sampler` draws row indices, and the result is the count of each row.
            There must then be at most `MAX_COUNTED_ROWS`.
    """
    row_count, row_size = shape
    starts = np.arange(0, row_count, WINDOW_LENGTH)
    windows = np.array(
        [replicates.repeat(starts.size), np.tile(starts, replicates.size)], np.uint32
    )
    block_length = max(_WINDOW_BLOCK_ELEMENTS // (WINDOW_LENGTH * row_size), 1)
    capacity, parts = _MAX_WINDOW_BLOCKS * block_length, []
    chunk_length = capacity - capacity % starts.size * counts_rows  # Whole replicates, to count.
    for chunk in split_range(0, windows.shape[1], chunk_length):
        padded, count = np.zeros((2, capacity), np.uint32), chunk.stop - chunk.start
        padded[:, :count] = windows[:, chunk]
        blocks = padded.reshape(2, _MAX_WINDOW_BLOCKS, block_length)
        draws = _draw_windows(
            sampler,
            counts_rows,
            _to_key_data(seed),
            blocks,
            math.ceil(count / block_length),
            row_count,
            args,
        )
        parts.append(jax.tree.map(itemgetter(np.s_[..., :count, :]), draws))

    def join_windows(*chunks: Any) -> Any:
        values = np.concatenate(chunks, axis=-2) if len(chunks) > 1 else chunks[0]
        joined_shape = *values.shape[:-2], replicates.size, starts.size * values.shape[-1]
        rows = values.reshape(joined_shape)
        if values.shape[-1] == 1:
            return rows.any(axis=1)
        return np.moveaxis(rows[..., :row_count], -2, 0)

    return jax.tree.map(join_windows, *parts)


def trace_sampler(sampler: Callable[..., Any], *args: Any) -> TracedFunction:
    """Return the trace of a user's `sampler(key, *args)`, as the argument of `call_sampler`."""
    with _fix_random_settings():
        key = jax.eval_shape(partial(jax.random.key, impl="threefry2x32"), 0)
        return TracedFunction.from_function(sampler, key, *args)


def call_sampler(key: Array, sampler: TracedFunction, *args: Any) -> Any:
    """The sampler whose first argument is the result of `trace_sampler`."""
    return sampler(key, *args)


def compute_sampler_fingerprint(sampler: Callable[..., Any], *args: Any) -> str:
    """Return a digest of the jaxpr that draws one replicate, with `args` as its constants."""
    draw_one = partial(_draw_replicate, sampler, np.zeros(2, np.uint32), args)
    return compute_fingerprint(trace_in_float64(draw_one, np.uint32(0))[0])


def _draw_chunk(sampler: Callable[..., Any], key_data: Array, replicates: Array, args: Any) -> Any:
    return jax.vmap(partial(_draw_replicate, sampler, key_data, args))(replicates)


_draw_on_host = jit_on_host("sampler")(_draw_chunk)
_draw_on_device = jit_on_device("sampler")(_draw_chunk)


@jit_on_host("sampler", "counts_rows", **SHORT_SUM_OPTIONS)
def _draw_windows(
    sampler: Any,
    counts_rows: bool,
    key_data: Array,
    blocks: Array,
    block_count: Array,
    row_count: Array,
    args: Any,
) -> Any:
    """Draw the first `block_count` of `blocks`, which holds each window's replicate and start."""
    _, max_blocks, block_length = blocks.shape

    def draw_window(replicate: Array, start: Array) -> Any:
        key = jax.random.fold_in(create_windowed_key(key_data, start, row_count), replicate)
        return jax.tree.map(jnp.atleast_1d, sampler(key, *args))

    @jax.jit  # So that `eval_shape` and the loop share one trace.
    def draw_block(index: Array) -> Any:
        return jax.vmap(draw_window, out_axes=-2)(*blocks[:, index])

    def allocate_output(block: Any) -> Array:
        return lax.empty(
            (*block.shape[:-2], max_blocks * block_length, block.shape[-1]), block.dtype
        )

    def store_block(index: Array, outputs: Any) -> Any:
        update = partial(lax.dynamic_update_slice_in_dim, start_index=index * block_length, axis=-2)
        return jax.tree.map(update, outputs, lax.optimization_barrier(draw_block(index)))

    def count_block(index: Array, counts: Array) -> Array:
        starts = blocks[1, index, :, None].astype(jnp.int32)
        windows = (index * block_length + jnp.arange(block_length)[:, None]).astype(jnp.int32)
        is_drawn = starts + jnp.arange(WINDOW_LENGTH) < row_count
        bins = windows * WINDOW_LENGTH - starts + draw_block(index)
        return counts.at[bins].add(is_drawn.astype(jnp.int32), wrap_negative_indices=False)

    with _fix_random_settings():
        if counts_rows:
            counts = jnp.zeros(max_blocks * block_length * WINDOW_LENGTH, jnp.int32)
            counts = lax.fori_loop(0 * block_count, block_count, count_block, counts)
            return counts.reshape(-1, WINDOW_LENGTH)
        outputs = jax.tree.map(allocate_output, jax.eval_shape(draw_block, block_count))
        return lax.fori_loop(0 * block_count, block_count, store_block, outputs)


@jit_on_device("sampler", "mesh", "max_elements")
def _draw_sharded(
    sampler: Any, mesh: Mesh, max_elements: int, key_data: Array, replicates: Array, args: Any
) -> Any:
    """Draw each shard's replicates in batches whose largest array has at most `max_elements`.

    A sampler's intermediate arrays may be far larger than its outputs.
    """

    def draw_shard(key_data: Array, replicates: Array, args: Any) -> Any:
        draw_one = partial(_draw_replicate, sampler, key_data, args)
        equations = jax.make_jaxpr(draw_one)(replicates[0]).eqns
        max_size = max(getattr(var.aval, "size", 1) for eqn in equations for var in eqn.outvars)
        if max_size * len(replicates) <= max_elements:
            return jax.vmap(draw_one)(replicates)
        return lax.map(draw_one, replicates, batch_size=max(max_elements // max_size, 1))

    specs = REPLICATED, SHARDED, REPLICATED
    run = jax.shard_map(draw_shard, mesh=mesh, in_specs=specs, out_specs=SHARDED, check_vma=False)
    return run(key_data, replicates, args)


def _draw_replicate(sampler: Callable[..., Any], key_data: Any, args: Any, replicate: Array) -> Any:
    with _fix_random_settings():
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return sampler(jax.random.fold_in(key, replicate), *args)


def _to_key_data(seed: int) -> Any:
    return np.array(divmod(seed, 2**32), np.uint32)


@contextmanager
def _fix_random_settings() -> Iterator[None]:
    """Fix JAX's sampling algorithms, so that the caller's settings cannot change the draws."""
    with ExitStack() as settings:
        for scope, value in _RANDOM_SETTINGS:
            settings.enter_context(scope(value))
        yield
