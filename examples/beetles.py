"""Fit each link to Bliss's (1935) beetles, grouped as eight doses and ungrouped as 481 insects."""

import numpy as np
from matplotlib import pyplot as plt

import jaxbin as jb

FORMULA = "killed ~ log_dose"
LINKS = "logit", "probit", "cloglog", "loglog", "cauchit", "stukel"

doses = jb.datasets.beetles()
insects = jb.to_ungrouped(FORMULA, doses, trials="exposed")
grouped = {link: jb.fit(FORMULA, doses, trials="exposed", link=link) for link in LINKS}
ungrouped = {link: jb.fit(FORMULA, insects, link=link) for link in LINKS}

statistics = ["nobs", "trials", "loglik", "deviance", "aic"]
print(jb.table(grouped, statistics=statistics, caption="By dose"), end="\n\n")
print(jb.table(ungrouped, statistics=statistics, caption="By insect"), end="\n\n")

for link, fit in grouped.items():
    difference = np.abs(fit.coef - ungrouped[link].coef).max()
    ld50 = 10 ** fit.dose(0.5).estimate.item()
    agreement = f"Grouped and ungrouped coefficients differ by {difference:.0e}."
    print(f"{link:8} LD50 {ld50:.1f} mg/l. {fit.deviance_test()!r}. {agreement}")

figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
jb.plot.probability(grouped, bands=False, ax=axes[0, 0])
grouped["logit"].plot.residuals(x="log_dose", ax=axes[0, 1])
jb.plot.links(kind="density", unit_variance=True, ax=axes[1, 0])
grouped["probit"].plot.latent(ax=axes[1, 1])
figure.savefig("beetles.png")
