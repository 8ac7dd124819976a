"""Residuals, leverage and Cook's distance, as R defines them.

With frequency weights, each value describes a single observation of its row.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import betainc, ndtri, ndtri_exp, xlogy

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.data.options import Options
from jaxbin.data.validation import parse_choice
from jaxbin.execution.design_matrix import to_castable
from jaxbin.execution.random_draws import resolve_seed
from jaxbin.execution.sources.uncompiled import split_row_blocks
from jaxbin.execution.threads import map_parallel
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import compute_leverages, compute_pearson_residuals
from jaxbin.inference.covariance import build_inverses
from jaxbin.postestimation.classification import require_counts

RESIDUAL_KINDS = ("deviance", "pearson", "response", "quantile")


def compute_residuals(model: Model, kind: Any, seed: Any = None) -> FloatArray:
    """Return the residual of each row used, or NaN for a row with no trials or zero weight.

    Args:
        kind: One of `RESIDUAL_KINDS`.
        seed: The seed of the randomized quantile residuals.
    """
    kind, response = parse_choice("kind", kind, RESIDUAL_KINDS), model.design.response
    model.require_solution()
    uses_weights = kind in ("deviance", "pearson")
    successes, failures = (
        response.compute_observation_counts() if uses_weights else response.compute_raw_counts()
    )
    if kind == "response":
        with np.errstate(invalid="ignore"):
            observed = successes if successes.dtype == bool else successes / (successes + failures)
            return observed - model.get_fitted_values().p
    log_p, log_q = model.get_fitted_values().log_probabilities
    values = np.empty(log_p.size)
    if kind == "quantile":
        require_counts(model, "quantile residuals")
        np.random.default_rng(resolve_seed(seed)).random(out=values)
    kernel = compute_pearson_residuals if kind == "pearson" else _compute_deviance_residuals

    def fill_block(rows: slice) -> None:
        block, out = (successes[rows], failures[rows], log_p[rows], log_q[rows]), values[rows]
        out[:] = _compute_quantile_residuals(*block, out) if kind == "quantile" else kernel(*block)
        if successes.dtype != bool:
            out[successes[rows] + failures[rows] == 0] = np.nan

    map_parallel(fill_block, split_row_blocks(log_p.size, 1))
    return values


def compute_binned_residuals(
    model: Model, data: EvaluationData, x: FloatArray, bin_codes: IndexArray, bin_count: int
) -> FloatArray:
    """Average the response residuals within bins.

    Args:
        data: The rows to include.
        x: The plotted variable, with a value for each row of `data`.
        bin_codes: Each row's bin, in `range(bin_count)`.

    Returns:
        The mean of `x`, the mean of y - p, and the standard error of the latter, with shape
        (3, nonempty bins). The error is binomial, but empirical for a linear model or a
        quasi-likelihood, which do not assume the binomial variance.
    """
    response, p = model.design.response, data.select_values(model.get_fitted_values().p)
    trials = data.select_values(response.compute_trials())
    errors = data.select_values(response.successes) - trials * p
    if not model.link.has_likelihood or model.design.sampling_design.quasi_likelihood_reason:
        variances = errors**2 / data.select_values(response.compute_frequencies())
    else:
        variances = trials * p * (1 - p)
    sum_by_bin = partial(np.bincount, bin_codes, minlength=bin_count)
    totals, x_sums, error_sums, variances = map(sum_by_bin, (trials, trials * x, errors, variances))
    sums = np.array([x_sums, error_sums, np.sqrt(variances)], np.float64)[:, totals > 0]
    return np.divide(sums, totals[totals > 0], out=sums)


def compute_influence(
    model: Model, options: Options, dispersion: float, param_count: float
) -> FloatArray:
    """Return leverage, Cook's distance and the standardized Pearson residual, as (3, rows).

    All three are NaN for a separated row, whose leverage depends on the path to the limit.
    """
    pearson = compute_residuals(model, "pearson")
    inverse = build_inverses(model, options)["expected"]
    leverage = model.build_in_memory_sums(basis=model.solution.root).map(compute_leverages, inverse)
    leverage[np.isnan(pearson) | np.isinf(model.get_predictor())] = np.nan
    complement = np.where(leverage < 1 - 1e-9, 1 - leverage, np.nan)
    standardized = pearson / np.sqrt(complement * dispersion)
    cooks_distance = standardized**2 * leverage / (complement * param_count)
    return np.stack([leverage, cooks_distance, standardized])


def _compute_deviance_residuals(successes: Any, failures: Any, log_p: Any, log_q: Any) -> Any:
    if successes.dtype == bool:
        # fmin selects the log-probability of the observed outcome several times faster than where.
        y = to_castable(successes).astype(float)
        return np.sqrt(-2 * np.fmin(log_p * y, log_q * (1 - y))) * (2 * y - 1)
    trials, outcomes = successes + failures, ((successes, log_p), (failures, log_q))
    loss = sum(xlogy(n, n / trials) - n * np.where(n > 0, log, 0) for n, log in outcomes)
    return np.copysign(np.sqrt(2 * np.maximum(loss, 0)), successes - trials * np.exp(log_p))


def _compute_quantile_residuals(
    successes: Any, failures: Any, log_p: FloatArray, log_q: FloatArray, uniforms: FloatArray
) -> FloatArray:
    """Return Dunn and Smyth's residuals: normal scores of points in the outcomes' CDF steps."""
    if (successes + failures <= 1).all():
        log_tail = np.where(successes, log_p + np.log1p(-uniforms), log_q + np.log(uniforms))
        return np.where(successes, -1.0, 1.0) * ndtri_exp(log_tail)

    def compute_tail(k: FloatArray, n_minus_k: FloatArray, p: FloatArray, u: FloatArray) -> Any:
        """Return P(Y > k) + u * P(Y = k), for Y ~ Binomial(n, p)."""
        strict_tail = np.where(n_minus_k > 0, betainc(k + 1, n_minus_k, p), 0)
        return strict_tail * (1 - u) + np.where(k > 0, betainc(k, n_minus_k + 1, p), 1) * u

    upper_tail = compute_tail(successes, failures, np.exp(log_p), 1 - uniforms)
    lower_tail = compute_tail(failures, successes, np.exp(log_q), uniforms)
    return np.where(lower_tail < upper_tail, ndtri(lower_tail), -ndtri(upper_tail))
