"""Reproducibility, progress bars, interruption and concurrent calls of batch jobs."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import jaxbin as jb
from jaxbin.batch import covariance
from jaxbin.batch.solver import BatchSolver
from jaxbin.core.links import logit
from jaxbin.execution import scheduler
from tests.support.generators import simulate_arrays, simulate_batch


@pytest.fixture(scope="module")
def fit():
    return jb.fit_arrays(*simulate_arrays(60, 14))


def make_runners(fit):
    def run_study(reps, seed):
        table = jb.study([0, 2, 1], n=20, reps=reps, seed=seed).replicates
        return table.estimate.to_numpy().reshape(reps, -1)

    return {
        "pairs": lambda reps, seed: fit.bootstrap(reps, seed=seed).coef,
        "bayesian": lambda reps, seed: fit.bootstrap(reps, "bayesian", seed=seed).coef,
        "simulate": lambda reps, seed: fit.simulate(reps, seed=seed),
        "study": run_study,
    }


@pytest.mark.parametrize("name", ["pairs", "bayesian", "simulate", "study"])
def test_replicate_depends_only_on_the_seed_and_its_index(fit, name, configure):
    run = make_runners(fit)[name]
    expected = run(300, 5)
    assert not np.array_equal(run(1, 6)[0], expected[0])
    assert_array_equal(run(7, 5), expected[:7])
    configure(thread_count=5)
    configure(max_draws_per_call=8)
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"), jax.enable_x64(True):
        assert_array_equal(run(300, 5), expected)


def test_unseeded_run_reports_its_generated_seed(fit):
    first, second = fit.bootstrap(5), fit.bootstrap(5)
    assert first.seed != second.seed
    assert_array_equal(fit.bootstrap(5, seed=first.seed).coef, first.coef)


def test_new_row_and_member_counts_do_not_retrace():
    traces = []
    link = jb.Link(lambda eta: traces.append(1) or logit(eta))
    jb.fit_many(*simulate_batch(3, 100, 2), link=link)
    assert traces
    traces.clear()
    for member_count, row_count in [(1, 70), (50, 333), (600, 90)]:
        jb.fit_many(*simulate_batch(member_count, row_count, 2), link=link)
    assert not traces


def test_progress_appears_on_request_or_after_the_delay(fit, capsys, monkeypatch, configure):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    def is_progress_shown(progress, delay):
        configure(progress_delay_seconds=delay)
        fit.bootstrap(200, seed=1, progress=progress)
        return "fits" in capsys.readouterr().err

    assert [
        is_progress_shown(True, 1e6),
        is_progress_shown(None, 1e6),
        is_progress_shown(None, 0),
        is_progress_shown(False, 0),
    ] == [
        True,
        False,
        True,
        False,
    ]


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise KeyboardInterrupt, even if pytest inherited `SIG_IGN` from its parent."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def run_interrupted(monkeypatch, configure, default_sigint_handler):
    """Return a function that calls `run`, interrupts it, and returns the partial result.

    SIGINT is sent once the first 64 members are finished. The next work item blocks until the
    scheduler cancels it.
    """
    solve, first_indices, stopped = BatchSolver.__call__, [], threading.Event()

    def solve_until_interrupted(self, members, **options):
        first_indices.append(members[0])
        if members[0] == 64:
            scheduler._local.stopped.wait(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert scheduler._local.stopped.wait(60)
            stopped.set()
        return solve(self, members, **options)

    configure(worker_count=1, work_item_size=32)

    def run_and_interrupt(run):
        with monkeypatch.context() as patch:
            patch.setattr(BatchSolver, "__call__", solve_until_interrupted)
            with pytest.raises(KeyboardInterrupt, match="64 of 320 finished") as exc_info:
                run()
            assert stopped.wait(60)
        assert first_indices == [0, 32, 64]
        assert exc_info.value.partial is jb.Interrupted.latest
        return exc_info.value.partial

    return run_and_interrupt


def test_ctrl_c_keeps_finished_bootstrap_replicates(fit, run_interrupted):
    partial = run_interrupted(lambda: fit.bootstrap(320, seed=1))
    assert_array_equal(partial.coef, fit.bootstrap(64, seed=1).coef)


def test_ctrl_c_keeps_finished_study_replicates(run_interrupted):
    partial = run_interrupted(lambda: jb.study([0, 2, 1], n=20, reps=320, seed=1))
    pd.testing.assert_frame_equal(
        partial.summary(), jb.study([0, 2, 1], n=20, reps=64, seed=1).summary()
    )


def test_ctrl_c_keeps_finished_groups(run_interrupted):
    data = jb.simulate([0, 1], 32_000, seed=1)
    data["g"] = np.random.default_rng(0).integers(320, size=len(data))
    partial = run_interrupted(lambda: jb.fit_by("y ~ x0", data, "g"))
    complete = jb.fit_by("y ~ x0", data, "g")
    assert_array_equal(partial.coef, complete.coef[partial.groups.g])
    assert_array_equal(partial.predict(), complete.predict().where(data.g.isin(partial.groups.g)))


def test_ctrl_c_keeps_finished_candidates(survey, run_interrupted):
    candidates = np.random.default_rng(0).random((300, 320))
    partial = run_interrupted(lambda: jb.scan("y ~ x", survey, candidates))
    pd.testing.assert_frame_equal(partial, jb.scan("y ~ x", survey, candidates[:, :64]))


def test_concurrent_calls_neither_deadlock_nor_interfere(fit):
    small, tall = simulate_batch(70, 30, 4), simulate_batch(2, 70_000, 4)
    calls = [
        lambda: jb.fit_many(*small).coef,
        lambda: jb.fit_many(*tall).coef,
        lambda: make_runners(fit)["pairs"](100, 1),
        lambda: make_runners(fit)["study"](100, 1),
    ] * 4
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda call: call(), calls, timeout=300))
    for call, result in zip(calls, results, strict=True):
        assert_array_equal(result, call())


def test_blas_has_one_thread_only_while_a_batch_runs(monkeypatch):
    def get_thread_counts():
        libraries = threadpoolctl.threadpool_info()
        return {library["num_threads"] for library in libraries if library["user_api"] == "blas"}

    observed, fit_members = set(), covariance.fit_members
    monkeypatch.setattr(
        covariance,
        "fit_members",
        lambda *args: observed.update(get_thread_counts()) or fit_members(*args),
    )
    with threadpoolctl.threadpool_limits(2, "blas"):
        jb.fit_many([0, 1], np.tile([2, 8], (200, 1)), trials=10)
        assert (observed, get_thread_counts()) == ({1}, {2})
