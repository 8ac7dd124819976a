"""Public functions that build a model without the binomial likelihood."""

from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from jaxbin.api.single import check_fractions, get_caller_scope, warn_if_separated
from jaxbin.core.links import LINEAR, POISSON, Link
from jaxbin.data.covariance_options import CovarianceOptions, Vcov
from jaxbin.data.groups import GroupKind
from jaxbin.data.options import Options, SurveyDataOptions, parse_link, require_known_options
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.placement import Devices
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance, get_solver_covariance, require_estimable
from jaxbin.inference.linear_models import fit_linear_probability, fit_minimum_chi2
from jaxbin.results.fit_builder import build_fit
from jaxbin.results.linear import LinearFit, MinChi2Fit, estimate_linear_covariance
from jaxbin.results.regression import Regression
from jaxbin.results.risk_ratio import RiskRatioFit
from jaxbin.solvers.single_fit import select_devices, solve_model
from jaxbin.solvers.solution import EMPTY_LOG, Solution
lazy from jaxbin.data.formula import published_design
lazy from jaxbin.data.formula.design_builder import build_formula_design
lazy from jaxbin.data.formula.group_terms import parse_groups
lazy from jaxbin.data.formula.grouped_design import build_grouped_design, require_supported_options


def fit_lpm(
    formula: str,
    data: Any,
    method: Literal["ols", "wls"] = "ols",
    *,
    vcov: Vcov | None = None,
    df: float | None = None,
    **options: Unpack[SurveyDataOptions],
) -> LinearFit | Any:
    """Fit a linear probability model by least squares.

    Args:
        formula: The model formula, as in `jb.fit`.
        data: A pandas, polars or pyarrow frame.
        method: `"ols"`, or `"wls"` to refit with weights 1/(p(1 - p)) from the OLS fitted values
            p. A value of p outside (0, 1) is set to 0.01 or 0.99.
        vcov: The covariance estimator, as in `jb.fit`. The default is `"HC1"` for OLS, and the
            classical least-squares covariance for WLS.
        df: The degrees of freedom of t and F tests, as in `jb.fit`.
        **options: `event`, `trials`, `failures`, `offset`, `freq_weights`, `sampling_weights`,
            `cluster` and the options for surveys, as in [`jb.fit`][jaxbin.fit].

    Returns:
        A `LinearFit` or, for `"y ~ x | id + year"`, a `FixedEffectsFit`.

    Examples:
        >>> import jaxbin as jb
        >>> line = jb.fit_lpm("killed ~ log_dose", jb.datasets.beetles(), trials="exposed")
        >>> line.coef.round(2).to_dict(), line.n_outside
        ({'Intercept': -8.96, 'log_dose': 5.33}, 1)
    """
    require_known_options(options, [*SurveyDataOptions.__annotations__, "method", "vcov", "df"])
    is_wls = parse_choice("method", method, ("ols", "wls")) == "wls"
    spec = parse_groups(formula, {})
    if spec is not None and (is_wls or spec.kind is not GroupKind.ABSORBED):
        raise InputError("With groups, jb.fit_lpm needs method='ols' and the form 'y ~ x | id'.")
    design = build_grouped_design(formula, spec, data, options, get_caller_scope())
    check_fractions(design.response.fractional, {**options, "vcov": vcov}, design)
    if spec is not None:
        variance = CovarianceOptions.from_arguments("expected", vcov or "HC1", df=df)
        devices = select_devices(Devices.from_option(None), design)
        parsed = Options(LINEAR, variance=variance, devices=devices)
        require_supported_options(spec, parsed)
        require_estimable(design, variance, solution := solve_model(design, parsed))
        return build_fit(design, parsed, solution)
    model, wls_weights, clipped_count = fit_linear_probability(design, is_wls)
    covariance = estimate_linear_covariance(model, vcov, df, wls_weights)
    return LinearFit(model, covariance, wls_weights, clipped_count)


def fit_risk_ratio(
    formula: str,
    data: Any,
    *,
    vcov: Vcov | None = None,
    df: float | None = None,
    **options: Unpack[SurveyDataOptions],
) -> RiskRatioFit:
    """Estimate risk ratios by Zou's modified Poisson regression, with robust standard errors.

    Unlike `jb.fit` with `link="log"`, it does not constrain the fitted risks to be at most 1.

    Args:
        formula: The model formula, as in `jb.fit`.
        data: A pandas, polars or pyarrow frame.
        vcov: A sandwich estimator, as in `jb.fit`. The default is `"robust"`.
        df: The degrees of freedom of t and F tests, as in `jb.fit`.
        **options: The options for outcomes, weights, clusters and surveys, as in `jb.fit_lpm`.

    Returns:
        The fitted model, whose coefficients are log risk ratios.

    Examples:
        >>> import jaxbin as jb
        >>> data = {"ill": [1, 0, 1, 0], "exposed": [0, 0, 1, 1], "count": [20, 80, 60, 40]}
        >>> fit = jb.fit_risk_ratio("ill ~ exposed", data, freq_weights="count")
        >>> fit.tidy(exponentiate=True).estimate.round(2).tolist()
        [0.2, 3.0]
    """
    require_known_options(options, [*SurveyDataOptions.__annotations__, "vcov", "df"])
    design = build_formula_design(formula, data, options, get_caller_scope())
    check_fractions(design.response.fractional, {**options, "vcov": vcov}, design)
    parsed = Options(POISSON, devices=select_devices(Devices.from_option(None), design))
    solution = replace(solve_model(design, parsed), loglik=np.nan)
    model = Model(design, POISSON, solution)
    result = RiskRatioFit._from_model(model, parsed, vcov, df)
    warn_if_separated(model, "Merge or drop the terms involved.")
    return result


def fit_min_chi2(
    formula: str,
    data: Any,
    *,
    trials: Any = None,
    link: str | Link = "logit",
    failures: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
) -> MinChi2Fit:
    """Fit grouped data by Berkson's minimum chi-square estimator.

    Each observed proportion P is transformed by the link and weighted by its inverse variance on
    the link scale. A P of 0 or 1 in m trials is replaced by 1/(2m) or 1 - 1/(2m).

    Args:
        formula: The model formula, whose outcome is the number of successes.
        data: A pandas, polars or pyarrow frame.
        trials: The number of trials in each row.
        link: The link function, as in [`jb.fit`][jaxbin.fit].
        failures: The number of failures in each row, as an alternative to `trials`.
        offset: A per-row value added to the linear predictor.
        freq_weights: The number of observations that each row represents.

    Returns:
        The fitted model.
    """
    options = {
        "trials": trials,
        "failures": failures,
        "offset": offset,
        "freq_weights": freq_weights,
    }
    link = parse_link(link)
    design = build_formula_design(formula, data, options, get_caller_scope())
    model, chi2, corrected_count = fit_minimum_chi2(design, link)
    covariance = get_solver_covariance(model.solution, CovarianceOptions("expected", "model"))
    return MinChi2Fit(model, covariance, chi2, corrected_count)


def from_coefficients(
    formula: str, coef: Any, link: str | Link = "logit", vcov: Any = None, *, data: Any = None
) -> Regression:
    """Build a model from published coefficients, for predictions, changes, effects and doses.

    Args:
        formula: The model formula, as in `jb.fit`.
        coef: A mapping from each term, named as a fit would name it, to its coefficient.
        link: The link function, as in [`jb.fit`][jaxbin.fit].
        vcov: The covariance matrix of `coef`. Without it there are no standard errors or
            confidence intervals.
        data: The rows that effects are averaged over. They also identify the factors' baseline
            levels and determine stateful transforms such as `center` and `bs`.

    Returns:
        A model with the specified coefficients.

    Examples:
        >>> import jaxbin as jb
        >>> coef = {"Intercept": -1.62, "issues": 1.73, "party": 2.36}
        >>> vote = jb.from_coefficients("vote ~ issues + party", coef, link="probit")
        >>> vote.predict({"issues": [0, 0.5], "party": [0.75, 0.75]}).round(4).tolist()
        [0.5596, 0.8449]
    """
    link, coef_by_term = parse_link(link), published_design.read_coefficients(coef)
    names = list(coef_by_term)
    design = published_design.build_published_design(formula, names, data, get_caller_scope())
    terms, column_mask = design.terms + link.shape_names, np.ones(design.x.column_count, bool)
    params = published_design.align_coefficients(coef_by_term, terms)
    covariance = Covariance(published_design.align_covariance(vcov, names, terms))
    solution = Solution(params, np.eye(params.size), np.nan, EMPTY_LOG, column_mask)
    return Regression(Model(design, link, solution), covariance)
