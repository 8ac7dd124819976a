"""Wald, likelihood-ratio and score tests, and profile intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

import jaxbin as jb
from tests.support.reference_values import BIRTHS_FORMULA, STATISTICS, load_births


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_term_model_and_link_tests_agree_with_r(link, driver):
    fit = jb.fit(BIRTHS_FORMULA, load_births(), link=link, offset="shift")
    expected = STATISTICS[link]
    for kind in ("lr", "score"):
        table = fit.term_tests(kind)
        assert table.term.tolist() == ["C(race)", "lwt", "smoke", "age"]
        assert_allclose(table.statistic, expected[kind], rtol=1e-6)
        assert_allclose(table.p_value, chi2.sf(expected[kind], [2, 1, 1, 1]), rtol=1e-6)
        assert_allclose(fit.model_test(kind).statistic, expected[f"model_{kind}"], rtol=1e-6)
        assert_allclose(fit.link_test(kind).statistic, expected[f"link_{kind}"], rtol=1e-5)
    assert (fit.model_test().df, fit.link_test().df) == (5, 2)


def test_firth_tests_use_the_full_model_penalty_like_logistf():
    fit, expected = jb.fit(BIRTHS_FORMULA, load_births(), firth=True), STATISTICS["firth"]
    assert_allclose(fit.term_tests().statistic, expected["lr"], rtol=1e-6)
    smaller = jb.fit("low ~ lwt + smoke + age", load_births(), firth=True)
    assert_allclose(jb.lr_test(smaller, fit).statistic, expected["lr"][0], rtol=1e-6)
    assert_allclose(fit.model_test().statistic, expected["model_lr"], rtol=1e-6)


def test_wald_tests_agree_with_statsmodels():
    import statsmodels.formula.api as smf

    fit = jb.fit(BIRTHS_FORMULA, load_births())
    reference_fit = smf.logit(BIRTHS_FORMULA, load_births()).fit(disp=0, tol=1e-12)
    for hypothesis in (
        "smoke = 0",
        "C(race)[T.2] = C(race)[T.3]",
        "2 * lwt - age / 4 = 0.01, smoke = 1",
    ):
        expected = reference_fit.wald_test(hypothesis, scalar=True)
        actual = fit.wald_test(hypothesis)
        assert_allclose(
            [actual.statistic, actual.p_value], [expected.statistic, expected.pvalue], rtol=1e-6
        )
        assert_allclose(
            actual.table.std_error, reference_fit.t_test(hypothesis).sd.ravel(), rtol=1e-6
        )
    by_term = reference_fit.wald_test_terms(scalar=True).table.statistic
    assert_allclose(
        fit.term_tests("wald").statistic, by_term[["C(race)", "lwt", "smoke", "age"]], rtol=1e-6
    )


@pytest.mark.parametrize(
    "hypothesis",
    [
        "x = x:age = 0",
        "x, `x:age`",
        ["x == 0", "x:age=0"],
        "x + x:age = 0; -(x - 1e0 * x:age) / 2 = 0",
        "x = 0, x:age = 0, x = x:age",
    ],
)
def test_equivalent_hypothesis_strings_agree(survey, hypothesis):
    fit = jb.fit("y ~ x * age + I(x ** 2)", survey)
    test = fit.wald_test(hypothesis)
    assert test.df == 2
    assert_allclose(test["statistic"], fit.joint_test(["x", "x:age"], "wald").statistic)
    assert_allclose(fit.wald_test("I(x ** 2) = 0").p_value, fit.tidy().p_value[3])


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("agee = 0", "no coefficient 'agee'. Did you mean 'age'"),
        ("group = 0", r"'group\[T.b\]'"),
        ("x * age = 0", "not linear"),
        ("x / 0 = 1", "not linear"),
        ("x ** 2 = 1", "not linear"),
        ("x > 0", "cannot be read"),
        ("x = ", "cannot be read"),
        ("x age", "cannot be read"),
        ("", "cannot be read"),
        (np.eye(2), "cannot be read"),
        ("x = x", "restricts no coefficient"),
        ("x = 0, x = 1", "contradicts"),
        ("__import__('os') = 1", "no coefficient"),
    ],
)
def test_malformed_hypotheses_raise(survey, hypothesis, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit("y ~ x + age + group", survey).wald_test(hypothesis)


def test_nesting_is_determined_by_column_space(survey):
    larger = jb.fit("y ~ poly(x, 2) + group + shift", survey)
    for formula, options, df in (
        ("y ~ x", {}, 4),
        ("y ~ I(group == 'b') + I(3 * x)", {}, 3),
        ("y ~ x + group", {"offset": "shift"}, 2),
    ):
        smaller = jb.fit(formula, survey, **options)
        test = jb.lr_test(smaller, larger)
        assert test.df == df
        assert_allclose(test.p_value, chi2.sf(2 * (larger.loglik - smaller.loglik), df))


def test_lr_test_rejects_incomparable_fits(survey):
    larger = jb.fit("y ~ x + age", survey)
    incomplete = survey.assign(x=survey.x.where(survey.age > 20))
    for smaller, message in (
        (jb.fit("y ~ shift", survey), "not nested.*terms"),
        (jb.fit("y ~ x", survey.assign(x=survey.x**3)), "not nested.*terms"),
        (jb.fit("y ~ x", survey, offset="shift"), "not nested.*offset"),
        (jb.fit("y ~ x", survey, link="probit"), "not nested.*link"),
        (jb.fit("y ~ x + age + group", survey), "smaller one first"),
        (jb.fit("y ~ age + x", survey), "same model"),
        (jb.fit("y ~ x", incomplete), "different rows"),
        (jb.fit("y ~ x", survey, event=0), "differ in their outcomes"),
        (jb.fit("y ~ x", survey, firth=True), "Firth"),
        (jb.fit("y ~ x", survey, ridge=1), "Ridge"),
        (jb.fit("y ~ x", survey, cluster="age"), "With clusters"),
        (jb.fit_lpm("y ~ x", survey), "no likelihood"),
    ):
        with pytest.raises(jb.InputError, match=message):
            jb.lr_test(smaller, larger)


@pytest.mark.parametrize(
    ("outcome", "options", "reason"),
    [
        ("y", {"cluster": "age"}, "clusters"),
        ("y", {"sampling_weights": "w"}, "sampling weights"),
        ("I(y / 2 + w / 8)", {}, "fractional"),
    ],
)
def test_tests_default_to_wald_without_a_likelihood(survey, outcome, options, reason):
    fit = jb.fit(f"{outcome} ~ x + group", survey, **options)
    assert_allclose(fit.term_tests().p_value[0], fit.tidy().p_value[1])
    assert fit.model_test().name == "Wald test of the model"
    eta = fit.predict(scale="link")
    augmented_data = survey.assign(above=eta.clip(lower=0) ** 2, below=eta.clip(upper=0) ** 2)
    augmented_fit = jb.fit(f"{outcome} ~ x + group + above + below", augmented_data, **options)
    assert_allclose(
        fit.link_test().statistic, augmented_fit.wald_test("above, below").statistic, rtol=1e-6
    )
    for call in (
        lambda: fit.term_tests("lr"),
        lambda: fit.tidy(interval="profile"),
        fit.hosmer_lemeshow,
    ):
        with pytest.raises(jb.InputError, match=reason):
            call()


def test_model_test_without_an_intercept_uses_a_nested_null(survey):
    with_intercept, cell_means = (
        jb.fit(f, survey).model_test() for f in ("y ~ group + x", "y ~ 0 + group + x")
    )
    assert_allclose([cell_means.statistic, cell_means.df], [with_intercept.statistic, 3])
    fit = jb.fit("y ~ 0 + x", survey)
    assert_allclose(fit.model_test().statistic, 2 * (fit.loglik + 300 * np.log(2)))


def test_link_test_degrees_of_freedom_for_rare_events_and_saturated_models(survey):
    rare = jb.fit("y ~ x", survey, freq_weights=np.where(survey.y, 1, 200))
    assert rare.predict().max() < 0.5
    assert rare.link_test().df == 1
    with pytest.raises(jb.InputError, match="every link fits alike"):
        jb.fit("y ~ group", survey).link_test()


@pytest.mark.parametrize("link", ["loglog", "cauchit", jb.Link.stukel(0.2, -0.1)], ids=str)
def test_profile_limits_attain_the_critical_likelihood_ratio(survey, link):
    fit = jb.fit("y ~ x + shift", survey, link=link, freq_weights="w")
    table = fit.tidy(0.9, "profile")
    for limit in table.loc[1, ["conf_low", "conf_high"]]:
        restricted = jb.fit(
            "y ~ shift", survey, link=link, freq_weights="w", offset=limit * survey.x
        )
        assert_allclose(2 * (fit.loglik - restricted.loglik), chi2.ppf(0.9, 1), rtol=1e-6)
    assert fit.tidy(0.9, "profile", terms="x").equals(table[1:2].reset_index(drop=True))
    odds = fit.tidy(0.9, "profile", exponentiate=True)
    assert_allclose(odds.conf_high, np.exp(table.conf_high))


def test_intercept_only_profile_matches_the_binomial_interval():
    low, high = jb.fit("k ~ 1", {"k": [3]}, trials=10).tidy(interval="profile").iloc[0, -2:]
    p = 1 / (1 + np.exp(-np.array([low, high], float)))
    assert_allclose(2 * (3 * np.log(0.3 / p) + 7 * np.log(0.7 / (1 - p))), chi2.ppf(0.95, 1))
