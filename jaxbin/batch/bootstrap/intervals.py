"""Compute covariances and confidence intervals from the values of bootstrap replicates."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.batch.bootstrap.resampling import ResamplingScheme
from jaxbin.execution.link_evaluation import compute_link_gradients, compute_log_probabilities
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import invert_positive
from jaxbin.inference.wald import compute_critical_value

METHODS = ("percentile", "basic", "normal", "bca")
_TIE_TOLERANCE = 1e-6  # Relative to the median distance between a replicate and the estimate.


def compute_covariance(values: FloatArray) -> FloatArray:
    """Return the covariance of the columns of `values`; NaN for any with a non-finite entry."""
    if len(values) < 2:
        return np.full((values.shape[1],) * 2, np.nan)
    values = np.where(np.isfinite(values), values, np.nan)
    return np.atleast_2d(np.cov(values, rowvar=False))


def compute_interval(
    method: str,
    estimate: FloatArray,
    values: FloatArray,
    level: float,
    get_acceleration: Callable[[], FloatArray],
    is_bayesian: bool,
    df: float,
) -> FloatArray:
    """Return the lower and upper confidence limits, shape (2, statistics).

    Args:
        method: One of `METHODS`.
        estimate: The statistics of the original data, shape (statistics,).
        values: Those of the replicates, shape (replicates, statistics). They may be NaN or ±inf.
        level: The confidence level.
        get_acceleration: Returns `compute_acceleration` of the statistics. Only "bca" calls it.
        is_bayesian: Whether the replicates have Dirichlet weights.
        df: The degrees of freedom of the critical value. Only "normal" uses them.
    """
    critical_value = compute_critical_value(level, df if method == "normal" else np.inf)
    z = np.broadcast_to(critical_value * np.array([[-1.0], [1.0]]), (2, len(estimate)))
    if method == "normal":
        return estimate + z * np.sqrt(compute_covariance(values).diagonal())
    if method == "bca":
        # With discrete data many replicates equal the estimate up to rounding. A tie counts half.
        differences = estimate - values
        scale = np.median(np.nan_to_num(np.abs(differences), posinf=0), axis=0)
        sign_sums = np.sign(differences).sum(0, where=np.abs(differences) > _TIE_TOLERANCE * scale)
        bias, acceleration = ndtri(0.5 + sign_sums / (2 * len(values))), get_acceleration()
        if is_bayesian:  # Dirichlet weights are twice as skewed, which supplies the acceleration.
            bias, acceleration = bias - acceleration / 2, 0 * acceleration
        adjusted = bias + (bias + z) / np.maximum(1 - acceleration * (bias + z), 0)
        z = np.where(np.isfinite(estimate + bias), adjusted, np.nan)
    # A NaN replicate counts as -inf for the lower limit and as +inf for the upper limit.
    filled = (np.where(np.isnan(values), fill, values) for fill in (-np.inf, np.inf))
    limits = np.array(list(map(_compute_quantiles, filled, ndtr(z), strict=True)))
    limits[:, np.isnan(values).all(axis=0)] = np.nan
    if method == "basic":
        return np.where(np.isfinite(estimate), 2 * estimate - limits[::-1], np.nan)
    return limits


def _compute_quantiles(values: FloatArray, levels: FloatArray) -> FloatArray:
    """Return the quantile of each column of `values` at its entry of `levels`, which may be NaN.

    This interpolates linearly like `np.quantile`, which would give NaN next to an infinite value.
    """
    ordered, columns = np.sort(values, axis=0), np.arange(levels.size)
    position = np.nan_to_num(levels) * (len(ordered) - 1)
    low, high = ordered[np.array([np.floor(position), np.ceil(position)], int), columns]
    interpolated = (1 - position % 1) * low + position % 1 * high
    return np.where(np.isnan(levels), np.nan, np.where(low == high, low, interpolated))


def compute_acceleration(
    model: Model, scheme: ResamplingScheme, jacobian: FloatArray
) -> FloatArray:
    """Return each statistic's BCa acceleration: a sixth of the skewness of its influence function.

    This is the limit of the jackknife estimate, and needs no refit.

    Args:
        model: The original fit.
        scheme: Determines the units whose influence is measured.
        jacobian: The statistics' gradients in the parameters, shape (statistics, parameters).
    """
    design, link, shapes = model.design, model.link, model.solution.shapes
    eta, column_count, response = model.get_predictor(), len(design.terms), design.response
    is_finite = np.isfinite(eta)
    eta = np.where(is_finite, eta, 0)
    scores = compute_link_gradients(link, eta, shapes) * is_finite
    if scheme.kind == "parametric":
        trials = response.compute_trials()
        if response.sampling_weights is not None:
            trials, scores = (
                trials * invert_positive(response.sampling_weights),
                scores * response.sampling_weights,
            )
        expected_counts = trials * np.exp(compute_log_probabilities(link, eta, shapes))
    else:
        successes, failures = (
            response.compute_observation_counts() if scheme.clusters is None else response.counts
        )
        unit_counts, strata = scheme.compute_bins(design)
        stratum_sizes = np.bincount(strata, unit_counts).clip(1e-300)

    def compute_for_direction(direction: FloatArray) -> float:
        coef, auxiliary = np.split(direction, [column_count])
        # The influence of one success and of one failure in each row, shape (2, rows).
        influence: NumericArray = scores[:, 0] * (design.x @ coef) + auxiliary @ scores[:, 1:]
        if scheme.kind == "parametric":
            return compute_scaled_skewness(influence, expected_counts)
        influence = influence[0] * successes + influence[1] * failures
        if scheme.clusters is not None:
            influence = np.bincount(scheme.clusters, influence)
        means = np.bincount(strata, unit_counts * influence) / stratum_sizes
        return compute_scaled_skewness(influence - means[strata], unit_counts)

    return np.array(list(map(compute_for_direction, jacobian @ model.solution.inverse)))


def compute_scaled_skewness(values: FloatArray, weights: FloatArray | float) -> float:
    """Return Σ w v³ / (6 (Σ w v²)^1.5) for centered `values` v, or zero if they are all zero."""
    squares = weights * values**2
    return float((squares * values).sum() / (6 * squares.sum() ** 1.5)) if squares.any() else 0.0
