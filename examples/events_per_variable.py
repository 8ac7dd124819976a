"""With few events per variable, a logit slope is biased away from zero. Firth's estimate is not."""

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxbin as jb


def generate_data(rng, epv, predictors):
    X = rng.normal(size=(round(epv * predictors / 0.25), predictors))  # 25% of the rows are events.
    return pd.DataFrame(X).add_prefix("x").assign(y=rng.binomial(1, expit(0.7 * X[:, 0] - 1.2)))


study = jb.study(
    generate_data=generate_data,
    grid={"epv": [5, 10, 20], "predictors": [4, 8]},
    fits={"ML": {}, "Firth": {"firth": True}},
    truth={"x0": 0.7},
    reps=2000,
    seed=1,
)
table = study.summary().query("term == 'x0'").set_index(["fit", "epv", "predictors"])
print(table[["bias", "bias_mcse", "coverage"]].sort_index())
study.plot.bias("x0", x="epv").figure.savefig("events_per_variable.png")

# Firth's penalty removes the bias of order 1/n, which maximum likelihood has.
z_scores = table.bias / table.bias_mcse
assert (np.abs(z_scores["Firth"]) < 3).all()
assert (z_scores["ML"] > 3).all()
