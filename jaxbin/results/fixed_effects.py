"""The result of a fit with absorbed effects."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from jaxbin.fitted.absorbed_model import AbsorbedModel
from jaxbin.fitted.group_effects import count_effects
from jaxbin.inference.linear_models import compute_residual_variance
from jaxbin.postestimation.goodness_of_fit import compute_efron_r2
from jaxbin.report.page import Page
from jaxbin.report.text import format_number
from jaxbin.results.grouped_fit import GroupedFit
from jaxbin.solvers.grouped.bias_correction import estimate_bias

_NO_TYPICAL_GROUP = "Use predict, effects or average_predictions."


@dataclass(frozen=True, eq=False, repr=False)
class FixedEffectsFit(GroupedFit):
    """A model with absorbed effects, from `jb.fit` or `jb.fit_lpm` with `"y ~ x | id + year"`.

    Its predictions and effects use each row's estimated effects. It has the members of
    [`GroupedFit`][jaxbin.GroupedFit].
    """

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """Each factor's effects by level, which are ±inf for a group with a constant outcome.

        The first factor includes the intercept. In each other, the first of every connected set of
        levels is zero.
        """
        grouping, effects = self._grouping, self._response_model.effects.values
        return {
            name: pd.Series(values, levels, name="estimate", copy=True).sort_index()
            for name, levels, values in zip(
                grouping.spec.names, grouping.levels, effects, strict=True
            )
        }

    @cached_property
    def r_squared(self) -> float:
        """The proportion of the outcome's variance that the terms and the effects explain."""
        return compute_efron_r2(self._response_model)

    @cached_property
    def sigma(self) -> float:
        """The residual standard error of a linear probability model, and otherwise NaN."""
        if self.link.has_likelihood:
            return math.nan
        return math.sqrt(compute_residual_variance(self._response_model, None, self._effect_count))

    def predictions(self, *args: Any, **options: Any) -> pd.DataFrame:
        """Raise `InputError`, because each effect rests on too few rows for an interval."""
        self._raise_undefined(
            "interval for one row, whose effects rest on few rows", _NO_TYPICAL_GROUP
        )

    def dose(self, *args: Any, **options: Any) -> pd.DataFrame:
        """Raise `InputError`, because a dose depends on the group."""
        self._raise_undefined("dose that is common to its groups", _NO_TYPICAL_GROUP)

    def relative_potency(self, *args: Any, **options: Any) -> pd.DataFrame:
        """Raise `InputError`, because a dose depends on the group."""
        self._raise_undefined("dose that is common to its groups", "Use estimate_function.")

    def standardized(self, *args: Any, **options: Any) -> pd.DataFrame:
        """Raise `InputError`, because the variance of the effects is not estimated."""
        self._raise_undefined("estimate of the latent variable's variance", _NO_TYPICAL_GROUP)

    @cached_property
    def _response_model(self) -> AbsorbedModel:
        return AbsorbedModel.from_model(self._model)

    @cached_property
    def _effect_count(self) -> int:
        return count_effects(
            self._grouping, self._groups.row_mask, range(len(self._grouping.codes))
        )

    @property
    def _parameter_count(self) -> float:
        return self.rank + self._effect_count

    @property
    def _display_name(self) -> str:
        return f"Fixed-effects {self.link.name if self.link.has_likelihood else 'LPM'}"

    def _collect_group_rows(self) -> dict[tuple[str, str], str]:
        return {("{} fixed effects", name): "Yes" for name in self._grouping.spec.names}

    def _collect_measures(self) -> dict[str, float]:
        if self.link.has_likelihood:
            return super()._collect_measures()
        measures = {"Observations": self.nobs, "Residual df": self.df_resid}
        return measures | {"R-squared": self.r_squared, "Residual std. error": self.sigma}

    def _collect_statistics(self) -> dict[str, float]:
        names = () if self.link.has_likelihood else ("r_squared", "sigma")
        return super()._collect_statistics() | {name: getattr(self, name) for name in names}

    def _build_fitted_page(self, level: float, tests: Any = ()) -> Page:
        page, model, solution = super()._build_fitted_page(level), self._model, self._model.solution
        response = model.design.response
        is_binomial = not response.fractional and response.sampling_weights is None
        if (
            not (self._has_likelihood_tests and is_binomial and solution.rank)
            or solution.separation
            or self.link.shapes
        ):
            return page
        if (bias := estimate_bias(model.design, self.link, solution)) is None:
            note = (
                "These groups are too small to correct the estimates' bias. Use jb.fit_conditional."
            )
            return replace(page, notes=[*page.notes, note])
        corrected = solution.estimates - bias
        cells = ["Corrected", *map(format_number, corrected)]
        rows = [[*row[:2], cell, *row[2:]] for row, cell in zip(page.rows, cells, strict=True)]
        note = (
            "Estimating the effects biases the estimates, the more so in small groups. Corrected "
            "shows those of bias_correction='analytical'."
        )
        return replace(page, rows=rows, notes=[*page.notes, note])
