"""Convert a model's data to one row per covariate pattern, or to one row per trial."""

from typing import Any, cast

import numpy as np
import pandas as pd

from jaxbin.data.design import Design
from jaxbin.data.group_labels import get_row_labels
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory
lazy from jaxbin.data.formula.design_builder import FormulaEncoder


def aggregate_trials(design: Design, offset: Any) -> pd.DataFrame:
    """Return one row per covariate pattern: its variables, its successes and its `trials`.

    `offset` is the caller's option. If it is a column name, the result's offset column takes it.
    """
    variables, outcome = _get_variables(design, offset), _get_outcome_name(design, "successes")
    if "trials" in (*variables, outcome):
        raise InputError("A variable is named 'trials', which the result needs. Rename it.")
    successes, failures = _get_integer_counts(design)
    trials = successes + failures
    counts = pd.DataFrame(variables | {outcome: successes, "trials": trials})[trials > 0]
    if not variables:
        return counts.sum().to_frame().T
    return counts.groupby(list(variables), observed=True, dropna=False, as_index=False).sum()


def expand_trials(design: Design, offset: Any) -> pd.DataFrame:
    """Return one row per trial: its variables and its outcome, 1 or 0.

    `offset` is the caller's option. If it is a column name, the result's offset column takes it.
    """
    variables = _get_variables(design, offset)
    counts = np.column_stack(_get_integer_counts(design)).ravel()  # Interleaved by row.
    byte_count = 8.0 * counts.sum() * (len(variables) + 3)
    require_memory(byte_count, f"{counts.sum():,} rows", "Fit with trials= instead.")
    rows, is_failure = np.divmod(np.repeat(np.arange(counts.size), counts), 2)
    columns = {name: column.array[rows] for name, column in variables.items()}
    return pd.DataFrame(columns | {_get_outcome_name(design, "y"): 1 - is_failure}, copy=False)


def _get_variables(design: Design, offset: Any) -> dict[str, pd.Series]:
    """Return the columns of the right-hand side and of the option `offset`, in the used rows."""
    encoder, used_mask = cast("FormulaEncoder", design.encoder), design.used_mask
    # Missing values may have converted these columns to floats, so they are read again as labels.
    converted = encoder.table.integer_columns | encoder.table.boolean_columns
    columns = {
        name: get_row_labels(design, name, name) if name in converted else pd.Series(values)
        for name, values in encoder.get_variables(used_mask).items()
    }
    if encoder.offset is not None:
        name = offset if isinstance(offset, str) else "offset"
        if name in columns and not isinstance(offset, str):
            raise InputError("A variable is named 'offset', which the result needs. Rename it.")
        columns[name] = pd.Series(encoder.offset[slice(None) if used_mask is None else used_mask])
    return columns


def _get_outcome_name(design: Design, default: str) -> str:
    """Return the outcome's name, or `default` if it is a function call or a predictor's name."""
    name, predictors = design.response.name, design.encoder.term_structure.factors_by_variable
    return default if "(" in name or name in predictors else name


def _get_integer_counts(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's weighted successes and failures as int64, or raise if fractional."""
    successes, failures = design.response.successes, design.response.failures
    if design.response.fractional or (successes % 1).any() or (failures % 1).any():
        raise InputError(
            "The outcome or the weights are fractions, so the trials cannot be counted. Pass "
            "integer counts of successes with trials=, and integer freq_weights."
        )
    return successes.astype(np.int64), failures.astype(np.int64)
