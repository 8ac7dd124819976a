"""Time bootstraps, batches, studies and scans against their peers."""

from functools import partial

import numpy as np
from batch_workloads import (
    VERIFIED_MEMBER_COUNT,
    BatchSpec,
    BootstrapWorkload,
    GenotypesWorkload,
    GroupsWorkload,
    ManyWorkload,
    ScanWorkload,
    StudyWorkload,
)
from formatting import (
    format_fastest_peer,
    format_megabytes,
    format_seconds,
    format_shape,
    format_target,
)
from peers import find_peers, make_peer_record
from timing import measure_extra_memory, time_call, time_verified

_LOGIT_CASES = {
    "bootstrap": (BootstrapWorkload, BatchSpec(2000, 1000, 10)),
    "bootstrap-large": (BootstrapWorkload, BatchSpec(500, 20_000, 20)),
    "many": (ManyWorkload, BatchSpec(10_000, 200, 5)),
    "study": (StudyWorkload, BatchSpec(10_000, 200, 5)),
    "scan": (ScanWorkload, BatchSpec(10_000, 5000, 12)),
}
CASES = {
    **_LOGIT_CASES,
    **{
        f"{name}-probit": (workload_class, spec._replace(link="probit"))
        for name, (workload_class, spec) in _LOGIT_CASES.items()
    },
    "genotypes": (GenotypesWorkload, BatchSpec(4000, 20_000, 12)),
    "genotypes-sparse": (partial(GenotypesWorkload, is_sparse=True), BatchSpec(4000, 20_000, 12)),
    "genotypes-score": (partial(GenotypesWorkload, test="score"), BatchSpec(4000, 20_000, 12)),
    "separated": (partial(ManyWorkload, with_separation=True), BatchSpec(10_000, 200, 5)),
    "study-million": (StudyWorkload, BatchSpec(1_000_000, 200, 5)),
    "groups": (GroupsWorkload, BatchSpec(5000, 300, 7)),
    "many-wide": (ManyWorkload, BatchSpec(1000, 1500, 16)),
    "bootstrap-tiny": (BootstrapWorkload, BatchSpec(10_000, 150, 3)),
    "bootstrap-wide": (BootstrapWorkload, BatchSpec(400, 5000, 60)),
}
# Target ratios by peer. "clean" is jaxbin on the same batch without separation.
TARGETS = {
    "bootstrap": {"fastglm": 12},
    "bootstrap-large": {"fastglm": 12},
    "many": {"fastglm": 12, "glmax": 3},
    "study": {"statsmodels": 20},
    "many-wide": {"fastglm": 4},
    "genotypes": {"PLINK 2": 5},
    "genotypes-score": {"PLINK 2": 2},
    "separated": {"clean": 0.5},
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Size", "jaxbin", "Peer", "Target", "First call", "First call's extra memory"]


def run_case(case_name, with_peers):
    make_workload, spec = CASES[case_name]
    workload = make_workload(spec)
    first_call = partial(time_call, workload.run_jaxbin)
    first_call_bytes, (first_call_seconds, _) = measure_extra_memory(first_call)
    member_indices = np.linspace(0, spec.member_count - 1, VERIFIED_MEMBER_COUNT, dtype=int)
    seconds = time_verified(workload.run_jaxbin, workload.make_verifier(member_indices))
    return {
        "member_count": spec.member_count,
        "shape": [spec.row_count, spec.column_count],
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "verified": True,
        "first_call_extra_bytes": first_call_bytes,
        "peers": _time_peers(case_name, workload, seconds) if with_peers else [],
    }


def _time_peers(case_name, workload, jaxbin_seconds):
    if case_name == "separated":
        clean = ManyWorkload(workload.spec)
        seconds = time_verified(clean.run_jaxbin, clean.make_verifier(clean.first_members))
        return [make_peer_record("clean", seconds, jaxbin_seconds)]
    return [
        peer.make_record(peer.run_call(partial(peer.implementation, workload)), jaxbin_seconds)
        for peer in find_peers("get_batch_timers", case_name)
    ]


def format_cells(case_name, record):
    return [
        case_name,
        f"{record['member_count']:,} of {format_shape(*record['shape'])}",
        format_seconds(record["seconds"]),
        "; ".join(format_fastest_peer([peer]) for peer in record["peers"]),
        "; ".join(map(format_target, TARGETS.get(case_name, {}).values())),
        format_seconds(record["first_call_seconds"]),
        format_megabytes(record["first_call_extra_bytes"]),
    ]
