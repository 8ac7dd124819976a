"""The cluster bootstrap of a model with groups. A group that is drawn twice becomes two groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.bootstrap.task import Replicates
from jaxbin.batch.effects import evaluate_group_margins
from jaxbin.batch.estimates import concatenate_fields
from jaxbin.batch.grouped_solver import GroupedSolver
from jaxbin.batch.runner import run_tasks
from jaxbin.data.design import Design
from jaxbin.data.group_labels import argsort_by_group
from jaxbin.data.groups import Grouping
from jaxbin.data.options import Options
from jaxbin.execution.placement import Devices
from jaxbin.fitted.absorbed_model import AbsorbedModel
from jaxbin.fitted.averaged_model import build_averaged_model
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.fitted.model import Model
from jaxbin.postestimation.effects.absorbed_margins import AbsorbedMargins
from jaxbin.postestimation.effects.predictor_limits import PredictorLimits
from jaxbin.postestimation.effects.requests import MarginRequest


@dataclass(frozen=True)
class GroupResampler:
    """Draws and fits the replicates of `model`. They omit its aliased columns."""

    model: Model
    options: Options
    clusters: IndexArray  # Each row's code.
    reps: int
    seed: int

    def fit_replicates[R](self, assemble: Callable[[Replicates], R], progress: bool | None) -> R:
        """Return `assemble` of the replicates. The arguments are those of `run_bootstrap`."""
        solution = self.model.solution
        kept_mask = np.r_[solution.kept_mask, np.ones(solution.shapes.size, bool)]

        def fit_members(members: IndexArray) -> Replicates:
            estimates, coef = self._solver(members), np.full((members.size, kept_mask.size), np.nan)
            coef[:, kept_mask] = estimates.coef
            return Replicates(coef, estimates.status, estimates.firth)

        task = _ReplicateTask(self._solver, fit_members)
        return run_tasks([task], lambda parts: assemble(concatenate_fields(parts)), progress)

    def compute_margins(
        self, request: MarginRequest, data: EvaluationData, margin_count: int, unconditional: bool
    ) -> FloatArray:
        """Refit the replicates, and return their margins as `compute_replicate_margins` does.

        Absorbed effects exist only for the groups that were drawn, so are always `unconditional`.
        """
        kept_mask, design = self.model.solution.kept_mask, self.model.design

        def compute_member(replicate: int, model: Model) -> FloatArray:
            if model.solution.failure is not None:
                return np.full(margin_count, np.nan)
            solution = model.solution.embed_columns(kept_mask, np.zeros(kept_mask.size))
            rows = self._draw_rows(replicate)[0]
            sample = replace(model.design, x=design.x.take(rows), terms=design.terms)
            model = Model(sample, model.link, solution)
            if solution.groups and solution.groups.eta is not None:
                return _compute_absorbed_margins(model, request, data, rows)
            model, counts = build_averaged_model(model), np.bincount(rows, None, len(design.x))
            return evaluate_group_margins(
                request,
                model.link,
                model.solution.params[None],
                PredictorLimits.from_solution(model.solution),
                data.scale_weights(1.0 * counts) if unconditional else data,
            )[0]

        def compute_members(members: IndexArray) -> list[FloatArray]:
            models = self._solver.solve_members(members)
            return list(map(compute_member, members.tolist(), models, strict=True))

        return run_tasks([_ReplicateTask(self._solver, compute_members)], np.vstack, None)

    @cached_property
    def _solver(self) -> GroupedSolver:
        design = self.model.design.select_columns(self.model.solution.kept_mask)
        design, grouping = replace(design, clusters=()), design.grouping
        assert grouping is not None
        nested = [f for f in range(len(grouping.codes)) if grouping.is_nested(f, self.clusters)]

        def build_design(replicate: int) -> Design:
            rows, draws = self._draw_rows(replicate)
            sample = design.take_rows(rows)
            assert sample.grouping is not None
            codes, levels = list(sample.grouping.codes), list(sample.grouping.levels)
            for factor in nested:
                codes[factor], keys = pd.factorize(draws * len(levels[factor]) + codes[factor])
                levels[factor] = pd.RangeIndex(keys.size)
            return replace(sample, grouping=Grouping(grouping.spec, tuple(codes), tuple(levels)))

        return GroupedSolver(build_design, np.broadcast_to(len(design.x), self.reps), self.options)

    def _draw_rows(self, replicate: int) -> tuple[IndexArray, IndexArray]:
        """Return the rows of `replicate`, and for each the index of the draw that selected it."""
        order, sizes = self._sorted_rows
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(replicate,)))
        drawn = rng.integers(sizes.size, size=sizes.size)
        draws = np.repeat(np.arange(drawn.size), sizes[drawn])
        shifts = sizes.cumsum()[drawn] - sizes[drawn].cumsum()
        return order[np.arange(draws.size) + shifts[draws]], draws

    @cached_property
    def _sorted_rows(self) -> tuple[IndexArray, IndexArray]:
        """The rows in the order of the clusters, and the size of each cluster."""
        sizes = np.bincount(self.clusters)
        return argsort_by_group(self.clusters, sizes.size), sizes


def _compute_absorbed_margins(
    model: Model, request: MarginRequest, data: EvaluationData, rows: IndexArray
) -> FloatArray:
    """Return the margins of a replicate's `model`, which has these of the original `rows`."""
    absorbed, present = AbsorbedModel.from_model(model), np.arange(rows.size)
    if data.row_indices is not None:
        present = np.flatnonzero(np.isin(rows, data.row_indices))
        rows = np.searchsorted(data.row_indices, rows[present])
    assert absorbed.design.offset is not None
    data = data.take_rows(rows, data.groups.take_rows(rows))
    data = replace(data, offset=absorbed.design.offset[present], row_indices=present)
    return AbsorbedMargins.from_request(absorbed, request, data).estimates


@dataclass(frozen=True)
class _ReplicateTask:
    """The `BatchTask` that applies `function` to ranges of the members of `solver`."""

    solver: GroupedSolver
    function: Callable[[IndexArray], Any]

    @property
    def devices(self) -> Devices:
        return self.solver.devices

    def split_members(self) -> list[range]:
        return self.solver.split_members()

    def compute_outputs(self, members: IndexArray) -> Any:
        return self.function(members)
