"""Newton's method with a backtracking line search, as pure functions `init`, `step`, `is_done`.

A driver evaluates the objective at `state.trial` and passes the result to `step`, which accepts
the trial point or shortens the step. Without a usable Hessian, because the driver skipped it or it
is singular, `step` applies a BFGS update to the last usable inverse. Only an exact, definite
Hessian can terminate the iteration as converged.

Convergence is measured by the *scaled step norm*, ‖direction × column_scale‖: approximately the
largest change that the Newton step makes in the rows' linear predictors. It is dimensionless,
bounds the relative error of the standard errors, and stays large under separation, where the score
and the gain in likelihood vanish.

An *approximate* Hessian, as under Firth's penalty, only bounds the true one. Its inverse also gets
a BFGS update in each step.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbin.core.likelihood import Evaluation
from jaxbin.core.linalg import get_diagonal, invert_symmetric, unpack_triangle

TOLERANCE = 1e-7  # On the scaled step norm. It gives standard errors accurate to six digits.
# Iteration 0 has no convergence rate to check, so its tolerance is divided by this factor.
INITIAL_TOLERANCE_DIVISOR = 100
MAX_INFLATION = 1e7  # Above this variance inflation factor, an inverse has fewer than nine digits.
# The last steps before `max_iter` all compute the Hessian, since Newton steps converge fastest.
FINAL_EXACT_STEPS = 15
_MAX_USABLE_INFLATION = 1e14  # Above this, an inverse does not even give an ascent direction.
_ROUNDING_STEP_NORM = 1e-6  # One more step from this scaled step norm reaches rounding error.
_LOCAL_STEP_NORM = 1.0  # Over a step with a smaller scaled norm, the curvature changes little.
_MAX_STEP_NORM = 1e4
_ARMIJO_CONSTANT = 1e-4
_LOGLIK_ROUNDING = 1e-12  # Relative to the log-likelihood.
_PENALTY_ROUNDING = 1e-8  # Absolute. A log determinant loses as many digits as an inverse.
_MIN_STEP_LENGTH = 1e-15


class TerminationReason(IntEnum):
    """The reason why the iteration ended."""

    RUNNING = 0
    CONVERGED = 1
    FLAT = 2  # The likelihood is constant but the steps do not shrink, which suggests separation.
    ILL_CONDITIONED = 3
    STALLED = 4  # The line search failed.
    MAX_ITER = 5


class StoppingCriteria(NamedTuple):
    """The thresholds that end the iteration. In a batch, each has shape (members,)."""

    tolerance: Any  # On the scaled step norm.
    flatness: Any  # The decrement at or below which a step norm that fails to halve means FLAT.
    max_iter: Any
    # The total weight, if the initial point is the null model. It lengthens the first step.
    null_weight: Any = math.inf


class State(NamedTuple):
    """The last accepted point, and the next step from it. Vectors have shape (parameters,)."""

    params: Array
    free_mask: Array  # The parameters that are not fixed.
    loglik: Array
    score: Array
    inverse: Array  # The inverse information or its approximation, (parameters, parameters).
    column_scale: Array  # Σw|x|³ / Σwx², which converts a step into linear-predictor units.
    direction: Array
    step_size: Array  # The multiplier of `direction` in `trial`.
    decrement: Array  # score' inverse score: twice the predicted gain of a full step.
    scaled_step_norm: Array
    iteration: Array
    termination: Array  # The value of a `TerminationReason`.
    is_newton: Array  # Whether `direction` comes from an exact Hessian.
    auxiliary: Any  # The `auxiliary` of the evaluation at `params`.

    @property
    def trial(self) -> Array:
        """The parameters at which to evaluate the objective next."""
        return self.params + self.step_size * self.direction


class IterationRecord(NamedTuple):
    """One row of the iteration log. The fields are those of `State`."""

    loglik: Array
    decrement: Array
    scaled_step_norm: Array
    step_size: Array


def init(params: Array, free_mask: Array, inverse: Array, scale: Array, auxiliary: Any) -> State:
    """Return the state whose first trial point is `params`.

    Args:
        params: The initial parameters, of shape (parameters,).
        free_mask: The parameters that are not fixed.
        inverse: An approximate inverse information, used until a Hessian is usable. Zeros if none.
        scale: The `State.column_scale` that accompanies `inverse`.
        auxiliary: A pytree with the structure of the evaluations' `auxiliary`.
    """
    zeros, zero = 0 * params, 0 * params[0]
    return State(
        params, free_mask, zero - jnp.inf, zeros, inverse, scale, zeros,
        step_size=zero, decrement=zero, scaled_step_norm=zero + jnp.inf,
        iteration=zero.astype(int) - 1,
        termination=zero.astype(int) + TerminationReason.RUNNING.value,
        is_newton=zero > 0, auxiliary=auxiliary,
    )  # fmt: skip


def step(
    state: State, evaluation: Evaluation, criteria: StoppingCriteria, is_approximate: bool = False
) -> State:
    """Accept `state.trial` if it satisfies the Armijo condition, and otherwise shorten the step.

    Args:
        state: The current state.
        evaluation: The objective at `state.trial`, with or without its curvature.
        criteria: The thresholds that set the new state's `termination`.
        is_approximate: Whether the curvature only bounds the true Hessian.
    """
    gain = evaluation.loglik - state.loglik
    is_finite = jnp.isfinite(evaluation.loglik + evaluation.score.sum())
    is_accepted = is_finite & satisfies_armijo(
        state.loglik, evaluation.loglik, state.step_size * state.decrement, is_approximate
    )
    accepted = _accept_trial(state, evaluation, criteria, is_approximate)
    return _select_tree(is_accepted, accepted, _backtrack_step(state, gain))


def satisfies_armijo(previous: Any, current: Any, linear_gain: Any, is_approximate: bool) -> Any:
    """Return whether the objective rose enough from `previous` to `current`, up to rounding error.

    `linear_gain` is the first-order prediction of the rise. `is_approximate` also allows for the
    rounding error of Firth's penalty.
    """
    rounding = _LOGLIK_ROUNDING * abs(previous) + _PENALTY_ROUNDING * is_approximate
    return current - previous >= _ARMIJO_CONSTANT * linear_gain - rounding


def take_gradient_step(state: State, score: Array, criteria: StoppingCriteria) -> State:
    """Apply `step` with only the `score` at `state.trial`, which halves the cost of a pass.

    The trapezoid rule estimates the gain. The new `loglik` is unknown, and is set to -inf.
    """
    gain = state.step_size * (state.decrement + score @ state.direction) / 2
    is_accepted = jnp.isfinite(score.sum()) & (gain >= 0)
    evaluation = Evaluation(jnp.full((), -jnp.inf, float), score, None)
    accepted = _accept_trial(state, evaluation, criteria, is_approximate=False)
    return _select_tree(is_accepted, accepted, _backtrack_step(state, gain))


def is_done(state: State) -> Array:
    """Return whether the iteration has terminated, for any reason."""
    return state.termination != TerminationReason.RUNNING.value


def extract_result(state: State) -> tuple[Array, Array]:
    """Return the parameters and objective. A converged state takes its last step unevaluated."""
    is_converged = state.termination == TerminationReason.CONVERGED.value
    where = state.params.__array_namespace__().where
    return (
        where(is_converged, state.params + state.direction, state.params),
        where(is_converged, state.loglik + state.decrement / 2, state.loglik),
    )


def build_record(state: State) -> IterationRecord:
    """Return the row of the iteration log for `state`."""
    return IterationRecord(state.loglik, state.decrement, state.scaled_step_norm, state.step_size)


def maximize(
    evaluate: Callable[[Array], Evaluation],
    state: State,
    criteria: StoppingCriteria,
    log_length: int,
    is_approximate: bool = False,
    evaluate_gradient: Callable[[Array], Evaluation] | None = None,
) -> tuple[State, Array]:
    """Iterate from `state` until termination, in a `lax.while_loop`.

    Args:
        evaluate: Returns the objective, with its curvature, at the parameters.
        state: The initial state.
        criteria: The thresholds that end the iteration.
        log_length: The number of rows in the log. Later iterations are not recorded.
        is_approximate: Whether the curvature only bounds the true Hessian.
        evaluate_gradient: `evaluate` without the curvature, used while `needs_hessian` is false.

    Returns:
        The final state, and the log of shape (log_length, 4) with an `IterationRecord` in each row.
    """

    def take_step(state: State, is_exact: bool) -> tuple[State, Array | None]:
        evaluation = (evaluate if is_exact else evaluate_gradient)(state.trial)  # type: ignore[misc]
        new = step(state, evaluation, criteria, is_approximate)
        if evaluate_gradient is None:
            return new, None
        is_near_limit = new.iteration + FINAL_EXACT_STEPS >= criteria.max_iter
        return new, is_near_limit | needs_hessian(state, new, is_exact, criteria.tolerance)

    def run_iteration(carry: tuple[State, Array, Any]) -> tuple[State, Array, Any]:
        state, log, is_exact = carry
        steps = partial(take_step, is_exact=True), partial(take_step, is_exact=False)
        state, is_exact = steps[0](state) if is_exact is None else lax.cond(is_exact, *steps, state)
        return state, log.at[state.iteration].set(jnp.array(build_record(state))), is_exact

    log = jnp.zeros((log_length, len(IterationRecord._fields)))
    initial = state, log, None if evaluate_gradient is None else ~state.inverse.any()
    return lax.while_loop(lambda carry: ~is_done(carry[0]), run_iteration, initial)[:2]


def maximize_members(
    evaluate: Callable[[Array, bool], Evaluation],
    states: State,
    criteria: StoppingCriteria,
    is_approximate: bool,
    skips_hessians: bool,
) -> State:
    """Iterate until every member of a batch has terminated, and return the final states.

    Args:
        evaluate: Takes parameters of shape (parameters, members), and whether to compute curvature.
        states: The initial states. As in `criteria`, every array has a last axis of members.
        criteria: The thresholds that end each member's iteration.
        is_approximate: Whether the curvature only bounds the true Hessian.
        skips_hessians: Whether members that are near their maxima, or that have an initial
            inverse, take score-only steps between Hessians. The others are unchanged meanwhile.
    """

    @partial(jax.vmap, in_axes=-1, out_axes=-1)
    def step_members(
        state: State, evaluation: Evaluation, criteria: StoppingCriteria, is_active: Array
    ) -> tuple[State, Array]:
        """Step each active member, and return whether its next step can be score-only."""
        if was_exact := evaluation.curvature is not None:
            new = step(state, evaluation, criteria, is_approximate)
        else:
            new = take_gradient_step(state, evaluation.score, criteria)
        # One member that ends its score-only steps too early costs the whole batch another Hessian,
        # so the tolerance is stricter than for a single fit.
        is_exact = needs_hessian(state, new, was_exact, criteria.tolerance / 3)
        can_skip = ~is_done(new) & ~is_exact & (new.scaled_step_norm < _LOCAL_STEP_NORM)
        can_skip &= new.iteration + 1 < criteria.max_iter
        return _select_tree(is_active, new, state), is_active & can_skip

    def run_gradient_pass(carry: tuple[State, Array]) -> tuple[State, Array]:
        states, active_mask = carry
        return step_members(states, evaluate(states.trial, False), criteria, active_mask)

    def run_iteration(carry: tuple[State, Array]) -> tuple[State, Array]:
        if skips_hessians:
            carry = lax.while_loop(lambda carry: carry[1].any(), run_gradient_pass, carry)
        states, _ = carry
        return step_members(states, evaluate(states.trial, True), criteria, ~is_done(states))

    initial = states, states.inverse.any(axis=(0, 1))
    return lax.while_loop(lambda carry: ~is_done(carry[0]).all(), run_iteration, initial)[0]


def needs_hessian(old: State, new: State, was_exact: bool, tolerance: Array | float) -> Array:
    """Return whether the pass that follows the step from `old` to `new` should compute a Hessian.

    It should if that step was rejected, if the pass is predicted to reach `tolerance`, or if
    score-only passes would cost more. `was_exact` is whether that step had a Hessian.
    """
    norm, is_first = new.scaled_step_norm, old.scaled_step_norm == jnp.inf
    rate = jnp.minimum(norm / old.scaled_step_norm, 1.0)
    cost = 2 + new.params.size / 25  # The cost of a Hessian, in score-only passes.
    # The more expensive a Hessian is, the wider the margin by which one must suffice.
    is_last = rate * norm * cost / 2 <= tolerance
    is_slow = rate > 0.5 if was_exact else norm * rate ** (cost + 5) > tolerance
    return (new.iteration == old.iteration) | (norm <= tolerance) | ~is_first & (is_last | is_slow)


def _accept_trial(
    state: State, evaluation: Evaluation, criteria: StoppingCriteria, is_approximate: bool
) -> State:
    """Return the state at `state.trial`, with its next step and its termination reason."""
    params, score, iteration = state.trial, evaluation.score, state.iteration + 1
    inverse, scale = _apply_bfgs_update(state, score), state.column_scale
    is_exact = is_accurate = jnp.bool(False)
    if evaluation.curvature is not None:
        triangle, third_moment = evaluation.curvature
        information = unpack_triangle(triangle)
        active_mask = state.free_mask & (get_diagonal(information) != 0)
        new_inverse, inflation, is_definite, _ = invert_symmetric(information, active_mask)
        if is_approximate:
            new_inverse = _apply_bfgs_update(state._replace(inverse=new_inverse), score)
        new_scale = jnp.where(active_mask, jnp.abs(third_moment / get_diagonal(information)), 0.0)
        # Without an earlier inverse, ill-conditioning is due to the design and will persist.
        is_usable = inflation < jnp.where(state.inverse.any(), _MAX_USABLE_INFLATION, MAX_INFLATION)
        # A parameter becomes inactive when the weights of all of its rows underflow.
        underflow_mask = ~active_mask & (get_diagonal(state.inverse) > 0)
        is_usable &= jnp.isfinite(new_scale.sum()) & ~underflow_mask.any()
        is_accurate = (inflation < MAX_INFLATION) & ((new_scale > 0) == state.free_mask).all()
        inverse, scale = _select_tree(is_usable, (new_inverse, new_scale), (inverse, scale))
        is_exact = is_usable & is_definite

    direction = inverse @ score
    decrement, norm = score @ direction, jnp.linalg.norm(direction * scale)
    old_norm, tolerance = state.scaled_step_norm, criteria.tolerance
    margin = 10 if is_approximate else 1  # An approximate step may underestimate the distance.
    are_small = margin * jnp.maximum(norm, old_norm) <= jnp.maximum(_ROUNDING_STEP_NORM, tolerance)
    # In a thin tail the curvature changes faster than `norm` implies. The observed rate of
    # quadratic convergence, norm / old_norm², measures that change.
    is_stable = ~state.is_newton | (norm**2 <= 3 * tolerance * old_norm**2)
    is_stable &= (iteration > 0) | (norm <= tolerance / INITIAL_TOLERANCE_DIVISOR)
    is_rounding_error = are_small & (is_stable | (norm >= old_norm / 10))
    is_stationary = is_exact & (is_stable & (margin * norm <= tolerance) | is_rounding_error)
    is_flat = (decrement <= criteria.flatness) & (norm >= old_norm / 2)
    termination = _select_termination(
        (is_stationary & is_accurate, TerminationReason.CONVERGED),
        (is_stationary | ~inverse.any(), TerminationReason.ILL_CONDITIONED),
        (is_flat & (evaluation.curvature is not None), TerminationReason.FLAT),
        (iteration >= criteria.max_iter, TerminationReason.MAX_ITER),
    )
    # From the null model, the Newton step is a least squares fit. By linear discriminant analysis
    # it is too short by the factor 1 - R², and correcting for that usually saves an iteration.
    r_squared = jnp.where(iteration == 0, jnp.minimum(decrement / criteria.null_weight, 0.6), 0)
    # The 1-norm, because squares would overflow where the curvature has almost underflowed.
    max_step_size = (_MAX_STEP_NORM + jnp.abs(params) @ scale) / (jnp.abs(direction) @ scale)
    step_size = jnp.minimum(1 / (1 - r_squared), max_step_size)
    return State(
        params, state.free_mask, evaluation.loglik, score, inverse, scale, direction, step_size,
        decrement, norm, iteration, termination, is_exact & (not is_approximate),
        evaluation.auxiliary,
    )  # fmt: skip


def _backtrack_step(state: State, gain: Array) -> State:
    """Shorten a rejected step by quadratic interpolation of `gain`, by a factor in [0.1, 0.5]."""
    linear_gain = state.step_size * state.decrement
    ratio = linear_gain / (2 * (linear_gain - gain))
    step_size = state.step_size * jnp.where(ratio > 0.1, jnp.minimum(ratio, 0.5), 0.1)
    # The scaled norm is zero until a Hessian is usable. Then only the decrement shows a long step.
    length = jnp.where(state.scaled_step_norm == 0, state.decrement, state.scaled_step_norm)
    is_stalled = ~(step_size * jnp.maximum(length, 1) > _MIN_STEP_LENGTH)
    termination = _select_termination((is_stalled, TerminationReason.STALLED))
    return state._replace(step_size=step_size, termination=termination)


def _apply_bfgs_update(state: State, score: Array) -> Array:
    """Return the BFGS update of `state.inverse`, from the `score` at `state.trial`.

    If the objective is not concave along the step, enlarge the inverse to lengthen the next step.
    """
    s, y = state.step_size * state.direction, state.score - score  # The usual BFGS notation.
    curvature, inverse_y = s @ y, state.inverse @ y
    correction = ((1 + y @ inverse_y / curvature) / 2 * s - inverse_y) / curvature
    updated = state.inverse + jnp.outer(s, correction) + jnp.outer(correction, s)
    is_usable = (curvature > 0) & jnp.isfinite(correction.sum())
    return jnp.where(is_usable, updated, state.inverse * (1 + state.step_size))


def _select_termination(*cases: tuple[Array, TerminationReason]) -> Array:
    """Return the value of the first reason whose condition is true, or else that of RUNNING."""
    termination = jnp.asarray(TerminationReason.RUNNING.value, int)
    for condition, reason in reversed(cases):
        termination = jnp.where(condition, reason.value, termination)
    return termination


def _select_tree[T](condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(partial(lax.select, condition), if_true, if_false)
