"""Parses and formats the expressions in a formula, which may use R syntax and quoted names.

A lexical pass translates R's operators and hex-escapes the names that are not valid Python
identifiers. Python's `ast` module then parses the result.
"""

import ast
import keyword
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jaxbin.errors import InputError

_TOKEN = re.compile(
    r"""(?P<literal>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"""
    r"|`(?P<quoted>[^`]*)`"
    r"|(?P<name>[^\W\d]\w*(?:\.\w+)*)(?P<assignment>\s*=(?!=))?"
    r"|(?P<operator>\^|%in%|!(?!=))"
)
_R_OPERATORS = {"^": "**", "%in%": " in ", "!": "~"}
_ESCAPED_NAME = re.compile(r"_(bare|quoted)_([0-9a-f]*)_")
_EXPRESSION_KEYWORDS = {"and", "or", "not", "in", "is", "if", "else", "for", "lambda"}
_EXPRESSION_KEYWORDS |= {"True", "False", "None"}
_CALL_START = re.compile(r"(?:`[^`]*`|[^\W\d])[\w.]*\(")


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> ast.expr:
    """Return the syntax tree of `text`, whose identifiers `unescape_name` decodes.

    The tree is cached, so callers must not modify it.
    """
    return ast.parse(_translate_syntax(text), mode="eval").body


def format_expression(tree: ast.expr) -> str:
    """Return the canonical text of `tree`, which is used as the name of a term."""

    def restore_name(match: re.Match[str]) -> str:
        name = unescape_name(match[0])
        return f"`{name}`" if match[1] == "quoted" else name

    return _ESCAPED_NAME.sub(restore_name, ast.unparse(tree))


def unescape_name(identifier: str) -> str:
    """Return the original name for a possibly escaped `identifier`, without backticks."""
    match = _ESCAPED_NAME.fullmatch(identifier)
    return identifier if match is None else bytes.fromhex(match[2]).decode()


def is_quoted_name(identifier: str) -> bool:
    """Return whether `identifier` is the escaped form of a name in backticks."""
    return identifier.startswith("_quoted_") and bool(_ESCAPED_NAME.fullmatch(identifier))


def normalize_term_calls(text: str, names: Collection[str]) -> str:
    """Return `text` with its calls rewritten to match the term `names`.

    A call such as `I(x^2)` becomes its canonical form, `I(x ** 2)`, if only that occurs in `names`.
    """
    segments, position = list[str](), 0
    while match := _CALL_START.search(text, position):
        stop = _find_call_end(text, match.end())
        call = text[match.start() : stop]
        if not any(call in name for name in names):
            with suppress(SyntaxError, ValueError, RecursionError):
                canonical = format_expression(parse_expression(call))
                call = canonical if any(canonical in name for name in names) else call
        segments += text[position : match.start()], call
        position = stop
    return "".join([*segments, text[position:]])


def normalize_term_name(name: Any, names: Collection[str]) -> Any:
    """Return the element of `names` that is the canonical form of `name`, or else `name`."""
    if not isinstance(name, str) or name in names:
        return name
    normalized = normalize_term_calls(name, names)
    return normalized if normalized in names else name


def require_unambiguous_precedence(text: str) -> None:
    """Raise if R and Python would group the operators in the expression `text` differently."""
    source = _translate_syntax(text).encode()  # The tree's column offsets count bytes.
    operators = {match["operator"] for match in _TOKEN.finditer(text)}

    def is_unparenthesized(node: ast.expr) -> bool:
        before, after = source[: node.col_offset].rstrip(), source[node.end_col_offset :].lstrip()
        return not (before.endswith(b"(") and after.startswith(b")"))

    for node in ast.walk(parse_expression(text)):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.BinOp) and not _is_logical_operation(node):
            operands = [node.left]
        else:
            continue
        is_membership = "%in%" in operators and isinstance(getattr(node, "ops", [0])[0], ast.In)
        for operand in filter(is_unparenthesized, operands):
            if _is_logical_operation(operand):
                remedy = f"Add parentheses, as in {_parenthesize_like_r(text)}"
            elif "!" in operators and isinstance(getattr(operand, "op", None), ast.Invert):
                remedy = "Put parentheses around what ! negates, as in !(x > 0) or (!p) * x"
            elif is_membership and isinstance(operand, ast.BinOp):
                remedy = "Put parentheses around each side of %in%, or around the entire test"
            else:
                continue
            raise InputError(f"R and Python group the operators in {text!r} differently. {remedy}.")


def _translate_syntax(text: str) -> str:
    """Return `text` as Python source, with R's operators replaced and invalid names escaped."""

    def translate_token(match: re.Match[str]) -> str:
        literal, quoted, name, assignment, operator = match.groups()
        if literal is not None:
            return literal
        if operator is not None:
            return _R_OPERATORS[operator]
        if quoted is not None:
            if not quoted.isidentifier() or keyword.iskeyword(quoted):
                return f" _quoted_{quoted.encode().hex()}_"
            name = quoted
        parts = name.split(".")
        # Python applies NFKC normalization to a non-ASCII name, which may then miss its column.
        is_valid = name.isascii() and not (assignment and len(parts) > 1)
        is_valid &= all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
        if not (is_valid or name in _EXPRESSION_KEYWORDS):
            name = f"_bare_{name.encode().hex()}_"
        return name + (assignment or "")

    return _TOKEN.sub(translate_token, text.replace("\n", " ")).strip()


def _find_call_end(text: str, start: int) -> int:
    """Return the index after the parenthesis that matches the opening one at `start - 1`."""
    depth = 1
    for match in re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|[()]""").finditer(text, start):
        if not (depth := depth + {"(": 1, ")": -1}.get(match[0], 0)):
            return match.end()
    return len(text)


def _is_logical_operation(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _parenthesize_like_r(text: str) -> str:
    """Return `text` with the parentheses that R's precedence of `&` and `|` implies.

    Python's `and` and `or` have that precedence, so the operators are parsed as those keywords.
    """

    class ToBitwise(ast.NodeTransformer):
        def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
            result, *operands = map(self.visit, node.values)
            operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
            for operand in operands:
                result = ast.BinOp(result, operator, operand)
            return result

    keywords = {"&": " and ", "|": " or "}
    string_or_operator = r"'[^']*'|\"[^\"]*\"|[&|]"
    source = re.sub(string_or_operator, lambda m: keywords.get(m[0], m[0]), _translate_syntax(text))
    return format_expression(ToBitwise().visit(ast.parse(source, mode="eval").body))
