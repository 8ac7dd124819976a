"""Read the outcomes, weights and clusters of new rows, as a model's own were read."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray, Mask
from jaxbin.data.arrays import is_frame
from jaxbin.data.design import Design
from jaxbin.data.formula.column_selection import ResolvedFormula
from jaxbin.data.formula.design_builder import FormulaEncoder
from jaxbin.data.formula.expressions import Column, Expression, copy_states
from jaxbin.data.formula.predictors import evaluate_expressions, list_columns, select_rows
from jaxbin.data.frames import Frame
from jaxbin.data.group_labels import split_cluster_dimensions
from jaxbin.data.response import Response
from jaxbin.data.response_encoding import encode_like, is_fractional
from jaxbin.data.survey import Survey
from jaxbin.data.survey_options import read_survey
from jaxbin.data.validation import require_aligned
from jaxbin.errors import InputError


def read_new_outcomes(
    design: Design, newdata: Any, y: Any, options: Mapping[str, Any], predicted_mask: Mask
) -> tuple[Response, tuple[IndexArray, ...], Survey | None, Mask]:
    """Return the response, clusters and survey of the usable rows of `newdata`, and their mask.

    Args:
        design: The model's, whose outcome and per-row options are read from the same columns.
        newdata: A frame, or a matrix of predictors.
        y: None, or the outcome as a column name or a vector.
        options: `DataOptions` other than `offset`, which override the model's.
        predicted_mask: The rows that have a prediction, shape (rows,).

    Raises:
        InputError: The outcome is absent or invalid, or has one class in the usable rows.
    """
    row_count = predicted_mask.size
    frame = Frame(newdata if is_frame(newdata) else pd.DataFrame(index=range(row_count)))
    encoder = None if design.formula is None else cast("FormulaEncoder", design.encoder)
    expressions, external = _resolve_outcome(design, encoder, frame, y, is_frame(newdata))
    if external and np.shape(y)[:1] != (row_count,):
        raise InputError(f"y has shape {np.shape(y)}, but newdata has {row_count:,} rows.")
    arguments = _inherit_options(design, encoder, frame, options, len(expressions) == 2)
    resolved = ResolvedFormula.from_outcome(expressions, external, arguments)
    states = copy_states(encoder.predictors.states) if encoder else {}
    data = resolved.read_data(frame, arguments, states=states)
    data = data._replace(used_mask=data.used_mask & predicted_mask)
    if not data.used_mask.any():
        raise InputError(
            "No row of newdata has both an outcome and a prediction. Fill or omit the columns that "
            "are missing."
        )
    evaluated = evaluate_expressions(expressions, data.table, states, data.evaluated)
    outcome, vectors = resolved.build_response_inputs(data, select_rows(evaluated, data.used_mask))
    is_count = bool(vectors.keys() & {"trials", "failures"})
    label, fractional = design.response.event, design.response.fractional
    if not design.response.totals[1]:  # Published coefficients have only a placeholder outcome.
        label, fractional = None, not is_count and is_fractional(outcome.values)
    event = arguments.get("event", None if is_count else label and label.strip("'\""))
    response = encode_like(fractional, outcome, event, vectors)
    if 0 in response.totals:
        raise InputError(
            f"The outcome {outcome} of newdata has one class, with no "
            f"{'failures' if response.totals[0] else 'successes'} in the rows used. Validation "
            "needs both; check the column, any filter and event=."
        )
    clusters, survey = read_survey(frame, arguments, data.clusters, response, data.used_mask)
    return response, clusters, survey, data.used_mask


def _resolve_outcome(
    design: Design, encoder: FormulaEncoder | None, frame: Frame, y: Any, has_columns: bool
) -> tuple[tuple[Expression, ...], dict[str, Any]]:
    """Return the expressions of the outcome, and any vector that is not a column of `frame`."""
    if y is not None and not isinstance(y, str):
        require_aligned(y, "y", frame.index if has_columns else None)
        values = y if has_columns or not isinstance(y, pd.Series) else y.reset_index(drop=True)
        return (Expression("y", Column("y")),), {"y": values}
    expressions: tuple[Expression, ...] = (
        Expression(name := y or design.response.name, Column(name)),
    )
    if y is None and encoder is not None:
        expressions = encoder.outcome_expressions or expressions
        if not encoder.outcome_expressions and (
            left := str(design.formula).rpartition("~")[0].strip()
        ):
            expressions = ResolvedFormula.from_formula(
                f"{left} ~ 1", frame, {}, {}
            ).response_expressions
    for name in list_columns(expressions):
        if name not in frame.column_names:
            raise InputError(
                f"newdata has no outcome: it lacks the column {name!r}. Add it or pass the outcome "
                "as y=; for predictions alone, use predict."
            )
    return expressions, {}


def _inherit_options(
    design: Design,
    encoder: FormulaEncoder | None,
    frame: Frame,
    options: Mapping[str, Any],
    has_failures: bool,
) -> dict[str, Any]:
    """Return `options` with those of the model that are scalars or columns of `frame`."""

    def is_available(value: Any) -> bool:
        return value in frame.column_names if isinstance(value, str) else np.isscalar(value)

    inherited = dict(encoder.option_sources) if encoder else {}
    clusters = split_cluster_dimensions(inherited.pop("cluster", None))
    arguments = {name: value for name, value in inherited.items() if is_available(value)}
    arguments["cluster"] = list(filter(is_available, clusters))
    if has_failures or options.keys() & {"trials", "failures"}:
        arguments = {k: v for k, v in arguments.items() if k not in ("trials", "failures")}
    arguments |= options
    if design.response.is_grouped and not (
        has_failures or arguments.keys() & {"trials", "failures"}
    ):
        raise InputError(
            "The model's outcome counts successes, but newdata does not have its trials. Pass "
            "trials=, which is 1 for a 0/1 outcome."
        )
    return arguments
