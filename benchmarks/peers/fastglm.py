"""R's fastglm: single fits and loops over batches, through the `Rscript` on `PATH`.

The R scripts do their own timing, so starting R and reading the data are not measured.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from r_scripts import find_r_version, run_r_script
from timing import INACCURATE, TOLERANCES, choose_repeat_count, time_serial_loop


def find_version():
    return find_r_version("fastglm")


def get_single_fits(case):
    return {} if case.has_formula else get_interface_fits("arrays", case.link)


def get_interface_fits(interface, link):
    return {"fastglm": fit_arrays} if interface == "arrays" and link != "loglog" else {}


def get_batch_timers(case_name):
    is_supported = case_name.startswith(("bootstrap", "many", "groups", "scan"))
    return {"fastglm": time_batch_loop} if is_supported else {}


def fit_arrays(problem, tolerance, repeat_count):
    """Return the median seconds of `repeat_count` fits, and the pair (coef, se)."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data")
        np.c_[problem.y, problem.X].T.tofile(path)
        seconds, values = run_r_script(
            "fastglm_single.R", path, *problem.X.shape, problem.link, tolerance, repeat_count
        )
    return seconds, np.split(values, 2)


def time_fit(fit, verify, time_limit):
    """Return R's median seconds at the loosest tolerance that passes. Ignores `time_limit`."""
    for tolerance in TOLERANCES[1:]:
        seconds, result = fit(tolerance, 1)
        if verify(*result):
            return fit(tolerance, choose_repeat_count(seconds))[0]
    return INACCURATE


def _stack_columns(workload):
    """Return the data columns of `workload` in the order that fastglm_batch.R reads them."""
    if workload.kind == "many":
        return np.concatenate([workload.y[:, None], workload.X.mT], axis=1)
    if workload.kind == "bootstrap":
        extra_columns = list(map(workload.result.weights, workload.first_members))
    else:
        extra_columns = [workload.candidates.T]
    return np.vstack([workload.problem.y, workload.problem.X.T, *extra_columns])


def time_batch_loop(workload):
    """Time an R loop over the members of `workload`."""
    member_count, row_count, column_count, link = workload.spec
    verify = workload.make_verifier(workload.first_members)
    verified_count = len(workload.first_members)
    with tempfile.TemporaryDirectory() as directory:
        _stack_columns(workload).tofile(path := Path(directory, "data"))

        def run_loop(fit_count, tolerance):
            arguments = workload.kind, row_count, column_count, fit_count, link, tolerance
            return run_r_script("fastglm_batch.R", path, *arguments, verified_count)

        for tolerance in TOLERANCES:
            values = run_loop(verified_count, tolerance)[1].reshape(verified_count, -1)
            coef, se = np.split(values, 2, axis=1)
            if verify(coef, None if workload.kind == "bootstrap" else se, allow_expected=True):
                return time_serial_loop(partial(run_loop, member_count, tolerance))
    return INACCURATE
