"""Models fitted by least squares: the linear probability model, and minimum chi-square."""

from dataclasses import replace

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.links import LINEAR, Link
from jaxbin.core.protocols import scale_response
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.design import Design
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.link_evaluation import compute_probabilities, invert_link
from jaxbin.execution.row_data import RowData
from jaxbin.families.least_squares import LeastSquares, WeightedOutcomes
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_kernels import invert_positive, sum_score_and_information
from jaxbin.fitted.score_sums import open_score_sums
from jaxbin.inference.covariance import Covariance, compute_score_covariance, get_solver_covariance
from jaxbin.inference.replicate_covariance import FactorSource, apply_replicates
from jaxbin.inference.sandwich import InverseInformation, invert_active
from jaxbin.solvers.recovery import require_column_space
from jaxbin.solvers.solution import EMPTY_LOG, Solution

# A first-step probability outside (0, 1) is clipped to this distance from 0 or 1.
CLIP_MARGIN = 0.01
_BOUNDARY_TOLERANCE = 1e-9  # A fitted value this close to 0 or 1 counts as equal to it.
_MAX_VARIANCE_INFLATION = 1e6


def _solve_least_squares(design: Design, outcomes: WeightedOutcomes) -> Solution:
    """Solve the weighted normal equations, in a whitened basis if they are ill-conditioned."""
    offset = np.broadcast_to(0.0, len(design.x)) if design.offset is None else design.offset
    row_data = RowData(design.x, outcomes, offset)

    def sum_moments(basis: FloatArray | None) -> tuple[FloatArray, FloatArray]:
        """Return X'WX and X'W(y - offset), for the design times `basis`."""
        sums = open_score_sums(LeastSquares(), row_data, np.zeros(0), SamplingDesign(), basis)
        score, information = sums.reduce(sum_score_and_information)
        return information[0], score[0]

    kept_mask = np.ones(design.x.column_count, bool)
    information, score = sum_moments(None)
    inverse = invert_active(information[None], kept_mask[None])[0]
    if (inverse.diagonal() * information.diagonal()).max() < _MAX_VARIANCE_INFLATION:
        return Solution(inverse @ score, inverse, np.nan, EMPTY_LOG, kept_mask)
    space = require_column_space(design)
    information, score = sum_moments(space.whitener)
    root = space.whitener @ np.linalg.inv(np.linalg.cholesky(information)).T
    beta = space.whitener @ np.linalg.solve(information, score)
    return Solution(
        beta, root @ root.T, np.nan, EMPTY_LOG, space.kept_mask, space.aliases, root=root
    )


def fit_linear_probability(
    design: Design, two_step: bool
) -> tuple[Model, FloatArray | None, float]:
    """Fit the linear probability model, reweighting by 1 / (p (1 - p)) if `two_step` is true.

    Returns:
        The model, the second step's weights of shape (rows,) or None, and the number of
        observations whose first-step probability was clipped.
    """
    outcomes = design.response.weighted_outcomes
    model = Model(design, LINEAR, _solve_least_squares(design, outcomes))
    if not two_step:
        return model, None, 0
    p = np.nan_to_num(model.get_fitted_values().p, nan=0.5)
    clipped_mask = np.minimum(p, 1 - p) < _BOUNDARY_TOLERANCE
    p = np.where(clipped_mask, p.clip(CLIP_MARGIN, 1 - CLIP_MARGIN), p)
    precision = 1 / (p * (1 - p))
    model = Model(design, LINEAR, _solve_least_squares(design, scale_response(outcomes, precision)))
    return model, precision, float(design.response.compute_frequencies()[clipped_mask].sum())


def compute_linear_covariance(
    model: Model, vcov_options: CovarianceOptions, precision: FloatArray | None, extra_rank: int = 0
) -> Covariance:
    """Return the covariance of a linear probability model with row weights `precision`, if any.

    `extra_rank` is as in `compute_covariance`.
    """
    unscaled = get_solver_covariance(model.solution, vcov_options)
    bread, basis = unscaled.inner, unscaled.basis
    if not vcov_options.is_sandwich:
        return replace(
            unscaled, inner=bread * compute_residual_variance(model, precision, extra_rank)
        )
    sums = model.build_in_memory_sums(basis=basis, precision=precision)
    active_mask = bread.diagonal()[None] > 0
    inverses = InverseInformation(sums, active_mask, {"expected": bread[None]}, basis)
    covariance = compute_score_covariance(
        model, inverses, vcov_options, "least squares", extra_rank
    )

    def refit_replicate(factors: FloatArray) -> FloatArray:
        design = model.design.select_columns(kept_mask)
        successes, failures = scale_response(design.response.counts, factors)
        response = replace(design.response, successes=successes, failures=failures)
        refitted = fit_linear_probability(replace(design, response=response), precision is not None)
        estimates = np.full(kept_mask.size, np.nan)
        estimates[kept_mask] = replace(refitted[0].solution, shares_coding=True).estimates
        return estimates

    def refit_replicates(count: int, get_factors: FactorSource) -> FloatArray:
        return np.array(
            [refit_replicate(get_factors(index)[0]) for index in np.arange(count)[:, None]]
        )

    kept_mask = model.solution.kept_mask
    return apply_replicates(model, covariance, refit_replicates)


def compute_residual_variance(
    model: Model, precision: FloatArray | None, extra_rank: int = 0
) -> float:
    """Return the residual variance, with row weights `precision`, if any.

    It is the variance of one trial, so that grouped and ungrouped data agree.
    """
    response, p = model.design.response, np.nan_to_num(model.get_fitted_values().p)
    if response.fractional:
        trials = response.compute_trials()
        squares = (response.successes - trials * p) ** 2 * invert_positive(trials)
    else:
        squares = response.successes * (1 - p) ** 2 + response.failures * p**2
    df = sum(response.totals) - model.solution.rank - extra_rank
    sum_of_squares = (squares if precision is None else squares * precision).sum()
    return float(sum_of_squares / df) if df > 0 else np.nan


def count_out_of_range(model: Model) -> tuple[float, float]:
    """Return the numbers of observations whose fitted value is below 0, and above 1."""
    p, counts = model.get_fitted_values().p, model.design.response.compute_frequencies()
    is_below, is_above = p < -_BOUNDARY_TOLERANCE, p > 1 + _BOUNDARY_TOLERANCE
    return float(counts[is_below].sum()), float(counts[is_above].sum())


def fit_minimum_chi2(design: Design, link: Link) -> tuple[Model, float, float]:
    """Fit Berkson's estimator: weighted least squares on the link of the observed proportions.

    Returns:
        The model, the minimized chi-square, and the number of proportions of 0 or 1, each of
        which was adjusted by half a trial.
    """
    response = design.response
    successes, failures = response.compute_raw_counts()
    trials = np.maximum(successes + failures, 1)
    if link.shapes:
        raise InputError(
            f"Link {link.name!r} has shapes to estimate, so the proportions cannot be transformed "
            "before the fit. Fix the shapes, or use jb.fit."
        )
    if trials.max() < 2:
        raise InputError(
            "Minimum chi-square needs proportions of many trials, and each row has one. Pass "
            "trials=, group the rows with jb.to_grouped, or use jb.fit."
        )
    proportions = np.clip(successes, 0.5, trials - 0.5) / trials
    eta = invert_link(link, proportions, ())
    if (invalid_mask := np.isnan(eta) & (response.compute_frequencies() > 0)).any():
        raise InputError(
            f"The proportion {proportions[invalid_mask.argmax()]:.3g} is outside the range of link "
            f"{link.name!r}, so it cannot be transformed. Use jb.fit."
        )
    eta = np.nan_to_num(eta)
    density = compute_probabilities(link, eta, ())[1]
    weights = response.compute_trials() * density**2 / (proportions * (1 - proportions))
    model = Model(
        design, link, _solve_least_squares(design, WeightedOutcomes(weights, weights * eta))
    )
    chi2 = float(np.nansum(weights * (eta - model.get_predictor()) ** 2))
    return model, chi2, float(response.compute_frequencies()[successes * failures == 0].sum())
