"""The one runner of batches. Each kind of batch is a `BatchTask`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, pairwise
from typing import Any, Protocol

import numpy as np

from jaxbin.array_types import IndexArray, Mask
from jaxbin.execution import scheduler
from jaxbin.execution.placement import Devices, is_out_of_memory
from jaxbin.execution.sources.device_batch import BUCKET_RATIO
from jaxbin.execution.threads import single_threaded_blas


class BatchTask[Outputs](Protocol):
    """What differs between kinds of batch: the members' data, and what is kept of each member."""

    @property
    def devices(self) -> Devices:
        """The devices that fit the members."""

    def split_members(self) -> list[range]:
        """Return consecutive ranges that cover the members, one for each work item."""

    def compute_outputs(self, members: IndexArray) -> Outputs:
        """Fit these consecutive members. Calls may run concurrently, on worker threads."""


class SolverTask:
    """The base of a `BatchTask` whose members are those of one solver."""

    solver: Any  # A `BatchSolver`, whose `batch.generate_data` reads or draws the members' data.

    @property
    def devices(self) -> Devices:
        return self.solver.options.devices

    def split_members(self) -> list[range]:
        batch = self.solver.batch
        return self.solver.driver.split_members(batch.row_counts, batch.relative_cost)


def run_tasks[Outputs, Result](
    tasks: Sequence[BatchTask[Outputs]],
    assemble: Callable[[list[Outputs]], Result],
    progress: bool | None,
    pending: Sequence[Mask] | Mask | None = None,
    is_serial: bool = False,
) -> Result:
    """Run the tasks' members in work items, and return `assemble` of their outputs in order.

    Args:
        tasks: They must use the same devices.
        assemble: After Ctrl-C it receives the finished prefix, for `Interrupted.partial`.
        progress: Whether to show a progress bar.
        pending: For each task, a mask of the members to run. By default, all of them.
        is_serial: Whether to run one work item at a time.
    """
    items = [
        scheduler.WorkItem(partial(runner.run_range, members), len(members))
        for index, (task, runner) in enumerate(zip(tasks, map(_TaskRunner, tasks), strict=True))
        for members in _split_members(task, None if pending is None else pending[index])
    ]
    devices = tasks[0].devices
    with single_threaded_blas if len(items) > 1 else nullcontext():
        return scheduler.run_work_items(
            items, lambda parts: assemble([*chain(*parts)]), progress, devices, is_serial=is_serial
        )


def _split_members(task: BatchTask[Any], pending: Mask | None) -> list[range]:
    ranges = task.split_members()
    if pending is None:
        return ranges
    changes = np.flatnonzero(np.diff(pending)) + 1
    edges = np.unique([0, *changes, *(members.stop for members in ranges)]).tolist()
    return [range(start, stop) for start, stop in pairwise(edges) if pending[start]]


class _TaskRunner[Outputs]:
    """Runs ranges of a task's members, in smaller chunks once a device has run out of memory."""

    def __init__(self, task: BatchTask[Outputs]) -> None:
        self._task, self._chunk_size = task, sys.maxsize

    def run_range(self, members: range) -> list[Outputs]:
        outputs = []
        while chunk := members[: self._chunk_size]:
            try:
                outputs.append(self._task.compute_outputs(np.arange(chunk.start, chunk.stop)))
                members = members[len(chunk) :]
            except RuntimeError as error:
                if not is_out_of_memory(error) or len(chunk) == 1:
                    raise
                self._chunk_size = max(len(chunk) // BUCKET_RATIO, 1)
        return outputs
