"""Synthetic data for the tests.

Statistical thresholds and hard-coded counts in the tests depend on these exact seeds and on the
order of the draws. Add a generator instead of changing the draws of an existing one.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from tests.support import oracle


def simulate_arrays(row_count, column_count, link="logit", seed=0, intercept=-0.3):
    """Return standard normal `X` and a boolean `y` that follows `link`."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    eta = intercept + X @ rng.standard_normal(column_count) / np.sqrt(column_count)
    return X, rng.random(row_count) < oracle.CDF[link](eta)


def simulate_batch(member_count, row_count, column_count, link="logit", seed=0):
    """Stack `member_count` results of `simulate_arrays`, with consecutive seeds."""
    draws = [simulate_arrays(row_count, column_count, link, seed + i) for i in range(member_count)]
    return tuple(map(np.array, zip(*draws, strict=True)))


def simulate_saturated_probit(row_count):
    """Return `x` and `y` from a probit model in which some probabilities round to 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, row_count)
    return x, x > rng.standard_normal(row_count)


def simulate_scobit(trials, batch_shape=()):
    """Return 40 values of `x`, and success counts from a scobit model with power 0.5."""
    x = np.linspace(-4, 6, 40)
    probability = 1 - (1 + np.exp(x)) ** -0.5
    return x, np.random.default_rng(0).binomial(trials, probability, (*batch_shape, 40))


def make_survey():
    """Return 300 rows with a three-level `group`, frequency weights `w` and an offset `shift`."""
    rng, row_count = np.random.default_rng(1), 300
    data = pd.DataFrame(
        {
            "x": rng.standard_normal(row_count),
            "age": rng.integers(18, 80, row_count),
            "group": rng.choice(["a", "b", "c"], row_count),
            "w": rng.integers(1, 4, row_count),
            "shift": rng.normal(0, 0.5, row_count),
        }
    )
    data["y"] = (rng.random(row_count) < expit(data.x + (data.group == "b") - 0.3)).astype(int)
    return data


def make_clustered_dataset():
    """Return 500 rows in 20 clusters (`site`), with booleans `p` and `q` and a text `region`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=500), "age": rng.integers(18, 80, 500)})
    frame["p"], frame["q"] = rng.random((2, 500)) < 0.4
    frame["region"] = rng.choice(["north", "south", "west"], 500)
    frame["site"] = np.arange(500) % 20
    eta = frame.x + 0.03 * (frame.age - 50) + 0.6 * frame.p + 0.6 * frame.q - 0.5
    return frame.assign(y=(rng.logistic(size=500) < eta).astype(int))


def make_dataset(row_count=3001, seed=0):
    """Return a frame with a column for every per-row option and every type of outcome.

    `y` is binary, `k` counts successes in `m` trials, and `share` is fractional. `w` holds
    frequency weights, `sw` sampling weights and `shift` an offset. `firm` has 70 levels.
    """
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.standard_normal(row_count),
            "z": rng.gamma(2, 3, row_count),
            "flag": rng.integers(0, 2, row_count),
            "region": rng.choice(["north", "south", "west"], row_count),
            "firm": rng.integers(0, 70, row_count),
            "year": rng.integers(2000, 2020, row_count),
            "w": rng.integers(0, 4, row_count),
            "sw": rng.uniform(0.2, 5, row_count),
            "shift": rng.normal(0, 0.4, row_count),
            "m": rng.integers(1, 9, row_count),
        }
    )
    p = expit(data.x - 0.1 * data.z + 0.5 * data.flag + (data.region == "west"))
    return data.assign(y=rng.binomial(1, p), k=rng.binomial(data.m, p), share=rng.beta(p, 1 - p))


def make_grouped_dataset(group_sizes, seed=0):
    """Return shuffled rows, `group_sizes[i]` of which have `site == i`."""
    rng, row_count = np.random.default_rng(seed), sum(group_sizes)
    sites = np.repeat(range(len(group_sizes)), group_sizes)
    data = pd.DataFrame({"site": sites, "x": rng.standard_normal(row_count)})
    data["arm"] = np.resize(["a", "b", "c"], row_count)
    data["y"] = (rng.random(row_count) < expit(data.x / 2 + (data.arm == "b") - 0.3)).astype(int)
    return data.sample(frac=1, random_state=seed)


def repeat_rows(data, weight_column="w"):
    """Expand the frequency weights in `weight_column` into repeated rows."""
    return data.loc[data.index.repeat(data[weight_column])]


def remove_events(survey, level):
    """Set `y` to 0 where `group == level`, which separates that level."""
    return survey.assign(y=survey.y * (survey.group != level))
