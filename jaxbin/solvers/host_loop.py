"""The Newton loop run from Python, with one pass over the rows in each iteration.

After a warm start, score-only passes refine the estimates and the approximate curvature, and one
exact Hessian at the end gives the last step and the standard errors. If progress is slow, exact
Hessians are used again, so the warm start affects only the time.
"""

from typing import Any

import numpy as np

from jaxbin.core import newton
from jaxbin.core.likelihood import Evaluation
from jaxbin.core.newton import State, StoppingCriteria
from jaxbin.core.objective import Objective
from jaxbin.execution.compilation import jit_on_host
from jaxbin.execution.sources.base import HostSource
from jaxbin.solvers.state import InitialState, SolverResult

_TOLERANCE_MULTIPLIER = 3  # With many rows, the scaled step norm overstates the error.
_FISHER_SCORING_STEPS = 3


def run_host_loop(
    objective: Objective, source: HostSource, initial: InitialState, criteria: StoppingCriteria
) -> SolverResult:
    """Run Newton's method with a call of `source.reduce_blocks` for each evaluation."""
    state, needs_hessian = initial.init_state(objective), initial.column_scale is None
    criteria = criteria._replace(tolerance=_TOLERANCE_MULTIPLIER * criteria.tolerance)
    # Near the maximum of a large canonical model, Firth's penalty adds almost no curvature.
    can_score = objective.is_firth and objective.family.has_canonical_link and state.inverse.any()
    # Under Firth's penalty the score itself needs a Hessian, so skipping a second saves little.
    always_exact = objective.is_firth or source.is_io_bound
    log: list[newton.IterationRecord] = []
    while not newton.is_done(state):
        is_late = len(log) + newton.FINAL_EXACT_STEPS >= criteria.max_iter
        is_scoring = bool(can_score and len(log) < _FISHER_SCORING_STEPS)
        information = "observed" if needs_hessian or always_exact or is_late else None
        evaluation = objective.evaluate(
            source, state.trial, initial.free_mask, "expected" if is_scoring else information
        )
        is_approximate = objective.penalty.has_approximate_hessian and not is_scoring
        state, needs_hessian = take_step(state, evaluation, criteria, is_approximate)
        if state.iteration == len(log):
            log.append(newton.build_record(state))
    records: Any = np.reshape(log, (-1, len(newton.IterationRecord._fields)))
    return SolverResult.from_optimum(
        int(state.termination), objective.penalty.extract_optimum(state), records
    )


@jit_on_host("is_approximate")
def take_step(
    state: State, evaluation: Evaluation, criteria: StoppingCriteria, is_approximate: bool
) -> tuple[State, Any]:
    """Return the state after `newton.step`, and whether the next pass should compute a Hessian."""
    new = newton.step(state, evaluation, criteria, is_approximate)
    return new, newton.needs_hessian(
        state, new, evaluation.curvature is not None, criteria.tolerance
    )
