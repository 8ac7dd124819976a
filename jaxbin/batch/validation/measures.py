"""Measures of predictive performance, for one set of predictions or for many of the same rows.

Calibration is by logistic regression on logit(p) for every link, as in `val.prob` of R's rms.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.covariance import fit_members
from jaxbin.batch.definition import Batch, to_selection
from jaxbin.batch.solver import BatchSolver, solve_member
from jaxbin.core.protocols import scale_response
from jaxbin.data.arrays import build_member_design
from jaxbin.data.design import ConstantColumn, Design
from jaxbin.data.options import Options, parse_link
from jaxbin.data.response import Response
from jaxbin.execution.batch_data import BatchData, SamplingDesign
from jaxbin.families.binomial import BinomialCounts
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import invert_positive
from jaxbin.inference.covariance import compute_covariance, to_std_errors
from jaxbin.inference.wald import compute_critical_value
from jaxbin.postestimation.ranking import Ranking, compute_auc, compute_influence_error

_RANGES = {
    "auc": (0, 1),
    "brier": (0, 1),
    "log_loss": (0, np.inf),
    "observed_expected": (0, np.inf),
    "calibration_intercept": (-np.inf, np.inf),
    "calibration_slope": (-np.inf, np.inf),
}
MEASURES = pd.Index(list(_RANGES), name="measure")
_MIN_BATCH_SIZE = 8  # Fewer calibration models are fitted singly, by the program of small fits.


class Predictions(NamedTuple):
    """Sets of predictions for the same rows. Each array has shape (sets, rows)."""

    eta: FloatArray  # NaN for a row that has no prediction.
    p: FloatArray
    log_p: FloatArray
    log_q: FloatArray

    @classmethod
    def from_logs(cls, eta: FloatArray, logs: FloatArray) -> Predictions:
        """`logs` holds log p and log(1 - p). A row where they are NaN has no prediction."""
        return cls(np.where(np.isnan(logs[0]), np.nan, eta), np.exp(logs[0]), *logs)

    @classmethod
    def from_model(cls, model: Model) -> Predictions:
        """Return the fitted values of `model` as one set. Outside [0, 1], their logs are NaN."""
        eta, fitted = model.get_predictor()[None], model.get_fitted_values()
        p = fitted.p[None]
        if fitted.unbounded_p is None:
            return cls(eta, p, *fitted.log_probabilities[:, None])
        with np.errstate(all="ignore"):
            return cls(eta, p, np.log(p), np.log1p(-p))


class Performance(NamedTuple):
    """The `MEASURES` of some sets of predictions, each of shape (sets, measures)."""

    estimates: FloatArray
    std_errors: FloatArray


def compute_performance(
    predictions: Predictions, design: Design, counts: BinomialCounts | None = None
) -> Performance:
    """Score `predictions` against the outcomes of `design`, omitting rows that have none.

    With `counts`, of shape (sets, rows), they replace its counts, and the errors are NaN.
    """
    shape, needs_errors = predictions.eta.shape, counts is None
    counts = BinomialCounts(*(np.broadcast_to(v, shape) for v in counts or design.response.counts))
    if (is_absent := np.isnan(predictions.eta)).any():
        counts = scale_response(counts, 1.0 * ~is_absent)
        fills = 0.0, 0.5, np.log(0.5), np.log(0.5)
        predictions = Predictions._make(
            map(partial(np.where, is_absent), fills, predictions, strict=True)
        )
    with np.errstate(all="ignore"):
        row_measures = [
            _compute_row_measures(
                Predictions._make(values[i] for values in predictions),
                replace(design.response, successes=counts[0][i], failures=counts[1][i]),
                design if needs_errors else None,
            )
            for i in range(shape[0])
        ]
        logits = predictions.log_p - predictions.log_q
        calibration = _fit_calibration(logits, counts, design if needs_errors else None)
    return Performance(*np.concatenate([np.stack(row_measures, axis=1), calibration], axis=2))


def build_performance_table(
    estimates: FloatArray, std_errors: FloatArray, level: float, df: float, **columns: Any
) -> pd.DataFrame:
    """Return a row for each of `MEASURES`, with Wald intervals and the other `columns`.

    The interval of the ratio is built on the log scale, and the others are clipped to their range.
    """
    std_errors = np.where(np.isfinite(estimates), std_errors, np.nan)
    margins = np.outer([-1, 1], compute_critical_value(level, df) * std_errors)
    with np.errstate(all="ignore"):
        ratio_limits = estimates * np.exp(margins / estimates)
    limits = np.where(MEASURES == "observed_expected", ratio_limits, estimates + margins)
    low, high = limits.clip(*np.array(list(_RANGES.values())).T)
    values = {"estimate": estimates, "std_error": std_errors, "conf_low": low, "conf_high": high}
    return pd.DataFrame(values | columns, MEASURES.copy())


def _compute_row_measures(
    predictions: Predictions, response: Response, design: Design | None
) -> FloatArray:
    """Return the first four `MEASURES` of one set, and their errors if `design` is given."""
    eta, p, log_p, log_q = predictions
    successes, failures = (counts.astype(float, copy=False) for counts in response.counts)
    ranking, trials = Ranking.from_values(eta), successes + failures
    auc, run_influences = compute_auc(ranking.sum_by_run(successes), ranking.sum_by_run(failures))
    # A fractional outcome y is scored by (y - p)², which lacks the term y(1 - y).
    variance = successes * failures * invert_positive(trials) ** 2 if response.fractional else 0
    losses = [
        ((1 - p) ** 2 - variance, p**2 - variance),
        (np.where(successes > 0, -log_p, 0), np.where(failures > 0, -log_q, 0)),
    ]
    total, expected = trials.sum(), np.einsum("i,i", trials, p)
    means = [
        (np.einsum("i,i", successes, a) + np.einsum("i,i", failures, b)) / total for a, b in losses
    ]
    ratio, errors = successes.sum() / expected, [np.nan] * 4
    if design is not None:
        design = replace(design, response=response)
        influences = [
            tuple(ranking.expand_to_rows(values, eta.size) for values in run_influences),
            *(
                ((a - mean) / total, (b - mean) / total)
                for (a, b), mean in zip(losses, means, strict=True)
            ),
            ((1 - ratio * p) / expected, -ratio * p / expected),
        ]
        errors = [compute_influence_error(design, v, k == 0) for k, v in enumerate(influences)]
    return np.array([[np.nan if response.fractional else auc, *means, ratio], errors])


def _fit_calibration(
    logits: FloatArray, counts: BinomialCounts, source: Design | None
) -> FloatArray:
    """Return the calibration intercepts and slopes, and then their errors: (2, sets, 2).

    A prediction of 0 or 1 adds nothing to the likelihood if it is correct. If not, both are NaN.
    The errors follow the weights and clusters of `source`, and are NaN without it.
    """
    is_correct = np.where(logits > 0, counts.failures, counts.successes) == 0
    is_omitted = ~np.isfinite(logits) & (is_correct & ~np.isnan(logits) | (counts.weights == 0))
    if is_omitted.any():
        logits, counts = np.where(is_omitted, 0, logits), scale_response(counts, ~is_omitted)
    sampling = source.sampling_design if source else SamplingDesign()
    sampling = sampling.map(lambda v: np.broadcast_to(v, logits.shape))
    survey = source.survey if source else None
    data = BatchData(None, logits[..., None], counts, None, True, sampling)

    def generate_data(members: IndexArray, placement: Any) -> BatchData:
        return data.take(to_selection(members))

    batch = Batch.from_shape(
        ("Intercept", "logit"), ConstantColumn(0, 1.0), logits.shape, generate_data
    )
    results, members = np.empty((2, len(logits), 2)), np.arange(len(logits))
    for j, fixed_slope in enumerate((1.0, np.nan)):
        options = Options(
            parse_link("logit"), start=np.r_[0.0, 1], fixed=np.r_[np.nan, fixed_slope]
        )
        if members.size >= _MIN_BATCH_SIZE and survey is None:
            estimates, _ = fit_members(BatchSolver(batch, options), members)
            results[..., j] = estimates.coef[:, j], estimates.se[:, j]
            continue
        for member in members:
            design = build_member_design(data.take([member]), batch.terms, batch.constant)
            design = replace(design, survey=survey)
            model = Model(
                design, options.link, solve_member(design, options), assume_unchanged=True
            )
            variance = compute_covariance(model, options).matrix[j, j]
            results[:, member, j] = model.solution.estimates[j], to_std_errors(variance)
    results[1] += np.nan if source is None else 0
    return results
