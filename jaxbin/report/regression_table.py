"""Build the regression table of `jb.table`, with one column per model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.variables.term_structure import Factor, build_unknown_name_error
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.report.fit_statistics import build_statistic_rows
from jaxbin.report.fit_summary import get_nan_reasons
from jaxbin.report.grid import Cell, Grid, Row
from jaxbin.report.labels import (
    Labels,
    NamedFits,
    label_effects,
    label_factor_column,
    label_outcomes,
    label_terms,
)
from jaxbin.report.text import format_fixed, format_percent, join_names
lazy from jaxbin.results.regression import Regression

RATIO_NAMES = {"logit": "odds ratios", "log": "risk ratios", "cloglog": "hazard ratios"}
_DEFAULT_STARS = (0.05, 0.01, 0.001)
_MAX_DECIMALS = 7


class _Entry(NamedTuple):
    """One formatted estimate of one model."""

    label: str
    term: str  # The formula term, or the variable name for a factor.
    aliases: set[str]  # The names by which `keep` and `drop` select this entry.
    estimate: Cell
    uncertainty: Cell  # The standard error or the confidence interval.


# One model's entries, keyed by coefficient name, or by (term, contrast) for marginal effects.
type _Column = dict[Any, _Entry]
_EMPTY_ENTRY = _Entry("", "", set(), Cell(), Cell())


@dataclass(frozen=True)
class ModelComparison:
    """The models of a regression table and the validated options of `jb.table`."""

    models: NamedFits
    is_wide: bool
    labels: Labels | None
    exponentiate: list[bool]
    effects: bool
    intervals: bool
    level: float
    stars: Sequence[float]
    digits: int | None
    reference: bool
    extra_rows: list[Row]

    def build_grid(
        self, keep: Any, drop: Any, statistics: Any, notes: list[str] | None, caption: str | None
    ) -> Grid:
        """Build the format-independent table. The arguments are those of `jb.table`."""
        fits = [fit for _, fit in self.models]
        columns = list(map(self._build_column, fits, self.exponentiate, strict=True))
        row_labels, body = _select_rows(columns, keep, drop), []
        for key, label in row_labels.items():
            body += self._build_rows(label, [column.get(key, _EMPTY_ENTRY) for column in columns])
        footer = [
            *map(
                self._widen_row,
                [
                    *self._build_group_rows(),
                    *self.extra_rows,
                    *build_statistic_rows(fits, statistics),
                ],
            )
        ]
        notes = list(self._build_notes(columns, row_labels)) if notes is None else notes
        return Grid(self._build_header(), [rows for rows in (body, footer) if rows], notes, caption)

    @property
    def _model_names(self) -> list[str]:
        return [name or f"({i})" for i, (name, _) in enumerate(self.models, start=1)]

    def _build_group_rows(self) -> Iterator[Row]:
        """Yield a row for each factor that any model absorbs, conditions on or treats as random."""
        columns = [
            {} if fit._model.solution.failure else fit._collect_group_rows()
            for _, fit in self.models
        ]
        for template, name in dict.fromkeys(key for column in columns for key in column):
            label = template.format((self.labels or {}).get(name, name))
            yield [Cell(label), *(Cell(column.get((template, name), "")) for column in columns)]

    def _build_column(self, fit: Regression, exponentiate: bool) -> _Column:
        """Format the coefficients or marginal effects of `fit`. A failed fit has no entries."""
        model, structure = fit._model, fit._model.design.encoder.term_structure
        column: _Column = {}
        has_no_effects = self.effects and not structure.factors_by_variable
        if model.solution.failure is not None or has_no_effects:
            return column
        if self.effects:
            table = fit.effects(level=self.level)
            labels = label_effects(model, table, self.labels or {})
            for row, label in zip(table.itertuples(), labels, strict=True):
                cells = self._format_estimate(row, "undetermined", False)
                column[row.term, row.contrast] = _Entry(label, row.term, {row.term}, *cells)
            return column
        aliases, terms = [{term} for term in fit.terms], list(fit.terms)
        factor_variables = {f.name: f.variables[0] for f in structure.factors if f.levels}
        for name, indices in (*structure.columns_by_variable.items(), *structure.terms.items()):
            for j in indices:
                aliases[j].add(name)
                terms[j] = factor_variables.get(name, name)
        labels, nan_reasons = label_terms(model, self.labels), get_nan_reasons(model.solution)
        baselines = _find_baselines(model) if self.reference else {}
        for j, row in enumerate(fit.tidy(self.level, exponentiate=exponentiate).itertuples()):
            cells = self._format_estimate(row, nan_reasons[j], exponentiate)
            if j in baselines:
                factor, key = baselines[j]
                label = (
                    key if self.labels is None else label_factor_column(factor, key, self.labels)
                )
                names = aliases[j] - {row.term} | {key}
                column[key] = _Entry(label, terms[j], names, Cell("ref."), Cell())
            column[row.term] = _Entry(labels[j], terms[j], aliases[j], *cells)
        return column

    def _collect_notes(self, fit: Regression, row_labels: dict[Any, str]) -> list[str]:
        """Return the notes of `fit`, which name its coefficients as the table's rows do."""
        model = fit._model
        if self.effects:
            return fit._collect_notes()
        terms = tuple(row_labels.get(term, "") for term in model.design.terms)
        relabeled = model.replace_design(replace(model.design, terms=terms))
        return replace(fit, _model=relabeled)._collect_notes()

    def _format_estimate(self, row: Any, nan_reason: str, exponentiate: bool) -> tuple[Cell, Cell]:
        """Return the estimate cell and the uncertainty cell for one `row` of a tidy table."""
        if math.isnan(row.estimate):
            return Cell(nan_reason), Cell()
        if math.isinf(row.estimate) and math.isfinite(row.std_error):
            return Cell("overflow"), Cell()
        se = row.std_error * (row.estimate if exponentiate else 1)  # The delta method.
        scale = se if se > 0 else row.estimate
        decimals = _choose_decimals(scale) if self.digits is None else self.digits
        values = row.estimate, se, row.conf_low, row.conf_high
        estimate, se, low, high = (_format_value(value, decimals) for value in values)
        stars = "*" * sum(row.p_value < threshold for threshold in self.stars)
        uncertainty = Cell(f"[{low}, {high}]" if self.intervals else f"({se})", is_numeric=True)
        return Cell(estimate, stars, True), Cell() if math.isnan(row.std_error) else uncertainty

    def _build_rows(self, label: str, entries: list[_Entry]) -> list[Row]:
        """Return the rows of one term: the estimates, with uncertainties beside or below them."""
        if self.is_wide:
            return [[Cell(label), *(cell for e in entries for cell in (e.estimate, e.uncertainty))]]
        estimates = [Cell(label), *(entry.estimate for entry in entries)]
        uncertainties = [Cell(), *(entry.uncertainty for entry in entries)]
        return [estimates, uncertainties] if any(c.text for c in uncertainties) else [estimates]

    def _widen_row(self, row: Row, filler: str = "") -> Row:
        """In the wide layout, insert `filler` into each model's uncertainty column."""
        return [row[0], *(*(cell, Cell(filler)) for cell in row[1:])] if self.is_wide else row

    def _build_header(self) -> list[Row]:
        """Return the row of model names, and rows of model types and outcomes where informative."""
        names, model_types = self._model_names, [fit._display_name for _, fit in self.models]
        outcomes = label_outcomes([fit._model for _, fit in self.models], self.labels or {})
        rows = [names]
        if any(t.lower() not in name.lower() for t, name in zip(model_types, names, strict=True)):
            rows.append(model_types)
        if outcomes_differ := len(set(outcomes)) > 1:
            rows.append(outcomes)
        *upper_rows, last_row = ([Cell(), *map(Cell, row)] for row in rows)
        last_row[0] = Cell() if outcomes_differ else Cell(f"Outcome: {outcomes[0]}")
        uncertainty = f"{format_percent(self.level)} interval" if self.intervals else "Std. error"
        return [*map(self._widen_row, upper_rows), self._widen_row(last_row, uncertainty)]

    def _describe_omitted(self, column: _Column, row_labels: dict[Any, str]) -> list[str]:
        """Name the terms of `column` that are not in `get_row_labels`.

        Without this note, models with different control variables would look identical.
        """
        terms = dict.fromkeys(entry.term for key, entry in column.items() if key not in row_labels)
        omitted = [(self.labels or {}).get(term, term) for term in terms if term != "Intercept"]
        return [f"Not shown: {join_names(omitted)}."] if omitted else []

    def _build_notes(self, columns: list[_Column], row_labels: dict[Any, str]) -> Iterator[str]:
        """Yield each distinct note once, prefixed by its models' names unless it applies to all."""
        quantity = "Average marginal effects on the probability" if self.effects else "Estimates"
        if self.intervals:
            yield f"{quantity}, with {format_percent(self.level)} Wald intervals in brackets."
        else:
            yield f"{quantity}, with standard errors in parentheses."
        names_by_note: dict[str, tuple[str, ...]] = {}
        for i, (name, (_, fit)) in enumerate(zip(self._model_names, self.models, strict=True)):
            notes = [self._describe_ratios(fit)] if self.exponentiate[i] else []
            notes += self._describe_omitted(columns[i], row_labels)
            for note in [*notes, *self._collect_notes(fit, row_labels)]:
                names_by_note[note] = (*names_by_note.get(note, ()), name)
        for names in dict.fromkeys(names_by_note.values()):
            text = " ".join(note for note in names_by_note if names_by_note[note] == names)
            yield text if len(names) == len(self.models) else f"{', '.join(names)}: {text}"
        if self.stars:
            yield ", ".join(f"{'*' * n} p < {p:g}" for n, p in enumerate(self.stars, start=1)) + "."

    def _describe_ratios(self, fit: Regression) -> str:
        """Return the note that names the exponentiated coefficients of `fit`."""
        suffix = "" if self.intervals else ", with errors by the delta method"
        return f"Estimates are {RATIO_NAMES.get(fit.link.name, 'exponentiated')}{suffix}."


def parse_stars(stars: Any) -> list[float]:
    """Validate the `stars` option and return its p-value thresholds in descending order."""
    if stars is None or isinstance(stars, bool):
        return list(_DEFAULT_STARS) if stars else []
    if not all(isinstance(p, Real) and 0 < float(p) < 1 for p in np.ravel(stars)):
        raise InputError(f"stars={stars!r} must be True, False or p-values, such as (0.1, 0.05).")
    return sorted({float(p) for p in np.ravel(stars)}, reverse=True)


def parse_exponentiate(exponentiate: Any, models: NamedFits) -> list[bool]:
    """Validate the `exponentiate` option and return one flag per model.

    A scalar True applies only to the `models` whose exponentiated coefficients are ratios.
    """
    if np.ndim(exponentiate) == 0:
        flags = [bool(exponentiate) and fit.link.name in RATIO_NAMES for _, fit in models]
        if not exponentiate or any(flags):
            return flags
        raise InputError(
            "Only logit, log and cloglog have odds, risk or hazard ratios. Use effects=True for "
            "these models, or pass exponentiate as a list with one True or False per model."
        )
    if len(exponentiate) != len(models):
        raise InputError(f"exponentiate needs one True or False for each of {len(models)} models.")
    return list(map(bool, exponentiate))


def parse_rows(rows: Any, model_count: int) -> list[Row]:
    """Validate the `rows` option and return each row's label and one cell per model."""
    if not isinstance(rows := {} if rows is None else rows, Mapping):
        raise InputError(
            "rows must map each label to its values, as in {'Controls': ['No', 'Yes']}."
        )

    def format_cell(value: Any) -> Cell:
        if isinstance(value, bool | np.bool_):
            return Cell("Yes" if value else "No")
        if pd.isna(value):
            return Cell()
        if not isinstance(value, Real):
            return Cell(str(value))
        decimals = 0 if isinstance(value, Integral) else _choose_decimals(float(value))
        return Cell(_format_value(float(value), decimals), is_numeric=True)

    parsed: list[Row] = []
    for label, values in rows.items():
        values = [values] * model_count if values is None or np.isscalar(values) else list(values)
        if len(values) != model_count:
            raise InputError(
                f"rows has {len(values)} values for {label!r}. Give one, or one for each of the "
                f"{model_count} models."
            )
        parsed.append([Cell(str(label)), *map(format_cell, values)])
    return parsed


def _find_baselines(model: Model) -> dict[int, tuple[Factor, str]]:
    """Map the first column of each treatment-coded main effect to its factor and omitted level."""
    structure, baselines = model.design.encoder.term_structure, {}
    for factor in structure.factors:
        indices = structure.terms.get(factor.name, [])
        omitted = {f"{factor.name}[T.{level}]" for level in factor.levels}
        omitted -= {model.terms[j] for j in indices}
        if indices and len(omitted) == 1:
            baselines[indices[0]] = factor, omitted.pop()
    return baselines


def _select_rows(columns: list[_Column], keep: Any, drop: Any) -> dict[Any, str]:
    """Map each displayed row's key to its label, in the order of `keep` or of first appearance."""
    entries: _Column = {}
    for column in columns:
        entries |= {key: entry for key, entry in column.items() if key not in entries}
    known_names = set().union(*(entry.aliases for entry in entries.values()))

    def find_keys(names: Any) -> Iterator[Any]:
        for name in [names] if isinstance(names, str) else names:
            if (name := normalize_term_name(name, known_names)) not in known_names:
                raise build_unknown_name_error("term", name, sorted(known_names))
            yield from (key for key, entry in entries.items() if name in entry.aliases)

    dropped_keys = set(find_keys(() if drop is None else drop))
    kept_keys = entries if keep is None else find_keys(keep)
    return {key: entries[key].label for key in kept_keys if key not in dropped_keys}


def _choose_decimals(scale: float) -> int | None:
    """Return 3, or enough decimals for two significant digits of a `scale` below 1e-3.

    None selects scientific notation, where more than `_MAX_DECIMALS` would be needed.
    """
    if not 0 < abs(scale) < 1e-3:
        return 3
    decimals = 1 - math.floor(math.log10(abs(scale)))
    return decimals if decimals <= _MAX_DECIMALS else None


def _format_value(value: float, decimals: int | None) -> str:
    """Format `value` with `decimals` places; use scientific notation for None or from 1e7."""
    is_large = abs(value) >= 1e7
    return f"{value:.2e}" if decimals is None or is_large else format_fixed(value, decimals)
