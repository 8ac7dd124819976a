"""Implements expression operators and methods, with R's rules for logical and missing values."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.data.formula.expression_values import (
    as_logical,
    convert_to_float,
    is_categorical,
    is_logical,
)
from jaxbin.data.validation import build_non_numeric_error

ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
LOGICAL: dict[type, Callable[..., Any]] = {
    ast.BitAnd: operator.and_,
    ast.And: operator.and_,
    ast.BitOr: operator.or_,
    ast.Or: operator.or_,
    ast.Invert: operator.invert,
    ast.Not: operator.invert,
}
COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def apply_arithmetic(function: Callable[..., Any], /, *operands: Any, **keywords: Any) -> Any:
    """Call `function` with logical and integer `operands` as float64, so that a sum counts them.

    Adding strings or categoricals concatenates their text.
    """
    if function in (operator.mod, operator.floordiv):  # Integers stay exact, for large IDs.
        return function(
            *(convert_to_float(value) if is_logical(value) else value for value in operands)
        )
    if function is operator.add and (
        any(isinstance(value, str) for value in operands) or all(map(is_categorical, operands))
    ):
        operands = tuple(map(_as_objects, operands))
    return function(*map(convert_to_float, operands), **keywords)


def apply_logic(function: Callable[..., Any], /, *operands: Any) -> Any:
    """Apply `function` with three-valued logic: `TRUE | NA` is true, and `FALSE & NA` is false."""
    logical = list(map(as_logical, operands))
    return function(*(np.bool_(value) if type(value) is bool else value for value in logical))


def compare_values(function: Callable[..., Any], left: Any, right: Any) -> Any:
    """Apply the comparison `function`, comparing unordered categoricals by their values.

    Raises:
        InputError: If a categorical with string levels is compared with a number.
    """
    for factor, other in ((left, right), (right, left)):
        if not is_categorical(factor):
            continue
        is_number = np.asarray(other).dtype.kind in "iuf"
        if is_number and pd.api.types.infer_dtype(factor.cat.categories) == "string":
            subject = f"Column {factor.name!r}"
            raise build_non_numeric_error(subject, factor.array, "; or compare it with text")
        is_ordering = function not in (operator.eq, operator.ne)
        if not factor.cat.ordered and (isinstance(other, pd.Series) or is_number or is_ordering):
            return function(_as_objects(left), _as_objects(right))
    return function(left, right)


def find_members(values: pd.Series, members: Any) -> pd.Series:
    """Return whether each of `values` is in `members`. As in R's `%in%`, NA gives false."""
    members = [members] if np.isscalar(members) else list(members)
    if is_categorical(values) and pd.api.types.infer_dtype(values.cat.categories) == "string":
        members = [m if isinstance(m, str) or pd.isna(m) else f"{m:.15g}" for m in members]
    return values.isin(members).astype(bool)


def select_values(test: Any, yes: Any, no: Any) -> Any:
    """Implement R's `ifelse`. The result is missing where `test` or the selected value is."""
    test = as_logical(test)
    if not isinstance(test, pd.Series):
        return yes if test else no
    branches = [
        _as_objects(value) if is_categorical(value) or isinstance(value, str) else value
        for value in (yes, no)
    ]
    is_text = any(np.asarray(value).dtype.kind == "O" for value in map(convert_to_float, branches))
    arrays = [
        np.asarray(convert_to_float(value), object if is_text else None) for value in branches
    ]
    result = pd.Series(np.where(test.to_numpy(bool, na_value=False), *arrays)).mask(test.isna())
    if all(is_logical(value) or type(value) is bool for value in branches):
        return as_logical(result.astype(float))
    return _restore_levels(result, yes if is_categorical(yes) else no)


def call_method(path: tuple[str, ...], receiver: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `receiver.<path>`. A categorical receiver may gain levels, as a text column would."""
    if path in (("where",), ("mask",)) and isinstance(receiver, pd.Series):
        return _replace_where(path == ("where",), receiver, *arguments, **keywords)
    if path in (("add",), ("sub",), ("radd",), ("rsub",), ("diff",)):
        receiver, arguments = convert_to_float(receiver), tuple(map(convert_to_float, arguments))
    if path == ("shift",) and is_logical(receiver):
        receiver = receiver.astype("boolean")
    if path in (("fillna",), ("replace",), ("combine_first",)) and is_categorical(receiver):
        method = getattr(_as_objects(receiver), path[0])
        return _restore_levels(method(*map(_as_objects, arguments), **keywords), receiver)
    if path == ("fillna",) and is_logical(receiver):
        filled = convert_to_float(receiver).fillna(
            *(1.0 * v for v in (*arguments, *keywords.values()))
        )
        return as_logical(filled) if filled.dropna().isin([0, 1]).all() else filled
    result = get_attribute(path, receiver)(*arguments, **keywords)
    if not (path in (("map",), ("apply",)) and is_categorical(receiver) and is_categorical(result)):
        return result
    # pandas returns a categorical only if the mapping is one-to-one. Avoid depending on that.
    should_decode = _has_sorted_levels(receiver) or result.cat.categories.dtype.kind in "biuf"
    return result.astype(object).infer_objects() if should_decode else result


def get_attribute(path: tuple[str, ...], receiver: Any) -> Any:
    """Return the nested attribute `receiver.<path>`."""
    return operator.attrgetter(".".join(path))(receiver)


def build_sequence(kind: type, /, *items: Any) -> Any:
    """Return `items` as a `kind`, which is `list` or `tuple`."""
    return kind(items)


def evaluate_source(source: str, /, **variables: Any) -> Any:
    """Evaluate `source` with `variables` as globals, for syntax like lambdas and comprehensions."""
    return eval(source, variables)


def _replace_where(is_where: bool, values: pd.Series, cond: Any, other: Any = np.nan) -> Any:
    """Implement `Series.where` or `Series.mask`, but propagate a missing `cond`.

    pandas would treat it as false.
    """
    condition = cond(values) if callable(cond) else cond
    return select_values(condition, *((values, other) if is_where else (other, values)))


def _as_objects(values: Any) -> Any:
    if isinstance(values, str):
        return np.array(values, object)
    return values.astype(object) if is_categorical(values) else values


def _restore_levels(values: pd.Series, source: Any) -> pd.Series:
    """If `source` is categorical, return `values` as a categorical that extends its levels.

    New levels are merged in order if those of `source` are sorted, and otherwise appended.
    """
    if not is_categorical(source):
        return values
    levels = source.cat.categories.tolist()
    levels += sorted(set(values.dropna().unique()).difference(levels), key=str)
    if _has_sorted_levels(source):
        levels.sort(key=str)
    return pd.Series(pd.Categorical(values, levels), name=source.name)


def _has_sorted_levels(values: pd.Series) -> bool:
    """Return whether a categorical is unordered with sorted string levels, like a text column."""
    levels = values.cat.categories
    return not values.cat.ordered and levels.dtype == "str" and levels.is_monotonic_increasing
