"""Fit and plot Bliss's beetles, then time a fit to a million rows."""

import time

import numpy as np

import jaxbin as jb

beetles = jb.datasets.beetles()
logit = jb.fit("killed ~ log_dose", beetles, trials="exposed")
print(logit.summary())
logit.plot.probability("log_dose").figure.savefig("quickstart.png")
print("\nThe fitted curve is saved in quickstart.png.")

rng = np.random.default_rng(0)
X = rng.standard_normal((1_000_000, 19))
slopes = np.linspace(-0.5, 0.5, 19)
y = X @ slopes > rng.logistic(size=len(X))

print("\nLogit, 1,000,000 rows x 20 columns, with standard errors")
for call in ("First call, which compiles", "Second call"):
    start = time.perf_counter()
    fit = jb.fit_arrays(X, y)
    print(f"{call}: {1000 * (time.perf_counter() - start):,.0f} ms")
print(f"Maximum absolute error of the slopes: {np.abs(fit.coef[1:] - slopes).max():.4f}")
