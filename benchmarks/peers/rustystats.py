"""rustystats: logit fits from arrays and frames, and a fit with robust standard errors."""

__lazy_modules__ = ["polars", "rustystats", "rustystats._rustystats"]

from functools import partial

import numpy as np
import polars
from rustystats import glm_dict
from rustystats._rustystats import fit_glm_py

from peers import TimedCall

RUNS_IN_SUBPROCESS = True


def get_single_fits(case):
    return get_interface_fits("pandas" if case.has_formula else "arrays", case.link)


def get_interface_fits(interface, link):
    if link != "logit" or interface == "sklearn":
        return {}
    return {"rustystats": fit_arrays if interface == "arrays" else fit_frame}


def get_statistic_calls(case_name):
    return {"rustystats": prepare_robust_fit} if case_name == "robust-fit" else {}


def fit_arrays(problem, tolerance):
    X = np.ascontiguousarray(problem.X, float)
    result = fit_glm_py(problem.y, X, "binomial", problem.link, tol=tolerance)
    return result.params, result.bse()


def fit_frame(problem, tolerance):
    numeric, factors, interactions = problem.formula
    linear, categorical = {"type": "linear"}, {"type": "categorical"}
    result = glm_dict(
        response="y",
        terms=dict.fromkeys(numeric, linear) | dict.fromkeys(factors, categorical),
        interactions=[
            dict.fromkeys(pair, linear) | {"include_main": False} for pair in interactions
        ],
        data=polars.DataFrame(problem.frame),
        family="binomial",
    ).fit(tol=tolerance)
    names = list(result.feature_names)
    order = [names.index(name) for name in problem.column_names or names]
    return np.asarray(result.params)[order], np.asarray(result.bse())[order]


def prepare_robust_fit(data):
    return TimedCall(partial(compute_robust_se, *data.arrays))


def compute_robust_se(X, y):
    return fit_glm_py(y, X, "binomial", "logit", store_design_matrix=True).bse_robust("HC0")
