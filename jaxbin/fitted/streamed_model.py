"""A model of streamed rows. Each sum over the rows takes one pass, in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.data.arrays import build_member_design
from jaxbin.data.design import Design
from jaxbin.data.group_labels import factorize_groups, factorize_nonmissing
from jaxbin.data.streaming.concatenation import concatenate_column
from jaxbin.data.variables.classification import Variables
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.design_matrix import DesignMatrix, is_sparse
from jaxbin.execution.memory import require_memory
from jaxbin.execution.segment_sums import sum_rows_by_code
from jaxbin.execution.sources.base import add_pytrees
from jaxbin.execution.sparse_columns import stack_rows
from jaxbin.families.binomial import BinomialCounts
from jaxbin.fitted.cluster_sums import compute_variances, hash_labels
from jaxbin.fitted.evaluation_data import EvaluationData, parse_group_dimensions
from jaxbin.fitted.model import GroupMeasure, Model, build_changed_data_error
lazy from jaxbin.data.streaming.stream import Stream


@dataclass(frozen=True, eq=False)
class StreamedModel(Model):
    """A fitted model whose rows are read block by block. `Model` documents the methods."""

    def fold_blocks[T](
        self, function: Callable[[Model], T], combine: Callable[[T, T], T] = add_pytrees
    ) -> T:
        return self._fold_with_labels(lambda block, _: function(block), combine)

    def materialize_rows(self) -> Model:
        design = self._stream.materialize_rows()
        if design.terms != self.design.terms:
            raise build_changed_data_error()
        return Model(design, self.link, self.solution.restrict_to_rows(design.row_data))

    def materialize_predictor(self) -> Model:
        """Return a model with no columns, whose offset is this model's linear predictor."""
        require_memory(100.0 * self._stream.row_count, "Ranking these rows", "Use goodness().")

        def collect_rows(block: Model, labels: list[pd.Series]) -> list[Any]:
            return [(block.get_predictor(), block.design.response, labels)]

        blocks = self._fold_with_labels(collect_rows, list.__add__, self._stream.clusters)
        etas, responses, labels = zip(*blocks, strict=True)
        eta, response = np.concatenate(etas), responses[0].concatenate_blocks(responses)
        counts = BinomialCounts(response.successes[None], response.failures[None])
        empty_x = DesignMatrix((np.empty((eta.size, 0)),))
        columns = map(pd.concat, zip(*labels, strict=True))
        clusters = tuple(factorize_nonmissing(column, "cluster") for column in columns)
        design = build_member_design(BatchData(empty_x, None, counts), (), None)
        design = replace(design, response=response, offset=eta, clusters=clusters)
        solution = replace(self.solution, params=self.solution.shapes, kept_mask=np.zeros(0, bool))
        return Model(design, self.link, replace(solution, aliases=None, separation=None), True)

    def require_unchanged(self) -> None:
        self.fold_blocks(lambda block: 0)

    def get_predictor(self) -> FloatArray:
        raise NotImplementedError("The rows are streamed. Use fold_blocks or materialize_rows.")

    @cached_property
    def variables(self) -> Variables:
        """The pilot sample's variables. It has every value that determines a variable's kind."""
        return EvaluationData.from_design(self._stream.pilot).variables

    def build_score_sums(self, basis: FloatArray | None) -> _StreamedScoreSums:
        return _StreamedScoreSums(self, basis, self._stream.clusters)

    def average_by_group(
        self, by: Any, is_centered: bool, measure: GroupMeasure
    ) -> tuple[Any, Any, Any]:
        if is_centered:
            return self.materialize_rows().average_by_group(by, is_centered, measure)
        dimensions = parse_group_dimensions(by, self._stream.reader.source.row_count)

        def sum_block(block: Model, labels: list[pd.Series]) -> Any:
            labels_by_name = dict(zip(dimensions, labels, strict=True))
            data, keys = block.evaluation_data.group_by_labels(labels_by_name)
            (means, column_mask), weights = measure(block, data), data.groups.total_weights
            sums = np.column_stack([weights, means.reshape(len(means), -1) * weights[:, None]])
            keyed_sums = _KeyedSums([pd.DataFrame(keys, range(len(sums)))], [sums])
            return keyed_sums, column_mask, means.shape[1:]

        def add_sums(left: Any, right: Any) -> Any:
            (sums, mask, shape), (right_sums, right_mask, _) = left, right
            return sums.add_chunks(right_sums), mask | right_mask, shape

        label_sources = list(dimensions.values())
        total, column_mask, shape = self._fold_with_labels(sum_block, add_sums, label_sources)
        keys, sums = total.merge_chunks()
        means = (sums[:, 1:] / sums[:, :1]).reshape(-1, *shape)
        return means, column_mask, {name: keys[name].array for name in keys}

    def replace_design(self, design: Design) -> Model:
        return StreamedModel(design, self.link, self.solution)

    @property
    def _stream(self) -> Stream:
        assert self.design.stream is not None
        return self.design.stream

    def _fold_with_labels[T](
        self, function: Callable[..., T], combine: Callable[[T, T], T], labels: Any = ()
    ) -> T:
        """Reduce `function(block, block_labels)` over the blocks, with a series for each `labels`.

        Each pass also checks that the rows still give the fit's log-likelihood.
        """

        def evaluate_block(design: Design, block_labels: list[pd.Series]) -> tuple[T, float]:
            solution = self.solution.restrict_to_rows(design.row_data)
            block = Model(design, self.link, solution, assume_unchanged=True, parent=self)
            return function(block, block_labels), block.get_fitted_values().loglik

        def combine_pairs(left: tuple[T, float], right: tuple[T, float]) -> tuple[T, float]:
            return combine(left[0], right[0]), left[1] + right[1]

        result, loglik = self._stream.fold(evaluate_block, combine_pairs, labels)
        if not np.isclose(loglik, self.solution.loglik, rtol=1e-9, atol=1e-6):
            raise build_changed_data_error()
        return result


class _StreamedScoreSums(NamedTuple):
    """The `ScoreSums` of a streamed model. Each method takes one pass over the rows."""

    model: StreamedModel
    basis: FloatArray | None
    clusters: tuple[Any, ...]

    def reduce(self, kernel: Callable[..., Any], inverse: FloatArray | None = None) -> Any:
        return self.model.fold_blocks(
            lambda block: block.build_score_sums(self.basis).reduce(kernel, inverse)
        )

    def compute_cluster_variances(self) -> tuple[FloatArray, NumericArray]:
        """Sum the scores in each intersection of the clusters, then treat each sum as one row."""

        def sum_block(block: Model, labels: list[pd.Series]) -> _KeyedSums:
            for column in labels:
                factorize_nonmissing(column, "cluster")  # Raises if a label is missing.
            codes, keys = factorize_groups(dict(enumerate(labels)))  # type: ignore[arg-type]
            score_sums = block.build_in_memory_sums(basis=self.basis)
            ((sums, weights),) = score_sums.sum_by_cluster([codes], lambda *pair: pair)
            present, sums = np.flatnonzero(weights[0]), sums if is_sparse(sums) else sums[0]
            return _KeyedSums([keys.iloc[present]], [sums[present]])

        total = self.model._fold_with_labels(sum_block, _KeyedSums.add_chunks, self.clusters)
        keys, sums = total.merge_chunks()
        sums, present_mask = sums if is_sparse(sums) else sums[None], np.ones((1, len(keys)), bool)
        codes = [pd.factorize(keys[dimension])[0][None] for dimension in keys]
        variances, cluster_counts = compute_variances(sums, present_mask, codes)
        if cluster_counts.min() < 2:
            raise InputError("All rows are in one cluster. Use finer clusters, or omit cluster.")
        return variances, cluster_counts

    def sum_cluster_moments(self) -> FloatArray:
        def sum_block(block: Model, labels: list[pd.Series]) -> FloatArray:
            score_sums = block.build_in_memory_sums(basis=self.basis)
            return score_sums.sum_cluster_moments(list(map(hash_labels, labels)))

        return self.model._fold_with_labels(sum_block, np.add, self.clusters)


class _KeyedSums(NamedTuple):
    """Sums by group key, as a list of chunks in which a key may occur more than once."""

    keys: list[pd.DataFrame]  # For each chunk, a row per group and a column per dimension.
    sums: list[Any]  # For each chunk, a dense or sparse matrix with a row per group.

    def add_chunks(self, other: _KeyedSums) -> _KeyedSums:
        """Append the chunks of `other`. To amortize merging, merge only once the size doubles."""
        combined = _KeyedSums(self.keys + other.keys, self.sums + other.sums)
        if sum(map(len, combined.keys)) <= 2 * len(combined.keys[0]):
            return combined
        keys, sums = combined.merge_chunks()
        return _KeyedSums([keys], [sums])

    def merge_chunks(self) -> tuple[pd.DataFrame, Any]:
        """Return the unique keys, sorted with missing labels last, and the sums of each."""
        first_keys, sums = self.keys[0], stack_rows(self.sums)
        if not len(first_keys.columns):
            return first_keys, sums.sum(axis=0, keepdims=True)
        chunks = {name: [keys[name] for keys in self.keys] for name in first_keys}
        labels = {name: concatenate_column(parts, False, True) for name, parts in chunks.items()}
        codes, keys = factorize_groups(labels, keep_missing=True)
        return keys, sum_rows_by_code(sums, codes, len(keys))
