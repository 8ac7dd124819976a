"""Read a pyarrow dataset, such as a directory of Parquet files."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.dataset as ds

from jaxbin.data.column_types import widen_float32
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory


def is_dataset(data: Any) -> bool:
    """Return whether `data` is a pyarrow dataset, without importing pyarrow."""
    module = sys.modules.get("pyarrow.dataset")
    return module is not None and isinstance(data, module.Dataset)


def is_record_batch(data: Any) -> bool:
    """Return whether `data` is a record batch or a reader of them, without importing pyarrow."""
    module = sys.modules.get("pyarrow")
    return module is not None and isinstance(data, module.RecordBatch | module.RecordBatchReader)


def count_rows(dataset: Any) -> int:
    """Return the number of rows in `dataset`, after any filter."""
    with _identify_unreadable_file(dataset, ()):
        return int(dataset.count_rows())


def read_dataset(dataset: Any, names: Sequence[str]) -> Any:
    """Return the columns `names` of `dataset` as one Arrow table, if they fit in memory."""
    remedy = "Only jb.fit reads a dataset in blocks. Filter it, or take a sample."
    require_memory(16.0 * count_rows(dataset) * len(names), "Reading this dataset", remedy)
    with _identify_unreadable_file(dataset, names):
        unified, float32_names = _unify_types(dataset, names)
        return _restore_decimals(unified.to_table(columns=list(names)), float32_names)


def read_blocks(dataset: Any, names: Sequence[str], batch_size: int) -> Iterator[Any]:
    """Yield the columns `names` of `dataset` in order, as Arrow tables of about `batch_size` rows.

    Arrow decodes the next table while the caller processes the current one.
    """
    batches: list[Any] = []
    with _identify_unreadable_file(dataset, names):
        unified, float32_names = _unify_types(dataset, names)
        scan_options = _build_scan_options(dataset)
        for batch in unified.to_batches(list(names), batch_size=batch_size, **scan_options):
            batches.append(batch)
            if 2 * sum(map(len, batches)) >= batch_size:
                yield _restore_decimals(pa.Table.from_batches(batches), float32_names)
                batches = []
    if sum(map(len, batches)):
        yield _restore_decimals(pa.Table.from_batches(batches), float32_names)


def _unify_types(dataset: Any, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Return the dataset with types for `names` that hold every file's values.

    Arrow takes a dataset's types from its first file, and casts the other files to them. The second
    result lists the float64 columns that are float32 in some files.
    """
    schemas = {
        path: dataset.format.make_fragment(path, dataset.filesystem).physical_schema
        for path in getattr(dataset, "files", ())
    }
    schema, float32_names = dataset.schema, []
    for name in names:
        path_by_type: dict[Any, str] = {}  # The first file with each type.
        for path, file_schema in schemas.items():
            if name in file_schema.names:
                path_by_type.setdefault(file_schema.field(name).type, path)
        float32_names += [name] * (pa.float32() in path_by_type)
        # A type that differs from the first file's comes from the caller's schema, and is kept.
        if len(path_by_type) < 2 or schema.field(name).type != next(iter(path_by_type)):
            continue
        if (common_type := _find_common_type(name, path_by_type)) != schema.field(name).type:
            schema = schema.set(schema.get_field_index(name), pa.field(name, common_type))
            try:
                fragments = list(dataset.get_fragments())
            except ValueError as error:  # Arrow does not expose a filtered dataset's fragments.
                raise _build_type_error(name, path_by_type) from error
            dataset = ds.FileSystemDataset(fragments, schema, dataset.format, dataset.filesystem)
    return dataset, [name for name in float32_names if schema.field(name).type == pa.float64()]


def _restore_decimals(table: Any, names: Sequence[str]) -> Any:
    """Return `table` with the float32 values in the columns `names` widened by decimal value.

    Arrow casts a float32 0.3 to 0.30000001, which would differ from the other files' float64 0.3.
    """
    for name in names:
        values = table[name].to_numpy()
        with np.errstate(over="ignore"):
            narrowed = values.astype(np.float32)
        restored = np.where(narrowed == values, widen_float32(narrowed), values)
        table = table.set_column(table.column_names.index(name), name, pa.array(restored))
    return table


def _find_common_type(name: str, path_by_type: dict[Any, str]) -> Any:
    """Return the Arrow type to which all of the column's types in `path_by_type` promote."""
    types = list(path_by_type)
    if not all(map(pa.types.is_dictionary, types)):
        types = [t.value_type if pa.types.is_dictionary(t) else t for t in types]
    try:
        schemas = [pa.schema({name: file_type}) for file_type in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(name).type
    except pa.ArrowException as error:
        raise _build_type_error(name, path_by_type) from error


def _build_type_error(name: str, path_by_type: dict[Any, str]) -> InputError:
    """Return the error for a column `name` whose types in different files cannot be unified."""
    types = " and ".join(f"{file_type} in {path!r}" for file_type, path in path_by_type.items())
    return InputError(
        f"Column {name!r} has type {types}. Write the files with one type, or give "
        "pyarrow.dataset.dataset a schema= that holds all of their values."
    )


def _build_scan_options(dataset: Any) -> dict[str, Any]:
    """Return scan options that bound memory use. By default Arrow reads entire files ahead."""
    options: dict[str, Any] = {"batch_readahead": 1, "fragment_readahead": 1}
    if isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat):
        defaults = dataset.format.default_fragment_scan_options
        options["fragment_scan_options"] = ds.ParquetFragmentScanOptions(
            pre_buffer=False,
            use_buffered_stream=True,
            buffer_size=2**20,
            page_checksum_verification=defaults.page_checksum_verification,
        )
    return options


@contextmanager
def _identify_unreadable_file(dataset: Any, names: Sequence[str]) -> Iterator[None]:
    """Convert a read error in this context to an `InputError` that names the unreadable file.

    Arrow's error seldom names it, so the columns `names` are read again from each file separately.
    """
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        scan_options = _build_scan_options(dataset)
        for path in getattr(dataset, "files", ()):
            try:
                fragment = dataset.format.make_fragment(path, dataset.filesystem)
                for _ in fragment.to_batches(dataset.schema, list(names), **scan_options):
                    pass
            except (OSError, pa.ArrowException) as cause:
                raise InputError(
                    f"The file {path!r} cannot be read: {str(cause).splitlines()[0]} "
                    "Write it again, or leave it out of the dataset."
                ) from cause
        raise InputError(f"The dataset cannot be read: {error}") from error
