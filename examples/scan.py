"""Scan 10,000 simulated genetic variants, of which three raise the risk of a disease."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt

import jaxbin as jb

SAMPLE_SIZE, VARIANT_COUNT, CAUSAL_INDICES = 3000, 10_000, [1200, 4800, 9100]

rng = np.random.default_rng(1)
allele_frequencies = rng.uniform(0.1, 0.5, VARIANT_COUNT)
genotypes = rng.binomial(2, allele_frequencies, (SAMPLE_SIZE, VARIANT_COUNT)).astype(np.int8)
age, sex = rng.uniform(30, 80, SAMPLE_SIZE), rng.choice(["F", "M"], SAMPLE_SIZE)
subjects = pd.DataFrame({"age": age, "sex": sex})
log_odds = -3.5 + 0.03 * subjects.age + 0.45 * genotypes[:, CAUSAL_INDICES].sum(axis=1)
subjects["ill"] = log_odds > rng.logistic(size=SAMPLE_SIZE)

results = jb.scan("ill ~ age + sex", subjects, genotypes)
print(results.nsmallest(5, "p_value")[["term", "estimate", "std_error", "p_value", "q_value"]])

figure, axes = plt.subplots(1, 2, figsize=(13, 4.5), width_ratios=[2, 1], layout="constrained")
jb.plot.scan(results, ax=axes[0])
jb.plot.scan(results, "qq", ax=axes[1])
figure.savefig("scan.png")
