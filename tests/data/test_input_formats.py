"""Equivalent encodings and container types of the same data give the same fit."""

import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_series_equal

import jaxbin as jb
from tests.support.generators import simulate_arrays


def assert_same_coefficients(fit, expected):
    assert_series_equal(fit.coef, expected.coef, rtol=1e-9)
    assert_series_equal(fit.se, expected.se, rtol=1e-6)
    assert fit.nobs == expected.nobs


@pytest.mark.parametrize(
    ("no", "yes", "event"),
    [
        (False, True, None),
        (0.0, 1.0, None),
        ("no", "Yes", None),
        ("No ", " YES", None),
        ("n", "y", None),
        ("FALSE", "true", None),
        ("0", "1", None),
        (1, 2, 2),
        (1, 0, 0),
        (-1, 1, 1),
        ("control", "case", "case"),
        ("control", " Case", "CASE"),
        ("yes", "no", "no"),
    ],
)
def test_outcome_codings_are_equivalent(no, yes, event, survey):
    y = [yes if value else no for value in survey.y]
    clean = jb.fit("y ~ x", survey)
    assert_same_coefficients(jb.fit("y ~ x", survey.assign(y=y), event=event), clean)
    assert_same_coefficients(jb.fit_arrays(survey[["x"]], y, event=event), clean)


def test_mixed_outcome_spellings_are_equivalent(survey):
    spellings = np.array([["no", "NO ", "n"], ["yes", " Yes", "1"]])[survey.y, survey.age % 3]
    assert_same_coefficients(jb.fit("y ~ x", survey.assign(y=spellings)), jb.fit("y ~ x", survey))


def test_ordered_outcome_requires_event(survey):
    data = survey.assign(y=pd.Categorical.from_codes(survey.y, ["low", "high"], ordered=True))
    with pytest.raises(jb.InputError, match="event="):
        jb.fit("y ~ x", data)
    assert_same_coefficients(jb.fit("y ~ x", data, event="high"), jb.fit("y ~ x", survey))


CONVERSIONS = {
    "pandas": lambda data: data,
    "objects": lambda data: data.astype(object),
    "nullable": lambda data: data.convert_dtypes(),
    "arrow-backed": lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda data: data.astype({"group": pd.CategoricalDtype(["unused", *"abc"])}),
    "padded": lambda data: data.assign(
        group=(data.group + " " * 2).where(data.w > 1, data.group).fillna(" ")
    ),
    "repeated index": lambda data: data.set_axis(np.zeros(len(data), int)),
    "dict": lambda data: data.to_dict("list"),
    "polars": pl.from_pandas,
    "polars with NaN": lambda data: pl.from_pandas(data).with_columns(
        pl.col("x").fill_null(np.nan)
    ),
    "polars lazy": lambda data: pl.from_pandas(data).lazy(),
    "polars categorical": lambda data: pl.from_pandas(data).cast({"group": pl.Categorical}),
    "polars enum": lambda data: pl.from_pandas(data).cast({"group": pl.Enum(list("abc"))}),
    "pyarrow": pa.Table.from_pandas,
    "pyarrow dictionary": lambda data: pa.Table.from_pandas(data.astype({"group": "category"})),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_every_frame_type_drops_the_same_rows(conversion, survey):
    incomplete = survey.astype({"y": "boolean", "w": "Int64"}).assign(unused=np.nan)
    for row, name in enumerate(["x", "group", "y", "w", "shift"]):
        incomplete[name] = incomplete[name].mask(incomplete.index == row)
    formula = "y ~ x * group + log(age) + I(x > 0)"
    options = {"freq_weights": "w", "offset": "shift"}
    data = CONVERSIONS[conversion](incomplete)
    fit, clean = jb.fit(formula, data, **options), jb.fit(formula, survey[5:], **options)
    assert_same_coefficients(fit, clean)
    assert "5 rows dropped" in fit.summary()
    expected = clean.predict(survey).mask(survey.index.isin([0, 1, 4]))
    assert_allclose(fit.predict(), expected)
    assert_allclose(fit.predict(data), expected)
    assert_allclose(fit.predict(survey[5:]), expected[5:])


def test_array_options_follow_the_row_mask(survey):
    incomplete = survey.assign(x=survey.x.mask(survey.index < 9))
    fit = jb.fit("y ~ x", incomplete, freq_weights=survey.w.to_numpy(), offset=survey["shift"])
    assert_same_coefficients(fit, jb.fit("y ~ x", survey[9:], freq_weights="w", offset="shift"))


def test_level_with_only_zero_weights_is_dropped(survey):
    fit = jb.fit("y ~ group + x", survey, freq_weights=survey.group != "a")
    assert_same_coefficients(fit, jb.fit("y ~ group + x", survey[survey.group != "a"]))
    assert fit.predict().isna().equals(survey.group == "a")


@pytest.mark.parametrize("name", ["<b>&_%", "with spaces", "größe"])
def test_backticks_quote_unusual_column_names(name, survey):
    data = survey.rename(columns={"age": name, "y": "the outcome"})
    fit = jb.fit(f"`the outcome` ~ `{name}` + log(`{name}`)", data)
    assert_allclose(fit.coef, jb.fit("y ~ age + log(age)", survey).coef)
    assert f"\n{name}  " in fit.summary()


def test_narrow_integers_do_not_overflow(survey):
    formula = "y ~ I(age ** 2) + age:w + C(w) + I(w * x)"
    fit = jb.fit(formula, survey.astype({"age": np.int8, "w": np.int8}))
    expected = jb.fit(formula, survey.astype({"age": float, "w": float}))
    assert_allclose(fit.coef, expected.coef)
    assert "C(w)[T.2]" in fit.terms


@pytest.mark.parametrize(
    "terms",
    [
        "0 + group + x",
        "group:x",
        "bs(age, df=4) + poly(x, 2)",
        "C(group, contr.sum) * scale(x)",
        "C(group, levels=['c', 'a', 'b']) + 2.5:x",
    ],
)
def test_design_matrix_matches_formulaic(terms, survey):
    import formulaic

    fit = jb.fit(f"y ~ {terms}", survey)
    assert_same_coefficients(
        fit, jb.fit_arrays(formulaic.model_matrix(terms, survey), survey.y, intercept=False)
    )
    assert_allclose(fit.predict(survey[:3]), fit.predict()[:3])


def test_dot_excludes_the_option_columns(survey):
    fit = jb.fit("y ~ .", survey, freq_weights="w", offset="shift")
    assert fit.terms == ("Intercept", "x", "age", "group[T.b]", "group[T.c]")


def test_formula_resolves_the_callers_variables(survey):
    def decades(age):
        return age / 10

    cutoff, log = 0.5, "not the transform"  # noqa: F841
    fit = jb.fit("y ~ decades(age) + I(x > cutoff) + log(w)", survey)
    assert_allclose(fit.coef, jb.fit("y ~ I(age / 10) + I(x > 0.5) + np.log(w)", survey).coef)


def test_c_treats_numeric_text_as_a_factor(survey):
    fit = jb.fit("y ~ C(w)", survey.astype({"w": str}))
    assert_allclose(fit.coef, jb.fit("y ~ C(w)", survey).coef)


def test_empty_csv_rows_are_dropped(survey):
    text = survey.to_csv(index=False) + ",,,,,\n" * 3
    assert_same_coefficients(
        jb.fit("y ~ x + group", pd.read_csv(io.StringIO(text))), jb.fit("y ~ x + group", survey)
    )


def test_constant_column_replaces_the_intercept():
    X, y = simulate_arrays(100, 2)
    implicit, explicit = jb.fit_arrays(X, y), jb.fit_arrays(np.c_[X, np.full(100, 2)], y)
    assert (implicit.terms, explicit.terms) == (("Intercept", "x0", "x1"), ("x0", "x1", "x2"))
    assert_allclose(explicit.coef, implicit.coef.iloc[[1, 2, 0]] / [1, 1, 2])
    assert jb.fit_arrays(X, y, intercept=False).terms == ("x0", "x1")
    nearly_constant = np.c_[X, ~np.isin(np.arange(100), [y[1:].argmax() + 1, y[1:].argmin() + 1])]
    assert jb.fit_arrays(nearly_constant, y).terms[0] == "Intercept"


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, jnp.asarray, pl.DataFrame, lambda a: a.astype(object)]
)
def test_matrix_types_are_equivalent(convert):
    X, y = simulate_arrays(100, 2)
    X = np.round(8 * X)
    assert_allclose(jb.fit_arrays(convert(X), y[:, None]).coef, jb.fit_arrays(X, y).coef)
