"""Crude and adjusted log odds ratios, as a confounder's association with the exposure grows."""

import numpy as np
from scipy.special import expit, logit

import jaxbin as jb


def generate_data(rng, confounding):
    z = rng.binomial(1, 0.5, 2000)
    x = rng.binomial(1, expit(confounding * (z - 0.5)))
    return {"y": rng.binomial(1, expit(-1 + 0.5 * x + 1.5 * z)), "x": x, "z": z}


study = jb.study(
    generate_data=generate_data,
    grid={"confounding": [0, 1, 2]},
    fits={"Crude": {"formula": "y ~ x"}, "Adjusted": {"formula": "y ~ x + z"}},
    truth={"x": 0.5},
    seed=1,
)
table = study.summary().query("term == 'x'").set_index(["fit", "confounding"])
print(table[["mean", "bias", "bias_mcse", "coverage"]].sort_index())
study.plot.bias("x").figure.savefig("confounding.png")

# The crude estimate's limit follows from Bayes' rule. Even without confounding it is below 0.5,
# because odds ratios are not collapsible.
for confounding, row in table.loc["Crude"].iterrows():
    share = expit(confounding / 2 * np.array([-1, 1]))  # P(z = 1) at x = 0 and at x = 1.
    risks = (1 - share) * expit([-1, -0.5]) + share * expit([0.5, 1])
    assert abs(row["mean"] - np.diff(logit(risks))[0]) < 3 * row.mean_mcse
assert (table.bias.abs() < 3 * table.bias_mcse)["Adjusted"].all()
