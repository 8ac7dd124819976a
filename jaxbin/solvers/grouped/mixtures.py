"""Likelihoods of some whole groups, whose intercepts are conditioned, integrated or profiled out.

The first two involve a sum over nodes of exp(Σ row terms). Autodiff differentiates a row's term at
a node, and the kernels here apply the chain rule to the sum. They take the rows' `response` and
linear predictor `eta`, and the groups' last `GroupTerms.modes` as `start`.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from jaxbin.array_types import FloatArray
from jaxbin.core.links import LINKS
from jaxbin.core.protocols import Family, bind_static
from jaxbin.data.groups import GroupKind
from jaxbin.execution.group_layouts import GroupLayout
from jaxbin.execution.memory import require_memory
from jaxbin.families import conditional, random_intercept
from jaxbin.families.binomial import Binomial
from jaxbin.solvers.grouped.intercepts import TINY, bind_row_derivatives, find_modes

_LOGIT = Binomial(LINKS["logit"])
_LOG_NEGLIGIBLE = 36.0  # Terms below exp(-36) are rounding error.
_TILT_TOLERANCE, _MODE_TOLERANCE = 1.5, 1e-4
_MAX_UNCHECKED_ELEMENTS = 2**22


class GroupTerms(NamedTuple):
    """Each group's log-likelihood and score, and the factors of the Hessian.

    The Hessian is Σ row_curvatures × x x' + Σ weighted_deviations × deviations', with any
    `auxiliary_curvatures` added to the rows and columns that follow those of the coefficients.
    """

    logliks: Any  # (groups,)
    scores: Any  # (parameters, groups)
    modes: Any  # (groups,)
    row_curvatures: Any
    deviations: Any  # (parameters, nodes, groups). The score at each node, less its mean.
    weighted_deviations: Any
    auxiliary_curvatures: Any = None  # (shapes + 1, parameters, groups)


class GroupLikelihood(NamedTuple):
    """The likelihood of one kind of groups."""

    kind: GroupKind
    family: Family

    def __call__(
        self, node_count: Any, layout: Any, response: Any, offset: Any, params: Any, start: Any
    ) -> GroupTerms:
        """`params` has each group's parameters, with shape (parameters, groups)."""
        pairs = zip(layout.x, params, strict=False)
        eta = sum((column * layout.expand_groups(coef) for column, coef in pairs), offset)
        match self.kind:
            case GroupKind.CONDITIONAL:
                return _evaluate_conditional(node_count, layout, response, eta, start)
            case GroupKind.ABSORBED:
                return _evaluate_profile(self.family, layout, response, eta, start)
        auxiliary = params[len(layout.x) :]
        return _evaluate_random(self.family, node_count, layout, response, eta, start, auxiliary)


def _evaluate_profile(
    family: Family, layout: GroupLayout, response: Any, eta: Any, start: Any
) -> GroupTerms:
    """Evaluate each group at its best intercept. The last Newton step in that is extrapolated."""
    modes = find_modes(family, layout, response, eta, start, None, _MODE_TOLERANCE)
    eta = eta + layout.expand_groups(modes)
    rows = layout.map_rows(bind_row_derivatives(family, "observed"), eta, response)
    gradient, weight = layout.sum_rows(rows.gradient), layout.sum_rows(rows.weight) + TINY
    steps, cross = gradient / weight, layout.sum_products(rows.weight)
    return GroupTerms(
        layout.sum_rows(rows.value) + gradient * steps / 2,
        layout.sum_products(rows.gradient) - cross * steps,
        modes + steps,
        -rows.weight,
        cross[:, None],
        (cross / weight)[:, None],
    )


def _evaluate_conditional(
    node_count: int | None, layout: GroupLayout, response: Any, eta: Any, start: Any
) -> GroupTerms:
    """Evaluate conditional logit, exactly up to rounding.

    The likelihood is invariant to a group's intercept. It is set so that the observed number of
    events is probable, which prevents cancellation, and bounds the number of nodes. `node_count`
    is at least half of every group's trials, or None to choose it from the data.
    """
    xp, sum_rows, sum_nodes = eta.__array_namespace__(), layout.sum_rows, layout.sum_nodes
    modes = find_modes(_LOGIT, layout, response, eta, start, None, _TILT_TOLERANCE)
    eta, trials = eta + layout.expand_groups(modes), 1.0 * response.weights
    binomial = layout.map_rows(bind_row_derivatives(_LOGIT, "observed"), eta, response)
    events, total = sum_rows(1.0 * response.successes), sum_rows(trials)
    periods: Any = np.full(1, 2.0 * (node_count or 0))
    if node_count is None:
        moments = abs(sum_rows(binomial.gradient)), sum_rows(binomial.weight)
        node_count, periods = _choose_nodes(events, total, *moments)
    _require_node_memory(eta.size * node_count)
    half_angles = math.pi * (np.arange(node_count)[:, None] + 0.5) / periods
    functions = half_angles.__array_namespace__()  # NumPy, where the angles are constants.
    tangents = layout.expand_groups(xp.asarray(functions.tan(half_angles)))
    (real, imaginary), first, second = layout.map_rows(
        conditional.differentiate_characteristic, tangents, eta, trials
    )
    moduli = xp.exp(sum_rows(real) + total * functions.log(functions.cos(half_angles)))
    phases = sum_rows(imaginary) + (total - 2 * events) * half_angles
    cosines, sines = moduli * xp.cos(phases), moduli * xp.sin(phases)
    probabilities = sum_nodes(cosines)
    # The nodes' weights and scores are complex. The results are the real parts of their products.
    cosines, sines = cosines / probabilities, sines / probabilities
    real, imaginary = map(layout.sum_products, first)
    scores = sum_nodes(cosines * real - sines * imaginary, 1)
    real = real - scores[:, None]
    curvatures = sum_nodes(
        layout.expand_groups(cosines) * second[0] - layout.expand_groups(sines) * second[1]
    )
    return GroupTerms(
        sum_rows(binomial.value) - xp.log(2 * probabilities / periods),
        layout.sum_products(binomial.gradient) - scores,
        modes,
        -binomial.weight - curvatures,
        xp.concat([real, imaginary], axis=1),
        xp.concat([sines * imaginary - cosines * real, cosines * imaginary + sines * real], axis=1),
    )


def _choose_nodes(events: Any, trials: Any, residual: Any, variance: Any) -> tuple[int, Any]:
    """Return the number of nodes in (0, π), and the even number N of them on each group's circle.

    The nodes cannot tell k events from k ± N, so N makes those impossible or, by Bernstein's
    inequality, negligible. The terms fall as exp(-2 variance sin²(θ / 2)), and the negligible ones
    are omitted. So no group needs more than about 30 nodes, whatever its size.
    """
    xp, limit = events.__array_namespace__(), _LOG_NEGLIGIBLE
    tail = residual + limit / 3 + xp.sqrt((limit / 3) ** 2 + 2 * limit * variance)
    halves = xp.floor(xp.minimum(xp.maximum(events, trials - events), tail) / 2) + 1
    shares = xp.asin(xp.sqrt(xp.minimum(limit / (2 * variance + TINY), 1))) / (math.pi / 2)
    node_count = int(xp.nan_to_num(xp.ceil(halves * shares), nan=1.0).max())
    return node_count, 2 * xp.maximum(halves, node_count)


def _evaluate_random(
    family: Family,
    node_count: int,
    layout: GroupLayout,
    response: Any,
    eta: Any,
    start: Any,
    auxiliary: Any,
) -> GroupTerms:
    """Evaluate a random intercept by adaptive Gauss-Hermite quadrature.

    `auxiliary` has the link's shapes and then the SD, with shape (shapes + 1, groups).

    As in lme4, the nodes are centered at the mode and scaled by the expected information. The score
    includes their dependence on the parameters. The Hessian omits it, as it vanishes in the limit.
    """
    xp, sum_rows, sum_nodes = eta.__array_namespace__(), layout.sum_rows, layout.sum_nodes
    expand_groups, sum_products = layout.expand_groups, layout.sum_products
    sd, shapes = auxiliary[-1], [expand_groups(values) for values in auxiliary[:-1]]
    modes = find_modes(family, layout, response, eta, start, sd, _MODE_TOLERANCE, shapes)
    row_gradients, gradient_slopes, row_information, information_slopes = layout.map_rows(
        bind_static(random_intercept.differentiate_at_mode, family),
        eta + expand_groups(sd * modes),
        response,
        *shapes,
    )
    information, (points, log_weights) = sum_rows(row_information), _get_hermite_rule(node_count)
    scales = 1 / xp.sqrt(1 + sd**2 * information)
    shifts = scales * points
    nodes = modes + shifts
    _require_node_memory(eta.size * node_count * (1 + len(shapes)) ** 2)
    values, (first, *shape_gradients), hessian = layout.map_rows(
        bind_static(random_intercept.differentiate_at_node, family),
        expand_groups(sd * nodes) + eta,
        response,
        *shapes,
    )
    log_terms = sum_rows(values) - nodes**2 / 2 + log_weights
    peaks = log_terms[node_count // 2]  # The node at, or next to, the mode.
    terms = xp.exp(log_terms - peaks)
    totals = sum_nodes(terms)
    weights, node_gradients = terms / totals, sum_rows(first)
    auxiliary_scores = xp.stack([*map(sum_rows, shape_gradients), nodes * node_gradients])
    node_scores = xp.concat([sum_products(first), auxiliary_scores])
    scores = sum_nodes(weights * node_scores, 1)
    deviations = node_scores - scores[:, None]

    def sum_curvatures(node_weights: Any, hessian_row: Any) -> Any:
        """Return one auxiliary parameter's part of `GroupTerms.auxiliary_curvatures`."""
        by_eta, *by_shapes = hessian_row
        by_coef = sum_products(sum_nodes(expand_groups(node_weights) * by_eta))
        by_auxiliary = xp.stack([*map(sum_rows, by_shapes), nodes * sum_rows(by_eta)])
        return xp.concat([by_coef, sum_nodes(node_weights * by_auxiliary, 1)])

    curvatures = [sum_curvatures(weights, row) for row in hessian[1:]]
    curvatures.append(sum_curvatures(weights * nodes, hessian[0]))

    # The derivatives in the mode and in the log scale, and then those of both in the parameters.
    slopes = weights * (sd * node_gradients - nodes)
    by_log_scale = 1 + sum_nodes(slopes * shifts)
    by_information = -by_log_scale * (scales * sd) ** 2 / 2
    by_mode = sum_nodes(slopes) + by_information * sd * sum_rows(information_slopes[0])
    by_mode = by_mode / (1 - sd**2 * sum_rows(gradient_slopes[0]))
    by_eta, *by_shapes = (
        expand_groups(by_information) * of_information + expand_groups(by_mode * sd) * of_gradient
        for of_information, of_gradient in zip(information_slopes, gradient_slopes, strict=True)
    )
    by_sd = modes * sum_rows(by_eta) + by_mode * sum_rows(row_gradients)
    by_sd = by_sd - by_log_scale * scales**2 * sd * information
    return GroupTerms(
        peaks + xp.log(totals * scales),
        scores + xp.concat([sum_products(by_eta), xp.stack([*map(sum_rows, by_shapes), by_sd])]),
        modes,
        sum_nodes(expand_groups(weights) * hessian[0][0]),
        deviations,
        weights * deviations,
        xp.stack(curvatures),
    )


@cache
def _get_hermite_rule(node_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the nodes z, and z² / 2 plus the logs of their weights, both of shape (nodes, 1)."""
    points, weights = hermegauss(node_count)
    return points[:, None], (np.log(weights / weights.sum()) + points**2 / 2)[:, None]


def _require_node_memory(element_count: int) -> None:
    if element_count > _MAX_UNCHECKED_ELEMENTS:
        remedy = "Add so large a group to the terms with C(), or absorb it."
        require_memory(96.0 * element_count, "The nodes of the largest group", remedy)
