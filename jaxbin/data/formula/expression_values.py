"""Convert, inspect and index the value of a formula expression, such as `log(x)` or `bs(x)`.

A per-row value is a Series with a positional index or, for several columns, a DataFrame, a 2-D
array or formulaic's `FactorValues`. A logical value with missing entries has the `boolean` dtype.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues

from jaxbin.array_types import Mask, NumericArray
from jaxbin.data.column_types import count_levels


def unwrap_values(values: Any) -> Any:
    """Return `values` without formulaic's `FactorValues` wrapper, if they have one."""
    return values.__wrapped__ if type(values) is FactorValues else values


def is_logical(values: Any) -> bool:
    """Return whether `values` has a NumPy or nullable Boolean dtype."""
    return getattr(getattr(values, "dtype", None), "kind", "") == "b"


def is_categorical(values: Any) -> bool:
    """Return whether `values` has a pandas categorical dtype."""
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def has_row_count(values: Any, row_count: int) -> bool:
    """Return whether `values` is, or contains, an array with `row_count` rows."""
    values = unwrap_values(values)
    if isinstance(values, dict | list | tuple):
        items = values.values() if isinstance(values, dict) else values
        return any(has_row_count(item, row_count) for item in items)
    return getattr(values, "shape", ())[:1] == (row_count,)


def as_series(values: Any, row_count: int) -> Any:
    """Return a vector of `row_count` values as a positional Series, and anything else unchanged."""
    if type(values) is FactorValues or getattr(values, "shape", None) != (row_count,):
        return values
    if not isinstance(values, pd.Series):
        is_array = isinstance(values, pd.api.extensions.ExtensionArray | pd.Index)
        return pd.Series(values if is_array else np.asarray(values), copy=False)
    index = values.index
    is_positional = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
    return values if is_positional else values.reset_index(drop=True)


def find_missing_rows(operands: Iterable[Any], row_count: int) -> Mask:
    """Return the mask, of shape (row_count,), of rows in which any operand is missing."""
    missing = np.zeros(row_count, bool)
    for values in map(unwrap_values, operands):
        if isinstance(values, dict | list | tuple):
            items = values.values() if isinstance(values, dict) else values
            missing |= find_missing_rows(items, row_count)
        elif getattr(values, "shape", ())[:1] == (row_count,):
            array = _get_array(values) if isinstance(values, pd.Series) else values
            if type(array) is np.ndarray and array.dtype.kind in "biu":
                continue
            is_float = type(array) is np.ndarray and array.dtype.kind == "f"
            is_null = array != array if is_float else np.asarray(pd.isna(array))
            missing |= is_null if is_null.ndim == 1 else is_null.any(axis=1)
    return missing


def take_rows(values: Any, indices: NumericArray, row_count: int) -> Any:
    """Select rows from each array in `values`, preserving the containers around the arrays.

    Args:
        values: An array, or a container of arrays.
        indices: The rows to select, shape (selected_count,). Index -1 gives a missing value.
        row_count: The length of the per-row arrays. Any other value is returned unchanged.
    """
    if type(values) is FactorValues:
        selected = take_rows(values.__wrapped__, indices, row_count)
        return FactorValues(selected, metadata=values.__formulaic_metadata__)
    if isinstance(values, dict):
        return {key: take_rows(item, indices, row_count) for key, item in values.items()}
    if type(values) in (list, tuple):
        return type(values)(take_rows(item, indices, row_count) for item in values)
    if not has_row_count(values, row_count):
        return values
    if isinstance(values, pd.DataFrame):
        return pd.DataFrame(take_rows(dict(values.items()), indices, row_count))
    if values.ndim > 1:
        return np.where(indices[:, None] < 0, np.nan, np.asarray(values)[indices])
    series = as_series(values, row_count)
    has_missing = bool(indices.size and indices.min() < 0)
    array = _get_array(series.astype("boolean") if has_missing and is_logical(series) else series)
    if isinstance(array, np.ndarray):
        array = pd.api.extensions.take(array, indices, allow_fill=has_missing)
    else:  # `pd.api.extensions.take` passes an axis argument, which Arrow arrays reject.
        array = array.take(indices, allow_fill=has_missing)
    is_nullable = isinstance(array, pd.arrays.BooleanArray | pd.arrays.IntegerArray)
    if is_nullable and not array.isna().any():
        array = array.to_numpy(array.dtype.numpy_dtype)
    return pd.Series(array, name=series.name, copy=False)


def concatenate_values(parts: Sequence[Any]) -> Any:
    """Concatenate the rows of `parts`, which are one expression's values on different tables."""
    first = parts[0]
    if type(first) is FactorValues:
        values = concatenate_values([part.__wrapped__ for part in parts])
        return FactorValues(values, metadata=first.__formulaic_metadata__)
    if isinstance(first, dict):
        return {key: concatenate_values([part[key] for part in parts]) for key in first}
    if all(isinstance(part, pd.Series | pd.DataFrame) for part in parts):
        return pd.concat(parts, ignore_index=True)
    return np.concatenate(parts) if np.ndim(first) else first


def drop_unused_levels(values: Any) -> Any:
    """Return `values` without the categories that occur in no row."""
    series = unwrap_values(values)
    is_factor = isinstance(series, pd.Series) and is_categorical(series)
    if not is_factor or count_levels(series.array).all():
        return values
    series = series.cat.remove_unused_categories()
    is_wrapped = type(values) is FactorValues
    return FactorValues(series, metadata=values.__formulaic_metadata__) if is_wrapped else series


def convert_to_float(values: Any) -> Any:
    """Return logical or integer `values` as float64, and any other values unchanged.

    In float64, adding logical values counts them, and integer arithmetic cannot overflow.
    """
    if getattr(getattr(values, "dtype", None), "kind", "O") not in "biu":
        return values
    if isinstance(values, pd.Series):
        return pd.Series(values.to_numpy(float, na_value=np.nan), name=values.name, copy=False)
    return values.astype(float)


def as_logical(values: Any) -> Any:
    """Coerce `values` to logical as R does: nonzero is true, and missing stays missing."""
    if not isinstance(values, pd.Series):
        return pd.NA if pd.isna(values) else bool(values)
    if is_logical(values):
        return values
    numbers = values.to_numpy(float, na_value=np.nan)
    is_missing = np.isnan(numbers)
    logical = pd.arrays.BooleanArray(numbers != 0, is_missing) if is_missing.any() else numbers != 0
    return pd.Series(logical, name=values.name, copy=False)


def as_matrix(values: Any) -> NumericArray:
    """Return `values` with shape (row_count, column_count): numbers as floats, levels as text."""
    values = unwrap_values(values)
    if isinstance(values, dict):
        return np.hstack([as_matrix(column) for column in values.values()])
    array = np.asarray(convert_to_float(values))
    is_number = array.dtype.kind in "biuf" and not is_categorical(values)
    return array.astype(float if is_number else str).reshape(len(array), -1)


def are_close(actual: NumericArray, expected: NumericArray) -> bool:
    """Return whether two results of `as_matrix` are equal up to rounding error."""
    if actual.shape != expected.shape or "U" in (actual.dtype.kind, expected.dtype.kind):
        return np.array_equal(actual.astype(str), expected.astype(str))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=1e-9, atol=1e-12 * scale, equal_nan=True)


def _get_array(series: pd.Series) -> Any:
    """Return the NumPy array or pandas extension array that backs `series`, without copying."""
    return series.values if isinstance(series.dtype, np.dtype) else series.array
