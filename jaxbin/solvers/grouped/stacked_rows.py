"""The rows of several designs with groups, and their division into `MixtureChunk`s."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.config import CONFIG
from jaxbin.data.design import Design
from jaxbin.data.groups import GroupKind
from jaxbin.execution.group_chunks import Backend, GroupRange
from jaxbin.execution.group_layouts import FlatLayout, LaneLayout
from jaxbin.execution.threads import split_range
from jaxbin.families.binomial import BinomialCounts
from jaxbin.solvers.grouped.mixture_chunks import MixtureChunk

_LANE_SIZES = np.array([2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 40, 50, 64])
_FLAT_CLASS, _OMITTED_CLASS = _LANE_SIZES.size, _LANE_SIZES.size + 1  # Lower ones index the sizes.
_LANE_ROWS, _LANE_MULTIPLE = 6400, 16
_MAX_LANE_ELEMENTS = 256  # Of one group's X. Above this, unrolled sums gain nothing.
_MAX_LANE_NODES = 41  # More are rare, and slow to compile.
_NODES_PER_ROW = 3  # The size of a flat chunk's arrays, relative to those of absorbed effects.
_MAX_REPACKED_SHARE = 0.6  # Of the loaded groups that are active.


class ChunkSelector:
    """The chunks of the rows in `row_mask`. It repacks them as members stop iterating."""

    def __init__(self, rows: StackedRows, row_mask: Mask, backend: Backend) -> None:
        self._rows, self._row_mask, self._backend = rows, row_mask, backend
        self._classes = rows.classify_groups(row_mask, backend)
        self._packed_mask: Mask  # The members that the chunks in `_packed` include.
        self._load_all()

    def select_chunks(self, active_mask: Mask, node_count: int) -> list[MixtureChunk]:
        """Return chunks that include the members in `active_mask`, and suit `node_count` nodes."""
        if node_count > _MAX_LANE_NODES and (self._classes < _FLAT_CLASS).any():
            self._classes = self._classes.clip(_FLAT_CLASS)
            self._load_all()
        if active_mask.all():
            return self.all_chunks
        if (active_mask & ~self._packed_mask).any():
            self._packed, self._packed_mask = self.all_chunks, np.ones_like(active_mask)
        chunks = [chunk for chunk in self._packed if active_mask[chunk.members].any()]
        group_mask = np.repeat(active_mask, np.diff(self._rows.group_starts))
        classes = np.where(group_mask, self._classes, _OMITTED_CLASS)
        share = np.sum(classes != _OMITTED_CLASS) / sum(chunk.group_count for chunk in chunks)
        if len(chunks) > CONFIG.thread_count and share <= _MAX_REPACKED_SHARE:
            chunks = self._rows.load_chunks(classes, self._row_mask, self._backend)
            self._packed, self._packed_mask = chunks, active_mask.copy()
        return chunks

    def _load_all(self) -> None:
        self.all_chunks = self._rows.load_chunks(self._classes, self._row_mask, self._backend)
        self._packed = self.all_chunks
        self._packed_mask = np.ones(self._rows.group_starts.size - 1, bool)


class StackedRows(NamedTuple):
    """The concatenated rows of the members."""

    x: FloatArray  # (columns, rows)
    response: BinomialCounts
    offset: FloatArray | None
    codes: IndexArray  # The members' groups are numbered consecutively.
    group_starts: IndexArray  # Each member's first code, and then the number of groups.
    kind: GroupKind

    @classmethod
    def from_designs(cls, designs: Sequence[Design], kind: GroupKind) -> StackedRows:
        def concatenate_members(arrays: Any) -> Any:
            return arrays[0] if len(arrays := list(arrays)) == 1 else np.concatenate(arrays)

        groupings: list[Any] = [design.grouping for design in designs]
        starts = np.cumsum([0, *(len(grouping.levels[0]) for grouping in groupings)])
        return cls(
            concatenate_members(
                d.x.parts[0] if len(d.x.parts) == 1 else d.x.read(slice(None)) for d in designs
            ).T,
            BinomialCounts(
                *(concatenate_members(d.response.counts[k] for d in designs) for k in (0, 1))
            ),
            None if designs[0].offset is None else concatenate_members(d.offset for d in designs),
            concatenate_members(
                g.codes[0] + start for g, start in zip(groupings, starts, strict=False)
            ),
            starts,
            kind,
        )

    def classify_groups(self, row_mask: Mask, backend: Backend) -> NumericArray:
        """Return each group's class. The sizes of group that are worth a program go to lanes."""
        sizes = np.bincount(self.codes[row_mask], minlength=self.group_starts[-1])
        if self.kind is GroupKind.CONDITIONAL:  # The trials determine the number of nodes.
            sizes = np.bincount(self.codes, self.response.weights * row_mask, sizes.size)
        classes = np.searchsorted(_LANE_SIZES, sizes)
        uses_lanes = np.bincount(classes, sizes, _LANE_SIZES.size + 1) >= CONFIG.min_lane_rows
        uses_lanes[:-1] &= _LANE_SIZES.clip(10) * len(self.x) <= _MAX_LANE_ELEMENTS
        uses_lanes &= backend.placement is None and len(self.x) > 0
        classes[~uses_lanes[classes]] = _FLAT_CLASS
        return np.where(sizes > 0, classes, _OMITTED_CLASS).astype(np.int8)

    def load_chunks(
        self, classes: NumericArray, row_mask: Mask, backend: Backend
    ) -> list[MixtureChunk]:
        """Split the rows of `row_mask` by the `classes` of their groups, and then by size."""
        chunks, row_classes = [], classes[self.codes]
        for index in np.flatnonzero(np.bincount(classes)[:_OMITTED_CLASS]).tolist():
            rows = np.flatnonzero(row_mask & (row_classes == index))
            if index == _FLAT_CLASS:
                parts = backend.split_groups(
                    self.codes, rows, CONFIG.group_chunk_rows // _NODES_PER_ROW
                )
                chunks += backend.map_chunks(lambda part: self._load_flat(part, backend), parts)
            else:
                (part,) = backend.split_groups(self.codes, rows, rows.size)
                chunks += self._load_lanes(part, int(_LANE_SIZES[index]))
        return chunks

    def _load_flat(self, part: GroupRange, backend: Backend) -> MixtureChunk:
        layout = FlatLayout(self.x[:, part.rows], part.codes, part.groups.size)
        chunk = self._build_chunk(
            layout, layout.sum_rows, layout.expand_groups, part.rows, True, part.groups
        )
        arrays = chunk.layout.x, part.codes, chunk.response, chunk.offset
        x, codes, chunk.response, chunk.offset = backend.put_arrays(arrays)
        chunk.layout = FlatLayout(x, codes, part.groups.size)
        return chunk

    def _load_lanes(self, part: GroupRange, size: int) -> list[MixtureChunk]:
        """A shorter group is padded with its last row, at zero weight."""
        sizes, positions = np.bincount(part.codes), np.arange(size)[:, None]
        starts, lane_count = (
            sizes.cumsum() - sizes,
            _LANE_ROWS // size // _LANE_MULTIPLE * _LANE_MULTIPLE,
        )

        def load_chunk(span: slice) -> MixtureChunk:
            lanes = np.minimum(np.arange(span.start, span.start + lane_count), sizes.size - 1)
            rows = part.rows[starts[lanes] + np.minimum(positions, sizes[lanes] - 1)]
            layout, valid_mask = (
                LaneLayout(np.ascontiguousarray(self.x[:, rows])),
                positions < sizes[lanes],
            )
            operations = lambda v: v.sum(axis=-2), lambda v: v[..., None, :]
            return self._build_chunk(layout, *operations, rows, valid_mask, part.groups[lanes])

        return Backend().map_chunks(load_chunk, split_range(0, sizes.size, lane_count))

    def _build_chunk(
        self,
        layout: Any,
        sum_rows: Any,
        expand_groups: Any,
        rows: IndexArray,
        valid_mask: Any,
        groups: IndexArray,
    ) -> MixtureChunk:
        response = BinomialCounts(*(1.0 * counts[rows] * valid_mask for counts in self.response))
        offset = np.zeros(rows.shape) if self.offset is None else self.offset[rows]
        modes = np.zeros(groups.size)
        if self.kind is not GroupKind.RANDOM:  # Centering only prevents cancellation.
            weights = response.weights / expand_groups(sum_rows(response.weights))
            x = layout.x - expand_groups(sum_rows(layout.x * weights))
            layout = replace(layout, x=np.where(abs(x) > 1e-13 * abs(layout.x), x, 0))
            modes = np.log(np.divide(*map(sum_rows, response))) - sum_rows(offset * weights)
        members = np.searchsorted(self.group_starts, groups, side="right") - 1
        return MixtureChunk(layout, response, offset, groups, members, modes)
