"""`Design`: a model's validated arrays, its column names, and the encoder for new rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.data.groups import Grouping
from jaxbin.data.response import Response
from jaxbin.data.survey import Survey
from jaxbin.data.validation import validate_offset
from jaxbin.data.variables.term_structure import TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.memory import require_memory
from jaxbin.execution.row_data import RowData

if TYPE_CHECKING:
    from jaxbin.data.streaming.stream import Stream

MAX_COLUMNS = 5000


class EncodedRows(NamedTuple):
    """Rows encoded for prediction. `x` and `offset` omit the rows that have a missing value."""

    x: DesignMatrix
    offset: FloatArray | None
    complete_mask: Mask  # For each input row, whether it has no missing value.
    labels: pd.Index  # The index of all input rows.


class Encoder(Protocol):
    """Encodes rows as design matrix columns, and gives access to the model's input data."""

    @property
    def labels(self) -> pd.Index:
        """The index of the input rows."""

    @property
    def term_structure(self) -> TermStructure:
        """The mapping from variables to terms and design matrix columns."""

    def get_variables(self, used_mask: Mask | None, /) -> Mapping[str, Any]:
        """Return each variable's array or `Categorical` in the rows of `used_mask`, or in all."""

    def get_column(self, name: str) -> pd.Series:
        """Return the column `name` of the input frame, even if the model does not use it."""

    def encode(self, data: Any, offset: Any) -> EncodedRows:
        """Encode the rows of `data` with their `offset`, or all input rows if `data` is None."""


class ConstantColumn(NamedTuple):
    """The index and value of the constant column that serves as the intercept."""

    column: int
    value: float


@dataclass(frozen=True)
class Design:
    """The data of one fit. `x`, `response`, `offset` and `clusters` cover only the rows used."""

    x: DesignMatrix
    terms: tuple[str, ...]  # The name of each column of `x`.
    constant: ConstantColumn | None
    response: Response
    offset: FloatArray | None
    encoder: Encoder
    formula: str | None = None
    # Masks of the input rows that have no missing value, and that are fitted. None selects all.
    complete_mask: Mask | None = None
    used_mask: Mask | None = None
    clusters: tuple[IndexArray, ...] = ()  # Each row's cluster code, for each cluster dimension.
    survey: Survey | None = None  # If set, its sampling units are the one cluster dimension.
    is_immutable: bool = False  # Whether edits to the caller's data cannot change the arrays.
    stream: Stream | None = None  # If the rows are read in blocks. The arrays then have no rows.
    grouping: Grouping | None = None  # If the model has an intercept for each group.

    @property
    def incomplete_count(self) -> int:
        """The number of rows that were dropped for a missing value."""
        if self.stream is not None:
            return self.stream.incomplete_count
        return 0 if self.complete_mask is None else int(np.count_nonzero(~self.complete_mask))

    @property
    def row_data(self) -> RowData:
        """The arrays that the likelihood depends on."""
        return RowData(self.x, self.response.counts, self.offset)

    @property
    def sampling_design(self) -> SamplingDesign:
        """The weights and clusters that the covariance estimators depend on."""
        response, clusters = self.response, self.clusters
        return SamplingDesign(
            response.freq_weights, response.sampling_weights, clusters, response.fractional
        )

    @property
    def labels(self) -> pd.Index:
        """The index of the input rows, including those that were dropped."""
        return self.encoder.labels

    def expand_rows(self, values: FloatArray) -> FloatArray:
        """Expand `values` from (..., used rows) to (..., input rows), with NaN in dropped rows."""
        if self.used_mask is None:
            return values
        expanded = np.full((*values.shape[:-1], self.used_mask.size), np.nan)
        expanded[..., self.used_mask] = values
        return expanded

    def select_columns(self, column_mask: Mask) -> Design:
        """Return the design with only the columns of `column_mask`. It cannot encode new rows."""
        constant = self.constant
        if constant is not None:
            index = int(column_mask[: constant.column].sum())
            constant = constant._replace(column=index) if column_mask[constant.column] else None
        terms = tuple(compress(self.terms, column_mask))
        return replace(self, x=self.x.select_columns(column_mask), terms=terms, constant=constant)

    def take_rows(self, rows: IndexArray) -> Design:
        """Return the design of the used `rows`. It has no survey, and the old row masks."""
        return replace(
            self,
            x=self.x.take(rows),
            response=self.response.take(rows),
            offset=None if self.offset is None else self.offset[rows],
            clusters=tuple(pd.factorize(codes[rows])[0] for codes in self.clusters),
            survey=None,
            grouping=self.grouping and self.grouping.take_rows(rows),
        )

    def expand_frequencies(self) -> Design:
        """Return `take_rows` with each row repeated by its frequency, if those are whole numbers.

        Rows without trials or weight are dropped.
        """
        response, frequencies = self.response, self.response.compute_frequencies()
        if (frequencies % 1).any() or (response.freq_weights is None and frequencies.all()):
            return self
        successes, failures = response.compute_observation_counts()
        response = replace(response, successes=successes, failures=failures, freq_weights=None)
        return replace(self, response=response).take_rows(self._repeat_indices(frequencies))

    def expand_trials(self) -> Design:
        """Return `take_rows` with a row for each trial. The design must have no weights."""
        indices = self._repeat_indices(np.column_stack(self.response.counts).ravel())
        response = Response(self.response.name, "1", indices % 2 == 0, indices % 2 == 1)
        return replace(self.take_rows(indices // 2), response=response)

    def _repeat_indices(self, counts: FloatArray) -> IndexArray:
        byte_count = 8.0 * counts.sum() * (self.x.column_count + 16)
        require_memory(byte_count, "One row for each observation", "Use a sample of the data.")
        return np.repeat(np.arange(counts.size), counts.astype(np.intp))

    def compute_cluster_df(self) -> float:
        """Return the smallest number of clusters minus one, a survey's df, or else infinity."""
        if self.survey is not None:
            return self.survey.df
        present_mask = self.row_data.present_mask
        counts = [np.count_nonzero(np.bincount(codes[present_mask])) for codes in self.clusters]
        return float(min(counts, default=np.inf) - 1)

    def build_null_design(self) -> Design:
        """Return the design of the null model: an intercept, with the same response and offset."""
        ones = DesignMatrix((np.empty((len(self.x), 0)),), intercept=True)
        stream = self.stream and self.stream.map_designs(Design.build_null_design)
        constant = ConstantColumn(0, 1.0)
        return replace(self, x=ones, terms=("Intercept",), constant=constant, stream=stream)

    def require_usable(self) -> None:
        """Raise an `InputError` if the total weight is not positive or the offset is not finite.

        Batch members are checked one by one, so that missing data do not fail the entire batch.
        """
        if not (total := sum(self.response.totals)) > 0:
            cause = f"This batch member has total weight {total:g}; expected a positive value"
            raise InputError(cause, "Check that it has rows, and no NaN outcome, count or weight.")
        if self.offset is not None:
            validate_offset("offset", self.offset)

    def require_finite(self) -> None:
        """Raise an `InputError` if `x` holds NaN or infinity.

        Such a value always makes the fit fail, so solvers run this check only after a failure.
        """
        require_finite(self.x, self.terms, transformed=self.formula is not None)


def require_finite(
    x: DesignMatrix,
    terms: tuple[str, ...],
    allow_missing: bool = False,
    transformed: bool = False,
    first_row: int = 0,
) -> None:
    """Raise an `InputError` with the column and position of the first non-finite entry of `x`.

    Args:
        x: The design matrix.
        terms: The name of each column.
        allow_missing: Whether NaN is accepted.
        transformed: Whether a formula's transforms computed `x`, which changes the remedy.
        first_row: The index of the first row of `x` in the caller's data.
    """
    if (x.is_sparse or x.placement) and x.is_finite():
        return
    for rows, block in x.iterate_blocks():
        invalid_mask = np.isinf(block) if allow_missing else ~np.isfinite(block)
        if invalid_mask.any():
            row, column = np.argwhere(invalid_mask)[0]
            value, position = block[row, column], int(first_row + rows.start + row)
            remedy = (
                "Correct it, or the transform that gives it, or drop the row."
                if transformed or np.isinf(value)
                else "Drop or fill the missing values, or use jb.fit, which drops incomplete rows."
            )
            if transformed and value == -np.inf:
                remedy += " For an assay's controls at dose 0, pass natural_response='estimate'."
            raise InputError(f"Column {terms[column]!r} holds {value}", remedy, position)


def require_column_limit(column_count: int, subject: str) -> None:
    """Raise an `InputError` that names `subject` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        cause = f"{subject} gives {column_count:,} columns, and the limit is {MAX_COLUMNS:,}"
        remedy = "Absorb an identifier, as in 'y ~ x | id', merge rare levels, or use fewer terms."
        raise InputError(cause, remedy)
