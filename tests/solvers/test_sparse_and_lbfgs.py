"""Fits with sparse matrices, high-cardinality factors or L-BFGS match dense Newton fits."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse

import jaxbin as jb
from jaxbin.data.formula import contrasts
from jaxbin.execution.sources.numpy_blocks import SparseBlock
from tests.support.assertions import assert_same_estimates, assert_same_fit, assert_same_table
from tests.support.generators import make_dataset

pytestmark = pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")


@pytest.fixture
def fit_sparse_and_dense(monkeypatch):
    """Return a function that fits with sparse and with dense factors, and compares the fits."""

    def fit_and_compare(formula, data, fit_function=jb.fit, **options):
        sparse_fit = fit_function(formula, data, **options)
        with monkeypatch.context() as patch:
            patch.setattr(contrasts, "_MAX_DENSE_LEVELS", 10**6)
            dense_fit = fit_function(formula, data, **options)
        assert sparse_fit._model.design.x.is_sparse > dense_fit._model.design.x.is_sparse
        assert_same_estimates(sparse_fit.coef, sparse_fit.se, dense_fit.coef, dense_fit.se)
        assert sparse_fit.terms == dense_fit.terms
        return sparse_fit, dense_fit

    return fit_and_compare


@pytest.fixture(scope="module")
def data():
    return make_dataset(9001)


def test_sparse_factor_matches_statsmodels_with_every_solver(data):
    expected = sm.Logit.from_formula("y ~ C(firm) + x", data).fit(disp=0, tol=1e-12)
    for solver in ("auto", "newton", "lbfgs"):
        actual = jb.fit("y ~ C(firm) + x", data, solver=solver)
        assert_same_estimates(actual.coef, actual.se, expected.params, expected.bse)


@pytest.mark.parametrize(
    "terms",
    [
        "x * C(firm) + z",
        "C(firm):region + x",
        "0 + C(firm) + C(year) + x",
        "x + C(firm, contr.sum)",
        "x + C(firm, contr.treatment(7))",
        "x + C(firm) + C(firm // 10) + I(firm / 3) + z",
        "C(firm) + year + I(year**2) + I(year**3)",
        "C(firm) + I(x + 1e4) + z",
        "C(firm) * I(x + 1e5)",
        "C(firm) * (year + I(year**2))",
        "C(firm) + C(firm):I(x + 1e6)",
    ],
)
def test_sparse_terms_match_dense_terms(fit_sparse_and_dense, data, terms):
    sparse_fit, dense_fit = fit_sparse_and_dense(f"y ~ {terms}", data)
    np.testing.assert_allclose(sparse_fit.predict(data[:3]), dense_fit.predict()[:3], atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"link": "probit", "information": "expected", "offset": "shift", "freq_weights": "w"},
        {"link": "stukel", "vcov": "robust", "information": "opg"},
        {"link": "cloglog", "vcov": "HC3"},
        {"cluster": ["year", "region"]},
        {"cluster": "firm", "sampling_weights": "sw"},
        {"firth": True},
        {"ridge": 5.0},
    ],
)
def test_sparse_fit_matches_dense_fit_with_each_option(fit_sparse_and_dense, data, options):
    fit_sparse_and_dense("y ~ x + C(firm) + z", data, **options)


@pytest.mark.parametrize("all_zero_firms", [[], [3, 9], [0, 5]])
def test_sparse_postestimation_matches_dense_with_separated_levels(
    fit_sparse_and_dense, data, all_zero_firms
):
    # The `all_zero_firms` have only failures. If there are any, firm 20 has only successes.
    y = data.y * ~data.firm.isin(all_zero_firms) | (data.firm == 20) * bool(all_zero_firms)
    data = data.assign(y=y)
    sparse_fit, dense_fit = fit_sparse_and_dense("y ~ x * flag + C(firm) + C(year)", data)
    assert sparse_fit.status == ("separated" if all_zero_firms else "converged")
    table_builders = [
        lambda fit: fit.effects(),
        lambda fit: fit.effects("x", at={"flag": 1}, by="region"),
        lambda fit: fit.effects(["x", "firm"], at="mean"),
        lambda fit: fit.predictions(data),
        lambda fit: fit.influence(),
        lambda fit: fit.term_tests("score")[:2],
        lambda fit: fit.term_tests()[:2],
        lambda fit: fit.bootstrap(3, seed=0).interval(),
        lambda fit: pickle.loads(pickle.dumps(fit)).goodness().to_frame(),
        lambda fit: pd.DataFrame([fit.link_test().statistic]),
    ]
    for build_table in table_builders:
        assert_same_table(build_table(sparse_fit), build_table(dense_fit))


@pytest.mark.parametrize("level_count", [70, 150])
def test_fit_by_with_many_levels_matches_a_single_fit(data, level_count):
    data = data.assign(firm=data.index % level_count)
    fits = jb.fit_by("y ~ x + C(firm)", data, "flag", vcov="HC0")
    single_fit = jb.fit("y ~ x + C(firm)", data[data.flag == 1], vcov="HC0")
    assert_same_estimates(fits.coef[1], fits.se[1], single_fit.coef, single_fit.se)


def test_sparse_linear_probability_model_matches_dense(fit_sparse_and_dense, data):
    fit_sparse_and_dense("y ~ x + C(firm)", data, jb.fit_lpm, cluster="year")


def test_dense_dummy_matrix_is_not_allocated():
    data = make_dataset(200_000).assign(firm=lambda d: d.index % 400)
    jb.fit("y ~ x + C(firm)", data)
    tracemalloc.start()
    jb.fit("y ~ x + C(firm)", data, cluster="year")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200_000 * 400  # The size of the dummy matrix at one byte per element.


@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_matrix, sparse.dok_array])
@pytest.mark.parametrize("row_count", [300, 9001])
def test_scipy_sparse_input_matches_dense_input(data, sparse_type, row_count):
    rng, data = np.random.default_rng(2), data[:row_count]
    X = rng.standard_normal((row_count, 60)) * (rng.random((row_count, 60)) < 0.1)
    X = np.c_[X, X[:, 0] - X[:, 1], np.zeros(row_count), data.x, np.full(row_count, 3), data.flag]
    sparse_fit = jb.fit_arrays(sparse_type(X), data.y, vcov="HC0")
    dense_fit = jb.fit_arrays(X, data.y, vcov="HC0")
    assert_same_fit(sparse_fit, dense_fit)
    np.testing.assert_allclose(
        sparse_fit.predict(sparse_type(X[:4])), dense_fit.predict()[:4], atol=1e-7
    )
    assert_same_table(sparse_fit.effects(["x3", "x64"]), dense_fit.effects(["x3", "x64"]))
    assert_same_table(sparse_fit.effects("x3", at="median"), dense_fit.effects("x3", at="median"))


def test_duplicate_entries_are_summed_without_mutating_the_input():
    X = sparse.csr_array(([1.0, 1, 1, 2], [0, 0, 0, 0], [0, 2, 3, 3, 4]), shape=(4, 1))
    fit = jb.fit_arrays(X, [4, 3, 1, 2], trials=5)
    assert_same_fit(fit, jb.fit_arrays([2, 1, 0, 2], [4, 3, 1, 2], trials=5))
    assert X.nnz == 4


def test_nan_entry_raises_with_its_column_and_row():
    with pytest.raises(jb.InputError, match="'x1' holds nan at position 2"):
        jb.fit_arrays(sparse.csr_array([[1, 0], [0, 1], [0, np.nan], [0, 0]]), [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z + year + region", {}),
        ("y ~ 0 + x + z", {"link": "cauchit", "offset": "shift"}),
        ("k ~ x + z", {"trials": "m", "ridge": 30, "link": "probit"}),
        ("y ~ x + z", {"firth": True}),
        ("y ~ x + z", {"link": "stukel"}),
        ("y ~ x + z + I(x + z)", {}),
        ("y ~ year + I(year**2) + I(year**3)", {}),
        ("I(y * flag) ~ x + flag", {}),
        ("I(x > 0) ~ x", {}),
    ],
)
def test_lbfgs_matches_newton(data, formula, options):
    fits = (jb.fit(formula, data, solver=solver, **options) for solver in ("lbfgs", "newton"))
    assert_same_fit(*fits)


@pytest.mark.parametrize("row_count", [8001, 9001, 12_001])
def test_lbfgs_evaluates_one_hessian(row_count, monkeypatch):
    data, block_sizes, compute_gram = make_dataset(row_count), [], SparseBlock.compute_gram

    def record_block_size(self, weights):
        block_sizes.append(len(weights))
        return compute_gram(self, weights)

    monkeypatch.setattr(SparseBlock, "compute_gram", record_block_size)
    jb.fit("y ~ x + z + C(firm)", data, solver="lbfgs")
    assert sum(block_sizes) == len(data)


def test_lbfgs_supports_batches_and_max_iter_and_unknown_solver_raises(data):
    lbfgs, newton = (jb.fit_by("y ~ x + z", data, "region", solver=s) for s in ("lbfgs", "auto"))
    assert_same_estimates(lbfgs.coef, lbfgs.se, newton.coef, newton.se)
    with pytest.raises(jb.ConvergenceError, match="max_iter=2"):
        jb.fit("y ~ x + z", data, solver="lbfgs", max_iter=2)
    with pytest.raises(jb.InputError, match="'auto', 'newton', 'lbfgs'"):
        jb.fit("y ~ x", data, solver="adam")
