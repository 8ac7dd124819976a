"""firthmodels: Firth's logistic regression and its profile-likelihood intervals."""

__lazy_modules__ = ["firthmodels"]

from functools import partial

from firthmodels import FirthLogisticRegression

from peers import TimedCall


def get_statistic_calls(case_name):
    prepare = {"firth": prepare_fit, "firth-profile": prepare_profile}.get(case_name)
    if prepare is None:
        return {}
    return {f"firthmodels {backend}": partial(prepare, backend) for backend in ("numpy", "numba")}


def _fit_firth(backend, X, y):
    return FirthLogisticRegression(backend, fit_intercept=False).fit(X, y)


def prepare_fit(backend, data):
    X, y = data.arrays
    return TimedCall(lambda: _fit_firth(backend, X, y).coef_)


def prepare_profile(backend, data):
    X, y = data.profile_arrays
    return TimedCall(lambda: _fit_firth(backend, X, y).conf_int(method="pl"))
