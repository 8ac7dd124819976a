"""Parses a formula into its outcome, terms and offsets, using formulaic's parser."""

import ast
import re
from collections.abc import Iterable, MutableMapping
from functools import lru_cache, reduce
from itertools import product
from operator import mul
from typing import Any, NamedTuple

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, Operator, OrderedSet, Token

from jaxbin.data.design import require_column_limit
from jaxbin.data.formula.expansion_checks import (
    require_basis_size_limit,
    require_expansion_limit,
    require_length_limit,
    require_no_self_interaction,
)
from jaxbin.data.formula.source_text import (
    format_expression,
    parse_expression,
    require_unambiguous_precedence,
)
from jaxbin.errors import InputError

_USAGE_HINT = 'Write it as "outcome ~ a + b", with `backticks` around unusual names.'
# Advice for a syntax error, chosen by the first key that occurs in the formula.
_HINTS = {
    "%%": "Write R's %% as %, and %/% as //.",
    "%/%": "Write R's %% as %, and %/% as //.",
    "&&": "Write && as &, and || as |.",
    "|": "Only jb.fit, jb.fit_lpm, jb.fit_by and studies take groups, as in y ~ x | id.",
    "==": "Put a comparison inside I().",
    ").": "Put a chain of methods inside I().",
    "%in%": "List the values in c(1, 2, 3); R's 1:3 is not supported.",
}
_SYNTAX_ERRORS = (FormulaicError, SyntaxError, RecursionError)


class FormulaParts(NamedTuple):
    """A formula split at its ~. The factors have canonical text, and `right_side` is verbatim."""

    outcome: Factor
    failures: Factor | None  # From cbind(successes, failures).
    right_side: str


class RightSide(NamedTuple):
    """The expanded right side of a formula."""

    terms: Any  # A formulaic `SimpleFormula`, without the offsets.
    factors: tuple[Factor, ...]  # The distinct factors of `terms`, without numeric literals.
    offset: Factor | None  # The sum of the offset() terms.


@lru_cache(maxsize=256)
def split_formula(formula: str) -> FormulaParts:
    """Split `formula` at its ~ and parse the left side.

    As in R, the left side is a single expression whose operators are arithmetic.
    """
    require_length_limit(formula)
    try:
        tokens = list(tokenize(formula))
        is_tilde = [token.kind is Token.Kind.OPERATOR and "~" in token.token for token in tokens]
        if sum(is_tilde) != 1 or (tilde_index := is_tilde.index(True)) == 0:
            raise InputError(f"The formula {formula!r} needs one ~, and no |. {_USAGE_HINT}")
        position = formula.index("~", tokens[tilde_index].source_start)
        right_side, is_single_token = formula[position + 1 :], tilde_index == 1
        if is_single_token and tokens[0].kind is Token.Kind.NAME:
            return FormulaParts(tokens[0].to_factor(), None, right_side)
        text = _canonicalize_text(tokens[0].token if is_single_token else formula[:position])
    except _SYNTAX_ERRORS as error:
        raise _build_syntax_error(formula, error) from error
    match parse_expression(text):
        case ast.Call(ast.Name("cbind"), [_, _] as counts, []):
            successes, failures = (_build_factor(format_expression(count)) for count in counts)
            return FormulaParts(successes, failures, right_side)
        case ast.Call(ast.Name("cbind")) | ast.BinOp(op=ast.Add()) | ast.Constant() if (
            formula.lstrip()[0] != "{"
        ):
            raise InputError(
                f"The formula {formula!r} needs one outcome on its left. For grouped data write "
                "cbind(successes, failures), or pass trials= or failures=; for a sum, I(a + b)."
            )
    return FormulaParts(_build_factor(text), None, right_side)


@lru_cache(maxsize=256)
def parse_right_side(formula: str, dot_columns: tuple[str, ...]) -> RightSide:
    """Expand the right side of `formula` into terms. A "." in it expands to `dot_columns`."""
    outcome, _, text = split_formula(formula)
    context = {"__formulaic_variables_available__": dot_columns}
    try:
        if set(text) & set("*^:/%"):
            tree = _Parser(_OperatorResolver()).get_ast(text)
            require_expansion_limit(tree, len(dot_columns))
            require_no_self_interaction(tree)
        terms: Any = Formula(text, _parser=_Parser(_OperatorResolver()), _context=context)
    except _SYNTAX_ERRORS as error:
        raise _build_syntax_error(formula, error) from error
    if not isinstance(terms, Formula) or hasattr(terms, "_structure"):
        raise InputError(f"The formula {formula!r} needs one ~, and no |. {_HINTS['|']}")
    require_column_limit(len(terms), "The formula")
    offsets = [term for term in terms if any(map(_get_offset_argument, term.factors))]
    if interactions := [term for term in offsets if len(term.factors) > 1]:
        raise InputError(f"The term {str(interactions[0])!r} crosses an offset. Add it with +.")
    if re.search(r"-\s*offset\(", text):
        raise InputError("A formula cannot subtract an offset. Write + offset(-x), or remove it.")
    if offsets:
        terms = Formula([term for term in terms if term not in offsets])
    factors = dict.fromkeys(f for term in terms for f in term.factors)
    if outcome in factors:
        raise InputError(f"The outcome {outcome.expr!r} is also a predictor. Remove that term.")
    non_literals = tuple(f for f in factors if f.eval_method is not Factor.EvalMethod.LITERAL)
    total = " + ".join(f"({_get_offset_argument(term.factors[0])})" for term in offsets)
    offset = _build_factor(f"I({format_expression(parse_expression(total))})") if offsets else None
    return RightSide(terms, non_literals, offset)


class _OperatorResolver(DefaultOperatorResolver):
    """formulaic's operators with R's `a %in% b`, which omits `b` and has precedence over `*`."""

    @property
    def operators(self) -> list[Operator]:
        def nest_terms(nested: Any, parents: Any) -> Any:
            return OrderedSet(a * b for a, b in product(nested, [reduce(mul, parents)]))

        nesting = Operator("in", arity=2, precedence=250, associativity="left", to_terms=nest_terms)
        return [nesting if default.symbol == "in" else default for default in super().operators]


class _Parser(DefaultFormulaParser):
    """Replaces each expression by the placeholder `f()` while formulaic tokenizes a formula.

    formulaic would reject R syntax inside an expression, or apply Python's precedence to it.
    """

    def get_tokens_from_formula(
        self, formula: str, *, context: MutableMapping[str, Any]
    ) -> Iterable[Token]:
        expressions, segments, position = [], list[str](), 0
        for token in tokenize(formula):
            if token.kind is Token.Kind.PYTHON:
                start = token.source_start + (formula[token.source_start] == "{")
                expressions.append(_canonicalize_text(token.token))
                segments += formula[position:start], "f()"
                position = token.source_end + 1
        masked = "".join([*segments, formula[position:]])
        tokens = list(super().get_tokens_from_formula(masked, context=context))
        placeholders = (token for token in tokens if token.kind is Token.Kind.PYTHON)
        for token, expression in zip(placeholders, expressions, strict=True):
            token.token = expression
        return tokens


def _canonicalize_text(text: str) -> str:
    """Validate the expression `text`, and return its canonical form."""
    require_unambiguous_precedence(text)
    tree = parse_expression(text)
    for node in ast.walk(tree):
        require_basis_size_limit(node)
    return format_expression(tree)


def _build_factor(text: str) -> Factor:
    return Factor(text, eval_method="python")


def _get_offset_argument(factor: Factor) -> str | None:
    """Return the text of `x` if `factor` is `offset(x)`, and None otherwise."""
    if factor.eval_method is Factor.EvalMethod.PYTHON:
        match parse_expression(factor.expr):
            case ast.Call(ast.Name("offset"), [argument], []):
                return format_expression(argument)
    return None


def _build_syntax_error(formula: str, error: Exception) -> InputError:
    cause = str(error).splitlines()[0]
    hint = next((hint for symbol, hint in _HINTS.items() if symbol in formula), _USAGE_HINT)
    return InputError(f"The formula {formula[:200]!r} cannot be read: {cause} {hint}")
