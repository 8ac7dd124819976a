"""The `BatchTask`s of a study, which write each finished chunk to any checkpoint."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxbin.array_types import IndexArray
from jaxbin.batch.runner import SolverTask
from jaxbin.batch.solver import BatchSolver
from jaxbin.batch.study.cells import Cell
from jaxbin.batch.study.checkpoint import Checkpoint, Chunk, ReplicateResults
from jaxbin.batch.study.datasets import Datasets
from jaxbin.batch.study.estimation import ReplicateEstimator
from jaxbin.batch.study.scenarios import Scenario
from jaxbin.errors import StudyError
from jaxbin.execution.placement import Devices
from jaxbin.execution.threads import split_range
from jaxbin.execution.user_functions import Estimand


@dataclass
class CellTask(SolverTask):
    """Fits the replicates of one cell. Those of a formula are run by a `DatasetTask`."""

    cell: Cell
    cell_index: int
    reps: int
    estimand: Estimand | None
    design: dict[str, Any]  # The settings that a checkpoint stores, and compares on resuming.
    checkpoint: Checkpoint | None
    finished: list[Chunk] = field(default_factory=list)

    def __post_init__(self) -> None:
        cell = self.cell
        self.fingerprint = cell.compute_fingerprint(self.estimand) if self.checkpoint else None
        self._estimate = ReplicateEstimator(
            self.estimand, cell.truth if cell.uses_profile else None
        )

    @property
    def devices(self) -> Devices:
        return self.cell.options.devices

    @cached_property
    def solver(self) -> BatchSolver:
        assert isinstance(self.cell.scenario, Scenario)
        return BatchSolver(self.cell.scenario.build_batch(self.reps), self.cell.options)

    def compute_outputs(self, members: IndexArray) -> list[Chunk]:
        return [self.store_results(members, self.fit_replicates(members))]

    def fit_replicates(self, members: IndexArray) -> ReplicateResults:
        """Draw and fit the replicates `members`, without writing them to the checkpoint."""
        if self.cell.model is None:
            return self._estimate(self.solver, members)
        datasets = self.cell.scenario.draw_datasets(members)
        if datasets.failure is not None:
            raise datasets.failure
        return self.fit_datasets(datasets)

    def fit_datasets(self, datasets: Datasets) -> ReplicateResults:
        assert self.cell.model is not None
        return self.cell.model.fit_datasets(
            datasets, self.cell.options, self._estimate, self.cell.truth
        )

    def store_results(self, members: IndexArray, results: ReplicateResults) -> Chunk:
        """Add the `results` of consecutive `members` to `finished` and to any checkpoint."""
        chunk = Chunk(self.cell_index, int(members[0]), results, self.fingerprint)
        if self.checkpoint is not None:
            self.checkpoint.write(chunk, self.design)
        self.finished.append(chunk)
        return chunk


@dataclass(frozen=True)
class DatasetTask:
    """Generates each replicate of one scenario once, for all of the `cells` that have formulas."""

    cells: list[CellTask]

    @property
    def devices(self) -> Devices:
        return self.cells[0].devices

    def split_members(self) -> list[range]:
        reps, size = self.cells[0].reps, min(t.cell.model.chunk_size for t in self.cells)  # type: ignore[union-attr]
        size = math.ceil(reps / math.ceil(reps / size))  # A short last chunk would be inefficient.
        return [range(reps)[span] for span in split_range(0, reps, size)]

    def compute_outputs(self, members: IndexArray) -> list[Chunk]:
        """Fit `members`. If one raises `StudyError`, store those before it, and raise that."""
        datasets = self.cells[0].cell.scenario.draw_datasets(members)
        failure, chunks = datasets.failure, []
        for task in self.cells:
            while len(datasets.replicates):
                try:
                    results = task.fit_datasets(datasets)
                except StudyError as error:
                    stop = int(np.searchsorted(datasets.replicates, error.replicate))
                    failure, datasets = error, datasets.take(0, stop)
                else:
                    chunks.append(task.store_results(datasets.replicates, results))
                    break
        if failure is not None:
            raise failure
        return chunks
