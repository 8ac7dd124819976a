"""Fit members of a batch, and compute the covariance estimator that their options request."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.batch.definition import Batch
from jaxbin.batch.device_solver import can_compute_on_device
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.estimates import Estimates, compute_directional_limits, compute_predictors
from jaxbin.batch.grouped_solver import GroupedSolver
from jaxbin.batch.runner import SolverTask
from jaxbin.batch.solver import BatchSolver, solve_member
from jaxbin.data.arrays import build_member_design
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.execution.placement import Placement
from jaxbin.execution.sources.uncompiled import StackedSource
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_sums import InMemoryScoreSums
from jaxbin.inference.covariance import (
    compute_covariance,
    compute_penalty_hessian,
    get_estimator,
    get_stored_information_kinds,
)
from jaxbin.inference.sandwich import InverseInformation, compute_sandwich

_HOST_CHUNK_ELEMENTS, _DEVICE_CHUNK_ELEMENTS = 2**18, 2**24


@dataclass(frozen=True)
class FitTask(SolverTask):
    """The `BatchTask` of `fit_many` and `fit_by`, which keep every member's estimates."""

    solver: BatchSolver

    def compute_outputs(self, members: IndexArray) -> Estimates:
        """Return the estimates of `members`, with the requested covariance."""
        return fit_members(self.solver, members)[0]


class ExcludedRows(NamedTuple):
    """Separated rows and their terms, which the fits omit but the covariance counts."""

    batch: Batch  # The members with those rows included, at infinite offsets.
    rank: int  # The number of omitted terms, which reduces the residual degrees of freedom.


class _CovarianceResult(NamedTuple):
    """The covariance of one member, or of several along a leading axis."""

    matrix: FloatArray
    dispersion: FloatArray | float
    df: FloatArray | float
    undefined_mask: Mask | bool


def fit_members(
    solver: BatchSolver | GroupedSolver,
    members: IndexArray,
    start: WarmStart | None = None,
    excluded: ExcludedRows | None = None,
) -> tuple[Estimates, FloatArray]:
    """Fit `members`, and compute the covariance that `solver.options` requests.

    Args:
        solver: The solver of the batch.
        members: Indices into the batch, in order of decreasing row count.
        start: Overrides the solver's warm start for these members.
        excluded: Rows that are missing from `solver.batch` but count in the covariance.

    Returns:
        The estimates, whose `inverse` is that covariance, and the dispersions, shape (members,).
    """
    if isinstance(solver, GroupedSolver):
        return solver.fit_members(members)
    options = solver.options
    variance = options.variance.resolve_defaults(solver.sampling_design, firth=False)
    if excluded or not can_compute_on_device(variance, solver.sampling_design, options):
        return _replace_covariances(solver, members, solver(members, start=start), excluded)
    dispersion = np.ones(len(members))  # A sandwich has none.

    def fit_others(others: IndexArray) -> Estimates:
        estimates = solver.fit_in_rounds(others, options, start)
        return _replace_covariances(solver, others, estimates, None)[0]

    return solver.fit_on_device(members, options, fit_others, variance), dispersion


def _replace_covariances(
    solver: BatchSolver, members: IndexArray, estimates: Estimates, excluded: ExcludedRows | None
) -> tuple[Estimates, FloatArray]:
    """Return the results of `fit_members`, given `estimates` with the inverse information."""
    batch, options, dispersion = solver.batch, solver.options, np.ones(len(members))
    estimates.df[:] = options.variance.resolve_df()

    def store_result(indices: IndexArray | int, result: _CovarianceResult) -> None:
        estimates.inverse[indices], dispersion[indices] = result.matrix, result.dispersion
        estimates.df[indices] = result.df
        estimates.undefined_mask[indices] |= result.undefined_mask

    for firth in (False, True):
        variance = options.variance.resolve_defaults(solver.sampling_design, firth)
        if variance.is_inverse_information(firth):
            continue
        if not (is_selected := (estimates.firth == firth) & ~np.isnan(estimates.loglik)).any():
            continue
        estimates = estimates.make_writable()
        lacks_direction = np.isnan(estimates.separating_direction).any(axis=1)
        needs_refit = is_selected & (lacks_direction | bool(batch.build_design))
        # On a device, each distinct row count would need another compilation.
        placement = (
            None if np.ptp(batch.row_counts[members]) or batch.build_design else solver.placement
        )
        pending = np.flatnonzero(is_selected & ~needs_refit)
        while pending.size:  # The first pending member has the most rows.
            element_count = batch.row_counts[members[pending[0]]] * (len(batch.terms) + 2)
            chunk, pending = _split_chunk(pending, element_count, placement)
            result, needs_refit[chunk] = _compute_batched_covariance(
                solver, members[chunk], estimates.take(chunk), variance, excluded, placement
            )
            store_result(chunk, result)
        for index in np.flatnonzero(needs_refit).tolist():
            store_result(index, _compute_single_covariance(solver, members[index], excluded))
    return estimates, dispersion


def _split_chunk(
    indices: IndexArray, element_count: int, placement: Placement | None
) -> list[IndexArray]:
    """Return the first chunk of `indices` and the remainder, at `element_count` values a member.

    With a `placement`, indices are repeated to pad the chunk to a power of two on each device.
    """
    if placement is None:
        return np.split(indices, [max(_HOST_CHUNK_ELEMENTS // element_count, 1)])
    device_count = placement.mesh.size
    per_device = min(-(-indices.size // device_count), _DEVICE_CHUNK_ELEMENTS // element_count)
    length = 2 ** int(max(per_device - 1, 0)).bit_length() * device_count
    return [np.resize(indices[:length], length), indices[length:]]


def _compute_batched_covariance(
    solver: BatchSolver,
    members: IndexArray,
    estimates: Estimates,
    variance: CovarianceOptions,
    excluded: ExcludedRows | None,
    placement: Placement | None,
) -> tuple[_CovarianceResult, Mask]:
    """Return the covariances of `members`, and a mask of those too ill-conditioned to use them.

    Either all of `estimates` or none of them must be Firth fits.
    """
    batch, excluded_rank = excluded or ExcludedRows(solver.batch, 0)
    data, x = batch.read_dense(members, placement)
    options, firth, column_count = solver.options, bool(estimates.firth[0]), data.column_count
    active_mask = estimates.inverse.diagonal(axis1=1, axis2=2) > 0
    eta = compute_predictors(x, estimates.finite_params)
    eta = eta + (0 if data.offset is None else data.offset)
    rank = active_mask.sum(axis=1)
    if (separated := np.flatnonzero(estimates.separating_direction.any(axis=1))).size:
        rows = x[separated] * (data.present_mask & np.isfinite(eta))[separated, :, None]
        eta[separated] += compute_directional_limits(
            rows, estimates.separating_direction[separated]
        )
        scales = np.abs(rows).max(axis=1, keepdims=True)
        rank[separated] = np.linalg.matrix_rank(rows / np.where(scales > 0, scales, 1), 1e-10)

    driver, parameter_count = solver.driver, estimates.coef.shape[1]
    basis = None if driver.basis is None else driver.extend_basis(parameter_count)
    coef_basis, auxiliary_basis = (None, None) if basis is None else np.split(basis, [column_count])

    def open_source(extras: Any) -> StackedSource:
        return StackedSource(x, (data.response, eta, extras), coef_basis)

    objective = options.build_objective(column_count, batch.constant)
    auxiliary = estimates.finite_params[:, column_count:]
    scores = InMemoryScoreSums(
        open_source, objective.family, auxiliary, data.sampling_design, auxiliary_basis
    )
    known = dict.fromkeys(
        get_stored_information_kinds(options, firth) if basis is None else (), estimates.inverse
    )
    penalty_hessian = compute_penalty_hessian(objective.penalty, basis)
    inverses = InverseInformation(scores, active_mask, known, basis, penalty_hessian)
    weights = data.sampling_design.frequency_weights
    nobs = (data.present_mask if weights is None else data.present_mask * weights).sum(1, float)
    residual_df = nobs - rank - excluded_rank
    result = compute_sandwich(inverses, variance, nobs, residual_df, get_estimator(options, firth))
    matrix = result.matrix if basis is None else basis @ result.matrix @ basis.T
    if variance.is_sandwich:
        matrix[nobs <= rank] = np.nan
    is_singular = np.isnan(inverses[variance.information].sum(axis=(1, 2)))
    needs_refit = is_singular if basis is None else is_singular | ~active_mask.all(axis=1)
    df = variance.resolve_df(result.cluster_counts)
    return _CovarianceResult(matrix, result.dispersion, df, result.undefined_mask), needs_refit


def _compute_single_covariance(
    solver: BatchSolver, member: int, excluded: ExcludedRows | None
) -> _CovarianceResult:
    """Refit `member` with the single-fit solver, and return its covariance."""
    design, options = solver.build_design(member), solver.options
    model = Model(design, options.link, solve_member(design, options))
    if excluded is not None:
        data = excluded.batch.generate_data(np.array([member]), solver.placement)
        design = build_member_design(data, design.terms, design.constant)
        model = replace(model, design=design, assume_unchanged=True)
    result = compute_covariance(model, options, excluded.rank if excluded else 0)
    undefined_mask = False if result.undefined_mask is None else result.undefined_mask
    return _CovarianceResult(result.matrix, result.dispersion, result.df, undefined_mask)
