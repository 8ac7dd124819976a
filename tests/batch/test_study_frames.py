"""Studies with `generate_data`, `grid`, formulas and `measures`."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxbin as jb
from jaxbin.batch.study import formula_fits
from tests.support.assertions import assert_same_table, call_without_warnings
from tests.support.conversions import CONVERTERS


def draw_columns(rng, n=80, effect=0.5):
    """Replicates differ in length, and have missing values."""
    n += rng.integers(0, 40)
    x, z, group = rng.normal(size=n), rng.gamma(3, size=n), rng.choice(["a", "b", "c"], n)
    p = expit(effect * x + (group == "b") - 0.3)
    columns = {"y": rng.binomial(1, p), "x": x, "z": np.where(rng.random(n) < 0.05, np.nan, z)}
    columns |= {"group": group, "site": rng.integers(0, 12, n), "w": rng.integers(0, 4, n)}
    return columns | {"k": rng.binomial(5, p), "text": np.where(columns["y"], "case", "control")}


def draw_frame(rng, n=80, effect=0.5):
    return pd.DataFrame(draw_columns(rng, n, effect))


def create_rng(seed, replicate):
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replicate,)))


def run_study(generate_data=draw_columns, formula="y ~ x", **options):
    defaults = {"reps": 40, "seed": 1, "fits": {"ML": {"formula": formula}}}
    return jb.study(generate_data=generate_data, **defaults | options)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(formula_fits, "_MAX_CHUNK_REPLICATES", 16)


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "y ~ x * group + log(z)"},
        {"formula": "y ~ scale(z) + poly(x, 2) + I(x - x.mean() > 0)", "link": "probit"},
        {"formula": "y ~ ns(z, 2) + cut(x, 2, labels=c('low', 'high'))", "freq_weights": "w"},
        {"formula": "text ~ x + lag(x)", "event": "case", "cluster": "site"},
        {"formula": "k ~ x + offset(z / 9)", "trials": 5, "dispersion": "pearson"},
        {"formula": "I(z > median(z)) ~ x", "sampling_weights": "w"},
        {"formula": "y ~ x + group", "firth": True},
    ],
)
def test_each_replicate_equals_a_single_fit_of_its_own_data(options):
    study = run_study(fits={"tested": options, "other": {"formula": "y ~ x"}})
    replicates = study.replicates.query("fit == 'tested'").groupby("replicate")
    for replicate in (0, 17, 33, 39):
        data = draw_frame(create_rng(1, replicate))
        assert_same_table(study.data(replicate), data)
        expected = call_without_warnings(jb.fit, data=data, **options).tidy()
        actual = replicates.get_group(replicate)
        assert actual.term.tolist() == expected.term.tolist()
        assert_allclose(
            actual[["estimate", "std_error"]], expected.iloc[:, 1:3], rtol=1e-5, atol=1e-6
        )


@pytest.mark.parametrize("kind", CONVERTERS)
def test_every_kind_of_frame_gives_the_same_study(kind):
    def generate_data(rng):
        frame = CONVERTERS[kind](draw_frame(rng))
        return frame.collect() if hasattr(type(frame), "collect") else frame

    formula = "y ~ z + group"
    assert_same_table(
        run_study(generate_data, formula).summary(), run_study(formula=formula).summary()
    )


def test_a_generator_may_modify_and_return_the_same_frame():
    frame = pd.DataFrame({"x": np.linspace(-1, 1, 50), "y": 0})
    frame.attrs["design"] = frame.x.to_numpy()

    def reuse_frame(rng):
        frame.loc[:, "y"] = rng.binomial(1, expit(frame.x))
        return frame

    expected = run_study(lambda rng: {"x": frame.x.values, "y": rng.binomial(1, expit(frame.x))})
    assert_same_table(run_study(reuse_frame, fits=None).summary(), expected.summary())


def test_grid_points_share_seeds_and_become_columns():
    fits = {"crude": {"formula": "y ~ x"}, "adjusted": {"formula": "y ~ x + group"}}
    grid = {"effect": {"none": 0, "large": 1.0}}
    study = run_study(
        n=[50, 90], grid=grid, fits=fits, truth=lambda effect: {"x": effect, "group[T.b]": 1}
    )
    table = study.summary()
    assert table.columns[:5].tolist() == ["n", "effect", "fit", "term", "truth"]
    assert table.query("term == 'x'").truth.tolist() == [0, 0, 1, 1] * 2
    assert_same_table(study.data(3, n=90, effect="large"), draw_frame(create_rng(1, 3), 90, 1))
    listed = run_study(grid=pd.DataFrame({"n": [90, 50], "effect": [1, 0]}), fits=fits).summary()
    assert_allclose(listed["mean"][:6], table["mean"][-6:])
    restored = pickle.loads(pickle.dumps(study))
    assert_same_table(restored.summary(common=True), study.summary(common=True))
    assert "large" in restored._repr_html_()
    with pytest.raises(jb.InputError, match="by n= and effect="):
        study.data(0, n=50)


def test_plots_use_any_factor():
    study = run_study(grid={"effect": [1.0, 0.0, 0.5], "n": [50, 90]})
    table = study.summary().query("term == 'x'")
    ax = study.plot.power("x", x="effect")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["50", "90"]
    expected = table.query("n == 90").sort_values("effect")[["effect", "rejection"]]
    assert_allclose(ax.lines[1].get_xydata(), expected)
    labelled = run_study(grid={"effect": {"$weak$": 0, "strong": 1}}).plot.mean("x")
    assert [tick.get_text() for tick in labelled.get_xticklabels()] == [r"\$weak\$", "strong"]
    with pytest.raises(jb.InputError, match="no design factor 'size'"):
        study.plot.power("x", x="size")
    plt.close("all")


def test_measures_equal_those_of_single_fits():
    test = draw_frame(create_rng(9, 0))
    measures = {
        "events": lambda fit, data: data.y.sum(),
        "auc": lambda fit, data: (fit.roc().auc, fit.roc().auc_se),
        "ame": lambda fit, data: fit.effects("z"),
        "test": lambda fit, data: fit.validate(test).estimate[["brier", "log_loss"]],
        "error": lambda fit, data, effect: fit.se["x"] + effect,
    }
    options = {"formula": "y ~ x + scale(z)", "cluster": "site"}
    study = run_study(
        fits={"ML": options}, grid={"effect": [1]}, measures=measures, reps=6, truth={"auc": 0.7}
    )
    for replicate, rows in study.replicates.groupby("replicate"):
        data = study.data(replicate)
        fit = jb.fit(data=data, **options)
        effect, validation = fit.effects("z").iloc[0], fit.validate(test).estimate
        expected = (
            data.y.sum(),
            fit.roc().auc,
            effect.estimate,
            validation.brier,
            validation.log_loss,
        )
        assert_allclose(rows.estimate[3:], [*expected, fit.se["x"] + 1], rtol=1e-5)
        assert_allclose(rows.std_error[4:6], [fit.roc().auc_se, effect.std_error], rtol=1e-5)
    table = study.summary().set_index("term")
    assert table.index[3:].tolist() == [
        "events",
        "auc",
        "ame",
        "test[brier]",
        "test[log_loss]",
        "error",
    ]
    assert table.coverage.notna().tolist() == [False] * 4 + [True] + [False] * 4
    assert np.isnan(table.rejection["events"])


def test_a_measure_has_the_intervals_and_tests_of_its_table():
    measures = {
        "odds": lambda fit, data: fit.tidy(exponentiate=True, terms="x"),
        "profile": lambda fit, data: fit.tidy(interval="profile", terms="x"),
        "lr": lambda fit, data: fit.joint_test("x"),
        "valid": lambda fit, data: fit.validate(data).loc["auc"],
    }
    fits = {"wald": "y ~ x", "profile": {"formula": "y ~ x", "interval": "profile", "measures": {}}}
    truth = {"x": 0.9, "odds": np.exp(0.9), "profile": 0.9}
    table = (
        run_study(fits=fits, measures=measures, truth=truth).summary().set_index(["fit", "term"])
    )
    coverage, rejection = table.coverage, table.rejection
    assert 0 < coverage["wald", "odds"] == coverage["wald", "x"] < 1
    assert 0 < rejection["wald", "odds"] == rejection["wald", "x"] < 1
    assert coverage["wald", "profile"] == coverage["profile", "x"]
    assert rejection["wald", "lr"] == rejection["profile", "x"]
    assert np.isnan(rejection["wald", "valid"])


def test_a_measure_may_modify_its_data():
    def predict_shifted(fit, data):
        data["x"] += 1
        return fit.predict(data).mean()

    measures, formula = {"a": predict_shifted, "b": predict_shifted}, "y ~ scale(x)"
    study = jb.study(generate_data=draw_frame, formula=formula, measures=measures, reps=3, seed=1)
    data = study.data(0)
    expected = predict_shifted(jb.fit(formula, data), data)
    assert_allclose(study.replicates.estimate[2:4], expected, rtol=1e-6)


def test_categories_keep_their_order_when_a_replicate_lacks_one():
    def generate_data(rng):
        data = draw_frame(rng)
        groups = pd.Categorical(data.group.replace("a", rng.choice(["a", "b"])), ["c", "a", "b"])
        return data.assign(group=groups.remove_unused_categories())

    terms = run_study(generate_data, "y ~ group").summary().term
    assert terms.tolist() == ["Intercept", "group[T.a]", "group[T.b]"]


def test_separated_and_empty_replicates_do_not_stop_a_study():
    def generate_data(rng):
        x = rng.normal(size=rng.choice([0, 6, 30], p=[0.1, 0.5, 0.4]))
        return {"x": x, "y": rng.random(x.size) < expit(2 * x)}

    fits = {"ML": {"formula": "y ~ x", "interval": "profile"}}
    study = run_study(generate_data, fits=fits, measures={"rows": lambda fit, data: fit.nobs})
    rows = study.replicates.query("term == 'rows'")
    sizes = np.array([len(study.data(replicate)) for replicate in range(40)])
    assert set(rows.status) == {"converged", "separated", "invalid"}
    assert_allclose(rows.estimate, np.where(sizes, sizes, np.nan))


def test_an_absent_level_is_not_estimable_and_keeps_the_other_terms():
    def generate_data(rng):
        data = draw_frame(rng)
        data = data[data.group != rng.choice(["a", "b", "none"])]
        return data.assign(group=pd.Categorical(data.group.map({"a": 1, "b": 2, "c": 3})))

    study = run_study(generate_data, "y ~ x + group")
    estimates = study.replicates.estimate.to_numpy().reshape(40, 4)
    for replicate, coef in enumerate(estimates):
        absent = {1, 2} - set((data := study.data(replicate)).group)
        assert np.isnan(coef).tolist() == [1 in absent, False, bool(absent), 1 in absent]
        assert_allclose(coef[1], jb.fit("y ~ x + group", data).coef["x"], atol=1e-6)


def test_jax_generators_take_a_grid_and_formulas():
    def draw_covariates(key, n, scale):
        return scale * jax.random.normal(key, (n, 2))

    fits = {"arrays": {}, "formula": {"formula": "y ~ x1 + x0"}, "crude": {"formula": "y ~ x0"}}
    grid = {"n": [60], "scale": [1.0, 2.0]}
    study = jb.study([0, 0.5, 1], grid=grid, covariates=draw_covariates, fits=fits, reps=20, seed=1)
    assert_allclose(study.data(2, scale=2).x0, 2 * study.data(2, scale=1).x0)
    table = study.summary().set_index(["fit", "scale", "term"]).sort_index()
    assert_same_table(table.loc["formula"], table.loc["arrays"])
    crude = [jb.fit("y ~ x0", study.data(r, scale=2)).coef["x0"] for r in range(20)]
    assert_allclose(table["mean"]["crude", 2, "x0"], np.mean(crude), rtol=1e-6)
    assert table.truth["crude"].isna().all()


def build_failing_generator(failing_replicate, corrupt_data):
    def generate_data(rng, n):
        is_failing = (n, *rng.bit_generator.seed_seq.spawn_key) == (90, failing_replicate)
        return corrupt_data(draw_frame(rng, n)) if is_failing else draw_frame(rng, n)

    return generate_data


@pytest.mark.parametrize(
    ("replicate", "corrupt_data", "message"),
    [
        (5, lambda data: 1 / 0, "generate_data failed.*ZeroDivisionError"),
        (37, lambda data: None, "returned a NoneType"),
        (21, lambda data: data.assign(y=data.k), "more than two values"),
        (35, lambda data: data.drop(columns="x"), "no column 'x'"),
        (36, lambda data: data.replace({"c": "d"}), "holds 'd'.*levels="),
    ],
)
def test_a_failing_replicate_is_named_and_the_finished_part_is_kept(
    replicate, corrupt_data, message, tmp_path
):
    options = {"formula": "y ~ x + group", "n": [50, 90]}
    with pytest.raises(jb.StudyError, match=message) as caught:
        run_study(build_failing_generator(replicate, corrupt_data), checkpoint=tmp_path, **options)
    assert f"replicate {replicate} at the grid point n=90" in str(caught.value)
    assert (caught.value.replicate, caught.value.grid_point) == (replicate, {"n": 90})
    assert caught.value.partial is jb.Interrupted.latest
    expected = run_study(draw_frame, **options).replicates
    assert_same_table(caught.value.partial.replicates, expected[: 4 * (40 + replicate)])
    assert len(pd.read_parquet(tmp_path)) == 40 + replicate
    assert_same_table(run_study(draw_frame, checkpoint=tmp_path, **options).replicates, expected)


def test_listing_the_levels_admits_one_that_the_first_replicates_lack():
    generate_data = build_failing_generator(36, lambda data: data.replace({"c": "d"}))
    study = run_study(generate_data, "y ~ C(group, levels=['a', 'b', 'c', 'd'])", n=90)
    assert study.summary().used.tolist() == [40, 40, 39, 1]


def test_a_failing_measure_is_named():
    first_x = draw_columns(create_rng(1, 9))["x"][0]
    with pytest.raises(
        jb.StudyError, match=r"A measure failed in replicate 9\. ZeroDivision"
    ) as caught:
        run_study(measures={"inverse": lambda fit, data: 1 / float(data.x[0] - first_x)})
    assert caught.value.partial.replicates.replicate.max() == 8


def test_a_checkpoint_is_resumed_and_rejects_another_study(tmp_path):
    calls = []

    def generate_data(rng, effect):
        calls.append(effect)
        return draw_columns(rng, 60, effect + shift)

    options, shift = {"grid": {"effect": [1]}, "reps": 200, "checkpoint": tmp_path}, 0
    expected = run_study(generate_data, **options | {"seed": None}).replicates
    assert len(calls) == 201  # Replicate 0 is generated twice, to detect other randomness.
    max(tmp_path.iterdir()).unlink()
    assert_same_table(run_study(generate_data, **options | {"seed": None}).replicates, expected)
    assert len(calls) < 201 + 60
    options["seed"] = None
    for change, message in [
        ({"formula": "y ~ I(x)"}, "formula"),
        ({"grid": {"effect": 2}}, "grid point"),
    ]:
        with pytest.raises(jb.InputError, match=f"another study: its {message}"):
            run_study(generate_data, **options | change)
    shift = 0.5
    with pytest.raises(jb.InputError, match="other results"):
        run_study(generate_data, **options)


def test_an_interrupted_study_keeps_its_finished_chunks():
    def interrupt(data):
        raise KeyboardInterrupt

    with pytest.raises(jb.Interrupted) as caught:
        run_study(build_failing_generator(35, interrupt), n=90)
    # The 40 replicates are in chunks of 14.
    assert_same_table(caught.value.partial.replicates, run_study(n=90, reps=28).replicates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"generate_data": lambda rng: draw_frame(np.random.default_rng())},
            "source of randomness",
        ),
        ({"generate_data": None}, "Pass coef or generate_data"),
        ({"coef": [0, 1]}, "omit coef"),
        ({"grid": {"size": [10]}}, "unexpected keyword argument 'size'"),
        ({"grid": {"n": []}}, "is empty"),
        ({"grid": {"n": [50, 50]}}, "repeats n=50"),
        ({"grid": {"bias": [0]}}, "named 'bias'"),
        ({"grid": [50, 100]}, "grid must map"),
        ({"grid": {"n": range(1000), "effect": range(1000)}}, "limit is 100,000"),
        ({"grid": {"n": [50]}, "n": 60}, "both an argument"),
        ({"formula": "y ~ age"}, "no column 'age'"),
        ({"formula": "y ~ cut(x, 3)"}, "labels="),
        ({"fits": {"ML": {"cluster": np.arange(90)}}}, "name a column"),
        ({"fits": {"ML": {"formla": "y ~ x"}}}, "Did you mean formula"),
        ({"truth": {"age": 1}}, "truth names 'age'"),
        ({"truth": lambda coef: coef}, "truth cannot be called"),
        ({"measures": {"m": lambda fit, data: fit.tidy().assign(term="a")}}, "equal labels"),
        ({"measures": [len]}, "must map labels"),
        ({"measures": {"x": lambda fit, data: 1}}, "name of a term"),
        ({"measures": {"coef": lambda fit, data: fit}}, "returned a Fit"),
    ],
)
def test_invalid_designs_get_an_error_with_the_cause(options, message):
    with pytest.raises(jb.InputError, match=message):
        run_study(**options)
