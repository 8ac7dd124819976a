"""Which calls compile, and the cache of compiled programs on disk."""

import functools
import os
import stat
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from jaxbin.core.links import logit
from jaxbin.execution import compilation, disk_cache, program_cache, program_keys
from tests.support.generators import simulate_arrays


@pytest.fixture
def compiled_names(monkeypatch):
    """Return a list that receives the function name of each program that is compiled."""
    names, compile_call = [], compilation.ProgramCall.compile

    def record_compilation(call):
        names.append(call.function.__name__)
        return compile_call(call)

    monkeypatch.setattr(compilation.ProgramCall, "compile", record_compilation)
    return names


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Return a new cache directory, and start with no programs in memory."""
    monkeypatch.setenv("JAXBIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(program_cache, "_programs", {})
    return tmp_path / "cache"


def simulate_in_new_session(**options):
    program_cache._programs.clear()
    return jb.simulate([0.5, 1], 50, seed=1, **options).to_numpy()


def test_processes_share_programs_and_results(tmp_path):
    script = """
import jax, jaxbin as jb
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
fit = jb.fit("killed ~ log_dose", jb.datasets.beetles(), trials="exposed")
print(fit.coef.tolist(), fit.effects().estimate.tolist(), sum("compile" in e for e in events))
"""
    command, environment = [sys.executable, "-c", script], {"JAXBIN_CACHE_DIR": str(tmp_path)}

    def start_process():
        return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE)

    concurrent = [
        process.communicate()[0].split() for process in (start_process(), start_process())
    ]
    *results, event_count = start_process().communicate()[0].split()
    assert [output[:-1] for output in concurrent] == [results] * 2
    assert int(event_count) == 0 < max(int(output[-1]) for output in concurrent)


def test_program_from_the_jax_cache_is_not_stored(tmp_path):
    command = [sys.executable, "-c", "import jaxbin as jb; print(jb.simulate([0, 1], 9, seed=1))"]
    jax_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    outputs = {
        subprocess.check_output(command, env=os.environ | jax_cache | {"JAXBIN_CACHE_DIR": name})
        for name in ("", str(tmp_path / "jaxbin"), str(tmp_path / "jaxbin"))
    }
    assert len(outputs) == 1


def test_callers_mesh_does_not_reach_a_program(cache_directory):
    with jax.set_mesh(jax.make_mesh((3,), ("x",), devices=jax.devices("cpu"))):
        expected = simulate_in_new_session()
    (program,) = (p for p in program_cache._programs.values() if hasattr(p, "executable"))
    assert len(program.executable.runtime_executable().local_devices()) == 1
    assert_array_equal(simulate_in_new_session(), expected)


def test_entries_are_private(cache_directory):
    simulate_in_new_session()
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_directory.iterdir()} == {0o600}


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"\x48", b"\x49")),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
    ids=["truncated", "altered", "empty", "writable by others"],
)
def test_damaged_entry_is_replaced(damage, cache_directory, compiled_names):
    expected = simulate_in_new_session()
    for path in cache_directory.iterdir():
        damage(path)
    for _ in range(2):
        assert_array_equal(simulate_in_new_session(), expected)
    assert compiled_names == ["_draw_windows"] * 2


@pytest.mark.parametrize("name", ["", "file/cache"])
def test_disabled_or_unusable_directory_only_costs_compilations(
    name, cache_directory, compiled_names, monkeypatch
):
    monkeypatch.chdir(cache_directory.parent)
    cache_directory.with_name("file").touch()
    monkeypatch.setenv("JAXBIN_CACHE_DIR", name)
    assert_array_equal(simulate_in_new_session(), simulate_in_new_session())
    assert (len(compiled_names), os.listdir()) == (2, ["file"])


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies to Linux.")
def test_default_directory_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXBIN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.get_cache_directory() == tmp_path / "jaxbin"


def test_eviction_keeps_recently_used_entries_and_other_files(cache_directory, configure):
    configure(max_cache_bytes=2500)
    for age, digest in enumerate("ab"):
        disk_cache.write_entry(digest, bytes(1000))
        os.utime(cache_directory / f"{digest}.jaxbin-program", (age, age))
    (cache_directory / "notes.txt").write_bytes(bytes(5000))
    assert disk_cache.read_entry("a") == bytes(1000)
    disk_cache.write_entry("c", bytes(1000))
    assert sorted(path.stem for path in cache_directory.iterdir()) == ["a", "c", "notes"]


def test_digest_depends_on_the_code_and_the_libraries(monkeypatch):
    digests = [program_keys.compute_program_digest(logit)]
    for change in (
        lambda: monkeypatch.setattr(program_keys, "_CODE_VERSION", "other"),
        lambda: monkeypatch.setattr(jax, "__version__", "0.0.1"),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=SSE4_2"),
    ):
        change()
        digests.append(program_keys.compute_program_digest(logit))
    assert len(set(digests) - {None}) == 4
    for function in (lambda eta: eta, functools.wraps(logit)(lambda eta: logit(2 * eta))):
        assert program_keys.compute_program_digest(function) is None


def test_users_function_is_keyed_by_its_trace(cache_directory, compiled_names):
    def draw_covariates(key, n):
        return jax.random.normal(key, (n,)) * scale

    results = []
    for scale in (2.0, 2.0, 4.0):  # noqa: B007
        results.append(simulate_in_new_session(covariates=draw_covariates)[:, 0])
    assert_allclose(results, np.outer([1, 1, 2], results[0]), rtol=1e-15)
    assert len(compiled_names) == 4  # Each scale has one program with details, and one without.


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "nested"])
def test_captured_data_are_current_and_never_stored(wrap, cache_directory):
    for population in np.random.default_rng(0).normal(size=(2, 40)):
        select = wrap(lambda indices, values=population: jnp.asarray(values)[indices])
        frame = simulate_in_new_session(
            covariates=lambda key, n, select=select: select(jax.random.randint(key, (n,), 0, 40))
        )
        assert np.isin(frame[:, 0], population).all()
        stored = b"".join(path.read_bytes() for path in cache_directory.glob("*"))
        assert not any(value.tobytes() in stored for value in population)


def test_repeated_study_compiles_nothing(compiled_names, monkeypatch):
    monkeypatch.setenv("JAXBIN_CACHE_DIR", "")

    def run_study():
        def generate_data(key, n, coef):
            x, noise = jax.random.logistic(key, (2, n))
            return x, coef[0] + coef[1] * x > noise

        return jb.study(
            [0, 1], 41, 20, generate=generate_data, estimand=lambda b: b[0] / b[1], seed=1
        )

    expected = run_study().replicates
    assert compiled_names
    compiled_names.clear()
    assert run_study().replicates.equals(expected)
    assert compiled_names == []


def test_new_sizes_and_stukel_shapes_compile_nothing(compiled_names, monkeypatch):
    monkeypatch.setenv("JAXBIN_CACHE_DIR", "")

    def run_analysis(row_count):
        X, y = simulate_arrays(row_count, 3)
        jb.fit_arrays(X, y, link="stukel", offset=X[:, 1] / 4).goodness()
        for kind in ("pairs", "bayesian"):
            jb.fit_arrays(X, y).bootstrap(10, kind=kind)
        jb.study([0, 1], row_count, 10)

    run_analysis(3000)
    compiled_names.clear()
    run_analysis(3517)
    assert compiled_names == []


def test_progress_bar_reports_compilation(cache_directory, capsys):
    jb.study([0, 1], 30, 10, progress=True)
    assert "compiling" in capsys.readouterr().err
    jb.study([0, 1], 30, 10, progress=True)
    assert "compiling" not in capsys.readouterr().err
