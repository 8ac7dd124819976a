"""A batch whose members are groups of one design's rows, as in `fit_by`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray, Mask, NumericArray
from jaxbin.batch.definition import Batch
from jaxbin.batch.grouped_solver import GroupedSolver
from jaxbin.batch.solver import BatchSolver
from jaxbin.data.design import Design, Encoder
from jaxbin.data.frames import Frame
from jaxbin.data.group_labels import argsort_by_group, factorize_groups
from jaxbin.data.options import Options
from jaxbin.data.response import Response
from jaxbin.data.variables.term_structure import TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.placement import Placement
from jaxbin.families.binomial import BinomialCounts
lazy from jaxbin.data.formula.design_builder import FormulaEncoder

_MAX_STACKED_COLUMNS = 128  # With more columns, no driver vectorizes across members.


@dataclass(frozen=True)
class GroupMembers:
    """One member for each group. Members are indexed from the largest group to the smallest."""

    full_design: Design  # The rows of all groups.
    keys: pd.DataFrame  # The sorted values of the grouping columns, with one row per group.
    group_by_member: IndexArray  # Each member's row index in `keys`.
    member_by_row: IndexArray  # For each input row, used or not; -1 if it is in no group.

    @classmethod
    def from_design(cls, design: Design, by: Sequence[str]) -> GroupMembers:
        """Group the rows of `design` by the columns named in `by`."""
        codes, keys = factorize_groups({name: design.encoder.get_column(name) for name in by})
        return cls._from_codes(design, codes, keys)

    @classmethod
    def from_ranges(cls, design: Design, bounds: IndexArray) -> GroupMembers:
        """Return the groups of input rows from each of `bounds` to the next."""
        codes = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        return cls._from_codes(design, codes, pd.DataFrame(index=range(len(bounds) - 1)))

    @classmethod
    def _from_codes(cls, design: Design, codes: IndexArray, keys: pd.DataFrame) -> GroupMembers:
        used_codes = codes if design.used_mask is None else codes[design.used_mask]
        order = np.argsort(-np.bincount(used_codes, minlength=len(keys)), stable=True)
        design = replace(design, response=design.response.normalize_weights(used_codes))
        return cls(design, keys, order, np.append(np.argsort(order), -1)[codes])

    @cached_property
    def batch(self) -> Batch:
        design = self.full_design
        arguments = design.terms, design.constant, np.diff(self._bounds), self.generate_data
        if not design.x.is_sparse or design.x.column_count <= _MAX_STACKED_COLUMNS:
            return Batch(*arguments)
        example = self.generate_data(np.arange(1), None, max_rows=1)
        return Batch(*arguments, example, self.build_design)

    @property
    def term_structure(self) -> TermStructure:
        return self.full_design.encoder.term_structure

    @property
    def is_bernoulli(self) -> bool:
        """Whether each row of every member is one unweighted trial."""
        return self.full_design.response.successes.dtype == bool

    @property
    def fitted_mask(self) -> Mask:
        """For each input row, whether it contributes to its member's likelihood."""
        mask, used_mask = np.zeros(self.member_by_row.size, bool), self.full_design.used_mask
        mask[slice(None) if used_mask is None else used_mask] = (
            self.full_design.row_data.present_mask
        )
        return mask

    def get_keys(self, members: IndexArray) -> pd.DataFrame:
        """Return the columns that identify `members` in a table."""
        return self.keys.iloc[self.group_by_member[members]].reset_index(drop=True)

    def generate_data(
        self, members: IndexArray, placement: Placement | None, max_rows: int | None = None
    ) -> BatchData:
        """Return the data of `members`, padded to equal length and truncated to any `max_rows`."""
        starts = self._bounds[members, None]
        row_counts = self._bounds[members + 1, None] - starts
        positions = np.arange(row_counts.max(initial=1))[:max_rows]
        # A shorter member is padded with its last row, with zero counts and offset.
        rows = self._row_order[starts + np.minimum(positions, row_counts - 1)]
        row_data, valid_mask = self.full_design.row_data, positions < row_counts
        member_x = row_data.x.read(rows.ravel()).reshape(*rows.shape, -1)
        counts = BinomialCounts(*(values[rows] * valid_mask for values in row_data.response))
        offset = None if row_data.offset is None else row_data.offset[rows] * valid_mask
        sampling_design = self.full_design.sampling_design.map(lambda values: values[rows])
        float32_mask = row_data.x.find_float32_columns()
        return BatchData(None, member_x, counts, offset, False, sampling_design, float32_mask)

    def build_design(self, member: int, encoder: Encoder | None = None) -> Design:
        """Return the design of the member with this index, as for a single fit.

        `encoder` replaces the default, which has the levels and transforms of all groups.
        """
        design, input_rows = self.full_design, np.flatnonzero(self.member_by_row == member)
        complete_mask = design.complete_mask
        return replace(
            self._take_member_rows(member),
            encoder=encoder or cast("FormulaEncoder", design.encoder).take_rows(input_rows),
            complete_mask=None if complete_mask is None else complete_mask[input_rows],
            used_mask=None if design.used_mask is None else design.used_mask[input_rows],
        )

    def open_solver(self, options: Options) -> BatchSolver | GroupedSolver:
        """Return the solver of all members."""
        if self.full_design.grouping is None:
            return BatchSolver(self.batch, options)
        return GroupedSolver(self._take_member_rows, np.diff(self._bounds), options)

    def _take_member_rows(self, member: int) -> Design:
        return self.full_design.take_rows(
            self._row_order[self._bounds[member] : self._bounds[member + 1]]
        )

    def compute_totals(self, row_statistic: Callable[[Response], NumericArray]) -> NumericArray:
        """Return each member's sum of `row_statistic`, shape (members,)."""
        values = row_statistic(self.full_design.response)
        return np.bincount(self.member_by_used_row, values, len(self.keys))

    def find_members(self, newdata: Any) -> IndexArray | None:
        """Return the member index of each row of `newdata`, or -1 where a group label is missing.

        The result is None if `newdata` has none of the grouping columns.
        """
        frame, names = Frame(newdata), list(self.keys.columns)
        if not set(names) & set(frame.column_names):
            return None
        keys = pd.DataFrame({name: frame.read_labels(name) for name in names})
        codes = pd.MultiIndex.from_frame(self.keys).get_indexer(pd.MultiIndex.from_frame(keys))
        if (is_unknown := (codes < 0) & keys.notna().all(axis=1).to_numpy()).any():
            cause = f"newdata has the group {keys[is_unknown].iloc[0].to_dict()}, which has no fit"
            raise InputError(cause, "Correct it or drop its rows.")
        return np.append(np.argsort(self.group_by_member), -1)[codes]

    @cached_property
    def member_by_used_row(self) -> IndexArray:
        """The member index of each row of the design matrix."""
        used_mask = self.full_design.used_mask
        return self.member_by_row if used_mask is None else self.member_by_row[used_mask]

    @cached_property
    def _row_order(self) -> IndexArray:
        """The design matrix's row indices, sorted by member."""
        return argsort_by_group(self.member_by_used_row, len(self.keys))

    @cached_property
    def _bounds(self) -> IndexArray:
        """Member `i` has the rows `_row_order[_bounds[i] : _bounds[i + 1]]`."""
        return np.r_[0, np.bincount(self.member_by_used_row, minlength=len(self.keys)).cumsum()]
