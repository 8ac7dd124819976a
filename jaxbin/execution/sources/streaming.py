"""The row source for data that are read one part at a time, in one process or several."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.protocols import Kernel
from jaxbin.execution.distributed import all_gather
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import HostSource, add_pytrees


class Fold(Protocol):
    def __call__[T](self, function: Callable[[RowData], T], combine: Callable[[T, T], T]) -> T:
        """Make one pass: apply `function` to each part, and combine the results in order."""


@dataclass(frozen=True)
class StreamedRows:
    """Streamed rows, with the part of the interface of `RowData` that reductions need."""

    fold: Fold
    row_count: int
    column_count: int
    dense_mask: Mask | None = None

    def find_dense_columns(self) -> Mask | None:
        return self.dense_mask

    def transform_parts(self, transform: Callable[[RowData], RowData]) -> StreamedRows:
        def fold[T](function: Callable[[RowData], T], combine: Callable[[T, T], T]) -> T:
            return self.fold(lambda part: function(transform(part)), combine)

        return replace(self, fold=fold)

    def change_basis(self, basis: FloatArray, origin: FloatArray) -> StreamedRows:
        rotated = self.transform_parts(lambda part: part.change_basis(basis, origin))
        return replace(rotated, column_count=basis.shape[1], dense_mask=None)


class StreamingSource(HostSource):
    """Reduces each part with the source that `open_part` returns for it."""

    is_io_bound, allows_subsampling = True, False

    def __init__(self, rows: StreamedRows, open_part: Callable[[RowData], HostSource]) -> None:
        self._rows, self._open_part = rows, open_part

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        def reduce_part(part: RowData) -> Any:
            source = self._open_part(part)
            self._open_part = source.with_rows  # So that later parts reuse its buffers.
            return source.reduce_blocks(kernel, *args)

        return self._rows.fold(reduce_part, add_pytrees)


def fold_across_processes[T](
    terms: Iterable[T | None], combine: Callable[[T, T], T], processes: int
) -> T | None:
    """Combine the terms of all processes, in the same order in each. None terms are skipped."""

    def combine_all(terms: Iterable[Any]) -> Any:
        present = (term for term in terms if term is not None)
        first = next(present, None)
        return first if first is None else reduce(combine, present, first)

    return combine_all(all_gather(lambda: combine_all(terms), processes))
