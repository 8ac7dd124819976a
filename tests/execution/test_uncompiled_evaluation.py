"""The NumPy translation of row functions, and windowed draws, against their compiled originals."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from jaxbin.core.links import LINKS
from jaxbin.core.sampling import (
    DataGenerator,
    ExponentialSampler,
    OutcomeSampler,
    UnitResampler,
    sample_window_units,
)
from jaxbin.core.windowed_keys import WINDOW_LENGTH
from jaxbin.execution import link_evaluation, row_functions
from jaxbin.execution.random_draws import MAX_COUNTED_ROWS, draw_replicates, draw_rows

EVALUATORS = [
    link_evaluation.compute_log_probabilities,
    link_evaluation.compute_link_hessians,
    link_evaluation.compute_densities,
]


@pytest.mark.parametrize("name", LINKS)
def test_builtin_links_run_in_numpy_with_the_compiled_results(name, monkeypatch):
    link, shapes = LINKS[name], [0.3, -0.2]
    eta = np.r_[np.linspace(-9, 9, 73), -30, 30, -np.inf, np.inf, np.nan]
    expected = [
        evaluate(link, np.resize(eta, row_functions.MAX_NUMPY_LENGTH + 1), shapes)[..., : eta.size]
        for evaluate in EVALUATORS
    ]
    monkeypatch.delattr(row_functions, "_evaluate_compiled")
    for evaluate, values in zip(EVALUATORS, expected, strict=True):
        assert_allclose(evaluate(link, eta, shapes), values, rtol=1e-11, atol=1e-15)


def test_link_with_an_untranslated_primitive_is_compiled():
    link = jb.Link(lambda eta: tuple(map(jax.scipy.special.log_ndtr, (eta, -eta))))
    eta = np.linspace(-3, 3, 7)
    actual, expected = (EVALUATORS[0](each, eta, ()) for each in (link, LINKS["probit"]))
    assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("method", "row_count"), [("probability", 1), ("latent", 48), ("utility", 101)]
)
def test_windows_reproduce_the_draws_of_a_threefry_key(method, row_count):
    outcomes, args = OutcomeSampler(LINKS["logit"], method), (np.array([0.2, 1, -1]), None)
    whole, window = (DataGenerator(outcomes, n, details=True) for n in (row_count, WINDOW_LENGTH))
    seed, replicates = 2**40 + 7, np.r_[:700, 2**31 + 5]
    expected = draw_replicates(whole, seed, replicates, None, row_count, *args)
    actual = draw_rows(window, seed, replicates, (row_count, 3), *args)
    assert actual.keys() == expected.keys()
    for name in ("columns", "y", "unusable"):
        assert_array_equal(actual.pop(name), expected[name])
    for name, values in actual.items():
        assert_allclose(values, expected[name], rtol=1e-13, atol=1e-13)


def test_replicate_may_span_several_calls():
    row_count, replicates = 300_001, np.array([3, 1])
    actual = draw_rows(ExponentialSampler(WINDOW_LENGTH), 5, replicates, (row_count, 1))
    expected = draw_replicates(ExponentialSampler(row_count), 5, replicates, None, row_count)
    assert_allclose(actual, expected, rtol=1e-15)


def test_equal_rows_in_different_blocks_have_equal_predictions():
    X = np.resize(np.linspace(-3, 3, 200), row_functions.BUFFER_LENGTH + 200)
    fit = jb.fit_arrays(X, np.random.default_rng(0).logistic(size=X.size) < X)
    for values in (fit.predict(), fit.predict(X), fit.predictions().estimate):
        assert values.nunique() == 200


@pytest.mark.parametrize(
    ("row_count", "replicate_count"), [(1, 3), (1001, 900), (MAX_COUNTED_ROWS, 2)]
)
def test_counts_from_windows_equal_those_of_the_resampler(row_count, replicate_count):
    replicates, resampler = np.arange(replicate_count), UnitResampler(row_count, row_count)
    actual = draw_rows(
        sample_window_units, 5, replicates, (row_count, 1), row_count, counts_rows=True
    )
    assert_array_equal(
        actual, draw_replicates(resampler, 5, replicates, None, row_count, 0, row_count, None)
    )
