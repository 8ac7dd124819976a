"""The accelerator layout of a batch: as many members as fit in memory, sharded by member."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxbin.array_types import IndexArray, NumericArray
from jaxbin.core.design_blocks import DesignBlock, PerMemberBlock
from jaxbin.core.protocols import Kernel, scale_response
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.device_arrays import DeferredGather, resolve_gather
from jaxbin.execution.packed_record import PackedRecord
from jaxbin.execution.placement import REPLICATED, SHARDED, Placement
from jaxbin.execution.sources.cpu_batch import BatchSource, build_shared_design, group_by_size
from jaxbin.execution.sources.cpu_buffers import build_block
from jaxbin.execution.sources.device import sum_row_ranges
from jaxbin.execution.threads import split_range

_MAX_COLUMNS = 128  # Above this, one member saturates a device.
_MIN_MEMBERS, _MAX_MEMBERS = 8, 2**17  # On one device, in one call.
BUCKET_RATIO = 16  # Each padded member count is a compilation, so they are this far apart.
_COLUMN_PAIR_ELEMENTS = 2**25


class DeviceBatch(NamedTuple):
    """Members whose data may be on the devices. Only the first `len(indices)` are valid."""

    padded: BatchData
    indices: IndexArray
    placement: Placement
    generate_data: Callable[..., BatchData]

    def compute_totals(self) -> tuple[Any, Any]:
        """As `BatchData.compute_totals`."""
        with self.placement.enter_scope():
            return jax.tree.map(
                lambda sums: sums[: self.indices.size], self.padded.compute_totals()
            )

    def take(self, selection: Any) -> BatchData:
        """Return some of the members, generated again and copied to the host."""
        return self.generate_data(self.indices[selection], self.placement)


@dataclass(frozen=True)
class DeviceBatchLayout:
    """The accelerator's counterpart of `CpuBatchLayout`, which documents the methods."""

    placement: Placement
    is_ragged: bool  # Whether the members differ in their row counts.
    capacity: int = 0  # In members.
    max_rows: int = 0

    @classmethod
    def from_example(
        cls, example: BatchData, row_counts: NumericArray, placement: Placement
    ) -> DeviceBatchLayout:
        longest, device_count = int(row_counts.max()), placement.mesh.size
        layout = cls(placement, bool(row_counts.min() < longest))
        member_columns = example.column_count - (
            0 if example.shared_x is None else example.shared_x.column_count
        )
        budget = placement.query_free_bytes() // 16  # Half of the memory, in float64 elements.
        row_cost = 32 + member_columns * (4 + min(member_columns, 8))
        member_cost = 16 * example.column_count**2
        max_rows = min((budget // _MIN_MEMBERS - member_cost) // row_cost, longest)
        max_rows = max_rows if example.column_count <= _MAX_COLUMNS else -1
        affordable = budget // (layout._pad_rows(max(max_rows, 1)) * row_cost + member_cost)
        max_members = min(2 ** max(affordable, _MIN_MEMBERS).bit_length() // 2, _MAX_MEMBERS)
        # Calls of equal size, so that the last is not mostly padding.
        per_device = len(row_counts) / device_count
        per_call = math.ceil(per_device / math.ceil(per_device / max_members))
        multiple = max(2 ** per_call.bit_length() // 16, _MIN_MEMBERS)
        capacity = math.ceil(per_call / multiple) * multiple * device_count
        return replace(layout, capacity=capacity, max_rows=max_rows)

    def count_slots(self, member_count: int) -> int:
        device_count = self.placement.mesh.size
        size = self.capacity // device_count
        minimum = max(member_count / device_count, _MIN_MEMBERS)
        while (smaller := math.ceil(size / BUCKET_RATIO)) >= minimum:
            size = smaller
        return size * device_count

    def load_members(
        self, generate_data: Callable[..., BatchData], indices: IndexArray
    ) -> BatchData | DeviceBatch:
        if self.is_ragged:
            return generate_data(indices, self.placement)
        padded_indices = np.resize(indices, self.count_slots(indices.size))
        with self.placement.enter_scope():
            padded = generate_data(padded_indices, self.placement.copy_uncached(keeps_results=True))
        return DeviceBatch(padded, indices, self.placement, generate_data)

    def partition(self, indices: IndexArray, row_counts: NumericArray) -> Iterator[IndexArray]:
        for subset in (indices[mask] for mask in group_by_size(row_counts)):
            yield from (subset[span] for span in split_range(0, subset.size, self.capacity))

    def load_shared(self, x: DesignMatrix) -> Array:
        with self.placement.enter_scope():
            return self.placement.put(x.read_on_device(), REPLICATED)

    def run(
        self, function: Any, data: Any, shared_x: Any, basis: Any, inputs: PackedRecord, *args: Any
    ) -> PackedRecord:
        data = data.padded if isinstance(data, DeviceBatch) else data
        placement, (member_count, row_count) = self.placement, data.shape
        member_padding = self.count_slots(member_count) - member_count
        padding = [(0, member_padding), (0, self._pad_rows(row_count) - row_count), (0, 0)]

        def upload(values: Any) -> Array:
            if isinstance(values, np.ndarray):
                if not values.strides[0] and member_count > 1:
                    return placement.put(values[:1], REPLICATED)
                values = np.pad(values, padding[: values.ndim]) if np.any(padding) else values
            return placement.put(values)

        with placement.enter_scope():
            x, vectors = data.member_x, jax.tree.map(upload, (data.response, data.offset))
            # A program's arguments must all be on the same devices.
            if not (isinstance(x, DeferredGather) and placement.is_only_device_of(x.array)):
                x = jax.tree.map(upload, resolve_gather(x))
            arrays = x, *vectors
            common = shared_x, basis if shared_x is None else None, args
            return jax.device_get(
                _run_sharded(function, placement.mesh, data.intercept, common, arrays, inputs)
            )

    def _pad_rows(self, row_count: int) -> int:
        return (
            4 ** math.ceil(math.log(max(row_count, 64), 4) - 1e-9) if self.is_ragged else row_count
        )


@dataclass(frozen=True)
class ShardSource(BatchSource):
    """One device's members."""

    shared_x: Any  # (rows, columns), or None.
    arrays: Any  # The member columns, the response and the offset.
    member_count: int
    row_count: int

    def take(self, members: Array) -> ShardSource:
        """Return the source of the `members` with these indices."""
        arrays = jax.tree.map(lambda v: v if v.shape[-1] == 1 else v[..., members], self.arrays)
        return replace(self, arrays=arrays, member_count=len(members))

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        def compute_term(arrays: Any, is_new: Array) -> Any:
            shared_x, (member_x, response, offset) = arrays
            design: DesignBlock
            if shared_x is None:
                member_x = jnp.broadcast_to(member_x, (*member_x.shape[:2], self.member_count))
                design = PerMemberBlock(member_x, is_unrolled=False)
            else:
                design = build_shared_design(shared_x.T, member_x)
            return kernel(
                build_block(design, scale_response(response, is_new[:, None]), offset), *args
            )

        shared_x = self.shared_x
        max_rows = (
            self.row_count if shared_x is None else _COLUMN_PAIR_ELEMENTS // shared_x.shape[1] ** 2
        )
        return sum_row_ranges(compute_term, (shared_x, self.arrays), max_rows)


@jit_on_device("function", "mesh", "adds_intercept")
def _run_sharded(
    function: Any, mesh: Mesh, adds_intercept: bool, common: Any, arrays: Any, inputs: PackedRecord
) -> PackedRecord:
    """`arrays` have a leading axis of members, or of length 1 if they are the same for all."""

    def run_shard(common: Any, arrays: Any, inputs: PackedRecord) -> PackedRecord:
        (shared_x, basis, args), (member_x, response, offset) = common, arrays
        if member_x is not None:
            padding = (0, 0), (0, 0), (int(adds_intercept), 0)
            member_x = jnp.pad(member_x, padding, constant_values=1)
            member_x = member_x if basis is None else member_x @ basis
        arrays = jax.tree.map(lambda v: jnp.moveaxis(v, 0, -1), (member_x, response, offset))
        source = ShardSource(shared_x, arrays, inputs.values.shape[1], response[0].shape[1])
        return function(source, inputs, *args)

    arrays = resolve_gather(arrays[0]), *arrays[1:]
    by_member = jax.P(None, *SHARDED)
    specs = (
        REPLICATED,
        jax.tree.map(lambda v: SHARDED if len(v) > 1 else REPLICATED, arrays),
        by_member,
    )
    shard_map = partial(jax.shard_map, mesh=mesh, check_vma=False)
    return shard_map(run_shard, in_specs=specs, out_specs=by_member)(common, arrays, inputs)
