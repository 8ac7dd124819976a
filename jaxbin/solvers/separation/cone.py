"""The polyhedral cone of separating directions: all d with `constraints @ d >= 0`."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.optimize import linprog, lsq_linear, nnls

from jaxbin.array_types import FloatArray, Mask
from jaxbin.errors import ConvergenceError
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.solvers.rank import compute_r_factor
from jaxbin.solvers.separation.screening import screen_implications

# Constraints are unit vectors in whitened coordinates, so the tolerances are dimensionless.
MIN_STRICT_MARGIN = 1e-8  # A constraint whose margin exceeds this is satisfied strictly.
_FEASIBILITY_TOLERANCE = 1e-10
_WORKING_SET_INCREMENT = 200  # SciPy's solvers get a subset of the constraints, grown on demand.
_MAX_SHARED_CERTIFICATES = 32
MAX_LOW_DIMENSION = 6  # Above this, screening is faster than solving for each target.
_MAX_SCREENED_ROWS_PER_DIMENSION = 500
_CERTIFICATE_SAFETY_FACTOR = 1e6


@dataclass(frozen=True)
class Cone:
    """A cone whose constraints are stored whitened and normalized."""

    constraints: FloatArray  # Shape (constraints, dimension).
    whitener: FloatArray  # `f @ whitener` is the linear function f in the constraints' coordinates.
    row_indices: Any  # The constraint of each input row. A slice, unless duplicates were dropped.
    rounding_error: float  # The rounding error of the input rows, as amplified by whitening.
    hint: Any = None  # A whitened unit direction that is probably in the interior.

    @classmethod
    def from_rows(cls, rows: Any, hint: FloatArray | None = None) -> Cone:
        """Build the cone of non-zero `rows`, dense or sparse, which must have full column rank.

        `hint` is a direction to try first, which may make linear programming unnecessary.
        """
        row_indices = slice(None)
        if is_sparse(rows):
            first_indices, row_indices = find_unique_rows(rows)
            rows = rows[first_indices].toarray()
        scale = np.abs(rows).max(axis=0)
        r_factor = compute_r_factor(normalize_rows(rows / scale))
        whitener = np.linalg.inv(r_factor) / scale[:, None]
        condition = np.abs(r_factor).max() * np.abs(whitener * scale[:, None]).max()
        hint = None if hint is None else normalize_rows(r_factor @ (hint * scale))
        return cls(
            normalize_rows(rows @ whitener), whitener, row_indices, float(1e-14 * condition), hint
        )

    def find_strict_rows(self) -> Mask:
        """Return a mask of the input rows that some direction in the cone satisfies strictly."""
        margins = self.constraints @ self.hint
        is_strict = (margins > MIN_STRICT_MARGIN) & (margins.min() >= -_FEASIBILITY_TOLERANCE)
        is_strict |= self._is_simplicial
        # A strict row stays strict under a small enough further step, so it can be dropped.
        while not is_strict.all():
            newly_strict = _maximize_total_margin(self.constraints[~is_strict]) > MIN_STRICT_MARGIN
            if not newly_strict.any():
                break
            is_strict[~is_strict] = newly_strict
        return is_strict[self.row_indices]

    def find_central_direction(self) -> FloatArray:
        """Return the direction that maximizes the smallest margin."""
        return self.whitener @ self._center

    def compute_signs(self, functions: FloatArray) -> FloatArray:
        """Return the sign of `f @ d` in the cone's interior, or NaN if it varies with d.

        `functions` has one non-zero row f for each result.
        """
        targets = normalize_rows(functions @ self.whitener)
        if len(self.whitener) == 1:
            return np.sign(targets @ self.constraints.mean(axis=0))
        if self._is_simplicial:
            weights = np.linalg.solve(self.constraints.T, targets.T)
            tolerance = self._compute_tolerance(weights)
            has_sign = [(sign * weights >= -tolerance).all(axis=0) for sign in (1, -1)]
            return np.select(has_sign, [1.0, -1.0], np.nan)
        first_indices, inverse_indices = find_unique_rows(targets)
        targets = targets[first_indices]
        point = self.hint if self._is_interior(self.hint) else self._center
        signs, is_implied = np.where(targets @ point < 0, -1.0, 1.0), np.full(len(targets), np.nan)
        targets, (row_count, dimension) = targets * signs[:, None], self.constraints.shape
        is_wide = row_count <= _MAX_SCREENED_ROWS_PER_DIMENSION * dimension
        if (is_interior := self._is_interior(point)) and is_wide and dimension > MAX_LOW_DIMENSION:
            is_implied = screen_implications(self.constraints, targets, point)
        is_pending = np.isnan(is_implied)
        is_implied[is_pending] = self._find_nonnegative(targets[is_pending])
        if not is_interior:  # Otherwise only the sign at `point` can be constant.
            is_pending = is_implied == 0
            is_implied[is_pending] = -1.0 * self._find_nonnegative(-targets[is_pending])
        return np.where(is_implied, signs * is_implied, np.nan)[inverse_indices]

    def _is_interior(self, direction: FloatArray | None) -> bool:
        return direction is not None and (self.constraints @ direction).min() > MIN_STRICT_MARGIN

    @cached_property
    def _center(self) -> FloatArray:
        """The whitened maximum-margin direction, by Lawson and Hanson's least-distance program."""
        working_set = _sample_working_set(*self.constraints.shape)
        while True:
            rows = self.constraints[working_set]
            augmented = np.column_stack([rows, np.ones(len(rows))])
            weights = _solve_nnls(augmented, np.eye(1, augmented.shape[1], rows.shape[1])[0])
            margins = self.constraints @ (direction := normalize_rows(weights @ rows))
            violated = _find_violated(margins - margins[working_set].min(), working_set)
            if not violated.size:
                return direction
            working_set = np.concatenate([working_set, violated])

    @property
    def _is_simplicial(self) -> bool:
        """Whether the constraints are linearly independent, as those of a factor's levels are."""
        return len(self.constraints) == len(self.whitener)

    def _compute_tolerance(self, weights: FloatArray) -> Any:
        """Bound the rounding error of a combination of the constraints with these `weights`."""
        error = self.rounding_error * np.abs(weights).sum(axis=0)
        return np.clip(error, _FEASIBILITY_TOLERANCE, MIN_STRICT_MARGIN)

    def _find_nonnegative(self, targets: FloatArray) -> Mask:
        """Return a mask of the `targets` that are non-negative on the whole cone.

        By Farkas' lemma, those are the non-negative combinations of the constraints.
        """
        is_nonnegative, is_pending = np.zeros(len(targets), bool), np.ones(len(targets), bool)
        working_set, certificate_count = _sample_working_set(*self.constraints.shape), 0
        # In few dimensions, one certificate decides most of the later targets too.
        shared_count = _MAX_SHARED_CERTIFICATES * (len(targets) > len(self.whitener))
        for i, target in enumerate(targets):
            while is_pending[i]:
                rows = self.constraints[working_set]
                weights = _solve_nnls(rows, target)
                distance = np.linalg.norm(residual := weights @ rows - target)
                scope = slice(i, None if certificate_count < shared_count else i + 1)
                if distance <= (tolerance := self._compute_tolerance(weights)):
                    is_decided = np.r_[
                        True, _is_in_conic_hull(rows[weights > 0], targets[scope][1:], tolerance)
                    ]
                    is_nonnegative[scope] |= is_decided & is_pending[scope]
                else:
                    witness = residual / distance
                    margins = self.constraints @ witness
                    if (violated := _find_violated(margins, working_set)).size:
                        working_set = np.concatenate([working_set, violated])
                        continue
                    # A small residual gives an inexact witness, which may lie outside the cone.
                    threshold = (
                        _CERTIFICATE_SAFETY_FACTOR * min(margins.min(), 0) - MIN_STRICT_MARGIN
                    )
                    is_decided = targets[scope] @ witness < threshold
                    is_decided[0] = True
                is_pending[scope] &= ~is_decided
                certificate_count += 1
        return is_nonnegative


def _maximize_total_margin(constraints: FloatArray) -> FloatArray:
    """Return `constraints @ d` for the d in the cone, with |d| <= 1, that maximizes their sum."""
    objective, working_set = -constraints.sum(axis=0), _sample_working_set(*constraints.shape)
    options = {"primal_feasibility_tolerance": _FEASIBILITY_TOLERANCE}
    while True:
        a_ub, b_ub = -constraints[working_set], np.zeros(working_set.size)
        result = linprog(objective, a_ub, b_ub, bounds=(-1, 1), options=options)
        if not result.success:
            raise ConvergenceError(
                f"The check for separation failed: {result.message} "
                "Look for nearly collinear columns, or for extreme values."
            )
        margins: FloatArray = constraints @ result.x
        if not (violated := _find_violated(margins, working_set)).size:
            return margins
        working_set = np.concatenate([working_set, violated])


def _solve_nnls(rows: FloatArray, target: FloatArray) -> FloatArray:
    """Return the non-negative weights that minimize the norm of `weights @ rows - target`."""
    # nnls is fast, but on degenerate problems it may raise or stop early, so the KKT conditions
    # are checked, with BVLS as the fallback.
    with suppress(RuntimeError):
        weights: FloatArray = nnls(rows.T, target)[0]
        residual = weights @ rows - target
        distance = float(np.linalg.norm(residual))
        kkt_slack = min(float((rows @ residual).min()), float(-residual @ (weights @ rows)))
        if distance <= MIN_STRICT_MARGIN or kkt_slack > -_FEASIBILITY_TOLERANCE * distance:
            return weights
    return np.asarray(lsq_linear(rows.T, target, (0, np.inf), "bvls", tol=1e-14).x)


def _is_in_conic_hull(generators: FloatArray, targets: FloatArray, tolerance: float) -> Mask:
    """Whether clipped least-squares weights on `generators` reproduce each of the `targets`."""
    if not len(targets):
        return np.zeros(0, bool)
    weights = targets @ np.linalg.pinv(generators)
    return np.asarray(np.linalg.norm(weights.clip(0) @ generators - targets, axis=1) <= tolerance)


def _sample_working_set(constraint_count: int, dimension: int) -> np.ndarray:
    stride = constraint_count // max(_WORKING_SET_INCREMENT, 2 * dimension)
    return np.arange(0, constraint_count, max(stride, 1))


def _find_violated(margins: FloatArray, working_set: np.ndarray) -> np.ndarray:
    """Return the indices of the most violated constraints outside `working_set`."""
    violated = np.flatnonzero(margins < -_FEASIBILITY_TOLERANCE)
    indices = np.setdiff1d(violated, working_set, assume_unique=True)
    return indices[np.argsort(margins[indices])[:_WORKING_SET_INCREMENT]]


def find_unique_rows(rows: Any) -> tuple[Any, Any]:
    """Return `np.unique`'s index and inverse for dense or sparse `rows`, by random projection."""
    weights = np.random.default_rng(0).standard_normal(rows.shape[1])
    return np.unique(rows @ weights, return_index=True, return_inverse=True)[1:]


def normalize_rows(rows: FloatArray) -> FloatArray:
    """Scale `rows` to unit Euclidean norm along the last axis. Zero rows stay zero."""
    norms = np.sqrt(np.einsum("...i,...i->...", rows, rows))[..., None]
    return rows / np.where(norms > 0, norms, 1)
