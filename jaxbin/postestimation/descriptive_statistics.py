"""Descriptive statistics of a model's variables, on its rows and with its weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.data.design import Design
from jaxbin.data.variables.classification import format_level
from jaxbin.execution.threads import map_parallel
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.row_groups import RowGroups
from jaxbin.postestimation.effects.table_labels import cross_with_groups

_MEASURES = ("nobs", "mean", "sd", "min", "median", "max")


def describe_variables(design: Design, by: Any) -> pd.DataFrame:
    """Return a table of `_MEASURES` for the outcome and then each variable, within groups `by`.

    A factor has a row for each level, whose mean is that level's proportion.
    """
    data, keys = EvaluationData.from_design(design).group_by(design, by)
    groups, response = data.groups, design.response
    successes = data.select_values(design.response.successes).astype(float)
    if response.fractional:
        failures = data.select_values(design.response.failures)
        outcome = _summarize_numeric(groups, successes / (successes + failures))
    else:
        outcome = _summarize_indicator(groups.total_weights, groups.sum_values(successes))

    names = list(data.variables.term_structure.factors_by_variable)
    summaries = map_parallel(lambda name: list(_summarize_variable(data, name)), names)
    outcome_row = response.name, (response.event or "").strip("'"), outcome
    terms, levels, values = zip(outcome_row, *[*rows for rows in summaries], strict=True)
    measures = dict(zip(_MEASURES, np.hstack(values), strict=True))
    if not (measures["nobs"] % 1).any():
        measures["nobs"] = measures["nobs"].astype(np.int64)
    return pd.DataFrame(
        cross_with_groups({"term": list(terms), "level": list(levels)}, keys) | measures
    )


def _summarize_variable(data: EvaluationData, name: str) -> Iterator[tuple[str, str, FloatArray]]:
    """Yield `name`, a level label, and statistics of shape (measures, groups), for each row."""
    groups, values = data.groups.drop_missing(data.covariates.values[name])
    factors = data.variables.term_structure.factors_by_variable[name]
    if any(factor.levels for factor in factors) or isinstance(values, pd.Categorical):
        levels, level_totals = groups.compute_frequencies(values)
        for level, level_total in zip(levels, level_totals.T, strict=True):
            yield name, format_level(level), _summarize_indicator(groups.total_weights, level_total)
    elif values.dtype.kind in "biuf":
        yield name, "", _summarize_numeric(groups, values)
    else:  # Other types, such as dates, have only a count.
        undefined = np.full((len(_MEASURES) - 1, groups.group_count), np.nan)
        yield name, "", np.vstack([groups.total_weights, undefined])


def _summarize_numeric(groups: RowGroups, values: NumericArray) -> FloatArray:
    low, high = groups.find_extremes(values)
    sd = _compute_sd(groups.compute_variance(values), groups.total_weights)
    return np.array(
        [
            groups.total_weights,
            groups.compute_mean(values),
            sd,
            low,
            groups.compute_median(values),
            high,
        ]
    )


def _summarize_indicator(totals: FloatArray, ones: FloatArray) -> FloatArray:
    """Summarize a 0/1 variable from each group's total weight and the weight of its `ones`."""
    mean = np.minimum(ones / totals, 1)
    median = (1 + np.sign(np.round(mean - 0.5, 12))) / 2
    sd = _compute_sd(mean * (1 - mean), totals)
    return np.array([totals, mean, sd, mean == 1, median, mean > 0])


def _compute_sd(variance: FloatArray, totals: FloatArray) -> FloatArray:
    """Return the sample standard deviation, applying Bessel's correction to `variance`."""
    return np.sqrt(variance * totals / np.where(totals > 1, totals - 1, np.nan))
