"""Detect and correct sandwich covariances that are spuriously close to zero.

A `bread` or covariance has shape (members, parameters, parameters). Other arrays of matrices have
further leading axes.
"""

import numpy as np

from jaxbin.array_types import FloatArray, Mask

_ZERO_RATIO = 1e-8  # A variance below this fraction of the model-based one is rounding error.
_MAX_CONFINED_FRACTION = 0.05  # The fraction of a variance that a clustered error may omit.


def has_singular_meat(meats: FloatArray, bread: FloatArray) -> bool:
    """Return whether the meat of any member and cluster dimension is singular, given `bread`."""
    scale = np.sqrt(bread.diagonal(axis1=1, axis2=2))
    inactive = np.eye(scale.shape[1]) * (scale == 0)[:, None]
    scaled = np.nan_to_num(meats * scale[:, None] * scale[..., None] + inactive, posinf=0, neginf=0)
    try:
        np.linalg.cholesky(scaled - 100 * _ZERO_RATIO * np.eye(scale.shape[1]))
    except np.linalg.LinAlgError:
        return True
    return False


def find_zero_variances(matrix: FloatArray, bread: FloatArray, basis: FloatArray | None) -> Mask:
    """Return a mask, of shape (members, parameters), of the variances that are rounding error."""
    pair = np.array([matrix, bread])
    variances = (pair if basis is None else basis @ pair @ basis.T).diagonal(axis1=2, axis2=3)
    return np.abs(variances[0]) < _ZERO_RATIO**1.5 * variances[1]


def find_confined_parameters(moments: FloatArray, active: Mask, basis: FloatArray | None) -> Mask:
    """Return a mask, of shape (members, parameters), of those with no valid clustered error.

    If a linear combination of the columns is zero outside one cluster, its score is zero for any
    outcomes. Such combinations, and their sums, are exactly those that stay in the column space
    when each cluster's rows are multiplied by a random number. So they form the null space of the
    residual of regressing the multiplied columns on the original ones.

    Args:
        moments: The result of `ScoreSums.sum_cluster_moments`, in coordinates z.
        active: The coordinates to consider, of shape (members, coordinates).
        basis: The parameters are `basis @ z`. None is the identity.
    """
    diagonal = moments[0, 0].diagonal(axis1=1, axis2=2)
    active = active & (diagonal > 0) & np.isfinite(moments).all(axis=(0, 1, 3, 4))[:, None]
    scale = np.where(active, 1 / np.sqrt(diagonal), 0)
    scaled = np.nan_to_num(moments) * scale[:, None] * scale[..., None]
    # Diagonal jitter, since one singular matrix would raise LinAlgError for the whole batch.
    jitter = np.eye(active.shape[1]) * np.where(active, 1e-14, 1)[:, None]
    gram, first, second, squares = scaled[0, 0] + jitter, scaled[:, 1], scaled[:, 2], scaled[:, 3]
    slopes = np.linalg.solve(gram, np.concatenate([first, second], axis=-1))
    first_slopes, second_slopes = np.split(slopes, 2, axis=-1)
    residual = squares - first @ first_slopes - second @ second_slopes
    confined = _ZERO_RATIO * np.linalg.inv(residual + _ZERO_RATIO * gram)

    def get_variances(matrices: FloatArray) -> FloatArray:
        if basis is None:
            return matrices.diagonal(axis1=-2, axis2=-1) * scale**2
        rows = basis * scale[:, None]
        return (rows @ matrices * rows).sum(axis=-1)

    threshold = _MAX_CONFINED_FRACTION * get_variances(np.linalg.inv(gram))
    return np.asarray((np.abs(get_variances(confined)) > threshold).any(axis=0))


def bound_by_model(matrix: FloatArray, bread: FloatArray, surplus: FloatArray) -> FloatArray:
    """Return the sandwich `matrix`, increased to the model-based `bread` where it is unreliable.

    It is unreliable in each direction whose rows have almost no successes, or almost no failures:
    their residuals are all near zero, however uncertain the estimate is. `surplus` is the total of
    `score_kernels.sum_outcome_surplus`, and is negative in those directions.
    """
    total = surplus.sum(axis=0).diagonal(axis1=1, axis2=2)
    is_active = (total > 0) & (bread.diagonal(axis1=1, axis2=2) > 0)
    scale = np.sqrt(np.where(is_active, total, 1))
    scales = scale[:, None] * scale[..., None]
    mask, identity = is_active[:, None] & is_active[..., None], np.eye(scale.shape[1])
    for information in surplus:
        values, vectors = np.linalg.eigh(np.where(mask, information / scales, identity))
        if (is_negative := values < 0).any():
            projector = vectors * is_negative[:, None] @ vectors.mT
            values, vectors = np.linalg.eigh(projector @ ((bread - matrix) * scales) @ projector)
            matrix = matrix + vectors * values.clip(0)[:, None] @ vectors.mT / scales * mask
    return matrix
