"""Newton's method in the coefficients and the absorbed effects jointly.

The state is the parameters, which are the coefficients and then any shapes of the link, and each
row's linear predictor. Each iteration eliminates the effects with `Panel`, which leaves the
information of the parameters alone.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.newton import TOLERANCE, IterationRecord, TerminationReason, satisfies_armijo
from jaxbin.core.protocols import Family
from jaxbin.execution.group_chunks import map_elements
from jaxbin.execution.scheduler import check_cancelled
from jaxbin.solvers.grouped.intercepts import TINY, bind_row_derivatives, compute_intercept_steps
from jaxbin.solvers.grouped.panel import (
    Chunk,
    Elimination,
    Panel,
    compute_secondary_means,
    expand_effects,
)
from jaxbin.solvers.state import SolverResult

_RMS_TOLERANCE = 3 * TOLERANCE  # On the step in the linear predictor, as in the host loop.
_MAX_FINAL_STEP = 1e-3  # Of any row's predictor. Under separation, some rows' steps stay near 1.
_FINAL_CG_TOLERANCE, _SEPARATION_CG_TOLERANCE = 1e-6, 1e-11
_FIRST_SEPARATION_CHECK = 8  # The iteration from which a long step is checked.
_MIN_STEP_SIZE = 1e-12
_MIN_SUBSAMPLED_CHUNKS = 12


class ChunkData(NamedTuple):
    """The rows of one chunk."""

    # (rows, parameters + 1). The shapes' columns are zero, as is the working residual's, the last.
    x: Any
    response: Any
    eta: Any


class InitialShapes(NamedTuple):
    """The link's shapes at the start of the iteration."""

    values: FloatArray = np.zeros(0)
    free_mask: Mask = np.zeros(0, bool)


class AbsorbedResult(NamedTuple):
    """The end of the iteration. The termination `FLAT` means that the last step separates rows."""

    solver_result: SolverResult
    eta: Sequence[Any]  # By chunk.
    margins: list[Any] | None = None  # The last step toward each row's outcome, at most 1.
    direction: FloatArray | None = None  # The last step in the coefficients.


class _ChunkSums(NamedTuple):
    loglik: Any
    gram: Any  # Within the primary groups. The last column is the score, and the last row unused.
    elimination: Elimination
    own_steps: Any  # Each group's step with the other parameters fixed.
    own_gain: Any  # The first-order gain of those steps.


def maximize_absorbed(
    panel: Panel,
    data: Sequence[ChunkData],
    family: Family,
    shapes: InitialShapes,
    is_concave: bool,
    allows_subsampling: bool,
    max_inflation: float,
    max_iter: int,
) -> AbsorbedResult:
    """Iterate from the predictors in `data`, and coefficients of zero or from a subsample.

    The result is `ILL_CONDITIONED` if a variance inflation factor exceeds `max_inflation`.
    """
    map_chunks, size = panel.backend.map_chunks, data[0].x.shape[1] - 1
    eta: Sequence[Any]
    split = size - shapes.values.size
    params, eta = np.r_[np.zeros(split), shapes.values], [part.eta for part in data]
    free_mask, log = np.r_[np.ones(split, bool), shapes.free_mask], list[IterationRecord]()
    if len(data) >= _MIN_SUBSAMPLED_CHUNKS and allows_subsampling:
        indices = len(data) // 4, 3 * len(data) // 4
        sample = replace(panel, chunks=[panel.chunks[i] for i in indices]).drop_secondary()
        params = maximize_absorbed(
            sample, [data[i] for i in indices], family, shapes, True, False, max_inflation, 2
        ).solver_result.params
        start = panel.backend.put_arrays(np.r_[params, 0.0])
        eta = map_chunks(lambda part: part.eta + part.x.dot(start), data)
    trial: Sequence[Any]
    trial, step_size, secondary, rms_step = eta, 0.0, None, math.inf
    loglik, decrement, direction, inverse = -math.inf, 0.0, np.zeros(size), np.zeros((size, size))
    steps: Sequence[Any] = []

    def build_result(reason: TerminationReason, *separation: Any) -> AbsorbedResult:
        records: Any = np.reshape(log, (-1, len(IterationRecord._fields)))
        return AbsorbedResult(
            SolverResult(reason, params, loglik, inverse, records), eta, *separation
        )

    while True:
        check_cancelled()
        information = "observed" if is_concave or rms_step < 0.05 else "expected"
        trial_params = params + step_size * direction
        sum_chunk = partial(_sum_chunk, panel, family, information, trial_params[split:])
        sums = map_chunks(sum_chunk, panel.chunks, data, trial)
        trial_loglik, gram = (
            float(sum(s.loglik for s in sums)),
            np.asarray(sum(s.gram for s in sums)),
        )
        is_finite = math.isfinite(trial_loglik + gram.sum())
        if not (is_finite and satisfies_armijo(loglik, trial_loglik, step_size * decrement, False)):
            if (step_size := step_size / 3) < _MIN_STEP_SIZE:
                return build_result(TerminationReason.STALLED)
            trial = map_chunks(lambda eta, step: eta + step_size * step, eta, steps)  # noqa: B023
            continue
        params, eta, loglik = trial_params, trial, trial_loglik

        parts, own_gain = [s.elimination for s in sums], float(sum(s.own_gain for s in sums))
        total_weight = float(sum(part.group_weights.sum() for part in parts))
        is_suspect = len(log) >= _FIRST_SEPARATION_CHECK and rms_step > 0
        tolerance = _choose_cg_tolerance(0.0 if family.is_quadratic else rms_step, is_suspect)
        squares = np.r_[abs(gram.diagonal()[:-1]), _estimate_squares(parts, own_gain, total_weight)]
        secondary, explained = panel.solve_secondary(parts, secondary, squares, tolerance)
        score, matrix = (gram - explained)[:-1, -1], (gram - explained)[:-1, :-1]
        inverse, inflation = _invert_information(matrix, squares[:-1], free_mask)
        if not inflation < max_inflation:
            return build_result(TerminationReason.ILL_CONDITIONED)
        direction = inverse @ score
        decrement = score @ direction + abs(explained[-1, -1]) + own_gain
        combination = panel.backend.put_arrays(np.r_[-direction, 1.0])
        level_steps = None if secondary is None else secondary @ combination
        compute_step = partial(_compute_row_steps, combination, level_steps)
        steps, trial, lengths = zip(
            *map_chunks(compute_step, panel.chunks, data, sums, eta), strict=True
        )
        max_step = float(max(max(lengths), abs(direction[split:]).max(initial=0)))
        rms_step = math.sqrt(abs(decrement) / total_weight)
        log.append(IterationRecord(loglik, decrement, rms_step, 1.0))  # type: ignore[arg-type]
        is_exact = panel.is_dense or tolerance <= _FINAL_CG_TOLERANCE
        is_small = rms_step <= _RMS_TOLERANCE and max_step <= _MAX_FINAL_STEP
        if is_exact and information == "observed" and is_small:
            params, eta, loglik = params + direction, trial, loglik + decrement / 2
            return build_result(TerminationReason.CONVERGED)
        if is_suspect and max_step > 0.02 and not family.is_quadratic:
            margins = [_compute_margins(*pair) / max_step for pair in zip(data, steps, strict=True)]
            if min(float(values.min()) for values in margins) > -1e-6:
                return build_result(TerminationReason.FLAT, margins, direction)
        if len(log) > max_iter:
            return build_result(TerminationReason.MAX_ITER)
        step_size = 1.0
        if secondary is not None:  # Only the columns' coefficients start the next solve.
            secondary = secondary * panel.backend.put_arrays(np.r_[np.ones(size), 0.0])


def _choose_cg_tolerance(rms_step: float, is_suspect: bool) -> float:
    """Return a tolerance that keeps the convergence quadratic, after a step of `rms_step`."""
    if is_suspect or not rms_step:
        return _SEPARATION_CG_TOLERANCE
    return _FINAL_CG_TOLERANCE if rms_step < 3e-3 else min(rms_step**2, 0.02)


def _estimate_squares(parts: Sequence[Elimination], own_gain: float, total_weight: float) -> float:
    """Return the approximate squared norm of the step in the effects, with a floor for rounding."""
    if parts[0].diagonal is None:
        return 0.0
    scores: Any = sum(part.right_side[:, -1] for part in parts)
    weights = sum(part.diagonal for part in parts)
    return float((scores**2 / (abs(weights) + TINY)).sum()) + own_gain + 1e-6 * total_weight


def _sum_chunk(
    panel: Panel,
    family: Family,
    information: str,
    shapes: FloatArray,
    chunk: Chunk,
    data: ChunkData,
    eta: Any,
) -> _ChunkSums:
    rows = map_elements(bind_row_derivatives(family, information), eta, data.response, *shapes)
    xp = eta.__array_namespace__()  # NumPy's `einsum` and `dot` release the GIL, unlike `@` here.
    products = xp.einsum("ij,i->ij", data.x, rows.weight)
    split = -1 - shapes.size
    for j, values in enumerate([*(row[0] for row in rows.shape_weights), rows.gradient], split):
        if isinstance(products, np.ndarray):
            products[:, j] = values
        else:
            products = products.at[:, j].set(values)
    part = panel.eliminate_groups(chunk, rows.weight, products)
    sums: Any = part.means * part.group_weights[:, None]
    own_steps, gradient = part.means[:, -1], sums[:, -1]
    if not family.is_quadratic:
        magnitude = chunk.group_sums @ rows.magnitude
        own_steps = compute_intercept_steps(gradient, part.group_weights, magnitude)
    gram = xp.dot(data.x.T, products)
    if shapes.size:  # Their rows are still zero.
        gram, pairs = np.array(gram), zip(rows.shape_weights, rows.shape_gradients, strict=True)
        gram[split:-1, :split] = gram[:split, split:-1].T
        gram[split:-1, split:] = [[v.sum() for v in (*row[1:], score)] for row, score in pairs]
    gram = gram - xp.dot(part.means.T, sums)
    return _ChunkSums(rows.value.sum(), gram, part, own_steps, own_steps @ gradient)


def _compute_row_steps(
    combination: Any, level_steps: Any, chunk: Chunk, data: ChunkData, sums: _ChunkSums, eta: Any
) -> tuple[Any, Any, Any]:
    """Return the step in each row's predictor, the predictors after it, and its largest size.

    `combination` is the negated step in the parameters, followed by 1.
    """
    part = sums.elimination
    group_steps = sums.own_steps + part.means[:, :-1] @ combination[:-1]
    group_steps -= compute_secondary_means(part, level_steps)
    steps = expand_effects(chunk, group_steps, level_steps) - data.x.dot(combination)
    return steps, eta + steps, max(steps.max(), -steps.min())


def _invert_information(
    matrix: FloatArray, squares: FloatArray, free_mask: Mask
) -> tuple[FloatArray, float]:
    """Return the inverse, with any negative eigenvalues negated, and its largest inflation factor.

    That is relative to `squares`, the diagonal before the secondary effects were eliminated. The
    inverse is zero outside `free_mask`.
    """
    if not free_mask.all():
        block, inverse = np.ix_(free_mask, free_mask), np.zeros_like(matrix)
        inverse[block], inflation = _invert_information(
            matrix[block], squares[free_mask], free_mask[free_mask]
        )
        return inverse, inflation
    if not (squares > 0).all():
        return matrix, math.inf
    scale = np.outer(squares**-0.5, squares**-0.5)
    values, vectors = np.linalg.eigh(matrix * scale)
    inverse = vectors / (abs(values) + TINY) @ vectors.T
    return inverse * scale, inverse.diagonal().max(initial=1.0)


def _compute_margins(data: ChunkData, steps: Any) -> Any:
    """Return each row's step toward its outcome. It is negative if the row has both."""
    (successes, failures), where = data.response, steps.__array_namespace__().where
    return where(failures == 0, steps, where(successes == 0, -steps, -abs(steps)))
