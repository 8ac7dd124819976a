"""A regression table and its output formats."""

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from jaxbin.data.validation import format_values
from jaxbin.errors import InputError
from jaxbin.report import grid, html, latex, markdown
from jaxbin.report.grid import Grid

_FORMAT_BY_SUFFIX = {".txt": "text", ".md": "markdown", ".html": "html", ".tex": "latex"}


@dataclass(frozen=True, repr=False)
class Table:
    """A regression table, from `jb.table`. `print` shows it as text, and a notebook as HTML."""

    _grid: Grid
    _label: str | None

    def __post_init__(self) -> None:
        if self._label is not None and not re.fullmatch(r"[\w:./+-]+", str(self._label)):
            raise InputError(
                f"label={self._label!r} is not a LaTeX label. Use letters, digits and : . - _, as "
                "in 'tab:main'. For the names of terms, use labels=."
            )

    def to_text(self) -> str:
        """Return the table as fixed-width text, for a terminal."""
        return grid.render_text(self._grid)

    def to_markdown(self) -> str:
        """Return the table as a Markdown pipe table."""
        return markdown.render_grid(self._grid)

    def to_html(self) -> str:
        """Return the table as an HTML fragment that inherits the page's font and colours."""
        return html.render_grid(self._grid)

    def to_latex(self, long: bool = False) -> str:
        """Render the table as LaTeX.

        Args:
            long: Whether the table may break across pages, which requires the longtable package.

        Returns:
            LaTeX source. Unless `long` is true, it is a `table` environment that requires no
                package. It uses booktabs if that package is loaded.
        """
        return (latex.render_longtable if long else latex.render_grid)(self._grid, self._label)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the table to a UTF-8 file.

        Args:
            path: The output path. Its suffix sets the format: `.txt`, `.md`, `.html` or `.tex`.
        """
        path = Path(path).expanduser()
        if (format_name := _FORMAT_BY_SUFFIX.get(path.suffix.lower())) is None:
            suffixes = format_values(list(_FORMAT_BY_SUFFIX))
            raise InputError(f"{path.name!r} has no supported suffix. Use one of {suffixes}.")
        preamble = '<!DOCTYPE html>\n<meta charset="utf-8">\n' * (format_name == "html")
        path.write_text(preamble + getattr(self, f"to_{format_name}")() + "\n")

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()
