"""Plot link functions and the latent-variable representation of a model."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes

from jaxbin.core.links import LINEAR, LINKS, Link
from jaxbin.data.options import parse_link
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution import link_evaluation
from jaxbin.plot.canvas import Canvas, check_series_count, deduplicate_names, name_fits
from jaxbin.plot.series import SeriesGrid, describe_settings
from jaxbin.postestimation import probability_curves
from jaxbin.postestimation.latent_variable import compute_error_moments
from jaxbin.report.labels import label_outcomes, parse_labels


def links(
    links: Any = None,
    kind: Literal["probability", "density"] = "probability",
    *,
    unit_variance: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot each link's probability or density against the linear predictor.

    Args:
        links: Link names, `Link` objects or fits: one, a list, or a dict by label. A fit's link
            has its estimated shape parameters. By default, the built-in links except Stukel's.
        kind: `"probability"` plots the inverse link and `"density"` plots its derivative.
        unit_variance: Whether to standardize each link's distribution to mean 0 and variance 1,
            so that only the shapes differ. Cauchit has no variance and cannot be standardized.
        ax: The axes to draw on. By default, those of a new figure.
    """
    derivative_order = int(parse_choice("kind", kind, ("probability", "density")) == "density")
    if links is None:
        excluded = ("stukel", "cauchit") if unit_variance else ("stukel",)
        links = [name for name in LINKS if name not in (*excluded, "log", "identity")]
    if isinstance(links, Mapping):
        names, links = list(map(str, links)), list(map(_resolve_link, links.values()))
    else:
        links = list(map(_resolve_link, links if isinstance(links, list | tuple) else [links]))
        names = deduplicate_names([link.name for link in links])
    check_series_count(len(names))
    z, curves = np.linspace(-1, 1, 401) * (3.5 if unit_variance else 5), []
    for name, link in zip(names, links, strict=True):
        mean, variance = compute_error_moments(link, link.shapes)[:, 0] if unit_variance else (0, 1)
        if np.isnan(variance):
            raise InputError(f"Link {name!r} has no finite variance. Use unit_variance=False.")
        scale = variance**0.5
        values = link_evaluation.compute_probabilities(link, mean + scale * z, link.shapes)
        curves.append(values[derivative_order] * scale**derivative_order)
    canvas = Canvas(ax)
    for name, curve in zip(names, curves, strict=True):
        canvas.draw_line(z, curve, name)
    x_label = "Standard deviations from the mean" if unit_variance else "Linear predictor"
    y_label = "Density" if derivative_order else "Probability"
    return canvas.add_labels(x_label, y_label, loc="best")


def latent(
    fit: Any,
    x: str | None = None,
    *,
    at: Any = None,
    others: Literal["mean", "median"] = "mean",
    values: Any = None,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the latent variable against `x`, with its distribution at several points.

    The event occurs when the latent variable exceeds the threshold, so each shaded area equals the
    probability at that point.

    Args:
        fit: One model, other than a linear probability model.
        x: The continuous variable on the x axis. By default, the first one.
        at: One value for each of some other variables, as in `Fit.effects`.
        others: Fixes the remaining variables at their `"mean"` or `"median"`.
        values: The values of `x` at which to draw the distribution. By default, four equally
            spaced values over the range of the data.
        labels: Maps the names of variables and of the outcome to display text.
        ax: The axes to draw on. By default, those of a new figure.
    """
    result, *other_fits = name_fits(fit).values()
    labels, model = parse_labels(labels, [result]), result._response_model.materialize_rows()
    variable = probability_curves.select_axis_variable(model, x)
    x, link, shapes = variable.name, model.link, model.require_solution().shapes
    settings = model.parse_settings(at, parse_choice("others", others, ("mean", "median")))
    is_discrete = probability_curves.is_discrete(variable)
    if link.natural_response is not None:
        raise InputError("A natural response has no latent threshold. Use plot.probability.")
    if link == LINEAR or other_fits or len(settings.grid) > 1 or is_discrete:
        raise InputError(
            "latent requires one model with a link, a continuous x, and one value per variable in "
            "at. Otherwise use plot.probability."
        )
    low, high = np.take(probability_curves.build_axis_points([model], x, values, 4), [0, -1])
    points = np.linspace(low, high, 4) if values is None else np.unique(values).astype(float)
    check_series_count(points.size)
    line_x = np.linspace(points[0], points[-1], 100)
    grid = SeriesGrid.from_model(model, at, others, None, x, [*points, *line_x])
    _, predictors = probability_curves.build_rows_at_center(model, grid.settings, None)
    point_etas, line_etas = np.split(predictors, [points.size])
    if not np.isfinite(point_etas).all():
        raise InputError("The latent variable is infinite or undetermined. Fit with firth=True.")
    errors = np.linspace(*_compute_error_range(link.replace_shapes(shapes)), 301)
    density = link_evaluation.compute_probabilities(link, errors, shapes)[1]
    density_scale = 0.6 * (np.diff(points).min() if points.size > 1 else 1) / density.max()
    probabilities = link_evaluation.compute_probabilities(link, point_etas, shapes)[0]

    canvas = Canvas(ax)
    ax, color = canvas.ax, canvas.draw_line(line_x, line_etas, "Linear predictor")
    for point, eta, p in zip(points, point_etas, probabilities, strict=True):
        y, density_x = eta - errors, point + density_scale * density
        outline = [point, *density_x, point, point], [y[0], *y, y[-1], y[0]]
        ax.plot(*outline, color=canvas.text_color, linewidth=0.8)
        ax.fill_betweenx(y, point, density_x, y >= 0, color=color, alpha=0.35, linewidth=0)
        ax.annotate(f"p = {p:.2f}", (point, y[0]), (3, 0), textcoords="offset points", size="small")
    canvas.draw_guide(0, name=f"Threshold for {label_outcomes([model], labels)[0]}")
    notes = "shaded areas are probabilities", describe_settings([grid], None, x, labels)
    return canvas.add_labels(labels.get(x, x), "Latent variable", *notes)


def _resolve_link(source: Any) -> Link:
    """Return the link of `source`: a name, a `Link`, or a fit, whose estimated shapes are used."""
    if not hasattr(source, "_covariance"):
        return parse_link(source)
    if source.link == LINEAR:
        raise InputError("A linear probability model has no link to draw. Use plot.probability.")
    return source.link.replace_shapes(source._model.require_solution().shapes)


def _compute_error_range(link: Link) -> tuple[float, float]:
    """Return the central 99.6% interval of the latent error of `link`.

    It is limited to 3 interquartile ranges around the median, for heavy-tailed distributions.
    """
    probabilities = np.array([0.002, 0.25, 0.5, 0.75, 0.998])
    quantiles = link_evaluation.approximate_quantile(link.fix_shapes(), probabilities)
    low, q1, median, q3, high = quantiles
    return max(low, median - 3 * (q3 - q1)), min(high, median + 3 * (q3 - q1))
