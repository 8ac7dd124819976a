"""Estimate Abbott's natural response rate, whose maximum may be on the boundary at zero."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError
from jaxbin.execution.link_evaluation import compute_link_gradients
from jaxbin.execution.row_data import RowData
from jaxbin.solvers.convergence_checks import NoMaximumError
from jaxbin.solvers.solution import Boundary, Solution

_RESTART_RATES = (0.3, 0.005)

type Solver = Callable[[Design, Options], Solution]


def estimate_natural_response(design: Design, options: Options, solve: Solver) -> Solution:
    """Return the higher of an interior maximum and a maximum at a rate of zero.

    `solve` fits from one start. The rate is the last parameter.
    """
    *shapes, first_rate = options.link.shapes
    candidates = []
    for rate in (first_rate, *_RESTART_RATES):
        with suppress(ConvergenceError):
            link = options.link.replace_shapes([*shapes, rate])
            solution = solve(design, options._replace(link=link))
            # Rows that diverge to the natural rate inform it, but the solver has omitted them.
            if not solution.separated_loglik:
                candidates.append(solution)
                break
    with suppress(ConvergenceError):
        candidates += _solve_at_zero(design, options, solve)
    if not candidates:
        raise NoMaximumError(
            "The data do not determine natural_response together with the other terms: some doses "
            "respond no more than controls would, and too few have a partial response. Add doses "
            "in the rising part of the curve, use fewer terms, or pass a fixed natural_response."
        )
    return max(candidates, key=lambda solution: solution.objective)


def _solve_at_zero(design: Design, options: Options, solve: Solver) -> list[Solution]:
    """Return the fit at a rate of zero if it is a local maximum, and otherwise an empty list."""
    fixed = None if options.fixed is None else options.fixed[:-1]
    link = options.link.add_natural_response(0.0)
    solution = solve(design, options._replace(link=link, start=None, fixed=fixed))
    shapes = np.r_[solution.shapes, 0.0]

    def sum_rate_scores(rows: RowData) -> float:
        eta = solution.compute_predictor(rows.x, rows.offset)
        gradients = compute_link_gradients(options.link, eta, shapes)[:, -1]
        return float(np.sum(gradients * np.array(rows.response)))

    rows = design.row_data if design.stream is None else design.stream.row_source
    if rows.fold(sum_rate_scores, float.__add__) > 0:
        return []
    # The rate has no standard error. Its entry in `inverse` is the scale of a profile's steps.
    scale, root = 1 / sum(design.response.totals), solution.root
    extended = replace(
        solution,
        params=np.r_[solution.params, 0.0],
        inverse=block_diag(solution.inverse, scale**2),
        root=None if root is None else block_diag(root, scale),
        boundary=Boundary(0, np.arange(solution.params.size + 1) == solution.params.size),
    )
    return [extended]
