"""Build a study's scenarios, which simulate data from a true model or the caller's generator."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.batch.array_batch import build_batch_data
from jaxbin.batch.definition import Batch
from jaxbin.batch.study.datasets import PILOT_REPLICATES, PILOT_ROWS, Datasets
from jaxbin.batch.study.grid import GridPoint, bind_factors, format_point, parse_grid
from jaxbin.config import CONFIG
from jaxbin.core.links import Link
from jaxbin.core.protocols import bind_static
from jaxbin.core.sampling import DataGenerator, OutcomeSampler
from jaxbin.core.tracing import TracedFunction
from jaxbin.core.windowed_keys import MAX_WINDOWED_ELEMENTS, WINDOW_LENGTH
from jaxbin.data.arrays import DesignColumns, is_frame
from jaxbin.data.design import ConstantColumn, require_column_limit, require_finite
from jaxbin.data.frames import Frame
from jaxbin.data.options import parse_count, parse_method
from jaxbin.errors import InputError, Interrupted
from jaxbin.execution.batch_data import BatchData, SamplingDesign
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.memory import require_memory
from jaxbin.execution.placement import Devices, Placement
from jaxbin.execution.random_draws import (
    call_sampler,
    compute_sampler_fingerprint,
    draw_replicates,
    draw_rows,
    trace_sampler,
)
from jaxbin.execution.scheduler import WorkItem, run_work_items
from jaxbin.execution.user_functions import (
    UserCovariateSampler,
    UserDataGenerator,
    require_pure_sampler,
)

# The intercept's term and the columns that `simulate` adds, which no covariate may be named.
_RESERVED_NAMES = {"Intercept", "y", "probability", "latent", "utility_0", "utility_1"}


@dataclass(frozen=True)
class Scenario:
    """One sample size and one vector of true coefficients."""

    coef_index: int  # The index of `coef` among the caller's coefficient vectors.
    coef: FloatArray
    row_count: int
    sampler: Callable[..., Any]  # Maps (key, coef, fixed_x) to one replicate's arrays, by name.
    fixed_x: FloatArray | None  # The covariates that all replicates share, shape (rows, slopes).
    covariate_names: tuple[str, ...] | None
    seed: int
    point: GridPoint  # The design factors other than the sample size.

    @property
    def keys(self) -> dict[str, Any]:
        """The table columns that identify the scenario."""
        return {"scenario": self.coef_index, "n": self.row_count} | self.point.labels

    @property
    def default_arguments(self) -> dict[str, Any]:
        """The formula and per-row options that fit a replicate's frame as its arrays are fitted."""
        columns, frame = self._columns, self.draw_frame(0)
        names = columns.terms[columns.x.intercept :]
        terms = [str(int(columns.x.intercept)), *(f"`{name}`" for name in names)]
        options = {name: name for name in frame.columns if name not in ("y", *names)}
        return {"formula": f"y ~ {' + '.join(terms)}"} | options

    def evaluate_truth(self, function: Callable[..., Any]) -> Any:
        return bind_factors(function, self.point.arguments)(self.coef.copy())

    def describe_design(self) -> dict[str, Any]:
        """Return this scenario's part of `Cell.describe_design`."""
        fixed_x, labels = self.fixed_x, self.point.labels
        digest = None if fixed_x is None else hashlib.sha256(fixed_x.astype("<f8").tobytes())
        return {
            "seed": self.seed,
            "n": self.row_count,
            "coef": self.coef.tolist(),
            "covariates": digest and f"fixed, with SHA-256 {digest.hexdigest()[:16]}",
        } | ({"grid point": format_point(labels)} if labels else {})

    def compute_fingerprint(self) -> str:
        return compute_sampler_fingerprint(self.sampler, self.coef, self.fixed_x)

    def build_batch(self, reps: int) -> Batch:
        """Return a batch of `reps` replicates, whose data are drawn on demand."""
        columns = self._columns
        return Batch.from_shape(columns.terms, columns.constant, (reps, self.row_count), self.take)

    def take(self, replicates: IndexArray, placement: Placement | None) -> BatchData:
        """Draw and validate the data of the `replicates` with these indices."""
        values = self._draw_arrays(self.sampler, replicates, placement)
        unusable_mask = values.pop("unusable", np.zeros(len(replicates), bool))
        member_x = values.pop("X", None)
        try:
            return build_batch_data(self._columns.x, member_x, values, unusable_mask)[0]
        except InputError as error:
            raise InputError(
                f"generate gave data that cannot be fitted. {error.cause}",
                "Return y from 0 to 1, or as counts with a third result such as {'trials': 10}.",
            ) from error

    @cached_property
    def sampling_design(self) -> SamplingDesign:
        """The weights and clusters of replicate 0. All replicates have the same kinds of them."""
        if isinstance(self.sampler, UserDataGenerator):
            return self.take(np.arange(1), None).sampling_design
        return SamplingDesign()

    def draw_frame(
        self, replicate: int, details: bool = False, placement: Placement | None = None
    ) -> pd.DataFrame:
        """Return the covariates, outcome `y` and per-row options of one `replicate`.

        With `details`, the frame includes the probabilities and any latent variables or utilities.
        """
        sampler = replace(self.sampler, details=True) if details else self.sampler  # type: ignore[type-var]
        arrays = self._draw_arrays(sampler, np.array([replicate]), placement)
        if details and np.any(arrays.get("unusable", False)):
            raise InputError(
                "The model gives some rows a probability that is NaN or above 1. Check the "
                "covariates, and the range of the link."
            )
        return self._build_frame(arrays)

    def draw_datasets(self, replicates: IndexArray) -> Datasets:
        """Return the frames of `replicates`. An unusable one has a missing outcome."""
        arrays = self._draw_arrays(self.sampler, replicates)
        if np.any(unusable_mask := arrays.get("unusable", False)):
            arrays["y"] = np.where(np.reshape(unusable_mask, (-1, 1)), np.nan, arrays["y"])
        return Datasets(replicates, None, self._build_frame(arrays))

    def draw_pilot(self, reps: int) -> Datasets:
        """Return the first few of `reps` replicates."""
        count = min(reps, PILOT_REPLICATES, PILOT_ROWS // self.row_count + 1)
        return self.draw_datasets(np.arange(count))

    def _build_frame(self, arrays: dict[str, NumericArray]) -> pd.DataFrame:
        """Return the rows of the replicates in `arrays`, a result of `_draw_arrays`."""
        shape, names = arrays["y"].shape, self._columns.terms[self._columns.x.intercept :]
        x: Any = arrays.get("X", self.fixed_x)
        x = np.broadcast_to(x, (*shape, len(names)))
        values = {k: v.ravel() for k, v in arrays.items() if k not in ("X", "unusable")}
        y = values.pop("y")
        y = y.astype(np.int64) if np.isfinite(y).all() and (y % 1 == 0).all() else y
        columns = {name: x[..., j].astype(float).ravel() for j, name in enumerate(names)}
        return pd.DataFrame(columns | {"y": y} | values)

    def _draw_arrays(
        self,
        sampler: Callable[..., Any],
        replicates: IndexArray,
        placement: Placement | None = None,
    ) -> dict[str, NumericArray]:
        """Return the outputs of `sampler` by name, each with a first axis of `replicates`."""
        row_size, args = self.coef.size if self.fixed_x is None else 1, (self.coef, self.fixed_x)
        element_count = self.row_count * row_size
        if _has_user_function(sampler):
            trace = self._trace if sampler is self.sampler else _trace_rows(sampler, *args)
            arrays = draw_replicates(
                call_sampler, self.seed, replicates, placement, element_count, trace, *args
            )
        elif placement is None and self.fixed_x is None and self._allows_windows:
            window_sampler = replace(sampler, row_count=WINDOW_LENGTH, stores_x=True)  # type: ignore[type-var]
            arrays = draw_rows(
                window_sampler, self.seed, replicates, (self.row_count, row_size), *args
            )
        else:
            sampler = bind_static(_draw_row_major, sampler)
            arrays = draw_replicates(
                sampler, self.seed, replicates, placement, element_count, *args
            )
        return _convert_columns(arrays)

    @property
    def _allows_windows(self) -> bool:
        """A window's padding rows must not make a replicate unusable, as a custom link could."""
        is_builtin = self.sampler.outcome_sampler.link.is_builtin  # type: ignore[attr-defined]
        return is_builtin and self.row_count * (self.coef.size + 1) < MAX_WINDOWED_ELEMENTS

    @cached_property
    def _trace(self) -> TracedFunction:
        return _trace_rows(self.sampler, self.coef, self.fixed_x)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_trace"}

    @cached_property
    def _columns(self) -> DesignColumns:
        """The design's columns. An intercept is added unless a generator's X includes one."""
        if isinstance(self.sampler, UserDataGenerator):
            probe_count = min(max(10_000 // self.row_count, 2), 32)
            member_x = self._draw_arrays(self.sampler, np.arange(probe_count))["X"]
            if member_x.shape[2] != self.coef.size - 1:
                return DesignColumns.from_matrix(member_x[0], True, member_x)
        names = self.covariate_names or tuple(f"x{j}" for j in range(self.coef.size - 1))
        placeholder = np.broadcast_to(0.0, (self.row_count, len(names)))
        x = DesignMatrix((placeholder if self.fixed_x is None else self.fixed_x,), True)
        return DesignColumns(x, ("Intercept", *names), ConstantColumn(0, 1.0), None, None)


def build_scenarios(
    coef: Any,
    n: Any,
    link: Link,
    covariates: Any,
    generate: Any,
    method: Any,
    seed: int,
    grid: Any = None,
) -> list[Scenario]:
    """Return a scenario for each vector in `coef`, size in `n` and point of `grid`, in that order.

    The arguments are those of `jb.study`. All except `link` and `seed` are validated here.
    """
    outcomes, names = OutcomeSampler(link, parse_method(method, link)), None
    if isinstance(coef, Mapping | pd.Series) and "Intercept" in coef:
        names = tuple(name for name in dict(coef) if name != "Intercept")
        coef = [coef[name] for name in ("Intercept", *names)]
    coefs = _parse_coefficients(coef)
    slope_count, fixed_x = coefs.shape[1] - 1, None
    has_default_model = covariates is None and method == "probability"
    if generate is not None and not (callable(generate) and has_default_model):
        raise InputError(
            "generate must be a function generate(key, n, coef) -> (X, y). It draws all of the "
            "data, so leave out covariates and method."
        )
    if covariates is not None and not callable(covariates):
        fixed_x, names = _read_fixed_covariates(covariates, slope_count, names)
    if reserved := _RESERVED_NAMES & set(names or ()):
        raise InputError(f"A covariate is named {reserved.pop()!r}, which is taken. Rename it.")
    sizes, points = _parse_design(n, grid, fixed_x, generate is not None or callable(covariates))
    required_bytes = 32.0 * CONFIG.thread_count * max(sizes) * (slope_count + 2)
    require_memory(required_bytes, f"Samples of {max(sizes):,} rows", "Use a smaller n.")

    def build_sampler(size: int, point: GridPoint) -> Callable[..., Any]:
        if generate is not None:
            return UserDataGenerator(partial(generate, **point.arguments), size)
        if not callable(covariates):
            return DataGenerator(outcomes, size, None)
        draw_x = UserCovariateSampler(partial(covariates, **point.arguments), slope_count)
        return DataGenerator(outcomes, size, draw_x)

    samplers = list(map(build_sampler, sizes, points, strict=True))
    if _has_user_function(smallest := samplers[sizes.index(min(sizes))]):
        sampler = bind_static(_draw_row_major, smallest)
        require_pure_sampler(sampler, min(sizes) * coefs.shape[1], coefs[0], None)
    return [
        Scenario(coef_index, true_coef, size, sampler, fixed_x, names, seed, point)
        for coef_index, true_coef in enumerate(coefs)
        for size, sampler, point in zip(sizes, samplers, points, strict=True)
    ]


def _parse_design(
    n: Any, grid: Any, fixed_x: FloatArray | None, has_function: bool
) -> tuple[list[int], list[GridPoint]]:
    """Return each grid point's sample size, and its other factors, which need a JAX function."""
    if np.ndim(n):
        if not len(n):
            raise InputError(f"n={n!r} must be a number or a list of them.")
        n = dict.fromkeys(parse_count("n", size) for size in n).keys()
    points, default_size = parse_grid(grid, n), None if fixed_x is None else len(fixed_x)
    if "n" not in points[0].labels and default_size is None:
        raise InputError("The sample size is missing. Pass n=, a number or a list of them.")
    sizes = [parse_count("n", point.arguments.pop("n", default_size)) for point in points]
    for point in points:
        point.labels.pop("n", None)
    if fixed_x is not None and set(sizes) != {len(fixed_x)}:
        size = next(size for size in sizes if size != len(fixed_x))
        raise InputError(f"n={size} must be the {len(fixed_x):,} rows of the covariates.")
    if (name := next(iter(points[0].labels), None)) and not has_function:
        raise InputError(
            f"grid has the factor {name!r}, but no function receives it. Pass generate_data, or a "
            "function as generate or covariates."
        )
    if "scenario" in points[0].labels:
        raise InputError("A factor of grid is named 'scenario', the index into coef. Rename it.")
    return sizes, points


def compile_samplers(scenarios: list[Scenario], progress: bool | None) -> None:
    """Draw a replicate from each sampler, so that a user's function compiles in parallel."""
    by_sampler = {id(s.sampler): s for s in scenarios if _has_user_function(s.sampler)}
    items = [WorkItem(partial(s.take, np.arange(1), None), 1) for s in by_sampler.values()]
    try:
        run_work_items(items, list, progress and None, Devices(), "grid points")
    except Interrupted:
        raise Interrupted("Stopped before any fit had finished.") from None


def _draw_row_major(sampler: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Call `sampler` inside a program, and convert any `columns` that it returns."""
    return _convert_columns(sampler(*args))


def _convert_columns(arrays: dict[str, Any]) -> dict[str, Any]:
    """Replace any `columns`, of shape (..., slopes, rows), with their transpose `X`."""
    if "columns" in arrays:
        arrays["X"] = arrays.pop("columns").mT
    return arrays


def _trace_rows(sampler: Callable[..., Any], *args: Any) -> TracedFunction:
    return trace_sampler(bind_static(_draw_row_major, sampler), *args)


def _has_user_function(sampler: Callable[..., Any]) -> bool:
    return not isinstance(sampler, DataGenerator) or sampler.covariate_sampler is not None


def _parse_coefficients(coef: Any) -> FloatArray:
    """Return `coef` as a finite array of shape (vector_count, 1 + slope_count)."""
    remedy = "Give finite numbers, the intercept first, or a list of such lists of one length."
    try:
        coefs = np.array(coef, float, ndmin=2)
    except (TypeError, ValueError) as error:
        raise InputError(f"coef={coef!r} cannot be read", remedy) from error
    if coefs.ndim > 2 or not coefs.size or not np.isfinite(coefs).all():
        raise InputError(f"coef={coef!r} cannot be used", remedy)
    require_column_limit(coefs.shape[1], "coef")
    return coefs


def _read_fixed_covariates(
    covariates: Any, slope_count: int, slope_names: tuple[str, ...] | None
) -> tuple[FloatArray, tuple[str, ...]]:
    """Return `covariates` as an array of shape (row_count, slope_count), and its column names.

    If `covariates` is a frame, any `slope_names` select and order its columns.
    """
    if slope_names and is_frame(covariates):
        covariates = pd.DataFrame(Frame(covariates).read_columns(slope_names).columns)
    columns = DesignColumns.from_matrix(covariates, intercept=False)
    require_finite(columns.x, columns.terms)
    if columns.constant is not None:
        cause = f"The covariate {columns.terms[columns.constant.column]!r} is constant"
        raise InputError(cause, "Leave it out; coef has an intercept.")
    if columns.x.column_count != slope_count:
        raise InputError(
            f"The covariates have {columns.x.column_count} columns, but after its intercept "
            f"coef has {slope_count}. Give one column for each slope."
        )
    return columns.x.read(slice(None)), slope_names or columns.terms
