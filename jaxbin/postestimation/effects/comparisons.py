"""The option `comparison`: the scale on which two mean probabilities are compared."""

from enum import StrEnum
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.data.validation import parse_choice
from jaxbin.inference.wald import exponentiate_columns


class Comparison(StrEnum):
    """Ratios are computed as differences on a working scale, which is their logarithm."""

    DIFFERENCE = "difference"
    RATIO = "ratio"
    ODDS_RATIO = "odds_ratio"
    ELASTICITY = "elasticity"
    SEMI_ELASTICITY = "semi_elasticity"

    @classmethod
    def from_argument(cls, comparison: Any) -> Comparison:
        return cls(parse_choice("comparison", comparison, [member.value for member in cls]))

    @property
    def is_ratio(self) -> bool:
        return self in (Comparison.RATIO, Comparison.ODDS_RATIO)

    @property
    def averages_logs(self) -> bool:
        """Whether each row's log p is averaged, and not its p."""
        return self in (Comparison.ELASTICITY, Comparison.SEMI_ELASTICITY)

    @property
    def slope_label(self) -> str:
        """The `contrast` of a continuous variable. A ratio is for an increase of one unit."""
        labels = {Comparison.ELASTICITY: "eY/eX", Comparison.SEMI_ELASTICITY: "eY/dX"}
        return "+1" if self.is_ratio else labels.get(self, "dY/dX")

    def format_pair(self, level: str, baseline: str) -> str:
        """Return the label of the comparison of `level` with `baseline`."""
        if self.averages_logs:
            return f"log({level} / {baseline})"
        return f"{level} {'/' if self.is_ratio else '-'} {baseline}"

    @np.errstate(all="ignore")
    def differentiate(self, means: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the comparisons on the working scale, and their derivatives in `means`.

        The last axis of `means` has one mean, or a baseline and the mean to compare with it.
        """
        values, slopes = means, np.ones(means.shape)
        if self is Comparison.RATIO:
            values, slopes = np.log(means), 1 / means
        elif self is Comparison.ODDS_RATIO:
            values, slopes = np.log(means) - np.log1p(-means), 1 / (means * (1 - means))
        signs = np.array([-1.0, 1.0][-means.shape[-1] :])
        return (values * signs).sum(axis=-1), slopes * signs

    def combine_means(self, means: FloatArray) -> FloatArray:
        """Reduce `means`, of shape (..., 1 or 2, 1 + parameters), to (..., 1 + parameters).

        Each mean, and each comparison on the working scale, is followed by its gradient.
        """
        if means.shape[-2] == 1 and not self.is_ratio:
            return means[..., 0, :]
        values, slopes = self.differentiate(means[..., 0])
        slopes = np.where(np.isfinite(slopes), slopes, 0)  # The comparison is then not finite.
        gradients = np.einsum("...c,...cp->...p", slopes, means[..., 1:])
        return np.concatenate([values[..., None], gradients], axis=-1)


def convert_to_ratios(columns: dict[str, FloatArray]) -> dict[str, FloatArray]:
    """Convert a table's `columns` from log ratios to ratios. Any test remains that of the log."""
    columns = exponentiate_columns(columns)
    with np.errstate(invalid="ignore"):
        return columns | {"std_error": columns["std_error"] * columns["estimate"]}
