"""Equivalent representations of the same data give the same statistics."""

import numpy as np
import pandas as pd
import pytest
from jax.nn import log_sigmoid
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support.generators import repeat_rows

FORMULA = "y ~ x * group + log(age)"
SCALED_LOGIT = jb.Link(lambda eta: (log_sigmoid(1.7 * eta), log_sigmoid(-1.7 * eta)))

COMMON_STATISTICS = {
    "tidy": lambda fit: fit.tidy(),
    "effects": lambda fit: fit.effects(),
    "at means": lambda fit: fit.effects(at="mean", by="group"),
    "at medians": lambda fit: fit.effects(at="median"),
    "change": lambda fit: fit.change("age", 5),
    "dose": lambda fit: fit.dose(0.6, "x", interval="fieller"),
    "terms": lambda fit: fit.term_tests(),
    "model": lambda fit: fit.model_test().tidy(),
    "auc": lambda fit: [fit.roc().auc, fit.roc().auc_se],
    "classification": lambda fit: fit.classification().table,
}
LINK_STATISTICS = {
    "standardized": lambda fit: fit.standardized("full"),
    "link": lambda fit: fit.link_test().tidy(),
    "r squared": lambda fit: fit.goodness()[:"brier"],
}
LIKELIHOOD_STATISTICS = {
    "profile": lambda fit: fit.tidy(interval="profile"),
    "score": lambda fit: fit.term_tests("score"),
    "calibration": lambda fit: fit.hosmer_lemeshow().table,
}
SANDWICH_STATISTICS = {
    **{f"HC{i}": lambda fit, i=i: fit.with_vcov(f"HC{i}").vcov for i in range(4)},
    "robust": lambda fit: fit.with_vcov("robust").vcov,
    "clusters": lambda fit: fit.with_vcov("HC1", cluster=["age", "w"]).vcov,
}
ROW_STATISTICS = {
    "opg": lambda fit: fit.with_vcov(information="opg").vcov,
    "pearson": lambda fit: fit.with_vcov("model", dispersion="pearson").vcov,
    "measures": lambda fit: [*fit.goodness(), fit.loglik, fit.aic, fit.bic, fit.nobs],
    "influence": lambda fit: fit.influence().dropna().groupby(level=0).first(),
    "residuals": lambda fit: fit.residuals().dropna().groupby(level=0).first(),
}


def assert_same_statistics(first, second, statistics):
    def select_numeric(result):
        return result.select_dtypes("number") if isinstance(result, pd.DataFrame) else result

    for name, statistic in statistics.items():
        values = select_numeric(statistic(first)), select_numeric(statistic(second))
        assert np.isfinite(np.asarray(values[0], float)).any(), name
        assert_allclose(*values, rtol=2e-6, atol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [{"link": "probit"}, {"link": SCALED_LOGIT, "offset": "shift"}, {"trials": 3}],
    ids=str,
)
def test_frequency_weights_equal_repeated_rows(survey, options):
    data = survey.assign(w=survey.w * (survey.index != 7))
    weighted = jb.fit(FORMULA, data, freq_weights="w", **options)
    repeated = jb.fit(FORMULA, repeat_rows(data), **options)
    assert_same_statistics(
        weighted,
        repeated,
        COMMON_STATISTICS
        | LINK_STATISTICS
        | LIKELIHOOD_STATISTICS
        | SANDWICH_STATISTICS
        | ROW_STATISTICS,
    )


@pytest.mark.parametrize("terms", ["bs(x, df=5)", "scale(age) * center(x) + group", "poly(age, 2)"])
def test_stateful_transforms_use_frequency_weights(survey, terms):
    data = survey.assign(w=np.where(survey.x > 0.5, 5, survey.w - 1))
    weighted = jb.fit(f"y ~ {terms}", data, freq_weights="w")
    repeated = jb.fit(f"y ~ {terms}", repeat_rows(data))
    assert_same_statistics(
        weighted, repeated, {name: COMMON_STATISTICS[name] for name in ("tidy", "effects")}
    )
    rescaled = jb.fit(f"y ~ {terms}", data, freq_weights=data.w * 1e9)
    assert_allclose(rescaled.predict(repeat_rows(data)), repeated.predict(), atol=2e-3)


def test_frequency_weights_combine_with_sampling_weights_and_fractions(survey):
    data = survey.assign(svy=survey.age / 7)
    options = {"sampling_weights": "svy", "link": "cloglog"}
    weighted = jb.fit(FORMULA, data, freq_weights="w", **options)
    repeated = jb.fit(FORMULA, repeat_rows(data), **options)
    assert_same_statistics(
        weighted,
        repeated,
        COMMON_STATISTICS | LINK_STATISTICS | SANDWICH_STATISTICS | ROW_STATISTICS,
    )
    data = data.assign(y=(data.y + data.age / 80) / 2)
    weighted = jb.fit(FORMULA, data, freq_weights="w", vcov="robust")
    repeated = jb.fit(FORMULA, repeat_rows(data))
    assert_same_statistics(
        weighted,
        repeated,
        {"effects": COMMON_STATISTICS["effects"]}
        | LINK_STATISTICS
        | SANDWICH_STATISTICS
        | ROW_STATISTICS,
    )


@pytest.mark.parametrize("method", ["ols", "wls"])
def test_frequency_weights_equal_repeated_rows_in_the_linear_model(survey, method):
    weighted = jb.fit_lpm(FORMULA, survey, method, freq_weights="w")
    repeated = jb.fit_lpm(FORMULA, repeat_rows(survey), method)
    extra_statistics = {
        "measures": lambda fit: [fit.n_outside, fit.n_moved, fit.r_squared, fit.sigma]
    }
    assert_same_statistics(
        weighted, repeated, COMMON_STATISTICS | SANDWICH_STATISTICS | extra_statistics
    )


@pytest.mark.parametrize("scale", [1e-7, 3e8])
def test_sampling_weights_are_scale_invariant(survey, scale):
    first, second = (
        jb.fit(FORMULA, survey, link="probit", sampling_weights=survey.w * k) for k in (1, scale)
    )
    extra_statistics = {
        "bootstrap": lambda fit: fit.bootstrap(32, seed=1).coef,
        "simulate": lambda fit: fit.simulate(seed=1),
    }
    assert_same_statistics(
        first,
        second,
        COMMON_STATISTICS
        | LINK_STATISTICS
        | SANDWICH_STATISTICS
        | ROW_STATISTICS
        | extra_statistics,
    )


@pytest.mark.parametrize("options", [{"link": "cloglog"}, {"firth": True}], ids=str)
def test_grouped_equals_ungrouped(survey, options):
    data = survey.assign(x=survey.x.round(), age=20 + survey.age // 20 * 20)
    cells = jb.to_grouped(FORMULA, data)
    assert len(cells) < 100
    statistics = COMMON_STATISTICS | LINK_STATISTICS | LIKELIHOOD_STATISTICS
    if "firth" in options:
        del statistics["score"]
    assert_same_statistics(
        jb.fit(FORMULA, cells, trials="trials", **options),
        jb.fit(FORMULA, data, **options),
        statistics,
    )
