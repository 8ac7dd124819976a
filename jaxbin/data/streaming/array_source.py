"""The `BlockSource` for arrays: a memory map, or one process's rows in a distributed fit."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.config import CONFIG
from jaxbin.data.arrays import (
    DesignColumns,
    assemble_design,
    build_array_design,
    read_matrix,
    read_outcome,
)
from jaxbin.data.design import Design, require_finite
from jaxbin.data.options import select_row_options
from jaxbin.data.response_encoding import NamedVector, ResponseCoding
from jaxbin.data.streaming.pilot_sampling import PilotSampler
from jaxbin.data.streaming.stream import BlockReader, PilotSample, sum_trials
from jaxbin.data.validation import (
    require_all_aligned,
    require_row_count,
    slice_rows,
    validate_offset,
)
from jaxbin.execution.design_matrix import DesignMatrix, concatenate_matrices
from jaxbin.execution.threads import split_range


class _Block(NamedTuple):
    x: DesignMatrix
    outcome: NamedVector
    options: dict[str, NamedVector]  # The numeric per-row options.
    first_row: int = 0


def is_large_memmap(X: Any) -> bool:
    """Return whether `X` is memory-mapped and exceeds `CONFIG.max_in_memory_elements`."""
    return _find_memmap(X) is not None and X.size > CONFIG.max_in_memory_elements


class ArraySource:
    """Reads the arguments of `fit_arrays` by block. `BlockSource` documents the methods."""

    row_count: int

    def __init__(self, X: Any, y: Any, intercept: bool, arguments: Mapping[str, Any]) -> None:
        self._input_x, self._intercept, self._arguments = X, intercept, arguments
        parts, self._names, index = read_matrix(X)
        self._x, self._vectors = DesignMatrix(parts), {"y": y} | select_row_options(arguments)
        self.row_count, self.column_count = len(self._x), self._x.column_count
        if self._x.is_sparse:  # Blocks are sized by the mean number of non-zeros in a row.
            self.column_count = min(parts[0].nnz // max(self.row_count, 1) + 1, self.column_count)
        self.model_signature = self._x.column_count, self._names, intercept, sorted(self._vectors)
        for name, values in self._vectors.items():
            require_row_count(values, name, self.row_count)
        require_all_aligned(self._vectors, index)

    def iter_blocks(self, max_rows: int, columns: Sequence[str]) -> Iterator[tuple[slice, _Block]]:
        # In-memory rows form a single block, which can then stay on the devices between passes.
        is_memmap = _find_memmap(self._input_x) is not None
        outcome_name = str(getattr(self._vectors["y"], "name", None) or "y")
        block_rows = max_rows if is_memmap else max(self.row_count, 1)
        for rows in split_range(0, self.row_count, block_rows):
            x = self._x.take(rows) if is_memmap else self._x
            vectors = {name: slice_rows(values, rows) for name, values in self._vectors.items()}
            outcome, options = read_outcome(vectors.pop("y"), vectors, len(x))
            yield rows, _Block(x, outcome._replace(name=outcome_name), options, rows.start)
            for values in (self._input_x, *self._vectors.values()):
                _release_pages(values)

    def sample_block(self, block: _Block, sampler: PilotSampler) -> PilotSample:
        x, outcome, options, first_row = block
        x = x if x.is_sparse else DesignMatrix((np.asfortranarray(x.read(slice(None))),))
        names = self._names or tuple(f"x{j}" for j in range(x.column_count))
        require_finite(x, names, first_row=first_row)
        # A sparse column cannot be the intercept, so the pilot does not need its extremes.
        dense_indices = np.flatnonzero(x.find_dense_columns())
        variables = {str(j): np.asarray(x.get_column(j)) for j in dense_indices}
        rows, weights = sampler.sample_rows(outcome.values, variables, {})
        sampled_options = {name: option.take(rows) for name, option in options.items()}
        sampled_block = _Block(x.take(rows), outcome.take(rows), sampled_options)
        return PilotSample([sampled_block], [weights], sum_trials(outcome.values, options))

    def learn_states(self, sample: PilotSample, reader: BlockReader) -> bool:
        return False  # Arrays have no transforms.

    def build_pilot(self, sample: PilotSample, reader: BlockReader) -> Design:
        matrices, outcomes, options, _ = zip(*sample.blocks, strict=True)
        (X,), event = concatenate_matrices(matrices).parts, self._arguments.get("event")
        X = X if self._names is None else pd.DataFrame(X, columns=list(self._names))
        y = pd.concat([pd.Series(o.values, name=o.name) for o in outcomes], ignore_index=True)
        vectors = {name: np.concatenate([o[name].values for o in options]) for name in options[0]}
        pilot = build_array_design(X, y, self._intercept, {"event": event} | vectors)
        pilot = replace(pilot, x=replace(pilot.x, float32_mask=self._x.find_float32_columns()))
        self._columns = DesignColumns(pilot.x, pilot.terms, pilot.constant, self._names, None)
        outcome, _ = read_outcome(y, {}, len(y))
        self._coding = ResponseCoding.from_response(outcome, event, pilot.response)
        return pilot

    def encode_block(self, block: _Block) -> Design:
        columns = self._columns._replace(x=replace(block.x, intercept=self._columns.x.intercept))
        offset = validate_offset(*block.options["offset"]) if "offset" in block.options else None
        return assemble_design(columns, self._coding.encode(block.outcome, block.options), offset)

    def materialize_rows(self) -> Design:
        return build_array_design(
            self._input_x, self._vectors["y"], self._intercept, self._arguments
        )


def _find_memmap(values: Any) -> np.memmap[Any, Any] | None:
    """Return the `np.memmap` that owns the buffer of `values`, if there is one."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap):
            return values
        values = values.base
    return None


def _release_pages(values: Any) -> None:
    """Free the resident pages of `values` if it is memory-mapped.

    A copy-on-write map (mode "c") is skipped, because its pages may hold the caller's edits.
    """
    memmap: Any = _find_memmap(values)
    if memmap is not None and memmap.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        memmap.base.madvise(mmap.MADV_DONTNEED)
