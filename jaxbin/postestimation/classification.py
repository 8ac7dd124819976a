"""Discrimination and calibration: the ROC curve, the Hosmer-Lemeshow test and the confusion matrix.

Each counts trials, so grouped and ungrouped data agree.
"""

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import invert_positive
from jaxbin.postestimation.ranking import Ranking, compute_auc, compute_influence_error


class RocCurve(NamedTuple):
    """The outcome counts at each unique fitted probability, in ascending order, and the AUC."""

    probabilities: FloatArray
    successes: FloatArray
    failures: FloatArray
    auc: float
    auc_se: float


def compute_roc(model: Model) -> RocCurve:
    """Return the ROC curve of `model`.

    The standard error of the AUC is DeLong's, extended to weights and clusters through the
    influence function.
    """
    require_counts(model, "an ROC curve")
    ranking, design = Ranking.from_model(model), model.design
    ranked = design.response.take(ranking.order)
    successes, failures = map(ranking.sum_ranked, ranked.counts)
    auc, by_run = compute_auc(successes, failures)
    influences: Any
    if design.clusters:  # Their codes are in the order of the rows.
        influences = tuple(ranking.expand_to_rows(v, len(design.x)) for v in by_run)
    else:
        influences = tuple(map(ranking.expand_to_ranks, by_run))
        design = replace(design, response=ranked)
    std_error = compute_influence_error(design, influences, is_two_sample=True)
    p = model.get_fitted_values().p[ranking.order[ranking.run_starts]]
    return RocCurve(p, successes, failures, auc, std_error)


def compute_calibration(model: Model, bin_count: int) -> dict[str, FloatArray]:
    """Split the trials into at most `bin_count` bins of fitted probability, of about equal size.

    The edges are those of R's `quantile`, and tied rows stay in one bin.

    Returns:
        Arrays of shape (bins,): the "low" and "high" probabilities, the numbers of "trials", and
        the "observed" and "expected" numbers of successes.
    """
    (order, run_starts), response = Ranking.from_model(model), model.design.response
    p, trials = model.get_fitted_values().p[order], response.compute_trials()[order]
    cumulative_trials = np.append(trials.cumsum()[run_starts[1:] - 1], trials.sum())
    quantile_ranks = np.floor((trials.sum() - 1) * np.arange(1, bin_count) / bin_count + 1e-9)
    edges = np.unique(np.searchsorted(cumulative_trials, quantile_ranks + 1e-9, "right") + 1)
    starts = np.r_[0, run_starts[edges[edges < run_starts.size]]]
    return {
        "low": p[starts],
        "high": p[np.append(starts[1:], p.size) - 1],
        "trials": np.add.reduceat(trials, starts),
        "observed": np.add.reduceat(response.successes[order], starts, dtype=float),
        "expected": np.add.reduceat(trials * p, starts),
    }


def compute_hosmer_lemeshow(bins: dict[str, FloatArray], df: int) -> float:
    """Return the statistic of `bins`, a result of `compute_calibration`, for a test on `df`."""
    trials, observed, expected = bins["trials"], bins["observed"], bins["expected"]
    if df < 1:
        raise InputError(
            f"The fitted probabilities fall into {trials.size} bins, and the Hosmer-Lemeshow test "
            "needs at least 3. Use it on a model with a continuous predictor."
        )
    variances = expected * (1 - expected / trials)
    return float((observed - expected) ** 2 @ invert_positive(variances))


def compute_confusion_matrix(model: Model, threshold: float) -> FloatArray:
    """Return the (2, 2) counts by actual and predicted outcome. `p >= threshold` predicts 1."""
    require_counts(model, "a confusion matrix")
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"threshold={threshold!r} must be a probability, such as 0.5.")
    response = model.design.response
    predicted = model.get_fitted_values().p >= threshold * (1 - 1e-10)
    counts, masks = (response.failures, response.successes), (~predicted, predicted)
    if response.successes.dtype == bool:
        positives = np.array([np.count_nonzero(outcome & predicted) for outcome in counts], float)
        return np.stack([response.totals[::-1] - positives, positives], axis=1)
    return np.array([[np.einsum("i,i", outcome, mask) for mask in masks] for outcome in counts])


def require_counts(model: Model, result_name: str) -> None:
    """Raise if the fit failed or its outcome is fractional. The message includes `result_name`."""
    model.require_solution()
    if model.design.response.fractional:
        raise InputError(
            f"A fractional outcome has no successes and failures, so it cannot give {result_name}. "
            "See goodness and residuals, or pass counts with trials=."
        )
