"""The Newton driver for members of a batch: the step, vmapped, in one compiled loop.

A member's iterations do not depend on the other members of its call, so neither does its result.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.core import newton
from jaxbin.core.linalg import get_diagonal
from jaxbin.core.newton import StoppingCriteria
from jaxbin.core.objective import Objective, compute_score_statistic
from jaxbin.core.protocols import Family, bind_static
from jaxbin.execution import scheduler
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.packed_record import PackedRecord
from jaxbin.execution.placement import Placement
from jaxbin.execution.sources.cpu_batch import BatchSource, CpuBatchLayout
from jaxbin.execution.sources.device_batch import DeviceBatch, DeviceBatchLayout
from jaxbin.execution.threads import split_range
from jaxbin.solvers.solution import Solution

type LoadedMembers = BatchData | DeviceBatch

_MAX_CHEAP_HESSIAN_COLUMNS = 8  # Above this, a Hessian costs at least two score-only passes.


class BatchResult(NamedTuple):
    """The end of each member's iteration. Every field has a leading axis of members."""

    termination: Any
    step_count: Any
    scaled_step_norm: Any
    params: FloatArray  # This field and the following ones are those of `Optimum`.
    loglik: FloatArray
    inverse: FloatArray
    penalty: FloatArray
    unpenalized_decrement: FloatArray

    @property
    def objective(self) -> FloatArray:
        """The penalized log-likelihood."""
        return self.loglik + self.penalty


class WarmStart(NamedTuple):
    """Approximate parameters and, optionally, an approximate inverse information.

    A member's inverse is `inverse` plus the outer product of its `rank_one_update`. That and
    `params` have shape (parameters,) or (members, parameters).
    """

    params: FloatArray
    inverse: FloatArray | None = None
    rank_one_update: Any = 0.0
    distances: FloatArray | None = None  # Ranks the members by the steps that they will need.

    @classmethod
    def from_solution(cls, solution: Solution, variance_ratio: float = 1.0) -> WarmStart | None:
        """Return the start for data like those of `solution`, without its aliased columns.

        It is None if `solution` is not finite. `variance_ratio` multiplies its inverse.
        """
        if solution.separation is not None or solution.failure is not None:
            return None
        mask = np.r_[solution.kept_mask, np.ones(solution.shapes.size, bool)]
        return cls(solution.params[mask], variance_ratio * solution.inverse[mask][:, mask])

    def take(self, indices: NumericArray) -> WarmStart:
        if self.params.ndim == 1:
            return self
        update = self.rank_one_update
        return WarmStart(
            self.params[indices], self.inverse, update[indices] if np.ndim(update) else update
        )


class BatchDriver:
    """Runs members that have the structure of `example` and these `row_counts`.

    With an upper triangular `basis`, the iterations use `x @ basis`. The basis must not change a
    member's own column that follows shared columns.
    """

    def __init__(
        self,
        example: BatchData,
        row_counts: NumericArray,
        basis: FloatArray | None,
        placement: Placement | None,
    ) -> None:
        self.basis, self._column_count, self._shared = basis, example.column_count, None
        self.has_expensive_hessian = example.column_count > _MAX_CHEAP_HESSIAN_COLUMNS
        self.uses_inverse = self.has_expensive_hessian and basis is None  # That of a `WarmStart`.
        self.layout: CpuBatchLayout | DeviceBatchLayout = (
            CpuBatchLayout.from_example(example, row_counts)
            if placement is None
            else DeviceBatchLayout.from_example(example, row_counts, placement)
        )
        if (x := example.shared_x) is not None and len(x) <= self.layout.max_rows:
            x = x if basis is None else x.change_basis(basis[: x.column_count, : x.column_count])
            self._shared = self.layout.load_shared(x)
        self.has_shared_on_host = placement is None and self._shared is not None

    def split_members(self, row_counts: NumericArray, relative_cost: float) -> list[range]:
        """Split the members into ranges, one for each work item. `relative_cost` is the batch's."""
        layout, member_count = self.layout, len(row_counts)
        if isinstance(layout, DeviceBatchLayout) and row_counts.max() <= layout.max_rows:
            return [
                range(member_count)[span] for span in split_range(0, member_count, layout.capacity)
            ]
        return scheduler.split_by_cost(row_counts * relative_cost, self._column_count)

    def maximize(
        self,
        objective: Objective,
        data: LoadedMembers,
        params: FloatArray,
        free_mask: Mask,
        fixed_mask: Mask,
        criteria: StoppingCriteria,
        warm_start: WarmStart | None = None,
    ) -> BatchResult:
        """Iterate from `params`, of shape (members, parameters), until every member has stopped.

        The masks and the fields of `criteria` are as for one fit, or have an axis of members.
        """
        member_count, size = params.shape
        if not self.uses_inverse or warm_start is None or warm_start.inverse is None:
            warm_start = WarmStart(params, np.zeros((size, size)))
        vectors = {
            "movable": free_mask & ~fixed_mask,
            "free": free_mask,
            "rank_one_update": warm_start.rank_one_update,
        }
        objective = self.transform_objective(objective, size)
        function = bind_static(_iterate, self.has_expensive_hessian and not objective.is_firth)
        outputs = self._run_packed(
            function, data, params, vectors, criteria._asdict(), objective, warm_start.inverse
        )
        result = BatchResult._make(outputs[name].T[:member_count] for name in BatchResult._fields)
        if self.basis is None:
            return result
        basis = self.extend_basis(size)
        log_determinant = (
            free_mask @ np.log(np.abs(basis.diagonal())) if objective.is_firth else 0.0
        )
        params = np.einsum("ij,mj->mi", basis, result.params)
        inverse = basis @ result.inverse @ basis.T
        return result._replace(
            params=params, inverse=inverse, penalty=result.penalty - log_determinant
        )

    def compute_score_statistics(
        self, family: Family, data: BatchData, params: FloatArray
    ) -> FloatArray:
        """Return each member's Rao statistic at `params`, of shape (members, parameters)."""
        outputs = self._run_packed(
            bind_static(_compute_score_statistics, family), data, params, {}, {}
        )
        return outputs["statistic"][: len(params)]

    def extend_basis(self, parameter_count: int) -> FloatArray:
        """Return the basis, with an identity block for the auxiliary parameters."""
        assert self.basis is not None
        extended = np.eye(parameter_count)
        extended[: len(self.basis), : len(self.basis)] = self.basis
        return extended

    def to_basis(self, params: FloatArray | None) -> Any:
        """Convert `params`, of shape (..., parameters), to the coordinates of the iterations."""
        if params is None or self.basis is None:
            return params
        return np.einsum(
            "ij,...j->...i", np.linalg.inv(self.extend_basis(params.shape[-1])), params
        )

    def transform_objective(self, objective: Objective, parameter_count: int) -> Objective:
        """Return `objective` in the coordinates of the iterations."""
        if self.basis is None:
            return objective
        basis, origin = self.extend_basis(parameter_count), np.zeros(parameter_count)
        return objective.with_penalty(objective.penalty.change_basis(basis, origin))

    def run(
        self, function: Any, data: LoadedMembers, inputs: PackedRecord, *args: Any
    ) -> PackedRecord:
        """Return the compiled `function(source, inputs, *args)` for the members of `data`."""
        scheduler.check_cancelled()
        return self.layout.run(function, data, self._shared, self.basis, inputs, *args)  # type: ignore[arg-type]

    def _run_packed(
        self, function: Any, data: Any, params: FloatArray, vectors: Any, scalars: Any, *args: Any
    ) -> PackedRecord:
        """`vectors` and `scalars` map names to values for each parameter and for each member."""
        member_count, size = params.shape
        vectors = {"params": self.to_basis(params), **vectors}
        shapes = dict.fromkeys(vectors, (size,)) | dict.fromkeys(scalars, ())
        inputs = PackedRecord.allocate((self.layout.count_slots(member_count),), **shapes)
        for name, values in (vectors | scalars).items():
            inputs[name].T[:member_count] = values
        return self.run(function, data, inputs, *args)


def iterate_members(
    skips_hessians: bool,
    objective: Objective,
    source: BatchSource,
    params: Any,
    criteria: StoppingCriteria,
    inverse: Array,
    rank_one_update: Any = 0.0,
    movable_mask: Any = True,
    free_mask: Any = True,
) -> BatchResult:
    """Inside a program, iterate from `params`, of shape (parameters, members).

    `inverse` and `rank_one_update` are as in `WarmStart`. That and the masks are broadcast to the
    shape of `params`, and every array of the result has a trailing axis of members.
    """

    def init_member(params: Array, movable_mask: Array, update: Array) -> newton.State:
        member_inverse = inverse + jnp.outer(update, update)
        # Until a Hessian gives the true column scale, it is that of an orthogonal design.
        variances = get_diagonal(member_inverse) * source.row_count / 12
        column_scale = jnp.where(variances > 0, lax.rsqrt(variances), 0.0)
        return objective.init(params, movable_mask, member_inverse, column_scale)

    def evaluate(params: Array, needs_hessian: bool) -> Any:
        return objective.evaluate(source, params, free_mask, "observed" if needs_hessian else None)

    *vectors, free_mask = jnp.broadcast_arrays(params, movable_mask, rank_one_update, free_mask)
    states = source.map_members(init_member, *vectors)
    criteria = jax.tree.map(lambda values: jnp.broadcast_to(values, params.shape[1:]), criteria)
    is_approximate = objective.penalty.has_approximate_hessian
    states = newton.maximize_members(evaluate, states, criteria, is_approximate, skips_hessians)
    optimum = objective.penalty.extract_optimum(states)
    return BatchResult(states.termination, states.iteration, states.scaled_step_norm, *optimum)


def _iterate(
    skips_hessians: bool,
    source: BatchSource,
    inputs: PackedRecord,
    objective: Objective,
    inverse: Array,
) -> PackedRecord:
    criteria = StoppingCriteria._make(inputs[name] for name in StoppingCriteria._fields)
    vectors = inputs["rank_one_update"], inputs["movable"] > 0, inputs["free"] > 0
    result = iterate_members(
        skips_hessians, objective, source, inputs["params"], criteria, inverse, *vectors
    )
    return PackedRecord.pack(result.termination.shape, **result._asdict())


def _compute_score_statistics(
    family: Family, source: BatchSource, inputs: PackedRecord
) -> PackedRecord:
    statistic = compute_score_statistic(family, source, inputs["params"])
    return PackedRecord.pack(statistic.shape, statistic=statistic)
