"""Weighted means, medians and modes within groups of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.data.group_labels import argsort_by_group
from jaxbin.execution.device_arrays import DeviceArrayProxy, apply_where_stored


@dataclass(frozen=True)
class RowGroups:
    """A partition of weighted rows.

    Statistics take `values` of shape (rows,) and return shape (groups,). Means, medians and
    variances are NaN for an empty group.
    """

    row_count: int
    weights: FloatArray | None = None  # Positive, shape (rows,). None means all ones.
    codes: IndexArray | None = None  # Each row's group index. None means a single group.
    group_count: int = 1

    @cached_property
    def sizes(self) -> IndexArray:
        """The number of rows in each group."""
        if self.codes is None:
            return np.array([self.row_count])
        return np.bincount(self.codes, minlength=self.group_count)

    @cached_property
    def total_weights(self) -> FloatArray:
        """The total weight of each group, or NaN if it is empty."""
        totals = self.sizes if self.weights is None else self.sum_values(self.weights)
        return np.where(self.sizes > 0, totals, np.nan)

    @cached_property
    def row_order(self) -> IndexArray:
        """The row indices, sorted by group. Requires `codes`."""
        assert self.codes is not None
        return argsort_by_group(self.codes, self.group_count)

    def get_row_indices(self, group: int) -> IndexArray:
        """Return the indices of the rows whose code is `group`."""
        return self.row_order[self.sizes[:group].sum() :][: self.sizes[group]]

    def drop_missing(self, values: Any) -> tuple[RowGroups, Any]:
        """Return the groups and `values` without the rows in which `values` is missing.

        A fitted row can have a missing value if a formula term imputes it.
        """
        # A device array does not come from a formula, so none of its values were imputed.
        if isinstance(values, DeviceArrayProxy):
            return self, values
        if (is_valid := ~np.asarray(pd.isna(values[:]))).all():
            return self, values
        return self.take_rows(np.flatnonzero(is_valid)), values[is_valid]

    def take_rows(self, rows: IndexArray) -> RowGroups:
        """Return the same groups, of the rows at the indices `rows`."""
        weights = None if self.weights is None else self.weights[rows]
        codes = None if self.codes is None else self.codes[rows]
        return RowGroups(rows.size, weights, codes, self.group_count)

    def broadcast_to_rows(self, group_values: Any) -> Any:
        """Return each row's entry of `group_values`. Without `codes`, the shape remains (1,)."""
        return group_values if self.codes is None else group_values[self.codes]

    def compute_center(self, values: NumericArray, center: str) -> FloatArray:
        """Return each group's mean if `center` is "mean", and otherwise its median."""
        return (self.compute_mean if center == "mean" else self.compute_median)(values)

    def compute_mean(self, values: NumericArray) -> FloatArray:
        """Return each group's weighted mean."""

        def sum_weighted(values: Any) -> Any:
            return self.sum_values(values if self.weights is None else values * self.weights)

        return apply_where_stored(sum_weighted, values) / self.total_weights

    def compute_median(self, values: NumericArray) -> FloatArray:
        """Return each group's median, as if the rows were repeated by their weights."""
        return apply_where_stored(self._select_median, values) + 0 * self.total_weights

    def _select_median(self, values: Any) -> Any:
        xp = values.__array_namespace__()
        if self.codes is None and self.weights is None:
            return xp.median(values.astype(float, copy=False))[None]
        order = xp.argsort(values)
        if self.codes is not None:  # NumPy uses radix sort for 8-bit and 16-bit integers.
            codes = xp.asarray(self.codes.astype(np.min_scalar_type(self.group_count)))
            order = order[xp.argsort(codes[order], stable=True)]
        weights = xp.ones(order.size) if self.weights is None else xp.asarray(self.weights)[order]
        cumulative, totals = xp.cumsum(weights), np.nan_to_num(self.total_weights)
        # Search on both sides of each midpoint, to average two values that it falls between.
        midpoint, margin = totals.cumsum() - totals / 2, 1e-11 * totals + 1e-15 * cumulative[-1]
        indices = xp.searchsorted(cumulative, xp.stack([midpoint - margin, midpoint + margin]))
        return values[order[indices.clip(max=self.row_count - 1)]].mean(axis=0, dtype=float)

    def compute_variance(self, values: NumericArray) -> FloatArray:
        """Return each group's weighted variance, with its total weight as the divisor."""
        return self.compute_mean((values - self.broadcast_to_rows(self.compute_mean(values))) ** 2)

    def find_extremes(self, values: NumericArray) -> FloatArray:
        """Return each group's minimum and maximum, with shape (2, groups)."""
        if self.codes is None:
            return np.array([[values.min()], [values.max()]], float)
        extremes = np.full((2, self.group_count), [[np.inf], [-np.inf]]) + 0 * self.total_weights
        for ufunc, out in zip((np.minimum, np.maximum), extremes, strict=True):
            ufunc.at(out, self.codes, values.astype(float, copy=False))
        return extremes

    def compute_frequencies(self, values: Any) -> tuple[Any, NumericArray]:
        """Return the sorted unique values, and their total weights, of shape (groups, levels)."""
        codes, levels = pd.factorize(values[:], sort=True)
        cells = codes if self.codes is None else self.codes * len(levels) + codes
        frequencies = np.bincount(cells, self.weights, self.group_count * len(levels))
        return levels, frequencies.reshape(self.group_count, -1)

    def compute_mode(self, values: Any) -> Any:
        """Return each group's most frequent value. Ties go to the first in sorted order."""
        levels, frequencies = self.compute_frequencies(values)
        return levels[frequencies.argmax(axis=1)]

    def sum_values(self, values: NumericArray) -> NumericArray:
        """Return each group's unweighted sum."""
        if self.codes is None:
            return values.sum(dtype=float)[None]
        xp = values.__array_namespace__()
        return xp.bincount(self.codes, values.astype(float, copy=False), self.group_count)
