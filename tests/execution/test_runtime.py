"""Recompilation, isolation from the caller's JAX settings, import cost and thread safety."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from jaxbin.core.links import logit
from tests.support.generators import simulate_arrays


@pytest.mark.parametrize(
    ("initial_row_count", "row_counts"),
    [(4000, [30, 501, 513, 2000, 60_000]), (100_000, [70_000, 100_001, 262_144, 700_000])],
    ids=["small", "large"],
)
def test_new_row_count_does_not_retrace_or_recompile(initial_row_count, row_counts, caplog):
    # A unique link, so that no other test has cached its programs.
    link = jb.Link(lambda eta: logit(eta + 1 / initial_row_count))

    def count_traces_and_compilations(row_count):
        caplog.clear()
        with jax.log_compiles():
            jb.fit_arrays(*simulate_arrays(row_count, 3), link=link).predict()
        return caplog.text.count("Finished tracing"), caplog.text.count("Compiling")

    assert min(count_traces_and_compilations(initial_row_count)) > 0
    assert list(map(count_traces_and_compilations, row_counts)) == [(0, 0)] * len(row_counts)


@pytest.mark.parametrize("row_count", [200, 100_000])
def test_fit_ignores_and_preserves_the_callers_jax_settings(row_count):
    X, y = simulate_arrays(row_count, 3)
    with jax.enable_x64(True):
        expected = jb.fit_arrays(X, y)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.default_matmul_precision("bfloat16"),
        jax.debug_nans(True),
        jax.transfer_guard("disallow"),
    ):
        settings = dict(jax.config.values)
        fit = jb.fit_arrays(X, y)
        assert jax.config.values == settings
    assert_allclose(fit.coef, expected.coef, rtol=1e-13)
    assert jnp.ones(1).dtype == jnp.float32


def test_import_preserves_jax_settings_and_defers_slow_modules():
    script = """
import sys, jax
initial_settings = dict(jax.config.values)
import jaxbin
assert jax.config.values == initial_settings
assert not {"pandas", "scipy.special"} & set(sys.modules)
assert "fit" in dir(jaxbin) and not hasattr(jaxbin, "fitt")
jaxbin.fit, jaxbin.plot.links
slow_modules = {"formulaic", "matplotlib", "sklearn", "scipy.optimize", "scipy.stats"}
assert not slow_modules & set(sys.modules)
print("clean")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "clean"


def test_concurrent_fits_match_sequential_fits():
    row_counts = [300, 400, 90_000, 500, 80_000, 600] * 4
    problems = [simulate_arrays(row_count, 3, seed=row_count) for row_count in row_counts]

    def fit_coef(problem):
        return jb.fit_arrays(*problem).coef

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(fit_coef, problems)), list(map(fit_coef, problems)))
