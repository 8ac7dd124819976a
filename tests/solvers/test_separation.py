"""Detection of separation, and the limits of the estimates under it."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from jaxbin.solvers import recovery
from jaxbin.solvers.separation.cone import Cone
from tests.support import oracle
from tests.support.generators import remove_events, simulate_arrays


def assert_separated(fit_function, *args, **options):
    """Assert that `fit_function` reports separation with one warning, and return its fit."""
    with pytest.warns(jb.SeparationWarning) as recorded_warnings:
        result = fit_function(*args, **options)
    assert len(recorded_warnings) == 1
    assert result.status == "separated"
    return result


@pytest.mark.parametrize("link", oracle.LINKS)
def test_separation_by_a_combination_of_columns(link, driver):
    y, *columns = np.array(
        [[int(digit) for digit in row] for row in ["000", "000", "010", "110", "001", "101"]]
    ).T
    fit = assert_separated(jb.fit_arrays, np.transpose(columns), y, link=link)
    assert fit.loglik == pytest.approx(-2.7725887)
    assert_array_equal(fit.coef, [-inf, inf, inf])
    assert fit.se.isna().all()
    assert_allclose(fit.predict(), [0, 0, 0.5, 0.5, 0.5, 0.5])


@pytest.mark.parametrize("link", oracle.LINKS)
def test_level_without_events_diverges(link, survey, driver):
    survey.loc[survey.group == "c", "y"] = 0
    fit = assert_separated(jb.fit, "y ~ group + x", survey, link=link)
    expected_fit = jb.fit("y ~ group + x", survey[survey.group != "c"], link=link)
    assert fit.coef["group[T.c]"] == -inf
    assert_allclose(fit.coef[expected_fit.coef.index], expected_fit.coef, rtol=1e-8)
    assert_allclose(fit.se, expected_fit.se.reindex(fit.terms), rtol=1e-6)
    assert fit.loglik == pytest.approx(expected_fit.loglik)


@pytest.mark.parametrize("link", oracle.LINKS)
def test_baseline_without_events_diverges(link, survey, driver):
    survey.loc[survey.group == "a", "y"] = 0
    fit = assert_separated(jb.fit, "y ~ group + x", survey, link=link)
    expected_fit = jb.fit("y ~ group + x", survey[survey.group != "a"], link=link)
    assert_allclose(fit.coef, [-inf, inf, inf, expected_fit.coef["x"]], rtol=1e-8)
    assert_allclose(fit.se, [nan, nan, nan, expected_fit.se["x"]], rtol=1e-6)
    expected = expected_fit.predict().reindex(survey.index, fill_value=0)
    assert_allclose(fit.predict(), expected, rtol=1e-8)
    assert_allclose(fit.predict(survey), expected, rtol=1e-8)


def test_predictions_within_the_separation_margin_are_nan():
    fit = assert_separated(jb.fit_arrays, [-3, -1, 2, 4], [0, 0, 1, 1])
    assert_array_equal(fit.coef, [nan, inf])
    assert fit.loglik == fit.deviance == 0
    assert_array_equal(fit.predict([-9, -1, 0.5, 2, 9]), [0, 0, nan, 1, 1])
    assert "undetermined" in fit.summary()


def test_warning_names_the_terms_and_the_calling_file(survey):
    with pytest.warns(
        jb.SeparationWarning, match=r"group\[T.c\] \(\+inf\).*firth=True"
    ) as recorded_warnings:
        jb.fit("y ~ group + x", survey.assign(y=survey.y | (survey.group == "c")))
    assert recorded_warnings[0].filename == __file__


def test_zero_weight_row_does_not_prevent_separation():
    fit = assert_separated(
        jb.fit_arrays, [1, 2, 3, 4, 5], [0, 0, 1, 1, 0], freq_weights=[1, 1, 1, 1, 0]
    )
    assert_array_equal(fit.coef, [-inf, inf])
    assert_array_equal(fit.predict(), [0, 0, 1, 1, 1])


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize(("gap", "status"), [(1e-7, "separated"), (-1e-7, "converged")])
@pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
def test_tiny_margin_determines_the_status(gap, status, link):
    x = np.r_[np.linspace(-1, 0, 20), np.linspace(gap, 1, 20)] + 3
    assert jb.fit_arrays(x, np.arange(40) >= 20, link=link).status == status


def test_separation_with_aliasing_and_ill_conditioning(survey):
    data = remove_events(survey, "a").assign(year=1950 + survey.age, copy=survey.x)
    formula = "y ~ group + x + copy + year + I(year ** 2)"
    fit = assert_separated(jb.fit, formula, data)
    expected_fit = jb.fit(formula, data[data.group != "a"])
    assert_allclose(fit.coef, [-inf, inf, inf, *expected_fit.coef.iloc[2:]], rtol=1e-7)
    assert_allclose(
        fit.predict(data), expected_fit.predict().reindex(data.index, fill_value=0), rtol=1e-7
    )


def test_few_separated_rows_are_detected_in_large_data():
    X, y = simulate_arrays(100_000, 4)
    X[:, 3], y[500:512] = np.arange(len(X)) // 12 == 42, False
    y[X[:, 3] == 1] = False
    fit, other_rows = assert_separated(jb.fit_arrays, X, y), X[:, 3] == 0
    assert_allclose(
        fit.coef, [*jb.fit_arrays(X[other_rows, :3], y[other_rows]).coef, -inf], rtol=1e-8
    )


def test_complete_separation_is_detected_in_large_data():
    X, _ = simulate_arrays(50_000, 3)
    y = X @ [1, -2, 0] > 1
    fit = assert_separated(jb.fit_arrays, X, y)
    assert_array_equal(fit.coef, [-inf, inf, -inf, nan])
    assert_array_equal(fit.predict(X[:300]), y[:300])


def test_linear_program_finds_strict_rows_despite_a_poor_hint():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((3000, 3))
    rows[:, 0] = np.abs(rows[:, 0]) * (np.arange(3000) % 7 == 0)
    assert_array_equal(Cone.from_rows(rows, np.ones(3)).find_strict_rows(), rows[:, 0] > 0)


def test_regular_data_skip_the_separation_check(monkeypatch, survey, driver):
    for module, name in (
        (scipy.optimize, "linprog"),
        (recovery, "compute_column_space"),
        (recovery, "restart_solver"),
    ):
        monkeypatch.delattr(module, name)
    assert jb.fit("y ~ x + age * group", pd.concat([survey] * 3)).status == "converged"


def find_signs_by_linear_programming(X, y):
    """Return each coefficient's limit under complete separation, from its range over the cone."""
    margins = X * (2.0 * y - 1)[:, None]

    def can_have_sign(j, sign):
        cost = -sign * np.eye(X.shape[1])[j]
        return scipy.optimize.linprog(cost, -margins, np.zeros(len(X)), bounds=(-1, 1)).fun < -1e-9

    has_sign = np.array([[can_have_sign(j, s) for j in range(X.shape[1])] for s in (1, -1)])
    return np.select([~has_sign[1], ~has_sign[0]], [inf, -inf], nan)


@pytest.mark.parametrize("is_binary", [False, True], ids=["continuous", "binary"])
def test_signs_in_many_dimensions_agree_with_linear_programming(is_binary):
    rng = np.random.default_rng(5)
    X = rng.standard_normal((3, 90, 16))
    X = 1.0 * (X > 0) if is_binary else X
    X[..., 0] = 1
    y = (X - X.mean(axis=(0, 1))) @ np.linspace(-2, 2, 16) ** 3 > 0
    expected = np.array(list(map(find_signs_by_linear_programming, X, y, strict=True)))
    assert np.isinf(expected).any()
    assert np.isnan(expected).any()
    assert_array_equal(jb.fit_many(X, y).coef, expected)
    assert_array_equal(assert_separated(jb.fit_arrays, X[0], y[0]).coef, expected[0])
