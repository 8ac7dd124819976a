"""Time single fits to synthetic data against the fastest peer."""

import math
from functools import partial
from typing import NamedTuple

from formatting import (
    format_fastest_peer,
    format_megabytes,
    format_seconds,
    format_shape,
    format_target,
)
from peers import find_peers
from problems import FRAME_LAYOUTS, SYNTHETIC_FORMULA, make_problem, solve_reference
from timing import measure_extra_memory, time_call, time_verified

import jaxbin as jb


class Case(NamedTuple):
    """The arguments of `make_problem`, and the target ratio."""

    row_count: int
    column_count: int
    link: str = "logit"
    layout: str = "C"
    target: float | None = None
    target_peer: str | None = None  # The only peer shown in the table; by default the fastest.

    @property
    def has_formula(self):
        return self.layout in FRAME_LAYOUTS


CASES = {
    "tall": Case(1_000_000, 20, target=8),
    "tall-probit": Case(1_000_000, 20, "probit", target=10),
    "medium": Case(200_000, 100, target=3),
    "wide": Case(50_000, 500, target=3),
    "formula": Case(1_000_000, 19, layout="pandas", target=2),
    "small": Case(1000, 10, target=2, target_peer="statsmodels"),
    "middling": Case(30_000, 12, target=2),
    # Other shapes, layouts and interfaces, without targets.
    "fortran": Case(1_000_000, 20, layout="F"),
    "float32": Case(1_000_000, 20, layout="float32"),
    "narrow": Case(3_000_000, 4),
    "formula-polars": Case(1_000_000, 19, layout="polars"),
    "formula-small": Case(1000, 19, layout="pandas"),
}
CASE_NAMES = list(CASES)
HEADER = [
    *("Case", "Size", "jaxbin", "Fastest peer", "Allowing NumPy standard errors"),
    *("Target", "First call", "X", "Extra memory"),
]
# A peer is abandoned if one fit exceeds both this multiple of the best time and the minimum.
_TIME_LIMIT_FACTOR = 3
_MIN_TIME_LIMIT_SECONDS = 0.5


def run_case(case_name, with_peers):
    case = CASES[case_name]
    shape = [case.row_count, case.column_count]
    problem = make_problem(*shape, case.link, case.layout)
    reference, formula = solve_reference(problem), SYNTHETIC_FORMULA.text

    def fit_jaxbin():
        if case.has_formula:
            fit = jb.fit(formula, problem.frame)
        else:
            fit = jb.fit_arrays(problem.X, problem.y, link=case.link)
        return fit.coef, fit.se

    first_call_bytes, (first_call_seconds, _) = measure_extra_memory(partial(time_call, fit_jaxbin))
    seconds = time_verified(fit_jaxbin, reference.verify)
    extra_bytes = measure_extra_memory(fit_jaxbin)[0]
    peers = find_peers("get_single_fits", case) if with_peers else []
    return {
        "shape": shape,
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "verified": True,
        "design_bytes": problem.X.nbytes,
        "extra_bytes": extra_bytes,
        "first_call_extra_bytes": first_call_bytes,
        "includes_numpy_se_peers": any(peer.uses_numpy_se for peer in peers),
        "peers": _time_peers(peers, problem, reference, seconds),
    }


def _time_peers(peers, problem, reference, jaxbin_seconds):
    # Most peers report standard errors from the expected information.
    verify = partial(reference.verify, allow_expected=True)
    records, best_seconds = [], math.inf
    for peer in sorted(peers, key=lambda peer: peer.uses_numpy_se):
        time_limit = max(_TIME_LIMIT_FACTOR * best_seconds, _MIN_TIME_LIMIT_SECONDS)
        record = peer.make_record(peer.time_fit([problem], verify, time_limit), jaxbin_seconds)
        records.append(record | {"uses_numpy_se": peer.uses_numpy_se})
        if not peer.uses_numpy_se:
            best_seconds = min(best_seconds, record.get("seconds", math.inf))
    return records


def format_cells(case_name, record):
    case = CASES[case_name]
    peers = [p for p in record["peers"] if "seconds" in p and case.target_peer in (None, p["peer"])]
    shows_numpy_se = record.get("includes_numpy_se_peers") and not case.target_peer
    memory = format_megabytes(record.get("extra_bytes"))
    return [
        case_name,
        format_shape(*record["shape"]),
        format_seconds(record["seconds"]),
        format_fastest_peer([peer for peer in peers if not peer.get("uses_numpy_se")]),
        format_fastest_peer(peers) if shows_numpy_se else "",
        format_target(case.target),
        format_seconds(record.get("first_call_seconds")),
        format_megabytes(record.get("design_bytes")),
        memory and f"{memory} ({record['first_call_extra_bytes'] / 1e6:.0f})",
    ]
