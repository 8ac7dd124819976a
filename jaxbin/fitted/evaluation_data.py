"""The rows that effects are averaged over, with their variables as observed or set by `at`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.data.bioassay import find_controls
from jaxbin.data.design import Design
from jaxbin.data.frames import Frame
from jaxbin.data.group_labels import factorize_groups, get_row_labels, parse_by_columns
from jaxbin.data.validation import parse_choice
from jaxbin.data.variables.classification import Variables
from jaxbin.data.variables.counterfactuals import Covariates
from jaxbin.errors import InputError
from jaxbin.fitted.row_groups import RowGroups

_CENTERS = ("mean", "median")
_MAX_SETTINGS = 10_000


class AtSettings(NamedTuple):
    """The parsed `at` and `others` arguments."""

    grid: list[dict[str, Any]]  # Each setting maps the same variable names to values.
    center: str | None  # "mean" or "median" for the other variables, or None for observed values.

    @classmethod
    def from_arguments(cls, at: Any, others: Any, variable_names: Collection[str]) -> AtSettings:
        """Parse the public arguments.

        Args:
            at: None, "mean", "median", a mapping whose values are crossed, or a frame with one
                row per setting.
            others: None, "observed", "mean" or "median".
            variable_names: The names of all of the model's variables.
        """
        if others is not None:
            others = parse_choice("others", others, ("observed", *_CENTERS))
        center = None if others == "observed" else others
        if at is None:
            return cls([{}], center)
        if isinstance(at, str):
            return cls([{}], parse_choice("at", at.strip().lower().removesuffix("s"), _CENTERS))
        if isinstance(at, Mapping | pd.Series):
            axes = {name: list(value) if np.ndim(value) else [value] for name, value in at.items()}
            _check_setting_count(np.prod([len(values) for values in axes.values()], dtype=float))
            grid = [dict(zip(axes, row, strict=True)) for row in product(*axes.values())]
            return cls(grid, center)
        if not hasattr(at, "columns"):
            raise InputError(
                f"at={at!r} is not known. Use 'mean', 'median', a dict such as {{'age': 30}}, "
                "or a frame with a row for each setting."
            )
        frame = Frame(at)
        # Ignore extra columns only if every variable has one, so that a misspelled name raises.
        is_complete = set(frame.column_names) >= set(variable_names)
        table = frame.read_columns(variable_names if is_complete else frame.column_names)
        _check_setting_count(len(table.labels))
        return cls(pd.DataFrame(table.columns).to_dict("records"), center)

    @property
    def is_centered(self) -> bool:
        """Whether any variable is set to its mean or median over the rows."""
        values = (*setting.values() for setting in self.grid)
        return bool(self.center) or any(isinstance(v, str) and v in _CENTERS for v in values)


@dataclass(frozen=True)
class EvaluationData:
    """Grouped rows to average over. A row's weight is its trials times its weights."""

    covariates: Covariates
    offset: FloatArray | None
    groups: RowGroups
    row_indices: IndexArray | None = None  # Indices into the design's rows. None means all of them.

    @classmethod
    def from_design(cls, design: Design, variables: Variables | None = None) -> EvaluationData:
        """Return the rows of `design` with positive weight, except any controls, as one group.

        For a block of a stream, pass the `variables` of the whole stream.
        """
        row_data, values = design.row_data, design.encoder.get_variables(design.used_mask)
        term_structure, row_indices = design.encoder.term_structure, None
        if not len(design.x):  # A model from published coefficients has levels but no rows.
            return cls(Covariates(Variables(term_structure, values), {}, 1), None, RowGroups(1))
        weights = (
            None if design.response.successes.dtype == bool else design.response.compute_trials()
        )
        if (control_mask := find_controls(design.offset)) is not None:
            weights = design.response.compute_trials() * ~control_mask
        if weights is not None and not weights.all():
            row_indices = np.flatnonzero(weights)
            row_data, weights = row_data.take(row_indices), weights[row_indices]
            values = {name: column[row_indices] for name, column in values.items()}
        variables = variables or Variables(term_structure, values, row_data.x)
        covariates = Covariates.from_design(variables, values, row_data.x)
        return cls(covariates, row_data.offset, RowGroups(len(row_data.x), weights), row_indices)

    @property
    def variables(self) -> Variables:
        return self.covariates.variables

    def group_by_codes(self, codes: IndexArray, group_count: int) -> EvaluationData:
        """Group the rows by `codes`, which has a group index for each row of the design."""
        groups, codes = self.groups, self.select_values(codes)
        return replace(self, groups=RowGroups(groups.row_count, groups.weights, codes, group_count))

    def select_group(self, group: int) -> EvaluationData:
        """Return the rows whose code is `group`, as one group."""
        rows, weights = self.groups.get_row_indices(group), self.groups.weights
        groups = RowGroups(rows.size, None if weights is None else weights[rows])
        return self.take_rows(rows, groups)

    def take_rows(self, rows: IndexArray, groups: RowGroups) -> EvaluationData:
        """Return the rows at the indices `rows`, with `groups` as their weights and codes."""
        values = {name: column[rows] for name, column in self.covariates.values.items()}
        x = self.covariates.build_matrix().take(rows)
        offset = None if self.offset is None else self.offset[rows]
        return EvaluationData(Covariates.from_design(self.variables, values, x), offset, groups)

    def scale_weights(self, factors: FloatArray) -> EvaluationData:
        """Return the rows with their weights times `factors`, which has one for each design row."""
        groups, factors = self.groups, self.select_values(factors)
        rows = np.flatnonzero(factors)
        weights = (factors if groups.weights is None else factors * groups.weights)[rows]
        codes = None if groups.codes is None else groups.codes[rows]
        return self.take_rows(rows, RowGroups(rows.size, weights, codes, groups.group_count))

    def drop_missing(self, name: str) -> EvaluationData:
        """Drop the rows in which variable `name` is missing, and was imputed by a formula term."""
        groups, values = self.groups, self.covariates.values[name]
        if (rows := np.flatnonzero(pd.notna(values[:]))).size == groups.row_count:
            return self
        indices = rows if self.row_indices is None else self.row_indices[rows]
        return replace(self.take_rows(rows, groups.drop_missing(values)[0]), row_indices=indices)

    def select_values(self, values: NumericArray) -> NumericArray:
        """Select these rows' entries from `values`, which has one for each row of the design."""
        return values if self.row_indices is None else values[self.row_indices]

    def group_by(self, design: Design, by: Any) -> tuple[EvaluationData, dict[str, NumericArray]]:
        """Return `group_by_labels` for `by`: None, column names, or a label for each row."""
        if by is None:
            return self, {}
        if not len(design.x):
            raise InputError("by= needs rows, and this model has none. Use at=, or pass data=.")
        dimensions = parse_group_dimensions(by, len(design.x))
        labels = {name: get_row_labels(design, source, "by") for name, source in dimensions.items()}
        return self.group_by_labels(labels)

    def group_by_labels(
        self, labels: dict[str, pd.Series]
    ) -> tuple[EvaluationData, dict[str, NumericArray]]:
        """Group the rows by `labels`, each of which has an entry for every row of the design.

        Returns:
            The grouped data, and for each name the groups' labels, of shape (groups,). Rows with
            a missing label form a separate group, which is sorted last.
        """
        if not labels:
            return self, {}
        if self.row_indices is not None:
            labels = {name: values.iloc[self.row_indices] for name, values in labels.items()}
        codes, keys = factorize_groups(labels, keep_missing=True)
        groups = RowGroups(self.groups.row_count, self.groups.weights, codes, len(keys))
        return replace(self, groups=groups), {name: keys[name].array for name in keys}

    def apply_setting(self, setting: Mapping[str, Any], center: str | None) -> EvaluationData:
        """Return the data with the variables in `setting` replaced by its values.

        If `center` is "mean" or "median", the other variables and the offset are replaced by that
        statistic, and the result has one row per group.
        """
        values = {name: self._resolve_value(name, value) for name, value in setting.items()}
        if center is None and not values:
            return self
        if center is None:
            return replace(self, covariates=self.covariates.replace_values(values))
        groups, factors = self.groups, self.variables.term_structure.factors_by_variable
        for name in self.covariates.values.keys() - values.keys():
            # `pool_rows` already averages a factor's dummies and an untransformed variable.
            is_encoded = any(factor.encode is not None for factor in factors[name])
            if center == "median" or (is_encoded and self.variables[name].kind == "continuous"):
                values[name] = self._compute_center(name, center)
        covariates, group_count = self.covariates.replace_values(values), groups.group_count
        covariates = covariates.pool_rows(groups.compute_mean, group_count)
        offset = None if self.offset is None else groups.compute_center(self.offset, center)
        codes = None if groups.codes is None else np.arange(group_count)
        return EvaluationData(covariates, offset, RowGroups(group_count, None, codes, group_count))

    def iterate_settings(self, settings: AtSettings) -> Iterator[EvaluationData]:
        """Yield `apply_setting` for each setting in `settings.grid`.

        All settings name the same variables, so the other variables are computed only once.
        """
        first, *remaining = settings.grid
        yield (base := self.apply_setting(first, settings.center))
        for setting in remaining:
            names = (name for name, value in setting.items() if value is not first[name])
            changed = {name: self._resolve_value(name, setting[name]) for name in names}
            yield replace(base, covariates=base.covariates.replace_values(changed))

    def _resolve_value(self, name: str, value: Any) -> Any:
        """Parse a `value` from `at`. For a factor, "mean" and "median" are level names."""
        if self.variables[name].kind != "factor" and isinstance(value, str) and value in _CENTERS:
            return self._compute_center(name, value)
        return self.variables.parse_value(name, value)

    def _compute_center(self, name: str, center: str) -> Any:
        """Return each group's `center` of a variable, or a factor's mode, broadcast to the rows."""
        values, kind = self.covariates.get_value(name), self.variables[name].kind
        if kind != "factor" and values.dtype.kind not in "biuf":
            return values
        groups, values = self.groups.drop_missing(values)
        if kind == "factor":
            return self.groups.broadcast_to_rows(groups.compute_mode(values))
        if kind == "binary" and center == "median":
            is_majority = groups.compute_mean(values) > 0.5
            return self.groups.broadcast_to_rows(is_majority.astype(values.dtype))
        return self.groups.broadcast_to_rows(groups.compute_center(values, center))


def parse_group_dimensions(by: Any, row_count: int) -> dict[str, Any]:
    """Map each grouping dimension of `by` to its source: a column name, or `row_count` labels."""
    if by is None:
        return {}
    if isinstance(by, str) or (isinstance(by, list | tuple) and len(by) != row_count):
        return {name: name for name in parse_by_columns(by)}
    return {str(getattr(by, "name", "") or "by"): by}


def _check_setting_count(setting_count: float) -> None:
    if not 0 < setting_count <= _MAX_SETTINGS:
        raise InputError(
            f"at has {setting_count:,.0f} settings. Pass from 1 to {_MAX_SETTINGS:,}; for a "
            "probability in each row of a frame, use predictions."
        )
