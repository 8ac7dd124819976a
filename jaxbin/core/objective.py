"""The function that a fit maximizes: a family's likelihood plus a penalty, over any row source."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxbin.core import newton
from jaxbin.core.likelihood import Evaluation, Likelihood
from jaxbin.core.linalg import invert_symmetric
from jaxbin.core.penalties import FirthPenalty, Penalty
from jaxbin.core.protocols import Family, RowSource


@register_dataclass
@dataclass(frozen=True)
class Objective:
    """A pytree whose structure, and not its values, keys a compiled program."""

    family: Family = field(metadata={"static": True})
    penalty: Penalty = Penalty()  # noqa: RUF009

    @property
    def is_firth(self) -> bool:
        return isinstance(self.penalty, FirthPenalty)

    def with_penalty(self, penalty: Penalty) -> Objective:
        return replace(self, penalty=penalty)

    def init(self, params: Any, free: Any, inverse: Any, column_scale: Any) -> newton.State:
        """Return the initial Newton state. The arguments are those of `newton.init`."""
        auxiliary = self.penalty.init_auxiliary(params, inverse)
        return newton.init(params, free, inverse, column_scale, auxiliary)

    def evaluate(
        self, source: RowSource, params: Any, active: Any, information: Any = "observed"
    ) -> Evaluation:
        """Return the penalized value and score, and the `information` of `Likelihood`."""
        return self.penalty.evaluate(source, Likelihood(self.family, information), params, active)


def compute_score_statistic(family: Family, source: RowSource, params: Any) -> Array:
    """Return Rao's statistic with the expected information, or NaN if that is ill-conditioned."""
    evaluation = source.reduce_blocks(Likelihood(family, "expected"), params)
    return source.map_members(_compute_decrement, evaluation)


def _compute_decrement(evaluation: Evaluation) -> Array:
    assert evaluation.curvature is not None
    active = jnp.ones(evaluation.score.shape, bool)
    inverse, inflation, definite, _ = invert_symmetric(evaluation.curvature.information, active)
    decrement = evaluation.score @ inverse @ evaluation.score
    return jnp.where(definite & (inflation < newton.MAX_INFLATION), decrement, jnp.nan)
