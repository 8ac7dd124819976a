"""The accelerator strategy, run on one CPU device and on three, matches the host strategy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxbin as jb
from jaxbin.batch.solver import BatchSolver
from jaxbin.core.protocols import StaticPartial
from jaxbin.execution import compilation, device_arrays, placement, threads
from jaxbin.execution.sources import device
from tests.support.assertions import assert_same_estimates, assert_same_fit, assert_same_table
from tests.support.generators import make_dataset

pytestmark = pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
FORMULA = "y ~ x + z * flag + region"
HOST = {"devices": jax.devices("cpu")[0]}
THREE_DEVICES = {"devices": jax.devices("cpu")[:3]}


@pytest.fixture
def run_on_one_device(monkeypatch):
    """Return a wrapper that calls a function with the accelerator strategy, on one device."""

    def call(function, *args, **options):
        with monkeypatch.context() as patch:
            patch.setenv("JAXBIN_STRATEGY", "accelerator")
            return function(*args, **options)

    return call


@pytest.fixture(params=["one_device", "three_devices"])
def run_on_devices(request, run_on_one_device):
    """Return a wrapper that calls a function on one device, or sharded over three."""
    if request.param == "one_device":
        return run_on_one_device
    return lambda function, *args, **options: function(*args, **options, **THREE_DEVICES)


def make_degenerate_batch(member_count=50, row_count=41):
    """Return `X` and `y`, with member 1 separated, member 2 aliased and member 3 invalid."""
    rng = np.random.default_rng(3)
    X = rng.standard_normal((member_count, row_count, 2))
    y = 1.0 * (X @ [2, -1] + rng.logistic(size=(member_count, row_count)) > 0)
    y[1], X[2, :, 1], X[3, 0, 0] = X[1, :, 0] > 0, 0, np.nan
    return X, y


def assert_same_fits(actual, expected):
    np.testing.assert_array_equal(actual.status, expected.status)
    assert_same_estimates(actual.coef, actual.se, expected.coef, expected.se)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FORMULA, {"link": "probit", "offset": "shift", "freq_weights": "w", "cluster": "firm"}),
        (FORMULA, {"firth": True}),
        (FORMULA, {"ridge": 4.0, "solver": "lbfgs"}),
        ("I(y * flag) ~ x + flag + I(2 * x)", {}),
        ("y ~ x + C(firm)", {}),
        ("y ~ year + I(year**2) + I(year**3)", {}),
    ],
)
def test_single_fit_matches_the_host(run_on_devices, formula, options):
    data = make_dataset()
    actual = run_on_devices(jb.fit, formula, data, **options)
    assert_same_fit(actual, jb.fit(formula, data, **options, **HOST))


def test_fit_accepts_fewer_rows_than_devices():
    fit = jb.fit_arrays([0, 1], [2, 8], trials=10, **THREE_DEVICES)
    np.testing.assert_allclose(fit.coef, np.log(4) * np.array([-1, 2]))
    assert fit.device == "3 × CPU"
    assert "on 3 × CPU" in fit.summary()


@pytest.mark.parametrize("free_bytes", [2**22, 2**16])
def test_memory_limited_fit_with_a_warm_start_matches_the_host(
    run_on_devices, configure, free_bytes
):
    """With `free_bytes=2**16` the rows do not fit, and are streamed to the devices in blocks."""
    data = make_dataset(20_001)
    expected = jb.fit(FORMULA, data, **HOST)
    configure(device_free_bytes=free_bytes)
    configure(min_device_warm_start_elements=0)
    configure(device_upload_elements=7000)
    assert_same_fit(run_on_devices(jb.fit, FORMULA, data), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_jax_array_is_not_copied_to_the_host(run_on_devices, monkeypatch, dtype):
    data = make_dataset()
    X = data[["x", "z", "flag"]].to_numpy(dtype)
    with jax.enable_x64(True):
        arrays = jnp.asarray(X), jnp.asarray(data.y.to_numpy(dtype))
    expected = jb.fit_arrays(X, data.y, **HOST)
    with monkeypatch.context() as patch:
        patch.delattr(device_arrays.DeviceArrayProxy, "_host_copy")
        patch.delattr(device, "_upload")
        fit = run_on_devices(jb.fit_arrays, *arrays)
        assert fit.summary().splitlines()[:-2] == expected.summary().splitlines()[:-2]
    assert_same_fit(fit, expected)
    assert_same_table(fit.with_vcov("HC0").effects(), expected.with_vcov("HC0").effects())
    assert_same_table(pickle.loads(pickle.dumps(fit)).term_tests(), expected.term_tests())
    assert not jax.config.jax_enable_x64


def test_devices_are_inferred_from_sharded_arrays():
    data = make_dataset(3000).assign(constant=1)
    mesh = jax.make_mesh((3,), ("rows",), (AxisType.Explicit,))
    X = data[["x", "constant"]].to_numpy(np.float32)
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    batch = X.reshape(30, 100, 2), data.y.to_numpy().reshape(30, 100)
    with jax.set_mesh(mesh):
        fit = jb.fit_arrays(jax.device_put(X, sharding), data.y)
        fits = jb.fit_many(*jax.device_put(batch, sharding))
    assert fit.device == "3 × CPU"
    assert_same_fit(fit, jb.fit_arrays(X, data.y, **HOST))
    assert_same_fits(fits, jb.fit_many(*batch, **HOST))


def test_deleted_array_raises(run_on_one_device):
    X = jnp.array([[0.0], [1.0]])
    fit = run_on_one_device(jb.fit_arrays, X, [2, 8], trials=10)
    X.delete()
    with pytest.raises(jb.InputError, match="deleted or donated"):
        fit.effects()


def test_large_bootstrap_draws_fit_in_device_memory(run_on_one_device, monkeypatch, configure):
    fit = jb.fit("y ~ x", make_dataset(100), freq_weights=90, **HOST)
    expected, temporary_bytes = fit.bootstrap(300, seed=1).coef, []

    def record_memory(call, invoke=compilation._invoke):
        if call.function.__name__ == "_draw_sharded":
            temporary_bytes.append(call.compile().executable.memory_analysis().temp_size_in_bytes)
        return invoke(call)

    configure(device_free_bytes=2**24)
    monkeypatch.setattr(compilation, "_invoke", record_memory)
    np.testing.assert_allclose(
        run_on_one_device(fit.bootstrap, 300, seed=1).coef, expected, atol=1e-8
    )
    assert 0 < max(temporary_bytes) < 2**23


def test_rows_are_uploaded_once_without_the_host_thread_pool(run_on_one_device, monkeypatch):
    uploads, upload = [], device._upload
    monkeypatch.setattr(device, "_upload", lambda *args: uploads.append(1) or upload(*args))
    monkeypatch.delattr(threads, "_get_pool")
    assert run_on_one_device(jb.fit, "I(y * flag) ~ x + flag", make_dataset()).status == "separated"
    assert len(uploads) == 1


@pytest.mark.parametrize(
    "options", [{"vcov": "HC1"}, {"firth": "fallback", "offset": np.linspace(0, 1, 41)}]
)
def test_fit_many_matches_the_host(run_on_devices, options):
    X, y = make_degenerate_batch()
    expected = jb.fit_many(X, y, **options, **HOST)
    assert set(expected.status) == {"converged", "separated", "invalid"}
    with jax.enable_x64(True):
        arrays = jnp.asarray(X), jnp.asarray(y)
    assert_same_fits(run_on_devices(jb.fit_many, X, y, **options), expected)
    fits = run_on_devices(jb.fit_many, *arrays, **options)
    assert_same_fits(fits, expected)
    assert_same_table(fits.effects(), expected.effects())
    assert_same_fit(fits[5], expected[5])


def test_memory_limited_batch_matches_the_host(run_on_one_device, configure):
    X, y = make_degenerate_batch(200)
    X = np.concatenate([X + 2000, np.random.default_rng(0).standard_normal((200, 41, 7))], axis=2)
    expected = jb.fit_many(X, y, ridge=1, **HOST)
    configure(device_free_bytes=2**22)
    assert_same_fits(run_on_one_device(jb.fit_many, X, y, ridge=1), expected)


def test_fit_by_and_scan_match_the_host(run_on_devices):
    data = make_dataset()
    data["firm"] = data.firm.clip(upper=30)
    assert_same_fits(
        run_on_devices(jb.fit_by, "y ~ x", data, "firm"), jb.fit_by("y ~ x", data, "firm", **HOST)
    )
    candidates = data[["z", "flag", "shift"]].mask(data.w == 0)
    for test in ("lr", "score"):
        expected = jb.scan("y ~ x", data, candidates, test, **HOST)
        assert_same_table(run_on_devices(jb.scan, "y ~ x", data, candidates, test), expected)


@pytest.mark.parametrize(
    "options", [{}, {"kind": "bayesian", "cluster": "firm"}, {"kind": "parametric"}]
)
def test_bootstrap_matches_the_host(run_on_devices, options):
    fit = jb.fit("y ~ x + z", make_dataset(301), **HOST)
    actual = run_on_devices(fit.bootstrap, 50, seed=1, **options)
    expected = fit.bootstrap(50, seed=1, **options)
    np.testing.assert_allclose((actual.coef - expected.coef) / fit.se.to_numpy(), 0, atol=1e-6)


def generate_data(key, n, coef):
    x_key, y_key = jax.random.split(key)
    x = jax.random.uniform(x_key, (n, 1))
    return x, jax.random.binomial(y_key, 3, jax.nn.sigmoid(coef[0] + x @ coef[1:])), {"trials": 3}


@pytest.mark.parametrize(
    "options", [{}, {"generate": generate_data}, {"covariates": np.arange(15) / 9}]
)
def test_study_matches_the_host(run_on_devices, options):
    arguments = {"coef": [0, 2], "n": 15, "reps": 100, "seed": 5, **options}
    actual, expected = run_on_devices(jb.study, **arguments), jb.study(**arguments, **HOST)
    assert_same_table(actual.replicates, expected.replicates)
    assert_same_table(actual.data(7), expected.data(7))


@pytest.mark.parametrize(
    "options", [{"vcov": "HC1"}, {"vcov": "HC3", "link": "probit", "firth": "fallback"}]
)
def test_only_irregular_members_return_to_the_host(run_on_devices, options, monkeypatch):
    X, y = make_degenerate_batch(row_count=300)
    y[30] = 25 * X[30, :, 0] > np.random.default_rng(0).logistic(size=300)  # It needs two rounds.
    expected, host_members = jb.fit_many(X, y, **options, **HOST), set()
    create_state = BatchSolver._create_state

    def record_members(solver, members, *args):
        host_members.update(members.tolist())
        return create_state(solver, members, *args)

    monkeypatch.setattr(BatchSolver, "_create_state", record_members)
    actual = run_on_devices(jb.fit_many, X, y, **options)
    assert_same_fits(actual, expected)
    np.testing.assert_array_equal(actual.iterations, expected.iterations)
    assert expected.iterations[30] > 7
    assert host_members >= {1, 2, 3}
    assert 30 not in host_members
    assert len(host_members) < 10


@pytest.fixture
def fail_large_calls(monkeypatch):
    """Return a function that makes programs run out of memory if a predicate holds for a call."""
    invoke, failures = compilation._invoke, []

    def install(is_too_large):
        def invoke_or_fail(call):
            if call.function.__name__ == "_run_sharded" and is_too_large(call):
                failures.append(call)
                jnp.ones(2**50, bool).block_until_ready()
            return invoke(call)

        monkeypatch.setattr(compilation, "_invoke", invoke_or_fail)
        return failures

    return install


def test_batch_that_runs_out_of_memory_continues_in_chunks(run_on_one_device, fail_large_calls):
    X, y = make_degenerate_batch(200)
    failures = fail_large_calls(lambda call: max(map(np.size, call.leaves)) > X[:50].size)
    assert_same_fits(run_on_one_device(jb.fit_many, X, y), jb.fit_many(X, y, **HOST))
    assert len(failures) == 1


def test_fit_that_runs_out_of_memory_uses_shorter_blocks(run_on_one_device, fail_large_calls):
    failures = fail_large_calls(lambda call: call.static_args[1][1].max_block_rows > 2**17)
    data = make_dataset()
    assert_same_fit(run_on_one_device(jb.fit, FORMULA, data), jb.fit(FORMULA, data, **HOST))
    assert len(failures) == 1
    fail_large_calls(lambda call: True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        run_on_one_device(jb.fit, FORMULA, data)


def test_small_jobs_run_on_the_cpu_unless_devices_are_given(monkeypatch, configure):
    def build_accelerator(devices, strategy, is_default):
        return placement.Devices(devices, "accelerator", 1, True, is_default)

    monkeypatch.setattr(placement, "_build_devices", build_accelerator)
    configure(min_device_job_elements=2000)
    X, y = make_degenerate_batch()
    fit = jb.fit_arrays(X[0], y[0])
    assert fit.device == "CPU"
    assert jb.fit_arrays(X[0], y[0], **HOST).device == "accelerator"
    assert jb.fit_arrays(jnp.asarray(X[0]), y[0]).device == "accelerator"
    for member_count, name in ((5, "CPU"), (50, "accelerator")):
        for result in (
            fit.bootstrap(member_count).summary(),
            jb.fit_many(X[:member_count], y[:member_count]),
            jb.study([0, 1], 41, member_count),
        ):
            assert f"on {name}" in str(result)


def test_every_program_lowers_for_cuda_at_highest_precision(
    run_on_one_device, monkeypatch, configure
):
    calls, modules, invoke = [], {}, compilation._invoke
    configure(min_device_warm_start_elements=0)
    monkeypatch.setattr(compilation, "_invoke", lambda call: calls.append(call) or invoke(call))
    X, y = make_degenerate_batch()
    fit = run_on_one_device(jb.fit, FORMULA, make_dataset(), link="probit")
    run_on_one_device(fit.bootstrap, 10)
    run_on_one_device(jb.fit, FORMULA, make_dataset(), solver="lbfgs", firth=True)
    run_on_one_device(jb.fit_many, jnp.asarray(X), jnp.asarray(y))
    run_on_one_device(jb.scan, "y ~ x", make_dataset(), ["z"], "score")
    run_on_one_device(
        jb.study,
        [0, 1],
        30,
        10,
        covariates=lambda key, n: jax.random.normal(key, (n, 2), "f4") @ jnp.ones(2, "f4"),
    )
    for call in reversed(calls):
        # A row source's program takes the function to run as its first argument.
        first = call.static_args and call.static_args[0][1]
        wrapped = (first if isinstance(first, StaticPartial) else call).function
        name = f"{wrapped.__module__.rpartition('.')[2]}.{wrapped.__name__}"
        if name not in modules:
            with jax.enable_x64(True):
                modules[name] = call.trace()[0].lower(lowering_platforms=("cuda",)).as_text()
    for name in (
        "compiled_loop._iterate",
        "driver._iterate",
        "device_solver._solve_members",
        "base.reduce_source",
        "random_draws._draw_sharded",
    ):
        matmul_lines = [line for line in modules[name].splitlines() if "dot_general %" in line]
        assert {"HIGHEST" in line for line in matmul_lines} == {True}, name


@pytest.mark.parametrize("devices", ["tpu", 99, 0, [], "first", [1, 2], True])
def test_invalid_devices_argument_raises(devices):
    with pytest.raises(jb.InputError, match="devices="):
        jb.fit_arrays([0, 1], [2, 8], trials=10, devices=devices)
