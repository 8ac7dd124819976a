"""Scans control the type I error when a candidate has few carriers and events are rare."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, ndtri

import jaxbin as jb
from tests.support import REFERENCE_DIRECTORY
from tests.support.conversions import CONVERTERS

ROW_COUNT = 5000


def make_null_scan(candidate_count):
    """Return data with about 1% events, and candidates with 5 to 50 carriers and no effect."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "family": np.arange(ROW_COUNT) // 2})
    frame["y"] = (rng.random(ROW_COUNT) < expit(-4.7 + 0.4 * frame.x)).astype(int)
    frame["weight"] = rng.lognormal(0, 0.7, ROW_COUNT)
    candidates = np.zeros((candidate_count, ROW_COUNT), np.int8)
    for candidate in candidates:
        candidate[rng.choice(ROW_COUNT, rng.integers(5, 51), replace=False)] = 1
    return frame, candidates.T


@pytest.mark.parametrize(
    ("options", "candidate_count", "tail_ratio"),
    [
        ({}, 3000, 3),
        ({"test": "score"}, 12_000, 3),
        ({"cluster": "family"}, 1500, 4),
        ({"sampling_weights": "weight"}, 1500, 4),
    ],
    ids=["default", "score", "clusters", "weights"],
)
def test_null_scan_controls_the_type_i_error(options, candidate_count, tail_ratio):
    p_values = jb.scan("y ~ x", *make_null_scan(candidate_count), **options).p_value
    assert p_values.notna().all()
    assert 0.2 * 0.05 < (p_values < 0.05).mean() <= 1.5 * 0.05
    assert (p_values < 0.001).mean() <= tail_ratio * 0.001


@pytest.mark.parametrize(
    "options", [{}, {"test": "score"}, {"cluster": "family"}, {"sampling_weights": "weight"}]
)
def test_rare_candidate_with_a_real_effect_is_detected(options):
    frame, candidates = make_null_scan(3)
    candidates[frame.index[frame.y == 1][:10], 0] = 1
    assert jb.scan("y ~ x", frame, candidates, **options).p_value[0] < 1e-5


def test_score_test_matches_spatest():
    expected = pd.read_csv(REFERENCE_DIRECTORY / "saddlepoint.csv")
    index = np.arange(1, 4001)
    x = ndtri(index * (5**0.5 - 1) / 2 % 1)
    y = index * 2**0.5 % 1 < expit(-4 + x / 2)
    candidates = np.where(
        y[:, None],
        y.cumsum()[:, None] <= expected.events.to_numpy(),
        (~y).cumsum()[:, None] <= expected.others.to_numpy(),
    )
    table = jb.scan("y ~ x", pd.DataFrame({"x": x, "y": y}), candidates, test="score")
    assert_allclose(stats.chi2.sf(table.statistic, 1), expected.normal_p_value, rtol=1e-3)
    assert_allclose(table.p_value.drop(2), expected.p_value.drop(2), rtol=2e-4)
    # SPAtest's 0.038 for 3 events in 50 carriers would be a false rejection at 0.05.
    null_probabilities = jb.fit_arrays(x[:, None], y).predict().to_numpy()[candidates[:, 2]]
    assert_allclose(table.p_value[2], stats.poisson_binom(null_probabilities).sf(2), rtol=0.1)
    assert table.carrier_events.tolist() == expected.events.tolist()
    assert table.carriers.tolist() == (expected.events + expected.others).tolist()


@pytest.mark.parametrize("library", CONVERTERS)
def test_carriers_count_weights_and_omit_missing_values(library):
    frame, candidates = make_null_scan(1)
    frame = frame.assign(frequency=frame.index % 3, dosage=candidates[:, 0] * 2.0)
    frame.loc[frame.y == 1, "dosage"] = 1
    frame.loc[::7, "dosage"] = np.nan
    table = jb.scan(
        "y ~ x", CONVERTERS[library](frame), ["dosage"], "score", freq_weights="frequency"
    )
    carriers = frame[frame.dosage > 0]
    assert table.carriers[0] == carriers.frequency.sum()
    assert table.carrier_events[0] == carriers.frequency @ carriers.y


def test_default_test_is_the_likelihood_ratio():
    frame, candidates = make_null_scan(20)
    pd.testing.assert_frame_equal(
        jb.scan("y ~ x", frame, candidates), jb.scan("y ~ x", frame, candidates, test="lr")
    )


def test_q_values_count_separated_candidates():
    frame, candidates = make_null_scan(200)
    candidates[frame.index[frame.y == 1][:5], 0] = 1
    table = jb.scan("y ~ x", frame, candidates, test="wald", firth=False)
    is_tested = table.p_value.notna()
    assert 0 < is_tested.sum() < 100
    expected = stats.false_discovery_control(table.p_value.fillna(1))
    assert_allclose(table.q_value[is_tested], expected[is_tested])
    axes = jb.plot.scan(table, ax=Figure().subplots())
    assert any(np.allclose(line.get_ydata(), -np.log10(0.05 / 200)) for line in axes.lines)


@pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
@pytest.mark.parametrize("options", [{"dispersion": "pearson"}, {"vcov": "HC1"}])
def test_standard_errors_match_the_single_fit_with_a_separated_null_model(dataset, options):
    frame = dataset.assign(y=dataset.y * (dataset.region != "west"))
    table = jb.scan("y ~ x + region", frame, ["age"], test="wald", **options)
    expected = jb.fit("y ~ x + region + age", frame, **options).se["age"]
    assert_allclose(table.std_error[0], expected, rtol=1e-6)
