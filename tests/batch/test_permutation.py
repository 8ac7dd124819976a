"""`Fit.permutation_test`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from scipy.stats import hypergeom

import jaxbin as jb
from jaxbin.batch import permutation
from tests.support.assertions import call_without_warnings
from tests.support.generators import make_dataset, repeat_rows


@pytest.fixture(scope="module")
def data():
    return make_dataset(120, 5)


@pytest.mark.parametrize(
    ("formula", "term", "options"),
    [
        ("y ~ x + z", "z", {}),
        ("y ~ x + region", "region", {"link": "probit", "offset": "shift"}),
        ("y ~ x + z", "z", {"firth": True}),
        ("k ~ x + z", "z", {"trials": "m", "dispersion": 1 + 1e-9}),
    ],
)
def test_statistics_equal_single_fits_of_permuted_residuals(
    data, formula, term, options, monkeypatch
):
    orders, draw_block = {}, permutation._Permuter._draw_block

    def record_block(self, block, size):
        return orders.setdefault(block, draw_block(self, block, size))

    monkeypatch.setattr(permutation._Permuter, "_draw_block", record_block)
    fit = jb.fit(formula, data, **options)
    result = fit.permutation_test(term, 6, seed=1)
    assert_allclose(
        [result.statistic, result.df], fit.joint_test(term).tidy().iloc[0, 1:3].tolist(), rtol=1e-6
    )
    tested, others = (
        pd.get_dummies(data[[term]], drop_first=True).to_numpy(float),
        np.c_[np.ones(120), data.x],
    )
    residuals = tested - others @ np.linalg.lstsq(others, tested)[0]
    arrays = {name: data[v] if v in data else v for name, v in options.items()}
    for statistic, order in zip(result.replicates, orders[0][1:], strict=False):
        refit = jb.fit_arrays(np.c_[data.x, residuals[order]], data[formula[0]], **arrays)
        assert_allclose(statistic, refit.joint_test(list(refit.terms[2:])).statistic, atol=1e-6)
    assert result.p_value == (1 + (result.replicates >= result.statistic).sum()) / 7


def test_a_separated_two_by_two_table_gives_the_exact_conditional_p_value():
    table = pd.DataFrame({"x": [0, 0, 1], "y": [0, 1, 0], "count": [5, 5, 10]})
    fit = call_without_warnings(jb.fit, "y ~ x", table, freq_weights="count")
    result = fit.permutation_test("x", 4000, seed=0)
    assert abs(result.p_value - 2 * hypergeom.pmf(0, 20, 5, 10)) < 3 * result.p_value_mcse
    assert "4,000 permutations" in repr(result)


def test_trials_are_permuted_like_the_rows_that_they_count():
    table = {"x": [0, 1], "y": [3, 8], "m": 10}
    result = jb.fit("y ~ x", table, trials="m").permutation_test("x", 4000, seed=0)
    assert abs(result.p_value - 2 * hypergeom.cdf(3, 20, 11, 10)) < 3 * result.p_value_mcse


def test_an_intercept_and_a_shape_are_rejected():
    fit = jb.fit("y ~ x", make_dataset(), link="stukel")
    for term in ("Intercept", ["x", "alpha1"]):
        with pytest.raises(jb.InputError, match="no values to permute"):
            fit.permutation_test(term)


def test_permutations_depend_only_on_the_seed_and_their_index(data, configure):
    fit = jb.fit("y ~ x + z", data, freq_weights="w")
    first = fit.permutation_test("z", 70)
    configure(work_item_size=9)
    repeated = jb.fit("y ~ x + z", repeat_rows(data)).permutation_test("z", 40, seed=first.seed)
    assert_allclose(repeated.replicates, first.replicates[:40], atol=1e-8)


@pytest.mark.parametrize("scheme", ["rows", "rows within clusters", "whole clusters"])
def test_size_is_nominal_under_confounding_and_clustering(scheme):
    rng, ids, p_values = np.random.default_rng(0), np.arange(12).repeat(8), []
    options = {} if scheme == "rows" else {"cluster": ids}
    for seed in range(300):
        z, effects = rng.normal(size=96), rng.normal(0, 1.5, 12)[ids] * bool(options)
        x = ids % 2 if scheme == "whole clusters" else z + effects + rng.normal(size=96)
        x = x - (
            pd.Series(x).groupby(ids).transform("mean") if scheme == "rows within clusters" else 0
        )
        fit = jb.fit_arrays(np.c_[z, x], rng.random(96) < expit(z + effects), **options)
        result = fit.permutation_test("x1", 39, seed=seed)
        p_values.append(result.p_value)
    assert f"residuals of {scheme} were" in result._repr_html_()
    assert abs(np.mean(np.array(p_values) <= 0.05) - 0.05) < 0.035
    assert abs(np.mean(p_values) - 0.5125) < 0.05


def test_permutation_within_clusters_keeps_each_value_in_its_cluster(data):
    design = jb.fit("y ~ 1", data, cluster="year")._model.design
    permuted = permutation._Permuter.from_columns(data[["z"]].to_numpy(), design, 0)(np.arange(3))
    for values in permuted[1:, :, 0]:
        assert_array_equal(
            *(v[np.lexsort([v, data.year])].round(9) for v in (values, data.z.values))
        )
        assert np.mean(np.isclose(values, data.z)) < 0.4


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {}, "no term 'z'"),
        ("y ~ z + I(2 * z)", {}, "other terms determine"),
        ("y ~ z", {"ridge": 1}, "Ridge"),
        ("y ~ z", {"sampling_weights": "sw"}, "not exchangeable"),
        ("y ~ z", {"freq_weights": "sw"}, "fraction of a row"),
    ],
)
def test_untestable_fits_get_an_error_with_the_cause(data, formula, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit(formula, data, **options).permutation_test("z")
