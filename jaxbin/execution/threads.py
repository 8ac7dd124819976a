"""The thread pool for array work, and detection of forked processes."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any

import numpy as np
lazy import threadpoolctl

from jaxbin.config import CONFIG

_has_threads = threading.Event()  # Set once this process has started JAX's threads or ours.
_is_forked = threading.Event()  # Set in a child that was forked after that.


def _record_fork() -> None:
    if _has_threads.is_set():
        _is_forked.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def require_unforked() -> None:
    """Raise `RuntimeError` in a process that was forked after its parent started threads.

    The child has none of those threads, and would deadlock. Call this before any use of threads.
    """
    if _is_forked.is_set():
        raise RuntimeError(
            "jaxbin cannot run in a process that was forked after a fit, because JAX's threads do "
            "not survive a fork. Start the workers with multiprocessing.get_context('forkserver') "
            "or multiprocessing.get_context('spawn')."
        )
    if not _has_threads.is_set():
        _has_threads.set()


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONFIG.thread_count, thread_name_prefix="jaxbin")


def run_concurrently[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each of the nonempty `items`, as one thread pool task each.

    The calling thread processes the first item.
    """
    require_unforked()
    futures = [_get_pool().submit(function, item) for item in items[1:]]
    return [function(items[0]), *(future.result() for future in futures)]


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each item, with one contiguous chunk of `items` on each thread.

    NumPy's floating-point warnings are silenced.
    """

    def map_chunk(chunk: slice) -> list[R]:
        with np.errstate(all="ignore"):
            return [function(item) for item in items[chunk]]

    if len(items) < 2:
        return map_chunk(slice(None))
    chunks = split_range(0, len(items), -(-len(items) // CONFIG.thread_count))
    return [*results for results in run_concurrently(map_chunk, chunks)]


def iterate_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Return the results of `map_parallel` lazily, so that about one per thread is in memory."""
    require_unforked()
    function = np.errstate(all="ignore")(function)
    if len(items) < 2:
        return map(function, items)
    return _get_pool().map(function, items, buffersize=CONFIG.thread_count + 1)


class _BlasLimit:
    """A context manager that limits BLAS to one thread until its last user exits."""

    def __init__(self) -> None:
        self._lock, self._entry_count = threading.Lock(), 0

    @cached_property
    def _controller(self) -> Any:
        return threadpoolctl.ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._limiter = self._controller.limit(limits=1, user_api="blas")
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._limiter.restore_original_limits()


# For work that already occupies every core. BLAS threads busy-wait after each call.
single_threaded_blas = _BlasLimit()


def split_range(start: int, stop: int, length: int) -> list[slice]:
    """Return consecutive slices of at most `length` indices that cover `range(start, stop)`."""
    return [slice(i, min(i + length, stop)) for i in range(start, stop, length)]
