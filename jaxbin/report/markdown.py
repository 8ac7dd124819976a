"""Render tables as Markdown pipe tables for GitHub, Jupyter and pandoc."""

import re

from jaxbin.report.grid import Cell, Grid
from jaxbin.report.text import measure_width, pad_text, sanitize_text

# Escaped with a backslash. Intraword underscores and brackets that form no link need no escape.
_MARKUP_PATTERN = re.compile(r"[\\`*|~^$@#{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# Escaped as HTML entities: some parsers would display a backslash here, or start math mode.
_ENTITY_PATTERN = re.compile(r"&|<(?![\s\d])|(?<=\])[(\[:]")
# Line prefixes that would start a list, a block quote or a heading.
_BLOCK_PATTERN = re.compile(r"^(?:[-+>=]|\d+[.)] )")


def render_grid(grid: Grid) -> str:
    """Render `grid` as a pipe table, joining its header rows because the format allows only one."""
    header_columns = zip(*grid.header, strict=True)
    header = [" ".join(filter(None, map(_render_cell, cells))) for cells in header_columns]
    rows = [header, *(list(map(_render_cell, row)) for block in grid.blocks for row in block)]
    widths = [max(3, *map(measure_width, column)) for column in zip(*rows, strict=True)]
    # The delimiter row left-aligns the first column (:--) and centers the others (:-:).
    rows.insert(1, [":" + "-" * (width - 2) + "-:"[j > 0] for j, width in enumerate(widths)])
    padded = ((pad_text(c, widths[j], 0.5 * (j > 0)) for j, c in enumerate(row)) for row in rows)
    caption = grid.caption and f"**{_escape_text(grid.caption.strip())}**"
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
    notes = (_BLOCK_PATTERN.sub(_encode_entity, _escape_text(note.strip())) for note in grid.notes)
    return "\n\n".join(filter(None, [caption, body, "  \n".join(notes)]))


def _render_cell(cell: Cell) -> str:
    return _escape_text(cell.text + cell.stars)


def _escape_text(text: str) -> str:
    """Escape the characters of `text` that would start inline Markdown, HTML, math or a link."""
    text = _MARKUP_PATTERN.sub(r"\\\g<0>", sanitize_text(text))
    return _ENTITY_PATTERN.sub(_encode_entity, text)


def _encode_entity(match: re.Match[str]) -> str:
    """Return the text of `match` with its first character as a numeric HTML entity."""
    return f"&#{ord(match[0][0])};{match[0][1:]}"
