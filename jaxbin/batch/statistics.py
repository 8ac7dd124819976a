"""The statistics of a single fit for many members at once: ranks, null models and fit measures."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.covariance import fit_members
from jaxbin.batch.estimates import Estimates
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.batch.solver import BatchSolver
from jaxbin.core.penalties import RidgePenalty
from jaxbin.data.design import ConstantColumn
from jaxbin.data.options import Options
from jaxbin.data.response import compute_proportion_loglik
from jaxbin.execution.batch_data import BatchData
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import compute_pearson_residuals
from jaxbin.postestimation import goodness_of_fit
from jaxbin.postestimation.latent_variable import compute_error_moments
from jaxbin.solvers.rank import ALIAS_TOLERANCE
from jaxbin.solvers.solution import Status

# Each function takes sorted indices of the batch, and returns a value for each of them.


def compute_ranks(solved: SolvedBatch, members: IndexArray) -> IndexArray:
    """Return the numbers of parameters that are not aliased."""
    estimates, column_count = solved.estimates.take(members), len(solved.source.batch.terms)
    is_estimated = (estimates.inverse.diagonal(axis1=1, axis2=2) != 0) | np.isfinite(estimates.coef)
    ranks = is_estimated[:, :column_count].sum(axis=1)
    # The covariance lacks the diverging terms, and a sandwich may be undefined.
    is_irregular = ~np.isfinite(estimates.coef).all(axis=1) & ~np.isnan(estimates.loglik)
    for chunk, data in solved.iterate_data(members[is_irregular]):
        x = data.to_dense() * data.present_mask[..., None]
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        chunk_ranks = np.linalg.matrix_rank(x / np.where(norms > 0, norms, 1), ALIAS_TOLERANCE)
        ranks[np.searchsorted(members, chunk)] = chunk_ranks
    return ranks + is_estimated[:, column_count:].sum(axis=1)


def count_member_parameters(solved: SolvedBatch, members: IndexArray) -> Any:
    """Return the ranks or, under a ridge penalty, the effective numbers of parameters."""
    batch, ranks = solved.source.batch, compute_ranks(solved, members)
    penalty = solved.options.build_objective(len(batch.terms), batch.constant).penalty
    if not isinstance(penalty, RidgePenalty):
        return ranks
    inverses = BatchSolver(batch, solved.options)(members).inverse
    return ranks - inverses.diagonal(axis1=1, axis2=2) @ penalty.strengths


def compute_dispersions(solved: SolvedBatch, members: IndexArray) -> FloatArray:
    """Return the dispersion parameters."""
    if (dispersion := solved.options.variance.dispersion) != "pearson":
        return np.full(members.size, dispersion)
    return fit_members(BatchSolver(solved.source.batch, solved.options), members)[1]


def compute_deviances(solved: SolvedBatch, members: IndexArray) -> FloatArray:
    """Return twice the log-likelihoods of the saturated models, less those of the fits."""
    parts = [
        compute_proportion_loglik(*data.response, axis=1)
        for _, data in solved.iterate_data(members)
    ]
    return np.maximum(2 * (np.concatenate(parts) - solved.estimates.loglik[members]), 0)


def compute_null_logliks(solved: SolvedBatch, members: IndexArray) -> FloatArray:
    """Return `Model.null_loglik` of each member."""
    batch, link = solved.source.batch, solved.options.link
    if batch.generate_data(members[:1], None).offset is None:
        totals = np.hstack([data.compute_totals()[0] for _, data in solved.iterate_data(members)])
        logliks = compute_proportion_loglik(*totals[..., None].astype(float), axis=1)
    elif link.shapes:  # Each member's null model has its own shapes.
        pairs = map(solved.refit_member, members.tolist())
        logliks = np.array(
            [Model(design, link, solution).null_loglik for design, solution in pairs]
        )
    else:

        def generate_data(indices: IndexArray, placement: Any) -> BatchData:
            data = batch.generate_data(indices, None)
            return BatchData(None, np.ones((*data.shape, 1)), data.response, data.offset)

        null_batch = replace(
            batch,
            terms=("Intercept",),
            constant=ConstantColumn(0, 1.0),
            generate_data=generate_data,
            example=None,
            build_design=None,
        )
        logliks = BatchSolver(null_batch, Options(link), needs_covariance=False)(members).loglik
    return np.where(np.isnan(solved.estimates.loglik[members]), np.nan, logliks)


def compute_member_goodness(
    solved: SolvedBatch, members: IndexArray, nobs: FloatArray
) -> dict[str, FloatArray]:
    """Return the measures of `compute_fit_measures` by name. `nobs` is that of `members`."""
    estimates, parts = solved.estimates.take(members), []
    for chunk, data in solved.iterate_data(members):
        eta, logs = solved.predict_own_rows(chunk, data)
        totals, sampling_design = data.compute_totals()[0], data.sampling_design
        with np.errstate(all="ignore"):
            rates, residuals = (
                totals.successes / totals.weights,
                compute_pearson_residuals(*data.response, *logs),
            )
            moments = goodness_of_fit.sum_moments(
                data.response, np.exp(logs[0]), rates, sampling_design.fractional
            )
            eta_moments = goodness_of_fit.sum_eta_moments(eta, data.response.weights)
        parts.append(np.vstack([*totals, np.vecdot(residuals, residuals), moments, eta_moments]))
    sums = np.hstack(parts)
    fit_sums = goodness_of_fit.FitSums(
        sums[:2], sums[2], sums[3:7], sums[7:], estimates.loglik,
        compute_null_logliks(solved, members), compute_deviances(solved, members), nobs,
        count_member_parameters(solved, members), _compute_error_variances(solved, estimates),
    )  # fmt: skip
    is_testable = (sums[0] + sums[1] > nobs * (1 + 1e-12)) & (
        not sampling_design.quasi_likelihood_reason
    )
    measures = goodness_of_fit.combine_sums(fit_sums, sampling_design.fractional, is_testable)
    has_fit = estimates.status <= Status.SEPARATED.code
    return {name: np.where(has_fit, values, np.nan) for name, values in measures.items()}


def _compute_error_variances(solved: SolvedBatch, estimates: Estimates) -> Any:
    """Return the variance of the latent error at each member's link shapes."""
    link, shapes = solved.options.link, estimates.coef[:, len(solved.source.batch.terms) :]
    if not link.shapes:
        return compute_error_moments(link, ())[1, 0]
    return np.array([compute_error_moments(link, tuple(row))[1, 0] for row in shapes])
