"""Two processes under `jax.distributed`, on loopback, each with two devices and its own rows."""

import os
import pickle
import socket
import subprocess
import sys

import pytest

import jaxbin as jb
from tests.support import REPOSITORY_ROOT, distributed_worker
from tests.support.assertions import assert_same_estimates, assert_same_table


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("distributed")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-m", distributed_worker.__name__]
    workers = [
        subprocess.Popen(
            [*command, str(i), str(port), output_directory], env=env, cwd=REPOSITORY_ROOT
        )
        for i in range(2)
    ]
    try:
        assert [process.wait(300) for process in workers] == [0, 0]
    finally:
        for process in workers:
            process.kill()
            process.wait()
    return [pickle.loads((output_directory / f"{i}.pickle").read_bytes()) for i in range(2)]


@pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
@pytest.mark.parametrize("name", distributed_worker.make_fit_calls(None, None, None))
def test_each_process_returns_the_fit_to_all_rows(results, name):
    data = distributed_worker.make_full_dataset()
    expected = distributed_worker.compute_tables(
        distributed_worker.make_fit_calls(data, data, data)[name]()
    )
    for actual in (result[name] for result in results):
        assert_same_estimates(
            *(t[c] for t in (actual[0], expected[0]) for c in ("estimate", "std_error"))
        )
        for table, expected_table in zip(actual, expected, strict=True):
            assert_same_table(table, expected_table)


def test_fit_is_distributed_only_with_devices_of_both_processes(results):
    assert [result["device"] for result in results] == ["4 × CPU in 2 processes"] * 2
    assert [result["local_nobs"] for result in results] == [700, 2301]


def test_pickled_fit_omits_unused_columns(results):
    assert b"private" not in results[0]["pickled"]
    assert pickle.loads(results[0]["pickled"]).nobs == 3001


def test_distributed_study_matches_a_local_study(results):
    expected = jb.study(**distributed_worker.STUDY_OPTIONS, seed=results[0]["study"][0]).replicates
    for result in results:
        assert_same_table(result["study"][1], expected)


def test_error_in_one_process_is_raised_in_both(results):
    expected_fragments = (
        "no column 'x'",
        "Weights must be",
        *["differ"] * 3,
        "ridge=-1",
        "n=0",
        "cannot be shared",
    )
    for result in results:
        for message, fragment in zip(result["error_messages"], expected_fragments, strict=True):
            assert fragment in message
    assert results[0]["error_messages"][0].startswith("In process 1")
