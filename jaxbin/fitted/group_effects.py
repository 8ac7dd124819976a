"""The groups' estimated intercepts: how many there are, their values, and those of new rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.data.design import Design
from jaxbin.data.frames import Frame
from jaxbin.data.groups import Grouping
from jaxbin.errors import InputError
from jaxbin.execution.group_chunks import Backend
from jaxbin.solvers.grouped.panel import Panel
from jaxbin.solvers.solution import Solution
lazy from jaxbin.data.formula.grouped_design import combine_labels


def count_groups(grouping: Grouping, row_mask: Mask) -> list[int]:
    """Return each factor's number of levels in the rows of `row_mask`."""
    return [int(np.count_nonzero(np.bincount(codes[row_mask]))) for codes in grouping.codes]


def count_effects(grouping: Grouping, row_mask: Mask, factors: Sequence[int]) -> int:
    """Return the rank of the dummies of `factors`, with an intercept, in the rows of `row_mask`.

    Only the redundancies between pairs of factors are found, so with three it may be too high.
    """
    counts, total = count_groups(grouping, row_mask), 0 if factors else 1
    for position, factor in enumerate(factors):
        used = grouping.codes[factor][row_mask]
        components = (
            _label_components(grouping, row_mask, f, factor)[1] for f in factors[:position]
        )
        total += counts[factor] - max((pd.unique(c[used]).size for c in components), default=0)
    return total


def _label_components(
    grouping: Grouping, row_mask: Mask, first: int, second: int
) -> list[IndexArray]:
    """Return the connected component of each level of two factors, whose rows are the edges."""
    split, size = len(grouping.levels[first]), sum(len(grouping.levels[f]) for f in (first, second))
    ends = grouping.codes[first][row_mask], grouping.codes[second][row_mask] + split
    graph = coo_array((np.ones(ends[0].size, bool), ends), shape=(size, size))
    return np.split(connected_components(graph, directed=False)[1], [split])


@dataclass(frozen=True)
class AbsorbedEffects:
    """The effects of each factor's levels. A row's sum is estimable if they are connected."""

    grouping: Grouping
    values: list[FloatArray]
    components: list[list[IndexArray]]  # `_label_components` of the first factor with each other.

    @classmethod
    def from_solution(
        cls, design: Design, solution: Solution, row_effects: FloatArray
    ) -> AbsorbedEffects:
        """Decompose `row_effects`. After the first factor, each component's first level is zero."""
        grouping, row_mask = design.grouping, np.isfinite(row_effects)
        assert grouping is not None
        values = _regress_effects(grouping, row_mask, row_effects)
        components = [_label_components(grouping, row_mask, 0, f) for f in range(1, len(values))]
        for effects, levels, (of_first, labels) in zip(
            values[1:], grouping.levels[1:], components, strict=True
        ):
            order, shifts = levels.argsort()[::-1], np.zeros(of_first.size + labels.size)
            shifts[labels[order]] = effects[order]
            effects -= shifts[labels]
            values[0] += shifts[of_first]
        diverging_mask = np.zeros_like(row_mask)
        if solution.separation is not None:  # An effect that cancels a diverging term diverges too.
            diverging_mask = (design.x.read(slice(None)) @ solution.separation.directions).any(
                axis=1
            )
        for effects, codes in zip(values, grouping.codes, strict=True):
            finite, high, low, undetermined = (
                np.bincount(codes, mask) > 0
                for mask in (
                    row_mask,
                    row_effects == np.inf,
                    row_effects == -np.inf,
                    diverging_mask & (row_mask | ~row_mask.any()),
                )
            )
            effects[~finite] = np.select([high & ~low, low & ~high], [np.inf, -np.inf], np.nan)[
                ~finite
            ]
            effects[undetermined] = np.nan
        return cls(grouping, values, components)

    def look_up(self, codes: Sequence[IndexArray]) -> FloatArray:
        """Return the sums for rows with these `find_levels`, or NaN where one is not estimable."""
        with np.errstate(invalid="ignore"):
            total: Any = sum(
                np.append(v, np.nan)[c] for v, c in zip(self.values, codes, strict=True)
            )
        for (of_first, labels), other in zip(self.components, codes[1:], strict=True):
            total[(of_first[codes[0]] != labels[other]) & np.isfinite(total)] = np.nan
        return total


def _regress_effects(
    grouping: Grouping, row_mask: Mask, row_effects: FloatArray
) -> list[FloatArray]:
    """Return some effects of each factor that add up to `row_effects` in `row_mask`."""
    values = [np.zeros(len(levels)) for levels in grouping.levels]
    if not row_mask.any():
        return values
    panel = Panel.from_grouping(grouping, row_mask, Backend())
    primary, (secondary, *_) = panel.regress_columns(
        panel.split_rows(np.ones(row_mask.size)), panel.split_rows(row_effects[:, None])
    )
    for chunk, effects in zip(panel.chunks, primary, strict=True):
        values[panel.primary][chunk.groups] = effects[:, 0]
    for effects in (v for index, v in enumerate(values) if index != panel.primary):
        effects[:], secondary = secondary[: effects.size, 0], secondary[effects.size :]
    return values


def find_levels(design: Design, data: Any) -> list[IndexArray]:
    """Return each factor's code in each row of `data`, or -1 if its label is new or missing.

    If `data` is None, the rows are all that were passed to the fit.
    """
    assert design.grouping is not None
    read_labels = design.encoder.get_column if data is None else Frame(data).read_labels
    codes = []
    for levels, columns in zip(design.grouping.levels, design.grouping.spec.factors, strict=True):
        labels = combine_labels(list(map(read_labels, columns)))
        codes.append(levels.get_indexer(labels))
        if (codes[-1] < 0).all() and labels.map(str).isin(levels.map(str)).any():
            raise InputError(
                f"The labels of {columns[0]!r} are text in only one of newdata and the fitted "
                "data. Give them the same type."
            )
    return codes
