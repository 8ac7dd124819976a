"""Kline and Santos's (2012) wild score bootstrap, with the null hypothesis imposed."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import bisect

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError, InputError
from jaxbin.execution.memory import require_memory
from jaxbin.execution.segment_sums import sum_rows_by_code
from jaxbin.execution.threads import split_range
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import require_interior, require_no_survey
from jaxbin.inference.wald import compute_critical_value, compute_wald_statistics
from jaxbin.solvers.restricted_fit import solve_restricted

_MIN_RADEMACHER_CLUSTERS = 12  # With fewer, two-point weights give too few distinct replicates.
_WEBB_WEIGHTS = np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel()
_CHUNK_ELEMENTS = 2**20
_SEARCH_DISTANCES = 2.0 ** np.arange(1, 8)  # From the estimate to a limit, in standard errors.


class WildResult(NamedTuple):
    statistic: float
    p_value: float
    replicates: FloatArray


class _ClusterScores(NamedTuple):
    """Scores under the null, in coordinates where the nuisance parameters are orthonormal."""

    tested: FloatArray  # The efficient scores: (clusters, tested parameters).
    nuisance: FloatArray  # (clusters, nuisance parameters).
    couplings: FloatArray  # The information between them: (clusters, nuisance, tested).

    def compute_statistics(self, weights: FloatArray) -> FloatArray:
        """Return the cluster-robust score statistic under each row of `weights`.

        A replicate reestimates the nuisance parameters by one Newton step. Without that step, the
        test rejects too often when the clusters differ in size.
        """
        steps = weights @ self.nuisance
        scores = weights[..., None] * self.tested - np.tensordot(steps, self.couplings, (1, 1))
        return compute_wald_statistics(scores.sum(axis=1), scores.mT @ scores)


@dataclass(frozen=True)
class WildBootstrap:
    """Tests of the parameters in `tested_mask`. Every null value gets the same random weights."""

    model: Model
    options: Options
    tested_mask: Mask
    reps: int
    seed: int

    def __post_init__(self) -> None:
        design, solution = self.model.design, self.model.solution
        require_no_survey(design, "The wild bootstrap")
        require_interior(solution, "The wild bootstrap")
        if len(design.clusters) != 1:
            raise InputError(
                "The wild bootstrap needs one cluster dimension. Use fit.with_vcov(cluster=...)."
            )
        if solution.firth or self.options.ridge:
            raise InputError("The wild bootstrap uses no penalty. Refit without firth or ridge.")
        if (self.tested_mask & ~solution.estimated_mask).any():
            raise InputError(
                "A tested coefficient is aliased. Remove the redundant term, and refit."
            )
        if self.tested_mask.sum() >= self.cluster_count:
            raise InputError(
                f"{self.cluster_count} clusters cannot test {self.tested_mask.sum()} coefficients. "
                "Test fewer coefficients than there are clusters."
            )
        require_memory(16.0 * self.reps, f"{self.reps:,} replicates", "Reduce reps.")

    @cached_property
    def cluster_count(self) -> int:
        return int(self.model.design.clusters[0].max()) + 1

    @property
    def uses_webb_weights(self) -> bool:
        return self.cluster_count < _MIN_RADEMACHER_CLUSTERS

    def test_value(self, value: float) -> WildResult:
        """Test that each tested parameter equals `value`."""
        scores, count = self._compute_scores(value), self.cluster_count
        rng = np.random.default_rng(self.seed)
        support = _WEBB_WEIGHTS if self.uses_webb_weights else np.array([-1.0, 1.0])
        statistic = float(scores.compute_statistics(np.ones((1, count)))[0])
        replicates = np.empty(self.reps)
        for chunk in split_range(0, self.reps, _CHUNK_ELEMENTS // scores.tested.size + 1):
            weights = rng.choice(support, (chunk.stop - chunk.start, count))
            replicates[chunk] = scores.compute_statistics(weights)
        exceedances = np.count_nonzero(~(replicates < statistic * (1 - 1e-7)))  # Includes ties.
        p_value = math.nan if math.isnan(statistic) else (1 + exceedances) / (1 + self.reps)
        return WildResult(statistic, p_value, replicates)

    def find_limits(self, level: float) -> tuple[float, float]:
        """Return the nearest rejected values of the one tested parameter, or ±inf if none is."""
        compute_critical_value(level)  # Validates `level`.
        solution = self.model.solution
        if self.tested_mask.sum() > 1 or not np.isfinite(solution.estimates[self.tested_mask][0]):
            raise InputError("An interval needs a test of one coefficient with a finite estimate.")
        estimate = solution.params[self.tested_mask][0]
        std_error = solution.inverse.diagonal()[self.tested_mask][0] ** 0.5

        def compute_excess(distance: float) -> float:
            if not distance:  # The score at the estimate is zero.
                return level
            try:
                p_value = self.test_value(estimate + distance * std_error).p_value
            except ConvergenceError, InputError:  # A value that cannot be tested is not rejected.
                p_value = math.nan
            return np.nan_to_num(p_value, nan=1.0) - (1 - level) - 0.5 / (1 + self.reps)

        def find_limit(sign: int) -> float:
            inner = 0.0
            for outer in sign * _SEARCH_DISTANCES:
                if compute_excess(outer) < 0:
                    return estimate + std_error * bisect(compute_excess, inner, outer, xtol=1e-4)
                inner = outer
            return sign * math.inf

        return float(find_limit(-1)), float(find_limit(1))

    def _compute_scores(self, value: float) -> _ClusterScores:
        """Refit the model under the null hypothesis, and sum its scores by cluster."""
        model, tested_mask = self.model, self.tested_mask
        fixed = np.where(tested_mask, value, np.nan)
        null = solve_restricted(model.design, self.options, model.solution, fixed, exact=True)
        require_interior(null, f"The wild bootstrap of the value {value:g}")
        null_model = Model(model.design, model.link, null, assume_unchanged=True)
        _, residuals, design = null_model.build_in_memory_sums().whiten_rows()
        nuisance = np.linalg.qr(design[:, (null.inverse.diagonal() > 0) & ~tested_mask])[0]
        tested = design[:, tested_mask] - nuisance @ (nuisance.T @ design[:, tested_mask])

        def sum_products(columns: FloatArray, values: FloatArray) -> FloatArray:
            codes = model.design.clusters[0]
            return sum_rows_by_code(columns * values[:, None], codes, self.cluster_count)

        couplings = np.stack([sum_products(nuisance, column) for column in tested.T], axis=2)
        return _ClusterScores(
            sum_products(tested, residuals), sum_products(nuisance, residuals), couplings
        )
