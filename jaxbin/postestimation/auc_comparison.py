"""DeLong's paired test that two models have the same area under the ROC curve."""

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
from jaxbin.inference.nested_models import require_same_rows
from jaxbin.postestimation.classification import require_counts
from jaxbin.postestimation.ranking import Ranking, compute_auc, compute_influence_error


def compare_aucs(first: Model, second: Model) -> tuple[FloatArray, FloatArray]:
    """Return both AUCs and the second minus the first, and their standard errors.

    The models must have the same rows and clusters, in memory.
    """
    design, estimates, influences = first.design, [], []
    require_same_rows(design, second.design)
    clusters = design.clusters, second.design.clusters
    if len(clusters[0]) != len(clusters[1]) or not all(map(np.array_equal, *clusters, strict=True)):
        raise InputError("The models have different clusters. Give both the same cluster=.")
    for model in (first, second):
        require_counts(model, "an ROC curve")
        ranking = Ranking.from_model(model)
        auc, by_run = compute_auc(*map(ranking.sum_by_run, design.response.counts))
        estimates.append(auc)
        influences.append(np.array([ranking.expand_to_rows(v, len(design.x)) for v in by_run]))
    estimates.append(estimates[1] - estimates[0])
    influences.append(influences[1] - influences[0])
    errors = [compute_influence_error(design, (a, b), True) for a, b in influences]
    return np.array(estimates), np.array(errors)
