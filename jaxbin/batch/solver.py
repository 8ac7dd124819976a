"""Fit the members of a batch: vectorized where possible, and otherwise by single fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from jaxbin.array_types import IndexArray
from jaxbin.batch.definition import Batch
from jaxbin.batch.device_solver import can_solve_on_device, solve_on_device
from jaxbin.batch.driver import BatchDriver, WarmStart
from jaxbin.batch.estimates import Estimates
from jaxbin.batch.rounds import RoundSettings
from jaxbin.batch.solver_state import BatchSolverState
from jaxbin.core.penalties import MIN_RESTART_GAIN, RESTART_FRACTIONS
from jaxbin.data.arrays import build_member_design
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import ConvergenceError, InputError
from jaxbin.execution import scheduler
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.link_evaluation import tabulate_link
from jaxbin.solvers.preconditioning import find_common_basis
from jaxbin.solvers.single_fit import solve_model
from jaxbin.solvers.solution import Solution, Status


class BatchSolver:
    """Fits any subset of the members of `batch`.

    Args:
        batch: The members' terms and data.
        options: The default options of each call.
        warm_start: A start for all members. It is used only if `allows_warm_start(options)`.
        needs_covariance: If false, the iterations stop earlier, and only the coefficients are
            fully accurate.
    """

    def __init__(
        self,
        batch: Batch,
        options: Options,
        warm_start: WarmStart | None = None,
        needs_covariance: bool = True,
    ) -> None:
        self.batch, self.options, self.warm_start = batch, options, warm_start
        self.needs_covariance, self.placement = needs_covariance, options.devices.create_placement()
        example = batch.example or self.read_data(np.arange(1))
        self.sampling_design = example.sampling_design
        # A change of basis would mix the fixed coefficients with the free ones.
        basis = find_common_basis(example) if options.fixed is None else None
        self.driver = BatchDriver(example, batch.row_counts, basis, self.placement)

    @cached_property
    def constrained(self) -> BatchSolver:
        """A solver of the same batch without a change of basis, so a call can fix any parameter."""
        fixed = np.full(len(self.batch.terms) + len(self.options.link.shapes), np.nan)
        return BatchSolver(self.batch, self.options._replace(fixed=fixed), needs_covariance=False)

    def read_data(self, members: IndexArray) -> BatchData:
        """Return the data of `members`, on the host."""
        return self.batch.generate_data(members, self.placement)

    def build_design(self, member: int) -> Design:
        """Return the `Design` for a single fit of `member`."""
        if self.batch.build_design is not None:
            return self.batch.build_design(member)
        data = self.read_data(np.array([member]))
        return build_member_design(data, self.batch.terms, self.batch.constant)

    def __call__(
        self, members: IndexArray, options: Options | None = None, start: WarmStart | None = None
    ) -> Estimates:
        """Fit `members`, and return their estimates with the inverse information as covariance.

        Args:
            members: Indices into the batch.
            options: Overrides `self.options` for this call.
            start: Overrides `self.warm_start` for these members, wherever the CPU would use that.
        """
        options = options or self.options
        return self.fit_on_device(
            members, options, partial(self.fit_in_rounds, options=options, start=start)
        )

    def fit_on_device(
        self,
        members: IndexArray,
        options: Options,
        fit_others: Callable[[IndexArray], Estimates],
        variance: CovarianceOptions | None = None,
    ) -> Estimates:
        """Fit those of `members` that `solve_on_device` can, and the rest with `fit_others`.

        `variance` is passed to the former. The result's coefficients and covariances may be
        read-only.
        """
        if not can_solve_on_device(self.driver, self.batch, options, len(members)):
            return fit_others(members)
        options, warm_start = self._resolve_start(options)
        arguments = options, self._build_settings(options), warm_start, variance
        estimates, is_pending = solve_on_device(self.driver, self.batch, members, *arguments)
        if (indices := np.flatnonzero(is_pending)).size:
            estimates = estimates.make_writable()
            estimates.put(indices, fit_others(members[indices]))
        return estimates

    def fit_in_rounds(
        self, members: IndexArray, options: Options, start: WarmStart | None = None
    ) -> Estimates:
        """As `__call__`, but with the members regrouped on the host after each round."""
        requested, (options, warm_start) = options, self._resolve_start(options)
        warm_start = warm_start and (start or warm_start)
        state = self._create_state(members, options)
        estimates = state.run_rounds(warm_start)
        if options.firth is True and options.searches_maxima:
            self._find_highest_maxima(state)
        rate = options.link.natural_response
        if rate is not None and np.isnan(rate) and not state.fixed_mask[-1]:
            self._reopen_boundary_members(state)
        for index in np.flatnonzero(state.pending_mask).tolist():
            estimates.put_solution(index, solve_member(self.build_design(members[index]), options))
        is_separated = (estimates.status == Status.SEPARATED.code) & ~estimates.firth
        if options.firth == "fallback" and is_separated.any():
            penalized = self(members[is_separated], requested._replace(firth=True))
            penalized.status[penalized.status == Status.CONVERGED.code] = Status.SEPARATED.code
            estimates.put(is_separated, penalized)
        return estimates

    def _resolve_start(self, options: Options) -> tuple[Options, WarmStart | None]:
        if self.warm_start and allows_warm_start(options):
            return options._replace(start=self.warm_start.params), self.warm_start
        return options, None

    def _build_settings(self, options: Options) -> RoundSettings:
        is_firth = options.firth is True
        multiplier = 2 if is_firth or self.driver.has_expensive_hessian else 1
        return RoundSettings(
            options.max_iter,
            multiplier,
            bool(options.is_penalized),
            self.needs_covariance or is_firth,
        )

    def _create_state(self, members: IndexArray, options: Options) -> BatchSolverState:
        return BatchSolverState(
            self.batch, self.driver, self.placement, members, options, self._build_settings(options)
        )

    def _reopen_boundary_members(self, state: BatchSolverState) -> None:
        """Mark as pending the finished members that fit better with no natural response."""
        options, indices = state.options, np.flatnonzero(~state.pending_mask)
        fixed = None if options.fixed is None else options.fixed[:-1]
        options = options._replace(
            link=options.link.add_natural_response(0.0), start=None, fixed=fixed
        )
        if indices.size:
            at_zero = self._create_state(state.members[indices], options).run_rounds(None)
            state.pending_mask[indices] = at_zero.objective > state.estimates.objective[indices]

    def _find_highest_maxima(self, state: BatchSolverState) -> None:
        """Restart the Firth fits that may have several maxima, and keep the highest in `state`.

        This is `firth_maxima.find_highest_maximum` for the members that `state` has finished.
        """
        indices, origins, targets = state.find_search_ranges()
        for fraction in RESTART_FRACTIONS if indices.size else ():
            restart = self._create_state(state.members[indices], state.options)
            estimates = restart.run_rounds(WarmStart(origins + fraction * (targets - origins)))
            is_higher = estimates.objective > state.estimates.objective[indices] + MIN_RESTART_GAIN
            state.estimates.put(indices[is_higher], estimates.take(is_higher))


def allows_warm_start(options: Options) -> bool:
    """Return whether the objective is concave, so that the start cannot change the result.

    Otherwise there may be several maxima, and a member must start where its single fit would.
    """
    return options.firth is not True and tabulate_link(options.link).is_concave


def solve_member(design: Design, options: Options) -> Solution:
    """Fit one member with the single-fit solver.

    An `InputError` or `ConvergenceError` is not raised, but stored in `Solution.failure`.
    """
    scheduler.check_cancelled()
    try:
        design.require_usable()
        solution = solve_model(design, options)
        if options.firth == "fallback" and solution.separation is not None:
            solution = replace(
                solve_model(design, options._replace(firth=True)), used_firth_fallback=True
            )
    except (InputError, ConvergenceError) as error:
        return Solution.from_error(design.x.column_count, len(options.link.shapes), error)
    return replace(solution, shares_coding=True)
