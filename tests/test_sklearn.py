"""The scikit-learn classifier."""

import pickle

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxbin as jb
from jaxbin.sklearn import BinaryRegression
from tests.support.generators import simulate_arrays

X, Y = simulate_arrays(200, 3, seed=3)
WEIGHTS = np.random.default_rng(0).uniform(0, 3, len(Y))


@parametrize_with_checks([BinaryRegression(), BinaryRegression(ridge=0)])
@pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": False}, {"class_weight": {"no": 1, "yes": 3}}],
)
@pytest.mark.parametrize(
    "convert_design", [np.array, sparse.csr_array, lambda X: np.c_[X, 0 * Y + 2.0]]
)
def test_logit_matches_logistic_regression(convert_design, options, weights):
    data, labels = convert_design(X), np.where(Y, "yes", "no")
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12, **options)
    actual = BinaryRegression(**options).fit(data, labels, weights)
    expected.fit(data, labels, weights)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-7)
    assert_allclose(actual.predict_proba(data), expected.predict_proba(data), atol=1e-7)
    assert_allclose(actual.decision_function(data), expected.decision_function(data), atol=1e-6)


def test_balanced_classes_have_equal_total_weight():
    actual = BinaryRegression(ridge=0, class_weight="balanced").fit(0 * X, Y, WEIGHTS)
    assert_allclose(actual.predict_proba(X[:1]), [[0.5, 0.5]])


def test_predict_returns_the_more_probable_class():
    model = BinaryRegression("cloglog", ridge=0).fit(X, Y)
    p = stats.gumbel_l.cdf(X @ model.coef_[0] + model.intercept_)
    assert_allclose(model.coef_[0], jb.fit_arrays(X, Y, link="cloglog").coef[1:])
    assert_allclose(model.predict_proba(X)[:, 1], p)
    assert (model.predict(X) == (p > 0.5)).all()


def test_predictions_use_the_estimated_link_shapes():
    X, y = simulate_arrays(5000, 2, seed=1)
    expected = jb.fit_arrays(3 * X, y, link="stukel").predict()
    model = BinaryRegression("stukel", ridge=0).fit(3 * X, y)
    assert_allclose(model.predict_proba(3 * X)[:, 1], expected)


def test_grid_search_scores_separable_folds():
    y, grid = X[:, 0] > 0, {"binaryregression__link": ["logit", "probit"]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), BinaryRegression()),
        grid | {"binaryregression__ridge": [0, 1e-8, 1]},
        scoring="neg_log_loss",
        cv=3,
        error_score="raise",
    )
    with pytest.warns(jb.SeparationWarning, match="Firth"):
        search.fit(X, y)
    assert (search.cv_results_["mean_test_score"] > -0.3).all()
    with pytest.warns(jb.SeparationWarning):
        model = BinaryRegression(ridge=0).fit(X, y)
    assert model.firth_
    assert_allclose(model.coef_[0], jb.fit_arrays(X, y, firth=True).coef[1:])


def test_full_dummy_encoding_needs_no_penalty(survey):
    model = make_pipeline(OneHotEncoder(), BinaryRegression(ridge=0))
    probabilities = model.fit(survey[["group"]], survey.y).predict_proba(survey[["group"]])
    assert_allclose(probabilities[:, 1], survey.groupby("group").y.transform("mean"))


def test_multiclass_works_with_one_vs_rest():
    y = np.digitize(X[:, 0], [-0.5, 0.5])
    with pytest.raises(ValueError, match="OneVsRestClassifier"):
        BinaryRegression().fit(X, y)
    assert cross_val_score(OneVsRestClassifier(BinaryRegression()), X, y, cv=2).min() > 0.7


def test_firth_with_default_ridge_raises():
    with pytest.raises(jb.InputError, match="ridge=0"):
        BinaryRegression(firth=True).fit(X, Y)


def test_fitted_classifier_does_not_store_the_data():
    assert len(pickle.dumps(BinaryRegression().fit(X, Y))) < X.nbytes / 4


def test_every_result_round_trips_through_joblib(survey, tmp_path):
    fit = jb.fit("y ~ bs(x, df=3) + np.log(age) * group", survey, link="probit")
    linear_fit, study = jb.fit_lpm("y ~ x", survey), jb.study([0, 1], 50, 20, seed=1)
    results = [
        *(fit, linear_fit, study, fit.summary(), fit.roc(), fit.classification(), fit.model_test()),
        *(
            fit.bootstrap(20, seed=1),
            jb.fit_by("y ~ x", survey, by="group"),
            jb.table([fit, linear_fit]),
        ),
        jb.fit_min_chi2("killed ~ log_dose", jb.datasets.beetles(), trials="exposed"),
        jb.from_coefficients("y ~ x", {"Intercept": 0, "x": 1}),
    ]
    joblib.dump(results, tmp_path / "results")
    restored = joblib.load(tmp_path / "results", mmap_mode="r")
    assert [r._repr_html_() for r in restored] == [r._repr_html_() for r in results]
    pd.testing.assert_frame_equal(restored[0].effects(by="group"), fit.effects(by="group"))
    pd.testing.assert_frame_equal(restored[2].data(3), study.data(3))


def test_convergence_error_round_trips_through_pickle():
    with pytest.raises(jb.ConvergenceError) as exc_info:
        jb.fit_arrays(X, Y, max_iter=1)
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_estimator_with_devices_can_be_cloned_and_pickled():
    estimator = BinaryRegression(devices=jax.devices()[:2])
    for copy in (clone(estimator), pickle.loads(pickle.dumps(estimator))):
        assert copy.get_params()["devices"] == jax.devices()[:2]
