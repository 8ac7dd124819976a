"""The functions of `jaxbin.core`, called directly and under `jit`, `grad` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, log_ndtr

import jaxbin as jb
from jaxbin import core


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def make_problem(seed=0, row_count=120):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 2))
    y = 1.0 * (rng.random(row_count) < expit(X @ [1.0, -0.5]))
    return {
        "X": X,
        "y": y,
        "weights": rng.uniform(0.5, 2, row_count),
        "offset": rng.normal(0, 0.3, row_count),
    }


def test_values_match_statsmodels():
    X, y, _, offset = make_problem().values()
    model = sm.Probit(y, sm.add_constant(X), offset=offset)
    options, coef = {"link": "probit", "offset": offset}, np.array([0.3, -0.2, 0.5])
    actual, expected = core.fit(X, y, **options), model.fit(disp=0, tol=1e-12)
    assert actual.converged
    assert_allclose(actual.coef, expected.params, atol=1e-9)
    assert_allclose(actual.se, expected.bse, rtol=1e-8)
    assert_allclose(actual.loglik, expected.llf, rtol=1e-12)
    assert_allclose(core.loglik(coef, X, y, **options), model.loglike(coef))
    assert_allclose(core.score(coef, X, y, **options), model.score(coef))
    assert_allclose(core.information(coef, X, y, **options), -model.hessian(coef))
    assert_allclose(core.predict(coef, X, **options), model.predict(coef))


@pytest.mark.parametrize("options", [{"firth": True}, {"ridge": 3.0}, {"link": "stukel"}])
def test_fit_matches_fit_arrays(options):
    X, y, weights, offset = make_problem(row_count=2000).values()
    actual = core.fit(X, y, weights=weights, offset=offset, **options)
    expected = jb.fit_arrays(X, y, freq_weights=weights, offset=offset, **options)
    assert_allclose(actual.coef, expected.coef, atol=1e-7)
    assert_allclose(actual.se, expected.se, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"link": "probit"}, {"link": "cloglog"}, {"firth": True}])
def test_gradients_agree_with_finite_differences(options):
    arguments = make_problem() | {"ridge": np.array([0.7, 2.0])}
    arguments["y"] = arguments["y"].clip(0.01, 0.99)

    @jax.jit
    def compute_outputs(arguments):
        result = core.fit(**arguments, **options)
        return jnp.r_[result.coef, result.se, result.loglik]

    jacobians, rng = jax.jit(jax.jacrev(compute_outputs))(arguments), np.random.default_rng(1)
    for name, values in arguments.items():
        step = 1e-4 * rng.standard_normal(values.shape)
        difference = compute_outputs(arguments | {name: values + step})
        difference -= compute_outputs(arguments | {name: values - step})
        predicted = np.tensordot(jacobians[name], step, step.ndim)
        assert_allclose(predicted, difference / 2, rtol=1e-4, atol=1e-10, err_msg=name)


def test_gradient_at_zero_weight_or_ridge_is_the_right_derivative():
    X, y, weights, _ = make_problem().values()
    weights[0] = 0

    def fit_slope(increments):
        perturbed_weights = jnp.asarray(weights).at[0].add(increments[0])
        return core.fit(X, y, weights=perturbed_weights, ridge=increments[1]).coef[1]

    differences = [(fit_slope(1e-6 * step) - fit_slope(0 * step)) / 1e-6 for step in np.eye(2)]
    assert_allclose(jax.grad(fit_slope)(np.zeros(2)), differences, rtol=1e-4)


def test_second_derivative_agrees_with_finite_differences():
    X, y, *_ = make_problem().values()
    compute_gradient = jax.grad(lambda ridge: core.fit(X, y, ridge=ridge).coef[1])
    difference = (compute_gradient(2.001) - compute_gradient(1.999)) / 0.002
    assert_allclose(jax.grad(compute_gradient)(2.0), difference, rtol=1e-5)


def test_failed_member_does_not_affect_other_values_or_gradients():
    X, y, *_ = make_problem().values()
    # The members are valid, separated, out of range and missing a value.
    outcomes = np.array([y, X[:, 0] > 0, 2 * y, np.r_[np.nan, y[1:]]])
    result = jax.vmap(lambda y: core.fit(X, y))(outcomes)
    assert result.converged.tolist() == [True, False, False, False]
    assert np.isnan(result.coef[1:]).all()
    assert_allclose(result.se[0], jb.fit_arrays(X, y).se, rtol=1e-6)

    def sum_coefficients(X, outcomes):
        return jnp.nansum(jax.vmap(lambda y: core.fit(X, y).coef)(outcomes))

    expected = jax.grad(sum_coefficients)(X, outcomes[:1])
    assert expected.any()
    assert_allclose(jax.grad(sum_coefficients)(X, outcomes), expected, atol=1e-12)


def test_invalid_member_does_not_affect_the_gradient_of_shared_weights():
    X, y, weights, _ = make_problem().values()

    def sum_coefficients(weights, outcomes):
        return jnp.nansum(jax.vmap(lambda y: core.fit(X, y, weights=weights).coef)(outcomes))

    outcomes = np.array([y, np.r_[np.nan, y[1:]]])
    expected = jax.grad(sum_coefficients)(weights, outcomes[:1])
    assert_allclose(jax.grad(sum_coefficients)(weights, outcomes), expected)
    assert np.isnan(core.loglik([0, 0, 0], X, outcomes[1]))


def test_extreme_row_with_zero_weight_has_zero_gradient():
    X, y, weights, _ = make_problem().values()
    X[0], weights[0] = [9999, 0], 0
    gradient = jax.grad(lambda X: core.fit(X, y, weights=weights, link="cloglog").se[1])(X)
    assert np.isfinite(gradient).all()
    assert not gradient[0].any()


def test_log_probabilities_accept_a_float32_matrix():
    eta = np.array([[-30, 0], [1, 30]], np.float32)
    log_p, log_q = core.log_probabilities(eta, link="probit")
    assert_allclose([log_p, log_q], log_ndtr([eta, -eta], dtype=float), rtol=1e-12)


def test_aliased_columns_do_not_converge():
    X, y, *_ = make_problem().values()
    assert not core.fit(np.c_[X, X.sum(axis=1)], y).converged


def test_disabled_x64_and_wrong_shapes_raise():
    X, y, *_ = make_problem().values()
    with jax.enable_x64(False), pytest.raises(jb.InputError, match="jax_enable_x64"):
        core.fit(X, y)
    with pytest.raises(jb.InputError, match=r"y has shape \(120, 1\)"):
        core.fit(X, y[:, None])
    with pytest.raises(jb.InputError, match=r"needs \(3,\)"):
        core.predict([1, 2], X)
