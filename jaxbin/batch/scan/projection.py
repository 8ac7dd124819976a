"""Regress candidates on the null model's columns, for score tests and for first Newton steps.

That is cheap, because at the null model all candidates have the same working weights.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.links import Link
from jaxbin.execution.design_matrix import DesignMatrix, is_sparse
from jaxbin.execution.link_evaluation import compute_link_gradients
from jaxbin.execution.products import compute_cross_product
from jaxbin.execution.row_data import RowData
from jaxbin.execution.threads import split_range
from jaxbin.solvers.rank import compute_column_space

_TILE_CANDIDATES, _TILE_ROWS = 32, 4096  # A tile stays in cache, and starts no BLAS threads.
# A candidate has no result if the model's columns leave less of its sum of squares unexplained.
_MIN_RESIDUAL_FRACTION = 1e-6
_MAX_STEP = 8.0  # In standard errors. A longer step could overshoot.


class CandidateScores(NamedTuple):
    """Each field has a leading axis of candidates. Both are zero for a nearly aliased candidate."""

    z: FloatArray  # The signed root of Rao's statistic.
    # In whitened coefficients followed by the candidate's: the step of one standard error.
    unit_steps: FloatArray

    @property
    def first_steps(self) -> FloatArray:
        """The first step of Fisher scoring from the null model."""
        return self.unit_steps * self.z.clip(-_MAX_STEP, _MAX_STEP)[:, None]


class NullProjection(NamedTuple):
    """The null model, in coordinates where its expected information is the identity."""

    whitener: FloatArray  # (columns, columns). It converts these coordinates to coefficients.
    x: FloatArray  # (rows, columns). The design times `whitener`.
    eta: FloatArray
    weights: FloatArray  # The Fisher scoring weights, shape (rows,).
    score: FloatArray  # (columns,). It is zero unless the null model is penalized.
    factors: FloatArray  # (rows, columns + 1). The weighted `x`, then each row's score.

    @classmethod
    def from_null_model(cls, link: Link, data: RowData, coef: FloatArray) -> NullProjection | None:
        """Return None if the information at `coef` is singular. `link` must have no shapes."""
        (successes, failures), eta = data.response, data.compute_predictor(coef)
        success_slopes, failure_slopes = compute_link_gradients(link, eta, ())[:, 0]
        weights = -success_slopes * failure_slopes * np.add(successes, failures, dtype=float)
        scores, x = success_slopes * successes + failure_slopes * failures, data.x.read(slice(None))
        dense = DesignMatrix((x,))
        space = compute_column_space(dense, data.present_mask, scales=np.sqrt(weights))
        if not space.kept_mask.all():
            return None
        x = dense.change_basis(space.whitener).read(slice(None)).copy(order="C")
        factors = np.column_stack([x * weights[:, None], scores])
        return cls(space.whitener, x, eta, weights, np.einsum("i,ij->j", scores, x), factors)

    def __call__(self, values: Any, missing_mask: Any) -> CandidateScores:
        """Return the scores of candidates, given the results of `Candidates.read_values`.

        Missing entries are imputed, so an incomplete candidate's results are only approximate.
        """
        if is_sparse(values):
            values = values.astype(float)
            sums, squares = values @ self.factors, values.power(2) @ self.weights
        else:
            sums, squares = self._sum_dense(values, missing_mask)
        slopes = sums[:, :-1]
        information = squares - np.vecdot(slopes, slopes)
        is_independent = information > _MIN_RESIDUAL_FRACTION * squares
        std_errors = np.where(is_independent, information**-0.5, np.nan)
        z = (sums[:, -1] - slopes @ self.score) * std_errors
        unit_steps = np.column_stack([-slopes, np.ones(len(slopes))]) * std_errors[:, None]
        return CandidateScores(np.nan_to_num(z), np.nan_to_num(unit_steps))

    def _sum_dense(self, values: Any, missing_mask: Any) -> tuple[FloatArray, FloatArray]:
        if missing_mask is not None:
            means = values.sum(axis=1, dtype=float) / np.count_nonzero(~missing_mask, axis=1)
        sums, squares = np.zeros((len(values), self.factors.shape[1])), np.zeros(len(values))
        for members in split_range(0, len(values), _TILE_CANDIDATES):
            for rows in split_range(0, self.weights.size, _TILE_ROWS):
                block = values[members, rows].T.astype(float)
                if missing_mask is not None:
                    np.copyto(block, means[members], where=missing_mask[members, rows].T)
                sums[members] += compute_cross_product(block, self.factors[rows])
                squares[members] += compute_cross_product(
                    np.square(block, out=block), self.weights[rows, None]
                )[:, 0]
        return sums, squares
