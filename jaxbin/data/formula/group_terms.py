"""Split the groups from a formula, as in `y ~ x | id + year` and `y ~ x + (1 | id)`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Token

from jaxbin.data.formula.column_selection import require_formula_string
from jaxbin.data.formula.expansion_checks import require_length_limit
from jaxbin.data.groups import BiasCorrection, GroupKind, GroupSpec
from jaxbin.data.options import parse_count
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError

MAX_QUADRATURE_POINTS = 161
_NAME = r"(?:`[^`]+`|[^\W\d][\w.]*)"
_COLUMN = rf"\s*(?:(?:C|factor|as\.factor)\(\s*({_NAME})\s*\)|({_NAME}))\s*"
_RANDOM_USAGE = (
    "The only random effect is one intercept, added as + (1 | id). There are no random slopes, "
    "and no nested or crossed effects. For more factors, absorb them or use cluster=."
)


def parse_groups(formula: Any, arguments: Mapping[str, Any]) -> GroupSpec | None:
    """Return the groups in `formula` or in the `GroupOptions` of `arguments`, or None."""
    require_formula_string(formula)
    spec = _split_formula(formula) if "|" in formula else None
    if (groups := arguments.get("groups")) is not None:
        if spec is not None:
            raise InputError("Both groups= and a | in the formula were given. Use one of them.")
        columns = tuple(groups) if isinstance(groups, list | tuple) else (groups,)
        if not (columns and all(isinstance(name, str) for name in columns)):
            raise InputError(
                "groups must be a column's name or a list of them. Add it to the data."
            )
        spec = GroupSpec(GroupKind.CONDITIONAL, formula, formula, (columns,))
    if (correction := arguments.get("bias_correction")) is not None:
        if spec is None or spec.kind is not GroupKind.ABSORBED:
            raise InputError(
                "bias_correction is for absorbed effects, as in 'y ~ x | id'. Omit it."
            )
        choice = parse_choice("bias_correction", correction, get_args(BiasCorrection))
        spec = spec._replace(bias_correction=choice)
    if (points := arguments.get("quadrature_points")) is not None:
        if spec is None or spec.kind is not GroupKind.RANDOM:
            raise InputError("quadrature_points is for a random intercept, (1 | id). Omit it.")
        if (count := parse_count("quadrature_points", points)) > MAX_QUADRATURE_POINTS:
            raise InputError(f"quadrature_points={count} must be at most {MAX_QUADRATURE_POINTS}.")
        spec = spec._replace(quadrature_points=count)
    return spec


def _split_formula(formula: str) -> GroupSpec | None:
    require_length_limit(formula)
    tokens, open_positions, bars = [], list[int](), []
    with suppress(FormulaicError):  # The parser reports a syntax error.
        tokens = list(tokenize(formula))
    for token in tokens:
        if token.kind is Token.Kind.CONTEXT:
            is_open = token.token in "(["
            open_positions = (
                [*open_positions, token.source_start] if is_open else open_positions[:-1]
            )
        elif token.kind is Token.Kind.OPERATOR and "|" in token.token:
            position = formula.index("|", token.source_start)
            bars += [(position, open_positions)] * ("~" in formula[:position])
    if not bars:
        return None
    (position, enclosing), *other_bars = bars
    if not any(parentheses for _, parentheses in bars):
        if other_bars:
            raise InputError("The formula has more than one |. Write 'y ~ x | id + year'.")
        terms = _split_unquoted(formula[position + 1 :], "+")
        factors = tuple(dict.fromkeys(map(_parse_factor, terms)))
        return GroupSpec(GroupKind.ABSORBED, formula, formula[:position], factors)
    pattern = r"\(\s*1\s*\|((?:`[^`]*`|\([^()]*\)|[^()`|/+*])+)\)"
    match = enclosing and re.match(pattern, formula[enclosing[0] :])
    if other_bars or not match:
        raise InputError(f"The formula {formula!r} cannot be fitted. {_RANDOM_USAGE}")
    before, after = formula[: enclosing[0]].rstrip(), formula[enclosing[0] + match.end() :].strip()
    if before[-1] not in "~+" or after[:1] not in "+-":
        raise InputError(f"The formula {formula!r} cannot be fitted. {_RANDOM_USAGE}")
    before = f"{before} 1" if before.endswith("~") else before[:-1]
    return GroupSpec(GroupKind.RANDOM, formula, f"{before} {after}", (_parse_factor(match[1]),))


def _split_unquoted(text: str, separators: str) -> list[str]:
    """Split `text` at each of the `separators` that is outside backticks."""
    return re.split(rf"[{re.escape(separators)}](?=(?:[^`]*`[^`]*`)*[^`]*$)", text)


def _parse_factor(text: str) -> tuple[str, ...]:
    """Return the columns that the factor `text` combines with : or ^."""
    matches = [re.fullmatch(_COLUMN, part) for part in _split_unquoted(text, ":^")]
    if not all(matches):
        raise InputError(
            f"The group {text.strip()!r} after | must be a column's name, or several joined by a "
            "colon. Put other terms before the |, and add computed groups to the data."
        )
    return tuple((match[1] or match[2]).strip("`") for match in matches if match)
