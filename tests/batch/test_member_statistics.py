"""Batch members have the same standard errors, effects and tests as single fits."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support.assertions import ESTIMATE_COLUMNS, assert_member_matches, call_without_warnings
from tests.support.generators import remove_events, simulate_batch

ROW_INDICES = np.arange(80)
OPTIONS = [
    {"vcov": "HC1"},
    {
        "vcov": "HC3",
        "link": "probit",
        "freq_weights": 1 + ROW_INDICES % 3,
        "offset": ROW_INDICES / 200,
    },
    {"information": "opg", "link": "probit"},
    {"information": "expected", "dispersion": "pearson", "link": "probit"},
    {"cluster": ROW_INDICES % 11},
    {"cluster": (ROW_INDICES % 11, ROW_INDICES // 6), "sampling_weights": ROW_INDICES % 4},
    {"firth": True, "vcov": "robust", "information": "observed", "link": "probit"},
    {"ridge": 2.0, "sampling_weights": 10 + ROW_INDICES},
]


def make_degenerate_batch():
    """Return a batch whose 0/1 column separates member 1 and is constant in member 2."""
    X, y = simulate_batch(5, 80, 3)
    X[..., 2] = X[..., 2] > 0.3
    y[1] &= X[1, :, 2] == 0
    X[2, :, 2] = 0
    return X, y


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_fit_many_members_match_single_fits(options):
    X, y = make_degenerate_batch()
    fits = jb.fit_many(X, y, **options)
    effects = fits.effects()
    for i in range(len(fits)):
        single = call_without_warnings(jb.fit_arrays, X[i], y[i], **options)
        assert_member_matches(fits, i, single)
        assert_allclose(fits[i].vcov, single.vcov, rtol=1e-5, atol=1e-12)
        assert_allclose(fits.vcov[i], single.vcov, rtol=1e-5, atol=1e-9)
        assert_allclose(
            effects[effects.member == i][ESTIMATE_COLUMNS],
            single.effects()[ESTIMATE_COLUMNS],
            rtol=1e-5,
            atol=1e-9,
        )
        for hypothesis in () if "ridge" in options else ("x0 = x1", "x0 = 0, x2 = 1"):
            assert_allclose(
                fits.wald_test(hypothesis).p_value[i],
                single.wald_test(hypothesis).p_value,
                rtol=1e-4,
            )


def test_fractional_outcomes_with_shared_design_and_invalid_member():
    X, y = simulate_batch(4, 80, 2)
    shares, clusters = (y + np.abs(np.sin(X[..., 0]))) / 2, np.tile(ROW_INDICES % 9, (4, 1))
    shares[1], shares[2, 5], clusters[3] = y[1], np.nan, 0
    fits = jb.fit_many(X[0], shares)
    assert fits.status.tolist() == ["converged", "converged", "invalid", "converged"]
    assert_member_matches(fits, 0, jb.fit_arrays(X[0], shares[0]))
    assert_member_matches(fits, 1, jb.fit_arrays(X[0], y[1], vcov="robust"))
    at_median = fits.effects("x1", at="median")
    assert_allclose(
        at_median[ESTIMATE_COLUMNS][:1],
        fits[0].effects("x1", at="median")[ESTIMATE_COLUMNS],
        rtol=1e-6,
    )
    assert at_median.estimate.isna().tolist() == [False, False, True, False]
    clustered = jb.fit_many(X[0], shares, cluster=clusters)
    assert np.isnan(clustered.se).all(axis=1).tolist() == [False, False, True, True]
    with pytest.raises(jb.InputError, match="trials="):
        jb.fit_many(X[0], shares, freq_weights=ROW_INDICES)


@pytest.mark.parametrize("at", [None, "mean", {"age": [30, 40]}])
@pytest.mark.parametrize(
    "options", [{"cluster": "school"}, {"sampling_weights": "w", "vcov": "model"}], ids=str
)
def test_fit_by_members_match_single_fits(survey, options, at):
    data = survey.assign(site=np.digitize(np.arange(300), [60, 130]), school=np.arange(300) % 13)
    data.loc[(data.site == 1) & (data.group == "a"), "y"] = 0
    formula = "y ~ x + log(age) + group"
    fits = jb.fit_by(formula, data, "site", **options)
    effects, tests = fits.effects(at=at), fits.wald_test("group[T.b] = group[T.c]")
    for site, rows in data.groupby("site"):
        single = call_without_warnings(jb.fit, formula, rows, **options)
        assert_member_matches(fits, site, single)
        for table in (effects[effects.site == site], fits[site].effects(at=at)):
            assert_allclose(
                table[ESTIMATE_COLUMNS],
                single.effects(at=at)[ESTIMATE_COLUMNS],
                rtol=1e-5,
                atol=1e-12,
            )
        assert_allclose(
            tests.statistic[site], single.wald_test("group[T.b] = group[T.c]").statistic, rtol=1e-5
        )


def test_wald_contrasts_handle_a_missing_or_separated_baseline(survey):
    other_levels, hypothesis = survey[survey.group != "a"], "x = 0, group[T.b] = group[T.c]"
    separated = remove_events(survey, "a")
    data = pd.concat(
        [other_levels.assign(site=0), separated.assign(site=1), other_levels[:1].assign(site=2)]
    )
    fits = jb.fit_by("y ~ x + group", data, "site", vcov="robust")
    single = (
        jb.fit("y ~ x + group", other_levels, vcov="robust").wald_test("x, group[T.c]").statistic
    )
    scale = (1 - 1 / 300) / (1 - 1 / len(other_levels))
    assert_allclose(
        fits.wald_test(hypothesis).statistic, [single, single * scale, np.nan], rtol=1e-6
    )
    assert fits[2].se.isna().all()


def test_profile_study_omits_aliased_terms():
    def draw_rare_dummy(key, n):
        return jax.random.bernoulli(key, 0.03, (n, 1)) * 1.0

    rows = jb.study(
        [0, 1], 20, 32, covariates=draw_rare_dummy, fits={"p": {"interval": "profile"}}, seed=1
    ).replicates[1::2]
    assert 0 < rows.estimate.isna().sum() < 32
    assert rows.lr_truth.isna().equals(rows.estimate.isna())


def test_ill_conditioned_shared_design_matches_single_fits():
    X, y = simulate_batch(3, 80, 2)
    years = 2000 + np.rint(3 * X[0, :, 0])
    for options in ({"vcov": "HC3"}, {"ridge": 1e-7, "vcov": "robust"}):
        fits = jb.fit_many(np.c_[years, years**2], y, **options)
        assert_allclose(
            fits.se[2], jb.fit_arrays(np.c_[years, years**2], y[2], **options).se, rtol=1e-5
        )


def test_only_the_intercept_diverges_under_ridge():
    X, y = simulate_batch(2, 80, 2)
    y[1] = True
    fits = jb.fit_many(X, y, ridge=1)
    assert fits.coef[1].tolist() == [np.inf, 0, 0]
    assert_allclose(fits.se[1], [np.nan, 1, 1])
    assert fits.status.tolist() == ["converged", "separated"]
    boot = fits[0].bootstrap(3, seed=1)
    assert_allclose(
        boot.coef[2],
        jb.fit_arrays(X[0], y[0], ridge=1, freq_weights=boot.weights(2)).coef,
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("test", "options"),
    [
        ("wald", {"cluster": "age"}),
        ("wald", {"sampling_weights": "w", "vcov": "HC2"}),
        ("lr", {"dispersion": "pearson"}),
    ],
)
def test_scan_matches_single_fits_under_covariance_options(survey, test, options):
    data = survey.assign(incomplete=survey["shift"].mask(survey.age > 70))
    table = jb.scan("y ~ x", data, ["shift", "incomplete"], test, **options)
    for row in table.itertuples():
        single = jb.fit(f"y ~ x + {row.term}", data, **options)
        assert_allclose(row.std_error, single.se[row.term], rtol=1e-6)
        assert_allclose(row.p_value, single.joint_test(row.term, test).p_value, rtol=1e-5)
    with pytest.raises(jb.InputError, match="With clusters"):
        jb.scan("y ~ x", data, ["shift"], "lr", cluster="age")


@pytest.mark.parametrize("firth", [False, True, "fallback"])
def test_study_profile_coverage_matches_single_fits(firth):
    fits = {"profile": {"interval": "profile", "firth": firth}}
    study = jb.study([0.2, 2.5], n=14, reps=24, fits=fits, seed=3)
    summary, covered, rejected = study.summary(0.8), [], []
    assert firth is True or summary.separated[0] > 2
    assert not summary.failed[0]
    for r, status in enumerate(study.replicates.status[::2]):
        is_penalized = firth is True or (firth == "fallback" and status == "separated")
        table = call_without_warnings(jb.fit, "y ~ x0", study.data(r), firth=is_penalized).tidy(
            0.8, "profile"
        )
        covered.append((table.conf_low <= [0.2, 2.5]) & (table.conf_high >= [0.2, 2.5]))
        rejected.append((table.conf_low > 0) | (table.conf_high < 0))
    assert_allclose(summary[["coverage", "rejection"]].T, np.mean([covered, rejected], axis=1))


def test_clustered_errors_restore_coverage_in_a_study():
    def generate_clustered(key, n, coef):
        school, (a, b, c) = jax.numpy.arange(n) // 10, jax.random.split(key, 3)
        x, noise = (jax.random.normal(k, (n // 10,))[school] for k in (a, b))
        return x, jax.random.logistic(c, (n,)) < 2 * noise, {"cluster": school}

    def generate_unclustered(*args):
        return generate_clustered(*args)[:2]

    coverage_rates = [
        jb.study([0, 0], 600, 300, generate=generator, seed=1).summary().coverage[1]
        for generator in (generate_clustered, generate_unclustered)
    ]
    assert coverage_rates[0] > 0.9 > 0.8 > coverage_rates[1]
    study = jb.study([0, 0], 600, 2, generate=generate_clustered, seed=1)
    single = jb.fit("y ~ x0", study.data(1), cluster="cluster")
    assert_allclose(study.replicates.std_error[2:], single.se, rtol=1e-6)
    with pytest.raises(jb.InputError, match="With clusters"):
        jb.study([0, 0], 600, 2, generate=generate_clustered, fits={"a": {"interval": "profile"}})


def test_batch_tables_include_the_group_columns(survey):
    fits = jb.fit_by("y ~ x", survey, "group")
    assert list(fits.effects())[:3] == ["group", "term", "contrast"]
    pd.testing.assert_series_equal(fits.wald_test("x").group, fits.groups.group)


@pytest.mark.parametrize(
    ("formula", "group_size"), [("y ~ x * b + twin", 9), ("y ~ x * b * z + twin", 14)]
)
def test_separated_members_seldom_need_a_refit_for_their_limits(formula, group_size, monkeypatch):
    rng = np.random.default_rng(4)
    size = 40 * group_size
    data = pd.DataFrame(
        {"x": rng.normal(size=size), "z": rng.normal(size=size), "b": rng.integers(2, size=size)}
    )
    data["g"], data["y"] = np.arange(size) % 40, 1 * (2 * data.x > rng.logistic(size=size))
    data["twin"] = np.where(
        data.g % 4, rng.normal(size=size), 2 * data.x
    )  # Aliased in some groups.
    fits, newdata = jb.fit_by(formula, data, "g"), data[:30].drop(columns="g")
    members = list(fits)
    assert fits.counts["separated"] > 20
    refitted, refit = set(), type(fits._solved).refit_member
    monkeypatch.setattr(
        type(fits._solved), "refit_member", lambda *args: refitted.add(args[1]) or refit(*args)
    )
    expected = [member.predict(newdata) for member in members]
    assert_allclose(fits.predict(newdata), expected, rtol=1e-6, atol=1e-9)
    expected = pd.concat([member.effects() for member in members])
    columns = ["estimate", "std_error"]
    assert_allclose(fits.effects()[columns], expected[columns], rtol=1e-5, atol=1e-9)
    assert len(refitted) <= 2
