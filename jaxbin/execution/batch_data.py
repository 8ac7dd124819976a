"""The arrays of a subset of a batch's members, and the sampling design of their rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.core.protocols import scale_response
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.device_arrays import resolve_gather
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData, find_present_rows


class SamplingDesign(NamedTuple):
    """How the rows were sampled, which standard errors depend on. Each array is per row."""

    # The response already includes both kinds of weights.
    frequency_weights: FloatArray | None = None
    sampling_weights: FloatArray | None = None
    clusters: tuple[NumericArray, ...] = ()  # For each cluster dimension, codes from 0.
    fractional: bool = False  # Whether the outcome is a fraction without a number of trials.

    def map(self, function: Callable[[NumericArray], NumericArray]) -> SamplingDesign:
        """Return a copy with `function` applied to each array."""
        arrays = self.frequency_weights, self.sampling_weights, self.clusters
        return SamplingDesign._make((*jax.tree.map(function, arrays), self.fractional))

    @property
    def quasi_likelihood_reason(self) -> str | None:
        """The reason why the binomial likelihood is only a quasi-likelihood, if it is."""
        if self.fractional:
            return "a fractional outcome"
        if self.sampling_weights is not None:
            return "sampling weights"
        return "clusters" if self.clusters else None


class BatchData(NamedTuple):
    """Per-row arrays have shape (members, rows), and may be broadcast along the first axis.

    The design is `shared_x`, or any `intercept` and then `member_x`, or `shared_x` and then one
    column in `member_x`. Arrays generated under `Placement.keeps_results` may be on the devices.
    """

    shared_x: DesignMatrix | None
    member_x: Any  # (members, rows, columns), or None. On the devices, possibly deferred.
    response: Any
    offset: FloatArray | None = None
    intercept: bool = False
    sampling_design: SamplingDesign = SamplingDesign()
    float32_mask: Mask | None = None  # As in `DesignMatrix`, for `member_x`.

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of members and of rows."""
        return self.response[0].shape

    @property
    def column_count(self) -> int:
        leading_count = self.intercept if self.shared_x is None else self.shared_x.column_count
        return leading_count + (0 if self.member_x is None else self.member_x.shape[2])

    @property
    def present_mask(self) -> Mask:
        """The rows that have a nonzero weight."""
        return find_present_rows(self.response)

    def compute_totals(self) -> tuple[Any, Any]:
        """Return each member's sums of the response and of any offset, each of shape (members,)."""
        return jax.tree.map(_sum_rows, (self.response, self.offset))

    def is_finite(self) -> Mask:
        """Return, for each member, whether all of its values outside of `shared_x` are finite."""
        arrays = jax.tree.leaves((self.member_x, self.response, self.offset))
        return np.all([np.isfinite(a).all(axis=tuple(range(1, a.ndim))) for a in arrays], axis=0)

    def take(self, members: Any) -> BatchData:
        """Return the data with `members` as the index of each array's first axis."""
        arrays = self.member_x, self.response, self.offset
        x, response, offset = jax.tree.map(lambda values: values[members], arrays)
        sampling = self.sampling_design.map(lambda values: values[members])
        return self._replace(member_x=x, response=response, offset=offset, sampling_design=sampling)

    def mask_rows(self, excluded_mask: Mask) -> BatchData:
        """Return a copy with zero weight in the rows of `excluded_mask`, (members, rows)."""
        return self._replace(response=scale_response(self.response, ~excluded_mask))

    def get_member(self, member: int) -> RowData:
        """Return the data of the member at index `member`."""
        data, x = self.take(member), self.shared_x
        x = DesignMatrix((), self.intercept, None, self.float32_mask) if x is None else x
        x = x if data.member_x is None else replace(x, parts=(*x.parts, data.member_x))
        return RowData(x, data.response, data.offset)

    def get_column(self, index: int) -> FloatArray:
        """Return the design's column `index` on the host, of shape (members, rows)."""
        leading_count = self.column_count - (0 if self.member_x is None else self.member_x.shape[2])
        if index >= leading_count:
            return self.member_x[..., index - leading_count].astype(float, copy=False)
        if self.shared_x is None:
            return np.ones(self.shape)
        return np.broadcast_to(self.shared_x @ np.eye(1, leading_count, index)[0], self.shape)

    def to_dense(self, placement: Placement | None = None) -> Any:
        """Return the designs, of shape (members, rows, columns), on any `placement`'s devices.

        On the host, a design that all members share has a first axis of length 1.
        """
        if placement is None:
            shared_x = None if self.shared_x is None else self.shared_x.read(slice(None))
            return self._concatenate_design(np, shared_x)
        with placement.enter_scope():
            x = self._concatenate_design(jnp, self.shared_x and self.shared_x.read_on_device())
            return jnp.broadcast_to(x, (*self.shape, self.column_count))

    def fetch_vectors(self) -> BatchData:
        """Return a copy in which every array except the design is on the host."""
        response, offset = jax.tree.map(np.asarray, (self.response, self.offset))
        sampling_design = self.sampling_design.map(np.asarray)
        return self._replace(response=response, offset=offset, sampling_design=sampling_design)

    def _concatenate_design(self, xp: Any, shared_x: Any) -> Any:
        """Prepend the dense `shared_x`, or any intercept, to `member_x` with the namespace `xp`."""
        if self.member_x is None:
            return shared_x[None]
        leading_shape = *self.shape, self.column_count - self.member_x.shape[2]
        leading = xp.broadcast_to(1.0 if shared_x is None else shared_x, leading_shape)
        return xp.concatenate([leading, resolve_gather(self.member_x)], axis=2, dtype=float)


def _sum_rows(values: Any) -> FloatArray:
    """Sum `values`, of shape (members, rows), by member. A broadcast member is summed once."""
    if isinstance(values, jax.Array):
        return np.asarray(values.sum(axis=1, dtype=float))
    distinct = values if values.strides[0] else values[:1]
    # Unlike sum, einsum adds integers without first converting each one to a wider type.
    totals = np.count_nonzero(distinct, 1) if values.dtype == bool else np.einsum("ij->i", distinct)
    return np.broadcast_to(totals, len(values))
