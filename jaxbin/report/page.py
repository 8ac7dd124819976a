"""Display a result's summary as plain text in a terminal and as HTML in a notebook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxbin.report import html
from jaxbin.report.grid import Cell
from jaxbin.report.text import align_rows, format_count, measure_width, sanitize_text, wrap_text

_MAX_ROWS = 60


@dataclass(frozen=True)
class Page:
    """A format-independent summary. Its strings are unescaped and may be user-supplied."""

    title: str
    subtitles: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()  # The main table. The first row is its header.
    measures: Mapping[str, float] = field(default_factory=dict)  # Displayed in two columns.
    result_lines: Sequence[str] = ()  # Unwrapped lines below the tables, such as test results.
    notes: Sequence[str] = ()
    label_column_count: int = 1  # The number of leading, left-aligned columns of `rows`.

    def truncate_rows(self, accessor: str) -> Page:
        """Keep the first `_MAX_ROWS` rows, with a note that refers to `accessor` for the others."""
        if (omitted_count := len(self.rows) - 1 - _MAX_ROWS) <= 0:
            return self
        note = f"The table leaves out {format_count(omitted_count, 'more row')}; see {accessor}."
        return replace(self, rows=self.rows[: 1 + _MAX_ROWS], notes=[note, *self.notes])

    def to_text(self) -> str:
        """Render the page as plain text."""
        body, width = [], 0
        if self.rows:
            cells = [list(map(sanitize_text, row)) for row in self.rows]
            header, *rows = align_rows(cells, 2, self.label_column_count)
            width = max(map(measure_width, [header, *rows]))
            body = ["", header, "-" * width, *rows, "-" * width]
        if self.measures:
            body += map("      ".join, zip(*map(align_rows, self._split_measures()), strict=True))
        body += [*map(sanitize_text, self.result_lines), *[""] * bool(self.measures)]
        heading = wrap_text([self.title, *self.subtitles], width)
        return "\n".join([*heading, *body, *wrap_text(self.notes, width)])

    def to_html(self) -> str:
        """Render the page as an HTML fragment."""
        parts = [html.render_line(self.title, html.TITLE_STYLE)]
        parts += map(html.render_line, self.subtitles)
        if self.rows:
            header, *rows = ([Cell(text) for text in row] for row in self.rows)
            parts.append(html.render_table([header], [rows], range(self.label_column_count)))
        if self.measures:
            pairs = zip(*self._split_measures(), strict=True)
            rows = [[Cell(text) for text in (*left, *right)] for left, right in pairs]
            parts.append(html.render_table([], [rows], label_columns=(0, 2)))
        parts += map(html.render_line, self.result_lines)
        return html.render_container(parts, self.notes)

    def _split_measures(self) -> list[list[tuple[str, str]]]:
        """Format `measures`, whose length must be even, as two columns of (name, value) pairs."""
        rows = [
            (name, f"{value:,}" if isinstance(value, int) else f"{value:,.3f}")
            for name, value in self.measures.items()
        ]
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]


class SummaryText(str):
    """A string whose `repr` is its unquoted text, and that a notebook displays as HTML."""

    page: Page

    @classmethod
    def from_page(cls, page: Page) -> SummaryText:
        """Render `page` as text, and keep it for rendering as HTML."""
        text = cls(page.to_text())
        text.page = page
        return text

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.page.to_html()


class DisplayMixin:
    """Implements `str` and notebook display for a result class that defines `_build_page`."""

    def __str__(self) -> str:
        return self._build_display_page().to_text()

    def _repr_html_(self) -> str:
        return self._build_display_page().to_html()

    def _build_display_page(self) -> Page:
        """Return the summary with a long table truncated."""
        return self._build_page().truncate_rows("summary()")

    def _build_page(self) -> Page:
        """Return the complete summary."""
        raise NotImplementedError
