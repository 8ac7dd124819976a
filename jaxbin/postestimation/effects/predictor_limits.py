"""The limits of many rows' linear predictors, for a fit that is separated or aliased."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray
from jaxbin.data.variables.counterfactuals import ColumnsByIndex
from jaxbin.execution.design_matrix import is_sparse, to_castable
from jaxbin.execution.threads import split_range
from jaxbin.solvers.separation.member_cones import MemberCones
from jaxbin.solvers.solution import Solution

_MAX_PATTERNS = 256  # A block of rows with more distinct patterns is not worth caching.


class PredictorLimits:
    """Computes what separation and aliasing add to a row's predictor: 0, ±inf or NaN.

    A limit depends on only a few columns, whose patterns of values tend to repeat, so the limits
    are cached. The key of a pattern is its dot product with a vector of irrational weights.

    Args:
        extra_column_count: The number of columns after the model's, which are ignored.
    """

    def __init__(self, solution: Solution, extra_column_count: int = 0) -> None:
        self._solution, self._cache = solution, dict[float, float]()
        mask = solution.limit_dependent_mask
        weights = mask * np.sqrt(np.arange(mask.size) + np.pi)
        self._weights = np.r_[weights, np.zeros(extra_column_count)]

    @classmethod
    def from_solution(cls, solution: Solution, extra_column_count: int = 0) -> Self | None:
        """Return the limits of `solution`, or None if it is neither separated nor aliased."""
        return None if solution.is_regular else cls(solution, extra_column_count)

    def select_jobs(self, job_indices: IndexArray) -> Self:
        """Return the limits of some jobs, which all share these."""
        return self

    def compute(
        self, x: Any, columns: list[int], settings: Sequence[ColumnsByIndex], stop_at_nan: bool
    ) -> FloatArray:
        """Return the limits of the rows of `x` at each setting, shape (settings, rows).

        Args:
            x: A dense or sparse matrix of shape (rows, columns).
            columns: The columns to set to zero before a setting is applied.
            settings: New values of some columns, each of shape (rows,) or (1,).
            stop_at_nan: Whether to leave the remaining rows NaN once a limit is NaN. That is
                valid if all rows enter the same average, which one NaN determines.
        """
        weights, result = self._weights.copy(), np.empty((len(settings), x.shape[0]))
        weights[columns] = 0
        base_keys = x @ weights if is_sparse(x) else np.einsum("np,p->n", x, weights)
        for row_limits, setting in zip(result, settings, strict=True):
            keys = base_keys + sum(self._weights[j] * np.nan_to_num(v) for j, v in setting.items())
            keys, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
            is_cacheable = len(keys) <= _MAX_PATTERNS
            if is_cacheable and all(key in self._cache for key in keys):
                row_limits[:] = np.array([self._cache[key] for key in keys])[inverse]
                continue
            patterns = _apply_setting(x, first_rows, columns, setting)
            limits, column_count = np.full(len(keys), np.nan), self._solution.kept_mask.size
            for chunk in split_range(0, len(keys), _MAX_PATTERNS):
                limits[chunk] = self._solution.compute_limits(patterns[chunk, :column_count])
                if stop_at_nan and np.isnan(limits[chunk]).any():
                    break
            row_limits[:] = limits[inverse]
            if is_cacheable:
                self._cache.update(zip(keys, limits, strict=True))
        return result


class MemberLimits(NamedTuple):
    """The counterpart of `PredictorLimits` for jobs that are different members of a batch."""

    cones: MemberCones  # One for each job.

    def select_jobs(self, job_indices: IndexArray) -> MemberLimits:
        return MemberLimits(self.cones.take(job_indices))

    def compute(
        self, x: Any, columns: list[int], settings: Sequence[ColumnsByIndex], stop_at_nan: bool
    ) -> FloatArray:
        """As `PredictorLimits.compute`, where `x` has the same number of rows for each job."""
        rows, shape = np.arange(x.shape[0]), (len(self.cones.coef), -1, x.shape[1])
        patterns = (_apply_setting(x, rows, columns, setting) for setting in settings)
        return np.array([self.cones.compute_limits(p.reshape(shape)).ravel() for p in patterns])


def _apply_setting(
    x: Any, rows: IndexArray, columns: list[int], setting: ColumnsByIndex
) -> FloatArray:
    """Return a dense copy of `x[rows]`, with `columns` set to zero and then `setting` applied."""
    patterns = to_castable(x[rows])
    patterns[:, columns] = 0
    for j, values in setting.items():
        patterns[:, j] = np.nan_to_num(values if len(values) == 1 else values[rows])
    return patterns
