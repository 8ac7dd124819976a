"""Samplers: hashable pure functions `sampler(key, *args)` that draw one replicate's values.

Checkpoints store a fingerprint of a sampler's jaxpr, so the traced operations, their order and the
keys of the returned dicts must not change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from jaxbin.core.links import Link, cauchit, logit, probit
from jaxbin.core.special import log
from jaxbin.core.windowed_keys import WINDOW_LENGTH

Method = Literal["probability", "latent", "utility"]

# By link function, a sampler of errors such that the difference of two has the link's distribution.
UTILITY_ERRORS: dict[Any, Callable[[Array, tuple[int, ...]], Array]] = {
    logit: random.gumbel,
    probit: lambda key, shape: random.normal(key, shape) * math.sqrt(0.5),
    cauchit: lambda key, shape: random.cauchy(key, shape) / 2,
}
# Up to this many units, 32 random bits select each with equal probability to one part in 4,000.
_MAX_32_BIT_UNITS = 2**20
_BISECTION_STEPS = 60


def _sample_uniform(key: Array, shape: tuple[int]) -> Array:
    """Return uniforms in the open interval (0, 1), from 32 random bits each instead of JAX's 64."""
    (size,) = shape
    bits = random.bits(key, (math.ceil(size / 2),), jnp.uint64)
    return (lax.bitcast_convert_type(bits, jnp.uint32).ravel()[:size] + 0.5) * 2.0**-32


@dataclass(frozen=True)
class UnitResampler:
    """Draws units with replacement within strata, and counts the draws in each bin of units."""

    draw_count: int
    bin_count: int

    def __call__(self, key: Array, starts: Array, sizes: Array, unit_bins: Array | None) -> Array:
        """Return the number of draws in each bin, of shape (bin_count,).

        Args:
            key: The replicate's key.
            starts: For each draw, the first unit of its stratum, whose units are consecutive.
            sizes: For each draw, the number of units in its stratum.
            unit_bins: Each unit's bin index, or None if each unit is a bin.
        """
        units = starts + self.sample_units(key, sizes)
        bins = units if unit_bins is None else unit_bins[units]
        return jnp.zeros(self.bin_count, jnp.int32).at[bins].add(1, wrap_negative_indices=False)

    def sample_units(self, key: Array, sizes: Array) -> Array:
        """Return the index of each draw within its stratum, of shape (draw_count,)."""
        sample = _sample_uniform if self.draw_count <= _MAX_32_BIT_UNITS else random.uniform
        return (sample(key, (self.draw_count,)) * sizes).astype(jnp.int32)


def sample_window_units(key: Array, unit_count: Array) -> Array:
    """Return a window of the units that `UnitResampler` draws from a single stratum."""
    return UnitResampler(WINDOW_LENGTH, 0).sample_units(key, unit_count)


def sample_multinomial(
    key: Array, order: Array, stratum_draws: Array, probabilities: Array
) -> Array:
    """Return counts like `UnitResampler`'s for bins of any size, by sequential binomial draws.

    Args:
        key: The replicate's key.
        order: The bin indices sorted by stratum, of shape (bins,). The next two are in this order.
        stratum_draws: A stratum's number of draws at its first bin, and zero at its other bins.
        probabilities: Each bin's probability of receiving each of its stratum's remaining draws.
    """

    def sample_bin(remaining: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, new_draws, probability = inputs
        count = random.binomial(key, remaining + new_draws, probability)
        return remaining + new_draws - count, count

    initial, keys = jnp.zeros(()), random.split(key, len(probabilities))
    _, counts = lax.scan(sample_bin, initial, (keys, stratum_draws, probabilities))
    return counts.at[order].set(counts)


@dataclass(frozen=True)
class ExponentialSampler:
    """Draws the Bayesian bootstrap's unnormalized weights: a standard exponential for each unit."""

    unit_count: int

    def __call__(self, key: Array) -> Array:
        return -log(_sample_uniform(key, (self.unit_count,)))


@dataclass(frozen=True)
class BinnedSampler:
    """Sums the per-unit values of another `sampler` over the units of each bin."""

    sampler: Callable[..., Array]
    bin_count: int

    def __call__(self, key: Array, unit_bins: Array, *args: Array) -> Array:
        """Return the sums of `sampler(key, *args)` by `unit_bins`, of shape (bin_count,)."""
        values = self.sampler(key, *args).astype(float)
        return jnp.zeros(self.bin_count).at[unit_bins].add(values, wrap_negative_indices=False)


def sample_gamma(key: Array, sizes: Array) -> Array:
    """Return values distributed as a binned `ExponentialSampler`. `sizes` has shape (bins,)."""
    return random.gamma(key, sizes)


@dataclass(frozen=True)
class OutcomeSampler:
    """Draws binary or binomial outcomes from linear predictors."""

    link: Link
    method: Method = "probability"

    def __call__(
        self, key: Array, eta: Array, shapes: Array, trials: Array | None = None
    ) -> dict[str, Array]:
        """Return `y`, `probability` and the method's latent variables, each of shape (rows,).

        `shapes` are the link's shape parameters. With `trials`, `y` is a binomial count and
        `method` is ignored.
        """

        def compute_probabilities(eta: Array) -> Array:
            return jnp.exp(jax.vmap(lambda value: self.link(value, *shapes)[0])(eta))

        p = compute_probabilities(eta)
        if trials is not None:
            return {"y": random.binomial(key, trials, p), "probability": p}
        if self.method == "utility":
            error_0, error_1 = UTILITY_ERRORS[self.link.function](key, (2, *eta.shape))
            y = eta + error_1 > error_0
            return {"y": y, "probability": p, "utility_0": error_0, "utility_1": eta + error_1}
        u = _sample_uniform(key, (eta.size,))
        if self.method == "latent":
            latent = eta - _compute_quantiles(compute_probabilities, u)
            return {"y": latent > 0, "probability": p, "latent": latent}
        return {"y": u < p, "probability": p}


def _compute_quantiles(cdf: Callable[[Array], Array], levels: Array) -> Array:
    """Invert `cdf` by bisection on the asinh scale. A level outside of its range gives ±inf."""

    def bisect_once(step: Array, point: Array) -> Array:
        return point + jnp.where(cdf(jnp.sinh(point)) < levels, 16.0, -16.0) * 0.5**step

    point = lax.fori_loop(0, _BISECTION_STEPS, bisect_once, jnp.zeros_like(levels))
    return jnp.where(jnp.abs(point) < 31, jnp.sinh(point), point * jnp.inf)


@dataclass(frozen=True)
class DataGenerator:
    """Draws a dataset from a model that has an intercept."""

    outcome_sampler: OutcomeSampler
    row_count: int
    covariate_sampler: Callable[[Array, int], Any] | None = None  # None is standard normal.
    details: bool = False  # Whether to return every output of `outcome_sampler`, not only `y`.
    stores_x: bool = False  # Whether to stop XLA from computing the covariates again for each use.

    def __call__(self, key: Array, coef: Array, fixed_x: Array | None) -> dict[str, Array]:
        """Draw outcomes at `fixed_x`, of shape (rows, slopes), or at new covariates if it is None.

        Returns:
            `y`, of shape (rows,); `unusable`, whether any probability is NaN or above 1; and any
            new covariates as `columns`, of shape (slopes, rows).
        """
        x_key, y_key = random.split(key)
        if fixed_x is not None:
            x = fixed_x
        elif self.covariate_sampler is not None:
            x = self.covariate_sampler(x_key, self.row_count)
        else:  # float32 takes a third of the time, and simulated inputs need no more precision.
            x = random.normal(x_key, (len(coef) - 1, self.row_count), jnp.float32)
            x = (lax.optimization_barrier(x) if self.stores_x else x).T
        eta = coef[0] + (x.T * coef[1:, None]).sum(axis=0)
        arrays = self.outcome_sampler(y_key, eta, jnp.asarray(self.outcome_sampler.link.shapes))
        is_invalid = ~(arrays["probability"] <= 1).all()
        arrays = (arrays if self.details else {"y": arrays["y"]}) | {"unusable": is_invalid}
        return arrays if fixed_x is not None else arrays | {"columns": x.T}
