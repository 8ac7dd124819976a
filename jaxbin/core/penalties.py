"""Penalties on a likelihood. Each is a pytree that evaluates the penalized objective.

Parameter vectors have shape (parameters,), with a trailing member axis in a batch.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from jaxbin.core import newton
from jaxbin.core.likelihood import Curvature, Evaluation, Likelihood
from jaxbin.core.linalg import invert_symmetric, unpack_triangle
from jaxbin.core.protocols import RowSource

# A Firth fit is restarted from these fractions of the way from the null model to the unpenalized
# estimate. Under separation, `UNPENALIZED_STEPS` Newton steps pass every penalized maximum.
RESTART_FRACTIONS = (1.0, 0.4, 0.1)
UNPENALIZED_STEPS = 10
MIN_RESTART_GAIN = 1e-7  # By which a restart's objective must be higher to replace the first.


class Optimum(NamedTuple):
    """The values at the end of an iteration."""

    params: Any
    loglik: Any  # Without the penalty.
    inverse: Any  # Of the information; under Firth's penalty, of the expected information.
    penalty: Any
    # Under Firth's penalty, the Newton decrement of the unpenalized likelihood. Otherwise zero.
    unpenalized_decrement: Any


@register_dataclass
@dataclass(frozen=True)
class Penalty:
    """No penalty. The subclasses override what they change."""

    has_approximate_hessian: ClassVar[bool] = False

    def evaluate(
        self, source: RowSource, kernel: Likelihood, params: Any, active: Any, *args: Any
    ) -> Evaluation:
        """Return the `Evaluation` of the penalized likelihood.

        `active` masks the estimated parameters, and `args` are further arguments of `kernel`.
        """
        return source.reduce_blocks(kernel, params, *args)

    def init_auxiliary(self, params: Any, inverse: Any) -> Any:
        """Return zeros with the structure of the `auxiliary` field of its evaluations."""

    def extract_optimum(self, state: newton.State) -> Optimum:
        """Return the values at the end of the iteration that reached `state`."""
        params, objective = newton.extract_result(state)
        return Optimum(params, objective, state.inverse, 0 * state.step_size, 0 * state.step_size)

    def compute_hessian(self) -> Any:
        """Return the constant matrix that it adds to the information, or zero."""
        return 0.0

    def scale(self, factor: float) -> Self:
        """Return the penalty for a subsample that has this fraction of the total weight."""
        return self

    def change_basis(self, basis: Any, origin: Any) -> Self:
        """Return it as a function of z, where the parameters are `origin + basis @ z`."""
        return self

    def pad(self, indices: Any, size: int) -> Self:
        """Return it for `size` parameters, of which the original ones are at `indices`."""
        return self


@register_dataclass
@dataclass(frozen=True)
class RidgePenalty(Penalty):
    """-Σ strength × θ² / 2, where θ is the parameters or, with a `basis`, `origin + basis @ z`."""

    strengths: Any  # (parameters,)
    basis: Any = None
    origin: Any = None

    def evaluate(
        self, source: RowSource, kernel: Likelihood, params: Any, active: Any, *args: Any
    ) -> Evaluation:
        loglik, score, curvature, _ = source.reduce_blocks(kernel, params, *args)
        value, gradient = self._differentiate(params)
        if curvature is not None:
            unpenalized = unpack_triangle(curvature.information)
            information = (unpenalized.T + self.compute_hessian()).T
            before, after = (m.diagonal(axis1=0, axis2=1).T for m in (unpenalized, information))
            # third_moment / diagonal is a column's scale, which the penalty must not change.
            scale = (curvature.third_moment + (before == 0)) / (before + (before == 0))
            curvature = Curvature(information, scale * after)
        return Evaluation(loglik + value, score + gradient, curvature)

    def extract_optimum(self, state: newton.State) -> Optimum:
        optimum = super().extract_optimum(state)
        value, _ = self._differentiate(optimum.params)
        return optimum._replace(loglik=optimum.loglik - value, penalty=value)

    def compute_hessian(self) -> Any:
        if self.basis is None:
            return self.strengths.__array_namespace__().diag(self.strengths)
        return self.basis.T * self.strengths @ self.basis

    def scale(self, factor: float) -> Self:
        return replace(self, strengths=self.strengths * factor)

    def change_basis(self, basis: Any, origin: Any) -> Self:
        assert self.basis is None
        return replace(self, basis=basis, origin=origin)

    def pad(self, indices: Any, size: int) -> Self:
        name = "strengths" if self.basis is None else "basis"
        padded = np.zeros((*getattr(self, name).shape[:-1], size))
        padded[..., indices] = getattr(self, name)
        return replace(self, **{name: padded})

    def _differentiate(self, params: Any) -> tuple[Any, Any]:
        theta = params.T if self.basis is None else params.T @ self.basis.T + self.origin
        gradient = -self.strengths * theta
        value = (gradient * theta).sum(axis=-1) / 2
        return value, (gradient if self.basis is None else gradient @ self.basis).T


class _Unpenalized(NamedTuple):
    loglik: Array
    score: Array
    covariance: Array  # The inverse expected information.


@register_dataclass
@dataclass(frozen=True)
class FirthPenalty(Penalty):
    """Half the log determinant of the expected information of the `active` parameters.

    Its observed curvature is an upper bound. The expected curvature omits the penalty's.
    """

    inner: Penalty = Penalty()  # Part of the likelihood, as `core.fit`'s ridge is.
    has_approximate_hessian: ClassVar[bool] = True

    def evaluate(
        self, source: RowSource, kernel: Likelihood, params: Any, active: Any, *args: Any
    ) -> Evaluation:
        fisher = self.inner.evaluate(
            source, kernel._replace(information="expected"), params, active
        )
        covariance, value = source.map_members(_compute_firth_penalty, fisher, active)
        is_scoring = kernel.information == "expected"  # Then the first pass gave the curvature.
        kernel = kernel._replace(information=None) if is_scoring else kernel
        loglik, score, bound, _ = self.inner.evaluate(source, kernel, params, active, covariance)
        unpenalized = _Unpenalized(fisher.loglik, fisher.score, covariance)
        curvature = fisher.curvature if is_scoring else bound
        return Evaluation(loglik + value, score, curvature, unpenalized)

    def init_auxiliary(self, params: Any, inverse: Any) -> Any:
        return _Unpenalized(0 * params[0], 0 * params, 0 * inverse)

    def extract_optimum(self, state: newton.State) -> Optimum:
        (params, objective) = newton.extract_result(state)
        (loglik, score, covariance) = state.auxiliary
        # The last step is short enough for a first-order update to be exact.
        loglik = loglik + (score * (params - state.params)).sum(axis=0)
        decrement = (score[:, None] * state.inverse * score).sum(axis=(0, 1))
        return Optimum(params, loglik, covariance, objective - loglik, decrement)


def _compute_firth_penalty(evaluation: Evaluation, active: Array) -> tuple[Array, Array]:
    assert evaluation.curvature is not None
    inversion = invert_symmetric(evaluation.curvature.information, active)
    return inversion.inverse, jnp.where(
        inversion.is_definite, inversion.log_determinant / 2, -jnp.inf
    )
