"""Measure time and extra memory at a base size and at ten times that size, in each dimension."""

from functools import partial

import numpy as np
import pandas as pd
from formatting import format_megabytes, format_seconds
from timing import measure_extra_memory, time_fastest

import jaxbin as jb

HEADER = ["Case", "Base size", "Time", "Memory", "Time at 10×", "Memory at 10×", "Work at 10×"]


def _draw_arrays(*shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    return X, X[..., 0] > rng.logistic(size=shape[:-1])


def _draw_frame(row_count, level_count):
    X, y = _draw_arrays(row_count, 4)
    labels = np.random.default_rng(1).integers(level_count, size=row_count)
    return pd.DataFrame(X, columns=list("abcd")).assign(y=y, g=labels)


def _prepare_rows(row_count):
    return partial(jb.fit_arrays, *_draw_arrays(row_count, 19))


def _prepare_columns(column_count):
    return partial(jb.fit_arrays, *_draw_arrays(100_000, column_count))


def _prepare_levels(level_count):
    return partial(jb.fit, "y ~ a + b + c + d + C(g)", _draw_frame(500_000, level_count))


def _prepare_groups(group_count):
    frame = _draw_frame(200 * group_count, group_count)
    return partial(jb.fit_by, "y ~ a + b + c + d", frame, "g", progress=False)


def _prepare_clusters(cluster_count):
    frame = _draw_frame(20 * cluster_count, cluster_count)
    return partial(jb.fit, "y ~ a + b + c + d", frame, cluster="g")


def _prepare_replicates(replicate_count):
    fit = jb.fit_arrays(*_draw_arrays(1000, 9))
    return partial(fit.bootstrap, replicate_count, seed=1, progress=False)


def _prepare_members(member_count):
    return partial(jb.fit_many, *_draw_arrays(member_count, 200, 4), progress=False)


def _prepare_candidates(candidate_count):
    candidates = _draw_arrays(2000, candidate_count)[0]
    return partial(jb.scan, "y ~ a + b", _draw_frame(2000, 2), candidates, progress=False)


# The base size, `prepare(size) -> call`, and the theoretical growth in work at ten times the size.
CASES = {
    "growth-rows": (1_000_000, _prepare_rows, "10×"),
    "growth-columns": (50, _prepare_columns, "10× to 100×"),
    "growth-levels": (400, _prepare_levels, "up to 1,000×; its covariance, 100×"),
    "growth-groups": (2000, _prepare_groups, "10×"),
    "growth-clusters": (20_000, _prepare_clusters, "10×"),
    "growth-replicates": (5000, _prepare_replicates, "10×"),
    "growth-members": (10_000, _prepare_members, "10×"),
    "growth-candidates": (5000, _prepare_candidates, "10×"),
}
CASE_NAMES = list(CASES)


def run_case(case_name, with_peers):
    base_size, prepare, _ = CASES[case_name]
    seconds, extra_bytes = _measure_warm_call(prepare(base_size))
    tenfold_seconds, tenfold_bytes = _measure_warm_call(prepare(10 * base_size))
    return {
        "base_size": base_size,
        "seconds": seconds,
        "verified": False,
        "extra_bytes": extra_bytes,
        "tenfold_seconds": tenfold_seconds,
        "tenfold_time_ratio": tenfold_seconds / seconds,
        "tenfold_extra_bytes": tenfold_bytes,
    }


def _measure_warm_call(call):
    """Return the fastest of three warm calls in seconds, and a warm call's extra bytes."""
    call()
    return time_fastest(call, 3), measure_extra_memory(call)[0]


def format_cells(case_name, record):
    *_, work_growth = CASES[case_name]
    return [
        case_name,
        f"{record['base_size']:,}",
        format_seconds(record["seconds"]),
        format_megabytes(record["extra_bytes"]),
        f"{record['tenfold_time_ratio']:.1f}×",
        format_megabytes(record["tenfold_extra_bytes"]),
        work_growth,
    ]
