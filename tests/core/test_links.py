"""Built-in and user-defined links: values, derivatives, shape parameters and validation."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.nn import log_sigmoid
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, xlogy

import jaxbin as jb
from jaxbin.core.likelihood import differentiate_row
from jaxbin.core.links import LINKS
from jaxbin.execution.link_evaluation import tabulate_link
from jaxbin.families.binomial import Binomial, BinomialCounts
from tests.support import oracle
from tests.support.generators import simulate_saturated_probit
from tests.support.links import evaluate_log_link

# The implementations switch between branches at 0, ±log(0.1), ±10 and ±20.
MODERATE_ETAS = [
    0,
    1e-9,
    *np.linspace(0.1, 40, 115),
    2.3025,
    2.3026,
    7.9,
    10,
    19.999,
    20,
    20.01,
    26.6,
    700,
]
EXTREME_ETAS = [1e3, 1e4, 1e8, 1e30]


@pytest.mark.parametrize("success", [True, False])
@pytest.mark.parametrize("name", oracle.LINKS)
def test_value_and_derivatives_agree_with_mpmath(name, success):
    magnitudes = np.array(MODERATE_ETAS + ([] if "loglog" in name else EXTREME_ETAS))
    etas = np.concatenate([-magnitudes, magnitudes])
    with jax.enable_x64(True):
        family, counts = Binomial(LINKS[name]), BinomialCounts(1.0 * success, 1.0 - success)
        row = jax.vmap(lambda eta: differentiate_row(family, "observed", (eta,), counts, None))
        actual = np.column_stack(jax.tree.leaves(jax.jit(row)(etas)))
    with mp.workdps(400):
        expected = [
            (oracle.compute_log_cdf if success else oracle.compute_log_survival)(name, eta)
            for eta in etas
        ]
    expected = np.array(expected, float)
    assert_allclose(actual[:, :2], expected[:, :2], rtol=1e-12, atol=1e-290)
    assert_allclose(actual[:, 2], expected[:, 2], rtol=1e-10, atol=1e-290)


@pytest.mark.parametrize("name", oracle.LINKS)
def test_oracle_derivatives_match_numerical_derivatives(name):
    with mp.workdps(40):
        for eta in (-3, 0.5, 2):
            value, *derivatives = oracle.compute_log_cdf(name, eta)
            numeric = [
                mp.diff(lambda e: oracle.compute_log_cdf(name, e)[0], eta, order)
                for order in (1, 2)
            ]
            assert_allclose(np.array(derivatives, float), np.array(numeric, float), rtol=1e-12)
            assert float(mp.exp(value)) == pytest.approx(oracle.CDF[name](eta))


def test_user_defined_link_matches_the_built_in_link(survey, driver):
    doubled = jb.Link(lambda eta: (log_sigmoid(2 * eta), log_sigmoid(-2 * eta)))
    fit, logit = jb.fit("y ~ x + group", survey, link=doubled), jb.fit("y ~ x + group", survey)
    assert_allclose(2 * fit.coef, logit.coef, rtol=1e-9)
    assert_allclose(2 * fit.se, logit.se, rtol=1e-6)
    assert_allclose(fit.predict(), logit.predict(), rtol=1e-9)


def test_naive_link_handles_probabilities_that_round_to_one():
    naive = jb.Link(lambda eta: (jnp.log(norm.cdf(eta)), jnp.log1p(-norm.cdf(eta))))
    x, y = simulate_saturated_probit(2000)
    assert_allclose(jb.fit_arrays(x, y, link=naive).coef, jb.fit_arrays(x, y, link="probit").coef)


def evaluate_guessing_link(eta, floor):
    """Evaluate a logistic curve whose lower asymptote is `expit(floor)`."""
    log_q = log_sigmoid(-floor) + log_sigmoid(-eta)
    return jnp.logaddexp(log_sigmoid(floor), log_sigmoid(-floor) + log_sigmoid(eta)), log_q


def test_shapes_are_estimated_with_the_coefficients(driver):
    def compute_probability(params):
        return expit(params[2]) + expit(-params[2]) * expit(params[0] + params[1] * x)

    def compute_loss(params):
        return -np.sum(
            xlogy(y, compute_probability(params)) + xlogy(200 - y, 1 - compute_probability(params))
        )

    x = np.linspace(-4, 4, 17)
    y = np.random.default_rng(0).binomial(200, compute_probability([0.5, 2, -1]))
    fit = jb.fit_arrays(
        x, y, trials=200, link=jb.Link(evaluate_guessing_link, shapes={"floor": -2.0})
    )

    optimum = minimize(compute_loss, [0.5, 2, -1], method="Nelder-Mead", tol=1e-11).x
    steps = 1e-4 * np.eye(3)
    hessian = [
        [
            compute_loss(optimum + a + b)
            - compute_loss(optimum + a - b)
            - compute_loss(optimum - a + b)
            + compute_loss(optimum - a - b)
            for a in steps
        ]
        for b in steps
    ]
    assert fit.terms == ("Intercept", "x0", "floor")
    assert_allclose(fit.coef, optimum, rtol=1e-6)
    assert_allclose(fit.vcov, np.linalg.inv(hessian) * 4e-8, rtol=1e-3)
    assert_allclose(fit.predict(), compute_probability(optimum), rtol=1e-6)
    assert fit.rank == 3


def test_separation_limit_is_the_lower_asymptote():
    link = jb.Link(lambda eta: evaluate_guessing_link(eta, 0.0))
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit_arrays([0, 0, 0, 0, 1, 1], [1, 1, 1, 0, 0, 0], link=link)
    assert_allclose(fit.predict(), [0.75] * 4 + [0.5] * 2)
    assert fit.loglik == pytest.approx(3 * np.log(0.75) + np.log(0.25) + 2 * np.log(0.5))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda eta: (jax.nn.sigmoid(eta), jax.nn.sigmoid(-eta)), "do not sum to 1"),
        (lambda eta: (log_sigmoid(-eta), log_sigmoid(eta)), "does not rise"),
        (log_sigmoid, "failed"),
        (lambda eta: (np.log(eta), np.log(eta)), "JAX function"),
    ],
)
def test_invalid_link_function_raises(function, message, survey):
    with pytest.raises(jb.InputError, match=message):
        jb.fit("y ~ x", survey, link=jb.Link(function))


def test_bounded_link_gives_no_probability_above_one():
    log = jb.Link(evaluate_log_link)
    model = jb.from_coefficients("y ~ 0 + x", {"x": 1}, log, vcov=[[4]])
    table = model.predictions({"x": [-0.1, 0.1]})
    assert table.conf_high[0] == 1
    assert table.loc[1].isna().all()
    assert model.predict({"x": [-0.1, 0.1]}).isna().tolist() == [False, True]


def test_only_cauchit_and_stukel_are_nonconcave():
    nonconcave_names = [name for name, link in LINKS.items() if not tabulate_link(link).is_concave]
    assert nonconcave_names == ["cauchit", "stukel"]
