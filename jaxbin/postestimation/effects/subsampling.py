"""A weighted stratified subsample of many rows, for averages that are only plotted."""

from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.data.group_labels import argsort_by_group
from jaxbin.fitted.evaluation_data import AtSettings, EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.fitted.row_groups import RowGroups

TARGET_ROW_COUNT = 32_768
_MIN_STRATA_PER_GROUP = 16_384
_QUANTILE_BIN_COUNT = 128


def subsample_rows(model: Model, data: EvaluationData, settings: AtSettings) -> EvaluationData:
    """Return one row of `data` from each stratum, with the total weight of that stratum.

    A stratum is a narrow range of the linear predictor at two of the `settings`, within one group.
    The strata shrink to single rows in the tails, which dominate the mean of a rare event. Data
    that are small, or are evaluated at a mean or median, are returned unchanged.
    """
    groups = data.groups
    if settings.center or groups.row_count <= TARGET_ROW_COUNT:
        return data
    order = _sort_rows(model, data, settings)
    stratum_count = max(TARGET_ROW_COUNT // groups.group_count, _MIN_STRATA_PER_GROUP)
    fractions = np.sin(np.linspace(0, np.pi / 2, stratum_count)) ** 2
    edges = groups.sizes.cumsum()[:, None] - np.rint(groups.sizes[:, None] * fractions)
    edges = np.unique(edges).astype(np.intp)
    weights = np.ones(groups.row_count) if groups.weights is None else groups.weights[order]
    totals = np.add.reduceat(weights, edges[:-1])
    # Select each stratum's weighted median row, so that a row with more weight is more likely.
    indices = np.searchsorted(weights.cumsum(), totals.cumsum() - totals / 2)
    rows = order[indices.clip(edges[:-1], edges[1:] - 1)]
    codes = None if groups.codes is None else groups.codes[rows]
    return data.take_rows(rows, RowGroups(rows.size, totals, codes, groups.group_count))


def _sort_rows(model: Model, data: EvaluationData, settings: AtSettings) -> IndexArray:
    """Return row indices sorted by group, by quantile bin of one predictor, then by another.

    The predictors are those at two settings. They order the rows differently under an interaction.
    """
    groups, grid = data.groups, settings.grid
    first, second = (_compute_predictor(model, data, grid[i]) for i in (0, 3 * len(grid) // 4))
    bins = np.empty(groups.row_count, np.intp)
    bins[np.argsort(first)] = np.arange(groups.row_count) * _QUANTILE_BIN_COUNT // groups.row_count
    cells = bins if groups.codes is None else groups.codes * _QUANTILE_BIN_COUNT + bins
    order = np.argsort(second)
    return order[argsort_by_group(cells[order], groups.group_count * _QUANTILE_BIN_COUNT)]


def _compute_predictor(model: Model, data: EvaluationData, setting: dict[str, Any]) -> FloatArray:
    """Return each row's linear predictor at `setting`, or ±inf if it was separated in the fit."""
    eta = data.apply_setting(setting, None).covariates.build_matrix() @ model.solution.coef
    eta += 0 if data.offset is None else data.offset
    if model.solution.separation is None:
        return eta
    fitted_eta = data.select_values(model.get_predictor())
    return np.where(np.isinf(fitted_eta), fitted_eta, eta)
