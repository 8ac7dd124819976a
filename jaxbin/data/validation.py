"""Convert and validate per-row vectors, and format values for error messages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.data.column_types import convert_column, is_mostly_numeric
from jaxbin.errors import InputError


def format_value(value: Any) -> str:
    """Return `value` as a Python literal, with at most 15 significant digits for a float."""
    value = value.item() if isinstance(value, np.generic) else value
    return f"{value:.15g}" if isinstance(value, float) else repr(value)


def format_values(values: Sequence[Any], max_count: int = 8) -> str:
    """Return the first `max_count` of `values`, separated by commas, with "..." for any others."""
    return ", ".join([*map(format_value, values[:max_count]), *["..."] * (len(values) > max_count)])


def parse_choice(name: str, value: Any, choices: Sequence[str]) -> Any:
    """Return the entry of `choices` that equals `value`, ignoring case and surrounding spaces.

    Raises:
        InputError: No entry matches. The message names the option `name`.
    """
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise InputError(f"{name}={value!r} is not known. Use one of {format_values(choices)}.")


def require_scalar(name: str, value: Any) -> None:
    """Raise `InputError` if the argument `name` is a frame that was meant as `newdata`."""
    if hasattr(value, "columns"):
        raise InputError(f"{name} is a frame. Pass the rows by keyword, as newdata=.")


def raise_if_invalid(name: str, values: NumericArray, invalid_mask: Mask, remedy: str) -> None:
    """Raise an `InputError` that shows the first of `values` where `invalid_mask` is true."""
    if invalid_mask.any():
        raise InputError(f"{name} holds {format_value(values[invalid_mask.argmax()])}", remedy)


def fill_masked(values: Any) -> NumericArray:
    """Return `values` as an ndarray, with NaN for the masked entries of a masked array."""
    is_masked = isinstance(values, np.ma.MaskedArray)
    return np.ma.filled(values.astype(float), np.nan) if is_masked else np.asarray(values)


def read_vector(values: Any, name: str, row_count: int) -> Any:
    """Return `values` as an ndarray or a `Categorical` of shape (row_count,).

    `values` may also have shape (row_count, 1). Error messages refer to it as `name`.
    """
    if not isinstance(values, pd.Series | pd.Categorical):
        is_sequence = isinstance(values, list | tuple)
        values = np.array(values, object) if is_sequence else fill_masked(values)
        values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != (row_count,):
        raise _build_shape_error(name, values.shape, row_count)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return np.asarray(values)
    column = convert_column(pd.Series(values))
    return column.array if isinstance(column.dtype, pd.CategoricalDtype) else column.to_numpy()


def read_floats(values: Any, name: str, row_count: int) -> FloatArray:
    """Return a float64 copy of `values`, of shape (row_count,), with NaN for missing values.

    A scalar is repeated for every row. Error messages refer to `values` as `name`.
    """
    values = np.full(row_count, values) if np.isscalar(values) else values
    values = read_vector(values, name, row_count)
    if isinstance(values, pd.Categorical) and values.categories.dtype.kind not in "biuf":
        raise build_non_numeric_error(name, values)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
        raise InputError(f"{name} has type {values.dtype}", "Convert it to real numbers.")
    return np.array(values, dtype=float)


def validate_offset(name: str, values: FloatArray, allow_missing: bool = False) -> FloatArray:
    """Return the offset `values` after checking that each is finite, or NaN if `allow_missing`."""
    invalid_mask = np.isinf(values) if allow_missing else ~np.isfinite(values)
    remedy = "Offsets must be finite; correct it or drop the row."
    raise_if_invalid(f"The offset {name!r}", values, invalid_mask, remedy)
    return values


def build_missing_offset_error() -> InputError:
    """Return the error for new rows that lack the offset of the fitted model."""
    return InputError("The model has an offset. Pass offset= for the new rows too.")


def _build_shape_error(name: str, shape: tuple[int, ...], row_count: int) -> InputError:
    """Return the error for a per-row argument `name` whose `shape` is not (row_count,)."""
    cause = f"{name} has shape {shape}, but the data have {row_count:,} rows"
    return InputError(cause, "Give one value for each row.")


def slice_rows(values: Any, rows: slice) -> Any:
    """Return these `rows` of a per-row option. None, a column name or a scalar is unchanged."""
    if values is None or isinstance(values, str) or not np.ndim(values):
        return values
    return values.iloc[rows].to_numpy() if isinstance(values, pd.Series) else values[rows]


def require_row_count(values: Any, name: str, row_count: int) -> None:
    """Raise an `InputError` if the per-row option `values` is an array without `row_count` rows."""
    if (shape := np.shape(values)) not in ((), (row_count,), (row_count, 1)):
        raise _build_shape_error(name, shape, row_count)


def build_non_numeric_error(name: str, text: pd.Categorical, alternative: str = "") -> InputError:
    """Return the error for a column `name` that holds `text` but must be numeric.

    The message shows the first value that cannot be parsed as a number, or else the first value.
    `alternative` is appended to the remedy.
    """
    distinct = pd.Series(text).dropna().drop_duplicates().astype(str)
    non_numeric = distinct[pd.to_numeric(distinct, errors="coerce").isna()]
    example = (non_numeric if len(non_numeric) else distinct).iloc[0]
    description = "numbers stored as text" if is_mostly_numeric(text) else "text"
    return InputError(
        f"{name} holds {description}, such as {example!r}. Convert it to numbers, with "
        "pd.to_numeric or with the decimal=, thousands= and na_values= options of "
        f"pd.read_csv{alternative}."
    )


def get_column_index(values: Any) -> pd.Index | None:
    """Return the index of a Series or of a one-column frame, and None for any other `values`."""
    is_column = isinstance(values, pd.Series | pd.DataFrame) and values.shape[1:] in ((), (1,))
    return values.index if is_column else None


def require_all_aligned(vectors: Mapping[str, Any], index: pd.Index | None) -> None:
    """Call `require_aligned` on each of `vectors`. `index` defaults to the first that they have."""
    for name, values in vectors.items():
        require_aligned(values, name, index)
        index = get_column_index(values) if index is None else index


def require_aligned(values: Any, name: str, index: pd.Index | None) -> None:
    """Raise an `InputError` if `values` has a pandas index of the same length but unlike `index`.

    Rows are matched by position, whereas the caller may expect pandas' alignment by label.
    """
    if index is None or (values_index := get_column_index(values)) is None:
        return
    if len(values_index) == len(index) and not values_index.equals(index):
        raise InputError(
            f"The index of {name} differs from that of the data. Reindex it to match, or "
            "pass its .to_numpy() to match rows by position."
        )
