"""The stopping criteria of a batch's rounds, for NumPy or traced arrays of shape (members,).

A vectorized call iterates until its slowest member stops, so the first round has few steps, and
the unfinished members are then regrouped.
"""

import math
from typing import Any, NamedTuple

from jaxbin.core.newton import TOLERANCE, StoppingCriteria

# A final step whose scaled norm is below this / trials ** 0.25 leaves an error of 1e-7 standard
# errors in the coefficients.
_COEFFICIENT_TOLERANCE = 6e-4


class Round(NamedTuple):
    step_count: int
    flatness: float  # The Newton decrement below which to stop, and to check for separation.


# With an infinite flatness threshold, a member stops once its step norm fails to halve.
FIRST_ROUND = Round(7, math.inf)
# At the first threshold, the fitted probabilities of separated rows are already saturated.
LATER_ROUNDS = Round(50, 4e-3), Round(50, 1e-6)


class RoundSettings(NamedTuple):
    """What the criteria of every round depend on."""

    max_iter: Any
    step_multiplier: Any  # Steps with an approximate or a reused Hessian make less progress.
    is_penalized: Any
    needs_full_precision: Any  # If false, only the coefficients are fully accurate.

    def build_criteria(
        self, round_limits: Round, trials: Any, row_counts: Any, iterations: Any = 0
    ) -> StoppingCriteria:
        """Return the criteria of members that have these total `trials` and past `iterations`."""
        xp = trials.__array_namespace__()
        loose_tolerance = _COEFFICIENT_TOLERANCE / xp.maximum(trials, row_counts) ** 0.25
        flatness = round_limits.flatness * xp.minimum(trials / row_counts, 1)
        return StoppingCriteria(
            xp.where(self.needs_full_precision, TOLERANCE, loose_tolerance),
            xp.where(self.is_penalized, 0.0, flatness),
            xp.minimum(round_limits.step_count * self.step_multiplier, self.max_iter - iterations),
        )
