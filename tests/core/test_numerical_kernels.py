"""The accuracy of jaxbin's elementary functions and symmetric matrix inverse."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxbin.core import special
from jaxbin.core.linalg import invert_symmetric
from jaxbin.execution.compilation import jit_on_host


def test_log_and_log1p_agree_with_mpmath():
    rng = np.random.default_rng(0)
    small_values = 10 ** rng.uniform(-300, 0, 500)
    x = np.concatenate([small_values, 1 / small_values, rng.uniform(0, 3, 2000)])
    log1p_inputs = np.concatenate([x, -small_values, rng.uniform(-1, 0, 500)])
    with mp.workdps(40):
        assert_allclose(jit_on_host()(special.log)(x), [float(mp.log(v)) for v in x], rtol=5e-16)
        expected = [float(mp.log1p(v)) for v in log1p_inputs]
    assert_allclose(jit_on_host()(special.log1p)(log1p_inputs), expected, rtol=5e-16)
    edge_results = jit_on_host()(special.log)(np.array([0, 1, np.inf, np.nan]))
    assert_array_equal(edge_results, [-np.inf, 0, np.inf, np.nan])


def test_exp_agrees_with_mpmath():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-708, 709, 1000), rng.uniform(-2, 2, 1000)])
    with mp.workdps(40):
        assert_allclose(jit_on_host()(special.exp)(x), [float(mp.exp(v)) for v in x], rtol=5e-16)
    edge_results = jit_on_host()(special.exp)(np.array([-np.inf, -800, 0, 800, np.inf, np.nan]))
    assert_array_equal(edge_results, [0, 0, 1, np.inf, np.inf, np.nan])


def test_arccot_agrees_with_mpmath():
    rng = np.random.default_rng(0)
    t = np.concatenate([10 ** rng.uniform(-300, 300, 500), rng.uniform(0, 4, 1500), [0, np.inf]])
    with mp.workdps(40):
        expected = [float(mp.acot(v)) for v in t]
    assert_allclose(jit_on_host()(special.arccot)(t), expected, rtol=7e-16)


@pytest.mark.parametrize("dimension", [1, 5, 32, 33, 100, 1030])
def test_inverse_of_the_active_submatrix_is_scale_invariant(dimension):
    rng = np.random.default_rng(dimension)
    x = rng.standard_normal((2 * dimension, dimension)) + 3 * rng.standard_normal(
        (2 * dimension, 1)
    )
    gram, scales = x.T @ x, 10.0 ** rng.integers(-30, 30, dimension)
    active_mask = np.arange(dimension) % 7 != 3
    submatrix = np.ix_(active_mask, active_mask)
    upper_triangle = np.triu(gram) * scales * scales[:, None]
    inversion = jit_on_host()(invert_symmetric)(upper_triangle, active_mask)
    inverse, inflation, is_definite, log_determinant = inversion
    assert is_definite
    expected = np.zeros_like(gram)
    expected[submatrix] = np.linalg.inv(gram[submatrix])
    assert_allclose(inverse * scales * scales[:, None], expected, atol=1e-12)
    assert_allclose(inflation, np.max(np.diag(expected) * np.diag(gram)))
    log_scale = np.log(scales[active_mask]).sum()
    assert_allclose(log_determinant, np.linalg.slogdet(gram[submatrix])[1] + 2 * log_scale)


@pytest.mark.parametrize("dimension", [2, 50])
@pytest.mark.parametrize(("row", "column", "value"), [(0, -1, 1.5), (-1, -1, -1)])
def test_indefinite_matrix_is_flagged_and_has_a_definite_inverse(dimension, row, column, value):
    matrix = np.eye(dimension)
    matrix[row, column] = value
    inverse, _, is_definite, _ = jit_on_host()(invert_symmetric)(matrix, np.ones(dimension, bool))
    assert not is_definite
    assert np.linalg.eigvalsh(inverse).min() > 0
