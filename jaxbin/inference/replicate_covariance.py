"""The covariance from refits with other weights: replicate weights, or the cluster jackknife."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.data.survey import ReplicateSurvey
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance

MAX_JACKKNIFE_CLUSTERS = 10_000  # The time is proportional to clusters × rows.

type FactorSource = Callable[[IndexArray], FloatArray]
# From the number of replicates and their weight factors to estimates: (replicates, parameters).
type Refitter = Callable[[int, FactorSource], FloatArray]


@dataclass(frozen=True)
class _Jackknife:
    """Replicate i omits cluster i. It has the methods of a `ReplicateSurvey`."""

    codes: IndexArray
    scales: FloatArray

    def get_factors(self, replicates: IndexArray) -> FloatArray:
        return 1.0 * (self.codes != replicates[:, None])

    def scale_deviations(self, values: FloatArray, estimate: FloatArray) -> FloatArray:
        return (values - estimate) * np.sqrt(self.scales)[:, None]


def apply_replicates(model: Model, covariance: Covariance, refit: Refitter) -> Covariance:
    """Return the covariance of refits if the design or "CR3" needs them, and else `covariance`.

    A parameter has no standard error if any replicate has no finite estimate of it.
    """
    design, solution = model.design, model.solution
    replicates: ReplicateSurvey | _Jackknife
    if isinstance(design.survey, ReplicateSurvey):
        replicates = design.survey
    elif covariance.options.vcov == "CR3":
        if (count := covariance.cluster_counts[0]) > MAX_JACKKNIFE_CLUSTERS:
            raise InputError(
                f"vcov='CR3' refits the model for each of the {count:,} clusters, and the limit is "
                f"{MAX_JACKKNIFE_CLUSTERS:,}. With so many, omit vcov or use 'CR2'."
            )
        codes = design.clusters[0]
        replicates = _Jackknife(codes, np.full(codes.max() + 1, (count - 1) / count))
    else:
        return covariance
    values = refit(replicates.scales.size, replicates.get_factors)
    is_finite = np.isfinite(values).all(axis=0) & np.isfinite(solution.estimates)
    deviations = replicates.scale_deviations(np.where(is_finite, values, 0), solution.params)
    root = np.linalg.qr(deviations * is_finite, "r").T
    undefined_mask = ~is_finite & solution.estimated_mask
    if covariance.undefined_mask is not None:
        undefined_mask |= covariance.undefined_mask
    return replace(
        covariance,
        inner=np.eye(root.shape[1]),
        basis=root,
        undefined_mask=undefined_mask if undefined_mask.any() else None,
    )
