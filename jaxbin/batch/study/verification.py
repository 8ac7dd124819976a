"""Check that a study reproduces the replicates in its checkpoint."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from jaxbin.array_types import IndexArray, Mask
from jaxbin.batch.study.cell_tasks import CellTask
from jaxbin.batch.study.checkpoint import Checkpoint, Chunk, ReplicateResults
from jaxbin.errors import Interrupted
from jaxbin.execution import scheduler

_SPOT_CHECK_REPLICATES = 32  # Recomputed in each cell even if its fingerprint is unchanged.
# Returns the fields of a `ReplicateResults` that every checkpoint format stores: all but `df`.
_get_verified_fields = attrgetter("estimate", "std_error", "status", "lr_statistics")


def read_verified_chunks(checkpoint: Checkpoint, tasks: list[CellTask]) -> list[Chunk]:
    """Return the stored chunks, after checking that `tasks` reproduce them.

    A chunk whose fingerprint differs from its task's is recomputed in full. Otherwise only the
    first `_SPOT_CHECK_REPLICATES` of each cell's first chunk are.

    Raises:
        InputError: The checkpoint belongs to another study.
    """
    chunks = checkpoint.read_chunks([task.design for task in tasks])
    first_chunks = {chunk.cell_index: chunk for chunk in reversed(chunks)}

    def verify_chunk(chunk: Chunk) -> Chunk:
        task = tasks[chunk.cell_index]
        is_same = chunk.fingerprint == task.fingerprint
        if is_same and chunk is not first_chunks[chunk.cell_index]:
            return chunk
        members = np.arange(chunk.start, chunk.stop)[: _SPOT_CHECK_REPLICATES if is_same else None]
        results = task.fit_replicates(members)
        is_match = _compare_results(results, chunk.results, slice(len(members)))
        changed, is_format_1 = np.flatnonzero(~is_match), chunk.fingerprint is None
        if changed.size and not (is_format_1 and _matches_format_1(task, chunk, changed)):
            raise checkpoint.build_mismatch_error(
                "its replicates now give other results, so the link, method, covariates, "
                "generator, estimand, measures or truth has changed"
            )
        if not is_format_1:
            return chunk
        # Keep the stored values that were reproduced. The others, and `df`, are the new ones.
        for new, stored in zip(*map(_get_verified_fields, (results, chunk.results)), strict=True):
            new[is_match] = stored[is_match]
        return chunk._replace(results=results)

    items = [
        scheduler.WorkItem(partial(verify_chunk, chunk), chunk.stop - chunk.start)
        for chunk in chunks
    ]
    is_serial = any(task.cell.runs_python for task in tasks)
    try:
        return scheduler.run_work_items(items, list, False, tasks[0].devices, is_serial=is_serial)
    except Interrupted:
        raise Interrupted("Stopped while verifying the checkpoint, which is unchanged.") from None


def _compare_results(new: ReplicateResults, stored: ReplicateResults, rows: Any) -> Mask:
    """Return, for each of the `rows` of `stored`, whether its replicate in `new` reproduces it."""
    matches = [
        np.isclose(a, b[rows], rtol=1e-4, atol=1e-6, equal_nan=True).reshape(len(a), -1).all(axis=1)
        for a, b in zip(_get_verified_fields(new), _get_verified_fields(stored), strict=True)
    ]
    return np.all(matches, axis=0)


def _matches_format_1(task: CellTask, chunk: Chunk, rows: IndexArray) -> bool:
    """Return whether the `rows` of `chunk` differ only by the corrections made since format 1.

    Format 1's Firth fits had no restarts, and its sandwich standard errors could be degenerate.
    """
    cell = replace(task.cell, options=task.cell.options._replace(searches_maxima=False))
    results = replace(task, cell=cell, checkpoint=None).fit_replicates(chunk.start + rows)
    if cell.options.variance.resolve_defaults(cell.sampling_design, firth=False).is_sandwich:
        results = results._replace(std_error=chunk.results.std_error[rows])
    return bool(_compare_results(results, chunk.results, rows).all())
