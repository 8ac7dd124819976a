"""The result of fitting a batch of models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Literal, cast, overload

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.batch.estimates import Estimates, count_statuses, get_status_labels
from jaxbin.batch.outcome_batch import OutcomeMembers
from jaxbin.batch.solved_batch import SolvedBatch
from jaxbin.core.links import Link
from jaxbin.data.linear_hypotheses import parse_hypothesis
from jaxbin.data.validation import parse_choice
from jaxbin.data.variables.term_structure import build_unknown_name_error
from jaxbin.errors import InputError
from jaxbin.inference.hypothesis_tests import require_no_ridge, select_terms
from jaxbin.inference.wald import (
    build_wald_columns,
    compute_chi2_or_f_p_values,
    exponentiate_columns,
)
from jaxbin.report.batch_summaries import build_batch_summary, format_status_counts
from jaxbin.report.page import DisplayMixin, Page, SummaryText
from jaxbin.results.batch_margins import BatchMarginsMixin
from jaxbin.results.fit import Fit
from jaxbin.results.fit_builder import build_fit
from jaxbin.results.labels import make_read_only, mask_tests
from jaxbin.solvers.solution import Status
lazy from jaxbin.batch import likelihood_tests, statistics
lazy from jaxbin.batch.study import performance
lazy from jaxbin.batch.study.checkpoint import ReplicateResults


@dataclass(frozen=True, eq=False, repr=False)
class Fits(BatchMarginsMixin, DisplayMixin):
    """A batch of fits with the same terms: from `jb.fit_many`, `jb.fit_by` or `jb.fit_outcomes`.

    Its arrays are read-only, and their first axis indexes the members. `fits[i]` returns member i
    as a `Fit`, and a slice, a list or a mask returns a smaller batch. `len` and iteration are also
    supported.
    """

    _solved: SolvedBatch
    _member_indices: IndexArray  # Maps each public position to its index in the solved batch.
    _nobs: FloatArray  # In the order of the solved batch, like `_binomial_constants`.
    _binomial_constants: FloatArray

    @property
    def link(self) -> Link:
        """The link function."""
        return self._solved.options.link

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the coefficients, followed by any shape parameters of the link."""
        return self._solved.source.batch.terms + self.link.shape_names

    @property
    def groups(self) -> pd.DataFrame:
        """Each member's group keys, its `outcome` or, from `fit_many`, its index."""
        return self._solved.source.get_keys(self._member_indices)

    @property
    def coef(self) -> FloatArray:
        """The estimates, shape `(members, terms)`: ±inf if divergent, and NaN if not estimable."""
        return make_read_only(self._estimates.coef)

    @cached_property
    def se(self) -> FloatArray:
        """The standard errors, shape `(members, terms)`."""
        return make_read_only(self._estimates.se)

    @cached_property
    def vcov(self) -> FloatArray:
        """The covariance matrices, shape `(members, terms, terms)`."""
        return make_read_only(self._estimates.vcov)

    @cached_property
    def loglik(self) -> FloatArray:
        """Each member's log-likelihood, including the binomial coefficients of grouped rows."""
        constants = self._binomial_constants[self._member_indices]
        return make_read_only(self._estimates.loglik + constants)

    @property
    def nobs(self) -> NumericArray:
        """Each member's number of rows, or the sum of its frequency weights."""
        nobs = self._nobs[self._member_indices]
        return nobs.astype(np.int64) if (nobs % 1 == 0).all() else nobs

    @cached_property
    def status(self) -> NumericArray:
        """Each member's status: `"converged"`, `"separated"`, `"not_converged"` or `"invalid"`."""
        return make_read_only(get_status_labels(self._estimates.status))

    @property
    def iterations(self) -> NumericArray:
        """Each member's number of solver iterations."""
        return make_read_only(self._estimates.iterations)

    @property
    def firth(self) -> Mask:
        """Whether each member was fitted with Firth's penalty."""
        return make_read_only(self._estimates.firth)

    @property
    def counts(self) -> dict[str, int]:
        """The number of members with each status."""
        return count_statuses(self._estimates.status)

    @cached_property
    def errors(self) -> dict[int, str]:
        """The reason why each invalid or unconverged member has no fit, by its position."""
        positions = np.flatnonzero(self._estimates.status > Status.SEPARATED.code).tolist()
        return {i: self._solved.describe_failure(self._member_indices[i]) for i in positions}

    @cached_property
    def null_loglik(self) -> FloatArray:
        """Each member's log-likelihood with only an intercept, and the same offset and weights."""
        logliks = self._compute_by_member(statistics.compute_null_logliks)
        return make_read_only(logliks + self._binomial_constants[self._member_indices])

    @cached_property
    def deviance(self) -> FloatArray:
        """Each member's deviance."""
        return make_read_only(self._compute_by_member(statistics.compute_deviances))

    @property
    def df_resid(self) -> FloatArray:
        """Each member's residual degrees of freedom."""
        return self.nobs - self._parameter_counts

    @property
    def aic(self) -> FloatArray:
        """Each member's Akaike information criterion."""
        return 2 * self._parameter_counts - 2 * self.loglik

    @property
    def bic(self) -> FloatArray:
        """Each member's Bayesian information criterion, with `nobs` as the sample size."""
        return (
            np.log(np.where(self.nobs, self.nobs, np.nan)) * self._parameter_counts
            - 2 * self.loglik
        )

    def tidy(
        self,
        level: float = 0.95,
        interval: Literal["wald", "profile"] = "wald",
        *,
        exponentiate: bool = False,
        terms: str | list[str] | None = None,
    ) -> pd.DataFrame:
        """Return the coefficient tables of all members, with Wald tests and confidence intervals.

        Args:
            level: The confidence level.
            interval: `"wald"`, or `"profile"` for profile-likelihood intervals.
            exponentiate: Whether to exponentiate the estimates and intervals.
            terms: The formula terms or coefficients to include; all by default. The others are
                not profiled.

        Returns:
            One row per member and term, with the member's group and status.
        """
        mask, structure = np.ones(len(self.terms), bool), self._solved.source.term_structure
        mask = mask if terms is None else select_terms(self.terms, structure, terms)
        df = np.repeat(self._estimates.df, mask.sum())
        columns = build_wald_columns(
            self.coef[:, mask].ravel(), self.se[:, mask].ravel(), level, df
        )
        if parse_choice("interval", interval, ("wald", "profile")) == "profile":
            limits = self._find_profile_limits(level, mask)
            columns["conf_low"], columns["conf_high"] = (limits[:, k, mask].ravel() for k in (0, 1))
        columns = exponentiate_columns(columns) if exponentiate else columns
        return self._build_table({"term": tuple(compress(self.terms, mask))}, columns)

    def goodness(self) -> pd.DataFrame:
        """Compute each member's goodness-of-fit measures.

        Returns:
            One row per member, with its group, the measures of
                [`Fit.goodness`][jaxbin.Fit.goodness] and its status.
        """
        self._solved.require_unchanged()
        members, positions = self._sorted_members
        measures = statistics.compute_member_goodness(self._solved, members, self._nobs[members])
        return self._build_table({}, {name: values[positions] for name, values in measures.items()})

    def summarize_performance(self, truth: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Summarise the members as replicates of a Monte Carlo study.

        Args:
            truth: The true values of the terms, as a vector or a mapping from term to value.
            level: The confidence level for coverage and rejection.

        Returns:
            One row per term, with the measures of [`Study.summary`][jaxbin.Study.summary].
        """
        values = performance.parse_truth(truth, self.terms, len(self.terms))
        performance.require_known_terms(values, self.terms)
        true_values, estimates = (
            np.array([values.get(t, np.nan) for t in self.terms]),
            self._estimates,
        )
        no_statistics = np.empty((len(self), 0, 2))
        results = ReplicateResults(
            self.coef, self.se, estimates.status, no_statistics, estimates.df
        )
        has_tests = not self._solved.options.ridge
        return pd.DataFrame(
            performance.summarize_terms(self.terms, true_values, results, level, has_tests)
        )

    def wald_test(self, hypothesis: str | list[str]) -> pd.DataFrame:
        """Test the same linear restrictions in every member.

        Args:
            hypothesis: The restrictions, as in [`Fit.wald_test`][jaxbin.Fit.wald_test].

        Returns:
            One row per member, with its group, `statistic`, `df`, `p_value` and status.
        """
        require_no_ridge(self._solved.options)
        parsed = parse_hypothesis(hypothesis, self.terms)
        values, df = (
            self._solved.compute_wald_statistics(parsed)[self._member_indices],
            len(parsed.matrix),
        )
        p_values = compute_chi2_or_f_p_values(values, df, self._estimates.df)
        return self._build_table({}, {"statistic": values, "df": df, "p_value": p_values})

    def predict(
        self,
        newdata: Any = None,
        scale: Literal["response", "link"] = "response",
        *,
        offset: Any = None,
    ) -> FloatArray | pd.Series:
        """Predict probabilities or linear predictors from every member.

        Args:
            newdata: The rows to predict. The default is the rows that were fitted.
            scale: `"response"` for probabilities, or `"link"` for the linear predictor.
            offset: The offset of `newdata`, as in `Fit.predict`.

        Returns:
            An array of shape `(members, rows)`. From `fit_by`, if the rows include the grouping
                columns (as the fitted rows do), each is predicted by its group's fit only, and the
                result is a Series.
        """
        return self._solved.predict(self._member_indices, newdata, offset, scale)

    def summary(self) -> str:
        """Summarise each coefficient's distribution over the members, and the status counts.

        Returns:
            Text, which a notebook renders as HTML.
        """
        return SummaryText.from_page(self._build_page())

    def __len__(self) -> int:
        return len(self._member_indices)

    @overload
    def __getitem__(self, key: int | str) -> Fit: ...
    @overload
    def __getitem__(self, key: slice | list[Any] | NumericArray) -> Fits: ...
    def __getitem__(self, key: Any) -> Fit | Fits:
        """Return one member as a `Fit`, or those of a slice, a list or a mask as `Fits`."""
        if isinstance(key, slice) or np.ndim(key) == 1:
            indices = self._member_indices[
                key if isinstance(key, slice) else self._find_positions(key)
            ]
            if not indices.size:
                raise InputError("The index selects no member of the batch. Select at least one.")
            return replace(self, _member_indices=indices)
        (position,) = self._find_positions([int(key) if isinstance(key, bool) else key])
        design, solution = self._solved.refit_member(self._member_indices[position])
        return cast("Fit", build_fit(design, self._solved.options, solution))

    def __iter__(self) -> Iterator[Fit]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        device = self._solved.options.devices.name
        description = f"{len(self):,} fits of {len(self.terms)} terms on {device}"
        return f"<Fits {self.link.name}: {description}, {format_status_counts(self.counts)}>"

    def _build_page(self) -> Page:
        return build_batch_summary(self._solved, self._member_indices, self.terms)

    def _build_table(self, labels: dict[str, Any], columns: dict[str, Any]) -> pd.DataFrame:
        """Build a frame with one row per member and label, adding group and status columns.

        Args:
            labels: Label columns, which are repeated for each member. If empty, each member has
                one row.
            columns: Value columns of full length, in member-major order.
        """
        rows_per_member = len(next(iter(labels.values()), [None]))
        members, rows = np.indices((len(self), rows_per_member)).reshape(2, -1)
        label_columns = {name: pd.Series(values).array[rows] for name, values in labels.items()}
        table = pd.DataFrame(label_columns | columns, copy=False)
        table["status"] = pd.Series(list(map(str, Status))).array[self._estimates.status[members]]
        if self._solved.options.firth:
            table["firth"] = self.firth[members]
        groups = self.groups.iloc[members].reset_index(drop=True)
        groups.columns = [f"{name}_group" if name in table else name for name in groups.columns]
        table = mask_tests(table) if self._solved.options.ridge and "p_value" in table else table
        return pd.concat([groups, table], axis=1)

    def _find_positions(self, keys: Any) -> NumericArray:
        """Return `keys` as positions or a mask. Those of `fit_outcomes` may be outcomes' names."""
        positions = np.asarray(keys)
        if positions.ndim > 1 or (positions.dtype == bool and len(positions) != len(self)):
            raise InputError(
                f"The index must be a position, or a list or mask for {len(self):,} fits."
            )
        if positions.dtype.kind in "biu" or not positions.size:
            return positions if positions.size else positions.astype(np.intp)
        if not isinstance(self._solved.source, OutcomeMembers):
            raise InputError(
                f"Fits are indexed by position, not by {next(iter(keys))!r}. See .groups."
            )
        position_by_name = {name: i for i, name in enumerate(self.groups.outcome)}
        for name in keys:
            if name not in position_by_name:
                raise build_unknown_name_error("outcome", name, list(position_by_name))
        return np.array([position_by_name[name] for name in keys])

    def _compute_by_member(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(solved, sorted members, *args)`, permuted into the public order."""
        self._solved.require_unchanged()
        members, positions = self._sorted_members
        return function(self._solved, members, *args)[positions]

    def _find_profile_limits(self, level: float, term_mask: Mask) -> FloatArray:
        """Return the limits of the terms in `term_mask`, with shape (members, 2, terms)."""
        return self._compute_by_member(likelihood_tests.compute_member_limits, level, term_mask)

    def _compare_with(self, smaller: Fits) -> pd.DataFrame:
        """Return the table of `jb.lr_test`, with this batch as the larger."""
        if type(smaller) is not type(self):
            raise InputError("Only one of the batches has groups. Give both the same groups.")
        if not np.array_equal(smaller._member_indices, self._member_indices):
            raise likelihood_tests.build_rows_error()
        statistic, df = self._compute_lr_statistics(smaller)
        p_values = compute_chi2_or_f_p_values(statistic, df)
        return self._build_table({}, {"statistic": statistic, "df": df, "p_value": p_values})

    def _compute_lr_statistics(self, smaller: Any) -> list[NumericArray]:
        """Return each member's statistic against its member of `smaller`, and its df."""
        members, positions = self._sorted_members
        results = likelihood_tests.compare_nested_batches(smaller._solved, self._solved, members)
        return [values[positions] for values in results]

    @cached_property
    def _sorted_members(self) -> tuple[IndexArray, IndexArray]:
        """The distinct members in the order of the solved batch, and each position's among them."""
        return np.unique(self._member_indices, return_inverse=True)

    @cached_property
    def _parameter_counts(self) -> FloatArray:
        members, positions = self._sorted_members
        return statistics.count_member_parameters(self._solved, members)[positions]

    @cached_property
    def _estimates(self) -> Estimates:
        """The solved batch's estimates, in the public order."""
        estimates, indices = self._solved.estimates, self._member_indices
        is_whole = indices.size == len(estimates.coef) and (np.diff(indices) > 0).all()
        return estimates if is_whole else estimates.take(indices)
