"""Fit the replicates of a bootstrap, as a batch or individually."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.batch.bootstrap.resampling import (
    ResamplingScheme,
    build_count_sampler,
    build_replicate_batch,
)
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.estimates import concatenate_fields
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.solver import BatchSolver, solve_member
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.options import Options
from jaxbin.data.response import Response
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import compute_covariance
from jaxbin.solvers.solution import Solution


class Replicates(NamedTuple):
    """What a bootstrap retains of each replicate's fit."""

    coef: FloatArray  # Shape (replicates, parameters): ±inf if divergent, NaN if not estimable.
    status: NumericArray  # `Status` codes.
    firth: Mask  # Whether the replicate was fitted with Firth's penalty.


def run_bootstrap[R](
    model: Model,
    options: Options,
    scheme: ResamplingScheme,
    reps: int,
    seed: int,
    assemble: Callable[[Replicates], R],
    progress: bool | None,
) -> R:
    """Draw and fit `reps` replicates of `model`, and return `assemble` of their results.

    Args:
        model: The original fit, with its rows in memory.
        options: The options of the replicates' fits.
        scheme: What is resampled.
        reps: The number of replicates.
        seed: With its index, this determines each replicate's draws.
        assemble: After Ctrl-C it receives the finished prefix, for `Interrupted.partial`.
        progress: Whether to show a progress bar.
    """
    solution, solver = model.solution, build_bootstrap_solver(model, options, scheme, reps, seed)
    kept_mask = np.r_[solution.kept_mask, np.ones(solution.shapes.size, bool)]
    undefined_mask = np.isnan(solution.estimates) & (solution.separation is None)
    task = _BootstrapTask(solver, kept_mask, undefined_mask)
    return run_tasks([task], lambda parts: assemble(concatenate_fields(parts)), progress)


def build_bootstrap_solver(
    model: Model, options: Options, scheme: ResamplingScheme, reps: int, seed: int
) -> BatchSolver:
    """Return the solver of the replicates. The arguments are those of `run_bootstrap`."""
    # Every replicate drops the fit's aliased columns, so the coefficients keep their meaning.
    column_mask = model.solution.kept_mask
    design, options = model.design.select_columns(column_mask), options.select_columns(column_mask)
    batch = build_replicate_batch(design, reps, build_count_sampler(model, scheme, seed))
    start = WarmStart.from_solution(model.solution)
    return BatchSolver(batch, options, start, needs_covariance=False)


@dataclass(frozen=True)
class _BootstrapTask(SolverTask):
    """The `BatchTask` of a bootstrap, which reports coefficients for the original fit's terms."""

    solver: BatchSolver
    kept_mask: Mask  # The parameters that the replicates estimate.
    undefined_mask: Mask  # The parameters that are NaN in the original fit, unless it is separated.

    def compute_outputs(self, members: IndexArray) -> Replicates:
        estimates, coef = self.solver(members), np.full((len(members), self.kept_mask.size), np.nan)
        coef[:, self.kept_mask] = estimates.coef
        coef[:, self.undefined_mask] = np.nan
        return Replicates(coef, estimates.status, estimates.firth)


def build_replicate_solver(
    model: Model, options: Options, scheme: ResamplingScheme, seed: int
) -> Callable[[int], Solution | None]:
    """Return a function from a replicate's index to its `Solution`, or to None if its fit fails."""
    draw_counts = build_count_sampler(model, scheme, seed)

    def solve_replicate(index: int) -> Solution | None:
        successes, failures = (values[0] for values in draw_counts(np.array([index]), None))
        design = replace(model.design, response=Response("y", None, successes, failures))
        with np.errstate(all="ignore"):
            solution = solve_member(design, options)
        return solution if solution.failure is None else None

    return solve_replicate


def find_confined_coefficients(
    model: Model, options: Options, scheme: ResamplingScheme
) -> Mask | bool:
    """Return a mask of the parameters that Dirichlet weights on clusters cannot vary, or False.

    Such a parameter is determined by a single cluster. Resampling clusters needs no such check,
    since some replicates omit that cluster and so cannot estimate the parameter.
    """
    if scheme.kind != "bayesian" or scheme.clusters is None:
        return False
    clustered = model.replace_design(
        replace(model.design, clusters=(scheme.clusters,), survey=None)
    )
    result = compute_covariance(clustered, options._replace(variance=CovarianceOptions()))
    return False if result.undefined_mask is None else result.undefined_mask
