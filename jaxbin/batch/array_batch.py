"""A batch from arrays, any of which may have a leading member axis. X is not copied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.batch.definition import Batch, to_selection
from jaxbin.batch.zero_weight_rows import fill_zero_weight_rows, find_zero_weight_rows
from jaxbin.core.protocols import scale_response
from jaxbin.data.arrays import DesignColumns, assemble_design, is_frame, read_array
from jaxbin.data.column_types import normalize_labels
from jaxbin.data.design import Design, require_finite
from jaxbin.data.group_labels import factorize_labels, split_cluster_dimensions
from jaxbin.data.options import select_row_options
from jaxbin.data.response import Response
from jaxbin.data.response_encoding import (
    NamedVector,
    encode_binary,
    encode_response,
    is_fractional,
    read_indicator,
)
from jaxbin.data.validation import (
    build_missing_offset_error,
    read_floats,
    read_vector,
    require_all_aligned,
    validate_offset,
)
from jaxbin.data.variables.term_structure import TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData, SamplingDesign
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.design_matrix import DesignMatrix, is_sparse
from jaxbin.execution.device_arrays import DeferredGather, DeviceArrayProxy
from jaxbin.execution.memory import require_memory
from jaxbin.execution.placement import Placement
from jaxbin.execution.threads import split_range
from jaxbin.families.binomial import BinomialCounts

_CHUNK_ELEMENTS = 2**18
CLUSTER_KEYS = ("cluster", "second cluster")  # In `ArrayMembers.values`, and in error messages.


@dataclass(frozen=True)
class ArrayMembers:
    """The validated arrays of `fit_many`."""

    columns: DesignColumns  # Of the shared X, or of the first member's.
    member_x: NumericArray | None  # (members, rows, columns), or None if X is shared.
    values: dict[str, NumericArray]  # `y` and the per-row options, each (members, rows) or (rows,).
    event: str | None  # The label of a binary outcome's event.
    missing_outcome_rows: IndexArray  # Each member's first row with a missing outcome, or -1.
    fractional: bool = False
    # Each is None or has shape (members, rows).
    absent_mask: Mask | None = None  # The rows to give zero weight.
    missing_mask: Mask | None = None  # The rows of zero weight whose X or offset is missing.

    @classmethod
    def from_arrays(
        cls, X: Any, y: Any, intercept: bool, arguments: Mapping[str, Any]
    ) -> ArrayMembers:
        """Validate the arguments of `fit_many`. `arguments` holds the caller's `DataOptions`."""
        event, cluster = arguments.get("event"), arguments.get("cluster")
        is_array = isinstance(cluster, np.ndarray)  # Then a 2-D `cluster` is (members, rows).
        dimensions = [cluster] if is_array else split_cluster_dimensions(cluster)
        clusters = dict(zip(CLUSTER_KEYS, dimensions, strict=False))
        raw_values = {"y": y} | select_row_options(arguments) | clusters
        columns, member_x = _parse_x(X, intercept)
        require_all_aligned(raw_values, columns.labels)
        values = {name: _parse_per_row(v, name, len(columns.x)) for name, v in raw_values.items()}
        member_count = _count_members(values if member_x is None else values | {"X": member_x})
        # A member axis of length 1 is broadcast.
        values |= {k: v[0] for k, v in values.items() if v.ndim == 2 and len(v) < member_count}
        if member_x is not None and len(member_x) < member_count:
            member_x = np.broadcast_to(member_x, (member_count, *member_x.shape[1:]))

        request = f"The outcomes of {member_count:,} fits"
        require_memory(values["y"].size, request, "Split them into smaller batches.")
        label, missing_rows, missing_mask = None, np.full(member_count, -1), None
        if (zero_weight_mask := find_zero_weight_rows(values)) is not None:
            columns, values, missing_mask = fill_zero_weight_rows(
                columns, member_x, values, zero_weight_mask
            )
        if member_x is None:
            require_finite(columns.x, columns.terms)
        is_count = bool(values.keys() & {"trials", "failures"})
        if is_count and event is not None:
            raise InputError("With trials or failures, y is a count. Omit event.")
        fractional = not is_count and event is None and _has_fractions(values["y"])
        if not (is_count or fractional):
            label, values["y"], missing_rows[:] = _encode_outcomes(values["y"], event)
        values |= {name: _encode_clusters(values[name], name) for name in clusters}
        values = {name: _to_numeric(value, name) for name, value in values.items()}
        if "offset" in values and values["offset"].ndim == 1:
            validate_offset("offset", values["offset"])
        if missing_mask is not None:
            missing_mask = np.broadcast_to(missing_mask, (member_count, len(columns.x)))
        return cls(columns, member_x, values, label, missing_rows, fractional, None, missing_mask)

    @cached_property
    def incomplete_mask(self) -> Mask:
        """The members with a missing outcome."""
        return self.missing_outcome_rows >= 0

    @cached_property
    def batch(self) -> Batch:
        columns, shape = self.columns, (len(self.incomplete_mask), len(self.columns.x))
        return Batch.from_shape(columns.terms, columns.constant, shape, self.generate_data)

    @cached_property
    def term_structure(self) -> TermStructure:
        return TermStructure.from_columns(self.columns.terms, self.columns.constant)

    @property
    def placement(self) -> Placement | None:
        """The devices that hold X, if it is a JAX array."""
        x = self.member_x if isinstance(self.member_x, DeviceArrayProxy) else self.columns.x
        return x.placement

    @property
    def is_bernoulli(self) -> bool:
        """Whether each row of every member is one unweighted trial."""
        is_binary = self.values.keys() <= {"y", "offset"} and not self.fractional
        return is_binary and self.absent_mask is None and not self.incomplete_mask.any()

    def get_keys(self, members: IndexArray) -> pd.DataFrame:
        """Return the columns that identify `members` in a table."""
        return pd.DataFrame({"member": members})

    def find_missing_value(self, member: int) -> InputError | None:
        """Return the error for a missing outcome, count, weight or cluster of `member`, if any."""
        remedy = "Fill it, or give its row a weight of 0."
        if self.incomplete_mask[member]:
            return InputError("y is missing", remedy, int(self.missing_outcome_rows[member]))
        for name, values in self.values.items():
            if values.ndim == 2 and not (is_finite := np.isfinite(values[member])).all():
                return InputError(f"{name} is missing or infinite", remedy, int(is_finite.argmin()))
        return None

    def generate_data(self, members: IndexArray, placement: Placement | None) -> BatchData:
        """Return the data of `members`. This is the batch's `GenerateData`."""
        return self._read_members(members, placement is not None and placement.keeps_results)[0]

    def build_design(self, member: int) -> Design:
        """Return the design of the member with this index, as for a single fit."""
        data, response = self._read_members(np.array([member]))
        row_data = data.get_member(0)
        response = replace(response, event=self.event, fractional=self.fractional)
        design = assemble_design(self.columns._replace(x=row_data.x), response, row_data.offset)
        clusters = tuple(pd.factorize(codes[0])[0] for codes in data.sampling_design.clusters)
        return replace(design, clusters=clusters)

    def replace_rows(self, newdata: Any, offset: Any) -> ArrayMembers:
        """Return the same members with other rows to predict for, and placeholder outcomes.

        Args:
            newdata: Shape (members, rows, columns), or None to keep X.
            offset: A scalar, an array of shape (rows,) or (members, rows), or None.
        """
        x, member_x = self.columns.x, self.member_x
        if newdata is not None:
            member_x = _to_numeric(read_array(newdata, "newdata"), "newdata")
            member_count, column_count = len(self.incomplete_mask), x.column_count - x.intercept
            if member_x.shape[::2] != (member_count, column_count):
                raise InputError(
                    f"newdata has shape {member_x.shape}. Pass it as (rows, {column_count}), or as "
                    f"({member_count}, rows, {column_count}) for different rows in each member."
                )
            if offset is None and "offset" in self.values:
                raise build_missing_offset_error()
            x = replace(x, parts=(member_x[0],))
        values = {"y": np.zeros(len(x), bool)}
        if offset is not None:
            values["offset"] = _to_numeric(_parse_per_row(offset, "offset", len(x)), "offset")
            _count_members(values | {"the batch": self.incomplete_mask[:, None]})
        columns, missing_mask = (
            self.columns._replace(x=x),
            self.missing_mask if newdata is None else None,
        )
        return replace(
            self,
            columns=columns,
            member_x=member_x,
            values=values,
            fractional=False,
            missing_mask=missing_mask,
        )

    def compute_totals(self, row_statistic: Callable[[Response], NumericArray]) -> FloatArray:
        """Return each member's sum of `row_statistic`. This also validates all of the counts."""
        row_count, totals = len(self.columns.x), []
        chunk_size = max(_CHUNK_ELEMENTS // row_count, 1)
        for chunk in split_range(0, len(self.incomplete_mask), chunk_size):
            _, response = self._read_members(np.arange(chunk.start, chunk.stop), reads_x=False)
            totals.append(row_statistic(response).reshape(-1, row_count).sum(axis=1, dtype=float))
        return np.concatenate(totals)

    def _read_members(
        self, members: IndexArray, stays_on_device: bool = False, reads_x: bool = True
    ) -> tuple[BatchData, Response]:
        """Return `build_batch_data` of `members`. Without `reads_x`, `member_x` is omitted."""
        selection = to_selection(members)

        def select_members(array: Any) -> Any:
            is_on_device = stays_on_device and isinstance(array, DeviceArrayProxy)
            return array.gather(members) if is_on_device else array[selection]

        values = {name: select_members(v) if v.ndim == 2 else v for name, v in self.values.items()}
        member_x: Any = self.member_x if reads_x else None
        if member_x is not None and self.missing_mask is not None:
            member_x = np.where(self.missing_mask[selection, :, None], 0, member_x[selection])
        elif stays_on_device and isinstance(member_x, DeviceArrayProxy):
            member_x = DeferredGather(member_x.array, members)
        elif member_x is not None:
            member_x = member_x[selection]
        absent_mask = None if self.absent_mask is None else self.absent_mask[selection]
        data, response = build_batch_data(
            self.columns.x, member_x, values, self.incomplete_mask[selection], absent_mask
        )
        sampling_design = data.sampling_design._replace(fractional=self.fractional)
        return data._replace(sampling_design=sampling_design), response


def build_batch_data(
    x: DesignMatrix,
    member_x: Any,
    values: dict[str, NumericArray],
    unusable_mask: Mask,
    absent_mask: Mask | None = None,
) -> tuple[BatchData, Any]:
    """Validate and encode the arrays of some members.

    Args:
        x: The shared design. With `member_x`, only its row count and intercept are used.
        member_x: Shape (members, rows, columns), or None.
        values: `y` and the per-row options, each of shape (members, rows) or (rows,).
        unusable_mask: Shape (members,). These members get zero trials, as does any member with a
            missing count, weight or cluster.
        absent_mask: Shape (members, rows). These rows get zero trials.

    Returns:
        The members' data, and their concatenated `Response` of length members × rows. That is None
        for boolean outcomes that stay on a device.
    """
    member_count, row_count = shape = len(unusable_mask), len(x)
    shared_x, intercept = (x, False) if member_x is None else (None, x.intercept)
    if values.keys() == {"y"} and (y := values["y"]).dtype == bool and y.ndim == 2:
        # Boolean outcomes need no validation, so those on a device are not copied to the host.
        if not isinstance(y, np.ndarray):
            counts = _encode_on_device(y, unusable_mask)
            return BatchData(shared_x, member_x, counts, None, intercept), None
        counts = _encode_counts(y, unusable_mask) if unusable_mask.any() else BinomialCounts(y, ~y)
        counts = counts if absent_mask is None else scale_response(counts, ~absent_mask)
        response = Response("y", "1", counts.successes.ravel(), counts.failures.ravel())
        return BatchData(shared_x, member_x, counts, None, intercept), response
    arrays = {name: np.asarray(v) for name, v in values.items() if name != "offset"}
    for array in arrays.values():
        if array.ndim == 2 and array.dtype.kind == "f":
            unusable_mask = unusable_mask | ~np.isfinite(array).all(axis=1)
    if unusable_mask.any():
        arrays = {"freq_weights": np.ones(1)} | arrays
        arrays = {name: np.where(unusable_mask[:, None], 0, v) for name, v in arrays.items()}
    clusters = tuple(np.broadcast_to(arrays.pop(k), shape) for k in CLUSTER_KEYS if k in arrays)
    arrays = {name: np.broadcast_to(array, shape).ravel() for name, array in arrays.items()}
    outcome = NamedVector("y", arrays.pop("y"))
    options = {name: NamedVector(name, np.asarray(v, float)) for name, v in arrays.items()}
    response = encode_response(outcome, None, options)
    if absent_mask is not None:
        successes, failures = scale_response(response.counts, ~absent_mask.ravel())
        response = replace(response, successes=successes, failures=failures)
    if response.sampling_weights is not None:
        response = response.normalize_weights(np.repeat(np.arange(member_count), row_count))
    offset = np.broadcast_to(values["offset"], shape) if "offset" in values else None
    counts = BinomialCounts(response.successes.reshape(shape), response.failures.reshape(shape))
    flat_design = SamplingDesign(
        response.freq_weights, response.sampling_weights, clusters, response.fractional
    )
    sampling_design = flat_design.map(lambda array: array.reshape(shape))
    return BatchData(shared_x, member_x, counts, offset, intercept, sampling_design), response


def _encode_counts(y: Mask, unusable_mask: Mask) -> BinomialCounts:
    return BinomialCounts(y & ~unusable_mask[:, None], ~(y | unusable_mask[:, None]))


_encode_on_device = jit_on_device()(_encode_counts)


def _parse_x(X: Any, intercept: bool) -> tuple[DesignColumns, NumericArray | None]:
    """Return the `columns` and `member_x` of an `ArrayMembers`, from a shared or 3-D `X`."""
    X = X if is_frame(X) or isinstance(X, pd.Series) or is_sparse(X) else read_array(X, "X")
    if not (isinstance(X, np.ndarray | DeviceArrayProxy) and X.ndim > 2):
        return DesignColumns.from_matrix(X, intercept, None), None
    X = _to_numeric(X, "X")
    if X.ndim > 3 or not len(X):
        raise InputError(f"X has shape {X.shape}. Pass a nonempty (members, rows, columns) array.")
    return DesignColumns.from_matrix(X[0], intercept, X), X


def _parse_per_row(value: Any, name: str, row_count: int) -> NumericArray:
    """Return the argument `name` as an array of shape (rows,) or (members, rows)."""
    values = np.full(row_count, value) if np.isscalar(value) else read_array(value, name)
    if values.ndim not in (1, 2) or values.shape[-1] != row_count:
        hint = " Transpose it or, if X has one column per member, pass X[..., None]."
        raise InputError(
            f"{name} has shape {values.shape}, but X has {row_count:,} rows. Pass it as (rows,) or "
            "(members, rows), and X as (rows, columns) or (members, rows, columns)."
            + (hint if values.ndim == 2 and len(values) == row_count else "")
        )
    return values


def _count_members(arrays: dict[str, NumericArray]) -> int:
    """Return the broadcast length of the member axis, which every array that is not 1-D has."""
    counts = {name: len(array) for name, array in arrays.items() if array.ndim > 1}
    if not counts:
        raise InputError(
            "Nothing has a first axis of members. Pass X as (members, rows, columns), or y or a "
            "per-row option as (members, rows); for one fit, use jb.fit_arrays."
        )
    if len(set(counts.values()) - {1}) > 1 or 0 in counts.values():
        details = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise InputError(f"The numbers of members must be equal and above zero, but {details}.")
    return max(counts.values())


def _to_numeric(values: Any, name: str) -> NumericArray:
    """Return `values` unchanged if its dtype is boolean or real, and otherwise as floats."""
    if values.dtype.kind in "biuf":
        return values
    return read_floats(values.ravel(), name, values.size).reshape(values.shape)


def _encode_clusters(labels: NumericArray, name: str) -> NumericArray:
    """Return a code for each label. A missing one is NaN, or an error if `labels` is shared."""
    codes = factorize_labels(normalize_labels(pd.Series(labels.ravel())), name)
    if codes.min() < 0 and labels.ndim == 1:
        raise InputError(f"{name} is missing", "Give every row a label.", int(codes.argmin()))
    return (np.where(codes < 0, np.nan, codes) if codes.min() < 0 else codes).reshape(labels.shape)


def _has_fractions(y: NumericArray) -> bool:
    """Return whether `y` is a fractional outcome, ignoring missing values unless it is shared."""
    if y.dtype.kind != "f" or not ((y > 0) & (y < 1)).any():
        return False
    return is_fractional(y[np.isfinite(y)] if y.ndim == 2 else y)


def _encode_outcomes(y: NumericArray, event: Any) -> tuple[str, Mask, Any]:
    """Return the event's label, its mask in `y`, and each member's first missing row, or -1."""
    if event is None and isinstance(y, DeviceArrayProxy):
        return "1", y, -1
    if event is None and (successes := read_indicator(y)) is not None:
        return "1", successes, -1
    values = read_vector(y.ravel(), "y", y.size)
    # A missing value in a shared outcome is not masked, so that `encode_binary` rejects it.
    is_missing = (~np.isfinite(values) if y.dtype.kind == "f" else pd.isna(values)) & (y.ndim == 2)
    successes, label = np.zeros(y.size, bool), "1"
    if not is_missing.all():
        label, successes[~is_missing] = encode_binary(NamedVector("y", values[~is_missing]), event)
    is_missing = is_missing.reshape(y.shape)
    return (
        label,
        successes.reshape(y.shape),
        np.where(is_missing.any(-1), is_missing.argmax(-1), -1),
    )
