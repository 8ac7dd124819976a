"""Bootstrap both steps of an inverse-probability-weighted odds ratio, as two batches."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import jaxbin as jb

rng = np.random.default_rng(1)
z = rng.binomial(1, 0.5, 2000)
x = rng.binomial(1, expit(1.5 * z - 0.75))
y = rng.binomial(1, expit(0.5 * x + 3 * z - 1.5))

propensity = jb.fit_arrays(z, x)
counts = propensity.bootstrap(4000, seed=1).weights()  # Shape (replicates, rows).
p = jb.fit_many(z, x, freq_weights=counts).predict()
weights = np.where(x, 1 / p, 1 / (1 - p))
replicates = jb.fit_many(x, y, freq_weights=counts, sampling_weights=weights).coef[:, 1]

p = propensity.predict()
outcome = jb.fit_arrays(x, y, sampling_weights=np.where(x, 1 / p, 1 / (1 - p)))
print(f"Log odds ratio {outcome.coef['x0']:.3f}, with a bootstrap error of {replicates.std():.3f}.")
print(f"The robust error, which treats the weights as known, is {outcome.se['x0']:.3f}.")

# With one binary confounder the estimator is standardisation, whose influence function is known.
risks = pd.Series(y).groupby([x, z]).mean().unstack().to_numpy()[:, z]
means = risks.mean(axis=1, keepdims=True)
influence = np.array([(1 - x) / (1 - p), x / p]) * (y - risks) + risks - means
expected_error = np.diff(influence / (means * (1 - means)), axis=0).std() / np.sqrt(len(y))
assert np.isclose(outcome.coef["x0"], np.diff(logit(means), axis=0).item())
assert abs(replicates.std() / expected_error - 1) < 3 / np.sqrt(2 * len(replicates))
