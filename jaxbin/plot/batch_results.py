"""Plot the results of many fits: bootstraps, Monte Carlo studies and scans."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from jaxbin.array_types import FloatArray
from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.options import parse_count
from jaxbin.data.validation import parse_choice
from jaxbin.data.variables.term_structure import build_unknown_name_error
from jaxbin.errors import InputError
from jaxbin.inference.wald import compute_critical_value
from jaxbin.plot.canvas import Canvas, Legend, downsample_points
from jaxbin.report.labels import drop_intercept
from jaxbin.report.text import format_count, format_percent
lazy from jaxbin.results.bootstrap import Bootstrap
lazy from jaxbin.results.study import Study


def distribution(
    bootstrap: Bootstrap,
    term: str | None = None,
    method: str = "percentile",
    *,
    level: float = 0.95,
    bins: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of a term's bootstrap replicates, with its estimate and interval.

    Args:
        bootstrap: The result of `fit.bootstrap`. `boot.plot` supplies it.
        term: The term to plot. By default, the first after the intercept.
        method: The interval method: `"percentile"`, `"basic"`, `"normal"` or `"bca"`.
        level: The confidence level of the interval.
        bins: The number of bins. By default, the square root of the replicate count, from 5 to 80.
        ax: The axes to draw on. By default, those of a new figure.
    """
    term = _select_terms(term, bootstrap.terms)[0]
    index = bootstrap.terms.index(term)
    row, values = bootstrap.interval(method, level).iloc[index], bootstrap.values[:, index]
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise InputError(f"No replicate has a finite value of {term!r}. Fit with firth=True.")
    # Drop extreme outliers, typical of a ratio, which would compress the others into one bin.
    low, q1, q3, high = np.quantile(finite, [0.01, 0.25, 0.75, 0.99])
    inliers = finite[(finite >= low - 3 * (q3 - q1)) & (finite <= high + 3 * (q3 - q1))]
    bins = int(np.clip(inliers.size**0.5, 5, 80)) if bins is None else parse_count("bins", bins)
    canvas = Canvas(ax)
    canvas.ax.hist(inliers, bins, histtype="stepfilled", alpha=0.6)
    canvas.ax.set_xlim(canvas.ax.get_xlim())
    if math.isfinite(row.estimate):
        canvas.ax.axvline(row.estimate, color=canvas.text_color, label="Estimate")
    name = f"{format_percent(level)} {method.strip().lower().replace('bca', 'BCa')} interval"
    for i, limit in enumerate(filter(math.isfinite, (row.conf_low, row.conf_high))):
        canvas.draw_guide(limit, vertical=True, name=None if i else name)
    omitted = {"not finite": values.size - finite.size}
    omitted["beyond the axis"] = finite.size - inliers.size
    notes = [f"{n:,} {reason}" for reason, n in omitted.items() if n]
    return canvas.add_labels(term, "Replicates", format_count(values.size, "replicate"), *notes)


def mean(
    study: Study,
    term: str | list[str] | None = None,
    x: str | None = None,
    *,
    common: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean of an estimate or a measure against a design factor, for each fit.

    Args:
        study: The result of `jb.study`. `study.plot` supplies it.
        term: One or more terms. By default, all but the intercept.
        x: The design factor on the x axis. By default, `n` or the first that varies.
        common: Whether to use only the replicates in which every fit has a finite estimate.
        ax: The axes to draw on. By default, those of a new figure.
    """
    return _plot_measure(study.summary(common=common), term, x, "mean", "Mean", None, ax)


def bias(
    study: Study,
    term: str | list[str] | None = None,
    x: str | None = None,
    *,
    common: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the bias against a design factor, for each fit and scenario.

    Args:
        study: The result of `jb.study`. `study.plot` supplies it.
        term: One or more terms. By default, all but the intercept.
        x: The design factor on the x axis. By default, `n` or the first that varies.
        common: Whether to use only the replicates in which every fit has a finite estimate.
        ax: The axes to draw on. By default, those of a new figure.
    """
    return _plot_measure(study.summary(common=common), term, x, "bias", "Bias", 0, ax)


def rmse(
    study: Study,
    term: str | list[str] | None = None,
    x: str | None = None,
    *,
    common: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the root mean squared error against a design factor, for each fit and scenario.

    Args:
        study: The result of `jb.study`. `study.plot` supplies it.
        term: One or more terms. By default, all but the intercept.
        x: The design factor on the x axis. By default, `n` or the first that varies.
        common: Whether to use only the replicates in which every fit has a finite estimate.
        ax: The axes to draw on. By default, those of a new figure.
    """
    table = study.summary(common=common)
    return _plot_measure(table, term, x, "rmse", "Root mean squared error", 0, ax)


def coverage(
    study: Study,
    term: str | list[str] | None = None,
    x: str | None = None,
    *,
    level: float = 0.95,
    common: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the proportion of intervals that contain the true value against a design factor.

    Args:
        study: The result of `jb.study`. `study.plot` supplies it.
        term: One or more terms. By default, all but the intercept.
        x: The design factor on the x axis. By default, `n` or the first that varies.
        level: The nominal confidence level, which a reference line marks.
        common: Whether to use only the replicates in which every fit has a finite estimate.
        ax: The axes to draw on. By default, those of a new figure.
    """
    table = study.summary(level, common=common)
    y_label = f"Coverage of {format_percent(level)} intervals"
    return _plot_measure(table, term, x, "coverage", y_label, level, ax)


def power(
    study: Study,
    term: str | list[str] | None = None,
    x: str | None = None,
    *,
    level: float = 0.95,
    common: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the proportion of tests that reject a zero coefficient against a design factor.

    Args:
        study: The result of `jb.study`. `study.plot` supplies it.
        term: One or more terms. By default, all but the intercept.
        x: The design factor on the x axis. By default, `n` or the first that varies.
        level: The tests have the significance level `1 - level`, which a reference line marks.
        common: Whether to use only the replicates in which every fit has a finite estimate.
        ax: The axes to draw on. By default, those of a new figure.
    """
    table, alpha = study.summary(level, common=common), 1 - level
    return _plot_measure(
        table, term, x, "rejection", f"Power at {format_percent(alpha)}", alpha, ax
    )


def scan(
    table: pd.DataFrame,
    kind: Literal["manhattan", "qq"] = "manhattan",
    *,
    level: float = 0.95,
    named: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """Plot the p-values of `jb.scan` as a Manhattan plot or a Q-Q plot.

    Args:
        table: The result of `jb.scan`.
        kind: `"manhattan"` plots the p-values in the order of the candidates. `"qq"` plots them
            against their expected quantiles under the null hypothesis.
        level: A reference line marks the Bonferroni threshold for the significance level
            `1 - level`.
        named: The maximum number of significant candidates to label, smallest p-value first.
        ax: The axes to draw on. By default, those of a new figure.
    """
    if not {"term", "log10_p_value"} <= set(getattr(table, "columns", ())):
        raise InputError("table needs the columns term and log10_p_value. Pass a jb.scan result.")
    compute_critical_value(level)  # Validates `level`.
    is_qq = parse_choice("kind", kind, ("manhattan", "qq")) == "qq"
    named = parse_count("named", named, 0)
    y = -table.log10_p_value.to_numpy(float)
    if not (test_count := int(np.count_nonzero(~np.isnan(y)))):
        raise InputError("No candidate has a p-value. See the table's status column.")
    x, order = np.arange(y.size, dtype=float), np.argsort(-y)[:test_count]
    if is_qq:
        x[order] = -np.log10((np.arange(test_count) + 0.5) / test_count)
    if "status" in table.columns:  # As in q_value, a separated candidate counts as a test.
        test_count += int(np.count_nonzero(np.isnan(y) & (table.status == "separated")))
    threshold, is_drawn = -math.log10((1 - level) / test_count), downsample_points(x, y)
    canvas = Canvas(ax)
    significant = order[: np.count_nonzero(y > threshold)]
    labeled = significant[:named]
    is_drawn[labeled] = True
    for mask, size in ((is_drawn & (y <= threshold), 3), (is_drawn & (y > threshold), 4.5)):
        style: Any = {"markeredgewidth": 0, "rasterized": bool(mask.sum() > 5000)}
        canvas.draw_points(x[mask], y[mask], markersize=size, **style)
    _annotate_points(canvas, x[labeled], y[labeled], table.term.iloc[labeled])
    canvas.draw_guide(threshold)
    if is_qq:
        diagonal = [0, x[order[0]]]
        canvas.ax.plot(diagonal, diagonal, **canvas.guide_style | {"linestyle": "-"})
    alpha = format_percent(1 - level)
    notes = [f"{significant.size:,} of {test_count:,} beyond Bonferroni's {alpha} line"]
    notes.append(f"{y.size - test_count:,} not tested" * (test_count < y.size))
    return canvas.add_labels("Expected −log₁₀ p" if is_qq else "Candidate", "−log₁₀ p", *notes)


def _annotate_points(canvas: Canvas, x: FloatArray, y: FloatArray, names: Iterable[object]) -> None:
    """Label the points with `names`, skipping a label that would overlap an earlier one."""
    (left, right), (bottom, top) = canvas.ax.get_xlim(), canvas.ax.get_ylim()
    style: Any = {"textcoords": "offset points", "size": "small", "va": "center"}
    occupied: list[tuple[float, float]] = []  # In axes coordinates, from 0 to 1.
    for i, name in enumerate(map(canvas.escape_text, names)):
        axes_x, axes_y = (x[i] - left) / (right - left), (y[i] - bottom) / (top - bottom)
        if all(abs(axes_x - u) > 0.2 or abs(axes_y - v) > 0.035 for u, v in occupied):
            occupied.append((axes_x, axes_y))
            offset, alignment = (5, "left") if axes_x < 0.8 else (-5, "right")
            canvas.ax.annotate(name, (x[i], y[i]), (offset, 0), ha=alignment, **style)


def _select_terms(requested: Any, terms: tuple[str, ...]) -> list[str]:
    """Validate one or more `requested` names against `terms`. None selects all slopes."""
    if requested is None:
        return drop_intercept(terms)
    requested = [requested] if np.ndim(requested) == 0 else list(requested) or [None]
    names = [normalize_term_name(name, terms) for name in requested]
    for name in names:
        if name not in terms:
            raise build_unknown_name_error("term", name, list(terms))
    return names


def draw_power_curve(
    curve: pd.DataFrame, size: int, target: float, y_label: str, ax: Axes | None
) -> Axes:
    """Plot `SampleSize.curve`, with lines at the sample `size` and the `target` power."""
    canvas = Canvas(ax)
    canvas.draw_errorbars(curve.n, _add_margins(curve, "power"), None, join=True)
    canvas.draw_guide(target)
    canvas.draw_guide(size, vertical=True)
    return canvas.add_labels("Sample size", y_label, f"n = {size:,}", "95% Monte Carlo intervals")


def _add_margins(rows: pd.DataFrame, measure: str) -> FloatArray:
    """Return the column `measure` and its 95% Monte Carlo limits, of shape (3, rows)."""
    margins = np.outer([0, -1, 1], compute_critical_value(0.95) * rows[f"{measure}_mcse"])
    margins[0] = 0  # A NaN Monte Carlo error must not hide the point itself.
    return rows[measure].to_numpy() + margins


def _select_factor(table: pd.DataFrame, factors: list[str], x: Any) -> str:
    """Validate the factor `x`. The default is `n`, unless it is constant and another varies."""
    if x is not None and x not in factors:
        raise build_unknown_name_error("design factor", x, factors)
    candidates = sorted(factors, key=lambda name: (name == "scenario", name != "n"))
    varying = (name for name in candidates if name != "scenario" and table[name].nunique() > 1)
    return str(x or next(varying, candidates[0] if factors else "fit"))


def _plot_measure(
    table: pd.DataFrame,
    term: Any,
    x: Any,
    measure: str,
    y_label: str,
    reference: float | None,
    ax: Axes | None,
) -> Axes:
    """Plot the column `measure` of a study's summary against `x`, with a line at `reference`."""
    terms = _select_terms(term, tuple(dict.fromkeys(table.term)))
    factors = table.columns[: table.columns.get_loc("fit")].tolist()
    table, x = table[table.term.isin(terms)], _select_factor(table, factors, x)
    if table[measure].isna().all():
        raise InputError(
            f"The study has no {measure} of these terms. See its summary; it may need truth=."
        )
    is_numeric = table[x].dtype.kind in "iuf"
    codes, levels = pd.factorize(table[x], use_na_sentinel=False)
    table = table.assign(_position=table[x] if is_numeric else codes)
    table = table.sort_values("_position", kind="stable")
    # A factor that `x` determines, as in a grid that is not crossed, does not split the series.
    others = [f for f in factors if table.groupby("_position")[f].nunique(dropna=False).max() > 1]
    names = [name for name in ("fit", "term", *others) if name != x]
    series = [rows for _, rows in table.groupby(names, sort=False, dropna=False)]
    keys = pd.concat([rows[:1] for rows in series])
    # The legend names a scenario by its true value if that identifies it for every fit and term.
    if "scenario" in names:
        truth_counts = keys.groupby(["fit", "term"]).truth.transform("nunique")
        if truth_counts.eq(keys.scenario.nunique()).all():
            names[names.index("scenario")] = "truth"
    legend, canvas = Legend.from_keys(keys[names], {}), Canvas(ax)
    for rows, name in zip(series, legend.names, strict=True):
        canvas.draw_errorbars(rows["_position"], _add_margins(rows, measure), name, join=True)
    if reference is not None:
        canvas.draw_guide(reference)
    if not is_numeric:
        canvas.set_categories(list(levels))
    elif x == "n":
        sizes = table.n.unique()
        canvas.ax.set_xscale("log")
        canvas.ax.set_xticks(
            ticks := sizes[:: sizes.size // 12 + 1], list(map(format_count, ticks))
        )
        canvas.ax.set_xticks([], minor=True)
    has_exclusions = (table.separated + table.failed).any() and table.used.nunique() > 1
    notes = ["95% Monte Carlo intervals", "finite estimates only" * bool(has_exclusions)]
    y_label += f" for {terms[0]}" * (len(terms) == 1)
    x_label = "Sample size" if x == "n" else x
    return canvas.add_labels(x_label, y_label, *notes, legend_title=legend.title)
