"""The jobs of the accelerator's strategy, on JAX arrays, and the host's share of their time."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from formatting import format_seconds, format_shape
from timing import time_call

import jaxbin as jb
from jaxbin.config import override_config
from jaxbin.execution import compilation

# For each case: the job, its size as (members, rows, columns), and the target in seconds.
CASES = {
    "host-many": ("many", (100_000, 200, 5), 0.02),
    "host-many-robust": ("many-robust", (100_000, 200, 5), 0.02),
    "host-study": ("study", (100_000, 200, 5), 0.02),
    "host-tall": ("tall", (1, 2_000_000, 40), 0.01),
    "host-tall-robust": ("tall-robust", (1, 2_000_000, 40), 0.01),
    "host-effects": ("effects", (1, 2_000_000, 40), 0.01),
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Size", "Host time", "With pooled memory", "Programs run", "Target"]
_GPU_MEMORY_BYTES = 60 * 10**9  # JAX's share of an 80 GB GPU, which sets the number of chunks.
# With these settings, glibc retains freed memory for reuse, as JAX's GPU allocator does.
_POOLED_MEMORY_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(_GPU_MEMORY_BYTES),
}


class DeviceJob(NamedTuple):
    """A call of jaxbin, and its data as JAX arrays, whose buffers other libraries can share."""

    run: Callable  # Returns the estimates and the standard errors, on the host.
    X: object = None  # Shape (members or 1, rows, columns); the first column is the intercept.
    y: object = None  # Shape (members or 1, rows).
    member_count: int = 1
    fit: object = None  # The fit that a bootstrap resamples, or whose effects are computed.
    candidates: np.ndarray | None = None  # Of a scan, on the host.


@partial(jax.jit, static_argnums=0)
def _draw_data(shape):
    x_key, y_key = jax.random.split(jax.random.key(0))
    X = jax.random.normal(x_key, shape).at[..., 0].set(1)
    eta = X @ jnp.linspace(-1, 1, shape[2]) / shape[2] ** 0.5
    return X, (eta + jax.random.logistic(y_key, eta.shape) > 0).astype(float)


def _get_estimates(result):
    if isinstance(result, pd.DataFrame):
        return result.estimate.to_numpy(), result.std_error.to_numpy()
    return np.asarray(result.coef), np.asarray(result.se)


def prepare_job(name, shape):
    """Return the `DeviceJob` of this name and size. JAX's 64-bit mode must be on."""
    (member_count, row_count, column_count), kind = shape, name.removesuffix("-robust")
    options = {"vcov": "HC1"} if name.endswith("-robust") else {}
    if kind == "study":
        coef = np.linspace(-1, 1, column_count) / column_count**0.5
        run_study = partial(jb.study, coef, row_count, member_count, seed=0, progress=False)
        return DeviceJob(lambda: (run_study(),), member_count=member_count, fit=coef)
    X, y = _draw_data(shape if kind == "many" else (1, row_count, column_count))
    fit = candidates = None
    if kind == "many":
        call = partial(jb.fit_many, X, y, progress=False, **options)
    elif kind == "scan":
        frame = pd.DataFrame(np.asarray(X[0, :, 1:])).add_prefix("c").assign(y=np.asarray(y[0]))
        candidates = np.random.default_rng(0).integers(0, 3, (row_count, member_count), np.int8)
        call = partial(jb.scan, "y ~ .", frame, candidates, "wald", progress=False)
    else:
        call = partial(jb.fit_arrays, X[0], y[0], **options)
    if kind in ("effects", "bootstrap"):
        fit = call()
        call = (
            fit.effects
            if kind == "effects"
            else partial(fit.bootstrap, member_count, seed=1, progress=False)
        )
    return DeviceJob(lambda: _get_estimates(call()), X, y, member_count, fit, candidates)


def measure_host_time(call):
    """Return the seconds that `call()` spends outside of jaxbin's programs, and their count."""
    invoke, durations = compilation._invoke, []

    def time_program(program_call):
        start = time.perf_counter()
        result = jax.block_until_ready(invoke(program_call))
        durations.append(time.perf_counter() - start)
        return result

    with mock.patch.object(compilation, "_invoke", time_program):
        return time_call(call)[0] - sum(durations), len(durations)


def _measure_case(case_name):
    name, shape, _ = CASES[case_name]
    os.environ["JAXBIN_STRATEGY"] = "accelerator"
    jax.config.update("jax_enable_x64", True)
    with override_config(device_free_bytes=_GPU_MEMORY_BYTES):
        job = prepare_job(name, shape)
        job.run()
        return sorted(measure_host_time(job.run) for _ in range(3))[1]


def run_case(case_name, with_peers):
    with (
        mock.patch.dict(os.environ, _POOLED_MEMORY_ENVIRONMENT),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        pooled_seconds, _ = pool.submit(_measure_case, case_name).result()
    seconds, program_count = _measure_case(case_name)
    return {
        "seconds": seconds,
        "pooled_seconds": pooled_seconds,
        "program_count": program_count,
        "verified": False,
    }


def format_size(member_count, *shape):
    return (
        f"{member_count:,} of {format_shape(*shape)}" if member_count > 1 else format_shape(*shape)
    )


def format_cells(case_name, record):
    _, shape, target = CASES[case_name]
    times = format_seconds(record["seconds"]), format_seconds(record["pooled_seconds"])
    program_count = str(record["program_count"])
    return [case_name, format_size(*shape), *times, program_count, f"{target * 1e3:g} ms"]
