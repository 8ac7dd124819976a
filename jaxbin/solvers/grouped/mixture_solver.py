"""Maximize the likelihoods of `mixtures` for several designs at once, by the common Newton step."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask
from jaxbin.core import newton
from jaxbin.core.links import Link
from jaxbin.core.newton import TerminationReason
from jaxbin.data.design import Design
from jaxbin.data.groups import GroupKind
from jaxbin.data.options import Options
from jaxbin.execution.group_chunks import Backend
from jaxbin.execution.link_evaluation import approximate_quantile
from jaxbin.execution.member_steps import MemberStates
from jaxbin.execution.scheduler import check_cancelled
from jaxbin.families.binomial import Binomial
from jaxbin.solvers.grouped.mixture_chunks import GroupResults, MixtureChunk
from jaxbin.solvers.grouped.mixtures import GroupLikelihood
from jaxbin.solvers.grouped.stacked_rows import ChunkSelector, StackedRows
from jaxbin.solvers.solution import GroupEstimates
from jaxbin.solvers.state import SolverResult

NODE_COUNTS = (5, 11, 21, 41, 81, 161)
# The estimates have stopped moving if doubling the nodes moves them this few standard errors. The
# error after that doubling is about the square of it.
_MAX_MOVEMENT, _MAX_FINAL_MOVEMENT = 3e-4, 0.1
_TOLERANCE, _COARSE_TOLERANCE = 3 * newton.TOLERANCE, 1e-3
# With too few nodes the Hessian is inaccurate, so slow convergence ends a stage.
_MAX_COARSE_ITERATIONS, _MAX_STAGE_ITERATIONS = 25, 6
_MAX_ZERO_SD, _MAX_SD = 1e-5, 100.0
_MAX_SHAPE_STEP = 0.1  # In a stage that follows two others and does not converge.
_FLATNESS = 1e-9
_DIFFERENCE_STEP = 1e-4  # In the linear predictor.


class MixtureSolver:
    """Fits the rows in `row_masks` of `designs`, which have the same terms and kind of groups."""

    def __init__(
        self, designs: Sequence[Design], row_masks: Sequence[Mask], options: Options
    ) -> None:
        assert designs[0].grouping is not None
        self._designs, self._row_masks, self._options = designs, row_masks, options
        self._spec, self._backend = (
            designs[0].grouping.spec,
            Backend(options.devices.create_placement()),
        )
        self._is_random, self._column_count = (
            self._spec.kind is GroupKind.RANDOM,
            len(designs[0].terms),
        )
        self._rows = rows = StackedRows.from_designs(designs, self._spec.kind)
        with self._backend.enter_scope():
            self._selector = ChunkSelector(rows, np.concatenate(row_masks), self._backend)
            chunks = self._selector.all_chunks
            chunk_squares = self._backend.map_chunks(MixtureChunk.sum_squares, chunks)
        squares = np.zeros((len(designs), self._column_count + 1))
        modes = np.zeros(rows.group_starts[-1])
        for chunk, sums in zip(chunks, chunk_squares, strict=True):
            squares[chunk.members] += sums
            modes[chunk.groups] = chunk.initial_modes
        # The root mean square of each column, and 1 for any shapes and SD.
        auxiliary = np.ones((len(designs), len(options.link.shapes) + self._is_random))
        self._scales = np.hstack([np.sqrt(squares[:, :-1] / squares[:, -1:]), auxiliary])
        self._results = GroupResults(modes, np.zeros((modes.size, self._scales.shape[1])))

    def solve_members(
        self, start: FloatArray | None = None, free_mask: Mask | bool = True
    ) -> list[tuple[SolverResult, GroupEstimates]]:
        """Return each member's result. The parameters of a random intercept end with its SD.

        A link with shapes needs a `start`, of shape (members, parameters). The parameters outside
        `free_mask` keep their values in it.
        """
        with self._backend.enter_scope(), np.errstate(all="ignore"):
            params = np.zeros(self._scales.shape) if start is None else start
            if self._is_random and start is None:
                params = _build_random_starts(self._designs, self._rows, self._options.link)
            trials = np.array([sum(design.response.totals) for design in self._designs])
            states, all_mask = MemberStates(params, trials, free_mask), np.ones(len(params), bool)
            node_counts = np.zeros(len(params), int)
            if self._is_random:
                node_counts = self._refine_quadrature(states)
            else:
                self._run_stage(states, all_mask, 0, _TOLERANCE, self._options.max_iter)
            return self._collect_results(states, node_counts)

    def _refine_quadrature(self, states: MemberStates) -> IndexArray:
        """Fit with more and more nodes, or with those requested. Return each member's number."""
        max_iter, requested = self._options.max_iter, self._spec.quadrature_points
        first_count, *later_counts = NODE_COUNTS
        active_mask, node_counts = np.ones(len(states), bool), np.zeros(len(states), int)
        self._run_stage(
            states,
            active_mask,
            first_count,
            _COARSE_TOLERANCE,
            min(max_iter, _MAX_COARSE_ITERATIONS),
        )
        active_mask &= states.inverse.any(axis=(1, 2))  # Otherwise the design is singular.
        for node_count in [requested] if requested else later_counts:
            previous, node_counts[active_mask] = states.params, node_count
            pending_mask = active_mask.copy()
            if node_count >= later_counts[0]:
                self._run_stage(
                    states,
                    active_mask,
                    node_count,
                    _TOLERANCE,
                    min(max_iter, _MAX_STAGE_ITERATIONS),
                )
                pending_mask &= states.termination != TerminationReason.CONVERGED
            if requested or node_count == later_counts[-1]:
                limit = min(max_iter, 2 * _MAX_COARSE_ITERATIONS)
                self._run_stage(
                    states, pending_mask, node_count, _TOLERANCE, limit, uses_differences=True
                )
            errors = np.sqrt(states.inverse.diagonal(axis1=1, axis2=2))
            movement = (abs(abs(states.params) - abs(previous)) / errors).max(
                axis=1, where=states.free_mask, initial=0
            )
            active_mask &= pending_mask | ~(movement <= _MAX_MOVEMENT)
            if node_count > later_counts[0]:  # More nodes do not stop shapes from diverging.
                shape_steps = (states.params - previous)[:, self._column_count : -1]
                active_mask &= ~(pending_mask & (abs(shape_steps) > _MAX_SHAPE_STEP).any(axis=1))
            if not active_mask.any():
                break
        is_unsettled = active_mask & ~(movement <= _MAX_FINAL_MOVEMENT) & (not requested)
        states.termination[is_unsettled | (abs(states.params[:, -1]) > _MAX_SD)] = (
            TerminationReason.STALLED
        )
        return node_counts

    def _run_stage(
        self,
        states: MemberStates,
        member_mask: Mask,
        node_count: int,
        tolerance: float,
        max_iter: int,
        uses_differences: bool = False,
    ) -> None:
        def compute_derivatives(params: FloatArray, active_mask: Mask) -> tuple[FloatArray, ...]:
            check_cancelled()
            loglik, score, hessian = self._evaluate_members(params, active_mask, node_count)
            if uses_differences:
                hessian = self._difference_scores(params, active_mask, node_count)
            return loglik, score, -hessian

        criteria = newton.StoppingCriteria(tolerance, _FLATNESS, max_iter)
        states.maximize_members(compute_derivatives, member_mask, self._scales, criteria)

    def _difference_scores(
        self, params: FloatArray, active_mask: Mask, node_count: int
    ) -> FloatArray:
        """Return the Hessians by central differences, which include the motion of the nodes."""
        columns, kept = [], GroupResults(*map(np.copy, self._results))
        for index, unit in enumerate(np.eye(params.shape[1])):
            steps = _DIFFERENCE_STEP / self._scales[:, [index]]
            high, low = (
                self._evaluate_members(params + sign * steps * unit, active_mask, node_count)[1]
                for sign in (1, -1)
            )
            columns.append((high - low) / (2 * steps))
        self._results = kept
        hessians = np.stack(columns, axis=1)
        return (hessians + hessians.mT) / 2

    def _evaluate_members(
        self, params: FloatArray, active_mask: Mask, node_count: int
    ) -> tuple[FloatArray, ...]:
        """Return the active members' log-likelihoods, scores and Hessians."""
        chunks = self._selector.select_chunks(active_mask, node_count)
        totals = (
            np.zeros(len(params)),
            np.zeros(params.shape),
            np.zeros((*params.shape, params.shape[1])),
        )
        likelihood = GroupLikelihood(self._spec.kind, Binomial(self._options.link))
        params = np.where(active_mask[:, None], params, 0.0)
        results = self._backend.map_chunks(
            lambda c: c.evaluate_members(
                likelihood, node_count, params, active_mask, self._results
            ),
            chunks,
        )
        for chunk, sums in zip(chunks, results, strict=True):
            for total, values in zip(totals, sums, strict=True):
                total[chunk.members] += values
        return totals

    def _collect_results(
        self, states: MemberStates, node_counts: IndexArray
    ) -> list[tuple[SolverResult, GroupEstimates]]:
        (modes, scores), results = self._results, []
        for member, groups in enumerate(slice(*pair) for pair in pairwise(self._rows.group_starts)):
            result = SolverResult(
                TerminationReason(states.termination[member]), *states.get_result(member)
            )
            estimates = GroupEstimates(
                self._row_masks[member], scores=scores[groups], modes=modes[groups]
            )
            if self._is_random:  # The likelihood is even in the SD.
                sd, signs = result.params[-1], np.ones(result.params.size)
                signs[-1] = math.copysign(1, sd)
                params = np.r_[result.params[:-1], abs(sd) * (abs(sd) > _MAX_ZERO_SD)]
                result = result._replace(
                    params=params, inverse=result.inverse * np.outer(signs, signs)
                )
                estimates = estimates._replace(
                    scores=scores[groups] * signs,
                    modes=modes[groups] * signs[-1],
                    node_count=int(node_counts[member]),
                )
            results.append((result, estimates))
        return results


def _build_random_starts(designs: Sequence[Design], rows: StackedRows, link: Link) -> FloatArray:
    """Return each member's intercept and SD that roughly fit its groups' first two moments."""
    starts, group_counts = rows.group_starts[:-1], np.diff(rows.group_starts)
    successes, failures = (np.bincount(rows.codes, c, rows.group_starts[-1]) for c in rows.response)
    trials, params = successes + failures, np.zeros((len(designs), len(rows.x) + 1))
    sum_groups = partial(np.add.reduceat, indices=starts)
    rate = (sum_groups(successes) + 0.5) / (sum_groups(trials) + 1)
    variance, residuals = rate * (1 - rate), successes - rate.repeat(group_counts) * trials
    excess = sum_groups(residuals**2) / variance - sum_groups(trials)
    correlation = np.clip(excess / (sum_groups(trials * (trials - 1)) + 1), 0.01, 0.6)
    low, eta, high = approximate_quantile(link, rate + variance * np.c_[[-0.1, 0, 0.1]])
    params[:, -1] = np.minimum(5 * (high - low) * np.sqrt(correlation / variance), 2.0)
    if (constant := designs[0].constant) is not None:
        offsets = [0.0 if design.offset is None else design.offset.mean() for design in designs]
        params[:, constant.column] = (eta - offsets) / constant.value
    return params
