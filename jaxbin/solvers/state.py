"""The inputs and the result of the Newton driver."""

import math
from typing import NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.newton import TOLERANCE, State, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import Optimum
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.streaming import StreamedRows


class Problem(NamedTuple):
    """What to maximize, over which rows, and on which devices (None for the CPU strategy)."""

    objective: Objective
    rows: RowData | StreamedRows
    placement: Placement | None = None


class InitialState(NamedTuple):
    """The initial point of an iteration. Vectors have shape (parameters,)."""

    params: FloatArray
    free_mask: Mask  # The parameters that are estimated.
    inverse: FloatArray | None = None  # An approximation to the inverse information.
    null_weight: float = math.inf  # The total weight, if `params` is the null model.
    fixed_mask: Mask | None = None  # Free parameters that are fixed, yet count in Firth's penalty.
    tolerance: float = TOLERANCE
    lbfgs_steps: int = 0  # The maximum number of L-BFGS steps before Newton's.
    allows_subsampling: bool = False  # Whether a fit to a subsample may replace this start.
    column_scale: FloatArray | None = None  # As in `newton.State`. Only a warm start has it.

    @property
    def movable_mask(self) -> Mask:
        return self.free_mask if self.fixed_mask is None else self.free_mask & ~self.fixed_mask

    def init_state(self, objective: Objective) -> State:
        size = self.params.size
        inverse = np.zeros((size, size)) if self.inverse is None else self.inverse
        column_scale = np.zeros(size) if self.column_scale is None else self.column_scale
        return objective.init(self.params, self.movable_mask, inverse, column_scale)


class SolverResult(NamedTuple):
    """The end of an iteration. `log` has an `IterationRecord` for the start and for each step.

    The other fields are those of `Optimum`.
    """

    termination: TerminationReason
    params: FloatArray
    loglik: float
    inverse: FloatArray
    log: FloatArray
    penalty: float = 0.0
    unpenalized_decrement: float = 0.0
    root: FloatArray | None = None  # Of `inverse`, if that is too ill-conditioned to compute with.

    @classmethod
    def from_optimum(cls, termination: float, optimum: Optimum, log: FloatArray) -> SolverResult:
        params, loglik, inverse, penalty, decrement = optimum
        scalars = float(penalty), float(decrement)
        return cls(
            TerminationReason(int(termination)), params, float(loglik), inverse, log, *scalars
        )

    @property
    def step_count(self) -> int:
        return max(len(self.log) - 1, 0)

    def continue_with(self, later: SolverResult) -> SolverResult:
        """Return `later`, which resumed from this result, with the two logs concatenated."""
        return later._replace(log=np.concatenate([self.log, later.log[min(len(self.log), 1) :]]))
