"""The aliases and the separating cones of many batch members, as stacked arrays.

This gives the results of `rank` and `detection`, but only where a cheap conjecture can be verified:
that the unsaturated rows determine all but a few directions, and that the coefficients' component
in those directions separates the data. A member for which the conjecture fails is left undecided.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.threads import split_range
from jaxbin.solvers.rank import ALIAS_TOLERANCE, project_rows
from jaxbin.solvers.separation.cone import (
    MAX_LOW_DIMENSION,
    MIN_STRICT_MARGIN,
    Cone,
    normalize_rows,
)
from jaxbin.solvers.separation.detection import CANCELLATION_TOLERANCE
from jaxbin.solvers.separation.simplex import decide_implications

# The threshold on a squared residual, which is too imprecise for a proof. It only proposes null
# vectors, which are then verified against the rows.
_MIN_SQUARED_RESIDUAL = 1e-10
_ZERO_TOLERANCE = 1e-9  # Smaller entries of a null vector are rounding errors.
_MAX_SIMPLEX_PAIRS = 2**16  # Of a constraint and a function, in one cone.
_SIMPLEX_BLOCK_ELEMENTS = 2**19


class MemberCones(NamedTuple):
    """Each field has a leading member axis, and is valid only where `decided_mask` is true.

    The bases are padded with vectors of zeros at the end.
    """

    decided_mask: Mask  # (members,)
    separated_mask: Mask  # (members, rows)
    kept_mask: Mask  # (members, columns). Those, from left to right, that the other rows identify.
    coef: FloatArray  # (members, columns). The same predictors for those rows, from those columns.
    aliases: FloatArray  # (members, columns, any). A basis of the null space of all rows.
    directions: FloatArray  # (members, columns, dimension). As in `Separation`.
    constraints: FloatArray  # (members, rows, dimension). The separated rows' unit margins, or 0.
    interior: FloatArray  # (members, dimension). It satisfies every constraint strictly.

    @classmethod
    def from_iterates(
        cls,
        data: BatchData,
        x: FloatArray,
        coef: FloatArray,
        saturated: Mask,
        fixed_mask: Any = False,
    ) -> MemberCones:
        """Try to prove that each member of `data` is aliased or separated.

        Args:
            data: The members.
            x: Their dense designs, of shape (members or 1, rows, columns).
            coef: The last iterates, or separating directions, of shape (members, columns).
            saturated: The rows that `coef` predicts almost perfectly, of shape (members, rows).
            fixed_mask: The columns that serve as an offset, of shape (columns,).
        """
        present, fixed_mask = data.present_mask, np.broadcast_to(fixed_mask, x.shape[2])
        unsaturated = present & ~saturated
        (unaliased, aliases), (kept, null) = (
            _compute_null_spaces(x, mask, fixed_mask) for mask in (present, unsaturated)
        )
        coef = coef - np.matvec(aliases, coef)
        aliases, _ = _select_vectors(aliases, ~unaliased, coef)
        directions, hint = _select_vectors(null, unaliased & ~kept, coef)

        margins = project_rows(x, directions, CANCELLATION_TOLERANCE)
        moved = margins.any(axis=2)
        # Between these tolerances, only the single fit's test can tell zero from a small margin.
        ambiguous = ~moved & project_rows(x, directions, CANCELLATION_TOLERANCE / 30).any(axis=2)
        if not unaliased.all():
            ambiguous |= project_rows(x, aliases, CANCELLATION_TOLERANCE / 30).any(axis=2)
        separated = moved & saturated
        margins *= (np.where(data.response.successes > 0, 1.0, -1.0) * separated)[..., None]
        scale = np.sqrt(np.einsum("mnq,mnq->mq", margins, margins))
        is_unbounded = (scale == 0) & directions.any(axis=1)
        scale[scale == 0] = 1
        constraints, interior = normalize_rows(margins / scale[:, None]), hint * scale
        strict = np.matvec(constraints, normalize_rows(interior)) > MIN_STRICT_MARGIN
        decided = ~(moved & unsaturated | separated & ~strict | ambiguous & present).any(axis=1)
        decided &= ~kept.all(axis=1) & ~(is_unbounded.any(axis=1) | (kept & ~unaliased).any(axis=1))
        decided &= np.isfinite(null.sum(axis=(1, 2)) + aliases.sum(axis=(1, 2)))
        coef = coef - np.matvec(directions, hint)
        directions = directions / scale[:, None]
        return cls(decided, separated, kept, coef, aliases, directions, constraints, interior)

    @property
    def separating_direction(self) -> FloatArray:
        """For each member, a direction that moves every separated row and no other."""
        return project_rows(self.directions, self.interior[..., None], CANCELLATION_TOLERANCE)[
            ..., 0
        ]

    @property
    def undetermined_mask(self) -> Mask:
        """The coefficients that have no finite estimate, of shape (members, columns)."""
        return np.asarray(self.aliases.any(axis=2) | self.directions.any(axis=2))

    def take(self, members: Any) -> MemberCones:
        """Return the members that `members`, a mask or an index array, selects."""
        return MemberCones._make(field[members] for field in self)

    def compute_limits(self, functions: FloatArray) -> FloatArray:
        """Return each decided member's `Solution.compute_limits`, of shape (members, functions).

        `functions` has shape (members or 1, functions, columns).
        """
        is_aliased = project_rows(functions, self.aliases, ALIAS_TOLERANCE).any(axis=2)
        projections = project_rows(functions, self.directions, CANCELLATION_TOLERANCE)
        is_moved = projections.any(axis=2) & ~is_aliased & np.isfinite(projections).all(axis=2)
        targets = normalize_rows(np.where(is_moved[..., None], projections, 0))
        signs = np.sign(np.matvec(targets, self.interior))
        dimensions = self.directions.any(axis=1).sum(axis=1)
        is_implied = np.where(is_moved & (self.decided_mask & (dimensions > 1))[:, None], np.nan, 1)
        self._decide_low_dimensions(targets * signs[..., None], dimensions, is_implied)
        signs[is_implied == 0] = np.nan
        for member in np.flatnonzero(np.isnan(is_implied).any(axis=1)):
            is_pending, used = np.isnan(is_implied[member]), slice(dimensions[member])
            rows = self.constraints[member, self.separated_mask[member], used]
            cone = Cone.from_rows(rows, self.interior[member, used])
            signs[member, is_pending] = cone.compute_signs(targets[member, is_pending, used])
        with np.errstate(invalid="ignore"):
            return np.where(is_aliased, np.nan, np.where(is_moved, signs * np.inf, 0))

    def _decide_low_dimensions(
        self, targets: FloatArray, dimensions: Any, results: FloatArray
    ) -> None:
        """Replace the NaN `results` of the small cones with those of `decide_implications`."""
        pair_count = self.constraints.shape[1] * targets.shape[1]
        is_small = (dimensions <= MAX_LOW_DIMENSION) & (pair_count <= _MAX_SIMPLEX_PAIRS)
        members = np.flatnonzero(is_small & np.isnan(results).any(axis=1))
        members = members[np.argsort(dimensions[members], stable=True)]
        block_size = (
            _SIMPLEX_BLOCK_ELEMENTS // (pair_count + targets.shape[1] * MAX_LOW_DIMENSION**2) + 1
        )
        for block in (members[span] for span in split_range(0, members.size, block_size)):
            used = slice(dimensions[block[-1]])
            with np.errstate(all="ignore"):
                results[block] = decide_implications(
                    self.constraints[block, :, used], targets[block, :, used]
                )


def _compute_null_spaces(
    x: FloatArray, row_mask: Mask, fixed_mask: Mask
) -> tuple[Mask, FloatArray]:
    """Run Gram-Schmidt on each member's rows in `row_mask`, ignoring the columns in `fixed_mask`.

    Returns:
        A mask of the independent columns, and matrices of shape (members, columns, columns). Their
        column j is zero if j is independent, and is otherwise a null vector with 1 at index j.
    """
    gram = (x.mT * row_mask[:, None]) @ x * np.outer(~fixed_mask, ~fixed_mask) + np.diag(fixed_mask)
    norms = np.sqrt(gram.diagonal(axis1=1, axis2=2))
    norms = np.where(norms > 0, norms, 1)
    gram = gram / norms[:, None] / norms[..., None]
    kept, whitener, null = np.zeros(norms.shape, bool), np.zeros_like(gram), np.zeros_like(gram)
    for j in range(gram.shape[1]):
        # The linear combination of columns that is the residual of column j on the earlier ones.
        vector = -np.matvec(whitener[..., :j], np.vecmat(gram[:, j], whitener[..., :j]))
        vector[:, j] = 1
        squared_residual = np.vecdot(vector, np.matvec(gram, vector))
        kept[:, j] = squared_residual > _MIN_SQUARED_RESIDUAL * np.vecdot(vector, vector)
        whitener[..., j] = vector / np.sqrt(np.where(kept[:, j], squared_residual, np.inf))[:, None]
        null[..., j] = vector * (~kept[:, j, None] & (np.abs(vector) > _ZERO_TOLERANCE))
    return kept, null / norms[..., None] * norms[:, None]


def _select_vectors(
    null: FloatArray, mask: Mask, coef: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the null vectors and the coefficients of the columns in `mask`, padded with zeros."""
    indices = np.argsort(~mask, axis=1, stable=True)[:, : max(mask.sum(axis=1).max(), 1)]
    vectors = np.take_along_axis(null * mask[:, None], indices[:, None], 2)
    return vectors, np.take_along_axis(coef * mask, indices, 1)
