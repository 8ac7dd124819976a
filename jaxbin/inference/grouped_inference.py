"""The covariance and the tests of the coefficients of a model of grouped rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.core.links import LINEAR
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.groups import GroupKind
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.group_chunks import sum_by_code
from jaxbin.fitted.absorbed_model import build_within
from jaxbin.fitted.cluster_sums import combine_cluster_variances, compute_variances
from jaxbin.fitted.group_effects import count_effects
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance, compute_covariance, get_solver_covariance
from jaxbin.inference.hypothesis_tests import HypothesisTester, TestResult
from jaxbin.inference.linear_models import compute_linear_covariance, compute_residual_variance
from jaxbin.inference.sandwich import compute_sandwich_scale, invert_active
from jaxbin.solvers.solution import EMPTY_LOG, GroupEstimates, Solution


def compute_grouped_covariance(model: Model, options: Options) -> Covariance:
    """Return the covariance of the coefficients of `model`, whose design has groups."""
    design, solution = model.design, model.solution
    assert design.grouping is not None
    variance = options.variance.resolve_defaults(design.sampling_design, firth=False)
    is_stored = variance.is_inverse_information(firth=False) and model.link != LINEAR
    if solution.failure is not None or is_stored or not solution.inverse.any():
        return get_solver_covariance(solution, variance)
    if design.grouping.spec.kind is GroupKind.ABSORBED:
        return _compute_absorbed_covariance(model, options._replace(variance=variance))
    joint = compute_joint_covariance(model, variance)
    assert joint.basis is not None
    return replace(joint, basis=joint.basis[: len(model.terms)])


def compute_joint_covariance(model: Model, variance: CovarianceOptions) -> Covariance:
    """Return the covariance of a conditional logit, or of a random intercept with its SD last.

    A sandwich treats each group as a cluster, unless the design has larger ones.
    """
    design, groups = model.design, model.solution.groups
    assert groups is not None and design.grouping is not None  # noqa: PT018
    bread, basis = groups.joint_inverse, _build_joint_basis(groups)
    if not variance.is_sandwich:
        return Covariance(bread, basis, variance)
    require_nested_groups(model, design.clusters)
    (codes,), group_count = design.grouping.codes, len(groups.scores)
    clusters = np.tile(np.arange(group_count), (max(len(design.clusters), 1), 1))
    for group_clusters, row_clusters in zip(clusters, design.clusters, strict=False):
        group_clusters[codes] = row_clusters
    present_mask = np.bincount(codes, groups.row_mask) > 0
    meats, counts = compute_variances(groups.scores[None], present_mask[None], clusters[:, None])  # type: ignore[arg-type]
    nobs = count_observations(model)
    scale = compute_sandwich_scale(variance, nobs, nobs - len(bread), is_clustered=True)
    matrix = bread @ combine_cluster_variances(meats)[0] @ bread * scale
    return Covariance(matrix, basis, variance, cluster_counts=tuple(counts[0].tolist()))


def compute_cluster_influences(model: Model, clusters: IndexArray) -> FloatArray:
    """Return each cluster's first-order effect on the parameters and then on any SD.

    `clusters` has each row's code. Unless the effects are absorbed, they must contain the groups.
    """
    grouping, groups, count = model.design.grouping, model.solution.groups, int(clusters.max()) + 1
    assert groups is not None and grouping is not None  # noqa: PT018
    if groups.eta is not None:
        scores = sum_by_code(build_within(model, "observed").compute_scores(), clusters, count)
        return scores @ model.solution.inverse
    if groups.scores is None:  # Every row is separated.
        return np.zeros((count, len(model.terms)))
    group_clusters = np.zeros(len(groups.scores), np.intp)
    group_clusters[grouping.codes[0]] = clusters
    scores = sum_by_code(groups.scores, group_clusters, count)
    return scores @ groups.joint_inverse @ _build_joint_basis(groups).T


def _build_joint_basis(groups: GroupEstimates) -> FloatArray:
    """Return the map from the coordinates of `joint_inverse` to the parameters and any SD."""
    size, basis = len(groups.joint_inverse), groups.basis
    return np.eye(size) if basis is None else block_diag(basis, np.eye(size - basis.shape[1]))


def require_nested_groups(model: Model, clusters: Any) -> None:
    """Raise `InputError` unless each group of `model` is within one of each of the `clusters`."""
    grouping = model.design.grouping
    assert grouping is not None
    if not all(grouping.is_nested(0, codes) for codes in clusters):
        raise InputError(
            f"With {grouping.spec.kind}, each {grouping.spec.names[0]!r} must lie within one "
            "cluster. Cluster by the groups, or by something that contains them."
        )


def count_observations(model: Model) -> float:
    """Return the number of observations, without those of groups that were dropped."""
    groups, response = model.solution.groups, model.design.response
    if groups is None:
        return response.nobs
    total = float(response.compute_frequencies()[groups.row_mask].sum())
    return int(total) if total.is_integer() else total


def count_unclustered_effects(model: Model) -> int:
    """Return the number of absorbed effects, without those that are nested in clusters."""
    grouping, clusters = model.design.grouping, model.design.clusters
    assert grouping is not None and model.solution.groups is not None  # noqa: PT018
    factors = [
        factor
        for factor in range(len(grouping.codes))
        if not any(grouping.is_nested(factor, codes) for codes in clusters)
    ]
    return count_effects(grouping, model.solution.groups.row_mask, factors)


def _compute_absorbed_covariance(model: Model, options: Options) -> Covariance:
    """The coefficients have the covariance that they would with the effects partialled out of X."""
    design, solution, variance = model.design, model.solution, options.variance
    assert solution.groups is not None
    within = build_within(model, variance.information or "observed")
    basis = np.eye(solution.params.size) if solution.root is None else solution.root
    x, size = within.residuals @ basis, basis.shape[1]
    kept_mask, shapes = np.ones(size, bool), solution.shapes
    if shapes.size:  # The coordinates in `basis` also move the shapes, and have unit information.
        inverse = np.diag(np.r_[kept_mask, 0 * shapes])
        root = np.vstack([np.eye(size), basis[-shapes.size :]])
    else:
        information = x.T * within.derivatives.weight @ x
        inverse, root = invert_active(information[None], kept_mask[None])[0], None
    partialled = replace(
        design, x=DesignMatrix((x,)), terms=("",) * size, offset=solution.groups.eta, grouping=None
    )
    if not solution.groups.row_mask.all():
        partialled = partialled.take_rows(np.flatnonzero(solution.groups.row_mask))
    params = np.r_[np.zeros(size), shapes]
    reduced = Model(
        partialled, model.link, Solution(params, inverse, np.nan, EMPTY_LOG, kept_mask, root=root)
    )
    counts_parameters = variance.vcov in ("HC1", "model") or variance.dispersion == "pearson"
    extra_rank = count_unclustered_effects(model) if counts_parameters else 0
    if model.link != LINEAR:
        covariance = compute_covariance(reduced, options, extra_rank)
    else:
        covariance = compute_linear_covariance(reduced, variance, None, extra_rank)
        if not variance.is_sandwich:
            covariance = replace(
                covariance, dispersion=compute_residual_variance(reduced, None, extra_rank)
            )
    mask = covariance.undefined_mask
    return replace(
        covariance,
        basis=basis,
        bread=covariance.bread and replace(covariance.bread, basis=basis),
        undefined_mask=None if mask is None else (basis != 0) @ mask[:size],
    )


@dataclass(frozen=True)
class GroupedTester(HypothesisTester):
    """The tests of a model of grouped rows. Every null model keeps the groups."""

    def resolve_kind(self, test: Any) -> str:
        if (kind := super().resolve_kind(test)) == "score":
            raise InputError("A model with groups has no score test. Use test='lr' or 'wald'.")
        return kind

    def test_model(self, test: Any) -> TestResult:
        has_shapes = bool(self.model.link.shapes)
        return self._test_zero(self._slope_mask, self.resolve_kind(test), "the model", has_shapes)
