"""Read and factorize the labels that assign rows to clusters, strata or subgroups."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray, Mask
from jaxbin.data.column_types import count_levels, normalize_labels, require_consistent_case
from jaxbin.data.design import Design
from jaxbin.data.frames import convert_to_labels
from jaxbin.data.validation import require_aligned
from jaxbin.errors import InputError


def read_labels(labels: Any, name: str, index: pd.Index | None, row_count: int) -> pd.Series:
    """Validate and normalize labels that the caller passed as values.

    Args:
        labels: An array-like of shape (row_count,), or a pandas frame with one column.
        name: The option's name, for error messages.
        index: The data's row index, with which pandas `labels` must be aligned, or None.
        row_count: The number of rows in the data.
    """
    require_aligned(labels, name, index)
    if isinstance(labels, pd.DataFrame) and labels.shape[1] == 1:
        labels = labels.iloc[:, 0]
    if np.shape(labels) != (row_count,):
        raise InputError(
            f"{name} has shape {np.shape(labels)}, but the data have {row_count:,} rows. Give one "
            "column's name or a label for each row; to use several columns, combine them first."
        )
    if isinstance(labels, list | tuple):
        # Without dtype=object, pandas converts integers to floats if any label is missing.
        has_missing = any(label is None or label != label for label in labels)
        return normalize_labels(pd.Series(labels, dtype=object if has_missing else None))
    if isinstance(labels, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return normalize_labels(pd.Series(labels))
    return convert_to_labels(labels)


def get_row_labels(design: Design, labels: Any, name: str) -> pd.Series:
    """Return the normalized label of each row that `design` uses, shape (len(design.x),).

    `labels` is a column name, or has one value for each input row or for each used row. `name` is
    the option's name, for error messages.
    """
    index, used_mask = design.encoder.labels, design.used_mask
    if isinstance(labels, str):
        values = design.encoder.get_column(labels)
    elif used_mask is not None and np.shape(labels) == (len(design.x),):
        return read_labels(labels, name, index[used_mask], len(design.x))
    else:
        values = read_labels(labels, name, index, len(index))
    return values if used_mask is None else values[used_mask].reset_index(drop=True)


def factorize_row_labels(design: Design, labels: Any, name: str) -> IndexArray:
    """Return the group code of each row that `design` uses, shape (len(design.x),).

    The arguments are those of `get_row_labels`. A missing label raises `InputError`.
    """
    description = f"{name}={labels!r}" if isinstance(labels, str) else name
    is_integer_array = type(labels) is np.ndarray and labels.dtype.kind in "biu"
    if is_integer_array and labels.shape == (len(design.x),):
        return factorize_nonmissing(labels, description)
    return factorize_nonmissing(get_row_labels(design, labels, name), description)


def factorize_labels(labels: Any, name: str) -> IndexArray:
    """Return a code from 0 for each of the normalized `labels`, or -1 for a missing label.

    Codes follow the order of first appearance. `name` describes the labels in error messages.
    """
    _require_consistent_case(labels, name)
    return pd.factorize(labels)[0]


def _require_consistent_case(labels: Any, name: str) -> None:
    """Raise if two strings that occur in `labels` differ only in case."""
    if isinstance(labels.dtype, pd.CategoricalDtype) and labels.array.categories.dtype.kind == "O":
        levels = labels.array.categories[count_levels(labels.array) > 0].tolist()
        column = labels.name if isinstance(labels.name, str) else "id"
        subject = f"Column {column!r}" if column == labels.name else name
        remedy = f"; or, if they are case-sensitive, use data.groupby({column!r}).ngroup() instead"
        require_consistent_case(levels, subject, remedy)


def factorize_nonmissing(labels: Any, name: str, mask: Mask | None = None) -> IndexArray:
    """Return the group codes, from 0, of the `labels` in `mask`, by default all.

    Unlike `factorize_labels`, this raises `InputError` if one of those labels is missing.
    """
    codes = factorize_labels(labels if mask is None or mask.all() else labels[mask], name)
    if codes.min() < 0:
        raise InputError(
            f"{name} is missing in {np.count_nonzero(codes < 0):,} of the rows used. "
            "Give every row a label, or drop those rows and fit again."
        )
    return codes


def split_cluster_dimensions(cluster: Any) -> list[Any]:
    """Split the option `cluster` into at most two dimensions, each a column name or row labels."""
    dimensions = [] if cluster is None else [cluster]
    if hasattr(cluster, "columns"):
        dimensions = [cluster[name] for name in getattr(cluster, "column_names", cluster.columns)]
    elif isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        dimensions = list(cluster.T) if cluster.shape[1] < 3 else dimensions
    elif isinstance(cluster, list | tuple) and len(cluster) < 4:
        is_nested = all(isinstance(item, str) or np.ndim(item) for item in cluster)
        dimensions = list(cluster) if is_nested else dimensions
    if (count := len(dimensions)) > 2:
        raise InputError(f"cluster has {count} columns. Give one, or two for two-way errors.")
    return dimensions


def replace_clusters(design: Design, cluster: Any) -> Design:
    """Return `design` with its clusters replaced by those of the option `cluster`.

    The design of a survey is retained.
    """
    dimensions = split_cluster_dimensions(cluster)
    if design.survey is not None:
        if dimensions:
            raise InputError("This fit's clusters belong to its survey design. Refit with others.")
        return design
    if design.stream is not None:  # The design has no rows itself, so its codes are empty.
        codes = (np.arange(0),) * len(dimensions)
        return replace(design, clusters=codes, stream=design.stream.replace_clusters(dimensions))
    clusters = tuple(factorize_row_labels(design, labels, "cluster") for labels in dimensions)
    return replace(design, clusters=clusters) if clusters or design.clusters else design


def parse_by_columns(by: Any) -> tuple[str, ...]:
    """Return the distinct column names in the option `by`, which is a name or a list of names."""
    names = (by,) if isinstance(by, str) else tuple(by) if isinstance(by, list | tuple) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            "by must be a column's name or a list of them. Add the groups to the data."
        )
    return tuple(dict.fromkeys(names))


def argsort_by_group(codes: IndexArray, group_count: int) -> IndexArray:
    """Return the indices that stably sort `codes`, whose values are in [0, group_count]."""
    # NumPy uses a linear-time radix sort for integers of at most 16 bits.
    return np.argsort(codes.astype(np.min_scalar_type(group_count)), stable=True)


def factorize_groups(
    columns: dict[str, pd.Series], keep_missing: bool = False
) -> tuple[IndexArray, pd.DataFrame]:
    """Group rows by their combination of labels in `columns`.

    Args:
        columns: Normalized labels by column name, each of shape (row_count,).
        keep_missing: Whether the rows with a missing label form a last group, whose key is
            missing. Otherwise their code is -1.

    Returns:
        Each row's group code, shape (row_count,), and the sorted keys, with one row per group.
    """
    for labels in columns.values():
        _require_consistent_case(labels, "A grouping")
    grouped = pd.DataFrame(columns).groupby(list(columns), observed=True)
    codes = grouped.ngroup().fillna(-1).to_numpy(np.intp)
    keys = grouped.size().index.to_frame(index=False)
    if keep_missing and codes.min() < 0:
        return codes % (len(keys) + 1), keys.reindex(range(len(keys) + 1))
    return codes, keys
