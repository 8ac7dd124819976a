"""The data of the statistics benchmarks, and jaxbin's call for each statistic."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from peers import TimedCall
from problems import SYNTHETIC_FORMULA, make_problem

import jaxbin as jb


def copy_without_caches(fit):
    """Return a copy of `fit` with no cached statistics. The benchmarks' only use of internals."""
    return replace(fit, _model=replace(fit._model))


class StatisticData:
    """The inputs shared by jaxbin and its peers. Each is built on first use, before any timing."""

    # Has no interaction, so that effects by design column equal effects by variable.
    formula = SYNTHETIC_FORMULA._replace(interactions=[]).text + " + x10"
    interaction_formula = "y ~ x0 * x1 + I(x0 ** 2) + region"

    def __init__(self, row_count):
        self.row_count = row_count

    @cached_property
    def frame(self):
        rng = np.random.default_rng(1)
        return make_problem(self.row_count, 19, layout="pandas").frame.assign(
            x10=rng.standard_normal(self.row_count),
            school=rng.integers(self.row_count // 20, size=self.row_count),
        )

    @cached_property
    def categorical_frame(self):
        return self.frame.astype({"region": "category", "y": int})

    @cached_property
    def numeric_frame(self):
        return self.frame[["y", *(f"x{j}" for j in range(11))]]

    @cached_property
    def fit(self):
        return jb.fit(self.formula, self.frame)

    @cached_property
    def fitted_probabilities(self):
        return copy_without_caches(self.fit).predict().to_numpy()

    @cached_property
    def arrays(self):
        """X, with 20 columns of which the first is the intercept, and y."""
        problem = make_problem(self.row_count, 20)
        return problem.X, problem.y

    @cached_property
    def fractional_arrays(self):
        X, y = self.arrays
        return X, (y + np.abs(np.sin(np.arange(self.row_count)))) / 2

    @cached_property
    def ridge_arrays(self):
        """`arrays` without the intercept column, which each library adds unpenalized."""
        X, y = self.arrays
        return np.ascontiguousarray(X[:, 1:]), y

    @cached_property
    def profile_arrays(self):
        X, y = self.arrays
        return np.ascontiguousarray(X[:, :5]), y


def _bind_fit(fit, compute, to_array=np.asarray):
    """Return a `TimedCall` of `compute` on a copy of `fit` without caches."""
    return TimedCall(lambda: compute(copy_without_caches(fit)), to_array)


def _wrap_statistic(compute, to_array=np.asarray):
    return lambda data: _bind_fit(data.fit, compute, to_array)


def _select_slopes(effects):
    """Return the estimates and standard errors of the continuous variables x0 to x10."""
    return effects.to_numpy()[[*range(10), -1], 2:4]


def _sort_by_name(series):
    return series.sort_index()


def _prepare_effects_by_group(data):
    fit = jb.fit(data.interaction_formula, data.categorical_frame)
    return _bind_fit(fit, lambda fit: fit.effects("x0", by="region").estimate)


def _prepare_cluster(data):
    clusters = data.frame.school.to_numpy()
    return _bind_fit(data.fit, lambda fit: fit.with_vcov("HC1", cluster=clusters).se, _sort_by_name)


def _prepare_robust_fit(X, y):
    return TimedCall(lambda: jb.fit_arrays(X, y, vcov="HC0").se)


def _prepare_describe(data):
    frame = data.numeric_frame
    return TimedCall(lambda: jb.describe("y ~ .", frame)["median"])


def _prepare_lpm(data):
    formula, frame = SYNTHETIC_FORMULA.text, data.frame
    return TimedCall(lambda: np.sort(jb.fit_lpm(formula, frame).se))


def _prepare_ridge(data):
    X, y = data.ridge_arrays
    return TimedCall(lambda: jb.fit_arrays(X, y, ridge=10).coef.to_numpy()[1:])


def _prepare_firth(data):
    X, y = data.arrays
    return TimedCall(lambda: jb.fit_arrays(X, y, firth=True).coef)


def _prepare_firth_profile(data):
    X, y = data.profile_arrays
    return TimedCall(lambda: jb.fit_arrays(X, y, firth=True).tidy(interval="profile").iloc[:, -2:])


# Maps a statistic's name to `prepare(data) -> TimedCall`. Each peer's call gives the same array.
JAXBIN_CALLS = {
    "effects": _wrap_statistic(lambda fit: fit.effects(), _select_slopes),
    "effects-at-means": _wrap_statistic(lambda fit: fit.effects(at="mean"), _select_slopes),
    "effects-by-group": _prepare_effects_by_group,
    "predictions": _wrap_statistic(lambda fit: fit.predictions()),
    "predict-new-rows": lambda data: _bind_fit(data.fit, lambda fit: fit.predict(data.frame)),
    "robust": _wrap_statistic(lambda fit: fit.with_vcov("HC0").se, _sort_by_name),
    "cluster": _prepare_cluster,
    "robust-fit": lambda data: _prepare_robust_fit(*data.arrays),
    "wald-test": _wrap_statistic(lambda fit: fit.wald_test("x0 = x1, x2 = 0").statistic),
    "term-tests": _wrap_statistic(lambda fit: sorted(fit.term_tests().statistic)),
    "model-test": _wrap_statistic(lambda fit: fit.model_test().statistic),
    "link-test": _wrap_statistic(lambda fit: fit.link_test().statistic),
    # McFadden's R², Pearson's chi-squared and the Brier score.
    "goodness": _wrap_statistic(lambda fit: fit.goodness().to_numpy()[[0, 11, 9]]),
    "classification": _wrap_statistic(
        lambda fit: fit.classification(), lambda result: result.table
    ),
    "roc": _wrap_statistic(lambda fit: fit.roc().auc),
    "hosmer-lemeshow": _wrap_statistic(lambda fit: fit.hosmer_lemeshow().statistic),
    "residuals": _wrap_statistic(lambda fit: fit.residuals()),
    "influence": _wrap_statistic(lambda fit: fit.influence().cooks_distance),
    "describe": _prepare_describe,
    "lpm": _prepare_lpm,
    "fractional": lambda data: _prepare_robust_fit(*data.fractional_arrays),
    "ridge": _prepare_ridge,
    "firth": _prepare_firth,
    "firth-profile": _prepare_firth_profile,
}
