"""Build a design from arrays, which are read without being copied."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.data.design import (
    ConstantColumn,
    Design,
    EncodedRows,
    require_column_limit,
    require_finite,
)
from jaxbin.data.frames import Frame, is_record_array
from jaxbin.data.group_labels import replace_clusters
from jaxbin.data.options import select_row_options
from jaxbin.data.response import Response
from jaxbin.data.response_encoding import NamedVector, build_response
from jaxbin.data.validation import (
    build_missing_offset_error,
    build_non_numeric_error,
    fill_masked,
    read_floats,
    read_vector,
    require_aligned,
    require_all_aligned,
    validate_offset,
)
from jaxbin.data.variables.term_structure import TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.design_matrix import DesignMatrix, is_sparse
from jaxbin.execution.device_arrays import DeviceArrayProxy
from jaxbin.execution.sparse_columns import hstack_sparse
from jaxbin.execution.threads import map_parallel, split_range

_SCAN_BLOCK_ELEMENTS = 2**17


class DesignColumns(NamedTuple):
    """The design matrix built from X, with any intercept added, and its names and labels."""

    x: DesignMatrix
    terms: tuple[str, ...]  # The name of each column of `x`.
    constant: ConstantColumn | None
    names: tuple[Any, ...] | None  # The column names of X, if it is a frame.
    labels: pd.Index | None  # The row index of X, if it has one.

    @classmethod
    def from_matrix(
        cls, X: Any, intercept: bool, batch_x: NumericArray | None = None
    ) -> DesignColumns:
        """Read `X`, and add an intercept if `intercept` is true and `X` has no constant column.

        If `X` is one member of `batch_x`, of shape (members, rows, columns), a column counts as
        constant only if it is constant over all members.
        """
        parts, names, index = read_matrix(X)
        require_column_limit(sum(part.shape[1] for part in parts), "X")
        if not parts[0].shape[0]:
            raise InputError("X has no rows, so there is nothing to fit.")
        if isinstance(values := X if batch_x is None else batch_x, DeviceArrayProxy):
            constant = _find_constant_from_extremes(*values.find_extremes())
        elif is_sparse(X):
            extremes = (reduce(0).toarray().ravel() for reduce in (parts[0].min, parts[0].max))
            constant = _find_constant_from_extremes(*extremes)
        else:
            constant = _find_constant(parts) if batch_x is None else _find_batch_constant(batch_x)
        x = DesignMatrix(parts, intercept=bool(intercept) and constant is None)
        constant = ConstantColumn(0, 1.0) if x.intercept else constant
        return cls(x, _build_term_names(names, x), constant, names, index)


def build_array_design(X: Any, y: Any, intercept: bool, arguments: Mapping[str, Any]) -> Design:
    """Build the design for `X` and `y`. `arguments` holds the caller's `DataOptions`."""
    columns, row_options = DesignColumns.from_matrix(X, intercept), select_row_options(arguments)
    cluster = arguments.get("cluster")
    require_all_aligned({"y": y, **row_options, "cluster": cluster}, columns.labels)
    outcome, vectors = read_outcome(y, row_options, len(columns.x))
    response = build_response(outcome, arguments.get("event"), vectors)
    offset = validate_offset(*vectors["offset"]) if "offset" in vectors else None
    if columns.labels is None and isinstance(cluster, pd.Series):
        cluster = cluster.reset_index(drop=True)
    return replace_clusters(assemble_design(columns, response, offset), cluster)


def read_outcome(
    y: Any, row_options: Mapping[str, Any], row_count: int
) -> tuple[NamedVector, dict[str, NamedVector]]:
    """Return `y` and each of the numeric `row_options` as a vector of shape (row_count,)."""
    vectors = {
        name: NamedVector(name, read_floats(values, name, row_count))
        for name, values in row_options.items()
    }
    outcome_name = str(getattr(y, "name", None) or "y")
    return NamedVector(outcome_name, read_vector(y, "y", row_count)), vectors


def assemble_design(
    columns: DesignColumns, response: Response, offset: FloatArray | None
) -> Design:
    """Return a design of these validated parts, whose encoder reads new data as arrays."""
    x, terms, constant, names, index = columns
    encoder = _ArrayEncoder(x, offset, index, names, terms, constant)
    is_immutable = x.placement is not None and offset is None  # As every JAX array is.
    return Design(x, terms, constant, response, offset, encoder, is_immutable=is_immutable)


def build_member_design(
    data: BatchData, terms: tuple[str, ...], constant: ConstantColumn | None
) -> Design:
    """Return the design of the only member of `data`, with default outcome name and row labels."""
    rows = data.get_member(0)
    freq_weights, sampling_weights, clusters, fractional = data.sampling_design.map(lambda v: v[0])
    successes, failures = rows.response
    response = Response("y", None, successes, failures, freq_weights, sampling_weights, fractional)
    design = assemble_design(
        DesignColumns(rows.x, terms, constant, None, None), response, rows.offset
    )
    return replace(design, clusters=clusters)


def read_array(values: Any, name: str) -> Any:
    """Return the argument `name` as a rectangular array. A device array stays on its device."""
    if isinstance(values, DeviceArrayProxy):
        return values
    if isinstance(values, list | tuple) and any(map(is_sparse, values[:1])):
        raise InputError(
            f"{name} is a list of sparse matrices. Make them dense, or fit each alone."
        )
    try:
        return fill_masked(values)
    except ValueError as error:
        raise InputError(
            f"The elements of {name} differ in length. Give each row the same columns; for groups "
            "of unequal size, use jb.fit_by."
        ) from error


@dataclass(frozen=True)
class _ArrayEncoder:
    """The `Encoder` of a design built from arrays. New data must have the columns of X."""

    x: DesignMatrix
    offset: FloatArray | None
    index: pd.Index | None
    names: tuple[Any, ...] | None
    terms: tuple[str, ...]
    constant: ConstantColumn | None

    @cached_property
    def term_structure(self) -> TermStructure:
        return TermStructure.from_columns(self.terms, self.constant)

    def get_variables(self, used_mask: Mask | None) -> Mapping[str, Any]:
        return self.term_structure.extract_variables(self.x)

    @property
    def labels(self) -> pd.Index:
        return pd.RangeIndex(len(self.x)) if self.index is None else self.index

    def get_column(self, name: str) -> pd.Series:
        raise InputError(f"This fit has no data frame in which to find {name!r}. Pass the values.")

    def encode(self, data: Any, offset: Any) -> EncodedRows:
        x, index = self.x, self.index
        if data is not None:
            expected_count = x.column_count - x.intercept
            if not is_frame(data) and np.ndim(data) == 1 and expected_count > 1:
                data = np.reshape(data, (1, -1))
            parts, _, index = read_matrix(data, self.names)
            x = DesignMatrix(parts, x.intercept)
            if x.column_count != self.x.column_count:
                raise InputError(
                    f"The new data have {x.column_count - x.intercept} columns, and X had "
                    f"{expected_count}. Give them the columns of X, in its order."
                )
            require_finite(x, self.terms, allow_missing=True)
            if offset is None and self.offset is not None:
                raise build_missing_offset_error()
        if offset is None:
            offset = self.offset
        else:
            require_aligned(offset, "offset", index)
            values = read_floats(offset, "offset", len(x))
            offset = validate_offset("offset", values, allow_missing=True)
        labels = pd.RangeIndex(len(x)) if index is None else index
        return EncodedRows(x, offset, np.ones(len(x), bool), labels)


def is_frame(X: Any) -> bool:
    """Return whether `X` has named columns: a data frame, a record array or a dict."""
    return hasattr(X, "columns") or is_record_array(X) or (isinstance(X, dict) and not is_sparse(X))


def read_matrix(
    X: Any, names: tuple[Any, ...] | None = None
) -> tuple[tuple[Any, ...], tuple[Any, ...] | None, pd.Index | None]:
    """Read an array, a sparse matrix or a frame. `names` selects and orders a frame's columns.

    Returns:
        The column blocks of `X`, each of shape (rows, any); its column names or None; and its row
        index or None.
    """
    if isinstance(X, pd.Series):
        X = X.to_frame(X.name or "x0")
    if is_frame(X):
        frame = Frame(X)
        table = frame.read_columns(names or frame.column_names)
        parts = tuple(_read_column(name, column) for name, column in table.columns.items())
        return parts or (np.empty((len(table.labels), 0)),), tuple(table.columns), frame.index
    if is_sparse(X):
        return (_read_sparse(X),), None, None
    values = read_array(X, "X")
    if values.ndim not in (1, 2):
        raise InputError(f"X has shape {values.shape}. It must be (rows, columns).")
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype.kind not in "biuf":
        columns = [read_floats(c, f"Column 'x{j}'", len(c)) for j, c in enumerate(values.T)]
        values = np.stack(columns, axis=1)
    return (values,), None, None


def _read_column(name: Any, column: pd.Series) -> NumericArray:
    if isinstance(column.array, pd.Categorical):
        hint = "; or use jb.fit, which encodes factors"
        raise build_non_numeric_error(f"Column {name!r}", column.array, hint)
    if column.dtype.kind not in "biuf":
        raise InputError(f"Column {name!r} has type {column.dtype}. Convert it to real numbers.")
    return column.to_numpy()[:, None]


def _read_sparse(X: Any) -> Any:
    """Return `X` in canonical CSR format, without modifying the caller's matrix."""
    if X.ndim != 2 or X.dtype.kind not in "biuf":
        raise InputError(f"X has shape {X.shape} and type {X.dtype}. It must be a real matrix.")
    matrix = hstack_sparse([X])
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _find_constant_from_extremes(minima: FloatArray, maxima: FloatArray) -> ConstantColumn | None:
    """Return the first nonzero constant column, given each column's minimum and maximum."""
    indices = np.flatnonzero((minima == maxima) & (minima != 0) & np.isfinite(minima))
    return ConstantColumn(int(indices[0]), float(minima[indices[0]])) if indices.size else None


def _find_constant(parts: tuple[NumericArray, ...]) -> ConstantColumn | None:
    """Return the first nonzero constant column. A subsample of rows excludes most others first."""
    column_offset = 0
    for part in parts:
        first_row = part[0]
        candidate_mask = (part[:: len(part) // 16 + 1] == first_row).all(axis=0)
        for j in candidate_mask.nonzero()[0]:
            if (
                (value := first_row[j]) != 0
                and np.isfinite(value)
                and _is_constant(part[:, j], value)
            ):
                return ConstantColumn(column_offset + int(j), float(value))
        column_offset += part.shape[1]
    return None


def _is_constant(column: NumericArray, value: Any) -> bool:
    """Return whether every entry equals `value`. A strided scan is slow, so threads share it."""
    if column.size <= _SCAN_BLOCK_ELEMENTS:
        return bool((column == value).all())
    blocks = split_range(0, len(column), max(_SCAN_BLOCK_ELEMENTS * len(column) // column.size, 1))
    return all(map_parallel(lambda rows: (column[rows] == value).all(), blocks))


def _find_batch_constant(batch_x: NumericArray) -> ConstantColumn | None:
    """Return the first column with one nonzero value in all members, ignoring missing values."""
    subsample = batch_x[:: len(batch_x) // 16 + 1, :: batch_x.shape[1] // 4 + 1].astype(float)
    subsample = np.where(np.isfinite(subsample), subsample, np.nan)
    minima, maxima = (ufunc.reduce(subsample, axis=(0, 1)) for ufunc in (np.fmin, np.fmax))
    for j in np.flatnonzero((minima == maxima) & (minima != 0)):
        column = batch_x[..., j]
        if _is_constant(column, minima[j]) or not np.isfinite(column[column != minima[j]]).any():
            return ConstantColumn(int(j), float(minima[j]))
    return None


def _build_term_names(names: tuple[Any, ...] | None, x: DesignMatrix) -> tuple[str, ...]:
    if not x.column_count:
        raise InputError("X has no columns and intercept=False, so there is nothing to fit.")
    if names is None or names == tuple(range(len(names))):
        return ("Intercept",) * x.intercept + _build_default_names(x.column_count - x.intercept)
    if x.intercept and "Intercept" in names:
        raise InputError("Column 'Intercept' is not constant. Rename it, or pass intercept=False.")
    return ("Intercept",) * x.intercept + tuple(map(str, names))


@lru_cache(maxsize=16)
def _build_default_names(column_count: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(column_count))
