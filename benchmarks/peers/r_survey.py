"""R's survey: `svyglm` with replicate weights. Building the design object is not timed."""

from functools import partial

from r_scripts import find_r_version, run_r_script_on_frame


def find_version():
    return find_r_version("survey")


def get_timed_workflows(case_name):
    is_supported = case_name.startswith("replicate-weights")
    return {"svyglm": partial(run_r_script_on_frame, "r_survey.R")} if is_supported else {}
