"""Property-based tests: transformations of the data with a known effect on the fit."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyarrow import dataset

import jaxbin as jb
from tests.support import oracle
from tests.support.generators import simulate_arrays


def given_random_problems(test):
    problems = given(
        st.sampled_from(oracle.LINKS), st.integers(150, 900), st.integers(1, 5), st.integers(0, 99)
    )
    return settings(max_examples=25, deadline=None, derandomize=True, database=None)(problems(test))


@given_random_problems
def test_fit_is_equivariant_to_permutation_and_scaling(link, n, p, seed):
    X, y = simulate_arrays(n, p, link, seed)
    rng = np.random.default_rng(seed)
    rows, columns, scales = rng.permutation(n), rng.permutation(p), 10 ** rng.uniform(-8, 8, p)
    fit = jb.fit_arrays(X, y, link=link)
    transformed = jb.fit_arrays(X[rows][:, columns] * scales, y[rows], link=link)
    assert_allclose(transformed.coef[1:] * scales, fit.coef[1:].iloc[columns], atol=1e-9)
    assert_allclose(transformed.se[1:] * scales, fit.se[1:].iloc[columns], rtol=1e-6)


@given_random_problems
def test_swapping_the_event_negates_the_coefficients(link, n, p, seed):
    X, y = simulate_arrays(n, p, link, seed)
    fit = jb.fit_arrays(X, y, link=link)
    swapped = jb.fit_arrays(X, y, link=oracle.REFLECTED_LINKS.get(link, link), event=False)
    assert_allclose(swapped.coef, -fit.coef, atol=1e-9)
    assert_allclose(swapped.predict(), 1 - fit.predict(), atol=1e-9)


@given_random_problems
def test_weights_equal_repeated_rows(link, n, p, seed):
    X, y = simulate_arrays(n, p, link, seed)
    weights, trials, offset = np.random.default_rng(seed).integers([0, 2, -1], [4, 5, 2], (n, 3)).T
    rows, y = np.repeat(np.arange(n), weights), y + (X[:, 0] > 1)
    weighted = jb.fit_arrays(X, y, link=link, trials=trials, offset=offset, freq_weights=weights)
    repeated = jb.fit_arrays(X[rows], y[rows], link=link, trials=trials[rows], offset=offset[rows])
    for name in (
        "coef",
        "se",
        "loglik",
        "null_loglik",
        "deviance",
        "aic",
        "bic",
        "nobs",
        "df_resid",
    ):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-6, err_msg=name)


@given_random_problems
def test_grouped_equals_ungrouped(link, n, p, seed):
    X, y = simulate_arrays(n, min(p, 2), link, seed)
    rows = pd.DataFrame(X.round()).add_prefix("x").assign(y=y)
    fit = jb.fit("y ~ .", rows, link=link)
    grouped = jb.fit("y ~ .", jb.to_grouped("y ~ .", rows), trials="trials", link=link)
    for table in (jb.Fit.tidy, jb.Fit.effects):
        pd.testing.assert_frame_equal(table(grouped), table(fit), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(("seed", "link"), list(enumerate(oracle.LINKS)))
def test_single_batched_sharded_and_streamed_fits_agree(link, seed, configure):
    configure(
        max_in_memory_elements=0,
        stream_block_elements=4000,
        stream_pilot_elements=0,
        min_stream_pilot_rows=400,
    )
    X, y = simulate_arrays(2000 + 321 * seed, 3, link, seed)
    table = pa.table({"y": y} | {f"x{j}": column for j, column in enumerate(X.T)})
    fit, batch = jb.fit_arrays(X, y, link=link), jb.fit_many(X, y[None], link=link)
    sharded = jb.fit_arrays(X, y, link=link, devices="all")
    streamed = jb.fit("y ~ .", dataset.dataset(table), link=link)
    assert streamed._model.design.stream is not None
    for other in (batch, sharded, streamed):
        assert_allclose(np.ravel(other.coef), fit.coef, atol=1e-8)
        assert_allclose(np.ravel(other.se), fit.se, rtol=1e-6)
