"""Running the score kernels over a row source, with results in the coordinates of a basis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.core.protocols import Family, RowSource, bind_static
from jaxbin.data.survey import Survey
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.compilation import round_up_to_bucket
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.row_data import RowData
from jaxbin.execution.segment_sums import resolve_sums
from jaxbin.execution.sources.base import reduce_source
from jaxbin.execution.sources.selection import open_statistics_source
from jaxbin.execution.sources.uncompiled import NumpySource
from jaxbin.fitted import score_kernels
from jaxbin.fitted.cluster_sums import add_intersection, hash_labels, scale_variances, square_sums


class WhitenedRows(NamedTuple):
    """Rows scaled so that the expected information is `design.T @ design`."""

    variances: FloatArray  # Of the observed proportion of one copy of each row.
    residuals: FloatArray  # Pearson's. The score is `residuals @ design`.
    design: FloatArray


class ScoreSums(Protocol):
    """Fitted rows whose scores can be summed. Each result has a leading axis of members."""

    @property
    def clusters(self) -> Sequence[Any]:
        """One entry for each cluster dimension."""

    def reduce(self, kernel: Callable[..., Any], inverse: FloatArray | None = None) -> Any:
        """Return the sum of a function of `score_kernels`, with its lists as lists or tuples."""

    def compute_cluster_variances(self) -> tuple[FloatArray, NumericArray]:
        """Return the variances of the total score, as `cluster_sums.scale_variances` does."""

    def sum_cluster_moments(self) -> FloatArray:
        """Return `score_kernels.sum_cluster_moments`, as (dimensions, 4, members, size, size)."""


@dataclass(frozen=True)
class InMemoryScoreSums(ScoreSums):
    """One model's rows, or those of some members of a batch.

    With a basis, results are for z, where the parameters are `basis @ z`. The source's design is
    then X times the coefficients' rows of the basis, and `auxiliary_basis` has the other rows.
    """

    open_source: Callable[[Any], Any]  # From the `extras` of its blocks to a source.
    family: Family
    auxiliary: FloatArray  # (auxiliary parameters,), or (members, auxiliary parameters).
    sampling_design: SamplingDesign
    auxiliary_basis: FloatArray | None = None
    survey: Survey | None = None

    @property
    def clusters(self) -> Sequence[NumericArray]:
        return self.sampling_design.clusters

    def reduce(
        self, kernel: Callable[..., Any], inverse: FloatArray | None = None, clusters: Any = ()
    ) -> Any:
        function = bind_static(reduce_source, self._bind(kernel))
        return self._convert_sums(self._open(clusters).run(function, *self._build_args(inverse)))

    def map(self, kernel: Callable[..., Any], inverse: FloatArray | None = None) -> FloatArray:
        """Return a kernel's value for each row of one model."""
        values = NumpySource(self._open(()).row_data).map_blocks(
            self._bind(kernel), *self._build_args(inverse)
        )
        return np.concatenate(list(values))

    def whiten_rows(self) -> WhitenedRows:
        """Return the rows of one model, as dense arrays."""
        columns, transform = self.map(score_kernels.whiten_rows), self._transform
        design = columns[:, 2:] if transform is None else columns[:, 2:] @ transform
        return WhitenedRows(columns[:, 0], columns[:, 1], design)

    def compute_cluster_variances(self) -> tuple[FloatArray, NumericArray]:
        if self.survey is not None:
            ((padded, _),) = self.sum_by_cluster(self.clusters, lambda *pair: pair)
            sums = (padded.tocsr() if is_sparse(padded) else padded[0])[
                : self.clusters[0].max() + 1
            ]
            return self.survey.compute_variance(sums)[None, None], np.array([sums.shape[:1]])
        dimensions = add_intersection([np.atleast_2d(codes) for codes in self.clusters])
        codes = [values.reshape(self.clusters[0].shape) for values in dimensions]
        return scale_variances(self.sum_by_cluster(codes, square_sums))

    def sum_by_cluster(
        self, codes: Sequence[NumericArray], finalize: Callable[..., Any]
    ) -> list[Any]:
        """For each array of `codes`, return `finalize(scores, weights)` of the clusters' sums."""
        # Each count is rounded up, since on a device it is a compilation key.
        counts = tuple(round_up_to_bucket(int(values.max()) + 1) for values in codes)
        kernel = self._bind(bind_static(score_kernels.sum_cluster_scores, counts))
        function = bind_static(_finalize_cluster_sums, kernel, finalize)
        return self._open(codes).run(function, self.auxiliary.T, self._transform)

    def sum_cluster_moments(self, hashes: Sequence[NumericArray] = ()) -> FloatArray:
        """`hashes` identify the clusters, by default from their codes."""
        hashes = hashes or list(map(hash_labels, self.clusters))
        points = [((bits >> 32) / 2**32, (bits & 0xFFFFFFFF) / 2**32) for bits in hashes]
        return np.array(self.reduce(score_kernels.sum_cluster_moments, None, points))

    @property
    def _transform(self) -> FloatArray | None:
        """The matrix from z to the kernels' parameters, or None if it is the identity."""
        basis = self.auxiliary_basis
        return (
            None if basis is None or not len(basis) else np.vstack([np.eye(basis.shape[1]), basis])
        )

    def _open(self, clusters: Any) -> Any:
        return self.open_source(
            {
                "frequency_weights": self.sampling_design.frequency_weights,
                "sampling_weights": self.sampling_design.sampling_weights,
                "clusters": clusters,
            }
        )

    def _bind(self, kernel: Callable[..., Any]) -> Any:
        return bind_static(score_kernels.apply_score_kernel, kernel, self.family)

    def _build_args(self, inverse: FloatArray | None) -> tuple[Any, ...]:
        if inverse is None:
            return (self.auxiliary.T,)
        if (transform := self._transform) is not None:
            inverse = transform @ inverse @ transform.T
        return self.auxiliary.T, inverse.T if self.auxiliary.ndim > 1 else inverse[0]

    def _convert_sums(self, sums: Any) -> Any:
        """Transpose the symmetric sums so that the member axis is first, and apply the basis."""
        if isinstance(sums, list | tuple):
            return tuple(map(self._convert_sums, sums))
        sums = sums.T if self.auxiliary.ndim > 1 else np.asarray(sums)[None]
        if sums.ndim == 1 or (transform := self._transform) is None:
            return sums
        return sums @ transform if sums.ndim == 2 else transform.T @ sums @ transform


def open_score_sums(
    family: Family,
    row_data: RowData,
    auxiliary: FloatArray,
    sampling_design: SamplingDesign,
    basis: FloatArray | None = None,
) -> InMemoryScoreSums:
    """Return the score sums of one model, given `row_data` whose offset is its linear predictor."""
    coef_basis, auxiliary_basis = (
        (None, None) if basis is None else np.split(basis, [row_data.column_count])
    )
    row_data = (
        row_data if coef_basis is None else row_data._replace(x=row_data.x.change_basis(coef_basis))
    )

    def open_source(extras: Any) -> Any:
        return open_statistics_source(row_data._replace(extras=extras))

    return InMemoryScoreSums(open_source, family, auxiliary, sampling_design, auxiliary_basis)


def _finalize_cluster_sums(
    kernel: Any, finalize: Any, source: RowSource, auxiliary: Any, transform: Any
) -> list[Any]:
    pairs = (map(resolve_sums, pair) for pair in source.reduce_blocks(kernel, auxiliary))
    return [finalize(s if transform is None else s @ transform, w[..., 0]) for s, w in pairs]
