"""Time fits to files larger than memory and to wide designs.

The largest cases write 9 GB to the temporary directory.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from formatting import format_fastest_peer, format_seconds, format_shape
from peers import find_peers
from problems import matches_finite_coefficients
from scipy import sparse
from scipy.special import expit
from timing import TOLERANCES, time_call, time_unverified, time_verified

import jaxbin as jb

SLOPES = np.linspace(-0.5, 0.5, 10)
COLUMNS = [f"x{j}" for j in range(SLOPES.size)]
FORMULA = f"y ~ {' + '.join(COLUMNS)}"
BLOCK_ROW_COUNT = 2_000_000
# The file format and the number of blocks.
FILE_CASES = {
    "parquet-10M": ("parquet", 5),
    "parquet-100M": ("parquet", 50),
    "memmap-100M": ("memmap", 50),
}
CASE_NAMES = [*FILE_CASES, "factor", "factor-separated", "sparse"]
HEADER = [
    *("Case", "Size", "jaxbin", "Peer at tolerance 1e-4", "Peer at equal accuracy"),
    *("First call", "Peak memory"),
]


class WideProblem(NamedTuple):
    fit_jaxbin: Callable
    peer_data: object  # The covariates, as a data frame or a sparse matrix.
    y: np.ndarray
    build_matrix: Callable  # Deferred, so that the verification's matrix is not in the peak memory.


def run_case(case_name, with_peers):
    if case_name in FILE_CASES:
        return _time_file_fit(*FILE_CASES[case_name])
    if case_name == "sparse":
        return _time_wide_fit(_draw_sparse_problem(), with_peers)
    return _time_wide_fit(_draw_factor_problem(case_name == "factor-separated"), with_peers)


def format_cells(case_name, record):
    return [
        case_name,
        format_shape(*record["shape"]),
        format_seconds(record["seconds"]),
        format_fastest_peer([peer for peer in record["peers"] if peer["at_loosest_tolerance"]]),
        format_fastest_peer([peer for peer in record["peers"] if not peer["at_loosest_tolerance"]]),
        format_seconds(record["first_call_seconds"]),
        f"{record['peak_bytes'] / 2**30:.2f} GiB",
    ]


def _draw_block(seed, row_count=BLOCK_ROW_COUNT, offset=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((SLOPES.size, row_count)).T
    return X, (X @ SLOPES + offset + rng.logistic(size=row_count) > 0).astype(np.int8)


def _write_files(file_format, directory, block_count):
    for seed in range(block_count):
        X, y = _draw_block(seed)
        if file_format == "parquet":
            frame = pd.DataFrame(X, columns=COLUMNS).assign(y=y)
            frame.to_parquet(directory / f"{seed:03}.parquet")
            continue
        for name, values in (("X", X), ("y", y)):
            with (directory / name).open("ab") as file:
                file.write(values.tobytes())


def _fit_files(file_format, directory):
    import pyarrow.dataset

    if file_format == "parquet":
        fit = jb.fit(FORMULA, pyarrow.dataset.dataset(directory), progress=False)
    else:
        X, y = np.memmap(directory / "X", float, "r"), np.memmap(directory / "y", np.int8, "r")
        fit = jb.fit_arrays(X.reshape(len(y), -1), y, progress=False)
    return fit.coef.to_numpy(), fit.se.to_numpy()


def _time_file_fit(file_format, block_count):
    with tempfile.TemporaryDirectory() as directory:
        # Another process writes the files, so that this one's peak memory is the fit's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_write_files, file_format, Path(directory), block_count).result()
        fit_jaxbin = partial(_fit_files, file_format, Path(directory))
        first_call_seconds, (coef, se) = time_call(fit_jaxbin)
        seconds = statistics.median(time_call(fit_jaxbin)[0] for _ in range(3))
        peak_bytes = _get_peak_bytes()
    blocks = ((np.c_[np.ones(len(y)), X], y) for X, y in map(_draw_block, range(block_count)))
    _assert_converged(blocks, coef, se)
    return {
        "shape": [block_count * BLOCK_ROW_COUNT, coef.size],
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "verified": True,
        "peak_bytes": peak_bytes,
        "peers": [],
    }


def _draw_factor_problem(is_skewed, row_count=10**6, level_count=2000):
    """Draw ten covariates and a factor.

    If `is_skewed`, events are rarer and the levels follow Zipf's law, so some have no event.
    """
    rng, frequencies = np.random.default_rng(1), np.arange(1, level_count + 1) ** (-1.3 * is_skewed)
    codes = rng.choice(level_count, row_count, p=frequencies / frequencies.sum())
    X, y = _draw_block(0, row_count, rng.normal(-2 * is_skewed, 0.5, level_count)[codes])
    frame = pd.DataFrame(X, columns=COLUMNS).assign(g=pd.Categorical(codes))

    def build_matrix():
        return sparse.hstack([X, sparse.eye_array(level_count, format="csr")[codes][:, 1:]])

    return WideProblem(partial(jb.fit, f"{FORMULA} + g", frame.assign(y=y)), frame, y, build_matrix)


def _draw_sparse_problem(row_count=200_000, column_count=1500):
    rng = np.random.default_rng(2)
    X = sparse.random_array((row_count, column_count), density=0.01, rng=rng, format="csc")
    y = (X @ rng.normal(0, 0.5, column_count) + rng.logistic(size=row_count) > 0).astype(np.int8)
    return WideProblem(partial(jb.fit_arrays, X, y), sparse.csc_matrix(X), y, lambda: X)


def _time_wide_fit(problem, with_peers):
    def fit_jaxbin():
        fit = problem.fit_jaxbin()
        return fit.coef.to_numpy(), fit.se.to_numpy()

    first_call_seconds, (coef, se) = time_call(fit_jaxbin)
    verify = partial(matches_finite_coefficients, coef, se)
    seconds, peak_bytes = time_verified(fit_jaxbin, verify), _get_peak_bytes()
    # Under separation, verify the finite coefficients on the rows that no infinite one affects.
    y, is_finite = problem.y, np.isfinite(coef)
    X = sparse.hstack([np.ones((len(y), 1)), problem.build_matrix()], format="csr")
    row_mask = abs(X) @ ~is_finite == 0
    _assert_converged([(X[row_mask][:, is_finite], y[row_mask])], coef[is_finite], se[is_finite])
    peers = find_peers("get_wide_fits") if with_peers else []
    return {
        "shape": [len(y), coef.size],
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "verified": True,
        "peak_bytes": peak_bytes,
        "peers": [*_time_peer(peer, problem, verify, seconds) for peer in peers],
    }


def _time_peer(peer, problem, verify, jaxbin_seconds):
    """Return the peer's records at the loosest tolerance, unverified, and at one that passes."""
    arguments = problem.peer_data, problem.y
    loose_fit = partial(peer.implementation, *arguments, TOLERANCES[0])
    loose = peer.run_call(partial(time_unverified, loose_fit))
    accurate = peer.time_fit(arguments, verify)
    return [
        peer.make_record(loose, jaxbin_seconds, verified=False) | {"at_loosest_tolerance": True},
        peer.make_record(accurate, jaxbin_seconds) | {"at_loosest_tolerance": False},
    ]


def _assert_converged(blocks, coef, se):
    """Check `coef` and `se` by one Newton step in NumPy over the (X, y) pairs in `blocks`."""
    score = information = 0
    for X, y in blocks:
        p = expit(X @ coef)
        score, information = score + (y - p) @ X, information + X.T @ (X * (p * (1 - p))[:, None])
    inverse = np.linalg.inv(information.toarray() if sparse.issparse(information) else information)
    np.testing.assert_allclose(se, np.sqrt(inverse.diagonal()), rtol=1e-6)
    np.testing.assert_allclose(inverse @ score / se, 0, atol=1e-6)


def _get_peak_bytes():
    """Return the peak resident memory of this process, including its imports and data."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
