"""Rao's score statistics, with the expected information."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.array_types import FloatArray
from jaxbin.core.links import find_finite_predictors
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import sum_score_and_information
from jaxbin.solvers.rank import compute_column_space

_RANK_TOLERANCE = 1e-11


def build_stukel_columns(model: Model) -> FloatArray:
    """Return Stukel's regressors max(eta, 0)² and min(eta, 0)², with shape (rows, 2).

    Unless rows are separated, the constant and linear components are projected out, since the
    model's columns already span them. A column that then holds only rounding error is set to zero.
    """
    design, eta = model.design, model.get_predictor()
    finite_mask = find_finite_predictors(eta)
    eta = np.where(finite_mask, eta, 0)
    linear = eta if design.offset is None else eta - design.offset * finite_mask
    if design.constant is not None:
        linear = linear - linear.mean()
    columns = np.stack([np.maximum(eta, 0) ** 2, np.minimum(eta, 0) ** 2])
    for column in columns if model.solution.separation is None and linear.any() else ():
        magnitude = np.abs(column).max()
        column -= column.mean() if design.constant is not None else 0
        column -= linear * (np.einsum("i,i", column, linear) / np.einsum("i,i", linear, linear))
        column *= np.abs(column).max() > _RANK_TOLERANCE * magnitude
    return columns.T


class ScoreStatistic(NamedTuple):
    """A score statistic, and the rank of the information matrix in its quadratic form."""

    value: float
    rank: int


def score_added_columns(model: Model, x: DesignMatrix) -> tuple[ScoreStatistic, ScoreStatistic]:
    """Return the score statistics of all of the columns of `x`, and of the model's columns only.

    `x` consists of the model's columns followed by at least one added column.
    """
    solution, column_count, root = model.solution, model.design.x.column_count, model.solution.root
    added_count, param_count = x.column_count - column_count, solution.params.size
    basis = np.eye(param_count)[:, solution.inverse.diagonal() > 0] if root is None else root
    # The extended parameters are ordered as coefficients, added coefficients, link shapes.
    order = np.r_[:column_count, param_count : param_count + added_count, column_count:param_count]
    basis = block_diag(basis, np.eye(added_count))[order]
    score, information = _sum_scores(model, x, None if root is None else basis)
    if root is None:
        score, information = score @ basis, basis.T @ information @ basis
    base = _compute_statistic(score[:-added_count], information[:-added_count, :-added_count])
    return _compute_statistic(score, information), base


def score_restricted_fit(model: Model, is_well_conditioned: bool, fix_shapes: bool) -> float:
    """Return the score statistic of the full design at a restricted solution.

    Args:
        model: The full design, with the solution under the null hypothesis.
        is_well_conditioned: If false, the design is whitened first.
        fix_shapes: Whether to omit the link's shapes from the score and the information.
    """
    x, identity, basis = model.design.x, np.eye(model.solution.shapes.size), None
    if not is_well_conditioned or fix_shapes:
        informative_mask = model.design.row_data.present_mask & np.isfinite(model.get_predictor())
        whitener = compute_column_space(x, informative_mask).whitener
        basis = block_diag(whitener, identity[:, :0] if fix_shapes else identity)
    return _compute_statistic(*_sum_scores(model, x, basis)).value


def _sum_scores(model: Model, x: DesignMatrix, basis: FloatArray | None) -> tuple[Any, Any]:
    """Return the score and the expected information of `x`, in the coordinates of `basis`."""
    score, information = model.build_in_memory_sums(x, basis).reduce(sum_score_and_information)
    return score[0], information[0]


def _compute_statistic(score: FloatArray, information: FloatArray) -> ScoreStatistic:
    """Return `score @ inv(information) @ score`, omitting the null space of `information`."""
    scale = np.sqrt(information.diagonal())
    scale = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    kept_mask = values > _RANK_TOLERANCE
    components = (score / scale) @ vectors[:, kept_mask]
    return ScoreStatistic(float(components**2 @ (1 / values[kept_mask])), int(kept_mask.sum()))
