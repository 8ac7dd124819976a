"""Corrections of the incidental-parameter bias of a fit with absorbed effects."""

from dataclasses import replace

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.data.design import Design
from jaxbin.data.groups import Grouping
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError, InputError
from jaxbin.solvers.grouped.absorbed import solve_absorbed
from jaxbin.solvers.grouped.within import WithinRegression
from jaxbin.solvers.preconditioning import compute_covariance_root
from jaxbin.solvers.solution import Solution

_MAX_BIAS_SHARE = 0.5


def correct_bias(design: Design, options: Options, solution: Solution) -> Solution:
    """Return the corrected coefficients, with the effects and the information refitted at them.

    A separated `solution` is a limit, and is returned unchanged.
    """
    assert design.grouping is not None
    if solution.separation is not None or not solution.rank:
        return solution
    if design.grouping.spec.bias_correction == "analytical":
        if (bias := estimate_bias(design, options.link, solution)) is None:
            raise ConvergenceError(
                "The analytical bias correction would remove most of the estimates, so its "
                "expansion does not hold: the groups are too small for effects this strong. Use "
                "jb.fit_conditional."
            )
        coef = solution.coef - bias
    else:
        coef = solution.coef - _estimate_jackknife_bias(design, options, solution)
    no_columns = design.select_columns(np.zeros(coef.size, bool))
    refit = solve_absorbed(
        replace(no_columns, offset=design.row_data.compute_predictor(coef)), options
    )
    assert refit.groups is not None
    within = WithinRegression(design, options.link, refit.groups.eta, "observed")
    root, inverse = _invert_within(within, solution)
    return replace(
        solution,
        params=coef,
        inverse=root @ inverse @ root.T,
        root=None if solution.root is None else root @ np.linalg.cholesky(inverse),
        loglik=refit.loglik,
        groups=refit.groups._replace(is_corrected=True),
    )


def estimate_bias(design: Design, link: Link, solution: Solution) -> FloatArray | None:
    """Return the analytical estimate of the coefficients' bias, or None if it is implausible.

    Even in groups of two, the bias of a logit is only half of its estimates.
    """
    assert solution.groups is not None
    within = WithinRegression(design, link, solution.groups.eta, "expected")
    root, inverse = _invert_within(within, solution)
    score = within.compute_score_biases() @ within.residuals
    bias = root @ inverse @ root.T @ score
    # Both sizes are squared, in standard errors.
    size = within.derivatives.weight @ (within.residuals @ solution.coef) ** 2
    return bias if bias @ score <= max(_MAX_BIAS_SHARE**2 * size, 4.0) else None


def _invert_within(within: WithinRegression, solution: Solution) -> tuple[FloatArray, FloatArray]:
    """Return a basis of the estimated coefficients, and the inverse information in it."""
    root = compute_covariance_root(solution)
    columns = within.residuals @ root
    return root, np.linalg.inv(columns.T * within.derivatives.weight @ columns)


def _estimate_jackknife_bias(design: Design, options: Options, solution: Solution) -> FloatArray:
    """Halving each level of a factor doubles the bias that is due to that factor."""
    grouping = (design := design.expand_frequencies()).grouping
    assert grouping is not None
    if len(grouping.codes) > 2:
        raise InputError(
            "The jackknife takes one or two factors. Use bias_correction='analytical'."
        )
    design, bias = design.select_columns(solution.kept_mask), np.zeros(solution.coef.size)
    for factor, name in enumerate(grouping.spec.names):
        first_mask = _split_levels(grouping, factor)
        for mask in (first_mask, ~first_mask):
            try:
                estimates = solve_absorbed(
                    design.take_rows(np.flatnonzero(mask)), options
                ).estimates
            except InputError, ConvergenceError:
                estimates = np.array(np.nan)
            if not np.isfinite(estimates).all():
                raise InputError(
                    f"Half of the rows of each {name!r} do not determine every coefficient, so "
                    "there is no jackknife. Use bias_correction='analytical'."
                )
            bias[solution.kept_mask] += (estimates - solution.coef[solution.kept_mask]) / 2
    return bias


def _split_levels(grouping: Grouping, factor: int) -> Mask:
    """Return the first half of each level's rows, ordered by the other factor or as given."""
    codes, keys = grouping.codes[factor], []
    if len(grouping.codes) > 1:
        ranks = np.argsort(grouping.levels[1 - factor].argsort())
        keys = [ranks[grouping.codes[1 - factor]]]
    sizes, positions = np.bincount(codes), np.empty(codes.size, np.intp)
    positions[np.lexsort([*keys, codes])] = np.arange(codes.size)
    return positions < (sizes.cumsum() - sizes // 2)[codes]
