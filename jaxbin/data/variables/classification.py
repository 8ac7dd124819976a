"""Classifies a model's variables by how the formula uses them and by their observed values."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import NumericArray
from jaxbin.data.column_types import normalize_text
from jaxbin.data.validation import format_value, format_values
from jaxbin.data.variables.numerical_derivatives import estimate_derivatives
from jaxbin.data.variables.term_structure import Factor, TermStructure, build_unknown_name_error
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.device_arrays import DeviceArrayProxy

_PROBE_ROWS = 64
_MAX_BINS = 1000
_ZERO = np.zeros(1)


class Variable(NamedTuple):
    """A model variable's kind and, if it is discrete, the levels that effects compare.

    A "stepped" variable is a number or a date that enters the model only through thresholds or
    bins. An "other" variable has neither a derivative nor levels to compare.
    """

    name: str
    kind: Literal["continuous", "binary", "factor", "stepped", "other"]
    levels: tuple[Any, ...] = ()  # Arrays of shape (1,), with the baseline first.
    labels: tuple[str, ...] = ()  # Display text of each level.


class Variables:
    """Maps variable names to lazily classified `Variable`s, and encodes factors at new values.

    Args:
        structure: How the design columns depend on the variables.
        observed: Each variable's values in the data. For a model without data, it holds only the
            levels of the categorical variables.
        x: The design matrix of the observed rows, if available. It avoids re-encoding levels.
    """

    def __init__(
        self, structure: TermStructure, observed: Mapping[str, Any], x: DesignMatrix | None = None
    ) -> None:
        self.term_structure, self.observed = structure, observed
        self._components = {} if x is None else structure.extract_components(x)
        self._cache: dict[str, Variable] = {}
        self._rowwise_factors: set[str] = set()
        # Keyed by (factor, level).
        self._codings: dict[tuple[str, Any], dict[str, NumericArray]] = {}

    def __getitem__(self, name: Any) -> Variable:
        factors_by_variable = self.term_structure.factors_by_variable
        if not isinstance(name, str) or name not in factors_by_variable:
            raise build_unknown_name_error("variable", name, list(factors_by_variable))
        if name not in self._cache:
            for factor in factors_by_variable[name]:
                self._require_rowwise(factor)
            self._cache[name] = self._classify_variable(name)
        return self._cache[name]

    def parse_value(self, name: str, value: Any) -> Any:
        """Validate a user-supplied `value` of the variable `name`, and return it with shape (1,).

        A categorical variable accepts a level or its label. Any other accepts a finite number.
        """
        variable = self[name]
        if variable.kind == "factor":
            if np.ndim(value) == 0:
                for level, text in zip(variable.levels, variable.labels, strict=True):
                    if text == normalize_text(format_level(value)) or level[0] == value:
                        return level
            raise InputError(
                f"The factor {name!r} has no level {format_value(value)}. "
                f"Its levels are {format_values([level[0] for level in variable.levels])}."
            )
        if not (isinstance(value, Real | np.bool_) and np.isfinite(float(value))):
            cause = f"{name!r} cannot be set to {format_value(value)}"
            raise InputError(cause, "Give a finite number.")
        return np.array([float(value)])

    def encode_factor(self, factor: Factor, values: Mapping[str, Any]) -> dict[str, NumericArray]:
        """Return the components of `factor` at the variable `values`.

        Each input and output array has shape (row_count,), or (1,) if it is constant.
        """
        if missing_names := [name for name in factor.variables if name not in values]:
            raise InputError(
                f"This model has no data from which to take {missing_names[0]!r}. Give it a value "
                "in at=, or build the model with data=."
            )
        inputs = {name: values[name] for name in factor.variables}
        if factor.encode is None:
            return inputs
        self._require_rowwise(factor)
        if (coding := self.get_level_coding(factor, inputs)) is None:
            return factor.encode(inputs)
        return dict.fromkeys(factor.components, _ZERO) | coding

    def get_level_coding(
        self, factor: Factor, values: Mapping[str, Any]
    ) -> dict[str, NumericArray] | None:
        """Return the cached nonzero components of `factor`, each of shape (1,).

        The result is None unless `values` sets the factor's variable to one observed level.
        """
        if not factor.levels or len(level := values[factor.variables[0]]) != 1:
            return None
        return self._codings.get((factor.name, _get_level_key(level)))

    def _require_rowwise(self, factor: Factor) -> None:
        if factor.require_rowwise is not None and factor.name not in self._rowwise_factors:
            factor.require_rowwise(self.observed)
            self._rowwise_factors.add(factor.name)

    def _classify_variable(self, name: str) -> Variable:
        factors, values = self.term_structure.factors_by_variable[name], self.observed.get(name)
        if values is None:
            return Variable(name, "continuous")
        categorical_factor = next((factor for factor in factors if factor.levels), None)
        if categorical_factor is not None or isinstance(values, pd.Categorical):
            return _build_discrete(name, "factor", self._find_levels(name, categorical_factor))
        is_numeric = values.dtype.kind in "biuf"
        if is_numeric and _is_binary(values):
            levels = np.array([[0], [1]], bool if values.dtype == bool else float)
            return Variable(name, "binary", tuple(levels), ("0", "1"))
        if any(factor.encode is None for factor in factors):
            return Variable(name, "continuous")
        if not all(f.is_step or (is_numeric and self._has_zero_slope(f, name)) for f in factors):
            return Variable(name, "continuous" if is_numeric else "other")
        if any(len(factor.variables) > 1 for factor in factors):
            return Variable(name, "other")
        # A bin is a set of values with the same encoding. Its smallest value represents it.
        distinct = values[_find_representative_rows(values)]
        encoded = [v for f in factors for v in self.encode_factor(f, {name: distinct}).values()]
        _, first_indices = np.unique(np.column_stack(encoded), axis=0, return_index=True)
        if first_indices.size > _MAX_BINS:
            return Variable(name, "other")
        return _build_discrete(name, "stepped", distinct[np.sort(first_indices)])

    def _has_zero_slope(self, factor: Factor, name: str) -> bool:
        """Return whether a numeric `factor`, such as `x // 10`, is piecewise constant in `name`."""
        x = self.observed[name]
        rows = np.r_[: len(x) : len(x) // 1000 + 1, np.nanargmin(x), np.nanargmax(x)]
        values = {variable: self.observed[variable][rows] for variable in factor.variables}
        slopes = estimate_derivatives(
            lambda value: self.encode_factor(factor, values | {name: value}), x[rows], x[rows]
        )
        return not any(slope.any() for slope in slopes.values())

    def _find_levels(self, name: str, factor: Factor | None) -> Any:
        """Return the observed levels of `name`, baseline first, and cache the coding of each."""
        values = self.observed[name]
        rows = _find_representative_rows(values)
        if factor is None or factor.encode is None:
            return values[rows]
        level_indices = {level: index for index, level in enumerate(factor.levels)}
        rows = rows[np.argsort([level_indices[level] for level in values[rows]])]
        names = factor.components
        if self._components.keys() >= set(names):
            coding = {component: self._components[component][rows] for component in names}
        else:
            encoded = factor.encode({name: values[rows]})
            coding = {component: np.asarray(encoded[component]) for component in names}
        for row, codes in zip(rows, np.array(list(coding.values())).T, strict=True):
            nonzero = {names[j]: codes[j : j + 1] for j in np.flatnonzero(codes)}
            self._codings[factor.name, _get_level_key(values[row : row + 1])] = nonzero
        # The baseline is the level at which every contrast is zero, if there is one.
        nonzero_masks = (coding[component] != 0 for component in factor.contrast_components)
        nonzero_counts = sum(nonzero_masks, np.zeros(len(rows)))
        return values[rows[np.argsort(nonzero_counts > 0, stable=True)]]


def format_level(level: Any) -> str:
    """Return the display text of `level`: strings are unquoted, and dates omit a midnight time."""
    if isinstance(level, np.datetime64 | pd.Timestamp):
        return str(pd.Timestamp(level)).removesuffix(" 00:00:00")
    if isinstance(level, str):
        return level
    return format_value(level) if np.isscalar(level) else str(level)


def _build_discrete(name: str, kind: Any, levels: Any) -> Variable:
    level_arrays = tuple(levels[i : i + 1] for i in range(len(levels)))
    return Variable(name, kind, level_arrays, tuple(map(format_level, levels)))


def _get_level_key(level: Any) -> Any:
    """Return a hashable cache key for `level`, an array of shape (1,)."""
    return level.codes[0] if isinstance(level, pd.Categorical) else level[0]


def _find_representative_rows(values: Any) -> NumericArray:
    """Return one row index for each distinct value, in sorted or category order."""
    if not isinstance(values, pd.Categorical):
        values = pd.Categorical(values)
    # A prefix usually contains every category, which avoids a full scan.
    for codes in (values.codes[: _PROBE_ROWS * len(values.categories)], values.codes):
        rows = np.full(len(values.categories) + 1, -1)  # The last entry is for missing values.
        rows[codes] = np.arange(codes.size)
        if (rows := rows[:-1]).min(initial=0) >= 0:
            break
    return rows[rows >= 0]


def _is_binary(values: Any) -> bool:
    """Return whether all `values` are 0 or 1, ignoring the NaN that a batch member may have."""
    if isinstance(values, DeviceArrayProxy):
        return values.is_binary()
    # The prefix rejects most variables without a full scan.
    parts = values[..., :_PROBE_ROWS][:_PROBE_ROWS], values
    return all(((part == 0) | (part == 1) | (part != part)).all() for part in parts)
