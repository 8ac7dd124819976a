"""statsmodels: single fits, a simulation loop, statistics and whole scripts."""

__lazy_modules__ = [
    "statsmodels.api",
    "statsmodels.formula.api",
    "statsmodels.genmod.families",
    "statsmodels.stats.diagnostic_gen",
    "statsmodels.stats.sandwich_covariance",
]

import copy
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from problems import SYNTHETIC_FORMULA, Problem
from statsmodels.genmod.families import Binomial, links
from statsmodels.stats.diagnostic_gen import test_chisquare_binning
from statsmodels.stats.sandwich_covariance import cov_cluster, cov_white_simple
from timing import INACCURATE, TOLERANCES, time_call, time_serial_loop

from peers import TimedCall


def get_single_fits(case):
    return {"statsmodels": fit_logit_formula if case.has_formula else fit_arrays}


def get_interface_fits(interface, link):
    if interface == "sklearn":
        return {}
    return {"statsmodels": fit_arrays if interface == "arrays" else fit_frame}


def get_batch_timers(case_name):
    return {"statsmodels": time_study_loop} if case_name in ("study", "study-probit") else {}


def get_workflows(case_name):
    loops = {"frames": run_formula_study, "permutation": run_permutations, "outcomes": fit_outcomes}
    loop = loops.get(case_name.partition("-")[0])
    return {"statsmodels": loop} if loop else {}


def run_formula_study(inputs, count):
    estimates = []
    for replicate in range(count):
        rng = np.random.default_rng(np.random.SeedSequence(0, spawn_key=(replicate,)))
        result = smf.logit(inputs.formula, inputs.generate_data(rng)).fit(disp=0)
        estimates.append([result.params["x"], result.bse["x"]])
    return np.array(estimates)


def run_permutations(inputs, count):
    """Return the observed statistic, after as many refits as jaxbin's test makes."""
    X, rng = sm.add_constant(inputs.X), np.random.default_rng(0)
    null = sm.Logit(inputs.y, X[:, :-1]).fit(disp=0)
    residuals, statistics = sm.OLS(X[:, -1], X[:, :-1]).fit().resid, []
    for _ in range(count):
        X[:, -1], residuals = residuals, rng.permutation(residuals)
        result = sm.Logit(inputs.y, X).fit(np.r_[null.params, 0], disp=0)
        statistics.append(2 * (result.llf - null.llf))
    return np.array(statistics[:1])


def fit_outcomes(inputs, count):
    results = (
        smf.logit(name + inputs.formula, inputs.data).fit(disp=0) for name in inputs.names[:count]
    )
    return np.array([[result.params["x"], result.bse["x"]] for result in results])


def get_statistic_calls(case_name):
    return {"statsmodels": _STATISTICS[case_name]} if case_name in _STATISTICS else {}


def get_scripts(case_name):
    return {"statsmodels": _SCRIPTS[case_name]} if case_name in _SCRIPTS else {}


def make_family(link):
    """Return the binomial family with the link that jaxbin calls `link`."""
    class_names = {"cloglog": "CLogLog", "loglog": "LogLog", "cauchit": "Cauchy"}
    return Binomial(getattr(links, class_names.get(link, link.capitalize()))())


def fit_arrays(problem, tolerance):
    discrete_models = {"logit": sm.Logit, "probit": sm.Probit}
    model = discrete_models.get(problem.link) or partial(sm.GLM, family=make_family(problem.link))
    result = model(problem.y, problem.X).fit(disp=0, tol=tolerance)
    return result.params, result.bse


def fit_logit_formula(problem, tolerance):
    result = smf.logit(problem.formula.text, problem.frame).fit(disp=0, tol=tolerance)
    return result.params[problem.column_names], result.bse[problem.column_names]


def fit_frame(problem, tolerance):
    """Fit any link to a pandas, polars or pyarrow frame. Conversion to pandas is timed."""
    frame = problem.frame if isinstance(problem.frame, pd.DataFrame) else problem.frame.to_pandas()
    formula, link = problem.formula.text, problem.link
    if link in ("logit", "probit"):
        result = getattr(smf, link)(formula, frame).fit(disp=0, tol=tolerance)
    else:
        result = smf.glm(formula, frame, family=make_family(link)).fit(tol=tolerance)
    # statsmodels puts factors before numeric terms, and `problem.X` has them after.
    names = result.model.exog_names
    factor_indices = [index for index, name in enumerate(names) if "[" in name]
    order = [0, *map(names.index, problem.formula.numeric), *factor_indices]
    return result.params.to_numpy()[order], result.bse.to_numpy()[order]


def time_study_loop(workload):
    """Time a Python loop that draws and fits each replicate of a study."""
    member_count, row_count, column_count, link = workload.spec
    verify = workload.make_verifier(workload.first_members)

    def run_loop(tolerance):
        rng = np.random.default_rng(0)
        for _ in range(member_count):
            X = np.c_[np.ones(row_count), rng.standard_normal((row_count, column_count - 1))]
            y = (rng.random(row_count) < workload.cdf(X @ workload.coef)).astype(float)
            fit_arrays(Problem(link, X, y), tolerance)

    for tolerance in TOLERANCES:
        results = [fit_arrays(workload.get_problem(i), tolerance) for i in workload.first_members]
        if verify(*zip(*results, strict=True)):
            return time_serial_loop(partial(time_call, partial(run_loop, tolerance)))
    return INACCURATE


def _fit_resettable(data, use_glm=False):
    """Fit `data.formula`. Return a function that resets the result's caches and returns it."""
    if use_glm:
        model = smf.glm(data.formula, data.frame, family=sm.families.Binomial())
    else:
        model = smf.logit(data.formula, data.frame)
    result = model.fit(disp=0)
    initial_cache = dict(result._results._cache)

    def reset_result():
        result._results._cache = copy.copy(initial_cache)
        result._results.__dict__.pop("res_null", None)
        return result

    return reset_result


def _prepare_from_result(compute, data, use_glm=False):
    """Return a `TimedCall` of `compute(result)` on a result with reset caches."""
    reset_result = _fit_resettable(data, use_glm)
    return TimedCall(lambda: compute(reset_result()))


def _wrap_statistic(compute, use_glm=False):
    return partial(_prepare_from_result, compute, use_glm=use_glm)


def _compute_slopes(result, **options):
    """Return the effects of the 11 continuous variables, the last rows, and their errors.

    These are the effects that statsmodels defines as jaxbin does.
    """
    return result.get_margeff(**options).summary_frame().to_numpy()[-11:, :2]


def _compute_term_tests(result):
    """Return the sorted likelihood-ratio statistics, from a warm-started refit for each term."""
    X, y = result.model.exog, result.model.endog
    terms = pd.Series(result.model.exog_names).str.split("[").str[0]
    masks = (terms.to_numpy() != term for term in terms.unique()[1:])
    fits = (sm.Logit(y, X[:, mask]).fit(result.params[mask].to_numpy(), disp=0) for mask in masks)
    return sorted(2 * (result.llf - fit.llf) for fit in fits)


def _compute_goodness(result):
    """Return McFadden's R², Pearson's chi-squared and the Brier score."""
    return [result.prsquared, (result.resid_pearson**2).sum(), (result.resid_response**2).mean()]


def _prepare_new_rows(data):
    return _prepare_from_result(lambda result: result.predict(data.frame), data)


def _prepare_sandwich(compute_covariance, data, argument):
    """Return a `TimedCall` of sandwich standard errors, which are compared in order of name."""
    reset_result = _fit_resettable(data)
    names = reset_result().model.exog_names
    return TimedCall(
        lambda: np.sqrt(compute_covariance(reset_result(), argument).diagonal()),
        lambda se: pd.Series(se, names).sort_index(),
    )


def _prepare_link_test(data):
    reset_result = _fit_resettable(data)

    def compute_score_test():
        eta = np.asarray(reset_result().fittedvalues)
        stukel_columns = np.c_[eta.clip(min=0), eta.clip(max=0)] ** 2
        return reset_result().score_test(exog_extra=stukel_columns)[0]

    return TimedCall(compute_score_test)


def _prepare_hosmer_lemeshow(data):
    y = data.frame.y.to_numpy()

    def compute_statistic(result):
        p = result.predict()
        return test_chisquare_binning(np.c_[1 - y, y], np.c_[1 - p, p], p, 10, df=8).statistic

    return _prepare_from_result(compute_statistic, data)


def _prepare_robust_fit(X, y):
    make_model = partial(sm.Logit, y, X)
    return TimedCall(lambda: make_model().fit(disp=0, cov_type="HC0").bse)


def _prepare_lpm(data):
    make_model = partial(smf.ols, SYNTHETIC_FORMULA.text, data.frame)
    return TimedCall(lambda: np.sort(make_model().fit(cov_type="HC1").bse))


_STATISTICS = {
    "effects": _wrap_statistic(_compute_slopes),
    "effects-at-means": _wrap_statistic(partial(_compute_slopes, at="mean")),
    "predictions": _wrap_statistic(lambda result: result.get_prediction().summary_frame()),
    "predict-new-rows": _prepare_new_rows,
    "robust": lambda data: _prepare_sandwich(cov_white_simple, data, False),  # No df correction.
    "cluster": lambda data: _prepare_sandwich(cov_cluster, data, data.frame.school.to_numpy()),
    "robust-fit": lambda data: _prepare_robust_fit(*data.arrays),
    "wald-test": _wrap_statistic(
        lambda result: result.wald_test("x0 = x1, x2 = 0", scalar=True).statistic
    ),
    "term-tests": _wrap_statistic(_compute_term_tests),
    "model-test": _wrap_statistic(lambda result: result.llr),
    "link-test": _prepare_link_test,
    "goodness": _wrap_statistic(_compute_goodness),
    "classification": _wrap_statistic(lambda result: result.pred_table()),
    "hosmer-lemeshow": _prepare_hosmer_lemeshow,
    "residuals": _wrap_statistic(lambda result: result.resid_dev),
    "influence": _wrap_statistic(
        lambda result: result.get_influence().cooks_distance[0], use_glm=True
    ),
    "lpm": _prepare_lpm,
    "fractional": lambda data: _prepare_robust_fit(*data.fractional_arrays),
}

# Each runs after a preamble that defines `data` and `formula`; see startup_latency.py.
_SCRIPTS = {
    "script-fit": """
import statsmodels.formula.api as smf
fit = smf.logit(formula, data).fit(disp=0)
str(fit.summary())
print(fit.params["a"])
""",
    "script-analysis": """
import statsmodels.formula.api as smf
for model in (smf.logit, smf.probit):
    fit = model(formula, data).fit(disp=0)
    str(fit.summary()), fit.get_margeff(dummy=True).summary_frame()
    model(formula, data).fit(disp=0, cov_type="HC0").bse
print(fit.params["a"])
""",
    "script-study": """
import warnings, numpy as np, statsmodels.api as sm
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
for n in sizes:
    results = []
    for _ in range(reps):
        X = np.c_[np.ones(n), rng.standard_normal((n, len(coef) - 1))]
        fit = sm.Logit(X @ coef > rng.logistic(size=n), X).fit(disp=0)
        results.append((fit.params, fit.bse))
print(np.sqrt(np.square(results).mean(axis=0))[1, -1])
""",
    "script-report": """
import statsmodels.formula.api as smf
from matplotlib import pyplot as plt
from statsmodels.iolib.summary2 import summary_col
fit, probit = (model(formula, data).fit(disp=0) for model in (smf.logit, smf.probit))
fit.summary(), fit.get_margeff().summary(), fit.prsquared, summary_col([fit, probit])
smf.logit(formula, data).fit(disp=0, cov_type="HC0").bse
grid = pd.DataFrame({"a": np.linspace(-3, 3, 75), "b": data.b.mean(), "g": "p"})
curve = fit.get_prediction(grid).summary_frame()
plt.plot(grid.a, curve.predicted), plt.fill_between(grid.a, curve.ci_lower, curve.ci_upper)
plt.scatter(data.a, data.y), plt.savefig(io.BytesIO())
print(fit.params["a"])
""",
}
