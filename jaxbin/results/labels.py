"""Label the vectors and matrices of a result with its term names."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.data.formula.source_text import normalize_term_name

# Terms without spaces or operators, which formula normalisation leaves unchanged.
_CANONICAL_TERM = re.compile(r"[\w.:()\[\]]*")


class TermIndex(pd.Index):
    """An index that matches a normalised term, `I(x ** 2)`, by `I(x**2)` or `I(x^2)` too."""

    def __contains__(self, key: Any) -> bool:
        return bool(super().__contains__(self._normalize_key(key)))

    def get_loc(self, key: Any) -> Any:
        return super().get_loc(self._normalize_key(key))

    def get_indexer(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return super().get_indexer(list(map(self._normalize_key, target)), *args, **kwargs)

    def __reduce__(self) -> Any:
        """Pickle as a `pd.Index`, so that a saved frame loads without jaxbin."""
        return pd.Index(self.tolist(), dtype=object, name=self.name).__reduce__()

    def _normalize_key(self, key: Any) -> Any:
        if not isinstance(key, str) or super().__contains__(key):
            return key
        return normalize_term_name(key, [term for term in self.tolist() if isinstance(term, str)])


def label_vector(values: FloatArray, terms: tuple[str, ...], name: str) -> pd.Series:
    """Return a copy of `values` as a Series called `name`, indexed by `terms`."""
    return pd.Series(values.copy(), _get_term_index(terms), name=name, copy=False)


def label_matrix(values: FloatArray, terms: tuple[str, ...]) -> pd.DataFrame:
    """Return the square matrix `values` as a frame with `terms` on both axes."""
    return pd.DataFrame(values, _get_term_index(terms), _get_term_index(terms))


def label_measures(measures: dict[str, float], name: str) -> pd.Series:
    """Return `measures` as a float Series called `name`, indexed by the keys."""
    index = _build_cached_index(tuple(measures)).rename(None)
    return pd.Series(np.array(list(measures.values()), float), index, name=name, copy=False)


def mask_tests(table: pd.DataFrame) -> pd.DataFrame:
    """Set `statistic` and `p_value` to NaN, for ridge estimates, which are biased towards zero."""
    return table.assign(statistic=np.nan, p_value=np.nan)


def make_read_only(values: NumericArray) -> NumericArray:
    """Return a read-only view of `values`, for arrays that are too large to copy on access."""
    view = values.view()
    view.flags.writeable = False
    return view


def _get_term_index(terms: tuple[str, ...]) -> pd.Index:
    return _build_cached_index(terms).view()  # A view, so that renaming it affects no other table.


@lru_cache(maxsize=64)
def _build_cached_index(terms: tuple[str, ...]) -> pd.Index:
    """Build the index of `terms`. It is cached because it costs as much as solving a small fit."""
    index = pd.Index(terms, dtype=object, name="term")
    if any("(" in term and not _CANONICAL_TERM.fullmatch(term) for term in terms):
        index.__class__ = TermIndex  # `pd.Index.__new__` selects the class by dtype alone.
    return index
