"""Draw bootstrap replicates. Each has the original design matrix, with resampled response counts.

The functions that draw are called with replicate indices and a placement, which is None for the
host. They return arrays of shape (replicates, rows).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, NumericArray
from jaxbin.batch.definition import Batch
from jaxbin.core.links import Link
from jaxbin.core.protocols import scale_response
from jaxbin.core.sampling import (
    BinnedSampler,
    ExponentialSampler,
    Method,
    OutcomeSampler,
    UnitResampler,
    sample_gamma,
    sample_multinomial,
    sample_window_units,
)
from jaxbin.core.windowed_keys import WINDOW_LENGTH
from jaxbin.data.design import Design
from jaxbin.data.group_labels import factorize_row_labels
from jaxbin.data.survey import ReplicateSurvey, Survey
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.placement import Placement
from jaxbin.execution.random_draws import MAX_COUNTED_ROWS, draw_replicates, draw_rows
from jaxbin.families.binomial import BinomialCounts
from jaxbin.fitted.model import Model

KINDS = ("pairs", "cluster", "stratified", "bayesian", "parametric")
# Up to this mean number of units in a bin, drawing each unit is faster than drawing their count.
_MAX_UNITS_PER_BIN = 100
_MAX_EXPANDED_UNITS = 2**24
_MIN_STRATUM_SIZE = 20  # Strata of fewer rows, on average, would lose over 5% of the variance.
_MAX_PREDICTOR = 1e150  # Replaces an infinite predictor, since a link needs finite input.

type CountSampler = Callable[[IndexArray, Placement | None], BinomialCounts]
type WeightSampler = Callable[[IndexArray, Placement | None], NumericArray]


class _SamplerCall(NamedTuple):
    """A function `sampler(key, *args)` that draws one replicate, with its arguments."""

    sampler: Callable[..., Any]
    value_count: int  # The approximate cost of a replicate, which sets the replicates per call.
    args: tuple[Any, ...] = ()
    # The same draws from (seed, members, value_count), by a program that serves every count.
    draw_on_host: Callable[[int, IndexArray, int], NumericArray] | None = None

    def draw_replicates(self, seed: int, members: IndexArray, placement: Placement | None) -> Any:
        if placement is None and self.draw_on_host and self.value_count <= MAX_COUNTED_ROWS:
            return self.draw_on_host(seed, members, self.value_count)
        return draw_replicates(self.sampler, seed, members, placement, self.value_count, *self.args)


class ResamplingScheme(NamedTuple):
    """The kind of bootstrap, with integer codes of its clusters and strata for each fitted row.

    A unit is what is resampled: an observation or a cluster. A bin is what receives a weight: a
    row, which has as many units as its frequency weight, or a cluster.
    """

    kind: str
    clusters: IndexArray | None
    strata: IndexArray | None

    @classmethod
    def from_arguments(
        cls, design: Design, kind: Any, cluster: Any, strata: Any
    ) -> ResamplingScheme:
        """Validate the arguments of `Fit.bootstrap`. `cluster` defaults to that of `design`.

        Raises:
            InputError: The arguments conflict, or the replicates could not vary.
        """
        kind = parse_choice("kind", kind, KINDS)
        if design.survey is not None and cluster is strata is None:
            strata = _get_survey_strata(design, design.survey, kind)
        if cluster is None and design.clusters:
            if len(design.clusters) > 1 or kind == "parametric":
                raise InputError(
                    "This fit's clusters cannot be resampled: they are two-way, or the kind is "
                    "parametric. Pass one of them as cluster=, or drop them with fit.with_vcov()."
                )
            cluster = design.clusters[0]
        if kind == "cluster" and cluster is None:
            raise InputError("kind='cluster' needs cluster=, a column name or a label per row.")
        if kind == "parametric" and cluster is not None:
            raise InputError("kind='parametric' draws rows independently. Leave out cluster.")
        if kind in ("parametric", "bayesian") and strata is not None:
            raise InputError(f"kind={kind!r} has no strata. Omit strata, or use kind='stratified'.")
        if kind == "stratified" and strata is None:
            if design.response.event is None or cluster is not None:
                raise InputError(
                    "Grouped rows, fractions and clusters contain both outcomes, so they cannot be "
                    "stratified by outcome. Pass strata=, a column name or a label per row."
                )
            strata = design.response.successes > 0
        clusters = None if cluster is None else factorize_row_labels(design, cluster, "cluster")
        strata = None if strata is None else factorize_row_labels(design, strata, "strata")
        if kind == "pairs" and not (clusters is strata is None):
            kind = "stratified" if clusters is None else "cluster"
        scheme = cls(kind, clusters, strata)
        scheme._require_variation(design)
        return scheme

    def compute_bins(self, design: Design) -> tuple[FloatArray, IndexArray]:
        """Return each bin's unit count and its stratum code, both of shape (bins,)."""
        frequencies = design.response.compute_frequencies().astype(float)
        strata = np.zeros(len(frequencies), np.intp) if self.strata is None else self.strata
        if self.clusters is None:
            return frequencies, strata
        cluster_strata = np.zeros(self.clusters.max() + 1, np.intp)
        cluster_strata[self.clusters] = strata
        if (cluster_strata[self.clusters] != strata).any():
            raise InputError(
                "A cluster lies in more than one stratum. If cluster labels are reused across "
                "strata, pass the combination of both labels as cluster=."
            )
        return (np.bincount(self.clusters, frequencies) > 0).astype(float), cluster_strata

    def compute_df(self) -> float:
        """Return the cluster count minus the stratum count, or infinity without clusters."""
        if self.clusters is None:
            return np.inf
        stratum_count = 1 if self.strata is None else np.unique(self.strata).size
        return float(np.unique(self.clusters).size - stratum_count)

    def _require_variation(self, design: Design) -> None:
        """Raise `InputError` if there are too few units for the replicates to show the variance."""
        unit_counts, strata = self.compute_bins(design)
        if unit_counts.sum() < np.count_nonzero(unit_counts) / 2:
            raise InputError(
                f"The frequency weights of {np.count_nonzero(unit_counts):,} rows sum to "
                f"{unit_counts.sum():.3g}, which would be the size of a resample. Scale them to "
                "count the observations."
            )
        if self.kind != "parametric" and np.bincount(strata, unit_counts > 0).max() < 2:
            unit = "row" if self.clusters is None else "cluster"
            scope = "" if self.strata is None else " in each stratum"
            raise InputError(
                f"There is only one {unit}{scope}, so every replicate would equal the data. "
                "Use finer clusters, coarser strata or kind='parametric'."
            )
        singleton_count = np.count_nonzero(np.bincount(strata, unit_counts) == 1)
        if self.clusters is not None and singleton_count:
            raise InputError(
                f"There is only one cluster in {singleton_count:,} of the strata, whose variance a "
                "bootstrap would omit. Merge each such stratum with a similar one."
            )


@dataclass(frozen=True)
class OutcomeSimulator:
    """Draws each row's number of successes from a fitted model."""

    call: _SamplerCall
    trials: FloatArray  # Shape (rows,), multiplied by the frequency weights.

    @classmethod
    def from_design(
        cls,
        design: Design,
        link: Link,
        eta: FloatArray,
        shapes: FloatArray,
        method: Method = "probability",
    ) -> OutcomeSimulator:
        """Build the simulator for the rows of `design`.

        Args:
            design: Supplies each row's trials and frequency weight.
            link: The model's link.
            eta: The linear predictors, shape (rows,). They may be infinite.
            shapes: The link's shape parameters.
            method: How an outcome is drawn, as in `Fit.simulate`.
        """
        if design.response.fractional:
            raise InputError(
                "A fractional response models only the mean, so outcomes cannot be drawn from it. "
                "Use a bootstrap of kind 'pairs' or 'bayesian'."
            )
        trials = (
            np.add(*design.response.compute_raw_counts(), dtype=float)
            * design.response.compute_frequencies()
        )
        if (trials % 1 != 0).any():
            raise InputError(
                "Outcomes cannot be drawn for a fraction of a row, and some frequency weights are "
                "not integers. Round them, or use a bootstrap of kind 'pairs' or 'bayesian'."
            )
        sampler = _SuccessSampler(OutcomeSampler(link, method))
        eta = np.nan_to_num(eta, posinf=_MAX_PREDICTOR, neginf=-_MAX_PREDICTOR)
        if (trials == 1).all():
            return cls(_SamplerCall(sampler, eta.size, (eta, shapes)), trials)
        if (trial_rows := _expand_bins(trials)) is not None:
            args = trial_rows, eta[trial_rows], shapes
            return cls(
                _SamplerCall(BinnedSampler(sampler, eta.size), trial_rows.size, args), trials
            )
        if method != "probability":
            raise InputError(
                f"There are too many trials to draw each by method={method!r}. Use 'probability'."
            )
        return cls(_SamplerCall(sampler, eta.size, (eta, shapes, trials)), trials)

    def __call__(
        self, seed: int, members: IndexArray, placement: Placement | None = None
    ) -> NumericArray:
        """Return the successes of the replicates `members`, shape (replicates, rows)."""
        return self.call.draw_replicates(seed, members, placement)


@dataclass(frozen=True)
class _SuccessSampler:
    """Draws only the `y` of `outcomes`. Unlike a closure, it is a reusable compilation key."""

    outcomes: OutcomeSampler

    def __call__(self, *args: Any) -> Any:
        return self.outcomes(*args)["y"]


def _get_survey_strata(design: Design, survey: Survey, kind: str) -> IndexArray:
    """Return each row's stratum, if resampling clusters within strata reproduces the design."""
    if (
        kind in ("bayesian", "parametric")
        or isinstance(survey, ReplicateSurvey)
        or survey.sampled_fractions.any()
        or survey.cluster_counts.sum() > survey.stratum_by_cluster.size
    ):
        raise InputError(
            "A survey is bootstrapped by drawing its clusters within strata, which cannot allow "
            "for replicate weights, fpc, clusters with no fitted row, or another kind. Use the "
            "fit's own standard errors, or pass cluster= and strata= to ignore the design."
        )
    return survey.stratum_by_cluster[design.clusters[0]]


def build_replicate_batch(design: Design, reps: int, draw_counts: CountSampler) -> Batch:
    """Return a batch of `reps` members that share `design`, with responses from `draw_counts`."""

    def build_data(response: BinomialCounts) -> BatchData:
        shape = response.successes.shape
        offset = None if design.offset is None else np.broadcast_to(design.offset, shape)
        return BatchData(design.x, None, response, offset)

    example = build_data(BinomialCounts(*(values[None] for values in design.response.counts)))
    shape = reps, len(design.x)
    batch = Batch.from_shape(
        design.terms, design.constant, shape, lambda *args: build_data(draw_counts(*args))
    )
    return replace(batch, example=example)


def build_count_sampler(model: Model, scheme: ResamplingScheme, seed: int) -> CountSampler:
    """Return the function that draws replicates' successes and failures, including all weights."""
    design, sampling_weights = model.design, model.design.response.sampling_weights
    eta = model.get_predictor()  # For every kind, since it detects changes to the caller's arrays.
    if scheme.kind != "parametric":
        draw_weights = build_weight_sampler(design, scheme, seed)
        # NumPy multiplies arrays of one type several times as fast as it does a boolean one.
        unit_counts = design.response.compute_observation_counts()
        unit_response = BinomialCounts(
            *(v.astype(np.int32) if v.dtype == bool else v for v in unit_counts)
        )
        return lambda *args: scale_response(unit_response, draw_weights(*args))
    simulator = OutcomeSimulator.from_design(design, model.link, eta, model.solution.shapes)

    def draw_counts(members: IndexArray, placement: Placement | None) -> BinomialCounts:
        successes = simulator(seed, members, placement)
        failures = ~successes if successes.dtype == bool else simulator.trials - successes
        counts = BinomialCounts(successes, failures)
        return counts if sampling_weights is None else scale_response(counts, sampling_weights)

    return draw_counts


def build_weight_sampler(design: Design, scheme: ResamplingScheme, seed: int) -> WeightSampler:
    """Return the function that draws replicates' frequency weights for the rows of `design`.

    `scheme` must not be parametric.
    """
    draw_bin_weights = _build_bin_sampler(scheme, *scheme.compute_bins(design), seed)
    if scheme.clusters is None:
        return draw_bin_weights
    frequencies = design.response.compute_frequencies()
    return lambda *args: draw_bin_weights(*args)[:, scheme.clusters] * frequencies


def _build_bin_sampler(
    scheme: ResamplingScheme, unit_counts: FloatArray, strata: IndexArray, seed: int
) -> WeightSampler:
    """Return the function that draws a weight for each bin, given `scheme.compute_bins`."""
    if scheme.kind == "bayesian":
        call = _select_gamma_sampler(unit_counts)

        def draw_dirichlet(members: IndexArray, placement: Placement | None) -> NumericArray:
            weights = call.draw_replicates(seed, members, placement)
            return weights * (unit_counts.sum() / weights.sum(axis=1, keepdims=True))

        return draw_dirichlet
    sizes = np.bincount(strata, unit_counts)
    has_small_strata = sizes.sum() < _MIN_STRATUM_SIZE * np.count_nonzero(sizes)
    if scheme.strata is None or (scheme.clusters is None and not has_small_strata):
        return partial(_select_resampler(unit_counts, strata, sizes).draw_replicates, seed)
    # Drawing all n units of a stratum gives only (n - 1) / n of its variance, so draw n - 1 and
    # rescale their weights (Rao and Wu, 1988).
    draw_counts = np.where(sizes >= 2, sizes - 1, sizes)
    call = _select_resampler(unit_counts, strata, draw_counts)
    scales = (sizes / np.where(draw_counts > 0, draw_counts, 1))[strata]
    return lambda members, placement: call.draw_replicates(seed, members, placement) * scales


def _select_gamma_sampler(unit_counts: FloatArray) -> _SamplerCall:
    """Return the fastest sampler of Gamma(`unit_counts`): Dirichlet weights before normalizing."""
    bin_count = unit_counts.size
    if (unit_counts == 1).all():
        return _SamplerCall(ExponentialSampler(bin_count), bin_count, (), _draw_exponentials)
    if (unit_bins := _expand_bins(unit_counts)) is not None:
        sampler = BinnedSampler(ExponentialSampler(unit_bins.size), bin_count)
        return _SamplerCall(sampler, unit_bins.size, (unit_bins,))
    return _SamplerCall(sample_gamma, bin_count, (unit_counts,))


def _select_resampler(
    unit_counts: FloatArray, strata: IndexArray, draw_counts: FloatArray
) -> _SamplerCall:
    """Return the fastest sampler of each bin's count, with `draw_counts[s]` draws in stratum s."""
    bin_count = unit_counts.size
    if (unit_counts == 1).all() and not strata.any() and draw_counts[0] == bin_count:
        sampler = UnitResampler(bin_count, bin_count)
        return _SamplerCall(sampler, bin_count, (0, bin_count, None), _draw_unit_counts)
    order, sizes = np.argsort(strata, stable=True), np.bincount(strata, unit_counts)
    if (sorted_bins := _expand_bins(unit_counts[order])) is not None:
        draw_strata = np.repeat(np.arange(sizes.size), draw_counts.astype(np.intp))
        # For each draw its stratum's first unit and unit count, and for each unit its bin.
        arrays = (sizes.cumsum() - sizes)[draw_strata], sizes[draw_strata], order[sorted_bins]
        args = tuple(array.astype(np.int32) for array in arrays)
        return _SamplerCall(UnitResampler(draw_strata.size, bin_count), draw_strata.size, args)
    by_stratum = np.split(unit_counts[order], np.bincount(strata).cumsum()[:-1])
    remaining_units = np.concatenate([counts[::-1].cumsum()[::-1] for counts in by_stratum])
    probabilities = unit_counts[order] / np.where(remaining_units > 0, remaining_units, 1)
    starts_stratum = np.diff(strata[order], prepend=-1) > 0
    initial_draws = np.where(starts_stratum, np.rint(draw_counts)[strata[order]], 0)
    # This sampler loops over the bins, so it needs more replicates per call to be efficient.
    return _SamplerCall(sample_multinomial, bin_count // 16, (order, initial_draws, probabilities))


def _draw_exponentials(seed: int, members: IndexArray, unit_count: int) -> NumericArray:
    return draw_rows(ExponentialSampler(WINDOW_LENGTH), seed, members, (unit_count, 1))


def _draw_unit_counts(seed: int, members: IndexArray, unit_count: int) -> NumericArray:
    return draw_rows(
        sample_window_units, seed, members, (unit_count, 1), unit_count, counts_rows=True
    )


def _expand_bins(unit_counts: FloatArray) -> NumericArray | None:
    """Return each unit's bin index, or None if the counts are fractional or too large to expand."""
    bin_count = unit_counts.size
    max_units = min(_MAX_UNITS_PER_BIN * bin_count, max(_MAX_EXPANDED_UNITS, bin_count))
    if (unit_counts % 1 != 0).any() or unit_counts.sum() > max_units:
        return None
    return np.repeat(np.arange(bin_count, dtype=np.int32), unit_counts.astype(np.intp))
