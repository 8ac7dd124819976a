"""Parse linear hypotheses about the coefficients, such as `"a + 2 * b = 1, c = 0"`.

formulaic's `LinearConstraints` evaluates each side of each equation. The text is normalized first,
because that parser rejects chained equations, exponent notation and adjacent operators (`a = -1`).
"""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
lazy from formulaic.errors import FormulaicError
lazy from formulaic.utils.constraints import LinearConstraints

from jaxbin.array_types import FloatArray
from jaxbin.data.formula.source_text import normalize_term_calls
from jaxbin.data.variables.term_structure import build_unknown_name_error
from jaxbin.errors import InputError

_USAGE = 'Write it as "a = 0", "a = b" or "a + 2 * b = 1, c = 0", with the names in coef.'
_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NAME_PATTERN = r"[^-+*/()=,;<>!\s][^-+*/=,;<>!\s]*"
_MAX_TEXT_LENGTH = 200_000


class Hypothesis(NamedTuple):
    """The restrictions `matrix @ params = values`, which are linearly independent."""

    matrix: FloatArray  # Shape (restrictions, parameters).
    values: FloatArray  # Shape (restrictions,).
    text: str


def parse_hypothesis(text: Any, terms: tuple[str, ...]) -> Hypothesis:
    """Parse equations between linear functions of the coefficients.

    Args:
        text: Equations separated by commas, semicolons or newlines, or a list of such strings.
            An expression with no `=` is equated to zero.
        terms: The coefficient names, in the order of the columns of `Hypothesis.matrix`.
    """
    if isinstance(text, list | tuple) and all(isinstance(part, str) for part in text):
        text = ", ".join(text)
    if not isinstance(text, str) or not 0 < len(text.strip()) < _MAX_TEXT_LENGTH:
        raise InputError(f"The hypothesis {str(text)[:60]!r} cannot be read. {_USAGE}")
    return _parse_equations(normalize_term_calls(text.strip(), terms), terms)


@lru_cache(maxsize=64)
def _parse_equations(text: str, terms: tuple[str, ...]) -> Hypothesis:
    rows: list[FloatArray] = []
    normalized = _normalize_operands(text, terms)
    try:
        for equation in re.split("[,;\n]", normalized):
            sides = [_parse_expression(side, len(terms)) for side in re.split("==?", equation)]
            rows += [left - right for left, right in pairwise(sides)] or sides
    except (FormulaicError, SyntaxError, RuntimeError, ArithmeticError, LookupError) as error:
        is_nonlinear = "**" in normalized or isinstance(error, RuntimeError | ArithmeticError)
        cause = "is not linear in the coefficients" if is_nonlinear else "cannot be read"
        raise InputError(f"The hypothesis {text!r} {cause}. {_USAGE}") from error
    system = _drop_redundant_rows(np.array(rows), text)
    return Hypothesis(system[:, :-1], -system[:, -1], text)


def _normalize_operands(text: str, terms: tuple[str, ...]) -> str:
    """Replace `terms[3]` by `b3`, as a name may contain operators, and `1e-2` by `0.01`."""
    names = "|".join(map(re.escape, sorted(terms, key=len, reverse=True)))
    indices = {term: index for index, term in enumerate(terms)}

    def replace_operand(match: re.Match[str]) -> str:
        quoted_name, term, number, other_name = match.groups()
        if number is not None:
            return np.format_float_positional(float(number))
        if (name := term or quoted_name or other_name or "") not in indices:
            raise build_unknown_name_error("coefficient", name, list(terms))
        return f" b{indices[name]} "

    pattern = rf"`([^`]*)`|({names})(?![\w.:\[(])|({_NUMBER_PATTERN})|({_NAME_PATTERN})"
    return re.sub(pattern, replace_operand, text)


def _parse_expression(text: str, term_count: int) -> FloatArray:
    """Return the multiplier of each coefficient, followed by the constant."""

    def merge_signs(match: re.Match[str]) -> str:
        """Rewrite `a + -b` as `a - b`, and `a / -2` as `a * (-1) / 2`."""
        sign = "-" if match[0].count("-") % 2 else "+"
        return f"*({sign}1){match[1]}" if match[1] else sign

    # formulaic allocates an identity matrix over its variables, so it gets only those in `text`.
    names = list(set(re.findall(r"b\d+", text)))
    parsed = LinearConstraints.from_spec(re.sub(r"([*/])?\s*([-+]\s*)+", merge_signs, text), names)
    row = np.r_[np.zeros(term_count), -parsed.constraint_values[0]]
    row[[int(name[1:]) for name in names]] = parsed.constraint_matrix[0]
    return row


def _drop_redundant_rows(system: FloatArray, text: str) -> FloatArray:
    """Drop the equations that earlier ones imply. The last column holds the constants."""
    basis = system[:0]
    for row in system:
        weights = np.linalg.lstsq(basis[:, :-1].T, row[:-1])[0]
        residual, scale = row - weights @ basis, np.abs(row) + np.abs(weights) @ np.abs(basis)
        if np.abs(residual[:-1]).max() > 1e-12 * scale[:-1].max():
            basis = np.vstack([basis, row])
        elif abs(residual[-1]) > 1e-12 * scale[-1]:
            raise InputError(f"The hypothesis {text!r} contradicts itself. Check its equations.")
    if not len(basis):
        raise InputError(f"The hypothesis {text!r} restricts no coefficient. {_USAGE}")
    return basis
