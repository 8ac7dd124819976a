"""Drawing primitives, legends and series names that all plots share.

Colors and fonts come from the caller's matplotlib style, which may be light or dark.
"""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.data.variables.classification import format_level
from jaxbin.errors import InputError, import_optional
from jaxbin.report import latex
from jaxbin.report.labels import Labels, label_outcomes, parse_models
from jaxbin.report.text import truncate_text
lazy from jaxbin.results.regression import Regression

_MAX_SERIES = 20
_LINE_STYLES = ("-", "--", ":", "-.")


class Canvas:
    """A wrapper of one matplotlib `Axes` that escapes text, styles series and adds the legend."""

    def __init__(self, ax: Axes | None, height: float | None = None) -> None:
        """Draw on `ax` or, if it is None, on a new figure whose `height` is in inches."""
        self._rc_params = import_optional("matplotlib", "plot", "Plotting").rcParams
        # The layout of a caller's figure may have no space for a legend outside the axes.
        self._default_legend_location = "outside" if ax is None else "best"
        if ax is None:
            size = self._rc_params["figure.figsize"]
            pyplot = import_optional("matplotlib.pyplot", "plot", "Plotting")
            _, ax = pyplot.subplots(figsize=(size[0], height or size[1]), layout="constrained")
            ax.spines[["top", "right"]].set_visible(False)
        elif not hasattr(ax, "fill_between"):
            raise InputError(f"ax is a {type(ax).__name__}. Pass one matplotlib Axes.")
        self.ax: Axes = ax
        self.text_color = color = self._rc_params["text.color"]
        self.guide_style: Any = {"color": color, "alpha": 0.5, "linewidth": 0.9, "linestyle": "--"}
        self._series_count = 0

    def escape_text(self, value: object) -> str:
        """Convert `value` to at most 80 characters that matplotlib displays verbatim.

        matplotlib parses text between dollar signs as math, and omits a label that starts with an
        underscore from the legend.
        """
        text = truncate_text(str(value), 80)
        if self._rc_params["text.usetex"]:
            return latex.escape_text(text)
        return " " * text.startswith("_") + text.replace("$", r"\$")

    def draw_line(self, x: Any, y: Any, name: str | None = None, **style: Any) -> Any:
        """Draw a series with the legend entry `name` in the next color, and return that color.

        The line style changes each time the color cycle repeats.
        """
        cycle = self._series_count // len(self._rc_params["axes.prop_cycle"])
        self._series_count += 1
        style = ({"linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]} if cycle else {}) | style
        (line,) = self.ax.plot(x, y, label=name and self.escape_text(name), **style)
        return line.get_color()

    def draw_points(self, x: Any, y: Any, name: str | None = None, **style: Any) -> Any:
        """Draw a series as unconnected markers, and return its color."""
        return self.draw_line(x, y, name, marker="o", linestyle="none", **style)

    def draw_band(self, x: Any, values: FloatArray, name: str | None, shade: bool = True) -> Any:
        """Draw a curve and, if `shade`, its confidence band. Return the color.

        `values` has shape (3, len(x)): the estimates, the lower limits and the upper limits.
        """
        color = self.draw_line(x, values[0], name)
        if shade:
            self.ax.fill_between(x, *values[1:], color=color, alpha=0.18, linewidth=0)
        return color

    def draw_errorbars(
        self, x: Any, values: FloatArray, name: str | None, join: bool = False
    ) -> Any:
        """Draw points with vertical error bars, connected by a line if `join`. Return the color.

        `values` has shape (3, len(x)): the estimates, the lower limits and the upper limits.
        """
        style = {} if join else {"linestyle": "none"}
        color = self.draw_line(x, values[0], name, marker="o", markersize=5, **style)
        self.ax.vlines(x, *values[1:], color=color)
        return color

    def draw_guide(self, value: float, vertical: bool = False, name: str | None = None) -> None:
        """Draw a horizontal or `vertical` reference line at `value`, behind the data."""
        draw = self.ax.axvline if vertical else self.ax.axhline
        draw(value, label=name and self.escape_text(name), zorder=1, **self.guide_style)

    def set_categories(self, levels: Sequence[Any]) -> None:
        """Label the x positions 0, 1, ... with `levels`, thinned to at most 40 ticks."""
        ticks = range(0, len(levels), len(levels) // 40 + 1)
        names = [format_level(levels[tick]) for tick in ticks]
        rotate = sum(len(name) + 2 for name in names) > 60
        style: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if rotate else {}
        self.ax.set_xticks(ticks, list(map(self.escape_text, names)), **style)
        self.ax.set_xlim(-0.5, len(levels) - 0.5)

    def add_labels(
        self, x_label: str, y_label: str, *notes: str, legend_title: str = "", loc: str = ""
    ) -> Axes:
        """Add the axis labels, the title and the legend, and return the axes.

        Args:
            x_label: The label of the x axis.
            y_label: The label of the y axis.
            *notes: The non-empty ones are joined to form the title, unless the axes have one.
            legend_title: The title of the legend.
            loc: The matplotlib location of the legend. A legend with more than 7 entries is always
                outside the axes.
        """
        self.ax.set(xlabel=self.escape_text(x_label), ylabel=self.escape_text(y_label))
        if any(notes) and not self.ax.get_title():
            lines = textwrap.wrap("; ".join(filter(None, notes)), 72)
            self.ax.set_title("\n".join(map(self.escape_text, lines)), fontsize="small")
        if entry_count := len(self.ax.get_legend_handles_labels()[1]):
            style: Any = {"loc": loc or self._default_legend_location, "fontsize": "small"}
            if style["loc"] == "outside" or entry_count > 7:
                style |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
            self.ax.legend(title=self.escape_text(legend_title) or None, frameon=False, **style)
        return self.ax


class Legend(NamedTuple):
    """The title of a legend and the name of each series. A single series has the name None."""

    title: str
    names: list[str | None]

    @classmethod
    def from_keys(cls, keys: pd.DataFrame, labels: Labels) -> Legend:
        """Name each series from its row of `keys`, using only the columns that vary.

        The title lists those columns, renamed by `labels`.
        """
        check_series_count(len(keys))
        keys = keys.loc[:, keys.nunique(dropna=False) > 1]
        title = ", ".join(filter(None, (labels.get(name, name) for name in keys.columns)))
        rows = keys.to_numpy(object)
        names = [
            ", ".join("missing" if pd.isna(v) else format_level(v) for v in row) for row in rows
        ]
        return cls(title, [name or None for name in names])


def check_series_count(series_count: int) -> None:
    """Raise `InputError` if `series_count` exceeds `_MAX_SERIES`."""
    if series_count > _MAX_SERIES:
        raise InputError(
            f"The plot would have {series_count:,} series; the maximum is {_MAX_SERIES}. Use fewer "
            "groups or, for a numeric variable, choose some values, as in at={'age': [30, 50, 70]}."
        )


def name_fits(fits: Any) -> dict[str, Regression]:
    """Validate the `fits` argument of a plot and return the models by unique name.

    The default name is the model type, followed by the outcome if the outcomes differ.
    """
    models = parse_models(fits, _MAX_SERIES)
    outcomes = label_outcomes([fit._model for _, fit in models], {})
    suffixes = [f" of {outcome}" if len(set(outcomes)) > 1 else "" for outcome in outcomes]
    names = [name or fit._display_name + suffixes[i] for i, (name, fit) in enumerate(models)]
    return {name: fit for name, (_, fit) in zip(deduplicate_names(names), models, strict=True)}


def deduplicate_names(names: list[str]) -> list[str]:
    """Prefix each repeated name with its 1-based index in `names`."""
    return [f"({i}) " * (names.count(name) > 1) + name for i, name in enumerate(names, start=1)]


def compute_dodges(series_count: int) -> FloatArray:
    """Return offsets, shape (series_count,), that separate series at one categorical position."""
    return (np.arange(series_count) - (series_count - 1) / 2) * min(0.2, 0.7 / series_count)


def downsample_points(*coordinates: NumericArray, resolution: int = 400) -> Mask:
    """Select one finite point per cell of a grid, because the others would be overplotted.

    Args:
        *coordinates: One array of shape (point_count,) per axis.
        resolution: The number of cells per axis. Up to `10 * resolution` points are all selected.

    Returns:
        The mask of the points to draw, shape (point_count,).
    """
    is_finite = np.logical_and.reduce([np.isfinite(values) for values in coordinates])
    indices, cells = np.flatnonzero(is_finite), 0
    if indices.size <= 10 * resolution:
        return is_finite
    for values in (values[indices] for values in coordinates):
        scale = (resolution - 1) / (np.ptp(values) or 1)
        cells = cells * resolution + ((values - values.min()) * scale).astype(np.intp)
    index_by_cell = np.full(resolution ** len(coordinates), -1)
    index_by_cell[cells] = indices
    is_selected = np.zeros(is_finite.size, bool)
    is_selected[index_by_cell[index_by_cell >= 0]] = True
    return is_selected
