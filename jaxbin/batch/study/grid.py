"""Parse the design factors of a study into grid points."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.batch.study.performance import SUMMARY_COLUMNS
from jaxbin.data.validation import format_value
from jaxbin.errors import InputError

_MAX_GRID_POINTS = 100_000
_REPLICATE_COLUMNS = ("replicate", "estimate", "std_error", "status", "lr_truth", "lr_zero")
_RESERVED_NAMES = frozenset({"fit", *SUMMARY_COLUMNS, *_REPLICATE_COLUMNS})


class GridPoint(NamedTuple):
    """One value of each design factor, by the factor's name."""

    arguments: dict[str, Any]  # What a generator receives.
    labels: dict[str, Any]  # Hashable values, which the tables show.


def parse_grid(grid: Any, n: Any = None) -> list[GridPoint]:
    """Return the points of `grid`, with the last factor varying fastest.

    Args:
        grid: None, a mapping from each factor to its values, which are crossed, or a frame or list
            of mappings with one entry for each point.
        n: Sample sizes, which are crossed with `grid` as the first factor.
    """
    if isinstance(grid, pd.DataFrame):
        grid = grid.to_dict("records")
    if grid is None or isinstance(grid, Mapping):
        axes = [_parse_factor(name, values) for name, values in (grid or {}).items()]
    else:
        axes = [_parse_points(grid)]
    if n is not None:
        if any("n" in axis[0].labels for axis in axes):
            raise InputError("n is both an argument and a factor of grid. Omit one of them.")
        axes.insert(0, _parse_factor("n", n))
    if (point_count := math.prod(map(len, axes))) > _MAX_GRID_POINTS:
        cause = f"grid has {point_count:,} points, and the limit is {_MAX_GRID_POINTS:,}"
        raise InputError(cause, "Use fewer factors or values.")
    return [
        GridPoint({**p.arguments for p in parts}, {**p.labels for p in parts})
        for parts in product(*axes)
    ]


def bind_factors(function: Callable[..., Any], factors: Mapping[str, Any]) -> Callable[..., Any]:
    """Return `function` with those of `factors` that it has parameters for, or all for `**`."""
    if not factors:
        return function
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return partial(function, **{k: v for k, v in factors.items() if takes_all or k in parameters})


def format_point(labels: Mapping[str, Any]) -> str:
    """Format a grid point's `labels` as in "n=50, rho=0.3"."""
    return ", ".join(f"{name}={format_value(value)}" for name, value in labels.items())


def to_label(value: Any) -> Any:
    """Return a scalar as a Python value, a vector as a tuple, and any other `value` unchanged."""
    if isinstance(value, np.ndarray | np.generic | pd.Series):
        value = value.tolist()
    return tuple(map(to_label, value)) if isinstance(value, list | tuple) else value


def _parse_factor(name: Any, values: Any) -> list[GridPoint]:
    """Return a point for each of `values`: a sequence, a mapping from labels, or one value."""
    if isinstance(values, Mapping):
        points = [GridPoint({name: v}, {name: to_label(label)}) for label, v in values.items()]
    else:
        is_sequence = np.iterable(values) and not isinstance(values, str)
        points = [
            GridPoint({name: value}, {name: _build_label(name, index, value)})
            for index, value in enumerate(values if is_sequence else [values])
        ]
    return _validate_points(points, f"The grid's factor {name!r}")


def _parse_points(rows: Any) -> list[GridPoint]:
    is_list = isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)
    if not (is_list and all(row.keys() == rows[0].keys() for row in rows)):
        raise InputError(
            "grid must map each factor to its values, as in {'n': [50, 100], 'rho': [0, 0.5]}, or "
            "list its points as a frame, or as dicts that all have the same keys."
        )
    points = [
        GridPoint(dict(row), {name: _build_label(name, index, row[name]) for name in rows[0]})
        for index, row in enumerate(rows)
    ]
    return _validate_points(points, "grid")


def _validate_points(points: list[GridPoint], subject: str) -> list[GridPoint]:
    if not points:
        raise InputError(f"{subject} is empty. Give it at least one value.")
    for name in points[0].labels:
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            cause = f"A factor of grid is named {name!r}"
            raise InputError(cause, "Give it a string name that the study's tables do not use.")
    seen = set[tuple[Any, ...]]()
    for point in points:
        if (key := tuple(point.labels.values())) in seen:
            raise InputError(f"{subject} repeats {format_point(point.labels)}. List it once.")
        seen.add(key)
    return points


def _build_label(name: str, index: int, value: Any) -> Any:
    """Return the label of `value`, which is at `index` among those of the factor `name`."""

    def is_plain(label: Any) -> bool:
        if isinstance(label, tuple):
            return all(map(is_plain, label))
        return label is None or isinstance(label, str | int | float)

    if is_plain(label := to_label(value)):
        return label
    own_name = str(getattr(value, "__name__", ""))
    return own_name if own_name.isidentifier() else f"{name}[{index}]"
