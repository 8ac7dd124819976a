"""Correct a fit's apparent performance for optimism, by the bootstrap (Efron, 1983)."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.batch.solver import BatchSolver
from jaxbin.batch.validation.measures import (
    Predictions,
    build_performance_table,
    compute_performance,
)
from jaxbin.data.design import Design
from jaxbin.errors import SeparationWarning
from jaxbin.execution.scheduler import check_cancelled
from jaxbin.execution.threads import split_range
from jaxbin.families.binomial import BinomialCounts
from jaxbin.fitted.model import Model

_SCORED_ELEMENTS = 2**19


def correct_optimism(
    model: Model, solver: BatchSolver, level: float, df: float, progress: bool | None
) -> pd.DataFrame:
    """Return the table of `Bootstrap.validate`. The members of `solver` are resamples of `model`.

    A replicate's optimism is distributed like the error of the apparent performance. So its mean
    is the correction, and its standard deviation is the standard error.
    """
    design = model.design.select_columns(model.solution.kept_mask)
    apparent = compute_performance(Predictions.from_model(model), design).estimates[0]

    def build_table(parts: list[FloatArray]) -> pd.DataFrame:
        differences = pd.DataFrame(np.concatenate(parts)).replace([np.inf, -np.inf], np.nan)
        optimism, errors, used = differences.agg(["mean", "std", "count"]).to_numpy()
        if (used[np.isfinite(apparent)] < len(differences)).any():
            warnings.warn(
                "Some replicates are separated or failed, and have no finite optimism. Those that "
                "remain, counted in the column used, understate it. Fit with firth=True or ridge=.",
                SeparationWarning,
                stacklevel=7,
            )
        columns = {"apparent": apparent, "optimism": optimism, "used": used.astype(int)}
        return build_performance_table(apparent - optimism, errors, level, df, **columns)

    return run_tasks([_OptimismTask(solver, design)], build_table, progress)


@dataclass(frozen=True)
class _OptimismTask(SolverTask):
    """Gives each replicate's measures on its resample, less those on the original rows."""

    solver: BatchSolver
    design: Design

    def compute_outputs(self, members: IndexArray) -> FloatArray:
        solved, design, parts = SolvedBatch.from_solver(self.solver, members), self.design, []
        for chunk in split_range(0, members.size, _SCORED_ELEMENTS // len(design.x) + 1):
            check_cancelled()
            indices = np.arange(chunk.start, chunk.stop)
            values = solved.predict_shared(indices, design.x, design.offset)
            predictions = Predictions.from_logs(values[0], values[1:])
            resampled = self.solver.read_data(members[chunk]).response
            training, test = (
                compute_performance(predictions, design, BinomialCounts(*counts)).estimates
                for counts in (resampled, design.response.counts)
            )
            parts.append(training - test)
        return np.concatenate(parts)
