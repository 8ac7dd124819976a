"""Render tables as LaTeX that requires no package but uses booktabs rules if it is loaded."""

import re
import unicodedata
from collections.abc import Sequence

from jaxbin.report.grid import EXPONENT_PATTERN, Cell, Grid, Row
from jaxbin.report.text import sanitize_text

_GREEK_LETTERS = "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_MATH_SYMBOLS = {
    **dict(zip(_GREEK_LETTERS, map("\\{}".format, _GREEK_NAMES.split()), strict=True)),
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο<>|−′", "ABEZHIKMNOPTXo<>|-'", strict=True)),
    **{"≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx"},
    **{"×": r"\times", "∞": r"\infty", "√": r"\surd"},
}
_ESCAPES = str.maketrans(
    {
        **{symbol: f"${command}$" for symbol, command in _MATH_SYMBOLS.items()},
        **{symbol: f"\\{symbol}" for symbol in "#$%&_{}"},
        **{symbol: rf"\textsuperscript{{{n}}}" for n, symbol in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
        **{symbol: rf"\textsubscript{{{n}}}" for n, symbol in enumerate("₀₁₂₃₄₅₆₇₈₉")},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)
# Defines the booktabs rules as \hline unless they are already defined.
_RULE_FALLBACKS = "".join(
    rf"\providecommand{{\{position}rule}}{{\hline}}" for position in ("top", "mid", "bottom")
)


def render_grid(grid: Grid, label: str | None) -> str:
    """Render `grid` as a `table` environment with the cross-reference `label`.

    The `tabular` is saved in a box, so that the notes can be set to its width. If it is wider than
    the text and graphicx is loaded, it is scaled down.
    """
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        _render_caption(grid, label),
        _RULE_FALLBACKS,
        r"\sbox0{\setlength{\tabcolsep}{1em}%",
        rf"\begin{{tabular}}{_render_column_spec(grid)}",
        r"\toprule",
        _render_blocks([grid.header, *grid.blocks]),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\makebox[\linewidth]{\begin{minipage}{\wd0}",
        r"\usebox0\par\smallskip",
        _render_notes(grid),
        r"\end{minipage}}",
        r"\end{table}",
    ]
    return "\n".join(filter(None, lines))


def render_longtable(grid: Grid, label: str | None) -> str:
    """Render `grid` as a `longtable` with the cross-reference `label`, repeating its header."""
    header = f"\\toprule\n{_render_blocks([grid.header])}\n\\midrule"
    caption = _render_caption(grid, label)
    lines = [
        r"\begingroup\setlength{\tabcolsep}{1em}",
        _RULE_FALLBACKS,
        rf"\begin{{longtable}}{_render_column_spec(grid)}",
        caption and caption + r" \\",
        *(header, r"\endfirsthead", header, r"\endhead", r"\bottomrule", r"\endfoot"),
        _render_blocks(grid.blocks),
        r"\end{longtable}",
        _render_notes(grid),
        r"\endgroup",
    ]
    return "\n".join(filter(None, lines))


def escape_text(text: str) -> str:
    """Escape LaTeX special characters in `text` and replace Unicode symbols with commands."""
    text = unicodedata.normalize("NFC", sanitize_text(text)).translate(_ESCAPES)
    # Break the ligatures that turn doubled characters into dashes and quotation marks.
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)


def _render_caption(grid: Grid, label: str | None) -> str:
    caption = rf"\caption{{{escape_text(grid.caption)}}}" if grid.caption else ""
    return caption + (rf"\label{{{label}}}" if label else "")


def _render_column_spec(grid: Grid) -> str:
    return f"{{@{{}}l{'c' * (len(grid.header[0]) - 1)}}}"


def _render_blocks(blocks: Sequence[Sequence[Row]]) -> str:
    return "\n\\midrule\n".join("\n".join(map(_render_row, rows)) for rows in blocks)


def _render_notes(grid: Grid) -> str:
    return r"\footnotesize\raggedright" + "".join(f"\n{escape_text(n)}\\par" for n in grid.notes)


def _render_row(row: Row) -> str:
    # The preceding \\ would parse a leading [ or * as its own argument, so insert an empty group.
    return re.sub(r"^(?=\s*[\[*])", "{}", " & ".join(map(_render_cell, row))) + r" \\"


def _render_cell(cell: Cell) -> str:
    if not cell.is_numeric:
        return escape_text(cell.text)
    digits = EXPONENT_PATTERN.sub(r"\\times10^{\1\2}", re.sub(r",(?=\d)", "{,}", cell.text))
    stars = cell.stars and rf"\rlap{{$^{{{cell.stars}}}$}}"
    return "$" + digits.replace("inf", r"\infty") + "$" + stars
