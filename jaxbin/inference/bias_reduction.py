"""Bell and McCaffrey's bias-reduced cluster covariance (CR2), with its degrees of freedom.

The definitions are Pustejovsky and Tipton's (2018), as in R's clubSandwich. A cluster's adjustment
is the inverse square root of a matrix with a row for each of its rows. That matrix is diagonal plus
low-rank, so quadrature over its resolvent gives the adjustment in time linear in the rows.
"""

from typing import NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.data.group_labels import argsort_by_group
from jaxbin.execution.memory import require_memory
from jaxbin.execution.threads import single_threaded_blas, split_range
from jaxbin.fitted.score_sums import WhitenedRows

_MIN_LEVERAGE_GAP = 1e-9  # Below this, the cluster alone determines a direction.
_MIN_VARIANCE_RATIO = 1e-12  # Rows of smaller relative variance are adjusted as if they had this.
_QUADRATURE_STEP = 0.25
_CHUNK_ELEMENTS = 2**22


class BiasReduction(NamedTuple):
    """Each cluster's sums, in coordinates u for which the information is the identity.

    Z is a cluster's whitened design, and G is Z after the adjustment.
    """

    root: FloatArray  # The covariance's own coordinates are `root @ u`.
    scores: FloatArray  # G' times the Pearson residuals: (clusters, size).
    squares: FloatArray  # G'G: (clusters, size, size).
    products: FloatArray  # Z'G: (clusters, size, size).

    @classmethod
    def from_rows(cls, rows: WhitenedRows, codes: IndexArray, bread: FloatArray) -> BiasReduction:
        """Adjust the clusters `codes` of `rows`, whose inverse expected information is `bread`."""
        active = np.flatnonzero(bread.diagonal() > 0)
        root = np.zeros((len(bread), active.size))
        root[active] = np.linalg.cholesky(bread[np.ix_(active, active)])
        present = np.flatnonzero(rows.design.any(axis=1))
        sizes = np.bincount(codes[present])
        remedy = "Omit vcov, which is accurate with many clusters."
        require_memory(32.0 * sizes.size * active.size**2, "vcov='CR2'", remedy)
        order = present[argsort_by_group(codes[present], sizes.size)]
        sums = []
        with single_threaded_blas:
            for indices in filter(len, np.split(order, sizes.cumsum())):
                design = rows.design[indices] @ root
                adjusted = _adjust_design(design, rows.variances[indices])
                score = rows.residuals[indices] @ adjusted
                sums.append((score, adjusted.T @ adjusted, design.T @ adjusted))
        return cls(root, *map(np.array, zip(*sums, strict=True)))

    def compute_covariance(self) -> FloatArray:
        influences = self.scores @ self.root.T
        return influences.T @ influences

    def compute_df(self, contrasts: FloatArray) -> FloatArray:
        """Return the degrees of freedom of the Wishart approximation to each set's covariance.

        `contrasts` has shape (sets, restrictions, coordinates). For one restriction these are
        Satterthwaite's. The result is NaN for a set with no variance.
        """
        length = _CHUNK_ELEMENTS // (self.scores.size * contrasts.shape[1]) + 1
        contrasts = np.nan_to_num(contrasts, posinf=0, neginf=0) @ self.root
        chunks = split_range(0, len(contrasts), length)
        return np.concatenate([self._compute_chunk_df(contrasts[c].mT) for c in chunks])

    def _compute_chunk_df(self, contrasts: FloatArray) -> FloatArray:
        """`contrasts` has shape (sets, size, restrictions)."""
        contrasts, count = contrasts[:, None], contrasts.shape[2]
        loadings = self.products @ contrasts  # (sets, clusters, size, restrictions).
        own_products = loadings.mT @ loadings
        expectations = contrasts.mT @ self.squares @ contrasts - own_products
        values, vectors = np.linalg.eigh(expectations.sum(axis=1, keepdims=True))
        with np.errstate(all="ignore"):
            scale = vectors / np.sqrt(values)[..., None, :]
            variance = (
                _sum_wishart_terms(scale.mT @ expectations @ scale)
                - _sum_wishart_terms(scale.mT @ own_products @ scale)
                + _sum_pair_terms(loadings @ scale)
            )
            return count * (count + 1) / variance


def _adjust_design(design: FloatArray, variances: FloatArray) -> FloatArray:
    """Return V B^(-1/2) Z for B = V (I - ZZ') V, with a pseudoinverse if B is singular.

    Z is `design`, and V is diagonal with the `variances`. The root is 2/π ∫ (B + t²)⁻¹ dt.
    """
    leverages, vectors = np.linalg.eigh(design.T @ design)
    design, gaps = design @ vectors, 1 - leverages
    variances = np.maximum(variances / variances.max(), _MIN_VARIANCE_RATIO)[:, None]
    null_space = np.linalg.qr(design[:, gaps < _MIN_LEVERAGE_GAP] / variances)[0]
    target = design - null_space @ (null_space.T @ design)
    gaps, scaled = np.maximum(gaps, _MIN_LEVERAGE_GAP), design * variances
    # The trapezoidal rule in log t, with both tails compressed double-exponentially.
    low, high = np.log(variances.min() * gaps.min() ** 0.5) - 1, 1.0
    grid = np.arange(low - 3.2, high + 3.2, _QUADRATURE_STEP)
    upper, lower = np.exp(grid - high), np.exp(low - grid)
    nodes = np.exp(grid + upper - lower)
    weights = 2 / np.pi * _QUADRATURE_STEP * nodes * (1 + upper + lower)
    total = np.zeros_like(design)
    for chunk in split_range(0, nodes.size, _CHUNK_ELEMENTS // 32 // design.size + 1):
        shifts = nodes[chunk, None, None] ** 2
        inverse_diagonal = 1 / (variances**2 + shifts)  # Woodbury's identity adds the rest.
        capacitance = np.diag(gaps) + design.T @ (shifts * inverse_diagonal * design)
        correction = np.linalg.solve(capacitance, scaled.T @ (inverse_diagonal * target))
        total += np.tensordot(weights[chunk], inverse_diagonal * (target + scaled @ correction), 1)
    return np.asarray(variances * total @ vectors.T)


def _sum_wishart_terms(matrices: FloatArray) -> FloatArray:
    """Return the sum of tr(A²) + tr(A)² over each set's `matrices`: (sets, count, size, size)."""
    traces = np.trace(matrices, axis1=2, axis2=3)
    return np.einsum("mist,mits->m", matrices, matrices) + (traces**2).sum(axis=1)


def _sum_pair_terms(loadings: FloatArray) -> FloatArray:
    """Return `_sum_wishart_terms` of the products Uᵢ'Uⱼ of all pairs of clusters' `loadings`."""
    set_count, cluster_count, size, count = loadings.shape
    if cluster_count < size * count:
        return sum(_sum_wishart_terms(loadings[:, [i]].mT @ loadings) for i in range(cluster_count))  # type: ignore[return-value]
    flat = loadings.reshape(set_count, cluster_count, -1)
    moments = (flat.mT @ flat).reshape(set_count, size, count, size, count)
    return np.einsum("masbt,masbt->m", moments, moments + moments.swapaxes(2, 4))
