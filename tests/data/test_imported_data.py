"""Data exported by Stata, SPSS, databases and spreadsheets give the same fit as clean data."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support.assertions import assert_same_model
from tests.support.conversions import round_trip_stata, write_dataset


def test_labeled_outcome_requires_event(dataset, convert):
    labels = {"y": {1: "Voted", 2: "Did not vote"}}
    frame = convert(round_trip_stata(dataset.assign(y=2 - dataset.y), labels))
    with pytest.raises(jb.InputError, match="event="):
        jb.fit("y ~ x", frame)
    assert_allclose(jb.fit("y ~ x", frame, event="Voted").coef, jb.fit("y ~ x", dataset).coef)


def test_labeled_yes_no_outcome_needs_no_event(dataset):
    frame = round_trip_stata(dataset.assign(y=2 - dataset.y), {"y": {1: "Yes", 2: "No"}})
    assert_allclose(jb.fit("y ~ x", frame).coef, jb.fit("y ~ x", dataset).coef)


@pytest.mark.parametrize("term", ["age", "log(age)"])
def test_partly_labeled_number_raises(dataset, term):
    frame = round_trip_stata(dataset, {"age": {79: "79 or older"}})
    as_text = frame.assign(age=frame.age.cat.rename_categories(str))
    for data in (frame, as_text, pl.from_pandas(as_text), pa.Table.from_pandas(as_text)):
        with pytest.raises(jb.InputError, match=r"'age' holds numbers stored as text.*79 or older"):
            jb.fit(f"y ~ {term}", data)


@pytest.mark.parametrize(
    "term",
    [
        "I(dose > 0.3)",
        "I(dose.gt(0.3))",
        "I(dose * 2 > 0.6)",
        "cut(dose, c(-1, 0.3, 1))",
        "I(third > 1)",
        "I(third <= 3 / 3)",
        "I(third >= 4 / 3)",
        "I(dose %in% c(0.4, 0.5))",
    ],
)
def test_float32_compares_at_its_own_precision(dataset, convert, term):
    level = dataset.site % 6
    frame = dataset.assign(dose=(level / 10).astype("float32"), third=(level / 3).astype("float32"))
    fit, expected = jb.fit(f"y ~ {term}", convert(frame)), jb.fit("y ~ I(site % 6 > 3)", dataset)
    assert_same_model(fit, expected)
    new_rows = {"dose": [0.3, 0.4], "third": [1, 4 / 3]}
    assert_allclose(fit.predict(new_rows), expected.predict({"site": [3, 4]}))


def test_float32_level_is_found_in_new_rows(dataset, convert):
    frame = dataset.assign(dose=(dataset.site % 3 / 10).astype("float32"))
    expected = dataset.y[dataset.site % 3 == 2].mean()
    fit = jb.fit("y ~ C(dose)", convert(frame))
    assert fit.terms[-1] == "C(dose)[T.0.2]"
    assert_allclose(fit.predict({"dose": [0.2]}), expected)
    assert_allclose(jb.fit_by("y ~ 1", frame, "dose").predict({"dose": [0.2]}), expected)


@pytest.mark.parametrize("share_count", [3, 7])
def test_float32_shares_are_aliased(dataset, convert, share_count):
    shares = np.random.default_rng(0).gamma(2, size=(500, share_count)).astype("float32")
    shares /= shares.sum(axis=1, keepdims=True)
    frame = dataset.join(pd.DataFrame(shares).add_prefix("s"))
    names = list(frame.columns[-share_count:])
    fit = jb.fit(f"y ~ x + {' + '.join(names)}", convert(frame))
    expected = jb.fit(f"y ~ x + {' + '.join(names[:-1])}", frame)
    assert_allclose(fit.coef, [*expected.coef, np.nan], rtol=1e-6)
    assert_allclose(fit.predict(frame), expected.predict(), rtol=1e-6)
    assert np.isnan(jb.fit_arrays(shares, dataset.y).coef.iloc[-1])
    for fits in (
        jb.fit_by(f"y ~ {' + '.join(names)} + x", frame, "p"),
        jb.fit_many(np.dstack([shares.reshape(2, 250, -1), np.float32(dataset.x).reshape(2, -1)]),
                    dataset.y.to_numpy().reshape(2, -1)),
    ):  # fmt: skip
        assert np.isnan(fits.coef[:, :-1]).all()
        assert np.isfinite(fits.coef[:, -1]).all()


def test_float32_design_of_full_rank_keeps_every_term(dataset):
    year = (2000 + dataset.site + dataset.x / 10).astype("float32")
    assert jb.fit("y ~ year + I(year**2) + I(year**3)", dataset.assign(year=year)).rank == 4
    integer_year = (2018 + dataset.site % 3).to_numpy("float32")
    assert jb.fit_arrays(np.c_[integer_year, integer_year**2], dataset.y).rank == 3


@pytest.mark.parametrize(
    ("dtype", "base"),
    [(pl.Decimal(38, 0), 10**17), (pl.Decimal(38, 0), 10**30), (pl.Int64, 10**17),
     (pl.UInt64, 2**63), (pl.Int128, 10**30)],
)  # fmt: skip
def test_long_identifiers_stay_distinct(dataset, dtype, base):
    ids = pl.Series([None, *(str(base + site) for site in dataset.site[1:].tolist())]).cast(dtype)
    frames = [pl.from_pandas(dataset).with_columns(site=ids)]
    if dtype != pl.Int128:
        table = frames[0].to_arrow()
        frames += [table, table.to_pandas(types_mapper=pd.ArrowDtype)]
        frames.append(table.to_pandas(integer_object_nulls=True))
    complete = dataset[1:]
    for frame in frames:
        assert_allclose(*(jb.fit("y ~ x", d, cluster="site").se for d in (frame, complete)))
        assert_allclose(*(jb.fit_by("y ~ x", d, "site").coef for d in (frame, complete)))
        fit, expected = (jb.fit("y ~ C(site)", d) for d in (frame, complete))
        assert_allclose(fit.predict(frame)[1:], expected.predict())
    by_values = jb.fit_arrays(complete.x, complete.y, cluster=ids[1:])
    assert_allclose(by_values.se, jb.fit("y ~ x", complete, cluster="site").se)


def test_identifiers_merged_by_float32_raise(dataset):
    frame = dataset.assign(site=(dataset.site + 2**24).astype("float32"))
    with pytest.raises(jb.InputError, match=r"'site' holds .* as float32"):
        jb.fit("y ~ x", frame, cluster="site")


def test_missing_integer_cluster_drops_its_row(dataset, convert):
    frame = dataset.assign(site=(dataset.site + 10**17).astype("Int64").mask(dataset.index == 0))
    fit = jb.fit("y ~ x", convert(frame), cluster="site")
    assert fit.nobs == 499
    assert_allclose(fit.se, jb.fit("y ~ x", dataset[1:], cluster="site").se, rtol=1e-6)


@pytest.mark.parametrize(
    "variant", ["far\u00a0north", "far  north", "ｆａｒ north", "far north\u200b"]
)
def test_variant_spelling_does_not_create_a_level(dataset, convert, variant):
    clean = dataset.replace({"north": "far north"})
    is_variant = (dataset.region == "north") & (dataset.index > 300)
    frame = clean.assign(region=clean.region.mask(is_variant, variant))
    fit = jb.fit("y ~ region", convert(frame))
    assert_same_model(fit, jb.fit("y ~ region", clean))
    assert_allclose(*(fit.predict({"region": [name]}) for name in (variant, "far north")))
    clustered = (jb.fit("y ~ x", data, cluster="region").se for data in (convert(frame), clean))
    assert_allclose(*clustered, rtol=1e-6)
    compared = jb.fit(f"y ~ I(region == '{variant}')", convert(frame))
    assert_same_model(compared, jb.fit("y ~ I(region == 'north')", dataset))


def test_superscripts_stay_distinct(dataset):
    frame = dataset.replace({"north": "10² m", "south": "102 m"})
    assert jb.fit("y ~ region", frame).terms[1:] == ("region[T.10² m]", "region[T.west]")


def test_labels_that_differ_by_case_raise(dataset, convert):
    is_variant = (dataset.region == "north") & (dataset.index < 200)
    frame = dataset.assign(region=dataset.region.mask(is_variant, "North"))
    frame.loc[(frame.region == "north") & (frame.index < 260), "region"] = "west"
    data = convert(frame)
    for call in (
        lambda: jb.fit("y ~ region", convert(frame.astype({"region": "category"}))),
        lambda: jb.fit("y ~ x", data, cluster="region"),
        lambda: jb.fit_by("y ~ x", data, by="region"),
        lambda: jb.fit("y ~ x", data).effects(by="region"),
        lambda: jb.fit("y ~ x", data).bootstrap(9, strata="region"),
        lambda: jb.fit_many(frame.x, frame.y.to_numpy()[None], cluster=frame.region),
    ):
        with pytest.raises(
            jb.InputError, match=r"(?i)'north' and 'north', which differ only in case"
        ):
            call()
    assert jb.fit("y ~ C(region)", data).rank == 4
    codes = frame.groupby("region").ngroup()
    assert "in 4 clusters" in jb.fit("y ~ x", data, cluster=codes).summary()


def test_one_column_frame_is_checked_against_the_index(dataset):
    shuffled = dataset.sample(frac=1, random_state=1)
    for call in (
        lambda: jb.fit_arrays(dataset[["x"]], shuffled[["y"]]),
        lambda: jb.fit_arrays(dataset.x.to_numpy(), dataset.y, offset=shuffled.x),
        lambda: jb.fit("y ~ x", dataset, freq_weights=shuffled[["site"]]),
        lambda: jb.fit("y ~ x", dataset).effects(by=shuffled[["p"]]),
    ):
        with pytest.raises(jb.InputError, match="index"):
            call()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_parquet_files_with_different_types_are_unified_or_rejected(
    dataset, tmp_path, configure, is_streamed
):
    if is_streamed:
        configure(max_in_memory_elements=0)
    first, second = dataset[:250], dataset[250:]
    parts = [
        first.assign(p=first.age > 50, x=first.x.round().astype("int8"), site=None),
        second.assign(p=second.age, region=second.region.astype("category")),
    ]
    files, combined = write_dataset(parts, tmp_path), pd.concat(parts)
    assert_same_model(jb.fit("y ~ x + region", files), jb.fit("y ~ x + region", combined))
    assert_same_model(jb.fit("y ~ site", files), jb.fit("y ~ site", second))
    with pytest.raises(jb.InputError, match=r"int8 in .*0.parquet.* double in .*1.parquet"):
        jb.fit("y ~ x", files.filter(ds.field("age") > 30))
    with pytest.raises(jb.InputError, match=r"'p' has type bool in .*0.parquet.* in .*1.parquet"):
        jb.fit("y ~ p", files)


def test_record_batch_is_accepted(dataset):
    batch = pa.RecordBatch.from_pandas(dataset)
    fit = jb.fit("y ~ x + region", batch)
    assert_same_model(fit, jb.fit("y ~ x + region", dataset))
    assert_allclose(fit.predict(batch), fit.predict())


def test_factor_call_rejects_labels_that_differ_by_case(dataset):
    frame = dataset.assign(region=dataset.region.mask(dataset.index == 3, "North"))
    with pytest.raises(jb.InputError, match="differ only in case"):
        jb.fit("y ~ factor(region)", frame)


@pytest.mark.parametrize("term", ["factor(dose)", "I(dose > 0.3)"])
@pytest.mark.parametrize("types", [("float32", "float64"), ("float64", "float32")])
def test_parquet_files_with_both_precisions_match_the_frame(dataset, tmp_path, term, types):
    frame = dataset.assign(dose=np.array([0.1, 0.3, 0.7])[dataset.index % 3])
    parts = [frame[:200].astype({"dose": types[0]}), frame[200:].astype({"dose": types[1]})]
    actual = jb.fit(f"y ~ {term}", write_dataset(parts, tmp_path))
    assert_same_model(actual, jb.fit(f"y ~ {term}", frame))


def test_numbers_with_a_trailing_minus_sign_are_not_a_factor():
    data = {
        "y": [0, 1] * 8,
        "x": [f"{i}.5-" for i in range(16)],
        "age": ["15-", "15-", "65-", "65-"] * 4,
    }
    with pytest.raises(jb.InputError, match="numbers stored as text"):
        jb.fit("y ~ x", data)
    assert jb.fit("y ~ age", data).terms == ("Intercept", "age[T.65-]")
