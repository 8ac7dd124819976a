"""Extract a formula's term structure, whose factors can be re-evaluated at other values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec

from jaxbin.array_types import NumericArray
from jaxbin.data.formula.expression_values import drop_unused_levels
from jaxbin.data.formula.materializer import ColumnStructure, Materializer
from jaxbin.data.formula.predictors import Predictors
from jaxbin.data.frames import Table
from jaxbin.data.variables.term_structure import Factor, Product, TermStructure


def extract_term_structure(
    spec: ModelSpec, structure: ColumnStructure, table: Table, predictors: Predictors
) -> TermStructure:
    """Describe how the design's columns depend on the model's variables.

    Args:
        spec: formulaic's fitted model spec.
        structure: The components that `Materializer` recorded while it built `spec`.
        table: The predictors' columns. Only their names and kinds are read, so it may be empty.
        predictors: The formula's right-hand side, with its learned states.
    """
    columns, terms, factors = list[Product](), {}, dict[str, Any]()
    for term, scoped_terms, names in spec.structure or ():
        if any(scoped.factors for scoped in scoped_terms) or not names:  # Not the intercept.
            terms[str(term)] = list(range(len(columns), len(columns) + len(names)))
        columns += [Product(*structure.products.get(name, (1.0, ()))) for name in names]
        factors |= {factor.expr: factor for factor in term.factors}

    def describe_factor(factor: Any) -> Factor:
        name, expression = factor.expr, predictors.factors[factor.expr]
        variables, components = expression.columns, structure.components
        reduced_ranks = [reduced for reduced in (True, False) if (name, reduced) in components]
        encoded = tuple(dict.fromkeys(c for r in reduced_ranks for c in components[name, r]))
        levels = tuple(spec.encoder_state.get(name, (None, {}))[1].get("categories", ()))
        if variables == encoded == (name,) and not levels:  # An untransformed numeric variable.
            return Factor(name, variables, encoded)
        encoder = _FactorEncoder(factor, spec, reduced_ranks, table, predictors)
        return Factor(
            name,
            variables,
            encoded,
            encoder,
            name in structure.discrete_factors,
            levels if len(variables) == 1 and not expression.computed_columns else (),
            components.get((name, True), ()),
            None if expression.is_rowwise else encoder.require_rowwise,
        )

    described = (describe_factor(f) for name, f in factors.items() if name in predictors.factors)
    return TermStructure(tuple(columns), tuple(f for f in described if f.components), terms)


@dataclass(frozen=True)
class _FactorEncoder:
    """Evaluates and encodes one factor at new values of its variables, as in the fit."""

    factor: Any  # formulaic's `Factor`.
    spec: ModelSpec
    reduced_ranks: list[bool]  # The encodings that the design uses: reduced rank, full, or both.
    table: Table
    predictors: Predictors

    def __call__(self, variables: Mapping[str, Any]) -> dict[str, NumericArray]:
        """Return the factor's components by name, for the values in `variables`."""
        name, table = self.factor.expr, self._build_table(variables)
        expression = self.predictors.factors[name]
        if expression.is_rowwise is None:
            self.predictors.require_unchanged()
        values = drop_unused_levels(expression.evaluate(table, self.predictors.states).values)
        materializer = Materializer({name: values}, len(table.labels), table.text_columns)
        return materializer.encode_factor(self.factor, self.spec, self.reduced_ranks)

    def require_rowwise(self, observed: Mapping[str, Any]) -> None:
        """Raise if, on the `observed` variables, a row's value depends on other rows."""
        expression = self.predictors.factors[self.factor.expr]
        if expression.columns and observed.keys() >= set(expression.columns):
            table = self._build_table({name: observed[name] for name in expression.columns})
            expression.require_rowwise(table, self.predictors.states)

    def _build_table(self, variables: Mapping[str, Any]) -> Table:
        """Return `variables` as a table, with arrays of length one broadcast to every row."""
        row_count, columns = max(map(len, variables.values())), {}
        for name, values in variables.items():
            values = values if len(values) == row_count else values[np.zeros(row_count, int)]
            columns[name] = pd.Series(values, name=name, copy=False)
        return self.table._replace(columns=columns, labels=pd.RangeIndex(row_count))
