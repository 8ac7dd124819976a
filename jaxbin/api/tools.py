"""Public functions that describe or reshape a model's data, or compare two fits."""

from typing import Any, Unpack, overload

import numpy as np
import pandas as pd

from jaxbin.api.single import get_caller_scope
from jaxbin.data.formula import grouping
from jaxbin.data.options import CountOptions, DataOptions, require_known_options
from jaxbin.errors import InputError
from jaxbin.fitted.new_rows import evaluate_new_rows
from jaxbin.inference.hypothesis_tests import TestResult
from jaxbin.inference.nested_models import compare_nested_models
from jaxbin.inference.wald import build_wald_columns
from jaxbin.postestimation.auc_comparison import compare_aucs
from jaxbin.postestimation.descriptive_statistics import describe_variables
from jaxbin.report.notes import describe_rows
from jaxbin.results.diagnostics import ChiSquareTest
from jaxbin.results.fit import Fit
from jaxbin.results.grouped_fit import GroupedFit
from jaxbin.results.regression import Regression
lazy from jaxbin.data.formula.design_builder import build_formula_design
lazy from jaxbin.results.fits import Fits


@overload
def lr_test(smaller: Fit, larger: Fit) -> ChiSquareTest: ...
@overload
def lr_test(smaller: Fits, larger: Fits) -> pd.DataFrame: ...
def lr_test(smaller: Any, larger: Any) -> ChiSquareTest | pd.DataFrame:
    """Compare two nested models by a likelihood-ratio test, or two batches member by member.

    Args:
        smaller: The restricted model.
        larger: A model that contains `smaller` and was fitted to the same rows.

    Returns:
        The test statistic, degrees of freedom and p-value. For batches, a frame with one row per
            member.

    Examples:
        >>> import jaxbin as jb
        >>> beetles = jb.datasets.beetles()
        >>> line = jb.fit("killed ~ log_dose", beetles, trials="exposed")
        >>> jb.lr_test(line, jb.fit("killed ~ poly(log_dose, 2)", beetles, trials="exposed"))
        Likelihood-ratio test: chi2(1) = 8.037, p = 0.005
    """
    if not isinstance(smaller, Fit) and isinstance(smaller, Fits) and isinstance(larger, Fits):
        return larger._compare_with(smaller)
    for fit in (smaller, larger):
        if not isinstance(fit, Fit | GroupedFit):
            raise InputError(
                f"A {type(fit).__name__} has no likelihood. Pass two results of jb.fit or "
                "jb.fit_arrays, or two batches, or use the larger model's wald_test."
            )
    return larger._build_test(compare_nested_models(smaller._tester, larger._tester))


def auc_test(
    first: Regression,
    second: Regression,
    newdata: Any = None,
    y: Any = None,
    *,
    level: float = 0.95,
    **options: Unpack[DataOptions],
) -> ChiSquareTest:
    """Test that two models have the same AUC on the same rows, by DeLong's paired test.

    Args:
        first: A fit, or a model from `jb.from_coefficients`.
        second: Another.
        newdata: The rows, as in [`Fit.validate`][jaxbin.Fit.validate]; those that both models can
            predict are used. By default, the rows that both were fitted to.
        y: The outcome of `newdata`, as in `Fit.validate`.
        level: The confidence level of the intervals in the result's `table`.
        **options: The options of `newdata`, as in `Fit.validate`.

    Returns:
        The test, whose statistic is the square of DeLong's z. Its `table` has both AUCs and their
            difference, the second minus the first.
    """
    for fit in (first, second):
        if not isinstance(fit, Regression):
            raise InputError(f"A {type(fit).__name__} makes no predictions. Pass two models.")
    models = [fit._select_rows(newdata, y, options) for fit in (first, second)]
    notes = ["The standard errors are DeLong's."]
    masks: Any = [model.design.used_mask for model in models]
    if newdata is None:
        notes.append("These rows were fitted, so the test does not hold its level. Pass newdata.")
    elif not np.array_equal(*masks):
        shared_mask = masks[0] & masks[1]
        models = [
            evaluate_new_rows(fit._response_model, newdata, y, options, shared_mask)
            for fit in (first, second)
        ]
    estimates, errors = compare_aucs(*(model.materialize_rows() for model in models))
    df = models[0].materialize_rows().design.compute_cluster_df()
    columns = build_wald_columns(estimates, errors, level, df)
    table = {"term": ["first", "second", "difference"]} | {
        name: columns[name] for name in ("estimate", "std_error", "conf_low", "conf_high")
    }
    test = TestResult("DeLong's test of two AUCs", float(columns["statistic"][2] ** 2), 1, df)
    return ChiSquareTest._from_result(test, table, [*notes, *describe_rows(models[0].design)])


def describe(
    formula: str, data: Any, by: Any = None, **options: Unpack[DataOptions]
) -> pd.DataFrame:
    """Compute descriptive statistics of a model's variables, weighted by trials and weights.

    Args:
        formula: The model formula. The statistics cover the rows that `jb.fit` would use.
        data: A pandas, polars or pyarrow frame.
        by: One or more column names, or a label per row, to split the rows into subgroups.
        **options: `event`, `trials`, `failures`, `offset`, `freq_weights`, `sampling_weights` and
            `cluster`, as in [`jb.fit`][jaxbin.fit].

    Returns:
        The count, mean, standard deviation, minimum, median and maximum of each variable.
    """
    require_known_options(options, [*DataOptions.__annotations__, "by"])
    return describe_variables(build_formula_design(formula, data, options, get_caller_scope()), by)


def to_grouped(formula: str, data: Any, **options: Unpack[CountOptions]) -> pd.DataFrame:
    """Aggregate data to one row per covariate pattern. Incomplete rows are dropped.

    Args:
        formula: The model formula, whose variables define the covariate patterns.
        data: A pandas, polars or pyarrow frame.
        **options: `event`, `trials`, `failures`, `offset` and `freq_weights`, as in
            [`jb.fit`][jaxbin.fit].

    Returns:
        The formula's variables, any offset, the number of successes and `trials`. The successes
            take the outcome's name, so the same formula fits with `trials="trials"`.
    """
    require_known_options(options, CountOptions.__annotations__)
    design = build_formula_design(formula, data, options, get_caller_scope())
    return grouping.aggregate_trials(design, options.get("offset"))


def to_ungrouped(formula: str, data: Any, **options: Unpack[CountOptions]) -> pd.DataFrame:
    """Expand grouped data to one row per trial.

    Args:
        formula: The model formula, whose variables are retained.
        data: A pandas, polars or pyarrow frame.
        **options: `event`, `trials`, `failures`, `offset` and `freq_weights`, as in
            [`jb.fit`][jaxbin.fit].

    Returns:
        The formula's variables, any offset, and a 0/1 outcome.

    Examples:
        >>> import jaxbin as jb
        >>> jb.to_ungrouped("killed ~ log_dose", jb.datasets.beetles(), trials="exposed").shape
        (481, 2)
    """
    require_known_options(options, CountOptions.__annotations__)
    design = build_formula_design(formula, data, options, get_caller_scope())
    return grouping.expand_trials(design, options.get("offset"))
