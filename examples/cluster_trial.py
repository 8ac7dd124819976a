"""Find how many clinics a cluster-randomised trial needs for 80% power."""

import numpy as np
from scipy.special import expit, logit

import jaxbin as jb

PATIENTS_PER_CLINIC, BASELINE_RISK, ODDS_RATIO, CLINIC_SD = 20, 0.3, 0.6, 0.4
FITS = {"mixed": "y ~ treated + (1 | clinic)"}


def generate_trial(rng, n, odds_ratio=ODDS_RATIO):
    """Return the patients of `n` clinics, half of which are treated."""
    clinic = np.repeat(np.arange(n), PATIENTS_PER_CLINIC)
    treated, intercepts = clinic % 2, rng.normal(logit(BASELINE_RISK), CLINIC_SD, n)
    p = expit(intercepts[clinic] + np.log(odds_ratio) * treated)
    return {"y": rng.binomial(1, p), "treated": treated, "clinic": clinic}


result = jb.find_sample_size(
    generate_data=generate_trial, term="treated", fits=FITS, reps=500, seed=1
)
print(result, end="\n\n")

# At an odds ratio of 1, an analysis that ignores the clinics rejects too often.
study = jb.study(
    generate_data=generate_trial,
    grid={"n": [result.n], "odds_ratio": [1.0, ODDS_RATIO]},
    fits=FITS | {"ignoring clinics": "y ~ treated"},
    reps=1000,
    seed=2,
)
print(study.summary().query("term == 'treated'")[["odds_ratio", "fit", "mean", "rejection"]])
