"""scikit-learn: logistic regression with or without a ridge penalty, the AUC, and validation."""

__lazy_modules__ = ["sklearn.linear_model", "sklearn.metrics", "sklearn.model_selection"]

from functools import partial

import numpy as np
from problems import add_standard_errors
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from peers import TimedCall

USES_NUMPY_SE = True
_SOLVERS = "lbfgs", "newton-cholesky"
_RIDGE_TOLERANCES = {"lbfgs": 1e-8, "newton-cholesky": 1e-6}


def get_single_fits(case):
    return _bind_solvers(fit_with_se) if case.link == "logit" and not case.has_formula else {}


def get_interface_fits(interface, link):
    return _bind_solvers(fit_classifier) if interface == "sklearn" else {}


def get_statistic_calls(case_name):
    if case_name == "ridge":
        return _bind_solvers(prepare_ridge)
    return {"sklearn": prepare_roc} if case_name == "roc" else {}


def get_workflows(case_name):
    loop = {"cross": cross_validate, "optimism": correct_optimism}.get(case_name.partition("-")[0])
    return _bind_solvers(loop) if loop else {}


def cross_validate(solver, inputs, count):
    """Return the log loss and the AUC of the first penalty, over `count` repeats."""
    scores = []
    for ridge in inputs.penalties:
        model = LogisticRegression(C=1 / ridge if ridge else np.inf, solver=solver)
        for repeat in range(count):
            folds = StratifiedKFold(10, shuffle=True, random_state=repeat)
            p = cross_val_predict(model, inputs.X, inputs.y, cv=folds, method="predict_proba")[:, 1]
            scores.append([log_loss(inputs.y, p), roc_auc_score(inputs.y, p)])
    return np.mean(scores[:count], axis=0)


def correct_optimism(solver, inputs, count):
    """Return the corrected log loss and AUC."""
    rng, model = np.random.default_rng(0), LogisticRegression(C=np.inf, solver=solver)

    def score_rows(p, rows):
        return np.array([log_loss(inputs.y[rows], p[rows]), roc_auc_score(inputs.y[rows], p[rows])])

    optimism = []
    for rows in rng.integers(len(inputs.y), size=(count, len(inputs.y))):
        p = model.fit(inputs.X[rows], inputs.y[rows]).predict_proba(inputs.X)[:, 1]
        optimism.append(score_rows(p, rows) - score_rows(p, slice(None)))
    p = model.fit(inputs.X, inputs.y).predict_proba(inputs.X)[:, 1]
    return score_rows(p, slice(None)) - np.mean(optimism, axis=0)


def _bind_solvers(function):
    return {f"sklearn {solver}": partial(function, solver) for solver in _SOLVERS}


def fit_classifier(solver, problem, tolerance):
    model = LogisticRegression(
        C=np.inf, solver=solver, tol=tolerance, fit_intercept=False, max_iter=500
    )
    return model.fit(problem.X.astype(float, copy=False), problem.y).coef_[0], None


def fit_with_se(solver, problem, tolerance):
    return add_standard_errors(problem, fit_classifier(solver, problem, tolerance)[0])


def prepare_ridge(solver, data):
    X, y = data.ridge_arrays
    make_model = partial(LogisticRegression, C=0.1, solver=solver, tol=_RIDGE_TOLERANCES[solver])
    return TimedCall(lambda: make_model().fit(X, y).coef_)


def prepare_roc(data):
    return TimedCall(partial(roc_auc_score, data.frame.y.to_numpy(), data.fitted_probabilities))
