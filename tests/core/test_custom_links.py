"""A user-defined link must give valid probabilities, and captures its globals at construction."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from jax.nn import log_sigmoid
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxbin as jb
from tests.support.links import evaluate_log_link

SCALE = 1.0
LOG_LINK = jb.Link(evaluate_log_link)


def compute_scaled_logs(eta):
    return log_sigmoid(SCALE * eta), log_sigmoid(-SCALE * eta)


@dataclass
class UnhashableLogit:
    scale: float

    def __call__(self, eta):
        return log_sigmoid(self.scale * eta), log_sigmoid(-self.scale * eta)


@pytest.fixture
def steep_slope_data():
    """Return data whose maximum under a log link has some probabilities above 1."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(600, 1))
    return x, rng.random(600) < expit(2 * x[:, 0])


@pytest.mark.usefixtures("driver")
def test_fit_does_not_converge_outside_the_unit_interval(steep_slope_data):
    with pytest.raises(jb.ConvergenceError, match="probabilit"):
        jb.fit_arrays(*steep_slope_data, link=LOG_LINK)


def test_member_does_not_converge_outside_the_unit_interval(steep_slope_data):
    x, y = steep_slope_data
    is_exposed, rows = x > 0, np.arange(600)
    rare = rows % np.where(is_exposed[:, 0], 5, 10) == 0
    fits = jb.fit_many(np.stack([x, is_exposed]), np.stack([y, rare]), link=LOG_LINK)
    assert fits.status.tolist() == ["not_converged", "converged"]
    risk_ratio = rare[is_exposed[:, 0]].mean() / rare[~is_exposed[:, 0]].mean()
    assert_allclose(fits.coef[1, 1], np.log(risk_ratio), rtol=1e-6)


def test_new_link_captures_the_current_global_value(dataset, monkeypatch):
    first = jb.fit("y ~ x", dataset, link=jb.Link(compute_scaled_logs))
    pickled = pickle.dumps(first)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    second = jb.fit("y ~ x", dataset, link=jb.Link(compute_scaled_logs))
    assert_allclose(second.coef, first.coef / 2)
    assert_allclose(first.predict(dataset), second.predict(dataset))
    with pytest.raises(jb.InputError, match="differs from the one that was pickled"):
        pickle.loads(pickled).predict(dataset)


def test_unhashable_callable_is_accepted_as_a_link(dataset):
    fit = jb.fit("y ~ x", dataset, link=jb.Link(UnhashableLogit(2.0)))
    assert_allclose(fit.coef, jb.fit("y ~ x", dataset).coef / 2)


def test_effects_are_nan_where_the_link_leaves_the_unit_interval():
    fit = jb.fit("y ~ x", {"y": [1, 2, 4], "x": [0, 1, 2]}, trials=20, link=LOG_LINK)
    for table in (fit.average_predictions(at={"x": [2, 9]}), fit.effects(at={"x": [2, 9]})):
        assert table.estimate.isna().tolist() == [False, True]
