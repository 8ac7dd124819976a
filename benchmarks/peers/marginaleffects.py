"""marginaleffects: average slopes by group and their contrasts, from a statsmodels fit."""

__lazy_modules__ = ["marginaleffects", "statsmodels.formula.api"]

from functools import cached_property, partial

import statsmodels.formula.api as smf
from marginaleffects import avg_comparisons, avg_slopes
from timing import time_unverified

from peers import TimedCall

RUNS_IN_SUBPROCESS = True


def get_statistic_calls(case_name):
    return {"marginaleffects": prepare_slopes} if case_name == "effects-by-group" else {}


def get_timed_workflows(case_name):
    return {"marginaleffects": time_contrasts} if case_name == "contrasts" else {}


def time_contrasts(frame):
    result = smf.logit("y ~ x + z + w + a * region", frame.astype({"region": "category"})).fit(
        disp=0
    )
    compare = partial(
        avg_comparisons, result, variables="a", by="region", hypothesis="difference ~ pairwise"
    )
    return time_unverified(compare), compare()["std_error"].to_numpy()


def prepare_slopes(data):
    return TimedCall(SlopesByRegion(data.interaction_formula, data.categorical_frame))


class SlopesByRegion:
    """A picklable call. The model is fitted in the subprocess, by the untimed first call."""

    def __init__(self, formula, frame):
        self.formula, self.frame = formula, frame

    @cached_property
    def result(self):
        return smf.logit(self.formula, self.frame).fit(disp=0)

    def __call__(self):
        slopes = avg_slopes(self.result, variables="x0", by="region")
        return slopes.sort("region")["estimate"].to_numpy()
