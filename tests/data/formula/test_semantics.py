"""Formulas have R's semantics, and raise an error where R and Python would differ."""

import pickle
from math import sqrt  # noqa: F401  Must not shadow the formula's built-in `sqrt`.

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support.assertions import assert_same_model
from tests.support.conversions import CONVERTERS

pytestmark = pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
REGIONS = "north", "south", "west"
THRESHOLD = 40
CODES = {"north": 1, "south": 2, "west": 5}


def exceeds_threshold(values):
    return values > THRESHOLD


def impute_zero(values):
    return values.fillna(0)


@pytest.fixture
def incomplete_data(dataset):
    return dataset.assign(
        age=dataset.age.mask(dataset.index % 5 == 0),
        q=dataset.q.astype("boolean").mask(dataset.index % 7 == 0),
        region=dataset.region.mask(dataset.index % 11 == 0),
    )


@pytest.mark.parametrize(
    ("terms", "compute_columns"),
    [
        ("I(p + q)", lambda d: [d.p * 1 + d.q * 1]),
        ("np.add(p, q) + p.add(x > 0)", lambda d: [d.p * 1 + d.q, d.p * 1 + (d.x > 0)]),
        ("x:p", lambda d: [d.x * d.p, d.x * ~d.p]),
        ("p/x", lambda d: [d.p, d.x * d.p, d.x * ~d.p]),
        ("0 + p", lambda d: [d.p]),
        ("x + x %in% region", lambda d: [d.x * (d.region == r) for r in REGIONS]),
        ("sqrt(age) + I(x^2)", lambda d: [d.age**0.5, d.x**2]),
        ("I(2^(x + 1)) + exp10(x)", lambda d: [2 ** (d.x + 1), 10**d.x]),
        ("ifelse(age > 40, x, 0)", lambda d: [d.x * (d.age > 40)]),
        ("factor(site)", lambda d: [d.site == level for level in range(1, 20)]),
        ("I(30 < age <= 50 and not p)", lambda d: [(d.age > 30) & (d.age <= 50) & ~d.p]),
        ("ns(x, 1) + I(age > mean(age))", lambda d: [d.x, d.age > d.age.mean()]),
    ],
)
def test_formula_matches_r_semantics(dataset, convert, terms, compute_columns):
    X = np.column_stack(compute_columns(dataset)).astype(float)
    assert_same_model(jb.fit(f"y ~ {terms}", convert(dataset)), jb.fit_arrays(X, dataset.y))


def test_sum_of_booleans_is_a_count_in_the_outcome(dataset, convert):
    expected = jb.fit("k ~ x", dataset.assign(k=dataset.p * 1 + dataset.q), trials=2)
    assert_same_model(jb.fit("I(p + q) ~ x", convert(dataset), trials=2), expected)
    assert_same_model(jb.fit("cbind(p + q, 2 - p - q) ~ x", convert(dataset)), expected)


def test_boolean_main_effect_keeps_its_name(incomplete_data):
    assert jb.fit("y ~ x * q", incomplete_data).terms == ("Intercept", "x", "q", "x:q")
    fit = jb.fit("y ~ x:q", incomplete_data)
    assert fit.terms == ("Intercept", "x:q[False]", "x:q[True]")
    assert_allclose(
        fit.predict({"x": [1, 1], "q": [0, 1]}, "link"), fit.coef[1:] + fit.coef.iloc[0]
    )
    complete_rows = incomplete_data[incomplete_data.q.notna()]
    difference = fit.predict(complete_rows.assign(q=True)) - fit.predict(
        complete_rows.assign(q=False)
    )
    assert_allclose(fit.effects("q").estimate, difference.mean())


@pytest.mark.parametrize("square", ["age**2", "age^2", "age:age", "age*age", "age*x*age"])
def test_bare_power_of_one_variable_raises(dataset, square):
    with pytest.raises(jb.InputError, match=r"I\(age\*\*2\)"):
        jb.fit(f"y ~ age + {square}", dataset)


def test_power_of_a_sum_expands_to_interactions(dataset):
    assert jb.fit("y ~ (x + age)**2", dataset).terms == ("Intercept", "x", "age", "x:age")


@pytest.mark.parametrize(
    ("condition", "remedy"),
    [
        ("age > 40 | p", r"\(age > 40\) \| p"),
        ("age > 40 & x > 0", r"\(age > 40\) & \(x > 0\)"),
        ("p & site == 3", r"p & \(site == 3\)"),
        ("!age > 40", "what ! negates"),
        ("site + 1 %in% c(2, 3)", "each side of %in%"),
    ],
)
def test_ambiguous_precedence_raises(dataset, condition, remedy):
    with pytest.raises(jb.InputError, match=remedy):
        jb.fit(f"y ~ I({condition})", dataset)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x:age + x:region", "Add x to the formula"),
        ("relevel(factor(site), 2)", "both a level and"),
        ("relevel(region, 'east')", "is not a level"),
        ("as.numeric(region)", "positions of its levels"),
        ("I(region == 1)", "'region' holds text"),
        ("I(site %% 2)", "Write R's %% as %"),
        ("x - offset(age)", "cannot subtract an offset"),
        ("sqr(age)", "Did you mean sqrt"),
        ("I(log(x) > 0)", "holds nan"),
    ],
)
def test_formula_that_r_and_python_read_differently_raises(dataset, terms, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit(f"y ~ {terms}", dataset)


@pytest.mark.parametrize(
    ("terms", "compute_columns"),
    [
        ("age.fillna(0) + age.isna()", lambda d: [d.age.fillna(0), d.age.isna()]),
        ("np.where(np.isnan(age), 0, age)", lambda d: [d.age.fillna(0)]),
        ("impute_zero(age)", lambda d: [d.age.fillna(0)]),
        ("I(region.fillna('none') == 'none')", lambda d: [d.region.isna()]),
        ("I(p | q)", lambda d: [(d.p | d.q).astype(float)]),
        ("I(p + q)", lambda d: [d.p + d.q.astype(float)]),
        ("np.where(age > 40, 1, 0)", lambda d: [(d.age > 40) + 0 * d.age]),
        ("I((age > 40).astype(int))", lambda d: [(d.age > 40) + 0 * d.age]),
        ("np.digitize(age, [41])", lambda d: [(d.age > 40) + 0 * d.age]),
        ("exceeds_threshold(age)", lambda d: [(d.age > 40) + 0 * d.age]),
        ("age.where(age > 40, 0)", lambda d: [(d.age > 40) * d.age]),
        ("age.apply(lambda v: min(v, THRESHOLD))", lambda d: [d.age.clip(upper=40)]),
        ("region.str.startswith('n')", lambda d: [(d.region == "north").where(d.region.notna())]),
        ("scale(x) + I(scale(x)**2):age", lambda d: [d.x, (d.x - d.x.mean()) ** 2 * d.age]),
    ],
)
def test_terms_are_evaluated_before_rows_are_dropped(
    incomplete_data, convert, terms, compute_columns
):
    X = pd.DataFrame(np.column_stack(compute_columns(incomplete_data)).astype(float)).dropna()
    fit = jb.fit(f"y ~ {terms}", convert(incomplete_data))
    expected = jb.fit_arrays(X, incomplete_data.y[X.index])
    assert_same_model(fit, expected)
    assert_allclose(
        fit.predict(incomplete_data[:15]), expected.predict().reindex(range(15)), rtol=1e-6
    )


def test_spline_knots_come_from_every_row(incomplete_data, convert):
    bounds = f"Boundary.knots=c({incomplete_data.x.min()}, {incomplete_data.x.max()})"
    for spline, df in (("bs", 4), ("ns", 2)):
        expected = jb.fit(
            f"y ~ {spline}(x, knots={incomplete_data.x.median()}, {bounds}) + age", incomplete_data
        )
        actual = jb.fit(f"y ~ {spline}(x, df={df}) + age", convert(incomplete_data))
        assert_allclose(actual.coef, expected.coef, rtol=1e-6)


def test_lag_reads_the_previous_row_even_if_it_is_dropped(incomplete_data):
    frame = incomplete_data.assign(before=incomplete_data.x.shift())
    fit, expected = jb.fit("y ~ lag(x) + age", frame), jb.fit("y ~ before + age", frame)
    assert_same_model(fit, expected)
    assert_allclose(fit.effects("age").estimate, expected.effects("age").estimate)
    members = [jb.fit_by(f"y ~ {term} + age", frame, "p")[1] for term in ("lag(x)", "before")]
    assert_allclose(*(member.predict() for member in members))
    for call in (lambda: fit.predict(frame), lambda: fit.effects("x")):
        with pytest.raises(jb.InputError, match="depends on other rows"):
            call()


def test_imputed_variable_has_effects_and_plots(incomplete_data):
    fit = jb.fit("y ~ x + age.fillna(0) + age.isna()", incomplete_data)
    density = fit.predict() * (1 - fit.predict())
    slope = (density * incomplete_data.age.notna()).mean() * fit.coef["age.fillna(0)"]
    assert_allclose(fit.effects("age").estimate, slope, rtol=1e-6)
    at_means = fit.predict({"x": [incomplete_data.x.mean()], "age": [incomplete_data.age.mean()]})
    assert_allclose(fit.average_predictions(at="mean").estimate, at_means)
    row = jb.describe("y ~ age.fillna(0)", incomplete_data).iloc[1]
    assert_allclose([row.nobs, row["mean"]], [400, incomplete_data.age.mean()])
    for axes in (fit.plot.probability("age"), fit.plot.residuals(x="age")):
        assert np.isfinite(axes.get_xlim()).all()
    plt.close("all")


def test_imputation_from_other_rows_raises_for_new_rows(incomplete_data):
    with pytest.raises(jb.InputError, match="depends on other rows"):
        jb.fit("y ~ age.fillna(age.mean())", incomplete_data).predict(incomplete_data[:3])
    fit = jb.fit("y ~ ifelse(is.na(age), mean(age), age)", incomplete_data)
    assert_allclose(fit.predict(incomplete_data[:3]), fit.predict()[:3])


def test_offset_terms_add_to_the_option(dataset, convert):
    expected = jb.fit("y ~ x", dataset, offset=np.log(dataset.age) + dataset.p - 4)
    fit = jb.fit("y ~ x + offset(log(age)) + offset(p)", convert(dataset), offset=-4)
    assert_allclose(fit.coef, expected.coef)
    assert_allclose(fit.predict(dataset[:5]), expected.predict()[:5])


def test_batches_share_the_formula_semantics(incomplete_data):
    formula = "cbind(y, 1 - y) ~ x:q + ifelse(is.na(age), 0, age) + offset(x / 2)"
    fits = jb.fit_by(formula, incomplete_data, "p")
    assert_allclose(fits.coef[1], jb.fit(formula, incomplete_data[incomplete_data.p]).coef)
    assert_allclose(fits.predict(incomplete_data), fits.predict())
    table = jb.scan(formula, incomplete_data, ["site"])
    assert_allclose(table.estimate, jb.fit(f"{formula} + site", incomplete_data).coef["site"])


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("class", "C(`class`)"),
        ("class", "factor(class)"),
        ("home.region", "C(home.region)"),
        ("wave.2", "I(wave.2.str.upper())"),
        ("µ region", "C(`µ region`)"),
        ("µ", "C(µ)"),
        ("Treatment", "C(Treatment, Treatment('west'))"),
        ("C", "C(C)"),
        ("log", "C(Q('log'))"),
    ],
)
def test_column_name_is_usable_inside_a_call(dataset, name, term):
    fit = jb.fit(f"y ~ {term}", dataset.rename(columns={"region": name}))
    assert_same_model(fit, jb.fit("y ~ region", dataset))
    assert list(fit.effects().term) == [name] * 2


@pytest.mark.parametrize("spelling", ["I(age**2)", "I(age^2)", "I(age ** 2)"])
def test_term_lookup_accepts_any_spelling(dataset, spelling):
    fit = jb.fit(f"y ~ age + {spelling}", dataset, start={spelling: 0})
    expected = fit.coef.iloc[2]
    assert fit.coef[spelling] == fit.coef[["age", spelling]].iloc[1] == expected
    assert fit.vcov.loc[spelling, spelling] == pytest.approx(fit.se[spelling] ** 2)
    assert fit.wald_test(f"{spelling} = 0").df == fit.joint_test(spelling).df == 1
    assert fit.tidy(terms=spelling).estimate.item() == expected
    assert fit.bootstrap(5, statistic=lambda b: b[spelling], seed=1).estimate.item() == expected
    assert "Age squared" in str(jb.table(fit, keep=spelling, labels={spelling: "Age squared"}))
    assert b"jaxbin" not in pickle.dumps(fit.coef)
    published = jb.from_coefficients(f"y ~ {spelling}", {"Intercept": 0, spelling: 2})
    assert published.predict({"age": [3]}, "link").item() == 18


def test_label_key_that_differs_by_case_raises(dataset):
    with pytest.raises(jb.InputError, match=r"'Age'.*'age'"):
        jb.table(jb.fit("y ~ age", dataset), labels={"Age": "Years", "unused": "Unused"})


@pytest.mark.parametrize("term", ["pd.qcut(age, 3)", "pd.cut(age, 3)", "cut(age, 3)"])
def test_learned_bins_are_stored_for_prediction(dataset, convert, term):
    bins = pd.qcut(dataset.age, 3) if "qcut" in term else pd.cut(dataset.age, 3)
    expected = dataset.y.groupby(bins).transform("mean")
    fit = jb.fit(f"y ~ {term}", convert(dataset))
    assert_allclose(fit.predict(dataset.head(3)), expected[:3])
    assert_allclose(fit.predict({"age": [200]}), expected[dataset.age.argmax()])
    assert_allclose(fit.effects().estimate.iloc[-1], np.ptp(expected))


def test_spline_extrapolates_for_new_rows(dataset):
    expected = jb.fit("y ~ bs(age, df=4, extrapolation='extend')", dataset).predict({"age": [80]})
    assert_allclose(jb.fit("y ~ bs(age, df=4)", dataset).predict({"age": [80]}), expected)


def test_pickle_omits_unused_columns(dataset):
    source = dataset.assign(note="confidential")
    fit = jb.fit("y ~ I(x - source.x.mean()) + pd.qcut(age, 2) + np.abs(x)", source)
    assert b"confidential" not in pickle.dumps(fit)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(dataset), fit.predict())


def test_mutating_a_captured_object_does_not_change_predictions(dataset):
    knots, codes = [30, 50], dict(zip(REGIONS, (0, 1, 5), strict=True))
    fit = jb.fit("y ~ np.digitize(age, knots) + I(region.map(codes).astype(float))", dataset)
    knots[0], codes["west"] = 45, 0
    assert_allclose(fit.predict(dataset), fit.predict())


def test_change_to_a_captured_function_is_detected(dataset, monkeypatch):
    fit = jb.fit("y ~ exceeds_threshold(age)", dataset)
    monkeypatch.setitem(globals(), "THRESHOLD", 41)
    for call in (lambda: fit.predict(dataset), fit.effects):
        with pytest.raises(jb.InputError, match="has changed"):
            call()


@pytest.mark.parametrize("library", CONVERTERS)
def test_external_vector_is_treated_as_a_column(dataset, library):
    external = dataset.age.mask(dataset.index == 3)  # noqa: F841
    fit = jb.fit("y ~ I(x * external)", CONVERTERS[library](dataset))
    assert_same_model(fit, jb.fit("y ~ x:age", dataset.drop(3)))


def test_external_series_is_checked_against_the_index(dataset):
    shuffled = dataset.sample(frac=1, random_state=1)
    with pytest.raises(jb.InputError, match=r"index of 'shuffled.age'"):
        jb.fit("y ~ I(x + shuffled.age)", dataset)
    expected = jb.fit("y ~ I(x + age)", dataset)
    assert_same_model(jb.fit("y ~ I(x + shuffled.age)", shuffled), expected)


@pytest.mark.parametrize(
    "terms",
    [
        "cut(x, quantile(x))",
        "ifelse(x > mean(x), age, 0)",
        "ifelse(abs(scale(x)) > 2, NA, x)",
        "I((x > median(x)) | (age > 40))",
        "ifelse(is.na(age), mean(age), age)",
        "I(region.astype('category').cat.codes)",
    ],
)
def test_term_does_not_depend_on_block_boundaries(incomplete_data, convert, terms):
    frame = incomplete_data.sort_values(["age", "region"], na_position="first", ignore_index=True)
    expected, actual = (jb.fit(f"y ~ {terms}", data) for data in (frame, convert(frame)))
    assert_same_model(actual, expected)
    assert_allclose(actual.predict(frame[-1:]), expected.predict()[-1:], rtol=1e-6)


@pytest.mark.parametrize(
    ("term", "compute_column"),
    [
        ("region.map(CODES)", lambda d: d.region.map(CODES)),
        ("I(region.apply(CODES.get) * x)", lambda d: d.region.map(CODES) * d.x),
        ("I(region > 'p')", lambda d: (d.region > "p").astype(float).where(d.region.notna())),
        ("I(region + region)", lambda d: d.region + d.region),
        ("region.fillna('absent')", lambda d: d.region.fillna("absent")),
        ("ifelse(is.na(region), 'absent', region)", lambda d: d.region.fillna("absent")),
    ],
)
def test_text_behaves_as_text_in_an_expression(incomplete_data, convert, term, compute_column):
    expected = jb.fit("y ~ column", incomplete_data.assign(column=compute_column(incomplete_data)))
    assert_allclose(jb.fit(f"y ~ {term}", convert(incomplete_data)).coef, expected.coef, rtol=1e-6)


def test_new_rows_use_the_fitted_level_order(dataset):
    frame = dataset.assign(region=pd.Categorical(dataset.region, REGIONS[::-1], ordered=True))
    fit = jb.fit("y ~ I(region > 'south')", frame)
    assert_allclose(fit.predict(dataset[:9]), fit.predict()[:9])
    with pytest.raises(jb.InputError, match="'east', which is not one of"):
        fit.predict({"region": ["east"]})


def test_round_matches_r():
    model = jb.from_coefficients("y ~ round(x, 1)", {"Intercept": 0, "round(x, 1)": 1})
    values = [0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 5.35, 3.55, 8.95, -0.15, -2.5, 0.3]
    expected = [0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 5.3, 3.5, 8.9, -0.1, -2.5, 0.3]
    assert_allclose(model.predict({"x": values}, "link"), expected)


def test_bare_name_of_a_callers_vector_raises(dataset):
    external = dataset.x.to_numpy()  # noqa: F841
    with pytest.raises(jb.InputError, match=r"write I\(external\)"):
        jb.fit("y ~ external", dataset)


def test_effect_that_needs_a_missing_value_raises(incomplete_data):
    with pytest.raises(jb.InputError, match="needs 'age' in rows where that is missing"):
        jb.fit("y ~ ifelse(p, age, 0)", incomplete_data).effects("p")
