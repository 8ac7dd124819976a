"""The label columns that identify each row of a table of effects."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbin.fitted.evaluation_data import AtSettings

_RESERVED = {"estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high", "status"}


def cross_with_groups(labels: dict[str, Any], group_keys: dict[str, Any]) -> dict[str, Any]:
    """Return the Cartesian product of two tables' rows, with the groups varying fastest.

    Args:
        labels: Columns by name, including "term".
        group_keys: Columns by name, with a row for each group. Empty if there are no groups.
    """
    if not group_keys:
        return labels
    group_count = len(next(iter(group_keys.values())))
    rows, groups = np.indices((len(labels["term"]), group_count)).reshape(2, -1)
    table = {name: pd.Series(values).array[rows] for name, values in labels.items()}
    return table | {_disambiguate_name(n, table, "group"): v[groups] for n, v in group_keys.items()}


def build_labels(
    rows: list[tuple[str, str, dict[str, Any]]], settings: AtSettings
) -> dict[str, Any]:
    """Return the columns `term`, `contrast` and one for each variable that `settings` names.

    Each of the `rows` is (term, contrast, an entry of `settings.grid`).
    """
    terms, contrasts, row_settings = map(list, zip(*rows, strict=True))
    labels: dict[str, Any] = {"term": terms, "contrast": contrasts}
    columns = {name: [setting[name] for setting in row_settings] for name in settings.grid[0]}
    return labels | {_disambiguate_name(n, labels, "at"): values for n, values in columns.items()}


def _disambiguate_name(name: str, table: dict[str, Any], suffix: str) -> str:
    """Return `name`, with `suffix` appended if it is a result column or a column of `table`."""
    return f"{name}_{suffix}" if name in _RESERVED or name in table else name
