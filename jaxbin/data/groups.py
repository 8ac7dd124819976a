"""The groups of a design's rows, and the kind of model that accounts for them."""

from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray

BiasCorrection = Literal["analytical", "jackknife"]


class GroupOptions(TypedDict, total=False):
    """The options of the models of grouped rows. `jb.fit` describes them."""

    groups: str | list[str] | None
    bias_correction: BiasCorrection | None
    quadrature_points: int | None


class GroupKind(StrEnum):
    """The treatment of the groups' intercepts. Each value names it in messages."""

    ABSORBED = "absorbed effects"
    CONDITIONAL = "conditional logit"
    RANDOM = "a random intercept"


class GroupSpec(NamedTuple):
    """The grouping that a formula and its options request."""

    kind: GroupKind
    formula: str  # As the caller wrote it.
    plain_formula: str  # Without the groups.
    factors: tuple[tuple[str, ...], ...]  # For each factor, the columns that it combines.
    bias_correction: BiasCorrection | None = None
    quadrature_points: int | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each factor."""
        return tuple(":".join(columns) for columns in self.factors)

    @property
    def columns(self) -> list[str]:
        """The distinct columns of all factors."""
        return list(dict.fromkeys(name for columns in self.factors for name in columns))


class Grouping(NamedTuple):
    """Each used row's level of each factor. Every level has a row."""

    spec: GroupSpec
    codes: tuple[IndexArray, ...]  # In order of first appearance.
    levels: tuple[pd.Index, ...]

    def take_rows(self, rows: Any) -> Grouping:
        """Return the grouping of the selected `rows`."""
        codes, kept = zip(*(pd.factorize(codes[rows]) for codes in self.codes), strict=True)
        return Grouping(self.spec, codes, tuple(map(pd.Index.take, self.levels, kept, strict=True)))

    def is_nested(self, factor: int, clusters: IndexArray) -> bool:
        """Return whether each level of the factor with this index lies within one cluster."""
        cluster_by_level = np.empty(len(self.levels[factor]), clusters.dtype)
        cluster_by_level[self.codes[factor]] = clusters
        return np.array_equal(cluster_by_level[self.codes[factor]], clusters)
