"""Time studies of NumPy generators, validation, permutation tests, contrasts and surveys."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
from formatting import format_fastest_peer, format_megabytes, format_seconds, format_target
from peers import find_peers
from scipy.special import expit
from threadpoolctl import threadpool_limits
from timing import measure_extra_memory, time_call, time_serial_loop, time_unverified

import jaxbin as jb


def draw_columns(rng, row_count=200):
    x, z, w = rng.normal(size=(3, row_count))
    return {"y": rng.binomial(1, expit(0.5 * x - 0.4 * z - 0.3)), "x": x, "z": z, "w": w}


def draw_frame(rng):
    return pd.DataFrame(draw_columns(rng))


def draw_frame_with_factor(rng):
    return pd.DataFrame(draw_columns(rng) | {"group": rng.choice(["a", "b", "c"], 200)})


def _prepare_study(generate_data, formula, reps):
    def run_study():
        fits = {"ML": {"formula": formula}}
        study = jb.study(generate_data=generate_data, fits=fits, reps=reps, seed=0, progress=False)
        study.summary()
        return study

    def read_estimates(study):
        return study.replicates.query("term == 'x'")[["estimate", "std_error"]].to_numpy()

    return run_study, read_estimates, SimpleNamespace(generate_data=generate_data, formula=formula)


def _draw_arrays(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    eta = X @ rng.normal(size=column_count) / np.sqrt(column_count)
    return X, rng.binomial(1, expit(eta - 0.5))


def _read_scores(table):
    return table.estimate.iloc[[2, 0]].to_numpy()  # The log loss and AUC of the first penalty.


def _prepare_cross_validation(shape, penalties, repeats):
    X, y = _draw_arrays(*shape)

    def run_cross_validation():
        return jb.fit_arrays(X, y).cross_validate(10, repeats, penalties, seed=0, progress=False)

    return run_cross_validation, _read_scores, SimpleNamespace(X=X, y=y, penalties=penalties)


def _prepare_optimism(reps):
    X, y = _draw_arrays(2000, 10)

    def run_validation():
        return jb.fit_arrays(X, y).bootstrap(reps, seed=0, progress=False).validate(progress=False)

    return run_validation, _read_scores, SimpleNamespace(X=X, y=y)


def _prepare_permutation(reps):
    X, y = _draw_arrays(500, 6)

    def run_test():
        return jb.fit_arrays(X, y).permutation_test("x5", reps, seed=0, progress=False)

    return run_test, lambda test: np.array([test.statistic]), SimpleNamespace(X=X, y=y)


def _prepare_outcomes(count):
    rng, names, formula = np.random.default_rng(0), [f"y{j}" for j in range(count)], "~ x + z + w"
    outcomes = np.where(rng.random((5000, count)) < 0.1, np.nan, rng.random((5000, count)) < 0.3)
    data = pd.DataFrame(draw_columns(rng, 5000)).join(pd.DataFrame(outcomes, columns=names))
    return (
        partial(jb.fit_outcomes, formula, data, names, progress=False),
        lambda fits: np.c_[fits.coef[:, 1], fits.se[:, 1]],
        SimpleNamespace(data=data, names=names, formula=formula),
    )


def _draw_survey(row_count):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(draw_columns(rng, row_count))
    return data.assign(
        region=rng.choice(list("abcd"), row_count), a=rng.integers(2, size=row_count)
    )


def _prepare_contrasts(row_count, _):
    data = _draw_survey(row_count)
    fit = jb.fit("y ~ x + z + w + a * region", data)
    run_contrasts = partial(fit.effects, "a", by="region", hypothesis="pairwise")
    inputs = SimpleNamespace(data=data, run_effects=partial(fit.effects, "a", by="region"))
    return run_contrasts, lambda table: table.std_error.to_numpy(), inputs


def _prepare_replicate_weights(row_count, _):
    data, rng = _draw_survey(row_count), np.random.default_rng(1)
    data["weight"], names = rng.lognormal(size=row_count), [f"r{j}" for j in range(80)]
    weights = rng.choice([0.3, 1, 1.7], (row_count, 80)) * data[["weight"]].to_numpy()
    data = data.join(pd.DataFrame(weights, columns=names))
    options = {"sampling_weights": "weight", "replicate_weights": names, "replicate_scale": "sdr"}
    run_fit = partial(jb.fit, "y ~ x + z + w + a + region", data, **options)
    return run_fit, lambda fit: fit.se.to_numpy(), SimpleNamespace(data=data)


class Workflow(NamedTuple):
    """`prepare(count)` returns jaxbin's call, a reader of its result, and the peers' inputs."""

    description: str
    prepare: Callable
    count: int  # Of replicates, repeats or outcomes.
    peer_count: int  # How many of those a peer is timed on.
    tolerance: float = 1e-5
    target: float | None = None


CASES = {
    "frames": Workflow(
        "`y ~ x + z + w`", partial(_prepare_study, draw_frame, "y ~ x + z + w"), 5000, 300, target=5
    ),
    "frames-factor": Workflow(
        "`y ~ x + z * group`",
        partial(_prepare_study, draw_frame_with_factor, "y ~ x + z * group"),
        5000,
        300,
        target=5,
    ),
    "frames-spline": Workflow(
        "`y ~ x + bs(z, df=4)`",
        partial(_prepare_study, draw_frame, "y ~ x + bs(z, df=4)"),
        5000,
        300,
        target=5,
    ),
    "frames-million": Workflow(
        "`y ~ x + z + w`, from dicts",
        partial(_prepare_study, draw_columns, "y ~ x + z + w"),
        10**6,
        300,
    ),
    "cross-validation": Workflow(
        "Repeats of 10 folds, 5,000 × 20",
        partial(_prepare_cross_validation, (5000, 20), [0]),
        20,
        5,
        0.02,
        5,
    ),
    "cross-validation-small": Workflow(
        "The same, 300 × 5", partial(_prepare_cross_validation, (300, 5), [0]), 50, 10, 0.02
    ),
    "cross-validation-ridge": Workflow(
        "The same with 8 penalties, 2,000 × 50",
        partial(_prepare_cross_validation, (2000, 50), list(2.0 ** np.arange(8))),
        3,
        1,
        0.02,
    ),
    "optimism": Workflow("Replicates of 2,000 × 10", _prepare_optimism, 500, 100, 0.02),
    "permutation": Workflow("Permutations of 500 × 6", _prepare_permutation, 9999, 500),
    "outcomes": Workflow("Outcomes of 5,000 rows, 10% missing", _prepare_outcomes, 1000, 50),
    "contrasts": Workflow(
        "Pairwise contrasts of 4 effects, 100,000 rows",
        partial(_prepare_contrasts, 10**5),
        1,
        1,
        1e-4,
        5,
    ),
    "replicate-weights": Workflow(
        "80 replicate weights, 50,000 × 8",
        partial(_prepare_replicate_weights, 50_000),
        1,
        1,
        target=10,
    ),
    "replicate-weights-small": Workflow(
        "The same, 3,000 × 8", partial(_prepare_replicate_weights, 3000), 1, 1, target=10
    ),
}
CASE_NAMES = list(CASES)
HEADER = [
    "Case",
    "Job",
    "Count",
    "jaxbin",
    "Part",
    "Peer",
    "Target",
    "First call",
    "Its extra memory",
]
_MAX_REPEATED_SECONDS = 30  # A longer call is timed only once.


def run_case(case_name, with_peers):
    case = CASES[case_name]
    run_job, read_result, inputs = case.prepare(case.count)
    first_call_bytes, (first_call_seconds, result) = measure_extra_memory(
        partial(time_call, run_job)
    )
    is_long = first_call_seconds > _MAX_REPEATED_SECONDS
    seconds, values = (
        first_call_seconds if is_long else time_unverified(run_job),
        read_result(result),
    )
    record = {
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "first_call_bytes": first_call_bytes,
        "peers": [],
    }
    if hasattr(inputs, "generate_data"):
        generate_data = partial(inputs.generate_data, np.random.default_rng(0))
        record["generator_seconds"] = time_unverified(generate_data) * case.count
    if hasattr(inputs, "run_effects"):
        record["generator_seconds"] = time_unverified(inputs.run_effects)
    for peer in find_peers("get_timed_workflows", case_name) if with_peers else []:
        outcome = peer.run_call(partial(peer.implementation, inputs.data))
        if not isinstance(outcome, str):
            outcome, expected = outcome
            np.testing.assert_allclose(np.sort(values), np.sort(expected), case.tolerance)
        record["peers"].append(peer.make_record(outcome, seconds))
    for peer in find_peers("get_workflows", case_name) if with_peers else []:
        run_loop = partial(peer.implementation, inputs, case.peer_count)
        with threadpool_limits(1):
            expected = run_loop()
            np.testing.assert_allclose(values[: len(expected)], expected, case.tolerance, 1e-6)
            loop_seconds = time_serial_loop(partial(time_call, run_loop))
        record["peers"].append(
            peer.make_record(loop_seconds * case.count / case.peer_count, seconds)
        )
    return record | {"verified": bool(record["peers"])}


def format_cells(case_name, record):
    case = CASES[case_name]
    return [
        *(case_name, case.description, f"{case.count:,}", format_seconds(record["seconds"])),
        *(format_seconds(record.get("generator_seconds")), format_fastest_peer(record["peers"])),
        *(format_target(case.target), format_seconds(record["first_call_seconds"])),
        format_megabytes(record["first_call_bytes"]),
    ]
