"""Computes design columns and their derivatives with variables set to counterfactual values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import NumericArray
from jaxbin.data.variables.classification import Variables
from jaxbin.data.variables.numerical_derivatives import estimate_derivatives
from jaxbin.data.variables.term_structure import Factor, TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.sparse_columns import build_parts

# Keyed by design column index, without the columns that are the constant zero. Each value has
# shape (row_count,), or (1,) if it is constant.
type ColumnsByIndex = dict[int, NumericArray]

_ONE = np.ones(1)


@dataclass(frozen=True)
class Covariates:
    """Variable values for a set of rows, from which design columns are computed on demand.

    Attributes:
        variables: The model's variables and term structure.
        values: Each variable's values, one for each row, or shape (1,) if constant.
        row_count: The number of rows, or of groups after `pool_rows`.
        x: The design matrix, if no variable has been changed.
        pool: Reduces a component to one value for each group. It is applied before components
            are multiplied, so at the means an interaction is the product of its factors' means.
        parent: The covariates that these were derived from, whose components are reused.
        changed: Names of the variables whose values differ from those of `parent`.
    """

    variables: Variables
    values: Mapping[str, Any]
    row_count: int
    x: DesignMatrix | None = None
    pool: Callable[[NumericArray], NumericArray] | None = None
    parent: Covariates | None = None
    changed: frozenset[str] = frozenset()
    _cache: dict[str, NumericArray] = field(default_factory=dict)  # Component values by name.

    @classmethod
    def from_design(
        cls, variables: Variables, values: Mapping[str, Any], x: DesignMatrix
    ) -> Covariates:
        """Build the covariates of the rows that have these `values` and the design matrix `x`."""
        components = variables.term_structure.extract_components(x)
        return cls(variables, values, len(x), x, _cache=components)

    def replace_values(self, changes: Mapping[str, Any]) -> Covariates:
        """Return these covariates with the variables in `changes` set to its values."""
        if not changes:
            return self
        values, changed = {**self.values, **changes}, frozenset(changes)
        return replace(self, values=values, x=None, parent=self, changed=changed, _cache={})

    def pool_rows(
        self, pool: Callable[[NumericArray], NumericArray], group_count: int
    ) -> Covariates:
        """Return one row for each group. `pool` maps shape (row_count,) to (group_count,)."""
        return Covariates(self.variables, self.values, group_count, pool=pool, parent=self)

    def sweep_variable(self, name: str, grid: NumericArray) -> Covariates:
        """Expand a single pooled row to one row for each `grid` value of the variable `name`."""
        for factor in self._structure.factors_by_variable[name]:
            for other in set(factor.variables) - {name}:
                if len(self.get_value(other)) > 1:
                    raise InputError(
                        f"The term {factor.name!r} needs one value of {other!r}. Give it in at=."
                    )
        values, changed = {**self.values, name: grid}, frozenset([name])
        return Covariates(self.variables, values, len(grid), parent=self, changed=changed)

    def build_matrix(self) -> DesignMatrix:
        """Return the design matrix, shape (row_count, column_count)."""
        if self.x is not None:
            return self.x
        columns = [self._compute_column(j) for j in range(len(self._structure.columns))]
        row_count = self.row_count
        if row_count == 1 or self.pool is not None:
            broadcast = np.broadcast_arrays(*columns, np.empty(row_count))[:-1]
            return DesignMatrix((np.stack(broadcast, 1),))
        full_columns = (c if len(c) > 1 else np.broadcast_to(c, row_count) for c in columns)
        return DesignMatrix(build_parts(full_columns))

    def compute_columns(self, name: str) -> ColumnsByIndex:
        """Return the nonzero design columns that depend on the variable `name`."""
        structure, components = self._structure, list[str]()
        for factor in structure.factors_by_variable[name]:
            # At a single level most of a factor's components are zero, so skip their columns.
            coding = self.variables.get_level_coding(factor, self.values)
            self._cache.update(coding or {})
            components += factor.components if coding is None else coding
        indices = sorted({*structure.columns_by_component.get(c, ()) for c in components})
        return _drop_zero_columns({j: self._compute_column(j) for j in indices})

    def compute_derivatives(self, name: str) -> ColumnsByIndex:
        """Return the nonzero derivatives of the design columns with respect to variable `name`."""
        slopes, columns = dict[str, NumericArray](), {}
        for factor in self._structure.factors_by_variable[name]:
            if not factor.is_step:
                slopes |= self._differentiate_factor(factor, name)
        for j in self._structure.columns_by_variable[name]:
            scale, names = self._structure.columns[j]
            summands = []  # The product rule differentiates one component at a time.
            for varying in filter(slopes.__contains__, names):
                operands = (slopes[c] if c == varying else self._get_component(c) for c in names)
                summands.append(_multiply(scale, operands))
            columns[j] = reduce(np.add, summands) if summands else 0 * _ONE
        return _drop_zero_columns(columns)

    def get_value(self, name: str) -> Any:
        """Return the unpooled values of the variable `name`, or raise if it has none."""
        return self.variables.encode_factor(Factor(name, (name,), (name,)), self.values)[name]

    @property
    def _structure(self) -> TermStructure:
        return self.variables.term_structure

    def _compute_column(self, index: int) -> NumericArray:
        scale, names = self._structure.columns[index]
        return _multiply(scale, map(self._get_component, names))

    def _differentiate_factor(self, factor: Factor, name: str) -> dict[str, NumericArray]:
        """Return the pooled derivatives of the components of `factor` with respect to `name`."""
        if factor.encode is None:
            return {name: _ONE}

        def encode_at(value: NumericArray) -> dict[str, NumericArray]:
            return self.variables.encode_factor(factor, {**self.values, name: value})

        value = self.get_value(name)
        slopes = estimate_derivatives(encode_at, value, self.variables.observed.get(name, value))
        return {component: self._apply_pool(slope) for component, slope in slopes.items()}

    def _get_component(self, name: str) -> NumericArray:
        """Return a component from the cache, from `parent` if unchanged, or by encoding it."""
        if name not in self._cache:
            factor = self._structure.factor_by_component[name]
            if self.parent is None or not self.changed.isdisjoint(factor.variables):
                self._cache.update(self._encode_factor(factor))
            elif self.parent.pool is self.pool:
                return self.parent._get_component(name)
            else:
                self._cache[name] = self._apply_pool(self.parent._get_component(name))
        return self._cache[name]

    def _encode_factor(self, factor: Factor) -> dict[str, NumericArray]:
        """Return the pooled components of `factor`, or raise if they are not finite."""
        components = self.variables.encode_factor(factor, self.values)
        if not factor.is_step and not all(np.isfinite(v).all() for v in components.values()):
            for name in (n for n in factor.variables if pd.isna(self.values[n]).any()):
                raise InputError(
                    f"The term {factor.name!r} needs {name!r} in rows where that is missing, once "
                    "another variable is changed. Impute it, or make the term a column of the data."
                )
            raise InputError(
                f"The term {factor.name!r} is not finite at the values requested. "
                "Choose values inside its domain."
            )
        return {component: self._apply_pool(values) for component, values in components.items()}

    def _apply_pool(self, values: NumericArray) -> NumericArray:
        return values if self.pool is None or len(values) == 1 else self.pool(values)


def _multiply(scale: float, components: Any) -> NumericArray:
    """Return `scale` times the product of `components`.

    Constants are folded into `scale` first, so that a factor of 0 or 1 needs no array operation.
    """
    arrays = []
    for component in components:
        if len(component) == 1:
            scale *= float(component[0])
        else:
            arrays.append(component)
    if scale == 0 or not arrays:
        return scale * _ONE
    return reduce(partial(np.multiply, dtype=float), arrays if scale == 1 else [*arrays, scale])


def _drop_zero_columns(columns: ColumnsByIndex) -> ColumnsByIndex:
    return {j: values for j, values in columns.items() if len(values) > 1 or values[0] != 0}
