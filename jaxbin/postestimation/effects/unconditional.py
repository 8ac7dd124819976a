"""The variance that sampling the covariates adds to margins: Stata's `vce(unconditional)`."""

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.protocols import bind_static
from jaxbin.execution.threads import split_range
from jaxbin.fitted import score_kernels
from jaxbin.fitted.cluster_sums import compute_row_variance
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.postestimation.effects.requests import MarginRequest, build_jobs

_CONTRASTS_PER_PASS = 8


def compute_covariate_variances(
    model: Model,
    covariance: Covariance,
    request: MarginRequest,
    data: EvaluationData,
    means: FloatArray,
    gradients: FloatArray,
    jacobian: FloatArray | None,
) -> FloatArray:
    """Return what to add to the delta-method variance of each contrast, shape (contrasts,).

    Under a sandwich covariance, that includes twice the covariance with the estimates.

    Args:
        data: The rows of `model`, in their groups.
        means: The groups' means from `request`, of shape (groups, margins, 1 or 2).
        gradients: The contrasts' gradients in the parameters, of shape (contrasts, parameters).
        jacobian: Their derivatives in the margins of all groups, or None if they are the margins.
    """
    groups, design = data.groups, model.design
    codes = np.zeros(groups.row_count, np.intp) if groups.codes is None else groups.codes
    jobs = build_jobs(model, data)
    jobs = jobs._replace(params=jobs.params[:1], needs_gradients=False, is_per_row=True)
    deviations = request.compute_means(jobs, data)[0][..., 0] - means[codes]
    influences = np.einsum(
        "nkc,nkc->nk", deviations, request.comparison.differentiate(means)[1][codes]
    )
    shares = (1.0 if groups.weights is None else groups.weights) / groups.total_weights[codes]
    influences = np.nan_to_num(influences, posinf=0, neginf=0) * shares[:, None]
    scores = _compute_row_scores(model) if covariance.bread is not None else None
    variances, rows = np.empty(len(gradients)), data.select_values(np.arange(len(design.x)))
    for chunk in split_range(0, len(gradients), _CONTRASTS_PER_PASS):
        weights = (
            np.eye(chunk.stop - chunk.start, len(gradients), chunk.start)
            if jacobian is None
            else jacobian[chunk]
        )
        weights = weights.reshape(len(weights), -1, groups.group_count)
        terms = np.zeros((len(design.x), len(weights)))
        for index, contrast in enumerate(weights):
            used = np.flatnonzero(contrast.any(axis=1))
            terms[rows, index] = np.einsum(
                "nk,kn->n", influences[:, used], contrast[used][:, codes]
            )
        if scores is None:
            variances[chunk] = compute_row_variance(design, terms).diagonal()
            continue
        directions = covariance.apply_bread(np.nan_to_num(gradients[chunk]))
        slopes, shapes = np.split(directions, [design.x.column_count], axis=1)
        estimation = (
            np.column_stack([design.x @ v for v in slopes]) * scores[0, :, None]
            + scores[1:].T @ shapes.T
        )
        total = compute_row_variance(design, terms + estimation)
        variances[chunk] = (total - compute_row_variance(design, estimation)).diagonal()
    return variances


def _compute_row_scores(model: Model) -> FloatArray:
    """Return each row's score in its predictor and the link's shapes: (1 + shapes, rows)."""
    sums, indices = model.build_in_memory_sums(), range(1 + len(model.link.shapes))
    return np.array([sums.map(bind_static(score_kernels.get_row_score, k)) for k in indices])
