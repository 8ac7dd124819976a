"""The sample size at which a prediction model's expected calibration slope is 0.9."""

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxbin as jb


def generate_data(rng, n):
    X = rng.normal(size=(n, 10))
    return pd.DataFrame(X).add_prefix("x").assign(y=rng.binomial(1, expit(0.2 * X.sum(axis=1) - 1)))


population = generate_data(np.random.default_rng(0), 200_000)


def validate_fit(fit, data):
    new_rows = population.sample(5000, random_state=data.index[data.y == 1].to_numpy())
    return fit.validate(new_rows).estimate[["auc", "calibration_slope"]]


# The shrinkage formula of Riley and others, from the Cox-Snell R² of the true model.
r_squared = jb.fit("y ~ .", population).goodness()["cox_snell"]
n = round(10 / ((0.9 - 1) * np.log(1 - r_squared / 0.9)))
study = jb.study(
    generate_data=generate_data, n=[n // 2, n], measures={"new": validate_fit}, reps=300, seed=1
)
table = study.summary().set_index(["term", "n"])[["mean", "mean_mcse", "empirical_se"]]
print(table.loc[["new[auc]", "new[calibration_slope]"]])

slope = table.loc["new[calibration_slope]", n]
assert abs(slope["mean"] - 0.9) < 3 * slope.mean_mcse
