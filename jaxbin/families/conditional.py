"""The row term of conditional logit, whose sum over a group is a log characteristic function.

A group's conditional likelihood is its binomial likelihood divided by P(S = k), where S is the
number of events and k its observed value. That probability is the mean of E exp(iθ(S - k)) over
equally spaced angles θ, and each expectation is a product over the rows.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbin.core.special import arccot, exp, log


def differentiate_characteristic(tangent: Array, eta: Array, trials: Array) -> Any:
    """Return log E exp(iθ(s - trials / 2)) for a row's events s, with two derivatives in `eta`.

    `tangent` is tan(θ / 2), for θ in (0, π). The real part omits its constant, trials × log
    cos(θ / 2). Each of the three results is a pair: the real and the imaginary part.
    """

    def compute_parts(eta: Array) -> tuple[Array, Array]:
        slope = (1 - 2 / (1 + exp(jnp.clip(eta, -300, 300)))) * tangent  # (p - q) tan(θ / 2)
        sign = jnp.where(slope < 0, -1.0, 1.0)
        return trials * log(1 + slope**2) / 2, trials * sign * (math.pi / 2 - arccot(sign * slope))

    def compute_gradients(eta: Array) -> Any:
        return jax.jvp(compute_parts, (eta,), (jnp.ones_like(eta),))

    (values, gradients), (_, hessians) = jax.jvp(compute_gradients, (eta,), (jnp.ones_like(eta),))
    return values, gradients, hessians
