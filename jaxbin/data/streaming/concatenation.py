"""Concatenate tables from different files or processes, and unify their dtypes and levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.data.frames import Table


def concatenate_tables(tables: Sequence[Table], sort_levels: bool = False) -> Table:
    """Concatenate `tables` under a new `RangeIndex`. See `concatenate_column` for levels."""
    name_sets = zip(*(table.names_by_kind for table in tables), strict=True)
    text, *other_types = (frozenset[str]().union(*sets) for sets in name_sets)
    columns = {
        name: concatenate_column([t.columns[name] for t in tables], name in text, sort_levels)
        for name in tables[0].columns
    }
    return Table(columns, pd.RangeIndex(sum(len(t.labels) for t in tables)), text, *other_types)


def concatenate_column(parts: Sequence[pd.Series], is_text: bool, sort_levels: bool) -> pd.Series:
    """Concatenate `parts`. A categorical gets the union of their levels, in order of appearance.

    Args:
        parts: Consecutive segments of one column.
        is_text: Whether the column held strings, whose levels are always sorted.
        sort_levels: Whether to sort unordered levels that are sorted within each part. Such
            levels are sorted regardless if they are numeric.
    """
    name, categoricals = parts[0].name, [p.array for p in parts if p.dtype.name == "category"]
    if all(isinstance(p.dtype, np.dtype) for p in parts):  # NumPy promotes bool with NaN to float.
        return pd.Series(np.concatenate([part.to_numpy() for part in parts]), name=name)
    if not categoricals:
        return pd.concat(parts, ignore_index=True)
    ordered, categoricals = categoricals[0].ordered, [pd.Categorical(part) for part in parts]
    part_levels = [c.categories for c in categoricals if len(c.categories)]
    part_levels = part_levels or [categoricals[0].categories]
    levels = part_levels[0].append(part_levels[1:]).unique()
    is_sorted = not ordered and all(index.is_monotonic_increasing for index in part_levels)
    if is_text or (is_sorted and (sort_levels or levels.dtype.kind in "iuf")):
        levels = levels.sort_values()
    codes = np.concatenate([part.set_categories(levels).codes for part in categoricals])
    return pd.Series(pd.Categorical.from_codes(codes, levels, ordered), name=name)


def cast_table(table: Table, template: Table) -> Table:
    """Return `table` with the dtypes and levels of `template`, which reflect all of the rows."""

    def cast_column(column: pd.Series, dtype: Any) -> pd.Series:
        if dtype.name == "category":
            return column.astype("category").cat.set_categories(dtype.categories, dtype.ordered)
        return column if column.dtype == dtype else column.astype(dtype)

    columns = {n: cast_column(c, template.columns[n].dtype) for n, c in table.columns.items()}
    return template._replace(columns=columns, labels=table.labels)
