"""The definition of a batch: models with the same terms, whose data are generated on demand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxbin.array_types import IndexArray, NumericArray
from jaxbin.data.design import ConstantColumn, Design
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.device_arrays import DeviceArrayProxy
from jaxbin.execution.placement import Placement

# Maps member indices to their data. Random draws are made on the placement's devices, if any.
type GenerateData = Callable[[IndexArray, Placement | None], BatchData]


@dataclass(frozen=True)
class Batch:
    """Models with the same terms, each called a *member* and identified by its index."""

    terms: tuple[str, ...]
    constant: ConstantColumn | None
    row_counts: NumericArray  # (members,). Fitting is fastest if similar counts are adjacent.
    generate_data: GenerateData
    # Data with the structure of a member's, if that is faster than generating a member.
    example: BatchData | None = None
    # Maps a member index to its design, if members have too many columns to be stacked.
    build_design: Callable[[int], Design] | None = None
    relative_cost: float = 1.0  # Of a member, compared with an ordinary fit of its size.

    @classmethod
    def from_shape(
        cls,
        terms: tuple[str, ...],
        constant: ConstantColumn | None,
        shape: tuple[int, int],
        generate_data: GenerateData,
    ) -> Batch:
        """Return a batch of `shape[0]` members that each have `shape[1]` rows."""
        return cls(terms, constant, np.broadcast_to(shape[1], shape[0]), generate_data)

    def __len__(self) -> int:
        return len(self.row_counts)

    def take(self, members: IndexArray) -> Batch:
        """Return the batch whose member i is `members[i]` of this one."""
        build_design = self.build_design
        return replace(
            self,
            row_counts=self.row_counts[members],
            generate_data=lambda indices, placement: self.generate_data(
                members[indices], placement
            ),
            build_design=build_design and (lambda index: build_design(members[index])),
        )

    def read_dense(self, members: IndexArray, placement: Placement | None) -> tuple[BatchData, Any]:
        """Return the members' data, with per-row vectors on the host, and their dense designs.

        The designs have shape (members, rows, columns). With a `placement` they stay on its
        devices, as a `DeviceArrayProxy`.
        """
        if placement is None:
            data = self.generate_data(members, None)
            return data, np.broadcast_to(data.to_dense(), (*data.shape, data.column_count))
        with placement.enter_scope():
            data = self.generate_data(members, placement.copy_uncached(keeps_results=True))
            host_data = data.fetch_vectors()
            return host_data, DeviceArrayProxy(data.to_dense(placement), placement, is_batch=True)


def to_selection(members: IndexArray) -> IndexArray | slice:
    """Return a slice if `members` are consecutive, since indexing with it does not copy."""
    is_consecutive = (np.diff(members) == 1).all()
    return slice(members[0], members[-1] + 1) if is_consecutive else members
