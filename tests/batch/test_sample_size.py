"""`jb.find_sample_size`."""

import numpy as np
import pytest
from matplotlib import pyplot as plt
from scipy.stats import binom, norm

import jaxbin as jb
from jaxbin.batch.study.sample_size import SizeRange, search_sample_size


def draw_trial(rng, n, risks=(0.3, 0.45)):
    return {"arm": np.arange(2), "y": rng.binomial(n // 2, risks), "size": np.full(2, n // 2)}


def compute_exact_power(n):
    """Enumerate the tables of `draw_trial`, with Woolf's test of the log odds ratio."""
    half = n // 2
    a, b = np.ogrid[1:half, 1:half]
    z = np.log(b * (half - a) / a / (half - b)) / np.sqrt(
        1 / a + 1 / b + 1 / (half - a) + 1 / (half - b)
    )
    return np.sum(binom.pmf(a, half, 0.3) * binom.pmf(b, half, 0.45) * (abs(z) > 1.959964))


def test_a_two_arm_trial_needs_the_size_that_enumeration_gives():
    fits = {"ML": {"formula": "y ~ arm", "trials": "size"}}
    result = jb.find_sample_size(generate_data=draw_trial, fits=fits, step=2, seed=1)
    low, high = result.interval(0.99)
    assert result.n % 2 == 0
    assert compute_exact_power(low) < 0.8 < compute_exact_power(high)
    assert high / low < 1.15
    assert abs(result.power - compute_exact_power(result.n)) < 3 * result.power_mcse
    curve = result.curve
    assert (abs(curve.power - curve.n.map(compute_exact_power)) < 3.5 * curve.power_mcse).all()
    assert np.array_equal(result.plot().lines[0].get_xydata(), curve[["n", "power"]])
    assert f"n = {result.n}" in result._repr_html_()
    plt.close("all")


@pytest.mark.parametrize(("target", "true_size"), [(0.8, 25), (0.8, 700), (0.95, 30_000)])
@pytest.mark.parametrize("is_common", [False, True])
def test_the_monte_carlo_interval_covers_the_true_size(target, true_size, is_common):
    rng, covered = np.random.default_rng(0), []
    slope = (norm.ppf(target) + 1.96) / true_size**0.5
    for _ in range(300):
        common_errors = rng.normal(size=1000)

        def simulate(sizes, reps, common_errors=common_errors):
            errors = common_errors[:reps] if is_common else rng.normal(size=(len(sizes), reps))
            return np.mean(abs(slope * np.sqrt(np.c_[sizes]) + errors) > 1.96, axis=1).tolist()

        result = search_sample_size(simulate, target, 0.05, SizeRange(10, 100_000, 1), 1000)
        covered.append(abs(result.root_size - true_size**0.5) < 1.96 * result.root_size_mcse)
    assert np.mean(covered) > 0.92


def test_the_result_depends_on_the_seed_and_respects_the_limits():
    first = jb.find_sample_size([0, 0.5, 0.2], "x0", reps=300)
    assert jb.find_sample_size([0, 0.5, 0.2], "x0", reps=300, seed=first.seed).n == first.n
    assert jb.find_sample_size([0, 0.5], min_n=400, reps=300, seed=1).interval() == (400, 400)


@pytest.mark.parametrize(
    ("coef", "options", "message"),
    [
        ([0, 0], {"max_n": 2000}, "No sample size up to max_n=2,000.*there it is 0.0"),
        ([0, 0.5], {"max_n": 115}, "No sample size up to max_n=115"),
        ([0, 1, 1], {}, "term is missing"),
        ([0, 1], {"term": "age"}, "no term 'age'"),
        ([0, 1], {"power": 80}, "power=80"),
        ([0, 1], {"n": 50}, "no option 'n'"),
        ([[0, 1], [0, 2]], {}, "one coef"),
        ([0, 1], {"fits": {"ridge": {"ridge": 1}}}, "has no test"),
        ([0, 1], {"min_n": 11, "max_n": 19, "step": 10}, "No multiple"),
    ],
)
def test_unanswerable_requests_get_an_error_with_the_cause(coef, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.find_sample_size(coef, seed=1, **options)
