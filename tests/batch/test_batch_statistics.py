"""The statistics of a `Fits` equal those of its members, and it can be sliced."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from tests.support.assertions import assert_same_table
from tests.support.generators import make_dataset, simulate_batch


def make_arrays():
    """Return 10 members. Member 1 is partly separated, 2 completely, 3 aliased and 4 invalid."""
    X, y = simulate_batch(10, 50, 3)
    X[..., 2], y = X[..., 2] > 0.5, y.astype(float)
    y[1, X[1, :, 2] > 0], y[2], X[3, :, 2], y[4, 7] = 0, X[2, :, 0] > 0, 0, np.nan
    return X, y


def make_groups():
    data = make_dataset(600, 4)
    return data.assign(site=(data.firm**0.5).astype(int))


BATCH_PAIRS = {
    "arrays": lambda **o: [
        jb.fit_many(make_arrays()[0][..., :k], make_arrays()[1], **o) for k in (1, 3)
    ],
    "shared": lambda **o: [
        jb.fit_many(make_arrays()[0][0, :, j:], make_arrays()[1][5:], **o) for j in (1, 0)
    ],
    "groups": lambda **o: [
        jb.fit_by(f"k ~ {terms}", make_groups(), "site", trials="m", offset="shift", **o)
        for terms in ("x", "x + region")
    ],
}
CASES = [
    ("arrays", {}),
    ("arrays", {"firth": True}),
    ("shared", {"link": "probit"}),
    ("groups", {}),
    ("groups", {"dispersion": "pearson"}),
]


def iterate_fitted(fits):
    return ((i, fits[i]) for i in range(len(fits)) if i not in fits.errors)


@pytest.mark.parametrize(
    ("kind", "options"), [*CASES, ("shared", {"ridge": 2.0}), ("groups", {"link": "stukel"})]
)
def test_measures_of_fit_equal_those_of_each_member(kind, options):
    fits = BATCH_PAIRS[kind](**options)[options != {"link": "stukel"}]
    table = fits.goodness()
    for i, fit in iterate_fitted(fits):
        expected = fit.goodness()
        assert_allclose(table.loc[i, expected.index].astype(float), expected, rtol=1e-5, atol=1e-8)
        for name in ("aic", "bic", "deviance", "null_loglik", "df_resid"):
            assert_allclose(getattr(fits, name)[i], getattr(fit, name), rtol=1e-6, atol=1e-8)
    assert table.loc[list(fits.errors), expected.index].isna().all(axis=None)


@pytest.mark.parametrize(("kind", "options"), [*CASES, ("arrays", {"firth": "fallback"})])
def test_profile_intervals_equal_those_of_each_member(kind, options):
    fits = BATCH_PAIRS[kind](**options)[1]
    limits = (
        fits.tidy(0.9, "profile")[["conf_low", "conf_high"]].to_numpy().reshape(len(fits), -1, 2)
    )
    for i, fit in iterate_fitted(fits):
        assert_allclose(limits[i], fit.tidy(0.9, "profile").iloc[:, -2:], rtol=1e-4, atol=1e-5)
    last = fits.tidy(0.9, "profile", terms=fits.terms[-1])
    assert_allclose(last.conf_high, limits[:, -1, 1])


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_likelihood_ratio_tests_equal_those_of_each_member(kind, options):
    smaller, larger = BATCH_PAIRS[kind](**options)
    table = jb.lr_test(smaller, larger)
    for i, fit in iterate_fitted(larger):
        if (kind, i) != ("arrays", 3) or not options:  # Firth's test of an aliased term is NaN.
            expected = jb.lr_test(smaller[i], fit).tidy().iloc[0, 1:]
            assert_allclose(
                table.loc[i, expected.index].tolist(), expected.tolist(), rtol=1e-5, atol=1e-7
            )
    assert table.p_value[list(larger.errors)].isna().all()


def test_batches_that_are_not_nested_are_rejected():
    (X, y), (smaller, larger) = make_arrays(), BATCH_PAIRS["arrays"]()
    for first, second, message in [
        (larger, smaller, "not nested"),
        (jb.fit_many(X[..., :1] ** 2, y), larger, "not nested"),
        (jb.fit_many(X[..., :1], y, link="probit"), larger, "links differ"),
        (jb.fit_many(X[..., :1], 1 - y), larger, "outcomes"),
        (smaller[:5], larger, "differ in their members"),
        (larger, larger, "same model"),
        (smaller[0], larger, "two batches"),
        (smaller, jb.fit_many(X, y, ridge=1), "Ridge"),
        (smaller, jb.fit_many(X, y, cluster=np.arange(50) % 9), "clusters"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            jb.lr_test(first, second)


@pytest.mark.parametrize("kind", ["arrays", "groups"])
@pytest.mark.parametrize("key", [slice(2, 7, 2), slice(None, None, -1), [5, 0, 5], "mask"])
def test_a_slice_has_the_results_of_its_members(kind, key):
    fits = BATCH_PAIRS[kind]()[1]
    key = fits.coef[:, 1] > np.nanmedian(fits.coef[:, 1]) if key == "mask" else key
    subset, positions = fits[key], np.arange(len(fits))[key]
    for name in ("coef", "se", "nobs", "status", "aic", "loglik"):
        assert_array_equal(getattr(subset, name), getattr(fits, name)[positions])
    for method in (jb.Fits.tidy, jb.Fits.effects, jb.Fits.goodness):
        table = method(fits)
        rows = np.arange(len(table)).reshape(len(fits), -1)[positions].ravel()
        assert_same_table(method(subset), table.iloc[rows].reset_index(drop=True))
    assert_allclose(subset[-1].coef, fits.coef[positions[-1]], atol=1e-6)
    assert f"{len(positions)} fits" in subset.summary()
    if kind == "arrays":
        assert_allclose(subset.predict(), fits.predict()[positions])
    else:
        expected = fits.predict().where(make_groups().site.isin(subset.groups.site))
        assert_allclose(subset.predict(), expected)


def test_performance_of_a_batch_is_that_of_the_study_that_drew_it():
    study = jb.study([0.2, 1], 20, 60, seed=3)
    frames = [study.data(replicate) for replicate in range(60)]
    fits = jb.fit_many(np.array([f[["x0"]] for f in frames]), np.array([f.y for f in frames]))
    expected = study.summary(0.9).drop(columns=["scenario", "n", "fit"])
    assert_same_table(fits.summarize_performance([0.2, 1], 0.9), expected)
    assert_allclose(expected["mean"], np.ma.masked_invalid(fits.coef).mean(axis=0))
    with pytest.raises(jb.InputError, match="truth names 'x1'"):
        fits.summarize_performance({"x1": 0})


def test_all_weights_of_a_bootstrap_reproduce_its_replicates():
    data = make_dataset(200)
    bootstrap = jb.fit("y ~ x + z", data).bootstrap(20, cluster="firm", seed=1)
    weights = bootstrap.weights()
    fits = jb.fit_many(data[["x", "z"]], data.y, freq_weights=weights)
    assert_allclose(fits.coef, bootstrap.coef, atol=1e-6)
    for key in (7, slice(3, 9), [4, 1]):
        assert_array_equal(bootstrap.weights(key), weights[key])


def test_statistics_of_changed_data_and_invalid_indices_are_rejected():
    X, y = simulate_batch(3, 40, 2)
    smaller, larger = (jb.fit_many(X[..., :k], y) for k in (1, 2))
    for key in ([[0]], [True, False], [], "x0"):
        with pytest.raises(jb.InputError, match="index"):
            larger[key]
    X[1] *= 2
    for compute in (lambda: larger.deviance, larger.goodness, lambda: jb.lr_test(smaller, larger)):
        with pytest.raises(jb.InputError, match="changed since the fit"):
            compute()


def test_invalid_members_say_why():
    X, y = simulate_batch(5, 30, 2)
    y, weights = y.astype(float), np.ones(y.shape)
    y[0, 4], X[1, 5, 1], weights[2, 6], weights[3] = np.nan, np.inf, np.nan, 0
    fits = jb.fit_many(X, y, freq_weights=weights)
    expected = [
        "y is missing at position 4",
        "'x1' holds inf at position 5",
        "freq_weights is missing",
        "total weight 0",
    ]
    assert list(fits.errors) == [0, 1, 2, 3]
    assert all(text in fits.errors[i] for i, text in enumerate(expected))
    assert expected[0] in fits[0].summary()
    assert expected[0] in fits.summary()


@pytest.mark.parametrize("option", ["freq_weights", "sampling_weights", "trials"])
def test_missing_values_in_rows_of_weight_zero_are_absent(option):
    X, y = simulate_batch(4, 60, 2)
    rng, row_counts = np.random.default_rng(0), [60, 50, 35, 40]
    is_present = np.arange(60) < np.c_[row_counts]
    values = {"y": y, "offset": rng.normal(size=y.shape), "cluster": rng.integers(0, 9, y.shape)}
    padded = {name: np.where(is_present, array, np.nan) for name, array in values.items()}
    fits = jb.fit_many(np.where(is_present[..., None], X, np.nan), **padded, **{option: is_present})
    effects = fits.effects("x0")
    for i, count in enumerate(row_counts):
        single = jb.fit_arrays(X[i, :count], **{name: v[i, :count] for name, v in values.items()})
        assert_allclose(
            [fits.coef[i], fits.se[i], fits[i].se], [single.coef, single.se, single.se], rtol=1e-5
        )
        assert_allclose(
            fits.predict()[i], np.r_[single.predict(), [np.nan] * (60 - count)], rtol=1e-6
        )
        assert_allclose(effects.estimate[i], single.effects("x0").estimate[0], rtol=1e-6)
    assert_array_equal(fits.nobs, row_counts)


def test_a_shared_row_that_no_member_uses_may_be_missing():
    X, y = simulate_batch(3, 40, 2)
    frame = pd.DataFrame(X[0], columns=["a", "b"]).assign(one=1.0)
    gaps = frame.mask(np.c_[frame.index == 9].repeat(3, axis=1))
    fits = jb.fit_many(gaps, y, freq_weights=frame.index != 9)
    assert_allclose(fits.coef, jb.fit_many(frame.drop(9), np.delete(y, 9, axis=1)).coef, atol=1e-7)
    with pytest.raises(jb.InputError, match="holds nan at position 9"):
        jb.fit_many(gaps, y, freq_weights=frame.index != 8)
