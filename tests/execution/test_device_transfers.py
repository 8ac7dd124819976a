"""With the accelerator's strategy, statistics are computed without copying X to the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxbin as jb
from tests.support.assertions import assert_same_fit, assert_same_table

MEMBER_COUNT, ROW_COUNT, COLUMN_COUNT = 12, 900, 6
DEVICES = {"devices": jax.devices("cpu")[:3]}
HOST = {"devices": jax.devices("cpu")[0]}
CLUSTERS = np.arange(ROW_COUNT) % 45


@pytest.fixture(scope="module")
def data():
    """X and y as NumPy arrays, and X as a JAX array. Column 1 is binary."""
    rng = np.random.default_rng(8)
    X = rng.standard_normal((MEMBER_COUNT, ROW_COUNT, COLUMN_COUNT))
    X[..., 1] = X[..., 1] > 0
    y = rng.random((MEMBER_COUNT, ROW_COUNT)) < expit(X @ np.linspace(-0.5, 0.5, COLUMN_COUNT))
    with jax.enable_x64(True):
        return X, y, jnp.asarray(X)


@pytest.fixture
def count_copied_rows(monkeypatch, data):
    """Return a function that counts the rows of X, per column, that have reached the host.

    Every conversion of a JAX array is searched for the values of X's continuous columns.
    """
    values, counts = np.delete(data[0], 1, axis=2), []
    convert = np.asarray

    def spy_on(function):
        def spy(source, *args, **options):
            for array in (
                jax.tree.leaves(source) if isinstance(source, jax.Array | tuple | list) else ()
            ):
                if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
                    counts.append(np.isin(convert(array), values).sum())
            return function(source, *args, **options)

        return spy

    for module, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
        monkeypatch.setattr(module, name, spy_on(getattr(module, name)))
    return lambda: sum(counts) / (COLUMN_COUNT - 1)


def get_member(array):
    with jax.enable_x64(True):
        return array[0]


def test_the_counter_detects_a_copy(data, count_copied_rows):
    fit = jb.fit_arrays(get_member(data[2]), data[1][0], **DEVICES)
    assert count_copied_rows() < 5  # The extremes of each column.
    fit.predictions()
    assert count_copied_rows() >= ROW_COUNT


@pytest.mark.parametrize(
    "options",
    [
        {"vcov": "HC3", "link": "probit"},
        {"cluster": (CLUSTERS, CLUSTERS[::-1] // 3), "freq_weights": np.arange(ROW_COUNT) % 3},
        {"dispersion": "pearson", "information": "opg"},
    ],
    ids=["robust", "clustered", "dispersion"],
)
def test_one_fit(data, count_copied_rows, options):
    X, y, device_x = data
    actual = jb.fit_arrays(get_member(device_x), y[0], **options, **DEVICES)
    expected = jb.fit_arrays(X[0], y[0], **options, **HOST)
    assert_same_fit(actual, expected)
    assert_allclose(actual.goodness(), expected.goodness(), rtol=1e-6)
    for arguments in (
        {},
        {"by": CLUSTERS % 2},
        {"at": "mean"},
        {"at": "median"},
        {"at": {"x0": 1}},
    ):
        assert_same_table(actual.effects(**arguments), expected.effects(**arguments))
    assert_allclose(actual.predict(), expected.predict(), rtol=1e-6)
    assert count_copied_rows() < 80  # The check for changed data samples 64 rows.


@pytest.mark.parametrize("is_shared", [False, True], ids=["per_member", "shared"])
@pytest.mark.parametrize(
    "options", [{"vcov": "HC3"}, {"cluster": CLUSTERS}], ids=["robust", "clustered"]
)
def test_a_batch(data, count_copied_rows, options, is_shared):
    X, y, device_x = data
    if is_shared:
        X, device_x = X[0], get_member(device_x)
    actual, expected = (
        jb.fit_many(device_x, y, **options, **DEVICES),
        jb.fit_many(X, y, **options, **HOST),
    )
    assert_same_table(actual.tidy(), expected.tidy())
    assert_same_table(actual.effects(), expected.effects())
    assert_allclose(actual.predict(), expected.predict(), rtol=1e-6)
    # The first member is read twice as an example. Of a shared X, a sample of the rows is read.
    assert count_copied_rows() < (80 if is_shared else 2 * ROW_COUNT + 80)
