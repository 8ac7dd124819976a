"""Define the format-independent regression table and render it as plain text.

Its strings are unescaped and may be user-supplied, so each renderer must escape them.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxbin.report.text import measure_width, pad_text, sanitize_text, wrap_text

# Matches the exponent of a number in scientific notation. The groups are its sign and digits.
EXPONENT_PATTERN = re.compile(r"e\+?(-?)0*(\d+)")


class Cell(NamedTuple):
    """One table cell."""

    text: str = ""
    stars: str = ""  # Significance stars.
    is_numeric: bool = False  # jaxbin formatted `text`, so signs and exponents may be typeset.
    ascii_text: str | None = None  # Replaces a built-in non-ASCII `text` in plain-text output.


type Row = Sequence[Cell]


class Grid(NamedTuple):
    """A table whose first column holds row labels and whose blocks are separated by rules."""

    header: Sequence[Row]
    blocks: Sequence[Sequence[Row]]
    notes: Sequence[str]
    caption: str | None


def render_text(grid: Grid) -> str:
    """Render `grid` as plain text for a terminal."""
    rows = [*block for block in (grid.header, *grid.blocks)]
    label_column, *value_columns = zip(*rows, strict=True)
    labels = [sanitize_text(cell.ascii_text or cell.text) for cell in label_column]
    width = max(map(measure_width, labels))
    columns = [[pad_text(label, width) for label in labels], *map(_align_column, value_columns)]
    lines = ["   ".join(cells) for cells in zip(*columns, strict=True)]
    rule, remaining_lines = "-" * measure_width(lines[0]), iter(lines)
    output = [*wrap_text([grid.caption or ""], len(rule)), rule]
    for block in (grid.header, *grid.blocks):
        output += [*(next(remaining_lines).rstrip() for _ in block), rule]
    return "\n".join([*output, *wrap_text(grid.notes, len(rule))])


def _align_column(column: Sequence[Cell]) -> list[str]:
    """Center the cells of `column`, aligning those with one number on the decimal point."""
    texts = [sanitize_text(cell.text) + cell.stars for cell in column]
    parts = {
        i: match.groups()
        for i, cell in enumerate(column)
        if cell.is_numeric and (match := re.fullmatch(r"(\(?[-<]?[\d,]+)(\S*)", texts[i]))
    }
    widths = [max((len(pair[k]) for pair in parts.values()), default=0) for k in (0, 1)]
    for i, (integer_part, suffix) in parts.items():
        texts[i] = integer_part.rjust(widths[0]) + suffix.ljust(widths[1])
    width = max(map(measure_width, texts))
    return [pad_text(text, width, 0.5) for text in texts]
