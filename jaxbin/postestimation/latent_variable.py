"""Standardized coefficients in the latent-variable form of the model.

In that form y = 1 where u < eta, and the inverse link is the distribution function of the error u.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.core.links import Link
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution import link_evaluation
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.wald import build_wald_columns


@lru_cache(maxsize=64)
@np.errstate(all="ignore")
def compute_error_moments(link: Link, shapes: tuple[float, ...]) -> FloatArray:
    """Integrate the moments of the latent error u of `link`.

    Returns:
        Shape (2, 1 + len(shapes)): the mean and the variance, each followed by its gradient with
        respect to `shapes`. All NaN if the variance does not exist.
    """
    t, step = np.linspace(-20, 20, 3072, retstep=True)
    eta = np.sinh(t)
    density, _, *by_shape = link_evaluation.compute_densities(link, eta, shapes)
    # After the sinh substitution, the trapezoid rule converges exponentially for a smooth density.
    weights = np.array([density, *by_shape]) * np.cosh(t) * step
    mass, mean, square = np.einsum("ki,ji->kj", eta ** np.c_[0:3], weights)
    variance = np.r_[square[0] - mean[0] ** 2, square[1:] - 2 * mean[0] * mean[1:]]
    is_finite = abs(mass[0] - 1) < 1e-3 and np.abs(eta**3 * density)[[0, -1]].max() < 1e-6
    return np.array([mean, variance]) * (1 if is_finite else np.nan)


def standardize_coefficients(
    model: Model, covariance: Covariance, kind: Any, level: float
) -> pd.DataFrame:
    """Return a table of the slopes divided by a standard deviation, with delta-method errors.

    With `kind="latent"` that is the latent variable's, and with "error" that of u alone. "full" is
    like "latent", and also multiplies each slope by its column's standard deviation.
    """
    kind = parse_choice("kind", kind, ("latent", "full", "error"))
    design, solution, column_count = (
        model.design,
        model.require_solution(),
        model.design.x.column_count,
    )
    link = model.link.tolerance_link
    moments = compute_error_moments(link, tuple(solution.shapes[: len(link.shapes)]))
    variance, *shape_gradient = np.pad(moments[1], (0, solution.shapes.size - len(link.shapes)))
    if np.isnan(variance) or not solution.estimated_mask[column_count:].all():
        raise InputError(
            f"The latent error of link {model.link.name!r} has no finite variance, or the data do "
            "not determine it. Compare models by their effects."
        )
    gradient, column_sds = np.r_[np.zeros(column_count), shape_gradient], np.ones(column_count)
    if kind != "error":
        if solution.separation is not None or not len(design.x):
            raise InputError(
                "The latent variable's variance is infinite under separation, and unknown without "
                "data. Use kind='error', or fit with firth=True."
            )
        data = model.evaluation_data
        groups, x = data.groups, data.covariates.build_matrix()
        eta = data.select_values(model.get_predictor())
        centered = (eta - groups.compute_mean(eta)) * (
            1 if groups.weights is None else groups.weights
        )
        variance += groups.compute_variance(eta)[0]
        cross_products = sum(centered[rows] @ block for rows, block in x.iterate_blocks())
        gradient[:column_count] = 2 * cross_products / groups.total_weights[0]
        if kind == "full":
            column_sds = np.sqrt(
                [groups.compute_variance(x.get_column(j))[0] for j in range(column_count)]
            )
    slopes = [j for j in range(column_count) if not design.constant or j != design.constant.column]
    scale = (column_sds / np.sqrt(variance))[slopes]
    shrinkage = np.outer(solution.coef[slopes], gradient / 2 / variance)
    gradients = np.eye(gradient.size)[slopes] - shrinkage
    estimates = solution.estimates[slopes] * scale
    errors = np.where(
        np.isfinite(estimates), covariance.compute_std_errors(gradients) * scale, np.nan
    )
    terms = [design.terms[j] for j in slopes]
    columns = build_wald_columns(estimates, errors, level, covariance.df)
    return pd.DataFrame({"term": terms} | columns)
