"""Hold each row's weighted counts of successes and failures, and compute sums over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from jaxbin.array_types import FloatArray, IndexArray, NumericArray, RowSelection
from jaxbin.families.binomial import BinomialCounts
from jaxbin.families.least_squares import WeightedOutcomes


class ResponseTotals(NamedTuple):
    """The sums over the rows of a `Response`, which can be added across blocks of a stream."""

    successes: float
    failures: float
    nobs: float
    binomial_constant: float
    saturated_loglik: float


@dataclass(frozen=True)
class Response:
    """The outcome of each row. Every array has shape (rows,).

    `successes` and `failures` are multiplied by both kinds of weight. For unweighted binary data
    they are boolean.
    """

    name: str
    event: str | None  # The label of a success. None for grouped and for fractional data.
    successes: NumericArray
    failures: NumericArray
    freq_weights: FloatArray | None = None
    sampling_weights: FloatArray | None = None
    fractional: bool = False

    @property
    def counts(self) -> BinomialCounts:
        return BinomialCounts(self.successes, self.failures)

    @property
    def weighted_outcomes(self) -> WeightedOutcomes:
        """The response of least squares on the proportions, weighted by the trials."""
        return WeightedOutcomes(self.counts.weights, self.successes)

    @property
    def is_grouped(self) -> bool:
        return self.event is None and not self.fractional

    @cached_property
    def totals(self) -> tuple[float, float]:
        """The sums of `successes` and of `failures`."""
        sum_counts: Any = np.count_nonzero if self.successes.dtype == bool else np.sum
        return float(sum_counts(self.successes)), float(sum_counts(self.failures))

    @property
    def mean_count(self) -> float:
        """The mean weighted number of trials per row."""
        return sum(self.totals) / len(self.successes)

    @cached_property
    def nobs(self) -> float:
        """The number of observations: the sum of the frequency weights of the rows with trials."""
        is_boolean = self.successes.dtype == bool
        return _narrow_to_int(
            float(sum(self.totals) if is_boolean else self.compute_frequencies().sum())
        )

    def compute_binomial_constant(self) -> float:
        """Return the weighted sum of log C(trials, successes) over the rows."""
        return float(self.compute_log_coefficients().sum()) if self.is_grouped else 0.0

    def compute_saturated_loglik(self) -> float:
        """Return the saturated model's log-likelihood, without the binomial coefficients."""
        return (
            0.0
            if self.event is not None
            else compute_proportion_loglik(self.successes, self.failures)
        )

    def compute_totals(self) -> ResponseTotals:
        """Return every sum over the rows that a `StreamedResponse` needs."""
        logliks = self.compute_binomial_constant(), self.compute_saturated_loglik()
        return ResponseTotals(*self.totals, self.nobs, *logliks)

    def compute_trials(self) -> FloatArray:
        """Return each row's number of trials, multiplied by its weights."""
        return np.add(self.successes, self.failures, dtype=float)

    def compute_frequencies(self) -> NumericArray:
        """Return each row's frequency weight, by default 1, or 0 if the row has no trials."""
        present_mask = self.successes + self.failures > 0
        return present_mask if self.freq_weights is None else self.freq_weights * present_mask

    def compute_raw_counts(self) -> tuple[NumericArray, NumericArray]:
        """Return the successes and failures without any weights, or zeros where a weight is 0."""
        successes, failures = self.successes, self.failures
        for weights in (self.freq_weights, self.sampling_weights):
            if weights is not None:
                successes, failures = _divide_by(successes, weights), _divide_by(failures, weights)
        if self.fractional or successes is self.successes:
            return successes, failures
        return np.rint(successes), np.rint(failures)

    def compute_observation_counts(self) -> tuple[NumericArray, NumericArray]:
        """Return the successes and failures with sampling weights but no frequency weights."""
        successes, failures = self.compute_raw_counts()
        if self.sampling_weights is None:
            return successes, failures
        return successes * self.sampling_weights, failures * self.sampling_weights

    def compute_log_coefficients(self) -> FloatArray:
        """Return each row's log C(trials, successes), multiplied by its weights."""
        if not self.is_grouped:
            return np.zeros(len(self.successes))
        successes, failures = self.compute_raw_counts()
        logs = gammaln(successes + failures + 1) - gammaln(successes + 1) - gammaln(failures + 1)
        logs = logs * self.compute_frequencies()
        return logs if self.sampling_weights is None else logs * self.sampling_weights

    def normalize_weights(self, groups: IndexArray | None = None) -> Response:
        """Return the response with sampling weights that average 1 over the trials.

        With `groups`, the group code of each row, they average 1 within each group.
        """
        if self.sampling_weights is None:
            return self
        groups = np.zeros(self.sampling_weights.size, np.intp) if groups is None else groups
        trials = self.compute_trials()
        unweighted_totals = np.bincount(groups, _divide_by(trials, self.sampling_weights))
        return self.scale_weights(
            _divide_by(unweighted_totals, np.bincount(groups, trials))[groups]
        )

    def scale_weights(self, scale: Any) -> Response:
        """Return the response with any sampling weights times `scale`, a scalar or one per row."""
        if self.sampling_weights is None:
            return self
        successes, failures, weights = (
            self.successes * scale,
            self.failures * scale,
            self.sampling_weights,
        )
        return replace(
            self, successes=successes, failures=failures, sampling_weights=weights * scale
        )

    def concatenate_blocks(self, blocks: Sequence[Response]) -> Response:
        """Return a response with the metadata of this one and the concatenated rows of `blocks`."""
        names = [f.name for f in fields(self) if np.ndim(getattr(self, f.name))]
        arrays: Any = {name: np.concatenate([getattr(b, name) for b in blocks]) for name in names}
        return replace(self, **arrays)

    def take(self, rows: RowSelection) -> Response:
        """Return the response of the selected `rows`."""
        weights = self.freq_weights, self.sampling_weights
        frequency, sampling = (None if array is None else array[rows] for array in weights)
        counts = self.successes[rows], self.failures[rows]
        return Response(self.name, self.event, *counts, frequency, sampling, self.fractional)


@dataclass(frozen=True)
class StreamedResponse(Response):
    """The response of a streamed design. It has no rows, and gets its sums from `get_totals`."""

    get_totals: Callable[[], ResponseTotals] = field(kw_only=True)

    @classmethod
    def from_response(
        cls, empty: Response, get_totals: Callable[[], ResponseTotals]
    ) -> StreamedResponse:
        """Return one with the fields of `empty`, a response with no rows."""
        return cls(*(getattr(empty, f.name) for f in fields(empty)), get_totals=get_totals)

    @cached_property
    def totals(self) -> tuple[float, float]:
        return float(self.get_totals().successes), float(self.get_totals().failures)

    @cached_property
    def nobs(self) -> float:
        return _narrow_to_int(float(self.get_totals().nobs))

    def compute_binomial_constant(self) -> float:
        return float(self.get_totals().binomial_constant)

    def compute_saturated_loglik(self) -> float:
        return float(self.get_totals().saturated_loglik)


def compute_proportion_loglik(successes: Any, failures: Any, *, axis: int | None = None) -> Any:
    """Return the log-likelihood where each row's probability is its proportion of `successes`."""
    trials = np.add(successes, failures, dtype=float)
    trials = np.where(trials > 0, trials, 1)
    terms = xlogy(successes, successes / trials) + xlogy(failures, failures / trials)
    return float(np.sum(terms)) if axis is None else terms.sum(axis)


def _narrow_to_int(value: float) -> float:
    return int(value) if value.is_integer() else value


def _divide_by(values: NumericArray, weights: NumericArray) -> FloatArray:
    """Return `values / weights`, leaving `values` unchanged where a weight is 0."""
    return values / np.where(weights > 0, weights, 1)
