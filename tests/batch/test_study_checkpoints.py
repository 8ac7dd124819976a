"""Studies that resume from a checkpoint directory of completed chunks."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import jaxbin as jb
from jaxbin.batch.study import task as study_task
from tests.support import STORED_DIRECTORY

FITS = {"ML": {"interval": "profile"}, "Firth": {"firth": True}}
DESIGN = {"coef": [0.0, 1.5], "n": [12, 40], "reps": 200, "fits": FITS, "seed": 7}


@pytest.fixture
def chunk_sizes(monkeypatch):
    """Record the replicate count of each chunk that `Checkpoint.write` writes."""
    sizes, write = [], study_task.Checkpoint.write

    def record_write(self, chunk, design):
        sizes.append(chunk.stop - chunk.start)
        write(self, chunk, design)

    monkeypatch.setattr(study_task.Checkpoint, "write", record_write)
    return sizes


def test_resume_runs_only_the_missing_chunks(tmp_path, chunk_sizes, configure):
    expected = jb.study(**DESIGN).replicates
    pd.testing.assert_frame_equal(jb.study(**DESIGN, checkpoint=tmp_path).replicates, expected)
    assert len(pd.read_parquet(tmp_path)) == sum(chunk_sizes) == 800
    removed_paths = sorted(tmp_path.iterdir())[1::2]
    missing_count = sum(pq.read_metadata(path).num_rows for path in removed_paths)
    for path in removed_paths:
        path.rename(path.with_name(f".{path.name}.unfinished"))
    configure(thread_count=7)  # Simulates resuming on another machine.
    for expected_count in (missing_count, 0):
        chunk_sizes.clear()
        resumed = jb.study(**DESIGN | {"seed": None}, checkpoint=str(tmp_path))
        pd.testing.assert_frame_equal(resumed.replicates, expected, check_exact=True)
        assert sum(chunk_sizes) == expected_count


def test_killed_study_resumes(tmp_path, chunk_sizes):
    design = {"coef": [0, 1], "n": 100, "reps": 300_000, "seed": 1}
    script = f"import sys, jaxbin; jaxbin.study(**{design}, checkpoint=sys.argv[1], progress=False)"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as child:
        while child.poll() is None and not any(tmp_path.glob("*.parquet")):
            time.sleep(0.005)
        child.kill()
    resumed = jb.study(**design, checkpoint=tmp_path)
    assert 0 < sum(chunk_sizes) < 300_000
    pd.testing.assert_frame_equal(resumed.summary(), jb.study(**design).summary(), check_exact=True)


def make_normal_sampler(scale):
    return lambda key, n: scale * jax.random.normal(key, (n, 1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 8}, "its seed was 7, and is now 8"),
        ({"reps": 41}, "reps"),
        ({"n": 21}, "its n was"),
        ({"n": [20, 30]}, "number of cells"),
        ({"coef": [0, 1.0001]}, "coef"),
        ({"link": "probit"}, "link"),
        ({"fits": {"ML": {"vcov": "HC0"}}}, "vcov"),
        ({"covariates": np.arange(20.0)}, "covariates"),
        ({"covariates": make_normal_sampler(1.01)}, "other results"),
        ({"estimand": lambda coef: coef[0] ** 2}, "other results"),
    ],
)
def test_changed_design_raises(tmp_path, change, cause):
    design = {"coef": [0, 1], "n": 20, "reps": 40, "seed": 7, "checkpoint": tmp_path}
    design |= {"covariates": make_normal_sampler(1), "estimand": lambda coef: coef[1] ** 2}
    jb.study(**design)
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(jb.InputError, match=cause):
        jb.study(**design | change)
    assert original_contents == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_corrupt_files_and_invalid_directories_raise(tmp_path):
    jb.study([0, 1], 20, 40, checkpoint=tmp_path)
    path = min(tmp_path.iterdir())
    table, intact = pq.read_table(path), path.read_bytes()
    byte_offset = pq.read_metadata(path).row_group(0).column(3).data_page_offset + 200
    for damaged in (
        intact[:-9],
        intact[:byte_offset] + bytes([intact[byte_offset] ^ 1]) + intact[byte_offset + 1 :],
    ):
        path.write_bytes(damaged)
        with pytest.raises(jb.InputError, match=f"{path.name}' is damaged"):
            jb.study([0, 1], 20, 40, checkpoint=tmp_path)
    pq.write_table(table.replace_schema_metadata({"jaxbin": json.dumps({"format": 3})}), path)
    with pytest.raises(jb.InputError, match="Upgrade jaxbin"):
        jb.study([0, 1], 20, 40, checkpoint=tmp_path)
    with pytest.raises(jb.InputError, match="Name a directory"):
        jb.study([0, 1], 20, 40, checkpoint=path)


def test_format_1_loads_and_resumes(tmp_path, chunk_sizes):
    """The stored directory lacks the last cell's last 8 replicates. It must never be rewritten."""
    directory = shutil.copytree(STORED_DIRECTORY / "checkpoint-1", tmp_path / "copy")
    stored = pd.read_parquet(directory).sort_values(["cell", "replicate"])
    actual = jb.study(**DESIGN | {"reps": 40}, checkpoint=directory).replicates
    assert sum(chunk_sizes) == 8
    assert {"converged", "separated"} == set(stored.status)
    for column in ("estimate", "std_error"):
        np.testing.assert_array_equal(
            actual[column][:-16], np.concatenate(stored[column].to_list())
        )
    expected = jb.study(**DESIGN | {"reps": 40}).replicates
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-6)


def test_format_2_loads_and_resumes(tmp_path, chunk_sizes):
    """The stored directory lacks the last cell's last 8 replicates. It must never be rewritten."""
    source = STORED_DIRECTORY / "checkpoint-2"
    directory = shutil.copytree(source, tmp_path / "copy")
    stored = pd.read_parquet(directory).sort_values(["cell", "replicate"])
    actual = jb.study(**DESIGN | {"reps": 40}, checkpoint=directory).replicates
    assert sum(chunk_sizes) == 8
    for column in ("estimate", "std_error"):
        expected = np.concatenate(stored[column].to_list())
        np.testing.assert_array_equal(actual[column][:-16], expected)


def run_study_with_rare_branch(rare_scale, directory):
    def draw_covariates(key, n):
        is_rare = jax.random.uniform(jax.random.fold_in(key, 1)) < 0.002
        return jax.random.normal(key, (n, 1)) * jax.numpy.where(is_rare, rare_scale, 1.0)

    return jb.study([0, 0.5], 20, 4000, covariates=draw_covariates, seed=1, checkpoint=directory)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_edit_to_a_rare_branch_raises(tmp_path, chunk_sizes, stored_format):
    expected = run_study_with_rare_branch(1.0, tmp_path).summary()
    for path in tmp_path.iterdir() if stored_format == 1 else ():
        table = pq.read_table(path)
        header = {"format": 1, "design": json.loads(table.schema.metadata[b"jaxbin"])["design"]}
        table = table.drop_columns("df").replace_schema_metadata({"jaxbin": json.dumps(header)})
        pq.write_table(table, path)
    with pytest.raises(jb.InputError, match="other results"):
        run_study_with_rare_branch(0.01, tmp_path)
    pd.testing.assert_frame_equal(run_study_with_rare_branch(1.0, tmp_path).summary(), expected)
    assert sum(chunk_sizes) == 4000


def test_failed_write_leaves_no_files(tmp_path, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(jb.InputError, match=r"Cannot write to the checkpoint.*No space left"):
        jb.study([0, 1], 20, 200, checkpoint=tmp_path / "new" / "study")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"n": 0}, {"link": "logti"}, {"covariates": np.ones((3, 5))}])
def test_rejected_call_creates_no_directory(tmp_path, options):
    with pytest.raises(jb.InputError):
        jb.study(**{"coef": [0, 1], "n": 20} | options, checkpoint=tmp_path / "new")
    assert not list(tmp_path.iterdir())
