"""The base class of models fitted to data, by maximum likelihood or by least squares."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from jaxbin.data.survey import ReplicateSurvey
from jaxbin.errors import InputError
from jaxbin.inference.collinearity import build_inflation_table
from jaxbin.inference.hypothesis_tests import HypothesisTester
from jaxbin.results.diagnostics import ChiSquareTest
from jaxbin.results.regression import Regression
from jaxbin.solvers.solution import Status

type TestKind = Literal["wald", "lr", "score"] | None


@dataclass(frozen=True, eq=False, repr=False)
class FittedRegression(Regression):
    """A model that was fitted to data, and so has hypothesis tests."""

    @property
    def status(self) -> Status:
        """`"converged"` or `"separated"`; in a batch, also `"not_converged"` or `"invalid"`."""
        return self._model.solution.status

    @property
    def nobs(self) -> float:
        """The number of rows used, or the sum of their frequency weights."""
        return self._model.design.response.nobs

    @property
    def rank(self) -> int:
        """The number of parameters that are not aliased."""
        return self._model.solution.rank

    @property
    def df_resid(self) -> float:
        """The residual degrees of freedom."""
        return self.nobs - self._parameter_count

    def term_tests(self, test: TestKind = None) -> pd.DataFrame:
        """Test that each formula term's coefficients are zero, given the other terms.

        Args:
            test: `"lr"`, `"wald"` or `"score"`. The default is `"lr"`, or `"wald"` if the standard
                errors are robust or clustered or the model has no likelihood.

        Returns:
            One row per term, with its statistic, degrees of freedom and p-value.
        """
        return self._tester.test_each_term(test)

    def variable_tests(self, test: TestKind = None) -> pd.DataFrame:
        """Test each variable by a joint test of every term that involves it.

        Args:
            test: `"lr"`, `"wald"` or `"score"`, with the same default as in `term_tests`.

        Returns:
            One row per variable, with its statistic, degrees of freedom and p-value.
        """
        return self._tester.test_each_variable(test)

    def vif(self) -> pd.DataFrame:
        """Compute each term's variance inflation factor, generalised for terms of several columns.

        Returns:
            One row per term, with `vif`, `df` and `se_inflation`, which is `vif ** (1 / (2 * df))`.
                The factor of an aliased term is infinite.
        """
        return build_inflation_table(self._model)

    def joint_test(
        self,
        terms: str | list[str] | None = None,
        test: TestKind = None,
        *,
        variables: str | list[str] | None = None,
    ) -> ChiSquareTest:
        """Test that several terms are jointly zero.

        Args:
            terms: The names of formula terms or of individual coefficients.
            test: `"lr"`, `"wald"` or `"score"`, with the same default as in `term_tests`.
            variables: Column names in the data, as an alternative to `terms`. Every term that
                involves one of them is tested.

        Returns:
            The test statistic, degrees of freedom and p-value.
        """
        if variables is None:
            return self._build_test(self._tester.test_terms(terms, test))
        if terms is not None:
            raise InputError("Both terms and variables were given. Pass one of them.")
        return self._build_test(self._tester.test_variables(variables, test))

    def model_test(self, test: TestKind = None) -> ChiSquareTest:
        """Test the model against the intercept-only model with the same offset and weights.

        Args:
            test: `"lr"`, `"wald"` or `"score"`, with the same default as in `term_tests`.

        Returns:
            The test statistic, degrees of freedom and p-value.
        """
        return self._build_test(self._tester.test_model(test))

    def _collect_statistics(self) -> dict[str, float]:
        response, cluster_counts = self._model.design.response, self._covariance.cluster_counts
        statistics = {"nobs": self.nobs, "df_resid": self.df_resid}
        if response.is_grouped:
            statistics["trials"] = round(sum(response.totals), 6)
        has_clusters = cluster_counts and not isinstance(self._covariance.survey, ReplicateSurvey)
        return statistics | ({"clusters": min(cluster_counts)} if has_clusters else {})

    @property
    def _tester(self) -> HypothesisTester:
        return HypothesisTester(self._model, self._covariance, None)
