"""Performance measures of a simulation study, after Morris, White and Crowther (2019)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.batch.estimates import count_statuses
from jaxbin.batch.study.checkpoint import ReplicateResults
from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.validation import format_values
from jaxbin.errors import InputError
from jaxbin.inference.wald import compute_critical_value
from jaxbin.solvers.solution import Status

_MEASURES = ("mean", "bias", "empirical_se", "model_se", "rmse", "coverage", "rejection")
SUMMARY_COLUMNS = (
    *("term", "truth"),
    *(name + suffix for name in _MEASURES for suffix in ("", "_mcse")),
    *("used", "separated", "failed"),
)


def summarize_terms(
    terms: Sequence[str],
    truth: FloatArray,
    results: ReplicateResults,
    level: float,
    has_tests: bool,
    common_masks: Sequence[Mask] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the `SUMMARY_COLUMNS` of each of `terms`.

    Args:
        truth: The terms' true values, or NaN.
        level: The confidence level for coverage and rejection.
        has_tests: If false, the rejection rates are NaN.
        common_masks: For each term, the only replicates to use. By default, the measures use those
            with a finite estimate, and tests use all.
    """
    normal_critical, counts = compute_critical_value(level), count_statuses(results.status)
    status_counts = counts[Status.SEPARATED], counts[Status.NOT_CONVERGED] + counts[Status.INVALID]
    for j, (term, true_value) in enumerate(zip(terms, truth, strict=True)):
        used = np.isfinite(results.estimate[:, j]) if common_masks is None else common_masks[j]
        tested = np.ones(used.size, bool) if common_masks is None else used
        estimate, std_error = results.estimate[used, j], results.std_error[used, j]
        # The test statistics against the truth and zero, divided by the critical value.
        with np.errstate(all="ignore"):
            margins = results.std_error[:, j] * compute_critical_value(level, results.df)
            ratios = np.abs(results.estimate[:, j, None] - [true_value, 0]) / margins[:, None]
            if j < results.lr_statistics.shape[1]:
                statistics = results.lr_statistics[:, j]
                ratios = np.where(
                    np.isnan(statistics), ratios, np.sqrt(statistics) / normal_critical
                )
        ratios = ratios[tested]
        lacks_errors = used.any() and np.isnan(ratios[:, 1]).all()
        test_count = int(tested.sum()) if has_tests and not lacks_errors else 0
        measures = _compute_performance(estimate, std_error, true_value, ratios, test_count)
        values = term, true_value, *measures, used.sum(), *status_counts
        yield dict(zip(SUMMARY_COLUMNS, values, strict=True))


def parse_truth(truth: Any, names: tuple[str, ...], parameter_count: int) -> dict[str, float]:
    """Return the caller's `truth` as a mapping from names to true values.

    `truth` is None, a mapping or a vector. A vector covers either all `names`, or the first
    `parameter_count`. A mapping may have other keys, which `require_known_terms` rejects.
    """
    if truth is None:
        return {}
    try:
        if hasattr(truth, "keys"):
            return {normalize_term_name(k, names): float(v) for k, v in dict(truth).items()}
        keys = names if len(truth) > parameter_count else names[:parameter_count]
        return dict(zip(keys, map(float, truth), strict=True))
    except TypeError, ValueError:
        raise _build_truth_error(f"truth={truth!r}", names) from None


def require_known_terms(truth_names: Iterable[str], terms: tuple[str, ...]) -> None:
    """Raise `InputError` unless every one of `truth_names` is one of `terms`."""
    for name in truth_names:
        if name not in terms:
            raise _build_truth_error(f"truth names {name!r}, but it", terms)


def _build_truth_error(subject: str, terms: tuple[str, ...]) -> InputError:
    return InputError(
        f"{subject} must give a number for each term, or map some of them to numbers. "
        f"The terms are {format_values(terms)}."
    )


def _compute_performance(
    estimates: FloatArray,
    std_errors: FloatArray,
    truth: float,
    test_ratios: FloatArray,
    test_count: int,
) -> list[float]:
    """Return each of the `_MEASURES` of one term, followed by its Monte Carlo standard error.

    Args:
        estimates: The estimates of the replicates that have one, shape (used_count,).
        std_errors: Their standard errors, shape (used_count,).
        truth: The term's true value.
        test_ratios: Absolute test statistics divided by their critical values, shape
            (replicates, 2). Column 0 tests `truth`, and column 1 tests zero. Coverage ignores NaN.
        test_count: The denominator of the rejection rate, which is NaN if this is 0.
    """
    used_count = np.float64(estimates.size)

    # Each of these returns a measure and its Monte Carlo standard error.
    def estimate_mean(values: FloatArray) -> tuple[float, float]:
        mean = values.sum() / (count := np.float64(values.size))
        return mean, np.sqrt(((values - mean) ** 2).sum() / (count - 1) / count)

    def estimate_root_mean_square(values: FloatArray) -> tuple[float, float]:
        mean_square, mcse = estimate_mean(values**2)
        return np.sqrt(mean_square), mcse / (2 * np.sqrt(mean_square))

    def estimate_rate(events: Mask, total: int) -> tuple[float, float]:
        rate = events.sum() / np.float64(total) if total else np.nan
        return rate, np.sqrt(rate * (1 - rate) / np.float64(total))

    with np.errstate(all="ignore"):
        empirical_se = estimate_mean(estimates)[1] * np.sqrt(used_count)
        interval_count = int(np.count_nonzero(~np.isnan(test_ratios[:, 0])))
        measures = {
            "mean": estimate_mean(estimates),
            "bias": estimate_mean(estimates - truth),
            "empirical_se": (empirical_se, empirical_se / np.sqrt(2 * (used_count - 1))),
            "model_se": estimate_root_mean_square(std_errors[~np.isnan(std_errors)]),
            "rmse": estimate_root_mean_square(estimates - truth),
            "coverage": estimate_rate(test_ratios[:, 0] <= 1, interval_count),
            "rejection": estimate_rate(test_ratios[:, 1] > 1, test_count),
        }
    return [*measures[name] for name in _MEASURES]
