"""Monte Carlo studies and the data generators."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxbin as jb
from tests.support import oracle
from tests.support.assertions import assert_estimates_match, call_without_warnings
from tests.support.links import evaluate_log_link

ML_AND_FIRTH = {"ML": {}, "Firth": {"firth": True}}


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_correct_model_has_nominal_coverage_at_large_n(link):
    table = jb.study([-0.5, 0.5, 0], n=2000, reps=3000, link=link, seed=1).summary()
    assert (np.abs(table.coverage - 0.95) < 3 * table.coverage_mcse).all()
    assert (np.abs(table.model_se - table.empirical_se) < 3 * table.empirical_se_mcse).all()
    assert abs(table.rejection[2] - 0.05) < 3 * table.rejection_mcse[2]
    assert list(table.used) == [3000] * 3


def test_firth_removes_the_known_bias_of_maximum_likelihood():
    x, coef = stats.norm.ppf(np.arange(0.5, 100) / 100), np.array([-0.5, 0.8])
    table = (
        jb.study(coef, covariates=x, reps=40_000, fits=ML_AND_FIRTH, seed=2)
        .summary()
        .set_index("fit")
    )
    # Cordeiro and McCullagh's first-order bias.
    X = np.c_[np.ones(100), x]
    p = special.expit(X @ coef)
    covariance = np.linalg.inv(X.T * p * (1 - p) @ X)
    bias = covariance @ X.T @ (p * (1 - p) * np.sum(X @ covariance * X, axis=1) * (p - 0.5))
    assert_allclose(table.bias["ML"], bias, rtol=0.2)
    assert (np.abs(table.bias["ML"]) > 8 * table.bias_mcse["ML"]).all()
    assert (np.abs(table.bias["Firth"]) < 3 * table.bias_mcse["Firth"]).all()


def test_replicates_can_be_rebuilt_and_refitted():
    study = jb.study([[0, 1, 0], [0, 3, 1]], n=[15, 60], reps=40, fits=ML_AND_FIRTH, seed=3)
    table = study.replicates
    assert set(table.status) == {"converged", "separated"}
    for (scenario, n, label, replicate), rows in table[table.replicate % 8 == 0].groupby(
        ["scenario", "n", "fit", "replicate"], observed=True
    ):
        single = call_without_warnings(
            jb.fit,
            "y ~ x0 + x1",
            study.data(replicate, n=n, scenario=scenario),
            **ML_AND_FIRTH[label],
        )
        assert_estimates_match(rows.estimate.to_numpy(), rows.std_error.to_numpy(), single)
        assert rows.status.iloc[0] == single.status
    with pytest.raises(jb.InputError, match="Choose one grid point"):
        study.data(0, n=15)
    with pytest.raises(jb.InputError, match="from 0 to 39"):
        study.data(40, n=15, scenario=0)


def test_summary_matches_the_replicate_table():
    study = jb.study([0, 2], n=15, reps=500, fits=ML_AND_FIRTH, seed=4)
    slopes = study.replicates.query("term == 'x0' and fit == 'ML'")
    finite_rows = slopes[np.isfinite(slopes.estimate)]
    estimate, se, used_count = finite_rows.estimate, finite_rows.std_error, len(finite_rows)
    coverage = (np.abs(estimate - 2) <= 1.6448536 * se).mean()
    rejection = (np.abs(estimate / se) > 1.6448536).sum() / 500
    model_se, rmse = np.sqrt(np.mean(se**2)), np.sqrt(np.mean((estimate - 2) ** 2))
    expected = {
        "truth": 2,
        "mean": estimate.mean(),
        "mean_mcse": estimate.sem(),
        "bias": estimate.mean() - 2,
        "bias_mcse": estimate.sem(),
        "empirical_se": estimate.std(),
        "empirical_se_mcse": estimate.std() / np.sqrt(2 * (used_count - 1)),
        "model_se": model_se,
        "model_se_mcse": (se**2).sem() / (2 * model_se),
        "rmse": rmse,
        "rmse_mcse": ((estimate - 2) ** 2).sem() / (2 * rmse),
        "coverage": coverage,
        "coverage_mcse": np.sqrt(coverage * (1 - coverage) / used_count),
        "rejection": rejection,
        "rejection_mcse": np.sqrt(rejection * (1 - rejection) / 500),
        "used": used_count,
        "separated": 500 - used_count,
        "failed": 0,
    }
    assert used_count < 500
    assert study.summary(0.9).iloc[1, 4:].to_dict() == pytest.approx(expected)
    assert list(study.summary().used) == [used_count, used_count, 500, 500]
    assert list(study.summary(common=True).used) == [used_count] * 4


def test_failures_are_counted():
    row = (
        jb.study([0, 1], n=50, reps=5, fits={"one_step": {"max_iter": 1}}, seed=1).summary().iloc[0]
    )
    assert (row.used, row.failed) == (0, 5)
    assert np.isnan(row.bias)


def test_misspecified_link_has_nan_truth_unless_specified():
    fits = {
        "correct": {},
        "misspecified": {"link": "logit"},
        "with_truth": {"link": "logit", "truth": lambda coef: 1.65 * coef},
    }
    study = jb.study(
        [0, 0.5], n=500, reps=300, link="probit", fits=fits, estimand=lambda b: b[1], seed=5
    )
    table = study.summary().set_index(["fit", "term"])
    assert table.loc["misspecified", ["truth", "bias", "rmse", "coverage"]].isna().all(axis=None)
    assert table.loc["misspecified", ["empirical_se", "rejection"]].notna().all(axis=None)
    assert table.truth["correct", "estimand"] == 0.5
    assert table.coverage["with_truth", "x0"] > 0.9


def test_estimand_has_delta_method_errors():
    study = jb.study([1, 2], n=20, reps=200, estimand=lambda b: {"ld50": -b[0] / b[1]}, seed=6)
    rows = study.replicates.query("term == 'ld50'").set_index("replicate")
    assert_array_equal(rows.estimate.isna(), rows.status == "separated")
    replicate = rows.estimate.first_valid_index()
    fit = jb.fit("y ~ x0", study.data(replicate))
    a, b = fit.coef
    gradient = np.array([-1 / b, a / b**2])
    assert_allclose(
        rows.loc[replicate, ["estimate", "std_error"]].astype(float),
        [-a / b, np.sqrt(gradient @ fit.vcov @ gradient)],
        rtol=1e-6,
    )
    assert study.summary().truth[2] == -0.5


def test_covariates_can_be_fixed_or_random():
    fixed = pd.DataFrame({"dose": np.linspace(-2, 2, 50)})
    study = jb.study([0, 1], covariates=fixed, reps=3, seed=1)
    assert list(study.summary().term) == ["Intercept", "dose"]
    assert_array_equal(study.data(2).dose, fixed.dose)
    study = jb.study(
        [0, 1],
        n=400,
        reps=3,
        covariates=lambda key, n: jax.random.bernoulli(key, 0.2, (n,)),
        seed=1,
    )
    assert 0.1 < study.data(1).x0.mean() < 0.3
    assert not study.data(1).x0.equals(study.data(2).x0)


def test_generator_is_retraced_for_each_study():
    def generate_data(key, n, coef):
        x = jnp.linspace(-1, 1, n)
        return (
            x,
            jax.random.binomial(key, trials, jax.nn.sigmoid(coef[0] + coef[1] * x)),
            {"trials": trials},
        )

    model_errors = []
    for trials in (25, 100):
        study = jb.study([0, 1], n=10, reps=2000, generate=generate_data, seed=7)
        table = study.summary()
        assert (np.abs(table.coverage - 0.95) < 0.02).all()
        assert (study.data().trials == trials).all()
        model_errors.append(table.model_se[1])
    assert model_errors[0] / model_errors[1] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("link", "method"),
    [(link, used_count) for link in oracle.LINKS for used_count in ("probability", "latent")]
    + [(link, "utility") for link in ("logit", "probit", "cauchit")],
)
def test_each_simulation_method_matches_the_link(link, method):
    data = jb.simulate([0.3, 0.7], 20_000, link=link, method=method, seed=8)
    eta = 0.3 + 0.7 * data.x0
    assert stats.kstest(data.x0, "norm").pvalue > 0.001
    assert_allclose(data.probability, oracle.CDF[link](eta), atol=1e-12)
    fit = jb.fit("y ~ x0", data, link=link)
    assert (np.abs(fit.coef - [0.3, 0.7]) < 3.5 * fit.se).all()
    if method != "probability":
        latent = data.latent if method == "latent" else data.utility_1 - data.utility_0
        assert_array_equal(data.y, latent > 0)
        assert stats.kstest(eta - latent, oracle.CDF[link]).pvalue > 0.001


def test_simulate_equals_the_first_study_replicate():
    data = jb.study([0, 1, 2], n=30, reps=2, seed=9).data(0)
    pd.testing.assert_frame_equal(jb.simulate([0, 1, 2], 30, seed=9)[data.columns], data)


def test_intercept_only_study_has_the_expected_error():
    table = jb.study([0.0], n=100, reps=500, seed=1).summary()
    assert table.model_se[0] == pytest.approx(0.2, rel=0.02)


def draw_normal(key, n):
    return jax.random.normal(key, (n,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reps": 0}, "reps=0"),
        ({"reps": 4 * 10**9, "n": [10, 20], "coef": np.ones((50, 4))}, "GiB of memory"),
        ({"n": 10**13}, "GiB of memory"),
        ({"n": None}, "Pass n="),
        ({"n": [50, 0]}, "n=0"),
        ({"coef": [[0, 1], [0]]}, "cannot be read"),
        ({"coef": [0, np.nan]}, "finite numbers"),
        ({"covariates": np.eye(50, 2)}, "one column for each slope"),
        ({"covariates": np.arange(40)}, "the 40 rows of the covariates"),
        ({"covariates": lambda key, n: jnp.ones((n, 3))}, r"its shape is \(50, 3\)"),
        ({"covariates": lambda key, n: np.random.default_rng().normal(size=n)}, "numpy.random"),
        ({"covariates": lambda rng, n: rng.normal(size=n)}, "using only jax.numpy"),
        ({"generate": lambda key, n, coef: draw_normal(key, n)}, r"must return \(X, y\)"),
        (
            {"generate": lambda key, n, coef: (draw_normal(key, n), draw_normal(key, n - 1) > 0)},
            r"y has shape \(49,\)",
        ),
        (
            {"generate": lambda key, n, coef: (draw_normal(key, n), draw_normal(key, n))},
            "more than two values",
        ),
        ({"generate": lambda key, n: 0}, "using only jax.numpy"),
        ({"fits": {"a": {"frith": True}}}, "'a' has no option 'frith'. Did you mean firth"),
        ({"fits": {"firth": True}}, "must map labels to options"),
        ({"truth": {"z": 1}}, "The terms are"),
        ({"truth": [1, 2, 3]}, "The terms are"),
        ({"estimand": lambda b: np.exp(b)}, "using only jax.numpy"),
        ({"method": "utility", "link": "cloglog"}, "Use method='latent'"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.study(**{"coef": [0, 1], "n": 50, "reps": 10} | options)


def test_error_for_an_unknown_fit_option_lists_every_option():
    with pytest.raises(jb.InputError, match="has no option 'zzz'") as exc_info:
        jb.study([0, 1], n=50, reps=10, fits={"a": {"zzz": True}})
    assert set(re.findall(r"\w+", str(exc_info.value).partition("It takes")[2])) == {
        *("link", "firth", "ridge", "information", "vcov", "dispersion", "df"),
        *("interval", "solver", "start", "max_iter", "truth", "measures", "formula", "event"),
        *("natural_response", "groups", "bias_correction", "quadrature_points"),
        *("trials", "failures", "offset", "freq_weights", "sampling_weights", "cluster"),
    }


def test_named_coefficients_are_matched_to_the_covariates():
    coef, covariates = pd.Series({"b": 5, "Intercept": 0, "a": 0}), {"a": [1, 0, 0], "b": [0, 1, 0]}
    assert_allclose(jb.simulate(coef, covariates=covariates).probability, special.expit([0, 5, 0]))
    assert list(jb.simulate(coef, 5).columns) == ["b", "a", "y", "probability"]
    with pytest.raises(jb.InputError, match="'probability', which is taken"):
        jb.simulate([0, 1], covariates={"probability": [0, 1]})


def test_invalid_probabilities_are_rejected():
    link = jb.Link(evaluate_log_link)
    with pytest.raises(jb.InputError, match="NaN or above 1"):
        jb.simulate([-0.5, 0.5], 100, link=link, seed=1)
    study = jb.study([-0.5, 0.5], 100, 5, link=link, fits={"logit": {"link": "logit"}}, seed=1)
    assert set(study.replicates.status) == {"invalid"}


def test_nan_outcome_from_a_generator_fails_its_replicate():
    def generate_data(key, n, coef):
        return jnp.ones(n).at[0].set(draw_normal(key, 1)[0] < 3), jnp.arange(n) / jnp.arange(n)

    study = jb.study(
        [0, 1], 10, 3, generate=generate_data, truth=[0, 2], estimand=lambda b: b[1], seed=1
    )
    assert (list(study.summary().failed), list(study.summary().truth)) == ([3] * 3, [0, 2, 2])
    assert np.isnan(study.data(0).y[0])


def test_rejection_counts_replicates_without_an_estimate():
    study = jb.study([-1, 2.0], n=15, reps=2000, seed=1)
    slopes = study.replicates.query("term == 'x0'")
    is_rejected = abs(slopes.estimate / slopes.std_error) > 1.959964
    is_finite = np.isfinite(slopes.estimate)
    assert 0.5 < is_finite.mean() < 0.95
    assert_allclose(study.summary().rejection.iloc[1], is_rejected.mean())
    assert_allclose(study.summary(common=True).rejection.iloc[1], is_rejected[is_finite].mean())
