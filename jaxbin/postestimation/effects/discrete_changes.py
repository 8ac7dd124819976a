"""The average change in probability when a fixed amount is added to a variable."""

import math
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.validation import format_value
from jaxbin.data.variables.classification import Variables
from jaxbin.errors import InputError
from jaxbin.execution import link_evaluation
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.fitted.evaluation_data import AtSettings, EvaluationData
from jaxbin.inference.wald import parse_probabilities
from jaxbin.postestimation.effects.averages import Counterfactuals, Jobs, compute_averages
from jaxbin.postestimation.effects.comparisons import Comparison
from jaxbin.postestimation.effects.predictor_limits import PredictorLimits
from jaxbin.postestimation.effects.requests import MarginRequest
from jaxbin.postestimation.effects.table_labels import build_labels
from jaxbin.solvers.solution import Solution


@dataclass(frozen=True)
class ChangeRequest(MarginRequest):
    """The arguments of `Fit.change`: a margin for each delta, setting and baseline, in order."""

    name: str
    deltas: list[float]
    settings: AtSettings
    comparison: Comparison
    # The probability of every row before the change. None means each row's predicted probability.
    baselines: list[float | None]
    solution: Solution | None  # That of every job, which a baseline needs.

    @classmethod
    def from_arguments(
        cls,
        name: str,
        delta: Any,
        settings: AtSettings,
        comparison: Any,
        baseline: Any = None,
        solution: Solution | None = None,
    ) -> ChangeRequest:
        """Validate `delta` and `baseline` (the caller's `from_probability`), scalars or lists."""
        deltas = list(delta) if np.ndim(delta) else [delta]
        if not deltas or not all(isinstance(d, Real) and math.isfinite(d) for d in deltas):
            raise InputError(f"delta={delta!r} must be a finite number, or a list of them.")
        baselines: list[float | None] = [None]
        if baseline is not None:
            baselines = parse_probabilities("from_probability", baseline).tolist()
        if (parsed := Comparison.from_argument(comparison)) is Comparison.ELASTICITY:
            raise InputError("An elasticity is a derivative. Use effects, or 'semi_elasticity'.")
        return cls(name, list(map(float, deltas)), settings, parsed, baselines, solution)

    @property
    def reports_endpoints(self) -> bool:
        return not self.comparison.averages_logs

    def build_labels(self, variables: Variables) -> dict[str, Any]:
        name, settings = self.name, self.settings
        kind, observed = variables[name].kind, variables.observed.get(name)
        if kind == "factor" or (observed is not None and observed.dtype.kind not in "biuf"):
            raise InputError(
                f"{name!r} is not numeric, so delta cannot be added to it. Use effects."
            )
        starts_at_observed = not settings.center and name not in settings.grid[0]
        if kind == "binary" and None in self.baselines and starts_at_observed:
            raise InputError(
                f"{name!r} is 0 or 1, so adding delta would put some rows out of range. Use "
                "effects, or set its initial value with at=."
            )
        rows = [(name, f"{delta:+.15g}", setting) for delta, setting, _ in self._list_cases()]
        return build_labels(rows, settings)

    def compute_means(self, jobs: Jobs, data: EvaluationData) -> tuple[FloatArray, Mask]:
        jobs, structure = (
            jobs._replace(averages_logs=self.comparison.averages_logs),
            data.variables.term_structure,
        )
        means = [
            _compute_endpoints(
                self, jobs, data.apply_setting(setting, self.settings.center), delta, baseline
            )
            for delta, setting, baseline in self._list_cases()
        ]
        column_mask = np.zeros((len(means), len(structure.columns)), bool)
        column_mask[:, structure.columns_by_variable[self.name]] = True
        return np.stack(means, axis=1), column_mask

    def _list_cases(self) -> list[tuple[float, dict[str, Any], float | None]]:
        return list(product(self.deltas, self.settings.grid, self.baselines))


def _compute_endpoints(
    change: ChangeRequest, jobs: Jobs, data: EvaluationData, delta: float, baseline: float | None
) -> FloatArray:
    """Return the mean probabilities before and after `delta` is added to the variable.

    The shape is (jobs, 2, 1 + parameters): each mean is followed by its gradient.
    """
    name, rows, structure = change.name, data.covariates, data.variables.term_structure
    is_linear = not any(factor.encode for factor in structure.factors_by_variable[name])
    if baseline is not None and is_linear and name not in rows.values:
        rows = rows.replace_values({name: np.zeros(1)})  # The initial value cancels out.
    before = rows.compute_columns(name)
    after = rows.replace_values({name: rows.get_value(name) + delta}).compute_columns(name)
    if baseline is None:
        request = Counterfactuals(structure.columns_by_variable[name], [before, after])
        return compute_averages(jobs, rows.build_matrix(), data.offset, data.groups, [request])

    # The baseline predictor `eta` is the coefficient of an extra last column of ones. The model's
    # columns are zero before the change, and equal to `shift` after it.
    eta_index = len(structure.columns)
    shapes = jobs.params[0, eta_index:]
    eta = link_evaluation.invert_link(jobs.link, np.array([baseline]), shapes)
    if np.isnan(eta[0]):
        value = format_value(baseline)
        raise InputError(f"from_probability={value} is outside the link's range. Choose another.")
    shift = {j: np.subtract(after.get(j, 0), before.get(j, 0), dtype=float) for j in after | before}
    assert change.solution is not None
    limits = PredictorLimits.from_solution(change.solution, extra_column_count=1)
    jobs = jobs._replace(params=np.insert(jobs.params, eta_index, eta, axis=1), limits=limits)
    unit_row = np.eye(1, eta_index + 1, eta_index)
    x = DesignMatrix((np.broadcast_to(unit_row, (rows.row_count, unit_row.size)),))
    means = compute_averages(jobs, x, None, data.groups, [Counterfactuals([], [{}, shift])])
    if not jobs.needs_gradients:
        return means
    # Implicit differentiation: `eta` depends on the shapes, since its probability is fixed.
    _, density, *by_shape = link_evaluation.compute_probabilities(jobs.link, eta, shapes)[:, 0]
    means[..., eta_index + 2 :] -= means[..., eta_index + 1, None] * np.array(by_shape) / density
    return np.delete(means, eta_index + 1, axis=2)
