"""Plotted values, checked against independent computations."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit
from sklearn import metrics

import jaxbin as jb
from jaxbin.postestimation.effects import subsampling

FORMULA = "y ~ x * group + np.log(age)"


@pytest.fixture(autouse=True)
def render_figures():
    """Render every open figure after the test, so that drawing errors fail it."""
    yield
    figures = list(map(plt.figure, plt.get_fignums()))
    plt.close("all")
    for figure in figures:
        figure.savefig(io.BytesIO(), format="raw", dpi=30)


@pytest.fixture
def fit(survey):
    return jb.fit(FORMULA, survey)


@pytest.fixture(scope="module")
def large_data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(100_000, 2)), columns=["x", "z"])
    data = data.assign(g=rng.choice(["a", "b", "c"], len(data)), w=rng.lognormal(0, 1, len(data)))
    data["y"] = data.x * (1 + (data.g == "b")) + 2 * data.z - 5 > rng.logistic(size=len(data))
    return data


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_line_data(ax, name):
    return next(line for line in ax.lines if line.get_label() == name).get_data()


def get_band_limits(collection, x):
    points = collection.get_paths()[0].vertices
    return np.array(
        [[reduction(points[points[:, 0] == value, 1]) for value in x] for reduction in (min, max)]
    )


def test_dose_curve_shows_the_confidence_band_and_observed_proportions():
    beetles = jb.datasets.beetles()
    fit = jb.fit("killed ~ log_dose", beetles, trials="exposed", link="probit")
    ax = fit.plot.probability()
    x, p = ax.lines[0].get_data()
    rows = np.c_[np.ones(len(x)), x]
    eta, errors = rows @ fit.coef, np.sqrt(np.diag(rows @ fit.vcov.to_numpy() @ rows.T))
    assert_allclose(p, stats.norm.cdf(eta))
    limits = eta + np.outer(stats.norm.interval(0.95), errors)
    assert_allclose(get_band_limits(ax.collections[0], x), stats.norm.cdf(limits))
    observed = np.c_[beetles.log_dose, beetles.killed / beetles.exposed]
    assert_allclose(ax.collections[1].get_offsets().data, observed)


def test_subgroup_curves_average_over_their_rows(fit, survey):
    ax = fit.plot.probability("x", by="group", values=[-9, 0, 9])
    assert get_legend_labels(ax) == ["a", "b", "c"]
    for group, rows in survey.groupby("group"):
        x, p = get_line_data(ax, group)
        assert_allclose(p, [fit.predict(rows.assign(x=value)).mean() for value in x])
    assert (
        0
        < get_band_limits(ax.collections[0], x).min()
        < get_band_limits(ax.collections[0], x).max()
        < 1
    )


def test_curves_at_specified_values_and_medians(fit, survey):
    ax = fit.plot.probability("x", at={"group": ["c", "a"]}, others="median")
    x, p = get_line_data(ax, "c")
    assert_allclose(
        p, fit.predict(pd.DataFrame({"x": x, "group": "c", "age": survey.age.median()}))
    )
    assert "medians" in ax.get_title()


def test_factor_is_plotted_with_its_weighted_proportions(survey):
    ax = jb.fit("y ~ group", survey, freq_weights="w").plot.probability("group")
    shares = (survey.y * survey.w).groupby(survey.group).sum() / survey.groupby("group").w.sum()
    assert_allclose(ax.lines[0].get_ydata(), shares)
    assert_allclose(ax.collections[-1].get_offsets()[:, 1], shares)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "b", "c"]


def test_linear_model_curve_extends_outside_the_unit_interval(survey):
    linear_fit = jb.fit_lpm("y ~ x", survey)
    ax = jb.plot.probability([linear_fit, jb.fit("y ~ x", survey)], values=(-4, 4))
    x, p = get_line_data(ax, "LPM")
    assert_allclose(p, linear_fit.coef["Intercept"] + linear_fit.coef["x"] * np.array(x))
    assert ax.get_ylim()[0] < p.min() < 0
    assert get_legend_labels(ax) == ["LPM", "Logit", "Outside [0, 1]"]


def test_published_coefficients_require_values():
    model = jb.from_coefficients("y ~ a + b", {"Intercept": -1, "a": 2, "b": 1})
    with pytest.raises(jb.InputError, match="values="):
        model.plot.probability("a")
    ax = model.plot.probability("a", at={"b": [0, 1]}, values=(0, 1))
    x, p = get_line_data(ax, "1")
    assert_allclose(p, expit(2 * np.array(x)))


def test_separated_level_gives_a_finite_curve(survey):
    data = survey.assign(y=survey.y.where(survey.group != "c", 1))
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit("y ~ x + group", data)
    x, p = fit.plot.probability("x").lines[0].get_data()
    assert p[0] == pytest.approx(fit.predict(data.assign(x=x[0])).mean())
    assert p[0] < 0.5
    ax = fit.plot.coefficients(exponentiate=True)
    assert [line.get_ydata()[0] for line in ax.lines if line.get_marker() == ">"] == [2]


@pytest.mark.parametrize("options", [{}, {"sampling_weights": "w"}])
def test_subsampled_curves_approximate_the_full_average(large_data, options):
    assert len(large_data) > 3 * subsampling.TARGET_ROW_COUNT
    fit, values = jb.fit("y ~ x * g + z", large_data, **options), [-4, 0, 4]
    p = fit.plot.probability("x", values=values).lines[0].get_ydata()
    assert_allclose(p, fit.average_predictions({"x": values}).estimate, atol=1e-3, rtol=0)
    ax = fit.plot.effects(across="x", by="g", values=values)
    expected = fit.effects("x", {"x": values}, by="g").query("g == 'b'").estimate
    assert_allclose(get_line_data(ax, "b")[1], expected, rtol=1e-3)


def test_complete_separation_is_plotted_as_a_step(large_data):
    with pytest.warns(jb.SeparationWarning):
        fit = jb.fit("I(x + z > 0) ~ x + z", large_data)
    ax = fit.plot.probability("x", values=[-2, -1, 1, 2])
    assert list(ax.lines[0].get_ydata()) == [0, 0, 1, 1]
    assert "means" in ax.get_title()


def test_subsample_is_accurate_with_an_interaction(large_data):
    y = 2 * large_data.x * large_data.z + np.log(large_data.w) > np.random.default_rng(1).logistic(
        size=len(large_data)
    )
    fit, values = jb.fit("y ~ x * z + np.log(w)", large_data.assign(y=y)), [-4, -1, 0, 1, 4]
    expected = fit.average_predictions({"x": values}, by="g").query("g == 'a'").estimate
    assert_allclose(
        get_line_data(fit.plot.probability("x", "g", values=values), "a")[1], expected, atol=1e-3
    )


def test_labels_state_the_outcome_and_covariate_settings(survey):
    small, wide = jb.fit("y ~ x", survey, event=0), jb.fit("y ~ x + age", survey)
    ax = jb.plot.probability([wide, small], "x")
    assert (get_legend_labels(ax), ax.get_ylabel()) == (
        ["Logit of y = 1", "Logit of y = 0"],
        "Probability",
    )
    assert "averaged" in ax.get_title()
    assert_allclose(sum(markers.get_offsets()[:, 1] for markers in ax.collections[-2:]), 1)
    assert "age = 40" in wide.plot.effects("x", at={"age": 40}).get_title()
    assert small.plot.probability(labels={"y": "death"}).get_ylabel() == "Probability of death = 0"


def test_sparse_dummy_column_can_be_the_x_axis(survey):
    fit = jb.fit_arrays(sparse.csr_array(np.c_[survey.w == 1] * 1.0), survey.y)
    assert_allclose(
        fit.plot.probability().lines[0].get_ydata(), survey.y.groupby(survey.w == 1).mean()
    )


def test_point_count_is_bounded_for_large_data(large_data):
    fit = jb.fit("y ~ x + z", large_data)
    for ax in (fit.plot.probability(), fit.plot.roc(), fit.plot.residuals()):
        point_counts = [len(line.get_xdata()) for line in ax.lines]
        assert sum(point_counts) + sum(len(c.get_offsets()) for c in ax.collections) < 6000
    assert fit.plot.residuals("deviance").collections[0].get_array().sum() == len(large_data)


def test_coefficients_of_several_models_align_by_term(fit, survey):
    small = jb.fit("y ~ np.log(age)", survey)
    ax = jb.plot.coefficients({"full": fit, "small": small}, labels={"group": "G"})
    ticks = [tick.get_text() for tick in ax.get_yticklabels()]
    assert_allclose(get_line_data(ax, "full")[0], fit.coef[1:])
    assert ticks[round(get_line_data(ax, "small")[1][0])] == "log(age)"
    assert "x × G: b" in ticks
    limits = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(limits, fit.tidy()[["conf_low", "conf_high"]][1:])


def test_effect_series_are_labeled_by_setting_and_subgroup(fit):
    arguments = ["x", "age"], {"age": [30, 60]}, "group"
    ax, table = fit.plot.effects(*arguments), fit.effects(*arguments)
    assert_allclose(
        get_line_data(ax, "60, b")[0], table.query("age == 60 and group == 'b'").estimate
    )
    ax = fit.plot.effects("group", across="x", values=[-1, 0, 1])
    expected = fit.effects("group", {"x": [-1, 0, 1]}).query("contrast == 'c - a'")
    assert_allclose(get_line_data(ax, "group: c vs a")[1], expected.estimate)


def test_slopes_can_be_scaled_per_standard_deviation(fit, survey):
    scales = [survey.age.std(ddof=0), 1, 1]
    plotted = fit.plot.effects(["age", "group"], per_sd=True).lines[1].get_xdata()
    assert_allclose(plotted, fit.effects(["age", "group"]).estimate * scales)


def test_roc_curve_matches_scikit_learn(fit, survey):
    false_positive_rate, true_positive_rate, _ = metrics.roc_curve(
        survey.y, fit.predict(), drop_intermediate=False
    )
    assert_allclose(fit.plot.roc().lines[0].get_data(), [false_positive_rate, true_positive_rate])


def test_calibration_uses_wilson_intervals(fit, survey):
    bins = survey.assign(p=fit.predict()).pipe(lambda d: d.groupby(pd.qcut(d.p, 5), observed=True))
    ax = fit.plot.calibration(5)
    assert_allclose(ax.lines[0].get_data(), [bins.p.mean(), bins.y.mean()])
    limits = [stats.binomtest(k, 60).proportion_ci(method="wilson") for k in bins.y.sum()]
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 1], limits)


def test_binned_and_individual_residuals_match_their_definitions(survey):
    fit = jb.fit("y ~ x + C(w)", survey, link="probit")
    p, ax = fit.predict(), fit.plot.residuals(x="w")
    assert_allclose(ax.lines[0].get_ydata(), (survey.y - p).groupby(survey.w).mean())
    errors = (p * (1 - p)).groupby(survey.w).agg(lambda v: v.sum() ** 0.5 / len(v))
    assert_allclose([-bar.get_y() for bar in ax.patches], stats.norm.ppf(0.975) * errors)
    plotted = fit.plot.residuals("pearson").lines[0].get_data()
    assert_allclose(plotted, [p, (survey.y - p) / np.sqrt(p * (1 - p))])


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("logit", stats.logistic), ("probit", stats.norm), ("cloglog", stats.gumbel_l)],
)
def test_link_curves_match_their_distributions(name, distribution):
    z, p = get_line_data(jb.plot.links(), name)
    assert_allclose(p, distribution.cdf(z))
    z, density = get_line_data(jb.plot.links(kind="density", unit_variance=True), name)
    assert_allclose(
        density,
        distribution.pdf(distribution.mean() + distribution.std() * z) * distribution.std(),
        atol=1e-9,
    )


def test_latent_plot_shaded_areas_equal_the_probabilities(survey):
    fit = jb.fit("y ~ x", survey, link="cloglog")
    ax = fit.plot.latent(values=[-1, 0, 1])

    def compute_area(points):
        x, y = points.T
        return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2

    shaded = [compute_area(fill.get_paths()[0].vertices) for fill in ax.collections]
    shares = np.array(shaded) / compute_area(ax.lines[1].get_xydata())
    assert_allclose(shares, fit.predict({"x": [-1, 0, 1]}), atol=0.015)


def test_bootstrap_plot_reports_nonfinite_replicates(survey):
    boot = jb.fit("y ~ x", survey[:14]).bootstrap(300, seed=1)
    nonfinite_count = np.count_nonzero(~np.isfinite(boot.coef[:, 1]))
    ax = boot.plot.distribution(level=0.5)
    assert nonfinite_count
    assert f"{nonfinite_count} not finite" in ax.get_title()
    expected = boot.interval(level=0.5).loc[1, ["estimate", "conf_low", "conf_high"]]
    assert [line.get_xdata()[0] for line in ax.lines] == list(expected)


def test_study_plots_show_measures_against_sample_size():
    fits = {"ML": {}, "Firth": {"firth": True}}
    study = jb.study([[0, 0], [0, 1]], [60, 30], 100, fits=fits, seed=1)
    table = study.summary().query("fit == 'Firth' and truth == 1").sort_values("n")
    for plot, measure in zip(
        ("bias", "rmse", "coverage", "power"),
        ("bias", "rmse", "coverage", "rejection"),
        strict=True,
    ):
        assert_allclose(
            get_line_data(getattr(study.plot, plot)(), "Firth, 1"), [[30, 60], table[measure]]
        )


def test_scan_plot_labels_significant_and_counts_untested_candidates(survey):
    noise = np.random.default_rng(0).normal(size=(len(survey), 30))
    table = jb.scan("y ~ 1", survey, pd.DataFrame(noise).assign(signal=survey.x, constant=1.0))
    ax = jb.plot.scan(table)
    assert [text.get_text() for text in ax.texts] == ["signal"]
    assert ax.get_title() == "1 of 31 beyond Bonferroni's 5% line; 1 not tested"
    x, y = jb.plot.scan(table, "qq").lines[1].get_data()
    assert_allclose([*x, *y], -np.log10([0.5 / 31, table.p_value[30]]))


def test_user_text_is_escaped_for_matplotlib(survey):
    data = survey.rename(columns={"x": r"$\nope$"}).replace({"a": "_a", "b": "$1 to $2 ^"})
    fit = jb.fit("y ~ . - age - w - shift", data)
    ax = fit.plot.probability(r"$\nope$", by="group")
    assert sorted(get_legend_labels(ax)) == [" _a", r"\$1 to \$2 ^", "c"]
    assert ax.get_xlabel() == r"\$\nope\$"
    fit.plot.coefficients()
    fit.plot.effects()


@pytest.mark.parametrize("kind", ["arrays", "lpm", "fraction", "weights", "stukel"])
def test_every_plot_of_every_fit_type_uses_the_given_axes(survey, kind):
    incomplete = survey.assign(x=survey.x.where(survey.index > 5), w=survey.w - 1)
    fit = {
        "arrays": lambda: jb.fit_arrays(survey[["x", "age"]].to_numpy(), survey.y),
        "lpm": lambda: jb.fit_lpm(FORMULA, incomplete),
        "fraction": lambda: jb.fit("I(w / 3) ~ x", survey),
        "weights": lambda: jb.fit(FORMULA, incomplete, sampling_weights="w", offset="shift"),
        "stukel": lambda: jb.fit(
            "killed ~ log_dose", jb.datasets.beetles(), trials="exposed", link="stukel"
        ),
    }[kind]()
    names = {"probability", "effects", "coefficients", "roc", "calibration", "residuals", "latent"}
    names -= {{"lpm": "latent", "fraction": "roc"}.get(kind)}
    _, axes = plt.subplots(1, len(names))
    for name, ax in zip(sorted(names), axes, strict=True):
        assert getattr(fit.plot, name)(ax=ax) is ax
        assert any(np.isfinite(line.get_xydata()).all() for line in ax.lines)
    assert len(plt.get_fignums()) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.plot.probability("agee"), "Did you mean 'age'"),
        (lambda fit: fit.plot.probability("x", by="age"), "choose some values"),
        (lambda fit: fit.plot.probability("x", at={"x": 1}), "values="),
        (lambda fit: fit.plot.coefficients("z"), "no term 'z'"),
        (lambda fit: fit.plot.latent("group"), "continuous"),
        (lambda fit: fit.plot.roc(ax=[1]), "one matplotlib Axes"),
        (lambda fit: jb.plot.links("cauchit", unit_variance=True), "no finite variance"),
        (lambda fit: jb.plot.scan(fit.tidy()), "jb.scan"),
    ],
)
def test_invalid_arguments_raise_and_create_no_figure(fit, call, message):
    with pytest.raises(jb.InputError, match=message):
        call(fit)
    assert not plt.get_fignums()


def test_missing_extra_reports_its_install_command():
    script = """
import sys
sys.modules.update(matplotlib=None, sklearn=None)
import jaxbin as jb
for call in (lambda: jb.plot.links("logit"), lambda: jb.sklearn):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pip install '.[plot]'" in output
    assert "pip install '.[sklearn]'" in output
