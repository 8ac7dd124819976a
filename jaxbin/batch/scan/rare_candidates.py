"""Fit candidates that are zero in most rows, in time that depends only on their other rows.

A member's likelihood is the null model's over all rows, which `NullExpansion` supplies, plus two
corrections. The rows in which the candidate is nonzero or missing are subtracted, by negative
weights. Then its carriers are added with their values. A candidate is left to the dense solver
unless its fit converges and the expansion is accurate there.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.batch.driver import BatchDriver, BatchResult, WarmStart
from jaxbin.batch.estimates import concatenate_fields
from jaxbin.batch.scan.expansion import NullExpansion
from jaxbin.batch.scan.projection import NullProjection
from jaxbin.core.newton import TOLERANCE, StoppingCriteria, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import (
    MIN_RESTART_GAIN,
    RESTART_FRACTIONS,
    UNPENALIZED_STEPS,
    FirthPenalty,
)
from jaxbin.core.protocols import scale_response
from jaxbin.data.options import Options
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.row_data import RowData
from jaxbin.families.binomial import Binomial, BinomialCounts
from jaxbin.solvers.firth_maxima import UNPENALIZED_FLATNESS

MAX_COLUMNS = 24  # Of the null model. The expansion's cost grows as the fourth power of this.
MAX_SHARE = 1 / 10  # Of the rows. Above this, a dense fit is faster.
_MAX_ENTRIES = 5000  # Of a candidate, so that its rows fit in the driver's layout.
_MAX_STEPS = 40


class RareFits(NamedTuple):
    """Each field has shape (candidates,), and is valid only where `is_fitted` is true."""

    is_fitted: Mask
    estimate: FloatArray
    std_error: FloatArray
    gain: FloatArray  # In the objective, over the null model on the candidate's rows.
    firth: Mask


class _Corrections(NamedTuple):
    """The rows that some members add to the expansion, as consecutive entries for each member."""

    bounds: IndexArray  # Member i has the entries from `bounds[i]` to `bounds[i + 1]`.
    rows: IndexArray
    values: FloatArray  # The candidate's value in an added row, and zero in a subtracted one.


class RareCandidateSolver:
    """Fits rare candidates against the null model of `data`, whose estimates are `null_coef`."""

    def __init__(
        self, data: RowData, null_coef: FloatArray, projection: NullProjection, options: Options
    ) -> None:
        self._data, self._null_coef, self._options = data, null_coef, options
        self._model = _ExpandedModel(projection, data.response, options)
        max_share = min(MAX_SHARE, self._model.expansion.max_share)
        self.max_entries = min(data.row_count * max_share, _MAX_ENTRIES)

    def __call__(self, values: Any, missing_mask: Any) -> RareFits:
        """Fit candidates, given as CSR arrays by `Candidates.read_values`."""
        values, count, firth = values.astype(float), values.shape[0], self._options.firth
        corrections, is_incomplete = (
            _list_corrections(values, missing_mask),
            np.diff(missing_mask.indptr) > 0,
        )
        # Whether some carrier's likelihood rises with the coefficient, and whether some falls.
        outcomes = 1.0 * (np.column_stack(self._data.response) > 0)
        rises, falls = ((values > 0) @ outcomes + ((values < 0) @ outcomes)[:, ::-1] > 0).T
        is_penalized = (firth is True) | bool(firth) & (rises != falls)
        # Without carriers there is nothing to estimate, and the null model is unchanged.
        is_empty, (estimate, std_error, gain) = (
            ~(rises | falls | is_incomplete),
            np.full((3, count), np.nan),
        )
        fits = RareFits(is_empty, estimate, std_error, gain, is_penalized)
        if (members := np.flatnonzero(rises & falls & ~is_penalized)).size:
            scores, model = self._model.projection(values[members], None), self._model
            start = WarmStart(
                scores.first_steps, np.diag(1.0 * ~model.candidate_mask), scores.unit_steps
            )
            model.store_fits(
                fits, members, model.maximize(corrections, members, False, start), False
            )
            model.subtract_nulls(fits, corrections, members[is_incomplete[members]], False)
        members = np.flatnonzero((rises | falls) & is_penalized)
        if members.size and self._firth_model is not None:
            model = self._firth_model
            model.store_fits(fits, members, model.find_highest_maxima(corrections, members), True)
            model.subtract_nulls(fits, corrections, members, True)
        return fits

    @cached_property
    def _firth_model(self) -> _ExpandedModel | None:
        """The expansion after a step toward the penalized null model, where Firth fits end."""
        projection, penalty = self._model.projection, self._model.expansion.penalty
        step = penalty.score + np.einsum("ijj->i", penalty.expected[1]) / 2
        coef = self._null_coef + projection.whitener @ step
        shifted = NullProjection.from_null_model(self._options.link, self._data, coef)
        return shifted and _ExpandedModel(shifted, self._data.response, self._options)


class _ExpandedModel:
    """Maximizes members' objectives near one expansion, at whose center the likelihood is zero."""

    def __init__(
        self, projection: NullProjection, response: BinomialCounts, options: Options
    ) -> None:
        self.projection, self._response, self._family = projection, response, Binomial(options.link)
        self.expansion = NullExpansion.from_projection(projection, self._family, response)
        self._x = np.pad(projection.x, ((0, 0), (0, 1)))
        self.candidate_mask = np.arange(self._x.shape[1]) == projection.x.shape[1]
        self._criteria = StoppingCriteria(TOLERANCE, 0.0, min(options.max_iter, _MAX_STEPS))
        example = self._read_rows(np.zeros((1, 1), int), np.zeros((1, 1)), 0)
        self._driver = BatchDriver(example, np.array([2 * _MAX_ENTRIES]), None, None)

    def store_fits(
        self, fits: RareFits, members: IndexArray, result: BatchResult, firth: bool
    ) -> None:
        """Store `result` in `fits`, with each member's objective as its gain."""
        fits.is_fitted[members], fits.gain[members] = (
            self._is_valid(result, firth),
            result.objective,
        )
        fits.estimate[members] = result.params[:, -1]
        fits.std_error[members] = np.sqrt(result.inverse[:, -1, -1])

    def subtract_nulls(
        self, fits: RareFits, corrections: _Corrections, members: IndexArray, firth: bool
    ) -> None:
        """Subtract from each member's gain its maximum with the candidate's coefficient at zero."""
        if members.size:
            null = self.maximize(corrections, members, firth, fixed_mask=self.candidate_mask)
            fits.gain[members] -= null.objective
            fits.is_fitted[members] &= self._is_valid(null, firth)

    def find_highest_maxima(self, corrections: _Corrections, members: IndexArray) -> BatchResult:
        """Return Firth fits, restarted as in `firth_maxima` but from the scan's null model."""
        criteria = StoppingCriteria(TOLERANCE, UNPENALIZED_FLATNESS, UNPENALIZED_STEPS)
        targets = self.maximize(corrections, members, False, criteria=criteria).params
        starts = np.vstack([fraction * targets for fraction in (0, *RESTART_FRACTIONS)])
        results = self.maximize(
            corrections, np.resize(members, len(starts)), True, WarmStart(starts)
        )
        objectives = np.nan_to_num(results.objective, nan=-np.inf).reshape(-1, members.size)
        objectives[0] += MIN_RESTART_GAIN
        best = objectives.argmax(axis=0) * members.size + np.arange(members.size)
        return BatchResult._make(field[best] for field in results)

    def maximize(
        self,
        corrections: _Corrections,
        members: IndexArray,
        firth: bool,
        start: WarmStart | None = None,
        fixed_mask: Any = False,
        criteria: StoppingCriteria | None = None,
    ) -> BatchResult:
        """Return the result of each of `members`, by default starting from the center."""
        penalty, free_mask = self.expansion.penalty, np.ones_like(self.candidate_mask)
        objective = Objective(self._family, FirthPenalty(penalty) if firth else penalty)
        start = start or WarmStart(np.zeros((members.size, free_mask.size)))
        row_counts, results = np.diff(corrections.bounds)[members], []
        order = np.argsort(row_counts)
        groups = list(self._driver.layout.partition(order, row_counts[order]))
        for group in groups:  # A shorter member is padded with its last row, at a weight of zero.
            positions, counts = np.arange(row_counts[group].max()), row_counts[group, None]
            entries = corrections.bounds[members[group], None] + np.minimum(positions, counts - 1)
            values, group_start = corrections.values[entries], start.take(group)
            data = self._read_rows(
                corrections.rows[entries], values, np.where(values, 1, -1) * (positions < counts)
            )
            masks = free_mask, fixed_mask & free_mask
            results.append(
                self._driver.maximize(
                    objective,
                    data,
                    group_start.params,
                    *masks,
                    criteria or self._criteria,
                    group_start,
                )
            )
        original_order = np.argsort(np.concatenate(groups))
        return BatchResult._make(field[original_order] for field in concatenate_fields(results))

    def _is_valid(self, result: BatchResult, firth: bool) -> Mask:
        is_accurate = self.expansion.is_accurate(result.params, result.inverse, firth)
        return is_accurate & (result.termination == TerminationReason.CONVERGED)

    def _read_rows(self, rows: IndexArray, values: FloatArray, weights: Any) -> BatchData:
        """Return the members that have these `rows`. Each argument has shape (members, rows)."""
        x = self._x.take(rows, axis=0)
        x[..., -1] = values
        response = BinomialCounts(*(counts[rows] for counts in self._response))
        return BatchData(None, x, scale_response(response, weights), self.projection.eta[rows])


def _list_corrections(values: Any, missing_mask: Any) -> _Corrections:
    entries, row_count = (
        sparse.hstack([values, missing_mask + (values != 0)], "csr"),
        values.shape[1],
    )
    is_subtracted = entries.indices >= row_count
    rows = entries.indices - row_count * is_subtracted
    return _Corrections(entries.indptr, rows, np.where(is_subtracted, 0.0, entries.data))
