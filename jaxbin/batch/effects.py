"""Margins of the members of a batch, and of the replicates of a bootstrap."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.array_batch import ArrayMembers
from jaxbin.batch.group_batch import GroupMembers
from jaxbin.batch.outcome_batch import OutcomeMembers
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.core.links import Link
from jaxbin.data.variables.classification import Variables
from jaxbin.data.variables.counterfactuals import Covariates
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.products import compute_quadratic_forms
from jaxbin.execution.threads import split_range
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.fitted.row_groups import RowGroups
from jaxbin.inference.covariance import Covariance, compute_covariance, to_std_errors
from jaxbin.postestimation.effects.averages import Jobs
from jaxbin.postestimation.effects.margin_tables import (
    TableLayout,
    apply_delta_method,
    apply_hypothesis,
    mask_limit_errors,
    require_averaged_rows,
)
from jaxbin.postestimation.effects.predictor_limits import MemberLimits, PredictorLimits
from jaxbin.postestimation.effects.requests import MarginRequest, build_jobs
from jaxbin.postestimation.effects.unconditional import compute_covariate_variances
from jaxbin.solvers.solution import Solution

_CHUNK_ELEMENTS = 2**22


def compute_member_margins(
    solved: SolvedBatch,
    selected: IndexArray,
    request: MarginRequest,
    hypothesis: Any,
    unconditional: bool,
) -> tuple[TableLayout, FloatArray, FloatArray]:
    """Return the margins of the sorted members `selected`, each averaged over its own rows.

    Returns:
        The rows of one member's table, then the estimates and the standard errors on their working
        scale, each of shape (members, rows). The last two arguments are the caller's.
    """
    fits, layout, parts = solved.estimates, None, []
    solved.require_unchanged()
    if unconditional:
        require_averaged_rows(request)
    for members, data in _iterate_member_chunks(solved.source, selected):
        layout = layout or TableLayout.from_request(
            request, request.build_labels(data.variables), hypothesis
        )
        estimates, gradients, errors = _compute_chunk(solved, members, data, request)
        jacobians: Any = [None] * members.size
        if layout.hypothesis is not None:
            contrasts = apply_hypothesis(layout.hypothesis, estimates, gradients, errors)
            estimates, gradients, is_undefined, jacobians = contrasts
            errors = np.where(
                is_undefined, np.nan, _compute_errors(gradients, fits.inverse[members])
            )
        for i in np.flatnonzero(np.isfinite(errors).any(axis=1)).tolist() if unconditional else ():
            arguments = data.select_group(i), gradients[i], jacobians[i]
            errors[i] = to_std_errors(
                errors[i] ** 2
                + _compute_covariate_variances(solved, members[i], request, *arguments)
            )
        parts.append((estimates, errors))
    assert layout is not None
    estimates, errors = map(np.concatenate, zip(*parts, strict=True))
    return layout, estimates, errors


def _compute_chunk(
    solved: SolvedBatch, members: IndexArray, data: EvaluationData, request: MarginRequest
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the estimates, gradients and errors of `members`, which are the groups of `data`."""
    fits, link = solved.estimates, solved.options.link
    is_irregular = ~np.isfinite(fits.coef[members]).all(axis=1)
    jobs = Jobs(link, np.nan_to_num(fits.finite_params[members]), np.arange(members.size))
    estimates, gradients, column_mask = request.compute_effects(jobs, data)
    errors = _compute_errors(gradients, fits.inverse[members])
    estimates[is_irregular] = errors[is_irregular] = np.nan
    is_pending = is_irregular & ~np.isnan(fits.loglik[members])
    for subset, cones in solved.iterate_cones(members[is_pending]):
        indices = np.searchsorted(members, subset)
        jobs = Jobs(link, fits.finite_params[subset], indices, MemberLimits(cones))
        estimates[indices], gradients[indices], _ = request.compute_effects(jobs, data)
        limit_errors = _compute_errors(gradients[indices], fits.inverse[subset])
        errors[indices] = mask_limit_errors(
            limit_errors, estimates[indices], column_mask, cones.directions
        )
        is_pending[indices] = False
    for index in np.flatnonzero(is_pending).tolist():
        _, solution = solved.refit_member(members[index])
        jobs = Jobs(
            link, solution.params[None], np.zeros(1, int), PredictorLimits.from_solution(solution)
        )
        result = request.compute_effects(jobs, data.select_group(index))
        covariance, gradients[index] = Covariance(fits.inverse[members[index]]), result.gradients[0]
        estimates[index], errors[index] = apply_delta_method(solution, covariance, result)
    dependencies = column_mask if column_mask.any() else gradients[..., : column_mask.shape[1]] != 0
    is_undefined = np.matvec(dependencies, fits.undefined_mask[members, : column_mask.shape[1]])
    return estimates, gradients, np.where(is_undefined | ~np.isfinite(estimates), np.nan, errors)


def _compute_covariate_variances(
    solved: SolvedBatch,
    member: int,
    request: MarginRequest,
    data: EvaluationData,
    *derivatives: Any,
) -> FloatArray:
    """Return `compute_covariate_variances` of one `member`, whose present rows are `data`."""
    design, solution = solved.refit_member(member)
    model, rows = (
        Model(design, solved.options.link, solution),
        np.flatnonzero(design.row_data.present_mask),
    )
    data, covariance = replace(data, row_indices=rows), compute_covariance(model, solved.options)
    means = request.compute_means(build_jobs(model, data), data)[0][..., 0]
    return compute_covariate_variances(model, covariance, request, data, means, *derivatives)


def _compute_errors(gradients: FloatArray, covariances: FloatArray) -> FloatArray:
    return to_std_errors(compute_quadratic_forms(gradients, covariances))


def compute_replicate_margins(
    model: Model,
    coef: FloatArray,
    refit: Callable[[int], Solution | None],
    data: EvaluationData,
    request: MarginRequest,
    resample: Callable[[int], EvaluationData] | None = None,
) -> FloatArray:
    """Return the margins of each bootstrap replicate, on their working scale.

    Args:
        model: The original fit.
        coef: The replicates' estimates, shape (replicates, parameters).
        refit: Maps a replicate's index to its solution, or to None if it has none. It is called,
            to find the limits, where a parameter that `model` estimated is not finite.
        data: The rows to average over.
        resample: Maps a replicate's index to rows of its own, in the groups of `data`.

    Returns:
        Shape (replicates, margins × groups), with the groups varying fastest.
    """
    original, evaluate_margins = (
        model.solution,
        partial(evaluate_group_margins, request, model.link),
    )
    params = np.where(original.estimated_mask, coef, original.params)
    is_regular: Any = np.isfinite(params).all(axis=1)
    params = np.where(is_regular[:, None], params, 0)
    limits = PredictorLimits.from_solution(replace(original, separation=None))
    if resample is None:
        values = evaluate_margins(params, limits, data)
    else:
        values = np.vstack(
            [evaluate_margins(row[None], limits, resample(r)) for r, row in enumerate(params)]
        )
    values[~is_regular] = np.nan
    for replicate in np.flatnonzero(~is_regular).tolist():
        if (solution := refit(replicate)) is not None:
            limits, rows = (
                PredictorLimits.from_solution(solution),
                resample(replicate) if resample else data,
            )
            values[replicate] = evaluate_margins(solution.params[None], limits, rows)
    return values


def evaluate_group_margins(
    request: MarginRequest,
    link: Link,
    params: FloatArray,
    limits: PredictorLimits | None,
    data: EvaluationData,
) -> FloatArray:
    """Return the margins at each row of `params`, as `compute_replicate_margins` orders them."""
    group_count = data.groups.group_count
    job_params = np.repeat(params, group_count, axis=0)
    group_indices = np.tile(np.arange(group_count), len(params))
    jobs = Jobs(link, job_params, group_indices, limits, needs_gradients=False)
    estimates = request.compute_effects(jobs, data).estimates
    return estimates.reshape(len(params), group_count, -1).mT.reshape(len(params), -1)


def _iterate_member_chunks(
    source: ArrayMembers | GroupMembers, selected: IndexArray
) -> Iterator[tuple[IndexArray, EvaluationData]]:
    """Yield chunks of the sorted members `selected`, and their rows with one group per member."""
    if isinstance(source, GroupMembers):
        data = EvaluationData.from_design(source.full_design)
        codes, group_count = source.member_by_used_row, len(source.keys)
        # The other groups are numbered after the selected ones, and get no job.
        order = np.r_[selected, np.setdiff1d(np.arange(group_count), selected)]
        yield selected, data.group_by_codes(np.argsort(order)[codes], group_count)
        return
    x, member_x, structure = source.columns.x, source.member_x, source.term_structure
    shared = (
        EvaluationData.from_design(source.full_design)
        if isinstance(source, OutcomeMembers)
        else None
    )
    observed: Any = structure.extract_variables(x) if shared is None else shared.variables.observed
    if member_x is not None:  # Variables are classified from the values of all members.
        observed = {name: member_x[..., j - x.intercept] for name, (j,) in structure.terms.items()}
    variables = Variables(structure, observed)
    chunk_size = max(_CHUNK_ELEMENTS // (len(x) * x.column_count), 1)
    for chunk in split_range(0, len(selected), chunk_size):
        members = selected[chunk]
        batch_data, dense_x = source.batch.read_dense(members, source.placement)
        present_mask, weights = batch_data.present_mask, batch_data.response.weights
        rows: Any = np.s_[:] if present_mask.all() else np.flatnonzero(present_mask)
        weights = None if weights.dtype == bool else weights.ravel()[rows]
        codes = np.repeat(np.arange(members.size), len(x))[rows]
        groups = RowGroups(codes.size, weights, codes, members.size)
        if shared is not None:
            indices = np.nonzero(present_mask)[1]
            if shared.row_indices is not None:
                indices = np.searchsorted(shared.row_indices, indices)
            yield members, shared.take_rows(indices, groups)
            continue
        flat_x = DesignMatrix((dense_x.reshape(-1, x.column_count),)).take(rows)
        offset = None if batch_data.offset is None else batch_data.offset.ravel()[rows]
        covariates = Covariates.from_design(variables, structure.extract_variables(flat_x), flat_x)
        yield members, EvaluationData(covariates, offset, groups)
