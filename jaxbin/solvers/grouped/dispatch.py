"""Fit designs with groups, by the solver of their kind, and recover from an irregular result."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.core.newton import TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.groups import GroupKind
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.solvers.convergence_checks import NoMaximumError, require_converged
from jaxbin.solvers.grouped.absorbed import find_informative_rows, solve_absorbed
from jaxbin.solvers.grouped.bias_correction import correct_bias
from jaxbin.solvers.grouped.grouped_shapes import estimate_grouped_shapes
from jaxbin.solvers.grouped.mixture_solver import MixtureSolver
from jaxbin.solvers.preconditioning import compute_covariance_root
from jaxbin.solvers.solution import GroupEstimates, Solution
from jaxbin.solvers.state import SolverResult


def solve_grouped(
    design: Design, options: Options, solve_plain: Callable[[Design, Options], Solution]
) -> Solution:
    """Return `solve_model` for a `design` with groups. `solve_plain` fits one without."""
    assert design.grouping is not None
    if options.link.shapes:
        fixed_options = options._replace(link=options.link.fix_shapes())
        initial_fit = solve_grouped(design, fixed_options, solve_plain)
        return estimate_grouped_shapes(design, options, initial_fit)
    spec, options = design.grouping.spec, options._replace(start=None, fixed=None)
    if spec.kind is GroupKind.ABSORBED:
        solution = solve_absorbed(design, options)
        return correct_bias(design, options, solution) if spec.bias_correction else solution
    row_mask = select_rows(design, options)
    ((result, groups),) = MixtureSolver([design], [row_mask], options).solve_members()
    if result.termination == TerminationReason.CONVERGED:
        return build_solution(design, result, groups)

    # The model with free intercepts, or with none, has the same aliases and separated rows.
    if spec.kind is GroupKind.CONDITIONAL:
        limit = solve_absorbed(design, options)
        remaining_mask = np.isfinite(limit.groups.eta)  # type: ignore[union-attr]
    else:
        limit = solve_plain(replace(design, grouping=None), options)
        remaining_mask = row_mask & ~(limit.separation.row_mask if limit.separation else ~row_mask)
    if not remaining_mask.any():
        modes = np.zeros(len(design.grouping.levels[0]))
        return replace(limit, groups=GroupEstimates(row_mask, modes=modes))
    basis = compute_covariance_root(limit)
    x = DesignMatrix((design.x.read(slice(None)) @ basis,))
    whitened = replace(design, x=x, terms=("",) * x.column_count, constant=None)
    ((result, groups),) = MixtureSolver([whitened], [remaining_mask], options).solve_members()
    if spec.kind is GroupKind.RANDOM and result.termination != TerminationReason.CONVERGED:
        raise NoMaximumError(
            "The fit found no maximum: the random intercept's variance is too large for the "
            "quadrature, or infinite, as when the terms order the outcomes within every group. Use "
            "jb.fit_conditional, or cluster=.",
            result.log,
        )
    require_converged(result, options.max_iter)
    solution = build_solution(whitened, result, groups._replace(row_mask=row_mask))
    solution = replace(solution, kept_mask=limit.kept_mask, aliases=limit.aliases)
    return solution.change_basis(basis).add_separation(limit.separation, 0.0)


def select_rows(design: Design, options: Options) -> Mask:
    """Return the rows that bear on the likelihood, or raise if they cannot identify the model."""
    assert design.grouping is not None
    present_mask, codes = design.row_data.present_mask, design.grouping.codes[0]
    if design.grouping.spec.kind is not GroupKind.RANDOM:
        return find_informative_rows(design, options.link, present_mask)
    successes, failures = (np.bincount(codes, counts) > 0 for counts in design.response.counts)
    if np.count_nonzero(successes | failures) < 2:
        raise InputError(
            "All rows are in one group, so it has no variance. Omit the random intercept."
        )
    if not (successes & failures).any():
        raise InputError(
            "No group has both outcomes, so the random intercept's variance is undetermined or "
            "infinite. Use coarser groups, or one row for each group and no random intercept."
        )
    return present_mask


def build_solution(design: Design, result: SolverResult, groups: GroupEstimates) -> Solution:
    """Return the solution of the coefficients, with any SD moved to `Solution.groups`."""
    size = len(design.terms)
    groups = groups._replace(joint_inverse=result.inverse, sd=result.params[size:].sum())
    result = result._replace(params=result.params[:size], inverse=result.inverse[:size, :size])
    return replace(Solution.from_result(result, np.ones(size, bool)), groups=groups)
