"""Fit the regular members of a batch in one device program, from their starts to their errors.

The program computes each member's start, runs the first round, gathers the slowest members for a
second one, and forms any sandwich. The host receives only the results, and a mask of the members
that remain for `BatchSolverState`: those that are separated, aliased, invalid or very slow.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.array_types import IndexArray, Mask
from jaxbin.batch.definition import Batch
from jaxbin.batch.driver import BatchDriver, BatchResult, WarmStart, iterate_members
from jaxbin.batch.estimates import Estimates
from jaxbin.batch.rounds import FIRST_ROUND, LATER_ROUNDS, RoundSettings
from jaxbin.core.linalg import invert_symmetric, unpack_triangle
from jaxbin.core.newton import MAX_INFLATION, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.core.protocols import Family, RowBlock, bind_static
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.options import Options
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.packed_record import PackedRecord
from jaxbin.execution.sources.device_batch import DeviceBatchLayout, ShardSource
from jaxbin.fitted import score_kernels
from jaxbin.inference.sandwich import (
    compute_sandwich_scale,
    find_small_variances,
    get_leverage_power,
)
from jaxbin.solvers.single_fit import compute_null_intercept
from jaxbin.solvers.solution import Status

_RETRIED_SHARE = 8  # The second round has room for one member in this many.


class _Start(NamedTuple):
    """In the coordinates of the driver's basis."""

    params: Any  # Common to all members, or None for each member's null model.
    inverse: Any
    unit_intercept: Any  # The parameters at which every row's predictor is 1, or zeros.


def can_solve_on_device(
    driver: BatchDriver, batch: Batch, options: Options, member_count: int
) -> bool:
    """Return whether `solve_on_device` supports these options, for this many members at once."""
    layout = driver.layout
    if not isinstance(layout, DeviceBatchLayout) or layout.is_ragged or batch.build_design:
        return False
    has_one_stage = not (options.link.shapes or options.firth is True or options.solver == "lbfgs")
    fits_layout = member_count <= layout.capacity and batch.row_counts[0] <= layout.max_rows
    return bool(has_one_stage and fits_layout and options.fixed is None)


def can_compute_on_device(
    variance: CovarianceOptions, design: SamplingDesign, options: Options
) -> bool:
    """Return whether `solve_on_device` can compute the resolved covariance `variance`."""
    has_plain_rows = not jax.tree.leaves(design[:3])
    return (
        has_plain_rows and variance.is_sandwich and variance.dispersion == 1 and not options.ridge
    )


def solve_on_device(
    driver: BatchDriver,
    batch: Batch,
    members: IndexArray,
    options: Options,
    settings: RoundSettings,
    warm_start: WarmStart | None,
    variance: CovarianceOptions | None,
) -> tuple[Estimates, Mask]:
    """Return the estimates of `members`, and a mask of those for which they are not valid.

    Their `inverse` is the sandwich that `variance` specifies, or by default the inverse
    information. It and the coefficients are read-only.
    """
    count, size = len(members), len(batch.terms)
    unit_intercept, inverse = np.zeros(size), np.zeros((size, size))
    if batch.constant is not None:
        unit_intercept[batch.constant.column] = 1 / batch.constant.value
    if driver.uses_inverse and warm_start and warm_start.inverse is not None:
        inverse = warm_start.inverse
    start = _Start(driver.to_basis(options.start), inverse, driver.to_basis(unit_intercept))
    objective = driver.transform_objective(options.build_objective(size, batch.constant), size)
    inputs = PackedRecord.allocate((driver.layout.count_slots(count),), is_member=())
    inputs["is_member"][:count] = 1
    data = driver.layout.load_members(batch.generate_data, members)
    function = bind_static(_solve_members, driver.has_expensive_hessian, variance)
    outputs = driver.run(function, data, inputs, objective, start, settings, driver.basis)
    params, covariance, loglik, penalty, iterations, is_done = (
        outputs[name].T[:count] for name in outputs.layout.fields
    )
    estimates = Estimates(
        coef=params,
        inverse=covariance,
        loglik=loglik,
        penalty=penalty,
        status=np.full(count, Status.CONVERGED.code, np.int8),
        iterations=iterations.astype(np.int32),
        firth=np.zeros(count, bool),
        finite_params=params,
        separating_direction=np.zeros(params.shape),
        df=np.full(count, np.inf if variance is None else variance.resolve_df(), float),
        undefined_mask=np.zeros(params.shape, bool),
    )
    return estimates, is_done == 0


def _solve_members(
    skips_hessians: bool,
    variance: CovarianceOptions | None,
    source: ShardSource,
    inputs: PackedRecord,
    objective: Objective,
    start: _Start,
    settings: RoundSettings,
    basis: Array | None,
) -> PackedRecord:
    shape, row_count = inputs["is_member"].shape, source.row_count
    response, offset, nobs = jax.tree.map(
        partial(jnp.broadcast_to, shape=shape), source.reduce_blocks(_sum_rows)
    )
    trials, iterate = response.weights, partial(iterate_members, skips_hessians, objective)
    criteria = settings.build_criteria(FIRST_ROUND, trials, row_count)
    if start.params is None:
        link: Any = objective.family.link  # type: ignore[attr-defined]
        intercepts = compute_null_intercept(link, response.successes / trials, offset / row_count)
        params, criteria = (
            jnp.outer(start.unit_intercept, intercepts),
            criteria._replace(null_weight=trials),
        )
    else:
        params = jnp.outer(start.params, jnp.ones(shape))
    result = iterate(source, params, criteria, start.inverse)

    # A member that took no step has invalid data or a singular design, and is not retried.
    is_slow = (result.termination != TerminationReason.CONVERGED.value) & (result.step_count > 0)
    is_slow &= inputs["is_member"] > 0

    def retry_members() -> BatchResult:
        (indices,) = jnp.nonzero(is_slow, size=-(-shape[0] // _RETRIED_SHARE), fill_value=shape[0])
        slow = indices.clip(max=shape[0] - 1)
        iterations = result.step_count[slow]
        criteria = settings.build_criteria(LATER_ROUNDS[0], trials[slow], row_count, iterations)
        criteria = criteria._replace(max_iter=criteria.max_iter * (indices < shape[0]))
        retried = iterate(source.take(slow), result.params[:, slow], criteria, 0 * start.inverse)
        retried = retried._replace(step_count=retried.step_count + iterations)
        return jax.tree.map(
            lambda old, new: old.at[..., indices].set(new, mode="drop"), result, retried
        )

    result = lax.cond(is_slow.any(), retry_members, lambda: result)
    params, covariance = result.params, result.inverse
    is_done = (result.termination == TerminationReason.CONVERGED.value) & (trials > 0)
    if variance is not None:
        covariance, is_regular = _compute_sandwiches(
            variance, objective.family, source, result, nobs
        )
        is_done &= is_regular
    if basis is not None:
        params, covariance = (
            basis @ params,
            source.map_members(lambda v: basis @ v @ basis.T, covariance),
        )
    return PackedRecord.pack(
        shape, params=params, covariance=covariance, loglik=result.loglik, penalty=result.penalty,
        iterations=result.step_count, is_done=is_done,
    )  # fmt: skip


def _sum_rows(block: RowBlock) -> Any:
    """Return the totals of the response and of the offset, and the number of present rows."""
    vectors = block.response, jnp.atleast_2d(block.offset), 1.0 * (block.response.weights != 0)
    return jax.tree.map(lambda values: values.sum(axis=0), vectors)


def _compute_sandwiches(
    variance: CovarianceOptions,
    family: Family,
    source: ShardSource,
    result: BatchResult,
    nobs: Array,
) -> tuple[Array, Array]:
    """Return `compute_sandwich` of independent rows, and a mask of those that need no repair."""

    def sum_scores(kernel: Any, *args: Array) -> Array:
        function = bind_static(_apply_at_estimates, kernel, family)
        return unpack_triangle(source.reduce_blocks(function, result.params, *args))

    def invert_information(kind: Any) -> Any:
        if kind == "observed" or (kind == "expected" and family.has_canonical_link):
            return result.inverse
        matrices = sum_scores(bind_static(score_kernels.sum_information, kind))
        inversion = source.map_members(
            invert_symmetric, matrices, jnp.ones(result.params.shape, bool)
        )
        return jnp.where(
            inversion.is_definite & (inversion.inflation < MAX_INFLATION),
            inversion.inverse,
            jnp.nan,
        )

    power, residual_df = get_leverage_power(variance), nobs - len(result.params)
    bread = invert_information(variance.information)
    meat = sum_scores(
        bind_static(score_kernels.sum_meat, power), *[invert_information("expected")] * bool(power)
    )
    matrix = source.map_members(lambda bread, meat: bread @ meat @ bread, bread, meat)
    matrix *= compute_sandwich_scale(variance, nobs, residual_df)
    is_suspect = find_small_variances(matrix.T, bread.T, "likelihood").any(axis=1)
    return matrix, ~is_suspect & (residual_df > 0) & jnp.isfinite(matrix.sum(axis=(0, 1)))


def _apply_at_estimates(
    kernel: Any, family: Family, block: RowBlock, params: Array, *args: Array
) -> Any:
    extras = dict.fromkeys(("frequency_weights", "sampling_weights"))
    fitted = block._replace(offset=block.design.matvec(params) + block.offset, extras=extras)
    return score_kernels.apply_score_kernel(kernel, family, fitted, (), *args)
