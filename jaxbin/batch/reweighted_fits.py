"""Refit one model under many sets of weights, as a batch."""

from dataclasses import dataclass

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.bootstrap.resampling import build_replicate_batch
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.solver import BatchSolver
from jaxbin.core.protocols import scale_response
from jaxbin.data.options import Options
from jaxbin.fitted.model import Model
from jaxbin.inference.replicate_covariance import FactorSource


@dataclass(frozen=True)
class _CoefficientTask(SolverTask):
    solver: BatchSolver

    def compute_outputs(self, members: IndexArray) -> FloatArray:
        estimates = self.solver(members)
        return np.where(np.isnan(estimates.loglik)[:, None], np.nan, estimates.coef)


def fit_reweighted(
    model: Model, options: Options, replicate_count: int, get_factors: FactorSource
) -> FloatArray:
    """Return the estimates of each replicate, of shape (replicates, parameters)."""
    solution = model.solution
    design = model.design.select_columns(solution.kept_mask)
    batch = build_replicate_batch(
        design,
        replicate_count,
        lambda members, _: scale_response(design.response.counts, get_factors(members)),
    )
    options, start = options.select_columns(solution.kept_mask), WarmStart.from_solution(solution)
    task = _CoefficientTask(BatchSolver(batch, options, start, needs_covariance=False))
    values = np.full((replicate_count, solution.params.size), np.nan)
    parameter_mask = np.r_[solution.kept_mask, np.ones(solution.shapes.size, bool)]
    values[:, parameter_mask] = run_tasks([task], np.concatenate, None)
    return values
