"""Pseudo-R² and other measures of fit. They count trials, so grouped and ungrouped data agree."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from jaxbin.array_types import FloatArray
from jaxbin.core.links import find_finite_predictors
from jaxbin.execution.sources.uncompiled import split_row_blocks
from jaxbin.execution.threads import map_parallel
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import compute_pearson_residuals, invert_positive
from jaxbin.postestimation.latent_variable import compute_error_moments


class FitSums(NamedTuple):
    """What the measures of fit depend on. For a batch, each has a last axis of members."""

    totals: Any  # The successes and the failures.
    pearson_chi2: Any
    moments: Any  # From `sum_moments`.
    eta_moments: Any  # From `sum_eta_moments`.
    loglik: Any
    null_loglik: Any
    deviance: Any
    nobs: Any
    parameter_count: Any
    error_variance: Any  # Of the latent variable's error.


def compute_fit_measures(model: Model, loglik: float, parameter_count: float) -> dict[str, float]:
    """Return the measures of fit by their public names, with NaN for those that are undefined."""
    response, solution = model.design.response, model.require_solution()
    event_rate = response.totals[0] / sum(response.totals)

    def sum_block(block: Model) -> tuple[float, FloatArray, FloatArray]:
        counts = block.design.response.counts
        trials = None if counts.successes.dtype == bool else counts.weights
        eta_moments = sum_eta_moments(block.get_predictor(), trials)
        return compute_pearson_chi2(block), _sum_model_moments(block, event_rate), eta_moments

    error_variance = compute_error_moments(model.link, tuple(solution.shapes))[1, 0]
    has_shapes = solution.estimated_mask[model.design.x.column_count :].all()
    deviance = np.maximum(2 * (response.compute_saturated_loglik() - loglik), 0)
    sums = FitSums(
        response.totals, *model.fold_blocks(sum_block), np.float64(loglik), model.null_loglik,
        deviance, response.nobs, parameter_count, error_variance if has_shapes else math.nan,
    )  # fmt: skip
    return combine_sums(sums, response.fractional, get_untestable_reason(model) is None)


@np.errstate(all="ignore")
def combine_sums(sums: FitSums, fractional: bool, is_testable: Any) -> dict[str, Any]:
    """Return the measures of fit by name. The p-values are NaN unless `is_testable`."""
    trials, df = sums.totals[0] + sums.totals[1], sums.nobs - sums.parameter_count
    loglik, null_loglik, nan_if_fractional = (
        sums.loglik,
        sums.null_loglik,
        np.nan if fractional else 1,
    )
    cox_snell = nan_if_fractional * -np.expm1(2 * (null_loglik - loglik) / trials)
    mean, square, infinite_share = sums.eta_moments / trials
    eta_variance, test_df = (
        np.maximum(square - mean**2, 0),
        np.where(is_testable & (df > 0), df, np.nan),
    )
    # Adding 0 × the variance gives NaN if the link's error has no finite variance.
    latent_r2 = np.where(
        infinite_share > 0,
        1 + 0 * sums.error_variance,
        eta_variance / (eta_variance + sums.error_variance),
    )
    return {
        "mcfadden": 1 - loglik / null_loglik,
        "mcfadden_adjusted": 1 - (loglik - sums.parameter_count) / null_loglik,
        "cox_snell": cox_snell,
        "nagelkerke": cox_snell / -np.expm1(2 * null_loglik / trials),
        "mckelvey_zavoina": nan_if_fractional * latent_r2,
        **_combine_moments(sums.moments / trials, sums.totals[0] / trials, fractional),
        "deviance": sums.deviance,
        "pearson_chi2": sums.pearson_chi2,
        "df_resid": df,
        "deviance_p_value": chdtrc(test_df, sums.deviance),
        "pearson_p_value": chdtrc(test_df, sums.pearson_chi2),
    }


def compute_mcfadden(model: Model) -> float:
    """Return McFadden's pseudo-R², which needs no pass over the rows."""
    with np.errstate(all="ignore"):
        return float(1 - model.solution.loglik / np.float64(model.null_loglik))


def get_untestable_reason(model: Model) -> str | None:
    """Return why the deviance and Pearson's statistic are not chi-square, or None if they are."""
    response = model.design.response
    if reason := model.design.sampling_design.quasi_likelihood_reason:
        return f"With {reason} the binomial likelihood is only a quasi-likelihood. Use link_test."
    if not response.is_grouped or sum(response.totals) <= response.nobs:
        return (
            "With one trial a row they have no known distribution. Use hosmer_lemeshow or "
            "link_test, or group the rows with jb.to_grouped."
        )
    return None


def compute_pearson_chi2(model: Model) -> float:
    """Return the sum of the squared Pearson residuals of a model whose rows are in memory."""
    response, (log_p, log_q) = model.design.response, model.get_fitted_values().log_probabilities

    def sum_block(rows: slice) -> float:
        counts = response.successes[rows], response.failures[rows]
        residuals = compute_pearson_residuals(*counts, log_p[rows], log_q[rows])
        return float(np.einsum("i,i", residuals, residuals))

    return sum(map_parallel(sum_block, split_row_blocks(log_p.size, 1)))


def sum_moments(counts: Any, p: FloatArray, event_rate: Any, fractional: bool) -> FloatArray:
    """Return the sums over trials of p, p², yp and y², with y and p centered at `event_rate`.

    The rows are the last axis of `counts` and `p`, and the four sums are the first axis of the
    result. The sum of y² is needed only for a `fractional` outcome, and is otherwise 0.
    """
    successes, event_rate = counts[0].astype(float), np.expand_dims(event_rate, -1)
    trials, p = successes + counts[1], p - event_rate
    p = p if trials.all() else np.where(trials > 0, p, 0)
    y, weighted_p = successes - event_rate * trials, trials * p
    p_sum = weighted_p.sum(axis=-1)
    y_square = _sum_products(y, y * invert_positive(trials)) if fractional else 0 * p_sum
    return np.array([p_sum, _sum_products(weighted_p, p), _sum_products(y, p), y_square])


def sum_eta_moments(eta: FloatArray, trials: Any) -> FloatArray:
    """Return the sums over any `trials` of eta and eta² where finite, and the other rows' count."""
    is_finite = find_finite_predictors(eta)
    eta = eta if is_finite.all() else np.where(is_finite, eta, 0)
    weighted_eta, omitted = (
        (eta, ~is_finite) if trials is None else (eta * trials, ~is_finite * trials)
    )
    return np.array(
        [
            weighted_eta.sum(axis=-1),
            _sum_products(weighted_eta, eta),
            np.count_nonzero(omitted, axis=-1),
        ]
    )


def compute_efron_r2(model: Model) -> float:
    """Return the proportion of the outcome's variance that the fitted values explain."""
    response = model.design.response
    event_rate = response.totals[0] / (trials := sum(response.totals))
    moments = _sum_model_moments(model, event_rate) / trials
    return float(_combine_moments(moments, event_rate, response.fractional)["efron"])


def _sum_model_moments(model: Model, event_rate: float) -> FloatArray:
    response, p = model.design.response, model.get_fitted_values().p

    def sum_block(rows: slice) -> FloatArray:
        counts = response.successes[rows], response.failures[rows]
        return sum_moments(counts, p[rows], event_rate, response.fractional)

    return np.sum(map_parallel(sum_block, split_row_blocks(p.size, 1)), axis=0)


@np.errstate(all="ignore")
def _combine_moments(means: FloatArray, event_rate: Any, fractional: bool) -> dict[str, Any]:
    """Return the measures that are functions of `means`, the `sum_moments` per trial, by name."""
    bias, p_square, covariance, y_square = means
    y_var = y_square if fractional else event_rate * (1 - event_rate)
    p_var, brier = np.maximum([p_square - bias**2, y_var - 2 * covariance + p_square], 0)
    return {
        "efron": 1 - brier / y_var,
        "squared_correlation": np.where(p_var > 1e-24, covariance**2 / (y_var * p_var), 0.0),
        "goldberger": p_var / ((event_rate + bias) * (1 - event_rate - bias)),
        "tjur": math.nan if fractional else covariance / y_var,
        "brier": brier,
    }


def _sum_products(a: FloatArray, b: FloatArray) -> Any:
    return np.einsum("...i,...i", a, b)  # einsum avoids BLAS, whose threads would busy-wait.
