"""Build the summaries of batch results: `Fits`, `Bootstrap` and `Study`."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray, NumericArray
from jaxbin.batch.bootstrap.task import Replicates
from jaxbin.batch.estimates import count_statuses
from jaxbin.batch.group_batch import GroupMembers
from jaxbin.batch.outcome_batch import OutcomeMembers
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.batch.study.cells import Cell
from jaxbin.data.variables.classification import format_level
from jaxbin.fitted.model import Model
from jaxbin.report.fit_summary import capitalize_first, format_title
from jaxbin.report.notes import describe_data, describe_penalties, describe_rows, describe_vcov
from jaxbin.report.page import Page
from jaxbin.report.text import format_count, format_fixed, format_number, format_tails, join_names
from jaxbin.solvers.solution import Status

_KEY_HEADERS = {"scenario": "Scenario", "fit": "Fit", "term": "Term"}
_MEASURE_HEADERS = {
    "truth": "Truth",
    "mean": "Mean",
    "bias": "Bias",
    "empirical_se": "Empirical SE",
    "model_se": "Model SE",
    "coverage": "Coverage",
    "rejection": "Rejection",
}


def format_status_counts(counts: Mapping[str, int]) -> str:
    """Format the nonzero `counts` by status, as in "98 converged, 2 separated"."""
    return ", ".join(f"{n:,} {status.replace('_', ' ')}" for status, n in counts.items() if n)


def build_batch_summary(solved: SolvedBatch, members: IndexArray, terms: tuple[str, ...]) -> Page:
    """Summarize the distribution of each coefficient in `terms` over these `members`."""
    source, options, estimates = solved.source, solved.options, solved.estimates.take(members)
    rows = [["", "Finite", "Minimum", "Median", "Maximum", "Median std. error"]]
    for term, coef, se in zip(terms, estimates.coef.T, estimates.se.T, strict=True):
        coef, se = coef[np.isfinite(coef)], se[np.isfinite(se)]
        quantiles = np.quantile(coef, [0, 0.5, 1]) if coef.size else [np.nan] * 3
        median_se = np.median(se) if se.size else np.nan
        rows.append([term, format_count(coef.size), *map(format_number, [*quantiles, median_se])])
    title = f"{capitalize_first(options.link.name)} regressions"
    subtitle = format_count(len(estimates.coef), "fit")
    if isinstance(source, GroupMembers):
        title = format_title(title, source.full_design.formula)
        subtitle += f" by {join_names(source.keys)}"
    elif isinstance(source, OutcomeMembers):
        title = format_title(title, source.full_design.formula)
    statuses = format_status_counts(count_statuses(estimates.status))
    notes = list(_describe_batch(solved._replace(estimates=estimates), terms))
    if (failed := np.flatnonzero(estimates.status > Status.SEPARATED.code)).size:
        reason = solved.describe_failure(members[failed[0]])
        notes.append(
            f"The member at position {failed[0]} has no fit. {reason} See .errors for all."
        )
    return Page(title, [f"{subtitle} on {options.devices.name}: {statuses}"], rows, notes=notes)


def build_bootstrap_summary(
    title: str,
    model: Model,
    replicates: Replicates,
    intervals: pd.DataFrame,
    nonfinite_counts: NumericArray,
    method: str,
    level: float,
) -> Page:
    """Summarize the bootstrap standard errors and confidence intervals.

    Args:
        title: The first line of the summary.
        model: The model that was fitted to the original data.
        replicates: The results of the refits.
        intervals: The result of `Bootstrap.interval(method, level)`.
        nonfinite_counts: The number of non-finite replicates of each term, shape (term_count,).
        method: The name of the interval method, in any case.
        level: The confidence level.
    """
    rows = [["", "Estimate", "Std. error", *format_tails(level)]]
    rows += ([term, *map(format_number, values)] for _, term, *values in intervals.itertuples())
    subtitle = format_title(f"{capitalize_first(model.link.name)} regression", model.design.formula)
    notes = _describe_bootstrap(replicates, intervals, nonfinite_counts, method.strip().lower())
    return Page(title, [subtitle], rows, notes=[*notes, *describe_data(model)])


def build_study_summary(table: pd.DataFrame, cells: list[Cell], subtitle: str) -> Page:
    """Summarize a Monte Carlo study from `table`, the result of `Study.summary()`.

    Constant key columns other than `n` are omitted. Each fit label in `cells` gets one note.
    """
    keys = [*cells[0].scenario.keys, "fit", "term"]
    keys = [key for key in keys if key in ("n", "term") or table[key].nunique(dropna=False) > 1]
    headers = {k: v for k, v in _MEASURE_HEADERS.items() if k != "mean" or table.truth.hasnans}
    rows = [[*(_KEY_HEADERS.get(key, key) for key in keys), *headers.values(), "Used"]]
    for record in table.to_dict("records"):
        labels = [_format_key(record[key]) for key in keys]
        measures = [format_fixed(record[measure], 3) for measure in headers]
        rows.append([*labels, *measures, format_count(record["used"])])
    notes = [
        "Coverage is of the 95% intervals that exist. Rejection is of zero at 5%, over all "
        "replicates. summary() has the Monte Carlo errors.",
        *map(_describe_study_cell, {cell.label: cell for cell in cells}.values()),
    ]
    if (table.separated + table.failed).any():
        notes.append(
            "A replicate is used where its estimate is finite, as a separated one's may not be."
        )
    return Page("Monte Carlo study", [subtitle], rows, notes=notes, label_column_count=len(keys))


def _format_key(value: object) -> str:
    return format_count(value) if type(value) is int else format_level(value)


def _describe_study_cell(cell: Cell) -> str:
    """Return the note on the link, penalty and standard errors of `cell`."""
    options = cell.options
    firth = {True: "Firth's penalty", "fallback": "Firth's penalty where separated"}
    penalty = firth.get(options.firth) or (options.ridge and f"a ridge of {options.ridge:g}")
    model = options.link.name + (f" with {penalty}" if penalty else "")
    model = f"{cell.model.formula.resolved.formula}, {model}" if cell.model else model
    sampling_design = cell.sampling_design
    vcov = describe_vcov(options.variance.resolve_defaults(sampling_design, options.firth is True))
    vcov = "clustered" if sampling_design.clusters else vcov
    profile = ", and intervals are by profile" * cell.uses_profile
    return f"{cell.label}: {model}. Standard errors are {vcov}{profile}."


def _describe_batch(solved: SolvedBatch, terms: tuple[str, ...]) -> Iterator[str]:
    """Yield the notes on a batch's penalties, standard errors, rows, separation and aliasing."""
    source, options, estimates = solved.source, solved.options, solved.estimates
    firth = options.firth is True
    sampling_design = source.batch.generate_data(np.arange(1), None).sampling_design
    yield from describe_penalties(firth, options.ridge)
    vcov = describe_vcov(options.variance.resolve_defaults(sampling_design, firth))
    yield f"Standard errors are {'clustered' if sampling_design.clusters else vcov}."
    if options.link.has_boundary and estimates.undefined_mask.any():
        yield (
            "A maximum at which some probabilities are 0 or 1 has no standard errors for the "
            "coefficients that those rows constrain."
        )
    if isinstance(source, GroupMembers | OutcomeMembers):
        yield from describe_rows(source.full_design)
    if separated_count := int((estimates.status == Status.SEPARATED.code).sum()):
        consequence = (
            "Firth's penalty was used there, with errors from the expected information"
            if options.firth
            else "Estimates that diverge are infinite or NaN, and the others are limits"
        )
        yield f"Separation in {format_count(separated_count, 'fit')}. {consequence}."
    nan_counts = np.isnan(estimates.coef[~np.isnan(estimates.loglik)]).sum(axis=0)
    if nan_counts.any():
        yield f"Aliased or undetermined (in so many fits): {_join_term_counts(terms, nan_counts)}."


def _describe_bootstrap(
    replicates: Replicates, intervals: pd.DataFrame, nonfinite_counts: NumericArray, method: str
) -> Iterator[str]:
    """Yield the notes on the interval `method` and on penalized or non-finite replicates."""
    yield "Standard errors are the replicates' standard deviations."
    yield f"Intervals are by the {method.replace('bca', 'BCa')} method."
    yield f"Replicates: {format_status_counts(count_statuses(replicates.status))}."
    if firth_count := int(replicates.firth.sum()):
        yield f"Firth's penalty was used in {format_count(firth_count, 'replicate')}."
    if (counts := nonfinite_counts * ~np.isnan(intervals.estimate.to_numpy())).any():
        suggest_firth = not firth_count and (replicates.status == Status.SEPARATED.code).any()
        remedy = " Fit with firth=True to keep separated replicates finite." * bool(suggest_firth)
        yield (
            f"Some replicates have no finite value of {_join_term_counts(intervals.term, counts)}. "
            f"They count against the tails of an interval, and leave no standard error.{remedy}"
        )


def _join_term_counts(terms: Iterable[str], counts: NumericArray) -> str:
    """Format the `terms` with nonzero `counts`, as in "age (3), dose (12)"."""
    return join_names(f"{term} ({n:,})" for term, n in zip(terms, counts, strict=True) if n)
