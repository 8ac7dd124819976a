"""Replace the missing values in a batch's rows of weight zero, which no fit depends on."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import Mask, NumericArray
from jaxbin.data.arrays import DesignColumns
from jaxbin.execution.device_arrays import apply_where_stored

_WEIGHT_NAMES = ("trials", "freq_weights", "sampling_weights")


def find_zero_weight_rows(values: dict[str, NumericArray]) -> Mask | None:
    """Return the mask of zero trials or weights in `values`, or None if there are none.

    Like each of `values`, it has shape (rows,) or (members, rows).
    """
    masks = [np.asarray(values[name]) == 0 for name in _WEIGHT_NAMES if name in values]
    return mask if masks and (mask := reduce(np.logical_or, masks)).any() else None


def fill_zero_weight_rows(
    columns: DesignColumns, member_x: Any, values: dict[str, NumericArray], zero_weight_mask: Mask
) -> tuple[DesignColumns, dict[str, NumericArray], Mask | None]:
    """Return `columns` and `values` without missing values in the rows of `zero_weight_mask`.

    The third result marks those rows if their X or offset is missing, or is None. `member_x` is not
    copied, so its reader must fill them.
    """
    missing_mask: Any = False
    if member_x is not None:
        is_finite = apply_where_stored(
            lambda x: x.__array_namespace__().isfinite(x).all(axis=2), member_x
        )
        missing_mask = zero_weight_mask & ~is_finite
    elif not columns.x.is_finite():
        columns, missing_mask = _fill_shared_rows(
            columns, np.atleast_2d(zero_weight_mask).all(axis=0)
        )
    filled = dict(values)
    for name, array in values.items():
        if array.dtype.kind in "biu" or not (mask := pd.isna(array) & zero_weight_mask).any():
            continue
        missing_mask = missing_mask | (mask & (name == "offset"))
        # A label or a binary outcome must be one that occurs.
        is_count = name != "y" or bool(values.keys() & {"trials", "failures"})
        present = array[~pd.isna(array)]
        is_zero = (
            array.dtype.kind == "f" and is_count and "cluster" not in name
        ) or not present.size
        filled[name] = np.where(mask, 0.0 if is_zero else present[:1], array)
    return columns, filled, missing_mask if np.any(missing_mask) else None


def _fill_shared_rows(columns: DesignColumns, zero_weight_mask: Mask) -> tuple[DesignColumns, Mask]:
    """Replace the incomplete rows in `zero_weight_mask` by a complete one, to keep constants."""
    x = replace(columns.x, intercept=False).read(slice(None))
    is_complete = np.isfinite(x).all(axis=1)
    x[missing_mask := zero_weight_mask & ~is_complete] = x[is_complete.argmax()]
    matrix = x if columns.names is None else pd.DataFrame(x, columns.labels, columns.names)
    return DesignColumns.from_matrix(matrix, columns.x.intercept), missing_mask
