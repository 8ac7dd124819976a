"""Absorbed effects agree with fixest, alpaca and the fit with a dummy for each level."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from jaxbin.config import override_config
from tests.support.assertions import call_without_warnings
from tests.support.panels import assert_same_slopes, drop_constant_groups, load_answers, make_panel
from tests.support.reference_values import GROUPED

ANSWERS_FORMULA = "y ~ angry + male + shout | id + item"
FORMULA, DUMMY_FORMULA = "y ~ x + d | id + year", "y ~ C(id) + C(year) + x + d"
ITERATIVE = {"dense_effect_operations_per_row": 0, "group_chunk_rows": 50}


@pytest.fixture(scope="module")
def answers():
    return load_answers()


@pytest.fixture(scope="module")
def panel():
    return drop_constant_groups(make_panel())


@pytest.fixture(params=[{}, ITERATIVE], ids=["dense", "iterative"])
def _each_solver(request):
    with override_config(**request.param):
        yield


def fit_without_warnings(*args, **options):
    return call_without_warnings(jb.fit, *args, **options)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_estimates_match_fixest(answers, link):
    fit = jb.fit(ANSWERS_FORMULA, answers, link=link, information="expected")
    expected = GROUPED["fixest"][link]
    assert_allclose(fit.coef, expected["estimate"], rtol=1e-5)
    assert_allclose(fit.se, expected["model"], rtol=1e-6)
    assert_allclose(fit.with_vcov("HC1", cluster="id").se, expected["clustered"], rtol=1e-6)
    assert_allclose([fit.nobs, fit.loglik], [expected["nobs"], expected["loglik"]])
    effects, actual = pd.Series(expected["item_effects"]).sort_index(), fit.fixed_effects["item"]
    assert_allclose(actual, effects - effects.iloc[0], atol=1e-5)


def test_linear_model_matches_fixest(answers):
    fit, expected = jb.fit_lpm(ANSWERS_FORMULA, answers), GROUPED["fixest"]["linear"]
    assert_allclose(fit.coef, expected["estimate"])
    assert_allclose(fit.se, expected["HC1"])
    assert_allclose(fit.with_vcov("model").se, expected["model"])
    assert_allclose(fit.with_vcov(cluster="id").se, expected["clustered"])
    assert_allclose(fit.r_squared, expected["r_squared"])
    assert "R-squared" in fit.summary()


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_analytical_correction_matches_alpaca(answers, link):
    options, expected = {"link": link, "information": "expected"}, GROUPED["alpaca"][link]
    data = drop_constant_groups(answers)
    fit = jb.fit(ANSWERS_FORMULA, data, bias_correction="analytical", **options)
    assert_allclose(fit.coef, expected["estimate"], rtol=1e-5)
    assert_allclose(fit.se, expected["std_error"], rtol=1e-5)
    assert_allclose(fit.effects().estimate, expected["effects"], rtol=1e-4)
    summary = jb.fit(ANSWERS_FORMULA, answers, **options).summary()
    assert "Corrected" in summary
    line = next(line for line in summary.splitlines() if line.startswith("shout"))
    assert_allclose(float(line.split()[2]), expected["estimate"][2], rtol=1e-3)


def test_jackknife_combines_half_panels(answers):
    def fit_coef(data):
        return jb.fit(ANSWERS_FORMULA, data).coef

    data = answers.assign(item=answers.groupby("id").cumcount() * 5 % 24)
    halves = [data.item < 12, data.id <= 158]
    mean = sum(fit_coef(data[mask]) + fit_coef(data[~mask]) for mask in halves) / 2
    actual = jb.fit(ANSWERS_FORMULA, data, bias_correction="jackknife")
    assert_allclose(actual.coef, 3 * fit_coef(data) - mean, rtol=1e-6)


@pytest.mark.usefixtures("_each_solver")
@pytest.mark.parametrize("factors", [["id"], ["year", "id"], ["id", "year", "firm"]])
@pytest.mark.parametrize("link", ["logit", "probit", "loglog"])
def test_fit_equals_the_dummy_variable_fit(panel, factors, link):
    options = {"link": link, "offset": "shift", "freq_weights": "copies"}
    fit = jb.fit(f"y ~ x + d | {' + '.join(factors)}", panel, **options)
    dummies = jb.fit(f"y ~ x + d + C({') + C('.join(factors)})", panel, **options)
    assert_same_slopes(fit, dummies)
    assert_allclose([fit.loglik, fit.aic, fit.bic], [dummies.loglik, dummies.aic, dummies.bic])
    assert_allclose(fit.predict(), dummies.predict(), atol=1e-7)
    shuffled = panel.assign(id=panel.id.to_numpy()[::-1])
    assert_allclose(fit.predict(shuffled), dummies.predict(shuffled), atol=1e-7)


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("y", {"vcov": "robust", "link": "probit"}),
        ("y", {"vcov": "HC1"}),
        ("y", {"cluster": "id"}),
        ("y", {"cluster": "firm", "vcov": "HC1"}),
        ("y", {"sampling_weights": "copies"}),
        ("count", {"trials": 4, "dispersion": "pearson"}),
        ("count", {"trials": 4, "link": "cauchit"}),
        ("I((count + 5) / 20)", {"link": "log"}),
        ("I((count + 5) / 20)", {"link": "identity"}),
    ],
)
def test_options_have_the_meaning_of_the_dummy_variable_fit(panel, outcome, options):
    fit, dummies = (jb.fit(outcome + f[1:], panel, **options) for f in (FORMULA, DUMMY_FORMULA))
    assert_same_slopes(fit, dummies)


@pytest.mark.parametrize("options", [{}, {"vcov": "robust"}, {"cluster": "firm", "link": "probit"}])
def test_margins_equal_those_of_the_dummy_variable_fit(panel, options):
    fit, dummies = (jb.fit(f, panel, **options) for f in (FORMULA, DUMMY_FORMULA))
    for compute in (
        lambda fit: fit.effects(["x", "d"], by="region"),
        lambda fit: fit.effects("d", comparison="ratio"),
        lambda fit: fit.change("x", 2),
        lambda fit: fit.average_predictions({"x": [0, 1, 2]}, hypothesis="sequential"),
        lambda fit: fit.average_predictions(),
    ):
        pd.testing.assert_frame_equal(compute(fit), compute(dummies), rtol=1e-5, atol=1e-7)


def test_likelihood_tests_equal_those_of_the_dummy_variable_fit(panel):
    fit, dummies = jb.fit(FORMULA, panel), jb.fit(DUMMY_FORMULA, panel)
    assert_allclose(fit.term_tests().statistic, dummies.term_tests().statistic[-2:], rtol=1e-6)
    assert_allclose(fit.model_test().statistic, dummies.joint_test(["x", "d"]).statistic, rtol=1e-6)
    smaller = jb.fit("y ~ x | year + id", panel)
    assert_allclose(jb.lr_test(smaller, fit).statistic, fit.joint_test("d").statistic)
    tables = (f.tidy(interval="profile", terms="x") for f in (fit, dummies))
    pd.testing.assert_frame_equal(*tables, rtol=1e-5)


def test_constant_and_singleton_groups_are_dropped_and_have_no_effect():
    data = make_panel(sd=2.0)
    data = pd.concat([data, data[:3].assign(id=[100, 101, 102])], ignore_index=True)
    data.loc[5, "x"] = np.nan
    kept, complete = drop_constant_groups(data.dropna()), data.dropna()
    fit, expected = jb.fit(FORMULA, data), jb.fit(FORMULA, kept)
    assert_same_slopes(fit, expected)
    assert (fit.status, fit.nobs) == ("converged", len(kept))
    assert f"({len(complete) - len(kept)} rows) dropped for a constant" in " ".join(
        fit.summary().split()
    )
    assert_allclose(fit.effects().estimate, expected.effects().estimate * len(kept) / len(complete))
    dropped = complete.drop(kept.index)
    assert_allclose(fit.predict()[dropped.index], dropped.y)
    assert_allclose(fit.fixed_effects["id"][dropped.id], (dropped.y - 0.5) * np.inf)
    assert np.isnan([fit.predict()[5], *fit.predict(kept[:1].assign(id=-1))]).all()


@pytest.mark.usefixtures("_each_solver")
def test_absorbed_terms_are_nan(panel):
    data = panel.assign(age=panel.year - 1950.3 - panel.id % 7, female=panel.id % 2)
    fit = jb.fit("y ~ female + x + age + d + I(x + female) | id + year", data)
    expected = jb.fit(FORMULA, panel)
    assert fit.coef.isna().tolist() == [True, False, True, False, True]
    assert_same_slopes(expected, fit)
    assert_same_slopes(expected.with_vcov(cluster="id"), fit.with_vcov(cluster="id"))
    assert_allclose(fit.predict(data), expected.predict(), atol=1e-8)
    effects = fit.effects(["female", "age", "d"]).estimate
    assert_allclose(effects, [np.nan, np.nan, expected.effects("d").estimate[0]])
    assert "Absorbed (a linear" in fit.summary()


def test_ill_conditioned_columns_keep_their_accuracy(panel):
    fit = jb.fit("y ~ I(x + 3000) + I((x + 3000)**2) + d | id", panel)
    expected = jb.fit("y ~ x + I(x**2) + d | id", panel)
    assert_allclose(fit.coef[1:], expected.coef[1:], rtol=1e-6)
    assert_allclose(fit.se[1:], expected.se[1:], rtol=1e-6)


@pytest.mark.usefixtures("_each_solver")
def test_disconnected_factors(panel):
    data = panel.assign(year=panel.year + 100 * (panel.id % 2))
    fit, dummies = jb.fit(FORMULA, data), jb.fit(DUMMY_FORMULA, data)
    assert_same_slopes(fit, dummies)
    assert fit.df_resid == dummies.df_resid
    assert fit.fixed_effects["year"][[2000, 2100]].tolist() == [0, 0]
    assert fit.predict(data.assign(year=2000)).isna().equals(data.id % 2 == 1)


@pytest.mark.usefixtures("_each_solver")
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_separation_within_groups_gives_the_limit(panel, link):
    data = panel.assign(z=(panel.y * (panel.index % 9 == 0)) + panel.id % 3)
    with pytest.warns(jb.SeparationWarning, match=r"z \(\+inf\)"):
        fit = jb.fit("y ~ x + z + d | id + year", data, link=link)
    dummies = fit_without_warnings(f"{DUMMY_FORMULA} + z", data, link=link)
    assert fit.status == "separated"
    assert_same_slopes(fit, dummies)
    assert_allclose(fit.predict(), dummies.predict(), atol=1e-7)
    assert "Separation" in fit.summary()


@pytest.mark.parametrize("seed", range(40))
def test_tiny_panels_have_the_limits_of_the_dummy_variable_fit(seed):
    data = make_panel(6 + seed % 3, 3 + seed % 2, seed, sd=0.3)
    for group in ["id", "year"] * 3:
        data = drop_constant_groups(data, group)
    formula, dummy_formula = (
        ("y ~ x + d | id", "y ~ C(id) + x + d") if seed % 3 else (FORMULA, DUMMY_FORMULA)
    )
    fit, dummies = fit_without_warnings(formula, data), fit_without_warnings(dummy_formula, data)
    assert_same_slopes(fit, dummies, rtol=1e-5)
    assert_allclose(fit.loglik, dummies.loglik, atol=1e-8)


def test_rows_that_two_large_factors_separate():
    data = make_panel(150, 4, seed=1)
    data = data.assign(firm=np.random.default_rng(0).integers(70, size=len(data)))
    data = data.assign(firm=data.firm.where(data.index % 4 == 0, data.id % 70))
    fit = jb.fit("y ~ x + d | id + firm", data)
    dummies = fit_without_warnings("y ~ C(id) + C(firm) + x + d", data)
    assert "The effects together predict" in fit.summary()
    assert_same_slopes(fit, dummies)
    assert_allclose(fit.predict(), dummies.predict(), atol=1e-7)


def test_implausible_correction_is_withheld():
    data = make_panel(500)
    data["y"] = 5 * data.x + np.random.default_rng(0).logistic(size=len(data)) > 0
    assert "too small to correct" in jb.fit("y ~ x | id", data).summary()
    with pytest.raises(jb.ConvergenceError, match="fit_conditional"):
        jb.fit("y ~ x | id", data, bias_correction="analytical")


def test_jackknife_counts_frequency_weights_as_rows(panel):
    options = {"bias_correction": "jackknife"}
    repeated = jb.fit("y ~ x | id", panel.loc[panel.index.repeat(panel.copies)], **options)
    assert_same_slopes(jb.fit("y ~ x | id", panel, freq_weights="copies", **options), repeated)


def test_new_rows_are_scored_against_a_plain_null_model():
    data = make_panel(sd=2.0)
    fit, null = jb.fit(FORMULA, data), jb.fit("y ~ 1", data)
    assert_allclose(fit.goodness(data)["mcfadden"], 1 - fit.loglik / null.loglik)
    assert "offset" not in str(fit.roc())
    with pytest.raises(jb.InputError, match="same type"):
        fit.predict(data.astype({"id": str}))


def test_one_huge_group_and_many_small_ones():
    data = make_panel(3000, 3)
    data = drop_constant_groups(data.assign(id=data.id.where(data.id < 30, -1)))
    with override_config(group_chunk_rows=100):
        assert_same_slopes(jb.fit(FORMULA, data), jb.fit(DUMMY_FORMULA, data))


def test_start_from_a_subsample_gives_the_same_fit():
    data = make_panel(400)
    expected = jb.fit(FORMULA, data)
    with override_config(group_chunk_rows=100):
        fit = jb.fit(FORMULA, data)
    assert_same_slopes(fit, expected)
    assert fit._model.solution.log[0, 0] != pytest.approx(expected._model.solution.log[0, 0])


def test_labels_may_be_text_or_combinations(panel):
    expected = jb.fit("y ~ x | cell", panel.assign(cell=panel.region * 10 + panel.d))
    data = panel.assign(**{"the region": "r" + panel.region.astype(str)})
    for formula in ("y ~ x | `the region`:d", "y ~ x | C(region)^d"):
        fit = pickle.loads(pickle.dumps(jb.fit(formula, data)))
        assert_same_slopes(fit, expected)
        assert_allclose(fit.predict(data), expected.predict(), atol=1e-9)
