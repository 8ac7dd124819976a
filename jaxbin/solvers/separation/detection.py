"""Find the rows that a model can predict perfectly, and what remains estimable without them.

Data are separated if some direction in coefficient space moves no row's predictor away from its
outcome and moves some rows' predictors toward it. The likelihood then increases monotonically
along that direction, and in the limit those rows drop out of it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.execution.link_evaluation import (
    approximate_quantile,
    compute_log_probabilities,
    tabulate_link,
)
from jaxbin.execution.products import scale_sparse_rows
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.streaming import StreamedRows
from jaxbin.execution.threads import split_range
from jaxbin.families.binomial import BinomialCounts
from jaxbin.solvers.rank import ColumnSpace, compute_column_space, project_rows
from jaxbin.solvers.separation.cone import Cone

_SATURATION_THRESHOLD = 0.01  # A row is saturated if its fitted probability is this near 0 or 1.
_BLOCK_ELEMENTS = 2**16
CANCELLATION_TOLERANCE = 1e-11  # A sum this small, relative to its terms, is treated as zero.


@dataclass(frozen=True)
class Separation:
    """The perfectly predicted rows, and the cone of directions that separate them."""

    row_mask: Mask  # For streamed data, it covers only the block in memory.
    directions: FloatArray  # (columns, dimension). A basis of the other rows' null space.
    cone: Cone  # In the coordinates of `directions`.
    row_count: int  # The number of separated rows in all of the data.

    @classmethod
    def from_directions(
        cls, row_data: RowData, mask: Mask, directions: FloatArray, hint: FloatArray | None = None
    ) -> Separation:
        """Return the separation of those rows in `mask` whose predictors `directions` change.

        `hint` is a combination of the `directions` that probably separates them.
        """
        moved_mask, margins = compute_margins(row_data, mask, directions)
        return cls(moved_mask, directions, Cone.from_rows(margins, hint), int(moved_mask.sum()))

    def restrict_to_rows(self, block: RowData) -> Separation:
        """Return this separation with the row mask of `block`, a subset of the data."""
        return replace(
            self, row_mask=compute_margins(block, block.present_mask, self.directions)[0]
        )

    def mask_rows(self, data: RowData | StreamedRows) -> RowData | StreamedRows:
        """Return `data` with the separated rows excluded."""
        if isinstance(data, RowData):
            return data.mask_rows(self.row_mask)
        return data.transform_parts(
            lambda part: part.mask_rows(self.restrict_to_rows(part).row_mask)
        )

    def compute_limits(self, functions: FloatArray) -> FloatArray:
        """Return what separation adds to `functions @ coef`: 0, ±inf, or NaN if undetermined.

        `functions` has shape (functions, columns), and the result has shape (functions,).
        """
        projections = project_rows(functions, self.directions, CANCELLATION_TOLERANCE)
        limits, moved_mask = np.zeros(len(functions)), projections.any(axis=1)
        if moved_mask.any():
            limits[moved_mask] = self.cone.compute_signs(projections[moved_mask]) * np.inf
        return limits


def compute_margins(
    row_data: RowData, mask: Mask, directions: FloatArray, tolerance: float = CANCELLATION_TOLERANCE
) -> tuple[Mask, Any]:
    """Compute how far each direction moves each row's predictor toward the row's outcome.

    Args:
        mask: The rows of `row_data` to consider.
        directions: Directions in coefficient space, of shape (columns, dimension).
        tolerance: The relative size below which a margin is zero.

    Returns:
        A mask of the rows with a nonzero margin, and their margins, of shape (those rows,
        dimension). The margins are a sparse matrix if the design is sparse.
    """
    moved_mask, indices = mask.copy(), np.flatnonzero(mask)
    column_mask = np.count_nonzero(directions, axis=1) > 0
    x, basis = row_data.x.select_columns(column_mask), directions[column_mask]
    signs = np.where(row_data.response.successes[indices] == 0, -1.0, 1.0)
    if x.is_sparse:
        projections = project_rows(x.take(indices).to_sparse(), basis, tolerance)
        margins = scale_sparse_rows(projections, signs)
        moved_mask[indices] = np.diff(margins.indptr) > 0
        return moved_mask, margins[moved_mask[indices]]
    margin_blocks = [directions[:0]]
    for block in split_range(0, indices.size, _BLOCK_ELEMENTS // (x.column_count + 1) + 1):
        margins = project_rows(x.read(indices[block]), basis, tolerance) * signs[block, None]
        moved_mask[indices[block]] = margins.any(axis=1)
        margin_blocks.append(margins[moved_mask[indices[block]]])
    return moved_mask, np.concatenate(margin_blocks)


def find_separating_columns(row_data: RowData) -> Mask:
    """Return a mask of the sparse columns that each separate, such as a level with one outcome."""
    sparse_mask, mask = ~row_data.x.find_dense_columns(), np.zeros(row_data.column_count, bool)
    x = row_data.x.select_columns(sparse_mask).to_sparse()
    outcomes = np.column_stack(row_data.response) > 0  # Whether a row has successes, and failures.
    positive, negative = ((signed > 0).T @ outcomes for signed in (x, -x))
    mask[sparse_mask] = (positive[:, 0] | negative[:, 1]) != (positive[:, 1] | negative[:, 0])
    return mask


def find_null_directions(kept_mask: Mask, space: ColumnSpace) -> FloatArray:
    """Return the null vectors of `space` for its aliased columns that are in `kept_mask`."""
    return space.null_basis[:, kept_mask[~space.kept_mask]]


def compute_separated_loglik(link: Link, counts: BinomialCounts, separated_mask: Mask) -> Any:
    """Return the limit of the separated rows' log-likelihood, summed over the last axis.

    It is zero unless the probabilities of `link` are bounded away from 0 or 1.
    """
    logs = np.diag(compute_log_probabilities(link, np.array([np.inf, -np.inf]), ()))
    logs = np.where(np.isfinite(logs), logs, 0)  # No row diverges toward an invalid probability.
    return sum(log * (n * separated_mask).sum(-1) for log, n in zip(logs, counts, strict=True))


def is_saturated(link: Link, eta: FloatArray, counts: BinomialCounts) -> Mask:
    """Return whether `eta` predicts each row's outcome almost perfectly, elementwise."""
    successes, failures = counts
    is_high = eta > approximate_quantile(link, 1 - _SATURATION_THRESHOLD)
    is_low = eta < approximate_quantile(link, _SATURATION_THRESHOLD)
    exits_below, exits_above = tabulate_link(link).exits_range
    is_certain = (failures == 0) & (successes > 0) & is_high & (not exits_above)
    return is_certain | (successes == 0) & (failures > 0) & is_low & (not exits_below)


def find_saturated_rows(link: Link, row_data: RowData, coef: FloatArray) -> Mask:
    """Return a mask of the rows whose outcome `coef` predicts almost perfectly."""
    return is_saturated(link, row_data.compute_predictor(coef), row_data.response)


def find_separated_rows(link: Link, row_data: RowData, kept_mask: Mask, coef: FloatArray) -> Mask:
    """Return a mask of the rows that are provably separated, among those saturated at `coef`.

    Where the likelihood is flat under Newton's method, no other row can be separated. The other
    rows determine most directions, which reduces the linear program to a few dimensions.
    `kept_mask` marks the columns that are not aliased.
    """
    saturated_mask = find_saturated_rows(link, row_data, coef)
    separated_mask = np.zeros_like(saturated_mask)
    if saturated_mask.any():
        space = compute_column_space(row_data.x, row_data.present_mask & ~saturated_mask)
        if (dropped_mask := kept_mask & ~space.kept_mask).any():
            directions = find_null_directions(kept_mask, space)
            trial = Separation.from_directions(
                row_data, saturated_mask, directions, coef[dropped_mask]
            )
            separated_mask[trial.row_mask] = trial.cone.find_strict_rows()
    return separated_mask
