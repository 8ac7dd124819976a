"""The results of a scan's candidates, and the table that `jaxbin.scan` returns."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.batch.estimates import get_status_labels
from jaxbin.batch.scan.candidates import Candidates
from jaxbin.inference.wald import build_wald_columns
from jaxbin.solvers.solution import Status

_COUNT_COLUMNS = ("nobs", "carriers", "carrier_events")


class ScanResults(NamedTuple):
    """The results of some candidates. Every field has a leading axis of candidates."""

    estimate: FloatArray
    std_error: FloatArray
    statistic: FloatArray
    log_p_value: FloatArray
    df: FloatArray
    status: NumericArray
    firth: Mask
    counts: FloatArray  # Shape (candidates, 3), in the order of `_COUNT_COLUMNS`.


def build_scan_table(
    candidates: Candidates, results: ScanResults, test: str, level: float
) -> pd.DataFrame:
    """Return a row for each of `results`, which after Ctrl-C are a prefix of `candidates`."""
    wald_columns = build_wald_columns(results.estimate, results.std_error, level, results.df)
    table = pd.DataFrame({"term": candidates.names[: len(results.status)]} | wald_columns)
    p_values, is_separated = np.exp(results.log_p_value), results.status == Status.SEPARATED.code
    counts = {
        name: values.astype(np.int64) if (values % 1 == 0).all() else values
        for name, values in zip(_COUNT_COLUMNS, results.counts.T, strict=True)
    }
    table = table.assign(
        statistic=results.statistic,
        p_value=p_values,
        log10_p_value=results.log_p_value / math.log(10),
        q_value=_compute_q_values(p_values, np.count_nonzero(is_separated & np.isnan(p_values))),
        **counts,
        status=get_status_labels(results.status),
        firth=results.firth,
    )
    fit_columns = ["estimate", "std_error", "conf_low", "conf_high", "firth"]
    return table.drop(columns=fit_columns) if test == "score" else table  # It fits no candidate.


def _compute_q_values(p_values: FloatArray, undecided_count: Any) -> FloatArray:
    """Return Benjamini-Hochberg adjusted p-values, which are NaN where `p_values` is.

    The adjustment includes `undecided_count` additional tests with a p-value of 1.
    """
    # scipy.stats has this adjustment, but importing it would add 0.4 s to a process's first scan.
    tested_count, q_values = np.count_nonzero(~np.isnan(p_values)), np.full(p_values.size, np.nan)
    descending = np.argsort(p_values)[:tested_count][::-1]
    factors = (tested_count + undecided_count) / np.arange(tested_count, 0, -1)
    q_values[descending] = np.minimum.accumulate(p_values[descending] * factors).clip(max=1)
    return q_values
