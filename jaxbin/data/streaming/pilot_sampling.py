"""Select a weighted pilot sample that represents all rows, in one pass over the blocks.

Besides a random sample, the pilot includes the *required rows* that determine a model's encoding:
one for every level of a factor, every distinct outcome value, and each variable's extremes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.data.design import MAX_COLUMNS

_MAX_OUTCOME_VALUES = 64  # An outcome with more distinct values is a count, a fraction or invalid.


class PilotSampler:
    """Samples about `sampling_rate` of each block, and tracks the values in earlier blocks."""

    def __init__(self, sampling_rate: float, seed: int) -> None:
        self._sampling_rate, self._rng = sampling_rate, np.random.default_rng(seed)
        self._seen_outcomes: set[Any] = set()
        self._seen_cells: dict[str, set[Any]] = {}  # Each factor's (level, outcome) pairs.
        self._ranges: dict[str, tuple[Any, Any, bool]] = {}  # (minimum, maximum, is_binary).

    def sample_rows(
        self, outcome: Any, variables: Mapping[str, NumericArray], factors: Mapping[str, Any]
    ) -> tuple[IndexArray, FloatArray]:
        """Sample the next block. Each vector has shape (row_count,).

        Args:
            outcome: The outcome's values, before encoding.
            variables: The numeric variables, by name.
            factors: The categorical variables, by name.

        Returns:
            The indices of the sampled rows, and their inverse inclusion probabilities.
        """
        strata, outcomes = pd.factorize(outcome, use_na_sentinel=False)
        required_rows = self._find_new_outcomes(strata, outcomes)
        if isinstance(outcome, np.ndarray) and outcome.dtype.kind in "iuf":
            variables = {**variables, "": outcome}
        if len(outcomes) > 2:
            strata, outcomes = np.zeros_like(strata), [None]
        for name, values in variables.items():
            required_rows += self._find_new_extremes(name, values)
        for name, labels in factors.items():
            required_rows += self._find_new_levels(name, labels, strata, outcomes)
        # Balance the two outcomes, since the rows of the rarer one are more informative.
        target_count = self._sampling_rate * strata.size / len(outcomes)
        probabilities = np.minimum(target_count / np.bincount(strata), 1)[strata]
        probabilities[required_rows] = 1
        rows = np.flatnonzero(self._rng.random(strata.size, np.float32) < probabilities)
        return rows, 1 / probabilities[rows]

    def _find_new_outcomes(self, codes: IndexArray, outcomes: Any) -> list[int]:
        """Return the first row of each of `outcomes` that no earlier block had."""
        seen, candidates = self._seen_outcomes, enumerate(outcomes[:_MAX_OUTCOME_VALUES])
        capacity = max(_MAX_OUTCOME_VALUES - len(seen), 0)
        new_codes = [code for code, value in candidates if value not in seen][:capacity]
        seen.update(outcomes[code] for code in new_codes)
        return [int(np.argmax(codes == code)) for code in new_codes]

    def _find_new_extremes(self, name: str, values: NumericArray) -> list[int]:
        """Return the rows that extend the range of the variable `name`.

        They include its first value other than 0 and 1, which shows that it is not an indicator.
        """
        low, high, is_binary = self._ranges.get(name, (np.inf, -np.inf, True))
        minimum, maximum = values.min(), values.max()
        if minimum != minimum:  # A term may fill in missing values, so the pilot needs a NaN too.
            present, nan_row = np.flatnonzero(values == values), int(np.isnan(values).argmax())
            extremes = self._find_new_extremes(name, values[present]) if present.size else []
            return [nan_row, *present[extremes].tolist()]
        rows = [values.argmin()] * bool(minimum < low) + [values.argmax()] * bool(maximum > high)
        if is_binary and (non_binary_mask := (values != 0) & (values != 1)).any():
            rows, is_binary = [*rows, non_binary_mask.argmax()], False
        self._ranges[name] = min(low, minimum), max(high, maximum), is_binary
        return list(map(int, rows))

    def _find_new_levels(
        self, name: str, labels: Any, strata: IndexArray, outcomes: Any
    ) -> list[int]:
        """Return a row for each new (level, outcome) pair of the factor `name`.

        With one row for each level, a rare level would appear to be separated.
        """
        seen = self._seen_cells.setdefault(name, set())
        if len(seen) > 3 * MAX_COLUMNS:  # As a factor, it already exceeds the pilot's column limit.
            return []
        codes, levels = pd.factorize(labels, use_na_sentinel=False)
        rows = np.full((len(levels), 2), -1)
        rows[codes, strata] = np.arange(codes.size)
        levels, outcomes = list(levels), list(outcomes)
        cells = {(levels[i], outcomes[k]): int(rows[i, k]) for i, k in np.argwhere(rows >= 0)}
        new_rows = [row for cell, row in cells.items() if cell not in seen]
        seen.update(cells)
        return new_rows
