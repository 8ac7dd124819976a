"""Convert one column to its internal type: numbers, normalized text or exact labels."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.errors import InputError

MAX_EXACT_INTEGER = 2**53  # From this magnitude, float64 cannot distinguish adjacent integers.
_MAX_CACHED_LEVELS = 100
_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
# A number with an optional sign, brackets, digit separators, currency symbol or percent sign.
_FORMATTED_NUMBER = re.compile(
    r"[-+−(<>]?\s?[$€£¥]?\s?[-−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%$€£¥)]?"
    r"|\d[\d.,]*[.,]\d+-"  # A trailing minus sign. Without decimals, as in "65-", it is a range.
)
_ZERO_WIDTH_CHARACTERS = dict.fromkeys(map(ord, "\0\u00ad\u200b\u2060\ufeff"))
# Runs of any characters except superscripts, subscripts and fractions.
_NORMALIZABLE_TEXT = re.compile("[^ªº²³¹¼-¾⁰-ₜ⅐-⅟™]+")
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(64)])


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, without padding, repeated spaces or zero-width characters.

    Superscripts, subscripts and fractions are preserved, because NFKC would turn 10² into 102.
    """
    if not text.isascii() or "\0" in text:
        text = text.translate(_ZERO_WIDTH_CHARACTERS)
        text = _NORMALIZABLE_TEXT.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return " ".join(text.split())


def is_float32(dtype: Any) -> bool:
    """Return whether a NumPy, nullable or Arrow `dtype` is single precision."""
    return dtype.kind == "f" and getattr(dtype, "itemsize", 8) == 4


def widen_float32(values: NumericArray) -> FloatArray:
    """Convert float32 `values` to float64, restoring decimals of up to six significant digits.

    A direct cast turns 0.3 into 0.30000001, for which `x == 0.3` and `x <= 0.3` are both false.
    """
    widened = values.astype(float)
    with np.errstate(all="ignore"):
        decimals = 5 - np.nan_to_num(np.floor(np.log10(np.abs(values))), posinf=0, neginf=0)
        scale = _POWERS_OF_TEN[decimals.clip(min=0).astype(np.intp)]
        rounded = np.rint(widened * scale) / scale
        return np.where(rounded.astype(np.float32) == values, rounded, widened)


def convert_column(column: pd.Series) -> pd.Series:
    """Convert `column` to its internal type, with a default `RangeIndex`.

    Numbers and booleans get a NumPy dtype, with NaN for missing values. Strings become a
    `Categorical` of normalized text, in which blank strings are missing. Other dtypes are kept.
    """
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        values = _normalize_categories(column.array)
    elif isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        index = column.index
        is_default = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
        return column if is_default else column.reset_index(drop=True)
    elif dtype.kind == "f":
        values = column.to_numpy(np.float32 if is_float32(dtype) else float, na_value=np.nan)
    elif dtype.kind in "biu" and not column.hasnans:
        values = column.to_numpy({"b": bool, "i": np.int64, "u": np.uint64}[dtype.kind])
    elif dtype.kind in "biu" or pd.api.types.infer_dtype(column) in _NUMERIC_KINDS:
        values = column.to_numpy(float, na_value=np.nan)
    elif dtype.kind in "OSU":
        codes, levels = column.array.factorize()
        values = build_text_categorical(codes, levels, sort=True)
    else:
        return column.reset_index(drop=True)  # Dates, which a formula can convert to numbers.
    return pd.Series(values, name=column.name, copy=False)


def normalize_labels(column: pd.Series) -> pd.Series:
    """Convert `column` to the labels of a factor, clusters, groups or strata.

    Unlike `convert_column`, this never converts integer identifiers to floats, which could merge
    them. It raises `InputError` for float identifiers that are too large to be exact.
    """
    dtype, name = column.dtype, column.name
    if dtype.kind == "f":
        column = convert_column(column)
        _require_exact_identifiers(column)
        if column.dtype == np.float32:
            return pd.Series(widen_float32(column.to_numpy()), name=name, copy=False)
        return column
    if isinstance(dtype, pd.CategoricalDtype) or (dtype.kind in "biu" and not column.hasnans):
        return convert_column(column)
    if (inferred_kind := pd.api.types.infer_dtype(column)) in _NUMERIC_KINDS:
        codes, levels = column.array.factorize()
        return pd.Series(build_exact_numbers(codes, levels.tolist()), name=name, copy=False)
    is_text = inferred_kind.startswith(("string", "mixed"))
    return convert_column(column) if is_text else column.reset_index(drop=True)


def require_consistent_case(levels: Iterable[Any], subject: str, alternative: str) -> None:
    """Raise if two string `levels` differ only in case.

    `subject` begins the error message. `alternative` ends it, and says how to keep the levels
    distinct instead of merging them.
    """
    spellings: dict[str, str] = {}
    for level in levels:
        if isinstance(level, str) and spellings.setdefault(level.casefold(), level) != level:
            raise InputError(
                f"{subject} holds both {spellings[level.casefold()]!r} and {level!r}, which differ "
                f"only in case. Merge them, for example with .str.lower(){alternative}."
            )


def find_numeric_levels(levels: Iterable[Any]) -> NumericArray:
    """Return a mask of the `levels` that are numbers or formatted numbers, such as "$1,200"."""
    return np.array([bool(_FORMATTED_NUMBER.fullmatch(str(level))) for level in levels], bool)


def is_mostly_numeric(values: pd.Categorical) -> bool:
    """Return whether at least half of the rows, or of the levels, are formatted numbers.

    At most 1,000 evenly spaced levels are examined, among those that occur in `values`.
    """
    row_counts = count_levels(values)
    indices = np.flatnonzero(row_counts)
    indices = indices[:: indices.size // 1000 + 1]
    mask = find_numeric_levels(np.array(values.categories.tolist(), object)[indices])
    weights = row_counts[indices]
    return bool(mask.any() and max(mask.mean(), np.average(mask, weights=weights)) >= 0.5)


def count_levels(values: pd.Categorical) -> NumericArray:
    """Return the number of rows in each category of `values`, shape (category_count,)."""
    return np.bincount(values.codes + np.intp(1), minlength=len(values.categories) + 1)[1:]


def build_text_categorical(
    codes: NumericArray, levels: Any, sort: bool = False, ordered: bool = False
) -> pd.Categorical:
    """Return `levels[codes]` as a `Categorical` of normalized text.

    The code -1 and blank levels are missing. The categories are sorted if `sort` is true, and
    otherwise follow the order of `levels`.
    """
    text = levels.tolist() if hasattr(levels, "tolist") else levels
    if not all(type(level) is str for level in text):
        text = pd.Index(levels).astype(str).tolist()
    return _merge_levels(codes, list(map(normalize_text, text)), sort, ordered)


def build_exact_numbers(codes: NumericArray, levels: list[Any]) -> Any:
    """Return the numbers `levels[codes]` without rounding any integer. The code -1 is missing.

    The result is a nullable integer or boolean array if possible, otherwise a float64 array if
    that is exact, and otherwise (for integers beyond 64 bits, for example) a `Categorical`.
    """
    exact = [
        (int(level) if level == level.to_integral() else float(level))
        if isinstance(level, Decimal)
        else level
        for level in levels
    ]
    if (values := pd.Index(exact)).dtype.kind in "biu":
        return pd.array(values.to_numpy()).take(codes, allow_fill=True)
    if all(abs(level) < MAX_EXACT_INTEGER for level in exact):
        return np.array([*exact, np.nan], float)[codes]
    return _merge_levels(codes, exact, sort=True, ordered=False)


def _normalize_categories(values: pd.Categorical) -> pd.Categorical:
    """Widen float32 categories and normalize string categories, preserving their order."""
    categories = values.categories
    if categories.dtype == np.float32:
        return values.rename_categories(widen_float32(categories.to_numpy()))
    if categories.dtype.kind != "O" or isinstance(categories, pd.IntervalIndex):
        return values
    # Stata's value labels leave unlabelled values as numbers among the text.
    levels = [normalize_text(v) if isinstance(v, str) else v for v in categories.tolist()]
    return _merge_levels(values.codes, levels, sort=False, ordered=values.ordered)


def _merge_levels(
    codes: NumericArray, levels: list[Any], sort: bool, ordered: bool
) -> pd.Categorical:
    """Return `levels[codes]`, with equal levels as one category and empty strings as missing."""
    distinct = (level for level in dict.fromkeys(levels) if level != "")
    categories = tuple(sorted(distinct) if sort else distinct)
    code_by_level = {level: code for code, level in enumerate(categories)}
    code_dtype = np.min_scalar_type(-len(categories) - 1)
    new_codes = np.array([*(code_by_level.get(level, -1) for level in levels), -1], code_dtype)
    if not all(type(level) is str for level in categories):
        dtype = pd.CategoricalDtype(list(categories), ordered)
    elif len(categories) <= _MAX_CACHED_LEVELS:
        dtype = _build_text_dtype(categories, ordered)
    else:
        dtype = _build_text_dtype.__wrapped__(categories, ordered)
    return pd.Categorical.from_codes(new_codes[codes], dtype=dtype, validate=False)


@lru_cache(maxsize=256)
def _build_text_dtype(levels: tuple[str, ...], ordered: bool) -> pd.CategoricalDtype:
    """Build a dtype. It is cached because pandas' validation takes as long as a small fit."""
    return pd.CategoricalDtype(pd.Index(levels, dtype=str), ordered)


def _require_exact_identifiers(column: pd.Series) -> None:
    """Raise if a float `column` has a value too large for its dtype to hold every integer."""
    values = column.to_numpy()
    limit = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    if (is_inexact := np.isfinite(values) & (np.abs(values) > limit)).any():
        subject = "The labels hold" if column.name is None else f"Column {column.name!r} holds"
        raise InputError(
            f"{subject} {values[is_inexact.argmax()]:.0f} as {values.dtype}, which cannot "
            f"distinguish identifiers above {limit:,.0f}. Read them from the file as text or as "
            "integers, for example with dtype='Int64'."
        )
