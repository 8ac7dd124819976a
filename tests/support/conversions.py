"""Conversions of a pandas frame to other libraries and file formats."""

import io

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


def round_trip_stata(frame, value_labels):
    """Write `frame` in Stata's format with `value_labels`, and read it back."""
    buffer = io.BytesIO()
    frame.to_stata(buffer, write_index=False, value_labels=value_labels)
    return pd.read_stata(io.BytesIO(buffer.getvalue()))


def write_dataset(parts, directory):
    """Write each frame in `parts` to a Parquet file, and return them as an Arrow dataset."""
    for index, part in enumerate(parts):
        part.to_parquet(directory / f"{index}.parquet", index=False)
    return ds.dataset(directory)
