"""Streamed data give the same results as the same data in memory."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import jaxbin as jb
from jaxbin.data.streaming import frame_source
from tests.support.assertions import assert_same_fit, assert_same_table
from tests.support.generators import make_dataset

pytestmark = pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
FORMULA = "y ~ x + z * flag + region"


@pytest.fixture(autouse=True)
def small_blocks(configure):
    configure(
        max_in_memory_elements=0,
        stream_block_elements=8000,
        stream_pilot_elements=0,
        min_stream_pilot_rows=400,
    )


@pytest.fixture
def save_dataset(tmp_path):
    def write_parts(data):
        """Write `data` as files of uneven size, including an empty and a single-row file."""
        table = pa.Table.from_pandas(data, preserve_index=False)
        boundaries = 0, 1100, 1100, 2500, len(data) - 40, len(data) - 1, len(data)
        for i in range(len(boundaries) - 1):
            pq.write_table(table[boundaries[i] : boundaries[i + 1]], tmp_path / f"part-{i}.parquet")
        return ds.dataset(tmp_path)

    return write_parts


@pytest.fixture
def fit_both(save_dataset):
    def fit_and_compare(formula, data, **options):
        streamed = jb.fit(formula, save_dataset(data), **options)
        in_memory = jb.fit(formula, data, **options)
        assert streamed._model.design.stream is not None
        assert_same_fit(streamed, in_memory)
        return streamed, in_memory

    return fit_and_compare


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("y", {}),
        ("y", {"link": "probit", "offset": "shift", "freq_weights": "w", "information": "opg"}),
        ("y", {"sampling_weights": "sw", "ridge": 20}),
        ("y", {"cluster": "firm", "vcov": "HC1"}),
        ("y", {"cluster": ["region", "firm"]}),
        ("y", {"vcov": "HC3", "firth": True}),
        ("y", {"link": "stukel"}),
        ("y", {"solver": "lbfgs"}),
        ("y", {"devices": 3, "offset": np.linspace(-1, 1, 3001)}),
        ("k", {"trials": "m", "dispersion": "pearson"}),
        ("k", {"failures": "m", "sampling_weights": "sw"}),
        ("share", {}),
    ],
)
def test_streamed_fit_matches_in_memory_for_each_option(fit_both, outcome, options):
    data = make_dataset()
    data.loc[::17, "x"] = np.nan
    streamed, in_memory = fit_both(FORMULA.replace("y", outcome, 1), data, **options)
    pd.testing.assert_series_equal(streamed.goodness(), in_memory.goodness(), rtol=1e-7)
    assert_same_table(streamed.effects(), in_memory.effects())
    assert streamed.null_loglik == pytest.approx(in_memory.null_loglik, rel=1e-10)
    assert "177 rows dropped" in streamed.summary()


def test_streamed_postestimation_matches_in_memory(fit_both):
    streamed, in_memory = fit_both(FORMULA, make_dataset())
    table_functions = [
        lambda fit: fit.effects(by=["region", "year"], at={"z": [1, 5]}),
        lambda fit: fit.effects(at="mean"),
        lambda fit: fit.average_predictions(by=np.arange(3001) % 3),
        lambda fit: fit.change("x", 2, by="flag"),
        lambda fit: fit.predictions(),
        lambda fit: fit.predictions(make_dataset(5, seed=1)),
        lambda fit: fit.with_vcov(cluster="firm").tidy(),
        lambda fit: fit.tidy(interval="profile", terms="x"),
        lambda fit: fit.term_tests(),
        lambda fit: fit.term_tests("score"),
        lambda fit: fit.hosmer_lemeshow().table,
        lambda fit: fit.classification().table,
        lambda fit: fit.influence(),
        lambda fit: fit.with_vcov(cluster="firm").effects(at="mean", by="year"),
        lambda fit: fit.residuals().to_frame(),
        lambda fit: fit.dose(variable="x"),
        lambda fit: fit.standardized(),
        lambda fit: fit.bootstrap(20, seed=1).interval(),
        lambda fit: pd.DataFrame(fit.simulate(seed=1)),
        lambda fit: pd.DataFrame(
            [fit.link_test().statistic, fit.with_vcov(cluster="firm").roc().auc_se]
        ),
        lambda fit: pd.DataFrame([jb.lr_test(jb.fit("y ~ x", make_dataset()), fit).statistic]),
        lambda fit: pickle.loads(pickle.dumps(fit)).effects(),
    ]
    for compute_table in table_functions:
        assert_same_table(compute_table(streamed), compute_table(in_memory))


@pytest.mark.parametrize("weights", [None, "w", "sw"])
@pytest.mark.parametrize(
    "terms",
    [
        "scale(x) + poly(year, 3) + center(log(z)):flag + standardize(shift, center=False)",
        "bs(z, df=6) + bs(year, df=4, degree=2) + bs(scale(x), knots=[0]) + scale(sw, center=2.0)",
        "cr(z, df=4, constraints='center') + bs(x, df=4, lower_bound=-1, extrapolation='clip')",
    ],
)
def test_stateful_transforms_use_every_row(save_dataset, terms, weights, configure):
    configure(max_repeated_rows=20_000)
    data, formula = make_dataset().sort_values("z"), f"y ~ {terms}"
    streamed, in_memory = (
        jb.fit(formula, d, freq_weights=weights) for d in (save_dataset(data), data)
    )
    np.testing.assert_allclose((streamed.coef - in_memory.coef) / in_memory.se, 0, atol=1e-6)


def test_values_that_appear_only_in_the_last_file_are_detected(fit_both):
    data = make_dataset().assign(
        y=lambda d: d.y.map({0: "control", 1: "case"}), rare=0.0, near=lambda d: d.x
    )
    data = data.sort_values("y", ignore_index=True).astype({"flag": "boolean"})
    changed_rows = [3000, 5]
    data.loc[changed_rows, ["region", "year", "rare"]] = "east", 1990, 2.5
    data.loc[[2999, 6, 7], "near"] += [1, 2, -1]
    data.loc[2990, "flag"] = None
    streamed, in_memory = fit_both("y ~ x + near + C(flag) + C(year // 10) + z", data, event="case")
    assert streamed.status == "converged"
    streamed, in_memory = fit_both("y ~ region + rare + x", data, event="case")
    assert streamed.terms[1] == "region[T.north]"
    assert_same_table(streamed.effects(), in_memory.effects())


def test_one_fractional_row_makes_the_outcome_fractional(fit_both):
    data = make_dataset().astype({"y": float})
    data.loc[3000, "y"] = 0.5
    assert "a fraction" in fit_both(FORMULA, data)[0].summary()


def test_factor_with_many_levels_is_streamed_as_sparse(fit_both, configure):
    configure(max_copied_design_elements=0)
    data = make_dataset()
    data.loc[data.firm == 3, "y"] = 0
    streamed, in_memory = fit_both("y ~ x + C(firm)", data, cluster="year")
    assert streamed._model.design.x.is_sparse
    assert_same_table(streamed.effects(), in_memory.effects())


@pytest.mark.parametrize(
    ("formula", "outcome", "status"),
    [
        (FORMULA, lambda d: d.y * (d.region != "north"), "separated"),
        (
            FORMULA,
            lambda d: (d.y * (d.region != "north")).mask(
                d.index == d.region.eq("north").idxmax(), 1
            ),
            "converged",
        ),
        ("y ~ x + z", lambda d: d.x + 0.1 * d.z > 1, "separated"),
        ("y ~ x", lambda d: (d.x > 0) ^ (d.x.abs() < 0.01), "converged"),
        ("y ~ x + z + I(x - z)", lambda d: d.y, "converged"),
        ("y ~ year + I(year**2) + I(year**3)", lambda d: d.y, "converged"),
    ],
)
def test_separated_and_ill_conditioned_data_match_in_memory(fit_both, formula, outcome, status):
    streamed, in_memory = fit_both(formula, make_dataset().assign(y=outcome))
    assert streamed.status == status
    assert (
        streamed.summary().partition("Separation")[2]
        == in_memory.summary().partition("Separation")[2]
    )


def test_regular_fit_takes_few_passes(save_dataset, monkeypatch):
    read_calls, read = [], frame_source.read_blocks
    monkeypatch.setattr(frame_source, "read_blocks", lambda *a: read_calls.append(1) or read(*a))
    jb.fit(FORMULA, save_dataset(make_dataset())).summary()
    assert 2 <= len(read_calls) <= 6  # The pilot sample has only 400 rows.


def test_filtered_and_partitioned_datasets_match_in_memory(tmp_path):
    data = make_dataset()
    data.to_parquet(tmp_path, partition_cols=["region", "flag"])
    partitioning = ds.HivePartitioning.discover(infer_dictionary=True)
    dataset = ds.dataset(tmp_path, partitioning=partitioning).filter(ds.field("x") > -1)
    fit = jb.fit(FORMULA, dataset)
    assert_same_fit(fit, jb.fit(FORMULA, dataset.to_table()))
    assert fit.loglik == pytest.approx(jb.fit(FORMULA, data[data.x > -1]).loglik, rel=1e-12)


def test_fit_by_and_predict_accept_a_dataset(save_dataset):
    data = make_dataset()
    dataset = save_dataset(data)
    assert_same_table(
        jb.fit_by("y ~ x", dataset, "region").tidy(), jb.fit_by("y ~ x", data, "region").tidy()
    )
    fit = jb.fit(FORMULA, data)
    np.testing.assert_allclose(fit.predict(dataset), fit.predict())


@pytest.mark.parametrize("max_elements", [0, 10**9])
@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:-20], lambda b: b[:4] + b"\xff" * 3000 + b[3004:]]
)
def test_corrupt_file_is_named_in_the_error(
    save_dataset, tmp_path, corrupt, max_elements, configure
):
    configure(max_in_memory_elements=max_elements)
    dataset, path = save_dataset(make_dataset()), tmp_path / "part-2.parquet"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(jb.InputError, match=r"part-2\.parquet"):
        jb.fit(FORMULA, dataset)


def test_modified_files_are_detected(save_dataset):
    data = make_dataset()
    fit = jb.fit(FORMULA, save_dataset(data))
    save_dataset(data.assign(x=data.x[::-1].to_numpy()))
    with pytest.raises(jb.InputError, match="have changed"):
        fit.effects()


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        ("y ~ I(x - x.mean())", {}, {}, "depends on other rows"),
        ("I(z > z.median()) ~ x", {}, {}, "depends on other rows"),
        ("y ~ I(z.groupby(firm).transform('mean'))", {}, {}, "depends on other rows"),
        ("y ~ I(firm.map(firm.value_counts()))", {}, {}, "depends on other rows"),
        ("y ~ X", {}, {}, "Did you mean 'x'"),
        ("y ~ x", {"x": np.inf}, {}, "'x' holds inf"),
        ("y ~ log(z)", {"z": -1}, {}, "'log.z.' holds nan"),
        ("y ~ x", {"y": 2}, {}, "more than two values"),
        ("y ~ x", {"w": -1}, {"freq_weights": "w"}, "Weights must be"),
        ("y ~ x", {}, {"offset": np.zeros(5)}, "3,001 rows"),
        ("y ~ x", {}, {"cluster": np.zeros(3001)}, "one cluster"),
    ],
)
def test_invalid_input_raises(save_dataset, formula, changes, options, message):
    data = make_dataset()
    for name, value in changes.items():
        data.loc[2222, name] = value
    with pytest.raises(jb.InputError, match=message):
        jb.fit(formula, save_dataset(data), **options)


def save_memory_map(values, path):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("order", "CF")
def test_memory_mapped_arrays_match_in_memory(tmp_path, order):
    data = make_dataset().assign(one=2.0, nearly=lambda d: 1.0 * (d.index % 1500 > 1))
    X = np.asarray(data[["x", "nearly", "one", "flag"]], np.float32, order=order)
    y = save_memory_map(data.y, tmp_path / "y.npy")
    options = {
        "cluster": data.firm.to_numpy(),
        "offset": data["shift"],
        "sampling_weights": data.sw,
    }
    streamed = jb.fit_arrays(save_memory_map(X, tmp_path / "X.npy"), y, **options)
    in_memory = jb.fit_arrays(X, y, **options)
    assert streamed._model.design.stream is not None
    assert_same_fit(streamed, in_memory)
    assert_same_table(streamed.effects(), in_memory.effects())
    np.testing.assert_allclose(streamed.predict(), in_memory.predict(), atol=1e-7)
    X[2000, 0] = np.nan
    with pytest.raises(jb.InputError, match="'x0' holds nan at position 2000"):
        jb.fit_arrays(save_memory_map(X, tmp_path / "bad.npy"), y)


@pytest.mark.parametrize("weights", ["freq_weights", "sampling_weights"])
def test_blocks_with_zero_total_weight_are_handled(tmp_path, weights):
    data = make_dataset()
    X, options = data[["x", "z"]].to_numpy(), {weights: data.m * (data.index > 1600)}
    streamed, in_memory = (
        jb.fit_arrays(x, data.y, **options) for x in (save_memory_map(X, tmp_path / "X.npy"), X)
    )
    assert_same_fit(streamed, in_memory)
    assert_same_table(streamed.effects(by=data.region), in_memory.effects(by=data.region))


def test_copy_on_write_edits_to_a_memory_map_are_preserved(tmp_path):
    data = make_dataset()
    np.save(tmp_path / "X.npy", np.zeros((len(data), 2)))
    X = np.load(tmp_path / "X.npy", mmap_mode="c")
    X[:] = data[["x", "z"]]
    assert_same_fit(jb.fit_arrays(X, data.y), jb.fit_arrays(data[["x", "z"]].to_numpy(), data.y))
    np.testing.assert_array_equal(X, data[["x", "z"]])


def test_progress_bar_labels_each_pass(save_dataset, capsys):
    jb.fit("y ~ x", save_dataset(make_dataset()), progress=True)
    assert {"Surveying", "Fitting"} <= {
        s.split(":")[0] for s in capsys.readouterr().err.split("\r")
    }
