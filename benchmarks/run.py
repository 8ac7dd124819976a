"""Time jaxbin and its peers, verify their results, and print Markdown tables."""

import argparse
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import batch_fits
import device_jobs
import fit_statistics
import grouped_fits
import interfaces
import large_data
import roofline
import scaling
import scripts
import separation
import single_fits
import startup_latency
import workflows
from formatting import format_header, format_seconds, join_cells
from result_store import describe_environment, format_environment, list_peer_records, save_record

# Each suite defines CASE_NAMES, HEADER, `run_case(case_name, with_peers)`, which returns a JSON
# record, and `format_cells(case_name, record)`, which returns the record's table row.
SUITES = [
    scripts,
    single_fits,
    interfaces,
    batch_fits,
    workflows,
    grouped_fits,
    separation,
    roofline,
    fit_statistics,
    startup_latency,
    large_data,
    scaling,
    device_jobs,
]


def initialize_worker():
    """Trigger jaxbin's lazy imports, so that a first call includes only compilation."""
    from jaxbin import fit, fit_many  # noqa: F401

    os.environ["JAXBIN_CACHE_DIR"] = ""
    warnings.simplefilter("ignore")


def run_in_new_process(suite, case_name, with_peers):
    """Return the record of one case, measured in a process with no compiled programs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initialize_worker) as pool:
        return pool.submit(suite.run_case, case_name, with_peers).result()


def log_peer_times(case_name, record):
    """Print every peer's time or status to stderr, as most tables show only the fastest."""
    outcomes = [
        f"{peer['peer']} {peer.get('status') or format_seconds(peer['seconds'])}"
        for peer in list_peer_records(record)
    ]
    if outcomes:
        print(f"  {case_name}: {', '.join(outcomes)}", file=sys.stderr)


def main():
    all_names = [*suite.CASE_NAMES for suite in SUITES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(all_names)}; all by default")
    mode = parser.add_mutually_exclusive_group()  # A stored ratio needs both times from one run.
    mode.add_argument("--no-peers", action="store_true", help="time only jaxbin")
    mode.add_argument("--save", action="store_true", help="store results in benchmarks/results/")
    options = parser.parse_args()
    if unknown_names := set(options.cases) - set(all_names):
        parser.error(f"unknown case {unknown_names.pop()!r}; --help lists the cases")

    environment = describe_environment()
    print(f"Running on {format_environment(environment)}")
    for suite in SUITES:
        case_names = [name for name in options.cases or all_names if name in suite.CASE_NAMES]
        if case_names:
            print(f"\n{format_header(suite.HEADER)}", flush=True)
        for case_name in case_names:
            record = run_in_new_process(suite, case_name, not options.no_peers)
            log_peer_times(case_name, record)
            print(join_cells(suite.format_cells(case_name, record)), flush=True)
            if options.save:
                save_record(suite.__name__, case_name, record, environment)
    if options.save:
        print("\nSaved. Run benchmarks/update_docs.py to regenerate the tables.")


if __name__ == "__main__":
    main()
