"""Digests that identify a program across processes: its code, its arguments and its hardware."""

import hashlib
import os
import sys
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.tree_util import PyTreeDef
from jaxlib import xla_client  # JAX exports no description of the compiler's target.

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class UnstableKeyError(Exception):
    """A value has no identity outside of this process, or must not be written to disk."""


def _hash_source_files() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed on import, because the files may be replaced while the process runs.
_CODE_VERSION = _hash_source_files(), sys.modules["jaxbin"].__version__


def compute_program_digest(key: Any) -> str | None:
    """Return a digest of `key` and of the environment, or None if `key` has no stable identity."""
    try:
        description = _describe_value(key)
    except UnstableKeyError:
        return None
    versions = sys.version, jax.__version__, jaxlib.version.__version__, np.__version__
    flags = sorted(name for name, value in jax.config.values.items() if value is True)
    environment = _CODE_VERSION, versions, flags, os.environ.get("XLA_FLAGS")
    return hashlib.sha256(repr((description, environment)).encode()).hexdigest()


def _describe_value(value: Any) -> Any:
    """Return nested lists of primitive values, which differ whenever the values do.

    An object can define its own description as `cache_key`, which is None if it has none.
    """
    match value:
        case None | bool() | int() | float() | str() | Enum() | np.generic() | np.dtype():
            return value
        case type() | FunctionType():
            return _get_qualified_name(value)
        case object(cache_key=key) if key is not None:
            parts = key
        case tuple() | list():
            parts = value
        case PyTreeDef():
            return _describe_value((value.node_data(), value.children()))
        case jax.Device():
            return _describe_device(value)
        case Mesh():
            return _describe_value((value.devices.tolist(), str(value.abstract_mesh)))
        case NamedSharding():
            return _describe_value((value.mesh, str(value.spec), value.memory_kind))
        case Sharding(num_devices=1):
            return _describe_value((*value.device_set, value.memory_kind))
        case _ if is_dataclass(value) and not hasattr(value, "cache_key"):
            parts = [getattr(value, field.name) for field in fields(value)]
        case _:
            raise UnstableKeyError
    return [_get_qualified_name(type(value)), *map(_describe_value, parts)]


def _get_qualified_name(definition: Any) -> str:
    """Return the name of a class or function whose code is covered by the version in the digest."""
    name = f"{definition.__module__}.{definition.__qualname__}"
    if "<" in name or name.partition(".")[0] not in ("jaxbin", "builtins"):
        raise UnstableKeyError
    # A wrapper from `functools.wraps` has the name of the function that it wraps.
    if (
        isinstance(definition, FunctionType)
        and definition.__globals__["__name__"] != definition.__module__
    ):
        raise UnstableKeyError
    return name


@cache
def _describe_device(device: Any) -> Any:
    """The topology includes a CPU's instruction sets, and the version includes CUDA's."""
    try:
        topology = xla_client.get_topology_for_devices([device]).fingerprint()
    except jax.errors.JaxRuntimeError as error:
        raise UnstableKeyError from error
    return device.id, device.device_kind, device.client.platform_version, topology
