"""Fit members of a batch by vectorized Newton iterations, in several rounds.

Members whose likelihood becomes flat are checked for separation together. The few that remain stay
pending, for the single-fit solver.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.batch.definition import Batch, to_selection
from jaxbin.batch.driver import BatchDriver, BatchResult, LoadedMembers, WarmStart
from jaxbin.batch.estimates import Estimates
from jaxbin.batch.rounds import FIRST_ROUND, LATER_ROUNDS, Round, RoundSettings
from jaxbin.core.newton import TOLERANCE, StoppingCriteria, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import UNPENALIZED_STEPS
from jaxbin.data.options import Options
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.placement import Placement
from jaxbin.families.binomial import Binomial
from jaxbin.solvers.firth_maxima import (
    UNPENALIZED_FLATNESS,
    condition_on_fixed,
    find_uncertain_members,
    needs_uncertainty_check,
)
from jaxbin.solvers.separation.batch_detection import certify_separation
from jaxbin.solvers.separation.detection import compute_separated_loglik
from jaxbin.solvers.single_fit import compute_null_coef
from jaxbin.solvers.solution import Status


class BatchSolverState:
    """The iteration state of `members`. Arguments named `indices` index that array, not the batch.

    Attributes:
        estimates: The results so far, which are final for the members that are not pending.
        pending_mask: The members that have no result yet.
    """

    def __init__(
        self,
        batch: Batch,
        driver: BatchDriver,
        placement: Placement | None,
        members: IndexArray,
        options: Options,
        settings: RoundSettings,
    ) -> None:
        self.batch, self.driver, self.members, self.options = batch, driver, members, options
        self.row_counts, self.column_count = batch.row_counts[members], len(batch.terms)
        self.objective = options.build_objective(self.column_count, batch.constant)
        self.placement, self.maximize = placement, partial(driver.maximize, self.objective)
        self.settings = settings
        member_count, parameter_count = len(members), self.column_count + len(options.link.shapes)
        self.estimates = Estimates.allocate(member_count, parameter_count)
        self.pending_mask = np.ones(member_count, bool)
        self.params = np.zeros((member_count, parameter_count))
        self.step_norms, self.unpenalized_decrements, self.trials = np.zeros((3, member_count))
        self.active_mask = np.ones(parameter_count, bool)  # Until aliasing is found, all of them.
        self.fixed_mask = options.get_fixed_mask(self.column_count)
        self.fixed_or_shape = self.fixed_mask | (np.arange(parameter_count) >= self.column_count)

    def run_rounds(self, warm_start: WarmStart | None) -> Estimates:
        """Run all rounds and return `self.estimates`. Under L-BFGS every member stays pending."""
        if self.options.solver == "lbfgs":
            return self.estimates
        if warm_start and warm_start.distances is not None:
            self.step_norms[:] = warm_start.distances
        for indices, data in self._load_groups(self.pending_mask):
            self._run_first_round(indices, data, warm_start and warm_start.take(indices))
        can_certify = not (self.options.link.shapes or self.options.ridge or self.fixed_mask.all())
        for round_limits in LATER_ROUNDS:
            for indices, data in self._load_groups(self.pending_mask):
                criteria = self._build_criteria(indices, round_limits)
                self._iterate_members(indices, data, criteria)
                if (is_pending := self.pending_mask[indices]).any() and can_certify:
                    self._resolve_degenerate(indices[is_pending], data.take(is_pending))
        return self.estimates

    def find_search_ranges(self) -> tuple[IndexArray, FloatArray, FloatArray]:
        """Find the finished members that may have another maximum under Firth's penalty.

        Returns:
            Their indices, their null models' parameters, and the parameters that unpenalized
            Newton steps reach from their estimates. Parameters have shape (indices, parameters).
        """
        estimates, unpenalized = self.estimates, Objective(Binomial(self.options.link))
        is_uncertain = estimates.firth & needs_uncertainty_check(
            self.row_counts, self.unpenalized_decrements
        )
        for indices in self._partition_members(is_uncertain):
            host_data = self.batch.generate_data(self.members[indices], self.placement)
            inverses = condition_on_fixed(estimates.inverse[indices], self.fixed_mask)
            is_uncertain[indices] = find_uncertain_members(host_data, inverses)
        origins, targets = estimates.finite_params.copy(), estimates.finite_params.copy()
        criteria = StoppingCriteria(TOLERANCE, UNPENALIZED_FLATNESS, UNPENALIZED_STEPS)
        for indices, data in self._load_groups(is_uncertain):
            null_params = self._compute_null_params(indices, data.compute_totals())
            origins[indices] = np.where(self.fixed_or_shape, origins[indices], null_params)
            active_mask = estimates.inverse[indices].diagonal(axis1=1, axis2=2) > 0
            targets[indices] = self.driver.maximize(
                unpenalized, data, targets[indices], active_mask, self.fixed_or_shape, criteria
            ).params
        return np.flatnonzero(is_uncertain), origins[is_uncertain], targets[is_uncertain]

    def _partition_members(self, mask: Mask) -> Iterable[IndexArray]:
        """Split the masked members into groups for the driver, those closest to convergence first.

        Members with more rows than the driver's layout accepts are omitted.
        """
        indices = np.flatnonzero(mask & (self.row_counts <= self.driver.layout.max_rows))
        indices = indices[np.argsort(self.step_norms[indices], stable=True)]
        return self.driver.layout.partition(indices, self.row_counts[indices])

    def _load_groups(self, mask: Mask) -> Iterator[tuple[IndexArray, LoadedMembers]]:
        """Yield the indices and the data of each group of the masked members."""
        layout = self.driver.layout
        for indices in self._partition_members(mask):
            yield indices, layout.load_members(self.batch.generate_data, self.members[indices])

    def _build_criteria(self, indices: IndexArray, round_limits: Round) -> StoppingCriteria:
        progress = self.trials, self.row_counts, self.estimates.iterations
        return self.settings.build_criteria(round_limits, *(values[indices] for values in progress))

    def _run_first_round(
        self, indices: IndexArray, data: LoadedMembers, warm_start: WarmStart | None
    ) -> None:
        """Initialize the members, take their first steps, and finish those with invalid data."""
        totals = data.compute_totals()
        self.trials[indices] = trials = totals[0].weights  # Its successes plus its failures.
        criteria = self._build_criteria(indices, FIRST_ROUND)
        start, fixed = warm_start.params if warm_start else self.options.start, self.options.fixed
        params = self._compute_null_params(indices, totals) if start is None else start
        self.params[indices] = params if fixed is None else np.where(self.fixed_mask, fixed, params)
        if start is None and self.options.link.shapes:
            self._fit_with_fixed_shapes(indices, data, trials)
        elif start is None:
            criteria = criteria._replace(null_weight=trials)
        self._iterate_members(indices, data, criteria, warm_start)

        # Non-finite data prevent the first step, so only members that took none are inspected.
        is_invalid, is_stalled = ~(trials > 0), np.isinf(self.step_norms[indices])
        if is_stalled.any():
            is_invalid[is_stalled] |= ~data.take(is_stalled).is_finite()
        self._finish_members(indices[is_invalid], np.nan, np.nan, Status.INVALID.code)

    def _compute_null_params(self, indices: IndexArray, totals: tuple[Any, Any]) -> FloatArray:
        """Return the intercept-only models' parameters, given `BatchData.compute_totals`."""
        link, ((successes, failures), offset_totals) = self.options.link, totals
        rates = successes / (successes + failures)
        offsets = 0 if offset_totals is None else offset_totals / self.row_counts[indices]
        beta = compute_null_coef(
            link.fix_shapes(), self.column_count, self.batch.constant, rates, offsets
        )
        return np.hstack([beta, np.tile(link.shapes, (len(beta), 1))])

    def _fit_with_fixed_shapes(
        self, indices: IndexArray, data: LoadedMembers, trials: FloatArray
    ) -> None:
        """Improve the start by fitting the coefficients at the link's initial shapes."""
        criteria = self._build_criteria(indices, LATER_ROUNDS[-1])
        params, criteria = self.params[indices], criteria._replace(null_weight=trials)
        result = self.maximize(data, params, self.active_mask, self.fixed_or_shape, criteria)
        self.params[indices] = result.params

    def _iterate_members(
        self,
        indices: IndexArray,
        data: LoadedMembers,
        criteria: StoppingCriteria,
        warm_start: WarmStart | None = None,
    ) -> None:
        """Continue from `self.params` until `criteria` are met, and record the result."""
        start = self.params[indices]
        result = self.maximize(data, start, self.active_mask, self.fixed_mask, criteria, warm_start)
        self.params[indices], self.step_norms[indices] = result.params, result.scaled_step_norm
        self.estimates.separating_direction[indices] = 0
        self._record_result(indices, result, np.full(indices.size, Status.CONVERGED.code))

    def _resolve_degenerate(self, indices: IndexArray, data: BatchData) -> None:
        """Finish the members whose aliasing or separation can be certified.

        They are refitted without their aliased columns and separated rows.
        """
        link, firth = self.options.link, self.options.firth
        # Fixed terms cannot contribute to separation, so they are treated as an offset. Firth's
        # penalty depends on their columns, so under it they are checked like the others.
        offset_mask = self.fixed_mask & (firth is not True)
        is_certified, separated_rows, kept_mask, beta, limits, direction = certify_separation(
            None if firth is True else link, data, self.params[indices], offset_mask, not firth
        )
        is_separated, remaining = separated_rows.any(axis=1), data.mask_rows(separated_rows)
        separated_loglik = compute_separated_loglik(link, data.response, separated_rows)
        # No refit is needed if every row is separated, or if a Firth fit will replace this one.
        done = is_certified & is_separated & (bool(firth) | ~remaining.present_mask.any(axis=1))
        self._finish_members(
            indices[done], limits[done], separated_loglik[done], Status.SEPARATED.code
        )
        self.estimates.finite_params[indices], self.estimates.separating_direction[indices] = (
            beta,
            direction,
        )
        if (refit_mask := is_certified & ~done).any():
            indices, beta, kept_mask = indices[refit_mask], beta[refit_mask], kept_mask[refit_mask]
            criteria = self._build_criteria(indices, LATER_ROUNDS[-1])
            data = remaining.take(refit_mask)
            result = self.maximize(data, beta, kept_mask, self.fixed_mask, criteria)
            # If the remaining rows are separated too, the next round detects that from here.
            self.params[indices] += result.params - beta
            status = np.where(is_separated, Status.SEPARATED.code, Status.CONVERGED.code)
            result = result._replace(loglik=result.loglik + separated_loglik[refit_mask])
            self._record_result(indices, result, status[refit_mask], limits[refit_mask])

    def _record_result(
        self, indices: IndexArray, result: BatchResult, status: NumericArray, limits: Any = 0.0
    ) -> None:
        """Count the steps of `result`, and finish the converged members with their `status`.

        `limits` is added to the coefficients: 0, ±inf if divergent, or NaN if not estimable.
        """
        self.estimates.iterations[indices] += np.maximum(result.step_count, 0).astype(np.int32)
        is_converged = result.termination == TerminationReason.CONVERGED
        finished, coef = indices[is_converged], (result.params + limits)[is_converged]
        self.estimates.finite_params[finished] = result.params[is_converged]
        self._finish_members(finished, coef, result.loglik[is_converged], status[is_converged])
        self.estimates.inverse[to_selection(indices)] = result.inverse
        self.estimates.inverse[indices[~is_converged]] = np.nan
        self.estimates.penalty[finished] = result.penalty[is_converged]
        self.unpenalized_decrements[finished] = result.unpenalized_decrement[is_converged]
        self.estimates.firth[finished] = self.objective.is_firth

    def _finish_members(self, indices: IndexArray, coef: Any, loglik: Any, status: Any) -> None:
        self.estimates.coef[indices], self.estimates.loglik[indices] = coef, loglik
        self.estimates.status[indices], self.pending_mask[indices] = status, False
