"""Agreement with R and statsmodels. `tests/reference/reference.py` regenerates R's results."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support import oracle
from tests.support.generators import repeat_rows
from tests.support.reference_values import CASES, EXPECTED, load_case


def parse_floats(values):
    return [np.nan if value == "NA" else float(value) for value in values]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_estimates_agree_with_r(case, driver):
    (data, options), expected = load_case(case), EXPECTED[case["id"]]
    with pytest.warns(jb.SeparationWarning) if case.get("separated") else nullcontext():
        fit = jb.fit(case["formula"], data, **options)

    assert sorted(fit.terms) == sorted(expected["columns"])
    assert_allclose(fit.coef[expected["columns"]], parse_floats(expected["coef"]), rtol=1e-6)
    assert_allclose(fit.se[expected["columns"]], parse_floats(expected["se_observed"]), rtol=1e-6)
    for measure in expected.keys() & {"nobs", "loglik", "null_loglik", "deviance", "aic", "bic"}:
        assert getattr(fit, measure) == pytest.approx(expected[measure], rel=1e-9), measure


def parametrize_cases_with(key):
    matching_cases = [case for case in CASES if key in EXPECTED[case["id"]]]
    return pytest.mark.parametrize("case", matching_cases, ids=lambda case: case["id"])


def fit_case(case, **extra_options):
    data, options = load_case(case)
    return jb.fit(case["formula"], data, **options, **extra_options), EXPECTED[case["id"]]


@parametrize_cases_with("se_HC0")
def test_standard_errors_agree_with_r(case):
    fit, expected = fit_case(case)
    options_by_key = {f"se_HC{i}": {"vcov": f"HC{i}"} for i in range(4)}
    options_by_key |= {
        f"se_{kind}": {"information": kind} for kind in ("observed", "expected", "opg")
    }
    if "cluster" in case:
        options_by_key["se_cluster"] = {"cluster": case["cluster"]}
    for key, options in options_by_key.items():
        for actual in (fit.with_vcov(**options), fit_case(case, **options)[0]):
            assert_allclose(actual.se[expected["columns"]], expected[key], rtol=1e-6, err_msg=key)


@parametrize_cases_with("effects")
def test_effects_agree_with_r(case):
    fit, expected = fit_case(case, information="expected")
    expected_effects = pd.DataFrame({k: np.atleast_1d(v) for k, v in expected["effects"].items()})
    merged = fit.effects().merge(expected_effects, on=["term", "contrast"], how="outer")
    assert len(merged) == len(expected_effects)
    assert_allclose(merged.estimate_x, merged.estimate_y, rtol=1e-4)
    assert_allclose(merged.std_error_x, merged.std_error_y, rtol=1e-4)


@parametrize_cases_with("predictions")
def test_predictions_and_diagnostics_agree_with_r(case):
    fit, expected = fit_case(case, information="expected")
    influence = fit.influence().dropna().head(5)
    for column in ("leverage", "cooks_distance"):
        assert_allclose(influence[column], expected[column], rtol=1e-6)
    for table in (fit.predictions(), fit.predictions(load_case(case)[0])):
        for column, values in expected["predictions"].items():
            assert_allclose(table[column][influence.index], values, rtol=1e-6)
    assert_allclose(fit.predict()[influence.index], expected["predictions"]["estimate"], rtol=1e-6)
    assert_allclose(fit.goodness().pearson_chi2, expected["pearson_chi2"], rtol=1e-6)
    if "auc" in expected:
        roc = fit.roc()
        assert_allclose([roc.auc, roc.auc_se], [expected["auc"], expected["auc_se"]], rtol=1e-6)


@parametrize_cases_with("profile_low")
def test_profile_intervals_agree_with_r(case):
    fit, expected = fit_case(case)
    table = fit.tidy(interval="profile").set_index("term").loc[expected["columns"]]
    assert_allclose(table.conf_low, expected["profile_low"], rtol=1e-6)
    assert_allclose(table.conf_high, expected["profile_high"], rtol=1e-6)


@parametrize_cases_with("firth")
def test_penalized_profile_intervals_agree_with_logistf(case, driver):
    fit, expected = fit_case(case, firth=True)
    table = fit.tidy(interval="profile").set_index("term").loc[expected["columns"]]
    assert_allclose(table.conf_low, expected["firth"]["profile_low"], rtol=1e-6)
    assert_allclose(table.conf_high, expected["firth"]["profile_high"], rtol=1e-6)


@pytest.mark.parametrize("link", oracle.LINKS)
def test_grouped_ungrouped_and_weighted_beetles_agree(link):
    beetles = jb.datasets.beetles().assign(alive=lambda d: d.exposed - d.killed)
    weighted_rows = pd.concat(
        [beetles.assign(y=1, n=beetles.killed), beetles.assign(y=0, n=beetles.alive)]
    )
    weighted_rows = weighted_rows.reset_index(drop=True)
    ungrouped = jb.fit("y ~ log_dose", repeat_rows(weighted_rows, "n"), link=link)
    weighted = jb.fit("y ~ log_dose", weighted_rows, freq_weights="n", link=link)
    by_trials = jb.fit("killed ~ log_dose", beetles, trials="exposed", link=link)
    by_failures = jb.fit("killed ~ log_dose", beetles, failures="alive", link=link)
    for fit in (weighted, by_trials, by_failures):
        assert_allclose(fit.coef, ungrouped.coef, rtol=1e-9)
        assert_allclose(fit.vcov, ungrouped.vcov, rtol=1e-7)


@pytest.mark.parametrize("link", oracle.LINKS)
def test_offset_trials_and_null_model_agree_with_statsmodels(link, survey):
    import statsmodels.api as sm

    links = sm.families.links
    statsmodels_links = {"logit": links.Logit, "probit": links.Probit, "cloglog": links.CLogLog}
    statsmodels_links |= {"loglog": links.LogLog, "cauchit": links.Cauchy}
    data = survey.assign(k=survey.y * (1 + survey.age % 3), m=4)

    def fit_statsmodels(X):
        counts = np.c_[data.k, data.m - data.k]
        family = sm.families.Binomial(statsmodels_links[link]())
        return sm.GLM(counts, X, family, offset=data["shift"]).fit(tol=1e-13)

    fit = jb.fit("k ~ x", data, link=link, trials="m", offset="shift")
    full = fit_statsmodels(sm.add_constant(data.x))
    assert_allclose(fit.coef, full.params, rtol=1e-6)
    assert_allclose([fit.loglik, fit.deviance, fit.aic], [full.llf, full.deviance, full.aic])
    assert_allclose(fit.null_loglik, fit_statsmodels(np.ones(len(data))).llf)
    assert_allclose(fit.predict(data), full.fittedvalues, rtol=1e-6)
