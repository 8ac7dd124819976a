"""The result of a bootstrap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.batch.bootstrap import intervals, task
from jaxbin.batch.bootstrap.resampling import ResamplingScheme, build_weight_sampler
from jaxbin.batch.bootstrap.task import Replicates
from jaxbin.batch.bootstrap.user_statistic import UserStatistic
from jaxbin.batch.estimates import count_statuses, get_status_labels
from jaxbin.data.options import Options, parse_replicate
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory
from jaxbin.execution.threads import split_range
from jaxbin.fitted.model import Model
from jaxbin.inference.wald import compute_critical_value
from jaxbin.plot.accessors import BootstrapPlots
from jaxbin.report.batch_summaries import build_bootstrap_summary, format_status_counts
from jaxbin.report.page import DisplayMixin, Page, SummaryText
from jaxbin.report.text import format_count
from jaxbin.results.bootstrap_margins import BootstrapMarginsMixin
from jaxbin.results.labels import label_matrix, label_vector, make_read_only
lazy from jaxbin.batch.validation.optimism import correct_optimism

_DRAWN_ELEMENTS = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(BootstrapMarginsMixin, DisplayMixin):
    """Bootstrap replicates of a fit: the result of `Fit.bootstrap`.

    Standard errors and intervals describe the statistic if one was specified, and otherwise the
    coefficients. `len` gives the number of replicates.
    """

    _model: Model
    _options: Options
    _scheme: ResamplingScheme
    _replicates: Replicates
    seed: int
    """The random seed, whether specified or generated."""
    terms: tuple[str, ...]
    """The names of the statistic's components, or of the coefficients."""
    _estimate: FloatArray  # Shape (term_count,).
    _values: FloatArray  # Shape (replicate_count, term_count).
    # The statistic's Jacobian in the coefficients, for the BCa acceleration.
    _gradients: FloatArray

    @classmethod
    def _from_replicates(
        cls,
        model: Model,
        options: Options,
        scheme: ResamplingScheme,
        seed: int,
        replicates: Replicates,
        *fields: Any,
    ) -> Bootstrap:
        """Build the bootstrap of the coefficients, with NaN for any confined to single clusters.

        `fields` are those that a subclass adds.
        """
        is_confined = task.find_confined_coefficients(model, options, scheme)
        coef = np.where(is_confined, np.nan, replicates.coef)
        estimate, jacobian = model.solution.estimates, np.eye(len(model.terms))
        return cls(
            model, options, scheme, replicates, seed, model.terms, estimate, coef, jacobian, *fields
        )

    def apply(self, statistic: Callable[[Any], Any]) -> Bootstrap:
        """Bootstrap a function of the coefficients, reusing these replicates.

        Args:
            statistic: A function that receives a coefficient vector, indexed by position or by
                term, and returns a scalar, a vector or a dict of scalars.

        Returns:
            A new bootstrap whose standard errors and intervals describe `statistic`.
        """
        function, solution = UserStatistic(statistic, self._model.terms), self._model.solution
        estimates = solution.estimates
        errors = np.where(np.isfinite(estimates), np.sqrt(solution.inverse.diagonal()), np.nan)
        terms = function.compute_names(estimates)
        with np.errstate(all="ignore"):
            # One call, so that dict keys are matched between the estimate and the replicates.
            values = function(np.vstack([estimates, self._replicates.coef]))
            jacobian = function.compute_jacobian(estimates, errors)
        estimate, values = values[0], values[1:]
        return replace(self, terms=terms, _estimate=estimate, _values=values, _gradients=jacobian)

    @property
    def kind(self) -> str:
        """The resampling scheme, such as `"pairs"` or `"cluster"`."""
        return self._scheme.kind

    @property
    def coef(self) -> FloatArray:
        """Each replicate's coefficients: ±inf if divergent, and NaN if not estimable."""
        return make_read_only(self._replicates.coef)

    @property
    def values(self) -> FloatArray:
        """Each replicate's statistic or coefficients, shape `(replicates, terms)`."""
        return make_read_only(self._values)

    @property
    def status(self) -> NumericArray:
        """Each replicate's status, with the same values as `Fits.status`."""
        return get_status_labels(self._replicates.status)

    @property
    def firth(self) -> Mask:
        """Whether each replicate was fitted with Firth's penalty."""
        return make_read_only(self._replicates.firth)

    @property
    def counts(self) -> dict[str, int]:
        """The number of replicates with each status."""
        return count_statuses(self._replicates.status)

    @property
    def estimate(self) -> pd.Series:
        """The statistic or coefficients for the original data."""
        return label_vector(self._estimate, self.terms, "estimate")

    @property
    def se(self) -> pd.Series:
        """The standard deviation of the replicates; NaN if any replicate is not finite."""
        variances = intervals.compute_covariance(self._values).diagonal()
        return label_vector(np.sqrt(variances), self.terms, "std_error")

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance matrix of the replicates."""
        return label_matrix(intervals.compute_covariance(self._values), self.terms)

    @property
    def bias(self) -> pd.Series:
        """The mean of the replicates minus the estimate; NaN if any replicate is not finite."""
        means = np.where(np.isfinite(self._values), self._values, np.nan).mean(axis=0)
        return label_vector(means - self._estimate, self.terms, "bias")

    @property
    def plot(self) -> BootstrapPlots:
        """The plotting methods of this bootstrap, such as `boot.plot.distribution("x")`."""
        return BootstrapPlots(self)

    def interval(self, method: str = "percentile", level: float = 0.95) -> pd.DataFrame:
        """Compute bootstrap confidence intervals.

        Args:
            method: `"percentile"`, `"basic"`, `"normal"` or `"bca"`.
            level: The confidence level.

        Returns:
            One row per `term`, with `estimate`, `std_error`, `conf_low` and `conf_high`.
        """
        method = parse_choice("method", method, intervals.METHODS)
        with np.errstate(all="ignore"):
            low, high = intervals.compute_interval(
                method,
                self._estimate,
                self._values,
                level,
                self._compute_acceleration,
                is_bayesian=self.kind == "bayesian",
                df=self._options.variance.df or self._scheme.compute_df(),
            )
        columns = {"estimate": self._estimate, "std_error": self.se.to_numpy()}
        return pd.DataFrame({"term": self.terms, **columns, "conf_low": low, "conf_high": high})

    def validate(self, level: float = 0.95, *, progress: bool | None = None) -> pd.DataFrame:
        """Measure the fit's predictive performance, corrected for optimism.

        A replicate's optimism is its measure on its own resample, less that on the original rows.

        Args:
            level: The confidence level.
            progress: Whether to show a progress bar. By default, it appears after one second.

        Returns:
            The table of [`Fit.validate`][jaxbin.Fit.validate], in which `estimate` is `apparent`
                less the mean `optimism`, and `used` counts the replicates.
        """
        if self.kind == "parametric":
            raise InputError(
                "kind='parametric' resamples no rows, so it has no optimism. Use 'pairs'."
            )
        compute_critical_value(level)  # Validates `level` before any fitting.
        model, scheme = self._model, self._scheme
        solver = task.build_bootstrap_solver(model, self._options, scheme, len(self), self.seed)
        return correct_optimism(model, solver, level, scheme.compute_df(), progress)

    def weights(self, replicate: Any = None) -> FloatArray:
        """Return the frequency weights with which a fit reproduces a replicate.

        Args:
            replicate: A zero-based replicate index, or a slice or list of them. By default, all.

        Returns:
            One weight per row that the original fit used. For several replicates the shape is
                `(replicates, rows)`, as `jb.fit_many` accepts them.
        """
        if self.kind == "parametric":
            raise InputError("kind='parametric' has no weights. Use fit.simulate with its seed.")
        if replicate is None or isinstance(replicate, slice):
            members = np.arange(len(self))[replicate or slice(None)]
        else:
            members = np.array(
                [parse_replicate(r, len(self)) for r in np.ravel(replicate).tolist()], np.intp
            )
        design = self._model.design
        require_memory(8.0 * members.size * len(design.x), "These weights", "Pass a slice.")
        draw_weights = build_weight_sampler(design, self._scheme, self.seed)
        weights = np.empty((members.size, len(design.x)))
        for chunk in split_range(0, members.size, _DRAWN_ELEMENTS // len(design.x) + 1):
            weights[chunk] = draw_weights(members[chunk], None)
        return (
            weights
            if replicate is None or isinstance(replicate, slice) or np.ndim(replicate)
            else weights[0]
        )

    def summary(self, method: str = "percentile", level: float = 0.95) -> str:
        """Summarise the confidence intervals and the status counts of the replicates.

        Args:
            method: The interval method, as in `interval`.
            level: The confidence level.

        Returns:
            Text, which a notebook renders as HTML.
        """
        return SummaryText.from_page(self._build_page(method, level))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        counts = format_status_counts(self.counts)
        return f"<Bootstrap {self.kind}: {len(self):,} replicates, {counts}>"

    def _compute_acceleration(self) -> FloatArray:
        return intervals.compute_acceleration(self._model, self._scheme, self._gradients)

    def _build_page(self, method: str = "percentile", level: float = 0.95) -> Page:
        table, nonfinite = self.interval(method, level), (~np.isfinite(self._values)).sum(axis=0)
        model, details = self._model, f"{format_count(len(self), 'replicate')}, seed {self.seed}"
        title = f"{self.kind.capitalize()} bootstrap on {self._options.devices.name}: {details}"
        replicates = self._replicates
        return build_bootstrap_summary(title, model, replicates, table, nonfinite, method, level)
