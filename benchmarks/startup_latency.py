"""Time the import, and plots of large fits."""

import io

import numpy as np
from formatting import format_seconds
from problems import SYNTHETIC_FORMULA, make_problem
from scripts import run_script
from timing import time_fastest

import jaxbin as jb

CASE_NAMES = ["import", "plots"]
HEADER = ["Case", "jaxbin", "Breakdown"]
_PLOT_ROW_COUNT = 1_000_000

_IMPORT_SCRIPT = """
import time, jax
start = time.perf_counter()
import jaxbin
imported = time.perf_counter()
jaxbin.fit
print(imported - start, time.perf_counter() - imported)
"""


def run_case(case_name, with_peers):
    return _time_import() if case_name == "import" else _time_plots()


def format_cells(case_name, record):
    time_cell = format_seconds(record["seconds"])
    if case_name == "import":
        lazy_time = format_seconds(record["lazy_import_seconds"])
        breakdown = f"After `import jax`. The first use of `jb.fit` loads the rest: {lazy_time}"
    else:
        time_cell, plot_seconds = f"at most {time_cell}", record["plot_seconds"].items()
        breakdown = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in plot_seconds)
    return [case_name, time_cell, breakdown]


def _time_import():
    runs = [list(map(float, run_script(_IMPORT_SCRIPT).split())) for _ in range(7)]
    seconds, lazy_import_seconds = np.median(runs, axis=0).tolist()
    return {"seconds": seconds, "lazy_import_seconds": lazy_import_seconds}


def _time_plots():
    """Return the record of drawing and saving each plot. Its `seconds` is the slowest plot's."""
    frame = make_problem(_PLOT_ROW_COUNT, 19, layout="pandas").frame
    plot = jb.fit(SYNTHETIC_FORMULA.text, frame).plot
    draw_functions = {
        "curves by group": lambda: plot.probability("x0", by="region"),
        "effects": plot.effects,
        "effects along a variable by group": lambda: plot.effects(across="x0", by="region"),
        "ROC": plot.roc,
        "calibration": plot.calibration,
        "residuals": plot.residuals,
    }
    plot_seconds = {
        name: time_fastest(lambda draw=draw: draw().figure.savefig(io.BytesIO()), 2)
        for name, draw in draw_functions.items()
    }
    return {"seconds": max(plot_seconds.values()), "verified": False, "plot_seconds": plot_seconds}
