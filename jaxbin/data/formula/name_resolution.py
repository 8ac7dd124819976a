"""Resolves the names in an expression to columns, the caller's values and library functions.

A name is looked up in the data's columns, then the caller's scope, then the built-in constants.
A subexpression that uses no column is constant-folded here, and only its result is stored.
"""

import ast
import builtins
import copy
import difflib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.data.column_types import normalize_text, widen_float32
from jaxbin.data.formula import operators
from jaxbin.data.formula.builtin_functions import (
    CONSTANTS,
    R_FUNCTIONS,
    RESERVED_FUNCTIONS,
    Function,
    describe_function,
    describe_method,
)
from jaxbin.data.formula.expressions import Call, Column, Constant, Expression, MissingPolicy, Node
from jaxbin.data.formula.source_text import (
    format_expression,
    is_quoted_name,
    parse_expression,
    unescape_name,
)
from jaxbin.errors import InputError

_LOOKUP_METHODS = ("map", "isin", "replace")  # Their arguments are lookup tables, not row values.
_COMPARISON_METHODS = ("eq", "ne", "lt", "le", "gt", "ge", "between")
_OPERATORS = {
    kind: Function(partial(operators.apply_arithmetic, function), MissingPolicy.PROPAGATE)
    for kind, function in operators.ARITHMETIC.items()
} | {
    kind: Function(partial(operators.apply_logic, function), MissingPolicy.HANDLE)
    for kind, function in operators.LOGICAL.items()
}


class Resolver:
    """Resolves expressions against one frame and scope.

    Args:
        column_names: The frame's column names.
        scope: The caller's variables and functions, by name.
        count_rows: Returns the frame's row count. It is called only if an expression uses a vector
            from `scope`.

    Attributes:
        external_columns: The vectors from `scope` that have one value for each row, keyed by
            their source text. The resolved expressions refer to them as columns.
    """

    def __init__(
        self, column_names: Collection[Any], scope: Mapping[str, Any], count_rows: Callable[[], int]
    ) -> None:
        self._column_names, self._scope, self._count_rows = set(column_names), scope, count_rows
        self.external_columns: dict[str, Any] = {}

    def resolve_expression(self, text: str) -> Expression:
        """Parse `text`, and return it as an `Expression` with every name resolved."""
        try:
            return Expression(text, self._resolve_operand(parse_expression(text)))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The term {text!r} cannot be evaluated ({type(error).__name__}: {error}). "
                "Check the objects that it refers to."
            ) from error

    def _resolve_operand(self, node: ast.expr) -> Node:
        return self._bind_operand(node, self._resolve_node(node), is_text=False)

    def _bind_operand(self, node: ast.expr, resolved: Node, is_text: bool) -> Node:
        """Register a constant with one value for each row as a column, and freeze any other."""
        if isinstance(resolved, Constant):
            value = resolved.value
            is_vector = np.shape(value)[1:] in ((), (1,)) if hasattr(value, "shape") else False
            if is_vector and value.shape[:1] == (self._count_rows(),):
                self.external_columns[name := format_expression(node)] = value
                return Column(name)
        return _freeze_constant(resolved, is_text)

    def _resolve_node(self, node: ast.expr) -> Node:
        """Resolve `node`. A resulting `Constant` is not frozen, so it may alias a user's object."""
        match node:
            case ast.Constant(value):
                return Constant(value)
            case ast.Name() | ast.Attribute():
                base, path = self._resolve_path(node)
                if not path:
                    return base
                return _fold_constants(Call(partial(operators.get_attribute, path), (base,)))
            case ast.Call():
                return self._resolve_call(node)
            case ast.Subscript(value, index):
                base, path = self._resolve_path(value)
                key = self._resolve_node(index)
                if isinstance(base, Constant) and not isinstance(key, Constant):
                    base, path = _freeze_constant(self._resolve_node(value), is_text=True), ()
                method = partial(operators.call_method, (*path, "__getitem__"))
                return _fold_constants(Call(method, (base, key)))
            case ast.List(items) | ast.Tuple(items) if not any(
                isinstance(item, ast.Starred) for item in items
            ):
                kind = list if isinstance(node, ast.List) else tuple
                constructor = partial(operators.build_sequence, kind)
                operation = Function(constructor, MissingPolicy.PROPAGATE)
                return self._build_operation(operation, items, is_text=True)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                operation = _OPERATORS[type(operator)]
                return self._build_operation(operation, [left, right], is_text=True)
            case ast.UnaryOp(operator, operand):
                return self._build_operation(_OPERATORS[type(operator)], [operand])
            case ast.BoolOp(operator, operands):
                resolved = map(self._resolve_operand, operands)
                return reduce(partial(_apply_operator, _OPERATORS[type(operator)]), resolved)
            case ast.Compare(left, comparisons, rights) if not any(
                isinstance(comparison, ast.Is | ast.IsNot) for comparison in comparisons
            ):
                pairs = zip(comparisons, pairwise([left, *rights]), strict=True)
                results = (self._resolve_comparison(op, *operands) for op, operands in pairs)
                return reduce(partial(_apply_operator, _OPERATORS[ast.And]), results)
        return self._resolve_source(node)

    def _build_operation(
        self, operation: Function, operands: list[ast.expr], is_text: bool = False
    ) -> Node:
        """Resolve `operands` and apply `operation`, folding it if they are all constants."""
        resolved = list(map(self._resolve_node, operands))
        if not all(isinstance(operand, Constant) for operand in resolved):
            pairs = zip(operands, resolved, strict=True)
            resolved = [self._bind_operand(source, node, is_text) for source, node in pairs]
        return _apply_operator(operation, *resolved)

    def _resolve_comparison(self, operator: ast.cmpop, left: ast.expr, right: ast.expr) -> Node:
        if isinstance(operator, ast.In | ast.NotIn):
            values = self._resolve_operand(left)
            operands = values, _freeze_constant(self._resolve_node(right), is_text=False)
            is_member = Call(operators.find_members, operands, {}, MissingPolicy.HANDLE, True)
            is_negated = isinstance(operator, ast.NotIn)
            return _apply_operator(_OPERATORS[ast.Not], is_member) if is_negated else is_member
        compare = partial(operators.compare_values, operators.COMPARISONS[type(operator)])
        operands = self._resolve_operand(left), self._resolve_operand(right)
        return _fold_constants(Call(compare, operands, is_rowwise=True, is_comparison=True))

    def _resolve_path(
        self, node: ast.expr, is_called: bool = False
    ) -> tuple[Node, tuple[str, ...]]:
        """Split a dotted name or an attribute chain into its base and the attribute path.

        Column names may contain dots, so the longest prefix that names a column is the base. If
        `is_called`, the last part is a function or method name, and is never part of a column name.
        """
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts[:0], node = unescape_name(node.attr).split("."), node.value
        if not isinstance(node, ast.Name):
            return self._resolve_node(node), tuple(parts)
        if is_quoted_name(node.id):
            return Column(unescape_name(node.id)), tuple(parts)
        parts[:0] = unescape_name(node.id).split(".")
        prefix_lengths = [
            length
            for length in range(len(parts) - is_called, 0, -1)
            if length == len(parts) or hasattr(pd.Series, parts[length])
        ]
        for length in prefix_lengths:
            if (name := ".".join(parts[:length])) in self._column_names:
                return Column(name), tuple(parts[length:])
        for namespace in (self._scope, CONSTANTS, vars(builtins)):
            if parts[0] in namespace and (parts[0] != "np" or namespace is CONSTANTS):
                return Constant(namespace[parts[0]]), tuple(parts[1:])
        if not prefix_lengths:
            raise _build_unknown_function_error(".".join(parts))
        # Reading the data later reports the missing column, and suggests the closest name.
        return Column(".".join(parts[: prefix_lengths[-1]])), tuple(parts[prefix_lengths[-1] :])

    def _resolve_call(self, node: ast.Call) -> Node:
        has_star_args = any(isinstance(argument, ast.Starred) for argument in node.args)
        if has_star_args or not all(keyword.arg for keyword in node.keywords):
            return self._resolve_source(node)
        name = format_expression(node.func)
        if name == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            return Column(str(node.args[0].value))
        receiver: tuple[Node, ...] = ()
        path: tuple[str, ...] = ()
        if (function := self._find_library_function(name)) is None:
            base, path = self._resolve_path(node.func, is_called=True)
            if isinstance(base, Constant):
                callee = operators.get_attribute(path, base.value) if path else base.value
                function = describe_function(callee)
            else:
                has_axis = any(keyword.arg == "axis" for keyword in node.keywords)
                function, receiver = describe_method(path, has_axis), (base,)

        # Only a transform's first argument is per-row data. The others are parameters, like knots.
        row_argument_count = len(node.args)
        if function.is_stateful or function.makes_factor:
            row_argument_count = 1
        elif receiver and path[-1] in _LOOKUP_METHODS:
            row_argument_count = 0
        keywords = {
            _get_keyword_name(k.arg or ""): self._resolve_node(k.value) for k in node.keywords
        }
        arguments = (*receiver, *map(self._resolve_node, node.args))
        is_constant = all(isinstance(arg, Constant) for arg in (*arguments, *keywords.values()))
        if is_constant and not (function.is_stateful or function.makes_factor or name == "lag"):
            return _fold_constants(Call(function.function, arguments, keywords))

        is_text = path[:1] == ("str",) or function.policy is MissingPolicy.PROBE
        pairs = zip(node.args, arguments[len(receiver) :], strict=True)
        arguments = receiver + tuple(
            self._bind_operand(source, argument, is_text)
            if index < row_argument_count
            else _freeze_constant(argument, is_text)
            for index, (source, argument) in enumerate(pairs)
        )
        if function.makes_factor and isinstance(first := arguments[0], Column):
            is_relabeled = "labels" in keywords or len(arguments) > 2
            arguments = first._replace(is_label=not is_relabeled), *arguments[1:]
        return Call(
            _copy_value(function.function) if not receiver and path else function.function,
            arguments,
            {key: _freeze_constant(value, is_text) for key, value in keywords.items()},
            function.policy,
            function.is_rowwise,
            format_expression(node) if function.is_stateful else None,
            is_comparison=bool(receiver) and path[-1] in _COMPARISON_METHODS,
            makes_factor=function.makes_factor,
        )

    def _find_library_function(self, name: str) -> Function | None:
        """Return the built-in function `name`, or None if there is none or the caller shadows it.

        Only `R_FUNCTIONS` can be shadowed, and not by the `math` module's scalar-only functions.
        """
        user_value = self._scope.get(name)
        is_shadowed = callable(user_value) and getattr(user_value, "__module__", None) != "math"
        return RESERVED_FUNCTIONS.get(name) or (None if is_shadowed else R_FUNCTIONS.get(name))

    def _resolve_source(self, node: ast.expr) -> Node:
        """Resolve the free variables of `node`, and leave the rest of its syntax to `eval`."""
        nodes = list(ast.walk(node))
        bound_names = {child.arg for child in nodes if isinstance(child, ast.arg)}
        names = [child for child in nodes if isinstance(child, ast.Name)]
        bound_names |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        callee_ids = {id(child.func) for child in nodes if isinstance(child, ast.Call)}
        variables: dict[str, Node] = {}
        for name in (name for name in names if name.id not in bound_names):
            function = self._find_library_function(name.id) if id(name) in callee_ids else None
            variable = Constant(function.function) if function else self._resolve_node(name)
            if isinstance(variable, Constant) and isinstance(variable.value, ModuleType):
                variable = Call(import_module, (Constant(variable.value.__name__),))
            variables[name.id] = _freeze_constant(variable, is_text=True)
        call = Call(partial(operators.evaluate_source, ast.unparse(node)), (), variables)
        # A lambda cannot be pickled, so it is stored as source and not folded.
        return call if isinstance(node, ast.Lambda) else _fold_constants(call)


def _apply_operator(operation: Function, *operands: Node) -> Node:
    call = Call(operation.function, operands, policy=operation.policy, is_rowwise=True)
    return _fold_constants(call)


def _fold_constants(call: Call) -> Node:
    """Evaluate `call` if all of its operands are constants, and otherwise return it unchanged."""
    operands = [*call.arguments, *call.keywords.values()]
    values = [operand.value for operand in operands if isinstance(operand, Constant)]
    if len(values) < len(operands):
        return call
    arguments, keywords = call.split_operands(values)
    return Constant(call.function(*arguments, **keywords))


def _freeze_constant(node: Node, is_text: bool) -> Node:
    """Deep-copy a `Constant` to isolate it from later mutation. Return other nodes unchanged.

    Unless `is_text`, its strings are treated as level names and normalized as the data's are.
    """
    if not isinstance(node, Constant):
        return node
    value = _copy_value(node.value)
    return Constant(value if is_text else _normalize_value(value))


def _copy_value(value: Any) -> Any:
    with suppress(TypeError, copy.Error):  # A module or an open connection cannot be copied.
        return copy.deepcopy(value)
    return value


def _normalize_value(value: Any) -> Any:
    """Convert strings and float32 in `value` as in columns, so that equal values still match."""
    if isinstance(value, str):
        return normalize_text(value) or value
    if type(value) in (list, tuple, set):
        return type(value)(map(_normalize_value, value))
    if type(value) is dict:
        return {_normalize_value(key): item for key, item in value.items()}
    if isinstance(value, np.float32 | np.ndarray) and value.dtype == np.float32:
        return widen_float32(np.asarray(value))[()]
    return value


def _get_keyword_name(identifier: str) -> str:
    """Return the Python name of an R keyword, such as `boundary_knots` for `Boundary.knots`."""
    name = unescape_name(identifier)
    return name.replace(".", "_").lower() if "." in name else name


def _build_unknown_function_error(name: str) -> InputError:
    names = sorted([*RESERVED_FUNCTIONS, *R_FUNCTIONS])
    matches = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"Built-in functions: {', '.join(names)}."
    return InputError(
        f"The formula calls {name!r}, which is not defined. Import or define it. {hint}"
    )
