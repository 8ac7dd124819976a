"""Tail probabilities of a weighted sum of binomial counts, by the saddlepoint approximation."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, log_ndtr

from jaxbin.array_types import FloatArray

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-6  # On the saddlepoint equation's residual, in standard deviations.
_MIN_ROOT = 1e-3  # Closer to the mean the formula suffers cancellation, and the tail is 1/2.


class BinomialSum(NamedTuple):
    """The sum of `weights * (successes - trials * p)`, plus an independent zero-mean normal term.

    The arrays have shape (rows,), and `p` is `expit(log_odds)`.
    """

    weights: FloatArray
    log_odds: FloatArray
    p: FloatArray
    trials: FloatArray
    normal_variance: float

    def compute_log_p_value(self, distance: float) -> float:
        """Return log P(|sum| >= distance)."""
        negated = self._replace(weights=-self.weights)
        tails = [side._compute_log_tail(distance) for side in (self, negated)]
        return min(float(np.logaddexp.reduce(tails)), 0.0)

    def _compute_log_tail(self, distance: float) -> float:
        """Return log P(sum >= distance) by Barndorff-Nielsen's formula, within Chernoff's bound."""
        weights, log_odds, p, trials, normal_variance = self
        totals = weights * trials
        mean, squares = float(np.einsum("i,i", totals, p)), totals * weights
        # Solve K'(tilt) = distance for the cumulant generating function K, by a bracketed Newton
        # method. K'' is nearly free, so this is up to 1.6 times as fast as SciPy's `brentq`.
        tilt, low, high = 0.0, 0.0, math.inf
        tilt_increment = 3 / np.abs(weights).max(initial=1e-9)
        for iteration in range(_MAX_ITERATIONS + 1):
            p = expit(log_odds + tilt * weights) if tilt else p
            residual = float(np.einsum("i,i", totals, p)) - mean + normal_variance * tilt - distance
            curvature = float(np.einsum("i,i", squares, p - p * p)) + normal_variance
            if residual**2 <= _TOLERANCE**2 * curvature or iteration == _MAX_ITERATIONS:
                break
            low, high = (tilt, high) if residual < 0 else (low, tilt)
            limit = high if high < math.inf else 3 * tilt + tilt_increment
            proposal = tilt - residual / curvature if curvature > 0 else math.nan
            tilt = proposal if low < proposal < limit else (low + limit) / 2
        if (
            max(p.max(initial=0), self.p.max(initial=0)) < 0.999
        ):  # Several times as fast, and as accurate.
            log_ratios = np.log((1 - self.p) / (1 - p))
        else:
            log_ratios = log_expit(-log_odds) - log_expit(-log_odds - tilt * weights)
        cumulant = np.einsum("i,i", trials, log_ratios) - tilt * (mean - normal_variance * tilt / 2)
        exponent = max(tilt * distance - float(cumulant), 0.0)
        root, wald = math.sqrt(2 * exponent), tilt * math.sqrt(curvature)
        if root < _MIN_ROOT:
            return math.log(0.5)
        return min(float(log_ndtr(-root - math.log(wald / root) / root)) if wald else 0, -exponent)
