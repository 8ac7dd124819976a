"""Store a study's finished replicates in a directory of Parquet files, one for each chunk.

A file has a row for each replicate. Its metadata hold the format version, the cell's design and a
fingerprint of the study's functions. Format 1 has no fingerprint and no column `df`.
"""

import json
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.batch.estimates import get_status_labels
from jaxbin.errors import InputError, import_optional
from jaxbin.solvers.solution import Status

FORMAT_VERSION = 2
NO_TEST = -1.0  # In `lr_statistics`, where NaN would select the Wald test.
_METADATA_KEY = b"jaxbin"


class ReplicateResults(NamedTuple):
    """The results of some replicates of one cell."""

    estimate: FloatArray  # Shape (replicates, terms).
    std_error: FloatArray  # Standard errors, shape (replicates, terms).
    status: NumericArray  # `Status` codes, shape (replicates,).
    # Likelihood-ratio statistics at each parameter's true value and at zero, shape
    # (replicates, parameters, 2). Without profile intervals the second axis is empty.
    # With measures it covers all terms, and has their own tests as chi-squares.
    lr_statistics: FloatArray
    df: FloatArray  # Degrees of freedom per replicate: infinite for z tests, and NaN in format 1.


class Chunk(NamedTuple):
    """The results of consecutive replicates of one cell."""

    cell_index: int  # The index of the cell in the study.
    start: int  # The index of the first replicate.
    results: ReplicateResults
    fingerprint: str | None  # From `Cell.compute_fingerprint`; None in format 1.

    @property
    def stop(self) -> int:
        """The index after the last replicate."""
        return self.start + len(self.results.status)


class Checkpoint:
    """Reads and writes the chunks in one directory.

    The first write creates the directory, so that a call with invalid arguments leaves none.
    """

    _lock = threading.Lock()

    def __init__(self, directory: Any) -> None:
        import_optional("pyarrow", "arrow", "checkpoint=")
        try:
            self.directory = Path(directory).expanduser()
            ancestors = [self.directory, *self.directory.parents]
            existing = next(path for path in ancestors if path.exists())
            if not existing.is_dir():
                raise NotADirectoryError(f"{str(existing)!r} is not a directory")
        except (TypeError, OSError) as error:
            cause = f"checkpoint={directory!r} cannot be used: {error}"
            raise InputError(
                cause, "Name a directory that is writable, or that can be created."
            ) from error
        self._new_directories = ancestors[: ancestors.index(existing)]

    def read_seed(self) -> int | None:
        """Return the seed of the stored study, or None if no chunk is stored."""
        return next((int(design["seed"]) for design, _ in self._read_files()), None)

    def read_chunks(self, designs: list[dict[str, Any]]) -> list[Chunk]:
        """Return all stored chunks, ordered by cell and replicate.

        Raises:
            InputError: A chunk's stored design differs from its cell's entry in `designs`.
        """
        chunks = []
        for stored_design, chunk in self._read_files():
            design = designs[min(chunk.cell_index, len(designs) - 1)]
            for name, value in stored_design.items():
                if value != (current := design.get(name)):
                    raise self.build_mismatch_error(f"its {name} was {value}, and is now {current}")
            chunks.append(chunk)
        return chunks

    def write(self, chunk: Chunk, design: dict[str, Any]) -> None:
        """Write `chunk` with its cell's `design`, atomically.

        The file is renamed once it is complete, so a killed process leaves no partial chunk.
        """

        def build_list_array(values: FloatArray) -> Any:
            row_offsets = np.arange(len(values) + 1) * values[0].size
            return pa.ListArray.from_arrays(row_offsets, values.ravel())

        results = chunk.results
        columns = {
            "cell": np.full(len(results.status), chunk.cell_index),
            "replicate": np.arange(chunk.start, chunk.stop),
            "status": get_status_labels(results.status),
            "estimate": build_list_array(results.estimate),
            "std_error": build_list_array(results.std_error),
            "lr_truth": build_list_array(results.lr_statistics[..., 0]),
            "lr_zero": build_list_array(results.lr_statistics[..., 1]),
            "df": results.df,
        }
        header = {"format": FORMAT_VERSION, "design": design, "fingerprint": chunk.fingerprint}
        table = pa.table(columns, metadata={_METADATA_KEY: json.dumps(header)})
        name = f"cell-{chunk.cell_index:05}-{chunk.start:010}-{chunk.stop:010}.parquet"
        temporary_path = self.directory / f".{name}.{secrets.token_hex(4)}"
        with self._lock:  # Otherwise one thread could remove the directory that another created.
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                with temporary_path.open("wb") as file:
                    pq.write_table(table, file, use_dictionary=["status"], write_page_checksum=True)
                    file.flush()
                    os.fsync(file.fileno())
                temporary_path.replace(self.directory / name)
            except (OSError, pa.ArrowException) as error:
                with suppress(OSError):
                    temporary_path.unlink(missing_ok=True)
                    for directory in self._new_directories:
                        directory.rmdir()  # This fails unless the directory is empty.
                raise InputError(
                    f"Cannot write to the checkpoint {str(self.directory)!r}: {error}. Free some "
                    "space or correct its permissions, and repeat the call: it resumes from the "
                    "replicates that were written."
                ) from error

    def build_mismatch_error(self, difference: str) -> InputError:
        """Return the error for a stored study that has this `difference` from the current call."""
        cause = f"The checkpoint {str(self.directory)!r} belongs to another study: {difference}"
        return InputError(cause, "Repeat the call that created it, or name another directory.")

    def _read_files(self) -> Iterator[tuple[dict[str, Any], Chunk]]:
        return map(_read_file, sorted(self.directory.glob("cell-*.parquet")))


def _read_file(path: Path) -> tuple[dict[str, Any], Chunk]:
    """Return the design and the chunk that are stored at `path`."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
        header = json.loads((table.schema.metadata or {})[_METADATA_KEY])
        if header["format"] in (1, FORMAT_VERSION):
            return header["design"], _decode_chunk(table, header.get("fingerprint"))
    except (OSError, LookupError, ValueError, pa.ArrowException) as error:
        cause = f"The checkpoint file {str(path)!r} is damaged: {error}"
        raise InputError(cause, "Delete it, and its replicates will be run again.") from error
    raise InputError(
        f"The checkpoint file {str(path)!r} has format {header['format']}, and this jaxbin reads "
        f"formats up to {FORMAT_VERSION}. Upgrade jaxbin."
    )


def _decode_chunk(table: Any, fingerprint: str | None) -> Chunk:
    """Convert the Arrow `table` of one file to a chunk."""
    estimates, std_errors, *lr_statistics = (
        table[name].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        for name in ("estimate", "std_error", "lr_truth", "lr_zero")
    )
    labels = table["status"].combine_chunks().dictionary_encode()
    codes = np.array([Status(label).code for label in labels.dictionary.to_pylist()], np.int8)
    status = codes[labels.indices.to_numpy()]
    df = table["df"].to_numpy() if "df" in table.column_names else np.full(len(table), np.nan)
    results = ReplicateResults(estimates, std_errors, status, np.stack(lr_statistics, axis=2), df)
    return Chunk(table["cell"][0].as_py(), table["replicate"][0].as_py(), results, fingerprint)
