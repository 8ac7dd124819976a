"""Build a design whose rows are read one block at a time, in one process or in several.

The first pass selects a *pilot sample*, which determines the model's encoding and the starting
values of the fit. Each later pass converts every block to an in-memory `Design`.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.config import CONFIG
from jaxbin.data.design import Design
from jaxbin.data.group_labels import get_row_labels, replace_clusters, split_cluster_dimensions
from jaxbin.data.response import ResponseTotals, StreamedResponse
from jaxbin.data.response_encoding import NamedVector
from jaxbin.data.streaming.pilot_sampling import PilotSampler
from jaxbin.data.validation import require_row_count, slice_rows
from jaxbin.errors import InputError
from jaxbin.execution import distributed
from jaxbin.execution.placement import Devices
from jaxbin.execution.progress import ProgressBar
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import add_pytrees
from jaxbin.execution.sources.streaming import StreamedRows, fold_across_processes


class PilotSample(NamedTuple):
    """The rows sampled from some blocks, and totals over those blocks. `+` merges two samples."""

    blocks: list[Any]  # Each block's sampled rows, in a form that their source can concatenate.
    weights: list[FloatArray]  # The inverse inclusion probabilities of each block's sampled rows.
    trial_totals: FloatArray  # The result of `sum_trials` over all rows, sampled or not.
    incomplete_count: int = 0  # The number of rows that have a missing value.

    def __add__(self, other: Any) -> PilotSample:
        return PilotSample._make(a + b for a, b in zip(self, other, strict=True))


def sum_trials(outcome: Any, options: Mapping[str, NamedVector]) -> FloatArray:
    """Return the total number of trials without and with the sampling weights, shape (2,).

    Both totals include the frequency weights in `options`, and omit rows of sampling weight 0.
    """
    values = {name: option.values for name, option in options.items()}
    trials = values.get("trials", np.ones(len(outcome)))
    if "failures" in values and getattr(outcome, "dtype", np.dtype(object)).kind in "biuf":
        trials = values["failures"] + outcome
    trials = trials * values.get("freq_weights", 1)
    sampling_weights = values.get("sampling_weights", 1)
    return np.array([(trials * (sampling_weights > 0)).sum(), (trials * sampling_weights).sum()])


class BlockSource(Protocol):
    """This process's rows. Each implementation defines its own block type."""

    row_count: int  # The number of input rows.
    column_count: int  # The number of values that are read for each row.
    model_signature: Any  # A description of the model, which must be equal in all processes.

    def iter_blocks(self, max_rows: int, columns: Sequence[str]) -> Iterator[tuple[slice, Any]]:
        """Yield each block's row range and data, with `columns` in addition to the model's.

        `max_rows` is approximate, and data that are already in memory form a single block.
        """

    def sample_block(self, block: Any, sampler: PilotSampler) -> PilotSample:
        """Return the rows of `block` that `sampler` selects for the pilot."""

    def learn_states(self, sample: PilotSample, reader: BlockReader) -> bool:
        """Learn the parameters of stateful transforms, and return whether `sample` is outdated.

        It is outdated if those parameters can change which rows have a missing value.
        """

    def build_pilot(self, sample: PilotSample, reader: BlockReader) -> Design:
        """Return the design of the sampled rows, and store its encoding for `encode_block`."""

    def encode_block(self, block: Any) -> Design | None:
        """Return the design of `block` in the pilot's encoding, or None if no row is usable."""

    def materialize_rows(self) -> Design:
        """Return the in-memory design of all rows."""


@dataclass(frozen=True)
class BlockReader:
    """Runs passes over the blocks of every process, with an optional progress bar."""

    source: BlockSource
    devices: Devices
    progress: bool | None

    def fold[T](
        self,
        function: Callable[[slice, Any], T | None],
        combine: Callable[[T, T], T],
        progress_label: str,
        columns: Sequence[str] = (),
    ) -> Any:
        """Reduce `function(rows, block)` over all blocks with `combine`, skipping None results.

        Each block includes the additional `columns`. The result is None if every block's is.
        """

        def iter_results() -> Iterator[T | None]:
            max_rows = max(CONFIG.stream_block_elements // (self.source.column_count + 4), 1)
            bar = ProgressBar(self.progress, self.source.row_count, "rows", progress_label)
            with closing(bar):
                for rows, block in self.source.iter_blocks(max_rows, columns):
                    yield function(rows, block)
                    bar.advance(rows.stop - rows.start)

        return fold_across_processes(iter_results(), combine, self.devices.process_count)


@dataclass(frozen=True)
class Stream:
    """The rows of a streamed `Design`, which each pass reads and encodes again."""

    reader: BlockReader
    pilot: Design  # Weighted, so that its likelihood approximates that of all rows.
    row_count: int  # The number of input rows in all processes.
    incomplete_count: int  # The number of rows that were dropped for a missing value.
    weight_scale: float  # The factor that makes the sampling weights average 1 over the trials.
    clusters: tuple[Any, ...]  # For each cluster dimension, a column name or per-row labels.
    transform: Callable[[Design], Design] | None = None  # Applied to each block's design.
    # Shared with the copies that `replace` makes.
    _totals_cache: list[ResponseTotals] = field(default_factory=list)

    def compute_totals(self) -> ResponseTotals:
        """Return the response's totals over all rows. This takes a pass unless one has run."""
        if not self._totals_cache:
            self.fold(lambda design, labels: 0, add_pytrees)
        return self._totals_cache[0]

    def fold[T](
        self,
        function: Callable[[Design, list[pd.Series]], T],
        combine: Callable[[T, T], T],
        labels: Sequence[Any] = (),
        progress_label: str = "Reading",
    ) -> T:
        """Reduce `function` over all blocks. The first pass also caches the response's totals.

        Args:
            function: Receives a block's design, and the values of `labels` in the rows it uses.
            combine: Merges two results of `function`, in row order.
            labels: Column names, or vectors with an entry for each of this process's input rows.
            progress_label: The text of the progress bar.
        """
        source, needs_totals = self.reader.source, not self._totals_cache
        for label in labels:
            require_row_count(label, "A label", source.row_count)

        # Other processes receive only the message, so remove the position first.
        @omit_row_positions()
        def process_block(rows: slice, block: Any) -> tuple[T, Any] | None:
            if (design := source.encode_block(block)) is None or not any(design.response.totals):
                return None
            design = replace(design, response=design.response.scale_weights(self.weight_scale))
            block_labels = [get_row_labels(design, slice_rows(v, rows), "labels") for v in labels]
            result = function(self.transform(design) if self.transform else design, block_labels)
            return result, design.response.compute_totals() if needs_totals else None

        def combine_pairs(a: Any, b: Any) -> Any:
            return combine(a[0], b[0]), add_pytrees(a[1], b[1])

        columns = [label for label in labels if isinstance(label, str)]
        pair = self.reader.fold(process_block, combine_pairs, progress_label, columns)
        if pair is None:
            raise InputError("The data have changed, and now have no rows. Fit the model again.")
        self._totals_cache.extend([pair[1]] * needs_totals)
        return pair[0]

    @property
    def row_source(self) -> StreamedRows:
        """The row source through which solvers read the blocks."""

        def fold[T](function: Callable[[RowData], T], combine: Callable[[T, T], T]) -> T:
            return self.fold(lambda design, _: function(design.row_data), combine, (), "Fitting")

        dense_mask = self.pilot.row_data.find_dense_columns()
        return StreamedRows(fold, self.row_count, self.pilot.x.column_count, dense_mask)

    def map_designs(self, transform: Callable[[Design], Design]) -> Stream:
        """Return a stream that applies `transform` to the pilot and to each block's design."""
        return replace(self, pilot=transform(self.pilot), transform=transform)

    def replace_clusters(self, cluster_dimensions: Sequence[Any]) -> Stream:
        """Return a stream with these `cluster_dimensions`: column names or per-row labels."""
        return replace(self, clusters=tuple(cluster_dimensions))

    def materialize_rows(self) -> Design:
        """Return the in-memory design of all rows, for operations that cannot run by block."""
        if (process_count := self.reader.devices.process_count) > 1:
            raise InputError(
                f"This operation needs all rows in one process, but they are in {process_count}. "
                "Predictions work if each process passes its own rows as newdata."
            )
        return replace_clusters(self.reader.source.materialize_rows(), list(self.clusters) or None)


def build_streamed_design(
    open_source: Callable[[], BlockSource], cluster: Any, devices: Devices, progress: bool | None
) -> Design:
    """Select the pilot sample, and return a design with empty arrays and a `stream` of the rows.

    Args:
        open_source: Returns this process's rows. Its errors are raised in every process.
        cluster: The caller's `cluster` option.
        devices: The devices and processes of the fit. Every process must make this call.
        progress: Whether each pass shows a progress bar; None shows one after a delay.
    """
    source = distributed.compute_consistently(
        open_source, lambda source: source.model_signature, devices.process_count, "their models"
    )
    if not (
        row_count := sum(distributed.all_gather(lambda: source.row_count, devices.process_count))
    ):
        raise InputError("The data have no rows, so there is nothing to fit.")
    reader = BlockReader(source, devices, progress)
    sample = _sample_pilot(reader, row_count)
    with omit_row_positions():
        is_outdated = source.learn_states(sample, reader)
    if is_outdated:
        sample = _sample_pilot(reader, row_count)
    with omit_row_positions():
        pilot, weights = source.build_pilot(sample, reader), np.concatenate(sample.weights)
    response, (trial_count, weighted_count) = pilot.response, sample.trial_totals
    if (
        response.sampling_weights is not None
    ):  # `build_pilot` normalized them over the pilot's rows only.
        weights *= trial_count / (response.compute_trials() @ weights)
    successes, failures = response.successes * weights, response.failures * weights
    pilot = replace(pilot, response=replace(response, successes=successes, failures=failures))
    weight_scale, no_rows = float(trial_count / weighted_count), np.arange(0)
    stream = Stream(reader, pilot, row_count, sample.incomplete_count, weight_scale, ())
    response = StreamedResponse.from_response(response.take(no_rows), stream.compute_totals)
    offset = None if pilot.offset is None else pilot.offset[no_rows]
    empty = replace(pilot, x=pilot.x.take(no_rows), response=response, offset=offset, stream=stream)
    return replace_clusters(empty, split_cluster_dimensions(cluster) or None)


def _sample_pilot(reader: BlockReader, row_count: int) -> PilotSample:
    """Select the pilot sample in one pass over the `row_count` rows of all processes."""
    target_count = CONFIG.stream_pilot_elements // (reader.source.column_count + 4)
    sampling_rate = max(target_count, CONFIG.min_stream_pilot_rows) / row_count
    sampler = PilotSampler(sampling_rate, distributed.get_process_index())
    sample: PilotSample = reader.fold(
        lambda _, block: reader.source.sample_block(block, sampler), operator.add, "Surveying"
    )
    if not sample.trial_totals[1] > 0 and not sum(map(len, sample.weights)):
        raise InputError(
            "Every row has a missing value or a weight of 0. Leave out or fill the columns that "
            "are missing."
        )
    return sample


@contextmanager
def omit_row_positions() -> Iterator[None]:
    """Remove the row position from any `InputError` that is raised in this context.

    A position within the pilot or a block does not identify a row of the caller's data.
    """
    try:
        yield
    except InputError as error:
        error.set_position(None)
        raise
