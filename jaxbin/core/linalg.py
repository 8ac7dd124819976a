"""Linear algebra for a Newton step: forming X'WX, and inverting it with the sweep operator."""

import math
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_PANEL_WIDTH = 40
_BAND_ROWS = 32


class PackedTriangle(NamedTuple):
    """An upper triangle in column-major packed storage, along the first axis of `values`."""

    values: Array


# The upper triangle of a symmetric matrix. The entries below an array's diagonal are ignored.
type Triangle = Array | PackedTriangle


def get_packed_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column index of each packed entry of a (size, size) matrix."""
    columns, rows = np.tril_indices(size)
    return rows, columns


def unpack_triangle(triangle: Triangle) -> Array:
    """Return `triangle` as a square array, of which only the upper triangle need be valid."""
    if not isinstance(triangle, PackedTriangle):
        return triangle
    low, high = np.sort(np.indices((math.isqrt(2 * len(triangle.values)),) * 2), axis=0)
    return triangle.values[high * (high + 1) // 2 + low]


def extend_triangle(triangle: Triangle, column: Array) -> Triangle:
    """Extend an (n, n) `triangle` by a last `column`, of shape (n + 1,)."""
    if isinstance(triangle, PackedTriangle):
        return PackedTriangle(jnp.concatenate([triangle.values, column]))
    with_row = concatenate_arrays([triangle, column[None, :-1]])
    return concatenate_arrays([with_row, column[:, None]], axis=1)


def concatenate_arrays(arrays: list[Array], axis: int = 0) -> Array:
    """Concatenate `arrays` with their own library, so that NumPy arrays stay on the host."""
    return arrays[0].__array_namespace__().concatenate(arrays, axis=axis)


def mirror_upper_triangle(upper: Array) -> Array:
    """Return the symmetric matrix that has the upper triangle of `upper`."""
    row, column = jnp.indices(upper.shape)
    return jnp.where(row < column, upper, upper.T)


def get_diagonal(matrix: Array) -> Array:
    """Return the diagonal as a strided slice. XLA fuses that, but not the gather of `jnp.diag`."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def compute_weighted_gram(x: Array, weights: Array) -> Array:
    """Return X'WX for `x` of shape (rows, columns). Only its upper triangle is valid.

    XLA has no symmetric product (syrk), so a wide `x` is multiplied by column panels.
    """
    column_count = x.shape[1]
    # Materializing the transpose, which stays in cache, selects XLA's fastest matmul kernel.
    left = lax.optimization_barrier(x.T) * weights
    panel_count = min(column_count // _PANEL_WIDTH, 6)
    if panel_count < 2:
        return left @ x
    starts = [column_count * i // panel_count // 8 * 8 for i in range(panel_count)]
    bounds = pairwise([*starts, column_count])
    panels = [jnp.pad(left[:b] @ x[:, a:b], ((0, column_count - b), (0, 0))) for a, b in bounds]
    return jnp.concatenate(panels, 1)


class Inversion(NamedTuple):
    """The inverse of a symmetric matrix, with diagnostics."""

    inverse: Array
    inflation: Array  # Largest variance inflation factor; its log10 is about the digits lost.
    is_definite: Array  # Whether the matrix is positive definite.
    log_determinant: Array


def invert_symmetric(triangle: Triangle, active: Array) -> Inversion:
    """Invert the submatrix that the mask `active` selects. Other entries of the result are zero.

    The matrix is scaled to a unit diagonal, so the result is invariant to column units. Negative
    pivots are negated, so the inverse of an indefinite matrix still gives an ascent direction.
    """
    information = unpack_triangle(triangle)
    diagonal_entries = get_diagonal(information)
    scale = jnp.where(active, lax.rsqrt(jnp.abs(diagonal_entries)), 0.0)
    row, column = jnp.indices(information.shape)
    scaled = jnp.where(
        row == column, 1.0, mirror_upper_triangle(information) * scale * scale[:, None]
    )
    swept, pivots = _sweep_matrix(scaled)
    shifts = jnp.abs(pivots) - pivots
    inverse = jnp.where(row == column, 2 - shifts, 0.0) - swept
    definite = (shifts - jnp.where(active, jnp.minimum(diagonal_entries, 0), 0) == 0).all()
    log_determinant = jnp.where(active, jnp.log(pivots * diagonal_entries), 0.0).sum()
    inflation = get_diagonal(inverse).max()
    return Inversion(inverse * scale * scale[:, None], inflation, definite, log_determinant)


def _sweep_matrix(matrix: Array) -> tuple[Array, Array]:
    """Sweep every pivot of `matrix`, one band of rows at a time. Return the result and pivots.

    LAPACK is avoided: its threads busy-wait after a call, which slows the next data pass by half,
    and batched calls from two threads can deadlock.
    """
    size = len(matrix)
    if size <= _BAND_ROWS:
        swept, (_, pivots) = _sweep_rows(matrix, 0)
        return swept, pivots
    # Each band costs one pass over the matrix, so a large matrix uses taller bands.
    band_rows = _BAND_ROWS if size < 1000 else 4 * _BAND_ROWS
    band_count = math.ceil(size / band_rows)

    def sweep_band(matrix: Array, start: Array) -> tuple[Array, Array]:
        _, (updates, pivots) = _sweep_rows(
            lax.dynamic_slice_in_dim(matrix, start, band_rows), start
        )
        return matrix - updates.T @ updates, pivots

    padded = jnp.eye(band_count * band_rows).at[:size, :size].set(matrix)
    swept, pivots = lax.scan(sweep_band, padded, jnp.arange(band_count) * band_rows)
    return swept[:size, :size], pivots.ravel()[:size]


def _sweep_rows(band: Array, start: Array | int) -> tuple[Array, tuple[Array, Array]]:
    """Sweep `band`, the matrix rows from index `start`, using the absolute value of each pivot.

    Each sweep subtracts `outer(update, update)`. This form adds `2 - (|pivot| - pivot)` to the
    pivot's diagonal entry, which the caller removes. Returns `(band, (updates, pivots))`.
    """

    def sweep_pivot(band: Array, k: Array) -> tuple[Array, tuple[Array, Array]]:
        row = lax.dynamic_index_in_dim(band, k, keepdims=False, allow_negative_indices=False)
        value = lax.dynamic_index_in_dim(row, start + k, allow_negative_indices=False)
        pivot = jnp.abs(value)
        update = jnp.where(jnp.arange(row.size) == start + k, pivot - 1, row) / jnp.sqrt(pivot)
        band_update = lax.dynamic_slice_in_dim(update, start, len(band))
        return band - band_update[:, None] * update, (update, value[0])

    return lax.scan(sweep_pivot, band, jnp.arange(len(band)))
