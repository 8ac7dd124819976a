"""The design of a complex survey, which determines the variance of a total."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.segment_sums import sum_rows_by_code


@dataclass(frozen=True, eq=False)
class StratifiedSurvey:
    """Clusters that were sampled within strata. It covers the strata that have a fitted row."""

    stratum_by_cluster: IndexArray  # For each cluster that has a fitted row.
    cluster_counts: IndexArray  # By stratum, including the clusters that have no fitted row.
    sampled_fractions: FloatArray  # By stratum. Zero without a finite-population correction.

    @property
    def df(self) -> float:
        """The number of clusters with a fitted row, less the number of their strata."""
        return float(max(self.stratum_by_cluster.size - self.cluster_counts.size, 1))

    def compute_variance(self, sums: Any) -> FloatArray:
        """Return the variance of the total of `sums`: (clusters, size), dense or sparse."""
        counts, strata = self.cluster_counts, self.stratum_by_cluster
        factors = (1 - self.sampled_fractions) * counts / np.maximum(counts - 1, 1)
        totals = sum_rows_by_code(sums, strata, counts.size)
        within = sums.T @ (sums * factors[strata, None])
        variance = within - totals.T @ (totals * (factors / counts)[:, None])
        return np.asarray(variance.toarray() if is_sparse(variance) else variance)

    def describe_errors(self) -> str:
        """Return the phrase that completes "Standard errors are ..."."""
        count = self.cluster_counts.size
        strata = f" in {count:,} strata" * (count > 1)
        correction = ", with a finite-population correction" * bool(self.sampled_fractions.any())
        return f"for a survey of {self.cluster_counts.sum():,} sampling units{strata}{correction}"


@dataclass(frozen=True, eq=False)
class ReplicateSurvey:
    """A survey that is described by replicate weights. Each fitted row is a cluster."""

    factors: FloatArray  # The replicate weights over the sampling weights: (replicates, rows).
    scales: FloatArray  # Each replicate's multiplier of its squared deviation.
    centers_on_estimate: bool  # Otherwise deviations are from the mean of the replicates.
    df: float

    def compute_variance(self, sums: Any) -> FloatArray:
        """Return the variance of the total of `sums`: (rows, size), dense or sparse."""
        deviations = self.scale_deviations(self.factors @ sums, sums.sum(axis=0))
        return deviations.T @ deviations

    def get_factors(self, replicates: IndexArray) -> FloatArray:
        """Return the multipliers of the rows' weights, of shape (replicates, rows)."""
        return self.factors[replicates]

    def scale_deviations(self, values: FloatArray, estimate: FloatArray) -> FloatArray:
        """Return D such that `D.T @ D` is the variance, from `values`: (replicates, size)."""
        center = estimate if self.centers_on_estimate else values[self.scales > 0].mean(axis=0)
        return (values - center) * np.sqrt(self.scales)[:, None]

    def describe_errors(self) -> str:
        """Return the phrase that completes "Standard errors are ..."."""
        return f"from {self.scales.size:,} replicate weights"


type Survey = StratifiedSurvey | ReplicateSurvey
