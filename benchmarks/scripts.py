"""Time whole scripts, from process start to exit, with an empty cache and with a filled one."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np
from formatting import format_seconds, format_target
from peers import NOT_INSTALLED, find_peers
from timing import time_call

_DATA_PREAMBLE = """
import io, numpy as np, pandas as pd
rng = np.random.default_rng(0)
data = pd.DataFrame({"a": rng.normal(size=2000), "b": rng.normal(size=2000)})
data["g"] = rng.choice(list("pqr"), 2000)
data["y"] = (data.a + (data.g == "q") > rng.logistic(size=2000)).astype(int)
formula = "y ~ a + b + g"
"""
_FIT_SCRIPT = """
import jaxbin as jb
fit = jb.fit(formula, data)
str(fit.summary())
print(fit.coef["a"])
"""
_ANALYSIS_SCRIPT = """
import jaxbin as jb
for link in ("logit", "probit"):
    fit = jb.fit(formula, data, link=link)
    str(fit.summary()), fit.effects(), fit.with_vcov("HC0").se
print(fit.coef["a"])
"""
_REPORT_SCRIPT = """
import jaxbin as jb
fit, probit = jb.fit(formula, data), jb.fit(formula, data, link="probit")
fit.summary(), fit.effects(), fit.with_vcov("HC0").se, fit.goodness(), jb.table(fit, probit)
fit.plot.probability("a", others="mean").figure.savefig(io.BytesIO())
print(fit.coef["a"])
"""
_STUDY_PREAMBLE = "coef, sizes, reps = [-0.5, 1, 0.5], [50, 100, 200, 500, 1000], 2000\n"
_STUDY_SCRIPT = """
import jaxbin as jb
print(jb.study(coef, sizes, reps, seed=0).summary().model_se.iloc[-1])
"""


class Script(NamedTuple):
    preamble: str  # Defines the inputs of jaxbin's script and of each peer's.
    source: str
    tolerance: float = 1e-6  # Relative, on the number that every script prints.
    targets: tuple[float, ...] = ()  # With an empty cache, and with a filled one.


CASES = {
    "script-fit": Script(_DATA_PREAMBLE, _FIT_SCRIPT),
    "script-analysis": Script(_DATA_PREAMBLE, _ANALYSIS_SCRIPT, targets=(0.5, 0.85)),
    "script-report": Script(_DATA_PREAMBLE, _REPORT_SCRIPT),
    "script-study": Script(_STUDY_PREAMBLE, _STUDY_SCRIPT, 0.01, (2.5, 4)),
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Peer", "Empty cache", "Filled cache", "Targets"]
_ROUND_COUNT = 5


def run_script(source, cache_directory=""):
    """Return the output of a new Python process that runs `source`."""
    environment = os.environ | {"JAXBIN_CACHE_DIR": cache_directory}
    return subprocess.check_output([sys.executable, "-c", source], env=environment, text=True)


def run_case(case_name, with_peers):
    """In each round, run jaxbin's script twice with a new cache directory, and then each peer's."""
    script, peers = CASES[case_name], find_peers("get_scripts", case_name) if with_peers else []
    sources = dict.fromkeys(("empty", "filled"), script.source)
    sources |= {peer.label: peer.implementation for peer in peers if peer.version}
    durations, values = {label: [] for label in sources}, []
    for _ in range(_ROUND_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            for label, source in sources.items():
                seconds, output = time_call(
                    partial(run_script, script.preamble + source, directory)
                )
                durations[label].append(seconds)
                values.append(float(output))
    np.testing.assert_allclose(values, values[0], rtol=script.tolerance)
    medians = {label: statistics.median(seconds) for label, seconds in durations.items()}
    first_call_seconds, seconds = medians.pop("empty"), medians.pop("filled")
    return {
        "seconds": seconds,
        "first_call_seconds": first_call_seconds,
        "verified": bool(medians),
        "peers": [
            peer.make_record(medians.get(peer.label, NOT_INSTALLED), seconds) for peer in peers
        ],
    }


def format_cells(case_name, record):
    peer = next((peer for peer in record["peers"] if "seconds" in peer), None)

    def format_time(seconds):
        ratio = f"**{peer['seconds'] / seconds:.2g}×** " if peer else ""
        return ratio + format_seconds(seconds)

    return [
        case_name,
        f"{peer['peer']}, {format_seconds(peer['seconds'])}" if peer else "",
        format_time(record["first_call_seconds"]),
        format_time(record["seconds"]),
        "; ".join(map(format_target, CASES[case_name].targets)),
    ]
