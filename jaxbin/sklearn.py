"""A scikit-learn classifier backed by the jaxbin solver."""

import copy
import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.core.links import Link
from jaxbin.data.arrays import build_array_design, read_matrix
from jaxbin.data.options import MAX_ITER, Options, Solver
from jaxbin.data.validation import format_value, read_floats
from jaxbin.errors import InputError, SeparationWarning, import_optional
from jaxbin.execution import link_evaluation
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.placement import export_devices, import_devices
from jaxbin.execution.sources.uncompiled import split_row_blocks
from jaxbin.execution.threads import map_parallel
from jaxbin.report.notes import describe_divergence
from jaxbin.solvers.single_fit import select_devices, solve_model

import_optional("sklearn", "sklearn", "jaxbin.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin  # noqa: E402
from sklearn.utils.class_weight import compute_sample_weight  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["BinaryRegression"]


class BinaryRegression(ClassifierMixin, BaseEstimator):
    """Binary regression with any link, as a scikit-learn classifier. It stores no training data.

    Args:
        link: The link function, as in [`jb.fit`][jaxbin.fit].
        ridge: The ridge penalty. With logit, the estimates equal those of `LogisticRegression`
            with `C=1/ridge`. With `ridge=0`, separated data are fitted with Firth's penalty, so
            that every row has a prediction.
        firth: Whether to use Firth's penalty even without separation. It requires `ridge=0`.
        fit_intercept: Whether to estimate an intercept.
        class_weight: `"balanced"`, or a dict from class to weight.
        solver: `"auto"`, `"newton"` or `"lbfgs"`, as in `jb.fit`.
        max_iter: The maximum number of iterations.
        devices: The JAX devices to shard the rows over, as in `jb.fit`.

    Attributes:
        coef_: The slopes, shape `(1, features)`. With `ridge=0`, an aliased column has 0.
        intercept_: The intercept, shape `(1,)`.
        classes_: The two class labels. The second is the event.
        link_: The `Link`, with any shape parameters at their estimates.
        firth_: Whether Firth's penalty was used.
        n_iter_: The number of iterations, shape `(1,)`.

    Examples:
        >>> model = BinaryRegression(link="probit").fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
        >>> model.predict([[0.5], [2.5]]).tolist()
        ['a', 'b']
    """

    def __init__(
        self,
        link: str | Link = "logit",
        *,
        ridge: float = 1.0,
        firth: bool = False,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: Solver = "auto",
        max_iter: int = MAX_ITER,
        devices: Any = None,
    ) -> None:
        self.link = link
        self.ridge = ridge
        self.firth = firth
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.max_iter = max_iter
        self.devices = devices

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier.

        Args:
            X: An array, frame or sparse matrix, shape `(rows, features)`.
            y: Labels from exactly two classes, shape `(rows,)`.
            sample_weight: Frequency weights: the number of observations that each row represents.

        Returns:
            This classifier, fitted.
        """
        if self.firth and self.ridge:
            raise InputError(f"firth=True conflicts with ridge={self.ridge!r}. Pass ridge=0.")
        options = Options.from_arguments(self.get_params())
        X, y = validate_data(self, X, y, accept_sparse="csr")
        self.classes_, is_event = _encode_classes(y)
        weights = self._compute_weights(y, is_event, sample_weight)
        design = build_array_design(X, is_event, self.fit_intercept, {"freq_weights": weights})
        design = design if self.fit_intercept else replace(design, constant=None)
        options = options._replace(devices=select_devices(options.devices, design))
        solution = solve_model(design, options)
        if solution.separation is not None:
            remedy = "So Firth's penalty was used. To avoid this, set ridge above 0."
            message = f"{describe_divergence(design, solution)} {remedy}"
            warnings.warn(message, SeparationWarning, stacklevel=2)
            solution = solve_model(design, options._replace(firth=True))
        beta, intercept = solution.coef.copy(), 0.0
        if design.constant is not None:  # The added intercept, or a constant column of X.
            column, value = design.constant
            intercept, beta[column] = beta[column] * value, 0
        self.coef_, self.intercept_ = beta[None, design.x.intercept :], np.array([intercept])
        self.link_, self.firth_ = options.link.replace_shapes(solution.shapes), solution.firth
        self.n_iter_ = np.array([max(len(solution.log) - 1, 1)])
        return self

    def predict_log_proba(self, X: Any) -> FloatArray:
        """Predict the log probability of each class.

        Args:
            X: The features, shape `(rows, features)`.

        Returns:
            An array of shape `(rows, 2)`, with columns in the order of `classes_`.
        """
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        eta = DesignMatrix(read_matrix(X)[0]) @ self.coef_[0] + self.intercept_[0]
        log_proba, link = np.empty((eta.size, 2)), self.link_

        def fill_rows(rows: slice) -> None:
            event_first = link_evaluation.compute_log_probabilities(
                link, eta[rows], link.shapes, eta.size
            )
            log_proba[rows] = event_first[::-1].T

        map_parallel(fill_rows, split_row_blocks(eta.size, 1))
        return log_proba

    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the probability of each class.

        Args:
            X: The features, shape `(rows, features)`.

        Returns:
            An array of shape `(rows, 2)`, with columns in the order of `classes_`.
        """
        log_proba = self.predict_log_proba(X)
        return np.exp(log_proba, out=log_proba)

    def decision_function(self, X: Any) -> FloatArray:
        """Predict the log odds of the second class, which for logit are the linear predictor.

        Args:
            X: The features, shape `(rows, features)`.

        Returns:
            An array of shape `(rows,)`.
        """
        log_q, log_p = self.predict_log_proba(X).T
        return np.nan_to_num(log_p - log_q, copy=False)

    def predict(self, X: Any) -> NumericArray:
        """Predict the more probable class.

        Args:
            X: The features, shape `(rows, features)`.

        Returns:
            Class labels, shape `(rows,)`.
        """
        is_event = self.decision_function(X) > 0
        return self.classes_[is_event.astype(np.intp)]

    def __sklearn_clone__(self) -> Self:
        """Clone without deep-copying `devices`, because JAX devices cannot be copied."""
        without_devices = copy.copy(self).set_params(devices=None)
        return BaseEstimator.__sklearn_clone__(without_devices).set_params(devices=self.devices)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "devices": export_devices(self.devices)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"devices": import_devices(state["devices"])})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class, tags.input_tags.sparse = False, True
        return tags

    def _compute_weights(
        self, y: NumericArray, is_event: Mask, sample_weight: Any
    ) -> FloatArray | None:
        """Multiply `sample_weight` by the class weights; return None if neither is specified."""
        if sample_weight is None and self.class_weight is None:
            return None
        weights = read_floats(
            1.0 if sample_weight is None else sample_weight, "sample_weight", len(y)
        )
        if not (class_totals := np.bincount(is_event, weights)).all():
            raise InputError("sample_weight is zero in every row of a class. Weight both classes.")
        if self.class_weight == "balanced":
            return weights * (class_totals.mean() / class_totals)[is_event.astype(np.intp)]
        return weights * compute_sample_weight(self.class_weight, y)


def _encode_classes(y: NumericArray) -> tuple[NumericArray, Mask]:
    """Return the two sorted class labels, and the mask of the rows in the second class.

    Unlike scikit-learn's own validation, this does not sort `y`.
    """
    classes = np.unique(y[[0, (y != y[0]).argmax()]])
    is_event = y == classes[-1]
    if not (is_event | (y == classes[0])).all():
        check_classification_targets(y)
        raise InputError(
            "Only binary classification is supported. For more classes, wrap this in "
            "OneVsRestClassifier."
        )
    check_classification_targets(classes)
    if classes.size == 1:
        raise InputError(f"y holds only one class, {format_value(y[0])}. Both are needed.")
    return classes, is_event
