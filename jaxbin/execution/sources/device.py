"""The row source for accelerators: one model's rows, sharded over the devices."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxbin.array_types import NumericArray
from jaxbin.config import CONFIG
from jaxbin.core.design_blocks import DenseBlock
from jaxbin.core.protocols import Kernel, RowSource, bind_static, scale_response
from jaxbin.execution.compilation import jit_on_device, round_up_to_bucket
from jaxbin.execution.design_matrix import DesignMatrix, expand_stored_rows
from jaxbin.execution.placement import REPLICATED, SHARD_AXIS, SHARDED, Placement
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import HostSource, add_pytrees, reduce_source, sum_block_terms
from jaxbin.execution.sources.cpu_buffers import build_block
from jaxbin.execution.threads import split_range

_MAX_BLOCK_ELEMENTS = 2**25  # Enough to saturate the largest device.
_BLOCK_COPIES = 16  # An upper bound on a block's temporaries, in multiples of its size.
_DATA_MEMORY_SHARE = 0.6  # Of the free device memory.


class DeviceSource(HostSource):
    """Rows that exceed the device memory are not resident, and are uploaded in every pass."""

    def __init__(
        self, row_data: RowData, placement: Placement, max_rows: int | None = None
    ) -> None:
        self.row_data, self._placement = row_data, placement
        self._max_rows = max_rows or _compute_capacity(row_data.x, placement)
        self.is_resident = row_data.row_count <= self._max_rows
        min_elements = CONFIG.min_device_warm_start_elements
        self.allows_subsampling = row_data.row_count * row_data.column_count >= min_elements

    def with_rows(self, row_data: RowData) -> DeviceSource:
        return DeviceSource(row_data, self._placement)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.is_resident:
            return function(self, *args)
        with self._placement.enter_scope():
            return self._placement.retry_with_less_memory(
                partial(self._run_program, function, self._device_rows, args)
            )

    def _run_program(self, function: Callable[..., Any], rows: Any, args: Any) -> Any:
        x, placement = self.row_data.x, self._placement
        budget = min(placement.query_free_bytes() // (8 * _BLOCK_COPIES), _MAX_BLOCK_ELEMENTS)
        block_length = 2 ** max(budget // (x.column_count + 8), 1).bit_length() // 2
        layout = _ShardLayout(placement.mesh, block_length, x.intercept)
        return jax.device_get(_run_sharded(function, layout, rows, x.basis, args))

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        if self.is_resident:
            return self.run(bind_static(reduce_source, kernel), *args)
        parts = map(
            self.row_data.take, split_range(0, self.row_data.row_count, self._max_rows // 2)
        )
        sources = (DeviceSource(part, self._placement, part.row_count) for part in parts)
        return reduce(add_pytrees, (source.reduce_blocks(kernel, *args) for source in sources))

    @cached_property
    def _device_rows(self) -> tuple[Any, Any]:
        """X and the per-row vectors. X is uploaded unless the placement has cached it."""
        x, placement = self.row_data.x, self._placement
        if placement.cached_parts is not x.parts:
            placement.cached_parts = placement.cached_matrix = None  # Release its memory first.
            placement.cached_matrix = (_upload if x.placement is None else _reshard)(x, placement)
            placement.cached_parts = x.parts
        matrix = placement.cached_matrix

        def upload_vector(vector: NumericArray) -> Array:
            padding = len(matrix) - len(vector)  # Padded rows have a weight of zero.
            return placement.put(np.pad(vector, (0, padding)) if padding else vector)

        return matrix, jax.tree.map(upload_vector, self.row_data.vectors)


class _ShardLayout(NamedTuple):
    mesh: Mesh
    max_block_rows: int
    has_implicit_intercept: bool


@dataclass(frozen=True)
class _ShardSource(RowSource):
    """One device's rows, inside a program. Its reductions are over all of the devices."""

    layout: _ShardLayout
    arrays: Any
    basis: Array | None

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        def compute_term(arrays: Any, is_new: Array) -> Any:
            x, (response, offset, extras) = arrays
            design = DenseBlock(
                expand_stored_rows(x, self.layout.has_implicit_intercept, self.basis)
            )
            return kernel(
                build_block(design, scale_response(response, is_new), offset, extras), *args
            )

        return lax.psum(
            sum_row_ranges(compute_term, self.arrays, self.layout.max_block_rows), SHARD_AXIS
        )


def sum_row_ranges[T](compute_term: Callable[[Any, Array], T], arrays: Any, max_rows: int) -> T:
    """Inside a program, sum `compute_term(block, is_new)` over float64 blocks of a pytree's rows.

    The last block overlaps the previous one, so no array is padded. `is_new` masks the overlap.
    """
    row_count = len(jax.tree.leaves(arrays)[0])
    block_count = math.ceil(row_count / max_rows)
    length = math.ceil(row_count / block_count)

    def compute_block_term(index: Any) -> T:
        start = jnp.minimum(index * length, row_count - length)

        def slice_block(values: Array) -> Array:
            block = values if block_count == 1 else lax.dynamic_slice_in_dim(values, start, length)
            return block.astype(float)

        is_new = start + jnp.arange(length) >= index * length
        return compute_term(jax.tree.map(slice_block, arrays), is_new)

    if block_count == 1:
        return compute_block_term(0)
    return sum_block_terms(compute_block_term, jnp.array(block_count))


@jit_on_device("function", "layout")
def _run_sharded(function: Any, layout: _ShardLayout, arrays: Any, basis: Any, args: Any) -> Any:
    def run_shard(arrays: Any, basis: Any, args: Any) -> Any:
        return function(_ShardSource(layout, arrays, basis), *args)

    specs = SHARDED, REPLICATED, REPLICATED
    shard_map = partial(jax.shard_map, mesh=layout.mesh, check_vma=False)
    return shard_map(run_shard, in_specs=specs, out_specs=REPLICATED)(arrays, basis, args)


def _compute_capacity(x: DesignMatrix, placement: Placement) -> int:
    """Return how many rows like those of `x` fit in the devices' memory."""
    if x.placement is not None or placement.cached_parts is x.parts:
        return len(x)
    budget = _DATA_MEMORY_SHARE * placement.query_free_bytes() * placement.mesh.size
    return max(int(budget / (8 * (x.column_count + 3))), 2)


def _bucket_row_count(row_count: int) -> int:
    """Round up to one of a few sizes, to limit compilations. A large count grows at most 1/8."""
    if row_count <= 2**14:
        return 2**10 if row_count <= 2**10 else 2**14
    return round_up_to_bucket(row_count)


def _reshard(x: DesignMatrix, placement: Placement) -> Array:
    array, padding = x.concatenate_on_device(), -len(x) % placement.mesh.size
    return placement.put(jnp.pad(array, ((0, padding), (0, 0))) if padding else array)


def _upload(x: DesignMatrix, placement: Placement) -> Array:
    """Copy `x` in chunks, so that neither the host nor a device holds a second copy."""
    stored, mesh = replace(x, intercept=False, basis=None), placement.mesh
    shard_rows, shards = _bucket_row_count(math.ceil(len(x) / mesh.size)), []
    length = min(max(CONFIG.device_upload_elements // (stored.column_count + 1), 1), shard_rows)
    for index, device in enumerate(mesh.devices):
        first = index * shard_rows
        shard = jnp.zeros((shard_rows, stored.column_count), device=device)
        for start in range(0, min(shard_rows, len(x) - first), length):
            start, chunk = min(start, shard_rows - length), np.zeros((length, stored.column_count))
            rows = slice(first + start, min(first + start + length, len(x)))
            stored.write(rows, chunk[: rows.stop - rows.start])
            shard = _write_chunk(shard, chunk, start).block_until_ready()
        shards.append(shard)
    shape = shard_rows * mesh.size, stored.column_count
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SHARDED), shards)


@partial(jax.jit, donate_argnums=0)
def _write_chunk(shard: Array, chunk: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(shard, chunk, start, axis=0)
