"""A vectorized simplex method that applies Farkas' lemma to many small cones at once.

A batch has thousands of cones, too many to call a linear programming solver for each.
"""

import numpy as np

from jaxbin.array_types import FloatArray

_ZERO_TOLERANCE = 1e-11
_MIN_INFEASIBILITY = 1e-7
_MIN_PIVOT = 1e-9


def decide_implications(constraints: FloatArray, targets: FloatArray) -> FloatArray:
    """Decide for each target whether `constraints @ d >= 0` implies `target @ d >= 0`.

    Phase one of the simplex method writes the target as a non-negative combination of the
    constraints. If that is infeasible, the dual variables give a counterexample d.

    Args:
        constraints: Shape (cones, rows, dimension). Each vector has norm 1 or 0.
        targets: Shape (cones, targets, dimension). Each vector has norm 1 or 0.

    Returns:
        Shape (cones, targets): 1 if implied, 0 if not, and NaN if numerically undecided.
    """
    cone_count, _, dimension = targets.shape
    results, indices = np.full(targets.shape[:2], np.nan), np.arange(cone_count)
    # The inverse of the basis, the basic variables' values, and 1 for those that are artificial.
    inverse = np.eye(dimension) * np.where(targets < 0, -1.0, 1.0)[..., None]
    values, artificial = np.abs(targets), np.ones_like(targets)
    for _ in range(20 + 10 * dimension):
        duals = np.einsum("cti,ctij->ctj", artificial, inverse)
        entering_index = (duals @ constraints.mT).argmax(axis=2)
        entering = constraints[np.arange(len(indices))[:, None], entering_index]
        dual_norm = np.sqrt(_dot(duals, duals))
        is_feasible = _dot(artificial, values) <= _ZERO_TOLERANCE
        is_optimal = _dot(duals, entering) <= _ZERO_TOLERANCE * dual_norm
        is_infeasible = is_optimal & (_dot(duals, targets) > _MIN_INFEASIBILITY * dual_norm)
        results[indices] = np.where(is_feasible, 1, np.where(is_infeasible, 0, np.nan))

        column = np.einsum("ctij,ctj->cti", inverse, entering)
        ratios = np.where(column > _MIN_PIVOT, values / column, np.inf)
        leaving = ratios.argmin(axis=2)[..., None] == np.arange(dimension)
        leaving &= ~(is_feasible | is_optimal)[..., None] & (column > _MIN_PIVOT)
        has_pivot = leaving.any(axis=2)
        if not has_pivot.any():
            break
        pivot = np.where(has_pivot, _dot(column, leaving), np.inf)[..., None]
        multipliers = (column - leaving) / pivot
        values = np.maximum(values - multipliers * _dot(values, leaving)[..., None], 0)
        pivot_row = np.einsum("cti,ctij->ctj", leaving, inverse)
        inverse = inverse - multipliers[..., None] * pivot_row[:, :, None]
        artificial = artificial * ~leaving
        if (is_active := has_pivot.any(axis=1)).mean() < 0.7:  # Drop the finished cones.
            indices, constraints, targets = (a[is_active] for a in (indices, constraints, targets))
            inverse, values, artificial = (a[is_active] for a in (inverse, values, artificial))
    return results


def _dot(a: FloatArray, b: np.ndarray) -> FloatArray:
    return np.einsum("...i,...i->...", a, b)
