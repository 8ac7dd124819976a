"""The `BlockSource` for formulas: a dataset, or one process's frame in a distributed fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.config import CONFIG
from jaxbin.data.design import Design
from jaxbin.data.formula.categorical_functions import UnseenLevelError
from jaxbin.data.formula.column_selection import (
    FormulaData,
    ResolvedFormula,
    compute_transform_weights,
    require_formula_string,
)
from jaxbin.data.formula.design_builder import (
    build_design,
    build_design_matrix,
    read_design,
    sum_offsets,
)
from jaxbin.data.formula.expression_values import unwrap_values
from jaxbin.data.formula.expressions import Expression, TransformStates, copy_states
from jaxbin.data.formula.materializer import Materializer, is_factor
from jaxbin.data.formula.predictors import evaluate_expressions, select_rows
from jaxbin.data.formula.transform_states import learn_streamed_states, learns_from_rows
from jaxbin.data.frames import Frame, FrameSnapshot, Table
from jaxbin.data.group_labels import split_cluster_dimensions
from jaxbin.data.options import select_row_options
from jaxbin.data.response_encoding import NamedVector, ResponseCoding
from jaxbin.data.streaming.arrow_datasets import count_rows, is_dataset, read_blocks
from jaxbin.data.streaming.concatenation import cast_table, concatenate_tables
from jaxbin.data.streaming.pilot_sampling import PilotSampler
from jaxbin.data.streaming.stream import BlockReader, PilotSample, sum_trials
from jaxbin.data.validation import format_value, require_row_count, slice_rows
from jaxbin.errors import InputError

_PROBE_ROWS = 1000  # The number of rows on which an expression is evaluated to find its type.


class _Block(NamedTuple):
    frame: Frame
    data: FormulaData  # The model's columns and per-row options, read from `frame`.


class FrameSource:
    """Reads the arguments of `fit` by block. `BlockSource` documents the methods.

    An in-memory frame is a single block, whose data and design are cached between passes.
    """

    row_count: int

    def __init__(
        self, formula: Any, data: Any, arguments: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        require_formula_string(formula)
        frame, self._dataset, self._arguments = Frame(data), data, arguments
        self._formula = resolved = ResolvedFormula.from_formula(formula, frame, arguments, scope)
        frame.require_columns(resolved.columns)
        if is_dataset(data):
            self._cached_block, self.row_count = None, count_rows(data)
        else:
            formula_data = resolved.read_data(frame, arguments)
            self._cached_block = _Block(frame.copy_shallow() or frame, formula_data)
            self._dataset, self.row_count = None, formula_data.used_mask.size
        options = select_row_options(arguments)
        self._clusters = split_cluster_dimensions(arguments.get("cluster"))
        self.column_count, self.model_signature = len(resolved.columns), (formula, sorted(options))
        for name, values in (*options.items(), *(("cluster", labels) for labels in self._clusters)):
            require_row_count(values, name, self.row_count)
        self._factor_expressions: list[Expression] | None = None
        self._cached_design: Design | None = None
        self._states: TransformStates = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the columns that the model does not use from the pickle, as `FrameSnapshot` does."""
        block = self._cached_block and self._cached_block._replace(frame=Frame({}))
        return vars(self) | {"_cached_block": block}

    @property
    def is_large(self) -> bool:
        """Whether the model's columns exceed `CONFIG.max_in_memory_elements`."""
        return self.row_count * self.column_count > CONFIG.max_in_memory_elements

    def iter_blocks(self, max_rows: int, columns: Sequence[str]) -> Iterator[tuple[slice, _Block]]:
        if self._cached_block is not None:
            yield slice(0, self.row_count), self._cached_block
            return
        Frame(self._dataset).require_columns(columns)
        names, start = list(dict.fromkeys([*self._formula.columns, *columns])), 0
        for table in read_blocks(self._dataset, names, max_rows):
            frame, rows = Frame(table), slice(start, start := start + len(table))
            arguments = {
                name: slice_rows(v, rows) for name, v in select_row_options(self._arguments).items()
            }
            arguments["cluster"] = [slice_rows(labels, rows) for labels in self._clusters] or None
            yield rows, _Block(frame, self._formula.read_data(frame, arguments, rows, self._states))

    def sample_block(self, block: _Block, sampler: PilotSampler) -> PilotSample:
        data, resolved = block.data, self._formula
        rows, weights, trial_totals = np.flatnonzero(data.used_mask), np.empty(0), np.zeros(2)
        for expression in resolved.expressions:
            if expression.is_rowwise is False:
                expression.require_rowwise(data.table, {})
        if rows.size:
            factor_expressions = self._find_factor_expressions(data.table)
            expressions = [*resolved.response_expressions, *factor_expressions]
            states = copy_states(self._states)
            evaluated = evaluate_expressions(expressions, data.table, states, data.evaluated)
            values = select_rows(evaluated, data.used_mask)
            outcome, options = resolved.build_response_inputs(data, values)
            table = data.table.select_columns(resolved.predictors.columns)
            columns = (table if data.used_mask.all() else table.take_rows(rows)).columns
            variables = {n: c.to_numpy() for n, c in columns.items() if c.dtype.kind in "iuf"}
            factors = {e.text: pd.Series(unwrap_values(values[e.text])) for e in factor_expressions}
            factors |= {n: c for n, c in columns.items() if c.dtype.name == "category"}
            indices, weights = sampler.sample_rows(outcome.values, variables, factors)
            rows, trial_totals = rows[indices], sum_trials(outcome.values, options)
        sampled_options = {name: option.take(rows) for name, option in data.row_options.items()}
        sampled_block = data.table.take_rows(rows), sampled_options
        incomplete_count = int(np.count_nonzero(~data.complete_mask))
        return PilotSample([sampled_block], [weights], trial_totals, incomplete_count)

    def learn_states(self, sample: PilotSample, reader: BlockReader) -> bool:
        expressions, table = self._formula.expressions, _concatenate_sample(sample, reader)

        def fold(function: Any, combine: Any) -> Any:
            def process_block(rows: slice, block: _Block) -> Any:
                counts = compute_transform_weights(block.data.row_options)
                weights = np.ones(block.data.used_mask.size) if counts is None else counts
                return function(block.data.table, weights) if weights.any() else None

            return reader.fold(process_block, combine, "Scaling")

        is_weighted = "freq_weights" in sample.blocks[0][1]
        self._states = learn_streamed_states(expressions, table, fold, is_weighted)
        # In the sampling pass, each block's statistics determined where such a term is missing.
        is_outdated = any(
            e.is_stateful and not e.is_strict and learns_from_rows(e, table) for e in expressions
        )
        if is_outdated and (block := self._cached_block) is not None:
            data = self._formula.read_data(block.frame, self._arguments, states=self._states)
            self._cached_block = block._replace(data=data)
        return is_outdated

    def build_pilot(self, sample: PilotSample, reader: BlockReader) -> Design:
        resolved, states = self._formula, self._states
        self._pilot_table = table = _concatenate_sample(sample, reader)
        block_options = [options for _, options in sample.blocks]
        options = {
            name: NamedVector(option.name, np.concatenate([o[name].values for o in block_options]))
            for name, option in block_options[0].items()
        }
        for expression in resolved.expressions:  # Otherwise its values would depend on the block.
            expression.require_rowwise(table, states)
        all_rows = np.ones(len(table.labels), bool)
        data = FormulaData(table, options, {}, [], all_rows, all_rows, {})
        self._pilot = build_design(resolved, data, self._arguments, FrameSnapshot(None, {}), states)
        evaluated = evaluate_expressions(resolved.response_expressions, table, states, {})
        outcome, _ = resolved.build_response_inputs(data, select_rows(evaluated, all_rows))
        event = self._arguments.get("event")
        self._coding = ResponseCoding.from_response(outcome, event, self._pilot.response)
        return self._pilot

    def encode_block(self, block: _Block) -> Design | None:
        data, resolved = block.data, self._formula
        if self._cached_design is not None or not data.used_mask.any():
            return self._cached_design
        encoder: Any = self._pilot.encoder
        table, predictors = cast_table(data.table, self._pilot_table), encoder.predictors
        # A block may lack some levels, so the cast can change a categorical's codes and order.
        has_levels = any(column.dtype.name == "category" for column in table.columns.values())
        reusable = {} if has_levels else data.evaluated
        evaluated = evaluate_expressions(resolved.expressions, table, predictors.states, reusable)
        values = select_rows(evaluated, data.used_mask)
        outcome, options = resolved.build_response_inputs(data, values)
        row_count = len(outcome.values)
        materializer = Materializer(values, row_count, table.text_columns)
        try:
            columns, _ = materializer.build_columns(encoder.spec)
        except UnseenLevelError as error:
            raise InputError(
                f"The factor {error.name!r} holds {format_value(error.value)} in one block of "
                "rows, though the first pass did not find it. Either the data have changed, or the "
                "term's levels depend on other rows. Make it a column of the data."
            ) from error
        table = table.select_columns(predictors.columns)
        snapshot = FrameSnapshot(block.frame, data.label_columns)
        design = replace(
            self._pilot,
            x=build_design_matrix(columns),
            response=self._coding.encode(outcome, options),
            offset=sum_offsets(predictors, values, options.get("offset"), row_count),
            encoder=replace(encoder, table=table, stored_values={}, snapshot=snapshot),
            used_mask=None if data.used_mask.all() else data.used_mask,
        )
        self._cached_design = design if block is self._cached_block else None
        return design

    def materialize_rows(self) -> Design:
        return read_design(self._formula, Frame(self._dataset), self._arguments)

    def _find_factor_expressions(self, table: Table) -> list[Expression]:
        """Return the calls, such as `C(x)`, that give a factor without learning from the rows.

        They are identified once, from the first `_PROBE_ROWS` rows of `table`.
        """
        if self._factor_expressions is None:
            probe = table.take_rows(np.arange(len(table.labels))[:_PROBE_ROWS])
            self._factor_expressions = []
            for expression in (e for e in self._formula.predictors.factors.values() if e.calls):
                with suppress(InputError):  # The probe may have too few rows for the expression.
                    is_categorical = is_factor(expression.evaluate(probe, {}).values)
                    if is_categorical and not learns_from_rows(expression, probe):
                        self._factor_expressions.append(expression)
        return self._factor_expressions


def _concatenate_sample(sample: PilotSample, reader: BlockReader) -> Table:
    """Return the rows of `sample`, whose blocks are (table, per-row options) pairs."""
    return concatenate_tables(
        [table for table, _ in sample.blocks], reader.devices.process_count > 1
    )
