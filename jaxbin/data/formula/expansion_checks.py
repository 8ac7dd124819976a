"""Validates a formula's size and syntax tree before formulaic's costly expansion into terms."""

import ast
from collections import Counter
from typing import Any

from formulaic.parser.types import ASTNode, Token

from jaxbin.data.design import require_column_limit
from jaxbin.errors import InputError

_MAX_CHARACTERS = 250_000
_MAX_PRODUCTS = 100_000  # formulaic fully expands a power before it removes duplicate terms.
_BASIS_FUNCTIONS = ("bs", "ns", "cr", "cc", "cs", "poly", "cut")


def require_length_limit(formula: str) -> None:
    """Raise if `formula` has more than `_MAX_CHARACTERS` characters."""
    if len(formula) > _MAX_CHARACTERS:
        raise InputError(
            f"The formula has {len(formula):,} characters, and the limit is {_MAX_CHARACTERS:,}. "
            "Write 'y ~ .' for all of the columns, or use jb.fit_arrays."
        )


def require_expansion_limit(tree: Any, dot_column_count: int) -> None:
    """Raise if `tree` expands to too many products. A "." counts as `dot_column_count` terms."""
    term_counts: dict[int, int] = {}  # Keyed by node id.
    for node in _list_operations(tree):
        operand_counts = [term_counts.get(id(operand), 1) for operand in node.args]
        term_counts[id(node)] = _bound_term_count(node, operand_counts, dot_column_count)
        if term_counts[id(node)] > _MAX_PRODUCTS:
            raise InputError(
                f"The formula expands to more than the limit of {_MAX_PRODUCTS:,} products. "
                "Use fewer or lower-order interactions."
            )


def require_no_self_interaction(tree: Any) -> None:
    """Raise for `x**2` or `x:x`, which formula algebra silently reduces to `x`."""
    products: dict[int, list[Token]] = {}  # Each product's direct factors, keyed by node id.
    for node in _list_operations(tree):
        match node.operator.symbol, node.args:
            case "**" | "^", [Token() as base, power] if str(power).isdecimal():
                factors = [base] * int(str(power))
            case "*" | ":", operands:
                factors = products[id(node)] = [
                    *([operand] if isinstance(operand, Token) else products.get(id(operand), ()))
                    for operand in operands
                ]
            case _:
                continue
        for factor, exponent in Counter(factors).items():
            if exponent > 1 and factor.kind is not Token.Kind.VALUE:
                is_unquoted = factor.kind is Token.Kind.PYTHON or factor.token.isidentifier()
                text = factor.token if is_unquoted else f"`{factor.token}`"
                raise InputError(
                    f"The formula crosses {factor.token!r} with itself, which adds no term. For "
                    f"its power, write I({text}**{exponent})."
                )


def require_basis_size_limit(node: ast.AST) -> None:
    """Raise if `node` calls a basis function with a literal size above the column limit."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _BASIS_FUNCTIONS:
        sizes = [*node.args[1:2], *(k.value for k in node.keywords if k.arg in ("df", "degree"))]
        for size in sizes:
            if isinstance(size, ast.Constant) and isinstance(size.value, int):
                require_column_limit(size.value, f"The term {ast.unparse(node)!r}")


def _list_operations(tree: Any) -> list[ASTNode]:
    """Return the operator nodes of `tree`, each after its operands.

    The traversal is iterative, because a sum of many terms would exceed the recursion limit.
    """
    nodes = [tree]
    for node in nodes:
        nodes += node.args if isinstance(node, ASTNode) else ()
    return [node for node in reversed(nodes) if isinstance(node, ASTNode)]


def _bound_term_count(node: Any, operand_counts: list[int], dot_column_count: int) -> int:
    """Return an upper bound on the number of terms that `node` expands to."""
    match node.operator.symbol, operand_counts:
        case ".", _:
            return dot_column_count
        case ":", [left, right]:
            return left * right
        case "*", [left, right]:
            return left * right + left + right
        case "**" | "^", [base, _] if (power := str(node.args[1])).isdecimal():
            return max(base ** min(int(power), 20), int(power))
    return sum(operand_counts)
