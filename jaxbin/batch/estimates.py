"""The per-member arrays that a batch retains after fitting, and functions that read them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.execution.device_arrays import apply_where_stored
from jaxbin.solvers.rank import project_rows
from jaxbin.solvers.solution import EMPTY_LOG, Solution, Status, mask_covariance

_CANCELLATION_TOLERANCE = 1e-10  # A projection this small relative to its terms counts as zero.


class Estimates(NamedTuple):
    """The fitted values of some members. Every field has a leading axis of members."""

    coef: FloatArray  # Shape (members, parameters): ±inf if divergent, NaN if not estimable.
    inverse: FloatArray  # The covariance of `finite_params`: (members, parameters, parameters).
    loglik: FloatArray  # Excludes the binomial coefficients and any penalty.
    penalty: FloatArray
    status: NumericArray  # `Status` codes.
    iterations: NumericArray
    firth: Mask  # Whether the member was fitted with Firth's penalty.
    # A fitted row's linear predictor is ±inf if its product with `separating_direction` is
    # nonzero, and otherwise follows from `finite_params`. Both have the shape of `coef`.
    finite_params: FloatArray
    separating_direction: (
        FloatArray  # Zero without separation, and NaN if the direction is unknown.
    )
    df: FloatArray  # The degrees of freedom of t tests; infinite for z tests.
    undefined_mask: Mask  # The parameters whose standard error is undefined.

    @classmethod
    def allocate(cls, member_count: int, parameter_count: int) -> Estimates:
        """Return NaN estimates with the status `NOT_CONVERGED`, to be filled in place."""
        shape = member_count, parameter_count
        return cls(
            coef=np.full(shape, np.nan),
            inverse=np.full((*shape, parameter_count), np.nan),
            loglik=np.full(member_count, np.nan),
            penalty=np.zeros(member_count),
            status=np.full(member_count, Status.NOT_CONVERGED.code, np.int8),
            iterations=np.zeros(member_count, np.int32),
            firth=np.zeros(member_count, bool),
            finite_params=np.full(shape, np.nan),
            separating_direction=np.zeros(shape),
            df=np.full(member_count, np.inf),
            undefined_mask=np.zeros(shape, bool),
        )

    @property
    def objective(self) -> FloatArray:
        """The penalized log-likelihood, shape (members,)."""
        return self.loglik + self.penalty

    @property
    def se(self) -> FloatArray:
        """The standard errors of `coef`; NaN if undefined or if the coefficient is not finite."""
        variances = self.inverse.diagonal(axis1=1, axis2=2)
        return np.sqrt(np.where(np.isfinite(self.coef) & ~self.undefined_mask, variances, np.nan))

    @property
    def vcov(self) -> FloatArray:
        """The covariance of `coef`, with NaN rows and columns where `se` is NaN."""
        return mask_covariance(self.inverse, np.where(self.undefined_mask, np.nan, self.coef))

    def take(self, selection: NumericArray) -> Estimates:
        """Return a copy of the members that `selection`, a mask or an index array, selects."""
        return Estimates._make(field[selection] for field in self)

    def make_writable(self) -> Estimates:
        """Return these estimates, with copies of any read-only fields."""
        return Estimates._make(v if v.flags.writeable else v.copy("K") for v in self)

    def put(self, selection: NumericArray, source: Estimates) -> None:
        """Overwrite the members that `selection` selects with the members of `source`."""
        for field, values in zip(self, source, strict=True):
            field[selection] = values

    def get_solution(self, index: int, column_count: int) -> Solution | None:
        """Return the member at `index`, or None unless it converged with finite estimates.

        `inverse` must be the inverse information. The entries of the solution's log are NaN.
        """
        params = self.coef[index]
        if self.status[index] != Status.CONVERGED.code or not np.isfinite(params).all():
            return None
        log = np.full((self.iterations[index] + 1, EMPTY_LOG.shape[1]), np.nan)
        kept_mask = np.ones(column_count, bool)
        return Solution(
            params, self.inverse[index], float(self.loglik[index]), log, kept_mask,
            penalty=float(self.penalty[index]), firth=bool(self.firth[index]), shares_coding=True,
        )  # fmt: skip

    def put_solution(self, index: int, solution: Solution) -> None:
        """Store a single fit's `solution` at `index`. `df` is unchanged."""
        if solution.boundary is not None:
            self.undefined_mask[index] = solution.boundary.affected_mask
        self.coef[index], self.finite_params[index] = solution.estimates, solution.params
        self.loglik[index], self.penalty[index] = solution.loglik, solution.penalty
        self.status[index], self.firth[index] = solution.status.code, solution.firth
        self.inverse[index] = solution.inverse
        self.iterations[index] = max(len(solution.log) - 1, 0)
        self.separating_direction[index] = 0.0 if solution.separation is None else np.nan


def compute_predictors(x: Any, params: FloatArray) -> FloatArray:
    """Return the linear predictors without any offset, shape (members, rows).

    Args:
        x: Designs of shape (members, rows, columns), on the host or on the devices.
        params: Shape (members, parameters). Link shapes after the coefficients are ignored.
    """
    coef = params[:, : x.shape[2]]
    return apply_where_stored(lambda x: x.__array_namespace__().einsum("mnp,mp->mn", x, coef), x)


def compute_directional_limits(x: FloatArray, directions: FloatArray) -> FloatArray:
    """Return the limit of `t * x @ direction` as t → ∞ for each member, shape (members, rows).

    Args:
        x: Designs of shape (members, rows, columns).
        directions: Separating directions, shape (members, parameters).

    Returns:
        0 or ±inf, or NaN if the member's direction is unknown.
    """
    projections = project_rows(x, directions[:, : x.shape[2], None], _CANCELLATION_TOLERANCE)
    return (projections * np.where(projections == 0, 0, np.inf))[..., 0]


def concatenate_fields[T: tuple[Any, ...]](parts: Sequence[T]) -> T:
    """Concatenate named tuples of arrays field by field, along the first axis."""
    if len(parts) == 1:
        return parts[0]
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def get_status_labels(codes: NumericArray) -> NumericArray:
    """Return the string label of each `Status` code in `codes`."""
    return np.array([status.value for status in Status])[codes]


def count_statuses(codes: NumericArray) -> dict[str, int]:
    """Return the number of occurrences of every `Status` in `codes`, by label."""
    counts = np.bincount(codes, minlength=len(Status)).tolist()
    return dict(zip(map(str, Status), counts, strict=True))
