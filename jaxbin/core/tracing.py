"""Identify a user's JAX function by its jaxpr, which includes every value that it captures."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.dtypes import prng_key
from jax.extend.core import Jaxpr, Literal, jaxpr_as_fun

from jaxbin.errors import InputError


def trace_in_float64(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Return the jaxpr of `function` and its output shapes, under fixed JAX settings."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        # A new wrapper, because JAX caches traces by the identity of the function.
        return jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)


def compute_fingerprint(jaxpr: Any, skipped_count: int = 0) -> str:
    """Return a SHA-256 digest of `jaxpr` and of its constants, which `str(jaxpr)` abbreviates.

    The values of the first `skipped_count` constants are omitted.
    """
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(jaxpr)).encode())
    for value in _list_constants(jaxpr)[skipped_count:]:
        digest.update(np.asarray(jax.random.key_data(value) if _is_key(value) else value).tobytes())
    return digest.hexdigest()


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, prng_key)


def _list_constants(jaxpr: Any) -> list[Any]:
    """Return `jaxpr.consts`, followed by its literals and the constants of nested jaxprs."""
    return [
        *(*current.consts, *(v.val for v in _list_operands(current) if isinstance(v, Literal)))
        for current in _iterate_jaxprs(jaxpr)
    ]


def _list_operands(jaxpr: Any) -> list[Any]:
    return [*equation.invars for equation in jaxpr.eqns]


def _iterate_jaxprs(jaxpr: Any) -> Iterator[Any]:
    pending = [jaxpr]
    while pending:
        yield (current := pending.pop())
        parameters = jax.tree.leaves([equation.params for equation in current.eqns])
        pending += [value for value in parameters if isinstance(value, Jaxpr)]


def _has_callback(jaxpr: Any) -> bool:
    """Return whether `jaxpr` calls Python, so that its text does not determine its results."""
    equations = (*current.eqns for current in _iterate_jaxprs(jaxpr))
    return any("callback" in equation.params for equation in equations)


def _is_storable(jaxpr: Any, skipped_count: int = 0) -> bool:
    """Return whether a program of `jaxpr` may go on disk. An array in it could be a user's data."""
    constants = _list_constants(jaxpr)[skipped_count:]
    return not _has_callback(jaxpr) and all(np.size(value) < 2 for value in constants)


class _Trace:
    """A jaxpr that compares equal to any that differs only in the values of its `consts`."""

    def __init__(self, jaxpr: Any, output_treedef: Any) -> None:
        self.jaxpr, self.output_treedef = jaxpr, output_treedef
        fingerprint = (
            id(self) if _has_callback(jaxpr) else compute_fingerprint(jaxpr, len(jaxpr.consts))
        )
        self._key = fingerprint, output_treedef
        self.cache_key = self._key if _is_storable(jaxpr, len(jaxpr.consts)) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Trace) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction:
    """A user's function as a pytree, whose leaves are the arrays that it captured.

    As the argument of a program, it is keyed by its jaxpr, and those arrays are not embedded.
    """

    constants: list[Any]
    trace: _Trace = field(metadata={"static": True})

    @classmethod
    def from_function(cls, function: Callable[..., Any], *arguments: Any) -> TracedFunction:
        """Trace `function` for arguments of the shapes and types of `arguments`."""
        jaxpr, outputs = trace_in_float64(function, *arguments)
        # An array that is not committed to a device is transferred once, and runs on any.
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            constants = [c if _is_key(c) else jax.device_put(np.asarray(c)) for c in jaxpr.consts]
        return cls(constants, _Trace(jaxpr, jax.tree.structure(outputs)))

    def __call__(self, *arguments: Any) -> Any:
        outputs = eval_jaxpr(self.trace.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return self.trace.output_treedef.unflatten(outputs)


class FrozenFunction:
    """A function of float64 scalars whose captured values are fixed at construction.

    Instances with equal jaxprs compare equal, so they share compiled programs exactly when that is
    valid. An unpickled instance raises when called if its function now traces differently.
    """

    def __init__(self, function: Callable[..., Any], argument_count: int) -> None:
        self.function, self.argument_count = function, argument_count
        self.fingerprint: str | None = None
        self._trace: tuple[Any, Any] | None = None
        self._has_changed = self._is_storable = False
        scalars = [jax.ShapeDtypeStruct((), np.float64)] * argument_count

        def compute_jvp(*point: Any) -> Any:  # Custom JVP rules are traced only when used.
            return jax.jvp(function, point, point)

        with suppress(Exception):  # A function that cannot be traced fails where it is called.
            jvp_jaxpr, _ = trace_in_float64(compute_jvp, *scalars)
            self.fingerprint, self._is_storable = (
                compute_fingerprint(jvp_jaxpr),
                _is_storable(jvp_jaxpr),
            )
            self._trace = trace_in_float64(function, *scalars)

    def __call__(self, *arguments: Any) -> Any:
        if self._has_changed:
            raise InputError(
                f"The link function {self.function!r} differs from the one that was pickled, or "
                "a value that it captures does. Restore it, or fit the model again."
            )
        are_scalars = all(
            getattr(value, "dtype", None) == np.float64 and not value.shape for value in arguments
        )
        if self._trace is None or not (are_scalars and jax.config.jax_enable_x64):
            return self.function(*arguments)
        jaxpr, shapes = self._trace
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)(*arguments))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenFunction, (self.function, self.argument_count), {"expected": self.fingerprint}

    def __deepcopy__(self, memo: Any) -> FrozenFunction:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._has_changed = state["expected"] != self.fingerprint

    @property
    def cache_key(self) -> tuple[Any, ...] | None:
        """The key of its programs on disk, or None if they must not be stored."""
        return (self._key,) if self._is_storable and self._key == self.fingerprint else None

    @property
    def _key(self) -> Any:
        return id(self) if self._trace is None or self._has_changed else self.fingerprint
