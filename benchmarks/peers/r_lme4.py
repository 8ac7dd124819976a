"""R's lme4: a random intercept, with 11 quadrature points."""

from r_scripts import find_r_version, run_r_script_on_frame


def find_version():
    return find_r_version("lme4")


def get_grouped_fits(kind):
    def run_script(frame, formula):
        return run_r_script_on_frame("r_grouped.R", frame, "lme4", formula)

    return {"glmer": run_script} if kind in ("random", "study") else {}
