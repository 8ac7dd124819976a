"""Likelihood-ratio tests and profile intervals for many members at once."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.batch.solver import BatchSolver
from jaxbin.batch.statistics import compute_dispersions, compute_ranks
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.fitted.model import Model
from jaxbin.inference.hypothesis_tests import require_likelihood, require_no_ridge
from jaxbin.inference.nested_models import is_link_nested
from jaxbin.inference.profile_intervals import compute_profile_limits, find_limits
from jaxbin.inference.wald import compute_critical_value

_NESTING_TOLERANCE = 1e-7


def compare_nested_batches(
    smaller: SolvedBatch, larger: SolvedBatch, members: IndexArray
) -> tuple[FloatArray, IndexArray]:
    """Return the likelihood-ratio statistics of the sorted `members`, and their df.

    Raises:
        InputError: The models are not nested, or were not fitted to the same rows.
    """
    for solved in (smaller, larger):
        _require_tests(solved, "a likelihood-ratio test", "Use the larger batch's wald_test.")
        solved.require_unchanged()
    if smaller.options.firth != larger.options.firth:
        raise InputError("The batches differ in firth. Fit both in the same way.")
    if not np.array_equal(
        smaller.source.batch.row_counts[members], larger.source.batch.row_counts[members]
    ):
        raise build_rows_error()
    if not is_link_nested(larger.options.link, smaller.options.link):
        raise InputError("The batches are not nested: their links differ. Compare them by aic.")
    small, large = smaller.estimates.take(members), larger.estimates.take(members)
    is_subset = _require_nested(smaller, larger, members[~np.isnan(small.loglik + large.loglik)])
    df = compute_ranks(larger, members) - compute_ranks(smaller, members)
    if not (df > 0).any():
        raise InputError("The two batches are the same model, so there is nothing to test.")
    gains = large.loglik - small.loglik
    if large.firth.any():  # Two penalties are not comparable, so refit under the larger one.
        if not is_subset:
            raise InputError(
                "Under Firth's penalty the smaller model must be the larger with some columns "
                "omitted. Give them the same names, or put them first in X."
            )
        terms, solver = _get_terms(smaller), BatchSolver(larger.source.batch, larger.options)
        fixed = np.array([np.nan if term in terms else 0.0 for term in _get_terms(larger)])
        null = solver.constrained(
            members[large.firth], larger.options._replace(firth=True, fixed=fixed)
        )
        gains[large.firth] = large.objective[large.firth] - null.objective
    statistics = 2 * np.maximum(gains, 0) / compute_dispersions(larger, members)
    return np.where(df > 0, statistics, np.nan), df


def compute_member_limits(
    solved: SolvedBatch, members: IndexArray, level: float, selected_mask: Mask
) -> FloatArray:
    """Return `compute_profile_limits` of the sorted `members`: (members, 2, parameters)."""
    _require_tests(solved, "a profile interval", "Use interval='wald'.")
    solver = BatchSolver(solved.source.batch.take(members), solved.options)
    task = _ProfileTask(solver, solved, members, level, selected_mask)
    return run_tasks([task], np.concatenate, None)


class _ProfileTask(SolverTask):
    """Profiles each parameter of all members together. A fixed value enters through the offset."""

    def __init__(
        self,
        solver: BatchSolver,
        solved: SolvedBatch,
        members: IndexArray,
        level: float,
        selected_mask: Mask,
    ) -> None:
        self.solver, self._solved, self._members = solver, solved, members
        self._level, self._selected_mask = level, selected_mask

    def compute_outputs(self, indices: IndexArray) -> FloatArray:
        solved, members, size = self._solved, self._members[indices], self._selected_mask.size
        estimates, dispersions = (
            solved.estimates.take(members),
            compute_dispersions(solved, members),
        )
        limits, has_fit = np.full((members.size, 2, size), np.nan), ~np.isnan(estimates.loglik)
        # An offset cannot fix a shape, and which terms are aliased follows from a single fit.
        is_single = (compute_ranks(solved, members) < size) | bool(
            solved.options.link.shapes or solved.source.batch.build_design
        )
        for i in np.flatnonzero(has_fit & is_single):
            design, solution = solved.refit_member(members[i])
            model = Model(design, solved.options.link, solution)
            limits[i] = compute_profile_limits(
                model, solved.options, dispersions[i], self._level, self._selected_mask
            )
        targets = compute_critical_value(self._level) * np.sqrt(dispersions)
        for firth in (False, True):
            if (mask := has_fit & ~is_single & (estimates.firth == firth)).any():
                for j in np.flatnonzero(self._selected_mask).tolist():
                    limits[mask, :, j] = self._profile_parameter(
                        members[mask], j, firth, targets[mask]
                    ).T
        return limits

    def _profile_parameter(
        self, members: IndexArray, j: int, firth: bool, targets: FloatArray
    ) -> FloatArray:
        solved, values = self._solved, np.zeros(members.size)
        estimates, batch = solved.estimates.take(members), solved.source.batch.take(members)

        def generate_data(indices: IndexArray, placement: Any) -> BatchData:
            data = batch.generate_data(indices, None)
            shift = data.get_column(j) * values[indices, None]
            return data._replace(offset=shift if data.offset is None else data.offset + shift)

        fixed = np.where(np.arange(len(batch.terms)) == j, 0.0, np.nan)
        options = solved.options._replace(firth=firth, fixed=fixed, start=None)
        shifted = replace(batch, generate_data=generate_data, example=None)
        solver = BatchSolver(
            shifted, options, WarmStart(np.zeros(fixed.size)), needs_covariance=False
        )
        is_regular = np.isfinite(estimates.coef).all(axis=1)
        slopes = np.nan_to_num(
            estimates.inverse[:, j] / estimates.inverse[:, j, j, None], posinf=0, neginf=0
        )

        def compute_statistics(indices: IndexArray, fixed_values: FloatArray) -> FloatArray:
            values[indices] = fixed_values
            shifts = slopes[indices] * (fixed_values - estimates.coef[indices, j])[:, None]
            starts = np.where(is_regular[indices, None], estimates.coef[indices] + shifts, 0)
            return 2 * (
                estimates.objective[indices] - solver(indices, start=WarmStart(starts)).objective
            )

        scales = estimates.se[:, j]
        for chunk, data in solved.iterate_data(members[~(scales > 0)]):
            scales[np.searchsorted(members, chunk)] = 1 / np.abs(data.get_column(j)).max(axis=1)
        return find_limits(compute_statistics, estimates.coef[:, j], scales, targets)


def _require_tests(solved: SolvedBatch, request: str, remedy: str) -> None:
    require_no_ridge(solved.options)
    sampling_design = solved.source.batch.generate_data(np.arange(1), None).sampling_design
    require_likelihood(sampling_design, request, remedy)


def _get_terms(solved: SolvedBatch) -> tuple[str, ...]:
    return solved.source.batch.terms + solved.options.link.shape_names


def _require_nested(smaller: SolvedBatch, larger: SolvedBatch, members: IndexArray) -> bool:
    """Raise `InputError` unless `larger` contains `smaller`. Return whether it does by name."""
    terms, large_terms = smaller.source.batch.terms, larger.source.batch.terms
    is_subset = set(terms) <= set(large_terms)
    columns = [large_terms.index(term) for term in terms] if is_subset else []
    for chunk, large in larger.iterate_data(members):
        small = smaller.source.batch.generate_data(chunk, None)
        if not all(map(np.array_equal, small.response, large.response, strict=True)):
            raise build_rows_error()
        x, large_x = small.to_dense(), large.to_dense()
        offset = np.subtract(*(0.0 if d.offset is None else d.offset for d in (small, large)))
        if is_subset and not offset.any() and (x == large_x[..., columns]).all():
            continue
        # If a generic predictor of `smaller` is in the column space of `larger`, all of them are.
        is_subset, present = False, large.present_mask[..., None]
        generic = _scale_columns(x) @ np.sqrt(np.arange(2, len(terms) + 2) + np.pi) + offset
        eta, large_x = generic[..., None] * present, _scale_columns(large_x * present)
        residuals = eta - large_x @ (np.linalg.pinv(large_x) @ eta)
        if (np.abs(residuals).max(axis=1) > _NESTING_TOLERANCE * np.abs(eta).max(axis=1)).any():
            raise InputError(
                "The batches are not nested: the second cannot reproduce the first's terms or "
                "offset. Pass the smaller one first, or compare them by aic or bic."
            )
    return is_subset


def _scale_columns(x: FloatArray) -> FloatArray:
    scales = np.abs(x).max(axis=1, keepdims=True)
    return x / np.where(scales > 0, scales, 1)


def build_rows_error() -> InputError:
    """Return the error for two batches that were not fitted to the same data."""
    return InputError(
        "The batches differ in their members, rows, outcomes or weights, perhaps because of "
        "missing values. Drop the incomplete rows first, and fit both to the same data."
    )
