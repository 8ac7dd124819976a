"""The result of a search for a sample size."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.batch.study.sample_size import SearchResult, SizeRange
from jaxbin.inference.wald import compute_critical_value
from jaxbin.plot.batch_results import draw_power_curve
from jaxbin.report.page import DisplayMixin, Page
from jaxbin.report.text import format_count, format_fixed, format_percent


@dataclass(frozen=True, eq=False, repr=False)
class SampleSize(DisplayMixin):
    """The sample size that gives a test a target power: the result of `jb.find_sample_size`."""

    n: int
    """The smallest sample size that reaches the target power."""
    term: str
    """The term that is tested against zero."""
    target: float
    """The target power."""
    power: float
    """The power at `n`, from replicates that the search did not use."""
    reps: int
    """The number of replicates behind each power."""
    seed: int
    """The random seed of the search, whether specified or generated."""
    _level: float
    _search: SearchResult
    _sizes: SizeRange

    @property
    def power_mcse(self) -> float:
        """The Monte Carlo standard error of `power`."""
        return math.sqrt(self.power * (1 - self.power) / self.reps)

    @property
    def curve(self) -> pd.DataFrame:
        """The `power` and its `power_mcse` at each `n` that the search simulated."""
        sizes, powers = map(np.array, zip(*sorted(self._search.powers.items()), strict=True))
        errors = np.sqrt(powers * (1 - powers) / self.reps)
        return pd.DataFrame({"n": sizes, "power": powers, "power_mcse": errors})

    def interval(self, level: float = 0.95) -> tuple[int, int]:
        """Compute the Monte Carlo interval of `n`, which narrows as `reps` grows.

        Args:
            level: The confidence level.

        Returns:
            The lower and upper limits.
        """
        margins = compute_critical_value(level) * self._search.root_size_mcse * np.array([-1, 1])
        low, high = self._sizes.round_up((self._search.root_size + margins).clip(0) ** 2).tolist()
        return low, high

    def plot(self, ax: Any = None) -> Any:
        """Plot the power curve, with the target and `n`.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes that were drawn on.
        """
        return draw_power_curve(self.curve, self.n, self.target, self._describe_test(), ax)

    def __repr__(self) -> str:
        low, high = self.interval()
        return f"<SampleSize: n={self.n:,} ({low:,} to {high:,}) for a power of {self.target:g}>"

    def _describe_test(self) -> str:
        return f"Power at {format_percent(1 - self._level)} for {self.term}"

    def _build_page(self) -> Page:
        rows = [["n", "Power", "Monte Carlo SE"]]
        for _, size, *values in self.curve.itertuples():
            rows.append([format_count(size), *(format_fixed(value, 3) for value in values)])
        low, high = self.interval()
        lines = [
            f"n = {self.n:,} for a power of {self.target:g} (95% Monte Carlo interval {low:,} to "
            f"{high:,}).",
            f"On new replicates its power is {self.power:.3f} (SE {self.power_mcse:.3f}).",
        ]
        subtitle = (
            f"{self._describe_test()}: {format_count(self.reps, 'replicate')}, seed {self.seed}"
        )
        return Page("Sample size", [subtitle], rows, result_lines=lines, label_column_count=0)
