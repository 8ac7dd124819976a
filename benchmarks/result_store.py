"""Read and write results/<suite>.json, which maps each case name to its latest record.

A record holds the `environment` and the measurements that the suite's `format_cells` reads:
`seconds`, `first_call_seconds`, `verified` and `peers` (see `peers.make_peer_record`), either at
the top level or once for each row count in `sizes`.
"""

import json
import os
import platform
import re
from datetime import date
from importlib.metadata import version
from pathlib import Path

from peers import NOT_INSTALLED

RESULTS_DIRECTORY = Path(__file__).with_name("results")


def describe_environment(device=None):
    """Return the machine and software versions. `device` names an accelerator, if one is used."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model_match = re.search(r"model name\s*: (.*)", cpuinfo)
    cpu_model = model_match[1] if model_match else platform.processor() or platform.machine()
    kind = "virtual machine" if "hypervisor" in cpuinfo else "machine"
    machine = f"a {kind} with {os.process_cpu_count()} cores of {cpu_model}"
    versions = {name: version(name) for name in ("jaxlib", "numpy", "jaxbin")}
    return {
        "machine": f"{machine} and {device}" if device else machine,
        "versions": {"Python": platform.python_version(), **versions},
    }


def format_environment(environment):
    versions = ", ".join(f"{name} {number}" for name, number in environment["versions"].items())
    return f"{environment['machine']}; {versions}"


def list_peer_records(record):
    """Return the peer records of `record`, over all its sizes."""
    return [peer for part in record.get("sizes", [record]) for peer in part.get("peers", [])]


def load_records(suite_name):
    path = RESULTS_DIRECTORY / f"{suite_name}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save_record(suite_name, case_name, record, environment):
    """Replace the stored record of `case_name`, and keep those of the other cases.

    Raises:
        SystemExit: If a peer was not installed, as the table could then overstate the ratio.
    """
    peer_records = list_peer_records(record)
    if missing := sorted({p["peer"] for p in peer_records if p.get("status") == NOT_INSTALLED}):
        raise SystemExit(
            f"Case {case_name!r} was not saved, because these peers are not installed: "
            f"{', '.join(missing)}. See docs/benchmarks.md for the setup."
        )
    record = {"environment": environment, "date": date.today().isoformat(), **record}
    text = json.dumps(load_records(suite_name) | {case_name: record}, indent=2, ensure_ascii=False)
    (RESULTS_DIRECTORY / f"{suite_name}.json").write_text(text + "\n", "utf-8")
