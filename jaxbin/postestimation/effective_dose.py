"""Effective doses: the value of a variable that gives a stated probability, such as the LD50."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.optimize import brentq

from jaxbin.array_types import FloatArray
from jaxbin.data.validation import format_values, parse_choice
from jaxbin.data.variables.counterfactuals import Covariates
from jaxbin.errors import InputError
from jaxbin.execution import link_evaluation
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.fitted.evaluation_data import AtSettings
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.wald import compute_critical_value, parse_probabilities
from jaxbin.postestimation.effects.table_labels import build_labels

type _DoseFunction = Callable[[FloatArray], FloatArray]

_OBSERVED_GRID_SIZE = 129
_EXTRAPOLATION_FACTORS = np.geomspace(1e-12, 1e12, 241)  # Multiples of the largest observed dose.


def build_dose_table(
    model: Model,
    covariance: Covariance,
    p: Any,
    name: Any,
    settings: AtSettings,
    interval: Any,
    level: float,
) -> pd.DataFrame:
    """Return a table of effective doses, with a row for each setting and each probability in `p`.

    `name` is the dose variable, or None for the model's only continuous variable. `settings` fixes
    the other variables, by default at their means. `interval` is "delta" or "fieller".
    """
    use_fieller = parse_choice("interval", interval, ("delta", "fieller")) == "fieller"
    probabilities = parse_probabilities("p", p)
    critical = compute_critical_value(level, covariance.df)
    if (name := resolve_dose_name(model, name)) in settings.grid[0]:
        raise InputError(
            f"at gives a value for {name!r}, which is the dose to be found. Leave it out."
        )
    labels, rows = [], []
    for setting in settings.grid:
        curve = DoseResponse.from_setting(model, covariance, name, setting, settings.center)
        for probability in probabilities:
            labels.append((name, f"p = {probability:.15g}", setting))
            rows.append((probability, *curve.solve_dose(probability, critical, use_fieller)))
    column_names = ["probability", "estimate", "std_error", "conf_low", "conf_high"]
    columns = dict(zip(column_names, np.array(rows).T, strict=True))
    return pd.DataFrame(build_labels(labels, settings) | columns)


def resolve_dose_name(model: Model, name: Any) -> str:
    """Return `name` if it is a continuous variable or, for None, the only such variable."""
    variables = model.evaluation_data.variables
    names = variables.term_structure.factors_by_variable
    continuous = [key for key in names if variables[key].kind == "continuous"]
    if name is None and len(continuous) == 1:
        return continuous[0]
    if name is None or variables[name].kind != "continuous":
        raise InputError(
            "The dose must be one continuous variable; the model has "
            f"{format_values(continuous) or 'none'}. Name it with variable=."
        )
    return str(name)


class _Target(NamedTuple):
    """A value of the linear predictor to solve for."""

    value: float
    gradient: FloatArray  # In the parameters.
    description: str  # Of its probability, for messages.


class DoseResponse(NamedTuple):
    """The linear predictor as a function of the variable `name`, with the others as in `point`."""

    model: Model
    covariance: Covariance
    point: Covariates
    offset: FloatArray | None
    name: str

    @classmethod
    def from_setting(
        cls, model: Model, covariance: Covariance, name: str, setting: Any, center: str | None
    ) -> DoseResponse:
        """Fix the variables in `setting`, and the others at their `center`, by default the mean."""
        point = model.evaluation_data.apply_setting(setting, center or "mean")
        return cls(model, covariance, point.covariates, point.offset, name)

    @property
    def has_predictor(self) -> bool:
        """Whether the data determine the linear predictor, at the largest observed dose."""
        x = self._build_matrix(np.array(self._observed_range[1:]))
        return not np.isnan(self.model.require_solution().compute_predictor(x, None)[0])

    def build_row(self, dose: float) -> FloatArray:
        """Return the design's row at `dose`, of shape (columns,)."""
        return self._build_matrix(np.array([dose])).read(slice(None))[0]

    def solve_dose(self, p: float, critical: float, use_fieller: bool) -> tuple[float, ...]:
        """Return the dose, its standard error and its limits, or NaNs if no dose gives `p`."""
        return self._solve_target(self._build_target(p), critical, use_fieller)

    def match_row(self, row: FloatArray, critical: float) -> tuple[float, ...]:
        """Return `solve_dose` with Fieller's limits, for the estimated predictor of `row`."""
        solution = self.model.require_solution()
        (value,) = solution.compute_predictor(DesignMatrix((row[None],)), self.offset)
        target = _Target(value, np.r_[row, 0 * solution.shapes], "that of the reference")
        return self._solve_target(target, critical, use_fieller=True)

    def differentiate_dose(self, p: float) -> tuple[float, FloatArray]:
        """Return the dose that gives `p`, or NaN, and its gradient in the parameters."""
        target = self._build_target(p)
        if math.isnan(dose := self._solve_target(target, math.nan, use_fieller=False)[0]):
            return dose, target.gradient
        row = np.r_[self.build_row(dose), 0 * self.model.solution.shapes]
        return dose, (target.gradient - row) / self._compute_slope(dose)

    def _build_matrix(self, doses: FloatArray) -> DesignMatrix:
        return self.point.sweep_variable(self.name, doses).build_matrix()

    def _compute_slope(self, dose: float) -> float:
        slopes = self.point.sweep_variable(self.name, np.array([dose])).compute_derivatives(
            self.name
        )
        return sum(self.model.solution.coef[j] * slope[0] for j, slope in slopes.items())

    def _build_target(self, p: float) -> _Target:
        """Return the quantile `p` of the tolerances, which excludes any natural response."""
        link, solution = self.model.link.tolerance_link, self.model.require_solution()
        shapes, gradient = solution.shapes[: len(link.shapes)], np.zeros(solution.params.size)
        eta = link_evaluation.invert_link(link, np.array([p]), shapes)
        _, density, *by_shape = link_evaluation.compute_probabilities(link, eta, shapes)[:, 0]
        gradient[solution.coef.size :][: shapes.size] = -np.array(by_shape) / density
        return _Target(eta[0], gradient, f"{p:g}")

    def _solve_target(
        self, target: _Target, critical: float, use_fieller: bool
    ) -> tuple[float, ...]:
        solution = self.model.require_solution()

        def compute_residuals(doses: FloatArray) -> FloatArray:
            return solution.compute_predictor(self._build_matrix(doses), self.offset) - target.value

        def compute_residuals_and_errors(doses: FloatArray) -> tuple[FloatArray, FloatArray]:
            x = self._build_matrix(doses)
            gradients = np.pad(x.read(slice(None)), ((0, 0), (0, solution.shapes.size)))
            residuals = solution.compute_predictor(x, self.offset) - target.value
            return residuals, self.covariance.compute_std_errors(gradients - target.gradient)

        def compute_excess(doses: FloatArray) -> FloatArray:
            """Return values that are positive for the `doses` outside the confidence set.

            The delta method fixes the predictor's standard error at its value at the estimate.
            That gives a symmetric interval for the transformed dose that the model is linear in.
            """
            residuals, errors = compute_residuals_and_errors(doses)
            return np.abs(residuals) - critical * (errors if use_fieller else predictor_error)

        grid, bounds, residuals = self._evaluate_grid(compute_residuals)
        index = self._find_sign_change(grid, residuals, target.description)
        unidentified_mask = ~solution.estimated_mask[solution.kept_mask.size :]
        if index is None or target.gradient[solution.coef.size :][unidentified_mask].any():
            return (math.nan,) * 4
        dose = _find_root(compute_residuals, *grid[index : index + 2])
        predictor_error = compute_residuals_and_errors(np.array([dose]))[1][0]
        error = predictor_error / abs(self._compute_slope(dose))
        factors = self.point.variables.term_structure.factors_by_variable[self.name]
        if math.isnan(error + critical) or not (
            use_fieller or any(factor.encode for factor in factors)
        ):
            return dose, error, dose - critical * error, dose + critical * error
        # The grid on each side of the estimate, ordered outward.
        sides = np.r_[dose, grid[index::-1]], np.r_[dose, grid[index + 1 :]]
        rejected = [compute_excess(side) > 0 for side in sides]
        if rejected[0][0]:  # The predictor is discontinuous at `dose`, so no interval is valid.
            return dose, math.nan, math.nan, math.nan
        # If the slope is not significant, Fieller's set is two rays. Their convex hull is reported.
        is_unbounded = use_fieller and not all(mask.any() for mask in rejected)
        limits = list(bounds)
        for i, (side, mask) in enumerate(zip(sides, rejected, strict=True)):
            if mask[-1] if is_unbounded else mask.any():
                limits[i] = _find_root(compute_excess, *side[mask.argmax() - 1 :][:2])
        return dose, error, *limits

    @property
    def _observed_range(self) -> tuple[float, float]:
        observed = self.point.variables.observed.get(self.name, np.array([0.5, 1.0]))
        return float(observed.min()), float(observed.max())

    def _evaluate_grid(
        self, function: _DoseFunction
    ) -> tuple[FloatArray, tuple[float, float], FloatArray]:
        """Evaluate `function` on all reals, else on positive doses, else on the observed range.

        Returns:
            The widest of those grids on which the formula is defined, the bounds of the domain
            that it represents (NaN for the observed range), and the values of `function`.
        """
        low, high = self._observed_range
        observed_grid = np.linspace(low, high, _OBSERVED_GRID_SIZE)
        positive_grid = _EXTRAPOLATION_FACTORS * max(abs(low), abs(high))
        doses = np.unique(np.r_[-positive_grid, observed_grid, positive_grid])
        for lower_bound in (-math.inf, 0.0):
            with suppress(InputError):
                grid = doses[doses > lower_bound]
                return grid, (lower_bound, math.inf), function(grid)
        return observed_grid, (math.nan, math.nan), function(observed_grid)

    def _find_sign_change(self, grid: FloatArray, residuals: FloatArray, target: str) -> int | None:
        """Return the index before the only sign change, preferring those in the observed range."""
        low, high = self._observed_range
        signs = np.where(np.isfinite(residuals), residuals > 0, np.nan)
        indices = np.flatnonzero(np.abs(np.diff(signs)) == 1)
        inside = indices[(grid[indices] >= low) & (grid[indices + 1] <= high)]
        indices = inside if inside.size and self.name in self.point.variables.observed else indices
        if indices.size > 1:
            raise InputError(
                f"The probability reaches {target} at more than one value of {self.name!r}, "
                f"near {grid[indices[0]]:.3g} and {grid[indices[1]]:.3g}. See predictions."
            )
        return int(indices[0]) if indices.size else None


def _find_root(function: _DoseFunction, start: float, end: float) -> float:
    """Return the root of `function` between `start` and `end`, or NaN if it is undefined there."""
    evaluate = cache(lambda dose: float(function(np.array([dose]))[0]))
    # At a root on a grid point, one row and the whole grid may round to different signs.
    if not (product := np.sign(evaluate(start)) * evaluate(end)) < 0:
        return math.nan if math.isnan(product) else min(start, end, key=lambda d: abs(evaluate(d)))
    return float(brentq(evaluate, start, end, xtol=1e-14 * abs(end - start), disp=False))
