"""Forked processes, redirected output, JAX's random settings and memory limits."""

import io
import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import jaxbin as jb
from jaxbin.execution import memory

FORK_SCRIPT = """
import multiprocessing, jaxbin as jb
def fit_model(_):
    return jb.fit("killed ~ log_dose", jb.datasets.beetles(), trials="exposed").loglik
fit_model(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.map(fit_model, [0])
    except RuntimeError as error:
        print(error)
"""
PROGRESS_SCRIPT = """
import multiprocessing, numpy as np, jaxbin as jb
jb.fit_many(np.arange(20.0)[:, None], np.arange(60).reshape(3, 20) % 2, progress=True)
print(multiprocessing.get_start_method(allow_none=True))
"""
DRAW_SCRIPT = """
import sys, jaxbin as jb
jb.simulate([0, 1], 50, method="utility", seed=1).to_pickle(sys.argv[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_worker_raises_instead_of_hanging():
    output = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT], text=True, timeout=60)
    assert "'forkserver'" in output
    assert "'spawn'" in output


@pytest.mark.parametrize("is_terminal", [False, True])
def test_default_progress_bar_needs_a_terminal(monkeypatch, configure, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    configure(progress_delay_seconds=0)
    jb.fit_many(np.arange(20.0)[:, None], np.arange(60).reshape(3, 20) % 2)
    assert bool(stream.getvalue()) == is_terminal


def test_progress_bar_does_not_set_the_multiprocessing_start_method():
    command = [sys.executable, "-c", PROGRESS_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "%|" in process.stderr  # The bar was displayed.
    assert process.stdout.strip() == "None"


def test_random_settings_do_not_change_the_draws(tmp_path):
    settings = {"JAX_RANDOM_NORMAL_MODE": "high", "JAX_HIGH_DYNAMIC_RANGE_GUMBEL": "1"}
    assert all(name.lower() in jax.config.values for name in settings)
    path = tmp_path / "draws.pickle"
    subprocess.run([sys.executable, "-c", DRAW_SCRIPT, path], env=os.environ | settings, check=True)
    expected = jb.simulate([0, 1], 50, method="utility", seed=1)
    pd.testing.assert_frame_equal(pd.read_pickle(path), expected, check_exact=True)


def assert_study_exceeds_one_gibibyte():
    with pytest.raises(jb.InputError, match=r"this process may use 1\.0\."):
        jb.study([0, 1], n=10, reps=20_000_000)


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/step/memory.limit_in_bytes"),
    ],
)
def test_cgroup_memory_limit_is_respected(monkeypatch, tmp_path, membership, limit_file):
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text(f"{2**30}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert_study_exceeds_one_gibibyte()


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_MEM_PER_NODE": "1024"}, {"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}],
)
def test_slurm_memory_limit_is_respected(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_study_exceeds_one_gibibyte()
