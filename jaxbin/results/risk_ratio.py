"""The result of a modified Poisson regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.data.covariance_options import CovarianceOptions, Vcov
from jaxbin.data.group_labels import replace_clusters
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import require_estimable
from jaxbin.report import notes
from jaxbin.report.fit_summary import build_summary
from jaxbin.report.page import Page
from jaxbin.results.covariance_estimation import estimate_covariance
from jaxbin.results.fitted_regression import FittedRegression


@dataclass(frozen=True, eq=False, repr=False)
class RiskRatioFit(FittedRegression):
    """A modified Poisson regression: the result of `jb.fit_risk_ratio`.

    Its coefficients are log risk ratios. It has no likelihood, so its tests are Wald tests.
    """

    _options: Options

    @classmethod
    def _from_model(cls, model: Model, options: Options, vcov: Any, df: Any) -> RiskRatioFit:
        """Validate the caller's `vcov` and `df`, and estimate the covariance of `model`."""
        design = model.design
        variance = CovarianceOptions.from_arguments("expected", vcov or "robust", df=df)
        if not variance.is_sandwich:
            raise InputError(
                "Poisson's variance is too large for a binary outcome, so vcov='model' is wrong. "
                "Omit vcov, or use jb.fit with link='log'."
            )
        if design.response.is_grouped and not design.clusters:
            raise InputError(
                "Robust standard errors need the individual outcomes, and these rows count trials. "
                "Use jb.fit with link='log', give each outcome a row with freq_weights, or pass "
                "cluster= if the rows are independent clusters."
            )
        require_estimable(design, variance, model.solution)
        options = options._replace(variance=variance)
        return cls(model, estimate_covariance(model, options), options)

    @property
    def n_outside(self) -> float:
        """The number of observations whose fitted risk exceeds 1."""
        frequencies = self._model.design.response.compute_frequencies()
        return float(np.sum(frequencies[self._model.get_predictor() > 1e-12]))

    def with_vcov(
        self, vcov: Vcov | None = None, *, cluster: Any = None, df: float | None = None
    ) -> RiskRatioFit:
        """Recompute the standard errors without refitting. An omitted argument takes its default.

        Args:
            vcov: The covariance estimator, as in `jb.fit_risk_ratio`.
            cluster: One or two column names, or a label per row.
            df: The degrees of freedom of t and F tests.

        Returns:
            A new fit with the same estimates.
        """
        model = self._model.replace_design(replace_clusters(self._model.design, cluster))
        return self._from_model(model, self._options, vcov, df)

    def standardized(self, *args: Any, **options: Any) -> pd.DataFrame:
        """Raise `InputError`, because a modified Poisson regression has no latent variable."""
        raise InputError("A modified Poisson regression has no latent variable. See its effects.")

    def __repr__(self) -> str:
        return f"<RiskRatioFit: {self._short_formula}, n={self.nobs:,}>"

    @property
    def _display_name(self) -> str:
        return "Modified Poisson"

    def _build_page(self, level: float = 0.95) -> Page:
        model, title = self._model, "Modified Poisson regression"
        measures = {"Observations": self.nobs, "Fitted risks above 1": self.n_outside}
        tests = [self.model_test()] if model.design.constant and self.rank > 1 else []
        note_lines = ["Estimates are log risk ratios.", *self._collect_notes()]
        return build_summary(
            model, self._covariance, self.tidy(level), level, title, note_lines, measures, tests
        )

    def _collect_notes(self) -> list[str]:
        error_note = notes.describe_errors(self._covariance, self.terms, "Poisson regression")
        return [error_note, *notes.describe_data(self._model)]
