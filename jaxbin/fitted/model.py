"""A design with its solution, and the cached per-row values that most statistics start from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.links import LINEAR, Link
from jaxbin.core.protocols import scale_response
from jaxbin.data.bioassay import find_controls
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.data.response import compute_proportion_loglik
from jaxbin.data.variables.classification import Variables
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix, to_castable
from jaxbin.execution.link_evaluation import compute_log_probabilities
from jaxbin.execution.placement import Devices
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.base import add_pytrees
from jaxbin.execution.sources.uncompiled import split_row_blocks
from jaxbin.execution.threads import map_parallel
from jaxbin.families import get_family
from jaxbin.fitted.evaluation_data import AtSettings, EvaluationData
from jaxbin.fitted.score_sums import InMemoryScoreSums, ScoreSums, open_score_sums
from jaxbin.solvers.single_fit import solve_model
from jaxbin.solvers.solution import Solution

# Returns means of shape (groups, ...), and a mask of the design columns that they depend on.
type GroupMeasure = Callable[[Model, EvaluationData], tuple[FloatArray, Any]]


@dataclass(frozen=True)
class FittedValues:
    """The fitted probabilities of the rows used. A separated row has its limit, 0 or 1."""

    log_probabilities: FloatArray  # log(p) and log(1 - p), shape (2, rows).
    loglik: float
    unbounded_p: FloatArray | None = None  # Without a likelihood, p may be outside [0, 1].

    @cached_property
    def p(self) -> FloatArray:
        return np.exp(self.log_probabilities[0]) if self.unbounded_p is None else self.unbounded_p


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted model whose rows are in memory.

    `design` may share its arrays with the caller. The accessors of per-row values therefore raise
    `InputError` if those arrays have been modified since the fit.
    """

    design: Design
    link: Link
    solution: Solution
    assume_unchanged: bool = False  # The rows are first read before the caller can modify them.
    parent: Model | None = None  # The streamed model, if these rows are one of its blocks.

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the parameters: the design's columns, then the link's shapes."""
        return self.design.terms + self.link.shape_names

    def parse_settings(self, at: Any, others: Any = None) -> AtSettings:
        """Parse the public `at` and `others` arguments for this model's variables."""
        variable_names = self.design.encoder.term_structure.factors_by_variable
        return AtSettings.from_arguments(at, others, variable_names)

    def require_solution(self) -> Solution:
        """Return the solution, or raise the stored error of a batch member that failed."""
        if self.solution.failure is not None:
            raise self.solution.failure
        return self.solution

    def get_predictor(self) -> FloatArray:
        """Return the linear predictor of the rows used, which is infinite for separated rows.

        Raises:
            InputError: The caller's arrays, which are reread, have changed since the fit.
        """
        self.require_unchanged()
        return self._eta

    def require_unchanged(self) -> None:
        """Raise `InputError` if the data have changed since the fit."""
        if self.design.is_immutable:
            return
        if "_finite_eta" not in vars(self):
            if self.assume_unchanged:
                _ = self._finite_eta  # Later calls compare the rows with it.
            else:
                self._verify_loglik()
        elif self.design.formula is None and self.solution.failure is None:
            eta = self.design.row_data.compute_predictor(self.solution.coef)
            if not np.array_equal(eta, self._finite_eta):
                raise build_changed_data_error()

    def fold_blocks[T](
        self, function: Callable[[Model], T], combine: Callable[[T, T], T] = add_pytrees
    ) -> T:
        """Apply `function` to the model of each row block, and reduce the results with `combine`.

        Rows in memory form a single block.
        """
        return function(self)

    def materialize_rows(self) -> Model:
        """Return an equivalent model with all of its rows in memory."""
        return self

    def materialize_predictor(self) -> Model:
        """Return a model with each row's predictor and response in memory. It may omit X."""
        return self

    def average_by_group(
        self, by: Any, is_centered: bool, measure: GroupMeasure
    ) -> tuple[FloatArray, Any, Any]:
        """Evaluate `measure` in each group that the public argument `by` defines.

        Args:
            is_centered: Whether `measure` fixes a variable at a mean or median. It is then not a
                mean over rows, and cannot be accumulated block by block.

        Returns:
            The two results of `measure`, and the groups' labels by column name.
        """
        data, group_keys = self.evaluation_data.group_by(self.design, by)
        return *measure(self, data), group_keys

    @property
    def variables(self) -> Variables:
        """The model's variables, with their kinds and levels."""
        return self.evaluation_data.variables

    def build_score_sums(self, basis: FloatArray | None) -> ScoreSums:
        """Return the score sums over all rows, for z if the parameters are `basis @ z`."""
        return self.build_in_memory_sums(basis=basis)

    def get_fitted_values(self) -> FittedValues:
        """Return the fitted probabilities and the log-likelihood of the rows used."""
        self.get_predictor()
        return self._fitted_values

    @property
    def evaluation_data(self) -> EvaluationData:
        """The rows that effects are averaged over."""
        self.require_unchanged()
        return self._evaluation_data

    @property
    def null_shapes(self) -> FloatArray:
        """The estimated shapes, with NaN for a natural response that controls identify alone."""
        shapes, rate = self.solution.shapes.copy(), self.link.natural_response
        if rate is not None and np.isnan(rate) and find_controls(self.design.offset) is not None:
            shapes[-1] = np.nan
        return shapes

    @cached_property
    def null_loglik(self) -> float:
        """The null log-likelihood, without binomial coefficients and at `null_shapes`."""
        if self.solution.failure is not None:
            return np.nan
        design = self.design
        if design.offset is None:
            return compute_proportion_loglik(*np.array(design.response.totals))
        devices = Devices() if design.stream is None else design.stream.reader.devices
        null_design, shapes = design.build_null_design(), self.null_shapes
        fixed = np.r_[np.full(len(null_design.terms), np.nan), shapes] if shapes.size else None
        return solve_model(null_design, Options(self.link, fixed=fixed, devices=devices)).loglik

    def build_in_memory_sums(
        self,
        x: DesignMatrix | None = None,
        basis: FloatArray | None = None,
        precision: FloatArray | None = None,
    ) -> InMemoryScoreSums:
        """Return the score sums of rows in memory, for z if the parameters are `basis @ z`.

        Args:
            x: A design matrix that replaces the model's, at the same linear predictor.
            precision: The weight of each trial in weighted least squares, shape (rows,).
        """
        design = self.design
        response = (
            design.response.weighted_outcomes if self.link == LINEAR else design.response.counts
        )
        response = response if precision is None else scale_response(response, precision)
        row_data = RowData(design.x if x is None else x, response, self.get_predictor())
        sums = open_score_sums(
            get_family(self.link), row_data, self.solution.shapes, design.sampling_design, basis
        )
        return replace(sums, survey=design.survey)

    def replace_design(self, design: Design) -> Model:
        """Return the model with another `design` of the same rows, keeping the cached values."""
        model = Model(design, self.link, self.solution)
        if "_finite_eta" in vars(self):
            vars(model).update(vars(self) | vars(model))
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.design, self.link, self.solution)

    @cached_property
    def _evaluation_data(self) -> EvaluationData:
        variables = self.parent.variables if self.parent else None
        return EvaluationData.from_design(self.design, variables)

    @cached_property
    def _finite_eta(self) -> FloatArray:
        """The linear predictor of the finite part of the solution."""
        return self.design.row_data.compute_predictor(self.solution.coef)

    @cached_property
    def _eta(self) -> FloatArray:
        row_data, solution, eta = self.design.row_data, self.solution, self._finite_eta
        if not solution.is_regular:
            eta, absent = eta.copy(), row_data.take(np.flatnonzero(~row_data.present_mask))
            eta[~row_data.present_mask] = solution.compute_predictor(absent.x, absent.offset)
        if solution.separation is not None:
            rows = solution.separation.row_mask
            eta[rows] = np.where(row_data.response.successes[rows] > 0, np.inf, -np.inf)
        return eta

    @cached_property
    def _fitted_values(self) -> FittedValues:
        eta, (successes, failures) = self._eta, self.design.response.counts
        if not self.link.has_likelihood:
            return FittedValues(
                np.empty((2, 0)), np.nan, eta if self.link == LINEAR else np.exp(eta)
            )
        log_p, log_q = logs = np.empty((2, eta.size))

        def fill_block(rows: slice) -> float:
            logs[:, rows] = compute_log_probabilities(
                self.link, eta[rows], self.solution.shapes, eta.size
            )
            loglik = _sum_weighted(log_p[rows], successes[rows])
            return loglik + _sum_weighted(log_q[rows], failures[rows])

        return FittedValues(logs, sum(map_parallel(fill_block, split_row_blocks(eta.size, 1))))

    def _verify_loglik(self) -> None:
        """Raise `InputError` and clear the caches unless the rows give the fit's log-likelihood."""
        x, solution = self.design.x, self.solution
        if np.isnan(solution.loglik):
            return
        difference = abs(self._fitted_values.loglik - solution.loglik)
        # Where large terms cancel in the predictor, its rounding error reaches the log-likelihood.
        magnitudes = np.abs(x.read_sample(64)) @ np.abs(solution.coef)
        trials = sum(self.design.response.totals)
        if not difference <= 1e-11 * abs(solution.loglik) + 1e-15 * trials * magnitudes.mean():
            for name in ("_finite_eta", "_eta", "_fitted_values"):
                del vars(self)[name]
            raise build_changed_data_error()


def _sum_weighted(values: FloatArray, counts: Any) -> float:
    """Return `counts @ values`, where a zero count contributes 0 even if its value is infinite."""
    total = float(np.einsum("i,i", to_castable(counts), values))
    return total if np.isfinite(total) else float(counts[counts > 0] @ values[counts > 0])


def build_changed_data_error() -> InputError:
    """Return the error for data that were modified after the fit."""
    return InputError(
        "The data that this model was fitted to have changed since the fit: they no longer "
        "reproduce its log-likelihood. Refit the model, or pass them as newdata."
    )
