"""Batches of small random problems, mostly separated or collinear, against single fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from jaxbin.batch import solver
from tests.support import oracle
from tests.support.assertions import assert_member_matches, call_without_warnings


def make_random_batch(seed, member_count):
    rng = np.random.default_rng(seed)
    link, row_count = oracle.LINKS[seed % 5], rng.choice([8, 15, 40, 120])
    column_samplers = [
        lambda: rng.standard_normal((member_count, row_count)),
        lambda: rng.random((member_count, row_count)) < 0.15,
        lambda: rng.integers(-2, 3, (member_count, row_count)),
        lambda: rng.standard_t(2, (member_count, row_count)),
    ]
    X = np.stack(
        [
            np.ones((member_count, row_count)),
            *(column_samplers[k]() for k in rng.integers(4, size=4)),
        ],
        axis=2,
    )
    if rng.random() < 0.4:  # A factor, whose baseline may be absent or separated.
        X[..., 3:] = rng.choice(3, (member_count, row_count, 1), p=[0.15, 0.5, 0.35]) == [1, 2]
    offset = rng.choice([0, 1]) * rng.standard_normal((member_count, row_count))
    eta = np.einsum("bnp,bp->bn", X, rng.standard_normal((member_count, 5))) * rng.choice([0.5, 2])
    trials = rng.integers(1, rng.choice([2, 2, 4]), (member_count, row_count))
    y = rng.binomial(trials, oracle.CDF[link](eta + offset))
    weights = rng.integers(*[(1, 2), (0, 3), (1, 1000)][rng.integers(3)], (member_count, row_count))
    X[..., 1:] *= 10.0 ** (rng.integers(-5, 6, 4) * (rng.random() < 0.3))
    return link, X, y, {"trials": trials, "freq_weights": weights, "offset": offset}


def assert_batch_matches_single_fits(seed, member_count=40, firth=False):
    link, X, y, options = make_random_batch(seed, member_count)
    fits = jb.fit_many(X, y, link=link, firth=firth, progress=False, **options)
    predictions = fits.predict()
    for i in range(member_count):
        member_options = {name: values[i] for name, values in options.items()}
        weights = member_options["freq_weights"]
        if (weights * y[i]).any() and (weights * (member_options["trials"] - y[i])).any():
            try:
                single = call_without_warnings(
                    jb.fit_arrays, X[i], y[i], link=link, firth=firth, **member_options
                )
            except jb.ConvergenceError:
                assert fits.status[i] == "not_converged"
                continue
            assert_member_matches(fits, i, single, oracle.find_estimable_columns(X[i, weights > 0]))
            assert_allclose(predictions[i, weights > 0], single.predict()[weights > 0], atol=1e-6)
        elif weights.any():
            assert fits.status[i] == ("converged" if firth else "separated")
    return fits


@pytest.mark.parametrize("seed", range(25))
def test_members_agree_with_single_fits(seed):
    assert_batch_matches_single_fits(seed)


@pytest.mark.parametrize("seed", range(0, 30, 5))
def test_penalized_members_agree_with_single_fits(seed):
    assert_batch_matches_single_fits(seed, firth=True)


def test_few_irregular_members_fall_back_to_a_single_fit(monkeypatch):
    single_fit_calls, solve = [], solver.solve_member
    monkeypatch.setattr(
        solver, "solve_member", lambda *args: single_fit_calls.append(1) or solve(*args)
    )
    irregular_count = 0
    for seed in range(0, 50, 5):
        _, X, y, options = make_random_batch(seed, 100)
        fits = jb.fit_many(X, y, progress=False, **options)
        irregular_count += (~np.isfinite(fits.coef)).any(axis=1).sum()
    assert irregular_count > 200
    assert len(single_fit_calls) < 0.05 * irregular_count
