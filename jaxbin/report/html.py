"""Render tables and summaries as HTML that inherits its colors, and so suits any theme.

Styles are inline because Jupyter removes style sheets from an untrusted notebook.
"""

from collections.abc import Container, Iterable, Sequence
from html import escape

from jaxbin.report.grid import EXPONENT_PATTERN, Cell, Grid, Row
from jaxbin.report.text import sanitize_text

TITLE_STYLE = "font-weight:600"
# These classes stop MathJax from typesetting a name such as $a$ in a notebook.
_NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"
_TABLE_STYLE = (
    "border-collapse:collapse;border:none;margin:.5em 0;width:auto;table-layout:auto;"
    "color:inherit;font-size:inherit;font-variant-numeric:tabular-nums"
)
_CELL_STYLE = "padding:.15em .7em;border:none;white-space:nowrap"
_STARS_STYLE = "display:inline-block;width:0;line-height:0"  # Zero width keeps numbers aligned.


def render_grid(grid: Grid) -> str:
    """Render `grid`, with its caption and notes, as an HTML fragment."""
    caption = "" if grid.caption is None else render_line(grid.caption, TITLE_STYLE)
    table = render_table(grid.header, grid.blocks, [0], "center;padding-right:1.6em")
    return render_container([caption, table], grid.notes)


def render_container(fragments: Iterable[str], notes: Sequence[str]) -> str:
    """Wrap the non-empty HTML `fragments` and the unescaped `notes` in a scrollable `<div>`."""
    lines = "".join(map(render_line, notes))
    footer = lines and f'<div style="margin-top:.4em;font-size:.9em;opacity:.8">{lines}</div>'
    content = "\n".join(filter(None, [*fragments, footer]))
    return f'<div class="jaxbin {_NO_MATH_CLASSES}" style="overflow-x:auto">\n{content}\n</div>'


def render_line(text: str, style: str = "") -> str:
    """Escape `text` and wrap it in a `<div>` with the additional CSS `style`."""
    return f'<div style="max-width:48em;{style}">{escape(sanitize_text(text))}</div>'


def render_table(
    header: Sequence[Row],
    blocks: Sequence[Sequence[Row]],
    label_columns: Container[int],
    align: str = "right",
) -> str:
    """Render a `<table>` element.

    Args:
        header: The header rows. Without any, the table has no horizontal rules.
        blocks: The rows of each `<tbody>`.
        label_columns: The indices of the left-aligned columns.
        align: The CSS `text-align` value of the other columns.
    """
    rule = "1px solid gray" if header else "none"

    def render_cells(row: Row, tag: str) -> Iterable[str]:
        for j, cell in enumerate(row):
            style = f"{_CELL_STYLE};text-align:{'left' if j in label_columns else align}"
            yield f'<{tag} style="{style}">{_render_cell(cell)}</{tag}>'

    def render_section(tag: str, cell_tag: str, rows: Sequence[Row]) -> str:
        contents = ("".join(render_cells(row, cell_tag)) for row in rows)
        lines = "\n".join(f'<tr style="background:none">{content}</tr>' for content in contents)
        return f'<{tag} style="border-top:{rule};border-bottom:{rule}">\n{lines}\n</{tag}>'

    sections = [render_section("thead", "th", header)] if header else []
    sections += [render_section("tbody", "td", rows) for rows in blocks]
    return "\n".join([f'<table style="{_TABLE_STYLE}">', *sections, "</table>"])


def _render_cell(cell: Cell) -> str:
    """Escape the text of `cell` and typeset its exponent, signs and stars."""
    text = escape(sanitize_text(cell.text))
    if cell.is_numeric:
        text = EXPONENT_PATTERN.sub(r"×10<sup>\1\2</sup>", text)
        text = text.replace("inf", "∞").replace("-", "−")
    return text + (cell.stars and f'<sup style="{_STARS_STYLE}">{cell.stars}</sup>')
