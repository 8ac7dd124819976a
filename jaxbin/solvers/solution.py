"""The solution of a fit, and the estimates and linear predictors that follow from it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.newton import IterationRecord
from jaxbin.errors import ConvergenceError, InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.row_data import RowData
from jaxbin.solvers.rank import ALIAS_TOLERANCE, project_rows
from jaxbin.solvers.separation.cone import find_unique_rows
from jaxbin.solvers.separation.detection import Separation
from jaxbin.solvers.state import SolverResult

EMPTY_LOG = np.zeros((0, len(IterationRecord._fields)))  # For a solution that took no iteration.


class Status(StrEnum):
    """How a fit ended. Each member compares equal to its string value."""

    CONVERGED = "converged"
    SEPARATED = "separated"
    NOT_CONVERGED = "not_converged"
    INVALID = "invalid"

    @property
    def code(self) -> int:
        """The index of this member, which a batch stores in place of the string."""
        return list(Status).index(self)


class Boundary(NamedTuple):
    """The rows whose probability is 0 or 1 at the maximum, under the log or identity link."""

    row_count: int
    affected_mask: Mask  # The coefficients that those rows constrain, which have no valid error.


class GroupEstimates(NamedTuple):
    """What a model of grouped rows estimates besides its coefficients."""

    row_mask: Mask  # The rows that remain without any groups that have a constant outcome.
    # Absorbed effects: each row's linear predictor, which is infinite if it was dropped.
    eta: Any = None
    is_corrected: bool = False  # Whether the coefficients are corrected for bias.
    # Otherwise: each group's score, (groups, parameters), and the inverse information. Their
    # parameters are the coefficients, or their coordinates in any `basis`, and then any `sd`.
    scores: Any = None
    joint_inverse: Any = None
    basis: Any = None
    modes: Any = None  # Each group's intercept. A random one is in units of `sd`.
    sd: float = np.nan
    node_count: int = 0


@dataclass(frozen=True)
class Solution:
    """A maximum of the likelihood or, under separation, the finite part of its limit."""

    params: FloatArray  # The coefficients, zero where not estimated, then the link's shapes.
    inverse: FloatArray  # The inverse information, zero where not estimated.
    loglik: float  # Without the binomial coefficients and without `penalty`.
    log: FloatArray  # Each row is an `IterationRecord`.
    kept_mask: Mask  # (columns,). The columns that are not aliased.
    aliases: FloatArray | None = None  # (columns, aliased). A basis of the null space of X.
    separation: Separation | None = None
    separated_loglik: float = 0.0  # The separated rows' contribution to `loglik`.
    penalty: float = 0.0
    firth: bool = False
    unpenalized_decrement: float = 0.0  # As in `penalties.Optimum`.
    # `root @ root.T` is `inverse`. It is set if `inverse` is too ill-conditioned to compute with.
    root: FloatArray | None = None
    boundary: Boundary | None = None  # If set, `inverse` holds its rows fixed.
    groups: GroupEstimates | None = None
    # The remaining fields apply to batch members. A member shares the coding of its columns with
    # the batch, so it cannot drop an aliased column and reinterpret the other coefficients.
    shares_coding: bool = False
    used_firth_fallback: bool = (
        False  # Whether it was refitted with Firth's penalty because of separation.
    )
    failure: InputError | ConvergenceError | None = None

    @classmethod
    def from_result(
        cls,
        result: SolverResult,
        kept_mask: Mask,
        aliases: FloatArray | None = None,
        firth: bool = False,
    ) -> Solution:
        """Return the solution at which the iteration ended, with no separation."""
        return cls(
            result.params, result.inverse, result.loglik, result.log, kept_mask, aliases,
            penalty=result.penalty, firth=firth, root=result.root,
            unpenalized_decrement=result.unpenalized_decrement,
        )  # fmt: skip

    @classmethod
    def from_error(
        cls, column_count: int, shape_count: int, error: InputError | ConvergenceError
    ) -> Solution:
        """Return an all-NaN solution for a batch member whose fit raised `error`."""
        nans = np.full((column_count + shape_count,) * 2, np.nan)
        return cls(nans[0], nans, np.nan, EMPTY_LOG, np.ones(column_count, bool), failure=error)

    @property
    def status(self) -> Status:
        if self.failure is not None:
            return Status.INVALID if isinstance(self.failure, InputError) else Status.NOT_CONVERGED
        is_separated = self.used_firth_fallback or self.separation is not None
        return Status.SEPARATED if is_separated else Status.CONVERGED

    @property
    def objective(self) -> float:
        """The penalized log-likelihood, which is the value that was maximized."""
        return self.loglik + self.penalty

    @property
    def coef(self) -> FloatArray:
        """The finite coefficients, of shape (columns,). `estimates` adds their limits."""
        return self.params[: self.kept_mask.size]

    @property
    def shapes(self) -> FloatArray:
        return self.params[self.kept_mask.size :]

    @property
    def estimated_mask(self) -> Mask:
        """The columns that are not aliased, then the shapes that the rows identify."""
        return np.concatenate([self.kept_mask, self.inverse.diagonal()[self.kept_mask.size :] != 0])

    @property
    def rank(self) -> int:
        return int(self.estimated_mask.sum())

    @property
    def is_regular(self) -> bool:
        """Whether every linear function of the coefficients has a finite estimate."""
        return self.separation is None and self.aliases is None

    @property
    def limit_dependent_mask(self) -> Mask:
        """The columns on which a row's limit depends. Undefined if `is_regular`."""
        bases = self.aliases, None if self.separation is None else self.separation.directions
        return np.asarray(np.hstack([basis for basis in bases if basis is not None]).any(axis=1))

    @cached_property
    def estimates(self) -> FloatArray:
        """The parameters, with ±inf for those that diverge and NaN for the undetermined."""
        estimates = self.params.copy()
        coef = estimates[: self.kept_mask.size]
        if self.separation is not None:
            coef += self.separation.compute_limits(np.eye(coef.size))
        if self.aliases is not None or self.shapes.size:
            estimates[~self.estimated_mask] = np.nan
        if self.shares_coding and self.aliases is not None:
            coef[self.aliases.any(axis=1)] = np.nan
        return estimates

    def compute_limits(self, functions: FloatArray) -> FloatArray:
        """Return what to add to `functions @ coef`: 0, ±inf, or NaN where it is undetermined.

        `functions` has shape (functions, columns), and the result has shape (functions,).
        """
        limits = np.zeros(len(functions))
        if self.aliases is not None:
            limits[project_rows(functions, self.aliases, ALIAS_TOLERANCE).any(axis=1)] = np.nan
        if self.separation is not None:
            limits[limits == 0] = self.separation.compute_limits(functions[limits == 0])
        return limits

    def compute_predictor(self, x: DesignMatrix, offset: FloatArray | None) -> FloatArray:
        """Return each row's linear predictor or its limit, and NaN where it is undetermined."""
        eta = x @ self.coef
        if not self.is_regular and len(x):
            unique_indices: Any = slice(None)
            # Sparse rows are expensive to densify, and tend to repeat in the relevant columns.
            if x.is_sparse:
                relevant = x.select_columns(self.limit_dependent_mask).to_sparse()
                first_indices, unique_indices = find_unique_rows(relevant)
                x = x.take(first_indices)
            limits = [self.compute_limits(block) for _, block in x.iterate_blocks()]
            eta += np.concatenate(limits)[unique_indices]
        return eta if offset is None else eta + offset

    def add_separation(self, separation: Separation | None, loglik: float) -> Solution:
        """Return this solution extended to the separated rows, which contribute `loglik`."""
        total = self.loglik + loglik
        return replace(self, loglik=total, separation=separation, separated_loglik=loglik)

    def change_basis(self, basis: FloatArray) -> Solution:
        """Return this solution with groups for the coefficients `basis @ self.params`."""
        assert self.groups is not None
        root = basis @ np.linalg.cholesky(self.inverse)
        groups = self.groups._replace(basis=basis)
        return replace(
            self, params=basis @ self.params, inverse=root @ root.T, root=root, groups=groups
        )

    def restrict_to_rows(self, block: RowData) -> Solution:
        """Return this solution for `block`, a subset of the rows to which it was fitted."""
        return replace(self, separation=self.separation and self.separation.restrict_to_rows(block))

    def embed_columns(self, column_mask: Mask, fixed_coef: FloatArray) -> Solution:
        """Extend a solution for the columns in `column_mask`, the others fixed at `fixed_coef`."""
        parameter_mask = np.r_[column_mask, np.ones(self.shapes.size, bool)]
        embedding, separation = np.eye(parameter_mask.size)[:, parameter_mask], self.separation
        coef_embedding = embedding[: column_mask.size, : column_mask.sum()]
        if separation is not None:
            separation = replace(separation, directions=coef_embedding @ separation.directions)
        if (boundary := self.boundary) is not None:
            boundary = boundary._replace(affected_mask=embedding @ boundary.affected_mask > 0)
        origin = np.r_[np.where(column_mask, 0, fixed_coef), 0 * self.shapes]
        return replace(
            self,
            params=embedding @ self.params + origin,
            inverse=embedding @ self.inverse @ embedding.T,
            kept_mask=(coef_embedding @ self.kept_mask > 0) | ~column_mask,
            aliases=None if self.aliases is None else coef_embedding @ self.aliases,
            separation=separation,
            boundary=boundary,
            root=None if self.root is None else embedding @ self.root,
        )


def mask_covariance(inverse: FloatArray, estimates: FloatArray) -> FloatArray:
    """Return `inverse` symmetrized, with NaN in the rows and columns of non-finite `estimates`.

    The shapes are (..., parameters, parameters) and (..., parameters).
    """
    covariance, finite_mask = (inverse + inverse.mT) / 2, np.isfinite(estimates)
    if not finite_mask.all():
        covariance[~(finite_mask[..., None] & finite_mask[..., None, :])] = np.nan
    return covariance
