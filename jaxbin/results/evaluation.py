"""The methods that compare a model's predictions with outcomes, its own or those of new rows."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import pandas as pd

from jaxbin.data.options import DataOptions, parse_count
from jaxbin.data.validation import require_scalar
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.hypothesis_tests import TestResult, require_likelihood
from jaxbin.postestimation import classification, goodness_of_fit
from jaxbin.report.labels import has_outcomes
from jaxbin.report.notes import describe_data
from jaxbin.results.diagnostics import ChiSquareTest, Classification, Roc
from jaxbin.results.labels import label_measures
lazy from jaxbin.batch.validation import measures
lazy from jaxbin.fitted.new_rows import evaluate_new_rows


class EvaluationMixin:
    """A base class of `Regression`."""

    _model: Model
    _covariance: Covariance
    _maximizes_likelihood: ClassVar[bool] = False

    def validate(
        self, newdata: Any, y: Any = None, *, level: float = 0.95, **options: Unpack[DataOptions]
    ) -> pd.DataFrame:
        """Measure how well the model predicts new rows, without refitting it.

        Args:
            newdata: The rows, with their outcome. Incomplete rows are dropped.
            y: The outcome, as a column name or a vector, if `newdata` does not have the model's.
            level: The confidence level.
            **options: The per-row options of [`jb.fit`][jaxbin.fit], and `event`. By default,
                those of the model that are scalars or columns of `newdata`.

        Returns:
            The `estimate`, `std_error`, `conf_low`, `conf_high` and `nobs` of the measures `auc`,
                `brier`, `log_loss`, `observed_expected`, `calibration_intercept` and
                `calibration_slope`.

        Examples:
            >>> import jaxbin as jb
            >>> train, test = (jb.simulate([0, 1], 500, seed=seed) for seed in (1, 2))
            >>> jb.fit("y ~ x0", train).validate(test).estimate.round(1)["auc"].item()
            0.7
        """
        model = evaluate_new_rows(self._response_model, newdata, y, options)
        predictions, design = measures.Predictions.from_model(model), model.design
        (estimates,), (errors,) = measures.compute_performance(predictions, design)
        df, nobs = design.compute_cluster_df(), design.response.nobs
        return measures.build_performance_table(estimates, errors, level, df, nobs=nobs)

    def roc(self, newdata: Any = None, y: Any = None, **options: Unpack[DataOptions]) -> Roc:
        """Compute the ROC curve of the predicted probabilities.

        Args:
            newdata: The rows, as in `validate`. The default is those that were fitted.
            y: The outcome of `newdata`, as in `validate`.
            **options: The options of `newdata`, as in `validate`.

        Returns:
            The curve, and the area under it with its standard error.
        """
        model = self._select_rows(newdata, y, options)
        curve = classification.compute_roc(model.materialize_predictor())
        df = self._covariance.df if newdata is None else model.design.compute_cluster_df()
        return Roc(curve, df, list(describe_data(model)))

    def classification(
        self,
        threshold: float = 0.5,
        newdata: Any = None,
        y: Any = None,
        **options: Unpack[DataOptions],
    ) -> Classification:
        """Cross-tabulate the actual and predicted outcomes.

        Args:
            threshold: The probability at and above which the event is predicted.
            newdata: The rows, as in `validate`. The default is those that were fitted.
            y: The outcome of `newdata`, as in `validate`.
            **options: The options of `newdata`, as in `validate`.

        Returns:
            The confusion matrix, with accuracy, sensitivity, specificity and precision.
        """
        require_scalar("threshold", threshold)
        model = self._select_rows(newdata, y, options)
        confusion = model.fold_blocks(
            lambda block: classification.compute_confusion_matrix(block, threshold)
        )
        return Classification(confusion, threshold, list(describe_data(model)))

    def goodness(
        self, newdata: Any = None, y: Any = None, **options: Unpack[DataOptions]
    ) -> pd.Series:
        """Compute goodness-of-fit measures.

        Args:
            newdata: The rows, as in `validate`. The default is those that were fitted. For new
                rows, the null model is fitted to them, and no parameters are counted.
            y: The outcome of `newdata`, as in `validate`.
            **options: The options of `newdata`, as in `validate`.

        Returns:
            Each pseudo-R², the Brier score, the deviance and Pearson's statistic, by name.
        """
        model = self._select_likelihood_rows(newdata, y, options)
        if newdata is None:
            loglik, parameter_count = model.solution.loglik, self._parameter_count
        else:
            loglik, parameter_count = model.get_fitted_values().loglik, 0
        values = goodness_of_fit.compute_fit_measures(model, loglik, parameter_count)
        return label_measures(values, "goodness")

    def hosmer_lemeshow(
        self, groups: int = 10, newdata: Any = None, y: Any = None, **options: Unpack[DataOptions]
    ) -> ChiSquareTest:
        """Compare observed and expected successes in bins of the predicted probability.

        Args:
            groups: The number of bins, at least 3. Their edges are quantiles of the predicted
                probability, weighted by trials. Ties go to the lower bin.
            newdata: The rows, as in `validate`. The default is those that were fitted. The test has
                one degree of freedom for each bin of new rows, and two fewer for fitted rows.
            y: The outcome of `newdata`, as in `validate`.
            **options: The options of `newdata`, as in `validate`.

        Returns:
            The Hosmer-Lemeshow test. Its `table` has one row per bin.
        """
        require_scalar("groups", groups)
        model = self._select_likelihood_rows(newdata, y, options)
        remedy = "Use link_test." if newdata is None else "Use validate."
        require_likelihood(model.design.sampling_design, "a Hosmer-Lemeshow test", remedy)
        bin_count = min(parse_count("groups", groups, 3), 10**6)
        bins = classification.compute_calibration(model.materialize_predictor(), bin_count)
        df = len(bins["trials"]) - 2 * (newdata is None)
        test = TestResult(
            "Hosmer-Lemeshow test", classification.compute_hosmer_lemeshow(bins, df), df
        )
        if newdata is None:
            return self._build_test(test, bins)  # type: ignore[attr-defined]
        return ChiSquareTest._from_result(test, bins, describe_data(model))

    @property
    def _response_model(self) -> Model:
        """The model that gives the probabilities. It differs from `_model` if there are groups."""
        return self._model

    @property
    def _response_covariance(self) -> Covariance:
        """The covariance of the parameters of `_response_model`."""
        return self._covariance

    @property
    def _parameter_count(self) -> float:
        """The effective number of parameters, which is fractional under a ridge penalty."""
        return self._model.solution.rank

    def _select_rows(self, newdata: Any, y: Any, options: Mapping[str, Any]) -> Model:
        """Return the model of `newdata` or, if that is None, of the fitted rows."""
        if newdata is not None or y is not None or options:
            return evaluate_new_rows(self._response_model, newdata, y, options)
        if not has_outcomes(self):  # type: ignore[arg-type]
            raise InputError(
                "This model was built from coefficients and has no outcome data. Pass newdata."
            )
        self._model.require_solution()
        return self._response_model

    def _select_likelihood_rows(self, newdata: Any, y: Any, options: Mapping[str, Any]) -> Model:
        if not self._model.link.has_likelihood:
            raise InputError("This model has no likelihood, as p may exceed 1. Use validate.")
        model = self._select_rows(newdata, y, options)
        if newdata is None and not self._maximizes_likelihood:
            raise InputError(
                "This model was not fitted by likelihood. Use fit_test, or pass newdata."
            )
        return model
