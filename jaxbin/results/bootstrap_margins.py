"""The effects, changes and average predictions of a bootstrap."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.batch.bootstrap import task
from jaxbin.batch.bootstrap.resampling import build_weight_sampler
from jaxbin.batch.effects import compute_replicate_margins
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.score_kernels import invert_positive
from jaxbin.postestimation.effects.comparisons import Comparison, convert_to_ratios
from jaxbin.postestimation.effects.discrete_changes import ChangeRequest
from jaxbin.postestimation.effects.margin_tables import (
    TableLayout,
    mask_unidentified_effects,
)
from jaxbin.postestimation.effects.requests import (
    AverageRequest,
    EffectsRequest,
    MarginRequest,
    build_jobs,
)
from jaxbin.postestimation.effects.table_labels import cross_with_groups
from jaxbin.results.regression import CovariateReference
lazy from jaxbin.postestimation.effects.absorbed_margins import AbsorbedMargins


class BootstrapMarginsMixin:
    """A base class of `Bootstrap`."""

    _model: Any

    @property
    def _response_model(self) -> Any:
        """The model whose probabilities the margins average."""
        return self._model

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
        method: str = "percentile",
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute marginal effects, with bootstrap standard errors and intervals.

        Each replicate's effects use its coefficients, averaged over the rows of the original data
        or, if `unconditional`, over its own resample.

        Args:
            variables: The variables, as in [`Fit.effects`][jaxbin.Fit.effects].
            at: The covariate values to evaluate at, as in `Fit.effects`.
            by: The subgroups to average within, as in `Fit.effects`.
            others: The values of the variables that `at` does not name, as in `Fit.effects`.
            comparison: The scale of the comparison, as in `Fit.effects`.
            hypothesis: Contrasts of the table's rows, as in `Fit.effects`.
            unconditional: Whether the covariates are a sample, as in `Fit.effects`.
            method: The interval method, as in `interval`.
            level: The confidence level.

        Returns:
            One row per margin, with `estimate`, `std_error`, `conf_low` and `conf_high`.
        """
        settings = self._response_model.parse_settings(at, others)
        request = EffectsRequest(variables, settings, Comparison.from_argument(comparison))
        return self._build_margin_table(request, by, hypothesis, unconditional, method, level)

    def change(
        self,
        variable: str,
        delta: float | list[float] = 1.0,
        at: Any = None,
        by: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        method: str = "percentile",
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute the change in probability when `delta` is added to a variable, like `effects`.

        Args:
            variable: The variable to change, as in [`Fit.change`][jaxbin.Fit.change].
            delta: The increment, or a list of increments.
            at: The covariate values to evaluate at, as in `Fit.effects`.
            by: The subgroups to average within, as in `Fit.effects`.
            others: The values of the variables that `at` does not name, as in `Fit.effects`.
            comparison: The scale of the comparison, as in `Fit.effects`.
            hypothesis: Contrasts of the table's rows, as in `Fit.effects`.
            unconditional: Whether the covariates are a sample, as in `Fit.effects`.
            method: The interval method, as in `interval`.
            level: The confidence level.

        Returns:
            One row per margin, with `estimate`, `std_error`, `conf_low` and `conf_high`.
        """
        settings = self._response_model.parse_settings(at, others)
        request = ChangeRequest.from_arguments(variable, delta, settings, comparison)
        return self._build_margin_table(request, by, hypothesis, unconditional, method, level)

    def average_predictions(
        self,
        at: Any = None,
        by: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        method: str = "percentile",
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute the mean predicted probability, like `effects`.

        Args:
            at: The covariate values to evaluate at, as in `Fit.effects`.
            by: The subgroups to average within, as in `Fit.effects`.
            others: The values of the variables that `at` does not name, as in `Fit.effects`.
            comparison: The scale of the comparison, as in `Fit.effects`.
            hypothesis: Contrasts of the table's rows, as in `Fit.effects`.
            unconditional: Whether the covariates are a sample, as in `Fit.effects`.
            method: The interval method, as in `interval`.
            level: The confidence level.

        Returns:
            One row per margin, with `estimate`, `std_error`, `conf_low` and `conf_high`.
        """
        settings = self._response_model.parse_settings(at, others)
        request = AverageRequest(settings, Comparison.from_argument(comparison))
        return self._build_margin_table(request, by, hypothesis, unconditional, method, level)

    def _build_margin_table(
        self: Any,
        request: MarginRequest,
        by: Any,
        hypothesis: Any,
        unconditional: bool,
        method: str,
        level: float,
    ) -> pd.DataFrame:
        model, labels = self._response_model, request.build_labels(self._response_model.variables)
        data, group_keys = model.evaluation_data.group_by(model.design, by)
        layout = TableLayout.from_request(
            request, cross_with_groups(labels, group_keys), hypothesis
        )
        is_absorbed = model.solution.groups is not None
        if (unconditional or is_absorbed) and (
            self.kind == "parametric" or str(method).strip().lower() == "bca"
        ):
            raise InputError(
                "With unconditional=True or absorbed effects, a margin needs resampled rows, and "
                "its influence function is not that of BCa. Use a kind other than 'parametric', "
                "and another method."
            )
        if is_absorbed:
            absorbed = AbsorbedMargins.from_request(model, request, data)
            result, estimates = absorbed.result, absorbed.estimates
        else:
            result = request.compute_effects(build_jobs(model, data), data)
            estimates = mask_unidentified_effects(model.solution, result).T.ravel()
        gradients = result.gradients.swapaxes(0, 1).reshape(estimates.size, -1)
        values = self._compute_replicate_margins(request, data, estimates, unconditional)
        if layout.hypothesis is not None:
            (estimates,), (jacobian,) = layout.hypothesis.differentiate(estimates[None])
            values, gradients = (
                layout.hypothesis.differentiate(values)[0],
                jacobian @ np.nan_to_num(gradients),
            )
        margins = replace(
            self,
            terms=("",) * estimates.size,
            _estimate=estimates,
            _values=values,
            _gradients=gradients,
        )
        columns = {
            k: v.to_numpy() for k, v in margins.interval(method, level).drop(columns="term").items()
        }
        return pd.DataFrame(
            layout.labels | (convert_to_ratios(columns) if layout.has_log_ratios else columns)
        )

    def _compute_replicate_margins(
        self: Any,
        request: MarginRequest,
        data: EvaluationData,
        estimates: FloatArray,
        unconditional: bool,
    ) -> FloatArray:
        """Return each replicate's values of the margins, which are `estimates` in the fit."""
        refit = task.build_replicate_solver(self._model, self._options, self._scheme, self.seed)
        resample = self._build_resampler(data) if unconditional else None
        coef = self._replicates.coef
        return compute_replicate_margins(self._model, coef, refit, data, request, resample)

    def _build_resampler(self: Any, data: EvaluationData) -> Any:
        """Return a map from a replicate's index to `data` with the weights of its resample."""
        design = self._model.design
        draw_weights = build_weight_sampler(design, self._scheme, self.seed)
        scales = invert_positive(1.0 * design.response.compute_frequencies())
        return lambda index: data.scale_weights(draw_weights(np.array([index]), None)[0] * scales)
