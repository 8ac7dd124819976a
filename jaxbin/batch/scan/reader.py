"""Read a scan's candidates on the rows of its null model, and count their carriers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.batch.scan.candidates import Candidates
from jaxbin.data.design import Design
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.threads import split_range

_READ_BLOCK_ELEMENTS = 2**21


class Inspection(NamedTuple):
    """What one read of some candidates shows. Every field has a leading axis of candidates."""

    counts: FloatArray  # As in `ScanResults`.
    is_incomplete: Mask
    # Whether it has an infinite value, or rows that all have the same outcome. Any p-value would
    # then come from Firth's penalty alone.
    is_invalid: Mask
    entry_counts: FloatArray  # The number of rows in which it is nonzero or missing.


class CandidateReader(NamedTuple):
    """The `candidates`, on the rows of `design`."""

    candidates: Candidates
    design: Design

    def read_blocks(
        self, members: IndexArray, keeps_sparse: bool = False
    ) -> Iterator[tuple[slice, Any, Any]]:
        """Yield slices of `members`, each with the results of `Candidates.read_values`."""
        block_size = max(_READ_BLOCK_ELEMENTS // len(self.design.x), 1)
        block_size = len(members) if keeps_sparse and self.candidates.is_sparse else block_size
        for block in split_range(0, len(members), block_size):
            yield (
                block,
                *self.candidates.read_values(members[block], self.design.used_mask, keeps_sparse),
            )

    def read_sparse(self, members: IndexArray, mask: Mask) -> list[Any]:
        """Return the values and the missing entries of the masked `members`, as CSR arrays."""
        blocks = []
        for block, values, missing_mask in self.read_blocks(members, keeps_sparse=True):
            missing_mask = (
                sparse.csr_array(values.shape, dtype=bool) if missing_mask is None else missing_mask
            )
            blocks.append(
                [_select_sparse_rows(part, mask[block]) for part in (values, missing_mask)]
            )
        return [sparse.vstack(parts, "csr") for parts in zip(*blocks, strict=True)]

    def inspect_candidates(self, members: IndexArray) -> Inspection:
        """Count the rows of `members`, in one read."""
        response, frequencies = self.design.response, self.design.response.compute_frequencies()
        events = response.compute_raw_counts()[0] * frequencies
        # Each row's observation count, whether it has any success and any failure, and 1.
        row_stats = [
            frequencies,
            response.successes > 0,
            response.failures > 0,
            np.ones(len(events)),
        ]
        missing_totals, has_infinity = np.zeros((4, len(members))), np.zeros(len(members), bool)
        carrier_totals = np.zeros((3, len(members)))
        for block, values, missing_mask in self.read_blocks(members, keeps_sparse=True):
            if values.dtype.kind == "f":
                has_infinity[block] = (abs(values) == np.inf).sum(axis=1) > 0
            carrier_totals[:, block] = _sum_masked(values != 0, [frequencies, events, row_stats[3]])
            if missing_mask is not None:
                missing_totals[:, block] = _sum_masked(missing_mask, row_stats)
        nobs, success_rows, failure_rows, _ = np.sum(row_stats, axis=1)[:, None] - missing_totals
        return Inspection(
            np.column_stack([nobs, *carrier_totals[:2]]),
            missing_totals[0] > 0,
            has_infinity | (success_rows == 0) | (failure_rows == 0),
            np.where(has_infinity, np.inf, carrier_totals[2] + missing_totals[3]),
        )


def _select_sparse_rows(values: Any, member_mask: Mask) -> Any:
    """Return the masked members of a result of `Candidates.read_values`, as a CSR array."""
    if is_sparse(values):
        return values[member_mask]
    # This scans in memory order, so it is much faster than indexing and then converting.
    is_selected = values != 0
    is_selected &= member_mask[:, None]
    order: Any = "F" if is_selected.flags.fnc else "C"
    coords = np.unravel_index(np.flatnonzero(is_selected.ravel(order)), values.shape, order)
    return sparse.csr_array((values[coords], coords), values.shape)[member_mask]


def _sum_masked(mask: Any, weights: list[NumericArray]) -> list[NumericArray]:
    """Sum each per-row vector of `weights` over a dense or sparse `mask` of (members, rows)."""
    if is_sparse(mask):
        return [mask @ values.astype(float) for values in weights]

    def sum_weights(values: NumericArray) -> NumericArray:
        if (values == 1).all():
            return row_counts
        rows = np.flatnonzero(values)
        return np.einsum("mn,n->m", mask[:, rows].view(np.uint8), values[rows].astype(float))

    row_counts = mask.view(np.uint8).sum(axis=1, dtype=np.int32)
    return list(map(sum_weights, weights))
