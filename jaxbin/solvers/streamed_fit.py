"""Fit one model to rows that are streamed in blocks.

Aliasing and separation are diagnosed on the pilot sample, in memory. If the pilot has neither, then
neither has the full data. Otherwise each round makes a pass that finds rows that violate the
pilot's solution and adds them to the pilot, until there are none. The fit then continues over all
rows, from the pilot's estimates.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.links import Link
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.data.response import Response
from jaxbin.data.streaming.stream import omit_row_positions
from jaxbin.errors import ConvergenceError
from jaxbin.execution.distributed import all_gather
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData, concatenate_rows
from jaxbin.execution.sources.streaming import StreamedRows
from jaxbin.solvers.convergence_checks import require_converged
from jaxbin.solvers.preconditioning import compute_covariance_root, resume_fit
from jaxbin.solvers.rank import find_rounded_columns
from jaxbin.solvers.separation.cone import find_unique_rows
from jaxbin.solvers.separation.detection import compute_margins, compute_separated_loglik
from jaxbin.solvers.solution import Solution
from jaxbin.solvers.state import Problem

_MAX_ROWS_PER_ROUND = 5000
_MAX_ROUNDS = 30
# Loose, since a row that violates an alias must then also remove it in the pilot's rank check.
_ALIAS_TOLERANCE = 1e-8
_FLOAT32_ALIAS_TOLERANCE = 1e-6


class _PilotCheck(NamedTuple):
    """The result of checking rows against the pilot's solution."""

    rows: RowData  # Those with the smallest margins, in ascending order.
    margins: FloatArray  # At most zero for a row that violates the solution.
    separated_count: int  # This and `separated_loglik` are sums over all checked rows.
    separated_loglik: float

    def merge(self, other: _PilotCheck) -> _PilotCheck:
        margins = np.r_[self.margins, other.margins]
        indices = _find_smallest_margins(margins)
        rows = concatenate_rows([self.rows, other.rows]).take(indices)
        row_count = self.separated_count + other.separated_count
        loglik = self.separated_loglik + other.separated_loglik
        return _PilotCheck(rows, margins[indices], row_count, loglik)


@omit_row_positions()
def solve_streamed(
    design: Design,
    options: Options,
    placement: Placement | None,
    solve_in_memory: Callable[[Design, Options], Solution],
) -> Solution:
    """Fit `design.stream` with the link's shapes fixed at their starting values.

    `solve_in_memory` fits the pilot sample.
    """
    stream, size, link = design.stream, design.x.column_count, options.link.fix_shapes()
    assert stream is not None
    start, fixed = (None if v is None else v[:size] for v in (options.start, options.fixed))
    options = options._replace(link=link, start=start, fixed=fixed)

    def solve_pilot(pilot: Design) -> Solution:
        # Every process must continue from bitwise identical values.
        return all_gather(lambda: solve_in_memory(pilot, options), options.devices.process_count)[0]

    pilot, round_count = stream.pilot, 0
    rows: RowData | StreamedRows = stream.row_source
    pilot_fit, check = solve_pilot(pilot), None
    while not pilot_fit.is_regular and (check is None or (check.margins <= 0).any()):
        if (round_count := round_count + 1) > _MAX_ROUNDS:
            raise ConvergenceError(
                f"The outcome is so nearly separated that {_MAX_ROUNDS} passes over the streamed "
                "data cannot decide whether it is. Drop the terms that predict it, or use "
                "firth=True."
            )
        is_rounded = bool(find_rounded_columns(pilot.x).any())
        check = rows.fold(_build_block_check(pilot_fit, link, is_rounded), _PilotCheck.merge)
        if check.margins.size:
            pilot = _append_rows(pilot, check.rows)
            pilot_fit = solve_pilot(pilot)

    separation, separated_loglik = pilot_fit.separation, 0.0
    if separation is not None and check is not None:
        separation = replace(separation, row_count=check.separated_count)
        rows, separated_loglik = separation.mask_rows(rows), check.separated_loglik
    problem = Problem(options.build_objective(size, design.constant), rows, placement)
    root, fixed_mask = compute_covariance_root(pilot_fit), options.get_fixed_mask(size)
    result = resume_fit(problem, pilot_fit.params, root, 0.0, options.max_iter, fixed_mask)
    if not np.isfinite(result.loglik):
        stream.fold(lambda block, _: _check_finite(block), max)
    require_converged(result, options.max_iter)
    solution = Solution.from_result(result, pilot_fit.kept_mask, pilot_fit.aliases, pilot_fit.firth)
    return solution.add_separation(separation, separated_loglik)


def _build_block_check(
    pilot_fit: Solution, link: Link, is_rounded: bool
) -> Callable[[RowData], _PilotCheck]:
    """Return a function that checks one block of rows against `pilot_fit`."""
    separation, aliases = pilot_fit.separation, pilot_fit.aliases
    tolerance = _FLOAT32_ALIAS_TOLERANCE if is_rounded else _ALIAS_TOLERANCE
    center = None if separation is None else separation.cone.find_central_direction()

    def check_block(block: RowData) -> _PilotCheck:
        margins, row_count, loglik = np.full(block.row_count, np.inf), 0, 0.0
        if separation is not None:
            mask, projections = compute_margins(block, block.present_mask, separation.directions)
            norms = np.sqrt(((projections @ separation.cone.whitener) ** 2).sum(axis=1))
            is_mixed = (block.response.successes[mask] > 0) & (block.response.failures[mask] > 0)
            central_margins = projections @ center / norms
            margins[mask] = np.where(is_mixed, -np.abs(central_margins), central_margins)
            row_count, loglik = (
                int(mask.sum()),
                compute_separated_loglik(link, block.response, mask),
            )
        if aliases is not None:
            mask, projections = compute_margins(block, block.present_mask, aliases, tolerance)
            # Equal margins are deduplicated, so rows that violate different relations must differ.
            margins[mask] = -2 - find_unique_rows(projections)[1] % _MAX_ROWS_PER_ROUND
        indices = _find_smallest_margins(margins)
        return _PilotCheck(block.take(indices), margins[indices], row_count, loglik)

    return check_block


def _find_smallest_margins(margins: FloatArray) -> Any:
    """Return the indices of the smallest distinct finite `margins`, in ascending order of value."""
    indices = np.flatnonzero(margins != np.inf)
    return indices[np.unique(margins[indices], return_index=True)[1][:_MAX_ROWS_PER_ROUND]]


def _append_rows(pilot: Design, rows: RowData) -> Design:
    merged = concatenate_rows([pilot.row_data, rows])
    response = Response("y", None, merged.response.successes, merged.response.failures)
    return replace(pilot, x=merged.x, response=response, offset=merged.offset)


def _check_finite(block: Design) -> bool:
    block.require_finite()
    return True
