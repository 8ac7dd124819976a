"""A chunk of whole groups, on which a `GroupLikelihood` is evaluated and summed by member."""

from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.core.protocols import bind_static
from jaxbin.execution.group_layouts import FlatLayout, LaneLayout, run_on_lanes
from jaxbin.families.binomial import BinomialCounts
from jaxbin.solvers.grouped.mixtures import GroupLikelihood, GroupTerms


class GroupResults(NamedTuple):
    """The last finite results of all groups, which the chunks update in place."""

    modes: FloatArray  # (groups,)
    scores: FloatArray  # (groups, parameters)


@dataclass
class MixtureChunk:
    """Some whole groups, of one member or of several in increasing order."""

    layout: Any
    response: BinomialCounts
    offset: Any
    groups: IndexArray  # Codes that are distinct across members. Padding lanes repeat the last.
    group_members: IndexArray
    initial_modes: FloatArray

    def __post_init__(self) -> None:
        self.group_count = int(self.groups.argmax()) + 1  # Without the padding lanes.
        self.members, self._starts = np.unique(self.group_members, return_index=True)

    def sum_by_member(self, values: Any) -> FloatArray:
        """Sum `values`, of shape (..., groups), to shape (members of the chunk, ...)."""
        values = np.asarray(values)[..., : self.group_count]
        return np.add.reduceat(values, self._starts, axis=-1).T

    def sum_squares(self) -> FloatArray:
        """Return each member's sums of squares of the columns, and last its total, by trials."""
        weights, x = np.asarray(self.response.weights), np.asarray(self.layout.x)
        values = np.concatenate([x**2 * weights, weights[None]])
        is_flat = isinstance(self.layout, FlatLayout)
        return self.sum_by_member(self.layout.sum_rows(values) if is_flat else values.sum(axis=1))

    def evaluate_members(
        self,
        likelihood: GroupLikelihood,
        node_count: int,
        params: FloatArray,
        active_mask: Mask,
        results: GroupResults,
    ) -> list[FloatArray]:
        """Return each member's log-likelihood, score and Hessian. Update the active `results`."""
        xp, layout = self.offset.__array_namespace__(), self.layout
        point = map(xp.asarray, (params[self.group_members].T, results.modes[self.groups]))
        arguments = self.response, self.offset, *point
        if isinstance(layout, FlatLayout):
            terms = likelihood(node_count or None, layout, *arguments)
            hessians = self._sum_flat_hessians(terms)
        else:
            node_count = node_count or (layout.x.shape[1] + 1) // 2
            kernel = bind_static(_evaluate_lanes, likelihood, node_count)
            terms, hessians = run_on_lanes(kernel, layout, arguments)
            hessians = self.sum_by_member(hessians)
        if terms.auxiliary_curvatures is not None:
            split = len(layout.x)
            hessians[..., split:] += self.sum_by_member(terms.auxiliary_curvatures)
            hessians[:, split:, :split] = hessians[:, :split, split:].mT
        logliks, modes, scores = map(np.asarray, (terms.logliks, terms.modes, terms.scores))
        is_updated = active_mask[self.group_members] & np.isfinite(logliks)
        updated: Any = slice(None) if is_updated.all() else is_updated
        results.modes[self.groups[updated]] = modes[updated]
        results.scores[self.groups[updated]] = scores.T[updated]
        return [self.sum_by_member(logliks), self.sum_by_member(scores), hessians]

    def _sum_flat_hessians(self, terms: GroupTerms) -> FloatArray:
        x, codes, size = self.layout.x, self.layout.codes, len(terms.scores)
        group_bounds = np.r_[self._starts, self.group_members.size]
        row_bounds, weighted_x = np.searchsorted(codes, group_bounds), x * terms.row_curvatures
        hessians = np.empty((self.members.size, size, size))
        spans = (starmap(slice, pairwise(bounds)) for bounds in (group_bounds, row_bounds))
        for hessian, groups, rows in zip(hessians, *spans, strict=True):
            left, right = (v[..., groups].mT for v in (terms.weighted_deviations, terms.deviations))
            hessian[:] = x.__array_namespace__().tensordot(left, right, ((1, 2), (1, 2)))
            hessian[: len(x), : len(x)] += weighted_x[:, rows] @ x[:, rows].T
        return hessians


def _evaluate_lanes(
    likelihood: GroupLikelihood, node_count: int, layout: LaneLayout, *args: Any
) -> tuple[GroupTerms, Any]:
    """Return the terms without the Hessian's factors, and each group's Hessian."""
    terms, x = likelihood(node_count, layout, *args), layout.x
    hessians = layout.sum_nodes(terms.weighted_deviations[:, None] * terms.deviations, 2)
    hessians = hessians.at[: len(x), : len(x)].add(layout.sum_products(x * terms.row_curvatures))
    return terms._replace(row_curvatures=None, deviations=None, weighted_deviations=None), hessians
