"""Firth's penalty, against logistf, brglm2 and its definition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxbin as jb
from tests.support.assertions import assert_member_matches, call_without_warnings
from tests.support.generators import repeat_rows, simulate_arrays, simulate_batch, simulate_scobit
from tests.support.links import evaluate_scobit_link
from tests.support.reference_values import BATCHES, CASES, EXPECTED, load_births, load_case


@pytest.mark.parametrize(
    "case", [c for c in CASES if "firth" in EXPECTED[c["id"]]], ids=lambda c: c["id"]
)
def test_coefficients_agree_with_logistf(case, driver):
    (data, options), expected = load_case(case), EXPECTED[case["id"]]
    fit = jb.fit(case["formula"], data, firth=True, **options)
    assert_allclose(fit.coef[expected["columns"]], expected["firth"]["coef"], rtol=1e-6)
    fits = jb.fit_by(case["formula"], data.assign(constant=1), "constant", firth=True, **options)
    assert_member_matches(fits, 0, fit)


@pytest.mark.parametrize("link", BATCHES["jeffreys"])
def test_separated_data_agree_with_brglm2(link, driver):
    fit = jb.fit("low ~ lwt + smoke + rare", load_births(), link=link, firth=True)
    expected = BATCHES["jeffreys"][link]
    assert (fit.status, fit.firth) == ("converged", True)
    assert_allclose(fit.coef, expected["coef"], rtol=1e-6)
    assert_allclose(fit.se, expected["se"], rtol=1e-6)
    assert_allclose(fit.loglik, expected["loglik"], rtol=1e-8)
    assert "Firth's penalty" in fit.summary()


def test_penalized_likelihood_agrees_with_logistf():
    fit = jb.fit("low ~ lwt + smoke + rare", load_births(), firth=True)
    assert_allclose(fit.penalized_loglik, BATCHES["penalised"]["loglik"], rtol=1e-10)


def test_loglog_is_the_reflection_of_cloglog():
    fit = jb.fit("low ~ lwt + smoke + rare", load_births(), link="loglog", event=0, firth=True)
    assert_allclose(-fit.coef, BATCHES["jeffreys"]["cloglog"]["coef"], rtol=1e-6)


def test_two_by_two_table_adds_one_half_to_each_cell():
    fit = jb.fit_arrays([0, 1], [0, 7], trials=[10, 7], firth=True)
    assert_allclose(expit(np.cumsum(fit.coef)), [0.5 / 11, 7.5 / 8], rtol=1e-8)


def test_weights_equal_repeated_rows(survey):
    weighted = jb.fit("y ~ x + group", survey, freq_weights="w", offset="shift", firth=True)
    rows = repeat_rows(survey)
    repeated = jb.fit("y ~ x + group", rows, offset="shift", firth=True)
    assert_allclose(weighted.coef, repeated.coef, rtol=1e-7)
    assert_allclose(weighted.penalized_loglik, repeated.penalized_loglik, rtol=1e-11)


def test_aliased_and_ill_conditioned_columns_match_the_centered_fit(survey, driver):
    data = survey.assign(year=2000 + survey.age / 10, twice=2 * survey.x)
    centered = jb.fit("y ~ x + I(year - 2005) + I((year - 2005)**2)", data, firth=True)
    raw = jb.fit("y ~ x + twice + year + I(year**2)", data, firth=True)
    assert np.isnan(raw.coef["twice"])
    assert_allclose(raw.predict(), centered.predict(), rtol=1e-6)
    assert_allclose(raw.penalized_loglik, centered.penalized_loglik, rtol=1e-9)


def test_large_fit_solves_the_adjusted_score_equations():
    X, y = simulate_arrays(70_000, 5)
    X[:, 0] = (np.arange(len(X)) < 30) & ~y
    fit, design = jb.fit_arrays(X, y, firth=True), np.c_[np.ones(len(X)), X]
    p = expit(design @ fit.coef.to_numpy())
    covariance = np.linalg.inv(design.T * p * (1 - p) @ design)
    leverage = p * (1 - p) * np.sum(design @ covariance * design, axis=1)
    step = covariance @ design.T @ (y - p + leverage * (0.5 - p))
    assert np.abs(step / fit.se).max() < 1e-6
    assert_allclose(fit.vcov, covariance, rtol=1e-6, atol=1e-12)


def test_penalty_includes_link_shapes():
    link, trials = jb.Link(evaluate_scobit_link, [0.0]), 100
    x, y = simulate_scobit(trials)

    def compute_penalized_loglik(params):
        intercept, slope, power = params[0], params[1], np.exp(params[2])
        base = expit(-intercept - slope * x)
        q = base**power
        slopes = q * power * np.array([1 - base, (1 - base) * x, -np.log(base)])
        information = slopes * trials / (q * (1 - q)) @ slopes.T
        return y @ np.log1p(-q) + (trials - y) @ np.log(q) + np.linalg.slogdet(information)[1] / 2

    fit = jb.fit_arrays(x, y, trials=trials, link=link, firth=True)
    params, steps = fit.coef.to_numpy(), 1e-5 * np.eye(3)
    assert_allclose(
        [
            compute_penalized_loglik(params + h) - compute_penalized_loglik(params - h)
            for h in steps
        ],
        0,
        atol=1e-10,
    )
    assert_member_matches(jb.fit_many(x, [y], trials=trials, link=link, firth=True), 0, fit)


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("shared", [True, False])
def test_fallback_penalizes_only_separated_members(link, shared):
    X, y = simulate_batch(6, 40, 4, link)
    X = X[0] if shared else X
    y[2] = (X if shared else X[2])[:, 0] > 0
    fits = jb.fit_many(X, y, link=link, firth="fallback")
    assert_array_equal(fits.firth, np.arange(6) == 2)
    assert_array_equal(fits.status == "separated", fits.firth)
    assert_array_equal(fits.tidy().firth, np.repeat(fits.firth, 5))
    for i, fit in enumerate(fits):
        single = call_without_warnings(
            jb.fit_arrays, X if shared else X[i], y[i], link=link, firth=i == 2
        )
        assert_allclose(fits.coef[i], single.coef, rtol=1e-6)
        assert_allclose(fits.se[i], single.se, rtol=1e-6)
        assert (fit.status, fit.firth) == (fits.status[i], i == 2)


@pytest.mark.parametrize(
    ("firth", "message"), [("fallback", "for batches"), ("yes", "not known"), (0.5, "not known")]
)
def test_single_fit_requires_a_boolean_firth(firth, message, survey):
    with pytest.raises(jb.InputError, match=message):
        jb.fit("y ~ x", survey, firth=firth)
