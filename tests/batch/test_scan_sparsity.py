"""Scans that use the sparsity of rare candidates, or take sparse matrices, match dense fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import jaxbin as jb
from jaxbin.batch.scan import rare_candidates
from tests.support.assertions import assert_same_estimates, assert_same_table

ROW_COUNT, FORMULA = 8000, "y ~ age + I(age**2) + x"
EDGE_CASES = [
    "no carriers",
    "no events",
    "only events",
    "opposed signs",
    "strong",
    "aliased",
    "infinite",
]


@pytest.fixture(scope="module")
def data():
    """A frame, and candidates of which the first are the `EDGE_CASES`. Some have missing values."""
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(
        {"age": rng.uniform(1940, 2000, ROW_COUNT), "x": rng.normal(size=ROW_COUNT)}
    )
    frame["y"] = 1 * (frame.x / 2 - 1.5 > rng.logistic(size=ROW_COUNT))
    frame["w"], frame["t"] = rng.integers(0, 3, ROW_COUNT), rng.normal(0, 0.2, ROW_COUNT)
    frame.loc[::50, "x"] = np.nan
    candidates = 1.0 * rng.binomial(2, np.geomspace(3e-4, 0.1, 40), (ROW_COUNT, 40))
    cases, controls = (np.flatnonzero(frame.y == value)[:300] for value in (1, 0))
    candidates[:, :6] = 0
    candidates[controls[:25], 1], candidates[cases[:6], 2] = 1 + np.arange(25) % 2, 1
    candidates[cases[:5], 3], candidates[controls[:5], 3] = -0.5, 1.5
    candidates[[*cases, *controls[:30]], 4], candidates[:, 5], candidates[1, 6] = 1, 3, np.inf
    candidates[:, 8::3][rng.random((ROW_COUNT, 11)) < 0.003] = np.nan
    return frame, candidates


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"link": "probit", "freq_weights": "w", "offset": "t"},
        {"firth": True},
        {"firth": False, "test": "wald"},
    ],
    ids=["default", "probit", "firth", "unpenalized"],
)
def test_rare_candidates_match_dense_fits(data, options, configure, monkeypatch):
    fitted_masks, solve = [], rare_candidates.RareCandidateSolver.__call__

    def record_fits(*args):
        fitted_masks.append((fits := solve(*args)).is_fitted)
        return fits

    monkeypatch.setattr(rare_candidates.RareCandidateSolver, "__call__", record_fits)
    actual = jb.scan(FORMULA, *data, **options)
    assert np.concatenate(fitted_masks).sum() >= 15
    configure(min_rare_scan_rows=10**9)
    expected = jb.scan(FORMULA, *data, **options)
    assert_same_estimates(actual.estimate, actual.std_error, expected.estimate, expected.std_error)
    assert_allclose(actual.statistic, expected.statistic, rtol=1e-6, atol=1e-6)
    columns = ["nobs", "carriers", "carrier_events", "status", "firth"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])


def test_rare_candidate_matches_statsmodels(data):
    frame, candidate = data[0].assign(x=data[0].x.fillna(0)), data[1][:, 21]
    X = np.column_stack([np.ones(ROW_COUNT), frame.x, candidate])
    full, null = (sm.Logit(frame.y.to_numpy(), x).fit(disp=0, tol=1e-12) for x in (X, X[:, :2]))
    actual = jb.scan("y ~ x", frame, candidate)
    assert_same_estimates(actual.estimate, actual.std_error, full.params[-1:], full.bse[-1:])
    assert_allclose(actual.statistic, 2 * (full.llf - null.llf), atol=1e-7)


@pytest.mark.parametrize(
    "options", [{}, {"test": "score"}, {"vcov": "HC1"}], ids=["lr", "score", "robust"]
)
def test_sparse_matrix_matches_the_array(data, options):
    frame, candidates = data
    expected = jb.scan(FORMULA, frame, candidates, **options)
    assert_same_table(jb.scan(FORMULA, frame, sparse.csr_matrix(candidates), **options), expected)


def test_sparse_duplicates_zeros_and_sentinels_are_read_without_being_changed(data):
    frame, dense = data[0], np.nan_to_num(data[1][:, 7:], nan=-9).astype(np.int8)
    entries = sparse.csc_array(dense)
    values = np.column_stack([entries.data - 1, np.ones_like(entries.data)]).ravel()
    matrix = sparse.csc_array((values, entries.indices.repeat(2), 2 * entries.indptr), dense.shape)
    original = matrix.data.copy()
    assert_same_table(
        jb.scan("y ~ age", frame, matrix, missing=-9), jb.scan("y ~ age", frame, data[1][:, 7:])
    )
    assert np.array_equal(matrix.data, original)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((3, ROW_COUNT), {}, "Transpose them"), ((ROW_COUNT, 3), {"missing": 0}, "missing=0")],
)
def test_invalid_sparse_candidates_raise(data, shape, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.scan(FORMULA, data[0], sparse.csc_array(shape), **options)
