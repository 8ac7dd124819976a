"""Fit one model by maximum likelihood. `recovery` handles a first run that does not converge."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import MAX_CONTROL_PREDICTOR, Link
from jaxbin.core.newton import TerminationReason
from jaxbin.data.bioassay import require_valid_controls
from jaxbin.data.design import ConstantColumn, Design
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError
from jaxbin.execution.link_evaluation import approximate_quantile, can_leave_range
from jaxbin.execution.placement import Devices, Placement
from jaxbin.execution.sources.selection import suits_devices
from jaxbin.solvers.boundary import solve_with_boundary
from jaxbin.solvers.driver import maximize
from jaxbin.solvers.firth_maxima import find_highest_maximum
from jaxbin.solvers.link_shapes import estimate_shapes
from jaxbin.solvers.natural_response import estimate_natural_response
from jaxbin.solvers.recovery import recover_penalized, recover_unpenalized, remove_separated_levels
from jaxbin.solvers.restarts import FLATNESS_THRESHOLDS, STEPS_PER_ROUND
from jaxbin.solvers.solution import Solution
from jaxbin.solvers.state import InitialState, Problem
from jaxbin.solvers.streamed_fit import solve_streamed
lazy from jaxbin.solvers.grouped.dispatch import solve_grouped

_MAX_INTERIOR_STEPS = 15


def solve_model(design: Design, options: Options) -> Solution:
    """Maximize the likelihood of `design` or, under separation, find its limit.

    Raises:
        InputError: The design has a value that is not finite, or no nonzero column.
        ConvergenceError: No maximum was reached.
    """
    fixed_mask = options.get_fixed_mask(design.x.column_count)[: design.x.column_count]
    is_iterated_in_full = fixed_mask.all() or options.is_penalized or design.stream
    if fixed_mask.any() and (design.grouping or not is_iterated_in_full):
        return _solve_free_columns(design, options, fixed_mask)
    if design.grouping is not None:
        return solve_grouped(design, options, solve_model)
    if (rate := options.link.natural_response) is not None:
        require_valid_controls(options.link, design.response, design.offset)
        if math.isnan(rate) and not options.get_fixed_mask(design.x.column_count)[-1]:
            return estimate_natural_response(design, options, _solve_from_starts)
    return _solve_from_starts(design, options)


def _solve_from_starts(design: Design, options: Options) -> Solution:
    """Fit from any start of the caller's and, if that fails, from the default one."""
    fixed_mask = options.get_fixed_mask(design.x.column_count)[: design.x.column_count]
    placement = options.devices.create_placement()
    if options.link.has_boundary and not (
        options.is_penalized or design.stream or fixed_mask.any()
    ):
        return _solve_bounded(design, options, placement)
    if options.start is not None:
        with suppress(ConvergenceError):  # If the caller's start fails, the default start may not.
            solution = _solve_once(design, options, placement)
            return search_maxima(design, options, placement, solution)
    solution = _solve_once(design, options._replace(start=None), placement)
    return search_maxima(design, options, placement, solution)


def select_devices(devices: Devices, design: Design) -> Devices:
    """Return `devices`, or the CPU strategy if that is faster for one fit of `design`."""
    if not suits_devices(design.x):
        return devices.use_cpu_strategy()
    return (
        devices if design.stream else devices.select_for_job(len(design.x) * design.x.column_count)
    )


def search_maxima(
    design: Design, options: Options, placement: Placement | None, solution: Solution
) -> Solution:
    """Return `solution` or, under Firth's penalty, any higher maximum that a restart reaches."""
    if not (solution.firth and options.searches_maxima) or design.stream:
        return solution
    null_coef = _build_null_start(design, options)
    return find_highest_maximum(design, options, placement, solution, null_coef, _solve_once)


def compute_null_coef(
    link: Link,
    column_count: int,
    constant: ConstantColumn | None,
    success_rate: Any,
    mean_offset: Any,
) -> FloatArray:
    """Return zero slopes and an intercept that approximately fits `success_rate`.

    `success_rate` and `mean_offset` are scalars or have shape (members,), and the result has shape
    (column_count,) or (members, column_count). Without a `constant` column it is all zeros.
    """
    coef = np.zeros((*np.shape(success_rate), column_count))
    if constant is not None:
        intercept = compute_null_intercept(link, success_rate, mean_offset)
        coef[..., constant.column] = intercept / constant.value
    return coef


def compute_null_intercept(link: Link, success_rate: Any, mean_offset: Any) -> Any:
    """Return the intercept that approximately fits `success_rate`, which may be traced."""
    rate = success_rate + 0.1 * (success_rate == 0) - 0.1 * (success_rate == 1)
    # A mean that includes an assay's controls is ignored.
    return approximate_quantile(link, rate) - mean_offset * (mean_offset > MAX_CONTROL_PREDICTOR)


def _build_null_start(design: Design, options: Options) -> FloatArray:
    mean_offset = 0 if design.offset is None else design.offset.mean()
    success_rate = design.response.totals[0] / sum(design.response.totals)
    link = options.link.fix_shapes()
    return compute_null_coef(
        link, design.x.column_count, design.constant, success_rate, mean_offset
    )


def _solve_free_columns(design: Design, options: Options, fixed_mask: Mask) -> Solution:
    """Fit with the fixed terms as an offset, which the checks for rank and separation ignore."""
    assert options.fixed is not None
    coef, free_mask = np.nan_to_num(options.fixed[: fixed_mask.size]), ~fixed_mask
    offset = design.row_data.compute_predictor(coef)
    reduced = replace(design.select_columns(free_mask), offset=offset)
    return solve_model(reduced, options.select_columns(free_mask)).embed_columns(free_mask, coef)


def _solve_bounded(design: Design, options: Options, placement: Placement | None) -> Solution:
    """Fit the log or identity link, first on the assumption that the maximum is interior."""
    with suppress(ConvergenceError):
        max_iter = min(options.max_iter, _MAX_INTERIOR_STEPS)
        return _solve_coefficients(design, options._replace(max_iter=max_iter), placement)

    def solve_interior(padded: Design, start: FloatArray) -> Solution:
        return _solve_coefficients(padded, options._replace(start=start), placement)

    return solve_with_boundary(design, options.link, placement, options.max_iter, solve_interior)


def _solve_once(design: Design, options: Options, placement: Placement | None) -> Solution:
    """Fit from one start: first with the link's shapes fixed, and then with them estimated."""
    if design.stream:
        solution = solve_streamed(design, options, placement, solve_model)
    else:
        solution = _solve_coefficients(design, options, placement)
    if not options.link.shapes:
        return solution
    return estimate_shapes(design, options, placement, solution)


def _solve_coefficients(design: Design, options: Options, placement: Placement | None) -> Solution:
    """Fit an in-memory `design` with the link's shapes fixed at their starting values."""
    row_data, column_count, max_iter = design.row_data, design.x.column_count, options.max_iter
    link, start = options.link.fix_shapes(), options.start
    objective = options._replace(link=link).build_objective(column_count, design.constant)
    problem, fixed_mask = Problem(objective, row_data, placement), None
    coef = _build_null_start(design, options) if start is None else start[:column_count]
    if options.fixed is not None:
        fixed_mask = options.get_fixed_mask(column_count)[:column_count]
        coef = np.where(fixed_mask, options.fixed[:column_count], coef)
    is_null_start = start is None and options.fixed is None
    # If the link can leave [0, 1], a subsample's estimates may do so in the other rows.
    is_bounded = not can_leave_range(link)
    initial = InitialState(
        coef,
        np.ones(column_count, bool),
        null_weight=sum(design.response.totals) if is_null_start else np.inf,
        fixed_mask=fixed_mask,
        lbfgs_steps=options.choose_lbfgs_steps(row_data),
        allows_subsampling=is_null_start and is_bounded,
    )
    flatness, first_max_iter = 0.0, max_iter
    if not options.is_penalized:
        flatness = FLATNESS_THRESHOLDS[0] * min(design.response.mean_count, 1)
        first_max_iter = min(max_iter, 2 * STEPS_PER_ROUND + initial.lbfgs_steps)
        if row_data.is_sparse and fixed_mask is None and is_bounded:
            solution = remove_separated_levels(design, link, problem, initial, flatness, max_iter)
            if solution is not None:
                return solution
    result = maximize(problem, initial, flatness, first_max_iter)
    is_all_fixed = fixed_mask is not None and fixed_mask.all()
    if result.termination == TerminationReason.CONVERGED or is_all_fixed:
        return Solution.from_result(result, initial.free_mask, firth=objective.is_firth)
    if options.is_penalized:
        return recover_penalized(design, link, problem, initial, max_iter)
    return recover_unpenalized(design, link, placement, result, max_iter)
