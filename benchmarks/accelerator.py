"""Time jaxbin on JAX's default device against Newton's method in PyTorch, from device arrays.

Without a GPU, the same programs run on the CPU at reduced sizes. A case's first call may reuse the
programs of an earlier case.
"""

import argparse
import os
from functools import partial

# Leave device memory for PyTorch. JAX rejects having both variable names set.
if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.6")

import jax
import numpy as np
from device_jobs import format_size, measure_host_time, prepare_job
from formatting import format_fastest_peer, format_header, format_seconds, join_cells
from peers import find_peers
from peers import torch as torch_peer
from problems import Reference
from result_store import describe_environment, format_environment, save_record
from timing import time_call, time_verified

# For each job of `device_jobs`: its size as (members, rows, columns), and the target on an H100.
CASES = {
    "tall": ((1, 10**7, 100), ""),
    "tall-robust": ((1, 10**7, 100), "100 ms"),
    "effects": ((1, 10**7, 100), ""),
    "many": ((10**6, 200, 5), "250 ms"),
    "many-robust": ((10**6, 200, 5), ""),
    "study": ((10**6, 200, 5), "250 ms"),
    "bootstrap": ((10**4, 10**5, 20), "500 ms"),
    "scan": ((20_000, 50_000, 11), ""),
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Size", "jaxbin", "On the host", "Baseline", "Target on an H100", "First call"]
_VERIFIED_REPLICATE = 7


def _make_verifiers(case_name, job, peer_result):
    """Return the checks of jaxbin's results and of the baseline's."""
    if case_name not in ("study", "bootstrap"):
        coef, se = peer_result
        return (Reference(coef, se, se).verify,) * 2
    # The baseline draws other data, so only its standard deviations can be compared.
    expected_sd = peer_result[0].std(axis=0)

    def verify_spread(coef, _se=None):
        return np.allclose(coef.std(axis=0) / expected_sd, 1, atol=6 / job.member_count**0.5)

    if case_name == "study":
        return lambda study: verify_spread(
            study.replicates.estimate.to_numpy().reshape(-1, job.fit.size)
        ), verify_spread
    weights = job.fit.bootstrap(_VERIFIED_REPLICATE + 1, seed=1).weights(_VERIFIED_REPLICATE)
    coef, se = torch_peer.solve_weighted(job, weights)
    return lambda values, _se: Reference(coef, se, se).verify(
        values[_VERIFIED_REPLICATE], None
    ), verify_spread


def run_case(case_name, scale):
    """Return the record of one case at the fraction `scale` of its full size."""
    shape = list(CASES[case_name][0])
    scaled_axis = int(shape[0] == 1)
    shape[scaled_axis] = max(int(shape[scaled_axis] * scale), 50)
    job = prepare_job(case_name, tuple(shape))
    (peer,) = find_peers("get_device_calls", case_name)
    run_peer = peer.implementation(job, shape)
    first_call_seconds = time_call(job.run)[0]
    verify_jaxbin, verify_peer = _make_verifiers(case_name, job, run_peer())
    seconds = time_verified(job.run, verify_jaxbin)
    return {
        "shape": shape,
        "seconds": seconds,
        "host_seconds": measure_host_time(job.run)[0],
        "first_call_seconds": first_call_seconds,
        "verified": True,
        "peers": [
            peer.make_record(peer.run_call(partial(time_verified, run_peer, verify_peer)), seconds)
        ],
    }


def format_cells(case_name, record):
    return [
        case_name,
        format_size(*record["shape"]),
        format_seconds(record["seconds"]),
        format_seconds(record["host_seconds"]),
        format_fastest_peer(record["peers"]),
        CASES[case_name][1],
        format_seconds(record["first_call_seconds"]),
    ]


def main():
    is_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=0.02 if is_cpu else 1, help="fraction of the full size"
    )
    parser.add_argument("--save", action="store_true", help="store results in benchmarks/results/")
    parser.add_argument("cases", nargs="*", choices=CASE_NAMES, help="all by default")
    options = parser.parse_args()
    os.environ["JAXBIN_CACHE_DIR"] = ""  # So that a first call compiles.
    os.environ["JAXBIN_STRATEGY"] = "accelerator"
    jax.config.update("jax_enable_x64", True)
    environment = describe_environment(None if is_cpu else jax.devices()[0].device_kind)
    print(f"Running on {format_environment(environment)}\n\n{format_header(HEADER)}")
    for case_name in options.cases or CASE_NAMES:
        record = run_case(case_name, options.scale)
        print(join_cells(format_cells(case_name, record)), flush=True)
        if options.save:
            save_record("accelerator", case_name, record, environment)
        torch_peer.release_device_memory()


if __name__ == "__main__":
    main()
