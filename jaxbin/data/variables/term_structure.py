"""Describes how the columns of a design matrix are computed from a model's variables.

A *factor* is a function of one or more variables, such as `log(dose)` or `C(race)`. Encoding a
factor gives one or more named *components*, such as a dummy for each level, and each design column
is a scaled product of components. A value that is constant across rows may have shape (1,).
"""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jaxbin.array_types import NumericArray
from jaxbin.data.validation import format_values
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix


class Factor(NamedTuple):
    """A function of the model's variables, and its encoding.

    Attributes:
        name: The factor's text in the formula.
        variables: Names of the variables that it depends on.
        components: Names of its encoded columns.
        encode: Maps variable values to component values. None for an untransformed numeric
            variable.
        is_step: Whether it is piecewise constant, and so has no derivative.
        levels: Its levels if they are the values of its only variable, otherwise empty.
        contrast_components: The components of the reduced-rank coding, which are zero at a
            baseline level.
        require_rowwise: Takes the observed variables, and raises if the factor's value in a row
            depends on other rows. None if the factor is known to be row-wise.
    """

    name: str
    variables: tuple[str, ...]
    components: tuple[str, ...]
    encode: Callable[[Mapping[str, Any]], dict[str, NumericArray]] | None = None
    is_step: bool = False
    levels: tuple[Any, ...] = ()
    contrast_components: tuple[str, ...] = ()
    require_rowwise: Callable[[Mapping[str, Any]], None] | None = None


class Product(NamedTuple):
    """A design column: `scale` times the product of the named components."""

    scale: float
    components: tuple[str, ...]


@dataclass(frozen=True)
class TermStructure:
    """The columns, factors and terms of a design, with lookup tables between them."""

    columns: tuple[Product, ...]
    factors: tuple[Factor, ...]
    terms: dict[str, list[int]]  # Column indices of each term except the intercept.

    @classmethod
    def from_columns(
        cls, names: tuple[str, ...], constant: tuple[int, float] | None
    ) -> TermStructure:
        """Build the structure of a design in which each column is its own variable.

        Args:
            names: The column names.
            constant: The index and value of the constant column, which is not a variable.
        """
        columns = [Product(1.0, (name,)) for name in names]
        if constant is not None:
            constant_index, constant_value = constant
            columns[constant_index] = Product(constant_value, ())
        terms = {name: [j] for j, name in enumerate(names) if columns[j].components}
        return cls(tuple(columns), tuple(Factor(name, (name,), (name,)) for name in terms), terms)

    def extract_variables(self, x: DesignMatrix) -> dict[str, NumericArray]:
        """Return each variable's column of `x`. Requires a structure built by `from_columns`."""
        return {name: x.get_column(j) for name, (j,) in self.terms.items()}

    def extract_components(self, x: DesignMatrix) -> dict[str, NumericArray]:
        """Return the components that are unscaled columns of `x`, each of shape (row_count,)."""
        unscaled = ((j, names) for j, (scale, names) in enumerate(self.columns) if scale == 1)
        return {names[0]: x.get_column(j) for j, names in unscaled if len(names) == 1}

    @cached_property
    def factor_by_component(self) -> dict[str, Factor]:
        """The factor that each component belongs to."""
        return {component: factor for factor in self.factors for component in factor.components}

    @cached_property
    def columns_by_component(self) -> dict[str, list[int]]:
        """Indices of the design columns that contain each component."""
        indices: dict[str, list[int]] = {}
        for j, column in enumerate(self.columns):
            for component in column.components:
                indices.setdefault(component, []).append(j)
        return indices

    @cached_property
    def factors_by_variable(self) -> dict[str, list[Factor]]:
        """The factors that depend on each variable. The keys are the model's variables."""
        factors: dict[str, list[Factor]] = {}
        for factor in self.factors:
            for variable in factor.variables:
                factors.setdefault(variable, []).append(factor)
        return factors

    @cached_property
    def columns_by_variable(self) -> dict[str, list[int]]:
        """Ascending indices of the design columns that depend on each variable."""
        indices: dict[str, set[int]] = {variable: set() for variable in self.factors_by_variable}
        for component, column_indices in self.columns_by_component.items():
            for variable in self.factor_by_component[component].variables:
                indices[variable].update(column_indices)
        return {variable: sorted(index_set) for variable, index_set in indices.items()}


def build_unknown_name_error(kind: str, name: Any, known_names: list[str]) -> InputError:
    """Return the error for a `name` that is not in `known_names`, suggesting the closest match.

    `kind` is the noun used in the message, such as "variable" or "term".
    """
    matches = difflib.get_close_matches(str(name), known_names, n=1)
    hint = f"Did you mean {matches[0]!r}? " if matches else ""
    choices = format_values(known_names, 12) or "none"
    return InputError(f"The model has no {kind} {name!r}. {hint}Its {kind}s are {choices}.")
