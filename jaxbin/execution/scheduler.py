"""Execution of a batch's work items on a thread pool, with a progress bar and cancellation."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from jaxbin.array_types import NumericArray
from jaxbin.config import CONFIG
from jaxbin.errors import Interrupted
from jaxbin.execution.placement import Devices
from jaxbin.execution.progress import ProgressBar
from jaxbin.execution.sources.cpu_batch import LANE_COUNT, release_large_buffers
from jaxbin.execution.threads import require_unforked, split_range

# The target cost of a work item, in the units of `split_by_cost`. An item takes under a second,
# yet has enough slowly converging members to fill SIMD groups with them.
_ITEM_COST = 2**27
_MIN_MEMBER_COST = 2**15  # A lower bound on the mean cost, which limits an item's member count.
_POLL_SECONDS = 0.1

_local = threading.local()  # In a worker thread, `stopped` is the event that cancels its items.


class WorkItem[T](NamedTuple):
    """A function that fits some members of a batch."""

    function: Callable[[], T]
    fit_count: int  # Its contribution to the progress bar.


def split_by_cost(row_counts: NumericArray, column_count: int) -> list[range]:
    """Split a batch into consecutive ranges of members that have approximately equal cost.

    The target number of ranges is a multiple of the worker count.

    Args:
        row_counts: Each member's number of rows, of shape (members,).
        column_count: The number of columns in each member's design.
    """
    member_count, worker_count = len(row_counts), _get_worker_count()
    if item_size := CONFIG.work_item_size:
        return [range(member_count)[part] for part in split_range(0, member_count, item_size)]
    cumulative_cost = np.cumsum((row_counts + column_count**2) * (column_count + 8.0))
    target_count = max(cumulative_cost[-1], member_count * _MIN_MEMBER_COST) / _ITEM_COST
    item_count = math.ceil(target_count / worker_count) * worker_count
    thresholds = np.linspace(0, cumulative_cost[-1], item_count + 1)[1:-1]
    edges = np.searchsorted(cumulative_cost, thresholds, side="right")
    if row_counts.max() < _ITEM_COST / LANE_COUNT / 16:  # Align small members with SIMD groups.
        edges = (edges + LANE_COUNT // 2) // LANE_COUNT * LANE_COUNT
    edges = np.unique([0, *edges.clip(max=member_count), member_count])
    return [range(start, stop) for start, stop in pairwise(edges)]


def run_work_items[T, R](
    items: Sequence[WorkItem[T]],
    assemble: Callable[[list[T]], R],
    progress: bool | None,
    devices: Devices,
    unit: str = "fits",
    is_serial: bool = False,
) -> R:
    """Run `items` on worker threads, and return `assemble` of their results.

    Args:
        items: The work items.
        assemble: Combines the list of results, which is in the order of `items`.
        progress: The option `progress`.
        devices: Under the accelerator strategy, the items run one at a time.
        unit: What the progress bar counts.
        is_serial: Whether to run one item at a time, as for a user's Python function, which holds
            the GIL and may not be thread-safe.

    Raises:
        Interrupted: After Ctrl-C. Its `partial` assembles the items before the first unfinished
            one. Later items are dropped, because selecting the fastest fits would bias the result.
    """
    require_unforked()
    total = sum(item.fit_count for item in items)
    bar = ProgressBar(progress, total, unit)
    stopped = threading.Event()
    worker_count = 1 if is_serial or devices.is_accelerated else _get_worker_count()
    # A separate pool, because a work item may block on tasks in the shared one.
    pool = ThreadPoolExecutor(worker_count, "jaxbin-batch", setattr, (_local, "stopped", stopped))
    futures: list[Future[T]] = []
    is_interrupted = False
    try:
        futures.extend(pool.submit(_run_item, item) for item in items)
        for future, item in zip(futures, items, strict=True):
            bar.advance(0)
            while not wait([future], _POLL_SECONDS).done:
                bar.advance(0)
            future.result()
            bar.advance(item.fit_count)
    except KeyboardInterrupt:
        is_interrupted = True
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stopped.set()
        bar.close()
        # After an error, no item may still be writing a checkpoint. Ctrl-C returns at once.
        pool.shutdown(wait=not is_interrupted)
        release_large_buffers()
    results = [future.result() for future in takewhile(_has_succeeded, futures)]
    if not is_interrupted:
        return assemble(results)
    if not results:
        raise Interrupted("Stopped before any fit had finished.")
    finished_count = sum(item.fit_count for item in items[: len(results)])
    message = f"Stopped with {finished_count:,} of {total:,} finished; see jb.Interrupted.latest."
    raise Interrupted(message, assemble(results))


def check_cancelled() -> None:
    """Raise `CancelledError` in a worker thread whose call of `run_work_items` has stopped."""
    if hasattr(_local, "stopped") and _local.stopped.is_set():
        raise CancelledError


def _run_item[T](item: WorkItem[T]) -> T:
    check_cancelled()
    # NumPy's warnings are silenced, because a member's status reports any overflow or NaN.
    with np.errstate(all="ignore"):
        return item.function()


def _get_worker_count() -> int:
    # One extra worker uses the idle time while another switches between NumPy and JAX.
    return CONFIG.worker_count or CONFIG.thread_count + 1


def _has_succeeded[T](future: Future[T]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
