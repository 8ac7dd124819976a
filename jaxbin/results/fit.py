"""The result of one maximum-likelihood fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.core.sampling import Method
from jaxbin.data.covariance_options import CovarianceOptions, Dispersion, Information, Vcov
from jaxbin.data.design import Design
from jaxbin.data.group_labels import replace_clusters
from jaxbin.data.options import (
    Firth,
    Options,
    parse_count,
    parse_firth,
    parse_method,
    parse_reps,
    parse_ridge_path,
)
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import (
    count_parameters,
    require_estimable,
)
from jaxbin.inference.hypothesis_tests import (
    HypothesisTester,
    TestResult,
    require_likelihood,
    require_no_ridge,
    select_parameters,
)
from jaxbin.inference.wald import compute_critical_value
from jaxbin.inference.wild_bootstrap import WildBootstrap
from jaxbin.postestimation import diagnostics, goodness_of_fit
from jaxbin.report import notes
from jaxbin.report.fit_summary import build_summary
from jaxbin.report.page import Page
from jaxbin.results.covariance_estimation import build_batch_options, estimate_covariance
from jaxbin.results.diagnostics import ChiSquareTest, PermutationTest, WildBootstrapTest
from jaxbin.results.fitted_regression import FittedRegression, TestKind
from jaxbin.results.labels import make_read_only, mask_tests
from jaxbin.solvers.solution import Solution
lazy from jaxbin.batch.bootstrap.resampling import OutcomeSimulator, ResamplingScheme
lazy from jaxbin.batch.bootstrap.task import Replicates, run_bootstrap
lazy from jaxbin.batch.bootstrap.user_statistic import UserStatistic
lazy from jaxbin.batch.permutation import PermutationResult, run_permutation_test
lazy from jaxbin.batch.validation import cross_validation
lazy from jaxbin.batch.validation.folds import assign_folds
lazy from jaxbin.execution.random_draws import resolve_seed
lazy from jaxbin.fitted.streamed_model import StreamedModel
lazy from jaxbin.inference.profile_intervals import compute_profile_limits
lazy from jaxbin.report.history import build_history_frame
lazy from jaxbin.results.bootstrap import Bootstrap

_INFLUENCE_COLUMNS = pd.Index(["leverage", "cooks_distance", "standardized_residual"], dtype=object)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FittedRegression):
    """A model fitted by maximum likelihood: the result of `jb.fit` and `jb.fit_arrays`.

    It is immutable: each Series or frame that it returns is a copy.
    """

    _options: Options
    _maximizes_likelihood: ClassVar[bool] = True

    @classmethod
    def _from_solution(cls, design: Design, options: Options, solution: Solution) -> Fit:
        """Build a fit from a `solution` just computed on `design`, whose data are thus current."""
        variance = options.variance.resolve_defaults(design.sampling_design, solution.firth)
        rereads_data = not variance.is_inverse_information(solution.firth)
        model_class = Model if design.stream is None else StreamedModel
        model = model_class(design, options.link, solution, assume_unchanged=rereads_data)
        return cls(model, estimate_covariance(model, options), options)

    @property
    def firth(self) -> bool:
        """Whether the estimates were computed with Firth's penalty."""
        return self._model.solution.firth

    @property
    def device(self) -> str:
        """The name of the device or devices that fitted the model."""
        return self._options.devices.name

    @property
    def dispersion(self) -> float:
        """The dispersion parameter: 1, unless the option `dispersion` sets or estimates it."""
        return self._covariance.dispersion

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimates, including grouped rows' binomial coefficients."""
        return self._model.solution.loglik + self._binomial_constant

    @property
    def penalized_loglik(self) -> float:
        """The maximised objective: the log-likelihood plus any penalty."""
        return self.loglik + self._model.solution.penalty

    @property
    def null_loglik(self) -> float:
        """The log-likelihood of the intercept-only model with the same offset and weights."""
        return self._model.null_loglik + self._binomial_constant

    @cached_property
    def deviance(self) -> float:
        """Twice the difference in log-likelihood between the saturated model and this one."""
        saturated_loglik = self._model.design.response.compute_saturated_loglik()
        return float(np.maximum(2 * (saturated_loglik - self._model.solution.loglik), 0))

    @property
    def aic(self) -> float:
        """The Akaike information criterion."""
        return 2 * self._parameter_count - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size."""
        return math.log(self.nobs or math.nan) * self._parameter_count - 2 * self.loglik

    @property
    def history(self) -> pd.DataFrame:
        """The iteration log: the log-likelihood, score norm and step length of each iteration.

        The score norm is in standard errors, and the step length is a fraction of the Newton step.
        """
        return build_history_frame(self._model.solution.log, self._binomial_constant)

    def with_vcov(
        self,
        vcov: Vcov | None = None,
        *,
        cluster: Any = None,
        information: Information | None = None,
        dispersion: Dispersion = 1,
        df: float | None = None,
    ) -> Fit:
        """Recompute the standard errors without refitting.

        The arguments are those of [`jb.fit`][jaxbin.fit]. All five are replaced: an omitted
        argument takes its default, and not the value in this fit. A survey's design is retained.

        Args:
            vcov: The covariance estimator.
            cluster: One or two column names, or a label per row.
            information: `"observed"`, `"expected"` or `"opg"`.
            dispersion: A positive number, or `"pearson"`.
            df: The degrees of freedom of t and F tests.

        Returns:
            A new fit with the same estimates.
        """
        variance = CovarianceOptions.from_arguments(information, vcov, dispersion, df)
        options = self._options._replace(variance=variance)
        model = self._model.replace_design(replace_clusters(self._model.design, cluster))
        require_estimable(model.design, variance, model.require_solution())
        return Fit(model, estimate_covariance(model, options), options)

    def link_test(self, test: TestKind = None) -> ChiSquareTest:
        """Test the link by Stukel's test for a heavier or lighter tail on each side.

        Args:
            test: `"score"`, `"lr"` or `"wald"`. The default is `"score"`, or `"wald"` if the
                standard errors are robust or clustered.

        Returns:
            A test on two degrees of freedom, or on one if the linear predictor has the same sign
                in every row.
        """
        return self._build_test(self._tester.test_link(test))

    def deviance_test(self) -> ChiSquareTest:
        """Test a fit to grouped data against the saturated model, by the deviance.

        Returns:
            A test on the residual degrees of freedom.
        """
        return self._test_goodness_of_fit("Deviance test", self.deviance)

    def pearson_test(self) -> ChiSquareTest:
        """Test a fit to grouped data against the saturated model, by Pearson's statistic.

        Returns:
            A test on the residual degrees of freedom.
        """
        statistic = self._model.fold_blocks(goodness_of_fit.compute_pearson_chi2)
        return self._test_goodness_of_fit("Pearson test", statistic)

    def residuals(
        self,
        kind: Literal["deviance", "pearson", "response", "quantile"] = "deviance",
        *,
        seed: int | None = None,
    ) -> pd.Series:
        """Compute residuals.

        Args:
            kind: The residual type. `"quantile"` gives randomised quantile residuals.
            seed: The random seed for quantile residuals.

        Returns:
            One value per input row, with NaN for the rows that the fit did not use.
        """
        model = self._model.materialize_rows()
        values = model.design.expand_rows(diagnostics.compute_residuals(model, kind, seed))
        return pd.Series(values, model.design.labels, name="residual", copy=False)

    def influence(self) -> pd.DataFrame:
        """Compute influence diagnostics.

        Returns:
            The `leverage`, `cooks_distance` and `standardized_residual` (Pearson's) of each input
                row, with NaN for the rows that the fit did not use.
        """
        model = self._model.materialize_rows()
        design, columns = model.design, _INFLUENCE_COLUMNS.view()
        values = diagnostics.compute_influence(
            model, self._options, self.dispersion, self._parameter_count
        )
        return pd.DataFrame(design.expand_rows(values).T, design.labels, columns, copy=False)

    def bootstrap(
        self,
        reps: int = 2000,
        kind: Literal["pairs", "cluster", "stratified", "bayesian", "parametric"] = "pairs",
        *,
        cluster: Any = None,
        strata: Any = None,
        statistic: Callable[[Any], Any] | None = None,
        firth: Firth | None = None,
        seed: int | None = None,
        devices: Any = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Refit the model to resamples of its data.

        Args:
            reps: The number of replicates.
            kind: What is drawn: rows (`"pairs"`), clusters (`"cluster"`), rows within strata
                (`"stratified"`), Dirichlet weights (`"bayesian"`), or outcomes from the fitted
                model (`"parametric"`).
            cluster: A column name or a label per row, to resample entire clusters. The default is
                the fit's clusters, if it has any.
            strata: A column name or a label per row, to resample within strata. For
                `kind="stratified"` the default is the outcome.
            statistic: A function of the coefficients, as in `Bootstrap.apply`.
            firth: `"fallback"` penalises only the separated replicates. By default, the replicates
                use Firth's penalty if this fit does.
            seed: The random seed. Replicate r depends only on `seed` and r.
            devices: The JAX devices to distribute the replicates over, as in `jb.fit`. The default
                is the fit's devices.
            progress: Whether to show a progress bar. By default, it appears after one second.

        Returns:
            The replicates, with standard errors and confidence intervals.
        """
        model, solution = self._model.materialize_rows(), self._model.require_solution()
        reps, seed = parse_reps(reps), resolve_seed(seed)
        scheme = ResamplingScheme.from_arguments(model.design, kind, cluster, strata)
        firth = self.firth if firth is None else parse_firth(firth)
        if (firth is True) != self.firth or (firth and self._options.ridge):
            raise InputError(
                f"firth={firth!r} would give the replicates a different estimator from the fit's. "
                f"Fit again with firth={firth is True}, and bootstrap that."
            )
        require_memory(reps * (16.0 * len(self.terms) + 32), f"{reps:,} replicates", "Reduce reps.")
        if statistic is not None:  # Validate `statistic` before fitting any replicate.
            UserStatistic(statistic, self.terms).compute_names(solution.estimates)
        options = build_batch_options(self._options, "A bootstrap", model, reps, devices)._replace(
            firth=firth
        )

        def build_result(replicates: Replicates) -> Bootstrap:
            result = Bootstrap._from_replicates(model, options, scheme, seed, replicates)
            return result if statistic is None else result.apply(statistic)

        return run_bootstrap(model, options, scheme, reps, seed, build_result, progress)

    def cross_validate(
        self,
        folds: Any = 10,
        repeats: int = 1,
        ridge: Any = None,
        *,
        level: float = 0.95,
        seed: int | None = None,
        devices: Any = None,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Measure how well the model predicts each fold of its rows when fitted to the others.

        Args:
            folds: The number of folds, which are stratified by outcome and keep clusters whole.
                Or a column name, or a label per row.
            repeats: The number of random splits, whose measures are averaged.
            ridge: A ridge penalty to use instead of the fit's, or a list of them. All use the same
                folds.
            level: The confidence level.
            seed: The random seed of the splits.
            devices: The JAX devices to distribute the folds over, as in `bootstrap`.
            progress: Whether to show a progress bar. By default, it appears after one second.

        Returns:
            The table of `validate` for the pooled out-of-fold predictions. With a list for
                `ridge`, its index has the levels `ridge` and `measure`.
        """
        model, solution = self._model.materialize_rows(), self._model.require_solution()
        model.require_unchanged()
        compute_critical_value(level)  # Validates `level` before any fitting.
        design, labels = assign_folds(
            model.design, folds, parse_count("repeats", repeats), resolve_seed(seed)
        )
        fit_count = len(labels) * int(labels.max() + 1)
        options = build_batch_options(self._options, "Cross-validation", model, fit_count, devices)
        strengths = parse_ridge_path(options.ridge if ridge is None else ridge, self.firth)
        candidates = [
            (options._replace(ridge=strength), solution if strength == options.ridge else None)
            for strength in strengths
        ]
        tables = cross_validation.cross_validate(design, labels, candidates, level, progress)
        return pd.concat(tables, keys=strengths, names=["ridge"]) if np.ndim(ridge) else tables[0]

    def permutation_test(
        self,
        term: str | list[str],
        reps: int = 1999,
        *,
        seed: int | None = None,
        devices: Any = None,
        progress: bool | None = None,
    ) -> PermutationTest:
        """Test that a term is zero, by permuting its residuals from the other terms.

        They are permuted within any clusters or, if the term is constant in each, between them.

        Args:
            term: The name of a formula term or of a coefficient, or a list to test jointly.
            reps: The number of permutations.
            seed: The random seed.
            devices: The JAX devices to distribute the permutations over, as in `bootstrap`.
            progress: Whether to show a progress bar. By default, it appears after one second.

        Returns:
            The likelihood-ratio statistic, with the p-value (1 + exceedances) / (1 + `reps`).
        """
        model, reps, seed = self._model.materialize_rows(), parse_reps(reps), resolve_seed(seed)
        model.require_solution()
        model.require_unchanged()
        require_no_ridge(self._options)
        tested_mask, shape_mask = np.split(
            select_parameters(model, term), [len(model.design.terms)]
        )
        if shape_mask.any() or (
            model.design.constant and tested_mask[model.design.constant.column]
        ):
            raise InputError(
                "An intercept or a link's shape has no values to permute. Use joint_test."
            )
        options = build_batch_options(self._options, "A permutation test", model, reps, devices)

        def build_result(result: PermutationResult) -> PermutationTest:
            name = f"Permutation test of {term if isinstance(term, str) else ', '.join(term)}"
            caveats = [
                f"The residuals of {result.scheme} were permuted.",
                *notes.describe_data(model),
            ]
            test = name, result.statistic, result.df, math.inf, result.p_value
            return PermutationTest(*test, {}, caveats, make_read_only(result.replicates), seed)

        return run_permutation_test(model, options, tested_mask, reps, seed, build_result, progress)

    def wild_bootstrap_test(
        self,
        term: str | list[str],
        value: float = 0.0,
        reps: int = 9999,
        *,
        seed: int | None = None,
    ) -> WildBootstrapTest:
        """Test a term of a clustered fit by the wild score bootstrap, with the null imposed.

        Args:
            term: The name of a formula term or of a coefficient, or a list to test jointly.
            value: The null value of each tested coefficient.
            reps: The number of replicates.
            seed: The random seed.

        Returns:
            The cluster-robust score statistic, its p-value and, for one coefficient, `conf_int`.
        """
        model, reps, seed = self._model.materialize_rows(), parse_reps(reps), resolve_seed(seed)
        model.require_solution()
        model.require_unchanged()
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise InputError(f"value={value!r} must be a finite number.")
        tested_mask = select_parameters(model, term)
        bootstrap = WildBootstrap(model, self._options, tested_mask, reps, seed)
        subject = f"{term if isinstance(term, str) else ', '.join(term)} = {value:g}"
        return WildBootstrapTest._from_bootstrap(subject, bootstrap, value)

    def simulate(
        self, reps: int = 1, *, method: Method = "probability", seed: int | None = None
    ) -> NumericArray:
        """Draw outcomes from the fitted model.

        Args:
            reps: The number of outcome vectors.
            method: `"probability"`, `"latent"` or `"utility"`, as in `jb.simulate`.
            seed: The random seed. The parametric bootstrap draws the same outcomes from it.

        Returns:
            Integers of shape `(reps, rows used)`, as `jb.fit_many` accepts them: 0 or 1, or a
                row's total successes over its trials and frequency weight.
        """
        model = self._model.materialize_rows()
        design, shapes, reps = model.design, model.require_solution().shapes, parse_reps(reps)
        require_memory(10.0 * reps * len(design.x), f"{reps:,} sets of outcomes", "Reduce reps.")
        eta, method = model.get_predictor(), parse_method(method, self.link)
        simulator = OutcomeSimulator.from_design(design, self.link, eta, shapes, method)
        return simulator(resolve_seed(seed), np.arange(reps)).astype(np.int64)

    def __repr__(self) -> str:
        return f"<Fit {self.link.name}: {self._short_formula}, n={self.nobs:,}, {self.status}>"

    def _build_page(self, level: float = 0.95) -> Page:
        model = self._model
        if model.solution.failure is not None:
            return Page(f"No fit ({self.status}). {model.solution.failure}")
        measures = {
            "Observations": self.nobs,
            "Log-likelihood": self.loglik,
            "Null log-likelihood": self.null_loglik,
            "Deviance": self.deviance,
            "Parameters": self._parameter_count,
            "Residual df": self.df_resid,
            "AIC": self.aic,
            "BIC": self.bic,
        }
        # Otherwise the model test is undefined or needs a refit, which is too slow for a summary.
        is_penalized = self._options.is_penalized or self.firth
        has_model_test = not is_penalized and model.design.constant and self.rank > 1
        title = f"{self._display_name}{'-binomial' * model.link.has_boundary} regression"
        note_lines = [notes.describe_convergence(model, self._options), *self._collect_notes()]
        tests, table = [self.model_test()] if has_model_test else [], self.tidy(level)
        return build_summary(
            model, self._covariance, table, level, title, note_lines, measures, tests
        )

    def _collect_notes(self) -> list[str]:
        if (failure := self._model.solution.failure) is not None:
            return [f"No fit. {failure}"]
        model, ridge = self._model, self._options.ridge
        penalties = notes.describe_penalties(self.firth, ridge, model.solution.used_firth_fallback)
        error_note = notes.describe_errors(self._covariance, self.terms)
        return [*penalties, error_note, *notes.describe_data(model)]

    def _collect_statistics(self) -> dict[str, float]:
        names = "loglik", "null_loglik", "deviance", "aic", "bic"
        statistics = super()._collect_statistics() | {name: getattr(self, name) for name in names}
        return statistics | {"mcfadden": goodness_of_fit.compute_mcfadden(self._model)}

    @cached_property
    def _binomial_constant(self) -> float:
        """The sum of the log binomial coefficients, which the solver's log-likelihood omits."""
        return self._model.design.response.compute_binomial_constant()

    @property
    def _parameter_count(self) -> float:
        return count_parameters(self._model, self._options)

    @property
    def _tester(self) -> HypothesisTester:
        return HypothesisTester(self._model, self._covariance, self._options, estimate_covariance)

    def _mask_invalid_tests(self, table: pd.DataFrame) -> pd.DataFrame:
        return mask_tests(table) if self._options.ridge else table

    def _require_tests(self) -> None:
        require_no_ridge(self._options)

    def _find_profile_limits(self, level: float, term_mask: Mask | None) -> FloatArray:
        require_no_ridge(self._options)
        sampling_design = self._model.design.sampling_design
        require_likelihood(sampling_design, "a profile interval", "Use interval='wald'.")
        return compute_profile_limits(self._model, self._options, self.dispersion, level, term_mask)

    def _test_goodness_of_fit(self, name: str, statistic: float) -> ChiSquareTest:
        self._model.require_solution()
        if reason := goodness_of_fit.get_untestable_reason(self._model):
            raise InputError(f"The deviance and Pearson tests are not valid for this fit. {reason}")
        return self._build_test(TestResult(name, statistic, self.df_resid))
