"""Implements the formula functions that return factors: `C`, `factor`, `relevel` and `cut`."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.transforms import C, stateful_transform
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxbin.array_types import Mask
from jaxbin.data.formula.expression_values import unwrap_values
from jaxbin.data.validation import format_value, format_values
from jaxbin.data.variables.classification import format_level
from jaxbin.errors import InputError


class UnseenLevelError(InputError):
    """The factor `name` has a level `value` for which the model has no coefficient.

    `row_mask`, of shape (row_count,), marks the rows that have any such level.
    """

    def __init__(self, message: str, name: str = "", value: Any = None, rows: Any = None) -> None:
        super().__init__(message)
        self.name, self.value = name, value
        self.row_mask: Mask = rows


def require_known_levels(name: str, values: Any, levels: list[Any]) -> None:
    """Raise `UnseenLevelError` if any of the `values` of the factor `name` is not in `levels`."""
    series, level_set = pd.Series(values), set(levels)
    is_subset = series.dtype == "category" and level_set >= set(series.array.categories.tolist())
    if is_subset and not series.hasnans:
        return
    if unseen := [value for value in series.unique() if value not in level_set]:
        raise UnseenLevelError(
            f"The factor {name!r} holds {format_value(unseen[0])}, which is not one of the model's "
            f"levels: {format_values(levels)}. Correct it or drop its rows.",
            name,
            unseen[0],
            series.isin(unseen).to_numpy(),
        )


def declare_factor(data: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call formulaic's `C`, but raise instead of warning for a value that is not in `levels`."""
    factor = C(unwrap_values(data), *arguments, **keywords)
    if keywords.get("levels") is None:
        return factor

    def encode_checked(values: Any, **options: Any) -> Any:
        name = str(getattr(data, "name", "C()"))
        require_known_levels(name, unwrap_values(values), list(keywords["levels"]))
        return factor.__formulaic_metadata__.encoder(values, **options)

    return FactorValues(factor, encoder=encode_checked)


@stateful_transform
def make_factor(
    x: Any, levels: Any = None, labels: Any = None, ordered: bool = False, _state: Any = None
) -> pd.Series:
    """Implement R's `factor`. A value of `x` that is not in `levels` becomes missing."""
    factor = pd.Series(unwrap_values(x)).astype("category")
    if levels is None and labels is None:
        return factor.cat.as_ordered() if ordered else factor
    observed = factor.cat.remove_unused_categories().cat.categories.tolist()
    if levels is None:
        levels = _state.setdefault("levels", observed)
    levels_by_label = {format_level(level).casefold(): level for level in observed}
    levels = [
        v if v in observed else levels_by_label.get(format_level(v).casefold(), v)
        for v in _as_list(levels)
    ]
    factor = factor.cat.set_categories(levels, ordered=bool(ordered))
    if labels is None:
        return factor
    if len(labels := _as_list(labels)) != len(levels):
        raise ValueError(f"it has {len(labels)} labels for the levels {format_values(levels)}")
    codes, distinct = pd.factorize(pd.Series(labels))
    return pd.Series(pd.Categorical.from_codes(np.r_[codes, -1][factor.cat.codes], distinct))


def set_reference_level(x: Any, ref: Any) -> Any:
    """Implement R's `relevel`: treatment-code `x` with `ref` as the baseline."""
    return C(unwrap_values(x), _ReferenceContrasts(ref))


class _ReferenceContrasts(TreatmentContrasts):
    """Treatment contrasts whose `base` is a level, its label or, as in R, a 1-based index."""

    INTERFACE_EXPLICIT_OVERRIDES = False

    def _find_base_index(self, levels: Sequence[Hashable]) -> int:
        names, base_label = list(map(format_level, levels)), format_level(self.base)
        by_value = names.index(base_label) if base_label in names else None
        is_position = isinstance(self.base, Real) and self.base in range(1, len(names) + 1)
        by_position = int(self.base) - 1 if is_position else None
        if len(candidates := {by_value, by_position} - {None}) == 1:
            return candidates.pop()  # type: ignore[return-value]
        if candidates:
            raise InputError(
                f"In relevel, ref={self.base!r} is both a level and, as R reads it, the position "
                f"of the level {names[by_position or 0]}. Name the level in quotes."
            )
        cause = f"In relevel, ref={self.base!r} is not a level"
        raise InputError(cause, f"Use {format_values(names)}.")

    def get_drop_field(self, levels: Sequence[Hashable], reduced_rank: bool = True) -> Hashable:
        return None if reduced_rank else levels[self._find_base_index(levels)]


@stateful_transform
def cut_like_r(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    _state: Any = None,
) -> Any:
    """Implement R's `cut`. `breaks` is a vector of bin edges, or a number of equal-width bins.

    A value outside explicit edges is missing. With a number of bins, the outer bins are unbounded.
    """
    x, is_bin_count = np.asarray(x, float), np.size(breaks) == 1
    if is_bin_count and not _state:
        if (bin_count := int(np.ravel(breaks)[0])) < 2:
            raise ValueError(f"breaks={bin_count} must be 2 or more intervals, or a vector")
        edges = np.linspace(np.nanmin(x), np.nanmax(x), bin_count + 1)
        edges[[0, -1]] += np.array([-1, 1]) * (edges[-1] - edges[0]) / 1000
        _state["breaks"] = edges
    elif not _state:
        _state["breaks"] = np.sort(np.asarray(breaks, float))
    edges = _state["breaks"]
    if labels is None:
        labels = _format_intervals(edges, bool(right), bool(include_lowest), dig_lab)
    codes = _find_bins(x, edges, bool(right), bool(include_lowest), is_unbounded=is_bin_count)
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1)
    if len(labels := _as_list(labels)) != len(edges) - 1:
        raise ValueError(f"it has {len(labels)} labels for {len(edges) - 1} intervals")
    return pd.Categorical.from_codes(codes, labels)


@stateful_transform
def cut_like_pandas(x: Any, bins: Any, *arguments: Any, _state: Any = None, **keywords: Any) -> Any:
    """Apply `pd.cut`, reusing the bin edges of the training rows for new data."""
    if np.ndim(bins):
        return pd.cut(x, _state.setdefault("bins", bins), *arguments, **keywords)
    right = bool(arguments[0] if arguments else keywords.get("right", True))
    return _apply_learned_bins(pd.cut, x, bins, arguments, keywords, right, _state)


@stateful_transform
def cut_at_quantiles(x: Any, q: Any, *arguments: Any, _state: Any = None, **keywords: Any) -> Any:
    """Apply `pd.qcut`, reusing the bin edges of the training rows for new data."""
    return _apply_learned_bins(pd.qcut, x, q, arguments, keywords, True, _state)


def _apply_learned_bins(
    cut: Any, x: Any, bins: Any, arguments: Any, keywords: Any, right: bool, state: dict[str, Any]
) -> Any:
    """Bin `x` by the edges in `state`. If it is empty, the pandas function `cut` computes them."""
    if not state:
        binned, edges = cut(x, bins, *arguments, **keywords, retbins=True)
        state.update(breaks=np.asarray(edges), dtype=binned.dtype)
    codes = _find_bins(np.asarray(x), state["breaks"], right, True, is_unbounded=True)
    if isinstance(state["dtype"], pd.CategoricalDtype):
        return pd.Categorical.from_codes(codes, dtype=state["dtype"])
    return codes


def _find_bins(x: Any, breaks: Any, right: bool, include_end: bool, is_unbounded: bool) -> Any:
    """Return the bin index of each value of `x`, or -1 if it is missing or outside `breaks`.

    Bins are closed on the right if `right`, and otherwise on the left. `include_end` also closes
    the outermost open endpoint. If `is_unbounded`, the first and last bins are unbounded.
    """
    if (np.diff(breaks) == 0).any():
        raise ValueError(f"the breaks {format_values(breaks)} are not distinct")
    codes = np.searchsorted(breaks[1:-1], x, "left" if right else "right")
    is_outside = pd.isna(x)
    if not is_unbounded:
        is_outside |= (x < breaks[0]) | (x > breaks[-1])
        is_outside |= (x == breaks[0 if right else -1]) & (not include_end)
    return np.where(is_outside, -1, codes)


def _format_intervals(breaks: Any, right: bool, include_end: bool, digits: int) -> list[str]:
    """Return R's interval labels, with more than `digits` digits if needed to be distinct."""
    for precision in range(digits, 18):
        texts = [f"{value:.{precision}g}".replace("inf", "Inf") for value in breaks]
        if len(set(texts)) == len(texts):
            break
    labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(texts)]
    if include_end:
        index = 0 if right else -1
        labels[index] = f"[{labels[index][1:-1]}]"
    return labels


def _as_list(values: Any) -> list[Any]:
    return [values] if np.isscalar(values) else list(values)
