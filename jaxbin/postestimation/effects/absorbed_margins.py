"""The covariance and the bias that estimating absorbed effects gives to margins."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.execution.memory import require_memory
from jaxbin.fitted.absorbed_model import AbsorbedModel, build_within
from jaxbin.fitted.cluster_sums import compute_row_variance
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.grouped_inference import count_observations, count_unclustered_effects
from jaxbin.postestimation.effects.requests import Effects, MarginRequest, build_jobs
from jaxbin.solvers.grouped.within import WithinRegression

_STEP = 2e-4  # Of the linear predictor. Central differences then have about eight digits.


@dataclass(frozen=True)
class AbsorbedMargins:
    """The margins of `request`, with the groups of `data` innermost.

    `means` and `result` are those of `request` with the effects held fixed.
    """

    model: AbsorbedModel
    request: MarginRequest
    data: EvaluationData
    means: FloatArray
    result: Effects

    @classmethod
    def from_request(
        cls, model: AbsorbedModel, request: MarginRequest, data: EvaluationData
    ) -> AbsorbedMargins:
        means, column_mask = request.compute_means(build_jobs(model, data), data)
        return cls(model, request, data, means, request.combine_means(means, column_mask))

    @cached_property
    def estimates(self) -> FloatArray:
        """With any bias correction; NaN if a margin changes an absorbed or diverging column."""
        model, source, estimates = self.model, self.model.source, self.result.estimates.T.ravel()
        if source.solution.groups and source.solution.groups.is_corrected:
            within = build_within(source, "expected")
            curvatures = (sum(self._shifted_terms) - 2 * self._compute_row_terms(0.0)) / _STEP**2
            estimates = estimates - within.compute_effect_variances() @ curvatures / 2
            estimates -= within.compute_score_biases() @ within.project_products(self._slopes)
        columns_by_variable = self.data.variables.term_structure.columns_by_variable
        names = self.request.settings.grid[0]
        set_columns = [j for name in names for j in columns_by_variable[name]]
        is_undetermined = self.result.column_mask @ model.undetermined_mask
        is_undetermined |= model.undetermined_mask[set_columns].any()
        return np.where(np.repeat(is_undetermined, self.data.groups.group_count), np.nan, estimates)

    def compute_covariance(self, covariance: Covariance) -> Covariance:
        """Return the covariance of `estimates`, given the `covariance` of the parameters."""
        model, slopes = self.model, self._slopes
        gradients = self.result.gradients.swapaxes(0, 1).reshape(self.estimates.size, -1)
        within = build_within(model.source, covariance.options.information or "observed")
        # The effects move with the parameters.
        gradients = np.nan_to_num(gradients) + slopes.T @ within.residuals
        gradients[:, : len(model.design.terms)] -= slopes.T @ model.design.x.read(slice(None))
        matrix = covariance.apply_delta_method(gradients)
        matrix += _compute_effect_variance(model, covariance, within, gradients, slopes)
        undefined_mask = ~np.isfinite(self.estimates + matrix.diagonal())
        inner = np.nan_to_num(matrix)
        return replace(
            covariance, inner=inner, basis=None, bread=None, undefined_mask=undefined_mask
        )

    @cached_property
    def _slopes(self) -> FloatArray:
        """The derivative of each margin in each row's linear predictor, (rows, margins)."""
        return np.subtract(*self._shifted_terms) / (2 * _STEP)

    @cached_property
    def _shifted_terms(self) -> tuple[FloatArray, FloatArray]:
        byte_count = 64.0 * len(self.model.design.x) * self.result.estimates.size
        require_memory(byte_count, "These margins", "Request fewer at a time.")
        return self._compute_row_terms(_STEP), self._compute_row_terms(-_STEP)

    def _compute_row_terms(self, shift: float) -> FloatArray:
        """Return each row's term in each linearized margin, with `shift` added to its predictor."""
        request, data, groups = self.request, self.data, self.data.groups
        codes = np.zeros(groups.row_count, np.intp) if groups.codes is None else groups.codes
        jobs = build_jobs(self.model, data)
        jobs = jobs._replace(params=jobs.params[:1], needs_gradients=False, is_per_row=True)
        assert data.offset is not None
        values = request.compute_means(jobs, replace(data, offset=data.offset + shift))[0][..., 0]
        shares = (1.0 if groups.weights is None else groups.weights) / groups.total_weights[codes]
        multipliers = request.comparison.differentiate(self.means[..., 0])[1][codes]
        values = np.einsum("nkc,nkc,n->nk", values, multipliers, shares)
        terms = np.zeros((len(self.model.design.x), values.shape[1], groups.group_count))
        rows = data.select_values(np.arange(len(terms)))
        terms[rows, :, codes] = np.where(np.isfinite(values), values, 0)
        return terms.reshape(len(terms), -1)


def _compute_effect_variance(
    model: AbsorbedModel,
    covariance: Covariance,
    within: WithinRegression,
    gradients: FloatArray,
    slopes: FloatArray,
) -> FloatArray:
    """Return what the effects add to the covariance that the coefficients give the margins."""
    design, source = model.design, model.source
    influences = within.project_products(slopes)  # Of each row's score, through the effects.
    if covariance.bread is None:
        return covariance.dispersion * influences.T * within.derivatives.weight @ influences
    scores, grouping = within.derivatives.gradient[:, None], source.design.grouping
    assert grouping is not None
    scale, nobs = 1.0, count_observations(source)
    # The scores of an effect sum to zero in its cluster, so its rows are treated as independent.
    if any(grouping.is_nested(f, c) for f in range(len(grouping.codes)) for c in design.clusters):
        design = replace(design, clusters=())
        source, gradients = (
            source.replace_design(replace(source.design, clusters=())),
            0 * gradients,
        )
    if covariance.options.vcov == "HC1":
        scale = (nobs - 1) / max(nobs - source.solution.rank - count_unclustered_effects(source), 1)
    by_coef = within.compute_scores() @ covariance.apply_bread(gradients).T
    total = compute_row_variance(design, by_coef + scores * influences)
    return scale * (total - compute_row_variance(design, by_coef))
