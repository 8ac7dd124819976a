"""The CPU layout of a batch: groups of 32 members, interleaved across the SIMD lanes.

As in `cpu_buffers`, the numbers of rows and of groups are data, so one program serves them all.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.config import CONFIG
from jaxbin.core.design_blocks import DesignBlock, ExtendedBlock, PerMemberBlock, SharedBlock
from jaxbin.core.protocols import Kernel, RowSource
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.compilation import SHORT_SUM_OPTIONS, jit_on_host
from jaxbin.execution.design_matrix import DesignMatrix, to_castable
from jaxbin.execution.packed_record import PackedRecord
from jaxbin.execution.sources.base import sum_block_terms
from jaxbin.execution.sources.cpu_buffers import allocate_aligned, build_block
from jaxbin.execution.threads import split_range

LANE_COUNT = 32
_MAX_GROUPS = 16
_CALL_ELEMENTS = 2**20  # Enough to amortize a call, and no more than the caches hold.
# Above these, a member is fitted singly, which is as fast and needs less memory.
_MAX_SHARED_COLUMNS, _MAX_MEMBER_COLUMNS, _MAX_MEMBER_ELEMENTS = 128, 32, 2**18
_MAX_POOLED_BYTES = 2**24  # Larger buffers are released at the end of a run.

# The first write to new memory costs as much as a Newton iteration, so buffers are pooled.
_pool: deque[tuple[CpuBatchLayout, _Buffers]] = deque(maxlen=CONFIG.thread_count + 2)
_pool_lock = threading.Lock()


class _Buffers(NamedTuple):
    """The rows of each group follow those of the previous group."""

    member_x: Any  # (rows, columns, lanes), or None.
    vectors: Any  # The response and any offset, each of shape (rows, lanes).
    extent: Any  # The number of groups, and the number of blocks in each.


class BatchSource(RowSource):
    """Members of a batch, inside a program. Every array has a trailing member axis."""

    row_count: Any  # With the padding.

    def map_members(self, function: Callable[..., Any], *args: Any) -> Any:
        return jax.vmap(function, in_axes=-1, out_axes=-1)(*args)


class CpuBatchLayout(NamedTuple):
    """The shapes of the buffers. `DeviceBatchLayout` has the same public methods."""

    shared_column_count: int
    member_column_count: int
    vector_treedef: Any
    capacity: int = 1  # In rows. It is zero if the members are to be fitted singly.

    @classmethod
    def from_example(cls, example: BatchData, row_counts: NumericArray) -> CpuBatchLayout:
        """Return the layout for members like `example` that have these numbers of rows."""
        shared_count = 0 if example.shared_x is None else example.shared_x.column_count
        treedef = jax.tree.structure((example.response, example.offset))
        layout = cls(shared_count, example.column_count - shared_count, treedef)
        # With so few rows the inversions dominate, and a wide matrix is inverted faster singly.
        if shared_count > _MAX_SHARED_COLUMNS // 2 and row_counts.max() < 8 * shared_count:
            return layout._replace(capacity=0)
        capacity = layout._call_rows
        longest = row_counts.max(initial=0, where=row_counts <= layout.max_rows)
        while capacity < layout._pad_rows(longest):
            capacity *= 8
        return layout._replace(capacity=capacity)

    @property
    def max_rows(self) -> int:
        """The largest member that it can hold, or -1 if there are too many columns."""
        if self.capacity == 0:
            return -1
        if self.shared_column_count:
            return CONFIG.max_shared_rows if self.shared_column_count <= _MAX_SHARED_COLUMNS else -1
        column_count = self.member_column_count
        return _MAX_MEMBER_ELEMENTS // column_count if column_count <= _MAX_MEMBER_COLUMNS else -1

    @property
    def block_length(self) -> int:
        return 128 if self.shared_column_count else 16

    @property
    def max_groups(self) -> int:
        column_count = self.shared_column_count + self.member_column_count
        return min(max(_CALL_ELEMENTS // (LANE_COUNT * column_count**2), 1), _MAX_GROUPS)

    def count_slots(self, member_count: int) -> int:
        """Return the padded number of members in a call."""
        return self.max_groups * LANE_COUNT

    def load_members(
        self, generate_data: Callable[..., BatchData], indices: IndexArray
    ) -> BatchData:
        return generate_data(indices, None)

    def partition(self, indices: IndexArray, row_counts: NumericArray) -> Iterator[IndexArray]:
        """Split `indices` into sets that fit in one call and have similar `row_counts`."""
        for mask in group_by_size(row_counts):
            group_count = self._call_rows // self._pad_rows(row_counts[mask].max())
            subset, length = indices[mask], LANE_COUNT * min(max(group_count, 1), self.max_groups)
            yield from (subset[span] for span in split_range(0, subset.size, length))

    def load_shared(self, x: DesignMatrix) -> FloatArray:
        """Return the shared columns, of shape (blocks, columns, block length)."""
        length = self.block_length
        buffer = allocate_aligned((self.capacity // length, x.column_count, length))
        for rows in split_range(0, len(x), 64 * length):
            values = np.pad(x.read(rows), ((0, (rows.start - rows.stop) % length), (0, 0)))
            blocks = values.reshape(-1, length, x.column_count).mT
            buffer[rows.start // length :][: len(blocks)] = blocks
        return buffer

    def run(
        self,
        function: Any,
        data: BatchData,
        shared_x: Any,
        basis: Any,
        inputs: PackedRecord,
        *args: Any,
    ) -> PackedRecord:
        """Return `function(source, inputs, *args)`, compiled, for the members of `data`.

        `inputs` has `count_slots` members. A `basis` multiplies a design that is not shared.
        """
        if basis is not None and data.shared_x is None:
            data = data._replace(member_x=data.to_dense() @ basis, intercept=False)
        buffers, (member_count, row_count) = _acquire_buffers(self), data.shape
        group_count, padded_rows = math.ceil(member_count / LANE_COUNT), self._pad_rows(row_count)
        buffers.extent[:] = group_count, padded_rows // self.block_length
        targets = jax.tree.leaves((buffers.member_x, buffers.vectors))
        arrays = jax.tree.leaves((data.member_x, data.response, data.offset))
        for buffer, values in zip(targets, arrays, strict=True):
            by_group = buffer[: group_count * padded_rows].reshape(
                group_count, -1, *buffer.shape[1:]
            )
            by_member = np.moveaxis(by_group, -1, 1)
            if values.ndim == 3:
                by_member[..., : data.intercept] = 1
                by_member = by_member[..., data.intercept : self.member_column_count]
            _interleave(by_member, to_castable(values))
        result, outputs = _run_groups(
            function, self, inputs.layout, shared_x, buffers, inputs.values.T, args
        )
        with _pool_lock:
            _pool.append((self, buffers))
        return PackedRecord(result.T, outputs.layout)

    @property
    def _call_rows(self) -> int:
        return self._pad_rows(_CALL_ELEMENTS // (LANE_COUNT * max(self.member_column_count, 2)))

    def _pad_rows(self, row_count: int) -> int:
        return max(math.ceil(row_count / self.block_length), 1) * self.block_length


@dataclass(frozen=True)
class _GroupSource(BatchSource):
    layout: CpuBatchLayout
    shared_x: Any
    buffers: _Buffers
    group: Array
    row_count: Array

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        block_count, length = self.buffers.extent[1], self.layout.block_length

        def compute_term(index: Array) -> Any:
            def slice_block(values: Array) -> Array:
                start = (self.group * block_count + index) * length
                return lax.dynamic_slice_in_dim(values, start, length, allow_negative_indices=False)

            member_x, vectors = jax.tree.map(
                slice_block, (self.buffers.member_x, self.buffers.vectors)
            )
            design: DesignBlock
            if self.shared_x is None:
                design = PerMemberBlock(member_x[:, : self.layout.member_column_count])
            else:
                x = lax.dynamic_index_in_dim(
                    self.shared_x, index, 0, False, allow_negative_indices=False
                )
                design = build_shared_design(x, member_x)
            return kernel(build_block(design, *vectors), *args)

        return sum_block_terms(compute_term, block_count)


def build_shared_design(x: Array, member_x: Array | None) -> DesignBlock:
    """Return the block for shared `x` (columns, rows) and any `member_x` (rows, 1, members)."""
    return SharedBlock(x) if member_x is None else ExtendedBlock(SharedBlock(x), member_x[:, 0])


def group_by_size(row_counts: NumericArray) -> Iterator[Mask]:
    """Yield masks of the members whose row counts are within a factor of two."""
    size_classes = np.ceil(np.log2(np.maximum(row_counts, 64)))
    return (size_classes == size_class for size_class in np.unique(size_classes))


def release_large_buffers() -> None:
    with _pool_lock:
        for _ in range(len(_pool)):
            layout, buffers = _pool.popleft()
            if max(array.nbytes for array in jax.tree.leaves(buffers)) <= _MAX_POOLED_BYTES:
                _pool.append((layout, buffers))


@jit_on_host("function", "layout", "fields", **SHORT_SUM_OPTIONS)
def _run_groups(
    function: Any,
    layout: CpuBatchLayout,
    fields: Any,
    shared_x: Any,
    buffers: Any,
    inputs: Array,
    args: Any,
) -> tuple[Array, PackedRecord]:
    """Return the outputs with a row for each member, and an empty record that has their layout."""
    by_group = inputs.reshape(layout.max_groups, LANE_COUNT, -1)
    group_count, block_count = buffers.extent

    @jax.jit  # So that `eval_shape` and the loop share one trace.
    def run_group(group: Array) -> PackedRecord:
        source = _GroupSource(layout, shared_x, buffers, group, block_count * layout.block_length)
        return function(source, PackedRecord(by_group[group].T, fields), *args)

    def store_group(group: Array, outputs: Array) -> Array:
        return outputs.at[group].set(run_group(group).values.T)

    example = jax.eval_shape(run_group, group_count)
    outputs = jnp.zeros((layout.max_groups, *example.values.shape[::-1]))
    outputs = lax.fori_loop(0 * group_count, group_count, store_group, outputs)
    return outputs.reshape(len(inputs), -1), PackedRecord(None, example.layout)


def _acquire_buffers(layout: CpuBatchLayout) -> _Buffers:
    with _pool_lock:
        for index, (pooled_layout, buffers) in enumerate(_pool):
            if pooled_layout == layout:
                del _pool[index]
                return buffers
    # With a multiple of 8 columns, the rows of a block would map to the same cache sets.
    column_count = layout.member_column_count + (layout.member_column_count % 8 == 0)
    shape, treedef = (layout.capacity, column_count, LANE_COUNT), layout.vector_treedef
    member_x = allocate_aligned(shape) if layout.member_column_count else None
    vectors = [allocate_aligned((layout.capacity, LANE_COUNT)) for _ in range(treedef.num_leaves)]
    return _Buffers(member_x, treedef.unflatten(vectors), np.zeros(2, int))


def _interleave(target: NumericArray, values: NumericArray) -> None:
    """Copy (members, rows, ...) into (groups, lanes, padded rows, ...), and zero the padding."""
    (full_groups, remainder), row_count = divmod(len(values), LANE_COUNT), values.shape[1]
    full, last = np.split(values, [full_groups * LANE_COUNT])
    target[:full_groups, :, :row_count] = full.reshape(full_groups, LANE_COUNT, *values.shape[1:])
    target[full_groups:, :remainder, :row_count] = last
    target[full_groups:, remainder:] = target[:, :, row_count:] = 0
