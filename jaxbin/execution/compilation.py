"""JIT decorators whose programs neither change nor depend on the caller's JAX settings."""

import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache
lazy from jax.experimental import serialize_executable

from jaxbin.execution.program_cache import get_program
from jaxbin.execution.threads import require_unforked

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_CPU_COMPILER_OPTIONS = {
    "xla_backend_optimization_level": 1,  # Compiles in 20% less time, and runs as fast.
    "xla_cpu_prefer_vector_width": 512,
    # Each of our threads processes a cache-sized block, which XLA's own threads only slow down.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# For a sum over a few columns, XLA's own loop is faster than its kernel library's.
SHORT_SUM_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


@contextmanager
def enable_float64() -> Iterator[None]:
    """Enable JAX's 64-bit mode and silence NumPy's warnings, around a call to a user's function."""
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def round_up_to_bucket(size: int) -> int:
    """Round `size` up by at most 1/8, to one of eight values for each power of two.

    An array shape is a compilation key, so this limits the number of compiled programs.
    """
    multiple = 2 ** max(size.bit_length() - 4, 0)
    return -(-size // multiple) * multiple


def jit_on_host(*static_argnames: str, **options: Any) -> Decorator:
    """Return a decorator that compiles a function for the CPU, in float64.

    The compiled function takes only positional arguments, and returns a pytree of NumPy arrays.
    `options` are further options of XLA.
    """
    return partial(
        _jit_in_float64,
        static_argnames=static_argnames,
        cpu_options=_CPU_COMPILER_OPTIONS | options,
    )


def jit_on_device(*static_argnames: str) -> Decorator:
    """Return a decorator that compiles a function for the devices of its arguments, in float64.

    The compiled function takes only positional arguments, and its results stay on the devices.
    """
    return partial(_jit_in_float64, static_argnames=static_argnames, cpu_options=None)


@dataclass(frozen=True)
class Program:
    """An executable from a flat list of arrays to another, and the pytree structure of that."""

    executable: Any
    output_treedef: Any

    def __reduce__(self) -> tuple[Any, ...]:
        # An executable that JAX loaded from its own cache would be serialized without its code.
        if compilation_cache._cache is not None:
            raise pickle.PicklingError("JAX's persistent compilation cache is in use.")
        devices = self.executable.runtime_executable().local_devices()
        serialized = serialize_executable.serialize(self.executable)
        device_ids = [device.id for device in devices]
        return _load_program, (serialized, devices[0].platform, device_ids, self.output_treedef)


@dataclass(slots=True)
class ProgramCall:
    """A function with its arguments. The static ones are in `static_args`, by position."""

    function: Callable[..., Any]
    static_args: tuple[tuple[int, Any], ...]
    treedef: Any  # Of the list of the other arguments.
    leaves: list[Any]
    cpu_options: dict[str, Any] | None  # None for a program that runs on its arguments' devices.

    @property
    def is_on_host(self) -> bool:
        return self.cpu_options is not None

    def compile(self) -> Program:
        """Trace and compile the function, for arguments like these."""
        with jax.set_mesh(None), jax.default_device(self.get_default_device()):
            traced, output_treedef = self.trace()
            return Program(traced.lower().compile(self.cpu_options), output_treedef)

    def trace(self) -> tuple[Any, Any]:
        """Return JAX's trace of the flattened function, and the pytree structure of its result."""
        function, static_args, treedef, treedefs = self.function, self.static_args, self.treedef, []

        def run_flat(*leaves: Any) -> list[Any]:
            args = treedef.unflatten(leaves)
            for index, value in static_args:
                args.insert(index, value)
            outputs, output_treedef = jax.tree.flatten(function(*args))
            treedefs.append(output_treedef)
            return outputs

        run_flat.__name__ = function.__name__
        # "highest" stops a GPU from using TF32 for float32. On a CPU it disables the fast kernels.
        with (
            jax.disable_jit(False),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision(None if self.is_on_host else "highest"),
        ):
            return jax.jit(run_flat).trace(*self.leaves), treedefs[0]

    def get_default_device(self) -> Any:
        """Return the device that runs the program, unless an argument is committed to others."""
        config: Any = jax.config
        selected = "cpu" if self.is_on_host else config.jax_default_device
        return selected if isinstance(selected, jax.Device) else _get_first_device(selected)


def _jit_in_float64(
    function: Callable[..., Any], static_argnames: Sequence[str], cpu_options: dict[str, Any] | None
) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)
    static_indices = sorted(map(names.index, static_argnames))

    @wraps(function)
    def run_program(*args: Any) -> Any:
        require_unforked()
        leaves, treedef = jax.tree.flatten(
            [a for i, a in enumerate(args) if i not in static_indices]
        )
        static_args = tuple([(index, args[index]) for index in static_indices])
        call = ProgramCall(function, static_args, treedef, leaves, cpu_options)
        # These settings are thread-local, so each call applies them.
        with jax.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
            if not (jax.debug_nans.value or jax.debug_infs.value):  # Each scope costs 10 µs.
                return _invoke(call)
            with jax.debug_nans(False), jax.debug_infs(False):
                return _invoke(call)

    return run_program


def _invoke(call: ProgramCall) -> Any:
    """Run the program of `call`. Tests patch this function to observe every call."""
    signature = call.treedef, *map(_get_array_type, call.leaves)
    key = call.function, call.static_args, signature, call.is_on_host, call.get_default_device()
    program = get_program(key, call.compile)
    outputs = program.executable(*call.leaves)
    return program.output_treedef.unflatten(
        map(np.asarray, outputs) if call.is_on_host else outputs
    )


def _get_array_type(value: Any) -> Any:
    """Return what a program needs to know about the argument `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype
    if isinstance(value, jax.Array):
        return value.shape, value.dtype, value.weak_type, value.committed and value.sharding
    return type(value)


def _load_program(
    serialized: tuple[Any, Any, Any], platform: str, device_ids: list[int], treedef: Any
) -> Program:
    devices_by_id = {device.id: device for device in jax.local_devices(backend=platform)}
    devices = [devices_by_id[device_id] for device_id in device_ids]
    executable = serialize_executable.deserialize_and_load(*serialized, platform, devices)
    return Program(executable, treedef)


@cache
def _get_first_device(platform: str | None) -> Any:
    """Return the first device of `platform`, or of the default one if JAX has no such backend."""
    with suppress(RuntimeError):
        return jax.local_devices(backend=platform)[0]
    return jax.local_devices()[0]
