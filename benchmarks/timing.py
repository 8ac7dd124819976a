"""Measure the time and memory of a call. Also imported under Python 3.13."""

import ctypes
import math
import os
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

# A peer is timed at the loosest of these tolerances at which its result passes verification.
TOLERANCES = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12, 1e-14)
# Reported instead of a time when no tolerance passes.
INACCURATE = "not accurate enough"

_TARGET_TOTAL_SECONDS = 1.0
_SINGLE_RUN_SECONDS = 3.0
_COOLDOWN_SECONDS = 0.3  # Lets the previous library's worker threads stop busy-waiting.


def time_call(call):
    """Return the wall-clock seconds and the result of one `call()`."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def time_fastest(call, repeat_count):
    """Return the minimum seconds over `repeat_count` calls."""
    return min(time_call(call)[0] for _ in range(repeat_count))


def choose_repeat_count(seconds):
    """Return how many calls lasting `seconds` fill one second, clipped to [3, 1000]."""
    return max(3, min(int(_TARGET_TOTAL_SECONDS / seconds), 1000))


def time_verified(call, verify):
    """Return the median seconds of a warm `call()`.

    Raises:
        AssertionError: If `verify(*result)` is false for any timed result.
    """
    time.sleep(_COOLDOWN_SECONDS)
    runs = [time_call(call) for _ in range(choose_repeat_count(time_call(call)[0]))]
    if not all(verify(*result) for _, result in runs):
        raise AssertionError("A timed result differs from the reference solution.")
    return statistics.median(seconds for seconds, _ in runs)


def time_at_loosest_tolerance(fit, verify, time_limit=math.inf):
    """Time `fit(tolerance)` at the loosest of `TOLERANCES` that passes `verify(*result)`.

    Returns:
        The median seconds, or a status string if no tolerance passes or one call takes longer
        than `time_limit` seconds.
    """
    fit(TOLERANCES[0])  # Excludes imports and compilation from the timing.
    for tolerance in TOLERANCES:
        seconds, result = time_call(partial(fit, tolerance))
        if seconds > time_limit:
            return f"over {seconds:.1f} s"
        if verify(*result):
            return time_verified(partial(fit, tolerance), verify)
    return INACCURATE


def time_unverified(call):
    """Return the median seconds of `call()`, or the first run's if that exceeds three seconds."""
    seconds = time_call(call)[0]
    if seconds > _SINGLE_RUN_SECONDS:
        return seconds
    return time_verified(lambda: [call() is not None], bool)


def time_after_warmup(call):
    """Return the warm seconds of `call()`, and the result of an untimed first call."""
    result = call()  # Also triggers numba's compilation.
    return time_unverified(call), result


def time_serial_loop(run_loop):
    """Return the median seconds of three loops, divided by the core count.

    This credits a single-threaded peer with perfect parallelism. `run_loop()` returns its own
    seconds and a result, as `time_call` does.
    """
    return statistics.median(run_loop()[0] for _ in range(3)) / os.process_cpu_count()


def measure_extra_memory(call):
    """Return the peak growth of resident bytes during `call()` (None off Linux), and its result."""
    if sys.platform != "linux":
        return None, call()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise reuse of freed pages would not be counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_bytes, result = _read_status_bytes("VmRSS"), call()
    return _read_status_bytes("VmHWM") - initial_bytes, result


def _read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
