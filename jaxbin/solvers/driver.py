"""The Newton driver for one model: an optional warm start, then a compiled loop or a host loop."""

import math
from functools import partial

import numpy as np

from jaxbin.core.newton import StoppingCriteria
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import HostSource
from jaxbin.execution.sources.cpu import ResidentSource
from jaxbin.execution.sources.selection import open_solver_source
from jaxbin.solvers.compiled_loop import run_compiled_loop
from jaxbin.solvers.host_loop import run_host_loop
from jaxbin.solvers.lbfgs import run_lbfgs
from jaxbin.solvers.state import InitialState, Problem, SolverResult
from jaxbin.solvers.warm_start import compute_warm_start


@np.errstate(all="ignore")  # A trial point may overflow, and the line search then rejects it.
def maximize(
    problem: Problem, initial: InitialState, flatness: float, max_iter: int
) -> SolverResult:
    """Iterate from `initial` until Newton's method stops. The result gives the reason.

    `flatness` and `max_iter` are as in `StoppingCriteria`.
    """
    if problem.placement is None:
        return _run_stages(problem, initial, flatness, max_iter)
    run = partial(_run_stages, problem, initial, flatness, max_iter)
    return problem.placement.retry_with_less_memory(run)


def _run_stages(
    problem: Problem, initial: InitialState, flatness: float, max_iter: int
) -> SolverResult:
    objective, rows, placement = problem
    source: HostSource | None = None
    approach = None
    if initial.lbfgs_steps:
        source = open_solver_source(rows, placement)
        approach = run_lbfgs(objective, source, initial)
        initial = initial._replace(
            params=approach.params, null_weight=math.inf, allows_subsampling=False
        )
        max_iter -= approach.step_count
    if placement is None and isinstance(rows, RowData) and ResidentSource.can_hold(rows):
        source = ResidentSource(rows)
    source = source or open_solver_source(rows, placement)
    if initial.allows_subsampling:
        initial = compute_warm_start(objective, source, initial)
    criteria = StoppingCriteria(initial.tolerance, flatness, max_iter, initial.null_weight)
    run_loop = run_compiled_loop if source.is_resident else run_host_loop
    result = run_loop(objective, source, initial, criteria)
    return result if approach is None else approach.continue_with(result)
