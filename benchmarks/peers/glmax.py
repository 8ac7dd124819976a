"""glmax: logit and probit fits from arrays, singly and under `jax.vmap`."""

__lazy_modules__ = ["glmax", "jax"]

import importlib
from functools import partial

import glmax
import jax
import numpy as np
from timing import INACCURATE, TOLERANCES, time_verified


def get_single_fits(case):
    return {} if case.has_formula else get_interface_fits("arrays", case.link)


def get_interface_fits(interface, link):
    return {"glmax": fit_arrays} if interface == "arrays" and link in ("logit", "probit") else {}


def get_batch_timers(case_name):
    return {"glmax": time_vmap} if case_name in ("many", "many-probit") else {}


def _fit_jax_arrays(link, tolerance, X, y):
    family = glmax.Binomial(glmax.LogitLink() if link == "logit" else glmax.ProbitLink())
    fitted = glmax.fit(family, X, y, fitter=glmax.IRLSFitter(tol=tolerance))
    return fitted.params.beta, glmax.infer(fitted).se


def fit_arrays(problem, tolerance):
    with jax.enable_x64(True):
        X, y = (jax.numpy.asarray(values, float) for values in (problem.X, problem.y))
        return tuple(map(np.asarray, _fit_jax_arrays(problem.link, tolerance, X, y)))


def time_vmap(workload):
    """Time one compiled, vectorized call over all members of `workload`."""
    importlib.import_module("glmax")  # It cannot be imported while JAX is tracing.
    verify = partial(workload.make_verifier(workload.first_members), allow_expected=True)
    with jax.enable_x64(True):
        for tolerance in TOLERANCES:
            compiled = jax.jit(jax.vmap(partial(_fit_jax_arrays, workload.spec.link, tolerance)))

            def fit_batch(compiled=compiled):
                return jax.tree.map(np.asarray, compiled(workload.X, workload.y))

            if verify(*fit_batch()):
                return time_verified(fit_batch, verify)
    return INACCURATE
