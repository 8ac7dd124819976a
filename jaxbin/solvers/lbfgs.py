"""Approach the maximum without any Hessian, by optax's limited-memory BFGS.

Newton's method then takes the last step, so it provides the convergence test and the covariance.
"""

from typing import Any, NamedTuple

import numpy as np
lazy import optax

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core import newton
from jaxbin.core.newton import IterationRecord, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import Penalty, RidgePenalty
from jaxbin.core.protocols import RowBlock, RowSource
from jaxbin.execution.compilation import jit_on_host
from jaxbin.solvers.state import InitialState, SolverResult

_MEMORY_SIZE = 30
_MAX_HALVINGS = 30
# L-BFGS steps understate the remaining distance, and stopping too early costs an extra Hessian.
_TOLERANCE_DIVISOR = 4 * newton.INITIAL_TOLERANCE_DIVISOR
_MAX_CONSTANT_VARIANCE = 1e-12  # A column with less relative variance serves as the intercept.


def _sum_moments(block: RowBlock) -> Any:
    """Return Σw, Σwx, Σwx² and Σw|x|³, with the information weights of a probability of 1/2."""
    design, weights = block.design, block.response.weights / 4
    powers = (design.sum_powers(weights, power) for power in (2, 3))
    return design.sum_rows(weights), design.rmatvec(weights), *powers


class _Standardizer(NamedTuple):
    """Coordinates in which the columns are centered and have unit information."""

    scales: FloatArray
    means: FloatArray
    constant_coef: FloatArray  # The coefficients that give a predictor of one, or zeros.
    column_scale: FloatArray  # As in `newton.State`.

    @classmethod
    def from_source(cls, source: RowSource, movable_mask: Mask, penalty: Penalty) -> _Standardizer:
        total, sums, squares, cubes = source.reduce_blocks(_sum_moments)
        means, constant_coef = sums / total, np.zeros(sums.size)
        is_constant = movable_mask & (squares - sums * means < _MAX_CONSTANT_VARIANCE * squares)
        if is_constant.any():
            index = is_constant.argmax()
            constant_coef[index], means[is_constant] = 1 / means[index], 0
        means *= is_constant.any()  # Centering needs an intercept to absorb the means.
        ridge = penalty.strengths if isinstance(penalty, RidgePenalty) else 0
        information = squares - sums * means + ridge
        scales = np.where(movable_mask & (information > 0), information**-0.5, 0)
        return cls(scales, means, constant_coef, np.nan_to_num(cubes / squares))

    def unstandardize_step(self, step: FloatArray) -> FloatArray:
        """Return the change in the coefficients for a `step` in standardized coordinates."""
        return step * self.scales - self.constant_coef * (step * self.scales @ self.means)

    def standardize_score(self, score: FloatArray) -> FloatArray:
        return (score - self.means * (score @ self.constant_coef)) * self.scales


def run_lbfgs(objective: Objective, source: RowSource, initial: InitialState) -> SolverResult:
    """Take at most `initial.lbfgs_steps` steps. The link must have no free shapes.

    The result has an empty `inverse`, and its `termination` is `RUNNING`.
    """
    standardizer = _Standardizer.from_source(source, initial.movable_mask, objective.penalty)
    params, position, state, log = initial.params, np.zeros(initial.params.size), None, list[Any]()
    is_approximate = objective.penalty.has_approximate_hessian

    def evaluate_at(params: FloatArray) -> Any:
        return objective.evaluate(source, params, initial.free_mask, information=None)

    current = evaluate_at(params)
    while np.isfinite(current.loglik + current.score.sum()):
        gradient = standardizer.standardize_score(current.score)
        step, state = _compute_direction(gradient, position, state)
        step = step if log else gradient  # It is already scaled, and optax would shorten it.
        coef_step, decrement = standardizer.unstandardize_step(step), step @ gradient
        scaled_step_norm = np.linalg.norm(coef_step * standardizer.column_scale)
        log.append((current.loglik, decrement, scaled_step_norm, 1.0))
        needs_step = decrement > 0 and _TOLERANCE_DIVISOR * scaled_step_norm > initial.tolerance
        if len(log) > initial.lbfgs_steps or not needs_step:
            break
        for fraction in 0.5 ** np.arange(_MAX_HALVINGS):
            trial, predicted_gain = evaluate_at(params + fraction * coef_step), fraction * decrement
            if newton.satisfies_armijo(
                current.loglik, trial.loglik, predicted_gain, is_approximate
            ):
                break
        else:
            break
        params, position, current = params + fraction * coef_step, position + fraction * step, trial
    records: FloatArray = np.reshape(log, (-1, len(IterationRecord._fields)))
    loglik = float(current.loglik)
    return SolverResult(TerminationReason.RUNNING, params, loglik, np.zeros((0, 0)), records)


@jit_on_host()
def _compute_direction(gradient: Any, position: Any, state: Any) -> tuple[Any, Any]:
    """Return the ascent direction and optax's next state. `state` is None at the first step."""
    transform = optax.scale_by_lbfgs(_MEMORY_SIZE)
    step, state = transform.update(-gradient, state or transform.init(position), position)
    return -step, state
