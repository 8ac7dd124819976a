"""The directory of compiled programs, which processes share. No failure here is an error.

An entry is a checksum followed by a pickle. Loading it runs code, so only files that no other user
could have written are read. Entries are disposable, and are not a stored format.
"""

import hashlib
import os
import pickle
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import platformdirs

from jaxbin.config import CONFIG

_SUFFIX = ".jaxbin-program"  # Other files in the directory are never removed.
_CHECKSUM_BYTES = 32


def get_cache_directory() -> Path | None:
    """Return the directory that `JAXBIN_CACHE_DIR` selects, or None if it is set to be empty."""
    name = os.environ.get("JAXBIN_CACHE_DIR")
    if name is None:
        return platformdirs.user_cache_path("jaxbin", appauthor=False)
    return Path(name).expanduser() if name else None


def read_entry(digest: str) -> Any:
    """Return the value stored under `digest`, or None if it is absent, damaged or untrusted."""
    with suppress(Exception):
        if (directory := get_cache_directory()) is None:
            return None
        path = directory / (digest + _SUFFIX)
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _compute_checksum(digest, payload):
            with suppress(OSError):
                os.utime(path)  # Eviction is by modification time.
            return pickle.loads(payload)
    return None


def write_entry(digest: str, value: Any) -> None:
    """Store `value` under `digest` atomically, and evict the least recently used entries."""
    with suppress(Exception):
        if (directory := get_cache_directory()) is None:
            return
        payload = pickle.dumps(value)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        # The file is readable only by its owner. If the process is killed, eviction removes it.
        descriptor, temporary_name = tempfile.mkstemp(_SUFFIX, dir=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(digest, payload) + payload)
            os.replace(temporary_name, directory / (digest + _SUFFIX))
        finally:
            Path(temporary_name).unlink(missing_ok=True)
        _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    entries = []
    for path in directory.glob("*" + _SUFFIX):
        with suppress(OSError):  # Another process may have removed it.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > CONFIG.max_cache_bytes:
            with suppress(OSError):
                path.unlink()


def _compute_checksum(digest: str, payload: bytes) -> bytes:
    return hashlib.sha256(digest.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write the file. Windows keeps that in the directory."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
