"""Row sources that run compiled kernels on dense rows in host memory."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxbin.config import CONFIG
from jaxbin.core.protocols import Kernel, RowSource, bind_static
from jaxbin.execution.compilation import jit_on_host
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import HostSource, add_pytrees, reduce_source, sum_block_terms
from jaxbin.execution.sources.cpu_buffers import (
    ALIGNMENT,
    BufferLayout,
    RowBuffer,
    is_readable_in_place,
)
from jaxbin.execution.threads import run_concurrently, split_range

_BUFFER_ELEMENTS, _MAX_BUFFER_ELEMENTS = 2**21, 2**23
_BUFFER_ROWS_PER_COLUMN = 16  # So that returning a Hessian costs little relative to computing it.
_STAGED_ELEMENTS = 2**18, 2**20  # The bounds on the size of one copy into a buffer.
_SCORE_BLOCK_ELEMENTS = 2**15
_MIN_GRAM_BLOCK_ROWS = 256
_MIN_THREAD_ELEMENTS = 2**16  # Less work than this does not justify waking a thread.
_RESIDENT_BUFFER_ELEMENTS = 2**19
_RESIDENT_BLOCK_ROWS = 512


class ThreadedSource(HostSource):
    """Each thread reduces its ranges of rows through its own buffer, in cache-sized blocks."""

    def __init__(self, row_data: RowData) -> None:
        self.row_data, self._layout = row_data, _choose_layout(row_data.x)
        self._buffers: dict[int, RowBuffer] = {}

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        layout, function = self._layout, bind_static(reduce_source, kernel)
        needs_gram = getattr(kernel, "information", None) is not None
        ranges = self._assign_ranges(needs_gram)
        # A second argument is a covariance, whose quadratic forms cost as much as a Gram matrix.
        length = _choose_block_length(layout.column_count, needs_gram or len(args) > 1)

        def reduce_ranges(thread: int) -> Any:
            if thread not in self._buffers:
                self._buffers[thread] = layout.allocate(jax.tree.structure(self.row_data.vectors))
            buffers = (layout.load(self._buffers[thread], self.row_data, r) for r in ranges[thread])
            return reduce(add_pytrees, (_run(function, layout, length, b, args) for b in buffers))

        return reduce(add_pytrees, run_concurrently(reduce_ranges, range(len(ranges))))

    def _assign_ranges(self, needs_gram: bool) -> list[list[slice]]:
        layout, x, multiple = self._layout, self.row_data.x, self._layout.row_multiple
        row_count, element_count = len(x), len(x) * x.column_count
        thread_count = max(1, min(CONFIG.thread_count, element_count // _MIN_THREAD_ELEMENTS))
        is_in_place = layout.is_row_major and row_count > layout.capacity
        is_in_place = is_in_place and is_readable_in_place(x.parts[0])
        staged_rows = np.clip(element_count / 4 / thread_count, *_STAGED_ELEMENTS) / x.column_count
        max_rows = (
            row_count
            if is_in_place
            else max(staged_rows, 4 * x.column_count * needs_gram, multiple)
        )
        round_count = math.ceil(row_count / thread_count / min(layout.capacity, max_rows))
        length = math.ceil(row_count / thread_count / round_count / multiple) * multiple
        if is_in_place:
            # No aligned window contains the first or the last few rows, so those are copied.
            end = ALIGNMENT + (row_count - 2 * ALIGNMENT) // multiple * multiple
            ranges = [
                *split_range(ALIGNMENT, end, length),
                slice(0, ALIGNMENT),
                slice(end, row_count),
            ]
        else:
            ranges = split_range(0, row_count, length)
        return [ranges[i::thread_count] for i in range(min(thread_count, len(ranges)))]


class ResidentSource(HostSource):
    """A small design in one buffer. Its columns are padded, so similar models share programs."""

    is_resident, allows_subsampling = True, False
    padded_column_count: int

    def __init__(self, row_data: RowData) -> None:
        # With an offset of zeros, models with and without an offset share programs too.
        offset = np.zeros(row_data.row_count) if row_data.offset is None else row_data.offset
        self.row_data = RowData(row_data.x, row_data.response, offset, row_data.extras)
        self.padded_column_count = _pad_column_count(row_data.column_count)

    @staticmethod
    def can_hold(row_data: RowData) -> bool:
        return (
            row_data.row_count * _pad_column_count(row_data.column_count)
            <= CONFIG.max_compiled_loop_elements
        )

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        row_data, treedef = self.row_data, jax.tree.structure(self.row_data.vectors)
        layout, buffer = _get_buffer(self.padded_column_count, treedef, threading.get_ident())
        buffer = layout.load(buffer, row_data, slice(0, row_data.row_count))
        return _run(function, layout, _RESIDENT_BLOCK_ROWS, buffer, args)

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        return self.run(bind_static(reduce_source, kernel), *args)


@dataclass(frozen=True)
class _BufferSource(RowSource):
    """A buffer's rows, inside a program."""

    layout: BufferLayout
    buffer: RowBuffer
    block_length: int

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        def compute_term(index: Array) -> Any:
            return kernel(self.layout.read_block(self.buffer, index, self.block_length), *args)

        block_count = lax.div(self.buffer.extent[0] + self.block_length - 1, self.block_length)
        return sum_block_terms(compute_term, block_count)


@jit_on_host("function", "layout", "block_length")
def _run(function: Any, layout: BufferLayout, block_length: int, buffer: Any, args: Any) -> Any:
    return function(_BufferSource(layout, buffer, block_length), *args)


def _pad_column_count(column_count: int) -> int:
    multiple = 4 if 8 < column_count <= 24 else 8
    return math.ceil(column_count / multiple) * multiple


@lru_cache(maxsize=16)
def _get_buffer(column_count: int, treedef: Any, thread: int) -> tuple[BufferLayout, RowBuffer]:
    block_count = math.ceil(_RESIDENT_BUFFER_ELEMENTS / column_count / _RESIDENT_BLOCK_ROWS)
    layout = BufferLayout(column_count, block_count * _RESIDENT_BLOCK_ROWS, _RESIDENT_BLOCK_ROWS)
    return layout, layout.allocate(treedef)


def _choose_block_length(column_count: int, needs_gram: bool) -> int:
    """Return a power of two for which a block stays in one core's cache."""
    length = 2 ** int(math.log2(_SCORE_BLOCK_ELEMENTS / column_count))
    if needs_gram:
        return max(min(length // 4, 1024), _MIN_GRAM_BLOCK_ROWS)
    return min(max(length, 8), 1024)


def _choose_layout(x: DesignMatrix) -> BufferLayout:
    multiple = max(
        _choose_block_length(x.column_count, True), _choose_block_length(x.column_count, False)
    )
    target_rows = max(
        _BUFFER_ELEMENTS // (x.column_count + 3), _BUFFER_ROWS_PER_COLUMN * x.column_count
    )
    capacity = min(target_rows, _MAX_BUFFER_ELEMENTS // x.column_count) // multiple * multiple
    first = x.parts[0]
    is_single_array = len(x.parts) == 1 and x.basis is None and isinstance(first, np.ndarray)
    is_row_major = is_single_array and first.strides[0] > first.strides[1] > 0
    return BufferLayout(
        x.column_count, capacity, multiple, is_row_major, is_row_major and x.intercept
    )
