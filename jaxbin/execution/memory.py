"""Determine the memory limit of this process, and reject requests that exceed it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from jaxbin.errors import InputError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_ALWAYS_AVAILABLE_BYTES = 2**26


def require_memory(byte_count: float, request: str, remedy: str) -> None:
    """Raise InputError if `byte_count` exceeds the memory limit.

    `request` is the subject of the error message, and `remedy` is its last sentence.
    """
    if byte_count > _ALWAYS_AVAILABLE_BYTES and byte_count > (limit := get_memory_limit()):
        raise InputError(
            f"{request} would need {byte_count / 2**30:,.1f} GiB of memory, and this process may "
            f"use {limit / 2**30:,.1f}. {remedy}"
        )


def get_memory_limit() -> float:
    """Return the minimum, in bytes, of the physical memory and any cgroup or Slurm limit."""
    limits = [math.inf, *_read_cgroup_limits(_CGROUP_ROOT, _CGROUP_MEMBERSHIP)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    # Slurm does not always use cgroups. Its limits are in MiB, and 0 means all of the node.
    with suppress(KeyError, ValueError):
        limits.append(2**20 * int(os.environ["SLURM_MEM_PER_NODE"]) or math.inf)
    with suppress(KeyError, ValueError):
        per_cpu = 2**20 * int(os.environ["SLURM_MEM_PER_CPU"])
        limits.append(per_cpu * int(os.environ["SLURM_CPUS_ON_NODE"]) or math.inf)
    return min(limits)


@cache
def _read_cgroup_limits(root: Path, membership: Path) -> tuple[int, ...]:
    limits = []
    for path in _list_limit_files(root, membership):
        with suppress(OSError, ValueError):  # The file is absent, or contains "max".
            limits.append(int(path.read_text()))
    return tuple(limits)


def _list_limit_files(root: Path, membership: Path) -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and its ancestors, for v2 and v1."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for directory in (group, *group.parents):
                if not controllers:
                    yield root / directory / "memory.max"
                elif "memory" in controllers.split(","):
                    yield root / "memory" / directory / "memory.limit_in_bytes"
