"""Plot coefficients and marginal effects with their confidence intervals."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.variables.term_structure import build_unknown_name_error
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.plot.canvas import Canvas, Legend, compute_dodges, name_fits
from jaxbin.plot.curves import Others, draw_curves
from jaxbin.plot.series import SeriesGrid, concat_keys, describe_settings, format_outcome_suffix
from jaxbin.postestimation import probability_curves
from jaxbin.postestimation.effects.margin_tables import build_margin_table
from jaxbin.postestimation.effects.requests import EffectsRequest
from jaxbin.report.labels import drop_intercept, label_effects, label_terms, parse_labels
from jaxbin.report.regression_table import RATIO_NAMES
from jaxbin.report.text import format_percent

_VALUE_COLUMNS = ["estimate", "conf_low", "conf_high"]
_MAX_LABELED_ROWS = 60
_MAX_RATIO = 1e50  # On a log axis, values above this or below its reciprocal count as infinite.


def coefficients(
    fits: Any,
    terms: str | list[str] | None = None,
    *,
    exponentiate: bool = False,
    interval: Literal["wald", "profile"] = "wald",
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each coefficient with its confidence interval.

    An infinite coefficient is drawn as an arrow at the edge of the axes. More than 60 coefficients
    are sorted by estimate and not labeled.

    Args:
        fits: One model, a list of models, or a dict from names to models.
        terms: Formula terms or coefficient names. By default, all but the intercept.
        exponentiate: Whether to plot exponentiated coefficients, such as odds ratios, on a log
            scale.
        interval: `"wald"` for Wald intervals or `"profile"` for profile-likelihood intervals.
        level: The confidence level of the intervals.
        labels: Maps the names of terms and variables to display text.
        ax: The axes to draw on. By default, those of a new figure.
    """
    named_fits = name_fits(fits)
    results = named_fits.values()
    labels = None if labels is None else parse_labels(labels, results)
    names_by_fit = [{*f.terms, *f._model.design.encoder.term_structure.terms} for f in results]
    known_names = set().union(*names_by_fit)
    terms = [terms] if isinstance(terms, str) else terms or []
    terms = [normalize_term_name(term, known_names) for term in terms]
    for term in set(terms) - known_names:
        raise build_unknown_name_error("term", term, sorted(known_names))
    tables = []
    for fit, names in zip(results, names_by_fit, strict=True):
        if selected := [t for t in terms if t in names] if terms else drop_intercept(fit.terms):
            table = fit.tidy(level, interval, exponentiate=exponentiate, terms=selected)
        else:
            table = fit.tidy()[:0]
        term_labels = dict(zip(fit.terms, label_terms(fit._model, labels), strict=True))
        tables.append(table.assign(label=table.term.map(term_labels)).set_index("term"))
    ratio_name, *other_names = {RATIO_NAMES.get(fit.link.name) for fit in results}
    ratio_name = ratio_name if ratio_name and not other_names else "exponentiated coefficients"
    x_label = ratio_name.capitalize().removesuffix("s") if exponentiate else "Coefficient"
    legend = Legend.from_keys(pd.DataFrame({"": list(named_fits)}), {})
    notes = [f"{format_percent(level)} intervals"]
    return _draw_forest(tables, legend, x_label, notes, ax, log_scale=exponentiate)


def effects(
    fits: Any,
    variables: str | list[str] | None = None,
    at: Any = None,
    by: Any = None,
    *,
    per_sd: bool = False,
    across: str | None = None,
    others: Others | None = None,
    values: Any = None,
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot marginal effects on the probability with their confidence intervals.

    Args:
        fits: One model, a list of models, or a dict from names to models.
        variables: The variables whose effects are plotted. By default, `across` if it is given,
            and otherwise all variables of the model.
        at: Values of variables, as in `Fit.effects`. Each combination is a series.
        by: Column names, or a label for each row. Each subgroup is a series.
        per_sd: Whether to multiply each slope by its variable's standard deviation, which makes
            the slopes comparable.
        across: A variable for the x axis, along which the effects are drawn as curves.
        others: Fixes the variables that `at` does not name at their `"mean"` or `"median"`. By
            default, the effects are averaged over their observed values.
        values: The two limits of the range of `across`, or the points to evaluate. By default,
            the range of the data.
        level: The confidence level of the intervals.
        labels: Maps the names of variables and of the outcome to display text.
        ax: The axes to draw on. By default, those of a new figure.
    """
    named_fits = name_fits(fits)
    labels = parse_labels(labels, named_fits.values())
    models = [fit._response_model for fit in named_fits.values()]
    models = models if across is None else [model.materialize_rows() for model in models]
    if across is None and values is not None:
        raise InputError("values gives the range of across, which is None. Set across, or use at=.")
    points: list[Any] = [None]
    if across is not None:
        x_variable = probability_curves.select_axis_variable(models[0], across)
        points = probability_curves.build_axis_points(models, across, values, 60)
        variables = across if variables is None else variables
    grids, tables = [SeriesGrid.from_model(m, at, others, by, across, points) for m in models], []
    for fit, grid in zip(named_fits.values(), grids, strict=True):
        model, settings, series_count = grid.model, grid.settings, len(grid.keys)
        request = EffectsRequest(variables, settings)
        table = build_margin_table(
            model, fit._response_covariance, request, by, level, subsample=bool(across)
        )
        table = _scale_by_sd(model.materialize_rows(), table) if per_sd else table
        table["label"] = label_effects(model, table, labels)
        # The rows are ordered by (effect, `at` combination, point, subgroup).
        at_count = len(settings.grid) // len(points)
        indices = np.arange(len(table)).reshape(-1, at_count, len(points), series_count // at_count)
        for series_indices in indices.transpose(1, 3, 0, 2).reshape(series_count, -1):
            tables.append(table.iloc[series_indices].set_index(["term", "contrast"]))
    notes = [f"{format_percent(level)} intervals", describe_settings(grids, by, across, labels)]
    notes.append("slopes are per SD" * per_sd)
    keys = concat_keys(named_fits, grids)
    if across is None:
        x_label = "Effect on the probability" + format_outcome_suffix(models, labels)
        return _draw_forest(tables, Legend.from_keys(keys, labels), x_label, notes, ax)

    curves = [*t[_VALUE_COLUMNS].to_numpy().reshape(-1, len(points), 3).mT for t in tables]
    effect_names = [*table.label.iloc[:: len(points)] for table in tables]
    keys = keys.iloc[np.repeat(np.arange(len(tables)), [len(t) // len(points) for t in tables])]
    legend = Legend.from_keys(keys.assign(**{"effect of": effect_names}), labels)
    canvas = Canvas(ax)
    draw_curves(canvas, x_variable, points, curves, legend.names)
    canvas.draw_guide(0)
    y_label = f"Effect{f' of {effect_names[0]}' * (len(set(effect_names)) == 1)} on the probability"
    return canvas.add_labels(labels.get(across, across), y_label, *notes, legend_title=legend.title)


def _scale_by_sd(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Multiply each continuous variable's slopes in `table` by its standard deviation."""
    data, variances = model.evaluation_data, {}
    for name in set(table.term[table.contrast == "dY/dX"]):
        if data.variables[name].kind == "continuous":
            groups, values = data.groups.drop_missing(data.covariates.get_value(name))
            variances[name] = groups.compute_variance(values)[0]
    scales = np.sqrt([variances.get(name, 1) for name in table.term])
    return table.assign(**{column: table[column] * scales for column in _VALUE_COLUMNS})


def _draw_forest(
    tables: list[pd.DataFrame],
    legend: Legend,
    x_label: str,
    notes: list[str],
    ax: Axes | None,
    log_scale: bool = False,
) -> Axes:
    """Draw a forest plot with one series per table. Rows with equal index share a y position."""
    rows = pd.concat(tables).pipe(lambda table: table[~table.index.duplicated()])
    if is_dense := len(rows) > _MAX_LABELED_ROWS:
        rows = rows.sort_values("estimate", ascending=False)
    height = 1.3 + len(rows) * (0.2 + 0.1 * len(tables))
    canvas = Canvas(ax, None if is_dense else min(height, 14))
    ax, series = canvas.ax, []
    if log_scale:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
    canvas.draw_guide(float(log_scale), vertical=True)
    for table, name, dodge in zip(tables, legend.names, compute_dodges(len(tables)), strict=True):
        x, y = table[_VALUE_COLUMNS].to_numpy(float).T, rows.index.get_indexer(table.index) + dodge
        if log_scale:
            x = np.select([x < 1 / _MAX_RATIO, x > _MAX_RATIO], [-np.inf, np.inf], x)
        finite_x = np.where(np.isfinite(x), x, np.nan)
        color = canvas.draw_points(finite_x[0], y, name, markersize=2 if is_dense else 5, zorder=3)
        ax.update_datalim(np.c_[finite_x[1:].ravel(), np.tile(y, 2)])
        series.append((x, y, color))
    # Fix the axis limits from the finite values, so that infinite intervals can be clipped to them.
    ax.autoscale_view()
    ax.set(xlim=ax.get_xlim(), ylim=(len(rows) - 0.5, -0.5))
    for (estimates, *limits), y, color in series:
        ax.hlines(y, *np.clip(limits, *ax.get_xlim()), color=color, alpha=0.3 if is_dense else 1)
        style: Any = {"color": color, "transform": ax.get_yaxis_transform()}
        for infinity, edge, marker in ((-np.inf, 0.015, "<"), (np.inf, 0.985, ">")):
            if (positions := y[estimates == infinity]).size:
                ax.plot(np.full(positions.size, edge), positions, marker, **style)
        for position in y[np.isnan(estimates) & (not is_dense)]:
            ax.text(0.02, position, "not estimated", size="small", va="center", **style)
    if log_scale:
        _set_log_ticks(ax)
    tick_labels = [] if is_dense else list(map(canvas.escape_text, rows.label))
    ax.set_yticks(range(len(tick_labels)), tick_labels)
    ax.tick_params(axis="y", length=0)
    if any(np.isinf(x[0]).any() for x, _, _ in series):
        notes = [*notes, "arrows mark infinite or vast estimates"]
    y_label = f"{len(rows):,} estimates, in order" * is_dense
    return canvas.add_labels(x_label, y_label, *notes, legend_title=legend.title)


def _set_log_ticks(ax: Axes) -> None:
    """Set the major ticks of a logarithmic x axis, more densely the narrower its range is."""
    low, high = ax.get_xlim()
    log_locator = ticker.LogLocator(subs=(1, 2, 5) if high / low < 2000 else (1,))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(7) if high / low < 8 else log_locator)
    ax.xaxis.set_minor_locator(ticker.NullLocator())
