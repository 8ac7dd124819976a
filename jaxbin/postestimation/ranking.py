"""Rank rows by their predictors, for the area under the ROC curve and its variance."""

from typing import NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.core.links import MAX_CONTROL_PREDICTOR
from jaxbin.data.design import Design
from jaxbin.fitted.cluster_sums import compute_total_variance
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import invert_positive

_TIE_TOLERANCE = 1e-13  # Relative. Identical rows' predictors may differ in the last digit.

type Influences = tuple[FloatArray, FloatArray]  # Of one success, and of one failure.


class Ranking(NamedTuple):
    """Rows sorted by their predictor, and split into runs of ties."""

    order: IndexArray  # Row indices, in ascending order of the predictor.
    run_starts: IndexArray  # The index in `order` at which each run starts.

    @classmethod
    def from_model(cls, model: Model) -> Ranking:
        """Rank the rows of `model` that have positive weight."""
        is_binary = model.design.response.successes.dtype == bool
        present_mask = None if is_binary else model.design.row_data.present_mask
        return cls.from_values(model.get_predictor(), present_mask)

    @classmethod
    def from_values(cls, eta: FloatArray, mask: Mask | None = None) -> Ranking:
        """Rank the rows in `mask`, by default all, by `eta`."""
        order = np.argsort(eta)
        order = order if mask is None else order[mask[order]]
        eta = eta[order]
        finite = eta[np.searchsorted(eta, MAX_CONTROL_PREDICTOR) : np.searchsorted(eta, np.inf)]
        tolerance = _TIE_TOLERANCE * max(-finite[0], finite[-1], 1) if finite.size else 0
        return cls(order, np.flatnonzero(np.concatenate([[True], eta[1:] > eta[:-1] + tolerance])))

    def sum_by_run(self, values: NumericArray) -> FloatArray:
        """Return the sum of the per-row `values` in each run."""
        return self.sum_ranked(values[self.order])

    def sum_ranked(self, values: NumericArray) -> FloatArray:
        """Return the sum in each run of `values`, which has an entry for each row of `order`."""
        ranked, starts = values.astype(float, copy=False), self.run_starts
        return ranked if starts.size == ranked.size else np.add.reduceat(ranked, starts)

    def expand_to_ranks(self, run_values: FloatArray) -> FloatArray:
        """Return the entry of `run_values` for each row of `order`."""
        if run_values.size == self.order.size:
            return run_values
        return np.repeat(run_values, np.diff(self.run_starts, append=self.order.size))

    def expand_to_rows(self, run_values: FloatArray, row_count: int) -> FloatArray:
        """Return each row's entry of `run_values`, or 0 for a row that is not ranked."""
        values = np.zeros(row_count)
        values[self.order] = self.expand_to_ranks(run_values)
        return values


def compute_auc(successes: FloatArray, failures: FloatArray) -> tuple[float, Influences]:
    """Return the AUC of runs with these counts, in ascending order, and its influences by run."""
    success_total, failure_total = successes.sum(), failures.sum()
    # DeLong's placement values: the fractions of failures below a run and of successes above it.
    failures_below = (failures.cumsum() - failures / 2) / failure_total
    successes_above = 1 - (successes.cumsum() - successes / 2) / success_total
    auc = float(np.einsum("i,i", successes, failures_below) / success_total)
    return auc, ((failures_below - auc) / success_total, (successes_above - auc) / failure_total)


def compute_influence_error(design: Design, influences: Influences, is_two_sample: bool) -> float:
    """Return the standard error of a statistic, from each row's `influences`.

    The trials are independent, unless they share a cluster or are parts of a fractional outcome.
    `is_two_sample` gives each class its own factor n / (n - 1), as in DeLong's variance.
    """
    response, clusters = design.response, design.clusters
    weights, counts = response.sampling_weights, response.counts
    if clusters:
        terms = influences[0] * counts.successes + influences[1] * counts.failures
        block = np.reshape(terms, (-1, 1)), counts.weights > 0
        variance = compute_total_variance(*block, clusters, design.survey).item()
        return variance**0.5 if variance >= 0 else np.nan
    if response.fractional:
        trials = counts.weights
        means = (influences[0] * counts[0] + influences[1] * counts[1]) * invert_positive(trials)
        influences = means, means
    sums, sizes = np.empty(2), np.empty(2)
    for k, (influence, count) in enumerate(zip(influences, counts, strict=True)):
        sizes[k] = count.sum() if weights is None else (count * invert_positive(weights)).sum()
        squared_weights = count.astype(float, copy=False) if weights is None else count * weights
        sums[k] = np.einsum("i,i,i", squared_weights, influence, influence)
    sizes = sizes if is_two_sample else np.full(2, sizes.sum())
    return float(sums @ (sizes / (sizes - 1))) ** 0.5 if sizes.min() > 1 + 1e-9 else np.nan
