"""Read columns from pandas, polars and pyarrow frames into one internal representation.

In that representation, a `Table`, each column is a pandas Series that holds either NumPy numbers
with NaN for missing values, or a `Categorical`.
"""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import narwhals.stable.v2 as nw
lazy import pyarrow as pa

from jaxbin.array_types import NumericArray
from jaxbin.data.column_types import (
    MAX_EXACT_INTEGER,
    build_exact_numbers,
    build_text_categorical,
    convert_column,
    is_float32,
    normalize_labels,
    widen_float32,
)
from jaxbin.data.streaming.arrow_datasets import (
    count_rows,
    is_dataset,
    is_record_batch,
    read_dataset,
)
from jaxbin.errors import InputError

# A string column with fewer rows is factorized by pandas, not by its own library.
_NATIVE_FACTORIZE_MIN_ROWS = 3000
_COLUMN_KINDS = "text", "integer", "boolean", "float32"  # In the order of `Table.names_by_kind`.


class Table(NamedTuple):
    """Converted columns of the caller's frame, which later edits to that frame do not affect.

    `labels` is the frame's row index. The four sets record the columns' dtypes in that frame,
    because conversion can change a dtype: integers with missing values become floats, for example.
    """

    columns: dict[str, pd.Series]
    labels: pd.Index
    text_columns: frozenset[str]  # String columns that were not declared as categorical.
    integer_columns: frozenset[str]
    boolean_columns: frozenset[str]
    float32_columns: frozenset[str]

    @property
    def names_by_kind(self) -> tuple[frozenset[str], ...]:
        """The four sets of column names, in field order."""
        return self.text_columns, self.integer_columns, self.boolean_columns, self.float32_columns

    def select_columns(self, names: Iterable[str]) -> Table:
        """Return a table with only the columns `names`."""
        columns = {name: self.columns[name] for name in names}
        return Table(columns, self.labels, *(s.intersection(columns) for s in self.names_by_kind))

    def join_columns(self, other: Table) -> Table:
        """Return this table with the columns of `other`, which has the same row count."""
        names_by_kind = map(frozenset.union, self.names_by_kind, other.names_by_kind, strict=True)
        return Table(self.columns | other.columns, self.labels, *names_by_kind)

    def take_rows(self, rows: NumericArray) -> Table:
        """Return a table with the rows at the integer indices `rows`."""
        return self._replace(columns=_take_rows(self.columns, rows), labels=self.labels[rows])

    def slice_rows(self, rows: slice) -> Table:
        """Return a table with views of the consecutive `rows`, and positional labels."""
        labels = pd.RangeIndex(rows.stop - rows.start)
        columns = {
            name: pd.Series(column.values[rows], labels, name=name, copy=False)
            for name, column in self.columns.items()
        }
        return self._replace(columns=columns, labels=labels)

    def match_types(self, fitted: Table, computed_columns: Collection[str]) -> Table:
        """Return this table of new rows, with the column types of the `fitted` table.

        A categorical in `computed_columns` also gets the codes and order of the fitted levels, so
        that expressions evaluate on it as they did in the fit.
        """
        columns = dict(self.columns)
        for name, column in fitted.columns.items():
            if column.dtype.name == "category":
                columns[name] = columns[name].astype("category")
                if name in computed_columns:
                    columns[name] = _match_levels(columns[name], column.dtype)
        float32 = self.float32_columns | fitted.float32_columns
        integers, booleans = fitted.integer_columns, fitted.boolean_columns
        return Table(columns, self.labels, self.text_columns, integers, booleans, float32)


def _match_levels(column: pd.Series, dtype: pd.CategoricalDtype) -> pd.Series:
    """Give `column` the categories of `dtype`, followed by any unseen levels if it is unordered."""
    levels = dtype.categories
    unseen = column.cat.remove_unused_categories().cat.categories.difference(levels, sort=False)
    if len(unseen) and dtype.ordered:
        raise InputError(
            f"Column {column.name!r} holds {unseen[0]!r}, which is not one of the model's ordered "
            "levels. Correct it or drop its rows."
        )
    return column.cat.set_categories([*levels, *unseen] if len(unseen) else levels, dtype.ordered)


class Frame:
    """A uniform reader for the caller's data.

    `data` is a pandas frame, an eager or lazy frame that narwhals supports, a pyarrow dataset or
    record batch, a NumPy record array, or a mapping from column names to values.

    Attributes:
        column_names: The names of all columns, in order.
        index: The row index if the data are held in pandas, otherwise None.
        is_lazy: Whether reading a column runs a query or scans a dataset.
    """

    def __init__(self, data: Any) -> None:
        if is_record_array(data):
            data = pd.DataFrame(data)
        elif isinstance(data, Mapping):
            try:
                is_single_row = data and all(map(np.isscalar, data.values()))
                data = pd.DataFrame([dict(data)] if is_single_row else dict(data))
            except ValueError as error:
                raise InputError(f"The data do not form a table: {error}.") from error
        elif is_record_batch(data):
            data = pa.table(data)
        self._dataset = data if is_dataset(data) else None
        data = data if self._dataset is None else data.schema.empty_table()
        is_pandas = isinstance(data, pd.DataFrame)
        self._data = data if is_pandas else _to_narwhals(data)
        self.column_names = list(data.columns if is_pandas else self._data.collect_schema())
        self.index: pd.Index | None = data.index if is_pandas else None
        self.is_lazy = self._dataset is not None or (
            not is_pandas and hasattr(self._data, "collect")
        )

    def read_columns(
        self, names: Iterable[str], computed: Collection[str] = (), factors: Collection[str] = ()
    ) -> Table:
        """Read the columns `names` into a `Table`.

        Args:
            names: The columns to read. Duplicates are ignored.
            computed: The columns that expressions compute with. Numeric ones become float64, so
                that arithmetic has no integer overflow or float32 rounding.
            factors: The columns that serve only as factor levels. Their values stay exact.
        """
        names = self.require_columns(names)
        if self.index is not None:
            raw_columns, labels = {name: self._data[name] for name in names}, self.index
            kinds = {name: _get_pandas_kind(column) for name, column in raw_columns.items()}
        else:
            data = self._read_eager(names)
            raw_columns = {name: _to_pandas(data.get_column(name)) for name in names}
            labels, schema = pd.RangeIndex(len(data)), data.schema
            kinds = {name: _get_narwhals_kind(schema[name]) for name in names}
        columns = {name: convert_column(column) for name, column in raw_columns.items()}
        for name, column in columns.items():
            if name in factors and (kinds[name] == "float32" or _has_large_values(column)):
                exact = self.read_labels(name)
                is_numpy = isinstance(exact.dtype, np.dtype)
                columns[name] = exact if is_numpy else exact.astype("category")
            elif name in computed and column.dtype == np.float32:
                columns[name] = pd.Series(widen_float32(column.to_numpy()), name=name, copy=False)
            elif name in computed and column.dtype.kind in "iu" and not _has_large_values(column):
                columns[name] = column.astype(float)
            elif kinds[name] == "text" and column.dtype.name != "category":
                kinds[name] = "other"
        names_by_kind = (frozenset(n for n in names if kinds[n] == kind) for kind in _COLUMN_KINDS)
        return Table(columns, labels, *names_by_kind)

    def read_labels(self, name: str) -> pd.Series:
        """Read the column `name` as group labels, in the form that `normalize_labels` returns."""
        self.require_columns([name])
        if self.index is not None:
            return normalize_labels(self._data[name].copy())
        return convert_to_labels(self._read_eager([name]).get_column(name))

    def count_rows(self) -> int:
        """Return the row count, which for a lazy frame runs a query."""
        if self._dataset is not None:
            return count_rows(self._dataset)
        return int(
            self._data.select(nw.len()).collect().item() if self.is_lazy else len(self._data)
        )

    def get_column_indices(self, names: list[str]) -> NumericArray:
        """Return the index of each column in `names`, in time linear in the column count."""
        name_counts = Counter(self.column_names)
        indices = {name: i for i, name in enumerate(self.column_names)}
        self.require_columns(name for name in names if name_counts[name] != 1)
        return np.array([indices[name] for name in names])

    def find_non_numeric(self, column_indices: NumericArray) -> list[str]:
        """Return the names of the columns at `column_indices` that are not numeric or boolean."""
        if self.index is not None:
            is_numeric = [dtype.kind in "biuf" for dtype in self._data.dtypes]
        else:
            dtypes = self._data.collect_schema().values()
            is_numeric = [dtype.is_numeric() or dtype.is_boolean() for dtype in dtypes]
        return [self.column_names[i] for i in column_indices if not is_numeric[i]]

    def read_numeric(self, column_indices: NumericArray) -> NumericArray:
        """Read numeric columns as one float64 array, with NaN for missing values.

        The result has shape (row_count, len(column_indices)). There is no per-column conversion,
        so this is fast on a frame with very many columns.
        """
        if self.index is not None:
            return self._data.iloc[:, column_indices].to_numpy(float, na_value=np.nan)
        data = self._data if self._dataset is None else self._read_eager(self.column_names)
        return data.select(nw.nth(*column_indices.tolist()).cast(nw.Float64)).to_numpy()

    def copy_shallow(self) -> Frame | None:
        """Return a shallow copy, which later in-place sorting or filtering does not affect.

        A pyarrow dataset is not copied. For any other lazy frame, return None.
        """
        if self.index is not None:
            return Frame(self._data.copy(deep=False))
        if self._dataset is not None:
            return self
        return None if self.is_lazy else Frame(self._data.clone())

    def require_columns(self, names: Iterable[str]) -> list[str]:
        """Return `names` without duplicates, or raise unless each matches exactly one column."""
        names = list(dict.fromkeys(names))
        for name in names:
            if (count := self.column_names.count(name)) > 1:
                raise InputError(
                    f"The data have {count} columns named {name!r}. Rename or drop one."
                )
            if count == 0:
                hint = _explain_missing_column(name, self.column_names)
                raise InputError(f"The data have no column {name!r}. {hint}")
        return names

    def collect_columns(self, names: Iterable[str]) -> Frame:
        """Return an eager frame that has at least the columns `names`.

        Two reads of a lazy frame may give different rows, so it must be collected only once.
        """
        return Frame(self._read_eager(self.require_columns(names))) if self.is_lazy else self

    def take_rows(self, rows: NumericArray | slice) -> Any:
        """Return the `rows` of an eager frame, unconverted, as data for another `Frame`."""
        return self._data[rows] if self.index is None else self._data.iloc[rows]

    def _read_eager(self, names: list[str]) -> Any:
        """Return the columns `names` of non-pandas data as an eager narwhals frame."""
        names = names or self.column_names[:1]  # A frame without columns would have no row count.
        if self._dataset is not None:
            return _to_narwhals(read_dataset(self._dataset, names))
        data = self._data.select(nw.nth(*map(self.column_names.index, names)))
        return data.collect() if self.is_lazy else data


class FrameSnapshot:
    """The caller's frame, retained for columns that are requested after a fit, such as clusters.

    Only `label_columns`, which the model has already read, are pickled: the other columns may be
    large or private. `rows` selects the model's rows from `frame`.
    """

    def __init__(
        self, frame: Frame | None, label_columns: dict[str, pd.Series], rows: Any = slice(None)
    ) -> None:
        self._frame, self._label_columns, self._rows = frame, label_columns, rows

    def take_rows(self, rows: NumericArray) -> FrameSnapshot:
        """Return a snapshot of the frame's rows at the integer indices `rows`."""
        return FrameSnapshot(self._frame, _take_rows(self._label_columns, rows), rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameSnapshot, (None, self._label_columns)

    def read_labels(self, name: str, table: Table) -> pd.Series:
        """Return the column `name` as labels. `table` has the model's columns for the same rows."""
        if name in self._label_columns:
            return self._label_columns[name]
        frame, column = self._frame, table.columns.get(name)
        # A float column of `table` may have been converted from integers, so prefer the original.
        is_float = column is not None and column.dtype.kind == "f"
        if frame is not None and (column is None or (is_float and name in frame.column_names)):
            return _take_rows({name: frame.read_labels(name)}, self._rows)[name]
        if column is None:
            raise InputError(
                f"This fit was unpickled or made from a lazy frame, so it lacks {name!r}. "
                "Pass the column's values instead of its name."
            )
        return normalize_labels(column)


def convert_to_labels(values: Any) -> pd.Series:
    """Apply `normalize_labels` to a polars or pyarrow column, or to any NumPy array-like."""
    series: Any = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return normalize_labels(pd.Series(np.asarray(values)))
    if not isinstance(series.dtype, nw.Decimal | nw.Int128 | nw.UInt128):
        return normalize_labels(_to_pandas(series))
    codes, levels = _factorize_text(series)
    return pd.Series(build_exact_numbers(codes, [*map(Decimal, levels)]), name=series.name)


def is_record_array(data: Any) -> bool:
    """Return whether `data` is a one-dimensional NumPy array with named fields."""
    return isinstance(data, np.ndarray) and data.dtype.names is not None and data.ndim == 1


def _take_rows(columns: dict[str, pd.Series], rows: Any) -> dict[str, pd.Series]:
    return {name: column.iloc[rows].reset_index(drop=True) for name, column in columns.items()}


def _get_pandas_kind(column: pd.Series) -> str:
    """Return the entry of `_COLUMN_KINDS` that describes `column`, or "other"."""
    dtype = column.dtype
    if dtype.kind in "biuf":
        float_kind = "float32" if is_float32(dtype) else "other"
        return {"b": "boolean", "f": float_kind}.get(dtype.kind, "integer")
    if isinstance(dtype, pd.CategoricalDtype):
        return "other"
    inferred_kind = pd.api.types.infer_dtype(column)
    return inferred_kind if inferred_kind in ("boolean", "integer") else "text"


def _get_narwhals_kind(dtype: Any) -> str:
    """Return the entry of `_COLUMN_KINDS` that describes the narwhals `dtype`, or "other"."""
    kinds = {nw.String: "text", nw.Boolean: "boolean", nw.Float32: "float32"}
    return "integer" if dtype.is_integer() else kinds.get(dtype.base_type(), "other")


def _has_large_values(column: pd.Series) -> bool:
    """Return whether a 64-bit numeric column has a magnitude of `MAX_EXACT_INTEGER` or more."""
    if column.dtype.kind not in "iuf" or column.dtype.itemsize < 8 or not len(column):
        return False
    values = column.to_numpy()
    return bool(max(np.fmax.reduce(values), -float(np.fmin.reduce(values))) >= MAX_EXACT_INTEGER)


def _explain_missing_column(name: Any, column_names: list[Any]) -> str:
    """Return the likely reason that `name` is not among `column_names`, for an error message."""
    key = str(name).strip().casefold()
    name_by_key = {str(other).strip().casefold(): other for other in column_names}
    if isinstance(name_by_key.get(key), str):
        return (
            f"Did you mean {name_by_key[key]!r}? It differs only in case or padding, which "
            "data.rename(columns=lambda name: name.strip().lower()) removes."
        )
    for separator in ";\t|,":
        headers = (header for header in name_by_key if separator in header)
        if any(key in map(str.strip, header.split(separator)) for header in headers):
            return f"It is part of an unsplit header. Read the file with sep={separator!r}."
    if matches := difflib.get_close_matches(key, name_by_key, n=1):
        return f"Did you mean {name_by_key[matches[0]]!r}?"
    name_list = ", ".join(map(repr, column_names[:12])) + ", ..." * (len(column_names) > 12)
    title_hint = " If a title is above the header, read the file with skiprows=."
    return f"They have {name_list}.{title_hint * ('unnamed: 1' in name_by_key)}"


def _to_narwhals(data: Any) -> Any:
    try:
        return nw.from_native(data)
    except TypeError as error:
        raise InputError(
            f"The data are of type {type(data).__name__}. Pass a pandas, polars or pyarrow "
            "frame, or use jb.fit_arrays for arrays."
        ) from error


def _to_pandas(series: Any) -> pd.Series:
    """Convert a narwhals series to pandas. Strings become a `Categorical`."""
    if not isinstance(dtype := series.dtype, nw.String | nw.Categorical | nw.Enum):
        if isinstance(dtype, nw.Decimal | nw.Int128 | nw.UInt128):  # NumPy has no such dtypes.
            series = series.cast(nw.Float64)
        elif (dtype.is_integer() or dtype == nw.Boolean) and series.null_count():
            array_type = pd.arrays.IntegerArray if dtype.is_integer() else pd.arrays.BooleanArray
            filled = series.fill_null(0 if dtype.is_integer() else False).to_numpy()
            return pd.Series(array_type(filled, series.is_null().to_numpy()), name=series.name)
        return pd.Series(series.to_numpy(), name=series.name, copy=False)
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        return series.to_native().to_pandas().rename(series.name)
    # A polars Categorical defines no level order, so its levels are sorted as strings are.
    is_enum = dtype == nw.Enum
    values = build_text_categorical(*_factorize_text(series), sort=not is_enum, ordered=is_enum)
    return pd.Series(values, name=series.name)


def _factorize_text(series: Any) -> tuple[NumericArray, Any]:
    """Return a narwhals series' codes, with -1 for missing, and its distinct values as strings."""
    if series.dtype == nw.String and len(series) < _NATIVE_FACTORIZE_MIN_ROWS:
        return pd.factorize(np.array(series.to_list(), object))
    text, is_enum = series.cast(nw.String), series.dtype == nw.Enum
    levels = (series.cat.get_categories() if is_enum else text.unique().drop_nulls()).to_list()
    code_by_level = {"": -1} | {level: code for code, level in enumerate(levels)}
    codes = text.fill_null("").replace_strict(code_by_level, return_dtype=nw.Int32)
    return codes.to_numpy(), levels
