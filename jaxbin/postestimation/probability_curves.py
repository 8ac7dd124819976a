"""Fitted probabilities and observed proportions over the range of one variable, for plots."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.data.variables.classification import Variable
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.fitted.evaluation_data import AtSettings, EvaluationData, parse_group_dimensions
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.postestimation.effects.margin_tables import build_margin_table
from jaxbin.postestimation.effects.requests import AverageRequest
from jaxbin.postestimation.predictions import compute_intervals

_QUANTILE_SAMPLE_ROWS = 50_000
_MAX_LEVELS = 200


class Proportions(NamedTuple):
    """Binned outcomes, of shape (groups, bins). `x` and `proportion` are NaN in an empty bin."""

    x: FloatArray  # The weighted mean of the axis variable.
    proportion: FloatArray
    trials: FloatArray


def select_axis_variable(model: Model, name: Any) -> Variable:
    """Return the variable `name`: by default the first continuous one, or else the first."""
    variables = model.variables
    if not (names := variables.term_structure.factors_by_variable):
        raise InputError("The model has no variable to plot along. Add one.")
    if name is None:
        name = min(names, key=lambda key: variables[key].kind != "continuous")
    variable, values = variables[name], variables.observed.get(name)
    if variable.kind != "factor" and values is not None and values.dtype.kind not in "biuf":
        raise InputError(
            f"{name!r} is neither a number nor a factor, so it cannot be an axis. Make its term a "
            "column of the data."
        )
    return variable


def is_discrete(variable: Variable) -> bool:
    """Return whether `variable` is a factor or binary, so that its axis shows levels."""
    return variable.kind in ("factor", "binary")


def is_logarithmic(model: Model, name: str) -> bool:
    """Return whether the variable `name` enters the model only through its logarithm."""
    pattern = rf"log(2|10)?\(`?{re.escape(name)}`?\)"
    factors = model.variables.term_structure.factors_by_variable[name]
    return not is_discrete(model.variables[name]) and all(
        re.search(pattern, f.name) for f in factors
    )


def build_axis_points(
    models: Sequence[Model], name: str, values: Any, point_count: int, is_log: bool = False
) -> list[Any]:
    """Return the points at which to evaluate the variable `name`.

    Args:
        models: The models whose data give the range. The first defines the variable.
        name: The axis variable.
        values: The user's points, or the two ends of the axis. None selects a discrete variable's
            levels, or else evenly spaced points plus quantiles of the data.
        point_count: The number of points to generate for a continuous variable.
        is_log: Whether they are evenly spaced on a logarithmic axis.
    """
    variable = models[0].variables[name]

    def space_points(low: float, high: float, count: int) -> FloatArray:
        if is_log and low <= 0:
            raise InputError(f"A log axis cannot show {name} = {low:g}. Pass positive values=.")
        return np.geomspace(low, high, count) if is_log else np.linspace(low, high, count)

    if values is not None and not np.size(values):
        raise InputError("values is empty. Give the ends of the axis, or its points.")
    if is_discrete(variable):
        if values is not None:
            return list(np.ravel(np.array(values, object)))
        if len(variable.labels) > _MAX_LEVELS:
            raise InputError(
                f"{name!r} has {len(variable.labels):,} levels, and an axis holds {_MAX_LEVELS}. "
                "Choose some with values=, or plot the coefficients."
            )
        return list(variable.labels if variable.kind == "factor" else (0, 1))
    if values is not None:
        parse_value = models[0].variables.parse_value
        points = np.sort([parse_value(name, v)[0] for v in np.ravel(values).tolist()])
        points = space_points(points[0], points[1], point_count) if points.size == 2 else points
        return list(points.tolist())
    columns = [m.variables.observed[name][:] for m in models if name in m.variables.observed]
    if not columns:
        raise InputError(
            f"This model has no data to give {name!r} a range. Pass one, such as values=(0, 1)."
        )
    low, high = min(map(np.nanmin, columns)), max(map(np.nanmax, columns))
    quantiles = _compute_quantiles(columns[0], point_count // 3)
    uniform = space_points(float(low), float(high), point_count - quantiles.size)
    return np.union1d(uniform, quantiles).tolist()


def _compute_quantiles(values: NumericArray, bin_count: int) -> FloatArray:
    """Return the distinct cut points that split a subsample into `bin_count` equal bins."""
    sample = np.sort(values[:: len(values) // _QUANTILE_SAMPLE_ROWS | 1]).astype(float)
    sample = sample[~np.isnan(sample)]
    return np.unique(sample[np.arange(1, bin_count) * sample.size // bin_count])


def find_unfixed_variables(model: Model, settings: AtSettings, by: Any) -> set[str]:
    """Return the variables that neither `settings` nor the grouping `by` fixes within a curve."""
    grouped = {
        key
        for key in parse_group_dimensions(by, len(model.design.x)).values()
        if isinstance(key, str)
    }
    names = model.design.encoder.term_structure.factors_by_variable.keys()
    return names - {*settings.grid[0], *grouped}


def has_continuous_separation(model: Model) -> bool:
    """Return whether a direction of separation involves a continuous variable.

    If so, changing a variable leaves the limiting probabilities of some rows undetermined, and
    therefore any average over the rows.
    """
    if (separation := model.solution.separation) is None:
        return False
    diverges, variables = separation.directions.any(axis=1), model.variables
    columns_by_variable = variables.term_structure.columns_by_variable
    names = (name for name, columns in columns_by_variable.items() if diverges[columns].any())
    return any(variables[name].kind == "continuous" for name in names)


def expand_settings(settings: AtSettings, name: str, points: Sequence[Any]) -> AtSettings:
    """Return the product of `settings` and the `points` of `name`, which vary fastest."""
    if name in settings.grid[0]:
        raise InputError(f"at gives a value for {name!r}, which is the axis. Use values= for it.")
    grid = [setting | {name: point} for setting in settings.grid for point in points]
    return settings._replace(grid=grid)


def compute_curves(
    model: Model, covariance: Covariance, settings: AtSettings, by: Any, level: float
) -> FloatArray:
    """Return the fitted probability and its lower and upper confidence limits at `level`.

    The shape is (3, settings, groups). If `settings.center` is None, each probability is an average
    over the group's rows. Otherwise the free variables are at their mean or median.
    """
    if not find_unfixed_variables(model, settings, by) and model.design.offset is None:
        settings = settings._replace(center="mean")  # Equivalent, and more accurate in the tails.
    if settings.center is None:
        table = build_margin_table(
            model, covariance, AverageRequest(settings), by, level, subsample=True
        )
        curves = table[["estimate", "conf_low", "conf_high"]].to_numpy().T
    else:
        x, eta = build_rows_at_center(model, settings, by)
        curves = compute_intervals(model, covariance, x, eta, "response", "link", level)[[0, 2, 3]]
    return curves.reshape(3, len(settings.grid), -1)


def build_rows_at_center(
    model: Model, settings: AtSettings, by: Any
) -> tuple[DesignMatrix, FloatArray]:
    """Return the design matrix with one row per setting and group, and its linear predictor.

    The variables that `settings` does not fix are at their `settings.center`: the mean or median.
    """
    data, _ = model.evaluation_data.group_by(model.design, by)
    points = list(data.iterate_settings(settings))
    rows = [point.covariates.build_matrix().read(slice(None)) for point in points]
    x = DesignMatrix((np.vstack(rows),))
    offset = None if points[0].offset is None else np.tile(points[0].offset, len(points))
    return x, model.require_solution().compute_predictor(x, offset)


def get_axis_positions(
    data: EvaluationData, variable: Variable, points: Sequence[Any]
) -> NumericArray:
    """Return the x coordinate of each row of `data`.

    It is the value of a continuous `variable`. For a discrete one it is the index of the row's
    level in `points`, or -1 if `points` omits that level.
    """
    values = data.covariates.values[variable.name][:]
    if not is_discrete(variable):
        return values
    levels = [data.variables.parse_value(variable.name, point)[0] for point in points]
    codes, uniques = pd.factorize(values)
    return np.array([levels.index(value) if value in levels else -1 for value in uniques])[codes]


def assign_bins(x: NumericArray, max_unique: int, bin_count: int) -> tuple[IndexArray, int]:
    """Return each row's bin index, and the number of bins.

    If `x` has at most `max_unique` distinct values, each is a bin. Otherwise it is cut at quantiles
    into at most `bin_count` bins.
    """
    if np.unique(x[: 100 * max_unique]).size <= max_unique:
        codes, uniques = pd.factorize(x, sort=True)
        if uniques.size <= max_unique:
            return codes, uniques.size
    edges = _compute_quantiles(x, bin_count)
    return np.searchsorted(edges, x), edges.size + 1


def compute_proportions(
    model: Model, data: EvaluationData, x: NumericArray, max_unique: int, bin_count: int
) -> Proportions:
    """Return the observed proportions in each group of `data` and each bin of `x`.

    `x` has the axis position of each row. `max_unique` and `bin_count` are as in `assign_bins`.
    """
    groups, (codes, bin_count) = data.groups, assign_bins(x, max_unique, bin_count)
    cells = codes if groups.codes is None else groups.codes * bin_count + codes
    weights, successes = groups.weights, data.select_values(model.design.response.successes)
    trials, success_sums, x_sums = (
        np.bincount(cells, values, groups.group_count * bin_count).reshape(-1, bin_count)
        for values in (weights, successes, x if weights is None else x * weights)
    )
    with np.errstate(invalid="ignore"):
        return Proportions(x_sums / trials, success_sums / trials, trials.astype(float))
