"""Fit some replicates of one cell, and compute the results that a study keeps of them."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.covariance import fit_members
from jaxbin.batch.estimates import Estimates
from jaxbin.batch.grouped_solver import GroupedSolver
from jaxbin.batch.solver import BatchSolver
from jaxbin.batch.study.checkpoint import ReplicateResults
from jaxbin.execution.user_functions import Estimand
from jaxbin.solvers.solution import Status


@dataclass(frozen=True)
class ReplicateEstimator:
    """Computes the `ReplicateResults` of a solver's members."""

    estimand: Estimand | None
    profile_truth: FloatArray | None  # The true parameters, if intervals are by profile likelihood.

    def __call__(
        self, solver: BatchSolver | GroupedSolver, members: IndexArray
    ) -> ReplicateResults:
        estimates, dispersion = fit_members(solver, members)
        derived = self.estimand(estimates.coef, estimates.vcov).values() if self.estimand else []
        estimate = np.column_stack([estimates.coef, *(value for value, _ in derived)])
        std_error = np.column_stack([estimates.se, *(error for _, error in derived)])
        statistics = np.empty((len(members), 0, 2))
        if self.profile_truth is not None:
            statistics = _compute_lr_statistics(solver, members, estimates, self.profile_truth)
            statistics /= dispersion[:, None, None]
        return ReplicateResults(estimate, std_error, estimates.status, statistics, estimates.df)


def _compute_lr_statistics(
    solver: BatchSolver | GroupedSolver,
    members: IndexArray,
    estimates: Estimates,
    truth: FloatArray,
) -> FloatArray:
    """Return the likelihood-ratio statistics at each parameter's true value and at zero.

    A profile interval contains a value exactly if its statistic is below the critical value. So
    two refits for each parameter decide coverage and rejection at every level, with no root
    finding. The result has shape (members, parameters, 2).
    """
    solver, parameter_count = solver.constrained, estimates.coef.shape[1]
    statistics = np.full((len(members), parameter_count, 2), np.nan)
    # Under separation a NaN estimate has an undetermined sign and an unbounded interval.
    is_separated = (estimates.status == Status.SEPARATED.code) & ~estimates.firth
    for j, firth in product(range(parameter_count), (False, True)):
        selected = (~np.isnan(estimates.coef[:, j]) | is_separated) & (estimates.firth == firth)
        null_values = np.array([truth[j], 0.0])
        for value in np.unique(null_values[~np.isnan(null_values)]) if selected.any() else ():
            fixed = np.where(np.arange(parameter_count) == j, value, np.nan)
            null = solver(members[selected], solver.options._replace(firth=firth, fixed=fixed))
            differences = estimates.objective[selected] - null.objective
            for index in np.flatnonzero(null_values == value):
                statistics[selected, j, index] = 2 * np.maximum(differences, 0)
    return statistics
