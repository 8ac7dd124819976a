"""Apply one formula to several data sets at once, as if to each alone but with common terms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.data.design import Design
from jaxbin.data.formula.categorical_functions import UnseenLevelError
from jaxbin.data.formula.column_selection import ResolvedFormula
from jaxbin.data.formula.design_builder import Coding, build_design, read_design
from jaxbin.data.formula.expression_values import concatenate_values, is_categorical, unwrap_values
from jaxbin.data.formula.expressions import EvaluatedValues, Expression
from jaxbin.data.formula.group_terms import parse_groups
from jaxbin.data.formula.grouped_design import attach_groups
from jaxbin.data.formula.transform_states import learn_weighted_states, learns_from_rows
from jaxbin.data.frames import Frame, FrameSnapshot, Table
from jaxbin.data.group_labels import split_cluster_dimensions
from jaxbin.data.groups import GroupSpec
from jaxbin.data.options import select_row_options
from jaxbin.data.validation import format_value
from jaxbin.errors import InputError


class VaryingLevelsError(InputError):
    """The data sets are each valid, but a transform gives them different levels."""


@dataclass(frozen=True)
class StackedFormula:
    """A formula that is parsed once, for frames in which data set i has `bounds[i : i + 2]`."""

    resolved: ResolvedFormula
    arguments: Mapping[str, Any]  # The `DataOptions`, as column names or scalars.
    local_expressions: tuple[Expression, ...]  # Those that depend on a data set's other rows.
    groups: GroupSpec | None = None
    coding: Coding | None = None  # None until it has been learned from the pilot data.

    @classmethod
    def from_pilot(
        cls,
        formula: Any,
        arguments: Mapping[str, Any],
        scope: Mapping[str, Any],
        data: Any,
        bounds: IndexArray,
    ) -> tuple[StackedFormula, Design]:
        """Return the formula with the factor levels of the stacked `data`, and their design."""
        groups = parse_groups(formula, arguments)
        clusters = split_cluster_dimensions(arguments.get("cluster"))
        for name, value in [
            *select_row_options(arguments).items(),
            *(("cluster", c) for c in clusters),
        ]:
            if not np.isscalar(value):
                raise InputError(f"{name} is an array. In a study, name a column of the data.")
        frame = Frame(data)
        resolved = ResolvedFormula.from_formula(
            groups.plain_formula if groups else formula,
            frame,
            arguments,
            scope,
            (),
            groups.columns if groups else (),
        )
        for name in resolved.external_columns:
            raise InputError(f"The formula uses the vector {name!r}. Add it to the data.")
        table = resolved.read_table(frame)
        local = [e for e in resolved.expressions if not e.is_rowwise or _is_learned(e, table)]
        stacked = cls(resolved, arguments, tuple(local))
        design = stacked.build_design(data, bounds)
        stacked = replace(stacked, groups=groups, coding=Coding.from_design(design))
        return stacked, attach_groups(design, groups)

    @property
    def text(self) -> str:
        """The formula as the caller wrote it."""
        return self.groups.formula if self.groups else self.resolved.formula

    def build_design(self, data: Any, bounds: IndexArray) -> Design:
        """Return the design of all rows of `data`. Its encoder cannot encode new rows."""
        evaluate = partial(self._evaluate_locally, bounds)
        rows = self.resolved.read_data(Frame(data), self.arguments, evaluate_first=evaluate)
        rows.require_complete_rows()
        snapshot = FrameSnapshot(None, rows.label_columns)
        try:
            design = build_design(self.resolved, rows, self.arguments, snapshot, {}, self.coding)
        except UnseenLevelError as error:
            raise InputError(
                f"The factor {error.name!r} holds {format_value(error.value)}, which the first "
                "replicates do not. List all of its levels in the formula, as in "
                "C(group, levels=['a', 'b', 'c'])."
            ) from error
        return attach_groups(design, self.groups)

    def build_single_design(self, data: Any) -> Design:
        """Return the design of one data set, with the common terms and a complete encoder."""
        return attach_groups(
            read_design(self.resolved, Frame(data), self.arguments, self.coding), self.groups
        )

    def _evaluate_locally(
        self, bounds: IndexArray, table: Table, weights: FloatArray | None
    ) -> dict[str, EvaluatedValues]:
        """Evaluate each of `local_expressions` on each data set's own rows, by source text."""
        evaluated, spans = {}, [slice(a, b) for a, b in pairwise(bounds.tolist()) if a < b]
        for expression in self.local_expressions:
            columns, parts = table.select_columns(expression.columns), []
            for rows in spans:
                local, states = columns.slice_rows(rows), {}
                if weights is not None and weights[rows].any():
                    states = learn_weighted_states([expression], local, weights[rows])
                parts.append(expression.evaluate(local, states))
            values, missing = zip(*parts, strict=True)
            if expression.is_stateful:
                _require_same_levels(expression, values)
            evaluated[expression.text] = EvaluatedValues(
                concatenate_values(values), np.concatenate(missing)
            )
        return evaluated


def _is_learned(expression: Expression, table: Table) -> bool:
    return expression.is_stateful and learns_from_rows(expression, table)


def _require_same_levels(expression: Expression, parts: Any) -> None:
    """Raise if `parts`, the values of `expression`, are bins that are named by their edges."""
    first, *others = map(unwrap_values, parts)
    if is_categorical(first) and not all(
        pd.Index.equals(first.dtype.categories, other.dtype.categories) for other in others
    ):
        raise VaryingLevelsError(
            f"The term {expression.text!r} has different levels in each replicate. Name them with "
            "labels=, or give the breaks."
        )
