"""Fit absorbed effects: drop constant groups, iterate, and recover from aliasing and separation."""

from dataclasses import replace
from functools import partial
from itertools import combinations, cycle
from typing import Any

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import LINEAR, Link
from jaxbin.core.newton import TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.group_chunks import Backend
from jaxbin.execution.link_evaluation import approximate_quantile, can_leave_range, tabulate_link
from jaxbin.families import get_family
from jaxbin.solvers.convergence_checks import NoMaximumError, require_converged
from jaxbin.solvers.grouped.absorbed_newton import ChunkData, InitialShapes, maximize_absorbed
from jaxbin.solvers.grouped.panel import Chunk, Panel
from jaxbin.solvers.grouped.within_rank import build_separation, remove_effects
from jaxbin.solvers.rank import find_rounded_columns
from jaxbin.solvers.solution import EMPTY_LOG, GroupEstimates, Solution
from jaxbin.solvers.state import SolverResult

# Above the first inflation factor the columns are whitened. Separation approaches the second.
_MAX_INFLATION, _MAX_WHITENED_INFLATION = 1e6, 1e14
_MIN_WITHIN_SHARE, _MIN_FLOAT32_WITHIN_SHARE = 1e-14, 1e-10  # Of a column's sum of squares.
_MIN_SEPARATED_MARGIN = 1e-3
_MAX_SMALL_LEVELS = 50


def solve_absorbed(design: Design, options: Options) -> Solution:
    """Maximize the likelihood in the coefficients and the effects, or find its limit."""
    assert design.grouping is not None
    link, column_count = options.link, design.x.column_count
    row_mask = find_informative_rows(design, link, design.row_data.present_mask)
    if (remaining_mask := _drop_ordered_rows(design, link, row_mask)).any():
        result, eta, _, _ = _fit_rows(design, options, remaining_mask, None)
        if result.termination == TerminationReason.CONVERGED:
            solution = Solution.from_result(result, np.ones(column_count, bool))
            return replace(solution, groups=GroupEstimates(row_mask, eta))

    design.require_finite()
    base_mask = remaining_mask
    residuals, space = remove_effects(design.x, design.grouping, base_mask)
    full_space, hint = space, np.zeros(column_count)
    while True:
        if remaining_mask is not base_mask:
            residuals, space = remove_effects(design.x, design.grouping, remaining_mask)
        if not remaining_mask.any():
            empty, eta = np.zeros(0), compute_limits(design, remaining_mask)
            result = SolverResult(TerminationReason.FLAT, empty, 0.0, np.diag(empty), EMPTY_LOG)
            break
        whitened = residuals @ space.whitener
        result, eta, separated_mask, direction = _fit_rows(
            design, options, remaining_mask, whitened
        )
        if result.termination != TerminationReason.FLAT:
            _require_maximum(link, result, options.max_iter)
            break
        hint = 1e3 * hint + space.whitener @ direction
        remaining_mask = _drop_constant_groups(design, link, remaining_mask & ~separated_mask)
    solution = Solution.from_result(result, full_space.kept_mask, full_space.aliases)
    solution = replace(solution, groups=GroupEstimates(row_mask, eta)).change_basis(space.whitener)
    if remaining_mask is base_mask:
        return solution
    separation = build_separation(design, base_mask, remaining_mask, full_space.kept_mask, hint)
    return solution.add_separation(separation, 0.0)


def resume_absorbed(
    design: Design, options: Options, eta: FloatArray, shapes: InitialShapes
) -> tuple[SolverResult, FloatArray]:
    """Fit the rows whose `eta` is finite from there, and return the result and the new `eta`.

    The columns of `design` must be whitened. The result's coefficients are their increments.
    """
    x = design.x.read(slice(None))
    return _fit_rows(design, options, np.isfinite(eta), x, eta, shapes)[:2]


def find_informative_rows(design: Design, link: Link, row_mask: Mask) -> Mask:
    """Return `row_mask` without the groups whose outcome is constant, or raise if none is left."""
    if not (row_mask := _drop_constant_groups(design, link, row_mask)).any():
        raise InputError(
            "The outcome is constant within every group, so no coefficient can be estimated. Use "
            "coarser groups, or cluster= instead of groups."
        )
    return row_mask


def _drop_constant_groups(design: Design, link: Link, row_mask: Mask) -> Mask:
    """Drop the levels whose effect is infinite, until none remains in any factor."""
    if link == LINEAR:
        return row_mask
    assert design.grouping is not None
    has_success, has_failure = (counts > 0 for counts in design.response.counts)
    # A row's kind is 1 with only successes, 2 with only failures, 3 with both, and 0 if dropped.
    kinds = (has_success.view(np.uint8) + 2 * has_failure.view(np.uint8)) * row_mask
    exits_below, exits_above = tabulate_link(link).exits_range
    factors, unchanged_count = cycle(design.grouping.codes), 0
    while unchanged_count < len(design.grouping.codes):
        codes = next(factors)
        _, high, low, mixed = (
            np.bincount(4 * codes + kinds, minlength=4 * codes.max() + 4).reshape(-1, 4).T > 0
        )
        is_constant = ~mixed & (low & ~high & (not exits_below) | high & ~low & (not exits_above))
        unchanged_count = 1 if is_constant.any() else unchanged_count + 1
        if is_constant.any():
            kinds *= (~is_constant).take(codes)
    return kinds > 0


def _drop_ordered_rows(design: Design, link: Link, row_mask: Mask) -> Mask:
    """Drop the rows that two large factors separate, which conjugate gradients would find slowly.

    Each row is an edge between its two levels, directed by its outcome. It is separated unless it
    lies on a cycle.
    """
    assert design.grouping is not None
    factors = [
        codes
        for codes, levels in zip(*design.grouping[1:], strict=True)
        if len(levels) > _MAX_SMALL_LEVELS
    ]
    if len(factors) < 2 or link == LINEAR or can_leave_range(link):
        return row_mask
    for first, second in combinations(factors, 2):
        ends = first, second + first.max() + 1
        forward, backward = (np.flatnonzero(row_mask & (c > 0)) for c in design.response.counts)
        edges = [np.r_[ends[k][forward], ends[1 - k][backward]] for k in (0, 1)]
        graph = coo_array((np.ones(edges[0].size), edges), shape=(ends[1].max() + 1,) * 2)
        labels = connected_components(graph, connection="strong")[1]
        if (is_ordered := row_mask & (labels[ends[0]] != labels[ends[1]])).any():
            row_mask = _drop_constant_groups(design, link, row_mask & ~is_ordered)
    return row_mask


def compute_limits(design: Design, row_mask: Mask) -> FloatArray:
    """Return ±inf by outcome, or NaN without weight, outside `row_mask`. The rest is unset."""
    eta, rows = np.empty(row_mask.size), np.flatnonzero(~row_mask)
    successes, failures = (counts[rows] > 0 for counts in design.response.counts)
    eta[rows] = np.select([successes, failures], [np.inf, -np.inf], np.nan)
    return eta


def _fit_rows(
    design: Design,
    options: Options,
    row_mask: Mask,
    whitened: FloatArray | None,
    initial_eta: FloatArray | None = None,
    shapes: InitialShapes = InitialShapes(),  # noqa: B008
) -> tuple[SolverResult, FloatArray, Mask, Any]:
    """Fit the rows in `row_mask`, with any `whitened` columns instead of the design's.

    Returns:
        The result, every row's predictor, the rows that the last step separates, and that step.
    """
    assert design.grouping is not None
    link, backend = options.link, Backend(options.devices.create_placement())
    x = design.x.parts[0] if whitened is None else whitened
    x = design.x.read(slice(None)) if whitened is None and len(design.x.parts) > 1 else x
    with backend.enter_scope(), np.errstate(all="ignore"):
        panel = Panel.from_grouping(design.grouping, row_mask, backend)
        loaded = backend.map_chunks(
            partial(_load_chunk, design, link, x, initial_eta, backend), panel.chunks
        )
        data, squares = zip(*loaded, strict=True)
        within_squares, total_squares = np.sum(squares, axis=0)
        shares = np.where(
            find_rounded_columns(design.x), _MIN_FLOAT32_WITHIN_SHARE, _MIN_WITHIN_SHARE
        )
        if whitened is None and not (within_squares > shares * total_squares).all():
            reason, empty = TerminationReason.ILL_CONDITIONED, np.zeros(0)
            return SolverResult(reason, empty, np.nan, empty, EMPTY_LOG), empty, row_mask, None
        max_inflation = _MAX_INFLATION if whitened is None else _MAX_WHITENED_INFLATION
        is_concave = link == LINEAR or tabulate_link(link).is_concave
        # The retry with whitened columns does not repeat a start that may have caused the failure.
        allows_subsampling = whitened is None and is_concave and link != LINEAR
        allows_subsampling = allows_subsampling and not can_leave_range(link)
        result = maximize_absorbed(
            panel,
            data,
            get_family(link),
            shapes,
            is_concave,
            allows_subsampling,
            max_inflation,
            options.max_iter,
        )
        eta, separated_mask = (
            panel.merge_rows(result.eta, compute_limits(design, row_mask)),
            np.zeros_like(row_mask),
        )
        if result.margins is not None:
            separated_mask = (
                panel.merge_rows(result.margins, np.zeros(eta.size)) > _MIN_SEPARATED_MARGIN
            )
    return result.solver_result, eta, separated_mask, result.direction


def _load_chunk(
    design: Design,
    link: Link,
    x: FloatArray,
    eta: FloatArray | None,
    backend: Backend,
    chunk: Chunk,
) -> tuple[ChunkData, FloatArray]:
    """Return the chunk's data, centered in each group, and its columns' sums of squares.

    Those are within the groups and in total, with shape (2, columns). The initial predictor is
    `eta` or, if that is None, the one that fits each group's rate.
    """
    rows, codes = chunk.rows, np.asarray(chunk.codes)
    values, sizes = np.zeros((rows.size, x.shape[1] + len(link.shapes) + 1)), np.bincount(codes)
    for j, column in enumerate(x.T):
        values[:, j] = column.take(rows)
    means = np.asarray(chunk.group_sums @ values) / sizes[:, None]
    values -= means.take(codes, axis=0)
    within = np.einsum("ij,ij->j", values, values)
    squares = np.array([within, within + sizes @ means**2])[:, : x.shape[1]]
    response = design.response.take(rows)
    successes, trials = (
        np.bincount(codes, counts) for counts in (response.successes, response.compute_trials())
    )
    rates = np.clip(successes / trials, 0.1 / trials.clip(1), 1 - 0.1 / trials.clip(1))
    intercepts = rates if link == LINEAR else approximate_quantile(link, rates)
    offset: Any = 0.0
    if design.offset is not None:
        offset = design.offset[rows]
        intercepts = intercepts - np.bincount(codes, offset) / sizes
    statistics = response.weighted_outcomes if link == LINEAR else response.counts
    eta = intercepts[codes] + offset if eta is None else eta[rows]
    return backend.put_arrays(ChunkData(values, statistics, eta)), squares


def _require_maximum(link: Link, result: SolverResult, max_iter: int) -> None:
    if (
        result.termination != TerminationReason.CONVERGED
        and link != LINEAR
        and can_leave_range(link)
    ):
        raise NoMaximumError(
            f"Under link {link.name!r} the maximum gives some rows a probability of 0 or 1, which "
            "absorbed effects do not support. Use jb.fit_lpm, or the logit with "
            "effects(comparison='ratio').",
            result.log,
        )
    require_converged(result, max_iter)
