"""Fit the regular members of a batch of models with groups together, with `MixtureSolver`.

Of absorbed effects, the largest factor is profiled out, and the others become dummy columns.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.core.links import LINEAR
from jaxbin.core.newton import TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.groups import Grouping, GroupKind
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError, InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.link_evaluation import can_leave_range, tabulate_link
from jaxbin.solvers.grouped.absorbed import compute_limits
from jaxbin.solvers.grouped.bias_correction import correct_bias
from jaxbin.solvers.grouped.dispatch import build_solution, select_rows
from jaxbin.solvers.grouped.intercepts import TINY
from jaxbin.solvers.grouped.mixture_solver import MixtureSolver
from jaxbin.solvers.rank import find_rounded_columns
from jaxbin.solvers.solution import GroupEstimates, Solution
from jaxbin.solvers.state import SolverResult

_MAX_ABSORBED_ELEMENTS = 2**17  # Of one member's X with its dummies. Above it, `Panel` is faster.
_MAX_DUMMIES = 40


def solve_regular_members(designs: Sequence[Design], options: Options) -> list[Solution | None]:
    """Return each member's solution, or None if it needs `solve_grouped`."""
    solutions: list[Solution | None] = [None] * len(designs)
    if options.fixed is not None or options.link.shapes:
        return solutions
    members_by_width = defaultdict[int, list[tuple[int, Design, Mask]]](list)
    for index, design in enumerate(designs):
        with suppress(InputError):
            if _can_stack(design, options):
                design.require_usable()
                row_mask = select_rows(design, options)
                stacked = _add_dummies(design, row_mask) if _is_absorbed(design) else design
                members_by_width[len(stacked.terms)].append((index, stacked, row_mask))
    for members in members_by_width.values():
        indices, stacked_designs, row_masks = zip(*members, strict=True)
        results = MixtureSolver(stacked_designs, row_masks, options).solve_members()
        for index, stacked, (result, groups) in zip(indices, stacked_designs, results, strict=True):
            if result.termination != TerminationReason.CONVERGED:
                continue
            if not _is_absorbed(stacked):
                solutions[index] = build_solution(stacked, result, groups)
                continue
            with suppress(InputError, ConvergenceError):
                solutions[index] = _build_absorbed(designs[index], stacked, options, result, groups)
    return solutions


def _is_absorbed(design: Design) -> bool:
    return design.grouping is not None and design.grouping.spec.kind is GroupKind.ABSORBED


def _can_stack(design: Design, options: Options) -> bool:
    assert design.grouping is not None
    if not _is_absorbed(design):
        return True
    link, dummy_count = options.link, sum(sorted(map(len, design.grouping.levels))[:-1])
    element_count = len(design.x) * (len(design.terms) + dummy_count)
    is_small = dummy_count <= _MAX_DUMMIES and element_count <= _MAX_ABSORBED_ELEMENTS
    is_concave = link != LINEAR and tabulate_link(link).is_concave and not can_leave_range(link)
    return is_small and is_concave and not find_rounded_columns(design.x).any()


def _add_dummies(design: Design, row_mask: Mask) -> Design:
    """Return the design with its largest factor, and dummies of the others in `row_mask`."""
    grouping = design.grouping
    assert grouping is not None
    primary = int(np.argmax([*map(len, grouping.levels)]))
    dummies = (
        codes[:, None] == np.flatnonzero(np.bincount(codes[row_mask]))[1:]
        for factor, codes in enumerate(grouping.codes)
        if factor != primary
    )
    x = np.hstack([design.x.read(slice(None)), *dummies])
    grouping = Grouping(grouping.spec, (grouping.codes[primary],), (grouping.levels[primary],))
    return replace(design, x=DesignMatrix((x,)), terms=("",) * x.shape[1], grouping=grouping)


def _build_absorbed(
    design: Design, stacked: Design, options: Options, result: SolverResult, groups: GroupEstimates
) -> Solution:
    """Return `solve_grouped` of `design`, given the results of `stacked`, its `_add_dummies`."""
    assert stacked.grouping is not None
    (codes,), weights = stacked.grouping.codes, design.response.counts.weights * groups.row_mask
    eta = stacked.x @ result.params  # The modes are those of the columns centered in each group.
    means = np.bincount(codes, weights * eta) / (np.bincount(codes, weights) + TINY)
    eta += (groups.modes - means)[codes] + (0.0 if design.offset is None else design.offset)
    eta = np.where(groups.row_mask, eta, compute_limits(design, groups.row_mask))
    solution = build_solution(design, result, groups)
    solution = replace(solution, groups=GroupEstimates(groups.row_mask, eta))
    is_corrected = stacked.grouping.spec.bias_correction
    return correct_bias(design, options, solution) if is_corrected else solution
