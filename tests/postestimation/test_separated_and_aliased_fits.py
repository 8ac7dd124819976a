"""Statistics of separated and aliased fits are their limits where those exist, otherwise NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

import jaxbin as jb
from tests.support.assertions import ESTIMATE_COLUMNS, call_without_warnings
from tests.support.generators import remove_events


def make_separated_data(survey, level):
    """Return the data with no event at `level`, and its rows of the other levels."""
    data = remove_events(survey, level)
    return data, data[data.group != level]


@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_separated_level_does_not_affect_other_statistics(survey, level, link):
    data, other_rows = make_separated_data(survey, level)
    fit, expected_fit = (
        call_without_warnings(jb.fit, "y ~ x + group", d, link=link, vcov="HC3")
        for d in (data, other_rows)
    )
    assert_allclose(fit.se["x"], expected_fit.se["x"], rtol=1e-6)
    share = len(other_rows) / len(data)
    assert_allclose(
        fit.effects("x")[ESTIMATE_COLUMNS],
        expected_fit.effects("x")[ESTIMATE_COLUMNS] * share,
        rtol=1e-6,
    )
    for actual, expected in (
        (fit.predictions(), expected_fit.predictions()),
        (fit.influence(), expected_fit.influence()),
    ):
        assert_allclose(actual.loc[other_rows.index].iloc[:, 0], expected.iloc[:, 0], rtol=1e-6)
        assert actual.drop(other_rows.index).iloc[:, 1:].isna().all(axis=None)
    assert (fit.predictions().drop(other_rows.index).estimate == 0).all()
    assert (fit.residuals().drop(other_rows.index) == 0).all()
    for kind in ("wald", "lr", "score"):
        assert_allclose(
            fit.joint_test("x", kind).statistic,
            expected_fit.joint_test("x", kind).statistic,
            rtol=1e-6,
        )
    assert_allclose(fit.link_test().statistic, expected_fit.link_test().statistic, rtol=1e-5)
    assert_allclose(fit.goodness().pearson_chi2, expected_fit.goodness().pearson_chi2)

    contrasts = fit.effects("group")
    means = [fit.predict(data.assign(group=group)).mean() for group in "abc"]
    assert_allclose(contrasts.estimate, np.subtract(means[1:], means[0]))
    assert contrasts.std_error.isna().tolist() == [level == "a", True]
    assert np.isnan(fit.joint_test("group", "wald").statistic)
    reduced = jb.fit("y ~ x", data, link=link)
    assert_allclose(fit.joint_test("group", "lr").statistic, 2 * (fit.loglik - reduced.loglik))
    assert np.isfinite(fit.joint_test("group", "score").statistic)


def test_contrast_of_two_diverging_coefficients_can_be_finite(survey):
    data, other_rows = make_separated_data(survey, "a")
    fit = call_without_warnings(jb.fit, "y ~ x + group", data)
    expected_fit = jb.fit("y ~ x + group", other_rows)
    assert_allclose(
        fit.wald_test("group[T.c] = group[T.b]").table,
        expected_fit.wald_test("group[T.c]").table,
        rtol=1e-6,
    )
    assert "not determined" in repr(fit.wald_test("group[T.b] = 0"))
    assert np.isnan(fit.dose(0.5, "x").estimate.item())
    assert np.isfinite(fit.dose(0.5, "x", at={"group": "b"}).std_error.item())


def test_profile_intervals_are_one_sided(survey):
    data, other_rows = make_separated_data(survey, "c")
    fit = call_without_warnings(jb.fit, "y ~ x + group", data)
    table = fit.tidy(interval="profile")
    assert_allclose(
        table.iloc[:3, -2:],
        jb.fit("y ~ x + group", other_rows).tidy(interval="profile").iloc[:, -2:],
        rtol=1e-6,
    )
    assert table.conf_low[3] == -np.inf
    restricted = jb.fit(
        "y ~ x + I(group == 'b')", data, offset=table.conf_high[3] * (data.group == "c")
    )
    assert_allclose(2 * (fit.loglik - restricted.loglik), chi2.ppf(0.95, 1), rtol=1e-6)


def test_statistics_under_complete_separation():
    x = np.array([-3.0, -2, -1, 1, 2, 4]) * 1000
    fit = call_without_warnings(jb.fit_arrays, x, x > 0)
    table = fit.tidy(interval="profile")
    assert table.iloc[0, -2:].tolist() == [-np.inf, np.inf]
    restricted = jb.fit_arrays(np.empty((6, 0)), x > 0, offset=table.conf_low[1] * x)
    assert_allclose(-2 * restricted.loglik, chi2.ppf(0.95, 1), rtol=1e-6)
    assert fit.effects().std_error.isna().all()
    assert (fit.roc().auc, fit.goodness().mcfadden, fit.classification().accuracy) == (1, 1, 1)
    assert np.isnan(fit.dose().estimate.item())
    assert np.isnan(fit.change("x0", 1500).estimate.item())  # Moves a row between the classes.
    assert fit.with_vcov("robust").se.isna().all()
    with pytest.raises(jb.InputError, match="infinite under separation"):
        fit.standardized()


def test_dispersion_is_nan_under_complete_separation():
    x = np.array([-3.0, -2, -1, 1, 2, 4])
    fit = call_without_warnings(jb.fit_arrays, x, x > 0, dispersion="pearson")
    assert np.isnan([fit.dispersion, fit.model_test().p_value]).all()
    assert fit.tidy(interval="profile").conf_low.isna().all()


def test_slope_at_an_infinite_predictor_has_nan_error(survey):
    fit = call_without_warnings(jb.fit, "y ~ x + group", make_separated_data(survey, "c")[0])
    assert_allclose(fit.effects("x", at="mean")[ESTIMATE_COLUMNS], [[0, np.nan]])
    assert fit.average_predictions(by="group").std_error.isna().tolist() == [False, False, True]


def test_effects_of_aliased_variables_are_nan(survey):
    fit = jb.fit("y ~ x + age + I(2 * x) + twice", survey.assign(twice=2 * survey.age), vcov="HC2")
    full_rank = jb.fit("y ~ x + age", survey, vcov="HC2")
    assert_allclose(fit.se.dropna(), full_rank.se)
    assert_allclose(
        fit.effects("x")[ESTIMATE_COLUMNS], full_rank.effects("x")[ESTIMATE_COLUMNS], rtol=1e-6
    )
    assert fit.effects(["age", "twice"])[ESTIMATE_COLUMNS].isna().all(axis=None)
    assert np.isnan(fit.wald_test("twice = 0").statistic)
    assert_allclose(
        fit.tidy(interval="profile").dropna().iloc[:, -2:],
        full_rank.tidy(interval="profile").iloc[:, -2:],
    )
    for kind in ("wald", "lr", "score"):
        assert fit.term_tests(kind).df.tolist() == [0, 0, 0, 0]
        joint = fit.joint_test(["age", "twice"], kind)
        assert_allclose(
            [joint.statistic, joint.df], [full_rank.joint_test("age", kind).statistic, 1], rtol=1e-6
        )
        assert_allclose(fit.model_test(kind).p_value, full_rank.model_test(kind).p_value, rtol=1e-5)


def test_empty_cell_removes_its_contrast_and_one_degree_of_freedom(survey):
    data = survey[(survey.group != "c") | (survey.w != 3)]
    fit = jb.fit("y ~ group * C(w)", data)
    assert fit.effects().estimate.isna().tolist() == [False, True, False, True]
    assert fit.effects("group", at={"w": 1}).estimate.notna().all()
    test = fit.term_tests().iloc[2]
    assert_allclose(
        [test.statistic, test.df], [2 * (fit.loglik - jb.fit("y ~ group + C(w)", data).loglik), 3]
    )
