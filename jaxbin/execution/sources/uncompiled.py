"""Row sources that run kernels with NumPy and SciPy, compiling only the per-row derivatives.

Sparse designs are fitted this way. So are all statistics of data on the host, for which compiling
a kernel would take longer than running it once.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import Any

import jax

from jaxbin.array_types import FloatArray
from jaxbin.config import CONFIG
from jaxbin.core.protocols import Kernel, RowBlock, SingleBlockSource, bind_static
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.design_matrix import to_castable
from jaxbin.execution.device_arrays import DeviceArrayProxy
from jaxbin.execution.row_data import RowData
from jaxbin.execution.row_functions import BLOCK_LENGTH, BUFFER_LENGTH
from jaxbin.execution.sources.base import HostSource, add_pytrees, reduce_source
from jaxbin.execution.sources.cpu_buffers import build_block
from jaxbin.execution.sources.numpy_blocks import ArrayBlock, SparseBlock
from jaxbin.execution.threads import iterate_parallel, split_range

_BLOCK_ELEMENTS = 2**20
_SPARSE_BLOCK_ROWS = 2**17


class NumpySource(HostSource):
    """One model's rows, in blocks on the thread pool. `caches_blocks` suits repeated passes."""

    def __init__(self, row_data: RowData, caches_blocks: bool = False) -> None:
        self.row_data, self._cache = row_data, dict[int, RowBlock]() if caches_blocks else None

    def with_rows(self, row_data: RowData) -> NumpySource:
        return NumpySource(row_data, self._cache is not None)

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        return reduce(add_pytrees, self.map_blocks(kernel, *args))

    def map_blocks(self, kernel: Kernel, *args: Any) -> Iterator[Any]:
        """Yield `kernel(block, *args)` for each block, in the order of the rows."""
        x = self.row_data.x
        ranges = split_row_blocks(len(x), x.column_count)
        if self._is_dense is not None:
            # Each block returns a whole Hessian, which must cost little relative to computing it.
            length = max(2 * _SPARSE_BLOCK_ROWS, x.column_count**2 // 16)
            ranges = split_range(0, len(x), min(length, -(-len(x) // CONFIG.thread_count)))
        return iterate_parallel(lambda rows: kernel(self._get_block(rows), *args), ranges)

    @cached_property
    def _is_dense(self) -> Any:
        return self.row_data.find_dense_columns()

    def _get_block(self, rows: slice) -> RowBlock:
        if self._cache is not None and rows.start in self._cache:
            return self._cache[rows.start]
        is_whole = rows.stop - rows.start == self.row_data.row_count
        x, response, offset, extras = self.row_data if is_whole else self.row_data.take(rows)
        is_dense = self._is_dense
        design = (
            ArrayBlock(x.read(slice(None)))
            if is_dense is None
            else SparseBlock.from_matrix(x, is_dense)
        )
        block = build_block(design, _convert_to_float(response), offset, extras)
        if self._cache is not None:
            self._cache[rows.start] = block
        return block


class StackedSource:
    """Members of a batch as one block. If `x` is on the devices, the kernels are compiled.

    Args:
        x: (members, rows, columns), which is multiplied by any `basis`.
        vectors: The response, offset and extras, with leaves of shape (members, rows).
    """

    def __init__(self, x: Any, vectors: Any, basis: FloatArray | None = None) -> None:
        self._x, self._vectors, self._basis = x, vectors, basis

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `HostSource.run`."""
        if not isinstance(self._x, DeviceArrayProxy):
            return _run_stacked(function, self._x, self._vectors, self._basis, args)
        with self._x.placement.enter_scope():
            return jax.device_get(
                _run_stacked_on_device(function, self._x.array, self._vectors, self._basis, args)
            )

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        return self.run(bind_static(reduce_source, kernel), *args)


def split_row_blocks(row_count: int, column_count: int, is_sparse: bool = False) -> list[slice]:
    """Split the rows into blocks that stay in cache and that fill the buffers of `map_rows`."""
    if is_sparse:
        return split_range(0, row_count, _SPARSE_BLOCK_ROWS)
    length = 2 ** (_BLOCK_ELEMENTS // max(column_count, 1)).bit_length() // 2
    return split_range(0, row_count, min(max(length, BLOCK_LENGTH), BUFFER_LENGTH))


def _convert_to_float(response: Any) -> Any:
    return response._make(to_castable(values).astype(float, copy=False) for values in response)


def _run_stacked(function: Any, x: Any, vectors: Any, basis: Any, args: Any) -> Any:
    response, offset, extras = jax.tree.map(lambda values: values.T, vectors)
    design = ArrayBlock(x if basis is None else x @ basis)
    return function(
        SingleBlockSource(build_block(design, _convert_to_float(response), offset, extras)), *args
    )


_run_stacked_on_device = jit_on_device("function")(_run_stacked)
