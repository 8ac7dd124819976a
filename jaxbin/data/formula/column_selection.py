"""Resolve the columns that a formula and its options need, and read them with one row mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.formula.expression_values import find_missing_rows, unwrap_values
from jaxbin.data.formula.expressions import (
    Column,
    EvaluatedValues,
    Expression,
    TransformStates,
    copy_states,
)
from jaxbin.data.formula.name_resolution import Resolver
from jaxbin.data.formula.parser import parse_right_side, split_formula
from jaxbin.data.formula.predictors import Predictors, list_columns, read_table
from jaxbin.data.frames import Frame, Table
from jaxbin.data.group_labels import read_labels, split_cluster_dimensions
from jaxbin.data.options import select_row_options
from jaxbin.data.response_encoding import NamedVector
from jaxbin.data.survey_options import list_survey_columns, read_subset
from jaxbin.data.validation import read_floats, read_vector, require_aligned
from jaxbin.errors import InputError


class FormulaData(NamedTuple):
    """The data that a formula and its options use. Every field covers all rows of the frame.

    Attributes:
        table: The columns that the expressions and the numeric options read.
        row_options: The numeric per-row options, such as `freq_weights`, by option name.
        label_columns: The columns that are read as group labels, by column name.
        clusters: The labels of each cluster dimension.
        complete_mask: The mask of rows with no missing expression, option or label.
        used_mask: The mask of complete rows in any subset, whose weights are not zero.
        evaluated: The reusable values that were computed for `complete_mask`, by source text.
    """

    table: Table
    row_options: dict[str, NamedVector]
    label_columns: dict[str, pd.Series]
    clusters: list[pd.Series]
    complete_mask: Mask
    used_mask: Mask
    evaluated: dict[str, EvaluatedValues]

    def require_complete_rows(self) -> None:
        """Raise if no row is complete, naming the column or term with the most missing values."""
        if self.complete_mask.any():
            return
        if not len(self.table.labels):
            raise InputError("The data have no rows, so there is nothing to fit.")
        columns = self.table.columns | self.label_columns
        counts = {f"column {name!r}": column.isna().sum() for name, column in columns.items()}
        counts |= {f"the term {text!r}": e.missing.sum() for text, e in self.evaluated.items()}
        name = max(counts, key=counts.__getitem__)
        raise InputError(
            f"Every row has a missing value; {name} has the most, {counts[name]:,}. Leave out or "
            "fill the columns that are missing."
        )


@dataclass(frozen=True)
class ResolvedFormula:
    """A parsed formula whose names are resolved against a frame and the caller's scope.

    Attributes:
        formula: The formula's source text.
        outcome: The left-hand side, or the first argument of cbind().
        failures: The second argument of cbind(), or None.
        predictors: The right-hand side.
        external_columns: The per-row vectors from the caller's scope that the formula names.
        option_columns: The columns that the per-row options name, and the required columns.
        label_columns: The columns to read as group labels: required and cluster columns.
    """

    formula: str
    outcome: Expression
    failures: Expression | None
    predictors: Predictors
    external_columns: dict[str, Any]
    option_columns: list[str]
    label_columns: list[str]

    @classmethod
    def from_formula(
        cls,
        formula: str,
        frame: Frame,
        arguments: Mapping[str, Any],
        scope: Mapping[str, Any],
        reserved_columns: Sequence[str] = (),
        required: Sequence[str] = (),
    ) -> ResolvedFormula:
        """Parse and resolve `formula`. See `build_formula_design` for the arguments."""
        row_options = select_row_options(arguments)
        option_columns, label_columns = _list_option_columns(arguments, required)
        resolver = Resolver(frame.column_names, scope, cache(frame.count_rows))

        def resolve_factor(factor: Factor) -> Expression:
            if factor.eval_method is Factor.EvalMethod.LOOKUP:
                is_column = factor.expr in frame.column_names
                if not is_column and hasattr(scope.get(factor.expr), "shape"):
                    _require_column(frame, factor.expr)
                return Expression(factor.expr, Column(factor.expr))
            return resolver.resolve_expression(factor.expr)

        parts = split_formula(formula)
        outcome, failures = resolve_factor(parts.outcome), None
        if parts.failures is not None:
            failures = resolve_factor(parts.failures)
            if row_options.keys() & {"trials", "failures"}:
                raise InputError("cbind() gives the failures. Leave out trials= and failures=.")
        dot_columns: tuple[str, ...] = ()
        if "." in formula:
            response_columns = list_columns(filter(None, [outcome, failures]))
            excluded = {*option_columns, *reserved_columns, *label_columns, *response_columns}
            excluded.update(list_survey_columns(arguments))
            unused = (name for name in frame.column_names if name not in excluded)
            dot_columns = tuple(name for name in unused if isinstance(name, str))
        terms, factors, offset = parse_right_side(formula, dot_columns)
        resolved = {factor.expr: resolve_factor(factor) for factor in factors}
        predictors = Predictors(terms, resolved, offset and resolve_factor(offset))
        for name, values in (external := resolver.external_columns).items():
            require_aligned(values, f"{name!r} in the formula", frame.index)
        return cls(formula, outcome, failures, predictors, external, option_columns, label_columns)

    @classmethod
    def from_outcome(
        cls,
        expressions: Sequence[Expression],
        external: dict[str, Any],
        arguments: Mapping[str, Any],
    ) -> ResolvedFormula:
        """Return a formula with these `response_expressions` and no predictors."""
        outcome, failures, *_ = *expressions, None
        columns = _list_option_columns(arguments, ())
        return cls("", outcome, failures, Predictors((), {}, None), external, *columns)

    @cached_property
    def response_expressions(self) -> tuple[Expression, ...]:
        """The expressions of the left-hand side."""
        return self.outcome, *([] if self.failures is None else [self.failures])

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        """The expressions of both sides."""
        return *self.response_expressions, *self.predictors.expressions

    @cached_property
    def columns(self) -> list[str]:
        """The distinct columns to read from the frame."""
        names = [*list_columns(self.expressions), *self.option_columns, *self.label_columns]
        return [name for name in dict.fromkeys(names) if name not in self.external_columns]

    def read_table(self, frame: Frame) -> Table:
        """Read the columns of `frame` that the expressions and the numeric options use."""
        names = [*list_columns(self.expressions), *self.option_columns]
        return read_table(
            frame, self.expressions, (n for n in names if n not in self.external_columns)
        )

    def read_data(
        self,
        frame: Frame,
        arguments: Mapping[str, Any],
        rows: slice = slice(None),
        states: TransformStates | None = None,
        evaluate_first: Callable[..., dict[str, EvaluatedValues]] | None = None,
    ) -> FormulaData:
        """Read `columns` and the per-row options, and find the complete rows.

        Args:
            frame: The data, or one block of them.
            arguments: The caller's `DataOptions`, with per-row values for the rows of `frame`.
            rows: The range of `frame` within the full data, which slices `external_columns`.
            states: Transform states that were learned from the full data, if any.
            evaluate_first: Maps the table and its `compute_transform_weights` to the values of
                some expressions, by source text. Those are then not evaluated again.
        """
        eager, index = frame.collect_columns(self.columns), frame.index
        external, expressions = self.external_columns, self.expressions
        table = self.read_table(eager)
        if external:
            vectors = Frame({name: _copy_vector(values)[rows] for name, values in external.items()})
            table = table.join_columns(read_table(vectors, expressions, external))
        row_count = len(table.labels)
        options = {
            name: read_option(name, v, table, index)
            for name, v in select_row_options(arguments).items()
        }
        label_columns = {name: eager.read_labels(name) for name in self.label_columns}
        clusters = [
            label_columns[c] if isinstance(c, str) else read_labels(c, "cluster", index, row_count)
            for c in split_cluster_dimensions(arguments.get("cluster"))
        ]
        known = evaluate_first(table, compute_transform_weights(options)) if evaluate_first else {}
        missing, evaluated = _find_missing_rows(expressions, table, states or {}, known)
        row_inputs = [*clusters, *label_columns.values(), *(o.values for o in options.values())]
        used = complete = ~(missing | find_missing_rows(row_inputs, row_count))
        # Exclude rows of weight 0 before encoding, so that they contribute no factor level.
        for name in options.keys() & {"freq_weights", "sampling_weights"}:
            used = used & (options[name].values != 0)
        if (subset := arguments.get("subset")) is not None:
            used = used & read_subset(frame, subset, row_count)
            if complete.any() and not used.any():
                raise InputError("subset selects no complete row with a weight. Check its values.")
        return FormulaData(table, options, label_columns, clusters, complete, used, evaluated)

    def build_response_inputs(
        self, data: FormulaData, values: Mapping[str, Any]
    ) -> tuple[NamedVector, dict[str, NamedVector]]:
        """Return the outcome and the per-row options by name, in the used rows of `data`.

        `values` holds each expression's values in those rows, by source text. The second argument
        of cbind() is returned as the option "failures".
        """
        name, mask = self.outcome.text, data.used_mask
        row_count = int(np.count_nonzero(mask))
        outcome = read_vector(unwrap_values(values[name]), f"The outcome {name!r}", row_count)
        options = {key: NamedVector(o.name, o.values[mask]) for key, o in data.row_options.items()}
        if self.failures is not None:
            name = self.failures.text
            failures = read_floats(values[name], f"The failures {name!r}", row_count)
            options["failures"] = NamedVector(name, failures)
        return NamedVector(self.outcome.text, outcome), options


def _list_option_columns(
    arguments: Mapping[str, Any], required: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the `option_columns` and the `label_columns` of a `ResolvedFormula`."""
    numeric = [v for v in select_row_options(arguments).values() if isinstance(v, str)]
    clusters = [c for c in split_cluster_dimensions(arguments.get("cluster")) if isinstance(c, str)]
    return [*numeric, *required], [*required, *clusters]


def compute_transform_weights(options: Mapping[str, NamedVector]) -> FloatArray | None:
    """Return each row's weight for learning transform states, or None if all are 1.

    It is the frequency weight in `options`, or 0 in a row whose sampling weight is 0.
    """
    weights = None
    if "freq_weights" in options:
        weights = np.nan_to_num(options["freq_weights"].values, nan=1.0, posinf=1.0).clip(0)
    if "sampling_weights" in options and not options["sampling_weights"].values.all():
        is_sampled = options["sampling_weights"].values != 0
        weights = is_sampled * (1.0 if weights is None else weights)
    return weights


def _find_missing_rows(
    expressions: Sequence[Expression],
    table: Table,
    learned_states: TransformStates,
    known: dict[str, EvaluatedValues],
) -> tuple[Mask, dict[str, EvaluatedValues]]:
    """Return the mask of rows in which any expression is missing, and the reusable evaluations.

    A strict expression is missing exactly where one of its columns is, so it is not evaluated.
    Neither are those whose values are `known`.
    """
    expressions = [expr for expr in expressions if expr.text not in known]
    strict_columns = list_columns(expr for expr in expressions if expr.is_strict)
    missing = find_missing_rows(map(table.columns.get, strict_columns), len(table.labels))
    evaluated = dict(known)
    for result in known.values():
        missing |= result.missing
    for expression in (expr for expr in expressions if not expr.is_strict):
        states = copy_states(learned_states)
        result = expression.evaluate(table, states)
        missing |= result.missing
        # A result that depends on a learned state is not reusable: weights or other blocks of rows
        # could change that state.
        if not any(states.get(call.state_key or "") for call in expression.calls):
            evaluated[expression.text] = result
    return missing, evaluated


def require_formula_string(formula: Any) -> None:
    """Raise unless `formula` is a string."""
    if not isinstance(formula, str):
        raise InputError(
            f"The formula is of type {type(formula).__name__}. Pass text such as 'y ~ x' and then "
            "the data, or use jb.fit_arrays(X, y) for arrays."
        )


def read_option(name: str, value: Any, table: Table, index: pd.Index | None) -> NamedVector:
    """Return the numeric per-row option `name` as a vector with one value per row of `table`.

    `value` is the name of a column of `table`, a scalar, or a vector that is aligned with `index`.
    """
    if isinstance(value, str):
        if value not in table.columns:
            raise InputError(f"{name}={value!r} needs data that hold it. Pass them too.")
        column = read_floats(table.columns[value], f"Column {value!r}", len(table.labels))
        return NamedVector(value, column)
    require_aligned(value, name, index)
    return NamedVector(name, read_floats(value, name, len(table.labels)))


def _require_column(frame: Frame, name: str) -> None:
    """Raise if `frame` has no column `name`, although the caller's scope has such an array.

    A bare name never falls back to the scope, since a misnamed column would then go unnoticed.
    """
    try:
        frame.require_columns([name])
    except InputError as error:
        raise InputError(f"{error} To use your own variable, write I({name}).") from None


def _copy_vector(values: Any) -> Any:
    """Return a copy of a vector or of a one-column matrix, without any index."""
    values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else values
    return values.array.copy() if isinstance(values, pd.Series) else np.array(values).ravel()
