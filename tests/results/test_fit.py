"""The tables, summary, predictions and immutability of a `Fit`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import jaxbin as jb
from tests.support import oracle
from tests.support.generators import simulate_arrays

FORMULA = "y ~ group + x"


@pytest.fixture
def fit(survey):
    return jb.fit(FORMULA, survey)


def test_tidy_agrees_with_statsmodels(fit, survey):
    reference_fit = smf.logit(FORMULA, survey).fit(disp=0)
    table = fit.tidy(level=0.9).set_index("term")
    assert list(table) == ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
    expected = np.c_[
        reference_fit.params,
        reference_fit.bse,
        reference_fit.tvalues,
        reference_fit.pvalues,
        reference_fit.conf_int(0.1),
    ]
    assert_allclose(table.loc[reference_fit.params.index], expected, rtol=1e-5)
    assert_allclose(fit.vcov, reference_fit.cov_params(), rtol=1e-6)
    odds = fit.tidy(0.9, exponentiate=True)[["estimate", "conf_low", "conf_high"]]
    assert_allclose(odds, np.exp(expected[:, [0, 4, 5]]), rtol=1e-6)
    with pytest.raises(jb.InputError, match=r"level=0\.95"):
        fit.tidy(95)


def test_summary_text_matches_the_expected_layout():
    fit = jb.fit("killed ~ log_dose", jb.datasets.beetles(), trials="exposed")
    expected = f"""\
Logit regression: killed ~ log_dose
Outcome: killed, 291 of 481 trials (60.5%)

           Estimate  Std. error       z   P>|z|      2.5%     97.5%
-------------------------------------------------------------------
Intercept  -60.7175      5.1807  -11.72  <0.001  -70.8715  -50.5634
log_dose    34.2703      2.9121   11.77  <0.001   28.5626   39.9780
-------------------------------------------------------------------
Observations                 8      Parameters         2
Log-likelihood         -18.715      Residual df        6
Null log-likelihood   -155.200      AIC           41.430
Deviance                11.232      BIC           41.589
Likelihood-ratio test of the model: chi2(1) = 272.970, p < 0.001

Converged in {len(fit.history) - 1} iterations on CPU.
Standard errors are from the observed information."""
    assert fit.summary() == repr(fit.summary()) == expected


def test_summary_escapes_control_characters(survey):
    fit = jb.fit(FORMULA, survey.replace({"c": "c\x1b[2J\ad"}))
    assert r"group[T.c\x1b[2J\x07d]" in fit.summary()


def test_verbose_prints_the_history(survey, capsys, driver):
    fit = jb.fit(FORMULA, survey, verbose=True)
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split() == ["Iteration", "Log-likelihood", "Score", "Step"]
    assert_allclose([float(line.split()[1]) for line in lines], fit.history.loglik)
    assert_allclose(fit.history.loglik.iloc[[0, -1]], [fit.null_loglik, fit.loglik])
    assert fit.history.loglik.diff().min() > -1e-10
    assert fit.history.score.iloc[-1] < 1e-5


def test_start_at_the_optimum_takes_no_step(fit, survey):
    assert len(jb.fit(FORMULA, survey, start=fit.coef.iloc[::-1]).history) == 1


def test_new_data_are_matched_by_name_and_keep_their_index(fit, survey):
    new_data = survey.loc[[9, 4, 4], ["x", "group"]].assign(x=[survey.x[9], np.nan, survey.x[4]])
    expected = fit.predict().loc[[9, 4, 4]] * [1, np.nan, 1]
    assert_series_equal(fit.predict(new_data), expected)
    assert_series_equal(fit.predict(new_data.iloc[:1]), expected.iloc[:1])
    assert_series_equal(fit.predict(new_data.iloc[1:2]), expected.iloc[1:2])
    assert fit.predict(new_data.iloc[:0]).empty
    assert_allclose(fit.predict(new_data, scale="link"), np.log(expected / (1 - expected)))


@pytest.mark.parametrize(
    ("new_data", "message"),
    [
        ({"x": [0], "group": ["z"]}, "'group' holds 'z'.*'a', 'b', 'c'"),
        ({"x": [0], "group": [1]}, "'group' holds 1"),
        ({"x": ["low"], "group": ["a"]}, "'x' holds text"),
        ({"x": [np.inf], "group": ["a"]}, "'x' holds inf"),
        ({"x": [0]}, "no column 'group'"),
    ],
)
def test_invalid_new_data_raise(fit, new_data, message):
    with pytest.raises(jb.InputError, match=message):
        fit.predict(pd.DataFrame(new_data))


def test_unseen_level_inside_c_raises(survey):
    with pytest.raises(jb.InputError, match=r"'C\(w\)' holds 9"):
        jb.fit("y ~ C(w)", survey).predict({"w": [1, 9]})


def test_predict_requires_offset_if_it_was_an_array(survey):
    fit = jb.fit(FORMULA, survey, offset=survey["shift"].to_numpy())
    assert_allclose(fit.predict(survey, offset="shift"), fit.predict())
    with pytest.raises(jb.InputError, match="Pass offset="):
        fit.predict(survey)


def test_array_fit_predicts_by_name_or_position(survey):
    X = survey[["x", "age"]]
    named, unnamed = jb.fit_arrays(X, survey.y), jb.fit_arrays(X.to_numpy(), survey.y.to_numpy())
    expected = oracle.CDF["logit"](named.coef["Intercept"] + X @ named.coef[1:])
    assert_allclose(named.predict(survey[["group", "age", "x"]]), expected)
    assert_allclose(unnamed.predict([X.iloc[0], [np.nan, 30]]), [expected[0], np.nan])
    assert_allclose(unnamed.predict(X.to_numpy()[0]), expected[:1])
    with pytest.raises(jb.InputError, match="3 columns, and X had 2"):
        unnamed.predict(np.ones((4, 3)))


def test_mutating_the_frame_does_not_change_the_fit(survey):
    fit = jb.fit(FORMULA, survey, freq_weights="w", offset="shift")
    unmodified = jb.fit(FORMULA, survey.copy(), freq_weights="w", offset="shift")
    survey.loc[:, ["x", "y", "w", "shift"]] = 1
    survey.loc[:9, "group"] = "c"
    assert_series_equal(fit.predict(), unmodified.predict())
    assert fit.summary() == unmodified.summary()


def test_mutating_an_input_array_is_detected():
    X, y = simulate_arrays(1000, 2)
    fit = jb.fit_arrays(X, y)
    X[5, 1] += 0.01
    with pytest.raises(jb.InputError, match="have changed"):
        fit.predict()


def test_fit_is_immutable(fit):
    original, coef = fit.tidy(), fit.coef
    coef[:], coef.index.name = 0, "renamed"
    assert_frame_equal(fit.tidy(), original)
    assert fit.coef.index.name == "term"
    with pytest.raises(AttributeError):
        fit.link = None


def test_fit_round_trips_through_pickle(survey):
    fit = jb.fit("y ~ C(w) + group * np.log(age) + bs(x, df=4)", survey, link="probit")
    restored = pickle.loads(pickle.dumps(fit))
    assert restored.summary() == fit.summary()
    assert_series_equal(restored.predict(survey), fit.predict())
