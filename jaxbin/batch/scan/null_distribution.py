"""Saddlepoint p-values for a candidate's score, which is far from normal if it has few events.

A candidate's carriers are the rows in which it differs from its median. Unless stated otherwise,
arrays have shape (rows,).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, log_ndtr

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.core.links import Link
from jaxbin.data.design import Design
from jaxbin.execution.link_evaluation import compute_link_gradients, compute_log_probabilities
from jaxbin.execution.products import compute_cross_product, scale_sparse_rows
from jaxbin.fitted.score_kernels import invert_positive
from jaxbin.inference.saddlepoint import BinomialSum

_MIN_SADDLEPOINT_Z = 2.0  # Below this absolute z statistic, the normal approximation is used.
# The saddlepoint approximation gives a mid-p-value. If the observed event count is so probable that
# the ordinary p-value exceeds this threshold, the mid-p-value would reject far too often at 0.05,
# so the ordinary one is reported.
_ORDINARY_P_THRESHOLD = 0.065
MIN_CORRECTED_STATISTIC = 3.4  # The chi-square statistic whose p-value is that threshold.
_MIN_EFFECTIVE_EVENTS = 10.0  # With fewer, a robust Wald statistic is not normal in its tails.
_MAX_CALIBRATION_STEPS = 30


@dataclass(frozen=True)
class NullModel:
    """A fit without the candidate. `eta` is infinite in any separated rows of `design`."""

    design: Design
    link: Link
    eta: FloatArray
    shapes: FloatArray

    def correct_score_test(self, candidate: NumericArray, statistic: float) -> float:
        """Return the corrected log p-value of the chi-square score `statistic` of `candidate`."""
        weights, centered = self._adjust_candidate(candidate)
        return self._compute_log_p_value(weights, centered, math.sqrt(statistic))

    def compute_robust_log_p_value(self, candidate: NumericArray) -> float:
        """Return the log p-value of a score test that allows for clusters and sampling weights.

        It is -inf if `candidate` has enough effective events for its sandwich to be reliable.
        """
        weights, centered = self._adjust_candidate(candidate)
        increments, response = weights * self._residual_increments, self.design.response
        variance = float(np.einsum("i,i,i", increments, increments, self._variances))
        if variance**2 >= _MIN_EFFECTIVE_EVENTS * np.einsum("i,i", increments**4, self._variances):
            return -math.inf
        scores = weights * self._residuals
        sum_squares = np.einsum(
            "i,i,i", scores, scores, invert_positive(response.compute_frequencies())
        )
        variance *= self._dispersion
        for codes in self.design.clusters:  # Add the cross products of rows in the same cluster.
            variance += max(np.square(np.bincount(codes, scores)).sum() - sum_squares, 0.0)
        return self._compute_log_p_value(weights, centered, abs(scores.sum()) / math.sqrt(variance))

    def _adjust_candidate(self, candidate: NumericArray) -> tuple[FloatArray, FloatArray]:
        """Return the weight of each row's residual in the score, and the centered `candidate`.

        The weights are the candidate's effect on the log odds, after projecting out the model's
        columns. Centering subtracts the median, so it gives zero except in the carriers.
        """
        values = candidate.astype(float)
        subsample = np.sort(values[self._subsample_rows])
        centered = np.where(self._variances > 0, values - subsample[subsample.size // 2], 0)
        column = values if self.design.constant is None else centered
        x, inverse = self._projection
        fitted = x @ (inverse @ (column * self._information_weights @ x))
        return (column - fitted) * self._slopes, centered

    def _compute_log_p_value(self, weights: FloatArray, centered: FloatArray, z: float) -> float:
        """Return the two-sided log p-value of a score that is `z` standard deviations from zero.

        `weights` and `centered` are as from `_adjust_candidate`.
        """
        increments, carriers = weights * self._residual_increments, np.flatnonzero(centered != 0)
        variances = increments**2 * self._variances
        is_rare = 0 < 2 * carriers.size <= self._present_count
        # For a rare candidate the cumulant generating function is exact in the carriers, and
        # approximated as normal in the other rows.
        rows: Any = carriers if is_rare else np.s_[:] if variances.min() > 0 else variances > 0
        remainder = max(float(variances.sum() - variances[rows].sum()), 0.0) * is_rare
        total = BinomialSum(
            increments[rows],
            self._log_odds[rows],
            self._probabilities[rows],
            self._trials[rows],
            remainder,
        )
        score, log_p = z * math.sqrt(variances.sum()), math.log(2) + log_ndtr(-z)
        if z >= _MIN_SADDLEPOINT_Z:
            log_p = total.compute_log_p_value(score)
        threshold = math.log(_ORDINARY_P_THRESHOLD)
        if is_rare and threshold - 4 < log_p < threshold:
            # A continuity correction by half of one event's contribution undoes the mid-p-value.
            step = np.median(np.abs(centered * self._slopes * self._residual_increments)[carriers])
            ordinary_log_p = total.compute_log_p_value(max(score - step / 2, 0.0))
            log_p = ordinary_log_p if ordinary_log_p > threshold else log_p
        return float(log_p)

    @cached_property
    def _log_probabilities(self) -> FloatArray:
        """`log p` and `log(1 - p)`, shape (2, rows). Separated rows are evaluated at zero."""
        eta = np.where(np.isfinite(self.eta), self.eta, 0)
        return compute_log_probabilities(self.link, eta, self.shapes)

    @cached_property
    def _slopes(self) -> FloatArray:
        """The derivative of the log odds with respect to the linear predictor."""
        gradients = compute_link_gradients(self.link, self.eta, self.shapes)[:, 0]
        return np.where(self._trials > 0, np.subtract(*gradients), 0)

    @cached_property
    def _trials(self) -> FloatArray:
        """The trials with frequency weights but not sampling weights; zero where p is 0 or 1."""
        is_random = np.isfinite(self.eta) & np.isfinite(self._log_probabilities).all(axis=0)
        trials, sampling = (
            self.design.response.compute_trials() * is_random,
            self.design.response.sampling_weights,
        )
        return trials if sampling is None else trials * invert_positive(sampling)

    @cached_property
    def _present_count(self) -> int:
        """The number of rows with nonzero `_trials`."""
        return int(np.count_nonzero(self._trials))

    @cached_property
    def _subsample_rows(self) -> NumericArray:
        """The indices of at most 1,000 evenly spaced present rows, for estimating a median."""
        return np.flatnonzero(self._trials)[:: self._present_count // 1000 + 1]

    @cached_property
    def _residuals(self) -> FloatArray:
        """Observed minus expected successes, with frequency and sampling weights."""
        response, (p, q) = self.design.response, np.exp(self._log_probabilities)
        return (response.successes * q - response.failures * p) * (self._trials > 0)

    @cached_property
    def _information_weights(self) -> FloatArray:
        """Each row's expected information about its linear predictor."""
        trials = self.design.response.compute_trials()
        return trials * np.exp(self._log_probabilities.sum(axis=0)) * self._slopes**2

    @cached_property
    def _projection(self) -> tuple[Any, FloatArray]:
        """The model's design matrix, and a generalized inverse of its expected information."""
        matrix, weights = self.design.x, self._information_weights
        x = matrix.to_sparse() if matrix.is_sparse else matrix.read(slice(None))
        weighted = scale_sparse_rows(x, weights) if matrix.is_sparse else x * weights[:, None]
        information = compute_cross_product(x, weighted).reshape((matrix.column_count,) * 2)
        scale = invert_positive(np.sqrt(information.diagonal()))
        scales = np.outer(scale, scale)
        return x, np.linalg.pinv(information * scales, hermitian=True) * scales

    @cached_property
    def _population_log_odds(self) -> FloatArray:
        """The model's log odds, which describe the population if there are sampling weights."""
        return np.where(self._trials > 0, np.subtract(*self._log_probabilities), 0)

    @cached_property
    def _log_weight_ratio(self) -> float:
        """The log ratio of a success's sampling weight to a failure's, as in case-control data.

        Newton's method finds the shift in log odds that reproduces the sample's success count.
        """
        response, log_ratio = self.design.response, 0.0
        if response.sampling_weights is None:
            return 0.0
        unweighted = response.successes * invert_positive(response.sampling_weights)
        success_count = unweighted[self._trials > 0].sum()
        for _ in range(_MAX_CALIBRATION_STEPS):
            p = expit(self._population_log_odds - log_ratio)
            step = ((self._trials * p).sum() - success_count) / (self._trials * p * (1 - p)).sum()
            log_ratio += float(np.clip(step, -1, 1))
            if abs(step) < 1e-9:
                break
        return log_ratio

    @cached_property
    def _log_odds(self) -> FloatArray:
        """The log odds of a success in the sample."""
        return self._population_log_odds - self._log_weight_ratio

    @cached_property
    def _probabilities(self) -> FloatArray:
        """The probability of a success in the sample."""
        return expit(self._log_odds)

    @cached_property
    def _variances(self) -> FloatArray:
        """The binomial variance of each row's successes in the sample."""
        return self._trials * self._probabilities * expit(-self._log_odds)

    @cached_property
    def _residual_increments(self) -> Any:
        """The change in a row's residual when one of its failures becomes a success."""
        response, ratio = self.design.response, math.exp(self._log_weight_ratio)
        if response.sampling_weights is None:
            return 1.0
        success_fractions = response.successes * invert_positive(response.compute_trials())
        p, q = np.exp(self._log_probabilities)
        return response.sampling_weights / ratio**success_fractions * (ratio * q + p)

    @cached_property
    def _dispersion(self) -> float:
        """The residual variance over the binomial variance. For 0/1 outcomes it is always 1."""
        response = self.design.response
        if response.event is not None:
            return 1.0
        sum_squares = (self._residuals**2 * invert_positive(response.compute_frequencies())).sum()
        return float(sum_squares / (self._residual_increments**2 * self._variances).sum())
