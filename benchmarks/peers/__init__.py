"""Discover the peer libraries. Each module of this package holds all that is timed for one.

A module is named after its distribution and defines any of the hooks below. Each hook returns a
dict from the label shown in the tables to a value, and is empty for a case that the peer skips.

    get_single_fits(case)                 fit(problem, tolerance) -> (coef, se)
    get_interface_fits(interface, link)   fit(problem, tolerance) -> (coef, se)
    get_wide_fits()                       fit(data, y, tolerance) -> (coef, se)
    get_batch_timers(case_name)           timer(workload) -> seconds or a status string
    get_statistic_calls(case_name)        prepare(statistic_data) -> TimedCall
    get_workflows(case_name)              run(inputs, count) -> the numbers that are compared
    get_timed_workflows(case_name)        run(frame) -> (seconds, the numbers that are compared)
    get_grouped_fits(kind)                run(frame, formula) -> (seconds, estimates and errors)
    get_scripts(case_name)                Python source that is timed as a whole process
    get_device_calls(case_name)           prepare(device_job, shape) -> call

A module may also define:

    RUNS_IN_SUBPROCESS = True   Time its fits and statistics in the `.peers` environment.
    USES_NUMPY_SE = True        Its single fits include NumPy's computation of standard errors.
    find_version()              Replaces the lookup in the package metadata; None if not installed.
    time_fit(fit, verify, time_limit)   Replaces `timing.time_at_loosest_tolerance`.

Every module is imported in jaxbin's environment, where its library may be absent, so it lists the
library in `__lazy_modules__`. Unlike `lazy import`, that is also valid under Python 3.13.
"""

import importlib
import importlib.metadata
import math
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
from subprocess_runner import PYTHON_PATH, run_in_subprocess
from timing import time_at_loosest_tolerance

NOT_INSTALLED = "not installed"


class TimedCall(NamedTuple):
    """A call to time, and an untimed conversion of its result to the array that is compared."""

    call: Callable
    to_array: Callable = np.asarray


class Peer(NamedTuple):
    """One entry of a hook's result: its label, its value, and the module that defines the hook."""

    label: str
    implementation: Callable | str
    module: ModuleType

    @property
    def version(self):
        return _find_module_version(self.module)

    @property
    def uses_numpy_se(self):
        return getattr(self.module, "USES_NUMPY_SE", False)

    def run_call(self, call):
        """Return `call()` from the peer's environment, or `NOT_INSTALLED`."""
        if self.version is None:
            return NOT_INSTALLED
        return run_in_subprocess(call) if _runs_in_subprocess(self.module) else call()

    def time_fit(self, arguments, verify, time_limit=math.inf):
        """Return the seconds of `implementation(*arguments, tolerance)`, or a status string."""
        timer = getattr(self.module, "time_fit", time_at_loosest_tolerance)
        fit = partial(self.implementation, *arguments)
        return self.run_call(partial(timer, fit, verify, time_limit))

    def make_record(self, outcome, jaxbin_seconds, verified=True):
        """Return `make_peer_record`'s result with the library's version."""
        record = make_peer_record(self.label, outcome, jaxbin_seconds, verified)
        return record | {"version": self.version}


def make_peer_record(label, outcome, jaxbin_seconds, verified=True):
    """Return the JSON record of a peer's `outcome`, which is its seconds or a status string."""
    if isinstance(outcome, str):
        return {"peer": label, "status": outcome}
    ratio = outcome / jaxbin_seconds
    return {"peer": label, "seconds": outcome, "ratio": ratio, "verified": verified}


def find_peers(hook_name, *arguments):
    """Call `hook_name(*arguments)` in each module that defines it, and return the `Peer` list."""
    names = sorted(info.name for info in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [
        Peer(label, implementation, module)
        for module in modules
        if hasattr(module, hook_name)
        for label, implementation in getattr(module, hook_name)(*arguments).items()
    ]


def _runs_in_subprocess(module):
    return getattr(module, "RUNS_IN_SUBPROCESS", False)


@cache
def _find_module_version(module):
    if hasattr(module, "find_version"):
        return module.find_version()
    lookup = partial(_find_distribution_version, module.__name__.rpartition(".")[2])
    if not _runs_in_subprocess(module):
        return lookup()
    return run_in_subprocess(lookup) if PYTHON_PATH.exists() else None


def _find_distribution_version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
