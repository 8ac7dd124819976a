"""Fits of large data, which use a pilot sample and threads, match a NumPy Newton reference."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_ndtr

import jaxbin as jb
from jaxbin.execution.sources import cpu
from tests.support.generators import simulate_arrays


def assert_matches_newton_reference(fit, X, y, link="logit", weights=1, offset=0):
    """Assert that a Newton step from `fit.coef` is negligible, and that `fit.se` is exact."""
    X = np.c_[np.ones(len(X)), np.asarray(X, float)]
    Q, R = np.linalg.qr(X)
    sign, coef = 2.0 * y - 1, fit.coef.to_numpy()
    z = sign * (X @ coef + offset)
    if link == "logit":
        gradient, curvature = expit(-z), expit(z) * expit(-z)
    else:
        gradient = np.exp(-(z**2) / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)
        curvature = gradient * (gradient + z)
    inverse, R_inverse = np.linalg.inv(Q.T * (weights * curvature) @ Q), np.linalg.inv(R)
    std_errors = np.sqrt(np.diag(R_inverse @ inverse @ R_inverse.T))
    step = R_inverse @ inverse @ (Q.T @ (weights * sign * gradient))
    assert np.abs(step / std_errors).max() < 1e-7
    assert_allclose(fit.se, std_errors, rtol=3e-7)


def sort_by_outcome(X, y):
    order = np.argsort(y)
    return X[order], y[order]


def make_events_rare(X, y):
    return X, y & (np.random.default_rng(1).random(len(y)) < 0.001)


def insert_rare_indicator(X, y):
    X[:, 2] = 0
    X[np.random.default_rng(1).choice(len(X), 12), 2] = 1
    return X, y


def correlate_columns(X, y):
    return X[:, :1] + 0.003 * X, y


def make_nearly_collinear(X, y):
    return X[:, :1] + 1e-5 * X, y


def make_heavy_tailed(X, y):
    return X / np.random.default_rng(1).standard_normal(X.shape), y


def insert_periodic_column(X, y):
    X[:, 0] = np.arange(len(X)) % 11 == 0
    return X, y


def make_read_only(X, y):
    X.flags.writeable = y.flags.writeable = False
    return X, y


TRANSFORMS = {
    "sorted_by_outcome": sort_by_outcome,
    "rare_events": make_events_rare,
    "rare_indicator": insert_rare_indicator,
    "correlated": correlate_columns,
    "nearly_collinear": make_nearly_collinear,
    "heavy_tailed": make_heavy_tailed,
    "periodic": insert_periodic_column,
    "read_only": make_read_only,
    "identity": lambda X, y: (X, y),
    "fortran": lambda X, y: (np.asfortranarray(X), y),
    "float32": lambda X, y: (X.astype(np.float32), y),
    "int8": lambda X, y: ((3 * X).astype(np.int8), y),
    "reversed": lambda X, y: (X[::-1, ::-1], y[::-1]),
    "frame": lambda X, y: (pd.DataFrame(X), y),
}


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_large_fit_matches_the_reference_and_preserves_its_input(transform, link):
    X, y = TRANSFORMS[transform](*simulate_arrays(250_003, 6, link))
    original_X = np.array(X)
    assert_matches_newton_reference(jb.fit_arrays(X, y, link=link), X, y, link)
    assert np.array_equal(X, original_X)


@pytest.mark.parametrize("misalignment", range(8))
def test_every_row_is_summed_once_at_any_memory_alignment(misalignment):
    X, y = simulate_arrays(200_000 + 131 * misalignment, 6)
    misaligned_X = np.empty(X.size + 8)[misalignment:][: X.size].reshape(X.shape)
    misaligned_X[:] = X
    assert_matches_newton_reference(jb.fit_arrays(misaligned_X, y), X, y)


@pytest.mark.parametrize("thread_count", [1, 5])
def test_fit_matches_the_reference_at_any_thread_count(thread_count, configure):
    configure(thread_count=thread_count)
    X, y = simulate_arrays(200_000, 6)
    assert_matches_newton_reference(jb.fit_arrays(X, y), X, y)


def test_fit_with_weights_and_an_offset_matches_the_reference():
    X, y = simulate_arrays(200_000, 6)
    weights, offset = np.arange(len(X)) % 4, np.sin(np.arange(len(X)))
    fit = jb.fit_arrays(X, y, freq_weights=weights, offset=offset)
    assert_matches_newton_reference(fit, X, y, weights=weights, offset=offset)


@pytest.mark.parametrize("shape", [(1200, 100), (25_000, 100), (6000, 250)])
def test_wide_design_matches_the_reference(shape):
    X, y = simulate_arrays(*shape)
    assert_matches_newton_reference(jb.fit_arrays(X, y), X, y)


def test_aliased_column_is_dropped_from_a_large_fit():
    X, y = simulate_arrays(200_000, 5)
    fit, expected = jb.fit_arrays(np.c_[X, X[:, 0] - X[:, 1]], y), jb.fit_arrays(X, y)
    assert_allclose(fit.coef, [*expected.coef, np.nan], rtol=1e-8)
    assert_allclose(fit.se, [*expected.se, np.nan], rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_outside_the_pilot_sample_raises(value):
    X, y = simulate_arrays(200_000, 6)
    X[199_999, 4] = value
    with pytest.raises(jb.InputError, match=f"'x4' holds {value} at position 199999"):
        jb.fit_arrays(X, y)


def test_tall_fit_evaluates_one_hessian_over_all_rows(monkeypatch):
    has_hessian, reduce_blocks = [], cpu.ThreadedSource.reduce_blocks

    def record_pass(self, likelihood, params):
        if len(self.row_data.x) == len(X):
            has_hessian.append(likelihood.information is not None)
        return reduce_blocks(self, likelihood, params)

    monkeypatch.setattr(cpu.ThreadedSource, "reduce_blocks", record_pass)
    X, y = simulate_arrays(300_000, 6)
    jb.fit_arrays(X, y)
    assert has_hessian.count(True) == 1
    assert len(has_hessian) <= 6  # The number of passes over all rows.
