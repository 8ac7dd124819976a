"""Selection of the devices for a job, and of its execution strategy.

The CPU strategy distributes cache-sized blocks of rows over threads. The accelerator strategy
shards the data across the devices, and runs entire loops there.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbin.config import CONFIG
from jaxbin.errors import InputError

SHARD_AXIS = "shards"
SHARDED, REPLICATED = PartitionSpec(SHARD_AXIS), PartitionSpec()
_DEFAULT_BYTES = 2**31  # For a device that reports no memory statistics, such as a CPU.
_MAX_MEMORY_DIVISOR = 8**3


@dataclass(frozen=True)
class Devices:
    """The parsed option `devices`. The default instance selects the CPU strategy."""

    local_devices: tuple[Any, ...] = ()  # The selected devices that belong to this process.
    name: str = "CPU"  # The description that results report.
    process_count: int = 1
    is_accelerated: bool = False  # Whether the accelerator strategy is used.
    is_automatic: bool = False  # Whether the caller left the choice to jaxbin.

    @staticmethod
    def from_option(option: Any = None, data: Any = None) -> Devices:
        """Parse the option `devices`.

        Args:
            option: "all", a platform name, a device count, a mesh, or one or more JAX devices.
                None selects the devices of `data` if it is a JAX array, or else JAX's default.
            data: The caller's X.
        """
        if isinstance(data, jax.Array) and not data.is_fully_addressable:
            raise InputError(
                "The array is sharded across several processes. Pass each process's local rows, "
                "with devices='all'."
            )
        if option is None and isinstance(data, jax.Array):
            sharding = data.sharding  # Its device order is kept, so that no rows are transferred.
            option = sharding.mesh if isinstance(sharding, NamedSharding) else data.devices()
        strategy = os.environ.get("JAXBIN_STRATEGY", "auto")
        return _build_devices(_list_devices(option), strategy, option is None)

    def select_for_job(self, element_count: float) -> Devices:
        """Return the CPU strategy if the choice is automatic and X has too few values to gain."""
        is_small = self.is_automatic and element_count < CONFIG.min_device_job_elements
        return self.use_cpu_strategy() if is_small else self

    def create_placement(self) -> Placement | None:
        """Return a placement on these devices, or None under the CPU strategy."""
        return (
            Placement(Mesh(np.array(self.local_devices), (SHARD_AXIS,)))
            if self.is_accelerated
            else None
        )

    def use_cpu_strategy(self) -> Devices:
        """Return the CPU strategy in the same processes, for a job that only it supports."""
        name = "CPU" if self.process_count == 1 else f"CPU in {self.process_count} processes"
        return Devices((), name, self.process_count) if self.is_accelerated else self

    def require_local(self, job_name: str) -> None:
        """Raise an `InputError` about `job_name` if the devices span several processes."""
        if self.process_count > 1:
            raise InputError(
                f"{job_name} cannot be shared among processes. Run a separate call in each "
                "process, with devices=jax.local_devices()."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Devices, ((), self.name)  # The process that unpickles it may lack these devices.


@dataclass(eq=False)
class Placement:
    """The devices of one job. It caches the last uploaded matrix, which later passes reuse."""

    mesh: Mesh
    keeps_results: bool = False  # Whether generated batch data are left on the devices.
    cached_parts: Any = None  # The `DesignMatrix.parts` of which `cached_matrix` is the copy.
    cached_matrix: Any = None
    memory_divisor: int = 1  # Increased after the devices run out of memory.

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        """Apply the JAX settings that device operations need, whatever the caller's are."""
        with (
            jax.enable_x64(True),
            jax.set_mesh(None),  # A caller's mesh would conflict with `self.mesh`.
            jax.default_device(self.mesh.devices[0]),
            jax.transfer_guard("allow"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            yield

    def copy_uncached(self, keeps_results: bool = False) -> Placement:
        """Return a placement on the same devices with an empty cache."""
        return Placement(self.mesh, keeps_results)

    def put(self, values: Any, spec: PartitionSpec = SHARDED) -> Any:
        """Transfer `values` to the devices, by default sharded along the first axis."""
        return jax.device_put(values, NamedSharding(self.mesh, spec))

    def is_only_device_of(self, array: jax.Array) -> bool:
        """Return whether it has a single device, which holds all of `array`."""
        return self.mesh.size == 1 and array.devices() == set(self.mesh.devices)

    def query_free_bytes(self) -> int:
        """Return the minimum of the devices' free memory, unless `CONFIG` overrides it."""
        stats = (device.memory_stats() or {} for device in self.mesh.devices)
        free = (s.get("bytes_limit", _DEFAULT_BYTES) - s.get("bytes_in_use", 0) for s in stats)
        return (CONFIG.device_free_bytes or min(free)) // self.memory_divisor

    def retry_with_less_memory[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, lowering `query_free_bytes` each time that it runs out of memory."""
        while True:
            try:
                return function()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.memory_divisor >= _MAX_MEMORY_DIVISOR:
                    raise
            self.memory_divisor *= 8


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` is JAX's failure to allocate device memory."""
    return getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED"


def export_devices(option: Any) -> Any:
    """Return the option `devices` in a form that can be pickled, for `import_devices`."""
    if option is None or isinstance(option, str | int | np.integer):
        return option
    return [(device.platform, device.id) for device in _list_devices(option)]


def import_devices(exported: Any) -> Any:
    """Return the same devices or, if this machine lacks any of them, None for the default."""
    if not isinstance(exported, list):
        return exported
    try:
        return [{d.id: d for d in jax.devices(platform)}[index] for platform, index in exported]
    except KeyError, RuntimeError:
        return None


def _list_devices(option: Any) -> tuple[Any, ...]:
    """Return the distinct JAX devices that the option `devices` selects, in every process."""
    if option is None:
        config: Any = jax.config
        default = config.jax_default_device
        is_device = isinstance(default, jax.Device)
        return (default if is_device else jax.local_devices(backend=default)[0],)
    if isinstance(option, str):
        backend = option.strip().lower()
        try:
            return tuple(jax.devices() if backend == "all" else jax.local_devices(backend=backend))
        except RuntimeError as error:
            raise InputError(
                f"devices={option!r} is not available: JAX has {jax.local_devices()}. Use 'all' or "
                "'cpu'; for an NVIDIA GPU, run pip install '.[cuda]' in jaxbin's clone."
            ) from error
    if isinstance(option, int | np.integer) and not isinstance(option, bool):
        if option > (count := jax.local_device_count()) or option < 1:
            raise InputError(f"devices={option} must be from 1 to {count}, the local device count.")
        return tuple(jax.local_devices()[:option])
    if isinstance(option, set):
        option = sorted(option, key=lambda device: getattr(device, "id", 0))
    devices = tuple(np.array(option.devices if isinstance(option, Mesh) else option, object).flat)
    are_devices = all(isinstance(device, jax.Device) for device in devices)
    if not are_devices or len({device.platform for device in devices}) != 1:
        raise InputError(
            f"devices={option!r} is not known. Use 'all', 'cpu', 'gpu', a count, or a subset of "
            "jax.devices()."
        )
    return tuple(dict.fromkeys(devices))


@lru_cache(maxsize=32)
def _build_devices(devices: tuple[Any, ...], strategy: str, is_default: bool) -> Devices:
    """Validate `devices` and the value `strategy` of JAXBIN_STRATEGY, and choose the strategy."""
    if strategy not in ("auto", "accelerator"):
        raise InputError(f"JAXBIN_STRATEGY={strategy!r} is not known. Use 'accelerator' or 'auto'.")
    processes = {device.process_index for device in devices}
    if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise InputError(
            "devices must all be local to this process, or include a device of every process. "
            "Use jax.local_devices() or 'all'."
        )
    local = tuple(device for device in devices if device.process_index == jax.process_index())
    is_cpu = devices[0].platform == "cpu"
    name = "CPU" if is_cpu else devices[0].device_kind
    name = name if len(devices) == 1 else f"{len(devices)} × {name}"
    name += f" in {len(processes)} processes" * (len(processes) > 1)
    is_accelerated = not is_cpu or len(local) > 1 or strategy != "auto"
    return Devices(local, name, len(processes), is_accelerated, is_default and strategy == "auto")
