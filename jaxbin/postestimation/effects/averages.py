"""Average probabilities and average slopes, with their gradients in the parameters.

The link's derivatives come from autodiff, and matrix products apply the chain rule to the
coefficients. A *job* is one parameter vector evaluated on one group of rows, so subgroups, batch
members and bootstrap replicates are all vectorized in the same way. A *tile* is a block of jobs
and rows that one kernel call evaluates.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.core.links import Link
from jaxbin.data.variables.counterfactuals import ColumnsByIndex
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.device_arrays import DeviceArrayProxy
from jaxbin.execution.link_evaluation import can_leave_range
from jaxbin.execution.placement import Placement
from jaxbin.execution.sources.uncompiled import split_row_blocks
from jaxbin.execution.threads import iterate_parallel, split_range
from jaxbin.fitted.row_groups import RowGroups
from jaxbin.postestimation.effects.kernels import TileData, TileSpec, sum_tile, sum_tile_on_device
from jaxbin.postestimation.effects.predictor_limits import MemberLimits, PredictorLimits

_MAX_DEVICE_TILE_ELEMENTS = 2**28
_TILE_COPIES = 16  # An upper bound on a tile's temporaries, in multiples of its size.


class Counterfactuals(NamedTuple):
    """A request for the average probability with `columns` replaced by each of `settings`."""

    columns: list[int]
    settings: list[ColumnsByIndex]  # A replaced column that a setting omits is zero.


class Jobs(NamedTuple):
    """Parameter vectors, each paired with the group of rows that it is evaluated on."""

    link: Link
    params: FloatArray  # (jobs, parameters)
    group_indices: IndexArray  # (jobs,)
    limits: PredictorLimits | MemberLimits | None = None
    needs_gradients: bool = True
    fitted_x: DesignMatrix | None = None  # Rows whose limits are already known from the fit.
    fitted_predictor: Any = None  # The linear predictor of `fitted_x`, including those limits.
    averages_logs: bool = False  # Whether log p replaces p.
    is_per_row: bool = False  # Whether to return each row's values for the only job, as if jobs.


class _Tile(NamedTuple):
    job_indices: IndexArray
    rows: Any  # A slice that all jobs share, or row indices of shape (jobs, rows).
    shape: tuple[int, ...]  # (jobs, rows), or (1, rows) if `rows` is a slice.
    valid_mask: Mask | bool = True  # False where `rows` is padding.

    def select_rows(self, values: NumericArray) -> NumericArray:
        """Return the tile's entries of a per-row vector. One of length 1 is broadcast."""
        if len(values) == 1:
            return values[None]
        values = np.asarray(values) if isinstance(values, DeviceArrayProxy) else values
        return values[self.rows][None] if isinstance(self.rows, slice) else values[self.rows]

    def select_data(self, data: TileData) -> TileData:
        """Restrict `data`, which covers all jobs and rows, to the tile. Padding has zero weight."""

        def select_values(columns: ColumnsByIndex) -> ColumnsByIndex:
            return {j: self.select_rows(values) for j, values in columns.items()}

        weights = (
            np.ones(self.shape, bool) if data.weights is None else self.select_rows(data.weights)
        )
        return data._replace(
            params=data.params[self.job_indices],
            offset=0.0 if data.offset is None else self.select_rows(data.offset),
            weights=weights * self.valid_mask,
            settings=[list(map(select_values, settings)) for settings in data.settings],
            slopes=list(map(select_values, data.slopes)),
        )


def compute_averages(
    jobs: Jobs,
    x: DesignMatrix,
    offset: FloatArray | None,
    groups: RowGroups,
    counterfactuals: Sequence[Counterfactuals],
    slopes: Sequence[ColumnsByIndex] = (),
) -> FloatArray:
    """Return each job's weighted mean probabilities and slopes over its group of rows.

    Args:
        x: The design, shape (rows, columns).
        offset: Shape (rows,), or None.
        groups: The weight and the group of each row.
        counterfactuals: Each setting of each entry gives one mean probability.
        slopes: For each mean slope, the derivatives of the design columns in its variable.

    Returns:
        Shape (jobs, settings + slopes, 1 + parameters): each mean, followed by its gradient if
        `jobs.needs_gradients`. The means of an empty group are NaN.
    """
    settings = [request.settings for request in counterfactuals]
    replaced_columns = tuple(tuple(request.columns) for request in counterfactuals)
    spec = TileSpec(
        jobs.link,
        jobs.needs_gradients,
        # The log and identity links extrapolate, so that their effects equal their coefficients.
        can_leave_range(jobs.link) and not jobs.link.has_boundary,
        replaced_columns,
        jobs.averages_logs,
        jobs.is_per_row,
    )
    groups = RowGroups(groups.row_count) if jobs.is_per_row else groups
    data = TileData(None, jobs.params, offset, groups.weights, settings, list(slopes))
    placement = x.placement if jobs.limits is None else None  # Limits are computed on the host.
    evaluate_tile = partial(_evaluate_tile, spec, data, jobs, x, placement)

    mean_count = sum(map(len, settings)) + len(slopes)
    row_elements = (1 if x.is_sparse else x.column_count) + 2 * mean_count
    if placement is None:
        max_rows = split_row_blocks(2**20, row_elements)[0].stop
    else:
        budget = min(placement.query_free_bytes() // (8 * _TILE_COPIES), _MAX_DEVICE_TILE_ELEMENTS)
        max_rows = 2 ** max(budget // row_elements, 1).bit_length() // 2
    tiles = list(
        _split_tiles(
            groups, jobs.group_indices[: len(jobs.params)], max_rows, single_job=x.is_sparse
        )
    )
    sums = np.zeros((len(jobs.params), mean_count, 1 + jobs.params.shape[1] * jobs.needs_gradients))
    map_tiles = map if placement else iterate_parallel
    if jobs.is_per_row:
        return np.concatenate(list(map_tiles(evaluate_tile, tiles)))
    with np.errstate(invalid="ignore"):
        for tile, tile_sums in zip(tiles, map_tiles(evaluate_tile, tiles), strict=True):
            sums[tile.job_indices] += tile_sums
    return sums / groups.total_weights[jobs.group_indices, None, None]


def _split_tiles(
    groups: RowGroups, group_indices: IndexArray, max_rows: int, single_job: bool
) -> Iterator[_Tile]:
    """Yield tiles of at most `max_rows` job-row pairs that cover every job with a nonempty group.

    Unless `single_job`, jobs share a tile if each has more than half as many rows as the largest.
    That bounds the padding, which repeats the last row of a smaller group.
    """
    sizes = groups.sizes[group_indices]
    group_starts = groups.sizes.cumsum()[group_indices] - sizes  # Indices into `groups.order`.
    order = np.argsort(-sizes, stable=True)[: np.count_nonzero(sizes)]
    negated_sizes, start = -sizes[order], 0  # In ascending order, for searchsorted.
    while start < order.size:
        max_size = -negated_sizes[start]
        similar_stop = np.searchsorted(negated_sizes, -(max_size // 2), side="left")
        max_jobs = 1 if single_job else max(max_rows // max_size, 1)
        job_indices = order[start : min(start + max_jobs, similar_stop)]
        for rows in split_range(0, max_size, max_rows):
            if groups.codes is None:
                yield _Tile(job_indices, rows, (1, rows.stop - rows.start))
                continue
            positions, job_sizes = np.arange(rows.start, rows.stop), sizes[job_indices, None]
            indices = group_starts[job_indices, None] + np.minimum(positions, job_sizes - 1)
            yield _Tile(
                job_indices, groups.row_order[indices], indices.shape, positions < job_sizes
            )
        start += job_indices.size


def _evaluate_tile(
    spec: TileSpec,
    full_data: TileData,
    jobs: Jobs,
    x: DesignMatrix,
    placement: Placement | None,
    tile: _Tile,
) -> FloatArray:
    """Return `sum_tile` of the tile's part of `x` and `full_data`, on any `placement`'s devices."""
    data = tile.select_data(full_data)
    is_slice = isinstance(tile.rows, slice)
    if placement is not None:
        with placement.enter_scope():
            indices = np.asarray(tile.rows.start if is_slice else tile.rows)
            data = data._replace(x=x.concatenate_on_device())
            return np.asarray(sum_tile_on_device(spec, data, x.intercept, x.basis, indices))
    rows = tile.rows if is_slice else tile.rows.ravel()
    data = data._replace(weights=data.weights.astype(float, copy=False))
    flat_x = x.take(rows).to_sparse() if x.is_sparse else x.read(rows)
    data = data._replace(x=flat_x if x.is_sparse else flat_x.reshape(*tile.shape, -1))
    if jobs.fitted_x is x:
        data = data._replace(known_predictor=tile.select_rows(jobs.fitted_predictor))
    if jobs.limits is not None:
        data = _add_limits(jobs.limits.select_jobs(tile.job_indices), spec, data, flat_x)
    return sum_tile(spec, data)


def _add_limits(
    limits: PredictorLimits | MemberLimits, spec: TileSpec, data: TileData, flat_x: Any
) -> TileData:
    """Return a tile's `data` with its limits set. `flat_x` has shape (jobs × rows, columns)."""
    shape = data.weights.shape

    def compute_limits(columns: Sequence[int], settings: Sequence[ColumnsByIndex]) -> FloatArray:
        raveled = [{j: values.ravel() for j, values in setting.items()} for setting in settings]
        return limits.compute(flat_x, list(columns), raveled, shape[0] == 1).reshape(-1, *shape)

    if data.settings:
        parts = list(map(compute_limits, spec.replaced_columns, data.settings, strict=True))
        data = data._replace(setting_limits=np.concatenate(parts))
    if data.slopes and data.known_predictor is None:
        data = data._replace(predictor_limits=compute_limits([], [{}])[0])
    if data.slopes:
        data = data._replace(slope_limits=compute_limits(range(flat_x.shape[1]), data.slopes))
    return data
