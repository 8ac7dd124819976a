"""Read the candidate columns of a scan in blocks, so that they need not all fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import sparse

from jaxbin.array_types import IndexArray, Mask, NumericArray
from jaxbin.batch.definition import Batch, to_selection
from jaxbin.data.arrays import is_frame, read_array
from jaxbin.data.design import Design
from jaxbin.data.frames import Frame
from jaxbin.data.validation import build_non_numeric_error, fill_masked, require_aligned
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.placement import Placement
from jaxbin.families.binomial import BinomialCounts

_RELATIVE_COST = 0.35  # A candidate starts near its maximum, and most are rare.


@dataclass(frozen=True)
class Candidates:
    """The candidate columns. Each one defines a member of the scan's batch."""

    names: list[str]
    read_columns: Callable[[IndexArray], Any]  # From indices to shape (rows, indices).
    missing: float | None  # A sentinel for missing values, in addition to NaN.
    is_sparse: bool = False  # Whether `read_columns` returns CSC arrays.

    @classmethod
    def from_arguments(
        cls, candidates: Any, data: Any, labels: pd.Index, missing: Any
    ) -> Candidates:
        """Validate the arguments of `jaxbin.scan`.

        Args:
            candidates: A frame, a series, column names, or a dense or sparse array of shape
                (rows, candidates).
            data: The model's frame, in which column names are looked up.
            labels: The row labels of `data`, with which the candidates' rows must be aligned.
            missing: A number that marks a missing value, or None.
        """
        is_number = not np.ndim(missing) and np.asarray(missing).dtype.kind in "iuf"
        if missing is not None and not is_number:
            raise InputError(f"missing={missing!r} must be the one number that marks missing data.")
        if isinstance(candidates, pd.Series):
            candidates = candidates.to_frame(candidates.name or "x0")
        if names := get_candidate_names(candidates):
            frame = Frame(data)
            if frame.is_lazy:
                raise InputError(
                    "Candidates are read separately from the model's columns, and a lazy frame may "
                    "return its rows in a different order each time. Pass data.collect()."
                )
            return cls._from_frame(frame, frame.get_column_indices(names), missing)
        if is_frame(candidates):
            frame = Frame(candidates)
            frame = frame.collect_columns(frame.column_names)
            if frame.index is not None and hasattr(data, "index"):
                require_aligned(frame.index.to_series(), "candidates", labels)
            result = cls._from_frame(frame, np.arange(len(frame.column_names)), missing)
        else:
            result = cls._from_array(candidates, missing)
        if not result.names:
            raise InputError("candidates has no columns, so there is nothing to scan.")
        if (row_count := result.read_columns(np.arange(1)).shape[0]) != len(labels):
            hint = " Transpose them." if len(result.names) == len(labels) else ""
            raise InputError(
                f"candidates has {row_count:,} rows and the data have {len(labels):,}. Pass a row "
                f"for each row of the data, and a column for each candidate.{hint}"
            )
        return result

    @classmethod
    def _from_frame(cls, frame: Frame, indices: IndexArray, missing: float | None) -> Candidates:
        names = [str(frame.column_names[i]) for i in indices]
        for name, column in frame.read_columns(frame.find_non_numeric(indices)).columns.items():
            if isinstance(column.array, pd.Categorical):
                raise build_non_numeric_error(f"The candidate {name!r}", column.array)
            if column.dtype.kind not in "biuf":
                raise InputError(
                    f"The candidate {name!r} has type {column.dtype}. Convert it to numbers."
                )
        return cls(names, lambda members: frame.read_numeric(indices[members]), missing)

    @classmethod
    def _from_array(cls, array: Any, missing: float | None) -> Candidates:
        values = (
            array
            if isinstance(array, np.ndarray) or is_sparse(array)
            else read_array(array, "candidates")
        )
        values = values.reshape(-1, 1) if values.ndim == 1 else values
        if values.ndim != 2 or values.dtype.kind not in "biuf":
            raise InputError(
                f"candidates has shape {values.shape} and type {values.dtype}. Pass a numeric "
                "array of shape (rows, candidates), a frame, or a list of column names of the data."
            )
        names = [f"x{j}" for j in range(values.shape[1])]
        if is_sparse(values):
            if missing == 0:
                raise InputError(
                    "missing=0 would mark every entry that the sparse candidates omit. Store NaN "
                    "or another number in the missing entries."
                )
            columns = sparse.csc_array(values)
            return cls(names, lambda members: columns[:, members], missing, is_sparse=True)
        return cls(names, lambda members: fill_masked(values[:, to_selection(members)]), missing)

    def read_values(
        self, members: IndexArray, row_mask: Mask | None, keeps_sparse: bool = False
    ) -> tuple[Any, Any]:
        """Read the candidates `members` in the rows of `row_mask`, or in all rows if it is None.

        Returns:
            The values, shape (members, rows), with zero for missing entries, and a mask of those
            entries, which is None if there are none. With `keeps_sparse`, sparse candidates give
            CSR arrays.
        """
        columns = self.read_columns(members)
        values = (columns if row_mask is None else columns[row_mask]).T
        if not (self.is_sparse and keeps_sparse):
            return self._split_missing(values.toarray() if self.is_sparse else values)
        values.sum_duplicates()
        values.data, is_missing = self._split_missing(values.data)
        missing_mask = None
        if is_missing is not None:
            missing_mask = sparse.csr_array(
                (is_missing, values.indices, values.indptr), values.shape, copy=True
            )
            missing_mask.eliminate_zeros()
        values.eliminate_zeros()
        return values, missing_mask

    def _split_missing(self, values: NumericArray) -> tuple[NumericArray, Mask | None]:
        is_missing: Any = np.isnan(values) if values.dtype.kind == "f" else np.False_
        if self.missing is not None:
            is_missing = is_missing | (values == self.missing)
            if values.dtype.kind == "f":  # The sentinel may have been rounded to float32.
                is_missing |= values == np.float32(self.missing)
        return (np.where(is_missing, 0, values), is_missing) if is_missing.any() else (values, None)

    def build_batch(self, design: Design, adds_candidate: bool = True) -> Batch:
        """Return a batch whose members are `design` on each candidate's non-missing rows.

        With `adds_candidate`, the candidate is each member's last column.
        """
        row_data = design.row_data

        def read_data(members: IndexArray, placement: Placement | None) -> BatchData:
            values, missing_mask = self.read_values(members, design.used_mask)
            broadcast = partial(np.broadcast_to, shape=values.shape)
            counts = BinomialCounts(*map(broadcast, row_data.response))
            offset = None if row_data.offset is None else broadcast(row_data.offset)
            member_x = values[..., None] if adds_candidate else None
            sampling_design = design.sampling_design.map(broadcast)
            data = BatchData(row_data.x, member_x, counts, offset, sampling_design=sampling_design)
            return data if missing_mask is None else data.mask_rows(missing_mask)

        terms = design.terms + ("candidate",) * adds_candidate
        batch = Batch.from_shape(
            terms, design.constant, (len(self.names), len(design.x)), read_data
        )
        return replace(batch, relative_cost=_RELATIVE_COST)


def get_candidate_names(candidates: Any) -> list[str]:
    """Return `candidates` as a list if it is one or more column names, and otherwise []."""
    if isinstance(candidates, str):
        return [candidates]
    is_list = isinstance(candidates, list | tuple | pd.Index)
    return list(candidates) if is_list and all(isinstance(name, str) for name in candidates) else []
