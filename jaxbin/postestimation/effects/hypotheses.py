"""The option `hypothesis`: contrasts, or any function, of the rows of a table of margins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.data.validation import parse_choice
from jaxbin.data.variables.classification import format_level
from jaxbin.errors import InputError
from jaxbin.execution.user_functions import differentiate_function

_PATTERNS = ("pairwise", "reference", "sequential")
_MAX_MATRIX_ELEMENTS = 2**25


@dataclass(frozen=True)
class MarginHypothesis:
    """A `matrix` of shape (contrasts, margins), or else a JAX `function` of the margins."""

    names: tuple[str, ...]
    matrix: FloatArray | None = None
    function: Callable[[Any], Any] | None = None
    exponentiates: bool = False  # Whether it applies to ratios, but receives their logarithms.
    gives_log_ratios: bool = False

    @classmethod
    def from_argument(
        cls, hypothesis: Any, labels: dict[str, Any], are_ratios: bool
    ) -> MarginHypothesis:
        """Parse `hypothesis` for the margins that have these `labels`, and that may be ratios."""
        count = len(labels["term"])
        if callable(hypothesis):
            names, *_ = differentiate_function(hypothesis, np.ones((1, count)), "hypothesis")
            return cls(names, None, hypothesis, are_ratios)
        if not isinstance(hypothesis, str):
            return cls(*_read_matrix(hypothesis, count), None, are_ratios)
        pattern = parse_choice("hypothesis", hypothesis, _PATTERNS)
        if count < 2:
            raise InputError(
                f"hypothesis={pattern!r} compares the rows of the table, which has only one. Add "
                "rows with at=, by= or more variables."
            )
        if count**2 * (count / 2 if pattern == "pairwise" else 1) > _MAX_MATRIX_ELEMENTS:
            raise InputError(f"{count:,} rows are too many for hypothesis={pattern!r}. Use fewer.")
        firsts, seconds = (
            np.triu_indices(count, 1) if pattern == "pairwise" else (0, np.arange(1, count))
        )
        firsts = seconds - 1 if pattern == "sequential" else np.broadcast_to(firsts, seconds.shape)
        identity, rows, operator = np.eye(count), _name_rows(labels), "/" if are_ratios else "-"
        names = tuple(
            f"({rows[b]}) {operator} ({rows[a]})" for a, b in zip(firsts, seconds, strict=True)
        )
        return cls(names, identity[seconds] - identity[firsts], gives_log_ratios=are_ratios)

    @np.errstate(all="ignore")
    def differentiate(self, margins: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the contrasts of `margins`, of shape (sets, margins), and their Jacobians.

        The Jacobians have shape (sets or 1, contrasts, margins). A margin that is not finite
        affects only the contrasts that use it.
        """
        margins = np.exp(margins) if self.exponentiates else margins
        if self.matrix is None:
            _, values, jacobians = differentiate_function(self.function, margins, "hypothesis")
        else:
            is_finite, jacobians = np.isfinite(margins), self.matrix[None]
            values = np.where(is_finite, margins, 0) @ self.matrix.T
            for j in np.flatnonzero(~is_finite.all(axis=0)):
                used = np.flatnonzero(self.matrix[:, j])
                values[:, used] += np.outer(
                    np.where(is_finite[:, j], 0, margins[:, j]), self.matrix[used, j]
                )
        if self.exponentiates:
            jacobians = np.where(jacobians != 0, jacobians * margins[:, None], 0)
        return values, jacobians


def _read_matrix(hypothesis: Any, count: int) -> tuple[tuple[str, ...], FloatArray]:
    """Return the names and the rows of a vector, a matrix, or a frame whose index names them."""
    try:
        matrix = np.array(hypothesis, float, ndmin=2)
    except TypeError, ValueError:
        matrix = np.full((1, count), np.nan)
    if matrix.shape[1:] != (count,) or not matrix.size:
        hint = " Transpose it." * (matrix.ndim == 2 and len(matrix) == count)
        raise InputError(
            f"hypothesis has shape {np.shape(hypothesis)}, but the table has {count:,} rows. Give "
            f"{count:,} weights for each contrast, in shape (contrasts, {count}).{hint}"
        )
    if not (np.isfinite(matrix).all() and matrix.any(axis=1).all()):
        raise InputError(
            "hypothesis must be 'pairwise', 'reference', 'sequential', a function, or a matrix of "
            "finite weights in which no row is all zeros."
        )
    if isinstance(hypothesis, pd.DataFrame):
        return tuple(map(str, hypothesis.index)), matrix
    return tuple(f"hypothesis{i if len(matrix) > 1 else ''}" for i in range(len(matrix))), matrix


def _name_rows(labels: dict[str, Any]) -> list[str]:
    """Name each row by those of its `labels` that vary between the rows."""
    table, parts = pd.DataFrame(labels), []
    for name, values in table.loc[:, table.nunique(dropna=False) > 1].items():
        prefix = "" if name in ("term", "contrast") else f"{name}="
        parts.append([prefix + ("missing" if pd.isna(v) else format_level(v)) for v in values])
    return [", ".join(row) for row in zip(*parts, strict=True)] or list(map(str, table.index))
