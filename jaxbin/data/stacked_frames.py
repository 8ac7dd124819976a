"""Copy and concatenate the frames that a user's function returns."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd
lazy import narwhals.stable.v2 as nw

from jaxbin.errors import InputError


def copy_frame(data: Any) -> Any:
    """Return a copy of a frame or a dict of columns, which the function may modify and reuse.

    A dict stays one if its values are NumPy vectors, since that is much faster than a frame.
    """
    if isinstance(data, pd.DataFrame):
        return data.copy()
    if isinstance(data, Mapping):
        shapes = {v.shape if type(v) is np.ndarray else () for v in data.values()}
        if len(shapes) == 1 and len(shapes.pop()) == 1:
            return {name: values.copy() for name, values in data.items()}
        return pd.DataFrame(dict(data))
    frame: Any = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        cause = f"It returned a {type(data).__name__}"
        raise InputError(cause, "Return a pandas, polars or pyarrow frame, or a dict of columns.")
    return frame.clone().to_native()


def count_rows(frame: Any) -> int:
    """Return the number of rows of a result of `copy_frame`."""
    return len(next(iter(frame.values()))) if isinstance(frame, dict) else len(frame)


def stack_frames(frames: list[Any]) -> Any:
    """Concatenate results of `copy_frame`. Raise `InputError` if their columns differ."""
    first = frames[0]
    if all(isinstance(frame, dict) and frame.keys() == first.keys() for frame in frames):
        columns = {name: np.concatenate([frame[name] for frame in frames]) for name in first}
        return pd.DataFrame(columns, copy=False)
    if not isinstance(first, dict | pd.DataFrame):
        try:
            return nw.concat(map(nw.from_native, frames)).to_native()
        except (TypeError, ValueError, nw.exceptions.NarwhalsError) as error:
            raise InputError(f"The frames have different schemas: {error}") from error
    # The constructor drops `attrs`, which `concat` would compare.
    frames = [pd.DataFrame(f) if isinstance(f, dict) or f.attrs else f for f in frames]
    stacked = pd.concat(frames, ignore_index=True)
    if any(len(frame.columns) != len(stacked.columns) for frame in frames):
        raise InputError("The frames have different columns.")
    # `concat` converts categorical columns to plain values unless their categories are equal.
    factors = [name for name, dtype in frames[0].dtypes.items() if dtype == "category"]
    for name in factors:
        if stacked[name].dtype != "category":
            stacked[name] = stacked[name].astype(_merge_categories([f[name].dtype for f in frames]))
    return stacked


def _merge_categories(dtypes: list[Any]) -> pd.CategoricalDtype:
    """Return a dtype with the categories of all `dtypes`, in an order that agrees with each."""
    sorter = TopologicalSorter[Any]()
    indexes = [dtype.categories for dtype in dtypes if dtype == "category"]
    if all(index.is_monotonic_increasing for index in indexes):
        return pd.CategoricalDtype(
            indexes[0].append(indexes[1:]).unique().sort_values(), dtypes[0].ordered
        )
    for levels in dict.fromkeys(map(tuple, indexes)):
        for i, level in enumerate(levels):
            sorter.add(level, *levels[:i][-1:])
    try:
        return pd.CategoricalDtype(list(sorter.static_order()), dtypes[0].ordered)
    except CycleError as error:
        raise InputError("The frames order a column's categories differently.") from error
