"""A caller's JAX arrays, wrapped so that they stay on their devices until read as NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxbin.array_types import FloatArray
from jaxbin.errors import InputError
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.lazy_arrays import LazyArray
from jaxbin.execution.placement import Devices, Placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeferredGather:
    """`array[indices]`, for the program that reads it to compute, which saves a copy."""

    array: Any
    indices: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.indices), *self.array.shape[1:])


def resolve_gather(values: Any) -> Any:
    """Return the array that a `DeferredGather` stands for. Other `values` are unchanged."""
    return values.array[values.indices] if isinstance(values, DeferredGather) else values


class DeviceArrayProxy(LazyArray):
    """A device array or, with an `index`, a lazy view of `base`.

    Indexing with a tuple gives a view. Indexing a batch by member copies only those members to the
    host. Any other read copies the whole array, once.
    """

    def __init__(
        self, base: Any, placement: Placement, is_batch: bool = False, index: Any = None
    ) -> None:
        self._base, self.placement, self._is_batch, self._index = base, placement, is_batch, index
        self.shape, self.dtype = base.shape, base.dtype
        if isinstance(index, np.ndarray):
            self.shape = index.shape + base.shape[1:]
        elif index is not None:
            self.shape = np.broadcast_to(False, base.shape)[index].shape

    @property
    def array(self) -> Array:
        """The values as a JAX array. A view indexes its base on each access."""
        if self._index is not None:
            with self.placement.enter_scope():
                return self._base.array[self._index]
        if self._base.is_deleted():
            raise InputError(
                "The JAX array that this model was fitted to has been deleted or donated. Keep it "
                "for as long as the result is in use, or pass the rows as newdata."
            )
        return self._base

    def materialize(self) -> Any:
        return self._host_copy

    def select(self, index: Any) -> Any:
        """Return a lazy view at `index`, or index the host copy if there already is one."""
        if "_host_copy" in vars(self):
            return self._host_copy[index]
        is_mask = isinstance(index, np.ndarray) and index.dtype == bool
        index = np.flatnonzero(index) if is_mask else index
        return DeviceArrayProxy(self, self.placement, index=index)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) or (self.ndim == 1 and isinstance(index, np.ndarray)):
            return self.select(index)
        if not self._is_batch:
            return self._host_copy[index]
        indices = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        members = jax.device_get(self.gather(pad_indices(np.ravel(indices))))[: np.size(indices)]
        return members if np.ndim(indices) else members[0]

    def is_binary(self) -> bool:
        """Return whether every value is 0, 1 or NaN. One pass serves all columns of an array."""
        match self._index:
            case (EllipsisType() | slice(start=None, stop=None, step=None), int() | np.integer()):
                return bool(self._base._binary_mask[self._index[1]])
        return bool(self._binary_mask.all())

    def reshape(self, *shape: int) -> DeviceArrayProxy:
        """Return a proxy of the array reshaped on its devices."""
        with self.placement.enter_scope():
            return DeviceArrayProxy(self.array.reshape(shape), self.placement)

    def gather(self, indices: Any) -> Array:
        """Return the entries at `indices` along the first axis, as a device array."""
        with self.placement.enter_scope():
            return _gather(self.array, indices)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        """Run `function` on the device array, and return its result as a NumPy array."""
        with self.placement.enter_scope():
            return np.array(function(self.array))

    def find_extremes(self) -> FloatArray:
        """Return the minimum and the maximum finite value of each column, as (2, columns)."""
        return self.apply(_find_extremes)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._host_copy,)

    @cached_property
    def _host_copy(self) -> Any:
        return jax.device_get(self.array)

    @cached_property
    def _binary_mask(self) -> Any:
        return self.apply(_find_binary_columns)


def apply_where_stored(function: Callable[[Any], Any], values: Any) -> Any:
    """Return `function(values)`, computed on the device if `values` is there."""
    return values.apply(function) if isinstance(values, DeviceArrayProxy) else function(values)


def pad_indices(indices: Any) -> Any:
    """Pad `indices` cyclically to a length that is a power of four, to limit recompilation."""
    return np.resize(indices, 4 ** -(-max(len(indices) - 1, 0).bit_length() // 2))


def wrap_device_arrays(X: Any, y: Any, devices: Devices) -> tuple[Any, Any]:
    """Wrap a JAX `X`, and a batch's 0/1 `y`. Any other JAX `y` is copied to the host.

    Returns:
        `X` and `y`, each as a `DeviceArrayProxy` if it stays on the devices. Other input types, and
        all inputs under the CPU strategy, are returned unchanged.
    """
    if (placement := devices.create_placement()) is None:
        return X, y
    with placement.enter_scope():
        if _is_real_jax_array(y):
            is_success, is_binary = _encode_binary(_convert_to_auto_axes(y))
            if is_binary and y.ndim == 2 and y.shape[1] > 1:
                y = DeviceArrayProxy(is_success, placement, is_batch=True)
            elif is_binary and y.dtype != bool:
                y = np.asarray(is_success).view(np.uint8)  # An eighth of the bytes to transfer.
            else:
                y = np.asarray(y)
        if _is_real_jax_array(X) and X.ndim > 1:
            X = DeviceArrayProxy(_convert_to_auto_axes(X), placement, is_batch=X.ndim > 2)
    return X, y


def _convert_to_auto_axes(array: Array) -> Array:
    """Return the same buffers on automatic mesh axes, where a gather needs no output sharding."""
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding):
        return array
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return jax.device_put(array, NamedSharding(mesh, sharding.spec))


def _is_real_jax_array(values: Any) -> bool:
    return isinstance(values, Array) and values.dtype.kind in "biuf" and values.size > 0


@jit_on_device()
def _gather(array: Array, indices: Array) -> Array:
    return array[indices]


@jit_on_device()
def _find_extremes(array: Array) -> Array:
    values, axes = array.astype(float), tuple(range(array.ndim - 1))
    is_finite = jnp.isfinite(values)
    minimum = values.min(axes, initial=jnp.inf, where=is_finite)
    return jnp.stack([minimum, values.max(axes, initial=-jnp.inf, where=is_finite)])


@jit_on_device()
def _find_binary_columns(array: Array) -> Array:
    return ((array == 0) | (array == 1) | jnp.isnan(array)).all(
        tuple(range(max(array.ndim - 1, 1)))
    )


@jit_on_device()
def _encode_binary(y: Array) -> tuple[Array, Array]:
    return y == 1, ((y == 0) | (y == 1)).all()
