"""Raise an error that gives the cause when a fit is not separated and yet has no maximum."""

from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.core.newton import IterationRecord, TerminationReason
from jaxbin.data.design import Design
from jaxbin.errors import ConvergenceError
from jaxbin.execution.link_evaluation import can_leave_range
from jaxbin.execution.row_data import RowData
from jaxbin.solvers.rank import ColumnSpace, compute_column_space
from jaxbin.solvers.separation.detection import find_saturated_rows
from jaxbin.solvers.state import SolverResult

_VERBOSE_HINT = "verbose=True shows the iterations."
_FLAT_DECREMENT = 1e-12
# A standard error is mostly rounding error if it exceeds these multiples of both the standard
# error that the design alone implies and the estimate.
_MAX_ERROR_TO_BASELINE, _MAX_ERROR_TO_ESTIMATE = 1e9, 1e3


class NoMaximumError(ConvergenceError):
    """A `ConvergenceError` that keeps the iteration log."""

    def __init__(self, message: str, log: FloatArray | None = None) -> None:
        super().__init__(message)
        self.log: Any = log

    @property
    def flat_objective(self) -> float:
        """The last objective if it is flat, so that only the argmax is unknown; otherwise NaN."""
        last = IterationRecord(*self.log[-1]) if self.log is not None and len(self.log) else None
        return float(last.loglik) if last and abs(last.decrement) <= _FLAT_DECREMENT else np.nan


def require_maximum(
    design: Design,
    link: Link,
    row_data: RowData,
    space: ColumnSpace,
    result: SolverResult,
    max_iter: int,
) -> None:
    """Raise `NoMaximumError` unless `result` converged to a maximum that float64 can locate.

    `row_data` holds the rows of `design` that are not separated, and `space` is their column space.
    """
    if result.termination != TerminationReason.CONVERGED and can_leave_range(link):
        raise NoMaximumError(
            f"The fit found no maximum at which link {link.name!r} gives every row a probability "
            "between 0 and 1. Use a link that stays in that range, or fewer terms; "
            f"{_VERBOSE_HINT}",
            result.log,
        )
    if (flat_mask := _find_flat_columns(design, link, row_data, space, result)).any():
        raise NoMaximumError(
            f"The likelihood is flat in {design.terms[flat_mask.argmax()]!r}: the data are not "
            "separated, but every row that identifies it is predicted almost perfectly. "
            f"Drop or merge that term, or use firth=True; {_VERBOSE_HINT}",
            result.log,
        )
    require_converged(result, max_iter)


def require_converged(result: SolverResult, max_iter: int) -> None:
    """Raise `NoMaximumError` unless `result` converged. `max_iter` is quoted in the message."""
    if result.termination == TerminationReason.CONVERGED:
        return
    if result.termination == TerminationReason.MAX_ITER:
        message = f"The fit did not converge within max_iter={max_iter}. Raise max_iter"
    elif not np.isfinite(result.loglik):
        message = "The log-likelihood is not finite at the start. Check the offset and the link"
    else:
        message = (
            f"The fit found no maximum in {result.step_count} iterations, and separation is not "
            "the cause. Look for extreme values, weights or offsets"
        )
    raise NoMaximumError(f"{message}; {_VERBOSE_HINT}", result.log)


def _find_flat_columns(
    design: Design, link: Link, row_data: RowData, space: ColumnSpace, result: SolverResult
) -> Mask:
    """Return a mask of the coefficients in which the likelihood is numerically flat."""
    if result.termination == TerminationReason.CONVERGED:
        variances = np.diag(result.inverse)
        baseline = np.hypot.reduce(space.whitener, axis=1, initial=0)
        scaled_errors = np.sqrt(variances * design.response.mean_count)
        is_inflated: Mask = scaled_errors > _MAX_ERROR_TO_BASELINE * baseline
        return is_inflated & (np.sqrt(variances) > _MAX_ERROR_TO_ESTIMATE * np.abs(result.params))
    if not result.step_count or abs(IterationRecord(*result.log[-1]).decrement) > _FLAT_DECREMENT:
        return np.zeros_like(space.kept_mask)
    informative_mask = row_data.present_mask & ~find_saturated_rows(link, row_data, result.params)
    return space.kept_mask & ~compute_column_space(row_data.x, informative_mask).kept_mask
