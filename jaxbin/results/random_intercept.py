"""The result of a fit with a random intercept."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxbin.batch.solver import solve_member
from jaxbin.data.validation import parse_choice
from jaxbin.execution.link_evaluation import compute_probabilities
from jaxbin.fitted.averaged_model import build_averaged_model
from jaxbin.fitted.group_effects import find_levels
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.grouped_inference import compute_joint_covariance
from jaxbin.inference.hypothesis_tests import TestResult
from jaxbin.postestimation.latent_variable import compute_error_moments
from jaxbin.postestimation.predictions import SERIES_NAMES, compute_predictions, require_scale
from jaxbin.report.page import Page
from jaxbin.report.text import format_number
from jaxbin.results.diagnostics import ChiSquareTest
from jaxbin.results.grouped_fit import GroupedFit


@dataclass(frozen=True, eq=False, repr=False)
class RandomInterceptFit(GroupedFit):
    """A model with a normal intercept for each group, from `jb.fit` with `"y ~ x + (1 | id)"`.

    Its coefficients are conditional on the group. Its `predictions`, effects, doses and plots are
    averaged over the distribution of the intercepts. It has the members of
    [`GroupedFit`][jaxbin.GroupedFit].
    """

    @property
    def random_sd(self) -> float:
        """The intercepts' standard deviation, which may be 0; NaN if all rows are separated."""
        return float(self._groups.sd)

    @property
    def icc(self) -> float:
        """The intraclass correlation of the latent variable; NaN if the link has no variance."""
        error_variance = compute_error_moments(self.link, tuple(self._model.solution.shapes))[1, 0]
        return float(self.random_sd**2 / (self.random_sd**2 + error_variance))

    @property
    def random_effects(self) -> pd.Series:
        """The conditional mode of each group's intercept, by label."""
        values = self.random_sd * self._groups.modes
        return pd.Series(values, self._grouping.levels[0], name="estimate").sort_index()

    def variance_test(self) -> ChiSquareTest:
        """Test that the variance of the intercepts is zero, by the likelihood ratio.

        Returns:
            A test whose p-value is from an equal mixture of chi-squares on 0 and 1 df.
        """
        model = self._model
        plain = solve_member(replace(model.design, grouping=None), self._options)
        statistic = max(2 * (model.solution.loglik - plain.loglik), 0.0) if self.random_sd else 0.0
        test = self._build_test(
            TestResult("Boundary likelihood-ratio test of no variance", statistic, 1)
        )
        return replace(test, p_value=test.p_value / 2 if statistic else 1.0)

    def predict(
        self,
        newdata: Any = None,
        scale: Literal["response", "link"] = "response",
        *,
        offset: Any = None,
        groups: Literal["conditional", "average"] = "conditional",
    ) -> pd.Series:
        """Predict the probability or the linear predictor of each row.

        Args:
            newdata: The rows to predict, as in `Fit.predict`.
            scale: `"response"` for probabilities, or `"link"` for the linear predictor.
            offset: The offset of `newdata`, as in `Fit.predict`.
            groups: `"conditional"` adds the intercept of each row's group, and `"average"` averages
                over the intercepts' distribution. A row of a new group is always averaged.

        Returns:
            One value per row.
        """
        require_scale(scale)
        if parse_choice("groups", groups, ("conditional", "average")) == "average":
            return super().predict(newdata, scale, offset=offset)
        model = self._response_model
        eta = compute_predictions(model, newdata, offset, "link")
        (codes,) = find_levels(self._model.design, newdata)
        values = (
            eta.to_numpy()
            + np.append(np.nan_to_num(self.random_sd) * self._groups.modes, 0.0)[codes]
        )
        if scale != "link":
            for link, mask in ((self.link, codes >= 0), (model.link, codes < 0)):
                if mask.any():
                    values[mask] = compute_probabilities(link, values[mask], model.solution.shapes)[
                        0
                    ]
        return pd.Series(values, eta.index, name=SERIES_NAMES[scale])

    @cached_property
    def _response_model(self) -> Model:
        return build_averaged_model(self._model)

    @cached_property
    def _response_covariance(self) -> Covariance:
        if np.isnan(self.random_sd):
            return self._covariance
        return compute_joint_covariance(self._model, self._covariance.options)

    @property
    def _parameter_count(self) -> float:
        return self.rank + 1

    @property
    def _display_name(self) -> str:
        return f"Random-intercept {self.link.name}"

    def _collect_group_rows(self) -> dict[tuple[str, str], str]:
        return {
            ("SD of {} intercepts", self._grouping.spec.names[0]): format_number(self.random_sd)
        }

    def _collect_measures(self) -> dict[str, float]:
        measures = {"SD of intercepts": self.random_sd, "Intraclass correlation": self.icc}
        return super()._collect_measures() | measures

    def _build_fitted_page(self, level: float, tests: Any = ()) -> Page:
        return super()._build_fitted_page(level, [self.variance_test()])
