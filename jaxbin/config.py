"""Internal thresholds that select an execution path. None of them changes a result.

They are not public. Tests use `override_config` to send small data down the paths for large data.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any


@dataclass
class Config:
    """Sizes in `elements` count the values of a design matrix."""

    # Passes over the rows are limited by memory bandwidth well before 16 threads.
    thread_count: int = min(os.process_cpu_count() or 1, 16)
    max_compiled_loop_elements: int = 2**19  # Above this, the host runs a CPU fit's Newton loop.
    max_copied_design_elements: int = 2**17  # Up to this, a formula's design is one array.
    max_in_memory_elements: int = 2**24  # Above this, a dataset or a memory map is streamed.
    stream_block_elements: int = 2**22
    stream_pilot_elements: int = 2**22
    min_stream_pilot_rows: int = 20_000
    max_repeated_rows: int = 2**21  # When a transform expands frequency weights into rows.
    max_shared_rows: int = 2**18  # Above this, batch members with a shared X are fitted singly.
    min_rare_scan_rows: int = 2000  # Below this, a scan fits its rare candidates densely.
    group_chunk_rows: int = 2**15  # Of absorbed effects.
    min_lane_rows: int = 40_000  # With fewer rows, groups of one size are not worth a program.
    dense_effect_operations_per_row: int = 500  # Above this, effects use conjugate gradients.
    max_draws_per_call: int = 512
    worker_count: int | None = None  # Of a batch on the CPU. None is `thread_count + 1`.
    work_item_size: int | None = None  # In batch members. None derives it from their cost.
    device_free_bytes: int | None = None  # None queries the devices.
    # A smaller job takes the CPU under 0.1 s, and a device seconds to compile for its shape.
    min_device_job_elements: int = 2**23
    device_upload_elements: int = 2**22
    # Below this, a pass on a device costs less than compiling the warm start.
    min_device_warm_start_elements: int = 2**24
    max_memory_maps: int = 45_000  # XLA crashes at Linux's default limit of 65,530.
    max_cache_bytes: int = 2**28  # Of the compiled programs on disk.
    progress_delay_seconds: float = 1.0


CONFIG = Config()


@contextmanager
def override_config(**changes: Any) -> Iterator[None]:
    """Set fields of `CONFIG` for every thread, and restore them on exit."""
    previous = replace(CONFIG)
    vars(CONFIG).update(vars(replace(CONFIG, **changes)))
    try:
        yield
    finally:
        vars(CONFIG).update(vars(previous))
