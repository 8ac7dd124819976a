"""Exchange results among `jax.distributed` processes. Every process must make the same calls."""

import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
lazy from jax.experimental.multihost_utils import process_allgather

from jaxbin.errors import ConvergenceError, InputError


def all_gather[T](compute: Callable[[], T], process_count: int) -> list[T]:
    """Call `compute` in every process, and return the picklable results by process index.

    An exception in one process is raised in all of them, so that none blocks forever.
    """
    if process_count == 1:
        return [compute()]
    try:
        local_message = pickle.dumps((compute(), None))
    except Exception as error:
        cls = type(error) if isinstance(error, InputError | ConvergenceError) else RuntimeError
        _gather_bytes(pickle.dumps((None, cls(f"In process {get_process_index()}: {error}"))))
        raise
    outcomes = [pickle.loads(message) for message in _gather_bytes(local_message)]
    for _, remote_error in outcomes:
        if remote_error is not None:
            raise remote_error
    return [result for result, _ in outcomes]


def compute_consistently[T](
    compute: Callable[[], T], get_key: Callable[[T], Any], process_count: int, subject: str
) -> T:
    """Return the local result of `compute`, after checking that all processes agree on it.

    Results are compared by `repr(get_key(result))`. `subject` names them in the error message.
    """
    if process_count == 1:
        return compute()
    local_results: list[T] = []

    def compute_key() -> str:
        local_results.append(compute())
        return repr(get_key(local_results[0]))

    if len(set(all_gather(compute_key, process_count))) > 1:
        raise InputError(f"The processes differ in {subject}. Make the same call in each.")
    return local_results[0]


def get_process_index() -> int:
    """Return the index of this process, for the packages that may not import JAX."""
    return jax.process_index()


def _gather_bytes(message: bytes) -> list[bytes]:
    """Return the `message` of every process."""
    with jax.transfer_guard("allow"):
        lengths = process_allgather(np.array([len(message)], np.uint32)).ravel()
        # Padding to a power of two limits the number of shapes that are compiled.
        padded = message.ljust(2 ** int(lengths.max()).bit_length(), b"\0")
        buffers = process_allgather(np.frombuffer(padded, np.uint8))
    return [buffer[:length].tobytes() for buffer, length in zip(buffers, lengths, strict=True)]
