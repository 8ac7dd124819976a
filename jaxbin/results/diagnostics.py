"""The results of hypothesis tests, ROC analysis and classification."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.inference.hypothesis_tests import TestResult
from jaxbin.inference.wald import compute_critical_value
from jaxbin.inference.wild_bootstrap import WildBootstrap
from jaxbin.postestimation.classification import RocCurve
from jaxbin.report.page import DisplayMixin, Page
from jaxbin.report.text import (
    format_count,
    format_number,
    format_p_value,
    format_tails,
    sanitize_text,
)
from jaxbin.results.labels import make_read_only

_COLUMN_FORMATTERS: dict[str, Any] = {"trials": format_count, "observed": format_count, "term": str}


@dataclass(frozen=True, eq=False)
class ChiSquareTest(DisplayMixin):
    """A hypothesis test. Its statistic and p-value are NaN if the hypothesis is not estimable."""

    name: str
    """The description of the test."""
    statistic: float
    """The chi-square statistic."""
    df: float
    """The degrees of freedom of `statistic`."""
    denominator_df: float
    """If finite, as with clusters, the p-value refers `statistic / df` to the F distribution."""
    p_value: float
    """The upper-tail probability of the statistic under the null hypothesis."""
    _table_columns: Mapping[str, Any]
    _caveats: Sequence[str]

    @classmethod
    def _from_result(
        cls, test: TestResult, table: Mapping[str, Any], notes: Iterable[str]
    ) -> ChiSquareTest:
        fields = test.name, test.statistic, test.df, test.denominator_df, test.p_value
        return cls(*fields, table, list(notes))

    @property
    def table(self) -> pd.DataFrame:
        """A Wald test's restrictions as left side minus right, Hosmer-Lemeshow bins, or AUCs."""
        return pd.DataFrame(self._table_columns)

    def tidy(self) -> pd.DataFrame:
        """Return the test as a frame.

        Returns:
            One row, with the columns `test`, `statistic`, `df` and `p_value`.
        """
        columns = {name: [self[name]] for name in ("statistic", "df", "p_value")}
        return pd.DataFrame({"test": [self.name], **columns})

    def __getitem__(self, name: str) -> float:
        return {"statistic": self.statistic, "df": self.df, "p_value": self.p_value}[name]

    def __repr__(self) -> str:
        if math.isnan(self.statistic):
            return f"{sanitize_text(self.name)}: not determined by the data"
        p_text = format_p_value(self.p_value)
        p_text = p_text.replace("<", "< ") if "<" in p_text else f"= {p_text}"
        result = f"chi2({self.df:g}) = {self.statistic:,.3f}"
        if self.denominator_df < math.inf:
            result += f", F({self.df:g}, {self.denominator_df:g}) = {self.statistic / self.df:,.3f}"
        return f"{sanitize_text(self.name)}: {result}, p {p_text}"

    def _build_display_page(self) -> Page:
        columns = [
            [name, *map(_COLUMN_FORMATTERS.get(name, format_number), values)]
            for name, values in self._table_columns.items()
        ]
        rows = list(zip(*columns, strict=True))
        page = Page(repr(self), rows=rows, notes=self._caveats, label_column_count=0)
        return page.truncate_rows(".table")


@dataclass(frozen=True, eq=False, repr=False)
class MonteCarloTest(ChiSquareTest):
    """A test whose p-value is by simulation."""

    replicates: FloatArray
    """The statistic of each replicate."""
    seed: int
    """The random seed, whether specified or generated."""
    _noun: ClassVar[str] = "replicates"

    @property
    def p_value_mcse(self) -> float:
        """The Monte Carlo standard error of `p_value`."""
        return math.sqrt(self.p_value * (1 - self.p_value) / len(self.replicates))

    def __repr__(self) -> str:
        result = f"statistic = {self.statistic:,.3f}, p = {self.p_value:.3g}"
        return f"{sanitize_text(self.name)}: {result} ({len(self.replicates):,} {self._noun})"


@dataclass(frozen=True, eq=False, repr=False)
class PermutationTest(MonteCarloTest):
    """A likelihood-ratio test whose p-value is by permutation, from `Fit.permutation_test`."""

    _noun: ClassVar[str] = "permutations"


@dataclass(frozen=True, eq=False, repr=False)
class WildBootstrapTest(MonteCarloTest):
    """A cluster-robust score test, from `Fit.wild_bootstrap_test`."""

    _bootstrap: WildBootstrap

    @classmethod
    def _from_bootstrap(
        cls, subject: str, bootstrap: WildBootstrap, value: float
    ) -> WildBootstrapTest:
        statistic, p_value, replicates = bootstrap.test_value(value)
        weights = "Webb's six-point" if bootstrap.uses_webb_weights else "Rademacher"
        notes = [f"The scores of {bootstrap.cluster_count:,} clusters had {weights} weights."]
        name, df = f"Wild bootstrap test of {subject}", int(bootstrap.tested_mask.sum())
        test = name, statistic, df, math.inf, p_value
        return cls(*test, {}, notes, make_read_only(replicates), bootstrap.seed, bootstrap)

    def conf_int(self, level: float = 0.95) -> tuple[float, float]:
        """Invert the test of one coefficient.

        Args:
            level: The confidence level.

        Returns:
            The limits, possibly infinite, of the values around the estimate that are not rejected.
        """
        self._bootstrap.model.require_unchanged()
        return self._bootstrap.find_limits(level)


@dataclass(frozen=True, eq=False)
class Roc(DisplayMixin):
    """The receiver operating characteristic (ROC) curve of a fit, from `Fit.roc`."""

    _curve: RocCurve
    _df: float
    _caveats: Sequence[str]

    @property
    def auc(self) -> float:
        """The area under the curve: the probability that a success is ranked above a failure.

        A tie in the fitted probabilities counts as one half.
        """
        return self._curve.auc

    @property
    def auc_se(self) -> float:
        """DeLong's standard error of `auc`, which treats the fitted probabilities as fixed."""
        return float(self._curve.auc_se)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Compute the Wald confidence interval of `auc`.

        Args:
            level: The confidence level.

        Returns:
            The lower and upper limits, clipped to [0, 1].
        """
        margin = compute_critical_value(level, self._df) * self.auc_se
        low, high = np.clip([self.auc - margin, self.auc + margin], 0, 1).tolist()
        return low, high

    @property
    def curve(self) -> pd.DataFrame:
        """The false and true positive rates of predicting the event at and above each threshold."""
        columns = {"threshold": np.r_[np.inf, self._curve.probabilities[::-1]]}
        for kind, counts in (("false", self._curve.failures), ("true", self._curve.successes)):
            positives = np.r_[0, counts[::-1].cumsum()]
            columns[f"{kind}_positive_rate"] = positives / positives[-1]
        return pd.DataFrame(columns, copy=False)

    def __repr__(self) -> str:
        return f"<Roc: AUC {self.auc:.4f}, standard error {self.auc_se:.4f}>"

    def _build_page(self) -> Page:
        cells = map(format_number, (self.auc, self.auc_se, *self.interval()))
        rows = [("", "Estimate", "Std. error", *format_tails(0.95)), ("AUC", *cells)]
        extension = ", extended to the clusters or the survey design" * math.isfinite(self._df)
        notes = [f"The standard error is DeLong's{extension}.", *self._caveats]
        return Page("ROC curve", rows=rows, notes=notes)


@dataclass(frozen=True, eq=False)
class Classification(DisplayMixin):
    """The confusion matrix of a fit and the rates derived from it, from `Fit.classification`."""

    _confusion: FloatArray  # Trial counts, indexed by [actual, predicted].
    threshold: float
    """The fitted probability at and above which the event is predicted."""
    _caveats: Sequence[str]

    @property
    def table(self) -> pd.DataFrame:
        """The number of trials by actual outcome (rows) and predicted outcome (columns)."""
        dtype = None if (self._confusion % 1).any() else np.int64
        rows, columns = (pd.RangeIndex(2, name=name) for name in ("actual", "predicted"))
        return pd.DataFrame(np.array(self._confusion, dtype), rows, columns)

    @property
    def accuracy(self) -> float:
        """The proportion of trials classified correctly."""
        return _compute_proportion(float(self._confusion.trace()), self._confusion)

    @property
    def naive_accuracy(self) -> float:
        """The accuracy of the naive rule, which always predicts the more frequent outcome."""
        return _compute_proportion(self._confusion.sum(axis=1).max(), self._confusion)

    @property
    def gain(self) -> float:
        """The number of trials classified correctly, minus that number for the naive rule."""
        return float(self._confusion.trace() - self._confusion.sum(axis=1).max())

    @property
    def sensitivity(self) -> float:
        """The true positive rate: the proportion of actual 1s that are predicted as 1."""
        return _compute_proportion(self._confusion[1, 1], self._confusion[1])

    @property
    def specificity(self) -> float:
        """The true negative rate: the proportion of actual 0s that are predicted as 0."""
        return _compute_proportion(self._confusion[0, 0], self._confusion[0])

    @property
    def precision(self) -> float:
        """The positive predictive value: the proportion of predicted 1s that are actual 1s."""
        return _compute_proportion(self._confusion[1, 1], self._confusion[:, 1])

    def __repr__(self) -> str:
        rates = f"{self.accuracy:.1%} right, against {self.naive_accuracy:.1%} for the naive rule"
        return f"<Classification at {self.threshold:g}: {rates}>"

    def _build_page(self) -> Page:
        rows = [["", "Predicted 0", "Predicted 1"]]
        for outcome, counts in enumerate(self._confusion):
            rows.append([f"Actual {outcome}", *(format_count(round(n, 2)) for n in counts)])
        gain = f"{format_count(round(abs(self.gain), 2))} {'fewer' if self.gain < 0 else 'more'}"
        result_lines = [
            f"At threshold {self.threshold:g}: {self.accuracy:.1%} right, against "
            f"{self.naive_accuracy:.1%} for the naive rule ({gain}).",
            f"Found {self.sensitivity:.1%} of the 1s and {self.specificity:.1%} of the 0s.",
        ]
        return Page("Hits and misses", rows=rows, result_lines=result_lines, notes=self._caveats)


def _compute_proportion(numerator: float, counts: FloatArray) -> float:
    """Return `numerator / counts.sum()`, or NaN if all `counts` are zero."""
    return float(numerator / counts.sum()) if counts.any() else math.nan
