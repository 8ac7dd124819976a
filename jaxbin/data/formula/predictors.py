"""The resolved right-hand side of a formula, and helpers that read and evaluate expressions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.data.formula.builtin_functions import is_user_function
from jaxbin.data.formula.expression_values import (
    are_close,
    as_matrix,
    drop_unused_levels,
    take_rows,
)
from jaxbin.data.formula.expressions import (
    Call,
    Constant,
    EvaluatedValues,
    Expression,
    MissingPolicy,
    TransformStates,
    walk_nodes,
)
from jaxbin.data.frames import Frame, Table
from jaxbin.errors import InputError

_MAX_PROBE_ROWS = 4096


@dataclass(frozen=True)
class Predictors:
    """A formula's right-hand side, with the states that its transforms learned in the fit.

    Attributes:
        terms: The terms, as parsed by formulaic.
        factors: The expression of each factor, by its source text.
        offset: The sum of the formula's offset() terms, or None.
        states: The learned parameters of the stateful transforms.
        probe: A sample of the fitted rows and, by source text, the values in those rows of the
            expressions that call user-defined functions. None if there are no such expressions.
    """

    terms: Any
    factors: dict[str, Expression]
    offset: Expression | None
    states: TransformStates = field(default_factory=dict)
    probe: tuple[Table, dict[str, Any]] | None = None

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        """The factors' expressions, followed by the offset's."""
        return *self.factors.values(), *([] if self.offset is None else [self.offset])

    @cached_property
    def columns(self) -> list[str]:
        """The names of the data columns that the expressions read."""
        return list_columns(self.expressions)

    def bind_states(self, states: TransformStates, table: Table) -> Predictors:
        """Return a copy with the learned `states`, and with a `probe` sampled from `table`."""
        fitted = replace(self, states=states)
        probed = list(filter(_calls_user_code, self.expressions))
        if not probed:
            return fitted
        row_count = len(table.labels)
        rows = np.arange(0, row_count, row_count // _MAX_PROBE_ROWS + 1)
        sample = table.select_columns(list_columns(probed)).take_rows(rows)
        values = {expr.text: as_matrix(expr.evaluate(sample, states).values) for expr in probed}
        return replace(fitted, probe=(sample, values))

    def require_unchanged(self) -> None:
        """Raise if a user-defined function's values on `probe` differ from those in the fit."""
        if self.probe is None:
            return
        table, expected = self.probe
        for expression in self.expressions:
            if expression.text in expected:
                actual = as_matrix(expression.evaluate(table, self.states).values)
                if not are_close(actual, expected[expression.text]):
                    raise InputError(
                        f"The term {expression.text!r} no longer gives the values that were "
                        "fitted: a function in it, or a value that the function reads, has "
                        "changed. Restore it, or fit the model again."
                    )


def list_columns(expressions: Iterable[Expression]) -> list[str]:
    """Return the distinct columns that `expressions` read, in order of first use."""
    return list(dict.fromkeys(name for expression in expressions for name in expression.columns))


def read_table(frame: Frame, expressions: Iterable[Expression], names: Iterable[str]) -> Table:
    """Read the columns `names`, each converted for the way that `expressions` use it.

    A column is read as exact factor levels only if it is neither computed with nor a bare term.
    """
    computed, bare_terms, call_inputs = set[str](), set[str](), set[str]()
    for expression in expressions:
        computed.update(expression.computed_columns)
        (bare_terms if expression.is_column else call_inputs).update(expression.columns)
    return frame.read_columns(names, computed, call_inputs - computed - bare_terms)


def evaluate_expressions(
    expressions: Iterable[Expression],
    table: Table,
    states: TransformStates,
    cached: Mapping[str, EvaluatedValues],
) -> dict[str, EvaluatedValues]:
    """Evaluate `expressions` on every row of `table`, and return the results by source text.

    Results in `cached` are reused. A transform without an entry in `states` learns and adds one.
    """
    return {e.text: cached.get(e.text) or e.evaluate(table, states) for e in expressions}


def select_rows(evaluated: Mapping[str, EvaluatedValues], mask: Mask) -> dict[str, Any]:
    """Return each expression's values in the rows of `mask`, with unused levels dropped."""
    indices = None if mask.all() else np.flatnonzero(mask)
    return {
        text: drop_unused_levels(
            values if indices is None else take_rows(values, indices, mask.size)
        )
        for text, (values, _) in evaluated.items()
    }


def _calls_user_code(expression: Expression) -> bool:
    """Return whether `expression` calls a user-defined function or passes one as an argument."""
    for node in walk_nodes(expression.root) if expression.calls else ():
        if isinstance(node, Constant) and is_user_function(node.value):
            return True
        if isinstance(node, Call) and node.policy is MissingPolicy.PROBE:
            return True
    return False
