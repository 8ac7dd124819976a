"""The result of a Monte Carlo study."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import Mask
from jaxbin.batch.estimates import count_statuses
from jaxbin.batch.study.cells import Cell
from jaxbin.batch.study.checkpoint import ReplicateResults
from jaxbin.batch.study.grid import to_label
from jaxbin.batch.study.performance import summarize_terms
from jaxbin.data.options import parse_replicate, require_known_options
from jaxbin.data.validation import format_values
from jaxbin.errors import InputError
from jaxbin.plot.accessors import StudyPlots
from jaxbin.report.batch_summaries import build_study_summary, format_status_counts
from jaxbin.report.page import DisplayMixin, Page
from jaxbin.report.text import format_count
from jaxbin.solvers.solution import Status


@dataclass(frozen=True, eq=False, repr=False)
class Study(DisplayMixin):
    """The replicates of every grid point and fit specification: the result of `jb.study`.

    In the tables, each factor of `grid` is a column. A study with `coef` also has `n` and
    `scenario`, which is the index of the true coefficient vector in the list `coef`.
    """

    _cells: list[tuple[Cell, ReplicateResults]]
    seed: int
    """The random seed, whether specified or generated."""

    def summary(self, level: float = 0.95, *, common: bool = False) -> pd.DataFrame:
        """Compute means, bias, RMSE, standard errors, coverage and rejection rates.

        The measures use the replicates with a finite estimate, counted in the column `used`.
        Unless `common` is true, `rejection` is a proportion of all replicates, and profile
        coverage also includes the one-sided intervals of separated replicates.

        Args:
            level: The confidence level for coverage and rejection.
            common: Whether to use only the replicates in which every fit of a term is finite.

        Returns:
            One row per grid point, fit and term, with each measure, its Monte Carlo standard
                error, and the replicate counts `used`, `separated` and `failed`.
        """
        rows: list[dict[str, Any]] = []
        for _, pairs in groupby(self._cells, lambda pair: id(pair[0].scenario)):
            for cell, results in (scenario_cells := list(pairs)):
                masks = None
                if common:
                    reps = len(results.status)
                    masks = [_find_common_replicates(scenario_cells, t, reps) for t in cell.terms]
                has_tests = not cell.options.ridge
                terms = summarize_terms(cell.terms, cell.truth, results, level, has_tests, masks)
                rows += (_get_cell_keys(cell) | row for row in terms)
        return pd.DataFrame(rows)

    @property
    def replicates(self) -> pd.DataFrame:
        """The `estimate`, `std_error` and `status` of each grid point, fit, replicate and term."""
        labels = list(dict.fromkeys(cell.label for cell, _ in self._cells))
        terms = list(dict.fromkeys(term for cell, _ in self._cells for term in cell.terms))
        from_codes = pd.Categorical.from_codes

        def build_frame(cell: Cell, results: ReplicateResults) -> pd.DataFrame:
            reps, term_count = results.estimate.shape
            columns = {
                "fit": from_codes(np.full(reps * term_count, labels.index(cell.label)), labels),
                "replicate": np.repeat(np.arange(reps), term_count),
                "term": from_codes(np.tile(list(map(terms.index, cell.terms)), reps), terms),
                "estimate": results.estimate.flatten(),
                "std_error": results.std_error.flatten(),
                "status": from_codes(np.repeat(results.status, term_count), list(map(str, Status))),
            }
            if cell.uses_profile:
                statistics = np.full((reps, term_count, 2), np.nan)
                count = cell.parameter_count
                statistics[:, :count] = results.lr_statistics[:, :count]
                columns |= {
                    "lr_truth": statistics[..., 0].ravel(),
                    "lr_zero": statistics[..., 1].ravel(),
                }
            keys = {
                k: pd.Series([v]).array.repeat(reps * term_count)
                for k, v in cell.scenario.keys.items()
            }
            return pd.DataFrame(keys | columns, copy=False)

        return pd.concat([build_frame(*pair) for pair in self._cells], ignore_index=True)

    @property
    def plot(self) -> StudyPlots:
        """The methods that plot a measure against a design factor, such as `study.plot.bias()`."""
        return StudyPlots(self)

    def data(self, replicate: int = 0, **grid_point: Any) -> Any:
        """Regenerate the data of one replicate.

        Args:
            replicate: The zero-based replicate index.
            **grid_point: Enough of the summary's columns to select one grid point: `n`,
                `scenario` or the factors of `grid`.

        Returns:
            A frame of the simulated covariates and outcome, or what `generate_data` returns.
        """
        grid = {id(cell.scenario): (cell, len(results.status)) for cell, results in self._cells}
        points = [cell.scenario.keys for cell, _ in grid.values()]
        require_known_options(grid_point, points[0])
        requested = {name: to_label(v) for name, v in grid_point.items() if v is not None}
        matches = [
            (cell, reps)
            for cell, reps in grid.values()
            if all(cell.scenario.keys[name] == value for name, value in requested.items())
        ]
        if len(matches) != 1:
            names = " and ".join(f"{name}=" for name in points[0])
            choices = format_values([tuple(point.values()) for point in points])
            raise InputError(f"Choose one grid point by {names}, from {choices}.")
        cell, reps = matches[0]
        placement = cell.options.devices.create_placement()
        return cell.scenario.draw_frame(parse_replicate(replicate, reps), placement=placement)

    def __repr__(self) -> str:
        return f"<Study: {self._describe_run()}>"

    def _build_page(self) -> Page:
        cells = [cell for cell, _ in self._cells]
        description = f"{self._describe_run()}; seed {self.seed}"
        return build_study_summary(self.summary(), cells, description)

    def _describe_run(self) -> str:
        status = np.concatenate([results.status for _, results in self._cells])
        point_count = len({id(cell.scenario) for cell, _ in self._cells})
        fits, points = format_count(status.size, "fit"), format_count(point_count, "grid point")
        device = self._cells[0][0].options.devices.name
        return f"{fits} at {points} on {device}, {format_status_counts(count_statuses(status))}"


def _find_common_replicates(
    cells: list[tuple[Cell, ReplicateResults]], term: str, reps: int
) -> Mask:
    """Return the mask of replicates where `term` is finite in all of `cells` that have it."""
    is_common = np.ones(reps, bool)
    for cell, results in cells:
        if term in cell.terms:
            is_finite = np.isfinite(results.estimate[:reps, cell.terms.index(term)])
            # After an interruption, another cell may have fewer replicates.
            is_common &= np.pad(is_finite, (0, reps - is_finite.size))
    return is_common


def _get_cell_keys(cell: Cell) -> dict[str, Any]:
    """Return the table columns that identify `cell`, one fit specification at one grid point."""
    return cell.scenario.keys | {"fit": cell.label}
