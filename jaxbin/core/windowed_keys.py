"""PRNG keys that draw a window of a longer array, so that one program serves every row count.

JAX's Threefry generator is counter-based: element i of an array depends only on the key and on i. A
windowed key gives the same bits as a `threefry2x32` key would for `WINDOW_LENGTH` consecutive rows.
Its rounds are unrolled, which on a CPU is several times as fast as JAX's loop.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl

WINDOW_LENGTH = 16
MAX_WINDOWED_ELEMENTS = 2**31  # In an array, because the counters have 32 bits.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def create_windowed_key(key_data: Array, start: Array, row_count: Array) -> Array:
    """Return a key that draws the rows from `start` of arrays whose last axis has `row_count`.

    Draws must have a last axis of `WINDOW_LENGTH`, or be 1-D with a length that divides it.
    """
    window = jnp.array([start, row_count], jnp.uint32)
    return jax.random.wrap_key_data(jnp.concatenate([key_data, window]), impl=_WINDOWED_THREEFRY)


@jax.jit
def _apply_threefry(key: Array, counter: Array) -> tuple[Array, Array]:
    """Return the 20-round Threefry-2x32 cipher of (0, `counter`), from Salmon et al. (2011)."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(_KEY_PARITY)
    left, right = jnp.broadcast_to(schedule[0], counter.shape), counter + schedule[1]
    for step in range(1, 6):
        for bits in _ROTATIONS[1 - step % 2]:
            left = lax.add(left, right)
            high = lax.shift_left(right, jnp.uint32(bits))
            low = lax.shift_right_logical(right, jnp.uint32(32 - bits))
            right = lax.bitwise_xor(lax.bitwise_or(high, low), left)
        left, right = left + schedule[step % 3], right + (schedule[(step + 1) % 3] + step)
    return left, right


def _derive_keys(key: Array, counter: Any) -> Array:
    counter = jnp.asarray(counter, jnp.uint32)
    window = (jnp.broadcast_to(value, counter.shape) for value in key[2:])
    # Without the barrier, XLA would derive the key again for each value that it draws.
    return lax.optimization_barrier(jnp.stack([*_apply_threefry(key, counter), *window], axis=-1))


def _split_key(key: Array, shape: tuple[int, ...]) -> Array:
    return _derive_keys(key, jnp.arange(math.prod(shape)).reshape(shape))


def _draw_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    *leading_shape, length = shape
    leading_indices = jnp.arange(math.prod(leading_shape), dtype=jnp.uint32).reshape(leading_shape)
    first = leading_indices * key[3] + key[2] // (WINDOW_LENGTH // length)
    left, right = _apply_threefry(key, first[..., None] + jnp.arange(length, dtype=jnp.uint32))
    bits = (
        left.astype(jnp.uint64) << 32 | right.astype(jnp.uint64)
        if bit_width == 64
        else left ^ right
    )
    return lax.optimization_barrier(bits.astype(f"uint{bit_width}"))  # So they are computed once.


def _reject_seed(seed: Array) -> Array:
    raise TypeError("A windowed key has no seed. Use create_windowed_key.")


_WINDOWED_THREEFRY = define_prng_impl(
    key_shape=(4,),
    seed=_reject_seed,
    split=_split_key,
    random_bits=_draw_bits,
    fold_in=_derive_keys,
    name="windowed_threefry",
    tag="windowed",
)
