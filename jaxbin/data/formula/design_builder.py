"""Build a `Design` from a formula and a frame, and encode new rows in the same way.

One mask of complete rows applies to the outcome, the predictors and every per-row option.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from formulaic import ModelSpec

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.config import CONFIG
from jaxbin.data.bioassay import encode_controls
from jaxbin.data.design import ConstantColumn, Design, EncodedRows, require_finite
from jaxbin.data.formula.categorical_functions import UnseenLevelError
from jaxbin.data.formula.column_selection import (
    FormulaData,
    ResolvedFormula,
    compute_transform_weights,
    read_option,
    require_formula_string,
)
from jaxbin.data.formula.expression_values import take_rows
from jaxbin.data.formula.expressions import EvaluatedValues, Expression, TransformStates
from jaxbin.data.formula.materializer import ColumnStructure, Materializer
from jaxbin.data.formula.predictors import Predictors, evaluate_expressions, read_table, select_rows
from jaxbin.data.formula.term_extraction import extract_term_structure
from jaxbin.data.formula.transform_states import learn_weighted_states
from jaxbin.data.frames import Frame, FrameSnapshot, Table
from jaxbin.data.group_labels import split_cluster_dimensions
from jaxbin.data.options import select_row_options
from jaxbin.data.response import Response
from jaxbin.data.response_encoding import NamedVector, build_response, encode_like
from jaxbin.data.survey_options import read_survey
from jaxbin.data.validation import build_missing_offset_error, read_floats, validate_offset
from jaxbin.data.variables.term_structure import TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.sparse_columns import build_parts

_PLACEHOLDER = "the outcome"


def build_formula_design(
    formula: Any,
    data: Any,
    arguments: Mapping[str, Any],
    scope: Mapping[str, Any],
    reserved_columns: Sequence[str] = (),
    required_columns: Sequence[str] = (),
) -> Design:
    """Build the design of `formula` from `data` in memory.

    Args:
        formula: The model formula, which must be a string.
        data: Any data that `Frame` accepts.
        arguments: The caller's `DataOptions`.
        scope: The caller's variables and functions, which the formula may name.
        reserved_columns: Columns that a dot in the formula excludes.
        required_columns: Label columns that a dot excludes, and without which a row is incomplete.
    """
    require_formula_string(formula)
    frame = Frame(data)
    resolved = ResolvedFormula.from_formula(
        formula, frame, arguments, scope, reserved_columns, required_columns
    )
    return read_design(resolved, frame, arguments)


class Coding(NamedTuple):
    """The columns and the kind of outcome of one design, with which to build others like it."""

    spec: ModelSpec | None  # None learns the levels from the rows.
    fractional: bool

    @classmethod
    def from_design(cls, design: Design) -> Coding:
        return cls(cast("FormulaEncoder", design.encoder).spec, design.response.fractional)


def read_design(
    resolved: ResolvedFormula,
    frame: Frame,
    arguments: Mapping[str, Any],
    coding: Coding | None = None,
) -> Design:
    """Read all rows of `frame`, and return `build_design` of the `resolved` formula for them."""
    data = resolved.read_data(frame, arguments)
    data.require_complete_rows()
    # If every weight is 0, keep the rows, so that weight validation reports it.
    if not data.used_mask.any():
        data = data._replace(used_mask=data.complete_mask)
    snapshot = FrameSnapshot(frame.copy_shallow(), data.label_columns)
    return build_design(resolved, data, arguments, snapshot, coding=coding, frame=frame)


def build_design(
    resolved: ResolvedFormula,
    data: FormulaData,
    arguments: Mapping[str, Any],
    snapshot: FrameSnapshot,
    learned_states: TransformStates | None = None,
    coding: Coding | None = None,
    frame: Frame | None = None,
) -> Design:
    """Evaluate and encode a formula on the used rows of `data`.

    Args:
        resolved: The formula.
        data: Its columns, options and row masks.
        arguments: The caller's `DataOptions`.
        snapshot: The source of columns that are requested after the fit.
        learned_states: The transforms' states. By default they are learned from every row of
            `data`, incomplete rows included.
        coding: By default, it is learned from the used rows, which must then have both outcomes.
        frame: The source of the columns that any `SurveyOptions` in `arguments` name.
    """
    table, expressions = data.table, resolved.expressions
    states = {} if learned_states is None else learned_states
    evaluated = evaluate_expressions(expressions, table, states, data.evaluated)
    has_new_states = learned_states is None and any(states.values())
    weights = compute_transform_weights(data.row_options) if has_new_states else None
    if weights is not None and weights.any():
        states = learn_weighted_states(expressions, table, weights)
        evaluated = evaluate_expressions(expressions, table, states, data.evaluated)
    values = select_rows(evaluated, data.used_mask)
    predictors = resolved.predictors.bind_states(states, table)
    outcome, options = resolved.build_response_inputs(data, values)
    if coding is None:
        response = build_response(outcome, arguments.get("event"), options)
    else:
        response = encode_like(coding.fractional, outcome, arguments.get("event"), options)
    materializer = Materializer(values, len(outcome.values), table.text_columns)
    columns, spec = materializer.build_columns(
        predictors.terms if coding is None or coding.spec is None else coding.spec
    )
    if not columns:
        cause = f"The formula {resolved.formula!r} has no terms"
        raise InputError(f"{cause}, so there is nothing to fit.")

    encoder = FormulaEncoder(
        spec,
        materializer.column_structure,
        predictors,
        table.select_columns(predictors.columns),
        snapshot,
        {e.text: evaluated[e.text] for e in predictors.expressions if e.is_rowwise is not True},
        None if np.ndim(arguments.get("offset", 0)) else arguments.get("offset"),
        data.row_options["offset"].values if "offset" in data.row_options else None,
        resolved.response_expressions,
        _select_reusable_options(arguments),
        arguments.get("natural_response") is not None,
    )
    offset = sum_offsets(predictors, values, options.get("offset"), len(outcome.values))
    clusters, survey = read_survey(frame, arguments, data.clusters, response, data.used_mask)
    return replace(
        assemble_design(resolved.formula, columns, response, offset, encoder),
        complete_mask=None if data.complete_mask.all() else data.complete_mask,
        used_mask=None if data.used_mask.all() else data.used_mask,
        clusters=clusters,
        survey=survey,
    )


def build_predictor_design(
    formula: Any, frame: Frame, arguments: Mapping[str, Any], scope: Any, outcomes: Sequence[str]
) -> tuple[Design, dict[str, NamedVector]]:
    """Build the design of a `formula` with no left side, whose dot excludes the `outcomes`.

    Returns:
        The design, with an outcome of zeros, and the per-row options in the rows that it uses.
    """
    require_formula_string(formula)
    left, _, right = formula.rpartition("~")
    if left.strip():
        raise InputError(f"The formula {formula!r} has a left side. Write '~{right}' instead.")
    arguments = {name: value for name, value in arguments.items() if name != "event"}
    resolved = ResolvedFormula.from_formula(
        f"`{_PLACEHOLDER}` ~{right}", frame, arguments, scope, outcomes
    )
    external = resolved.external_columns | {_PLACEHOLDER: np.zeros(frame.count_rows())}
    resolved = replace(resolved, formula=f"~ {right.strip()}", external_columns=external)
    data = resolved.read_data(frame, arguments)
    data.require_complete_rows()
    snapshot = FrameSnapshot(frame.copy_shallow(), data.label_columns)
    design = build_design(resolved, data, arguments, snapshot, coding=Coding(None, False))
    return design, {name: v.take(data.used_mask) for name, v in data.row_options.items()}


def _select_reusable_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the per-row options other than `offset` that apply to new rows too."""
    options = {k: v for k, v in select_row_options(arguments).items() if np.isscalar(v)}
    options.pop("offset", None)
    options |= {k: v for k in ("strata", "subset") if isinstance(v := arguments.get(k), str)}
    clusters = split_cluster_dimensions(arguments.get("cluster"))
    return options | {"cluster": [name for name in clusters if isinstance(name, str)]}


def sum_offsets(
    predictors: Predictors, values: Mapping[str, Any], option: NamedVector | None, row_count: int
) -> FloatArray | None:
    """Return the total offset, shape (row_count,), or None if there is none.

    It is the sum of `option`, which is the option `offset`, and the formula's offset() terms.
    `values` holds the evaluated expressions by source text.
    """
    option_offset = None if option is None else validate_offset(*option)
    if predictors.offset is None:
        return option_offset
    text = predictors.offset.text
    name = text[len("I(") : -1]  # The parser wraps the sum of the offset() terms in I().
    term_values = read_floats(values[text], f"The offset {name!r}", row_count)
    term_offset = validate_offset(name, term_values)
    return term_offset if option_offset is None else term_offset + option_offset


def assemble_design(
    formula: str,
    columns: dict[str, NumericArray],
    response: Response,
    offset: FloatArray | None,
    encoder: FormulaEncoder,
) -> Design:
    """Return a `Design` with the encoded `columns`. Only a small design matrix is copied."""
    terms, has_intercept = tuple(columns), any(term == "1" for term in encoder.spec.formula)
    constant = ConstantColumn(terms.index("Intercept"), 1.0) if has_intercept else None
    x = build_design_matrix(columns)
    if encoder.has_controls:
        x, offset = encode_controls(x, offset)
    if is_small := len(x) * x.column_count <= CONFIG.max_copied_design_elements:
        x = DesignMatrix((x.read(slice(None)),))
    if encoder.table.float32_columns:
        x = replace(x, float32_mask=_find_float32_columns(encoder))
    return Design(x, terms, constant, response, offset, encoder, formula, is_immutable=is_small)


def _find_float32_columns(encoder: FormulaEncoder) -> Mask:
    """Return the mask of design columns that carry an independent float32 rounding error.

    A variable that enters several components, such as its powers, is excluded: those components
    are exact functions of the same rounded number.
    """
    structure, float32_variables = encoder.term_structure, encoder.table.float32_columns
    use_counts = Counter(v for f in structure.factors for v in f.variables for _ in f.components)
    rounded = {
        factor.components[0]
        for factor in structure.factors
        if not factor.is_step
        and any(name in float32_variables and use_counts[name] == 1 for name in factor.variables)
    }
    return np.array([not rounded.isdisjoint(product.components) for product in structure.columns])


@dataclass(frozen=True)
class FormulaEncoder:
    """The `Encoder` of a formula model. Its per-row fields cover all input rows, used or not.

    Attributes:
        spec: formulaic's fitted model spec.
        column_structure: The components whose products are the design's columns.
        predictors: The right-hand side, with its learned states.
        table: The data columns that `predictors` read.
        snapshot: The source of any other column of the caller's frame.
        stored_values: The values of the expressions that may depend on other rows, by source text.
        offset_source: The option `offset` if it is a column name or a scalar, and so also applies
            to new data.
        offset: The values of the option `offset`.
        outcome_expressions: The left-hand side. If empty, it is resolved from the formula's text.
        option_sources: The other per-row options that are column names or scalars.
        has_controls: Whether a row with a log dose of -inf is an assay's control.
    """

    spec: ModelSpec
    column_structure: ColumnStructure
    predictors: Predictors
    table: Table
    snapshot: FrameSnapshot
    stored_values: dict[str, EvaluatedValues] = field(default_factory=dict)
    offset_source: str | float | None = None
    offset: FloatArray | None = None
    outcome_expressions: tuple[Expression, ...] = ()
    option_sources: dict[str, Any] = field(default_factory=dict)
    has_controls: bool = False

    @property
    def labels(self) -> pd.Index:
        """The index of the input rows."""
        return self.table.labels

    @cached_property
    def term_structure(self) -> TermStructure:
        """How the design's columns depend on the variables."""
        schema = self.table.take_rows(np.arange(0))
        return extract_term_structure(self.spec, self.column_structure, schema, self.predictors)

    def get_variables(self, mask: Mask | None) -> Mapping[str, Any]:
        """Return each variable's array or `Categorical` in the rows of `mask`, or in all rows."""
        columns = {
            name: column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
            for name, column in self.table.columns.items()
        }
        return columns if mask is None else {name: values[mask] for name, values in columns.items()}

    def take_rows(self, rows: NumericArray) -> FormulaEncoder:
        """Return an encoder for the input rows at the integer indices `rows`."""
        stored_values = {
            text: EvaluatedValues(take_rows(values, rows, missing.size), missing[rows])
            for text, (values, missing) in self.stored_values.items()
        }
        return replace(
            self,
            table=self.table.take_rows(rows),
            stored_values=stored_values,
            offset=None if self.offset is None else self.offset[rows],
            snapshot=self.snapshot.take_rows(rows),
        )

    def get_column(self, name: str) -> pd.Series:
        """Return any column of the caller's frame as labels, with one for each input row."""
        return self.snapshot.read_labels(name, self.table)

    def encode(self, data: Any, offset: Any) -> EncodedRows:
        """Encode rows for prediction.

        Args:
            data: New rows, or None for all input rows of the fit.
            offset: A value for the option `offset`, or None to use that of the fit.

        Returns:
            The design matrix and total offset of the complete rows, with the mask of those rows.
        """
        predictors, table, cached = self.predictors, self.table, self.stored_values
        if data is not None:
            _ = self._is_rowwise  # Raises if a term depends on other rows.
            predictors.require_unchanged()
            source = self.offset_source if offset is None else offset
            (table, option), cached = self._read_new_rows(Frame(data), source), {}
        elif offset is not None:
            option = read_option("offset", offset, table, table.labels).values
        else:
            option = self.offset
        evaluated = evaluate_expressions(predictors.expressions, table, predictors.states, cached)
        complete = np.ones(len(table.labels), bool) if option is None else ~np.isnan(option)
        for result in evaluated.values():
            complete &= ~result.missing
        while row_count := int(np.count_nonzero(complete)):
            values = select_rows(evaluated, complete)
            try:
                materializer = Materializer(values, row_count, table.text_columns)
                columns, _ = materializer.build_columns(self.spec)
                break
            except UnseenLevelError as error:
                if data is not None:
                    raise
                # The level occurs only in rows that the fit excluded. Retry without those rows.
                complete[complete] = ~error.row_mask
        else:
            return EncodedRows(DesignMatrix((np.empty((0, 0)),)), None, complete, table.labels)
        x = build_design_matrix(columns)
        named_option = None if option is None else NamedVector("offset", option[complete])
        total_offset = sum_offsets(predictors, values, named_option, row_count)
        if self.has_controls:
            x, total_offset = encode_controls(x, total_offset)
        if data is not None:
            require_finite(x, tuple(columns), allow_missing=True)
        return EncodedRows(x, total_offset, complete, table.labels)

    @cached_property
    def _is_rowwise(self) -> bool:
        """True, or an error if a term depends on other rows. Cached, so that it is checked once."""
        for expression in self.predictors.expressions:
            expression.require_rowwise(self.table, self.predictors.states)
        return True

    def _read_new_rows(self, frame: Frame, offset: Any) -> tuple[Table, FloatArray | None]:
        """Return the predictors' columns in their fitted types, and the values of `offset`."""
        if offset is None and self.offset is not None:
            raise build_missing_offset_error()
        names = [*self.table.columns, *([offset] if isinstance(offset, str) else [])]
        expressions = self.predictors.expressions
        computed = {name for expression in expressions for name in expression.computed_columns}
        table = read_table(frame, expressions, names).match_types(self.table, computed)
        if offset is None:
            return table, None
        return table, read_option("offset", offset, table, frame.index).values


def build_design_matrix(columns: dict[str, NumericArray]) -> DesignMatrix:
    """Return the matrix, shape (row_count, len(columns)), of the dense or sparse `columns`."""
    return DesignMatrix(build_parts(columns.values()))
