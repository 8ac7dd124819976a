"""Time jobs on separated data, and small batches, against jaxbin's own time for a related job."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
from formatting import format_seconds
from problems import make_problem
from timing import time_call, time_unverified

import jaxbin as jb

# For each case: the job, the job that it is compared with, and the largest acceptable ratio.
CASES = {
    "separated-bootstrap": ("200 replicates of 200 × 50", "A loop of single fits", 1),
    "separated-wide": ("Complete separation, 1,500 × 1,000", "A converged fit of that size", 10),
    "separated-effects": ("`effects` of 5,000 groups of 10", "The fit", 1.5),
    "separated-predict": ("`predict` of their rows as new data", "The fit", 1.5),
    "batch-sweep": ("The slowest batch of the sweep", "A loop of single fits", 1),
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Job", "Time", "Compared with", "Its time", "Ratio", "Target", "First call"]
_SWEEP_MEMBER_COUNT = 100
_SWEEP_SHAPES = (30, 3), (200, 12), (200, 60), (300, 120), (3000, 4), (2000, 20), (10_000, 8)


def _prepare_bootstrap():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 49))
    y = 0.22 * X.sum(axis=1) > rng.logistic(size=200)
    fit = jb.fit_arrays(X, y)

    def run_bootstrap():
        run_bootstrap.result = fit.bootstrap(200, seed=0, progress=False)
        return run_bootstrap.result.coef

    def run_loop():
        weights = map(run_bootstrap.result.weights, range(200))
        coef = [jb.fit_arrays(X, y, freq_weights=values).coef for values in weights]
        np.testing.assert_allclose(run_bootstrap.result.coef, coef, rtol=1e-5)
        assert run_bootstrap.result.counts["separated"] > 100
        return coef

    return run_bootstrap, run_loop


def _prepare_wide():
    problem = make_problem(1500, 1000)

    def fit_with_status(status, *args, **options):
        fit = jb.fit_arrays(problem.X, *args, **options)
        assert fit.status == status
        return fit.coef

    # With both outcomes in every row, the data overlap.
    return partial(fit_with_status, "separated", problem.y), partial(
        fit_with_status, "converged", problem.y + 1, trials=3
    )


def _prepare_groups(method_name):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"group": np.arange(50_000) // 10, "x": rng.standard_normal(50_000)})
    data["y"] = data.x > rng.logistic(size=len(data))
    run_fit = partial(jb.fit_by, "y ~ x", data, "group", progress=False)
    fits = run_fit()
    assert 400 < fits.counts["separated"] < 500
    return fits.effects if method_name == "effects" else partial(fits.predict, data), run_fit


def _prepare_batch(shape, is_shared, separated_share):
    rng, member_count = np.random.default_rng(0), _SWEEP_MEMBER_COUNT
    X = rng.standard_normal((1 if is_shared else member_count, shape[0], shape[1] - 1))
    eta = np.matvec(X, rng.standard_normal((member_count, shape[1] - 1))) / np.sqrt(shape[1])
    has_noise = np.arange(member_count)[:, None] >= separated_share * member_count
    y = eta > rng.logistic(size=eta.shape) * has_noise

    def run_loop():
        return [jb.fit_arrays(X[i % len(X)], y[i]).se for i in range(member_count)]

    jb.fit_arrays(X[0], y[0])
    return lambda: jb.fit_many(X[0] if is_shared else X, y, progress=False).se, run_loop


def _time_sweep():
    records = []
    for arguments in itertools.product(_SWEEP_SHAPES, (False, True), (0, 0.3, 1)):
        run_batch, run_loop = _prepare_batch(*arguments)
        if not arguments[2]:
            run_batch()
        times = {"seconds": time_call(run_batch)[0], "baseline_seconds": time_call(run_loop)[0]}
        records.append(
            dict(zip(("shape", "is_shared", "separated_share"), arguments, strict=True)) | times
        )
    slowest = max(records, key=lambda record: record["seconds"] / record["baseline_seconds"])
    return slowest | {"verified": False, "sweep": records}


def run_case(case_name, with_peers):
    if case_name == "batch-sweep":
        return _time_sweep()
    kind = case_name.removeprefix("separated-")
    preparers = {"bootstrap": _prepare_bootstrap, "wide": _prepare_wide}
    run_job, run_baseline = preparers.get(kind, partial(_prepare_groups, kind))()
    first_call_seconds = time_call(run_job)[0]
    run_baseline()
    return {
        "seconds": time_unverified(run_job),
        "baseline_seconds": time_unverified(run_baseline),
        "first_call_seconds": first_call_seconds,
        "verified": kind == "bootstrap",
    }


def format_cells(case_name, record):
    job, baseline, target = CASES[case_name]
    seconds, baseline_seconds = record["seconds"], record["baseline_seconds"]
    return [
        *(case_name, job, format_seconds(seconds), baseline, format_seconds(baseline_seconds)),
        f"**{seconds / baseline_seconds:.2g}**",
        f"at most {target}",
        format_seconds(record.get("first_call_seconds")),
    ]
