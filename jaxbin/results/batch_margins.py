"""The effects, changes and average predictions of the members of a batch."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbin.batch.effects import compute_member_margins
from jaxbin.fitted.evaluation_data import AtSettings
from jaxbin.postestimation.effects.comparisons import Comparison
from jaxbin.postestimation.effects.discrete_changes import ChangeRequest
from jaxbin.postestimation.effects.requests import AverageRequest, EffectsRequest, MarginRequest
from jaxbin.results.regression import CovariateReference


class BatchMarginsMixin:
    """A base class of `Fits`."""

    def effects(
        self,
        variables: str | list[str] | None = None,
        at: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute each member's marginal effects on its own rows.

        Factor levels, and whether a variable is 0/1, are determined from all rows of the batch.

        Args:
            variables: The variables, as in [`Fit.effects`][jaxbin.Fit.effects].
            at: The covariate values to evaluate at, as in `Fit.effects`.
            others: The values of the variables that `at` does not name, as in `Fit.effects`.
            comparison: The scale of the comparison, as in `Fit.effects`.
            hypothesis: Contrasts of the table's rows, as in `Fit.effects`.
            unconditional: Whether the covariates are a sample, as in `Fit.effects`.
            level: The confidence level.

        Returns:
            One row per member and margin, with the member's group and status.
        """
        settings = self._parse_settings(at, others)
        request = EffectsRequest(variables, settings, Comparison.from_argument(comparison))
        return self._build_margin_table(request, hypothesis, unconditional, level)

    def change(
        self,
        variable: str,
        delta: float | list[float] = 1.0,
        at: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute the change in probability when `delta` is added to a variable, like `effects`.

        Args:
            variable: The variable to change, as in [`Fit.change`][jaxbin.Fit.change].
            delta: The increment, or a list of increments.
            at: The covariate values to evaluate at, as in `Fit.effects`.
            others: The values of the variables that `at` does not name, as in `Fit.effects`.
            comparison: The scale of the comparison, as in `Fit.effects`.
            hypothesis: Contrasts of the table's rows, as in `Fit.effects`.
            unconditional: Whether the covariates are a sample, as in `Fit.effects`.
            level: The confidence level.

        Returns:
            One row per member and margin, with the member's group and status.
        """
        settings = self._parse_settings(at, others)
        request = ChangeRequest.from_arguments(variable, delta, settings, comparison)
        return self._build_margin_table(request, hypothesis, unconditional, level)

    def average_predictions(
        self,
        at: Any = None,
        *,
        others: CovariateReference = None,
        comparison: str = "difference",
        hypothesis: Any = None,
        unconditional: bool = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Compute the mean predicted probability, like `effects`.

        Args:
            at: The covariate values to evaluate at, as in `Fit.effects`.
            others: The values of the variables that `at` does not name, as in `Fit.effects`.
            comparison: The scale of the comparison, as in `Fit.effects`.
            hypothesis: Contrasts of the table's rows, as in `Fit.effects`.
            unconditional: Whether the covariates are a sample, as in `Fit.effects`.
            level: The confidence level.

        Returns:
            One row per member and margin, with the member's group and status.
        """
        settings = self._parse_settings(at, others)
        request = AverageRequest(settings, Comparison.from_argument(comparison))
        return self._build_margin_table(request, hypothesis, unconditional, level)

    def _parse_settings(self: Any, at: Any, others: Any) -> AtSettings:
        names = self._solved.source.term_structure.factors_by_variable
        return AtSettings.from_arguments(at, others, names)

    def _build_margin_table(
        self: Any, request: MarginRequest, hypothesis: Any, unconditional: bool, level: float
    ) -> pd.DataFrame:
        members, positions = self._sorted_members
        layout, *arrays = compute_member_margins(
            self._solved, members, request, hypothesis, unconditional
        )
        estimates, errors = (values[positions].ravel() for values in arrays)
        df = np.repeat(self._estimates.df, arrays[0].shape[1])
        columns = layout.build_columns(estimates, errors, level, df, self.link, self.link.shapes)
        return self._build_table(layout.labels, columns)
