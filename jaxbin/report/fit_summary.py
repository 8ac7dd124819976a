"""Build the summary of one fitted model."""

import math
from collections.abc import Iterable, Mapping

import pandas as pd

from jaxbin.data.design import Design
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.report.page import Page
from jaxbin.report.text import format_count, format_number, format_p_value, format_tails
from jaxbin.solvers.solution import Solution


def build_summary(
    model: Model,
    covariance: Covariance,
    tidy: pd.DataFrame,
    level: float,
    title: str,
    notes: Iterable[str],
    measures: Mapping[str, float] | None = None,
    tests: Iterable[object] = (),
) -> Page:
    """Build the summary page of `model` around its coefficient table.

    Args:
        model: The fitted model.
        covariance: Its degrees of freedom determine whether the statistic is labeled z or t.
        tidy: The result of `fit.tidy(level)`.
        level: The confidence level of the intervals in `tidy`.
        title: The title, to which the formula is appended.
        notes: The notes at the end of the page.
        measures: An even number of fit statistics by label. None for a model without outcome data,
            whose page then has no description of the outcome.
        tests: Test results, each displayed by its `repr`.
    """
    subtitles = [_describe_outcome(model.design)] if measures else []
    symbol = "z" if covariance.df == math.inf else "t"
    rows = [["", "Estimate", "Std. error", symbol, f"P>|{symbol}|", *format_tails(level)]]
    for row, nan_reason in zip(tidy.itertuples(), get_nan_reasons(model.solution), strict=True):
        estimate, se = format_number(row.estimate) or nan_reason, format_number(row.std_error)
        statistic = "" if math.isnan(row.statistic) else f"{row.statistic:.2f}"
        limits = format_number(row.conf_low), format_number(row.conf_high)
        rows.append([row.term, estimate, se, statistic, format_p_value(row.p_value), *limits])
    title = format_title(title, model.design.formula)
    return Page(title, subtitles, rows, measures or {}, list(map(repr, tests)), list(notes))


def format_title(title: str, formula: str | None) -> str:
    """Append `formula`, if there is one, to `title`, with its whitespace collapsed."""
    return title + (f": {' '.join(formula.split())}" if formula else "")


def capitalize_first(text: str) -> str:
    """Uppercase the first character of `text`. Unlike `str.capitalize`, keep the others' case."""
    return text[:1].upper() + text[1:]


def get_nan_reasons(solution: Solution) -> list[str]:
    """Return, for each coefficient and shape parameter, the text that replaces a NaN estimate."""
    reasons = ["undetermined" if is_kept else "aliased" for is_kept in solution.kept_mask]
    return reasons + ["undetermined"] * solution.shapes.size


def _describe_outcome(design: Design) -> str:
    """Return the line that names the outcome of `design` and gives its mean or event count."""
    response = design.response
    successes, failures = response.totals
    mean = successes / (successes + failures)
    percentage, success_count = f"{100 * mean:.3g}%", format_count(successes)
    event = response.name + (f" = {response.event}" if response.event else "")
    if response.fractional:
        return f"Outcome: {response.name}, a fraction with mean {mean:.3g}"
    if response.sampling_weights is not None:
        return f"Event: {event}, with a weighted share of {percentage}"
    if response.event is None:
        trials = format_count(successes + failures, "trial")
        return f"Outcome: {response.name}, {success_count} of {trials} ({percentage})"
    observations = format_count(response.nobs, "observation")
    return f"Event: {event}, in {success_count} of {observations} ({percentage})"
