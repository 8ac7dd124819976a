"""Parse and validate the options of a fit."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any, Literal, NamedTuple, TypedDict, get_args

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link, resolve_link
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import FirthPenalty, Penalty, RidgePenalty
from jaxbin.core.sampling import UTILITY_ERRORS, Method
from jaxbin.data.bioassay import apply_natural_response
from jaxbin.data.covariance_options import CovarianceOptions, Dispersion, Information, Vcov
from jaxbin.data.design import ConstantColumn
from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.groups import GroupOptions
from jaxbin.data.survey_options import SurveyOptions
from jaxbin.data.validation import format_values, parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.link_evaluation import tabulate_link
from jaxbin.execution.placement import Devices
from jaxbin.execution.row_data import RowData
from jaxbin.execution.user_functions import PER_ROW_OPTIONS
from jaxbin.families import get_family

MAX_ITER = 200
_MIN_LBFGS_COLUMNS = 1500
_MAX_ITER_LIMIT = 1_000_000
_MAX_REPLICATES = 2**32  # A replicate's index is folded into its random key as 32 bits.
_OPTION_SUGGESTIONS = {  # The equivalents of other libraries' option names.
    "weights": "sampling_weights (for a survey), freq_weights (for repeated rows) or trials",
    "sample_weight": "freq_weights or sampling_weights",
    "cov_type": "vcov or cluster",
    "family": "link (or, for quasibinomial, dispersion='pearson')",
}

Firth = bool | Literal["fallback"]
Solver = Literal["auto", "newton", "lbfgs"]


class CountOptions(TypedDict, total=False):
    """The options for each row's counts and offset. With a formula, they may name columns."""

    event: Any
    trials: Any
    failures: Any
    offset: Any
    freq_weights: Any


class DataOptions(CountOptions, total=False):
    """`CountOptions`, and the options that describe the sampling design."""

    sampling_weights: Any
    cluster: Any


class FitOptions(DataOptions, total=False):
    """The options of every function that fits by maximum likelihood. `jb.fit` describes them."""

    link: str | Link
    natural_response: float | Literal["estimate"] | None
    information: Information | None
    vcov: Vcov | None
    dispersion: Dispersion
    df: float | None
    firth: Firth
    ridge: float
    solver: Solver
    start: Any
    max_iter: int
    devices: Any


class GroupedFitOptions(FitOptions, GroupOptions, total=False):
    """The options of `jb.fit_by`."""


class SurveyFitOptions(GroupedFitOptions, SurveyOptions, total=False):
    """The options of `jb.fit`."""


class SurveyDataOptions(DataOptions, SurveyOptions, total=False):
    """The options that describe the data of one frame."""


class Options(NamedTuple):
    """The validated options of a fit, except for those that are part of its design."""

    link: Link
    firth: Firth = False
    ridge: float = 0.0
    variance: CovarianceOptions = CovarianceOptions()
    max_iter: int = MAX_ITER
    start: FloatArray | None = None  # The coefficients, then the shapes.
    fixed: FloatArray | None = None  # In the order of `start`, with NaN for the free parameters.
    solver: Solver = "auto"
    devices: Devices = Devices()
    searches_maxima: bool = True  # Whether a fit under Firth's penalty tries further starts.

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], X: Any = None) -> Options:
        """Parse the `FitOptions` in `arguments`, except for `start`, which needs `replace_start`.

        Without a `devices` argument, the fit runs on the devices that hold `X`.
        """
        firth = parse_firth(arguments.get("firth", False))
        ridge = _parse_ridge(arguments.get("ridge", 0.0))
        if firth and ridge:
            raise InputError(
                "Both firth and ridge were given. Either keeps estimates finite; pass only one."
            )
        variance = CovarianceOptions.from_arguments(
            **{key: arguments[key] for key in CovarianceOptions._fields if key in arguments}
        )
        link = parse_link(arguments.get("link", "logit"))
        link = apply_natural_response(link, arguments.get("natural_response"))
        solver = parse_choice("solver", arguments.get("solver", "auto"), get_args(Solver))
        devices = Devices.from_option(arguments.get("devices"), X)
        max_iter = _parse_max_iter(arguments.get("max_iter", MAX_ITER))
        return cls(link, firth, ridge, variance, max_iter, solver=solver, devices=devices)

    def replace_start(self, start: Any, terms: tuple[str, ...]) -> Options:
        """Return the options with the caller's `start`, whose shapes also replace the link's."""
        if duplicates := set(self.link.shape_names).intersection(terms):
            raise InputError(f"The term {duplicates.pop()!r} has the name of a shape. Rename it.")
        if start is None:
            return self
        values = _parse_start(start, terms, self.link)
        return self._replace(link=self.link.replace_shapes(values[len(terms) :]), start=values)

    def select_columns(self, column_mask: Mask) -> Options:
        """Return the options for a design with only the columns in `column_mask`."""
        parameter_mask = np.r_[column_mask, np.ones(len(self.link.shapes), bool)]
        start, fixed = (None if v is None else v[parameter_mask] for v in (self.start, self.fixed))
        return self._replace(start=start, fixed=fixed)

    def build_objective(self, column_count: int, constant: ConstantColumn | None) -> Objective:
        """Return the penalized likelihood. A ridge omits the intercept and the link's shapes."""
        family = get_family(self.link)
        if not self.ridge:
            return Objective(family, FirthPenalty() if self.firth is True else Penalty())
        strengths = np.r_[np.full(column_count, self.ridge), np.zeros(len(self.link.shapes))]
        if constant is not None:
            strengths[constant.column] = 0
        return Objective(family, RidgePenalty(strengths))

    @property
    def is_penalized(self) -> bool:
        return self.firth is True or self.ridge > 0

    def choose_lbfgs_steps(self, row_data: RowData) -> int:
        """Return the limit on L-BFGS steps, which leaves Newton's method half of `max_iter`."""
        if self.solver != "auto":
            return self.max_iter // 2 * (self.solver == "lbfgs")
        # L-BFGS is faster where the Hessian is expensive and a subsample cannot approximate it. If
        # it converges slowly, Newton's method takes over after about the cost of one Hessian.
        column_count = row_data.column_count
        needs_all_rows = row_data.is_sparse or row_data.row_count < 60 * column_count
        is_faster = column_count >= _MIN_LBFGS_COLUMNS and needs_all_rows and self.firth is not True
        return min(column_count // 50, self.max_iter // 2) * is_faster

    def get_fixed_mask(self, column_count: int) -> Mask:
        """Return a mask of the fixed parameters: `column_count` coefficients, then the shapes."""
        size = column_count + len(self.link.shapes)
        return np.zeros(size, bool) if self.fixed is None else ~np.isnan(self.fixed)


def require_known_options(
    arguments: Mapping[str, Any], valid_names: Collection[str], subject: str = "This call"
) -> None:
    """Raise `InputError`, with a suggestion, if a key of `arguments` is not in `valid_names`."""
    for name in arguments:
        if name in SurveyOptions.__annotations__ and name not in valid_names:
            raise InputError(
                f"{subject} has no option {name!r}. Only jb.fit, jb.fit_lpm and jb.fit_risk_ratio "
                "take a survey's design. To select rows here, filter the data."
            )
        if name not in valid_names:
            names = sorted(valid_names)
            match = _OPTION_SUGGESTIONS.get(name) or "".join(get_close_matches(name, names, 1))
            hint = f"Did you mean {match}?" if match else f"It takes {', '.join(names)}."
            raise InputError(f"{subject} has no option {name!r}. {hint}")


def select_row_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numeric per-row options in `arguments` that are not None, by name."""
    return {name: arguments[name] for name in PER_ROW_OPTIONS if arguments.get(name) is not None}


def _parse_ridge(ridge: Any) -> float:
    if isinstance(ridge, bool) or not (isinstance(ridge, Real) and 0 <= float(ridge) < np.inf):
        raise InputError(
            f"ridge={ridge!r} must be a number, 0 or more. scikit-learn's C is 1/ridge."
        )
    return float(ridge)


def parse_ridge_path(ridge: Any, firth: bool) -> list[float]:
    """Return the distinct penalties in `ridge`, a number or a sequence, for a fit with `firth`."""
    strengths = list(dict.fromkeys(map(_parse_ridge, ridge if np.ndim(ridge) else [ridge])))
    if not strengths:
        raise InputError("ridge is empty. Give a number, or a list of them.")
    if firth and any(strengths):
        raise InputError("This fit has Firth's penalty, which excludes ridge. Refit without firth.")
    return strengths


def parse_link(link: Any) -> Link:
    """Return the `Link` for a name or a `Link`. Tabulating a caller's `Link` validates it."""
    if isinstance(link, Link):
        tabulate_link(link)
    return resolve_link(link)


def parse_firth(firth: Any) -> Firth:
    """Return the option `firth` as a bool or "fallback"."""
    if isinstance(firth, str) and firth.strip().lower() == "fallback":
        return "fallback"
    if isinstance(firth, int | np.bool_) and firth in (0, 1):
        return bool(firth)
    raise InputError(f"firth={firth!r} is not known. Use True, False or, in a batch, 'fallback'.")


def parse_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return the option `name` as an integer of at least `minimum`. It accepts floats like 1e4."""
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and minimum <= value < np.inf and value == int(value)):
        raise InputError(f"{name}={value!r} must be a whole number, {minimum} or more.")
    return int(value)


def parse_reps(reps: Any) -> int:
    """Return the option `reps` as a positive number of replicates."""
    if (replicate_count := parse_count("reps", reps)) > _MAX_REPLICATES:
        raise InputError(
            f"reps={replicate_count:,} is above the limit of {_MAX_REPLICATES:,}, and the results "
            "would not fit in memory. Use fewer, in several runs with different seeds."
        )
    return replicate_count


def parse_replicate(replicate: Any, reps: int) -> int:
    """Return the argument `replicate` as an index in `range(reps)`."""
    if (index := parse_count("replicate", replicate, minimum=0)) >= reps:
        raise InputError(f"replicate={index} was not run. Choose one from 0 to {reps - 1}.")
    return index


def parse_method(method: Any, link: Link) -> Method:
    """Return the option `method`, a method of simulating outcomes that `link` must support."""
    parsed: Method = parse_choice("method", method, get_args(Method))
    if parsed == "utility" and link.function not in UTILITY_ERRORS:
        raise InputError(
            f"Link {link.name!r} has no random-utility form here; logit, probit and cauchit do. "
            "Use method='latent', which gives outcomes with the same distribution."
        )
    return parsed


def _parse_max_iter(max_iter: Any) -> int:
    if not isinstance(max_iter, int | float | np.number) or not 1 <= max_iter <= _MAX_ITER_LIMIT:
        raise InputError(f"max_iter={max_iter!r} must be a number from 1 to {_MAX_ITER_LIMIT:,}.")
    return int(max_iter)


def _parse_start(start: Any, terms: tuple[str, ...], link: Link) -> FloatArray:
    """Return starting coefficients, then shapes. Those that a mapping omits keep their defaults."""
    names = terms + link.shape_names
    if isinstance(start, Mapping) or (
        isinstance(start, pd.Series) and not pd.api.types.is_integer_dtype(start.index)
    ):
        defaults = dict.fromkeys(terms, 0.0) | dict(zip(link.shape_names, link.shapes, strict=True))
        start = {normalize_term_name(name, names): value for name, value in start.items()}
        if unknown := [name for name in start if name not in defaults]:
            raise InputError(
                f"start names {unknown[0]!r}, but the terms are {format_values(names)}."
            )
        start = list((defaults | start).values())
    try:
        values = np.array(start, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"start must hold numbers: {error}.") from error
    if values.shape != (len(names),):
        raise InputError(
            f"start has shape {values.shape}. Give one value for each of the {len(names)} terms: "
            f"{format_values(names)}."
        )
    if not np.isfinite(values).all():
        index = np.argmin(np.isfinite(values))
        raise InputError(
            f"start is {values[index]} for {names[index]!r}. Give a finite value, such as 0."
        )
    return values
