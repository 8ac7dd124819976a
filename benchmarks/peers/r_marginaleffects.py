"""R's marginaleffects: pairwise contrasts of average effects. The fit is not timed."""

from functools import partial

from r_scripts import find_r_version, run_r_script_on_frame


def find_version():
    return find_r_version("marginaleffects")


def get_timed_workflows(case_name):
    run_script = partial(run_r_script_on_frame, "r_marginaleffects.R")
    return {"marginaleffects (R)": run_script} if case_name == "contrasts" else {}
