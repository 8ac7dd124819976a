"""Wald, likelihood-ratio and score tests of one fit."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.design import ConstantColumn
from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.linear_hypotheses import Hypothesis
from jaxbin.data.options import Options
from jaxbin.data.validation import parse_choice
from jaxbin.data.variables.term_structure import TermStructure, build_unknown_name_error
from jaxbin.errors import ConvergenceError, InputError
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance, compute_covariance
from jaxbin.inference.score_tests import (
    build_stukel_columns,
    score_added_columns,
    score_restricted_fit,
)
from jaxbin.inference.wald import compute_chi2_or_f_p_values, compute_wald_statistics
from jaxbin.solvers.rank import compute_column_space
from jaxbin.solvers.restricted_fit import solve_restricted
from jaxbin.solvers.single_fit import solve_model

TEST_NAMES = {"wald": "Wald test", "lr": "Likelihood-ratio test", "score": "Score test"}


class TestResult(NamedTuple):
    """The result of a chi-square test. `statistic` is NaN if the hypothesis is not testable."""

    name: str
    statistic: float
    df: float
    denominator_df: float = math.inf  # If finite, `statistic / df` has an F distribution.
    uses_covariance: bool = False  # True for a Wald test.

    @property
    def p_value(self) -> float:
        if not self.df > 0:
            return math.nan
        return float(compute_chi2_or_f_p_values(self.statistic, self.df, self.denominator_df))


def require_no_ridge(options: Options) -> None:
    """Raise InputError if `options` has a ridge penalty, which invalidates hypothesis tests."""
    if options.ridge:
        raise InputError(
            "Ridge estimates are biased towards zero, so they have no tests or profile intervals. "
            "Fit without ridge, or use firth=True to keep estimates finite."
        )


def require_likelihood(sampling_design: SamplingDesign, request: str, remedy: str) -> None:
    """Raise an `InputError` with `request` and `remedy` if `sampling_design` has no likelihood."""
    if reason := sampling_design.quasi_likelihood_reason:
        raise InputError(
            f"With {reason} the binomial likelihood does not describe the data, so {request} would "
            f"be wrong. {remedy}"
        )


def select_parameters(model: Model, names: Any) -> Mask:
    """Return a mask of the parameters in `names`: one or more formula terms or coefficients."""
    return select_terms(model.terms, model.design.encoder.term_structure, names)


def select_terms(parameters: tuple[str, ...], structure: TermStructure, names: Any) -> Mask:
    """Return the mask of `names` among the `parameters` of a model with this `structure`."""
    terms, mask = structure.terms, np.zeros(len(parameters), bool)
    indices = {name: [j] for j, name in enumerate(parameters)} | terms
    for raw_name in ([names] if np.ndim(names) == 0 else list(names)) or [None]:
        if (name := normalize_term_name(raw_name, indices)) not in indices:
            raise build_unknown_name_error("term", name, list(terms))
        mask[indices[name]] = True
    return mask


def estimate_contrasts(model: Model, matrix: FloatArray) -> FloatArray:
    """Return `matrix @ estimates`, for `matrix` of shape (contrasts, parameters).

    As in `coef`, a contrast is ±inf if it diverges, and NaN if it involves a dropped parameter.
    """
    solution, column_count = model.require_solution(), model.design.x.column_count
    if solution.is_regular and solution.estimated_mask.all():
        return matrix @ solution.params
    dropped = ~solution.estimated_mask
    if solution.shares_coding:  # No column is dropped, and `aliases` decides what is estimable.
        dropped[:column_count] = False
    else:
        solution = replace(solution, aliases=None)
    values = matrix @ solution.params + solution.compute_limits(matrix[:, :column_count])
    return np.where(matrix[:, dropped].any(axis=1), np.nan, values)


def run_wald_test(
    model: Model, covariance: Covariance, hypothesis: Hypothesis
) -> tuple[TestResult, FloatArray, FloatArray]:
    """Return the Wald test, with each restriction's deviation from its null value and its error."""
    matrix, values, text = hypothesis
    deviations = estimate_contrasts(model, matrix) - values
    errors = np.where(np.isfinite(deviations), covariance.compute_std_errors(matrix), np.nan)
    test = _test_deviations(f"Wald test of {text}", deviations, matrix, covariance)
    return test, deviations, errors


def _test_deviations(
    name: str, deviations: FloatArray, matrix: FloatArray, covariance: Covariance
) -> TestResult:
    """Return the Wald test that the rows of `matrix`, estimated as `deviations`, are zero."""
    vcov = covariance.apply_delta_method(matrix)
    statistic = compute_wald_statistics(deviations[None], vcov[None])[0]
    multiplier, df = covariance.calibrate_wald_test(matrix)
    return TestResult(name, float(multiplier * statistic), len(matrix), df, uses_covariance=True)


@dataclass(frozen=True)
class HypothesisTester:
    """Tests that parameters of `model` are zero. `options` is None if it has no likelihood.

    The `test` argument of the methods is "wald", "lr", "score", or None for the default.
    """

    model: Model
    covariance: Covariance
    options: Options | None
    estimate_covariance: Callable[[Model, Options], Covariance] = compute_covariance  # Of a refit.

    def resolve_kind(self, test: Any) -> str:
        """Validate `test`. The default is "lr", or "wald" if the likelihood is not trusted."""
        solution, sampling_design = self.model.require_solution(), self.model.design.sampling_design
        test = None if test is None else parse_choice("test", test, tuple(TEST_NAMES))
        if self.options is None:
            if test not in (None, "wald"):
                raise InputError("This model was not fitted by likelihood. Use test='wald'.")
            return "wald"
        require_no_ridge(self.options)
        if test is None:
            is_sandwich = self.covariance.options.is_sandwich
            return "wald" if is_sandwich or sampling_design.quasi_likelihood_reason else "lr"
        if test != "wald":
            require_likelihood(sampling_design, f"a {TEST_NAMES[test].lower()}", "Use test='wald'.")
        if test == "score" and solution.firth:
            raise InputError("A score test makes no use of Firth's penalty. Use test='lr'.")
        return str(test)

    def materialize_rows(self) -> HypothesisTester:
        """Return a copy whose model has its rows in memory, even if it was fitted from a stream."""
        return replace(self, model=self.model.materialize_rows())

    def test_each_term(self, test: Any) -> pd.DataFrame:
        """Return a table with the joint test of each formula term."""
        return self._tabulate(self.test_terms, self.model.design.encoder.term_structure.terms, test)

    def test_each_variable(self, test: Any) -> pd.DataFrame:
        """Return a table with `test_variables` of each variable."""
        names = self.model.design.encoder.term_structure.factors_by_variable
        return self._tabulate(self.test_variables, names, test)

    def test_variables(self, names: Any, test: Any) -> TestResult:
        """Test that every term that involves one of the variables `names` is zero."""
        columns_by_variable = self.model.design.encoder.term_structure.columns_by_variable
        names, tested = list(np.ravel(names).tolist()), np.zeros(len(self.model.terms), bool)
        for name in names or [None]:
            if name not in columns_by_variable:
                raise build_unknown_name_error("variable", name, list(columns_by_variable))
            tested[columns_by_variable[name]] = True
        return self._test_mask(tested, self.resolve_kind(test), f"all terms of {', '.join(names)}")

    def test_terms(self, names: Any, test: Any) -> TestResult:
        """Test that the terms or coefficients in `names` are all zero."""
        kind, tested = self.resolve_kind(test), select_parameters(self.model, names)
        return self._test_mask(tested, kind, names if isinstance(names, str) else ", ".join(names))

    def _tabulate(self, run_test: Any, names: Iterable[str], test: Any) -> pd.DataFrame:
        kind, names = self.resolve_kind(test), list(names)
        tests = [run_test([name], kind) for name in names]
        columns = {key: [getattr(t, key) for t in tests] for key in ("statistic", "df", "p_value")}
        return pd.DataFrame({"term": names, "test": kind, **columns})

    def _test_mask(self, tested: Mask, kind: str, subject: str) -> TestResult:
        if self.model.link.shapes and np.array_equal(tested, self._slope_mask):
            # With all slopes at zero the shapes are not identified, as in the test of the model.
            return self.test_model(kind)._replace(name=f"{TEST_NAMES[kind]} of {subject}")
        return self._test_zero(tested, kind, subject)

    def test_model(self, test: Any) -> TestResult:
        """Test against the intercept-only model, or the empty one if that is not nested."""
        model, kind, design = self.model, self.resolve_kind(test), self.model.design
        if design.constant is None and (refit := self._refit_with_intercept()) is not None:
            return refit.test_model(kind)
        if kind != "lr" or model.solution.firth or design.constant is None:
            subject = "the model" if design.constant else "the model against no terms at all"
            return self._test_zero(self._slope_mask, kind, subject, bool(model.link.shapes))
        gain = model.solution.loglik - model.null_loglik
        df = model.solution.rank - 1 - int(np.isnan(model.null_shapes).sum())
        return TestResult(f"{TEST_NAMES[kind]} of the model", self._scale_statistic(2 * gain), df)

    def test_link(self, test: Any) -> TestResult:
        """Run Stukel's test of the link, which adds a curvature term on each side of eta = 0."""
        if self.model.design.stream is not None:
            return self.materialize_rows().test_link(test)
        model, solution, kind = self.model, self.model.require_solution(), self.resolve_kind(test)
        if solution.boundary is not None:
            raise InputError("A maximum on the boundary has no link test. Compare links by AIC.")
        kind = "score" if test is None and kind == "lr" else kind
        x = replace(model.design.x, parts=(*model.design.x.parts, build_stukel_columns(model)))
        extended, base = score_added_columns(model, x)
        if extended.rank <= base.rank:
            raise InputError(
                "The model is saturated: it can give each distinct row any probability, so every "
                "link fits alike. The test needs a continuous predictor, or fewer terms."
            )
        name, df = f"{TEST_NAMES[kind]} of the link", extended.rank - base.rank
        if kind == "score":
            return TestResult(name, self._scale_statistic(extended.value - base.value), df)
        try:
            terms = *model.design.terms, "above", "below"
            refit = self._refit(x, terms, model.design.constant)
        except ConvergenceError:
            return TestResult(name, math.nan, df, uses_covariance=kind == "wald")
        tested = np.zeros(len(refit.model.terms), bool)
        tested[solution.kept_mask.size : x.column_count] = True
        return refit._test_zero(tested & refit.model.solution.estimated_mask, kind, "the link")

    def _test_zero(
        self, tested: Mask, kind: str, subject: str, fix_shapes: bool = False
    ) -> TestResult:
        """Test that the parameters in the mask `tested` are zero. `subject` names them.

        With `fix_shapes`, the null model has `Model.null_shapes`.
        """
        model, solution, name = self.model, self.model.solution, f"{TEST_NAMES[kind]} of {subject}"
        functions, column_count = _find_estimable_functions(model, tested), solution.kept_mask.size
        df = len(functions)
        # With Firth's penalty, the null model cannot substitute an aliased column for a tested one.
        is_aliased = df != (tested & solution.estimated_mask).sum()
        if not df or (is_aliased and solution.firth and kind == "lr"):
            return TestResult(name, math.nan, df, uses_covariance=kind == "wald")
        if kind == "wald":
            limits = solution.compute_limits(functions[:, :column_count])
            deviations = functions @ solution.params + limits
            return _test_deviations(name, deviations, functions, self.covariance)
        assert self.options is not None
        fixed = np.where(tested, 0.0, np.nan)
        if fix_shapes:
            fixed[column_count:] = model.null_shapes
            fix_shapes = not np.isnan(model.null_shapes).all()
        model = model.materialize_rows() if kind == "score" else model
        solution = model.solution
        model.require_unchanged()
        try:
            null = solve_restricted(
                model.design, self.options, solution, fixed, exact=kind == "score"
            )
        except ConvergenceError:
            return TestResult(name, math.nan, df)
        if kind == "lr":
            gain = solution.loglik + solution.penalty - null.loglik - null.penalty
            return TestResult(name, self._scale_statistic(2 * gain), df)
        if null.boundary is not None:  # The score of a constrained maximum is not zero.
            return TestResult(name, math.nan, df)
        is_regular = solution.is_regular and solution.root is None
        statistic = score_restricted_fit(
            Model(model.design, model.link, null), is_regular, fix_shapes
        )
        return TestResult(name, self._scale_statistic(statistic), df)

    @property
    def _slope_mask(self) -> Mask:
        indices, design = np.arange(len(self.model.terms)), self.model.design
        return (indices < design.x.column_count) & (indices != (design.constant or [-1])[0])

    def _scale_statistic(self, statistic: float) -> float:
        return max(statistic, 0.0) / self.covariance.dispersion

    def _refit_with_intercept(self) -> HypothesisTester | None:
        """Refit with an explicit intercept. Return None if that would enlarge the column space."""
        design = self.model.design
        if self.options is None:
            return None
        if design.stream is not None:
            return self.materialize_rows()._refit_with_intercept()
        x = replace(design.x, intercept=True)
        rank = compute_column_space(x, design.row_data.present_mask).kept_mask.sum()
        if rank > self.model.solution.kept_mask.sum():
            return None
        return self._refit(x, ("Intercept", *design.terms), ConstantColumn(0, 1.0))

    def _refit(
        self, x: DesignMatrix, terms: tuple[str, ...], constant: ConstantColumn | None
    ) -> HypothesisTester:
        assert self.options is not None
        self.model.get_predictor()
        options = self.options._replace(firth=self.model.solution.firth, start=None)
        design = replace(self.model.design, x=x, terms=terms, constant=constant)
        model = Model(design, options.link, solve_model(design, options))
        covariance = self.estimate_covariance(model, options)
        return replace(self, model=model, covariance=covariance, options=options)


def _find_estimable_functions(model: Model, tested: Mask) -> FloatArray:
    """Return a basis, as rows, of the estimable linear functions of the `tested` parameters."""
    aliases, column_count = model.solution.aliases, model.design.x.column_count
    estimated_shapes = model.solution.estimated_mask[column_count:]
    tested = tested & np.r_[np.ones(column_count, bool), estimated_shapes]
    functions = np.eye(tested.size)[tested]
    if aliases is None or not (relations := functions[:, :column_count] @ aliases).any():
        return functions
    # The left null space of `relations` holds the combinations orthogonal to every alias.
    space = compute_column_space(DesignMatrix((relations.T,)), np.ones(relations.shape[1], bool))
    return space.null_basis.T @ functions
