"""Build the design of a model of grouped rows, and reject the options that it cannot have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray
from jaxbin.core.links import logit
from jaxbin.data.design import Design
from jaxbin.data.formula.design_builder import FormulaEncoder, build_formula_design
from jaxbin.data.group_labels import factorize_labels, get_row_labels
from jaxbin.data.groups import Grouping, GroupKind, GroupSpec
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.memory import require_memory
from jaxbin.execution.threads import map_parallel


def build_grouped_design(
    formula: Any,
    spec: GroupSpec | None,
    data: Any,
    arguments: Mapping[str, Any],
    scope: Mapping[str, Any],
    required_columns: Sequence[str] = (),
) -> Design:
    """Return `build_formula_design`, with the groups of any `spec` that `formula` has."""
    if spec is not None:
        formula, required_columns = spec.plain_formula, [*required_columns, *spec.columns]
    design = build_formula_design(formula, data, arguments, scope, (), required_columns)
    return attach_groups(design, spec)


def attach_groups(design: Design, spec: GroupSpec | None) -> Design:
    """Add any groups to the plain formula's `design`. Unless random, they replace the intercept."""
    if spec is None:
        return design
    _require_supported_data(design, spec)
    if spec.kind is not GroupKind.RANDOM and design.constant is not None:
        design = _remove_intercept(design)
    byte_count = 32.0 * len(design.x) * len(design.terms)
    require_memory(byte_count, f"The dense design of {spec.kind}", "Use fewer terms.")
    codes, levels = zip(
        *map_parallel(partial(_factorize_columns, design), spec.factors), strict=True
    )
    x = DesignMatrix((design.x.read(slice(None)),), float32_mask=design.x.find_float32_columns())
    grouping = Grouping(spec, codes, levels)
    return replace(design, x=x, formula=spec.formula, grouping=grouping, is_immutable=True)


def require_supported_options(spec: GroupSpec, options: Options) -> None:
    """Raise `InputError` if the model of `spec` cannot have these `options`."""
    link, variance, is_absorbed = options.link, options.variance, spec.kind is GroupKind.ABSORBED
    if spec.kind is GroupKind.CONDITIONAL and link.function is not logit:
        raise InputError(
            "Only the logit has a conditional likelihood. Omit link, or use 'y ~ x | id'."
        )
    if link.has_boundary and not is_absorbed:
        raise InputError(
            f"Under link {link.name!r}, a normal intercept gives probabilities outside [0, 1]. "
            "Use the logit, and effects(comparison='ratio') for a risk ratio."
        )
    if link.shapes and spec.bias_correction and link.natural_response is None:
        raise InputError(
            f"bias_correction does not correct the estimated shapes of link {link.name!r}. Fix "
            "them, as in jb.Link.stukel(0.2, -0.1), or omit it."
        )
    is_unsupported = {
        "firth": options.firth,
        "ridge": options.ridge,
        "natural_response": link.natural_response is not None,
        f"vcov={variance.vcov!r}": variance.vcov in ("HC2", "HC3", "CR2", "CR3"),
        f"information={variance.information!r}": variance.information
        in (("opg",) if is_absorbed else ("opg", "expected")),
        "dispersion": variance.dispersion != 1 and not is_absorbed,
    }
    for name in filter(is_unsupported.get, is_unsupported):
        raise InputError(
            f"There is no {name} with {spec.kind}. Omit it or, for a few large "
            "groups, add them to the terms with C()."
        )


def combine_labels(columns: Sequence[pd.Series]) -> pd.Index:
    """Return the labels of one column, or the tuples of several."""
    return pd.Index(columns[0]) if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)


def _factorize_columns(design: Design, names: tuple[str, ...]) -> tuple[IndexArray, pd.Index]:
    """Return each row's code, and the levels, of the factor that combines the columns `names`."""
    columns = [get_row_labels(design, name, name).rename(name) for name in names]
    codes, *others = (factorize_labels(column, "A group") for column in columns)
    for other in others:
        codes = pd.factorize(codes * (other.max() + 1) + other)[0]
    example_rows = np.empty(codes.max() + 1, np.intp)
    example_rows[codes] = np.arange(codes.size)
    return codes, combine_labels([column.iloc[example_rows] for column in columns])


def _remove_intercept(design: Design) -> Design:
    """Drop the intercept's column. The factors keep their contrasts."""
    assert design.constant is not None
    if len(design.terms) == 1:
        raise InputError(
            "The groups replace the intercept, which is the only term. Add a predictor."
        )
    encoder = cast("FormulaEncoder", design.encoder)
    spec = encoder.spec.subset([term for term in encoder.spec.formula if term != "1"])
    design = design.select_columns(np.arange(len(design.terms)) != design.constant.column)
    return replace(design, encoder=replace(encoder, spec=spec))


def _require_supported_data(design: Design, spec: GroupSpec) -> None:
    response = design.response
    if design.survey is not None:
        raise InputError(
            f"There is no survey design with {spec.kind}. Use cluster=, and filter the data "
            "instead of using subset."
        )
    needs_likelihood = spec.kind is not GroupKind.ABSORBED or spec.bias_correction
    if needs_likelihood and (response.fractional or response.sampling_weights is not None):
        cause = "a fractional outcome" if response.fractional else "sampling_weights"
        raise InputError(
            f"With {cause} the binomial likelihood does not describe the data, and "
            f"{'bias_correction' if spec.bias_correction else spec.kind} needs it. Use absorbed "
            "effects without a correction, or cluster=."
        )
    is_conditional = spec.kind is GroupKind.CONDITIONAL
    if is_conditional and response.freq_weights is not None and (response.freq_weights % 1).any():
        raise InputError("Conditional logit counts a group's events. Use whole freq_weights.")
