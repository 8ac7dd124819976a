"""Cross-validate a fit. Each fold is a member of a batch, with zero weight on its own rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.bootstrap.resampling import build_replicate_batch
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.batch.solver import BatchSolver, solve_member
from jaxbin.batch.validation import measures
from jaxbin.core.protocols import scale_response
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.execution.memory import require_memory
from jaxbin.execution.threads import split_range
from jaxbin.families.binomial import BinomialCounts
from jaxbin.fitted.new_rows import warn_of_undetermined_rows
from jaxbin.fitted.score_kernels import invert_positive
from jaxbin.solvers.solution import Solution

_SCORED_ELEMENTS = 2**20


def cross_validate(
    design: Design,
    labels: IndexArray,
    candidates: list[tuple[Options, Solution | None]],
    level: float,
    progress: bool | None,
) -> list[pd.DataFrame]:
    """Return the table of the pooled out-of-fold predictions for each of `candidates`.

    Args:
        design: The rows.
        labels: Each row's fold, of shape (repeats, rows).
        candidates: Fit options, each with its solution for all rows if that is known.
        level: The confidence level.
        progress: Whether to show a progress bar.
    """
    require_memory(24.0 * labels.size * len(candidates), "The predictions", "Reduce repeats.")
    tasks = [_FoldTask.from_options(design, labels, *candidate) for candidate in candidates]
    run_tasks(tasks, lambda _: None, progress)
    present_mask = design.row_data.present_mask
    if any(np.isnan(task.predictions[1][:, present_mask]).any() for task in tasks):
        warn_of_undetermined_rows()
    return [_score_predictions(design, task.predictions, level) for task in tasks]


@dataclass(frozen=True)
class _FoldTask(SolverTask):
    """Member `repeat * fold_count + fold` fits the other folds, and predicts that one."""

    solver: BatchSolver
    design: Design
    labels: IndexArray
    predictions: FloatArray  # eta, log p and log(1 - p): (3, repeats, rows). The members fill it.

    @classmethod
    def from_options(
        cls, design: Design, labels: IndexArray, options: Options, solution: Solution | None
    ) -> _FoldTask:
        fold_count = int(labels.max()) + 1
        solution = solution or solve_member(design, options)
        design, options = (
            design.select_columns(solution.kept_mask),
            options.select_columns(solution.kept_mask),
        )

        def mask_folds(members: IndexArray, placement: Any) -> BinomialCounts:
            repeats, folds = np.divmod(members, fold_count)
            factors = labels[repeats] != folds[:, None]
            if (weights := design.response.sampling_weights) is not None:
                # As in a fit to these rows alone, they average 1, which matters under a penalty.
                trials = factors * design.response.compute_trials()
                factors = (
                    factors * (trials @ invert_positive(weights) / trials.sum(axis=1))[:, None]
                )
            return scale_response(design.response.counts, factors)

        batch = build_replicate_batch(design, len(labels) * fold_count, mask_folds)
        start = WarmStart.from_solution(solution, fold_count / (fold_count - 1))
        solver = BatchSolver(batch, options, start, needs_covariance=False)
        return cls(solver, design, labels, np.full((3, *labels.shape), np.nan))

    def compute_outputs(self, members: IndexArray) -> None:
        solved, fold_count = (
            SolvedBatch.from_solver(self.solver, members),
            len(self.solver.batch) // len(self.labels),
        )
        for repeat in np.unique(members // fold_count).tolist():
            indices = repeat * fold_count + self.labels[repeat] - members[0]
            rows = np.flatnonzero((indices >= 0) & (indices < members.size))
            values = solved.predict_rows(indices[rows], self.design.x, self.design.offset, rows)
            self.predictions[:, repeat, rows] = values


def _score_predictions(design: Design, predictions: FloatArray, level: float) -> pd.DataFrame:
    """Score each repeat's pooled predictions, and average the measures and their variances."""
    eta, logs = predictions[0], predictions[1:]
    parts = [
        measures.compute_performance(measures.Predictions.from_logs(eta[c], logs[:, c]), design)
        for c in split_range(0, len(eta), _SCORED_ELEMENTS // eta.shape[1] + 1)
    ]
    estimates, std_errors = np.concatenate(parts, axis=1)
    nobs = np.sum(design.response.compute_frequencies() * ~np.isnan(logs[0]), axis=1).min()
    with np.errstate(invalid="ignore"):
        means = estimates.mean(axis=0), np.sqrt(np.mean(std_errors**2, axis=0))
    return measures.build_performance_table(*means, level, design.compute_cluster_df(), nobs=nobs)
