"""Public functions that fit one model, and the option checks that all fitting functions share."""

import sys
import warnings
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

from jaxbin.data.arrays import build_array_design
from jaxbin.data.design import Design
from jaxbin.data.group_labels import split_cluster_dimensions
from jaxbin.data.options import (
    FitOptions,
    Options,
    SurveyFitOptions,
    require_known_options,
    select_row_options,
)
from jaxbin.data.response_encoding import build_weighted_fractions_error
from jaxbin.data.streaming.array_source import ArraySource, is_large_memmap
from jaxbin.data.streaming.arrow_datasets import is_dataset
from jaxbin.data.survey_options import select_survey_options
from jaxbin.errors import PACKAGE_DIRECTORY, InputError, SeparationWarning
from jaxbin.execution.device_arrays import wrap_device_arrays
from jaxbin.execution.distributed import compute_consistently
from jaxbin.execution.placement import Devices
from jaxbin.execution.progress import validate_progress
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import require_estimable
from jaxbin.report.notes import describe_separation
from jaxbin.results.fit import Fit
from jaxbin.results.fit_builder import build_fit
from jaxbin.solvers.convergence_checks import NoMaximumError
from jaxbin.solvers.single_fit import select_devices, solve_model
lazy from jaxbin.data.formula.group_terms import parse_groups
lazy from jaxbin.data.formula.grouped_design import build_grouped_design, require_supported_options
lazy from jaxbin.data.streaming.frame_source import FrameSource
lazy from jaxbin.data.streaming.stream import build_streamed_design
lazy from jaxbin.report.history import build_history_frame, format_history
lazy from jaxbin.results.conditional import ConditionalFit


def fit(
    formula: str,
    data: Any,
    *,
    verbose: bool = False,
    progress: bool | None = None,
    **options: Unpack[SurveyFitOptions],
) -> Fit | Any:
    """Fit a model specified by a formula, by maximum likelihood. Incomplete rows are dropped.

    The per-row options `trials`, `failures`, `offset`, `freq_weights` and `sampling_weights` each
    accept a column name, an array or a scalar.

    Args:
        formula: A model formula with R's semantics, such as `"y ~ x + log(z) * C(race)"`.
            `"y ~ x | id + year"` absorbs fixed effects, and `"y ~ x + (1 | id)"` adds a random
            intercept.
        data: A pandas, polars or pyarrow frame, or a pyarrow dataset. A large dataset is streamed,
            and need not fit in memory.
        verbose: Whether to print the iteration log.
        progress: Whether passes over streamed data show a progress bar. By default, the bar
            appears after one second.
        **options: The keyword arguments below, which the other fitting functions share.

    Keyword Args:
        link: `"logit"` (default), `"probit"`, `"cloglog"`, `"loglog"`, `"cauchit"`, `"stukel"`,
            `"log"`, `"identity"` or a `Link`.
        natural_response: The rate c at which subjects respond without a dose, or `"estimate"`.
            Then p = c + (1 - c) F, and a row whose log dose is -inf is a control.
        event: The outcome value coded as 1. Not needed for 0/1, booleans, yes/no, y/n or
            true/false. An outcome between 0 and 1 is a fractional response, with robust standard
            errors by default.
        trials: The number of trials in each row. The outcome is then the number of successes.
        failures: The number of failures in each row, as an alternative to `trials`.
        offset: A per-row value added to the linear predictor.
        freq_weights: Frequency weights: the number of observations that each row represents.
        sampling_weights: Survey weights, whose scale has no effect. They imply robust standard
            errors.
        cluster: One or two column names, or a label per row, for clustered standard errors.
        strata: A survey's strata: a column name or a label per row. Clusters are nested in them.
        fpc: Each stratum's number of clusters in the population, or its sampled fraction.
        subset: The rows to fit: a boolean column's name, or a boolean per row. The other rows stay
            in a survey's design.
        replicate_weights: A survey's replicate weights: column names, a frame or a matrix.
        replicate_scale: How they were made: `"jackknife"`, `"brr"`, `"bootstrap"`, `"sdr"`, or the
            multiplier of the squared deviations, as one number or one per replicate.
        vcov: The covariance estimator: `"model"`, `"robust"` (as in Stata), `"HC0"` to `"HC3"` (as
            in R's sandwich) or, for few clusters, `"CR2"` or `"CR3"`.
        information: The information matrix: `"observed"`, `"expected"` or `"opg"`. The default is
            `"expected"` under HC0 to HC3 and Firth's penalty, and otherwise `"observed"`.
        dispersion: A positive number, or `"pearson"` to scale the standard errors as in a
            quasi-binomial model.
        df: The degrees of freedom of t and F tests. The default is the number of clusters minus
            that of the strata or, without clusters, `math.inf`, which gives z tests.
        ridge: The ridge penalty: `ridge / 2` times the sum of the squared slopes is subtracted
            from the log-likelihood.
        firth: Whether to add Firth's penalty, which keeps estimates finite under separation.
        groups: The column or columns of the groups to condition on, as in `jb.fit_conditional`.
        bias_correction: With absorbed effects, `"analytical"` or `"jackknife"`.
        quadrature_points: With a random intercept, the number of adaptive quadrature points. By
            default it grows until the estimates stop moving. 1 is the Laplace approximation.
        solver: `"newton"`, or `"lbfgs"` to approach the maximum without computing Hessians. The
            default, `"auto"`, selects the faster one. The results are the same.
        start: Starting values, in the order of the terms or as a mapping from term to value.
        max_iter: The maximum number of iterations; 200 by default.
        devices: The JAX devices to shard the rows over: `"all"`, `"cpu"`, `"gpu"`, a count or a
            list. If they span processes, each process passes its own rows.

    Returns:
        A `Fit` or, with groups, a `FixedEffectsFit`, `ConditionalFit` or `RandomInterceptFit`.

    Raises:
        InputError: The data or an option is invalid.
        ConvergenceError: The solver reached no maximum.

    Examples:
        >>> import jaxbin as jb
        >>> beetles = jb.datasets.beetles()
        >>> jb.fit("killed ~ log_dose", beetles, trials="exposed").coef.round(2).to_dict()
        {'Intercept': -60.72, 'log_dose': 34.27}
    """
    require_known_options(options, SurveyFitOptions.__annotations__)
    return _fit_formula(formula, data, options, get_caller_scope(), verbose, progress)


def fit_conditional(
    formula: str,
    data: Any,
    groups: str | list[str],
    *,
    verbose: bool = False,
    **options: Unpack[FitOptions],
) -> ConditionalFit:
    """Fit a conditional logit, by the exact likelihood given each group's number of events.

    Args:
        formula: The model formula, as in `jb.fit`. The groups replace its intercept.
        data: A pandas, polars or pyarrow frame.
        groups: The column or columns that identify the matched sets, or the units of a panel.
        verbose: Whether to print the iteration log.
        **options: `event`, `trials`, `failures`, `offset`, `freq_weights`, `cluster`, `vcov`, `df`,
            `max_iter` and `devices`, as in [`jb.fit`][jaxbin.fit].

    Returns:
        The fitted model.

    Examples:
        >>> import jaxbin as jb
        >>> pairs = {"pair": [1, 1, 2, 2, 3, 3], "case": [1, 0] * 3, "exposed": [1, 0, 1, 0, 0, 1]}
        >>> fit = jb.fit_conditional("case ~ exposed", pairs, groups="pair")
        >>> fit.tidy(exponentiate=True).estimate.round(2).item()
        2.0
    """
    require_known_options(options, FitOptions.__annotations__)
    arguments = {**options, "groups": () if groups is None else groups}
    return _fit_formula(formula, data, arguments, get_caller_scope(), verbose, None)


def _fit_formula(
    formula: str, data: Any, options: Mapping[str, Any], scope: Any, verbose: bool, progress: Any
) -> Any:
    shared = {k: v for k, v in options.items() if k in FitOptions.__annotations__}
    parsed, spec = _parse_single_fit_options(shared, progress), parse_groups(formula, options)
    if spec is not None:
        parsed.devices.require_local(f"A model with {spec.kind}")
        require_supported_options(spec, parsed)
    elif select_survey_options(options):
        parsed.devices.require_local("A survey design")
    elif parsed.devices.process_count > 1 or is_dataset(data):
        make_source = partial(FrameSource, formula, data, options, scope)
        if parsed.devices.process_count > 1 or make_source().is_large:
            cluster = options.get("cluster")
            design = build_streamed_design(make_source, cluster, parsed.devices, progress)
            return _fit_design(design, parsed, options, verbose)
    design = build_grouped_design(formula, spec, data, options, scope)
    return _fit_design(design, parsed, options, verbose)


def fit_arrays(
    X: Any,
    y: Any,
    intercept: bool = True,
    *,
    verbose: bool = False,
    progress: bool | None = None,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit a model to a numeric design matrix, which is read without being copied.

    Args:
        X: The predictors, shape `(rows, columns)`: a NumPy array, a numeric frame, a SciPy sparse
            matrix, a JAX array, or a memory map that may be larger than memory. Missing values
            are an error.
        y: The outcome, shape `(rows,)`.
        intercept: Whether to add `Intercept` as the first term. It is not added if a column of
            `X` is a non-zero constant.
        verbose: Whether to print the iteration log.
        progress: Whether passes over streamed data show a progress bar, as in `jb.fit`.
        **options: The options of [`jb.fit`][jaxbin.fit]. Per-row options are arrays or scalars.

    Returns:
        The fitted model.

    Examples:
        >>> import jaxbin as jb
        >>> jb.fit_arrays([0, 1], [2, 8], trials=10).coef.round(3).to_dict()
        {'Intercept': -1.386, 'x0': 2.773}
    """
    parsed = _parse_single_fit_options(options, progress, X)
    inputs = *wrap_device_arrays(X, y, parsed.devices), intercept, options
    if parsed.devices.process_count > 1 or is_large_memmap(X):
        make_source, cluster = partial(ArraySource, *inputs), options.get("cluster")
        design = build_streamed_design(make_source, cluster, parsed.devices, progress)
        return _fit_design(design, parsed, options, verbose)
    return _fit_design(build_array_design(*inputs), parsed, options, verbose)


def parse_options(keywords: Mapping[str, Any], X: Any = None) -> Options:
    """Validate the caller's `FitOptions`. The default devices are those that hold `X`."""
    require_known_options(keywords, FitOptions.__annotations__)
    return Options.from_arguments(keywords, X)


def check_fractions(fractional: bool, keywords: Mapping[str, Any], design: Design | None) -> None:
    """Reject a fractional outcome with `freq_weights`, unless `vcov` or `cluster` is specified.

    That combination usually means grouped binomial data, as it does in R, and not repeated rows.
    `design` supplies the outcome name and formula for the message; it is None for a batch of
    arrays.
    """
    weights, vcov = keywords.get("freq_weights"), keywords.get("vcov")
    if fractional and weights is not None and vcov is keywords.get("cluster") is None:
        name, formula = ("y", None) if design is None else (design.response.name, design.formula)
        raise build_weighted_fractions_error(name, weights, formula)


def _parse_single_fit_options(keywords: Mapping[str, Any], progress: Any, X: Any = None) -> Options:
    """Validate the options of one fit, and check that all processes passed the same options."""

    def parse_local_options() -> Options:
        validate_progress(progress)
        options = parse_options(keywords, X)
        if options.firth == "fallback":
            raise InputError("firth='fallback' is for batches. For one fit, pass True or False.")
        return options

    def get_comparison_key(options: Options) -> Any:
        """Return what must match across processes: column names do, but per-row arrays differ."""
        clusters = split_cluster_dimensions(keywords.get("cluster"))
        row_options = [*select_row_options(keywords).values(), *clusters]
        names = [option if isinstance(option, str) else None for option in row_options]
        return options._replace(devices=Devices()), names, *map(keywords.get, ("event", "start"))

    if keywords.get("devices") is None:
        return parse_local_options()
    processes = Devices.from_option(keywords["devices"]).process_count
    return compute_consistently(parse_local_options, get_comparison_key, processes, "their options")


def _fit_design(
    design: Design, options: Options, keywords: Mapping[str, Any], verbose: bool
) -> Any:
    """Solve `design` and build its `Fit`. `keywords` are the caller's unparsed options."""
    check_fractions(design.response.fractional, keywords, design)
    options = options.replace_start(keywords.get("start"), design.terms)
    options = options._replace(devices=select_devices(options.devices, design))
    try:
        solution = solve_model(design, options)
    except NoMaximumError as error:
        if verbose:
            history = build_history_frame(error.log, design.response.compute_binomial_constant())
            print(format_history(history))
        raise
    require_estimable(design, options.variance, solution)
    result = build_fit(design, options, solution)
    if verbose:
        print(format_history(result.history))
    remedy = "For finite estimates pass firth=True, or merge or drop the terms involved."
    warn_if_separated(
        result._model, "Merge or drop the terms involved." if design.grouping else remedy
    )
    return result


def get_caller_scope() -> Mapping[str, Any]:
    """Return the variables visible to the user's code, for resolving names in a formula.

    Call this directly from a public function, because it reads the stack frame two levels up.
    """
    caller = sys._getframe(2)
    return ChainMap(dict(caller.f_locals), caller.f_globals)


def warn_if_separated(model: Model, remedy: str) -> None:
    """Issue a `SeparationWarning` that ends with `remedy` if `model` is separated."""
    if model.solution.separation is not None:
        message = f"{describe_separation(model)} {remedy}"
        warnings.warn(message, SeparationWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
