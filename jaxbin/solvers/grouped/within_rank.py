"""Which columns the absorbed effects leave estimable, and the directions that separate rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.design import Design
from jaxbin.data.groups import Grouping
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.group_chunks import Backend
from jaxbin.solvers.grouped.panel import Panel
from jaxbin.solvers.rank import ColumnSpace, compute_column_space, compute_residual_space
from jaxbin.solvers.separation.cone import Cone
from jaxbin.solvers.separation.detection import Separation

_CG_ERROR = 1e-8  # Of a residual, relative to its column within the primary groups.
_MAX_DUMMY_ELEMENTS, _MAX_DUMMIES = 2**24, 200
_MAX_PAIR_ELEMENTS = 2**24


def remove_effects(
    x: DesignMatrix, grouping: Grouping, row_mask: Mask
) -> tuple[FloatArray, ColumnSpace]:
    """Return the residuals of `x` from the effects in the rows of `row_mask`, and their space.

    The residuals are zero in the other rows.
    """
    residuals, norms = np.zeros((len(x), x.column_count)), np.zeros((2, x.column_count))
    if row_mask.any():
        panel = Panel.from_grouping(grouping, row_mask, Backend())
        columns = panel.split_rows(x.read(slice(None)))
        weights = [np.ones(len(part)) for part in columns]
        for index, factors in enumerate((panel.drop_secondary(), panel)):
            norms[index] = np.hypot.reduce([np.linalg.norm(part, axis=0) for part in columns])
            columns = list(
                map(np.subtract, columns, factors.project_columns(weights, columns), strict=True)
            )
        panel.merge_rows(columns, residuals)
    errors = _CG_ERROR * norms[1] * (len(grouping.codes) > 1)
    return residuals, compute_residual_space(x, residuals, norms[0], errors)


def build_separation(
    design: Design, row_mask: Mask, remaining_mask: Mask, kept_mask: Mask, hint: FloatArray
) -> Separation | None:
    """Return the separation of the rows that are in `row_mask` and not in `remaining_mask`.

    A direction separates if it orders each primary group's events above its other rows, once the
    secondary effects are added. The result is None if the effects alone are involved.

    Args:
        kept_mask: The columns that are estimable from `row_mask`.
        hint: The coefficients of a direction that separates some of the rows.
    """
    assert design.grouping is not None
    grouping, x = design.grouping, design.x.select_columns(kept_mask)
    separated_mask, primary = row_mask & ~remaining_mask, np.argmax([*map(len, grouping.levels)])
    dummy_count = sum(map(len, grouping.levels)) - len(grouping.levels[primary])
    is_exact = dummy_count <= min(_MAX_DUMMIES, _MAX_DUMMY_ELEMENTS / len(x))
    if is_exact:
        others = (codes for index, codes in enumerate(grouping.codes) if index != primary)
        dummies = (np.eye(codes.max() + 1)[codes] for codes in others)
        x = replace(x, parts=(*x.parts, *dummies))
        grouping = Grouping(grouping.spec, (grouping.codes[primary],), (grouping.levels[primary],))
    null_basis = remove_effects(x, grouping, remaining_mask)[1].null_basis
    directions = np.eye(kept_mask.size)[:, kept_mask] @ null_basis[: kept_mask.sum()]
    if not directions.any():
        return None
    coordinates = np.linalg.lstsq(directions, hint)[0]
    if is_exact:
        values = x.read(slice(None))
        margins = _compute_pair_margins(
            design, values, null_basis, grouping, row_mask, remaining_mask
        )
        is_independent = compute_column_space(
            DesignMatrix((margins,)), np.ones(len(margins), bool)
        ).kept_mask
        directions, margins = directions[:, is_independent], margins[:, is_independent]
        coordinates = np.ones(margins.shape[1])
    else:  # With many secondary levels, the signs are those of the one direction that was found.
        margins = np.diag(np.where(coordinates < 0, -1.0, 1.0))
    cone = Cone.from_rows(margins, coordinates + (coordinates == 0))
    return Separation(separated_mask, directions, cone, int(separated_mask.sum()))


def _compute_pair_margins(
    design: Design,
    x: FloatArray,
    directions: FloatArray,
    grouping: Grouping,
    row_mask: Mask,
    remaining_mask: Mask,
) -> FloatArray:
    """Return the nonzero differences in `x @ directions` between events and other rows of a group.

    The remaining rows of a group are tied, so one stands for all, on both sides. Where there are
    too many pairs, each row is paired with only some. That can only leave a sign undetermined.
    """
    rows = pd.DataFrame({"group": grouping.codes[0], "row": np.arange(len(x))})
    anchors = rows[remaining_mask].drop_duplicates("group")
    successes, failures = design.response.counts
    upper, lower = (
        pd.concat([anchors, rows[row_mask & ~remaining_mask & (counts > 0)]])
        for counts in (successes, failures)
    )
    limit = max(_MAX_PAIR_ELEMENTS // (len(upper) + len(lower)) // directions.shape[1], 1)
    pairs = pd.concat(
        [
            upper.merge(lower.groupby("group").head(limit), on="group"),
            upper.groupby("group").head(limit).merge(lower, on="group"),
        ]
    ).drop_duplicates()
    values, sizes = x @ directions, np.abs(x) @ np.abs(directions)
    margins = values[pairs.row_x] - values[pairs.row_y]
    margins[np.abs(margins) <= 1e-11 * (sizes[pairs.row_x] + sizes[pairs.row_y])] = 0
    return np.unique(margins[margins.any(axis=1)], axis=0)
