"""The model as pure functions of arrays, for use inside a caller's `jit`, `vmap` and `grad`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbin.core import newton
from jaxbin.core.design_blocks import DenseBlock
from jaxbin.core.likelihood import Evaluation, Likelihood
from jaxbin.core.linalg import invert_symmetric, mirror_upper_triangle, unpack_triangle
from jaxbin.core.links import Link, resolve_link
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import (
    MIN_RESTART_GAIN,
    RESTART_FRACTIONS,
    UNPENALIZED_STEPS,
    FirthPenalty,
    RidgePenalty,
)
from jaxbin.core.protocols import RowBlock, SingleBlockSource
from jaxbin.errors import InputError
from jaxbin.families.binomial import Binomial, BinomialCounts


class Result(NamedTuple):
    """The result of `fit`, as a pytree of arrays.

    If `converged` is false, `coef`, `vcov` and `loglik` are NaN and their derivatives are zero.
    """

    coef: Array
    """The estimates, of shape `(parameters,)`: any intercept, one coefficient for each column of
    `X`, and then any shape parameters of the link."""
    vcov: Array
    """The covariance of `coef`, of shape `(parameters, parameters)`. It inverts the observed
    information (the expected information under `firth`) plus any ridge penalty."""
    loglik: Array
    """The log-likelihood at `coef`, without the binomial coefficients or any penalty."""
    converged: Array
    """Whether the solver reached a maximum, as a boolean scalar."""
    iterations: Array
    """The number of Newton steps, as an integer scalar."""

    @property
    def se(self) -> Array:
        """The standard errors, with the shape of `coef`."""
        return jnp.sqrt(jnp.diagonal(self.vcov, axis1=-2, axis2=-1))


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    link: str | Link = "logit",
    intercept: bool = True,
    trials: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    firth: bool = False,
    start: ArrayLike | None = None,
    max_iter: int = 100,
) -> Result:
    """Fit a binomial regression by maximum likelihood.

    The result is differentiable in every array except `start`. The derivatives come from the
    implicit function theorem, not from differentiating the iterations. Under `jit`, `link`,
    `intercept` and `firth` must be static.

    Args:
        X: The covariates, of shape `(rows, columns)`.
        y: Each row's number of successes. Without `trials`, it is 0, 1 or a fraction.
        link: The name of a built-in link, or a `Link`.
        intercept: Whether to add an intercept, even if `X` has a constant column.
        trials: The number of trials, as a scalar or one value per row. By default 1.
        weights: Frequency weights, as a scalar or one value per row. A weight of 0 excludes a row
            of finite values, so it can mask padding.
        offset: A term added to the linear predictor, as a scalar or one value per row.
        ridge: The ridge penalty's strength, as a scalar or one value per column of `X`. The
            intercept and the link's shape parameters are not penalized.
        firth: Whether to add Firth's penalty, which keeps estimates finite under separation.
        start: Starting values, in the order of `Result.coef`. By default the coefficients start
            at zero.
        max_iter: The maximum number of Newton steps.

    Returns:
        The estimates and their covariance. Separation, aliased columns and invalid values give
            `converged=False` instead of an exception.

    Examples:
        >>> import jax
        >>> with jax.enable_x64(True):
        ...     print(fit([[0], [1]], [2, 8], trials=10).coef.round(3))
        [-1.386  2.773]
    """
    link = resolve_link(link)
    rows = _build_rows(X, y, intercept, trials, weights, offset)
    ridge = _broadcast_vector("ridge", ridge, rows.design.column_count - intercept, "columns")
    ridge = jnp.pad(ridge, (int(intercept), len(link.shapes)))
    start = None if start is None else _parse_params("start", start, rows, link)
    return _fit(link, firth, rows, ridge, start, max_iter)


def loglik(coef: ArrayLike, X: ArrayLike, y: ArrayLike, **options: Any) -> Array:
    """Compute the log-likelihood, without the binomial coefficients.

    Args:
        coef: The parameters, in the order of `Result.coef`.
        X: The covariates, of shape `(rows, columns)`.
        y: Each row's number of successes. Without `trials`, it is 0, 1 or a fraction.
        **options: `link`, `intercept`, `trials`, `weights` and `offset`, as in `fit`.

    Returns:
        The sum over the rows, as a scalar.
    """
    return _evaluate_model(None, coef, X, y, **options).loglik


def score(coef: ArrayLike, X: ArrayLike, y: ArrayLike, **options: Any) -> Array:
    """Compute the gradient of `loglik` with respect to `coef`.

    Args:
        coef: The parameters, in the order of `Result.coef`.
        X: The covariates, of shape `(rows, columns)`.
        y: Each row's number of successes. Without `trials`, it is 0, 1 or a fraction.
        **options: `link`, `intercept`, `trials`, `weights` and `offset`, as in `fit`.

    Returns:
        The gradient, of shape `(parameters,)`.
    """
    return _evaluate_model(None, coef, X, y, **options).score


def information(
    coef: ArrayLike, X: ArrayLike, y: ArrayLike, *, expected: bool = False, **options: Any
) -> Array:
    """Compute the information matrix: the negative Hessian of `loglik`, or its expectation.

    Args:
        coef: The parameters, in the order of `Result.coef`.
        X: The covariates, of shape `(rows, columns)`.
        y: Each row's number of successes. Without `trials`, it is 0, 1 or a fraction.
        expected: Whether to return the expected (Fisher) information instead of the observed.
        **options: `link`, `intercept`, `trials`, `weights` and `offset`, as in `fit`.

    Returns:
        A symmetric matrix of shape `(parameters, parameters)`.
    """
    kind = "expected" if expected else "observed"
    return _unpack_information(_evaluate_model(kind, coef, X, y, **options))


def predict(
    coef: ArrayLike,
    X: ArrayLike,
    *,
    link: str | Link = "logit",
    intercept: bool = True,
    offset: ArrayLike | None = None,
) -> Array:
    """Compute each row's probability of success.

    Args:
        coef: The parameters, in the order of `Result.coef`.
        X: The covariates, of shape `(rows, columns)`.
        link: The name of a built-in link, or a `Link`.
        intercept: Whether the first element of `coef` is an intercept.
        offset: A term added to the linear predictor, as a scalar or one value per row.

    Returns:
        The probabilities, of shape `(rows,)`.
    """
    link, rows = resolve_link(link), _build_rows(X, 0.0, intercept, offset=offset)
    beta, shapes = jnp.split(_parse_params("coef", coef, rows, link), [rows.design.column_count])
    return jnp.exp(jax.vmap(lambda e: link(e, *shapes)[0])(rows.design.matvec(beta) + rows.offset))


def log_probabilities(
    eta: ArrayLike, *shapes: ArrayLike, link: str | Link = "logit"
) -> tuple[Array, Array]:
    """Compute the log probabilities of success and failure, accurately in both tails.

    Args:
        eta: The linear predictors, of any shape.
        *shapes: The values of the link's shape parameters, if any. Each broadcasts with `eta`.
        link: The name of a built-in link, or a `Link`.

    Returns:
        `log p` and `log(1 - p)`, each with the broadcast shape of the arguments.
    """
    return jnp.vectorize(resolve_link(link))(*map(_to_float64, (eta, *shapes)))


@partial(jax.jit, static_argnums=(0, 1))
def _fit(
    link: Link, firth: bool, rows: RowBlock, ridge: Array, start: Array | None, max_iter: int
) -> Result:
    """Solve without gradients, and then attach derivatives by implicit differentiation."""
    constants = lax.stop_gradient((rows, ridge, start))
    root, converged, iterations = _maximize_objective(link, firth, *constants, max_iter)
    # Replace a failed fit by a trivial problem, or its NaN would spread through a batch's gradient.
    rows = jax.tree.map(lambda values: jnp.where(converged, values, 0.0), rows)
    root, ridge = jnp.where(converged, root, 0.0), jnp.where(converged, ridge, 1.0)
    likelihood = Likelihood(Binomial(link), "expected" if firth else "observed")

    def compute_curvature(params: Array) -> Array:
        return _unpack_information(likelihood(rows, params)) + jnp.diag(ridge)

    def compute_gradient(params: Array) -> Array:
        score = likelihood(rows, params).score - ridge * params
        if not firth:
            return score
        return score + jax.grad(lambda p: jnp.linalg.slogdet(compute_curvature(p))[1] / 2)(params)

    def solve_tangent(linear_map: Callable[[Array], Array], vector: Array) -> Array:
        return -_invert_matrix(-jax.jacfwd(linear_map)(jnp.zeros_like(vector))) @ vector

    coef = lax.custom_root(compute_gradient, root, lambda _, root: root, solve_tangent)
    estimates = coef, _invert_matrix(compute_curvature(coef)), likelihood(rows, coef).loglik
    coef, vcov, loglik = (jnp.where(converged, values, jnp.nan) for values in estimates)
    return Result(coef, vcov, loglik, converged, iterations)


def _maximize_objective(
    link: Link, firth: bool, rows: RowBlock, ridge: Array, start: Array | None, max_iter: int
) -> tuple[Array, Array, Array]:
    """Return the final parameters, whether they converged, and the iteration count."""

    def run_newton(
        link: Link, params: Array, is_firth: bool = firth, max_iter: int = max_iter
    ) -> newton.State:
        zeros, free_mask = jnp.zeros_like(params), jnp.ones(params.size, bool)
        penalty = RidgePenalty(ridge[: params.size])
        objective = Objective(Binomial(link), FirthPenalty(penalty) if is_firth else penalty)
        return newton.maximize(
            lambda params: objective.evaluate(SingleBlockSource(rows), params, free_mask),
            objective.init(params, free_mask, jnp.diag(zeros), zeros),
            newton.StoppingCriteria(newton.TOLERANCE, -math.inf, max_iter),
            log_length=1,
            is_approximate=is_firth,
        )[0]

    if start is None:
        start = jnp.zeros(rows.design.column_count)
        if link.shapes:  # The shape parameters are unidentified while the predictor is constant.
            start = jnp.r_[run_newton(link.fix_shapes(), start).params, jnp.array(link.shapes)]
    state = run_newton(link, start)
    if firth:  # A higher local maximum may lie between `start` and the unpenalized estimate.
        unpenalized = run_newton(link, state.params, False, UNPENALIZED_STEPS).params

        def try_restart(best: newton.State, fraction: Array) -> tuple[newton.State, None]:
            restart = run_newton(link, start + fraction * (unpenalized - start))
            is_higher = restart.loglik > best.loglik + MIN_RESTART_GAIN
            is_higher &= restart.termination == newton.TerminationReason.CONVERGED.value
            return jax.tree.map(partial(jnp.where, is_higher), restart, best), None

        state, _ = lax.scan(try_restart, state, jnp.array(RESTART_FRACTIONS))
    converged = state.termination == newton.TerminationReason.CONVERGED.value
    return newton.extract_result(state)[0], converged, state.iteration


def _evaluate_model(
    kind: Any, coef: Any, X: Any, y: Any, link: Any = "logit", **row_options: Any
) -> Evaluation:
    """Evaluate the likelihood at `coef`. `kind` is the `information` of `Likelihood`."""
    rows, link = _build_rows(X, y, **row_options), resolve_link(link)
    return Likelihood(Binomial(link), kind)(rows, _parse_params("coef", coef, rows, link))


def _unpack_information(evaluation: Evaluation) -> Array:
    assert evaluation.curvature is not None
    return mirror_upper_triangle(unpack_triangle(evaluation.curvature.information))


@jax.custom_jvp
def _invert_matrix(matrix: Array) -> Array:
    return invert_symmetric(matrix, jnp.ones(len(matrix), bool)).inverse


_invert_matrix.defjvps(lambda tangent, inverse, _: -inverse @ tangent @ inverse)


def _build_rows(
    X: Any,
    y: Any,
    intercept: bool = True,
    trials: Any = None,
    weights: Any = None,
    offset: Any = None,
) -> RowBlock:
    """Validate the arguments' shapes, and convert them to a block of weighted binomial counts."""
    x = _to_float64(X)
    if x.ndim != 2 or not x.shape[1] + intercept:
        raise InputError(f"X has shape {x.shape}. Pass (rows, columns); for a batch, use jax.vmap.")
    y, trials, weights, offset = (
        _broadcast_vector(name, float(name != "offset") if value is None else value, len(x), "rows")
        for name, value in {"y": y, "trials": trials, "weights": weights, "offset": offset}.items()
    )
    # An invalid row makes the likelihood NaN through its offset, which keeps NaN out of gradients.
    is_valid = (y >= 0) & (trials >= y) & (weights >= 0) & jnp.isfinite(trials + weights)
    y, trials, weights = (jnp.where(is_valid, values, 1.0) for values in (y, trials, weights))
    x = jnp.pad(x, ((0, 0), (int(intercept), 0)), constant_values=1)
    response = BinomialCounts(weights * y, weights * (trials - y))
    return RowBlock(DenseBlock(x), response, jnp.where(is_valid, offset, jnp.nan))


def _to_float64(values: Any) -> Array:
    if jnp.result_type(float) != jnp.float64:
        raise InputError(
            "jaxbin.core requires JAX's 64-bit mode, which it cannot enable inside jit or grad. "
            'Call jax.config.update("jax_enable_x64", True) before creating any array.'
        )
    return jnp.asarray(values, float)


def _broadcast_vector(name: str, values: Any, length: int, axis_name: str) -> Array:
    values = jnp.asarray(values, float)
    if values.shape not in ((), (length,)):
        raise InputError(
            f"{name} has shape {values.shape}, but X has {length:,} {axis_name}. "
            f"Pass a scalar or an array of shape ({length},)."
        )
    return jnp.broadcast_to(values, length)


def _parse_params(name: str, values: Any, rows: RowBlock, link: Link) -> Array:
    params, length = jnp.asarray(values, float), rows.design.column_count + len(link.shapes)
    if params.shape != (length,):
        raise InputError(
            f"{name} has shape {params.shape}, and needs ({length},): any intercept, a value for "
            "each column of X, and then any shape parameters of the link."
        )
    return params
