"""Postestimation for the members of a fitted batch: refits, Wald statistics and predictions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.batch.array_batch import ArrayMembers
from jaxbin.batch.definition import Batch
from jaxbin.batch.estimates import Estimates, compute_directional_limits, compute_predictors
from jaxbin.batch.group_batch import GroupMembers
from jaxbin.batch.outcome_batch import OutcomeMembers
from jaxbin.batch.solver import BatchSolver, solve_member
from jaxbin.data.design import Design, EncodedRows
from jaxbin.data.linear_hypotheses import Hypothesis
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.link_evaluation import compute_link_gradients, compute_log_probabilities
from jaxbin.execution.memory import require_memory
from jaxbin.execution.sources.cpu_batch import group_by_size
from jaxbin.execution.threads import split_range
from jaxbin.fitted.model import Model, build_changed_data_error
from jaxbin.inference.covariance import to_std_errors
from jaxbin.inference.hypothesis_tests import estimate_contrasts
from jaxbin.inference.wald import compute_wald_statistics
from jaxbin.postestimation.predictions import SERIES_NAMES, require_scale
from jaxbin.solvers.separation.member_cones import MemberCones
from jaxbin.solvers.solution import Solution

_CHUNK_ELEMENTS, _CONE_CHUNK_ELEMENTS = 2**18, 2**21


class _SolverMembers(NamedTuple):
    """A source of members that has only what refits and predictions of given rows need."""

    batch: Batch
    build_design: Callable[[int], Design]


class SolvedBatch(NamedTuple):
    """A batch's data, fitting options and estimates."""

    source: ArrayMembers | GroupMembers
    options: Options
    estimates: Estimates  # Of all members or, after an interrupt, of the first ones.

    @classmethod
    def from_solver(cls, solver: BatchSolver, members: IndexArray) -> SolvedBatch:
        """Fit `members`, and return them as a batch in which member i is `members[i]`."""
        source: Any = _SolverMembers(
            solver.batch.take(members), lambda i: solver.build_design(members[i])
        )
        return cls(source, solver.options, solver(members))

    def iterate_data(self, members: IndexArray) -> Iterator[tuple[IndexArray, BatchData]]:
        """Yield consecutive chunks of the sorted `members`, with their data on the host."""
        batch = self.source.batch
        while members.size:  # The first member has the most rows.
            member_elements = batch.row_counts[members[0]] * (len(batch.terms) + 4) + 1
            chunk, members = np.split(members, [2 * _CHUNK_ELEMENTS // member_elements + 1])
            yield chunk, batch.generate_data(chunk, None)

    def predict_own_rows(
        self, members: IndexArray, data: BatchData
    ) -> tuple[FloatArray, FloatArray]:
        """Return the predictors of `members` in their `data`, and log p and log(1 - p)."""
        x = np.broadcast_to(data.to_dense(), (*data.shape, data.column_count))
        eta = self._compute_predictors(members, x, data.offset, True)
        return eta, self._compute_log_probabilities(eta, members)

    def predict_shared(self, members: IndexArray, x: DesignMatrix, offset: Any) -> FloatArray:
        """Return eta, log p and log(1 - p) of all rows of `x`, of shape (3, members, rows)."""
        eta = np.empty((len(members), len(x)))
        for rows in _split_chunks(len(x), x.column_count):
            block = x.read(rows)
            block = np.broadcast_to(block, (len(members), *block.shape))
            eta[:, rows] = self._compute_predictors(members, block, None, False)
        eta += 0 if offset is None else offset
        return np.concatenate([eta[None], self._compute_log_probabilities(eta, members)])

    def predict_rows(
        self,
        row_members: IndexArray,
        x: DesignMatrix,
        offset: Any,
        rows: IndexArray,
        fitted_mask: Any = False,
    ) -> FloatArray:
        """Return eta, log p and log(1 - p) of each of the `rows` of `x`, by its own member.

        The shape is (3, rows). `fitted_mask` marks the rows that were in their member's likelihood.
        """
        values, order = np.empty((3, rows.size)), np.arange(rows.size)
        if self._find_irregular(row_members).any():  # Each cone is then built only once.
            order = np.argsort(row_members, stable=True)
        fitted_mask = np.broadcast_to(fitted_mask, rows.shape)
        for subset in (order[chunk] for chunk in _split_chunks(order.size, x.column_count)):
            members, block = row_members[subset], x.read(rows[subset])[:, None]
            shift = None if offset is None else offset[rows[subset], None]
            eta = self._compute_predictors(members, block, shift, fitted_mask[subset, None])
            values[0, subset] = eta[:, 0]
            values[1:, subset] = self._compute_log_probabilities(eta, members)[..., 0]
        return values

    def refit_member(self, member: int) -> tuple[Design, Solution]:
        """Return the design and the full solution of the member with this index.

        `estimates` holds too little for a `Fit`, so the member is fitted again.

        Raises:
            InputError: The fit is not reproduced, so the caller's arrays have changed.
        """
        design, coef = self.source.build_design(member), self.estimates.coef[member]
        # The second start is the member's estimates, in case there is more than one maximum.
        for start in (self.options.start, np.where(np.isfinite(coef), coef, 0)):
            with np.errstate(all="ignore"):
                solution = solve_member(design, self.options._replace(start=start))
            if solution.failure and isinstance(self.source, ArrayMembers):
                solution = replace(
                    solution, failure=self.source.find_missing_value(member) or solution.failure
                )
            if self._is_reproduced(member, solution):
                return design, solution
        raise build_changed_data_error()

    def _is_reproduced(self, member: int, solution: Solution) -> bool:
        """Return whether `solution` has the log-likelihood and the finite estimates of `member`.

        Rescaling or centering a column in place leaves the maximum log-likelihood as it was.
        """
        coef = self.estimates.coef[member]
        tolerance = 1e-8 + 1e-4 * np.abs(coef) + 0.01 * to_std_errors(solution.inverse.diagonal())
        is_moved = np.isfinite(coef) & (np.abs(solution.params - coef) > tolerance)
        is_same = _is_same_loglik(solution.loglik, self.estimates.loglik[member])
        return bool(is_same and (solution.failure or not is_moved.any()))

    def describe_failure(self, member: int) -> str:
        """Return the reason why this invalid or unconverged `member` has no fit."""
        return str(self.refit_member(member)[1].failure)

    def iterate_cones(self, members: IndexArray) -> Iterator[tuple[IndexArray, MemberCones]]:
        """Yield sets of the sorted `members` with their cones, rebuilt from stored directions.

        The members that are omitted need `refit_member`.
        """
        batch, estimates, column_count = (
            self.source.batch,
            self.estimates,
            len(self.source.batch.terms),
        )
        has_direction = ~np.isnan(estimates.separating_direction[members]).any(axis=1)
        members = members[has_direction & (batch.build_design is None)]
        while members.size:  # The first member has the most rows.
            member_elements = column_count * (batch.row_counts[members[0]] + column_count)
            chunk, members = np.split(members, [_CONE_CHUNK_ELEMENTS // member_elements + 1])
            data = batch.generate_data(chunk, None)
            x, directions = data.to_dense(), estimates.separating_direction[chunk, :column_count]
            with np.errstate(all="ignore"):
                is_separated = (
                    np.isinf(compute_directional_limits(x, directions)) & data.present_mask
                )
                cones = MemberCones.from_iterates(data, x, directions, is_separated)
            expected_mask = np.pad(
                cones.undetermined_mask, ((0, 0), (0, len(self.options.link.shapes)))
            )
            is_valid = cones.decided_mask & (
                expected_mask != np.isfinite(estimates.coef[chunk])
            ).all(axis=1)
            if is_valid.any():
                yield chunk[is_valid], cones.take(is_valid)

    def require_unchanged(self) -> None:
        """Raise InputError if the caller's arrays no longer give the members' log-likelihoods."""
        if isinstance(self.source, ArrayMembers):
            for chunk in _split_chunks(len(self.estimates.coef), len(self.source.columns.x)):
                self._predict_member_rows(self.source, np.arange(chunk.start, chunk.stop), "link")

    def compute_wald_statistics(self, hypothesis: Hypothesis) -> FloatArray:
        """Return each member's Wald statistic for `hypothesis`, or NaN, shape (members,)."""
        (matrix, values, _), estimates = hypothesis, self.estimates
        deviations, tested_mask = estimates.finite_params @ matrix.T - values, matrix.any(axis=0)
        is_irregular = ~np.isfinite(estimates.coef[:, tested_mask]).all(axis=1)
        deviations[is_irregular] = np.nan
        # A contrast of several coefficients may be estimable although they are not finite.
        if (np.count_nonzero(matrix, axis=1) > 1).any():
            is_pending = is_irregular & ~np.isnan(estimates.loglik)
            for members, cones in self.iterate_cones(np.flatnonzero(is_pending)):
                limits = cones.compute_limits(matrix[None, :, : len(self.source.batch.terms)])
                deviations[members] = estimates.finite_params[members] @ matrix.T + limits - values
                is_pending[members] = False
            for member in np.flatnonzero(is_pending).tolist():
                design, solution = self.refit_member(member)
                model = Model(design, self.options.link, solution)
                deviations[member] = estimate_contrasts(model, matrix) - values
        deviations[estimates.undefined_mask[:, tested_mask].any(axis=1)] = np.nan
        return compute_wald_statistics(deviations, matrix @ estimates.inverse @ matrix.T)

    def predict(
        self, members: IndexArray, newdata: Any, offset: Any, scale: str
    ) -> FloatArray | pd.Series:
        """Return the predictions of `members`. The other arguments are those of `Fits.predict`.

        Returns:
            A series with one value per row if each row belongs to one group of a `GroupMembers`.
            Otherwise, an array of shape (members, rows).
        """
        require_scale(scale)
        source = self.source
        if isinstance(source, GroupMembers):
            row_members = source.member_by_row if newdata is None else source.find_members(newdata)
            rows = source.full_design.encoder.encode(newdata, offset)
            if row_members is None:
                return self._predict_shared_rows(members, rows, scale)
            is_fitted = source.fitted_mask if newdata is None else np.zeros(row_members.size, bool)
            row_members = np.where(np.isin(row_members, members), row_members, -1)
            return self._predict_grouped_rows(row_members, rows, is_fitted, scale)
        if isinstance(source, OutcomeMembers):
            rows = source.full_design.encoder.encode(newdata, offset)
            return self._predict_shared_rows(members, rows, scale)
        if newdata is None and offset is None:
            return self._predict_member_rows(source, members, scale)
        if newdata is None or np.ndim(newdata) == 3:
            return self._predict_member_rows(source.replace_rows(newdata, offset), members, scale)
        if np.ndim(offset) == 2:
            raise InputError("With a 2-D offset, pass newdata as (members, rows, columns).")
        rows = source.build_design(0).encoder.encode(newdata, offset)
        return self._predict_shared_rows(members, rows, scale)

    def _predict_shared_rows(
        self, members: IndexArray, rows: EncodedRows, scale: str
    ) -> FloatArray:
        """Return every member's predictions for the same `rows`, shape (members, rows)."""
        values = _allocate_predictions(len(members), rows.complete_mask.size)
        for chunk in _split_chunks(len(members), len(rows.x)) if rows.complete_mask.any() else ():
            eta, log_p, _ = self.predict_shared(members[chunk], rows.x, rows.offset)
            values[chunk, rows.complete_mask] = eta if scale == "link" else np.exp(log_p)
        return values

    def _predict_member_rows(
        self, source: ArrayMembers, members: IndexArray, scale: str
    ) -> FloatArray:
        """Return each member's predictions for its rows in `source`, shape (members, rows).

        If `source` is the fitted data, also check that it still gives the log-likelihoods.
        """
        x, is_fitted = source.columns.x, source is self.source
        values = _allocate_predictions(len(members), len(x))
        member_elements = len(x) * (1 if source.placement else x.column_count)
        for chunk in _split_chunks(len(members), member_elements):
            subset = members[chunk]
            data, dense_x = source.batch.read_dense(subset, source.placement)
            fitted_mask = data.present_mask & is_fitted
            eta = self._compute_predictors(subset, dense_x, data.offset, fitted_mask)
            log_probabilities = self._compute_log_probabilities(eta, subset)
            values[chunk] = eta if scale == "link" else np.exp(log_probabilities[0])
            counts = np.array(data.response)
            loglik = (counts * np.where(counts > 0, log_probabilities, 0)).sum(axis=(0, 2))
            is_mismatch = is_fitted & ~_is_same_loglik(loglik, self.estimates.loglik[subset])
            # Rounding error can also cause a mismatch. A refit raises only if the data changed.
            for index in np.flatnonzero(is_mismatch):
                design, solution = self.refit_member(subset[index])
                eta = Model(
                    design, self.options.link, solution, assume_unchanged=True
                ).get_predictor()
                values[chunk][index] = self._apply_scale(eta[None], subset[[index]], scale)[0]
        if source.missing_mask is not None:
            values[source.missing_mask[members]] = np.nan
        return values

    def _predict_grouped_rows(
        self, row_members: IndexArray, rows: EncodedRows, fitted_mask: Mask, scale: str
    ) -> pd.Series:
        """Return each row's prediction by its member in `row_members`, or NaN if it has no fit."""
        values, indices = np.full(row_members.size, np.nan), np.flatnonzero(rows.complete_mask)
        members = row_members[indices]
        subset = np.flatnonzero(members >= 0)
        eta, log_p, _ = self.predict_rows(
            members[subset], rows.x, rows.offset, subset, fitted_mask[indices[subset]]
        )
        values[indices[subset]] = eta if scale == "link" else np.exp(log_p)
        return pd.Series(values, rows.labels, name=SERIES_NAMES[scale], copy=False)

    def _find_irregular(self, members: IndexArray) -> Mask:
        """Return which of `members`, which may repeat, were fitted and are separated or aliased."""
        coef, loglik = self.estimates.coef, self.estimates.loglik
        if members.size > len(coef):
            return self._find_irregular(np.arange(len(coef)))[members]
        return ~np.isfinite(coef[members]).all(axis=1) & ~np.isnan(loglik[members])

    def _compute_predictors(
        self, members: IndexArray, x: Any, offset: FloatArray | None, fitted_mask: Mask | bool
    ) -> FloatArray:
        """Return the linear predictors or their limits, shape (members, rows).

        Args:
            x: Shape (members, rows, columns). If it is on a device, only the separated or aliased
                members are copied to the host.
            fitted_mask: The rows that were in their member's likelihood.
        """
        estimates = self.estimates
        eta = compute_predictors(x, estimates.finite_params.take(members, axis=0))
        if (indices := np.flatnonzero(self._find_irregular(members))).size:
            x, members = x[indices], members[indices]
            limits = compute_directional_limits(x, estimates.separating_direction[members])
            needs_cone = np.isnan(limits) | ~np.broadcast_to(fitted_mask, eta.shape)[indices]
            # One separating direction determines only the fitted rows. Others need the full cone.
            row_members = np.broadcast_to(members[:, None], limits.shape)[needs_cone]
            limits[needs_cone] = self._compute_limits(row_members, x[needs_cone])
            eta[indices] += limits
        return eta if offset is None else eta + offset

    def _compute_limits(self, row_members: IndexArray, rows: FloatArray) -> FloatArray:
        """Return `Solution.compute_limits` of each of `rows` under its member in `row_members`."""
        limits, order = np.empty(len(rows)), np.argsort(row_members, stable=True)
        members, starts, counts = np.unique(
            row_members[order], return_index=True, return_counts=True
        )
        is_pending = np.ones(members.size, bool)
        for subset, cones in self.iterate_cones(members):
            positions = np.searchsorted(members, subset)
            is_pending[positions] = False
            for mask in group_by_size(
                counts[positions]
            ):  # Each member is padded with its last row.
                selected = positions[mask, None]
                offsets = np.minimum(np.arange(counts[selected].max()), counts[selected] - 1)
                indices = order[starts[selected] + offsets]
                limits[indices] = cones.take(mask).compute_limits(rows[indices])
        for member, start, count in zip(
            *(v[is_pending] for v in (members, starts, counts)), strict=True
        ):
            indices = order[start : start + count]
            limits[indices] = self.refit_member(member)[1].compute_limits(rows[indices])
        return limits

    def _apply_scale(self, eta: FloatArray, members: IndexArray, scale: str) -> FloatArray:
        """Return `eta` if `scale` is "link", and otherwise the probabilities."""
        return eta if scale == "link" else np.exp(self._compute_log_probabilities(eta, members)[0])

    def _compute_log_probabilities(self, eta: FloatArray, members: IndexArray) -> FloatArray:
        """Return log p and log(1 - p), shape (2, members, rows), at each member's link shapes."""
        link, column_count = self.options.link, len(self.source.batch.terms)
        is_unestimated = np.isnan(self.estimates.coef[members, column_count:])
        shapes = self.estimates.finite_params[members, column_count:][:, None]
        # The rounding of a member's values must not depend on the size of the batch.
        result = compute_log_probabilities(link, eta, shapes, total_size=np.inf)
        if is_unestimated.any():  # A row is NaN if it depends on a shape that was not estimated.
            is_dependent = compute_link_gradients(link, eta, shapes)[0, 1:] != 0
            result[:, (is_dependent & is_unestimated.T[..., None]).any(axis=0)] = np.nan
        return result


def _allocate_predictions(member_count: int, row_count: int) -> FloatArray:
    """Return a NaN-filled array of this shape, or raise InputError if it exceeds the memory."""
    require_memory(8.0 * member_count * row_count, "These predictions", "Pass fewer rows.")
    return np.full((member_count, row_count), np.nan)


def _split_chunks(item_count: int, item_elements: int) -> list[slice]:
    """Split `range(item_count)` into slices that hold about `_CHUNK_ELEMENTS` array elements."""
    return split_range(0, item_count, max(_CHUNK_ELEMENTS // (item_elements + 1), 1))


def _is_same_loglik(loglik: Any, expected: Any) -> Any:
    """Return where `loglik` is close to `expected`, or `expected` is NaN from a failed fit."""
    return np.isclose(loglik, expected, rtol=1e-7, atol=1e-6) | np.isnan(expected)
