"""The kernel of average effects: weighted sums over one tile of rows, and their gradients.

It uses the array API, so it runs uncompiled on the host and compiled on a device. A per-row vector
has shape (jobs, rows), where either axis may have length 1 and be broadcast.
"""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxbin.core.links import Link
from jaxbin.execution import link_evaluation
from jaxbin.execution.compilation import jit_on_device
from jaxbin.execution.design_matrix import expand_stored_rows, is_sparse, select_stored_rows
from jaxbin.execution.products import compute_cross_product

type ColumnValues = dict[int, Any]  # Per-row vectors by column index. Omitted columns are zero.


class TileSpec(NamedTuple):
    """The static part of the kernel's input."""

    link: Link
    needs_gradients: bool
    can_leave_range: bool  # Whether to mask probabilities outside of [0, 1].
    replaced_columns: tuple[tuple[int, ...], ...]  # For each entry of `TileData.settings`.
    averages_logs: bool  # Whether log p replaces p.
    is_per_row: bool  # Whether the rows of the only job replace the jobs, and are not summed.


class TileData(NamedTuple):
    """The array part of the kernel's input."""

    x: Any  # (jobs or 1, rows, columns) or, for one job, a sparse matrix.
    params: Any  # (jobs, parameters)
    offset: Any
    weights: Any
    settings: list[list[ColumnValues]]  # For each set of replaced columns, their new values.
    slopes: list[ColumnValues]  # For each variable, the derivatives of the columns.
    # The remaining fields apply to a separated or aliased fit. A limit is 0, ±inf or NaN.
    setting_limits: Any = None  # (settings, jobs, rows), added to the predictors.
    slope_limits: Any = None  # (slopes, jobs, rows), added to the predictors' derivatives.
    predictor_limits: Any = 0.0  # (jobs, rows), added to the predictor in the slopes.
    known_predictor: Any = None  # Replaces the predictor and its limits in the slopes.


def sum_tile(spec: TileSpec, data: TileData) -> Any:
    """Return the weighted sums, over the tile's rows, of each probability and each slope.

    The shape is (jobs, settings + slopes, 1 + parameters): each sum is followed by its gradient.
    Without `spec.needs_gradients`, the last axis has length 1.
    """
    kernel = _TileKernel(spec, data)
    parts = [kernel.sum_probabilities()] if data.settings else []
    return kernel.xp.concat(parts + ([kernel.sum_slopes()] if data.slopes else []), axis=1)


@jit_on_device("spec", "intercept")
def sum_tile_on_device(
    spec: TileSpec, data: TileData, intercept: bool, basis: Any, rows: Any
) -> Any:
    """Return `sum_tile`, where `data.x` holds the stored columns of every row of a `DesignMatrix`.

    `rows` is the index of the tile's first row, or all of its indices, of shape (jobs, rows).
    """
    shape = data.weights.shape
    x = expand_stored_rows(select_stored_rows(data.x, rows, shape[1]), intercept, basis)
    x = x.reshape(*shape, -1)
    return sum_tile(spec, data._replace(x=x, weights=data.weights.astype(float)))


class _TileKernel:
    """The sums of one tile, which share its linear predictor `eta`."""

    def __init__(self, spec: TileSpec, data: TileData) -> None:
        self.spec, self.data, self.xp = spec, data, data.params.__array_namespace__()
        column_count = data.x.shape[-1]
        self.coef, self.shapes = data.params[:, :column_count], data.params[:, None, column_count:]
        self.eta = self._multiply_x() + data.offset

    def sum_probabilities(self) -> Any:
        """Return the part of `sum_tile`'s result for `data.settings`."""
        xp, data, replaced = self.xp, self.data, self.spec.replaced_columns
        remainders = (self.eta - self._multiply_x(list(columns)) for columns in replaced)
        pairs = zip(remainders, data.settings, strict=True)
        etas = (base + self._combine_columns(s) for base, group in pairs for s in group)
        settings = [*settings for settings in data.settings]
        eta = self._stack(etas, len(settings))
        eta = eta if data.setting_limits is None else eta + data.setting_limits
        p, density, *by_shape = link_evaluation.compute_probabilities(
            self.spec.link, eta, self.shapes, is_log=self.spec.averages_logs
        )
        sums = self._sum_weighted(self._mask_out_of_range(p, eta))[..., None]
        if not self.spec.needs_gradients:
            return sums
        bounds = pairwise(accumulate(map(len, data.settings), initial=0))
        gradients = [
            self._apply_chain_rule(density[a:b], [values[a:b] for values in by_shape], columns)
            for (a, b), columns in zip(bounds, replaced, strict=True)
        ]
        total_gradients = self._add_direct_terms(xp.concat(gradients, axis=1), density, settings)
        return xp.concat([sums, total_gradients], axis=2)

    def sum_slopes(self) -> Any:
        """Return the part of `sum_tile`'s result for `data.slopes`."""
        xp, data = self.xp, self.data
        eta = data.known_predictor
        eta = self.eta + data.predictor_limits if eta is None else eta
        density, curvature, *by_shape = link_evaluation.compute_densities(
            self.spec.link, eta, self.shapes, is_log=self.spec.averages_logs
        )
        # The second term propagates NaN from a row whose probability is undetermined.
        density = self._mask_out_of_range(density, eta) + 0 * xp.where(xp.isinf(eta), 0, eta)
        if self.spec.averages_logs:  # The slope of log p is undefined where p is 0.
            density = xp.where(eta == -xp.inf, xp.nan, density)
        derivatives = map(self._combine_columns, data.slopes)  # Of `eta`, in each variable.
        eta_slopes = self._stack(derivatives, len(data.slopes))
        sums = self._sum_weighted(eta_slopes * density)
        if data.slope_limits is not None:  # The density vanishes faster than any slope can grow.
            is_excluded = xp.isinf(eta) | (data.weights == 0)
            sums += self._sum_weighted(xp.where(is_excluded, 0, data.slope_limits))
        if not self.spec.needs_gradients:
            return sums[..., None]
        by_shape = [eta_slopes * values for values in by_shape]
        gradients = self._apply_chain_rule(eta_slopes * curvature, by_shape, ())
        gradients = self._add_direct_terms(gradients, density[None], data.slopes)
        return xp.concat([sums[..., None], gradients], axis=2)

    def _stack(self, vectors: Iterable[Any], count: int) -> Any:
        """Stack per-row vectors. On the host each is stored as it is made, while it is in cache."""
        if self.xp is not np:
            return self.xp.stack([self.xp.broadcast_to(v, self.eta.shape) for v in vectors])
        stacked = np.empty((count, *self.eta.shape))
        for target, vector in zip(stacked, vectors, strict=True):
            target[...] = vector
        return stacked

    def _multiply_x(self, columns: Any = slice(None)) -> Any:
        """Return the contribution of X's `columns` to the linear predictor, shape (jobs, rows)."""
        if not is_sparse(x := self.data.x):
            return self.xp.einsum("...np,...p->...n", x[..., columns], self.coef[:, columns])
        coef = np.zeros(x.shape[1])
        coef[columns] = self.coef[0, columns]
        return (x @ coef)[None]

    def _combine_columns(self, columns: ColumnValues) -> Any:
        """Return the sum of `columns` times their coefficients, or 0 if there are none."""
        return sum(self.coef[:, j, None] * values for j, values in columns.items())

    def _mask_out_of_range(self, values: Any, eta: Any) -> Any:
        """Return `values` with NaN where the link gives no valid probability at `eta`."""
        if not self.spec.can_leave_range:
            return values
        return link_evaluation.mask_out_of_range(values, self.spec.link, eta, self.shapes)

    def _sum_weighted(self, values: Any) -> Any:
        """Sum over rows with their weights, from (quantities, jobs, rows) to (jobs, quantities)."""
        if self.spec.is_per_row:
            return values[:, 0].T
        return self.xp.einsum("k...n,...n->...k", values, self.data.weights)

    def _apply_chain_rule(
        self, by_predictor: Any, by_shape: list[Any], replaced: tuple[int, ...]
    ) -> Any:
        """Return the gradients of weighted sums, shape (jobs, quantities, parameters).

        Args:
            by_predictor: The derivatives in the linear predictor, shape (quantities, jobs, rows).
            by_shape: For each shape parameter, the derivatives in it, with the same shape.
            replaced: The columns that do not enter through X. Their gradients are set to zero.
        """
        x, weighted = self.data.x, (by_predictor * self.data.weights).transpose(1, 2, 0)
        by_coef = (
            (x.T @ weighted[0]).T[None] if is_sparse(x) else compute_cross_product(weighted, x)
        )
        by_coef = _set_entries(by_coef, (..., list(replaced)), 0) if replaced else by_coef
        shape_gradients = (self._sum_weighted(values)[..., None] for values in by_shape)
        return self.xp.concat([by_coef, *shape_gradients], axis=2)

    def _add_direct_terms(
        self, gradients: Any, densities: Any, quantities: list[ColumnValues]
    ) -> Any:
        """Add Σ weight × density × column to the gradient in each given column's coefficient.

        `densities` has shape (quantities, jobs, rows), or a first axis of length 1 for all of them.
        """
        indices, terms, totals = [], [], self._sum_weighted(densities).T
        for index, columns in enumerate(quantities):
            density, total = densities[index % len(totals)], totals[index % len(totals)]
            for j, values in columns.items():
                indices.append((index, j))
                factors = density, self.data.weights, values
                is_constant = values.size == 1
                terms.append(
                    total * values[0]
                    if is_constant
                    else self.xp.einsum("...n,...n,...n->...", *factors)
                )
        if not terms:
            return gradients
        entries = slice(None), *np.transpose(indices)
        return _set_entries(gradients, entries, gradients[entries] + self.xp.stack(terms, axis=1))


def _set_entries(array: Any, index: Any, values: Any) -> Any:
    """Return `array` with `values` at `index`. A NumPy array is modified in place."""
    if not isinstance(array, np.ndarray):
        return array.at[index].set(values)
    array[index] = values
    return array
