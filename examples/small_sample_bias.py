"""A Monte Carlo study of the small-sample bias of a logit slope, and of Firth's correction."""

from matplotlib import pyplot as plt

import jaxbin as jb

fits = {"Maximum likelihood": {}, "Firth": {"firth": True}}
study = jb.study({"Intercept": -0.5, "x": 1}, n=[25, 50, 100, 400], reps=10_000, fits=fits, seed=1)
print(study)

figure, axes = plt.subplots(1, 3, figsize=(15, 4.5), layout="constrained")
study.plot.bias(ax=axes[0])
study.plot.coverage(ax=axes[1])
study.plot.power(ax=axes[2])
figure.savefig("small_sample_bias.png")
