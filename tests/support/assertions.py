"""Assertions that two ways of fitting the same data agree."""

import warnings

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb

ESTIMATE_COLUMNS = ["estimate", "std_error"]


def call_without_warnings(function, *args, **options):
    """Call `function` with `SeparationWarning` ignored. Other warnings remain errors."""
    with warnings.catch_warnings(action="ignore", category=jb.SeparationWarning):
        return function(*args, **options)


def assert_same_model(actual, expected):
    """Assert that two fits are the same model, possibly under different parameterizations."""
    assert (actual.nobs, actual.rank) == (expected.nobs, expected.rank)
    assert_allclose(actual.loglik, expected.loglik, rtol=1e-9)


def assert_same_fit(actual, expected):
    """Assert that two fits have the same terms, status, row count, estimates and likelihood."""
    assert (actual.terms, actual.status, actual.nobs) == (
        expected.terms,
        expected.status,
        expected.nobs,
    )
    assert_same_estimates(actual.coef, actual.se, expected.coef, expected.se)
    assert_allclose(actual.loglik, expected.loglik, rtol=1e-9, atol=1e-8)


def assert_same_estimates(coef, se, expected_coef, expected_se):
    """Assert agreement to 1e-6 of a standard error, with the same infinite and NaN entries."""
    coef, expected_coef, scale = map(np.asarray, (coef, expected_coef, expected_se))
    scale = np.where(scale > 0, scale, 1)
    assert_allclose(coef / scale, expected_coef / scale, rtol=0, atol=1e-6)
    assert_allclose(se, expected_se, rtol=1e-6)


def assert_same_table(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-8, check_dtype=False)


def assert_estimates_match(coef, se, single_fit, estimable=True):
    """Assert that `coef` and `se` are those of `single_fit`, to 1e-6 of a standard error.

    Infinite and NaN entries must be equal, and `coef` must be NaN outside the mask `estimable`.
    With `se=None`, only the coefficients are compared.
    """
    expected = np.where(estimable, single_fit.coef, np.nan)
    is_finite, expected_se = np.isfinite(expected), single_fit.se.to_numpy()
    assert_array_equal(coef[~is_finite], expected[~is_finite])
    assert (np.abs(coef[is_finite] - expected[is_finite]) <= 1e-6 * expected_se[is_finite]).all()
    if se is not None:
        assert_allclose(se, np.where(is_finite, expected_se, np.nan), rtol=1e-6)


def assert_member_matches(fits, index, single_fit, estimable=True):
    """Assert that batch member `index` equals `single_fit`.

    Other tests check single fits against the oracle.
    """
    assert fits.status[index] == single_fit.status
    assert_estimates_match(fits.coef[index], fits.se[index], single_fit, estimable)
    assert_allclose(
        fits.loglik[index], single_fit.loglik, rtol=1e-9, atol=1e-6 if single_fit.firth else 1e-8
    )
    assert_allclose(fits.nobs[index], single_fit.nobs)
