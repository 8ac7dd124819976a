"""With a skewed predictor, Firth's penalized likelihood can have several maxima."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit

import jaxbin as jb
from jaxbin import core


def draw_skewed_samples(sample_count):
    rng = np.random.default_rng(29)
    x = rng.lognormal(0, 1.5, (sample_count, 30))
    y = rng.random(x.shape) < expit(np.log(x) - 1)
    return x, y


def compute_penalized_loglik(intercept, slope, x, y):
    """Return Firth's penalized log-likelihood. The last axis of `x` and `y` indexes the rows."""
    eta = intercept[..., None] + slope[..., None] * x
    weights = expit(eta) * expit(-eta)
    total, first, second = ((weights * x**power).sum(axis=-1) for power in range(3))
    with np.errstate(all="ignore"):
        penalty = np.log(total * second - first**2) / 2
    return log_expit(np.where(y, eta, -eta)).sum(axis=-1) + penalty


def test_fit_finds_the_higher_of_two_maxima():
    (x,), (y,) = draw_skewed_samples(1)
    fit = jb.fit_arrays(x[:, None], y, firth=True)
    assert_allclose([*fit.coef, fit.penalized_loglik], [-3.598, 2.814, -7.786], atol=1e-3)
    assert_allclose(jb.fit("y ~ x", pd.DataFrame({"x": x, "y": y}), firth=True).coef, fit.coef)
    with jax.enable_x64(True):
        assert_allclose(core.fit(x[:, None], y * 1.0, firth=True).coef, fit.coef, rtol=1e-5)


def test_no_grid_point_exceeds_the_fitted_loglik():
    x, y = draw_skewed_samples(1000)
    fitted = compute_penalized_loglik(*jb.fit_many(x[..., None], y, firth=True).coef.T, x, y)
    intercepts = np.linspace(-4, 1, 26)[:, None]
    for slope in np.geomspace(0.002, 8, 40):
        values = compute_penalized_loglik(intercepts, np.array(slope), x, y)
        assert not (values > fitted + 1e-9).any()


@pytest.mark.parametrize("link", ["logit", "cauchit"])
def test_members_agree_with_single_fits(link):
    x, y = draw_skewed_samples(150)
    options = {"firth": True, "link": link}
    expected = [jb.fit_arrays(a[:, None], b, **options).coef for a, b in zip(x, y, strict=True)]
    assert_allclose(jb.fit_many(x[..., None], y, **options).coef, expected, rtol=1e-4, atol=1e-5)
