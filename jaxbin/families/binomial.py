"""The binomial likelihood, with any link."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbin.core.links import Link, logit
from jaxbin.core.protocols import Family, Form, Point
from jaxbin.core.special import exp

MAX_LOG_PROBABILITY = 1e-12  # Zero, with an allowance for rounding.


class BinomialCounts(NamedTuple):
    """Each row's weighted counts. Unweighted 0/1 outcomes are stored as booleans."""

    successes: Any
    failures: Any

    @property
    def weights(self) -> Any:
        """The weighted number of trials."""
        return self.successes + self.failures


@dataclass(frozen=True, eq=False)
class Binomial(Family):
    """successes × log p + failures × log(1 - p). The auxiliary parameters are the link's shapes."""

    link: Link

    @property
    def cache_key(self) -> tuple[Any, ...]:
        """What its programs depend on, which excludes the link's name and its shapes' values."""
        return self.link.function, len(self.link.shapes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Binomial) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    @property
    def auxiliary_starts(self) -> tuple[float, ...]:
        return self.link.shapes

    @property
    def has_canonical_link(self) -> bool:
        return self.link.function is logit

    def compute_loglik_terms(self, eta: Array, *shapes: Array) -> tuple[Array, ...]:
        log_p, log_q = self.link(eta, *shapes)
        if self.link.is_builtin and not self.link.has_boundary:
            return log_p, log_q
        # The outcome that did not occur must have a valid probability too.
        validity = jnp.where(jnp.maximum(log_p, log_q) <= MAX_LOG_PROBABILITY, 1.0, jnp.nan)
        return log_p * validity, log_q * validity

    def compute_expected_hessian(self, *term_gradients: Point) -> Form:
        success, failure = term_gradients
        # Far in a tail one gradient may have overflowed, but the other vanishes faster.
        return tuple(
            tuple(jnp.where(jnp.isfinite(a * b), a * b, 0.0) for b in failure) for a in success
        )

    def predict_mean(self, eta: Array, *shapes: Array) -> Array:
        return exp(self.compute_log_probabilities(eta, *shapes)[0])

    def compute_log_probabilities(self, eta: Array, *shapes: Array) -> list[Array]:
        """Return log p and log(1 - p), with their limits where the link is NaN at infinity."""
        logs = list(map(jnp.asarray, self.link(eta, *shapes)))
        if len(logs) != 2 or logs[0].shape or logs[0].dtype != eta.dtype:
            raise TypeError("it must return two float64 scalars.")
        return [
            jnp.where(jnp.isnan(eta) | jnp.isinf(eta) & jnp.isnan(log), jnp.minimum(limit, 0), log)
            for log, limit in zip(logs, (eta, -eta), strict=True)
        ]
