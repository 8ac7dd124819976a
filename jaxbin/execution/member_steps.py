"""The Newton step for several models whose objectives are evaluated by uncompiled code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core import newton
from jaxbin.core.likelihood import Curvature, Evaluation
from jaxbin.execution.compilation import jit_on_host
from jaxbin.execution.threads import split_range

_PARAMETER_MULTIPLE, _MEMBERS_PER_CALL = 8, 128  # Padding, so that few programs serve all sizes.

# From the parameters and a mask of the members to evaluate, to the log-likelihoods, the scores and
# the information matrices. Each has a leading axis of members.
type Evaluate = Callable[[FloatArray, Mask], tuple[Any, ...]]


class MemberStates:
    """The current results of some members, from `params` of shape (members, parameters).

    `magnitudes` has the size of the terms that cancel in each log-likelihood. It is subtracted
    during the iteration, since the line search allows for rounding in proportion to the objective.
    The parameters outside `free_mask`, which broadcasts to the shape of `params`, are fixed.
    """

    def __init__(self, params: FloatArray, magnitudes: FloatArray, free_mask: Mask | bool) -> None:
        self._magnitudes, self.free_mask = magnitudes, np.broadcast_to(free_mask, params.shape)
        self.params, self.loglik = params, np.full(len(params), np.nan)
        self.inverse = np.zeros((*params.shape, params.shape[1]))
        self.termination = np.zeros(len(params), int)
        self._logs: list[list[Any]] = [[] for _ in params]

    def __len__(self) -> int:
        return len(self.params)

    def get_result(self, member: int) -> tuple[FloatArray, float, FloatArray, FloatArray]:
        """Return the parameters, log-likelihood, inverse information and log of `member`."""
        log = np.reshape(self._logs[member], (-1, len(newton.IterationRecord._fields)))
        log[:, 0] += (magnitude := self._magnitudes[member])
        return (
            self.params[member],
            float(self.loglik[member] + magnitude),
            self.inverse[member],
            log,
        )

    def maximize_members(
        self,
        evaluate: Evaluate,
        member_mask: Mask,
        scales: FloatArray,
        criteria: newton.StoppingCriteria,
    ) -> None:
        """Iterate the members in `member_mask` from their parameters, and update the results.

        `scales` has the shape of `params`, and is as `newton.State.column_scale`.
        """
        count, size = self.params.shape
        padded_size = (size // _PARAMETER_MULTIPLE + 1) * _PARAMETER_MULTIPLE

        def pad_parameters(values: Any) -> Any:
            padded = np.zeros((count, *[padded_size] * (values.ndim - 1)), values.dtype)
            padded[:, *[slice(size)] * (values.ndim - 1)] = values
            return padded

        free_mask, zeros = (
            pad_parameters(self.free_mask),
            np.zeros((count, padded_size)),
        )
        initial = newton.init(
            zeros[0], free_mask[0], pad_parameters(np.zeros_like(self.inverse))[0], zeros[0], None
        )
        states = jax.tree.map(lambda v: np.repeat(np.asarray(v)[None], count, axis=0), initial)
        states, active_mask = (
            states._replace(params=pad_parameters(self.params), free_mask=free_mask),
            member_mask.copy(),
        )
        # A start that is already at the maximum needs no stricter tolerance.
        tolerance = criteria.tolerance * newton.INITIAL_TOLERANCE_DIVISOR
        while active_mask.any():
            trial = states.params + states.step_size[:, None] * states.direction
            loglik, score, information = evaluate(trial[:, :size], active_mask)
            loglik = loglik - self._magnitudes
            third_moment = scales * information.diagonal(axis1=1, axis2=2)
            evaluation = Evaluation(
                loglik,
                pad_parameters(score),
                Curvature(pad_parameters(information), pad_parameters(third_moment)),
            )
            iterations = states.iteration.copy()
            _step_active(states, evaluation, criteria._replace(tolerance=tolerance), active_mask)
            records = np.array(newton.build_record(states)).T
            for member in np.flatnonzero(states.iteration > iterations).tolist():
                self._logs[member].append(records[member])
            active_mask &= states.termination == newton.TerminationReason.RUNNING
            tolerance = criteria.tolerance
        is_converged = states.termination == newton.TerminationReason.CONVERGED
        params = (states.params + np.where(is_converged[:, None], states.direction, 0))[:, :size]
        self.params = np.where(member_mask[:, None], params, self.params)
        self.loglik[member_mask] = (states.loglik + is_converged * states.decrement / 2)[
            member_mask
        ]
        self.inverse[member_mask] = states.inverse[member_mask, :size, :size]
        self.termination[member_mask] = states.termination[member_mask]


def _step_active(states: Any, evaluation: Any, criteria: Any, active_mask: Mask) -> None:
    """Apply `newton.step` in place to the members in `active_mask`."""
    members, width = np.flatnonzero(active_mask), _MEMBERS_PER_CALL if active_mask.size > 1 else 1
    for span in split_range(0, members.size, width):
        indices = np.resize(members[span], width)
        arguments = jax.tree.map(lambda values: values[indices], (states, evaluation))  # noqa: B023
        new = _step_members(*arguments, np.array(criteria, float))
        for target, values in zip(jax.tree.leaves(states), jax.tree.leaves(new), strict=True):
            target[indices] = values


@jit_on_host()
def _step_members(states: newton.State, evaluation: Evaluation, criteria: Any) -> newton.State:
    return jax.vmap(partial(newton.step, criteria=newton.StoppingCriteria(*criteria)))(
        states, evaluation
    )
