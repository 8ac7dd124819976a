"""The covariance of one model's estimates, and the delta method."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.penalties import Penalty, RidgePenalty
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.design import Design
from jaxbin.data.options import Options
from jaxbin.data.survey import Survey
from jaxbin.errors import InputError
from jaxbin.execution.products import compute_quadratic_forms
from jaxbin.families import get_family
from jaxbin.fitted.model import Model
from jaxbin.fitted.score_sums import InMemoryScoreSums
from jaxbin.inference.bias_reduction import BiasReduction
from jaxbin.inference.sandwich import Estimator, InverseInformation, compute_sandwich
from jaxbin.solvers.solution import Solution


@dataclass(frozen=True)
class Covariance:
    """The covariance of the finite part of a solution, as `basis @ inner @ basis.T`.

    The factored form preserves precision for an ill-conditioned design. A `basis` of None is the
    identity.
    """

    inner: FloatArray
    basis: FloatArray | None = None
    options: CovarianceOptions = CovarianceOptions("observed", "model")  # noqa: RUF009
    dispersion: float = 1.0
    cluster_counts: tuple[int, ...] = ()  # The number of clusters in each dimension.
    is_repaired: bool = False  # Negative eigenvalues from two-way clustering were clipped to zero.
    undefined_mask: Mask | None = None  # The parameters with no valid error, if any.
    bread: Covariance | None = None  # Of a sandwich.
    survey: Survey | None = None
    bias_reduction: BiasReduction | None = None  # For CR2, in the coordinates of `inner`.

    @cached_property
    def df(self) -> float:
        """The degrees of freedom of t tests, which are infinite for z tests.

        Under CR2 they depend on the function that is tested, and this is the parameters' smallest.
        """
        if self._has_varying_df:
            values = self.compute_df(np.eye(len(self.matrix)))
            is_defined = self.undefined_mask is None or ~self.undefined_mask
            return float(np.fmin.reduce(values, where=is_defined, initial=self.cluster_counts[0]))
        if self.survey is not None:
            return self.options.df or self.survey.df
        return float(self.options.resolve_df(self.cluster_counts))

    def compute_df(self, gradients: FloatArray) -> Any:
        """Return `df`, or one for each function with `gradients`: (functions, parameters)."""
        return self._compute_wishart_df(gradients[:, None]) if self._has_varying_df else self.df

    def calibrate_wald_test(self, gradients: FloatArray) -> tuple[float, float]:
        """Return the multiplier of a joint Wald statistic, and the denominator df of its F test.

        Under CR2 the test is Tipton and Pustejovsky's approximation by Hotelling's T².
        """
        if not self._has_varying_df:
            return 1.0, self.df
        (wishart_df,) = self._compute_wishart_df(gradients[None])
        df = float(wishart_df) - len(gradients) + 1
        return (df / wishart_df, df) if df > 0 else (np.nan, np.nan)

    @property
    def _has_varying_df(self) -> bool:
        return self.bias_reduction is not None and self.options.df is None

    def _compute_wishart_df(self, gradients: FloatArray) -> FloatArray:
        assert self.bias_reduction is not None
        return self.bias_reduction.compute_df(
            gradients if self.basis is None else gradients @ self.basis
        )

    @cached_property
    def matrix(self) -> FloatArray:
        """The covariance matrix, of shape (parameters, parameters)."""
        return self.inner if self.basis is None else self.basis @ self.inner @ self.basis.T

    def apply_delta_method(self, gradients: FloatArray) -> FloatArray:
        """Return the covariance of functions with `gradients` of shape (functions, parameters)."""
        is_undefined = self._find_undefined(gradients)
        gradients = gradients if self.basis is None else gradients @ self.basis
        return np.where(is_undefined, np.nan, gradients @ self.inner @ gradients.T)

    def compute_std_errors(self, gradients: FloatArray, dependencies: Any = None) -> FloatArray:
        """Return the delta-method standard errors of functions of the parameters.

        Args:
            gradients: Shape (functions, parameters), dense or sparse.
            dependencies: Nonzero where a function depends on a parameter; by default `gradients`.
                The result is NaN for a function that depends on a parameter with no valid error.
        """
        is_undefined = self._find_undefined(gradients if dependencies is None else dependencies)
        gradients = gradients if self.basis is None else gradients @ self.basis
        variances = compute_quadratic_forms(gradients, self.inner)
        return np.where(is_undefined, np.nan, to_std_errors(variances))

    def apply_bread(self, gradients: FloatArray) -> FloatArray:
        """Return `gradients @ bread`, whose product with a score is its effect on each function."""
        assert self.bread is not None
        inner, basis = self.bread.inner, self.bread.basis
        return gradients @ inner if basis is None else gradients @ basis @ inner @ basis.T

    def _find_undefined(self, gradients: Any) -> Any:
        """Return whether each function depends on a parameter with no valid error."""
        if self.undefined_mask is None:
            return False
        return abs(gradients) @ (1.0 * self.undefined_mask[: gradients.shape[-1]]) > 0


def to_std_errors(variances: FloatArray) -> FloatArray:
    """Return square roots, with NaN for the negative variances that two-way clustering can give."""
    with np.errstate(invalid="ignore"):
        return np.sqrt(variances)


def compute_covariance(model: Model, options: Options, extra_rank: int = 0) -> Covariance:
    """Return the covariance of the estimates of `model`, of the type that `options` requests.

    `extra_rank` counts parameters that were fitted beforehand and are not in the design. They
    reduce the residual degrees of freedom.
    """
    design, solution = model.design, model.solution
    vcov_options = options.variance.resolve_defaults(design.sampling_design, solution.firth)
    if solution.failure is not None or vcov_options.is_inverse_information(solution.firth):
        return get_solver_covariance(solution, vcov_options)
    estimator, inverses = get_estimator(options, solution.firth), build_inverses(model, options)
    return compute_score_covariance(model, inverses, vcov_options, estimator, extra_rank)


def get_estimator(options: Options, firth: bool) -> Estimator:
    """Return the kind of estimator, where `firth` says whether the fit used Firth's penalty."""
    return "firth" if firth else "ridge" if options.ridge else "likelihood"


def get_solver_covariance(solution: Solution, vcov_options: CovarianceOptions) -> Covariance:
    """Return the inverse information that the solver stored in `solution`."""
    basis = solution.root
    inner = solution.inverse if basis is None else np.eye(basis.shape[1])
    boundary = solution.boundary
    return Covariance(
        inner, basis, vcov_options, undefined_mask=boundary and boundary.affected_mask
    )


def compute_score_covariance(
    model: Model,
    inverses: InverseInformation,
    vcov_options: CovarianceOptions,
    estimator: Estimator,
    extra_rank: int = 0,
) -> Covariance:
    """Return the result of `compute_sandwich` for a single model, as a `Covariance`."""
    nobs, solution = np.array([model.design.response.nobs]), model.solution
    if vcov_options.corrects_for_few_clusters:
        _require_few_cluster_support(model, vcov_options, estimator)
    residual_df = nobs - solution.rank - extra_rank
    result = compute_sandwich(inverses, vcov_options, nobs, residual_df, estimator)
    matrix, bread, reduction = result.matrix[0], inverses[vcov_options.information][0], None
    if vcov_options.vcov == "CR2" and np.isfinite(matrix).all() and bread.any():
        rows = cast("InMemoryScoreSums", inverses.score_sums).whiten_rows()
        reduction = BiasReduction.from_rows(rows, model.design.clusters[0], bread)
        matrix = reduction.compute_covariance()
    undefined_mask = result.undefined_mask[0]
    if solution.boundary is not None:
        undefined_mask = undefined_mask | solution.boundary.affected_mask
    return Covariance(
        matrix,
        solution.root,
        vcov_options,
        float(result.dispersion[0]),
        tuple(result.cluster_counts[0].tolist()),
        bool(result.repaired_mask[0]),
        undefined_mask if undefined_mask.any() else None,
        Covariance(bread, solution.root) if vcov_options.is_sandwich else None,
        model.design.survey,
        reduction,
    )


def require_no_survey(design: Design, method: str) -> None:
    """Raise `InputError` if `design` has a survey, which `method` would ignore."""
    if design.survey is not None:
        raise InputError(
            f"{method} ignores a survey's design. Use the default errors or, if the data are not "
            "from a survey, filter them instead of using subset."
        )


def require_interior(solution: Solution, method: str) -> None:
    """Raise `InputError` if `solution` is on the boundary, where `method` is invalid."""
    if solution.boundary is not None:
        raise InputError(
            f"{method} is invalid, because the maximum gives some rows a probability of 0 or 1. "
            "Use another link, or vcov='CR2' in jb.fit_risk_ratio or jb.fit_lpm."
        )


def _require_few_cluster_support(
    model: Model, vcov_options: CovarianceOptions, estimator: Estimator
) -> None:
    design = model.design
    require_no_survey(design, f"vcov={vcov_options.vcov!r}")
    require_interior(model.solution, f"vcov={vcov_options.vcov!r}")
    has_weights = design.response.sampling_weights is not None
    if vcov_options.vcov == "CR2" and (has_weights or estimator in ("firth", "ridge")):
        raise InputError(
            "vcov='CR2' is calibrated on the model's own variances, which do not hold with "
            "sampling_weights, firth or ridge. Use vcov='CR3'."
        )


def build_inverses(model: Model, options: Options) -> InverseInformation:
    """Return the inverse information matrices of `model`, with the solver's one cached."""
    solution, basis = model.solution, model.solution.root
    inverse = get_solver_covariance(solution, options.variance).inner
    cached = dict.fromkeys(get_stored_information_kinds(options, solution.firth), inverse[None])
    hessian = compute_penalty_hessian(_build_penalty(model.design, options), basis)
    active_mask = inverse.diagonal()[None] > 0
    return InverseInformation(model.build_score_sums(basis), active_mask, cached, basis, hessian)


def _build_penalty(design: Design, options: Options) -> Penalty:
    return options.build_objective(design.x.column_count, design.constant).penalty


def compute_penalty_hessian(penalty: Penalty, basis: FloatArray | None) -> Any:
    """Return what `penalty` adds to the information of z, where the parameters are `basis @ z`."""
    return (penalty if basis is None else penalty.change_basis(basis, 0.0)).compute_hessian()


def count_parameters(model: Model, options: Options) -> float:
    """Return the number of parameters or, under a ridge penalty, their effective number."""
    solution, penalty = model.solution, _build_penalty(model.design, options)
    if not isinstance(penalty, RidgePenalty):
        return solution.rank
    return solution.rank - penalty.strengths @ solution.inverse.diagonal()


def get_stored_information_kinds(options: Options, firth: bool) -> tuple[str, ...]:
    """Return the kinds of information, observed or expected, whose inverse the solver stores."""
    if get_family(options.link).has_canonical_link:
        return "observed", "expected"
    return ("expected",) if firth else ("observed",)


def require_estimable(design: Design, vcov_options: CovarianceOptions, solution: Solution) -> None:
    """Raise `InputError` if there are too few clusters or residuals for `vcov_options`.

    This is for a single fit. In a batch, such a member has NaN standard errors instead.
    """
    for codes in design.clusters if design.stream is None else ():
        if not np.ptp(codes[design.row_data.present_mask]):
            raise InputError(
                "All rows are in one cluster, so the variation between clusters cannot be "
                "estimated. Use finer clusters, or omit cluster."
            )
    vcov_options = vcov_options.resolve_defaults(design.sampling_design, firth=False)
    needs_residuals = vcov_options.is_sandwich or vcov_options.dispersion == "pearson"
    if needs_residuals and design.response.nobs <= (rank := solution.rank):
        raise InputError(
            f"The model has {rank} parameters for {design.response.nobs:g} observations, so it "
            "leaves no residuals from which to estimate these errors. Use fewer terms, or "
            "vcov='model' without a dispersion."
        )
