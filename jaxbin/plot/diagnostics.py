"""Plot goodness-of-fit diagnostics: ROC curves, calibration and residuals."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LinearSegmentedColormap, to_rgba

from jaxbin.array_types import FloatArray
from jaxbin.data.options import parse_count
from jaxbin.data.validation import parse_choice, require_scalar
from jaxbin.errors import InputError
from jaxbin.inference.wald import compute_critical_value, compute_wilson_limits
from jaxbin.plot.canvas import Canvas, name_fits
from jaxbin.postestimation import classification, diagnostics, probability_curves
from jaxbin.report.labels import has_outcomes, parse_labels
from jaxbin.report.text import format_percent
lazy from jaxbin.results.regression import Regression

_MAX_POINTS = 5000
_DENSITY_BINS = 120  # Per axis.


def roc(fits: Any, newdata: Any = None, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the ROC curve of the fitted probabilities, with its AUC in the legend.

    Args:
        fits: One model, a list of models, or a dict from names to models.
        newdata: The rows, as in `Fit.validate`. The default is those that were fitted.
        y: The outcome of `newdata`, as in `Fit.validate`.
        ax: The axes to draw on. By default, those of a new figure.
    """
    results = {name: fit.roc(newdata, y) for name, fit in name_fits(fits).items()}
    canvas = Canvas(ax)
    for name, result in results.items():
        _, fpr, tpr = result.curve.to_numpy().T
        # Downsample: keep the two vertices around each of equally spaced points along the curve.
        indices = np.searchsorted(fpr + tpr, np.linspace(0, 2, _MAX_POINTS // 2))
        indices = np.unique(np.r_[indices - 1, indices].clip(0, fpr.size - 1))
        prefix = f"{name}: " if len(results) > 1 else ""
        canvas.draw_line(fpr[indices], tpr[indices], f"{prefix}AUC {result.auc:.3f}")
    canvas.ax.plot([0, 1], [0, 1], **canvas.guide_style)
    canvas.ax.set_aspect("equal")
    return canvas.add_labels("False positive rate", "True positive rate", loc="best")


def calibration(
    fits: Any,
    bins: int = 10,
    newdata: Any = None,
    y: Any = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the observed proportion against the mean fitted probability, in bins of equal size.

    The error bars are Wilson intervals. They are omitted for a model with clusters, sampling
    weights or a fractional outcome.

    Args:
        fits: One model, a list of models, or a dict from names to models.
        bins: The number of bins.
        newdata: The rows, as in `Fit.validate`. The default is those that were fitted.
        y: The outcome of `newdata`, as in `Fit.validate`.
        level: The confidence level of the intervals.
        ax: The axes to draw on. By default, those of a new figure.
    """
    require_scalar("bins", bins)
    named_fits, bins = name_fits(fits), min(parse_count("bins", bins), _MAX_POINTS)
    series = {}
    for name, fit in named_fits.items():
        model = fit._select_rows(newdata, y, {})
        totals = classification.compute_calibration(model.materialize_predictor(), bins)
        proportions = totals["observed"] / totals["trials"]
        limits = compute_wilson_limits(proportions, totals["trials"], level)
        limits *= np.nan if model.design.sampling_design.quasi_likelihood_reason else 1
        series[name] = totals["expected"] / totals["trials"], np.vstack([proportions, limits])
    canvas = Canvas(ax)
    for name, (fitted, observed) in series.items():
        canvas.draw_errorbars(fitted, observed, name if len(series) > 1 else None, join=True)
    bounds = [extreme([*canvas.ax.get_xlim(), *canvas.ax.get_ylim()]) for extreme in (min, max)]
    canvas.ax.plot(bounds, bounds, **canvas.guide_style)
    canvas.ax.set(xlim=bounds, ylim=bounds, aspect="equal")
    has_intervals = any(np.isfinite(observed[1]).any() for _, observed in series.values())
    note = f"{format_percent(level)} intervals" * has_intervals
    x_label = "Fitted probability" if newdata is None else "Predicted probability"
    return canvas.add_labels(x_label, "Observed proportion", note, loc="best")


def residuals(
    fit: Any,
    kind: Literal["binned", "deviance", "pearson", "response", "quantile"] | None = None,
    x: str | None = None,
    *,
    bins: int | None = None,
    level: float = 0.95,
    seed: int | None = None,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot residuals against the fitted probability or against the variable `x`.

    More than 5,000 unbinned residuals are drawn as a two-dimensional histogram.

    Args:
        fit: One model.
        kind: The type of residual. `"binned"` plots the mean of y - p in bins of equal size. It is
            the default for 0/1 outcomes and linear probability models; otherwise the default is
            `"deviance"`.
        x: The variable on the x axis. By default, the fitted probability.
        bins: The number of bins for `"binned"`. By default, the square root of the row count, up
            to 100.
        level: The proportion of the binned residuals that the shaded band should contain.
        seed: The random seed for `"quantile"` residuals, which are randomized.
        labels: Maps variable names to display text.
        ax: The axes to draw on. By default, those of a new figure.
    """
    result, *other_fits = _name_estimated_fits(fit).values()
    critical = compute_critical_value(level)
    if other_fits:
        raise InputError("residuals plots one model. Call it once per model, with a separate ax.")
    model = result._response_model.materialize_rows()
    response, data = model.design.response, model.evaluation_data
    has_likelihood = model.link.has_likelihood
    default_kind = "deviance" if response.event is None and has_likelihood else "binned"
    kind = parse_choice("kind", kind or default_kind, ("binned", *diagnostics.RESIDUAL_KINDS))
    if not has_likelihood and kind not in ("binned", "response"):
        raise InputError("A model with no likelihood has only 'binned' and 'response' residuals.")
    x_values, x_label, levels = (
        data.select_values(model.get_fitted_values().p),
        "Fitted probability",
        [],
    )
    if x is not None:
        variable = probability_curves.select_axis_variable(model, x)
        x_label = parse_labels(labels, [result]).get(x, x)
        if probability_curves.is_discrete(variable):
            levels = probability_curves.build_axis_points([model], x, None, 2)
        data = data.drop_missing(variable.name)
        positions = probability_curves.get_axis_positions(data, variable, levels)
        x_values = np.asarray(positions, float)
    if kind == "binned":
        bins = (
            int(np.clip(x_values.size**0.5, 2, 100)) if bins is None else parse_count("bins", bins)
        )
        max_distinct = max(len(levels), bins)
        binning = probability_curves.assign_bins(x_values, max_distinct, min(bins, _MAX_POINTS))
        centers, means, se = diagnostics.compute_binned_residuals(model, data, x_values, *binning)
        canvas, y_label = Canvas(ax), "Mean of observed less fitted"
        _draw_binned(canvas, centers, means, critical * se, is_discrete=bool(levels))
        note = f"About {format_percent(level)} should lie within the shading"
    else:
        y_values = data.select_values(diagnostics.compute_residuals(model, kind, seed))
        canvas, y_label = Canvas(ax), f"{kind.capitalize()} residual"
        note = _draw_scatter(canvas, x_values, y_values)
    canvas.draw_guide(0)
    if levels:
        canvas.set_categories(levels)
    return canvas.add_labels(x_label, y_label, note)


def _name_estimated_fits(fits: Any) -> dict[str, Regression]:
    """Return `name_fits(fits)`, raising if a model has no outcome data or failed to fit."""
    named_fits = name_fits(fits)
    for name, fit in named_fits.items():
        if not has_outcomes(fit):
            raise InputError(f"Model {name!r} was built from coefficients and has no outcome data.")
        fit._model.require_solution()
    return named_fits


def _draw_binned(
    canvas: Canvas, x: FloatArray, y: FloatArray, margins: FloatArray, is_discrete: bool
) -> None:
    """Draw the binned residuals `y` over a band of ±`margins`, or over bars if `is_discrete`."""
    style: Any = {"color": canvas.text_color, "alpha": 0.12, "linewidth": 0}
    if is_discrete:
        canvas.ax.bar(x, 2 * margins, 0.5, -margins, **style)
        canvas.ax.use_sticky_edges = False
    else:
        canvas.ax.fill_between(x, -margins, margins, **style)
    canvas.draw_points(x, y, markersize=4)


def _draw_scatter(canvas: Canvas, x: FloatArray, y: FloatArray) -> str:
    """Draw a scatter plot, or a 2D histogram above `_MAX_POINTS`. Return the note for the title."""
    if x.size <= _MAX_POINTS:
        size, alpha = (5, 1) if x.size < 200 else (3, 0.4)
        canvas.draw_points(x, y, markersize=size, alpha=alpha, markeredgewidth=0)
        return ""
    is_finite, bins = np.isfinite(y), _DENSITY_BINS
    edges, codes = [], []
    for values in (x[is_finite], y[is_finite]):
        low, span = values.min(), np.ptp(values) or 1.0
        edges.append(np.linspace(low, low + span, bins + 1))
        codes.append(((values - low) * (bins / span)).astype(np.intp).clip(max=bins - 1))
    counts = np.bincount(codes[1] * bins + codes[0], minlength=bins**2).reshape(bins, bins)
    color = canvas.draw_line([], [])  # Takes the next color of the cycle.
    colors = [to_rgba(color, 0.3), color, canvas.text_color]
    style: Any = {"cmap": LinearSegmentedColormap.from_list("rows", colors), "norm": "log"}
    canvas.ax.pcolormesh(*edges, np.ma.masked_equal(counts, 0), rasterized=True, **style)
    canvas.ax.use_sticky_edges = False
    return f"The density of {x.size:,} rows, on a log scale"
