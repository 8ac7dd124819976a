"""Links whose shapes are estimated, with absorbed effects and with a random intercept."""

import numpy as np
import pandas as pd
import pytest
from jax.nn import log_sigmoid
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, logsumexp
from scipy.stats import norm

import jaxbin as jb
from jaxbin.config import override_config
from tests.support.panels import assert_same_slopes, make_panel


def compute_tilted(eta, tilt):
    """The logit of eta + tilt × (sqrt(1 + eta²) - 1), which is smooth, unlike Stukel's link."""
    z = eta + tilt * ((1 + eta**2) ** 0.5 - 1)
    return log_sigmoid(z), log_sigmoid(-z)


TILTED = jb.Link(compute_tilted, {"tilt": 0.0})


def make_long_panel(seed):
    """Return 12 groups of 250 rows."""
    data, rng = make_panel(600, 5, seed), np.random.default_rng(seed)
    data["id"] %= 12
    eta = 1.5 * data.x - 0.7 * data.d + 0.1 * (data.year - 2002) + rng.normal(size=12)[data.id]
    return data.assign(y=rng.binomial(1, expit(eta)))


@pytest.fixture(scope="module")
def panel():
    return make_long_panel(1)


@pytest.mark.parametrize(
    "options", [{}, {"vcov": "HC1"}, {"cluster": "firm"}, {"information": "expected"}]
)
def test_absorbed_effects_equal_dummies(panel, options):
    fit = jb.fit("y ~ x + d | id + year", panel, link="stukel", **options)
    expected = jb.fit("y ~ x + d + C(id) + C(year)", panel, link="stukel", **options)
    assert fit.terms == ("x", "d", "alpha1", "alpha2")
    assert_same_slopes(fit, expected, 1e-5)
    assert_allclose([fit.loglik, fit.aic], [expected.loglik, expected.aic])
    assert_allclose(fit.predict(panel), expected.predict(), atol=1e-6)
    columns = ["estimate", "std_error"]
    assert_allclose(fit.effects()[columns], expected.effects(["x", "d"])[columns], rtol=1e-4)


def test_likelihood_tests_of_shapes_equal_those_with_dummies(panel):
    fit = jb.fit("y ~ x + d | id", panel, link="stukel")
    expected = jb.fit("y ~ x + d + C(id)", panel, link="stukel")
    for terms in ("alpha1", ["alpha1", "alpha2"], "d"):
        assert_allclose(fit.joint_test(terms).statistic, expected.joint_test(terms).statistic, 1e-5)
    against_logit = jb.lr_test(jb.fit("y ~ x + d | id", panel), fit)
    assert_allclose(against_logit.statistic, fit.joint_test(["alpha1", "alpha2"]).statistic, 1e-5)
    assert fit.model_test().df == 2
    assert "alpha2" in fit.summary()


def test_shape_that_no_row_identifies_is_not_estimated(panel):
    rng = np.random.default_rng(0)
    data = panel.assign(x=panel.x.clip(-1.5, 1.5), x2=lambda d: 2 * d.x)
    data["y"] = rng.binomial(1, expit(data.x - 2.5))
    fit = jb.fit("y ~ x + x2 | id", data, link="stukel", vcov="HC1")
    expected = jb.fit("y ~ x + x2 + C(id)", data, link="stukel", vcov="HC1")
    assert fit.coef.isna().tolist() == [False, True, True, False]
    assert_same_slopes(fit, expected, 1e-5)


def test_random_intercept_equals_direct_maximization():
    data = make_panel(60, 20, seed=2)
    fit = jb.fit("y ~ x + (1 | id)", data, link=TILTED)
    ordered, nodes = data.sort_values("id"), np.linspace(-7, 7, 141)[:, None, None]
    x, signs = (v.to_numpy().reshape(60, 20) for v in (ordered.x, 2 * ordered.y - 1))

    def compute_probabilities(params, signs):
        eta = params[0] + params[1] * x + params[3] * nodes
        return expit(signs * (eta + params[2] * (np.hypot(1, eta) - 1)))

    def compute_loss(params):
        logs = np.log(compute_probabilities(params, signs)).sum(axis=2)
        return -logsumexp(logs + norm.logpdf(nodes[..., 0]) + np.log(0.1), axis=0).sum()

    expected = minimize(compute_loss, [0, 0, 0, 1], jac="3-point")
    assert_allclose([*fit.coef, fit.random_sd], expected.x, atol=1e-5)
    assert_allclose(fit.loglik, -expected.fun, rtol=1e-9)

    def differentiate_numerically(function, params):
        steps = 1e-4 * np.eye(4)
        return np.array([function(params + h) - function(params - h) for h in steps]) / 2e-4

    def compute_gradient(params):
        return differentiate_numerically(compute_loss, params)

    covariance = np.linalg.inv(differentiate_numerically(compute_gradient, expected.x))
    assert_allclose(fit.se, covariance.diagonal()[:3] ** 0.5, rtol=1e-4)

    def compute_mean(params):
        return (0.1 * norm.pdf(nodes) * compute_probabilities(params, 1)).sum(axis=0).mean()

    gradient, mean = differentiate_numerically(compute_mean, expected.x), fit.average_predictions()
    assert_allclose(mean.estimate, compute_mean(expected.x), rtol=1e-5)
    assert_allclose(mean.std_error, (gradient @ covariance @ gradient) ** 0.5, rtol=1e-4)
    assert_allclose(
        fit.joint_test("tilt").statistic,
        2 * (fit.loglik - jb.fit("y ~ x + (1 | id)", data).loglik),
        1e-5,
    )
    assert 0 < fit.icc < 1
    assert "tilt" in fit.summary()


@pytest.mark.parametrize("formula", ["y ~ x + d | id", "y ~ x + d + (1 | id)"])
def test_batches_estimate_the_shapes(panel, formula):
    data = pd.concat([panel.assign(part=0), make_long_panel(3).assign(part=1)])
    fits = jb.fit_by(formula, data, "part", link="stukel", cluster="id")
    fit = jb.fit(formula, panel, link="stukel", cluster="id")
    assert_allclose([fits.coef[0], fits.se[0]], [fit.coef, fit.se], rtol=1e-6)
    assert np.isfinite(fit.bootstrap(2, seed=0).coef).all()


@pytest.mark.parametrize("formula", ["y ~ x + d | id", "y ~ x + d + (1 | id)"])
def test_shapes_without_a_maximum_raise(formula):
    with pytest.raises(jb.ConvergenceError, match="do not determine the shapes"):
        jb.fit(formula, make_panel(12, 250, seed=1), link="stukel")


def test_compiled_lanes_give_the_same_shapes():
    data = make_panel(800, 4, seed=2)
    expected = jb.fit("y ~ x + (1 | id)", data, link=TILTED, quadrature_points=5)
    with override_config(min_lane_rows=1500):
        fit = jb.fit("y ~ x + (1 | id)", data, link=TILTED, quadrature_points=5)
    assert_same_slopes(fit, expected)


def test_intervals_of_shapes_have_their_coverage():
    def generate_data(rng):
        group, x = np.arange(3000) // 300, rng.normal(size=3000)
        y = rng.binomial(1, expit(1.5 * x + rng.normal(size=10)[group]))
        return {"id": group, "x": x, "y": y}

    fits = {"absorbed": {"formula": "y ~ x | id", "link": "stukel"}}
    truth = {"x": 1.5, "alpha1": 0, "alpha2": 0}
    study = jb.study(generate_data=generate_data, fits=fits, truth=truth, reps=300, seed=0)
    assert study.summary().coverage.between(0.92, 0.985).all()
