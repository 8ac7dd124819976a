"""Kernels that sum the scores and the information of fitted rows.

They use only `DesignBlock` products and the array API, so they run uncompiled on the host and
compiled on a device, for one model or for a batch. Each takes the `RowScores` of a block and
returns sums over its rows.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxbin.core.design_blocks import DenseBlock
from jaxbin.core.likelihood import (
    apply_chain_rule,
    differentiate_fitted_row,
    project_covariance,
    sum_forms,
)
from jaxbin.core.linalg import mirror_upper_triangle
from jaxbin.core.protocols import Family, Form, RowBlock, bind_static
from jaxbin.execution.design_matrix import is_sparse
from jaxbin.execution.segment_sums import sum_segments
from jaxbin.execution.sparse_columns import hstack_sparse
from jaxbin.families.poisson import Poisson

_MIN_OUTCOME_SHARE = 0.02
_MIN_LEVERAGE_GAP = 1e-9


class RowScores:
    """The derivatives of a block whose offset is the fitted linear predictor.

    A row with frequency weights is differentiated as a whole. A separated row, whose predictor is
    infinite, has derivatives of zero.
    """

    def __init__(self, family: Family, block: RowBlock, auxiliary: Any) -> None:
        self.family, self.point = family, (block.offset, *auxiliary)
        self.design, self.response, _, self.extras = block
        self.xp = block.offset.__array_namespace__()

    def differentiate(self, information: str) -> Any:
        """Return each row's gradient and Hessian with respect to its `Point`."""
        if self.family.is_quadratic:
            return self._differentiate_quadratic()
        function = bind_static(differentiate_fitted_row, self.family, information)
        return self.design.map_rows(function, self.point, self.response)

    @cached_property
    def expected(self) -> Any:
        """The gradient and the expected Hessian."""
        return self.differentiate("expected")

    @cached_property
    def log_probabilities(self) -> Any:
        """log p and log(1 - p), for the binomial family."""
        function = bind_static(type(self.family).compute_log_probabilities, self.family)  # type: ignore[attr-defined]
        return self.design.map_rows(function, *self.point)

    def divide_by_extra(self, name: str, values: Any = 1.0) -> Any:
        """Divide by the weights `extras[name]`, if there are any."""
        return values if self.extras[name] is None else values * invert_positive(self.extras[name])

    def sum_information(self, hessian: Form, weights: Any = 1.0) -> Any:
        return self._sum_forms(tuple(tuple(-weights * h for h in row) for row in hessian))

    def sum_outer_products(self, weights: Any) -> Any:
        gradient = self.expected[0]
        return self._sum_forms(tuple(tuple(a * b * weights for b in gradient) for a in gradient))

    def _differentiate_quadratic(self) -> Any:
        """Central differences are exact for a quadratic, and need no compilation."""
        evaluate: Any = self.family.compute_loglik_terms
        below, center, above = np.array([evaluate(eta) for eta in (-1.0, 0.0, 1.0)])
        slope, curvature = (
            sum(
                factor * values
                for factor, values in zip(factors, self.response, strict=True)
                if factor
            )
            for factors in ((above - below) / 2, above - 2 * center + below)
        )
        eta = self.xp.where(self.xp.isfinite(self.point[0]), self.point[0], 0.0)
        return (slope + curvature * eta,), ((curvature,),)

    def _sum_forms(self, form: Form) -> Any:
        total: Any = sum_forms(self.design, form)
        return mirror_upper_triangle(total) if isinstance(self.design, DenseBlock) else total


def apply_score_kernel(
    kernel: Callable[..., Any], family: Family, block: RowBlock, auxiliary: Any, *args: Any
) -> Any:
    """Adapt a function of `RowScores` to the `Kernel` signature, given its first two arguments."""
    return kernel(RowScores(family, block, auxiliary), *args)


def sum_information(kind: str, scores: RowScores) -> Any:
    """Return the "observed", "expected" or outer-product ("opg") information."""
    if kind == "opg":
        return scores.sum_outer_products(
            scores.divide_by_extra("sampling_weights", scores.divide_by_extra("frequency_weights"))
        )
    return scores.sum_information(scores.differentiate(kind)[1])


def sum_score_and_information(scores: RowScores) -> tuple[Any, Any]:
    """Return the score and the expected information."""
    gradient, hessian = scores.expected
    return apply_chain_rule(scores.design, gradient), scores.sum_information(hessian)


def get_row_score(index: int, scores: RowScores) -> Any:
    """Return each row's score in the coordinate `index` of its `Point`."""
    return scores.expected[0][index]


def compute_leverages(scores: RowScores, inverse: Any) -> Any:
    """Return the leverage of one copy of each row, given the inverse expected information."""
    pairs = zip(scores.expected[1], project_covariance(scores.design, inverse), strict=True)
    total = -sum(h * v for row in pairs for h, v in zip(*row, strict=True))
    return scores.divide_by_extra("frequency_weights", total)


def whiten_rows(scores: RowScores) -> Any:
    """Return the columns of `WhitenedRows`, for a block of one model that is on the host."""
    gradients, hessian = scores.expected
    weights = np.asarray(scores.response.weights, float)
    variances = 1.0
    if not scores.family.is_quadratic:
        log_p, log_q = scores.log_probabilities
        variances = np.exp(log_p if isinstance(scores.family, Poisson) else log_p + log_q)
    variances = variances * invert_positive(scores.divide_by_extra("frequency_weights", weights))
    root = np.sqrt(np.maximum(-hessian[0][0] * np.ones(weights.size), 0))
    # A row's information has rank one, so any nonzero row of it gives its root. An assay's control
    # has information only on the last shape.
    first, last = (gradients[0], *hessian[0][1:]), (gradients[-1], *hessian[-1][1:])
    gradient, *cross_terms = (np.where(root > 0, a, b) for a, b in zip(first, last, strict=True))
    inverse_root = invert_positive(
        np.where(root > 0, root, np.sqrt(np.maximum(-hessian[-1][-1], 0)))
    )
    rows = scores.design.scale_rows(root)  # type: ignore[attr-defined]
    design = rows.toarray() if is_sparse(rows) else rows[0]
    shapes = (-values * inverse_root for values in cross_terms)
    return np.column_stack([variances, gradient * inverse_root, design, *shapes])


def sum_meat(power: int, scores: RowScores, inverse: Any = None) -> Any:
    """Return the outer products of the scores, each divided by (1 - leverage) ** `power`."""
    weights = scores.divide_by_extra("frequency_weights")
    if power:  # A row with a leverage of 1 has no residual, and so adds nothing.
        gap = 1 - compute_leverages(scores, inverse)
        weights = weights * scores.xp.where(gap <= _MIN_LEVERAGE_GAP, 0, gap**-power)
    return scores.sum_outer_products(weights)


def sum_pearson_chi2(scores: RowScores) -> Any:
    return scores.design.sum_rows(
        compute_pearson_residuals(*scores.response, *scores.log_probabilities) ** 2
    )


def sum_outcome_surplus(scores: RowScores) -> list[Any]:
    """Return, for successes and for failures, their information less a share of its expectation.

    Each matrix is negative in the directions whose rows almost never have that outcome.
    """
    xp, inverse_trials = scores.xp, invert_positive(scores.response.weights)
    pairs = zip(scores.response, scores.log_probabilities, strict=True)
    weights = (
        n * inverse_trials - _MIN_OUTCOME_SHARE * xp.nan_to_num(xp.exp(log)) for n, log in pairs
    )
    return [scores.sum_information(scores.expected[1], values) for values in weights]


def sum_cluster_moments(scores: RowScores) -> list[list[Any]]:
    """Return the information weighted by 1, u, v and u² + v², for each cluster dimension.

    `extras["clusters"]` has, for each dimension, each row's cluster as a point (u, v).
    """
    hessian = scores.expected[1]
    unweighted = scores.sum_information(hessian)
    return [
        [unweighted, *(scores.sum_information(hessian, w) for w in (u, v, u**2 + v**2))]
        for u, v in scores.extras["clusters"]
    ]


def sum_cluster_scores(cluster_counts: tuple[int, ...], scores: RowScores) -> list[Any]:
    """For each array of codes in `extras["clusters"]`, return each cluster's score and weight."""
    gradient, weights = scores.expected[0], _as_column(scores.response.weights)
    rows = scores.design.scale_rows(gradient[0])  # type: ignore[attr-defined]
    if auxiliary := [_as_column(values) for values in gradient[1:]]:
        is_dense = not is_sparse(rows)
        rows = (
            scores.xp.concat([rows, *auxiliary], axis=2)
            if is_dense
            else hstack_sparse([rows, *(a[0] for a in auxiliary)])
        )
    return [
        [sum_segments(values, _as_column(codes)[..., 0], count) for values in (rows, weights)]
        for codes, count in zip(scores.extras["clusters"], cluster_counts, strict=True)
    ]


def compute_pearson_residuals(successes: Any, failures: Any, log_p: Any, log_q: Any) -> Any:
    """Return (k - mp) / sqrt(mp(1 - p)), in a form that is accurate in both tails."""
    xp = log_p.__array_namespace__()
    with np.errstate(all="ignore"):
        root_odds = xp.exp(xp.clip(log_p - log_q, -1400, 1400) / 2)
        trials = successes.astype(float, copy=False) + failures
        residuals = (successes / root_odds - failures * root_odds) / xp.sqrt(trials)
    return residuals if xp is np and trials.all() else xp.where(trials > 0, residuals, 0)


def invert_positive(values: Any) -> Any:
    """Return 1 / `values` where they are positive, and zero elsewhere."""
    return 1 / values.__array_namespace__().where(values > 0, values, np.inf)


def _as_column(values: Any) -> Any:
    """Convert (rows,) or (rows, members) to (members, rows, 1)."""
    return values.T.reshape(-1, len(values), 1)
