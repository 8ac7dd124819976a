"""Fit the members of a batch whose models have groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.batch.estimates import Estimates
from jaxbin.batch.solver import solve_member
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.execution.placement import Devices
from jaxbin.fitted.model import Model
lazy from jaxbin.inference.grouped_inference import compute_grouped_covariance
lazy from jaxbin.solvers.grouped.stacked_members import solve_regular_members

_MAX_ITEM_MEMBERS, _MAX_ITEM_ROWS = 256, 2**19


@dataclass(frozen=True)
class GroupedSolver:
    """The counterpart of `BatchSolver`, and the `BatchTask` that keeps every member's estimates."""

    build_design: Callable[[int], Design]
    row_counts: NumericArray
    options: Options

    @property
    def devices(self) -> Devices:
        return self.options.devices

    @property
    def constrained(self) -> GroupedSolver:
        """A solver whose calls can fix any parameter, as this one's can."""
        return self

    def split_members(self) -> list[range]:
        costs = np.maximum(self.row_counts / _MAX_ITEM_ROWS, 1 / _MAX_ITEM_MEMBERS)
        starts = np.unique((costs.cumsum() - costs) // 1, return_index=True)[1]
        return [range(*pair) for pair in pairwise([*starts.tolist(), costs.size])]

    def solve_members(self, members: IndexArray, options: Options | None = None) -> list[Model]:
        """Return the model of each of `members`. One that has no fit has `Solution.failure`."""
        options, designs = options or self.options, list(map(self.build_design, members.tolist()))
        options = options._replace(devices=options.devices.select_for_job(0))
        solutions = solve_regular_members(designs, options)
        return [
            Model(
                design,
                options.link,
                replace(solution or solve_member(design, options), shares_coding=True),
            )
            for design, solution in zip(designs, solutions, strict=True)
        ]

    def __call__(self, members: IndexArray, options: Options | None = None) -> Estimates:
        """Return the estimates of `members`, with the inverse information as covariance."""
        return _collect_estimates(self.solve_members(members, options))

    def fit_members(self, members: IndexArray) -> tuple[Estimates, FloatArray]:
        """Return the estimates with the requested covariance, and the dispersions."""
        models = self.solve_members(members)
        estimates, dispersions = _collect_estimates(models), np.ones(len(models))
        for index, model in enumerate(models):
            covariance = compute_grouped_covariance(model, self.options)
            estimates.inverse[index], estimates.df[index] = covariance.matrix, covariance.df
            dispersions[index] = covariance.dispersion
            if covariance.undefined_mask is not None:
                estimates.undefined_mask[index] = covariance.undefined_mask
        return estimates, dispersions

    def compute_outputs(self, members: IndexArray) -> Estimates:
        return self.fit_members(members)[0]


def _collect_estimates(models: list[Model]) -> Estimates:
    estimates = Estimates.allocate(len(models), len(models[0].terms))
    for index, model in enumerate(models):
        estimates.put_solution(index, model.solution)
    return estimates
