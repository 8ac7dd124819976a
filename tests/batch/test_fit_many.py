"""`jb.fit_many`: batches of fits from arrays."""

import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from jaxbin.batch import solver as batch_solver
from tests.support import oracle
from tests.support.assertions import assert_member_matches, call_without_warnings
from tests.support.generators import simulate_arrays, simulate_batch, simulate_scobit
from tests.support.links import evaluate_scobit_link


@pytest.fixture
def forbid_single_fit_fallback(monkeypatch):
    monkeypatch.setattr(
        batch_solver, "solve_member", lambda *_: pytest.fail("A member fell back to a single fit.")
    )


@pytest.mark.parametrize("link", oracle.LINKS)
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "per_member"])
def test_members_equal_single_fits(link, shared, forbid_single_fit_fallback):
    X, y = simulate_batch(37, 150, 4, link)
    fits = jb.fit_many(X[0] if shared else X, y, link=link)
    assert fits.terms == ("Intercept", "x0", "x1", "x2", "x3")
    assert (fits.iterations > 0).all()
    for i in range(len(y)):
        single = jb.fit_arrays(X[0 if shared else i], y[i], link=link)
        assert_member_matches(fits, i, single)
        assert_allclose(fits.vcov[i], single.vcov, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("batched", ["X", "y", "trials", "offset", "freq_weights"])
def test_any_argument_can_have_the_batch_axis(batched):
    rng, (X, _) = np.random.default_rng(0), simulate_batch(5, 60, 4)
    arrays = {"X": X, "y": rng.integers(0, 3, (5, 60)), "trials": rng.integers(3, 6, (5, 60))}
    arrays |= {"offset": rng.normal(size=(5, 60)), "freq_weights": rng.integers(0, 3, (5, 60))}
    fits = jb.fit_many(**{k: v if k == batched else v[0] for k, v in arrays.items()})
    for i in range(5):
        single = jb.fit_arrays(**{k: v[i if k == batched else 0] for k, v in arrays.items()})
        assert_member_matches(fits, i, single)
        assert_allclose([fits[i].aic, fits[i].deviance], [single.aic, single.deviance])
        assert_allclose(fits.predict()[i], single.predict(), rtol=1e-7)


@pytest.mark.parametrize(
    ("n", "p", "shared"),
    [(400, 14, True), (400, 15, False), (500, 40, True), (500, 40, False), (70_000, 4, False)],
)
def test_wide_and_tall_members_match_single_fits(n, p, shared):
    X, y = simulate_batch(3, n, p)
    fits = jb.fit_many(X[0] if shared else X, y)
    for i in range(3):
        assert_member_matches(fits, i, jb.fit_arrays(X[0 if shared else i], y[i]))


def test_invalid_member_is_flagged_and_does_not_affect_others():
    X, y = simulate_batch(40, 80, 4)
    offset, weights, y = np.zeros((40, 80)), np.ones((40, 80)), y.astype(float)
    clean = jb.fit_many(X, y, offset=offset, freq_weights=weights)
    y[1] = X[1, :, 0] > 0
    X[2, :, 3] = X[2, :, 1] - X[2, :, 2]
    X[3, 5, 0] = y[4, 5] = offset[5, 5] = weights[6, 5] = np.nan
    X[7, 5, 0], y[4, 6], weights[8], y[9] = np.inf, np.inf, 0, 0
    fits = jb.fit_many(X, y, offset=offset, freq_weights=weights)

    assert list(fits.status[:10]) == [
        "converged",
        "separated",
        "converged",
        *["invalid"] * 6,
        "separated",
    ]
    assert fits.counts == {"converged": 32, "separated": 2, "not_converged": 0, "invalid": 6}
    assert_member_matches(fits, 1, call_without_warnings(jb.fit_arrays, X[1], y[1]))
    assert_member_matches(fits, 2, jb.fit_arrays(X[2], y[2]), estimable=np.arange(5) < 2)
    assert np.isnan(fits.coef[3:9]).all()
    assert fits.coef[9, 0] == -np.inf
    for name in ("coef", "vcov", "loglik", "iterations"):
        assert_array_equal(getattr(fits, name)[10:], getattr(clean, name)[10:])
    predictions = fits.predict()
    for i in range(10):
        assert fits[i].status == fits.status[i]
        assert_allclose(fits[i].coef, fits.coef[i], rtol=1e-6)
        assert_allclose(fits[i].predict(), predictions[i], rtol=1e-6)
    assert "'x0' holds nan at position 5" in fits[3].summary()
    assert np.isnan([fits[4].aic, fits[4].bic, fits[4].deviance, fits[4].null_loglik]).all()


def test_members_that_exceed_max_iter_are_nan():
    X, y = simulate_batch(3, 80, 4)
    fits = jb.fit_many(X, y, max_iter=1)
    assert (fits.status == "not_converged").all()
    assert np.isnan(fits.coef).all()
    assert "max_iter=1" in fits[0].summary()


@pytest.mark.parametrize("shared", [True, False])
def test_ill_conditioned_members_need_no_single_fit(shared, forbid_single_fit_fallback):
    X, y = simulate_batch(5, 200, 4)
    X[..., 2] = 2000 + 5 * X[..., 2]
    X[..., 3] = X[..., 2] ** 2
    for firth in (False, True):
        fits = jb.fit_many(X[0] if shared else X, y, firth=firth)
        for i in range(5):
            assert_member_matches(fits, i, jb.fit_arrays(X[0 if shared else i], y[i], firth=firth))


def test_link_with_shapes_matches_single_fits(forbid_single_fit_fallback):
    link, data = jb.Link(evaluate_scobit_link, {"log_power": 0.0}), jb.datasets.beetles()
    x, y = simulate_scobit(500, (4,))
    y = y.astype(float)
    fits = jb.fit_many(x, y, trials=500, link=link)
    assert fits.terms[-1] == "log_power"
    for i in range(4):
        single = jb.fit_arrays(x, y[i], trials=500, link=link)
        assert_member_matches(fits, i, single)
        assert_allclose(fits.predict(data.log_dose)[i], single.predict(data.log_dose.to_numpy()))


def test_equivalent_input_types_agree():
    X, y = simulate_batch(4, 60, 4)
    X = X.astype(np.float32)
    expected = jb.fit_many(X.astype(float), y).coef
    for fits in (
        jb.fit_many(np.asfortranarray(X), y.astype(np.int8)),
        jb.fit_many(jnp.asarray(X), jnp.asarray(y)),
        jb.fit_many(X.tolist(), np.where(y, " Yes", "no")),
        jb.fit_many(X, y + 1, event=2),
        jb.fit_many(X, y, start={"x0": 3}),
        jb.fit_many(np.concatenate([np.ones((4, 60, 1)), X], axis=2), y),
    ):
        assert_allclose(fits.coef, expected, rtol=1e-9)


def test_constant_column_is_detected_despite_missing_values():
    X, y = simulate_batch(3, 60, 5)
    X[..., 0], X[0] = 1, np.nan
    fits = jb.fit_many(X, y)
    assert (len(fits.terms), list(fits.status)) == (5, ["invalid", "converged", "converged"])


def test_tidy_and_predict_match_single_fits_after_pickling():
    X, y = simulate_batch(3, 60, 4)
    frame = pd.DataFrame(X[0], columns=list("abcd"))
    fits = pickle.loads(pickle.dumps(jb.fit_many(frame, y)))
    table, single = fits.tidy(0.9, exponentiate=True), jb.fit_arrays(frame, y[2])
    expected = single.tidy(0.9, exponentiate=True)
    pd.testing.assert_frame_equal(
        table[table.member == 2][expected.columns].reset_index(drop=True),
        expected,
        check_dtype=False,
    )
    assert_allclose(
        fits.predict(frame[::-1].iloc[:, ::-1], "link")[2], single.predict(scale="link")[::-1]
    )
    assert_allclose(fits.predict(X[:, :7])[2], single.predict(X[2, :7]))
    assert_allclose(fits[-1].coef, single.coef)
    assert repr(fits) == "<Fits logit: 3 fits of 5 terms on CPU, 3 converged>"
    with pytest.raises(ValueError, match="read-only"):
        fits.coef[0, 0] = 1


def test_mutated_arrays_are_detected():
    X, y = simulate_batch(3, 60, 4)
    fits = jb.fit_many(X, y)
    X[1, :30] = 0
    for read_data in (fits.predict, lambda: fits[1]):
        with pytest.raises(jb.InputError, match="have changed"):
            read_data()


def test_shared_design_is_not_copied_for_each_member():
    X, _ = simulate_arrays(2000, 14)
    y = np.random.default_rng(0).random((1000, 2000)) < 0.5
    jb.fit_many(X, y[:1])
    tracemalloc.start()
    jb.fit_many(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(y) * X.nbytes / 2


BATCH_X, BATCH_Y = simulate_batch(4, 30, 2)


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        (BATCH_X, BATCH_Y[:3], {}, "y has 3, X has 4"),
        (BATCH_X, BATCH_Y[:, :29], {}, r"y has shape \(4, 29\), but X has 30 rows"),
        (BATCH_X[0], BATCH_Y.T, {}, "Transpose it"),
        (BATCH_X[0], BATCH_Y[0], {}, "Nothing has a first axis"),
        (BATCH_X[None], BATCH_Y, {}, "X has shape"),
        (BATCH_X[:0], BATCH_Y[:0], {}, "X has shape"),
        (BATCH_X[0], BATCH_Y[:0], {}, "above zero"),
        ([BATCH_X[0], BATCH_X[1, :20]], BATCH_Y[:2], {}, "use jb.fit_by"),
        (BATCH_X, BATCH_Y, {"offset": np.ones((2, 30))}, "offset has 2"),
        (BATCH_X, BATCH_Y + 1, {}, "unclear which is the event"),
        (BATCH_X, BATCH_Y * 0.5, {"freq_weights": 2}, "proportions"),
        (BATCH_X, BATCH_Y * 3, {"trials": 2}, "cannot exceed"),
        (BATCH_X, BATCH_Y, {"freq_weights": -np.ones((4, 30))}, "holds -1"),
        (BATCH_X, np.where(BATCH_Y[0], np.nan, 0), {}, "holds nan"),
        (BATCH_X[0] * np.nan, BATCH_Y, {}, "holds nan"),
        (BATCH_X, BATCH_Y, {"offset": np.full(30, np.nan)}, "holds nan"),
        (BATCH_X, BATCH_Y, {"progress": "yes"}, "progress"),
        (
            np.broadcast_to(np.arange(3000.0), (10**5, 30, 3000)),
            BATCH_Y[0],
            {"intercept": False},
            "GiB of memory",
        ),
    ],
)
def test_invalid_input_raises(X, y, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit_many(X, y, **options)
