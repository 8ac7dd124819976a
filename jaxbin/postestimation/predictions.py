"""Predictions, with standard errors and intervals, for the fitted rows or for new data."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.core.links import LINKS, MAX_CONTROL_PREDICTOR, Link
from jaxbin.data.design import EncodedRows
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution import link_evaluation
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.sources.uncompiled import split_row_blocks
from jaxbin.execution.threads import map_parallel
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.wald import compute_critical_value

SERIES_NAMES = {"response": "probability", "link": "linear_predictor"}  # By `scale`.
_COLUMNS = pd.Index(["estimate", "std_error", "conf_low", "conf_high"], dtype=object)


def compute_predictions(model: Model, data: Any, offset: Any, scale: str) -> pd.Series:
    """Return a prediction for each row of `data`, with NaN where a row has missing values.

    Args:
        data: New rows, or None for those that were passed to the fit.
        offset: The rows' offset, as passed to the public method.
        scale: "response" for probabilities, or "link" for the linear predictor.
    """
    require_scale(scale)
    model = model.materialize_rows() if data is None else model
    if _is_fitted_data(model, data, offset):
        values = model.get_predictor() if scale == "link" else model.get_fitted_values().p
        values = _restore_control_limits(values)
        return pd.Series(values, model.design.labels, name=SERIES_NAMES[scale], copy=False)
    rows, eta = _encode_rows(model, data, offset)
    values = np.full(rows.complete_mask.size, np.nan)
    if scale != "link" and eta.size:
        blocks = split_row_blocks(eta.size, 1)
        eta = np.concatenate(
            map_parallel(lambda b: _evaluate_link(model, eta[b], eta.size)[0], blocks)
        )
    values[rows.complete_mask] = _restore_control_limits(eta)
    return pd.Series(values, rows.labels, name=SERIES_NAMES[scale], copy=False)


def build_prediction_table(
    model: Model,
    covariance: Covariance,
    data: Any,
    offset: Any,
    scale: str,
    interval: str,
    level: float,
) -> pd.DataFrame:
    """Return `compute_predictions` with standard errors and confidence limits, as a frame.

    `compute_intervals` describes `interval` and `level`.
    """
    require_scale(scale)
    model = model.materialize_rows() if data is None else model
    interval = parse_choice("interval", interval, ("link", "delta"))
    rows, eta = _encode_rows(model, data, offset)
    table = compute_intervals(model, covariance, rows.x, eta, scale, interval, level)
    if not rows.complete_mask.all():
        complete_table, table = table, np.full((4, rows.complete_mask.size), np.nan)
        table[:, rows.complete_mask] = complete_table
    return pd.DataFrame(table.T, rows.labels, _COLUMNS.view(), copy=False)


def compute_intervals(
    model: Model,
    covariance: Covariance,
    x: DesignMatrix,
    eta: FloatArray,
    scale: str,
    interval: str,
    level: float,
) -> FloatArray:
    """Return the estimates, standard errors, lower limits and upper limits, with shape (4, rows).

    Args:
        x: The rows' design matrix.
        eta: Their linear predictors, of shape (rows,).
        scale: "response" or "link".
        interval: "link" to transform the limits of `eta`, or "delta" for symmetric limits of p.
        level: The confidence level.
    """
    z_values = compute_critical_value(level, covariance.df) * np.array([[0.0], [-1.0], [1.0]])
    table, shapes = np.empty((4, eta.size)), model.solution.shapes
    if model.link.natural_response is not None and scale != "link":
        p, density, *shape_gradients = _evaluate_link(model, eta, eta.size)
        gradients = np.column_stack([x.read(slice(None)) * density[:, None], *shape_gradients])
        errors = covariance.compute_std_errors(gradients) + 0 * eta
        margins = z_values[2] * errors
        if interval == "delta":
            return np.array([p, errors, p - margins, p + margins])
        return np.array([p, errors, *compute_link_interval(model.link, shapes, p, margins)])
    is_sparse = x.is_sparse and covariance.basis is None and not shapes.size

    def fill_block(rows: slice) -> None:
        gradients = x.take(rows).to_sparse() if is_sparse else x.read(rows)
        block_eta, out = eta[rows], table[:, rows]
        if shapes.size:  # Express a shape's effect on p as the equivalent shift in eta.
            _, density, *shape_gradients = _evaluate_link(model, block_eta, eta.size)
            shifts = np.where((density > 0) & (scale != "link"), shape_gradients / density, 0)
            gradients = np.hstack([gradients, shifts.T])
        # Adding 0 * eta makes the standard error NaN where eta is infinite.
        std_errors = covariance.compute_std_errors(gradients).ravel() + 0 * block_eta
        points = block_eta + z_values * std_errors
        points[0] = block_eta
        if scale == "link":
            out[[0, 2, 3]], out[1] = _restore_control_limits(points), std_errors
            return
        points = points if interval == "link" else points[:1]
        p, density, *_ = _evaluate_link(model, points, len(points) * eta.size)
        if model.link.has_likelihood:  # A limit may be outside the domain of the link.
            p[1:] = p[1:].clip(0, 1)
        out[0], out[1] = p[0], density[0] * std_errors + 0 * p[0]
        out[2:] = p[1:] + 0 * p[0] if interval == "link" else out[0] + z_values[1:] * out[1]

    map_parallel(fill_block, split_row_blocks(eta.size, x.column_count, is_sparse))
    return table


def compute_link_interval(
    link: Link, shapes: Any, estimates: FloatArray, margins: FloatArray
) -> FloatArray:
    """Return the bounds, shape (2, estimates), of delta-method intervals built on the link scale.

    Unlike `estimates ± margins`, the fallback where the link gives NaN, they lie within [0, 1].
    The exceptions are an estimate outside that range, and a modified Poisson regression.
    """
    if link.natural_response is not None:  # Its own scale ends at the rate, which is uncertain.
        link, shapes = LINKS["logit"], np.zeros(0)
    shifts = np.array([-margins, margins])
    with np.errstate(all="ignore"):
        eta = link_evaluation.invert_link(link, estimates, shapes)
        density = link_evaluation.compute_probabilities(link, eta, shapes)[1]
        bounds = link_evaluation.compute_probabilities(link, eta + shifts / density, shapes)[0]
    bounds = np.where(np.isnan(bounds), estimates + shifts, bounds)
    is_probability = (estimates >= 0) & (estimates <= 1 + 1e-12) & link.has_likelihood
    return np.where(is_probability, bounds.clip(0, 1), bounds)


def require_scale(scale: str) -> None:
    """Raise `InputError` unless `scale` is "response" or "link"."""
    if scale not in tuple(SERIES_NAMES):
        raise InputError(
            f"scale={scale!r} is not known. Use 'response' for probabilities, or 'link' for the "
            "linear predictor."
        )


def _restore_control_limits(values: FloatArray) -> FloatArray:
    """Return a copy of `values`, with -inf for the linear predictors of an assay's controls."""
    return np.where(values < MAX_CONTROL_PREDICTOR, -np.inf, values)


def _is_fitted_data(model: Model, data: Any, offset: Any) -> bool:
    """Return whether the requested rows are exactly those that the fit used."""
    if data is None and not len(model.design.x) and model.solution.failure is None:
        raise InputError("This model has no data of its own. Pass the rows to predict as newdata.")
    return data is None and offset is None and model.design.used_mask is None


def _encode_rows(model: Model, data: Any, offset: Any) -> tuple[EncodedRows, FloatArray]:
    """Return the encoded rows of `data`, and the linear predictors of the complete ones."""
    design, solution = model.design, model.solution
    if _is_fitted_data(model, data, offset):
        rows = EncodedRows(design.x, design.offset, np.ones(len(design.x), bool), design.labels)
        return rows, model.get_predictor()
    if data is None:
        model.require_unchanged()
    rows = design.encoder.encode(data, offset)
    return rows, solution.compute_predictor(rows.x, rows.offset) if len(rows.x) else np.empty(0)


def _evaluate_link(model: Model, eta: FloatArray, total_size: int) -> FloatArray:
    """Return p and its derivatives by `eta` and each shape, as (2 + shapes, *eta.shape).

    p is NaN where it depends on a shape that was not estimated, and where a point estimate exceeds
    1 under a nonlinear link. If `eta` has two axes, the point estimates are `eta[0]`.
    `total_size` is the size of `eta` over all blocks.
    """
    solution = model.solution
    values = link_evaluation.compute_probabilities(model.link, eta, solution.shapes, total_size)
    if (unestimated_mask := ~solution.estimated_mask[solution.kept_mask.size :]).any():
        values[0, values[2:][unestimated_mask].any(axis=0)] = np.nan
    if model.link.has_likelihood:
        estimates = values[0] if eta.ndim == 1 else values[0, 0]
        estimates[(estimates < 0) | (estimates > 1)] = np.nan
    return values
