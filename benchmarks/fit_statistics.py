"""Time each statistic of a fit against its fastest Python peer, on small and large data."""

from functools import partial
from typing import NamedTuple

import numpy as np
from formatting import format_seconds, format_size_cells, format_target
from peers import NOT_INSTALLED, find_peers
from statistic_calls import JAXBIN_CALLS, StatisticData
from timing import time_after_warmup, time_call, time_unverified


class TargetCase(NamedTuple):
    statistic: str
    row_count: int
    target: float


ROW_COUNTS = 100, 10_000, 1_000_000
TARGET_CASES = {
    "effects-100k": TargetCase("effects", 100_000, 4),
    "firth-100k": TargetCase("firth", 100_000, 2),
}
CASE_NAMES = [*TARGET_CASES, *JAXBIN_CALLS]
HEADER = [
    *("Call", "First call", "100 rows", "Peer", "10,000 rows", "Peer"),
    *("1,000,000 rows, or as named", "Peer"),
]


def run_case(case_name, with_peers):
    if case := TARGET_CASES.get(case_name):
        return {"sizes": [_time_size(case.statistic, case.row_count, with_peers)]}
    return {"sizes": [_time_size(case_name, row_count, with_peers) for row_count in ROW_COUNTS]}


def format_cells(case_name, record):
    label, sizes = case_name, record["sizes"]
    first_call = format_seconds(sizes[0]["first_call_seconds"])
    if case := TARGET_CASES.get(case_name):
        label, sizes = f"{case_name}, target {format_target(case.target)}", [None, None, *sizes]
    return [label, first_call, *[*format_size_cells(size) for size in sizes]]


def _time_size(statistic, row_count, with_peers):
    data = StatisticData(row_count)
    jaxbin_call = JAXBIN_CALLS[statistic](data)
    # Preparing a peer imports modules and can compile jaxbin programs. It is done with or without
    # `with_peers`, so that jaxbin's first call starts from the same state.
    peers = find_peers("get_statistic_calls", statistic)
    peer_calls = {peer: peer.implementation(data) for peer in peers if peer.version}
    first_call_seconds, result = time_call(jaxbin_call.call)
    expected = _flatten_result(jaxbin_call, result)
    seconds, peer_records = time_unverified(jaxbin_call.call), []
    for peer in peers if with_peers else ():
        outcome = NOT_INSTALLED
        if peer_call := peer_calls.get(peer):
            outcome, result = peer.run_call(partial(time_after_warmup, peer_call.call))
            if not np.allclose(_flatten_result(peer_call, result), expected, rtol=1e-3, atol=1e-7):
                raise AssertionError(
                    f"{peer.label} and jaxbin disagree on {statistic!r} at {row_count} rows."
                )
        peer_records.append(peer.make_record(outcome, seconds))
    return {
        "row_count": row_count,
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "verified": any("seconds" in record for record in peer_records),
        "peers": peer_records,
    }


def _flatten_result(timed_call, result):
    return np.asarray(timed_call.to_array(result), float).ravel()
