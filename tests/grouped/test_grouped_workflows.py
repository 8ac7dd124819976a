"""Batches, studies, tables, plots, devices and refusals, for each model of grouped rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxbin as jb
from jaxbin.config import override_config
from tests.support.panels import assert_same_slopes, make_panel

MODELS = {
    "absorbed": ("y ~ x + d | id + year", {}),
    "conditional": ("y ~ x + d", {"groups": "id"}),
    "random": ("y ~ x + d + (1 | id)", {}),
}


@pytest.fixture(scope="module")
def panel():
    return make_panel(120)


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


def generate_panel(rng, unit_count=200, year_count=6):
    unit = np.repeat(np.arange(unit_count), year_count)
    intercepts = rng.normal(size=unit_count)[unit]
    x = rng.normal(size=unit.size) + intercepts
    return {"id": unit, "x": x, "y": rng.binomial(1, expit(0.5 * x - intercepts))}


def generate_trial(rng, n=30, effect=0.5):
    cluster = np.repeat(np.arange(n), 12)
    eta = effect * (cluster % 2) + 0.7 * rng.normal(size=n)[cluster]
    return {"id": cluster, "arm": cluster % 2, "y": rng.binomial(1, expit(eta))}


@pytest.mark.parametrize("cluster", [None, "region"])
def test_members_of_fit_by_equal_single_fits(panel, model, cluster):
    (formula, options), data = model, panel.assign(part=(panel.id % 7).clip(upper=3))
    data.loc[data.part == 1, "y"] = 1
    fits = jb.fit_by(formula, data, "part", cluster=cluster, **options)
    assert fits.status.tolist() == ["converged", "invalid", "converged", "converged"]
    assert "outcome" in fits.errors[1]
    for part in (2, 3):
        single = jb.fit(formula, data[data.part == part], cluster=cluster, **options)
        assert_allclose([fits.coef[part], fits.se[part]], [single.coef, single.se], rtol=1e-6)
        assert_allclose([fits.nobs[part], fits.aic[part]], [single.nobs, single.aic])
        assert_same_slopes(fits[part], single)
        assert_allclose(fits.predict()[data.part == part], single.predict(), atol=1e-7)
    if not options:
        assert_allclose(fits.effects().std_error[-2:], single.effects().std_error, rtol=1e-5)
    assert "4 fits" in fits.summary()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + d | year + id + firm", {"link": "probit"}),
        ("y ~ x | id", {"offset": "shift"}),
        ("count ~ x | id", {"link": "cloglog", "trials": 4, "freq_weights": "copies"}),
        ("y ~ x + d | id + year", {"bias_correction": "analytical"}),
        ("y ~ x + year + region | id + firm", {"vcov": "HC1"}),
    ],
)
def test_stacked_absorbed_effects_equal_single_fits(panel, formula, options):
    data = panel.assign(part=panel.id % 3, copies=panel.copies - 1).query("part > 0 or firm > 0")
    with override_config(min_lane_rows=100 if "offset" in options else 10**6):
        fits = jb.fit_by(formula, data, "part", **options)
    singles = [jb.fit(formula, rows, **options) for _, rows in data.groupby("part")]
    for name in ("coef", "se", "loglik"):
        assert_allclose(getattr(fits, name), [getattr(fit, name) for fit in singles], rtol=2e-6)


def test_members_that_iterate_longer_are_repacked_without_changing_their_fits():
    parts = [make_panel(30, seed=seed, sd=seed % 4).assign(part=seed) for seed in range(24)]
    with override_config(group_chunk_rows=1200):
        fits = jb.fit_by(MODELS["random"][0], pd.concat(parts), "part", cluster="id")
    singles = [jb.fit(MODELS["random"][0], part, cluster="id") for part in parts]
    for name in ("coef", "se", "loglik"):
        assert_allclose(getattr(fits, name), [getattr(fit, name) for fit in singles], rtol=1e-6)


def test_fit_by_predicts_new_rows_and_has_likelihood_tests(panel, model):
    (formula, options), data = model, panel.assign(part=panel.id % 3)
    data.loc[data.part == 1, "y"] = 1
    fits, smaller = (
        jb.fit_by(text, data, "part", **options) for text in (formula, formula.replace("+ d", ""))
    )
    single, newdata = fits[2], data[::2].assign(x=lambda rows: rows.x + 1)
    predictions = fits.predict(newdata)
    assert predictions[newdata.part == 1].isna().all()
    assert_allclose(predictions[newdata.part == 2], single.predict(newdata[newdata.part == 2]))
    assert_allclose(fits.predict(newdata.drop(columns="part"))[2], single.predict(newdata))
    lazy_rows = pl.from_pandas(newdata).lazy().with_columns(unused=pl.struct("x", "d"))
    assert_allclose(fits.predict(lazy_rows), predictions)
    statistics = jb.lr_test(smaller, fits).statistic
    assert_allclose(statistics[1:], [np.nan, single.joint_test("d").statistic], rtol=1e-6)
    limits = fits.tidy(interval="profile", terms="d").conf_low
    assert_allclose(limits[1:], [np.nan, single.tidy(interval="profile").conf_low.iloc[-1]])
    with pytest.raises(jb.InputError, match="smaller one first"):
        jb.lr_test(fits, smaller)
    with pytest.raises(jb.InputError, match="same groups"):
        jb.lr_test(jb.fit_by("y ~ x", data, "part"), fits)


def test_completely_separated_member_does_not_stop_a_batch(panel, model):
    data = panel.assign(
        part=panel.id % 2, x=panel.x.where(panel.id % 2 == 0, panel.y + panel.x / 50)
    )
    fits = jb.fit_by(model[0], data, "part", **model[1])
    assert fits.status.tolist() == ["converged", "separated"]
    assert "Separation" in fits[1].summary()
    predictions = fits.predict()[data.part == 1]
    assert_allclose(predictions, np.nan if model[1] else data.y[data.part == 1])
    if not model[1]:
        assert fits.effects("x").std_error.isna().tolist() == [False, True]


def test_cluster_bootstrap_agrees_with_clustered_errors(panel, model):
    fit = jb.fit(model[0], panel, cluster="id", **model[1])
    bootstrap = fit.bootstrap(200, seed=1)
    assert_allclose(bootstrap.se, fit.se, rtol=0.2)
    assert_allclose(fit.bootstrap(3, seed=1).coef, bootstrap.coef[:3], rtol=1e-6)
    assert "Cluster bootstrap" in bootstrap.summary()
    with pytest.raises(jb.InputError, match="two groups"):
        bootstrap.weights()


def draw_replicate(data, seed, replicate):
    """Return a replicate of the bootstrap by `id`, whose codes are in order of appearance."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replicate,)))
    labels = data.id.unique()
    drawn = labels[rng.integers(labels.size, size=labels.size)]
    return pd.concat(data[data.id == label].assign(id=index) for index, label in enumerate(drawn))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + d + (1 | id)", {}),
        ("y ~ x + region + d | id + year", {"freq_weights": "copies"}),
        ("y ~ x + d | id", {"bias_correction": "analytical", "link": "probit"}),
    ],
)
def test_bootstrap_margins_are_those_of_each_resample(panel, formula, options):
    data, arguments = panel.assign(copies=panel.copies - 1), {"variables": ["x", "d"], "by": "firm"}
    fit = jb.fit(formula, data, **options)
    table = fit.bootstrap(3, seed=4).effects(unconditional=True, **arguments)
    used = data[data.copies > 0] if "freq_weights" in options else data
    refits = (jb.fit(formula, draw_replicate(used, 4, index), **options) for index in range(3))
    expected = [refit.effects(**arguments).estimate for refit in refits]
    assert_allclose(table.estimate, fit.effects(**arguments).estimate)
    assert_allclose(table.std_error, np.std(expected, axis=0, ddof=1), rtol=1e-4)
    assert_allclose(table.conf_low, np.quantile(expected, 0.025, axis=0), rtol=1e-4)


def test_bootstrap_margins_of_a_random_intercept_agree_with_the_delta_method(panel):
    fit = jb.fit(MODELS["random"][0], panel, cluster="id")
    table, expected = fit.bootstrap(200, seed=1).effects(method="bca"), fit.effects()
    assert_allclose(table.std_error, expected.std_error, rtol=0.15)
    assert_allclose((table.conf_low - expected.conf_low) / expected.std_error, 0, atol=0.6)


def test_bca_acceleration_agrees_with_the_jackknife(model):
    (formula, options), data = model, make_panel(150, 8)
    bootstrap = jb.fit(formula, data, **options).bootstrap(2, seed=0)
    omitted = pd.concat(data[data.id != label].assign(part=label) for label in range(150))
    coef = jb.fit_by(formula, omitted, "part", **options).coef
    influences = coef.mean(axis=0) - coef
    expected = (influences**3).sum(axis=0) / (6 * (influences**2).sum(axis=0) ** 1.5)
    assert_allclose(bootstrap._compute_acceleration(), expected, atol=1.5e-3)


def test_accelerator_strategy_gives_the_same_fit(model, monkeypatch):
    data = make_panel(20)
    expected = jb.fit(model[0], data, **model[1])
    monkeypatch.setenv("JAXBIN_STRATEGY", "accelerator")
    with override_config(dense_effect_operations_per_row=0):
        assert_same_slopes(jb.fit(model[0], data, **model[1]), expected)


@pytest.mark.parametrize(("name", "sd"), [("conditional", 1), ("random", 1), ("random", 6)])
def test_compiled_lanes_give_the_same_fit(name, sd):
    (formula, options), data = MODELS[name], make_panel(1500, 4, sd=sd)[:5500]
    options = options | {"offset": "shift", "cluster": "id"}
    expected = jb.fit(formula, data, **options)
    with override_config(min_lane_rows=1500):
        fit = jb.fit(formula, data, **options)
    assert_same_slopes(fit, expected)
    assert_allclose(fit.loglik, expected.loglik, rtol=1e-10)


def test_study_shows_the_incidental_parameter_bias_and_its_removal():
    fits = {
        "uncorrected": "y ~ x | id",
        "analytical": {"formula": "y ~ x | id", "bias_correction": "analytical"},
        "jackknife": {"formula": "y ~ x | id", "bias_correction": "jackknife"},
        "conditional": {"formula": "y ~ x", "groups": "id"},
    }
    study = jb.study(
        generate_data=generate_panel,
        grid={"year_count": [8]},
        fits=fits,
        truth={"x": 0.5},
        reps=200,
        seed=1,
    )
    table = study.summary().set_index("fit")
    assert table.bias["uncorrected"] > 0.065
    assert table.coverage["uncorrected"] < 0.85
    assert table.bias[["analytical", "conditional"]].abs().max() < 0.015
    assert abs(table.bias["jackknife"]) < 0.04
    assert table.coverage[["analytical", "conditional"]].between(0.92, 0.985).all()


def test_random_intercept_has_its_coverage_and_measures():
    def compute_truth(effect):
        eta = 0.7 * np.random.default_rng(0).normal(size=10**6)
        return {"arm": effect, "sd": 0.7, "difference": np.mean(expit(eta + effect) - expit(eta))}

    study = jb.study(
        generate_data=generate_trial,
        grid={"n": [60], "effect": [0.5]},
        fits={"mixed": "y ~ arm + (1 | id)"},
        measures={"sd": lambda fit, _: fit.random_sd, "difference": lambda fit, _: fit.effects()},
        truth=compute_truth,
        reps=200,
        seed=2,
    )
    table = study.summary().set_index("term")
    assert table.coverage[["arm", "difference"]].between(0.91, 0.98).all()
    assert abs(table.bias["sd"]) < 0.05


def test_variance_test_has_its_size():
    def generate_data(rng):
        return {"id": np.arange(400) // 5, "y": rng.binomial(1, 0.4, 400)}

    measures = {"variance": lambda fit, _: fit.variance_test()}
    fits = {"mixed": "y ~ (1 | id)"}
    study = jb.study(generate_data=generate_data, fits=fits, measures=measures, reps=400, seed=3)
    assert 0.02 < study.summary().set_index("term").rejection["variance"] < 0.07


def test_sample_size_of_a_cluster_trial():
    fits = {"mixed": "y ~ arm + (1 | id)"}
    result = jb.find_sample_size(
        generate_data=generate_trial, term="arm", fits=fits, reps=200, seed=1
    )
    # Each cluster's log odds has variance 0.49 + 1 / (12 × 0.22), which gives 109 for normal tests.
    assert 85 < result.n < 135


def test_table_has_a_row_for_each_factor(panel):
    fits = {name: jb.fit(formula, panel, **options) for name, (formula, options) in MODELS.items()}
    text = str(jb.table(fits | {"plain": jb.fit("y ~ x", panel)}, labels={"id": "Person"}))
    for label in (
        "Person fixed effects",
        "year fixed effects",
        "Conditional on Person",
        "SD of Person",
    ):
        assert label in text
    assert f"{fits['random'].loglik:.2f}" in text


@pytest.mark.parametrize("name", ["absorbed", "random"])
def test_plots_and_validation_use_the_models_probabilities(panel, name):
    fit = jb.fit(MODELS[name][0], panel)
    line = fit.plot.probability("x", values=[-1, 0, 1]).lines[0]
    assert_allclose(line.get_ydata(), fit.average_predictions({"x": [-1, 0, 1]}).estimate)
    for plot in (fit.plot.effects, fit.plot.coefficients, fit.plot.roc, fit.plot.residuals):
        assert plot().has_data()
    assert_allclose(fit.validate(panel).estimate["auc"], fit.roc().auc, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (x | id)", {}, "no random slopes"),
        ("y ~ x + (1 || id)", {}, "only random effect"),
        ("y ~ x + (1 | region/id)", {}, "nested"),
        ("y ~ (1 | id) + (1 | year)", {}, "crossed"),
        ("y ~ x * (1 | id)", {}, "only random effect"),
        ("y ~ x + (1 | id) | year", {}, "only random effect"),
        ("y ~ x | id | year", {}, "more than one"),
        ("y ~ x | log(year)", {}, "must be a column"),
        ("y ~ x |", {}, "must be a column"),
        ("y ~ x | idd", {}, "Did you mean 'id'"),
        ("y ~ 1 | id", {}, "Add a predictor"),
        ("y ~ x | y", {}, "constant within every group"),
        ("y ~ x | id", {"firth": True}, "no firth"),
        ("y ~ x | id", {"link": "stukel", "bias_correction": "jackknife"}, "estimated shapes"),
        ("y ~ x | id", {"vcov": "CR2", "cluster": "id"}, "CR2"),
        ("y ~ x | id", {"strata": "region"}, "no survey design"),
        ("y ~ x | id", {"quadrature_points": 3}, "for a random intercept"),
        ("y ~ x", {"bias_correction": "analytical"}, "for absorbed effects"),
        ("y ~ x", {"groups": "id", "link": "probit"}, "Only the logit"),
        ("y ~ x + (1 | id)", {"sampling_weights": "copies"}, "sampling_weights"),
        ("y ~ x + (1 | id)", {"link": "log"}, "outside"),
        ("y ~ d + (1 | x)", {}, "No group has both"),
    ],
)
def test_unsupported_models_are_refused(panel, formula, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit(formula, panel, **options)


def test_maximum_on_the_boundary_is_refused(panel):
    with pytest.raises(jb.ConvergenceError, match="fit_lpm"):
        jb.fit("y ~ x | id", panel, link="identity")


def test_bar_inside_an_expression_is_not_a_group(panel):
    fit = jb.fit("y ~ I((x > 0) | (d > 0))", panel)
    assert isinstance(fit, jb.Fit)
    with pytest.raises(jb.InputError, match="take groups"):
        jb.scan("y ~ x | id", panel, ["d"])


def test_editing_the_data_does_not_change_a_fit(model):
    data = {name: column.to_numpy(copy=True) for name, column in make_panel().items()}
    fit, expected = (jb.fit(model[0], data, **model[1]) for _ in range(2))
    table = expected.term_tests()
    for values in data.values():
        values[:] = 0
    pd.testing.assert_frame_equal(fit.term_tests(), table)
