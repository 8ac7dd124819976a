"""Choosing the row source for one model."""

from functools import partial

from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import HostSource
from jaxbin.execution.sources.cpu import ThreadedSource
from jaxbin.execution.sources.device import DeviceSource
from jaxbin.execution.sources.streaming import StreamedRows, StreamingSource
from jaxbin.execution.sources.uncompiled import NumpySource

_MAX_DENSIFIED_COLUMNS = 256


def open_solver_source(rows: RowData | StreamedRows, placement: Placement | None) -> HostSource:
    """Return the fastest source for repeated passes, on the devices of any `placement`."""
    if isinstance(rows, StreamedRows):
        return StreamingSource(rows, partial(open_solver_source, placement=placement))
    if placement is not None and suits_devices(rows.x):
        return DeviceSource(rows, placement)
    return NumpySource(rows, caches_blocks=True) if rows.is_sparse else ThreadedSource(rows)


def open_statistics_source(row_data: RowData) -> HostSource:
    """Return the fastest source for a single pass, which runs where X is stored."""
    placement = row_data.x.placement
    return (
        NumpySource(row_data)
        if placement is None
        else DeviceSource(row_data, placement.copy_uncached())
    )


def suits_devices(x: DesignMatrix) -> bool:
    """Devices hold a dense design, so a wide sparse one is faster on the host."""
    return not x.is_sparse or x.column_count <= _MAX_DENSIFIED_COLUMNS
