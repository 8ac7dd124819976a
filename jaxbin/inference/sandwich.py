"""Covariance matrices from the rows' scores: model-based, robust and clustered."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.core.protocols import bind_static
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.fitted import score_kernels
from jaxbin.fitted.cluster_sums import combine_cluster_variances
from jaxbin.fitted.score_sums import ScoreSums
from jaxbin.inference.degenerate_sandwich import (
    bound_by_model,
    find_confined_parameters,
    find_zero_variances,
    has_singular_meat,
)

_MAX_VARIANCE_INFLATION = 1e11
_MIN_DISPERSION = 1e-20  # A smaller Pearson dispersion means that all residuals are zero.
# A sandwich variance below this multiple of the model-based one may be spuriously small. A penalty
# keeps the estimate of a term with no events finite, and least squares has no model-based variance.
_SUSPECT_RATIOS = {"likelihood": 0.1, "firth": 1.0, "ridge": 1.0, "least squares": -math.inf}

type Estimator = Literal["likelihood", "firth", "ridge", "least squares"]


class InverseInformation:
    """A lazy mapping from "observed" or "expected" to the inverse of that information.

    Each value has shape (members, size, size). It is for z, where the parameters are `basis @ z`.

    Args:
        score_sums: The source of the information matrices, in coordinates z.
        active_mask: The coordinates to invert over, of shape (members, size).
        cached: The inverses that are already known.
        basis: Shape (parameters, size), or None for the identity.
        penalty_hessian: Added to each information matrix before it is inverted.
    """

    def __init__(
        self,
        score_sums: ScoreSums,
        active_mask: Mask,
        cached: Mapping[str, FloatArray],
        basis: FloatArray | None,
        penalty_hessian: Any = 0.0,
    ) -> None:
        self.score_sums, self.active_mask, self.basis = score_sums, active_mask, basis
        self._cache, self._penalty_hessian = dict(cached), penalty_hessian

    def __getitem__(self, kind: Any) -> FloatArray:
        if kind not in self._cache:
            matrices = self.score_sums.reduce(bind_static(score_kernels.sum_information, kind))
            self._cache[kind] = invert_active(matrices + self._penalty_hessian, self.active_mask)
        return self._cache[kind]


class SandwichResult(NamedTuple):
    """Covariance matrices and their diagnostics. Each field has a leading axis of members."""

    matrix: FloatArray  # In the coordinates of the information's basis.
    dispersion: FloatArray
    cluster_counts: NumericArray  # The number of clusters in each dimension.
    repaired_mask: Mask  # Two-way clustering gave a negative variance, which was corrected.
    undefined_mask: Mask  # The parameters with no valid clustered error.


def compute_sandwich(
    inverses: InverseInformation,
    vcov_options: CovarianceOptions,
    nobs: FloatArray,
    residual_df: FloatArray,
    estimator: Estimator,
) -> SandwichResult:
    """Return each member's covariance: a sandwich, or the bread times the dispersion.

    Args:
        inverses: The source of the bread, and of the scores for the meat.
        vcov_options: The type of covariance, with its defaults resolved.
        nobs: The numbers of observations, of shape (members,).
        residual_df: The residual degrees of freedom, of shape (members,).
        estimator: Selects the checks for a degenerate sandwich.
    """
    sums, basis = inverses.score_sums, inverses.basis
    bread, df = inverses[vcov_options.information], np.where(residual_df > 0, residual_df, np.nan)
    cluster_counts, repaired_mask = np.zeros((len(bread), 0), int), np.zeros(len(bread), bool)
    if vcov_options.dispersion == "pearson":
        dispersion = sums.reduce(score_kernels.sum_pearson_chi2) / df
        dispersion[dispersion < _MIN_DISPERSION] = np.nan  # For example, complete separation.
    else:
        dispersion = np.full(len(bread), vcov_options.dispersion)
    undefined_mask = np.zeros((len(bread), bread.shape[1] if basis is None else len(basis)), bool)
    if not vcov_options.is_sandwich:
        matrix = bread * dispersion[:, None, None]
        return SandwichResult(matrix, dispersion, cluster_counts, repaired_mask, undefined_mask)

    with np.errstate(all="ignore"):
        if sums.clusters:
            meats, cluster_counts = sums.compute_cluster_variances()
            meat = combine_cluster_variances(meats)
        else:
            leverage_power = get_leverage_power(vcov_options)
            kernel = bind_static(score_kernels.sum_meat, leverage_power)
            meat = sums.reduce(kernel, inverses["expected"] if leverage_power else None)
        scale = compute_sandwich_scale(vcov_options, nobs, df, bool(sums.clusters))
        matrix = bread @ meat @ bread * scale[:, None, None]
        # A term confined to one cluster has a zero score in every cluster, which makes the meat
        # singular, except under Firth's penalty.
        if sums.clusters and (estimator == "firth" or has_singular_meat(meats[:2], bread)):
            moments = sums.sum_cluster_moments()
            undefined_mask = find_confined_parameters(moments, inverses.active_mask, basis)
    repaired_mask |= (matrix.diagonal(axis1=1, axis2=2) < 0).any(axis=1) & (len(sums.clusters) > 1)
    for member in np.flatnonzero(repaired_mask):
        matrix[member] = _clip_negative_eigenvalues(matrix[member], bread[member])
    is_small = find_small_variances(matrix, bread, estimator)
    is_suspect = (is_small & ~undefined_mask if basis is None else is_small).any(axis=1)
    if (is_suspect := is_suspect & np.isfinite(matrix.sum(axis=(1, 2)))).any():
        surplus = np.array(sums.reduce(score_kernels.sum_outcome_surplus))[:, is_suspect]
        matrix[is_suspect] = bound_by_model(matrix[is_suspect], bread[is_suspect], surplus)
    if sums.clusters:  # The few clusters that determine a parameter may tie exactly.
        undefined_mask = undefined_mask | find_zero_variances(matrix, bread, basis)
    return SandwichResult(matrix, dispersion, cluster_counts, repaired_mask, undefined_mask)


def get_leverage_power(vcov_options: CovarianceOptions) -> int:
    """Return the power of 1 - leverage by which each row's contribution to the meat is divided."""
    return {"HC2": 1, "HC3": 2}.get(vcov_options.vcov or "", 0)


def compute_sandwich_scale(
    vcov_options: CovarianceOptions, nobs: Any, residual_df: Any, is_clustered: bool = False
) -> Any:
    """Return each member's small-sample factor, apart from that for the number of clusters."""
    if vcov_options.vcov == "HC1":
        return (nobs - is_clustered) / residual_df
    return nobs / (nobs - 1) if vcov_options.vcov == "robust" and not is_clustered else nobs**0


def find_small_variances(matrix: Any, bread: Any, estimator: Estimator) -> Any:
    """Return a mask, of shape (members, size), of variances that may be spuriously small."""
    model_variances = bread.diagonal(axis1=1, axis2=2)
    return matrix.diagonal(axis1=1, axis2=2) < _SUSPECT_RATIOS[estimator] * model_variances


def invert_active(matrices: FloatArray, active_mask: Mask) -> FloatArray:
    """Invert the active submatrix of each symmetric matrix.

    Args:
        matrices: Shape (members, size, size).
        active_mask: The rows and columns to invert over, of shape (members, size).

    Returns:
        The inverses, with zeros in inactive rows and columns. A member whose submatrix is nearly
        singular or not finite is all NaN.
    """
    mask, identity = active_mask[:, None] & active_mask[..., None], np.eye(active_mask.shape[1])
    with np.errstate(all="ignore"):
        scale = np.where(active_mask, 1 / np.sqrt(matrices.diagonal(axis1=1, axis2=2)), 1)
        outer_scale = scale[:, None] * scale[..., None]
        normalized = np.where(mask, matrices * outer_scale, identity)
    is_invalid = ~np.isfinite(normalized).all(axis=(1, 2))
    normalized[is_invalid] = identity
    # Diagonal jitter, since one singular matrix would raise LinAlgError for the whole batch.
    inverse = np.linalg.inv(normalized + 1e-15 * identity)
    inflation = inverse.diagonal(axis1=1, axis2=2)
    is_invalid |= ((inflation <= 0) | (inflation > _MAX_VARIANCE_INFLATION)).any(axis=1)
    inverse[is_invalid] = np.nan
    return inverse * np.where(mask, outer_scale, 0)


def _clip_negative_eigenvalues(matrix: FloatArray, bread: FloatArray) -> FloatArray:
    """Apply Cameron, Gelbach and Miller's correction to `matrix`, in place.

    The eigenvalues are relative to `bread`, so the result is invariant to the columns' units.
    """
    active = np.flatnonzero(bread.diagonal() > 0)
    block, root = np.ix_(active, active), np.linalg.cholesky(bread[np.ix_(active, active)])
    values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, matrix[block]).T))
    matrix[block] = root @ vectors * values.clip(0) @ (root @ vectors).T
    return matrix
