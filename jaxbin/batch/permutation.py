"""The permutation test of a term: its residuals from the other columns are permuted (Potter, 2005).

The statistic is the likelihood ratio. Each permutation is a member of one batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.batch.definition import Batch
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.solver import BatchSolver, solve_member
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.memory import require_memory
from jaxbin.families.binomial import BinomialCounts
from jaxbin.fitted.model import Model
from jaxbin.solvers.rank import compute_column_space

_BLOCK_ELEMENTS, _MAX_BLOCK_SIZE = 2**14, 32  # One generator draws a block of permutations.
_TIE_TOLERANCE = 1e-7


class PermutationResult(NamedTuple):
    statistic: float
    df: int
    replicates: FloatArray  # The statistics of the permutations, NaN where a fit failed.
    scheme: str  # What is permuted, as a phrase.

    @property
    def p_value(self) -> float:
        """Ties and failed fits count as exceedances."""
        is_below = self.replicates < self.statistic - _TIE_TOLERANCE * (1 + self.statistic)
        p_value = (1 + np.count_nonzero(~is_below)) / (1 + is_below.size)
        return np.nan if np.isnan(self.statistic) else p_value


def run_permutation_test[R](
    model: Model,
    options: Options,
    tested_mask: Mask,
    reps: int,
    seed: int,
    assemble: Callable[[PermutationResult], R],
    progress: bool | None,
) -> R:
    """Test the columns in `tested_mask`, and return `assemble` of the `PermutationResult`.

    Raises:
        InputError: The rows cannot be permuted, or the other columns determine the tested ones.
    """
    design = model.design
    if design.response.sampling_weights is not None or design.survey or len(design.clusters) > 1:
        raise InputError(
            "With a survey, sampling weights or two-way clusters, rows are not exchangeable, so a "
            "permutation test would be wrong. Use joint_test."
        )
    design = design.expand_frequencies()
    if design.response.freq_weights is not None:
        raise InputError("A fraction of a row cannot be permuted. Use whole frequency weights.")
    if design.response.is_grouped and options.variance.dispersion == 1:
        design = design.expand_trials()  # Without overdispersion, the trials are exchangeable.
    require_memory(32.0 * len(design.x) * len(design.terms), "This test", "Use joint_test.")
    null_design = design.select_columns(~tested_mask)
    all_rows = np.ones(len(design.x), bool)
    if null_design.terms:
        null_design = null_design.select_columns(
            compute_column_space(null_design.x, all_rows).kept_mask
        )
    x = design.x.select_columns(tested_mask).read(slice(None))
    joint = replace(null_design.x, parts=(*null_design.x.parts, x))
    x = x[:, compute_column_space(joint, all_rows).kept_mask[len(null_design.terms) :]]
    if not x.size:
        raise InputError("The other terms determine this one, so there is nothing to test.")
    permuter = _Permuter.from_columns(x, null_design, seed)
    task = _PermutationTask.from_design(null_design, options, permuter, reps)

    def build_result(parts: list[FloatArray]) -> R:
        statistics = np.concatenate(parts)
        return assemble(
            PermutationResult(float(statistics[0]), x.shape[1], statistics[1:], permuter.scheme)
        )

    return run_tasks([task], build_result, progress)


@dataclass(frozen=True)
class _Permuter:
    """Gives the tested columns with permuted residuals. Member 0 is the data as they are."""

    fitted: FloatArray  # (units, columns), where a unit is a row or a whole cluster.
    residuals: FloatArray
    strata: IndexArray | None  # The units are permuted within these.
    unit_by_row: IndexArray | None  # If the units are clusters.
    seed: int

    @classmethod
    def from_columns(cls, x: FloatArray, null_design: Design, seed: int) -> _Permuter:
        z, strata, unit_by_row = null_design.x.read(slice(None)), None, None
        if not null_design.clusters:
            return cls(fitted := _project_columns(x, z), x - fitted, None, None, seed)
        _, first_rows, codes = np.unique(
            null_design.clusters[0], return_index=True, return_inverse=True
        )
        sizes = np.bincount(codes)[:, None]

        def compute_means(values: FloatArray) -> FloatArray:
            sums = np.zeros((len(sizes), values.shape[1]))
            np.add.at(sums, codes, values)
            return sums / sizes

        if (x == x[first_rows][codes]).all():  # Permuting within clusters would change nothing.
            x, unit_by_row = x[first_rows], codes
            fitted = _project_columns(x, compute_means(z))
        else:  # Only the variation within clusters is permuted, so only that is regressed.
            strata, x_means = codes, compute_means(x)[codes]
            fitted = x_means + _project_columns(x - x_means, z - compute_means(z)[codes], z)
        return cls(fitted, x - fitted, strata, unit_by_row, seed)

    @property
    def scheme(self) -> str:
        if self.unit_by_row is not None:
            return "whole clusters"
        return "rows" if self.strata is None else "rows within clusters"

    def __call__(self, members: IndexArray) -> FloatArray:
        """Return the columns of `members`, of shape (members, rows, columns)."""
        size = int(np.clip(_BLOCK_ELEMENTS // len(self.fitted), 1, _MAX_BLOCK_SIZE))
        blocks, positions = np.unique(members // size, return_inverse=True)
        indices = np.concatenate([self._draw_block(block, size) for block in blocks.tolist()])
        x = self.residuals.take(indices[positions * size + members % size], axis=0) + self.fitted
        return x if self.unit_by_row is None else x[:, self.unit_by_row]

    def _draw_block(self, block: int, size: int) -> IndexArray:
        rng, units = (
            np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(block,))),
            np.arange(len(self.fitted)),
        )
        if self.strata is None:
            indices = rng.permuted(np.tile(units, (size, 1)), axis=1)
        else:
            indices = np.empty((size, units.size), np.intp)
            shuffled = np.argsort(self.strata + rng.random(indices.shape) / 2, axis=1)
            indices[:, np.argsort(self.strata, stable=True)] = shuffled
        if block == 0:
            indices[0] = units
        return indices


@dataclass(frozen=True)
class _PermutationTask(SolverTask):
    """Gives each member's likelihood-ratio statistic."""

    solver: BatchSolver
    null_loglik: float
    null_values: (
        FloatArray | None
    )  # Under Firth's penalty, the `fixed` of each member's null model.

    @classmethod
    def from_design(
        cls, design: Design, options: Options, permuter: _Permuter, reps: int
    ) -> _PermutationTask:
        """`design` is that of the null model. The tested columns follow its columns."""
        tested_count, shared_count = permuter.fitted.shape[1], len(design.terms)
        is_shared, options = tested_count == 1 and shared_count > 0, options._replace(start=None)
        z = design.x.read(slice(None))

        def generate_data(members: IndexArray, placement: Any) -> BatchData:
            x, shape = permuter(members), (len(members), len(z))
            if not is_shared:
                x = np.concatenate([np.broadcast_to(z, (*shape, shared_count)), x], axis=2)
            counts = BinomialCounts(*(np.broadcast_to(v, shape) for v in design.response.counts))
            offset = None if design.offset is None else np.broadcast_to(design.offset, shape)
            return BatchData(design.x if is_shared else None, x, counts, offset)

        terms = (*design.terms, *(f"tested{j}" for j in range(tested_count)))
        batch = Batch.from_shape(terms, design.constant, (reps + 1, len(z)), generate_data)
        fixed = np.r_[
            np.full(shared_count, np.nan),
            np.zeros(tested_count),
            np.full(len(options.link.shapes), np.nan),
        ]
        if options.firth is True:  # The penalty depends on the permuted columns.
            return cls(BatchSolver(batch, options, needs_covariance=False), np.nan, fixed)
        solver = BatchSolver(batch, options, needs_covariance=False)
        null = solve_member(solver.build_design(0), options._replace(fixed=fixed))
        if null.failure is None and null.is_regular:
            solver.warm_start = WarmStart(null.params)
        return cls(solver, null.loglik, None)

    def compute_outputs(self, members: IndexArray) -> FloatArray:
        null_objective: Any = self.null_loglik
        if self.null_values is not None:
            options = self.solver.options._replace(fixed=self.null_values)
            null_objective = self.solver.constrained(members, options).objective
        return 2 * np.maximum(self.solver(members).objective - null_objective, 0)


def _project_columns(
    x: FloatArray, z: FloatArray, reference: FloatArray | None = None
) -> FloatArray:
    """Return the least-squares fit of `x` on `z`, whose columns have the scales of `reference`."""
    scales = np.linalg.norm(z if reference is None else reference, axis=0)
    basis, singular_values, _ = np.linalg.svd(
        z / np.where(scales > 0, scales, 1), full_matrices=False
    )
    basis = basis[:, singular_values > 1e-10]
    return basis @ (basis.T @ x)
