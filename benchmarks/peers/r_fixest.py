"""R's fixest: logit with absorbed effects, on every core."""

from r_scripts import find_r_version, run_r_script_on_frame


def find_version():
    return find_r_version("fixest")


def get_grouped_fits(kind):
    def run_script(frame, formula):
        return run_r_script_on_frame("r_grouped.R", frame, "fixest", formula)

    return {"fixest": run_script} if kind in ("absorbed",) else {}
