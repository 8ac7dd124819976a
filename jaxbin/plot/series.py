"""Enumerate and describe the series of a probability plot or a marginal effects plot."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.data.variables.classification import format_level
from jaxbin.fitted.evaluation_data import AtSettings
from jaxbin.fitted.model import Model
from jaxbin.plot.canvas import check_series_count
from jaxbin.postestimation import probability_curves
from jaxbin.report.labels import Labels, label_outcomes


class SeriesGrid(NamedTuple):
    """The series of one model: one for each `at` combination and `by` subgroup."""

    model: Model
    settings: AtSettings  # The `at` combinations, crossed with the points of the x axis if any.
    keys: pd.DataFrame  # One row per series, ordered by `at` combination and then by subgroup.

    @classmethod
    def from_model(
        cls, model: Model, at: Any, others: Any, by: Any, x: str | None, points: Sequence[Any]
    ) -> SeriesGrid:
        """Enumerate the series of `model` for the plot options `at`, `others` and `by`.

        Each series is evaluated at the `points` of the variable `x`, unless `x` is None.
        """
        settings, groups = model.parse_settings(at, others), _get_group_labels(model, by)
        grid, group_count = settings.grid, len(next(iter(groups.values()), [None]))
        check_series_count(len(grid) * group_count)
        at_indices, group_indices = np.indices((len(grid), group_count)).reshape(2, -1)
        keys: dict[str, Any] = {name: [grid[i][name] for i in at_indices] for name in grid[0]}
        keys |= {name + " (group)" * (name in keys): groups[name][group_indices] for name in groups}
        if x is not None:
            # If a continuous variable separates the data, the average over rows is undetermined.
            if probability_curves.has_continuous_separation(model):
                settings = settings._replace(center=settings.center or "mean")
            settings = probability_curves.expand_settings(settings, x, points)
        return cls(model, settings, pd.DataFrame(keys, range(at_indices.size)))


def _get_group_labels(model: Model, by: Any) -> dict[str, Any]:
    """Map each `by` column to its value in each subgroup, without materializing streamed data."""
    if by is None:
        return {}
    return model.average_by_group(
        by, False, lambda _, rows: (np.zeros((rows.groups.group_count, 1)), False)
    )[2]


def concat_keys(model_names: Iterable[str], grids: Sequence[SeriesGrid]) -> pd.DataFrame:
    """Concatenate the `keys` of `grids`, with `model_names` in a first column named ""."""
    pairs = zip(model_names, grids, strict=True)
    return pd.concat(grid.keys.assign(**{"": name})[["", *grid.keys]] for name, grid in pairs)


def describe_settings(grids: Sequence[SeriesGrid], by: Any, x: str | None, labels: Labels) -> str:
    """Return the note on the values that all series share and on how other variables are treated.

    The variable `x` is excluded. An example is "age = 40, other variables at their means".
    """
    (first, *others), center = grids[0].settings.grid, grids[0].settings.center
    shared = [name for name in first if name != x and all(s[name] == first[name] for s in others)]
    parts = [f"{labels.get(name, name)} = {format_level(first[name])}" for name in shared]
    if any(
        probability_curves.find_unfixed_variables(grid.model, grid.settings, by) for grid in grids
    ):
        subject = "other variables" if first else "variables" if center else "the rows"
        scope = "their" if by is None else "group"
        parts.append(f"{subject} at {scope} {center}s" if center else f"averaged over {subject}")
    return ", ".join(parts)


def format_outcome_suffix(models: Sequence[Model], labels: Labels) -> str:
    """Return " of <outcome>" for an axis label, or "" if the outcomes of `models` differ.

    In that case the default model names in the legend include the outcomes.
    """
    first, *others = dict.fromkeys(label_outcomes(models, labels))
    return "" if others else f" of {first}"
