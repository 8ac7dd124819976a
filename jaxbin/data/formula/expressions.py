"""Defines the resolved expression tree of a formula factor, and evaluates it on a table.

As in R, an expression is evaluated on every row, and a row is missing if its result is missing.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import Mask, NumericArray
from jaxbin.data.column_types import MAX_EXACT_INTEGER, is_mostly_numeric
from jaxbin.data.formula.expression_values import (
    are_close,
    as_logical,
    as_matrix,
    as_series,
    find_missing_rows,
    has_row_count,
    is_categorical,
    take_rows,
)
from jaxbin.data.frames import Table
from jaxbin.data.validation import build_non_numeric_error
from jaxbin.errors import InputError

_PROBE_ROWS = 64

type Node = Column | Constant | Call
# Each stateful call's fitted parameters, keyed by source text.
type TransformStates = dict[str, dict[str, Any]]
# Called before each stateful call, with its positional and keyword arguments and row indices.
type Observer = Callable[[Call, list[Any], dict[str, Any], NumericArray], None]


class MissingPolicy(Enum):
    """How a function treats the rows in which an operand is missing."""

    PROPAGATE = auto()  # It receives those rows, and returns missing values for them.
    SKIP = auto()  # It receives only the complete rows, and the others stay missing.
    HANDLE = auto()  # It receives those rows, and its result determines which are missing.
    PROBE = auto()  # A user function: HANDLE if it returns a value for `pd.NA`, otherwise SKIP.


class Column(NamedTuple):
    """A reference to a column of the data."""

    name: str
    is_label: bool = False  # Its values are used only as the levels of a factor.


class Constant(NamedTuple):
    """A literal, or a value that was computed during name resolution."""

    value: Any


@dataclass(frozen=True)
class Call:
    """A function, method or operator applied to operand nodes."""

    function: Callable[..., Any]
    arguments: tuple[Node, ...]
    keywords: dict[str, Node] = field(default_factory=dict)
    policy: MissingPolicy = MissingPolicy.SKIP
    # Whether a row's result depends on that row alone, or None if only evaluation can tell.
    is_rowwise: bool | None = None
    state_key: str | None = None  # A stateful transform's key in `TransformStates`.
    is_comparison: bool = False  # If it reads a float32 column, it compares in float32.
    makes_factor: bool = False  # The values of its first argument become categorical levels.

    def split_operands(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Split the operands' `values` into positional and keyword arguments."""
        argument_count = len(self.arguments)
        keywords = dict(zip(self.keywords, values[argument_count:], strict=True))
        return values[:argument_count], keywords


class EvaluatedValues(NamedTuple):
    """An expression's values, and the mask of its missing rows, shape (row_count,)."""

    values: Any
    missing: Mask  # A NaN from a domain error, such as log(-1), is not missing.


@dataclass(frozen=True)
class Expression:
    """A resolved expression tree, with its source `text`."""

    text: str
    root: Node

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Names of the distinct columns that the expression reads."""
        return tuple(dict.fromkeys(node.name for node in self._column_nodes))

    @cached_property
    def computed_columns(self) -> tuple[str, ...]:
        """Names of the columns that are operands of a computation, and so are read as float64."""
        nodes = () if self.is_column else self._column_nodes
        return tuple(dict.fromkeys(node.name for node in nodes if not node.is_label))

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """The `Call` nodes, in evaluation order."""
        return tuple(node for node in walk_nodes(self.root) if isinstance(node, Call))

    @property
    def is_column(self) -> bool:
        return isinstance(self.root, Column)

    @property
    def is_stateful(self) -> bool:
        return any(call.state_key for call in self.calls)

    @property
    def is_rowwise(self) -> bool | None:
        """Whether each row's value depends only on that row, or None if only evaluation can tell.

        A stateful transform's parameters are ignored, because its state stores them.
        """
        nodes = walk_nodes(self.root, include_parameters=False)
        flags = {node.is_rowwise for node in nodes if isinstance(node, Call)}
        return False if False in flags else None if None in flags else True

    @property
    def is_strict(self) -> bool:
        """Whether the result is missing in exactly the rows in which a column is missing."""
        strict_policies = (MissingPolicy.PROPAGATE, MissingPolicy.SKIP)
        return all(call.is_rowwise and call.policy in strict_policies for call in self.calls)

    def evaluate(
        self, table: Table, states: TransformStates, observer: Observer | None = None
    ) -> EvaluatedValues:
        """Evaluate the expression on every row of `table`.

        Args:
            table: Must contain `self.columns`.
            states: Updated in place: a stateful transform without an entry is fitted to `table`,
                and adds one.
            observer: Called before each stateful transform.
        """
        evaluator = _Evaluator(table, states, observer)
        try:
            with np.errstate(all="ignore"):
                values = evaluator.evaluate_node(self.root)
        except InputError:
            raise
        except Exception as error:
            for name in self.computed_columns:
                column: Any = table.columns[name].array
                if is_categorical(column) and is_mostly_numeric(column):
                    raise build_non_numeric_error(f"Column {name!r}", column) from error
            raise InputError(
                f"The term {self.text!r} cannot be evaluated ({type(error).__name__}: {error}). "
                "Check its arguments and the types of its columns."
            ) from error
        missing = find_missing_rows([values], evaluator.row_count) & ~evaluator.domain_errors
        return EvaluatedValues(values, missing)

    def require_rowwise(self, table: Table, states: TransformStates) -> None:
        """Raise if a row's value depends on other rows, as that of `x - x.mean()` does."""
        if self.is_rowwise or not self.columns:
            return
        if self.is_rowwise is False or _varies_with_other_rows(self, table, states):
            raise InputError(
                f"The term {self.text!r} depends on other rows than its own, so it has no value "
                "for new rows or for data read in parts. Make it a column of the data or, for a "
                "mean or a standard deviation, use center(), scale() or mean()."
            )

    @property
    def _column_nodes(self) -> Iterator[Column]:
        return (node for node in walk_nodes(self.root) if isinstance(node, Column))


def copy_states(states: TransformStates) -> TransformStates:
    """Return a copy that transforms can update without modifying `states`."""
    return {key: dict(state) for key, state in states.items()}


def walk_nodes(node: Node, include_parameters: bool = True) -> Iterator[Node]:
    """Yield the tree at `node` in post-order.

    If `include_parameters` is false, skip a stateful transform's arguments after the first.
    """
    if isinstance(node, Call):
        operands = (*node.arguments, *node.keywords.values())
        for operand in operands if include_parameters or node.state_key is None else operands[:1]:
            yield from walk_nodes(operand, include_parameters)
    yield node


def _varies_with_other_rows(expression: Expression, table: Table, states: TransformStates) -> bool:
    """Return whether the values for a sample of rows change with the rows evaluated alongside.

    The sample is evaluated by itself, in two halves, and together with synthetic rows.
    """
    names, row_count = expression.columns, len(table.labels)
    missing = find_missing_rows((table.columns[name] for name in names), row_count)
    rows = np.arange(0, row_count, row_count // _PROBE_ROWS + 1)
    rows = rows[~missing[rows]]
    rows = rows[table.columns[names[0]].array[rows].argsort()]
    rows, midpoint = np.r_[rows, np.flatnonzero(missing)[:4]], len(rows) // 2

    def evaluate_rows(*indices: NumericArray) -> NumericArray:
        """Evaluate on one array of row `indices` for each column, or one shared by all."""
        pairs = zip(names, cycle(indices), strict=False)
        columns = {name: table.columns[name].iloc[i].reset_index(drop=True) for name, i in pairs}
        sample = table._replace(columns=columns, labels=pd.RangeIndex(len(indices[0])))
        return as_matrix(expression.evaluate(sample, states).values)

    # Each synthetic row differs from a sample row in one column, which exposes grouped statistics.
    # The unmodified sample is the last block.
    augmented_rows = [np.tile(rows, len(names) + 1) for _ in names]
    for index, column_rows in enumerate(augmented_rows):
        column_rows[index * rows.size :][: rows.size] = np.roll(rows, rows.size // 3)
    try:
        expected = evaluate_rows(rows)
        results = [np.vstack([evaluate_rows(rows[:midpoint]), evaluate_rows(rows[midpoint:])])]
    except InputError, ValueError:
        return False  # The evaluation that needs these values reports a more specific error.
    with suppress(InputError):
        results.append(evaluate_rows(*augmented_rows)[-rows.size :])
    return not all(are_close(result, expected) for result in results)


class _Evaluator:
    """Evaluates nodes on a table, applying each call's `MissingPolicy`.

    `domain_errors` marks the rows in which a call returned NaN for non-missing operands.
    """

    def __init__(self, table: Table, states: TransformStates, observer: Observer | None) -> None:
        self.table, self.states, self.observer = table, states, observer
        self.row_count = len(table.labels)
        self.domain_errors = np.zeros(self.row_count, bool)

    def evaluate_node(self, node: Node) -> Any:
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Column):
            return self._read_column(node.name)
        nodes = (*node.arguments, *node.keywords.values())
        operands = list(map(self.evaluate_node, nodes))
        if node.makes_factor and operands:
            operands[0] = self._restore_integers(operands[0])
        if node.is_comparison and self._reads_float32(node):
            operands = list(map(_round_to_float32, operands))
        row_operands = [
            index
            for index, (operand, value) in enumerate(zip(nodes, operands, strict=True))
            if not isinstance(operand, Constant) and has_row_count(value, self.row_count)
        ]
        if node.policy is MissingPolicy.HANDLE or not row_operands:
            return self._apply_call(node, operands)
        missing = find_missing_rows((operands[index] for index in row_operands), self.row_count)
        uses_all_rows = node.policy is MissingPolicy.PROPAGATE or not missing.any()
        if uses_all_rows or self._handles_missing(node, operands, missing):
            result = self._apply_call(node, operands)
        else:
            result = self._apply_to_complete_rows(node, operands, row_operands, missing)
        self.domain_errors |= find_missing_rows([result], self.row_count) & ~missing
        return result

    def _apply_call(self, call: Call, operands: list[Any], rows: NumericArray | None = None) -> Any:
        """Call the function on `operands`, which hold the table's `rows` (default: all rows)."""
        arguments, keywords = call.split_operands(operands)
        if call.state_key is not None:
            if self.observer is not None:
                indices = np.arange(self.row_count) if rows is None else rows
                self.observer(call, arguments, keywords, indices)
            keywords = keywords | {"_state": self.states.setdefault(call.state_key, {})}
        result = call.function(*arguments, **keywords)
        return as_series(result, self.row_count if rows is None else rows.size)

    def _apply_to_complete_rows(
        self, call: Call, operands: list[Any], row_operands: list[int], missing: Mask
    ) -> Any:
        """Apply `call` to the rows that are not `missing`, and scatter the result to all rows."""
        if missing.all():
            return pd.Series(np.full(self.row_count, np.nan))
        rows, operands = np.flatnonzero(~missing), operands.copy()
        for index in row_operands:
            operands[index] = take_rows(operands[index], rows, self.row_count)
        positions = np.where(missing, -1, np.cumsum(~missing) - 1)
        return take_rows(self._apply_call(call, operands, rows), positions, rows.size)

    def _handles_missing(self, call: Call, operands: list[Any], missing: Mask) -> bool:
        """Return whether `call` is a user function that returns a value for a missing operand.

        It is probed with `pd.NA`, because `x > 0` is False for NaN but missing for `pd.NA`.
        """
        if call.policy is not MissingPolicy.PROBE:
            return False
        with suppress(Exception):
            result = self._apply_call(call, list(map(_as_nullable, operands)))
            return bool((missing & ~find_missing_rows([result], self.row_count)).any())
        return False

    def _read_column(self, name: str) -> pd.Series:
        """Return the column `name`, converting a Boolean one that is stored as numbers back."""
        column = self.table.columns[name]
        if name in self.table.boolean_columns and column.dtype.kind in "iuf":
            values = column.to_numpy()
            if ((values == 0) | (values == 1) | (values != values)).all():
                return as_logical(column)
        return column

    def _reads_float32(self, call: Call) -> bool:
        names = (node.name for node in walk_nodes(call) if isinstance(node, Column))
        return bool(self.table.float32_columns) and not self.table.float32_columns.isdisjoint(names)

    def _restore_integers(self, values: Any) -> Any:
        """Cast an integer column that was read as float back, so its levels have integer labels."""
        is_integer_column = getattr(values, "name", None) in self.table.integer_columns
        if not is_integer_column or values.dtype.kind != "f":
            return values
        non_missing = values.dropna()
        if (non_missing % 1 != 0).any():
            return values
        if non_missing.abs().max() >= MAX_EXACT_INTEGER:
            raise InputError(
                f"The factor {values.name!r} has integers too long to keep apart in float64 "
                "arithmetic. Convert the column to text."
            )
        return values.astype(np.int64 if len(non_missing) == len(values) else "Int64")


def _round_to_float32(values: Any) -> Any:
    if isinstance(values, float):
        return np.float32(values)
    is_float = isinstance(values, pd.Series | np.ndarray) and values.dtype.kind == "f"
    return values.astype(np.float32) if is_float else values


def _as_nullable(values: Any) -> Any:
    """Return a Series that has NaN in a dtype that uses `pd.NA`, and anything else unchanged."""
    if not isinstance(values, pd.Series) or not values.hasnans:
        return values
    if is_categorical(values):
        return values.astype("string")
    return values.astype("Float64") if values.dtype.kind == "f" else values
