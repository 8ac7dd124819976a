"""The variance of a sum over clustered rows, with one or two cluster dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.data.design import Design
from jaxbin.data.survey import Survey
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.products import compute_cross_product
from jaxbin.execution.segment_sums import resolve_sums, sum_rows_by_code, sum_segments
from jaxbin.fitted.score_kernels import invert_positive


def compute_variances(
    terms: Any, present: Mask, clusters: Sequence[NumericArray]
) -> tuple[FloatArray, NumericArray]:
    """Return `scale_variances` for the total of `terms`, of shape (members, rows, size) or sparse.

    `present` and each array of codes in `clusters` have shape (members, rows).
    """

    def square(codes: NumericArray) -> tuple[Any, Any]:
        arrays = terms, 1.0 * present[..., None]
        sums, weights = (resolve_sums(sum_segments(v, codes, codes.max() + 1)) for v in arrays)
        return square_sums(sums, weights[..., 0])

    return scale_variances([square(codes) for codes in add_intersection(clusters)])


def compute_total_variance(
    terms: FloatArray, present: Mask, clusters: Sequence[NumericArray], survey: Survey | None
) -> FloatArray:
    """Return the variance of the total of one model's `terms`, which have shape (rows, size)."""
    if survey is not None:
        return survey.compute_variance(sum_rows_by_code(terms, clusters[0], clusters[0].max() + 1))
    variances, _ = compute_variances(terms[None], present[None], [c[None] for c in clusters])
    return combine_cluster_variances(variances)[0]


def compute_row_variance(design: Design, terms: FloatArray) -> FloatArray:
    """Return the variance of the total of `terms`, (rows, size), with any clusters of `design`."""
    if design.clusters:
        return compute_total_variance(
            terms, design.row_data.present_mask, design.clusters, design.survey
        )
    nobs = np.float64(design.response.nobs)
    inverse_frequencies = invert_positive(1.0 * design.response.compute_frequencies())
    return terms.T * inverse_frequencies @ terms * nobs / (nobs - 1)


def add_intersection(clusters: Sequence[NumericArray]) -> list[NumericArray]:
    """Return compact codes for each dimension, and for the intersection of two dimensions."""
    dimensions = [_compact_codes(codes) for codes in clusters]
    if len(dimensions) == 2:
        dimensions.append(_compact_codes(dimensions[0] * (dimensions[1].max() + 1) + dimensions[1]))
    return dimensions


def square_sums(sums: Any, weights: Any) -> tuple[Any, Any]:
    """Return the Gram matrix of the clusters' `sums`, and the number with positive `weights`."""
    if is_sparse(sums) and 16 * sums.nnz >= np.prod(sums.shape):
        sums = sums.toarray()[None]  # Large clusters have many levels each, so dense is faster.
    return compute_cross_product(sums, sums), (weights > 0).sum(axis=1)


def scale_variances(squares: Sequence[tuple[Any, Any]]) -> tuple[FloatArray, NumericArray]:
    """Multiply each result of `square_sums` by its small-sample factor G / (G - 1).

    Returns:
        The variances, of shape (dimensions and any intersection, members, size, size), and the
        numbers of clusters, of shape (members, dimensions).
    """
    grams, counts = map(np.array, zip(*squares, strict=True))
    factors = np.where(counts > 1, counts * invert_positive(counts - 1), np.nan)
    return factors[..., None, None] * grams, counts[:2].T


def combine_cluster_variances(variances: FloatArray) -> FloatArray:
    """Add the variances of two dimensions, and subtract that of their intersection."""
    return np.tensordot([1, 1, -1][: len(variances)], variances, 1)


def hash_labels(labels: Any) -> NumericArray:
    """Return a 64-bit hash of each code or label, which is the same in every block of rows."""
    if isinstance(labels, np.ndarray):
        return pd.util.hash_array(labels.ravel() + np.int64(1)).reshape(labels.shape)
    codes, levels = pd.factorize(labels)  # A block's dtype may depend on its missing values.
    texts = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in levels.tolist()]
    return pd.util.hash_array(np.array(texts, object))[codes]


def _compact_codes(codes: NumericArray) -> NumericArray:
    """Renumber (members, rows) codes if necessary, so that they are below the row count."""
    codes = codes.astype(np.intp, copy=False)
    if codes.max() < codes.shape[1]:
        return codes
    keys = codes + (codes.max() + 1) * np.arange(len(codes))[:, None]
    renumbered = pd.factorize(keys.ravel())[0].reshape(codes.shape)
    return renumbered - renumbered[:, :1]
