"""The base class of the results of models of grouped rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.covariance_options import CovarianceOptions, Dispersion, Information, Vcov
from jaxbin.data.group_labels import replace_clusters
from jaxbin.data.groups import Grouping, GroupKind
from jaxbin.data.options import Options, parse_reps
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory
from jaxbin.fitted.group_effects import count_groups
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import require_estimable
from jaxbin.inference.grouped_inference import (
    GroupedTester,
    compute_grouped_covariance,
    count_observations,
    require_nested_groups,
)
from jaxbin.inference.hypothesis_tests import require_likelihood
from jaxbin.report import notes
from jaxbin.report.fit_summary import build_summary
from jaxbin.report.group_notes import describe_groups
from jaxbin.report.page import Page
from jaxbin.results.fitted_regression import FittedRegression
from jaxbin.solvers.solution import GroupEstimates
lazy from jaxbin.batch.bootstrap.group_resampling import GroupResampler
lazy from jaxbin.batch.bootstrap.resampling import ResamplingScheme
lazy from jaxbin.batch.bootstrap.user_statistic import UserStatistic
lazy from jaxbin.data.formula.grouped_design import require_supported_options
lazy from jaxbin.execution.random_draws import resolve_seed
lazy from jaxbin.inference.profile_intervals import compute_profile_limits
lazy from jaxbin.report.history import build_history_frame
lazy from jaxbin.results.bootstrap import Bootstrap
lazy from jaxbin.results.grouped_bootstrap import GroupedBootstrap


@dataclass(frozen=True, eq=False, repr=False)
class GroupedFit(FittedRegression):
    """The base of `FixedEffectsFit`, `ConditionalFit` and `RandomInterceptFit`.

    It also has the members of [`Regression`][jaxbin.Regression], and these members of
    [`Fit`][jaxbin.Fit]: `status`, `rank`, `df_resid`, `term_tests`, `variable_tests`, `joint_test`
    and `model_test`. A method that a model does not define raises `InputError` with the reason.
    """

    _options: Options

    @property
    def nobs(self) -> float:
        """The number of observations, without those of groups dropped for a constant outcome."""
        return count_observations(self._model)

    @property
    def n_groups(self) -> dict[str, int]:
        """The number of groups of each factor, without those that were dropped."""
        counts = count_groups(self._grouping, self._groups.row_mask)
        return dict(zip(self._grouping.spec.names, counts, strict=True))

    @property
    def device(self) -> str:
        """The name of the device that fitted the model."""
        return self._options.devices.name

    @cached_property
    def loglik(self) -> float:
        """The log-likelihood at the estimates, including grouped rows' binomial coefficients."""
        if not self.link.has_likelihood:
            return math.nan
        return self._model.solution.loglik + self._model.design.response.compute_binomial_constant()

    @property
    def aic(self) -> float:
        """The Akaike information criterion. It counts any absorbed effects, or a random SD."""
        return 2 * self._parameter_count - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size."""
        return math.log(self.nobs or math.nan) * self._parameter_count - 2 * self.loglik

    @property
    def history(self) -> pd.DataFrame:
        """The iteration log, as in `Fit.history`."""
        constant = self._model.design.response.compute_binomial_constant()
        return build_history_frame(self._model.solution.log, constant)

    def with_vcov(
        self,
        vcov: Vcov | None = None,
        *,
        cluster: Any = None,
        information: Information | None = None,
        dispersion: Dispersion = 1,
        df: float | None = None,
    ) -> Self:
        """Recompute the standard errors without refitting. An omitted argument takes its default.

        Args:
            vcov: `"model"`, `"robust"`, `"HC0"` or `"HC1"`.
            cluster: One or two column names, or a label per row.
            information: `"observed"` or, with absorbed effects, `"expected"`.
            dispersion: With absorbed effects, a positive number or `"pearson"`.
            df: The degrees of freedom of t and F tests.

        Returns:
            A new fit with the same estimates.
        """
        vcov = vcov or (None if self.link.has_likelihood else "HC1")
        variance = CovarianceOptions.from_arguments(information, vcov, dispersion, df)
        options = self._options._replace(variance=variance)
        require_supported_options(self._grouping.spec, options)
        model = self._model.replace_design(replace_clusters(self._model.design, cluster))
        require_estimable(model.design, variance, model.require_solution())
        covariance = compute_grouped_covariance(model, options)
        return replace(self, _model=model, _covariance=covariance, _options=options)

    def bootstrap(
        self,
        reps: int = 2000,
        kind: str = "cluster",
        *,
        cluster: Any = None,
        statistic: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Refit the model, with any bias correction, to resamples of whole clusters.

        Args:
            reps: The number of replicates.
            kind: Only `"cluster"`, since resampling rows would change the groups.
            cluster: A column name or a label per row. The default is the fit's clusters, or else
                the groups of the first factor.
            statistic: A function of the coefficients, as in `Bootstrap.apply`.
            seed: The random seed. Replicate r depends only on `seed` and r.
            progress: Whether to show a progress bar. By default, it appears after one second.

        Returns:
            The replicates of the coefficients. They have no `weights` and no `validate`.
        """
        model, reps, seed = self._model, parse_reps(reps), resolve_seed(seed)
        if kind != "cluster":
            raise InputError(f"kind={kind!r} would split the groups. Use kind='cluster'.")
        if statistic is not None:
            UserStatistic(statistic, self.terms).compute_names(model.require_solution().estimates)
        if cluster is None and not model.design.clusters:
            cluster = self._grouping.codes[0]
        scheme = ResamplingScheme.from_arguments(model.design, kind, cluster, None)
        assert scheme.clusters is not None
        if self._grouping.spec.kind is not GroupKind.ABSORBED:
            require_nested_groups(model, [scheme.clusters])
        require_memory(reps * (16.0 * len(self.terms) + 32), f"{reps:,} replicates", "Reduce reps.")

        def build_result(replicates: Any) -> Bootstrap:
            result = GroupedBootstrap._from_replicates(
                model, self._options, scheme, seed, replicates, self
            )
            return result if statistic is None else result.apply(statistic)

        model.require_solution()
        resampler = GroupResampler(model, self._options, scheme.clusters, reps, seed)
        return resampler.fit_replicates(build_result, progress)

    def vif(self) -> pd.DataFrame:
        """Raise `InputError`, because variance inflation is defined for a model without groups."""
        self._raise_undefined("variance inflation factors", "Fit without the groups for those.")

    def __repr__(self) -> str:
        description = f"{self._short_formula}, n={self.nobs:,}, {self.status}"
        return f"<{type(self).__name__} {self.link.name}: {description}>"

    @property
    def _grouping(self) -> Grouping:
        assert self._model.design.grouping is not None
        return self._model.design.grouping

    @property
    def _groups(self) -> GroupEstimates:
        groups = self._model.require_solution().groups
        assert groups is not None
        return groups

    @property
    def _has_likelihood_tests(self) -> bool:
        return self.link.has_likelihood and not self._grouping.spec.bias_correction

    @property
    def _tester(self) -> GroupedTester:
        options = self._options if self._has_likelihood_tests else None
        return GroupedTester(self._model, self._covariance, options)

    def _raise_undefined(self, subject: str, remedy: str) -> NoReturn:
        raise InputError(f"A model with {self._grouping.spec.kind} has no {subject}. {remedy}")

    def _select_likelihood_rows(self, newdata: Any, y: Any, options: Any) -> Model:
        if newdata is None:
            self._raise_undefined(
                "pseudo-R² or calibration test of its own rows", "Use aic, or pass newdata."
            )
        return super()._select_likelihood_rows(newdata, y, options)

    def _build_margin_table(self, request: Any, *arguments: Any) -> pd.DataFrame:
        if arguments[-1]:
            self._raise_undefined("unconditional standard errors", "Omit unconditional.")
        return super()._build_margin_table(request, *arguments)

    def _find_profile_limits(self, level: float, term_mask: Mask | None) -> FloatArray:
        if not self._has_likelihood_tests:
            return super()._find_profile_limits(level, term_mask)
        require_likelihood(self._model.design.sampling_design, "a profile interval", "Use 'wald'.")
        dispersion = self._covariance.dispersion
        return compute_profile_limits(self._model, self._options, dispersion, level, term_mask)

    def _collect_measures(self) -> dict[str, float]:
        """Return the even number of statistics that the summary shows, by label."""
        return {
            "Observations": self.nobs,
            "Log-likelihood": self.loglik,
            "AIC": self.aic,
            "BIC": self.bic,
        }

    def _collect_statistics(self) -> dict[str, float]:
        if self._model.solution.failure is not None:
            return {}
        return super()._collect_statistics() | {
            n: getattr(self, n) for n in ("loglik", "aic", "bic")
        }

    def _collect_notes(self) -> list[str]:
        if (failure := self._model.solution.failure) is not None:
            return [f"No fit. {failure}"]
        source = None if self.link.has_likelihood else "least squares"
        error_note = notes.describe_errors(self._covariance, self.terms, source)
        return [*describe_groups(self._model), error_note, *notes.describe_data(self._model)]

    def _build_page(self, level: float = 0.95) -> Page:
        if (failure := self._model.solution.failure) is not None:
            return Page(f"No fit ({self.status}). {failure}")
        return self._build_fitted_page(level)

    def _build_fitted_page(self, level: float, tests: Any = ()) -> Page:
        model, title = self._model, self._display_name
        has_slopes = model.solution.kept_mask.sum() > (model.design.constant is not None)
        is_finite = np.isfinite(model.solution.estimates[model.solution.estimated_mask]).all()
        tests = [*([self.model_test("wald")] if has_slopes and is_finite else []), *tests]
        note_lines = [notes.describe_convergence(model, self._options), *self._collect_notes()]
        table, measures = self.tidy(level), self._collect_measures()
        return build_summary(
            model, self._covariance, table, level, title, note_lines, measures, tests
        )
