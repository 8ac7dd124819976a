"""A starting point and an approximate inverse information, from a fit to a subsample."""

import math

import numpy as np

from jaxbin.core import newton
from jaxbin.core.objective import Objective
from jaxbin.core.protocols import scale_response
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import HostSource
from jaxbin.solvers.host_loop import take_step
from jaxbin.solvers.state import InitialState

_STRIDES = (11, 5, 3)  # Primes, which are seldom the period of a time series or a panel.
_MIN_ROWS, _MIN_ROWS_PER_COLUMN = 1000, 20
_MAX_SUBSAMPLE_STEPS, _MAX_UNPENALIZED_STEPS = 10, 5
_NOISE_MULTIPLIER = 30  # Times columns / rows, the accuracy below which sampling noise dominates.


def compute_warm_start(
    objective: Objective, source: HostSource, initial: InitialState
) -> InitialState:
    """Return a better start than the null model `initial`, or `initial` if there is none."""
    start = _fit_subsample(objective, source, initial)
    if objective.is_firth and start is not initial:
        return _take_unpenalized_steps(Objective(objective.family), source, start)
    return start


def _fit_subsample(objective: Objective, source: HostSource, initial: InitialState) -> InitialState:
    """The subsample's own fit is warm-started recursively."""
    if not source.allows_subsampling or (selection := _select_subsample(source.row_data)) is None:
        return initial
    subsample, weight_share = selection
    source = source.with_rows(subsample)
    objective = objective.with_penalty(objective.penalty.scale(weight_share))
    start = _fit_subsample(objective, source, initial)
    total_weight = float(subsample.response.weights.sum()) if start is initial else math.inf
    criteria = newton.StoppingCriteria(newton.TOLERANCE, 0.0, _MAX_SUBSAMPLE_STEPS, total_weight)
    state = start.init_state(objective)
    noise = _NOISE_MULTIPLIER * subsample.column_count / subsample.row_count
    for _ in range(_MAX_SUBSAMPLE_STEPS):
        evaluation = objective.evaluate(source, state.trial, initial.free_mask)
        state, _ = take_step(state, evaluation, criteria, objective.penalty.has_approximate_hessian)
        if newton.is_done(state) or state.decrement <= min(noise, 0.4) * abs(state.loglik):
            break
    if not np.array_equal(state.column_scale > 0, initial.movable_mask):
        return initial
    return _start_from(initial, state, weight_share)


def _take_unpenalized_steps(
    objective: Objective, source: HostSource, start: InitialState
) -> InitialState:
    """Firth's estimate is within columns / rows of the unpenalized one, which is cheaper."""
    state = start.init_state(objective)
    criteria = newton.StoppingCriteria(0.0, 0.0, _MAX_UNPENALIZED_STEPS + 1)
    noise = _NOISE_MULTIPLIER * start.params.size / source.row_data.row_count
    for _ in range(_MAX_UNPENALIZED_STEPS):
        previous_norm = state.scaled_step_norm
        evaluation = objective.evaluate(source, state.trial, start.free_mask, information=None)
        state, _ = take_step(state, evaluation, criteria, False)
        # Without fast convergence, the unpenalized likelihood may have no maximum.
        if not state.scaled_step_norm < previous_norm / 2:
            return start
        if state.scaled_step_norm < noise:
            break
    return _start_from(start, state, 1.0)


def _start_from(initial: InitialState, state: newton.State, weight_share: float) -> InitialState:
    params, inverse, scale = (
        np.asarray(v) for v in (state.trial, state.inverse * weight_share, state.column_scale)
    )
    return initial._replace(
        params=params, inverse=inverse, column_scale=scale, null_weight=math.inf
    )


def _select_subsample(row_data: RowData) -> tuple[RowData, float] | None:
    """Return a subsample that is worth fitting and its share of the total weight, or None."""
    row_count, column_count = row_data.row_count, row_data.column_count
    # A shorter stride saves time only if the Hessian is expensive.
    strides = [k for k in _STRIDES if k * column_count >= 600 or k == _STRIDES[0]]
    min_rows = max(_MIN_ROWS, _MIN_ROWS_PER_COLUMN * column_count)
    stride = next((k for k in strides if row_count >= k * min_rows), None)
    if stride is None:
        return None
    rarest = min(row_data.response, key=np.count_nonzero)
    if np.count_nonzero(rarest) > min(row_count / 10, 100 * column_count * stride):
        return row_data.take(slice(None, None, stride)), 1 / stride
    # Every row with the rare outcome is kept, and the other rows are weighted by the stride.
    is_selected = rarest != 0
    is_selected[::stride] = True
    rows = np.flatnonzero(is_selected)
    subsample, weights = row_data.take(rows), np.where(rarest[rows] != 0, 1.0, stride)
    return subsample._replace(response=scale_response(subsample.response, weights)), 1.0
