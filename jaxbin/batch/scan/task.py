"""Test many candidate columns, each added separately to one null model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, IndexArray, Mask, NumericArray
from jaxbin.batch.covariance import ExcludedRows, fit_members
from jaxbin.batch.driver import WarmStart
from jaxbin.batch.estimates import Estimates, concatenate_fields
from jaxbin.batch.runner import SolverTask, run_tasks
from jaxbin.batch.scan.candidates import Candidates
from jaxbin.batch.scan.null_distribution import MIN_CORRECTED_STATISTIC, NullModel
from jaxbin.batch.scan.projection import CandidateScores, NullProjection
from jaxbin.batch.scan.rare_candidates import MAX_COLUMNS, MAX_SHARE, RareCandidateSolver
from jaxbin.batch.scan.reader import CandidateReader
from jaxbin.batch.scan.table import ScanResults, build_scan_table
from jaxbin.batch.solver import BatchSolver, allows_warm_start, solve_member
from jaxbin.config import CONFIG
from jaxbin.core import links
from jaxbin.core.objective import compute_score_statistic
from jaxbin.data.arrays import build_member_design
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.errors import InputError
from jaxbin.execution.sources.selection import open_solver_source
from jaxbin.families.binomial import Binomial
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import compute_covariance
from jaxbin.inference.wald import compute_log_p_values
from jaxbin.solvers.rank import compute_column_space
from jaxbin.solvers.solution import Status

TESTS = ("wald", "lr", "score")
# The default with robust errors: the larger p-value of a Wald test and a saddlepoint score test.
GUARDED_WALD = "guarded wald"
_MAX_GUARDED_P_VALUE = 0.2  # A larger Wald p-value is reported without that score test.
_MAX_PROJECTED_COLUMNS, _MAX_PROJECTED_ELEMENTS = 128, 2**25  # A projection copies the design.
_SMOOTH_CONCAVE_LINKS = links.logit, links.probit, links.cloglog, links.loglog


def run_scan(
    model: Model,
    candidates: Candidates,
    options: Options,
    test: str,
    level: float,
    progress: bool | None,
) -> pd.DataFrame:
    """Test every candidate, and return the table of `jaxbin.scan`.

    Args:
        model: The fitted null model, without any candidate.
        candidates: The columns to test.
        options: The options of the candidates' fits.
        test: One of `TESTS`, or `GUARDED_WALD`.
        level: The confidence level of the Wald intervals.
        progress: Whether to show a progress bar.
    """
    null, column_count, excluded = model.solution, len(model.design.terms), None
    dispersion = compute_covariance(model, options).dispersion if test == "score" else 1.0
    # The null model's aliased columns and separated rows remain so with any candidate, so they
    # are removed here.
    estimated_mask = null.inverse.diagonal() > 0
    estimated_mask[column_count:], column_mask = True, estimated_mask[:column_count]
    if not column_mask.any():
        raise InputError(
            "The model predicts every outcome perfectly without any candidate, so nothing is left "
            "to test. Drop the terms that separate the data, or pass firth=True."
        )
    design = model.design.select_columns(column_mask)
    if null.separation is not None:
        offset = np.where(null.separation.row_mask, model.get_predictor(), 0)
        offset = offset if design.offset is None else offset + design.offset
        excluded_rank = int(null.kept_mask.sum() - column_mask.sum())
        full_batch = candidates.build_batch(replace(design, offset=offset))
        excluded = ExcludedRows(full_batch, excluded_rank)
        design = _mask_rows(design, null.separation.row_mask)
    task = _ScanTask(
        design,
        candidates,
        options._replace(start=None),
        null.params[estimated_mask],
        null.inverse[np.ix_(estimated_mask, estimated_mask)],
        null.loglik - null.separated_loglik,
        dispersion,
        test,
        excluded,
    )
    return run_tasks(
        [task],
        lambda parts: build_scan_table(candidates, concatenate_fields(parts), test, level),
        progress,
    )


def _mask_rows(design: Design, rows: Mask) -> Design:
    """Return `design` with a weight of zero in the masked `rows`."""
    counts = design.row_data.mask_rows(rows).response._asdict()
    return replace(design, response=replace(design.response, **counts))


@dataclass
class _ScanTask(SolverTask):
    """The `BatchTask` of a scan. Its members are the candidates.

    A candidate is incomplete if it is missing in a row of `design`. Its null model is then
    refitted on its own rows.
    """

    design: Design  # The null model's, without aliased columns or separated rows.
    candidates: Candidates
    options: Options
    null_params: FloatArray
    null_inverse: FloatArray
    null_loglik: float
    null_dispersion: float
    test: str
    excluded: ExcludedRows | None

    def compute_outputs(self, members: IndexArray) -> ScanResults:
        inspection = self._reader.inspect_candidates(members)
        counts, is_incomplete, is_invalid = inspection[:3]
        if self.test == "score":
            results = self._run_score_tests(members, counts, is_incomplete, is_invalid)
        else:
            results, is_done = self._test_rare_candidates(members, counts, inspection.entry_counts)
            if (indices := np.flatnonzero(~(is_done | is_invalid))).size:
                arguments: Any = (values[indices] for values in (members, *inspection[:3]))
                for field, values in zip(results, self._run_fitted_tests(*arguments), strict=True):
                    field[indices] = values
        for values in (results.estimate, results.std_error, results.statistic, results.log_p_value):
            values[is_invalid] = np.nan
        results.status[is_invalid], results.firth[is_invalid] = Status.INVALID.code, False
        return results

    def _run_score_tests(
        self, members: IndexArray, counts: FloatArray, is_incomplete: Mask, is_invalid: Mask
    ) -> ScanResults:
        """Return score tests, with saddlepoint corrections of the small p-values."""
        nulls = self._fit_null_models(members, is_incomplete)
        statistic = self._compute_score_statistics(members, nulls, is_incomplete)
        statistic = np.abs(statistic / self.null_dispersion)
        log_p, nans = compute_log_p_values(np.sqrt(statistic)), np.full(len(members), np.nan)
        selected_mask = (statistic >= MIN_CORRECTED_STATISTIC) & ~is_invalid
        for index, values, null in self._read_with_nulls(members, selected_mask, nulls):
            log_p[index] = null.correct_score_test(values, statistic[index])
        return ScanResults(
            nans, nans, statistic, log_p, nulls.df, nulls.status, nulls.firth, counts
        )

    def _test_rare_candidates(
        self, members: IndexArray, counts: FloatArray, entry_counts: FloatArray
    ) -> tuple[ScanResults, Mask]:
        """Return results, and a mask of those that are valid: the fits of `RareCandidateSolver`."""
        estimate, std_error, gain = np.full((3, len(members)), np.nan)
        is_fitted, firth = np.zeros((2, len(members)), bool)
        is_rare = entry_counts <= MAX_SHARE * len(self.design.x)
        solver = self._rare_solver if is_rare.any() else None
        if solver and (is_rare := entry_counts <= solver.max_entries).any():
            fits = solver(*self._reader.read_sparse(members, is_rare))
            for field, values in zip(
                (is_fitted, estimate, std_error, gain, firth), fits, strict=True
            ):
                field[is_rare] = values
        df = np.full(len(members), self.options.variance.resolve_df())
        statistic, log_p = self._compute_tests(estimate, std_error, 2 * np.maximum(gain, 0), df)
        is_separated = firth & (self.options.firth is not True)
        status = np.where(is_separated, Status.SEPARATED.code, Status.CONVERGED.code).astype(
            np.int8
        )
        return ScanResults(
            estimate, std_error, statistic, log_p, df, status, firth, counts
        ), is_fitted

    def _compute_tests(
        self, estimate: FloatArray, std_error: FloatArray, lr_statistic: Any, df: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the statistics and the log p-values of Wald or likelihood-ratio tests."""
        if self.test != "lr":
            return estimate / std_error, compute_log_p_values(np.abs(estimate / std_error), df)
        statistic = np.where(np.isnan(estimate), np.nan, lr_statistic)
        return statistic, compute_log_p_values(np.sqrt(statistic))

    def _run_fitted_tests(
        self, members: IndexArray, counts: FloatArray, is_incomplete: Mask, is_invalid: Mask
    ) -> ScanResults:
        """Fit each candidate's model, and return Wald or likelihood-ratio tests."""
        column, start = len(self.design.terms), self._compute_warm_start(members)
        fits, dispersion = fit_members(self.solver, members, start, self.excluded)
        estimate, std_error = fits.coef[:, column].copy(), fits.se[:, column].copy()
        lr_statistic = None
        if self.test == "lr":
            lr_statistic = self._compute_lr_statistics(members, fits, is_incomplete) / dispersion
        statistic, log_p = self._compute_tests(estimate, std_error, lr_statistic, fits.df)
        if self.test == GUARDED_WALD:
            selected_mask = (log_p < math.log(_MAX_GUARDED_P_VALUE)) & ~is_invalid
            nulls = self._fit_null_models(members, is_incomplete & selected_mask)
            for index, values, null in self._read_with_nulls(members, selected_mask, nulls):
                log_p[index] = max(log_p[index], null.compute_robust_log_p_value(values))
        return ScanResults(
            estimate, std_error, statistic, log_p, fits.df, fits.status, fits.firth, counts
        )

    def _compute_lr_statistics(
        self, members: IndexArray, fits: Estimates, is_incomplete: Mask
    ) -> FloatArray:
        """Return twice each candidate's increase in the log-likelihood, including any penalty."""
        null_objective = self._fit_null_models(members, is_incomplete & ~fits.firth).loglik
        if fits.firth.any():
            # Firth's penalty must include the candidate's column, so fix its coefficient at zero.
            fixed = np.where(np.arange(fits.coef.shape[1]) == len(self.design.terms), 0, np.nan)
            options = self.solver.options._replace(firth=True, fixed=fixed)
            null_objective[fits.firth] = self.solver(members[fits.firth], options).objective
        return np.maximum(2 * (fits.objective - null_objective), 0)

    def _read_with_nulls(
        self, members: IndexArray, selected_mask: Mask, nulls: Estimates
    ) -> Iterator[tuple[int, NumericArray, NullModel]]:
        """Yield each selected candidate's index, its values, and the null model on its rows.

        A candidate whose null model cannot be fitted is skipped.
        """
        indices = np.flatnonzero(selected_mask)
        for block, values, missing_mask in self._reader.read_blocks(members[indices]):
            for row, index in enumerate(indices[block].tolist()):
                if missing_mask is None or not missing_mask[row].any():
                    yield index, values[row], self._null_model
                    continue
                design, params = _mask_rows(self.design, missing_mask[row]), nulls.coef[index]
                if np.isfinite(params).all():
                    yield index, values[row], self._build_null_model(design, params)
                elif (null := solve_member(design, self._null_solver.options)).failure is None:
                    eta = Model(
                        design, self.options.link, null, assume_unchanged=True
                    ).get_predictor()
                    yield index, values[row], NullModel(design, self.options.link, eta, null.shapes)

    @property
    def _reader(self) -> CandidateReader:
        return CandidateReader(self.candidates, self.design)

    @cached_property
    def _null_model(self) -> NullModel:
        """The null model that all complete candidates share."""
        return self._build_null_model(self.design, self.null_params)

    def _build_null_model(self, design: Design, params: FloatArray) -> NullModel:
        beta, shapes = np.split(params, [len(design.terms)])
        return NullModel(design, self.options.link, design.row_data.compute_predictor(beta), shapes)

    @cached_property
    def solver(self) -> BatchSolver:
        """Fits the model with each candidate added, starting from the null model."""
        start = WarmStart(np.insert(self.null_params, len(self.design.terms), 0))
        return BatchSolver(self.candidates.build_batch(self.design), self.options, start)

    @cached_property
    def _null_solver(self) -> BatchSolver:
        """Fits the unpenalized null model on each candidate's non-missing rows."""
        batch = self.candidates.build_batch(self.design, adds_candidate=False)
        return BatchSolver(batch, self.options._replace(firth=False), WarmStart(self.null_params))

    @cached_property
    def _projection(self) -> NullProjection | None:
        """The null model's projection, or None unless it is the fastest way to use its weights."""
        options, data = self.options, self.design.row_data
        max_columns = min(_MAX_PROJECTED_COLUMNS, _MAX_PROJECTED_ELEMENTS / data.row_count)
        if options.devices.is_accelerated or options.link.shapes or data.column_count > max_columns:
            return None
        return NullProjection.from_null_model(options.link, data, self.null_params)

    @cached_property
    def _rare_solver(self) -> RareCandidateSolver | None:
        """The solver of rare candidates, or None if the link or the errors need every row."""
        options, design = self.options, self.design
        needs_rows = not all(
            options.variance.resolve_defaults(design.sampling_design, firth).is_inverse_information(
                firth
            )
            for firth in (False, True)
        )
        is_smooth = options.link.function in _SMOOTH_CONCAVE_LINKS
        is_faster = len(design.x) >= CONFIG.min_rare_scan_rows and len(design.terms) <= MAX_COLUMNS
        if (
            needs_rows
            or self.test == GUARDED_WALD
            or not (is_smooth and is_faster and self._projection)
        ):
            return None
        return RareCandidateSolver(design.row_data, self.null_params, self._projection, options)

    def _project_candidates(self, members: IndexArray) -> CandidateScores:
        assert self._projection is not None
        blocks = self._reader.read_blocks(members, keeps_sparse=True)
        return concatenate_fields([self._projection(values, mask) for _, values, mask in blocks])

    def _compute_warm_start(self, members: IndexArray) -> WarmStart | None:
        """Return the parameters and the inverse information after each candidate's first step."""
        if not (
            self.solver.driver.has_shared_on_host
            and allows_warm_start(self.options)
            and self._projection
        ):
            return None
        scores, transform = self._project_candidates(members), np.eye(len(self.design.terms) + 1)
        transform[:-1, :-1] = self._projection.whitener.T
        params = np.append(self.null_params, 0) + scores.first_steps @ transform
        return WarmStart(
            params,
            np.pad(self.null_inverse, (0, 1)),
            scores.unit_steps @ transform,
            np.abs(scores.first_steps[:, -1]),
        )

    def _fit_null_models(self, members: IndexArray, refit_mask: Mask) -> Estimates:
        """Return each candidate's null model: the shared one, or a refit if in `refit_mask`."""
        nulls = Estimates.allocate(len(members), self.null_params.size)
        nulls.coef[:], nulls.loglik[:] = self.null_params, self.null_loglik
        nulls.status[:] = Status.CONVERGED.code
        if refit_mask.any():
            nulls.put(refit_mask, self._null_solver(members[refit_mask]))
        return nulls

    def _compute_score_statistics(
        self, members: IndexArray, nulls: Estimates, is_incomplete: Mask
    ) -> FloatArray:
        """Return each candidate's Rao statistic at its null model, before any dispersion."""
        driver, row_counts = self.solver.driver, self.solver.batch.row_counts[members]
        params = np.insert(nulls.coef, len(self.design.terms), 0, axis=1)
        statistics, family = np.full(len(members), np.nan), Binomial(self.options.link)
        if (indices := np.flatnonzero(~is_incomplete)).size and self._projection:
            scores = self._project_candidates(members[indices])
            statistics[indices] = np.where(scores.unit_steps[:, -1] > 0, scores.z**2, np.nan)
        indices = np.flatnonzero(np.isnan(statistics) & (row_counts <= driver.layout.max_rows))
        for group in driver.layout.partition(indices, row_counts[indices]):
            data = self.solver.read_data(members[group])
            statistics[group] = driver.compute_score_statistics(family, data, params[group])
        for index in np.flatnonzero(np.isnan(statistics) & np.isfinite(nulls.loglik)):
            statistics[index] = self._compute_single_score_statistic(members[index])
        return statistics

    def _compute_single_score_statistic(self, member: int) -> float:
        """Return one candidate's Rao statistic in an orthogonal basis, or NaN if it is aliased.

        This handles what the batched computation cannot: too many rows, a separated or
        rank-deficient null model, or a candidate that is nearly collinear with other columns.
        """
        design, batch_data = self.design, self.solver.read_data(np.array([member]))
        data = batch_data.get_member(0)
        values = data.x.parts[-1][data.present_mask]
        if not np.isfinite(values).all() or (design.constant and (values == values[0]).all()):
            return np.nan
        null_data = batch_data._replace(member_x=None)
        null_design = build_member_design(null_data, design.terms, design.constant)
        null = solve_member(null_design, self._null_solver.options)
        null_eta = data._replace(x=design.x).compute_predictor(null.coef)
        data = data if null.separation is None else data.mask_rows(null.separation.row_mask)
        kept_mask, whitener, _ = compute_column_space(data.x, data.present_mask)
        if not kept_mask[-1]:
            return np.nan
        data = data._replace(x=data.x.change_basis(whitener), offset=null_eta)
        params = np.r_[np.zeros(data.x.column_count), null.shapes]
        source = open_solver_source(data, self.options.devices.create_placement())
        return float(compute_score_statistic(Binomial(self.options.link), source, params))
