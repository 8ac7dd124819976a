"""Estimate a link's shape parameters, starting from a fit in which they were fixed."""

import numpy as np
lazy from scipy.linalg import block_diag

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.core.newton import TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.execution.link_evaluation import compute_link_gradients
from jaxbin.execution.placement import Placement
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.streaming import StreamedRows
from jaxbin.solvers.convergence_checks import NoMaximumError
from jaxbin.solvers.preconditioning import compute_covariance_root, resume_fit
from jaxbin.solvers.solution import Solution
from jaxbin.solvers.state import Problem, SolverResult

MAX_ATTEMPTS = 4


def estimate_shapes(
    design: Design, options: Options, placement: Placement | None, initial_fit: Solution
) -> Solution:
    """Estimate coefficients and shapes jointly, from `initial_fit`, which has only coefficients.

    A shape that no row identifies keeps its starting value: for example, the upper shape of
    Stukel's link when events are rare.

    Raises:
        NoMaximumError: The fit does not converge, or the set of identified shapes keeps changing.
    """
    link, column_count, separation = options.link, design.x.column_count, initial_fit.separation
    rows = design.row_data if design.stream is None else design.stream.row_source
    if separation is not None:
        rows = separation.mask_rows(rows)
    params = np.r_[initial_fit.params, link.shapes]
    fixed_mask = options.get_fixed_mask(column_count)
    if options.fixed is not None:
        params[fixed_mask] = options.fixed[fixed_mask]
    problem = Problem(options.build_objective(column_count, design.constant), rows, placement)
    result = SolverResult(
        TerminationReason.RUNNING, params, initial_fit.loglik, initial_fit.inverse, initial_fit.log
    )
    # Each root is a matrix square root of an approximate inverse information: a preconditioner.
    coef_root, shape_mask = (
        compute_covariance_root(initial_fit),
        _find_identified_in_rows(link, rows, params),
    )
    for _ in range(MAX_ATTEMPTS):  # Which shapes are identified depends on the linear predictors.
        shape_root = np.eye(shape_mask.size)[:, shape_mask] / np.sqrt(rows.row_count)
        root = block_diag(coef_root, shape_root)
        resumed = resume_fit(problem, result.params, root, 0.0, options.max_iter, fixed_mask)
        result = result.continue_with(resumed)
        previous_mask, shape_mask = shape_mask, _find_identified_in_rows(link, rows, result.params)
        if is_stable := np.array_equal(previous_mask, shape_mask):
            break
    has_free_params = (root.any(axis=1) & ~fixed_mask).any()
    if not is_stable or (result.termination != TerminationReason.CONVERGED and has_free_params):
        raise build_shapes_error(link, result)
    is_firth = problem.objective.is_firth
    solution = Solution.from_result(result, initial_fit.kept_mask, initial_fit.aliases, is_firth)
    return solution.add_separation(separation, initial_fit.separated_loglik)


def build_shapes_error(link: Link, result: SolverResult) -> NoMaximumError:
    """Return the error for a `result` that is not a maximum in the shapes of `link`."""
    return NoMaximumError(
        f"The data do not determine the shapes of link {link.name!r} "
        f"({', '.join(link.shape_names)}): no maximum was found in {result.step_count} "
        "iterations. Use other starting values for the shapes, or fix some of them.",
        result.log,
    )


def find_identified_shapes(link: Link, eta: FloatArray, shapes: FloatArray) -> Mask:
    """Return the mask of the shapes for which the link's gradient at some `eta` is nonzero."""
    return np.asarray(compute_link_gradients(link, eta, shapes)[:, 1:].any(axis=(0, 2)))


def _find_identified_in_rows(link: Link, rows: RowData | StreamedRows, params: FloatArray) -> Mask:
    def find_in_block(block: RowData) -> Mask:
        eta = block.compute_predictor(params[: block.column_count])[block.present_mask]
        return find_identified_shapes(link, eta, params[block.column_count :])

    return rows.fold(find_in_block, np.logical_or)
