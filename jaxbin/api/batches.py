"""Public functions that fit a batch of models."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from jaxbin.api.single import check_fractions, get_caller_scope, parse_options, warn_if_separated
from jaxbin.batch.array_batch import ArrayMembers
from jaxbin.batch.covariance import FitTask
from jaxbin.batch.estimates import Estimates, concatenate_fields
from jaxbin.batch.group_batch import GroupMembers
from jaxbin.batch.outcome_batch import OutcomeMembers
from jaxbin.batch.runner import run_tasks
from jaxbin.batch.scan import task as scans
from jaxbin.batch.scan.candidates import Candidates, get_candidate_names
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.batch.solver import BatchSolver
from jaxbin.data.group_labels import parse_by_columns
from jaxbin.data.groups import GroupOptions
from jaxbin.data.options import FitOptions, GroupedFitOptions, Options
from jaxbin.data.response import Response
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.device_arrays import wrap_device_arrays
from jaxbin.execution.memory import require_memory
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import require_estimable
from jaxbin.inference.hypothesis_tests import require_likelihood, require_no_ridge
from jaxbin.inference.wald import compute_critical_value
from jaxbin.results.fits import Fits
from jaxbin.solvers.single_fit import select_devices, solve_model
lazy from jaxbin.data.formula.design_builder import build_formula_design
lazy from jaxbin.data.formula.group_terms import parse_groups
lazy from jaxbin.data.formula.grouped_design import build_grouped_design, require_supported_options
lazy from jaxbin.results.grouped_fits import GroupedFits


def fit_many(
    X: Any,
    y: Any,
    intercept: bool = True,
    *,
    progress: bool | None = None,
    **options: Unpack[FitOptions],
) -> Fits:
    """Fit a batch of models whose data have the same shape.

    A member that fails is marked in `status` and does not affect the other members.

    Args:
        X: The predictors, shape `(members, rows, columns)`, or `(rows, columns)` if shared.
        y: The outcomes, shape `(members, rows)`, or `(rows,)` if shared.
        intercept: Whether to add an intercept, as in `jb.fit_arrays`.
        progress: Whether to show a progress bar. By default, it appears after one second.
        **options: The options of [`jb.fit`][jaxbin.fit]. Per-row options take the same shapes as
            `y`, and two-way clusters are a pair of such arrays. `firth` also accepts
            `"fallback"`, which penalises only the separated members.

    Returns:
        The fitted models, in the order of the first axis.

    Examples:
        >>> import jaxbin as jb
        >>> fits = jb.fit_many([0, 1], [[2, 8], [0, 5]], trials=10)
        >>> fits.coef.round(2).tolist(), fits.status.tolist()
        ([[-1.39, 2.77], [-inf, inf]], ['converged', 'separated'])
    """
    parsed = _parse_batch_options(options, X)
    members = ArrayMembers.from_arrays(
        *wrap_device_arrays(X, y, parsed.devices), intercept, options
    )
    check_fractions(members.fractional, options, None)
    return _fit_batch(members, parsed, options.get("start"), progress)


def fit_by(
    formula: str,
    data: Any,
    by: str | list[str],
    *,
    progress: bool | None = None,
    **options: Unpack[GroupedFitOptions],
) -> Fits:
    """Fit the same model to each group of rows.

    Factor levels and transforms are computed from all rows, so a term has the same meaning in
    every group.

    Args:
        formula: The model formula, as in `jb.fit`.
        data: A pandas, polars or pyarrow frame.
        by: The name or names of the columns that define the groups.
        progress: Whether to show a progress bar. By default, it appears after one second.
        **options: The options of [`jb.fit`][jaxbin.fit]. `firth` also accepts `"fallback"`, as in
            `jb.fit_many`.

    Returns:
        One fitted model per group, sorted by the columns `by`.
    """
    shared = {k: v for k, v in options.items() if k not in GroupOptions.__annotations__}
    parsed, group_columns = _parse_batch_options(shared), parse_by_columns(by)
    if (spec := parse_groups(formula, options)) is not None:
        require_supported_options(spec, parsed)
    design = build_grouped_design(formula, spec, data, options, get_caller_scope(), group_columns)
    check_fractions(design.response.fractional, options, design)
    members = GroupMembers.from_design(design, group_columns)
    return _fit_batch(members, parsed, options.get("start"), progress)


def fit_outcomes(
    formula: str,
    data: Any,
    outcomes: list[str],
    *,
    progress: bool | None = None,
    **options: Unpack[FitOptions],
) -> Fits:
    """Fit the same predictors to each of several outcomes, each on its own complete rows.

    Args:
        formula: The right side of a formula, such as `"~ a + b"`. A dot excludes `outcomes`.
        data: A pandas, polars or pyarrow frame.
        outcomes: The names of the outcome columns.
        progress: Whether to show a progress bar. By default, it appears after one second.
        **options: The options of [`jb.fit`][jaxbin.fit]. `firth` also accepts `"fallback"`, as in
            `jb.fit_many`.

    Returns:
        One fitted model per outcome, which its name or its position indexes.
    """
    parsed = _parse_batch_options(options)
    members = OutcomeMembers.from_formula(formula, data, outcomes, options, get_caller_scope())
    check_fractions(members.fractional, options, None)
    return _fit_batch(members, parsed, options.get("start"), progress)


def scan(
    formula: str,
    data: Any,
    candidates: Any,
    test: Literal["wald", "lr", "score"] | None = None,
    *,
    missing: float | None = None,
    level: float = 0.95,
    progress: bool | None = None,
    **options: Unpack[FitOptions],
) -> pd.DataFrame:
    """Add each candidate predictor to a null model, one at a time, and test it.

    Args:
        formula: The formula of the null model, as in `jb.fit`.
        data: A pandas, polars or pyarrow frame.
        candidates: A frame, array, memory map or SciPy sparse matrix with one row per row of
            `data`, or a list of column names in `data`. Each candidate is tested on the rows where
            it is not missing.
        test: `"wald"` (z or t statistic), or `"lr"` or `"score"` (chi-square statistic). The
            default is `"lr"`. With robust or clustered standard errors it is `"wald"`, and the
            p-values of candidates with few events are checked against a score test.
        missing: A sentinel for missing values, for dtypes such as int8 that have no NaN.
        level: The confidence level of the Wald intervals.
        progress: Whether to show a progress bar. By default, it appears after one second.
        **options: The options of [`jb.fit`][jaxbin.fit]. `firth` defaults to `"fallback"`, which
            penalises only the separated fits.

    Returns:
        One row per candidate, with the columns of `Fit.tidy` and `log10_p_value`, `q_value`,
            `nobs`, `carriers`, `carrier_events`, `status` and `firth`.
    """
    require_no_ridge(parse_options(options))
    parsed = _parse_batch_options({"firth": "fallback", **options})
    kind = None if test is None else parse_choice("test", test, scans.TESTS)
    if kind == "score" and parsed.firth is True:
        raise InputError("test='score' fits no candidate and needs no penalty. Leave out firth.")
    compute_critical_value(level)  # Validates `level` before any fitting.
    scope = get_caller_scope()
    design = build_formula_design(formula, data, options, scope, get_candidate_names(candidates))
    check_fractions(design.response.fractional, options, design)
    sampling_design = design.sampling_design
    if kind is None:
        is_robust = (
            sampling_design.quasi_likelihood_reason
            or parsed.variance.resolve_defaults(sampling_design, False).is_sandwich
        )
        kind = scans.GUARDED_WALD if is_robust else "lr"
    elif kind != "wald":
        require_likelihood(sampling_design, f"test={kind!r}", "Leave out test, or use test='wald'.")
    candidate_columns = Candidates.from_arguments(candidates, data, design.encoder.labels, missing)
    parsed = parsed.replace_start(options.get("start"), design.terms)
    null_options = parsed._replace(devices=select_devices(parsed.devices, design))
    null_model = Model(design, parsed.link, solve_model(design, null_options))
    element_count = len(candidate_columns.names) * len(design.x) * (len(design.terms) + 1)
    parsed = parsed._replace(devices=parsed.devices.select_for_job(element_count))
    require_estimable(design, parsed.variance, null_model.solution)
    warn_if_separated(null_model, "The candidates are tested on the other rows.")
    return scans.run_scan(null_model, candidate_columns, parsed, kind, level, progress)


def _parse_batch_options(keywords: Mapping[str, Any], X: Any = None) -> Options:
    options = parse_options(keywords, X)
    options.devices.require_local("This batch")
    options.variance.require_batch_support()
    return options


def _fit_batch(
    source: ArrayMembers | GroupMembers, options: Options, start: Any, progress: bool | None
) -> Fits:
    """Fit every member of `source`. `start` is the caller's unparsed starting values, or None."""
    fit_count = len(source.batch)
    parameter_count = len(source.batch.terms) + len(options.link.shapes)
    result_bytes = 16.0 * fit_count * (parameter_count + 2) ** 2
    require_memory(result_bytes, f"The results of {fit_count:,} fits", "Use smaller batches.")
    devices = options.devices.select_for_job(source.batch.row_counts.sum() * parameter_count)
    options = options._replace(devices=devices).replace_start(start, source.batch.terms)
    if source.is_bernoulli:
        nobs, constants = source.batch.row_counts, np.zeros(fit_count)
    else:
        nobs, constants = (
            source.compute_totals(Response.compute_frequencies),
            source.compute_totals(Response.compute_log_coefficients),
        )

    def build_result(chunks: list[Estimates]) -> Fits:
        estimates = concatenate_fields(chunks)
        members = np.arange(len(estimates.coef))
        if isinstance(source, GroupMembers):
            members = np.argsort(source.group_by_member[members])
        result_class = Fits if isinstance(solver, BatchSolver) else GroupedFits
        return result_class(SolvedBatch(source, options, estimates), members, nobs, constants)

    is_by_group = isinstance(source, GroupMembers)
    solver = source.open_solver(options) if is_by_group else BatchSolver(source.batch, options)  # type: ignore[union-attr]
    task: Any = FitTask(solver) if isinstance(solver, BatchSolver) else solver
    return run_tasks([task], build_result, progress)
