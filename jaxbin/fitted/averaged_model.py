"""A model with a random intercept as a plain one, whose link averages over the intercepts."""

from dataclasses import replace

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.fitted.model import Model


def build_averaged_model(model: Model) -> Model:
    """Return the model of the averaged probabilities. Its last shape is the SD, if not NaN."""
    design, solution = model.design, model.require_solution()
    assert solution.groups is not None
    sd = float(solution.groups.sd)
    design, solution = replace(design, grouping=None), replace(solution, groups=None)
    if np.isnan(sd):
        return Model(design, model.link, solution)
    params, inverse = np.r_[solution.params, sd], block_diag(solution.inverse, 1.0)
    solution = replace(solution, params=params, inverse=inverse, root=None)
    return Model(design, model.link.average_over_intercepts(sd), solution)
