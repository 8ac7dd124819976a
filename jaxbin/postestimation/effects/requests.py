"""What a table of margins averages: marginal effects, or predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.variables.classification import Variable, Variables
from jaxbin.data.variables.counterfactuals import ColumnsByIndex, Covariates
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import AtSettings, EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.postestimation.effects.averages import Counterfactuals, Jobs, compute_averages
from jaxbin.postestimation.effects.comparisons import Comparison
from jaxbin.postestimation.effects.predictor_limits import PredictorLimits
from jaxbin.postestimation.effects.table_labels import build_labels


class Effects(NamedTuple):
    """Margins on their working scale, with their gradients."""

    estimates: FloatArray  # (jobs, margins)
    gradients: FloatArray  # (jobs, margins, parameters)
    column_mask: Mask  # (margins, columns): the design columns that each margin changes.


class MarginRequest(ABC):
    """The rows of a table, each a comparison of means over the data."""

    settings: AtSettings
    comparison: Comparison

    @property
    def reports_endpoints(self) -> bool:
        """Whether the table shows both of the means that are compared."""
        return False

    @abstractmethod
    def build_labels(self, variables: Variables) -> dict[str, Any]:
        """Validate the request, and return the columns `term`, `contrast` and the settings."""

    @abstractmethod
    def compute_means(self, jobs: Jobs, data: EvaluationData) -> tuple[FloatArray, Mask]:
        """Return the means for `Comparison.combine_means`, and the `Effects.column_mask`.

        The means have shape (jobs, margins, 1 or 2, 1 + parameters).
        """

    def compute_effects(self, jobs: Jobs, data: EvaluationData) -> Effects:
        """Return each job's margins on `data`."""
        return self.combine_means(*self.compute_means(jobs, data))

    def combine_means(self, means: FloatArray, column_mask: Mask) -> Effects:
        values = self.comparison.combine_means(means)
        return Effects(values[..., 0], values[..., 1:], column_mask)


@dataclass(frozen=True)
class EffectsRequest(MarginRequest):
    """Slopes and comparisons of levels, ordered by variable, then by contrast, then by setting."""

    names: Any  # As in `select_variables`.
    settings: AtSettings
    comparison: Comparison = Comparison.DIFFERENCE

    def build_labels(self, variables: Variables) -> dict[str, Any]:
        rows = []
        for variable in select_variables(variables, self.names):
            pairs = [
                self.comparison.format_pair(text, variable.labels[0])
                for text in variable.labels[1:]
            ]
            contrasts = pairs or [self.comparison.slope_label]
            rows += [
                (variable.name, c, setting) for c in contrasts for setting in self.settings.grid
            ]
        return build_labels(rows, self.settings)

    def compute_means(self, jobs: Jobs, data: EvaluationData) -> tuple[FloatArray, Mask]:
        variables = select_variables(data.variables, self.names)
        jobs = jobs._replace(averages_logs=self.comparison.averages_logs)
        points = data.iterate_settings(self.settings)
        means, masks = zip(
            *(self._compute_point(jobs, point, variables) for point in points), strict=True
        )
        values, column_mask = np.stack(means, axis=2), np.stack(masks, axis=1)
        values = values.reshape(len(values), -1, *values.shape[3:])
        return values, column_mask.reshape(-1, column_mask.shape[-1])

    def _compute_point(
        self, jobs: Jobs, data: EvaluationData, variables: Sequence[Variable]
    ) -> tuple[FloatArray, Mask]:
        """Return `compute_means` at one setting, which `data` already has."""
        rows, columns_by_variable = (
            data.covariates,
            data.variables.term_structure.columns_by_variable,
        )
        requests, slopes = dict[str, Counterfactuals](), dict[str, ColumnsByIndex]()
        for variable in variables:
            if (levels := self._list_levels(rows, variable)) is not None:
                requests[variable.name] = Counterfactuals(
                    columns_by_variable[variable.name], levels
                )
            else:
                slopes[variable.name] = self._differentiate_columns(rows, variable)
        x = rows.build_matrix()
        means = compute_averages(
            jobs, x, data.offset, data.groups, [*requests.values()], [*slopes.values()]
        )

        # Along its second axis, `means` holds every level of every discrete variable, then slopes.
        counts = [len(request.settings) for request in requests.values()] + [1] * len(slopes)
        starts = dict(zip([*requests, *slopes], np.cumsum([0, *counts]).tolist(), strict=False))
        pairs, changed_columns = list[tuple[int, int]](), list[Any]()
        for name in (variable.name for variable in variables):
            if name in slopes:
                pairs.append((-1, starts[name]))
                changed_columns.append(columns_by_variable[name])
                continue
            baseline, *others = requests[name].settings
            pairs += [(starts[name], starts[name] + k) for k in range(1, len(others) + 1)]
            changed_columns += [[*baseline, *other] for other in others]
        column_mask = np.zeros((len(changed_columns), x.column_count), bool)
        for row, indices in zip(column_mask, changed_columns, strict=True):
            row[indices] = True
        if self.comparison.is_ratio:
            return means[:, pairs], column_mask
        baselines, compared = np.transpose(pairs)
        differences = means[:, compared]
        differences[:, baselines >= 0] -= means[:, baselines[baselines >= 0]]
        return differences[:, :, None], column_mask

    def _list_levels(self, rows: Covariates, variable: Variable) -> list[ColumnsByIndex] | None:
        """Return the columns at each value of `variable` to compare, or None if it has a slope."""
        name, levels = variable.name, variable.levels
        if variable.kind == "continuous" and self.comparison.is_ratio:
            levels = rows.get_value(name), rows.get_value(name) + 1.0
        if len(levels) < 2:
            return None
        return [rows.replace_values({name: level}).compute_columns(name) for level in levels]

    def _differentiate_columns(self, rows: Covariates, variable: Variable) -> ColumnsByIndex:
        if variable.kind != "continuous":
            return {0: np.full(1, np.nan)}  # Its effect is undefined.
        derivatives = rows.compute_derivatives(variable.name)
        if self.comparison is not Comparison.ELASTICITY:
            return derivatives
        values = np.asarray(rows.get_value(variable.name), float)
        return {j: np.asarray(slopes) * values for j, slopes in derivatives.items()}


@dataclass(frozen=True)
class AverageRequest(MarginRequest):
    """The mean probability at each setting. A `comparison` takes effect through a hypothesis."""

    settings: AtSettings
    comparison: Comparison = Comparison.DIFFERENCE

    def build_labels(self, variables: Variables) -> dict[str, Any]:
        return build_labels([("", "", setting) for setting in self.settings.grid], self.settings)

    def compute_means(self, jobs: Jobs, data: EvaluationData) -> tuple[FloatArray, Mask]:
        identity = [Counterfactuals([], [{}])]
        means = [
            compute_averages(jobs, d.covariates.build_matrix(), d.offset, d.groups, identity)
            for d in data.iterate_settings(self.settings)
        ]
        column_count = len(data.variables.term_structure.columns)
        return np.stack(means, axis=1), np.zeros((len(means), column_count), bool)


def select_variables(variables: Variables, names: Any) -> list[Variable]:
    """Return the variables that `names` selects: one name, a list of names, or None for all.

    A variable that has no effect is an error if it is named, or is the model's only variable.
    """
    requested = [names] if np.ndim(names) == 0 else names
    if names is None:
        requested = variables.term_structure.factors_by_variable
    if not len(requested):
        raise InputError("No variable is selected. Add one to the model, or name one in variables.")
    selected = [variables[name] for name in requested]
    for variable in selected:
        if variable.kind == "other" and (names is not None or len(selected) == 1):
            raise InputError(
                f"{variable.name!r} has no slope and no levels: it is a date, or it enters only "
                "through step functions that have too many steps or involve other variables. Use "
                "change, or make its term a column of the data."
            )
    return selected


def build_jobs(model: Model, data: EvaluationData) -> Jobs:
    """Return one job for each group of `data`, all with the model's estimated parameters."""
    solution, group_indices = model.require_solution(), np.arange(data.groups.group_count)
    params = np.tile(solution.params, (group_indices.size, 1))
    jobs = Jobs(model.link, params, group_indices, PredictorLimits.from_solution(solution))
    if solution.separation is None or (x := model.evaluation_data.covariates.x) is None:
        return jobs
    predictor = model.evaluation_data.select_values(model.get_predictor())
    return jobs._replace(fitted_x=x, fitted_predictor=predictor)
