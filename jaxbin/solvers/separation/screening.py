"""Apply Farkas' lemma to many targets of one high-dimensional cone, by matrix products.

The constraints are scaled by their slacks at the cone's analytic center. In that metric, the least
squares weights of most targets are already non-negative, or give a counterexample at once.
Accelerated projections decide most of the others. Every certificate is verified without the
scaling, and a target that has none is left undecided.
"""

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.execution.threads import split_range

_CENTERING_STEPS, _CENTERED_DECREMENT = 12, 0.02  # The decrement is per constraint.
_MAX_PROJECTIONS = 60
_BLOCK_ELEMENTS = 2**20
_WEIGHT_MARGIN = 0.02  # Relative to the weights' mean, so that the iterates become feasible.
_MAX_RESIDUAL, _MIN_VIOLATION = 1e-10, 1e-7


def screen_implications(
    constraints: FloatArray, targets: FloatArray, interior: FloatArray
) -> FloatArray:
    """Decide for each target whether `constraints @ d >= 0` implies `target @ d >= 0`.

    Args:
        constraints: Unit vectors of full column rank, of shape (rows, dimension).
        targets: Unit vectors, of shape (targets, dimension).
        interior: A direction that satisfies every constraint strictly.

    Returns:
        Shape (targets,): 1 if implied, 0 if not, and NaN if undecided.
    """
    center, scaled, gram = _find_center(constraints, interior)
    pseudoinverse, results = np.linalg.solve(gram, scaled.T), np.full(len(targets), np.nan)
    for block in split_range(0, len(targets), max(_BLOCK_ELEMENTS // len(constraints), 1)):
        weights, witnesses = _search_certificates(scaled, pseudoinverse, center, targets[block])
        residuals = np.linalg.norm(weights.clip(0) @ scaled - targets[block], axis=1)
        is_violated = np.vecdot(witnesses, targets[block]) < -_MIN_VIOLATION * np.linalg.norm(
            witnesses, axis=1
        )
        is_violated &= (witnesses @ constraints.T >= 0).all(axis=1)
        results[block] = np.select([residuals <= _MAX_RESIDUAL, is_violated], [1, 0], np.nan)
    return results


def _find_center(constraints: FloatArray, point: FloatArray) -> tuple[FloatArray, ...]:
    """Approximately maximize Σ (log slack - slack), by damped Newton steps from `point`.

    Returns:
        The point, the constraints divided by their slacks there, and the Gram matrix of those.
    """
    point = point / (constraints @ point).mean()
    for steps_left in reversed(range(_CENTERING_STEPS)):
        slacks = constraints @ point
        scaled = constraints / slacks[:, None]
        gram = scaled.T @ scaled
        gram[np.diag_indices_from(gram)] *= 1 + 1e-15  # So that it is never exactly singular.
        step = np.linalg.solve(gram, (1 - slacks) @ scaled)
        changes = scaled @ step
        if not steps_left or np.square(changes).mean() < _CENTERED_DECREMENT:
            break
        # A slack that is far too small only doubles in a full step, so longer ones are tried too.
        lengths = np.geomspace(0.05, 0.95, 8) / max(-changes.min(), 0.01)
        gains = np.log1p(np.outer(lengths, changes)).sum(axis=1) - lengths * (changes @ slacks)
        point = point + lengths[gains.argmax()] * step
    return point, scaled, gram


def _search_certificates(
    scaled: FloatArray, pseudoinverse: FloatArray, center: FloatArray, targets: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each target's last weights on the rows of `scaled`, and its last counterexample.

    The weights always reproduce the target, and move toward being non-negative. If they cannot,
    their negative part approaches the slacks of a counterexample.
    """
    final_weights, witnesses = targets @ pseudoinverse, np.zeros_like(targets)
    indices, totals = np.arange(len(targets)), targets @ center
    weights = previous = final_weights.copy()
    for iteration in range(_MAX_PROJECTIONS):
        deficits = (_WEIGHT_MARGIN / len(scaled) * totals[indices, None] - weights).clip(0)
        directions = (deficits if iteration else -weights) @ pseudoinverse.T
        slacks = directions @ scaled.T
        shifts = -slacks.min(axis=1) + 1e-6 * slacks.max(
            axis=1
        )  # Toward the center, into the cone.
        is_done: Mask = np.vecdot(directions, targets[indices]) + shifts * totals[indices] < 0
        is_done |= weights.min(axis=1) >= 0
        final_weights[indices], witnesses[indices] = weights, directions + shifts[:, None] * center
        if iteration:
            projected = weights + deficits - slacks
            weights = projected + (projected - previous) * (iteration / (iteration + 3))
            previous = projected
        if is_done.any():
            indices, weights, previous = indices[~is_done], weights[~is_done], previous[~is_done]
        if not indices.size:
            break
    return final_weights, witnesses
