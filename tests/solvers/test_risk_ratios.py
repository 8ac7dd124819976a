"""The log and identity links, with maxima on the boundary, and modified Poisson regression."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import jaxbin as jb
from tests.support.reference_values import RISK_RATIOS, load_births

FORMULA = "low ~ C(race) + lwt + smoke + ht + ui + ptl"
TABLE = {"y": [10, 30, 20], "n": [50, 60, 20], "group": ["a", "b", "c"]}


@pytest.fixture(scope="module")
def births():
    data = load_births()
    return data.assign(site=data.ward.clip(upper=8))


def assert_is_constrained_maximum(fit, X, y, link, weights=1.0):
    """Check the Karush-Kuhn-Tucker conditions, which suffice for a concave likelihood."""
    p = fit.predict().to_numpy()
    assert ((p >= 0) & (p <= 1)).all()
    slope = p if link == "log" else 1.0
    X = np.c_[np.ones(len(X)), X]
    score = X.T @ (weights * slope * np.where(y, 1, -1) / np.where(y, p, 1 - p))
    normals = np.c_[X[p > 1 - 1e-9].T, -X[(p < 1e-9) & (link == "identity")].T, 0 * score]
    assert nnls(normals, score)[1] < 1e-6 * len(X)
    assert_allclose(fit.loglik, np.sum(weights * np.log(np.where(y, p, 1 - p))), atol=1e-8)


@pytest.mark.parametrize("link", ["log", "identity"])
def test_interior_maximum_matches_glm(births, link):
    options = {"link": link, "offset": births["shift"] / 10, "information": "expected"}
    fit, expected = jb.fit("low ~ smoke + ui", births, **options), RISK_RATIOS[link]
    assert_allclose(fit.coef, expected["estimate"], rtol=1e-6)
    assert_allclose(fit.se, expected["std_error"], rtol=1e-6)
    assert_allclose(fit.loglik, expected["loglik"])


def test_log_binomial_converges_where_glm_finds_no_start(births):
    assert "no valid set of coefficients" in RISK_RATIOS["glm_error"]
    fit = jb.fit(FORMULA, births, link="log")
    X = np.c_[births.race == 2, births.race == 3, births[["lwt", "smoke", "ht", "ui", "ptl"]]]
    assert_is_constrained_maximum(fit, X.astype(float), births.low.to_numpy(), "log")
    assert fit.status == "converged"
    assert fit.se.isna().all()
    assert "on the boundary" in str(fit.summary())
    assert (fit.term_tests().statistic > 0).all()


@pytest.mark.parametrize("link", ["log", "identity"])
def test_random_problems_reach_the_constrained_maximum(link):
    rng, boundary_count = np.random.default_rng(0), 0
    for _ in range(40):
        X = rng.normal(size=(rng.choice([40, 200, 3000]), rng.integers(1, 5)))
        X = np.round(X) if rng.random() < 0.5 else X  # Ties make constraints degenerate.
        y = rng.logistic(size=len(X)) < X @ rng.normal(size=X.shape[1]) + rng.normal(0, 0.5)
        weights = rng.integers(1, 4, len(X))
        fit = jb.fit_arrays(X, y, link=link, freq_weights=weights)
        assert_is_constrained_maximum(fit, X, y, link, weights)
        boundary_count += fit.se.isna().any()
    assert boundary_count > 20


@pytest.mark.parametrize("link", ["log", "identity"])
def test_only_the_errors_that_the_boundary_affects_are_withheld(link):
    fit = jb.fit("y ~ group", TABLE, trials="n", link=link)
    first_two = {name: values[:2] for name, values in TABLE.items()}
    expected = jb.fit("y ~ group", first_two, trials="n", link=link)
    assert_allclose(fit.predict(), [0.2, 0.5, 1], rtol=1e-10)
    assert_allclose(fit.se, [*expected.se, np.nan])
    assert fit.effects().std_error.isna().tolist() == [False, True]
    assert fit.predictions().std_error.isna().tolist() == [False, False, True]
    without_intercept = jb.fit("y ~ 0 + group", TABLE, trials="n", link=link)
    assert_allclose(without_intercept.predict(), [0.2, 0.5, 1], rtol=1e-10)


def test_a_balanced_design_does_not_hide_the_effect_of_the_boundary():
    data = {"y": [2, 6, 9, 15, 20, 18], "g": [0, 0, 0, 1, 1, 1], "x": [-1, 0, 1, -1, 0, 1]}
    data["z"] = [0, 1, 0, 0, 1, 0]  # The row on the boundary is at the mean of x.
    fit = jb.fit("y ~ g + x + z", data, trials=20, link="identity")
    assert_allclose(fit.predict()[4], 1)
    assert fit.se.isna().all()


def test_boundary_combines_with_separation_and_aliasing():
    data = {"y": [10, 0, 20], "n": [50, 60, 20], "group": ["a", "b", "c"], "copy": [0, 0, 1]}
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit("y ~ group + copy", data, trials="n", link="log")
    assert_allclose(fit.coef, [np.log(0.2), -np.inf, np.log(5), np.nan])


@pytest.mark.parametrize("vcov", ["model", "robust"])
def test_batch_members_on_the_boundary_equal_single_fits(vcov):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(12, 150, 2))
    y = rng.logistic(size=(12, 150)) < X[..., 0] * np.linspace(0, 2, 12)[:, None] - 1
    fits = jb.fit_many(X, y, link="log", vcov=vcov)
    singles = [jb.fit_arrays(*data, link="log", vcov=vcov) for data in zip(X, y, strict=True)]
    assert_allclose(fits.coef, [fit.coef for fit in singles], atol=1e-7)
    assert_allclose(fits.se, [fit.se for fit in singles], rtol=1e-5)
    assert 0 < np.isnan(fits.se[:, 0]).sum() < 12


def test_an_offset_with_no_valid_probabilities_gets_an_error():
    with pytest.raises(jb.ConvergenceError, match="no coefficients give every row"):
        jb.fit("y ~ 1", {"y": [0, 1, 1]}, link="identity", offset=[0, 2, 0])


def test_identity_intervals_of_predictions_stay_in_range():
    fit = jb.fit("y ~ x", {"y": [1, 49], "x": [0, 1]}, trials=50, link="identity")
    table = fit.predictions()
    assert (table.conf_low[0], table.conf_high[1]) == (0, 1)


def test_modified_poisson_matches_r(births):
    fit, expected = jb.fit_risk_ratio(FORMULA, births, vcov="HC0"), RISK_RATIOS["poisson"]
    assert_allclose(fit.coef, expected["estimate"], rtol=1e-7)
    errors = {
        "HC0": fit.se,
        "HC3": fit.with_vcov("HC3").se,
        "clustered": fit.with_vcov(cluster="site").se,
        "CR2": fit.with_vcov("CR2", cluster="site").se,
    }
    for name, values in errors.items():
        assert_allclose(values, expected[name], rtol=1e-6, err_msg=name)
    assert fit.n_outside == (fit.predict() > 1).sum() == expected["above_one"] > 0
    assert_allclose(fit.effects("smoke", comparison="ratio").estimate, np.exp(fit.coef["smoke"]))
    assert "risk ratios" in str(jb.table([fit], exponentiate=True))
    assert "Modified Poisson" in str(fit.summary())


def test_modified_poisson_jackknife_equals_a_loop(births):
    fit = jb.fit_risk_ratio("low ~ lwt + smoke", births, cluster="site", vcov="CR3")
    refits = [jb.fit_risk_ratio("low ~ lwt + smoke", births[births.site != g]) for g in range(9)]
    variances = sum((refit.coef - fit.coef) ** 2 for refit in refits) * 8 / 9
    assert_allclose(fit.se, np.sqrt(variances), rtol=1e-6)


def test_modified_poisson_diverges_only_for_a_level_with_no_events():
    data = {"y": [1, 0, 0, 1], "n": [10, 40, 60, 20], "group": ["a", "a", "b", "c"]}
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit_risk_ratio("y ~ group", data, freq_weights="n")
    assert_allclose(fit.coef, [np.log(0.2), -np.inf, np.log(5)])


def test_modified_poisson_intervals_cover_the_risk_ratio():
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        data = {"a": rng.integers(2, size=200), "x": rng.random(200)}
        data["y"] = rng.random(200) < 0.3 * 2 ** data["a"] * 1.5 ** data["x"]
        row = jb.fit_risk_ratio("y ~ a + x", data).tidy(exponentiate=True).iloc[1]
        covered.append(row.conf_low < 2 < row.conf_high)
    assert 0.93 <= np.mean(covered) <= 0.975


def test_modified_poisson_refuses_errors_that_would_be_wrong(births):
    with pytest.raises(jb.InputError, match="too large"):
        jb.fit_risk_ratio(FORMULA, births, vcov="model")
    with pytest.raises(jb.InputError, match="individual outcomes"):
        jb.fit_risk_ratio("y ~ group", TABLE, trials="n")


def test_effects_equal_the_coefficients_where_counterfactuals_leave_the_range(births):
    fit = jb.fit(FORMULA, births, link="log")
    assert_allclose(fit.effects("ht", comparison="ratio").estimate, np.exp(fit.coef["ht"]))
    fit = jb.fit(FORMULA, births, link="identity")
    assert_allclose(fit.effects(["lwt", "smoke", "ht"]).estimate, fit.coef[["lwt", "smoke", "ht"]])
    assert fit.predict(births.assign(lwt=5000)).isna().all()
    for model in (jb.fit_risk_ratio("low ~ lwt", births), jb.fit("low ~ lwt", births, link="log")):
        row = model.average_predictions(at={"lwt": -50}).iloc[0]
        assert row.conf_low < row.estimate < row.conf_high
        assert row.estimate > 1


def test_methods_that_need_an_interior_maximum_say_so(births):
    fit = jb.fit(FORMULA, births, link="log", cluster="site")
    with pytest.raises(jb.InputError, match="probability of 0 or 1"):
        fit.wild_bootstrap_test("smoke")
    with pytest.raises(jb.InputError, match="probability of 0 or 1"):
        fit.with_vcov("CR2", cluster="site")
    with pytest.raises(jb.ConvergenceError, match="Omit the penalty"):
        jb.fit(FORMULA, births, link="log", ridge=0.1)
