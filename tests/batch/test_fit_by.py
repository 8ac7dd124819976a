"""`jb.fit_by`: one fit for each group of a frame."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxbin as jb
from tests.support.assertions import assert_member_matches, call_without_warnings
from tests.support.generators import make_grouped_dataset


def test_groups_of_unequal_size_match_single_fits():
    data = make_grouped_dataset([40, 70_000, 9, 300, 17, 2500, 64, 65, *range(20, 60)])
    fits = jb.fit_by("y ~ x + arm", data, "site", link="probit")
    assert_array_equal(fits.groups.site, range(48))
    assert fits.counts["separated"] > 0
    predictions = fits.predict()
    for site, rows in data.groupby("site"):
        single = call_without_warnings(jb.fit, "y ~ x + arm", rows, link="probit")
        assert_member_matches(fits, site, single)
        assert_allclose(predictions[rows.index], single.predict(), rtol=1e-6)


def test_per_row_options_and_missing_values_match_single_fits(survey):
    data = survey.assign(k=survey.y * 2, m=3, x=survey.x.where(survey.age % 11 > 0))
    data.loc[:9, "group"] = None
    options = {"trials": "m", "offset": "shift", "freq_weights": "w"}
    fits = pickle.loads(pickle.dumps(jb.fit_by("k ~ x", data, by="group", **options)))
    assert np.isnan(fits.predict()[:10]).all()
    for i, (_, rows) in enumerate(data.groupby("group")):
        single = jb.fit("k ~ x", rows, **options)
        assert_member_matches(fits, i, single)
        assert fits[i].summary() == single.summary()
        pd.testing.assert_series_equal(fits[i].predict(), single.predict())


def test_group_without_the_baseline_level_keeps_the_coding():
    data = make_grouped_dataset([200, 200, 200])
    data = data[~((data.site == 1) & (data.arm == "a")) & ~((data.site == 2) & (data.arm == "c"))]
    fits = jb.fit_by("y ~ x + arm", data, "site")
    assert_array_equal(np.isnan(fits.coef), [[0, 0, 0, 0], [1, 0, 1, 1], [0, 0, 0, 1]])
    assert_array_equal(np.isnan(fits[1].coef), [1, 0, 1, 1])
    single = jb.fit("y ~ x + arm", data[data.site == 1])
    assert_allclose([fits.coef[1, 1], fits.se[1, 1]], [single.coef["x"], single.se["x"]], rtol=1e-6)
    new_data = pd.DataFrame({"x": 0.5, "arm": ["a", "b", "c"]})
    assert_allclose(fits.predict(new_data)[1], [np.nan, *single.predict(new_data[1:])], rtol=1e-6)
    assert_allclose(
        fits.predict(new_data.assign(site=[0, 1, 2])), fits.predict(new_data).diagonal()
    )
    with pytest.raises(jb.InputError, match="'site': 7"):
        fits.predict(new_data.assign(site=7))


def test_invalid_groups_keep_their_index():
    data = make_grouped_dataset([50, 1, 50, 50, 50])
    data.loc[data.site == 2, "x"] = np.nan
    data.loc[data.site == 3, "x"] = np.inf
    fits = jb.fit_by("y ~ x", data, "site")
    assert list(fits.status) == ["converged", "separated", "invalid", "invalid", "converged"]
    assert list(fits.nobs) == [50, 1, 0, 50, 50]
    assert [fit.status for fit in fits] == list(fits.status)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_tidy_includes_the_group_columns(convert):
    data = make_grouped_dataset([90, 120]).rename(columns={"site": "status"}).reset_index(drop=True)
    table = jb.fit_by("y ~ .", convert(data), ["arm", "status"]).tidy()
    assert list(table.columns[:4]) == ["arm", "status_group", "term", "estimate"]
    assert list(table.term[:2]) == ["Intercept", "x"]
    group_rows = table[(table.arm == "b") & (table.status_group == 1)]
    assert_allclose(
        group_rows.estimate, jb.fit("y ~ x", data[(data.arm == "b") & (data.status == 1)]).coef
    )


@pytest.mark.parametrize(
    ("by", "message"),
    [("sight", "Did you mean 'site'"), ([], "by must be"), (np.arange(50), "by must be")],
)
def test_invalid_by_raises(by, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit_by("y ~ x", make_grouped_dataset([50]), by)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_large_integer_keys_stay_distinct_with_a_missing_key(convert):
    data = make_grouped_dataset([60, 70, 80]).sort_index()
    data["id"] = (data.site + 2**60).astype("Int64").mask(data.index == 0)
    data["x"] = data.x.mask(data.index == 0)
    fits = jb.fit_by("y ~ x", convert(data), "id")
    assert (list(fits.nobs), list(fits.groups.id - 2**60)) == ([59, 70, 80], [0, 1, 2])
    assert_allclose(fits.predict(convert(data)), fits.predict())
    fit = jb.fit("y ~ x", convert(data))
    assert_array_equal(*(fit.bootstrap(9, cluster=c, seed=1).coef for c in ("id", "site")))
    assert_allclose(jb.fit("y ~ C(id)", convert(data)).coef, jb.fit("y ~ C(site)", data[1:]).coef)
    with pytest.raises(jb.InputError, match="too long to keep apart"):
        jb.fit("y ~ C(id + 1)", convert(data))


def test_keys_keep_their_dtype_and_text_is_normalized():
    data = make_grouped_dataset([60, 60])
    data["month"] = pd.PeriodIndex(np.where(data.site, "2020-01", "2020-02"), freq="M")
    assert jb.fit_by("y ~ x", data, "month").groups.month.dtype == data.month.dtype
    data["town"] = np.where(data.site, "Ni\u0302mes", "N\u00eemes ")
    assert list(jb.fit_by("y ~ x", data, "town").nobs) == [120]


def test_lazy_frame_with_nondeterministic_order_stays_aligned():
    data = pl.from_pandas(make_grouped_dataset([80, 90, 100]))
    lazy = data.lazy().map_batches(
        lambda frame: frame[np.random.default_rng().permutation(len(frame))], streamable=False
    )
    assert_allclose(jb.fit_by("y ~ x", lazy, "site").coef, jb.fit_by("y ~ x", data, "site").coef)
    with pytest.raises(jb.InputError, match=r"data.collect\(\)"):
        jb.scan("y ~ 1", lazy, ["x"])
