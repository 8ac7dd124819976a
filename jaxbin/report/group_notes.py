"""Write the notes on the groups of a model."""

from collections.abc import Iterator

import numpy as np

from jaxbin.data.groups import GroupKind
from jaxbin.fitted.group_effects import count_groups
from jaxbin.fitted.model import Model
from jaxbin.report.text import format_count

_INTRODUCTIONS = {
    GroupKind.ABSORBED: "Absorbed effects",
    GroupKind.CONDITIONAL: "Conditional on the number of events in",
    GroupKind.RANDOM: "Random intercept",
}


def describe_groups(model: Model) -> Iterator[str]:
    """Yield the notes on the factors, the dropped rows and the estimator of `model`."""
    grouping, groups = model.design.grouping, model.solution.groups
    assert grouping is not None and groups is not None  # noqa: PT018
    spec, counts = grouping.spec, count_groups(grouping, groups.row_mask)
    factors = (
        f"{name} ({format_count(n, 'group')})" for name, n in zip(spec.names, counts, strict=True)
    )
    yield f"{_INTRODUCTIONS[spec.kind]}: {', '.join(factors)}."
    present_mask = model.design.row_data.present_mask
    if dropped_count := int(np.count_nonzero(present_mask & ~groups.row_mask)):
        pairs = zip(count_groups(grouping, present_mask), counts, strict=True)
        group_count = format_count(sum(total - left for total, left in pairs), "group")
        row_count = format_count(dropped_count, "row")
        yield f"{group_count} ({row_count}) dropped for a constant outcome."
    is_separated = groups.eta is not None and np.isinf(groups.eta[groups.row_mask])
    if model.solution.separation is None and np.any(is_separated):
        row_count = format_count(int(np.sum(is_separated)), "row")
        yield f"The effects together predict {row_count} perfectly."
    if spec.bias_correction:
        method = (
            "analytically"
            if spec.bias_correction == "analytical"
            else "by the split-panel jackknife"
        )
        yield (
            f"Estimates are corrected for incidental-parameter bias {method}."
            if groups.is_corrected
            else "There is no bias correction, as some estimates are not finite."
        )
    if spec.kind is GroupKind.RANDOM:
        yield f"Adaptive quadrature used {format_count(groups.node_count, 'point')}."
        if not groups.sd:
            yield "The SD is estimated at 0: the groups vary no more than by chance."
