"""Plot predicted probability curves over the observed outcomes."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.core.links import LINEAR
from jaxbin.data.variables.classification import Variable
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.plot.canvas import Canvas, Legend, compute_dodges, downsample_points, name_fits
from jaxbin.plot.series import SeriesGrid, concat_keys, describe_settings, format_outcome_suffix
from jaxbin.postestimation import probability_curves
from jaxbin.report.labels import has_outcomes, parse_labels
from jaxbin.report.text import format_percent

type Others = Literal["mean", "median", "observed"]


def probability(
    fits: Any,
    x: str | None = None,
    by: Any = None,
    *,
    at: Any = None,
    others: Others = "observed",
    values: Any = None,
    log_x: bool | None = None,
    observed: bool = True,
    bands: bool = True,
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predicted probability against a variable, over the observed proportions.

    Args:
        fits: One model, a list of models, or a dict from names to models.
        x: The variable on the x axis. By default, the first continuous variable.
        by: Column names, or a label for each row. Each subgroup has a curve, computed from its
            own rows.
        at: Values of other variables, as in `Fit.effects`. Each combination has a curve.
        others: `"observed"` averages the curve over the remaining variables. `"mean"` and
            `"median"` fix them at that statistic.
        values: The two limits of the x axis, or the points to evaluate. By default, the range of
            the data.
        log_x: Whether the x axis is logarithmic. By default it is if the model has only log(x).
        observed: Whether to draw the data: the observed proportions, binned if `x` has many
            distinct values, and a rug of the 0/1 outcomes.
        bands: Whether to draw confidence bands, or error bars for a discrete `x`.
        level: The confidence level of the bands.
        labels: Maps the names of variables and of the outcome to display text.
        ax: The axes to draw on. By default, those of a new figure.
    """
    named_fits = name_fits(fits)
    labels = parse_labels(labels, named_fits.values())
    models = [fit._response_model.materialize_rows() for fit in named_fits.values()]
    variable = probability_curves.select_axis_variable(models[0], x)
    log_x = probability_curves.is_logarithmic(models[0], variable.name) if log_x is None else log_x
    points = probability_curves.build_axis_points(models, variable.name, values, 75, log_x)
    grids = [SeriesGrid.from_model(m, at, others, by, variable.name, points) for m in models]
    legend, curves = Legend.from_keys(concat_keys(named_fits, grids), labels), list[FloatArray]()
    for fit, grid in zip(named_fits.values(), grids, strict=True):
        model, covariance, settings = grid.model, fit._response_covariance, grid.settings
        estimates = probability_curves.compute_curves(model, covariance, settings, by, level)
        # The axes are (estimate and limits, `at` combination, point, subgroup).
        estimates = estimates.reshape(3, len(settings.grid) // len(points), len(points), -1)
        curves += [*estimates.transpose(1, 3, 0, 2).reshape(len(grid.keys), 3, len(points))]
    if all(np.isnan(curve).all() for curve in curves):
        raise InputError(
            f"The data do not determine the probability when only {variable.name!r} varies. See "
            "the summary for aliased or separated terms."
        )

    canvas = Canvas(ax)
    if log_x and not probability_curves.is_discrete(variable):
        canvas.ax.set_xscale("log")
    colors = draw_curves(canvas, variable, points, curves, legend.names, bands)
    if any(model.link == LINEAR for model in models):
        _shade_outside_unit_interval(canvas, np.array(curves))
    elif not probability_curves.is_discrete(variable) and np.nanmax(curves) > 0.3:
        canvas.ax.set_ylim(-0.04, 1.04)
    datasets = _find_datasets(list(named_fits.values()), grids, colors) if observed else []
    for model, group_colors in datasets:
        data, _ = model.evaluation_data.group_by(model.design, by)
        if data.groups.group_count == len(datasets) == 1 < len(curves):
            group_colors = [canvas.text_color]  # All of the curves share these observations.
        _draw_data(canvas, model, data, variable, points, group_colors, len(datasets) == 1)
    has_bands = bool(bands and np.isfinite(np.array(curves)[:, 1]).any())
    notes = [
        f"{format_percent(level)} intervals" * has_bands,
        describe_settings(grids, by, variable.name, labels),
        "rings are raw proportions" * bool(datasets),
    ]
    x_label = labels.get(variable.name, variable.name)
    y_label = "Mean" if models[0].design.response.fractional else "Probability"
    y_label += format_outcome_suffix(models, labels)
    return canvas.add_labels(x_label, y_label, *notes, legend_title=legend.title)


def draw_curves(
    canvas: Canvas,
    variable: Variable,
    points: list[Any],
    curves: list[FloatArray],
    names: list[str | None],
    bands: bool = True,
) -> list[Any]:
    """Draw `curves` as lines, or as dodged points for a discrete `variable`.

    Args:
        canvas: The canvas to draw on.
        variable: The variable on the x axis.
        points: The values of `variable` at which the curves were evaluated.
        curves: For each series, the estimates, lower and upper limits, shape (3, len(points)).
        names: The legend entry of each series.
        bands: Whether to draw the limits.

    Returns:
        The color of each series.
    """
    if not probability_curves.is_discrete(variable):
        return [canvas.draw_band(points, *pair, bands) for pair in zip(curves, names, strict=True)]
    positions = np.arange(len(points)) + compute_dodges(len(curves))[:, None]
    curves = curves if bands else [curve[[0, 0, 0]] for curve in curves]
    colors = list(map(canvas.draw_errorbars, positions, curves, names, strict=True))
    canvas.set_categories(points)
    return colors


def _find_datasets(
    fits: list[Any], grids: list[SeriesGrid], colors: list[Any]
) -> list[tuple[Model, list[Any]]]:
    """Return the first model of each distinct set of outcomes, with the colors of its series."""
    datasets: dict[Any, tuple[Model, list[Any]]] = {}
    for fit, grid in zip(fits, grids, strict=True):
        model_colors, colors = colors[: len(grid.keys)], colors[len(grid.keys) :]
        if has_outcomes(fit):
            response = grid.model.design.response
            key = response.name, response.event, response.totals
            datasets.setdefault(key, (grid.model, model_colors))
    return list(datasets.values())


def _shade_outside_unit_interval(canvas: Canvas, curves: FloatArray) -> None:
    """Shade the regions outside [0, 1], where a linear probability model can predict."""
    low, high = min(np.nanmin(curves), 0) - 0.05, max(np.nanmax(curves), 1) + 0.05
    for bounds, name in (((low, 0), "Outside [0, 1]"), ((1, high), None)):
        canvas.ax.axhspan(*bounds, color=canvas.text_color, alpha=0.08, linewidth=0, label=name)
    canvas.ax.set_ylim(low, high)


def _draw_data(
    canvas: Canvas,
    model: Model,
    data: EvaluationData,
    variable: Variable,
    points: list[Any],
    colors: list[Any],
    show_rug: bool,
) -> None:
    """Draw each subgroup's observed proportions as open circles whose area grows with trials."""
    data = data.drop_missing(variable.name)
    group_count, response = data.groups.group_count, model.design.response
    x = probability_curves.get_axis_positions(data, variable, points)
    is_discrete, rows_per_group = probability_curves.is_discrete(variable), len(x) // group_count
    # With at most `max_distinct` values of x, each value has its own bin.
    max_distinct = 200 if response.is_grouped else min(max(rows_per_group // 25, 10), 50)
    max_distinct = len(points) + 1 if is_discrete else max_distinct
    bin_count = int(np.clip(rows_per_group**0.5 / 2, 3, 20))
    binned = probability_curves.compute_proportions(model, data, x, max_distinct, bin_count)
    dodges = compute_dodges(group_count) * is_discrete
    low, high = (0, len(points) - 1) if is_discrete else (points[0], points[-1])
    tolerance = 1e-9 * (high - low)
    for group, (centers, proportions, trials) in enumerate(zip(*binned, strict=True)):
        in_range = (centers >= low - tolerance) & (centers <= high + tolerance)
        sizes = 8 + (110 if is_discrete else 50) * trials[in_range] / binned.trials.max()
        style: Any = {"facecolors": "none", "edgecolors": [colors[group]], "alpha": 0.8}
        positions = centers[in_range] + dodges[group]
        canvas.ax.scatter(positions, proportions[in_range], sizes, zorder=3, **style)
    if show_rug and response.event is not None and not is_discrete:
        in_range = (x >= low) & (x <= high)
        _draw_rug(canvas, x[in_range], data.select_values(response.successes)[in_range] > 0)


def _draw_rug(canvas: Canvas, x: NumericArray, is_event: NumericArray) -> None:
    """Mark the outcomes at y = 0 and y = 1, or at the axes' edges if either is out of view."""
    low, high = canvas.ax.get_ylim()
    in_view = low <= 0 and high >= 1
    transform = canvas.ax.transData if in_view else canvas.ax.get_xaxis_transform()
    style: Any = {"marker": "|", "linewidths": 0.7, "alpha": 0.35, "color": canvas.text_color}
    for mask, y in zip((~is_event, is_event), (0, 1) if in_view else (0.015, 0.985), strict=True):
        positions = x[mask].astype(float, copy=False)
        positions = positions[downsample_points(positions)]
        canvas.ax.scatter(positions, np.full(positions.size, y), 30, transform=transform, **style)
