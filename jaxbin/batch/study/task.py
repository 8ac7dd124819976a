"""Run a Monte Carlo study: fit every cell's replicates, resuming from any checkpoint.

Cells that share a scenario are fitted to the same random draws.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.batch.estimates import concatenate_fields
from jaxbin.batch.runner import BatchTask, run_tasks
from jaxbin.batch.study.cell_tasks import CellTask, DatasetTask
from jaxbin.batch.study.cells import Cell
from jaxbin.batch.study.checkpoint import Checkpoint, Chunk, ReplicateResults
from jaxbin.batch.study.verification import read_verified_chunks
from jaxbin.errors import StudyError
from jaxbin.execution import distributed
from jaxbin.execution.memory import require_memory
from jaxbin.execution.user_functions import Estimand


def run_study[R](
    cells: list[Cell],
    reps: int,
    estimand: Estimand | None,
    assemble: Callable[[list[tuple[Cell, ReplicateResults]]], R],
    progress: bool | None,
    checkpoint: Checkpoint | None,
) -> R:
    """Fit `reps` replicates of each cell, and return `assemble` of the results.

    In a distributed run each process fits a range of the replicates, and all receive the results.

    Args:
        cells: The combinations of a scenario and fit options. They must use the same devices.
        reps: The number of replicates in each cell.
        estimand: A function of the coefficients, whose components become additional terms.
        assemble: Receives each cell with its results. After Ctrl-C it receives the finished
            prefix of each cell that has one, for `Interrupted.partial`, and likewise for
            `StudyError.partial`.
        progress: Whether to show a progress bar.
        checkpoint: Its stored replicates are verified and reused, and new ones are written to it.
    """
    byte_count = sum(reps * (32.0 * len(cell.terms) + 32) for cell in cells)
    require_memory(
        byte_count, f"The results of {reps * len(cells):,} fits", "Use fewer replicates."
    )
    dimensions = {"number of cells": len(cells), "reps": reps}
    tasks = [
        CellTask(cell, index, reps, estimand, dimensions | cell.describe_design(), checkpoint)
        for index, cell in enumerate(cells)
    ]
    process_count = cells[0].options.devices.process_count

    def run_local_replicates[T](finish: Callable[[list[Chunk]], T]) -> T:
        stored = [] if checkpoint is None else read_verified_chunks(checkpoint, tasks)
        pending_mask = _find_pending_replicates(len(cells), reps, stored, process_count)
        groups, masks = _group_tasks(tasks, pending_mask)
        is_serial = any(cell.runs_python for cell in cells)
        try:
            return run_tasks(
                groups, lambda new: finish([*stored, *chain(*new)]), progress, masks, is_serial
            )
        except StudyError as error:
            if finished := [*stored, *chain(*(task.finished for task in tasks))]:
                error._keep_partial(assemble_chunks(finished))
            raise

    def assemble_chunks(chunks: list[Chunk]) -> R:
        ordered = sorted(chunks, key=attrgetter("cell_index", "start"))
        by_cell = groupby(ordered, attrgetter("cell_index"))
        prefixes = ((cells[index], _take_contiguous_prefix(group)) for index, group in by_cell)
        return assemble([(cell, concatenate_fields(parts)) for cell, parts in prefixes if parts])

    if process_count == 1:
        return run_local_replicates(assemble_chunks)
    by_process: Any = distributed.all_gather(partial(run_local_replicates, list), process_count)
    return assemble_chunks([*chain(*by_process)])


def _group_tasks(
    tasks: list[CellTask], pending_mask: Mask
) -> tuple[list[BatchTask[list[Chunk]]], list[Mask]]:
    """Return the tasks to run, with their pending replicates. Formulas share their frames."""
    groups, masks = list[BatchTask[list[Chunk]]](), []
    for _, scenario_tasks in groupby(tasks, lambda task: id(task.cell.scenario)):
        formula_tasks = []
        for task in scenario_tasks:
            if task.cell.model is None:
                groups.append(task)
                masks.append(pending_mask[task.cell_index])
            else:
                formula_tasks.append(task)
        if formula_tasks:
            groups.append(DatasetTask(formula_tasks))
            masks.append(pending_mask[[task.cell_index for task in formula_tasks]].any(axis=0))
    return groups, masks


def _find_pending_replicates(
    cell_count: int, reps: int, stored: list[Chunk], process_count: int
) -> Mask:
    """Return a (cell_count, reps) mask of this process's replicates that are not in `stored`."""
    pending_mask = np.zeros((cell_count, reps), bool)
    index = distributed.get_process_index() if process_count > 1 else 0
    pending_mask[:, reps * index // process_count : reps * (index + 1) // process_count] = True
    for chunk in stored:
        pending_mask[chunk.cell_index, chunk.start : chunk.stop] = False
    return pending_mask


def _take_contiguous_prefix(chunks: Iterable[Chunk]) -> list[ReplicateResults]:
    """Return each replicate once, up to the first gap in one cell's `chunks`, sorted by start."""
    parts, stop = [], 0
    for chunk in chunks:
        if chunk.start <= stop < chunk.stop:
            overlap, stop = stop - chunk.start, chunk.stop
            parts.append(ReplicateResults._make(field[overlap:] for field in chunk.results))
    return parts
