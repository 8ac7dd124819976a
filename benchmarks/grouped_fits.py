"""Time absorbed effects, conditional logit and random intercepts, from a frame to their errors."""

import os
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from formatting import format_fastest_peer, format_megabytes, format_seconds, format_target
from peers import find_peers
from scipy.special import expit
from timing import measure_extra_memory, time_call, time_unverified

import jaxbin as jb

_TERMS = "x0 + x1 + x2 + x3 + x4"
_PEER_REPLICATES = 30


def draw_panel(rng, unit_count, year_count=10, firm_count=5000, is_balanced=True):
    """Return a panel sorted by unit or, if not balanced, one of skewed sizes in random order."""
    row_count = unit_count * year_count
    unit, year = np.divmod(np.arange(row_count), year_count)
    if not is_balanced:
        shares = rng.lognormal(size=unit_count)
        unit = rng.choice(unit_count, row_count, p=shares / shares.sum())
    firm, x = rng.integers(firm_count, size=row_count), rng.normal(size=(5, row_count))
    eta = rng.normal(size=unit_count)[unit] + rng.normal(0, 0.3, firm_count)[firm] + 0.05 * year
    y = rng.binomial(1, expit(eta + np.array([0.5, -0.4, 0.3, 0.2, 0]) @ x - 0.3))
    columns = {"y": y, "id": unit, "year": year, "firm": firm}
    return pd.DataFrame(columns | {f"x{j}": values for j, values in enumerate(x)})


def draw_trial(rng, cluster_count=40, cluster_size=20):
    cluster = np.repeat(np.arange(cluster_count), cluster_size)
    arm, x = cluster % 2, rng.normal(size=cluster.size)
    eta = 0.5 * arm + 0.3 * x + 0.6 * rng.normal(size=cluster_count)[cluster] - 0.5
    return {"y": rng.binomial(1, expit(eta)), "id": cluster, "arm": arm, "x": x}


class GroupedCase(NamedTuple):
    description: str
    kind: str  # "absorbed", "conditional", "random" or "study".
    formula: str
    arguments: tuple  # Of `draw_panel`. For a study, the number of replicates.
    target: float | None = None
    has_peers: bool = True


_YEARS, _FIRMS = f"y ~ {_TERMS} | id + year", f"y ~ {_TERMS} | id + firm"
_PLAIN, _RANDOM = f"y ~ {_TERMS}", f"y ~ {_TERMS} + (1 | id)"
CASES = {
    "absorbed-years": GroupedCase(
        "1M rows, 100,000 units + 10 years", "absorbed", _YEARS, (10**5,), 2
    ),
    "absorbed-firms": GroupedCase(
        "The same, units + 5,000 firms", "absorbed", _FIRMS, (10**5,), 1.2
    ),
    "absorbed-unbalanced": GroupedCase(
        "600,000 unsorted rows, 20,000 units + 300 firms",
        "absorbed",
        _FIRMS,
        (20_000, 30, 300, False),
    ),
    "absorbed-small": GroupedCase("5,000 rows, 500 units + 10 years", "absorbed", _YEARS, (500,)),
    "absorbed-10m": GroupedCase(
        "10M rows, 1M units + 10 years", "absorbed", _YEARS, (10**6,), None, False
    ),
    "conditional": GroupedCase("20,000 groups of 10", "conditional", _PLAIN, (20_000,), 10),
    "conditional-pairs": GroupedCase("2,000 groups of 2", "conditional", _PLAIN, (2000, 2)),
    "conditional-unequal": GroupedCase(
        "500 groups of mean size 40", "conditional", _PLAIN, (500, 40, 5000, False)
    ),
    "conditional-10m": GroupedCase("1M groups of 10", "conditional", _PLAIN, (10**6,), None, False),
    "random": GroupedCase("2,000 groups of 10", "random", _RANDOM, (2000,), 50),
    "random-small": GroupedCase("50 groups of 20", "random", _RANDOM, (50, 20)),
    "random-10m": GroupedCase("1M groups of 10", "random", _RANDOM, (10**6,), None, False),
    "random-study": GroupedCase(
        "1,000 trials of 40 clusters of 20", "study", "y ~ arm + x + (1 | id)", (1000,), 50
    ),
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Data", "jaxbin", "Peer", "Target", "First call", "Its extra memory"]


def _prepare_job(case):
    """Return a call that gives the estimates and their errors, and the frame for the peers."""
    if case.kind != "study":
        frame = draw_panel(np.random.default_rng(0), *case.arguments)
        options = {"groups": "id"} if case.kind == "conditional" else {}

        def run_fit():
            fit = jb.fit(case.formula, frame, **options)
            return np.array([fit.coef, fit.se])

        return run_fit, frame

    def run_study():
        fits, (reps,) = {"mixed": case.formula}, case.arguments
        study = jb.study(generate_data=draw_trial, fits=fits, reps=reps, seed=0, progress=False)
        return study.replicates[["estimate", "std_error"]].to_numpy().T

    seeds = np.random.SeedSequence(0).spawn(_PEER_REPLICATES)
    frames = (pd.DataFrame(draw_trial(np.random.default_rng(seed))) for seed in seeds)
    return run_study, pd.concat(frame.assign(replicate=i) for i, frame in enumerate(frames))


def run_case(case_name, with_peers):
    case = CASES[case_name]
    run_job, frame = _prepare_job(case)
    first_call_bytes, (first_call_seconds, values) = measure_extra_memory(
        partial(time_call, run_job)
    )
    seconds, peers = time_unverified(run_job), []
    for peer in find_peers("get_grouped_fits", case.kind) if with_peers and case.has_peers else []:
        outcome = peer.run_call(partial(peer.implementation, frame, case.formula))
        if not isinstance(outcome, str):
            outcome, expected = outcome[0], outcome[1].reshape(-1, 2).T
            estimates, errors = values[:, : expected.shape[1]]
            np.testing.assert_allclose((estimates - expected[0]) / errors, 0, atol=0.01)
            # Above 10,000 rows, glmer approximates its errors without the Hessian.
            np.testing.assert_allclose(errors, expected[1], 0.05 if case.kind == "random" else 0.01)
            if case.kind == "study":  # The loop is credited with every core.
                outcome *= case.arguments[0] / _PEER_REPLICATES / os.process_cpu_count()
        peers.append(peer.make_record(outcome, seconds))
    return {
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "first_call_bytes": first_call_bytes,
        "peers": peers,
        "verified": any("seconds" in peer for peer in peers),
    }


def format_cells(case_name, record):
    case = CASES[case_name]
    return [
        *(case_name, case.description, format_seconds(record["seconds"])),
        *(format_fastest_peer(record["peers"]), format_target(case.target)),
        *(
            format_seconds(record["first_call_seconds"]),
            format_megabytes(record["first_call_bytes"]),
        ),
    ]
