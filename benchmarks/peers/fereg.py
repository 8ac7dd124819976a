"""fereg: logit with absorbed effects, at its default tolerances."""

__lazy_modules__ = ["fereg"]

from functools import partial

import fereg
import numpy as np
from timing import time_after_warmup

RUNS_IN_SUBPROCESS = True


def get_grouped_fits(kind):
    return {"fereg": time_absorbed} if kind == "absorbed" else {}


def time_absorbed(frame, formula):
    options = {"vcov": "iid", "ssc": fereg.ssc(k_adj=False), "lean": True, "copy_data": False}
    seconds, fit = time_after_warmup(partial(fereg.feglm, formula, frame, "logit", **options))
    return seconds, np.column_stack([fit.coef(), fit.se()])
