"""Ratios and contrasts of margins, functions of coefficients, and variance inflation factors."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxbin as jb
from tests.support.assertions import ESTIMATE_COLUMNS, assert_same_table, call_without_warnings
from tests.support.generators import make_dataset, remove_events, repeat_rows
from tests.support.reference_values import CONTRASTS, load_births

RACES = {"race": [1, 2, 3]}
FORMULA = "y ~ x * flag + log(z) + region"
REQUESTS = [
    ("effects", {"comparison": "ratio"}),
    ("effects", {"variables": ["z", "flag"], "comparison": "elasticity"}),
    ("effects", {"variables": "region", "comparison": "odds_ratio", "hypothesis": "pairwise"}),
    ("effects", {"variables": ["x", "flag"], "hypothesis": lambda e: {"share": e[0] / e.sum()}}),
    ("change", {"variable": "z", "delta": [1, 2], "comparison": "ratio", "hypothesis": [1, -1]}),
    ("average_predictions", {"at": {"x": [0, 1]}}),
    ("average_predictions", {"at": {"x": [0, 1]}, "comparison": "ratio"}),
]


@pytest.fixture(scope="module", params=["logit", "probit"])
def births_fit(request):
    formula = "low ~ lwt * smoke + C(race) + log(age)"
    return jb.fit(formula, load_births(), link=request.param, information="expected")


@pytest.fixture(scope="module")
def data():
    return make_dataset(500, 7)


def test_margins_match_marginaleffects(births_fit):
    fit, expected = births_fit, CONTRASTS[births_fit.link.name]
    tables = {
        "ratio": fit.effects(["lwt", "race", "smoke"], comparison="ratio"),
        "elasticity": fit.effects(["age", "lwt"], comparison="elasticity"),
        "semi_elasticity": fit.effects(["age", "lwt"], comparison="semi_elasticity"),
        "change": fit.change("age", 5, comparison="ratio"),
        "pairwise": fit.effects("smoke", by="race", hypothesis="pairwise"),
        "reference": fit.average_predictions(RACES, hypothesis="reference"),
        "sequential": fit.average_predictions(RACES, comparison="ratio", hypothesis="sequential"),
        "matrix": fit.average_predictions(RACES, hypothesis=[[1, -2, 1], [0, 1, 1]]),
        "function": fit.average_predictions(
            RACES, hypothesis=lambda p: (p[2] - p[0]) / (p[1] - p[0])
        ),
    }
    for name, table in tables.items():
        assert_allclose(table.estimate, expected[name]["estimate"], rtol=1e-6, err_msg=name)
        assert_allclose(table.std_error, expected[name]["std_error"], rtol=1e-4, err_msg=name)
    assert tables["ratio"].contrast.tolist() == ["+1", "2 / 1", "3 / 1", "1 / 0"]
    assert tables["sequential"].term.tolist() == ["(race=2) / (race=1)", "(race=3) / (race=2)"]
    for comparison in ("ratio", "odds_ratio"):
        table = fit.effects(["lwt", "race", "smoke"], comparison=comparison)
        logs, errors = map(np.array, expected[f"log_{comparison}"].values())
        assert_allclose(table.statistic, logs / errors, rtol=1e-4)
        assert_allclose(table.conf_low, np.exp(logs - 1.959964 * errors), rtol=1e-4)


def test_functions_inflation_factors_and_variable_tests_match_car(births_fit):
    fit, expected = births_fit, CONTRASTS[births_fit.link.name]
    named = fit.estimate_function(lambda b: jnp.exp(b["C(race)[T.2]"]) / b["C(race)[T.3]"])
    assert_allclose(named.loc[0, ESTIMATE_COLUMNS].tolist(), expected["coefficients"], rtol=1e-6)
    assert_same_table(fit.estimate_function(lambda b: jnp.exp(b[3]) / b[4]), named)
    assert_allclose(fit.vif().vif, expected["vif"], rtol=1e-6)
    assert_allclose(fit.joint_test(variables="smoke").statistic, expected["variable"], rtol=1e-6)
    assert fit.variable_tests().set_index("term").df.to_dict() == {
        "lwt": 2,
        "smoke": 2,
        "race": 2,
        "age": 1,
    }
    odds = fit.wald_test("smoke", exponentiate=True).table
    assert_same_table(odds, fit.tidy(exponentiate=True, terms="smoke").drop(columns="term"))


def test_inflation_factors_of_ill_conditioned_and_aliased_designs(data):
    expected = jb.fit("y ~ x + z + region", data).vif()
    assert_allclose(jb.fit("y ~ I(x + 1e7) + z + region", data).vif().vif, expected.vif, rtol=1e-6)
    aliased = jb.fit("y ~ x + z + region + I(2 * x)", data).vif()
    assert_allclose(aliased.vif, [np.inf, *expected.vif[1:], np.inf])


@pytest.mark.parametrize("options", [{"vcov": "robust"}, {"cluster": "firm", "link": "cloglog"}])
@pytest.mark.parametrize(("method", "arguments"), [*REQUESTS[:5:2], ("effects", {"by": "region"})])
def test_unconditional_errors_are_the_infinitesimal_jackknife(data, options, method, arguments):
    """The derivative in each unit's weight covers the coefficients and the average together."""
    rows = data[:60].assign(firm=data.firm % 12)
    units = rows.firm.to_numpy() if "cluster" in options else np.arange(60)

    def compute_margins(weights=None, **more):
        fit = jb.fit(FORMULA, rows, freq_weights=weights, **options)
        return getattr(fit, method)(**arguments, **more)

    table, count = compute_margins(unconditional=True), units.max() + 1
    changed = [compute_margins(1 + 1e-6 * (units == unit)).estimate for unit in range(count)]
    influences = (np.array(changed) - table.estimate.to_numpy()) / 1e-6
    expected = np.sqrt((influences**2).sum(axis=0) * count / (count - 1))
    assert_allclose(table.std_error, expected, rtol=1e-4)


def test_unconditional_intervals_cover_the_population_effect():
    rng, grid = np.random.default_rng(0), np.linspace(-4, 4, 4001)
    z, x = rng.uniform(-4, 4, (600, 300)), rng.random((600, 300)) < 0.5
    y = rng.random(z.shape) < expit(4 * z * (2 * x - 1) + 1 * x)
    truth = np.mean(expit(4 * grid + 1) - expit(-4 * grid))
    frame = pd.DataFrame(
        {"z": z.ravel(), "x": x.ravel(), "y": y.ravel(), "r": np.arange(z.size) // 300}
    )
    fits = jb.fit_by("y ~ x * z", frame, "r")
    conditional, unconditional = (
        (abs(table.estimate - truth) < 1.96 * table.std_error).mean()
        for table in (fits.effects("x"), fits.effects("x", unconditional=True))
    )
    assert conditional < 0.6
    assert abs(unconditional - 0.95) < 0.03


@pytest.mark.parametrize(("method", "arguments"), REQUESTS)
def test_weighted_repeated_and_streamed_rows_agree(data, method, arguments, convert):
    arguments = arguments | {"unconditional": method == "change"}
    expected = getattr(jb.fit(FORMULA, repeat_rows(data), vcov="robust"), method)(**arguments)
    fit = jb.fit(FORMULA, convert(data), freq_weights="w", vcov="robust")
    assert_same_table(getattr(fit, method)(**arguments), expected)


@pytest.mark.parametrize("unconditional", [False, True])
@pytest.mark.parametrize(("method", "arguments"), REQUESTS)
def test_members_and_replicates_equal_single_fits(data, method, arguments, unconditional):
    def compute_margins(result):
        return getattr(result, method)(**arguments, unconditional=unconditional)

    rows = data.assign(site=data.firm % 3)
    table = compute_margins(jb.fit_by(FORMULA, rows, "site", vcov="HC1", offset="shift")[::-1])
    for site, subset in rows.groupby("site"):
        expected = compute_margins(jb.fit(FORMULA, subset, vcov="HC1", offset="shift"))
        actual = table[table.site == site].reset_index(drop=True)
        assert_same_table(
            actual[expected.columns.intersection(actual.columns)],
            expected.filter(regex="^(?!.*_probability)"),
        )
    bootstrap, estimates = jb.fit(FORMULA, data).bootstrap(5, seed=1), []
    for weights in bootstrap.weights():
        refit = jb.fit(FORMULA, data, freq_weights=weights)
        model = refit if unconditional else jb.from_coefficients(FORMULA, refit.coef, data=data)
        estimates.append(getattr(model, method)(**arguments).estimate)
    limits = getattr(bootstrap, method)(**arguments, unconditional=unconditional, level=0.5)
    assert_allclose(
        limits[["conf_low", "conf_high"]].T, np.sort(estimates, axis=0)[[1, 3]], rtol=1e-5
    )


def test_a_zero_denominator_gives_an_infinite_ratio_without_an_error(survey):
    fit = call_without_warnings(jb.fit, "y ~ x + group", remove_events(survey, "a"))
    ratios = fit.effects("group", comparison="ratio")
    assert ratios.estimate.tolist() == [np.inf, np.inf]
    assert ratios.std_error.isna().all()
    pairs = fit.average_predictions(
        {"group": list("abc")}, comparison="ratio", hypothesis="pairwise"
    )
    expected = jb.fit("y ~ x + group", survey[survey.group != "a"]).predict
    means = [expected(survey.assign(group=level)).mean() for level in "bc"]
    assert_allclose(pairs.estimate, [np.inf, np.inf, means[1] / means[0]], rtol=1e-6)
    assert pairs.std_error.notna().tolist() == [False, False, True]
    functions = fit.estimate_function(
        lambda b: {"slope": b["x"], "level": jnp.exp(-b["group[T.b]"])}
    )
    assert_allclose(functions[ESTIMATE_COLUMNS], [[fit.coef["x"], fit.se["x"]], [0, np.nan]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.effects(hypothesis=np.ones((5, 2))), r"shape \(5, 2\).*Transpose"),
        (lambda fit: fit.effects(hypothesis=[1, -1]), "table has 5 rows"),
        (lambda fit: fit.effects(hypothesis=[0] * 5), "all zeros"),
        (lambda fit: fit.effects(hypothesis="b1 = b2"), "'pairwise'"),
        (lambda fit: fit.effects("x", hypothesis="pairwise"), "only one"),
        (lambda fit: fit.effects(by="x", hypothesis="pairwise"), "too many"),
        (lambda fit: fit.effects(hypothesis=lambda e: np.log(e)), "jax.numpy"),
        (lambda fit: fit.effects(comparison="rr"), "'odds_ratio'"),
        (lambda fit: fit.effects(at="mean", unconditional=True), "averages over the data"),
        (lambda fit: fit.change("x", comparison="elasticity"), "derivative"),
        (lambda fit: fit.average_predictions(comparison="elasticity"), "use effects"),
        (lambda fit: fit.bootstrap(5, "parametric").effects(unconditional=True), "resampled"),
        (lambda fit: fit.estimate_function(lambda b: b["age"]), "no term 'age'"),
        (lambda fit: fit.estimate_function(lambda b: b[40]), "index"),
        (lambda fit: fit.joint_test(variables="age"), "no variable 'age'"),
    ],
)
def test_invalid_requests_get_an_error_with_the_cause(data, call, message):
    with pytest.raises(jb.InputError, match=message):
        call(jb.fit(FORMULA, data))
