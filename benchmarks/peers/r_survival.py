"""R's survival: exact conditional logit."""

from r_scripts import find_r_version, run_r_script_on_frame


def find_version():
    return find_r_version("survival")


def get_grouped_fits(kind):
    def run_script(frame, formula):
        return run_r_script_on_frame("r_grouped.R", frame, "survival", formula)

    return {"clogit": run_script} if kind in ("conditional",) else {}
