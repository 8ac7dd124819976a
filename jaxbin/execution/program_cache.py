"""The programs of this process. Each is looked up in memory, then on disk, and only then built."""

import gc
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxbin.config import CONFIG
from jaxbin.execution import disk_cache
from jaxbin.execution.program_keys import compute_program_digest

_MAX_PROGRAMS = 4096

_programs: dict[Hashable, Any] = {}
# Threads that need the same program wait for one build. Different programs compile in parallel.
_locks: dict[Hashable, threading.Lock] = {}
_building_keys: set[Hashable] = set()


def get_program(key: Hashable, build: Callable[..., Any], *args: Any) -> Any:
    """Return the program for `key`, which must determine the result of `build(*args)`.

    It is stored on disk if it can be pickled, and `program_keys` can describe `key`.
    """
    if (program := _programs.get(key)) is not None:
        return program
    with _locks.setdefault(key, threading.Lock()):
        if (program := _programs.get(key)) is None:
            _evict_programs()
            program = _programs[key] = _load_or_build(key, build, args)
    return program


def is_compiling() -> bool:
    """Return whether any thread is building a program."""
    return bool(_building_keys)


def clear_programs() -> None:
    """Release every program in memory, and JAX's traces."""
    _programs.clear()
    _locks.clear()
    jax.clear_caches()
    gc.collect()


def _load_or_build(key: Hashable, build: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    digest = compute_program_digest(key)
    if digest is not None and (program := disk_cache.read_entry(digest)) is not None:
        return program
    _building_keys.add(key)
    try:
        program = build(*args)
    finally:
        _building_keys.discard(key)
    if digest is not None:
        disk_cache.write_entry(digest, program)
    return program


def _evict_programs() -> None:
    """Compiled kernels stay mapped, and XLA crashes at Linux's default `vm.max_map_count`."""
    map_count = 0
    with suppress(OSError):
        map_count = Path("/proc/self/maps").read_bytes().count(b"\n")
    if map_count > CONFIG.max_memory_maps or len(_programs) > _MAX_PROGRAMS:
        clear_programs()
