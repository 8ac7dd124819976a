"""Read and validate the options that describe a complex survey."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.data.frames import Frame
from jaxbin.data.group_labels import factorize_labels, factorize_nonmissing, read_labels
from jaxbin.data.response import Response
from jaxbin.data.survey import ReplicateSurvey, StratifiedSurvey, Survey
from jaxbin.data.validation import (
    format_value,
    parse_choice,
    raise_if_invalid,
    read_floats,
    require_aligned,
)
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory

_REPLICATE_METHODS = ("jackknife", "brr", "bootstrap", "sdr")
_RANK_TOLERANCE = 1e-10  # For the eigenvalues of the weights' Gram matrix, relative to the largest.


class SurveyOptions(TypedDict, total=False):
    """The options for a complex survey, which `jb.fit` describes."""

    strata: Any
    fpc: Any
    subset: Any
    replicate_weights: Any
    replicate_scale: Any


def select_survey_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `SurveyOptions` in `arguments` that are not None."""
    return {k: arguments[k] for k in SurveyOptions.__annotations__ if arguments.get(k) is not None}


def list_survey_columns(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the columns that the `SurveyOptions` in `arguments` refer to."""
    names = [v for k in ("strata", "fpc", "subset") if isinstance(v := arguments.get(k), str)]
    weights = arguments.get("replicate_weights")
    return [*names, *(weights if weights is not None and _is_name_list(weights) else ())]


def read_subset(frame: Frame, subset: Any, row_count: int) -> Mask:
    """Return the mask of the option `subset`, in which a missing value is false."""
    if isinstance(subset, str) and subset not in frame.column_names:
        raise InputError(
            f"subset={subset!r} is not a column of the data. Name a boolean column, or pass a "
            "boolean for each row, as in subset=data['age'] >= 18."
        )
    values = _read_numbers(frame, subset, "subset", row_count)
    remedy = "Pass True or False for each row, and not row indices."
    raise_if_invalid("subset", values, (values != 0) & (values != 1) & ~np.isnan(values), remedy)
    return np.asarray(values == 1)


def read_survey(
    frame: Any,
    arguments: Mapping[str, Any],
    clusters: Sequence[pd.Series],
    response: Response,
    used_mask: Mask,
) -> tuple[tuple[IndexArray, ...], Survey | None]:
    """Return the cluster codes of the used rows in each dimension, and any survey design.

    Args:
        frame: The `Frame` of all rows, if there are `SurveyOptions`. Rows that are not used still
            count in the design.
        arguments: The caller's options.
        clusters: The labels of all rows, for each cluster dimension.
        response: The outcomes and weights of the used rows.
        used_mask: The rows that are fitted.
    """
    options = select_survey_options(arguments)
    if options.keys() & {"replicate_weights", "replicate_scale"}:
        if clusters or options.keys() & {"strata", "fpc"} or response.freq_weights is not None:
            raise InputError(
                "replicate_weights describe the whole design, so they cannot be combined with "
                "cluster, strata, fpc or freq_weights. Omit those."
            )
        return (np.arange(used_mask.sum()),), _read_replicates(frame, arguments, used_mask)
    is_weighted = response.sampling_weights is not None and response.freq_weights is None
    has_units = len(clusters) == 1 or (is_weighted and not clusters)
    if not (options.keys() & {"strata", "fpc"} or ("subset" in options and has_units)):
        return tuple(factorize_nonmissing(c, "cluster", used_mask) for c in clusters), None
    if len(clusters) > 1:
        raise InputError(
            "With strata or fpc, cluster is one column: the units of the first stage of sampling. "
            "Their variation includes that of later stages, so omit those."
        )
    if response.freq_weights is not None and not clusters:
        raise InputError(
            "With strata or fpc, each row is a sampled unit, which freq_weights contradict. Pass "
            "survey weights as sampling_weights, or name the sampled units with cluster."
        )
    codes, survey = _read_strata(frame, options, clusters, used_mask)
    return (codes,), survey


def _read_strata(
    frame: Frame, options: Mapping[str, Any], clusters: Sequence[pd.Series], used_mask: Mask
) -> tuple[IndexArray, StratifiedSurvey]:
    """Return the used rows' clusters, nested so that strata may reuse labels, and the design."""
    row_count, option = used_mask.size, options.get("strata", np.zeros(used_mask.size, np.int8))
    labels = (
        frame.read_labels(option)
        if isinstance(option, str)
        else read_labels(option, "strata", frame.index, row_count)
    )
    factorize_nonmissing(labels, "strata", used_mask)  # Raises if a used row has no label.
    strata = factorize_labels(labels, "strata")
    units = factorize_labels(clusters[0], "cluster") if clusters else np.arange(row_count)
    stride = int(strata.max()) + 1
    keys = units * stride + strata
    counts = np.bincount(pd.unique(keys[(strata >= 0) & (units >= 0)]) % stride)
    codes, used_keys = pd.factorize(keys[used_mask])
    stratum_by_cluster, used_strata = pd.factorize(used_keys % stride)
    counts, fractions = counts[used_strata], np.zeros(used_strata.size)
    if "fpc" in options:
        values = _read_numbers(frame, options["fpc"], "fpc", row_count)[used_mask]
        fractions = _compute_fractions(values, stratum_by_cluster[codes], counts)
    if (single := used_strata[(counts == 1) & (fractions < 1)]).size and "strata" in options:
        label = format_value(labels.iloc[np.argmax(strata == single[0])])
        others = f" (and {single.size - 1:,} more)" * (single.size > 1)
        raise InputError(
            f"Stratum {label}{others} has one cluster, so its variance cannot be estimated. If you "
            "filtered the data, pass all rows and use subset=. Otherwise merge it with a similar "
            "stratum or, if the cluster was selected with certainty, give it an fpc of 1."
        )
    return codes, StratifiedSurvey(stratum_by_cluster, counts, fractions)


def _compute_fractions(values: FloatArray, strata: IndexArray, counts: IndexArray) -> FloatArray:
    """Return each stratum's sampled fraction, from each row's population size or fraction."""
    remedy = "Give each stratum's number of clusters in the population, or its sampled fraction."
    raise_if_invalid("fpc", values, ~(values >= 0), remedy)
    by_stratum = np.empty(counts.size)
    by_stratum[strata] = values
    if (by_stratum[strata] != values).any():
        raise InputError(f"fpc varies within a stratum. {remedy}")
    if by_stratum.max() <= 1:
        return by_stratum
    if (by_stratum < counts).any():
        index = np.argmax(by_stratum < counts)
        raise InputError(
            f"fpc is {by_stratum[index]:g} in a stratum that has {counts[index]:,} sampled "
            f"clusters. {remedy} Use the same kind in all strata."
        )
    return counts / by_stratum


def _read_replicates(
    frame: Frame, arguments: Mapping[str, Any], used_mask: Mask
) -> ReplicateSurvey:
    option: Any = arguments.get("replicate_weights")
    row_count = used_mask.size
    if arguments.get("sampling_weights") is None:
        raise InputError("replicate_weights need the full sample's weights. Pass sampling_weights.")
    if hasattr(option, "columns"):
        require_aligned(option, "replicate_weights", frame.index)
        source = Frame(option)
        columns = source.read_columns(source.column_names).columns
    elif _is_name_list(option):
        columns = frame.read_columns(option).columns
    else:
        vectors = np.transpose(option) if np.ndim(option) == 2 else ()
        columns = {str(index): values for index, values in enumerate(vectors)}
    if len(columns) < 2:
        raise InputError(
            "replicate_weights must have two or more columns. Pass a list of column names, a frame "
            "or an array of shape (rows, replicates)."
        )
    require_memory(8.0 * len(columns) * row_count, "The replicate weights", "Use fewer rows.")
    weights = np.empty((len(columns), used_mask.sum()))
    for target, (key, column) in zip(weights, columns.items(), strict=True):
        name = f"Replicate weight {key!r}"
        target[:] = read_floats(column, name, row_count)[used_mask]
        remedy = "A weight must be finite and 0 or more."
        raise_if_invalid(name, target, ~((target >= 0) & (target < np.inf)), remedy)
    eigenvalues = np.linalg.eigvalsh(weights @ weights.T)
    df = max(int(np.sum(eigenvalues > _RANK_TOLERANCE * eigenvalues[-1])) - 1, 1)
    full = _read_numbers(frame, arguments["sampling_weights"], "sampling_weights", row_count)
    ratio = weights.sum(axis=1).mean() / full[used_mask].sum()
    if not 0.5 < ratio < 2:
        raise InputError(
            f"The replicate weights total {ratio:.3g} times the sampling weights. Pass complete "
            "weights on the same scale; if these are factors, multiply them by sampling_weights."
        )
    weights /= full[used_mask]
    scales, centers_on_estimate = _parse_scales(arguments.get("replicate_scale"), len(weights))
    return ReplicateSurvey(weights, scales, centers_on_estimate, float(df))


def _parse_scales(scale: Any, count: int) -> tuple[FloatArray, bool]:
    """Return the `scales` and `centers_on_estimate` of a `ReplicateSurvey`."""
    if isinstance(scale, str):
        method = parse_choice("replicate_scale", scale, _REPLICATE_METHODS)
        values = (count - 1) / count, 1 / count, 1 / (count - 1), 4 / count
        return np.full(count, values[_REPLICATE_METHODS.index(method)]), method == "sdr"
    if scale is None or np.shape(scale) not in ((), (count,)):
        raise InputError(
            "replicate_scale must say how the survey's replicate weights were made: 'jackknife', "
            "'brr', 'bootstrap', 'sdr', or the multiplier of the squared deviations, as one number "
            f"or one for each of the {count:,} replicates."
        )
    scales = read_floats(scale, "replicate_scale", count)
    is_invalid = ~((scales >= 0) & (scales < np.inf) & scales.any())
    raise_if_invalid("replicate_scale", scales, is_invalid, "Pass positive multipliers.")
    return scales, False


def _read_numbers(frame: Frame, option: Any, name: str, row_count: int) -> FloatArray:
    """Return a column of `frame`, a scalar or a vector as floats of shape (row_count,)."""
    if isinstance(option, str):
        return read_floats(frame.read_columns([option]).columns[option], name, row_count)
    require_aligned(option, name, frame.index)
    return read_floats(option, name, row_count)


def _is_name_list(option: Any) -> bool:
    is_vector = isinstance(option, list | tuple) or getattr(option, "ndim", 0) == 1
    return is_vector and all(isinstance(name, str) for name in option)
