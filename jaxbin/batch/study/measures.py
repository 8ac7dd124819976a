"""Evaluate a study's `measures`, which are Python functions of a replicate's fit and data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtri

from jaxbin.array_types import FloatArray
from jaxbin.batch.study.checkpoint import NO_TEST
from jaxbin.batch.study.grid import bind_factors
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.data.stacked_frames import copy_frame
from jaxbin.errors import InputError
from jaxbin.solvers.solution import Solution

type BuildFit = Callable[[Design, Options, Solution], Any]


class MeasureValue(NamedTuple):
    """One component of a measure. What it does not report is NaN."""

    estimate: Any
    std_error: Any
    conf_low: Any
    conf_high: Any
    p_value: Any  # `NO_TEST` for a table that has intervals but no tests.


@dataclass(frozen=True)
class Measures:
    """The caller's functions by label, and the constructor of the public fit that they receive."""

    functions: dict[str, Callable[..., Any]]
    build_fit: BuildFit

    @classmethod
    def from_argument(
        cls, measures: Any, factors: Mapping[str, Any], build_fit: BuildFit
    ) -> Measures:
        """Validate `measures`, and bind the design `factors` that each function names."""
        if not (isinstance(measures, Mapping) and all(map(callable, measures.values()))):
            raise InputError(
                f"measures={measures!r} must map labels to functions of a fit and its data, as in "
                "{'auc': lambda fit, data: fit.roc().auc}."
            )
        return cls({str(k): bind_factors(f, factors) for k, f in measures.items()}, build_fit)

    def evaluate(
        self, design: Design, options: Options, solution: Solution, data: Any, names: Any
    ) -> dict[str, MeasureValue]:
        """Return each component of each measure, by name. Each measure gets a copy of `data`.

        Unless `names` is empty, it has the only components that are allowed.
        """
        fit, values = self.build_fit(design, options, solution), dict[str, MeasureValue]()
        for label, function in self.functions.items():
            values |= _read_result(label, function(fit, copy_frame(data)))
        if names and (unknown := [name for name in values if name not in names]):
            cause = f"It returned {unknown[0]!r}, which it did not for the first replicate"
            raise InputError(cause, "Return the same keys for every replicate.")
        return values


def convert_to_statistics(values: MeasureValue, truth: FloatArray) -> FloatArray:
    """Return the measures' own intervals and tests as `ReplicateResults.lr_statistics`.

    `values` has fields of shape (replicates, measures), and `truth` has shape (measures,). An
    interval that is not symmetric has one level only, so its statistic is 0 or infinite.
    """
    estimate, _, low, high, p_value = values
    is_symmetric = np.abs(high + low - 2 * estimate) <= 1e-9 * (high - low)
    has_interval = (
        ~np.isnan(low + 0 * truth) & ~np.isnan(high) & ~(is_symmetric & np.isfinite(high - low))
    )
    coverage = np.where(has_interval, np.where((low <= truth) & (truth <= high), 0, np.inf), np.nan)
    rejection = np.where(p_value == NO_TEST, NO_TEST, chdtri(1, p_value))
    return np.stack([coverage, rejection], axis=2)


def _read_result(label: str, result: Any) -> dict[str, MeasureValue]:
    """Convert the `result` of the measure `label`."""
    try:
        if isinstance(result, pd.DataFrame):
            keys = _get_row_names(result) if len(result) > 1 else [None]
            rows = [dict(zip(result.columns, row, strict=True)) for row in result.to_numpy(object)]
        elif isinstance(result, Mapping | pd.Series) and "estimate" not in result:
            keys, rows = list(result.keys()), [row for _, row in result.items()]
        else:
            keys, rows = [None], [result]
        names = [label if key is None else f"{label}[{key}]" for key in keys]
        values = dict(zip(names, map(_read_value, rows), strict=True))
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"The measure {label!r} returned a {type(result).__name__} that cannot be read. Return "
            "a number or NaN, a pair (estimate, std_error), a test, a dict of those, or a table "
            "with the column estimate."
        ) from error
    if len(values) < len(names):
        raise InputError(
            f"The measure {label!r} returned rows with equal labels. Make them distinct."
        )
    return values


def _read_value(row: Any) -> MeasureValue:
    """Convert a number, a pair, a test, or a row of a table."""
    if isinstance(row, Mapping | pd.Series):
        fields = [row["estimate"], *(row.get(name, np.nan) for name in MeasureValue._fields[1:])]
        fields[-1] = NO_TEST if np.isnan(fields[-1]) and "conf_low" in row else fields[-1]
    elif hasattr(row, "p_value"):
        fields = [row.statistic, np.nan, np.nan, np.nan, row.p_value]
    else:
        estimate, std_error = row if isinstance(row, tuple) else (row, np.nan)
        fields = [estimate, std_error, np.nan, np.nan, np.nan]
    return MeasureValue._make(float(np.asarray(value).item()) for value in fields)


def _get_row_names(table: pd.DataFrame) -> list[str]:
    """Name each row by its label columns, which precede `estimate`, or else by its index."""
    labels = table.iloc[:, : table.columns.get_loc("estimate")]
    labels = labels.drop(columns=["from_probability", "to_probability"], errors="ignore")
    if labels.columns.empty:
        return list(map(str, table.index))
    labels = labels.loc[:, labels.nunique(dropna=False) > 1]
    return [", ".join(map(str, row)) for row in labels.to_numpy(object)]
