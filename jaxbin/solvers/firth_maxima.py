"""Search for the highest local maximum of the likelihood under Firth's penalty.

The penalty increases with the information, so it has a local maximum wherever a row with an extreme
predictor has a probability near 1/2. Such maxima lie between the null model and the
maximum-likelihood estimate, and a fit can stop at a lower one or step over the highest. The fit is
therefore restarted from several points between those two, unless the likelihood is too close to
quadratic to have a second maximum.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import MIN_RESTART_GAIN, RESTART_FRACTIONS, UNPENALIZED_STEPS
from jaxbin.core.protocols import RowBlock
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.placement import Placement
from jaxbin.execution.sources.selection import open_statistics_source
from jaxbin.execution.sources.uncompiled import StackedSource
from jaxbin.execution.threads import split_range
from jaxbin.families.binomial import Binomial
from jaxbin.solvers.preconditioning import compute_covariance_root, resume_fit
from jaxbin.solvers.solution import Solution
from jaxbin.solvers.state import Problem

# A second maximum needs an uncertain row: one whose linear predictor has more than this variance.
_MIN_PREDICTOR_VARIANCE = 2.0**2
# Larger samples skip the pass that looks for one, unless the penalty has moved the estimates.
_MAX_ALWAYS_CHECKED_ROWS, _MIN_UNPENALIZED_DECREMENT = 2000, 0.005
UNPENALIZED_FLATNESS = 1e-3  # The Newton decrement at which the unpenalized fit stops.
_BLOCK_ELEMENTS = 2**17


def find_highest_maximum(
    design: Design,
    options: Options,
    placement: Placement | None,
    solution: Solution,
    null_coef: FloatArray,
    solve_once: Callable[..., Solution],
) -> Solution:
    """Return `solution`, or a higher maximum that a restart reaches.

    Args:
        null_coef: The coefficients of the null model, of shape (columns,).
        solve_once: Takes `design`, `options` and `placement`, and fits from `options.start`.
    """
    row_data, column_count, params = design.row_data, design.x.column_count, solution.params
    if not needs_uncertainty_check(row_data.row_count, solution.unpenalized_decrement):
        return solution
    fixed_mask = options.get_fixed_mask(column_count)
    covariance = condition_on_fixed(solution.inverse, fixed_mask)[:column_count, :column_count]
    if not open_statistics_source(row_data).reduce_blocks(_sum_uncertain_weights, covariance):
        return solution
    fixed_mask = fixed_mask | (np.arange(params.size) >= column_count)  # Also fix the shapes.
    problem = Problem(Objective(Binomial(options.link)), row_data, placement)
    root = compute_covariance_root(solution)
    unpenalized = resume_fit(
        problem, params, root, UNPENALIZED_FLATNESS, UNPENALIZED_STEPS, fixed_mask
    )
    best, origin = solution, np.r_[null_coef, solution.shapes]
    for fraction in RESTART_FRACTIONS:
        start = origin + fraction * (unpenalized.params - origin)
        with suppress(ConvergenceError):
            candidate = solve_once(design, options._replace(start=start), placement)
            best = candidate if candidate.objective > best.objective + MIN_RESTART_GAIN else best
    return best


def needs_uncertainty_check(row_count: Any, decrement: Any) -> Any:
    """Return whether to look for an uncertain row, for one fit or for each member of a batch.

    `decrement` is the Newton decrement of the unpenalized likelihood at the penalized estimate.
    """
    return (row_count <= _MAX_ALWAYS_CHECKED_ROWS) | (decrement >= _MIN_UNPENALIZED_DECREMENT)


def condition_on_fixed(inverses: FloatArray, fixed_mask: Mask) -> FloatArray:
    """Return the covariances `inverses` conditional on the parameters in `fixed_mask`.

    `inverses` and the result have shape (..., parameters, parameters).
    """
    for index in np.flatnonzero(fixed_mask):
        column, variance = inverses[..., index, None], inverses[..., index, index, None, None]
        inverses = inverses - column * column.mT / np.where(variance > 0, variance, 1)
    return inverses


def find_uncertain_members(data: BatchData, inverses: FloatArray) -> Mask:
    """Return a mask of the members of `data` that have an uncertain row.

    `inverses` holds their covariances, of shape (members, parameters, parameters).
    """
    (member_count, row_count), column_count, weights = data.shape, data.column_count, []
    block_size = max(_BLOCK_ELEMENTS // (row_count * column_count), 1)
    for members in split_range(0, member_count, block_size):
        block, covariances = data.take(members), inverses[members, :column_count, :column_count].T
        x = np.broadcast_to(block.to_dense(), (*block.shape, column_count))
        source = StackedSource(x, (block.response, None, None))
        weights.append(source.reduce_blocks(_sum_uncertain_weights, covariances))
    return np.concatenate(weights) > 0


def _sum_uncertain_weights(block: RowBlock, covariance: Any) -> Any:
    is_uncertain = block.design.compute_quadratic_forms(covariance) > _MIN_PREDICTOR_VARIANCE
    return block.design.sum_rows(is_uncertain * block.response.weights)
