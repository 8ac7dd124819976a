"""`jb.scan`, checked against R and against single fits."""

import mpmath as mp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxbin as jb
from tests.support import oracle
from tests.support.assertions import call_without_warnings
from tests.support.generators import remove_events
from tests.support.reference_values import BATCHES, load_births

NULL_FORMULA = "low ~ lwt + smoke"


@pytest.fixture(params=["batched", "single"])
def scan_path(request, configure):
    if request.param == "single":
        configure(max_shared_rows=10)


@pytest.mark.parametrize("link", BATCHES["scan"])
@pytest.mark.parametrize("test", ["lr", "score"])
def test_statistics_agree_with_r(link, test, scan_path):
    expected = pd.DataFrame(BATCHES["scan"][link]).T
    table = jb.scan(NULL_FORMULA, load_births(), list(expected.index), test, link=link).set_index(
        "term"
    )
    assert_allclose(table.statistic, expected[test], rtol=1e-6)
    tolerance = 1e-6 if test == "lr" else 0.1  # R's score test has no saddlepoint correction.
    assert_allclose(table.p_value, stats.chi2.sf(expected[test], 1), rtol=tolerance)
    assert_array_equal(table.nobs, expected.nobs)
    if test == "lr":
        assert_allclose(table.estimate, expected.estimate, rtol=1e-6)


def test_separated_candidate_falls_back_to_firth(scan_path):
    table = jb.scan(NULL_FORMULA, load_births(), ["age", "rare"], "lr")
    expected = BATCHES["penalised"]
    assert (list(table.status), list(table.firth)) == (["converged", "separated"], [False, True])
    assert_allclose(
        [table.estimate[1], table.p_value[1]],
        [expected["estimate"], expected["p_value"]],
        rtol=1e-6,
    )
    assert_allclose(
        jb.scan(NULL_FORMULA, load_births(), ["rare"], "lr", firth=True).p_value,
        expected["p_value"],
        rtol=1e-6,
    )

    limit = jb.scan(NULL_FORMULA, load_births(), ["rare"], "lr", firth=False).iloc[0]
    loglik_increase = (
        call_without_warnings(jb.fit, f"{NULL_FORMULA} + rare", load_births()).loglik
        - jb.fit(NULL_FORMULA, load_births()).loglik
    )
    assert (limit.estimate, limit.statistic) == (-np.inf, pytest.approx(2 * loglik_increase))


@pytest.mark.parametrize("link", oracle.LINKS)
def test_wald_rows_equal_single_fits(survey, link):
    rng = np.random.default_rng(0)
    data = survey.assign(k=2 * survey.y, x=survey.x.where(survey.age != 30))
    candidates = np.where(rng.random((300, 35)) < 0.05, np.nan, rng.binomial(2, 0.3, (300, 35)))
    options = {"link": link, "trials": 3, "offset": "shift", "freq_weights": "w"}
    table = jb.scan("k ~ x + group", data, candidates, "wald", level=0.9, **options)
    for j in (0, 1, 34):
        single = jb.fit("k ~ x + group + g", data.assign(g=candidates[:, j]), **options)
        expected = single.tidy(0.9).iloc[-1, 1:]
        assert_allclose(
            table.loc[j, expected.index].astype(float), expected.astype(float), rtol=2e-6
        )
        assert table.nobs[j] == single.nobs
    assert_allclose(table.q_value, stats.false_discovery_control(table.p_value))


@pytest.mark.parametrize("test", ["wald", "lr", "score"])
def test_degenerate_candidates_have_nan_p_values(survey, test):
    candidates = pd.DataFrame(
        {
            "zero": 0,
            "two": 2,
            "copy": 3 * survey.x,
            "empty": np.nan,
            "infinite": np.inf,
            "age": survey.age,
        }
    )
    table = jb.scan("y ~ x", survey, candidates, test)
    assert_array_equal(table.p_value.notna(), [0, 0, 0, 0, 0, 1])
    assert list(table.status[3:5]) == ["invalid"] * 2
    assert table.q_value[5] == table.p_value[5]


@pytest.mark.parametrize("test", ["wald", "lr", "score"])
def test_separated_and_aliased_null_model_matches_the_reduced_model(survey, test):
    data = remove_events(survey, "a").assign(year=2000 + survey.age / 10, shifted=1e6 + survey.w)
    with pytest.warns(jb.SeparationWarning, match="tested on the other rows"):
        table = jb.scan(
            "y ~ x + I(2 * x) + group + year + I(year**2)", data, ["shift", "shifted"], test
        )
    expected = jb.scan(
        "y ~ x + group + poly(year, 2)", data[data.group != "a"], ["shift", "w"], test
    )
    assert_allclose(table.statistic, expected.statistic, rtol=1e-5)


def test_missing_candidate_values_can_separate_the_null_model(survey):
    data = survey.assign(g=survey.age.where((survey.group != "c") | (survey.y == 0)))
    for test in ("lr", "score"):
        table = jb.scan("y ~ x + group", data, ["g"], test, firth=False)
        expected = jb.scan("y ~ x + group", data[data.group != "c"], ["g"], test)
        assert_allclose(table.statistic, expected.statistic, rtol=1e-6)


def test_equivalent_candidate_types_agree(survey, tmp_path):
    codes = np.random.default_rng(0).integers(-1, 3, (300, 6), np.int8)
    frame = pd.DataFrame(np.where(codes < 0, np.nan, codes)).add_prefix("x")
    expected = jb.scan("y ~ x", survey, frame.to_numpy())
    np.save(tmp_path / "codes.npy", codes)
    for table in (
        jb.scan("y ~ x", survey, np.load(tmp_path / "codes.npy", mmap_mode="r"), missing=-1),
        jb.scan("y ~ x", survey, np.asfortranarray(codes), missing=-1),
        jb.scan("y ~ x", survey, np.ma.masked_less(codes, 0)),
        jb.scan("y ~ x", survey, frame.astype("Int8")),
        jb.scan("y ~ x", survey, frame.astype(object)),
        jb.scan("y ~ x", pl.from_pandas(survey), pl.from_pandas(frame)),
        jb.scan("y ~ x", survey, pa.Table.from_pandas(frame)),
        jb.scan("y ~ .", survey[["y", "x"]].join(frame), frame.columns),
    ):
        pd.testing.assert_frame_equal(table, expected)


def test_log_p_values_do_not_underflow():
    data = pd.DataFrame({"y": [1e6, 3e6], "g": [0, 1]})
    row = jb.scan("y ~ 1", data, ["g"], "wald", trials=4e6).iloc[0]
    assert row.p_value == 0
    assert row.log10_p_value == pytest.approx(float(mp.log10(2 * mp.ncdf(-row.statistic))))


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        (np.ones((4, 300)), {}, "Transpose them"),
        (np.ones((300, 0)), {}, "no columns"),
        (np.ones((300, 2, 2)), {}, "has shape"),
        (pd.DataFrame({"g": range(300)})[::-1], {}, "index of candidates differs"),
        (["group"], {}, "holds text, such as"),
        (["aeg"], {}, "Did you mean 'age'"),
        (["age"], {"test": "t"}, "Use one of 'wald'"),
        (["age"], {"test": "score", "firth": True}, "Leave out firth"),
        (["age"], {"missing": "NA"}, "missing='NA'"),
        (["age"], {"missing": [1, 2]}, "the one number"),
        (["age"], {"level": 95}, "level=95"),
    ],
)
def test_invalid_input_raises(survey, candidates, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.scan("y ~ x", survey, candidates, **options)


@pytest.mark.parametrize("test", ["wald", "lr", "score"])
def test_candidate_observed_with_one_outcome_is_invalid(survey, test):
    rare = np.where(survey.y == 1, survey.index == survey.y.argmax(), -9.9).astype(np.float32)
    row = jb.scan("y ~ 1", survey, pd.Series(rare), test, missing=-9.9).iloc[0]
    assert (row.status, row.nobs) == ("invalid", survey.y.sum())
    assert np.isnan(row.p_value)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_shared_first_step_matches_single_fits(link):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((600, 10))).add_prefix("c")
    data["y"] = 1.0 * (data.c0 > rng.logistic(size=600))
    noise = rng.standard_normal(600)
    candidates = pd.DataFrame(
        {
            "noise": noise,
            "strong": noise + 4 * data.y,
            "shifted": noise + 1e5,
            "huge": noise * 1e80,
            "tiny": noise * 1e-80,
            "collinear": data.c1 + 1e-4 * noise,
            "sparse": np.where(rng.random(600) < 0.8, np.nan, noise + 9),
            "outlier": np.r_[300, noise[1:]],
            "aliased": data.c1 - data.c2,
            "separating": data.y * (noise > 2),
            "empty": np.nan,
            "infinite": np.inf,
        }
    )
    table = jb.scan("y ~ .", data, candidates, link=link, firth=False).set_index("term")
    for name in candidates.columns[:-2]:
        single = call_without_warnings(jb.fit, "y ~ .", data.assign(z=candidates[name]), link=link)
        actual = table.loc[name, ["estimate", "std_error"]].astype(float)
        assert_allclose(actual, [single.coef["z"], single.se["z"]], rtol=2e-6, err_msg=name)
    assert (table.status.iloc[-2:] == "invalid").all()
