"""Progress bars for batches and streamed fits."""

import math
import sys
import time
import warnings
from typing import Any

lazy from tqdm.auto import tqdm
lazy from tqdm.std import TqdmDefaultWriteLock

from jaxbin.config import CONFIG
from jaxbin.errors import InputError
from jaxbin.execution.program_cache import is_compiling


class ProgressBar:
    """A tqdm bar that counts `total` items, whose plural name is `unit`.

    With `progress=None` it appears after `CONFIG.progress_delay_seconds`, and only in a terminal
    or a notebook. The bar is created once that delay has elapsed: tqdm's own `delay` would make
    every short run import tqdm and, in a notebook, import ipywidgets and create a hidden widget.
    """

    def __init__(self, progress: bool | None, total: int, unit: str, label: str = "") -> None:
        delays = {None: CONFIG.progress_delay_seconds, True: 0, False: math.inf}
        self._display_time = time.monotonic() + delays[validate_progress(progress)]
        self._options = {"total": total, "unit": f" {unit}", "desc": label, "unit_scale": True}
        self._is_requested, self._completed, self._total = bool(progress), 0, total
        self._bar: Any = None
        self._status = ""

    def advance(self, count: int) -> None:
        """Record `count` more completed items. A `count` of 0 lets a delayed bar appear."""
        self._completed += count
        if self._bar is not None:
            self._bar.update(count)
        # An automatic bar that is already complete would only flicker.
        elif self._is_requested or self._completed < self._total:
            self._bar = self._create_bar() if time.monotonic() >= self._display_time else None
        if self._bar is not None and (status := "compiling" * is_compiling()) != self._status:
            self._status = status
            self._bar.set_postfix_str(status)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _create_bar(self) -> Any:
        # tqdm's default lock, even for a disabled bar, sets the start method of multiprocessing.
        # The lazy import warns in a notebook without ipywidgets, where the text bar is adequate.
        with warnings.catch_warnings(action="ignore"):
            bar_class: Any = type("ProgressBar", (tqdm,), {"monitor_interval": 0})
        bar_class.set_lock(TqdmDefaultWriteLock.th_lock)
        is_notebook = "ipykernel" in sys.modules
        file = sys.stdout if is_notebook else sys.stderr  # A notebook renders stderr as an error.
        # None disables the bar outside a terminal: in a log file each refresh would add a line.
        disable = not file or (False if self._is_requested or is_notebook else None)
        return bar_class(
            initial=self._completed, leave=False, file=file, disable=disable, **self._options
        )


def validate_progress(progress: Any) -> Any:
    """Return `progress`, after checking that it is True, False or None."""
    if progress is not None and progress not in (True, False):
        raise InputError(f"progress={progress!r} is not known. Use True, False or None.")
    return progress
