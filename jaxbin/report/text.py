"""Format numbers and lay out plain text.

The functions add only ASCII characters, so that the output suits any terminal or log file.
"""

import math
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence


def sanitize_text(text: str) -> str:
    """Return user-supplied `text` on one line, with control characters as backslash escapes."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() else " " if unicodedata.category(c) == "Zs" else repr(c)[1:-1]
        for c in text
    )


def truncate_text(text: str, max_length: int = 60) -> str:
    """Sanitize `text`, collapse its whitespace and truncate it to `max_length` with "..."."""
    text = sanitize_text(" ".join(text.split()))
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def measure_width(text: str) -> int:
    """Return the width of `text` in terminal cells: 2 for wide, 0 for combining characters."""
    if text.isascii():
        return len(text)
    wide_count = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide_count - sum(unicodedata.combining(c) > 0 for c in text)


def pad_text(text: str, width: int, left_fraction: float = 0) -> str:
    """Pad `text` to `width` terminal cells, with `left_fraction` of the padding on the left."""
    padding = width - measure_width(text)
    return (" " * int(padding * left_fraction) + text).ljust(len(text) + padding)


def align_rows(rows: Sequence[Sequence[str]], gap: int = 3, label_count: int = 1) -> list[str]:
    """Return one line per row, with columns separated by `gap` spaces.

    The first `label_count` columns are left-aligned and the others are right-aligned.
    """
    widths = [max(map(measure_width, column)) for column in zip(*rows, strict=True)]
    padded = ((pad_text(c, widths[j], j >= label_count) for j, c in enumerate(r)) for r in rows)
    return [(" " * gap).join(cells).rstrip() for cells in padded]


def wrap_text(paragraphs: Iterable[str], width: int) -> list[str]:
    """Sanitize `paragraphs` and wrap them into lines of `max(width, 72)` characters."""
    wrapper = textwrap.TextWrapper(max(width, 72), break_on_hyphens=False)
    return [*wrapper.wrap(sanitize_text(paragraph)) for paragraph in paragraphs]


def format_number(value: float, decimals: int = 4) -> str:
    """Format `value` with `decimals` places, or in scientific notation.

    Scientific notation is used from 1e7, and where `decimals` places would show fewer than two
    significant digits. NaN gives an empty string.
    """
    if not math.isfinite(value):
        return "" if math.isnan(value) else f"{value:+}"
    if value == 0 or 10.0 ** (1 - decimals) <= abs(value) < 1e7:
        return f"{value:.{decimals}f}"
    return f"{value:.2e}"


def format_fixed(value: float, decimals: int) -> str:
    """Format `value` with `decimals` places and thousands separators, even if it rounds to 0."""
    return f"{value:z,.{decimals}f}" if abs(value) < 1e12 else format_number(value)


def format_tails(level: float) -> tuple[str, str]:
    """Return the column headers of a confidence interval at `level`, such as "2.5%", "97.5%"."""
    tail_percent = 50 * (1 - level)
    return f"{tail_percent:.4g}%", f"{100 - tail_percent:.4g}%"


def format_percent(proportion: float) -> str:
    """Format `proportion` as a percentage with up to four significant digits."""
    return f"{100 * proportion:.4g}%"


def format_p_value(value: float) -> str:
    """Format a p-value with three decimals, or as "<0.001". NaN gives an empty string."""
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def format_count(value: float, noun: str = "") -> str:
    """Format `value` with thousands separators, followed by `noun` in the singular or plural."""
    return f"{value:,.15g} {noun}{'s' if noun and value != 1 else ''}".rstrip()


def join_names(names: Iterable[str], max_count: int = 10) -> str:
    """Join the first `max_count` sanitized `names` with commas, and count the omitted ones."""
    names = list(map(sanitize_text, names))
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
