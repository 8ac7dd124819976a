"""The tables of one model's margins and their contrasts, with delta-method standard errors."""

from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import LINEAR, Link
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance, to_std_errors
from jaxbin.inference.wald import build_wald_columns
from jaxbin.postestimation.effects.comparisons import Comparison, convert_to_ratios
from jaxbin.postestimation.effects.requests import (
    AverageRequest,
    Effects,
    MarginRequest,
    build_jobs,
)
from jaxbin.postestimation.effects.subsampling import subsample_rows
from jaxbin.postestimation.effects.table_labels import cross_with_groups
from jaxbin.postestimation.predictions import compute_link_interval
from jaxbin.solvers.solution import Solution
lazy from jaxbin.fitted.absorbed_model import AbsorbedModel
lazy from jaxbin.postestimation.effects.absorbed_margins import AbsorbedMargins
lazy from jaxbin.postestimation.effects.hypotheses import MarginHypothesis
lazy from jaxbin.postestimation.effects.unconditional import compute_covariate_variances


class TableLayout(NamedTuple):
    """The rows of a table of margins, or of their contrasts under a `hypothesis`."""

    labels: dict[str, Any]
    hypothesis: MarginHypothesis | None
    has_log_ratios: bool  # Whether the rows are computed as logarithms, and shown as ratios.
    has_probabilities: bool  # Whether they are mean predictions, which have no tests.

    @classmethod
    def from_request(
        cls, request: MarginRequest, labels: dict[str, Any], hypothesis: Any
    ) -> TableLayout:
        """Parse the caller's `hypothesis` for the margins of `request`, which have `labels`."""
        comparison, is_average = request.comparison, isinstance(request, AverageRequest)
        if is_average and comparison is not Comparison.DIFFERENCE:
            hypothesis = "reference" if hypothesis is None else hypothesis
            if comparison.averages_logs or not isinstance(hypothesis, str):
                raise InputError(
                    "Average predictions take comparison='ratio' or 'odds_ratio', with "
                    "hypothesis='pairwise', 'reference' or 'sequential'. For an elasticity, use "
                    "effects."
                )
        if hypothesis is None:
            labels = {
                k: v for k, v in labels.items() if not (is_average and k in ("term", "contrast"))
            }
            return cls(labels, None, comparison.is_ratio, is_average)
        parsed = MarginHypothesis.from_argument(hypothesis, labels, comparison.is_ratio)
        return cls({"term": parsed.names}, parsed, parsed.gives_log_ratios, False)

    def build_columns(
        self,
        estimates: FloatArray,
        errors: FloatArray,
        level: float,
        df: Any,
        link: Link,
        shapes: Any,
    ) -> dict[str, FloatArray]:
        """Return the value columns, from `estimates` and `errors` on the working scale."""
        columns = build_wald_columns(estimates, errors, level, df)
        if not self.has_probabilities:
            return convert_to_ratios(columns) if self.has_log_ratios else columns
        del columns["statistic"], columns["p_value"]
        if link != LINEAR:
            bounds = compute_link_interval(
                link, shapes, estimates, columns["conf_high"] - estimates
            )
            columns["conf_low"], columns["conf_high"] = bounds
        return columns


def build_margin_table(
    model: Model,
    covariance: Covariance,
    request: MarginRequest,
    by: Any,
    level: float,
    hypothesis: Any = None,
    unconditional: bool = False,
    subsample: bool = False,
) -> pd.DataFrame:
    """Return a row for each margin of `request` and each `by` group, or for each contrast of those.

    With `subsample`, large data are averaged over a subsample, which is accurate enough for a plot.
    """
    if unconditional:
        require_averaged_rows(request, model := model.materialize_rows())
    labels, is_absorbed = request.build_labels(model.variables), model.solution.groups is not None
    subsample = subsample and not is_absorbed

    def compute_means(partition: Model, data: EvaluationData) -> tuple[FloatArray, Mask]:
        data = subsample_rows(partition, data, request.settings) if subsample else data
        return request.compute_means(build_jobs(partition, data), data)

    means, column_mask, group_keys = model.average_by_group(
        by, request.settings.is_centered, compute_means
    )
    layout = TableLayout.from_request(request, cross_with_groups(labels, group_keys), hypothesis)
    result, jacobian, endpoints = request.combine_means(means, column_mask), None, {}
    if is_absorbed:  # The margins become the parameters.
        data = model.evaluation_data.group_by(model.design, by)[0]
        margins = AbsorbedMargins(cast("AbsorbedModel", model), request, data, means, result)
        estimates, covariance = margins.estimates, margins.compute_covariance(covariance)
        errors = covariance.compute_std_errors(gradients := np.eye(estimates.size))
    else:
        estimates, errors = apply_delta_method(model.solution, covariance, result)
        gradients = result.gradients.swapaxes(0, 1).reshape(estimates.size, -1)
    if layout.hypothesis is not None:
        contrasts = apply_hypothesis(
            layout.hypothesis, estimates[None], gradients[None], errors[None]
        )
        (estimates,), (gradients,), (is_undefined,), (jacobian,) = contrasts
        errors = np.where(
            is_undefined, np.nan, covariance.compute_std_errors(gradients, 0 * gradients)
        )
    elif request.reports_endpoints:
        before, after = means[..., 0].T.reshape(2, -1)
        endpoints = {
            "from_probability": before,
            "to_probability": np.where(np.isnan(estimates) & (before > 0), np.nan, after),
        }
    if unconditional:
        data = model.evaluation_data.group_by(model.design, by)[0]
        arguments = request, data, means[..., 0], gradients, jacobian
        errors = to_std_errors(
            errors**2 + compute_covariate_variances(model, covariance, *arguments)
        )
    columns = layout.build_columns(
        estimates,
        errors,
        level,
        covariance.compute_df(gradients),
        model.link,
        model.solution.shapes,
    )
    return pd.DataFrame(layout.labels | endpoints | columns, copy=False)


def require_averaged_rows(request: MarginRequest, model: Model | None = None) -> None:
    """Raise `InputError` unless the margins are means over a sample, as `unconditional` needs."""
    if request.settings.is_centered or (model is not None and not len(model.design.x)):
        raise InputError(
            "unconditional=True is for averages over the data, not for values at means, "
            "at medians or without data. Omit it."
        )


def apply_hypothesis(
    hypothesis: MarginHypothesis, estimates: FloatArray, gradients: FloatArray, errors: FloatArray
) -> tuple[FloatArray, FloatArray, Mask, FloatArray]:
    """Transform sets of margins, whose `estimates` and `errors` have shape (sets, margins).

    Returns:
        The contrasts, their gradients, the mask of those that have no standard error, and their
        Jacobians in the margins.
    """
    values, jacobians = hypothesis.differentiate(estimates)
    is_undefined = np.matvec(jacobians != 0, np.isnan(errors)) | ~np.isfinite(values)
    jacobians = np.where(
        np.isfinite(jacobians) & ~is_undefined[..., None],
        jacobians,
        np.where(is_undefined, 0, np.nan)[..., None],
    )
    return values, jacobians @ np.nan_to_num(gradients), is_undefined, jacobians


def mask_unidentified_effects(solution: Solution, result: Effects) -> FloatArray:
    """Return `result.estimates`, with NaN where one depends on a shape that was not estimated."""
    column_count = solution.kept_mask.size
    gradients = result.gradients[..., column_count:][..., ~solution.estimated_mask[column_count:]]
    return np.where(gradients.any(axis=-1), np.nan, result.estimates)


def apply_delta_method(
    solution: Solution, covariance: Covariance, result: Effects
) -> tuple[FloatArray, FloatArray]:
    """Return the estimates and standard errors, each of shape (effects × jobs,), jobs innermost.

    An effect that changes the column of a diverging coefficient is a limit. Its error is NaN.
    """
    column_mask, estimates = result.column_mask, mask_unidentified_effects(solution, result)
    # An average prediction changes no column.
    errors = covariance.compute_std_errors(
        result.gradients, column_mask if column_mask.any() else None
    )
    separation = solution.separation
    directions = (
        np.zeros((column_mask.shape[1], 0)) if separation is None else separation.directions
    )
    errors = mask_limit_errors(errors, estimates, column_mask, directions)
    return estimates.T.ravel(), errors.T.ravel()


def mask_limit_errors(
    errors: FloatArray, estimates: FloatArray, column_mask: Mask, directions: FloatArray
) -> FloatArray:
    """Return `errors`, of shape (jobs, effects), with NaN for the effects that are limits.

    `directions` is `Separation.directions`, with or without a leading axis of jobs.
    """
    diverging_mask = directions.any(axis=-1)
    is_limit = diverging_mask @ column_mask.T | ~np.isfinite(estimates)
    # The error is zero if every row is at a limit.
    is_limit |= diverging_mask.any(axis=-1, keepdims=True) & ~(errors > 0)
    return np.where(is_limit, np.nan, errors)
