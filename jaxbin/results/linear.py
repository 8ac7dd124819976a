"""The results of least-squares fits: linear probability and minimum chi-square models."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.data.covariance_options import CovarianceOptions, Vcov
from jaxbin.data.group_labels import replace_clusters
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.inference import linear_models
from jaxbin.inference.covariance import Covariance, require_estimable
from jaxbin.inference.hypothesis_tests import TestResult
from jaxbin.postestimation.goodness_of_fit import compute_efron_r2
from jaxbin.report.fit_summary import build_summary
from jaxbin.report.notes import describe_data, describe_errors
from jaxbin.report.page import Page
from jaxbin.report.text import format_count
from jaxbin.results.diagnostics import ChiSquareTest
from jaxbin.results.fitted_regression import FittedRegression


@dataclass(frozen=True, eq=False, repr=False)
class LinearFit(FittedRegression):
    """A linear probability model, from `jb.fit_lpm`. Its fitted values may lie outside [0, 1].

    It also has the members of [`Regression`][jaxbin.Regression], and these members of
    [`Fit`][jaxbin.Fit]: `status`, `nobs`, `rank`, `df_resid`, `term_tests`, `joint_test` and
    `model_test`.
    """

    _wls_weights: FloatArray | None  # None for OLS.
    n_moved: float
    """The number of observations whose first-step value WLS clipped into (0, 1)."""

    @property
    def method(self) -> str:
        """The estimator: `"ols"` or `"wls"`."""
        return "ols" if self._wls_weights is None else "wls"

    @property
    def n_outside(self) -> float:
        """The number of observations whose fitted value is outside [0, 1]."""
        total = float(sum(linear_models.count_out_of_range(self._model)))
        return int(total) if total.is_integer() else total

    @cached_property
    def r_squared(self) -> float:
        """The proportion of the outcome's variance explained, computed without the WLS weights."""
        return compute_efron_r2(self._model)

    @cached_property
    def sigma(self) -> float:
        """The residual standard error, computed without the WLS weights."""
        return math.sqrt(linear_models.compute_residual_variance(self._model, None))

    def with_vcov(
        self, vcov: Vcov | None = None, *, cluster: Any = None, df: float | None = None
    ) -> LinearFit:
        """Recompute the standard errors without refitting. An omitted argument takes its default.

        Args:
            vcov: The covariance estimator, as in `jb.fit_lpm`.
            cluster: One or two column names, or a label per row.
            df: The degrees of freedom of t and F tests.

        Returns:
            A new fit with the same estimates.
        """
        model = self._model.replace_design(replace_clusters(self._model.design, cluster))
        covariance = estimate_linear_covariance(model, vcov, df, self._wls_weights)
        return replace(self, _model=model, _covariance=covariance)

    def predict(
        self,
        newdata: Any = None,
        scale: Literal["response", "link"] = "response",
        *,
        offset: Any = None,
        clip: bool = False,
    ) -> pd.Series:
        """Predict the fitted value of each row.

        Args:
            newdata: The rows to predict, as in `Fit.predict`.
            scale: `"response"` or `"link"`, which are the same in a linear model.
            offset: The offset of `newdata`, as in `Fit.predict`.
            clip: Whether to clip the values to [0, 1].

        Returns:
            One value per row.
        """
        values = super().predict(newdata, scale, offset=offset)
        return values.clip(0, 1) if clip else values

    def predictions(self, *args: Any, clip: bool = False, **options: Any) -> pd.DataFrame:
        """Predict each row, with standard errors and confidence intervals.

        Args:
            *args: The positional arguments of `Fit.predictions`.
            clip: Whether to clip the estimates and confidence limits to [0, 1].
            **options: The keyword arguments of `Fit.predictions`.

        Returns:
            One row per input row, with `estimate`, `std_error`, `conf_low` and `conf_high`.
        """
        table = super().predictions(*args, **options)
        if clip:
            clipped_columns = ["estimate", "conf_low", "conf_high"]
            table[clipped_columns] = table[clipped_columns].clip(0, 1)
        return table

    def standardized(self, *args: Any, **options: Any) -> pd.DataFrame:
        """Raise `InputError`, because a linear probability model has no latent variable."""
        raise InputError("A linear probability model has no latent variable. See its effects.")

    def __repr__(self) -> str:
        return f"<LinearFit {self.method}: {self._short_formula}, n={self.nobs:,}>"

    @property
    def _display_name(self) -> str:
        return "LPM" if self._wls_weights is None else "LPM (WLS)"

    def _build_page(self, level: float = 0.95) -> Page:
        below, above = map(format_count, linear_models.count_out_of_range(self._model))
        range_note = f"Fitted values outside [0, 1]: {below} below and {above} above."
        measures = {
            "Observations": self.nobs,
            "R-squared": self.r_squared,
            "Residual df": self.df_resid,
            "Residual std. error": self.sigma,
        }
        title = f"Linear probability model ({self.method.upper()})"
        notes, tests = [range_note, *self._collect_notes()], [self.model_test()]
        model, table = self._model, self.tidy(level)
        return build_summary(model, self._covariance, table, level, title, notes, measures, tests)

    def _collect_notes(self) -> list[str]:
        weights_note = (
            "The weights are 1/(p(1 - p)) from OLS. Values of p not inside (0, 1) were set to "
            f"{linear_models.CLIP_MARGIN} or {1 - linear_models.CLIP_MARGIN}, "
            f"in {format_count(self.n_moved, 'observation')}."
        )
        covariance_note = describe_errors(self._covariance, self.terms, "least squares")
        notes = [covariance_note, *describe_data(self._model)]
        return notes if self._wls_weights is None else [weights_note, *notes]

    def _collect_statistics(self) -> dict[str, float]:
        return super()._collect_statistics() | {"r_squared": self.r_squared, "sigma": self.sigma}


def estimate_linear_covariance(
    model: Model, vcov: Any, df: Any, wls_weights: FloatArray | None
) -> Covariance:
    """Estimate the covariance of a linear probability model's coefficients.

    Args:
        model: The least-squares fit.
        vcov: The caller's unvalidated option. None selects HC1, as in Stata's robust `regress`, or
            the model-based covariance if `wls_weights` are the true inverse variances.
        df: The caller's unvalidated degrees of freedom, or None.
        wls_weights: The WLS weights, shape (row_count,), or None for OLS.
    """
    design = model.design
    is_wls_valid = wls_weights is not None and not design.sampling_design.quasi_likelihood_reason
    if vcov is None:  # A survey's variance has its own small-sample factor.
        vcov = "model" if is_wls_valid else "HC0" if design.survey else "HC1"
    variance = CovarianceOptions.from_arguments("expected", vcov, df=df)
    variance = variance.resolve_defaults(design.sampling_design, firth=False)
    require_estimable(design, variance, model.solution)
    covariance = linear_models.compute_linear_covariance(model, variance, wls_weights)
    # The bread of WLS does not apply to the model's own scores, which lack its weights.
    return covariance if wls_weights is None else replace(covariance, bread=None)


@dataclass(frozen=True, eq=False, repr=False)
class MinChi2Fit(FittedRegression):
    """Generalised least squares on link-transformed proportions, from `jb.fit_min_chi2`.

    It also has the members of [`Regression`][jaxbin.Regression], and these members of
    [`Fit`][jaxbin.Fit]: `status`, `nobs`, `rank`, `df_resid`, `term_tests`, `joint_test` and
    `model_test`.
    """

    chi2: float
    """The minimised weighted sum of squares."""
    n_corrected: float
    """The number of proportions of 0 or 1, which were adjusted by half a trial."""

    def fit_test(self) -> ChiSquareTest:
        """Test the fit against the saturated model.

        Returns:
            The test of `chi2` on the residual degrees of freedom.
        """
        return self._build_test(TestResult("Test of fit", self.chi2, self.df_resid))

    def __repr__(self) -> str:
        return f"<MinChi2Fit {self.link.name}: {self._short_formula}, n={self.nobs:,}>"

    @property
    def _display_name(self) -> str:
        return f"{super()._display_name} (GLS)"

    def _build_page(self, level: float = 0.95) -> Page:
        title = f"{super()._display_name} by minimum chi-square"
        measures = {"Observations": self.nobs, "Residual df": self.df_resid}
        model, tests = self._model, [self.model_test(), self.fit_test()]
        table, notes = self.tidy(level), self._collect_notes()
        return build_summary(model, self._covariance, table, level, title, notes, measures, tests)

    def _collect_notes(self) -> list[str]:
        notes = ["Standard errors are from generalised least squares.", *describe_data(self._model)]
        if self.n_corrected:
            corrected = format_count(self.n_corrected, "proportion")
            notes.append(f"{corrected} of 0 or 1 in m trials became 1/(2m) or 1 - 1/(2m).")
        return notes
