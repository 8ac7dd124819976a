"""glum: logit fits from arrays, formulas, categorical frames and sparse matrices."""

__lazy_modules__ = ["glum"]

import numpy as np
from glum import GeneralizedLinearRegressor
from problems import add_standard_errors

RUNS_IN_SUBPROCESS = True
USES_NUMPY_SE = True


def get_single_fits(case):
    if case.link != "logit":
        return {}
    return {"glum": fit_formula if case.has_formula else fit_arrays}


def get_wide_fits():
    return {"glum": fit_wide}


def fit_arrays(problem, tolerance):
    model = GeneralizedLinearRegressor(
        family="binomial", fit_intercept=False, gradient_tol=tolerance
    ).fit(problem.X.astype(float, copy=False), problem.y)
    return add_standard_errors(problem, model.coef_)


def fit_formula(problem, tolerance):
    model = GeneralizedLinearRegressor(
        family="binomial", formula=problem.formula.text, drop_first=True, gradient_tol=tolerance
    ).fit(problem.frame)
    return add_standard_errors(problem, [model.intercept_, *model.coef_])


def fit_wide(data, y, tolerance):
    model = GeneralizedLinearRegressor(family="binomial", drop_first=True, gradient_tol=tolerance)
    model.fit(data, y)
    return np.r_[model.intercept_, model.coef_], None
