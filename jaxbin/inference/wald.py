"""z and t tests, Wald tests and intervals, from estimates and their covariance.

`df` is a number or an array of degrees of freedom, and is infinite for the normal distribution.
"""

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import betaln, chdtrc, fdtrc, log_ndtr, ndtr, ndtri, stdtr, stdtrit

from jaxbin.array_types import FloatArray
from jaxbin.errors import InputError
from jaxbin.inference.sandwich import invert_active


def compute_critical_value(level: float, df: Any = math.inf) -> Any:
    """Return the two-sided critical value of z or t at confidence `level`, shaped like `df`."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level={level!r} is not between 0 and 1. For 95%, pass level=0.95.")
    if _is_normal(df):
        return float(-ndtri((1 - level) / 2))
    unique_df, indices = np.unique(df, return_inverse=True)  # The quantile function is slow.
    return -stdtrit(unique_df, (1 - level) / 2)[indices]


def compute_log_p_values(abs_statistics: FloatArray, df: Any = math.inf) -> FloatArray:
    """Return two-sided log p-values, which do not underflow, for absolute z or t statistics."""
    log_tails = log_ndtr(-abs_statistics)
    if not _is_normal(df):
        with np.errstate(all="ignore"):
            tails, ratios = stdtr(df, -abs_statistics), abs_statistics**2 / df
            asymptote = (1 - df) / 2 * np.log1p(ratios) - np.log(abs_statistics * np.sqrt(df))
            t_log_tails = np.where(tails > 1e-300, np.log(tails), asymptote - betaln(df / 2, 0.5))
            log_tails = np.where(np.isinf(df) | np.isinf(abs_statistics), log_tails, t_log_tails)
    return np.asarray(np.minimum(math.log(2) + log_tails, 0))


def compute_chi2_or_f_p_values(statistics: Any, df: Any, denominator_df: Any = math.inf) -> Any:
    """Return the p-values of chi-square `statistics` with `df` degrees of freedom.

    Where `denominator_df` is finite, `statistics / df` is tested against F(df, denominator_df).
    """
    chi2_tails = chdtrc(df, statistics)
    if _is_normal(denominator_df):
        return chi2_tails
    f_tails = fdtrc(df, denominator_df, statistics / df)
    return np.where(np.isinf(denominator_df), chi2_tails, f_tails)


def _is_normal(df: Any) -> bool:
    """Return whether every `df` is infinite, so that the t distribution is the normal one."""
    return df == math.inf if isinstance(df, float) else bool(np.isinf(df).all())


def parse_probabilities(name: str, argument: Any) -> FloatArray:
    """Validate the parameter `name`, a number or sequence in (0, 1), and return a 1-D array."""
    values = list(argument) if np.ndim(argument) else [argument]
    if not values or not all(isinstance(p, Real) and 0 < float(p) < 1 for p in values):
        raise InputError(f"{name}={argument!r} must lie strictly between 0 and 1, as 0.5 does.")
    return np.array(values, float)


def build_wald_columns(
    estimates: FloatArray, errors: FloatArray, level: float, df: Any
) -> dict[str, FloatArray]:
    """Return the columns of a coefficient table, from `estimates` and their standard `errors`."""
    with np.errstate(all="ignore"):
        statistic, margin = estimates / errors, compute_critical_value(level, df) * errors
        tails = ndtr(-np.abs(statistic)) if _is_normal(df) else stdtr(df, -np.abs(statistic))
        return {
            "estimate": estimates.copy(),
            "std_error": errors.copy(),
            "statistic": statistic,
            "p_value": 2 * tails,
            "conf_low": estimates - margin,
            "conf_high": estimates + margin,
        }


def exponentiate_columns(columns: dict[str, FloatArray]) -> dict[str, FloatArray]:
    """Exponentiate the estimate and its limits. The other `columns` stay on the link scale."""
    with np.errstate(over="ignore"):
        return columns | {n: np.exp(columns[n]) for n in ("estimate", "conf_low", "conf_high")}


def compute_wilson_limits(proportions: FloatArray, trials: FloatArray, level: float) -> FloatArray:
    """Return Wilson's score intervals, with the lower and upper limits along a new first axis."""
    z2_per_trial = compute_critical_value(level) ** 2 / trials
    margins = np.sqrt(z2_per_trial * proportions * (1 - proportions) + z2_per_trial**2 / 4)
    return (proportions + z2_per_trial / 2 + np.array([-margins, margins])) / (1 + z2_per_trial)


def compute_wald_statistics(deviations: FloatArray, covariances: FloatArray) -> FloatArray:
    """Compute the Wald statistic of each batch member.

    Args:
        deviations: The estimates minus their null values, of shape (members, restrictions).
        covariances: Their covariances, of shape (members, restrictions, restrictions).

    Returns:
        Shape (members,). NaN where a deviation is not finite or the covariance is singular.
    """
    inverses = invert_active(covariances, np.ones(deviations.shape, bool))
    deviations = np.where(np.isfinite(deviations), deviations, np.nan)
    statistics = np.einsum("mi,mij,mj->m", deviations, inverses, deviations)
    return np.where(statistics >= 0, statistics, np.nan)
