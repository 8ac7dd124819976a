"""Fast paths for encoding a categorical factor, which give the same columns as formulaic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues

from jaxbin.array_types import Mask
from jaxbin.execution.sparse_columns import SparseColumns, hstack_sparse

_MAX_DENSE_LEVELS = 32  # A factor with more levels is encoded as sparse columns.


def encode_dummies(
    name: str, values: pd.Series, state: dict[str, Any], reduced_rank: bool
) -> dict[str, Mask]:
    """Encode a factor with few levels in the default treatment coding.

    formulaic takes a millisecond for this, which is twice the time of a small fit.

    Args:
        name: The factor's name, which prefixes the column names.
        values: The factor's values, shape (row_count,).
        state: formulaic's encoder state. If it has no "categories", they are learned and stored.
        reduced_rank: Whether to omit the first level.

    Returns:
        Boolean columns by name, or an empty dict if the dtype or level count is not supported.
    """
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, categories = values.array.codes, values.dtype.categories.tolist()
    elif isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        codes, unique_values = pd.factorize(values.to_numpy(), sort=True)
        categories = unique_values.tolist()
    else:
        return {}
    if not 1 < len(levels := state.get("categories", categories)) <= _MAX_DENSE_LEVELS:
        return {}
    state["categories"], code_by_level = levels, {c: code for code, c in enumerate(categories)}
    prefix, levels = ("T.", levels[1:]) if reduced_rank else ("", levels)
    # No row has the code -2, whereas -1 would match missing values.
    return {f"{name}[{prefix}{level}]": codes == code_by_level.get(level, -2) for level in levels}


def encode_categorical(
    encode: Callable[[Any], dict[str, Any]], factor: Any, fitted_level_count: int
) -> dict[str, Any]:
    """Encode a categorical factor under any contrasts, as sparse columns if it has many levels.

    In that case only one row per level is encoded, and the result is indexed by the rows' codes.

    Args:
        encode: formulaic's encoder, which maps an evaluated factor to its columns by name.
        factor: formulaic's `EvaluatedFactor`.
        fitted_level_count: The number of levels in the encoder state, or 0 before fitting.
    """
    values = pd.Series(factor.values.__wrapped__, copy=False)
    category_count = len(values.cat.categories) if values.dtype.name == "category" else None
    if (fitted_level_count or category_count or math.inf) <= _MAX_DENSE_LEVELS:
        return encode(factor)
    codes, levels = pd.factorize(values)
    if max(fitted_level_count, len(levels)) <= _MAX_DENSE_LEVELS:
        return encode(factor)
    level_values = FactorValues(pd.Series(levels), metadata=factor.metadata)
    coding = encode(factor.replace(values=level_values))
    coding_matrix = hstack_sparse([np.array([np.asarray(column) for column in coding.values()]).T])
    columns = SparseColumns(coding_matrix[codes])
    return {name: columns[j] for j, name in enumerate(coding)}
