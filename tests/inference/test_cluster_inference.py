"""Tests and intervals keep their nominal level with few clusters, rare terms and small strata."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import jaxbin as jb

T_CRITICAL = stats.t.ppf(0.975, 7)


@pytest.fixture
def clustered_data(dataset):
    return dataset.assign(site=dataset.site % 8)


@pytest.fixture
def rare_term_data(dataset):
    """The six rows of `rare` have no event, which is likely when events are this rare."""
    y = (dataset.index % 20 == 0).astype(int)
    return dataset.assign(y=y, rare=dataset.index.isin(range(1, 7)) * 1, site=dataset.index // 2)


def assert_uses_t(table):
    assert_allclose(table.p_value, 2 * stats.t.sf(table.statistic.abs(), 7))
    assert_allclose(table.conf_high - table.estimate, T_CRITICAL * table.std_error)


def test_clustered_fit_uses_t_and_f(clustered_data, convert):
    fit = jb.fit("y ~ x + region", convert(clustered_data), cluster="site")
    assert_uses_t(fit.tidy())
    assert_uses_t(fit.effects())
    test = fit.joint_test("region")
    assert (test.df, test.denominator_df) == (2, 7)
    assert_allclose(test.p_value, stats.f.sf(test.statistic / 2, 2, 7))
    assert_allclose(fit.term_tests().p_value.iloc[-1], test.p_value)
    linear = fit.predictions(clustered_data[:3], scale="link")
    assert_allclose(linear.conf_high - linear.estimate, T_CRITICAL * linear.std_error)


def test_other_clustered_models_use_t(clustered_data):
    assert_uses_t(jb.fit_lpm("y ~ x", clustered_data, cluster="site").tidy())
    assert_uses_t(jb.fit("y ~ x", clustered_data).with_vcov(cluster="site").tidy())
    assert_uses_t(jb.fit("y ~ x", clustered_data, cluster=["age", "site"]).tidy())
    assert_uses_t(jb.scan("y ~ x", clustered_data, ["age"], test="wald", cluster="site"))


def test_each_member_has_its_own_degrees_of_freedom(clustered_data):
    frame = clustered_data.assign(
        site=np.where(clustered_data.p, clustered_data.site % 4, clustered_data.site)
    )
    fits = jb.fit_by("y ~ x", frame, "p", cluster="site")
    table = fits.tidy()
    assert_allclose(table.p_value, 2 * stats.t.sf(table.statistic.abs(), [7, 7, 3, 3]))
    assert_allclose(fits.wald_test("x = 0").p_value, table.p_value[1::2])
    assert_allclose(fits[1].tidy().p_value, table.p_value[2:])


@pytest.mark.parametrize("df", [math.inf, 20])
def test_df_option_overrides_the_default(clustered_data, df):
    table = jb.fit("y ~ x", clustered_data, cluster="site", df=df).tidy()
    assert_allclose(table.p_value, 2 * stats.t.sf(table.statistic.abs(), df))


@pytest.mark.parametrize("df", [0, -1, math.nan, "7"])
def test_invalid_df_raises(clustered_data, df):
    with pytest.raises(jb.InputError, match="df"):
        jb.fit("y ~ x", clustered_data, cluster="site", df=df)


def test_interval_has_nominal_coverage_with_ten_clusters():
    rng, labels = np.random.default_rng(3), np.arange(400) // 40
    x = rng.normal(size=(4000, 400))
    y = rng.random(x.shape) < expit(x / 2)
    slopes = jb.fit_many(x[..., None], y, cluster=labels).tidy()[1::2]
    assert 0.935 < ((slopes.conf_low < 0.5) & (slopes.conf_high > 0.5)).mean() < 0.965
    assert (abs(slopes.estimate - 0.5) < stats.norm.ppf(0.975) * slopes.std_error).mean() < 0.93


def test_standard_error_is_nan_for_a_term_constant_within_clusters(dataset, convert):
    fit = jb.fit("y ~ region", convert(dataset), cluster="region")
    assert fit.tidy()[["std_error", "p_value", "conf_low"]].isna().all(axis=None)
    assert fit.effects().std_error.isna().all()
    assert "cluster" in str(fit.summary()).split("NaN")[-1]


def test_slope_has_a_standard_error_with_cluster_dummies(clustered_data):
    fit = jb.fit("y ~ x + C(site)", clustered_data, cluster="site")
    assert fit.se.notna().tolist() == [term == "x" for term in fit.terms]
    fits = jb.fit_by("y ~ x + C(site)", clustered_data.assign(group=0), "group", cluster="site")
    assert_allclose(fits.se[0], fit.se, rtol=1e-5)


@pytest.mark.parametrize("options", [{"vcov": "HC0"}, {"cluster": "site"}])
def test_robust_error_of_a_term_without_events_is_bounded_by_the_model_error(
    rare_term_data, options
):
    model = jb.fit("y ~ x + rare", rare_term_data, firth=True)
    robust = jb.fit("y ~ x + rare", rare_term_data, firth=True, **options)
    assert 0.999 * model.se["rare"] <= robust.se["rare"] < 1.1 * model.se["rare"]
    table = jb.scan("y ~ x", rare_term_data, ["rare"], test="wald", **options)
    assert_allclose(table.std_error[0], robust.se["rare"], rtol=1e-5)


def test_streamed_fit_bounds_the_robust_error(rare_term_data, convert):
    fits = (
        jb.fit("y ~ x + rare", data, firth=True, cluster="site")
        for data in (convert(rare_term_data), rare_term_data)
    )
    assert_allclose(*(fit.se for fit in fits), rtol=1e-5)


@pytest.mark.parametrize("stratum_size", [2, 4])
def test_stratified_cluster_bootstrap_matches_the_survey_variance(dataset, stratum_size):
    stratum_count = 100 // stratum_size
    frame = dataset.assign(unit=dataset.index % 100, stratum=dataset.index % stratum_count)
    fit = jb.fit("y ~ x", frame, cluster="unit")
    X, p = np.c_[np.ones(500), frame.x], fit.predict().to_numpy()
    influence = X * (frame.y.to_numpy() - p)[:, None] @ np.linalg.inv(X.T * p * (1 - p) @ X)
    totals = influence.reshape(5, stratum_size, stratum_count, 2).sum(axis=0)
    expected = np.sqrt(stratum_size * totals.var(axis=0, ddof=1).sum(axis=0))
    bootstrap = fit.bootstrap(2000, "cluster", cluster="unit", strata="stratum", seed=1)
    assert_allclose(bootstrap.se, expected, rtol=0.06)
    refit = jb.fit("y ~ x", frame, freq_weights=bootstrap.weights(3))
    assert_allclose(bootstrap.coef[3], refit.coef, rtol=1e-5)


def test_study_with_clusters_uses_t():
    def generate_clustered(key, n, coef):
        x = jax.random.normal(key, (n,))
        noise = jax.random.logistic(jax.random.fold_in(key, 1), (n,))
        return x, coef[0] + coef[1] * x > noise, {"cluster": np.arange(n) % 8}

    study = jb.study([0, 0.3], n=200, reps=500, generate=generate_clustered, seed=1)
    slopes = study.replicates.query("term == 'x0'")
    expected = (abs(slopes.estimate / slopes.std_error) > T_CRITICAL).mean()
    assert_allclose(study.summary().rejection.iloc[1], expected)


@pytest.mark.parametrize("options", [{}, {"firth": True}, {"cluster": ["age", "site"]}])
def test_single_cluster_term_has_nan_error_under_either_coding(clustered_data, convert, options):
    data, options = convert(clustered_data), {"cluster": "site"} | options
    treated, untreated, pair = (
        jb.fit(f"y ~ x + I(site {condition})", data, **options).se.isna().tolist()
        for condition in ("== 0", "> 0", "> 1")
    )
    assert (treated, untreated) == ([False, False, True], [True, False, True])
    assert not any(pair)


def test_scan_p_value_is_nan_for_a_single_cluster_candidate(clustered_data):
    candidates = np.column_stack(
        [clustered_data.site == 0, clustered_data.site > 0, clustered_data.site > 3]
    )
    table = jb.scan("y ~ x", clustered_data, candidates, cluster="site")
    assert table.p_value.isna().tolist() == [True, True, False]


def test_standard_errors_exist_with_more_terms_than_clusters(clustered_data):
    assert (
        jb.fit("y ~ poly(x, 4) + poly(age, 4) + region", clustered_data, cluster="site").se.min()
        > 0
    )


def test_noise_in_a_dosage_does_not_remove_the_bound(rare_term_data):
    noisy = rare_term_data.assign(rare=rare_term_data.rare + np.linspace(0, 0.01, 500))
    fits = (
        jb.fit("y ~ x + rare", data, firth=True, vcov="HC0") for data in (noisy, rare_term_data)
    )
    assert_allclose(*(fit.se["rare"] for fit in fits), rtol=0.05)


def test_cluster_bootstrap_reports_inestimable_terms(clustered_data):
    fit = jb.fit("y ~ x + I(site == 0)", clustered_data, cluster="site")
    table = fit.bootstrap(50, "bayesian", seed=1).interval("normal")
    assert table.std_error.isna().tolist() == [False, False, True]
    assert_allclose(table.conf_high - table.estimate, T_CRITICAL * table.std_error)
    with pytest.raises(jb.InputError, match="only one cluster in 2 of the strata"):
        fit.bootstrap(50, strata=clustered_data.site.clip(upper=2))


def test_clusters_that_tie_give_no_standard_error():
    x, successes = np.array([0, 1, 0, 1]), np.array([13, 11, 13, 7])
    fit = jb.fit_arrays(x, successes, trials=20, cluster=np.arange(4))
    assert np.isnan(fit.se).tolist() == [True, False]
    batch = jb.fit_many(x, [successes], trials=20, cluster=np.arange(4))
    assert_allclose(batch.se[0], fit.se)
