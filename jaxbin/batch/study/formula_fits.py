"""Fit a formula to a chunk of a study's replicates as one batch, and evaluate their measures."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.batch.estimates import concatenate_fields
from jaxbin.batch.group_batch import GroupMembers
from jaxbin.batch.grouped_solver import GroupedSolver
from jaxbin.batch.solver import solve_member
from jaxbin.batch.study.checkpoint import ReplicateResults
from jaxbin.batch.study.datasets import PILOT_ROWS, Datasets, build_study_error
from jaxbin.batch.study.measures import Measures, MeasureValue, convert_to_statistics
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import InputError, StudyError
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.scheduler import check_cancelled
from jaxbin.solvers.solution import Solution
lazy from jaxbin.data.formula.stacked_design import StackedFormula, VaryingLevelsError

type FitMembers = Callable[[Any, IndexArray], ReplicateResults]

# A chunk takes long enough to amortize its design, and is short enough for progress and Ctrl-C.
_MAX_CHUNK_REPLICATES, _MAX_MEASURED_REPLICATES, _MAX_CHUNK_ROWS = 512, 64, 4 * PILOT_ROWS


@dataclass(frozen=True)
class FormulaModel:
    """One entry of `fits` at one grid point, for replicates that are frames."""

    formula: StackedFormula
    terms: tuple[str, ...]
    sampling_design: SamplingDesign  # Of one row, which shows the kinds of weights and clusters.
    mean_row_count: float
    keys: dict[str, Any]  # The grid point, for error messages.
    measures: Measures | None = None
    measure_names: tuple[str, ...] = ()

    @classmethod
    def from_pilot(
        cls, arguments: Mapping[str, Any], scope: Any, pilot: Datasets, keys: dict[str, Any]
    ) -> FormulaModel:
        """Learn the terms from `pilot`. `arguments` has the `formula` and its `DataOptions`."""
        options = {name: value for name, value in arguments.items() if name != "formula"}
        try:
            data, bounds = pilot.stack()
            formula, design = StackedFormula.from_pilot(
                arguments["formula"], options, scope, data, bounds
            )
        except InputError as error:
            # If only a later replicate is invalid, the study names it when it gets there.
            if (count := len(pilot.replicates)) == 1 or isinstance(error, VaryingLevelsError):
                raise
            return cls.from_pilot(arguments, scope, pilot.take(0, count // 2), keys)
        sampling_design = design.sampling_design.map(lambda values: values[:1].copy())
        return cls(formula, design.terms, sampling_design, np.diff(bounds).mean(), keys)

    def add_measures(self, measures: Measures, pilot: Datasets, options: Options) -> FormulaModel:
        """Return the model with `measures`, named by their results for the first usable fit."""
        model = replace(self, measures=measures)
        for index in range(len(pilot.replicates)):
            datasets = pilot.take(index, index + 1)
            for _, values in model._iterate_measures(datasets, self._load(datasets), options):
                return replace(model, measure_names=tuple(values))
        return replace(model, measure_names=tuple(measures.functions))

    @property
    def chunk_size(self) -> int:
        """The number of replicates to generate and fit at once."""
        limit = _MAX_MEASURED_REPLICATES if self.measures else _MAX_CHUNK_REPLICATES
        return int(np.clip(_MAX_CHUNK_ROWS // max(self.mean_row_count, 1), 1, limit))

    def fit_datasets(
        self, datasets: Datasets, options: Options, fit_members: FitMembers, truth: FloatArray
    ) -> ReplicateResults:
        """Return the results of `datasets`, with the measures after those of `fit_members`.

        `truth` has the true value of each of those terms.

        Raises:
            StudyError: For the first replicate whose data are invalid, or whose measure raises.
        """
        count = len(datasets.replicates)
        try:
            groups = self._load(datasets)
        except StudyError:
            if count == 1:
                raise
            halves = datasets.take(0, count // 2), datasets.take(count // 2, count)
            return concatenate_fields(
                [self.fit_datasets(d, options, fit_members, truth) for d in halves]
            )
        by_member = fit_members(groups.open_solver(options), np.arange(count))
        results = ReplicateResults._make(v[np.argsort(groups.group_by_member)] for v in by_member)
        if self.measures is None:
            return results
        measured = np.full((len(MeasureValue._fields), count, len(self.measure_names)), np.nan)
        for index, values in self._iterate_measures(datasets, groups, options):
            for name, value in values.items():
                measured[:, index, self.measure_names.index(name)] = value
        term_count, statistics = results.estimate.shape[1], np.full((count, truth.size, 2), np.nan)
        statistics[:, : results.lr_statistics.shape[1]] = results.lr_statistics
        statistics[:, term_count:] = convert_to_statistics(
            MeasureValue(*measured), truth[term_count:]
        )
        return results._replace(
            estimate=np.hstack([results.estimate, measured[0]]),
            std_error=np.hstack([results.std_error, measured[1]]),
            lr_statistics=statistics,
        )

    def _load(self, datasets: Datasets) -> GroupMembers:
        try:
            data, bounds = datasets.stack()
            design = self.formula.build_design(data, bounds)
        except InputError as error:
            subject = f"The formula {self.formula.text!r}"
            raise build_study_error(
                subject, error, int(datasets.replicates[0]), self.keys
            ) from error
        return GroupMembers.from_ranges(design, bounds)

    def _iterate_measures(
        self, datasets: Datasets, groups: GroupMembers, options: Options
    ) -> Iterator[tuple[int, dict[str, MeasureValue]]]:
        """Yield the position and the measures of each replicate that has a fit."""
        assert self.measures is not None
        members, solver = np.arange(len(datasets.replicates)), groups.open_solver(options)
        solutions: list[Solution | None]
        if isinstance(solver, GroupedSolver):
            solutions = [model.solution for model in solver.solve_members(members)]
            logliks = np.array([solution and solution.loglik for solution in solutions])
        else:
            logliks = (estimates := solver(members)).loglik
            solutions = [
                estimates.get_solution(member, len(self.terms)) for member in members.tolist()
            ]
        for index, member in enumerate(np.argsort(groups.group_by_member).tolist()):
            check_cancelled()
            if np.isnan(logliks[member]):
                continue
            data = datasets.get_frame(index)
            encoder: Any = _LazyEncoder(partial(self.formula.build_single_design, data))
            design = groups.build_design(member, encoder)
            solution = solutions[member] or solve_member(design, options)
            try:
                values = self.measures.evaluate(design, options, solution, data, self.measure_names)
            except Exception as error:
                replicate = int(datasets.replicates[index])
                raise build_study_error("A measure", error, replicate, self.keys) from error
            yield index, values


class _LazyEncoder:
    """An `Encoder` that is built on first use, since that costs more than most measures."""

    def __init__(self, build_design: Callable[[], Design]) -> None:
        self._build_design = build_design

    @cached_property
    def _encoder(self) -> Any:
        return self._build_design().encoder

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._encoder, name)
