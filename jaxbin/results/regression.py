"""The base class of every model with coefficients, whether estimated or supplied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.data.linear_hypotheses import parse_hypothesis
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance, to_std_errors
from jaxbin.inference.hypothesis_tests import TestResult, run_wald_test, select_parameters
from jaxbin.inference.wald import build_wald_columns, exponentiate_columns
from jaxbin.postestimation.effects.comparisons import Comparison
from jaxbin.postestimation.effects.margin_tables import build_margin_table
from jaxbin.postestimation.effects.requests import AverageRequest, EffectsRequest, MarginRequest
from jaxbin.report.fit_statistics import get_maketables_defaults, get_maketables_value
from jaxbin.report.fit_summary import build_summary, capitalize_first
from jaxbin.report.notes import describe_data
from jaxbin.report.page import DisplayMixin, Page, SummaryText
from jaxbin.report.text import format_count, truncate_text
from jaxbin.results.diagnostics import ChiSquareTest
from jaxbin.results.evaluation import EvaluationMixin
from jaxbin.results.labels import label_matrix, label_vector
from jaxbin.solvers.solution import mask_covariance
lazy from jaxbin.execution.user_functions import differentiate_function
lazy from jaxbin.plot.accessors import ModelPlots
lazy from jaxbin.postestimation.effective_dose import build_dose_table
lazy from jaxbin.postestimation.effects.discrete_changes import ChangeRequest
lazy from jaxbin.postestimation.latent_variable import standardize_coefficients
lazy from jaxbin.postestimation.predictions import build_prediction_table, compute_predictions
lazy from jaxbin.postestimation.relative_potency import build_potency_table

type CovariateReference = Literal["observed", "mean", "median"] | None


@dataclass(frozen=True, eq=False, repr=False)
class Regression(EvaluationMixin, DisplayMixin):
    """A model with coefficients: the result of `jb.from_coefficients`, and the base of every fit.

    It has `link`, `terms`, `coef`, `se`, `vcov`, `plot`, `tidy`, `wald_test`, `estimate_function`,
    `predict`, `predictions`, `average_predictions`, `effects`, `change`, `dose`,
    `relative_potency`, `standardized`, `summary`, `validate`, `roc`, `classification`, `goodness`
    and `hosmer_lemeshow`, which are documented under [`Fit`][jaxbin.Fit]. It is immutable: each
    Series or frame that it returns is a copy.
    """

    _model: Model
    _covariance: Covariance

    @property
    def link(self) -> Link:
        """The link function."""
        return self._model.link

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the coefficients, followed by any shape parameters of the link."""
        return self._model.terms

    @property
    def coef(self) -> pd.Series:
        """The estimates: ±inf where they diverge, and NaN where aliased or undetermined."""
        return label_vector(self._model.solution.estimates, self.terms, "estimate")

    @property
    def se(self) -> pd.Series:
        """The standard errors of the estimates."""
        return label_vector(self._std_errors, self.terms, "std_error")

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance matrix of the estimates."""
        matrix = mask_covariance(self._covariance.matrix, self._defined_estimates)
        return label_matrix(matrix, self.terms)

    @property
    def plot(self) -> ModelPlots:
        """The plotting methods of this model, such as `fit.plot.probability("x")`."""
        return ModelPlots(self)

    def tidy(
        self,
        level: float = 0.95,
        interval: Literal["wald", "profile"] = "wald",
        *,
        exponentiate: bool = False,
        terms: str | list[str] | None = None,
    ) -> pd.DataFrame:
        """Return the coefficient table, with z or t tests and confidence intervals.

        Args:
            level: The confidence level.
            interval: `"wald"`, or `"profile"` for profile-likelihood intervals.
            exponentiate: Whether to exponentiate the estimates and intervals, which gives odds
                ratios for logit.
            terms: The formula terms or coefficients to include; all by default. The others are
                not profiled.

        Returns:
            One row per coefficient, with the columns `term`, `estimate`, `std_error`,
                `statistic`, `p_value`, `conf_low` and `conf_high`, and under CR2 `df`.
        """
        model = self._model
        term_mask = None if terms is None else select_parameters(model, terms)
        estimates = model.solution.estimates
        columns = build_wald_columns(estimates, self._std_errors, level, self._term_df)
        if parse_choice("interval", interval, ("wald", "profile")) == "profile":
            columns["conf_low"], columns["conf_high"] = self._find_profile_limits(level, term_mask)
        columns = exponentiate_columns(columns) if exponentiate else columns
        columns |= {"df": self._term_df.copy()} if np.ndim(self._term_df) else {}
        table = self._mask_invalid_tests(pd.DataFrame({"term": self.terms} | columns, copy=False))
        return table if term_mask is None else table[term_mask].reset_index(drop=True)

    def wald_test(
        self, hypothesis: str | list[str], level: float = 0.95, *, exponentiate: bool = False
    ) -> ChiSquareTest:
        """Test linear restrictions on the coefficients jointly.

        Args:
            hypothesis: The restrictions, such as `"a = b"` or `"a + 2 * b = 1, c = 0"`.
            level: The confidence level of the intervals in the result's `table`.
            exponentiate: Whether that table exponentiates its estimates and intervals, which gives
                odds ratios for logit.

        Returns:
            The joint test. Its `table` has an estimate and an interval for each restriction.
        """
        self._require_tests()
        parsed = parse_hypothesis(hypothesis, self.terms)
        test, contrasts, errors = run_wald_test(self._model, self._covariance, parsed)
        table = build_wald_columns(contrasts, errors, level, self._covariance.compute_df(parsed[0]))
        return self._build_test(test, exponentiate_columns(table) if exponentiate else table)

    def estimate_function(
        self, function: Callable[[Any], Any], level: float = 0.95
    ) -> pd.DataFrame:
        """Estimate any function of the coefficients, with delta-method standard errors.

        Args:
            function: A JAX function of the coefficient vector, which is indexed by position or by
                term. It returns a scalar, a vector or a dict of scalars.
            level: The confidence level.

        Returns:
            One row per output, with the columns of `tidy`. An output that depends on a coefficient
                that is not finite has no standard error.

        Examples:
            >>> import jaxbin as jb
            >>> fit = jb.fit("killed ~ log_dose", jb.datasets.beetles(), trials="exposed")
            >>> median = fit.estimate_function(lambda b: -b["Intercept"] / b["log_dose"])
            >>> median.estimate.round(2).item()
            1.77
        """
        coef = self._model.require_solution().estimates
        names, (values,), (jacobian,) = differentiate_function(
            function, coef[None], "function", self.terms
        )
        is_defined = np.isfinite(values) & ~jacobian[:, ~np.isfinite(coef)].any(axis=1)
        errors = np.where(is_defined, self._covariance.compute_std_errors(jacobian), np.nan)
        columns = build_wald_columns(values, errors, level, self._covariance.compute_df(jacobian))
        return self._mask_invalid_tests(pd.DataFrame({"term": names} | columns))

    def predict(
        self,
        newdata: Any = None,
        scale: Literal["response", "link"] = "response",
        *,
        offset: Any = None,
    ) -> pd.Series:
        """Predict the probability or the linear predictor of each row.

        Args:
            newdata: The rows to predict. The default is the model's input rows, including any
                that were dropped.
            scale: `"response"` for probabilities, or `"link"` for the linear predictor.
            offset: The offset of `newdata`. Required if the model's offset was an array.

        Returns:
            One value per row. It is NaN if a predictor is missing or the value is not estimable.
        """
        return compute_predictions(self._response_model, newdata, offset, scale)

    def predictions(
        self,
        newdata: Any = None,
        scale: Literal["response", "link"] = "response",
        *,
        offset: Any = None,
        interval: Literal["link", "delta"] = "link",
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Predict each row, with standard errors and confidence intervals.

        Args:
            newdata: The rows to predict, as in `predict`.
            scale: `"response"` for probabilities, or `"link"` for the linear predictor.
            offset: The offset of `newdata`, as in `predict`.
            interval: `"link"` transforms the interval of the linear predictor, so it stays within
                [0, 1]. `"delta"` gives the symmetric delta-method interval.
            level: The confidence level.

        Returns:
            One row per input row, with `estimate`, `std_error`, `conf_low` and `conf_high`.
        """
        return build_prediction_table(
            self._response_model, self._response_covariance, newdata, offset, scale, interval, level
        )

    def average_predictions(
        self,
        at: Any = None,
        by: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute the mean predicted probability over the rows, like Stata's `margins`.

        Args:
            at: The covariate values to evaluate at, as in `effects`.
            by: The subgroups to average within, as in `effects`.
            others: The values of the variables that `at` does not name, as in `effects`.
            comparison: The scale of the comparison, as in `effects`.
            hypothesis: Contrasts of the table's rows, as in `effects`.
            unconditional: Whether the covariates are a sample, as in `effects`.
            level: The confidence level. The interval is computed on the link scale.

        Returns:
            One row per setting of `at` and subgroup, with a standard error and an interval.
        """
        settings = self._response_model.parse_settings(at, others)
        request = AverageRequest(settings, Comparison.from_argument(comparison))
        return self._build_margin_table(request, by, level, hypothesis, unconditional)

    def effects(
        self,
        variables: str | list[str] | None = None,
        at: Any = None,
        by: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute each variable's marginal effect on the probability, through all of its terms.

        The effect is a derivative for a continuous variable, and a difference for a 0/1 variable
        or a factor.

        Args:
            variables: Column names in the data. The default is every variable in the model.
            at: The covariate values to evaluate at. By default, effects are averaged over the
                rows. `"mean"` or `"median"` evaluates them at one representative row. A dict, such
                as `{"age": [30, 50]}`, evaluates each combination of its values, and a frame each
                of its rows.
            by: One or more column names, or a label per row, to split the rows into subgroups.
            others: The values of the variables that `at` does not name: `"observed"` (default),
                `"mean"` or `"median"`.
            comparison: `"difference"`; `"ratio"` or `"odds_ratio"` of the mean probabilities, for
                one more unit of a continuous variable; or the mean `"elasticity"` or
                `"semi_elasticity"`, which are derivatives of log p.
            hypothesis: Replaces the table's rows by contrasts of them: `"pairwise"`,
                `"reference"`, `"sequential"`, a matrix with a row of weights for each contrast, or
                a JAX function of the estimates.
            unconditional: Whether the standard errors include the sampling variation of the
                covariates, as under Stata's `vce(unconditional)`.
            level: The confidence level.

        Returns:
            One row per variable, contrast, setting of `at` and subgroup, with delta-method
                standard errors, tests and intervals.
        """
        settings = self._response_model.parse_settings(at, others)
        request = EffectsRequest(variables, settings, Comparison.from_argument(comparison))
        return self._build_margin_table(request, by, level, hypothesis, unconditional)

    def change(
        self,
        variable: str,
        delta: float | list[float] = 1.0,
        at: Any = None,
        from_probability: float | list[float] | None = None,
        by: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute the change in probability when `delta` is added to a variable.

        Args:
            variable: The column name of the variable to change.
            delta: The increment, or a list of increments.
            at: The covariate values before the change, as in `effects`.
            from_probability: The probability of every row before the change, or a list of such
                probabilities, as an alternative to `at`.
            by: The subgroups to average within, as in `effects`.
            others: The values of the variables that `at` does not name, as in `effects`.
            comparison: The scale of the comparison, as in `effects`.
            hypothesis: Contrasts of the table's rows, as in `effects`.
            unconditional: Whether the covariates are a sample, as in `effects`.
            level: The confidence level.

        Returns:
            The changes, with standard errors, tests and intervals, and the columns
                `from_probability` and `to_probability`.

        Examples:
            >>> import jaxbin as jb
            >>> vote = jb.from_coefficients("y ~ x", {"Intercept": -1.62, "x": 1.73}, "probit")
            >>> vote.change("x", 0.5, from_probability=0.5).to_probability.round(4).item()
            0.8065
        """
        settings, solution = (
            self._response_model.parse_settings(at, others),
            self._response_model.solution,
        )
        request = ChangeRequest.from_arguments(
            variable, delta, settings, comparison, from_probability, solution
        )
        return self._build_margin_table(request, by, level, hypothesis, unconditional)

    def dose(
        self,
        p: float | list[float] = 0.5,
        variable: str | None = None,
        at: Any = None,
        *,
        interval: Literal["delta", "fieller"] = "delta",
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the effective dose, such as the LD50: the value that gives probability `p`.

        Args:
            p: The target probability, or a list of probabilities. With `natural_response`, it is
                that of the subjects who would not otherwise respond.
            variable: The column name of the dose. Optional if only one variable is continuous.
            at: The values of the other variables, as in `effects`. The default is their means.
            interval: `"delta"` or `"fieller"`. Under a transform such as `log(dose)`, the
                delta-method interval is computed on the transformed scale.
            level: The confidence level.

        Returns:
            The doses in the variable's original units, with standard errors and intervals. A dose
                is NaN if no value gives that probability.
        """
        settings, model = (
            self._response_model.parse_settings(at),
            self._response_model.materialize_rows(),
        )
        return build_dose_table(
            model, self._response_covariance, p, variable, settings, interval, level
        )

    def relative_potency(
        self,
        by: str | None = None,
        reference: Any = None,
        *,
        p: float | None = None,
        variable: str | None = None,
        at: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate each preparation's potency: the reference's dose over its own, at equal effect.

        Args:
            by: The factor that identifies the preparations. Optional if there is only one.
            reference: The level of the standard preparation. The default is the first.
            p: The response at which to compare the doses, if the curves are not parallel. The
                interval is then by the delta method on the log scale, and otherwise Fieller's.
            variable: The column name of the dose, as in `dose`.
            at: The values of the other variables, as in `dose`.
            level: The confidence level.

        Returns:
            One row per preparation and setting of `at`, with a standard error and an interval.
        """
        settings, model = (
            self._response_model.parse_settings(at),
            self._response_model.materialize_rows(),
        )
        return build_potency_table(
            model, self._response_covariance, by, reference, p, variable, settings, level
        )

    def standardized(
        self, kind: Literal["latent", "full", "error"] = "latent", level: float = 0.95
    ) -> pd.DataFrame:
        """Compute standardised slopes, which are comparable across links.

        Args:
            kind: `"latent"` divides by the standard deviation of the latent variable. `"full"`
                also standardises each column. `"error"` divides by the standard deviation of the
                latent error only: π/√3 for logit, and 1 for probit.
            level: The confidence level.

        Returns:
            One row per slope, with the columns of `tidy`.
        """
        model = self._response_model.materialize_rows()
        table = standardize_coefficients(model, self._response_covariance, kind, level)
        return self._mask_invalid_tests(table)

    def summary(self, level: float = 0.95) -> str:
        """Summarise the coefficients, the measures of fit and any caveats.

        Args:
            level: The confidence level.

        Returns:
            Text, which a notebook renders as HTML.
        """
        return SummaryText.from_page(self._build_page(level))

    def __repr__(self) -> str:
        return f"<Regression {self.link.name}: {self._short_formula}, given coefficients>"

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        table = self.tidy().set_index("term").drop(columns="df", errors="ignore")
        return table.set_axis(["b", "se", "t", "p", "ci95l", "ci95u"], axis=1)

    @property
    def __maketables_depvar__(self) -> str:
        return self._model.design.response.name

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return get_maketables_defaults(self._collect_statistics())

    def __maketables_stat__(self, key: str) -> Any:
        return get_maketables_value(key, self._collect_statistics(), self._covariance)

    @property
    def _display_name(self) -> str:
        """The model type, for a table heading or a legend."""
        return capitalize_first(self.link.name)

    @property
    def _short_formula(self) -> str:
        return truncate_text(self._model.design.formula or format_count(len(self.terms), "term"))

    def _build_margin_table(self, request: MarginRequest, *arguments: Any) -> pd.DataFrame:
        table = build_margin_table(
            self._response_model, self._response_covariance, request, *arguments
        )
        return self._mask_invalid_tests(table) if "p_value" in table else table

    def _build_page(self, level: float = 0.95) -> Page:
        title = f"{self._display_name} regression"
        table, notes = self.tidy(level), self._collect_notes()
        return build_summary(self._model, self._covariance, table, level, title, notes)

    def _collect_notes(self) -> list[str]:
        """Return the caveats that are printed below the estimates."""
        return ["The coefficients were given, not fitted.", *describe_data(self._model)]

    def _collect_statistics(self) -> dict[str, float]:
        """Return the fit statistics that need no pass over the data, keyed as in `jb.table`."""
        return {}

    def _collect_group_rows(self) -> dict[tuple[str, str], str]:
        """Return the cells of a table's rows on groups, keyed by label template and factor."""
        return {}

    def _build_test(
        self, test: TestResult, table: Mapping[str, Any] | None = None
    ) -> ChiSquareTest:
        """Wrap `test` as a public result, with covariance notes only if they affect it."""
        needs_covariance_notes = test.uses_covariance or self._covariance.dispersion != 1
        notes = self._collect_notes() if needs_covariance_notes else describe_data(self._model)
        return ChiSquareTest._from_result(test, table or {}, notes)

    @cached_property
    def _defined_estimates(self) -> FloatArray:
        """The estimates, with NaN where the clustered standard error is undefined."""
        estimates, undefined = self._model.solution.estimates, self._covariance.undefined_mask
        return estimates if undefined is None else np.where(undefined, np.nan, estimates)

    @cached_property
    def _term_df(self) -> Any:
        """The degrees of freedom of the coefficients' t tests: one number, or one for each."""
        if self._covariance.bias_reduction is None:
            return self._covariance.df
        return self._covariance.compute_df(np.eye(len(self.terms)))

    @cached_property
    def _std_errors(self) -> FloatArray:
        is_finite = np.isfinite(self._defined_estimates)
        return np.where(is_finite, to_std_errors(self._covariance.matrix.diagonal()), np.nan)

    def _mask_invalid_tests(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` unchanged. A subclass overrides this if its z tests can be invalid."""
        return table

    def _require_tests(self) -> None:
        if np.isnan(self._covariance.inner).all() and self._model.solution.failure is None:
            raise InputError("This model has no covariance matrix to test with. Pass vcov=.")

    def _find_profile_limits(self, level: float, term_mask: Mask | None) -> FloatArray:
        raise InputError("This model has no likelihood to profile. Use interval='wald'.")
