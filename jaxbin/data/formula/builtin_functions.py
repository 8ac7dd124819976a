"""Defines the functions and constants that a formula may use without importing them.

The parameter names of the functions in the tables are public: formulas pass them as keywords.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, stateful_transform

from jaxbin.data.formula import categorical_functions
from jaxbin.data.formula.expression_values import as_logical, convert_to_float, is_categorical
from jaxbin.data.formula.expressions import MissingPolicy
from jaxbin.data.formula.operators import apply_arithmetic, call_method, select_values
from jaxbin.data.formula.splines import build_b_spline, build_natural_spline
from jaxbin.errors import InputError

PROPAGATE, SKIP, HANDLE, PROBE = MissingPolicy


class Function(NamedTuple):
    """A callable, with the `policy`, `is_rowwise` and `makes_factor` of its `expressions.Call`."""

    function: Callable[..., Any]
    policy: MissingPolicy = SKIP
    is_rowwise: bool | None = True
    makes_factor: bool = False

    @property
    def is_stateful(self) -> bool:
        return bool(getattr(self.function, "__is_stateful_transform__", False))


def combine_values(*values: Any) -> Any:
    """Concatenate `values` as R's `c` does, into an array or, if any is a string, a list."""
    flat = [*np.ravel(value).tolist() for value in values]
    return flat if any(isinstance(item, str) for item in flat) else np.array(flat)


def compute_log(x: Any, base: float | None = None) -> Any:
    """Return the logarithm of `x` to `base`, which defaults to e."""
    return np.log(convert_to_float(x)) / (1 if base is None else np.log(base))


def round_values(x: Any, digits: int = 0) -> Any:
    """Round as R does: to the nearer candidate in floating point, and to even at a tie."""
    x, scale = convert_to_float(x), 10.0 ** int(digits)
    floor, ceiling = np.floor(x * scale), np.ceil(x * scale)
    below, above = x - floor / scale, ceiling / scale - x
    return np.where((above < below) | ((above == below) & (floor % 2 == 1)), ceiling, floor) / scale


def reduce_rowwise(function: Any, nan_function: Any, /, *values: Any, na_rm: bool = False) -> Any:
    """Implement R's `pmin` or `pmax`. `nan_function` is the `function` variant that ignores NaN."""
    return reduce(nan_function if na_rm else function, map(convert_to_float, values))


def convert_to_numbers(x: Any) -> Any:
    """Implement R's `as.numeric`. A categorical `x` is ambiguous, and raises."""
    if is_categorical(x):
        subject = "The value to convert" if x.name is None else f"Column {x.name!r}"
        raise InputError(
            f"{subject} is text or a factor, which R may convert to the positions of its levels "
            "and Python to their values. Convert it in the data, with pd.to_numeric for the "
            "values or .cat.codes for the positions."
        )
    return convert_to_float(x)


def convert_to_integers(x: Any) -> Any:
    """Implement R's `as.integer`, which truncates toward zero."""
    return np.trunc(convert_to_numbers(x))


def shift_rows(x: pd.Series, offset: int = 1, *, n: int | None = None) -> Any:
    """Implement `lag`: shift `x` down by `offset` rows, or by `n` as in dplyr."""
    return call_method(("shift",), x, int(offset if n is None else n))


@stateful_transform
def summarize_column(
    x: Any, probs: Any = None, *, statistic: Any, na_rm: bool = True, _state: Any = None
) -> Any:
    """Return `statistic(x, probs)` of the non-missing training rows, cached for new data."""
    if not _state:
        _state["value"] = statistic(np.asarray(convert_to_float(x), float), probs)
    return _state["value"]


def _compute_mean(x: Any, trim: None) -> Any:
    if trim is not None:
        raise ValueError("mean takes no trim")
    return np.mean(x)


def _compute_median(x: Any, _: None) -> Any:
    return np.median(x)


def _compute_sd(x: Any, _: None) -> Any:
    return np.std(x, ddof=1)


def _compute_quantiles(x: Any, probs: Any) -> Any:
    """Return the quantiles as a list, since an array could be mistaken for per-row values."""
    return np.quantile(x, np.linspace(0, 1, 5) if probs is None else probs).tolist()


def _build_summary(statistic: Callable[..., Any]) -> Function:
    """Wrap `statistic` as a stateful transform."""
    function: Any = partial(summarize_column, statistic=statistic)
    function.__is_stateful_transform__ = True
    return Function(function, is_rowwise=None)


def _build_numeric(function: Callable[..., Any], *arguments: Any) -> Function:
    """Wrap an elementwise `function`, with leading `arguments`, to take float64 operands."""
    return Function(partial(apply_arithmetic, partial(function, *arguments)), PROPAGATE)


_TRANSFORM_NAMES = ("poly", "scale", "center", "standardize", "cr", "cs", "cc", "hashed")
_CONTRAST_NAMES = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_UFUNC_NAMES = ("sqrt", "log1p", "expm1", "abs", "floor", "sign", "sin", "cos", "tan")

# formulaic defines these names, and a function in the caller's scope cannot shadow them.
RESERVED_FUNCTIONS = {
    **{name: Function(TRANSFORMS[name]) for name in (*_TRANSFORM_NAMES, *_CONTRAST_NAMES)},
    **{name: _build_numeric(getattr(np, name)) for name in ("log10", "log2", "exp", "exp2")},
    "exp10": _build_numeric(np.power, 10.0),
    "log": Function(compute_log, PROPAGATE),
    "I": Function(TRANSFORMS["I"], PROPAGATE),
    "C": Function(categorical_functions.declare_factor, PROPAGATE, makes_factor=True),
    "bs": Function(build_b_spline),
    "lag": Function(shift_rows, HANDLE, is_rowwise=False),
}
# A function in the caller's scope shadows one of these.
R_FUNCTIONS = {
    **{name: _build_numeric(getattr(np, name)) for name in _UFUNC_NAMES},
    "ceiling": _build_numeric(np.ceil),
    "round": Function(round_values, PROPAGATE),
    "factor": Function(categorical_functions.make_factor, HANDLE, makes_factor=True),
    "as.factor": Function(categorical_functions.make_factor, HANDLE, makes_factor=True),
    "relevel": Function(categorical_functions.set_reference_level, PROPAGATE, makes_factor=True),
    "cut": Function(categorical_functions.cut_like_r, HANDLE),
    "ns": Function(build_natural_spline),
    "c": Function(combine_values, HANDLE, is_rowwise=None),
    "ifelse": Function(select_values, HANDLE),
    "is.na": Function(pd.isna, HANDLE),
    "pmin": Function(partial(reduce_rowwise, np.minimum, np.fmin), HANDLE),
    "pmax": Function(partial(reduce_rowwise, np.maximum, np.fmax), HANDLE),
    "as.numeric": Function(convert_to_numbers, PROPAGATE),
    "as.integer": Function(convert_to_integers, PROPAGATE),
    "as.logical": Function(as_logical, PROPAGATE),
    "mean": _build_summary(_compute_mean),
    "median": _build_summary(_compute_median),
    "sd": _build_summary(_compute_sd),
    "quantile": _build_summary(_compute_quantiles),
}
CONSTANTS = {
    "np": np,
    "pd": pd,
    "contr": TRANSFORMS["contr"],
    **{name: TRANSFORMS[name] for name in _CONTRAST_NAMES},
    **dict.fromkeys(("TRUE", "T"), True),
    **dict.fromkeys(("FALSE", "F"), False),
    "NA": np.nan,
    "NULL": None,
    "Inf": np.inf,
    "pi": np.pi,
}

# NumPy and pandas functions that need a replacement or a specific policy, matched by identity.
_LIBRARY_FUNCTIONS: list[tuple[Any, Function]] = [
    (np.where, R_FUNCTIONS["ifelse"]),
    (pd.cut, Function(categorical_functions.cut_like_pandas)),
    (pd.qcut, Function(categorical_functions.cut_at_quantiles)),
    *((f, Function(f, HANDLE)) for f in (pd.isna, pd.notna)),
    *(
        (f, Function(partial(apply_arithmetic, f), HANDLE))
        for f in (np.isnan, np.isfinite, np.nan_to_num, np.fmin, np.fmax)
    ),
]
_NUMERIC_PACKAGES = ("numpy", "pandas", "scipy", "formulaic", "math", "builtins")
_MISSING_AWARE_METHODS = {"isna", "isnull", "notna", "notnull", "fillna", "combine_first"}
_MISSING_AWARE_METHODS |= {"where", "mask", "replace"}
_WINDOW_METHODS = {"shift", "diff", "pct_change", "ffill", "bfill", "interpolate"}
_WINDOW_METHODS |= {"rolling", "expanding", "ewm", "groupby"}
_AGGREGATE_METHODS = {"mean", "median", "std", "var", "min", "max", "sum", "quantile", "mode"}


def describe_function(function: Callable[..., Any]) -> Function:
    """Return the evaluation rules for a `function` from a module or from the caller's scope."""
    for library_function, description in _LIBRARY_FUNCTIONS:
        if function is library_function:
            return description
    if isinstance(function, np.ufunc):
        is_logical = function.__name__.startswith(("logical", "bitwise", "invert"))
        return Function(function if is_logical else partial(apply_arithmetic, function))
    return Function(function, PROBE if is_user_function(function) else SKIP, is_rowwise=None)


def describe_method(path: tuple[str, ...], has_axis: bool) -> Function:
    """Return the evaluation rules for the column method at the attribute `path`.

    `has_axis` is whether the call passes `axis=`, with which an aggregate may be row-wise.
    """
    name, function = ".".join(path), partial(call_method, path)
    if name in _MISSING_AWARE_METHODS:
        return Function(function, HANDLE, is_rowwise=None)
    if name in _WINDOW_METHODS:
        return Function(function, HANDLE, is_rowwise=False)
    is_aggregate = name in _AGGREGATE_METHODS and not has_axis
    return Function(function, SKIP, is_rowwise=False if is_aggregate else None)


def is_user_function(value: Any) -> bool:
    """Return whether `value` is a non-library callable, which may read mutable user state."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    is_library = isinstance(value, np.ufunc) or package in _NUMERIC_PACKAGES
    return callable(value) and not is_library
