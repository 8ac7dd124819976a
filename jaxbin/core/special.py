"""Float64 special functions that replace JAX's where those are slow on CPU or inaccurate."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# While this is True, `exp`, `log` and `log1p` are traced as JAX's own, to be evaluated by NumPy.
use_native_functions = jax.make_user_context(False)


def evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate `coefficients`, constant term first, by Estrin's scheme, which pipelines well."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        terms = [a + b[0] * x if b else a for a, *b in batched(terms, 2, strict=False)]
        x = x * x
    return terms[0]


# XLA's `log` may call libm once per element, and its `exp` uses a division. The versions below
# vectorize with SIMD instructions, and are accurate to a few ULP.
_EXP_SERIES = [1 / math.factorial(k) for k in range(1, 14)]
_ATANH_SERIES = [2 / k for k in range(3, 21, 2)]
# Cody-Waite split of log(2): an integer multiple of the high part is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_MANTISSA_BITS, _BIAS = 52, 1023
_SHIFT = 2.0**_MANTISSA_BITS  # Adding this puts an integer in the low mantissa bits.
_ONE_BITS, _SQRT_HALF_BITS, _SHIFT_BITS = np.array([1, math.sqrt(0.5), _SHIFT]).view(np.int64)


def _to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int64)


def _to_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float64)


@jax.custom_jvp
def exp(x: Array) -> Array:
    """Return exp(x), which underflows to zero below -708.4 and overflows above 709.4."""
    if use_native_functions.value:
        return lax.exp(x)
    x = jnp.where(x < -709, -709.0, jnp.where(x > 710, 710.0, x))
    exponent = jnp.rint(x * (1 / math.log(2)))
    r = x - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW  # x = exponent * log(2) + r.
    power = _to_float(_to_bits(exponent + (_SHIFT + _BIAS)) << _MANTISSA_BITS)
    # Without the barrier, XLA would recompute the result in every fusion that uses it.
    return lax.optimization_barrier(power * (1 + r * evaluate_polynomial(_EXP_SERIES, r)))


def _compute_log(x: Array, excess: Array) -> Array:
    """Return log(x) for x >= 0, where `excess` is x - 1 to full precision."""
    shifted = _to_bits(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent_bits = lax.shift_right_logical(shifted, _MANTISSA_BITS)
    exponent = _to_float(exponent_bits | _SHIFT_BITS) - (_SHIFT + _BIAS)
    mantissa = _to_float((shifted & (2**_MANTISSA_BITS - 1)) + _SQRT_HALF_BITS)
    excess = jnp.where(exponent == 0, excess, mantissa - 1)
    s = excess / (2 + excess)
    # log(mantissa) = 2 atanh(s), arranged so that rounding in `s` affects only a correction term.
    value = exponent * math.log(2)
    value += excess - s * (excess - s * s * evaluate_polynomial(_ATANH_SERIES, s * s))
    return jnp.where(x == 0, -jnp.inf, jnp.where(x < jnp.inf, value, x))


@jax.custom_jvp
def log(x: Array) -> Array:
    return lax.log(x) if use_native_functions.value else _compute_log(x, x - 1)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    return lax.log1p(x) if use_native_functions.value else _compute_log(1 + x, x)


exp.defjvps(lambda dx, value, _: dx * value)
log.defjvps(lambda dx, _, x: dx / x)
log1p.defjvps(lambda dx, _, x: dx / (1 + x))


_ARCTAN_SERIES = [(-1) ** k / (2 * k + 1) for k in range(20)]


@jax.custom_jvp
def arccot(t: Array) -> Array:
    """Return arccot(t) for t >= 0, by a series around the nearest of 0, π/4 and π/2."""
    is_low, is_high = t < math.sqrt(2) - 1, t > math.sqrt(2) + 1

    def select_branch(*values: Any) -> Array:
        return jnp.where(is_low, values[0], jnp.where(is_high, values[2], values[1]))

    z = select_branch(-t, 1 - t, 1.0) / select_branch(1.0, 1 + t, t)
    base_angle = select_branch(math.pi / 2, math.pi / 4, 0.0)
    return lax.optimization_barrier(base_angle + z * evaluate_polynomial(_ARCTAN_SERIES, z * z))


arccot.defjvps(lambda dt, _, t: -dt / (1 + t * t))


_SERIES_RADIUS, _SERIES_TERM_COUNT = 0.05, 13
_MAX_STUKEL_ARGUMENT = 300.0  # The square of its exponential is still finite.


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def compute_stukel_scale(order: int, u: Array) -> Array:
    """Return derivative number `order` of the factor by which Stukel's link scales `eta`.

    The factor is (exp(u) - 1) / u for u >= 0, and -log(1 - u) / u for u < 0. Near zero the closed
    forms suffer cancellation, so a Taylor series is used. Autodiff through it would compile slowly.
    """
    powers, is_positive = range(order, order + _SERIES_TERM_COUNT), u >= 0
    exp_series = evaluate_polynomial([1 / (k + 1) / math.factorial(k - order) for k in powers], u)
    log_series = evaluate_polynomial([math.perm(k, order) / (k + 1) for k in powers], u)
    u = jnp.minimum(u, _MAX_STUKEL_ARGUMENT)
    exp_u = exp(u)
    value = jnp.where(is_positive, exp_u - 1, -log1p(-u)) / u
    for n in range(1, order + 1):
        derivative = jnp.where(is_positive, exp_u, math.factorial(n - 1) / (1 - u) ** n)
        value = (derivative - n * value) / u
    series = jnp.where(is_positive, exp_series, log_series)
    return lax.optimization_barrier(jnp.where(jnp.abs(u) < _SERIES_RADIUS, series, value))


@compute_stukel_scale.defjvp
def _compute_stukel_jvp(order: int, u: tuple[Array], du: tuple[Array]) -> tuple[Array, Array]:
    return compute_stukel_scale(order, *u), compute_stukel_scale(order + 1, *u) * du[0]


# JAX's `log_ndtr` is slow, and its second derivative is off by 2e-6 at -20. The replacement uses a
# minimax rational approximation of hazard(t) - t, with relative error 3e-17 over all t >= 0.
_EXCESS_NUMERATOR = (
    0.7978845608028654, 1.148621294180124, 0.834739257351821, 0.395271897475691,
    0.13365246585822743, 0.03353507410013059, 0.006311433118717541, 0.0008808014237423387,
    8.762573923810648e-05, 5.662514313081091e-06, 1.837213822219766e-07,
)  # fmt: skip
_EXCESS_DENOMINATOR = (
    1.8950128829302155, 1.772615654602441, 1.0677791784485557, 0.4572950890692358,
    0.14575729314533226, 0.03526270187951086, 0.006485582268642162, 0.0008921264523707717,
    8.799318200254006e-05, 5.6625143130811095e-06, 1.837213822219766e-07,
)  # fmt: skip
_ASYMPTOTIC_THRESHOLD = 1e9  # Above this, hazard(t) - t equals 1 / t to machine precision.
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def _compute_hazard_excess(t: Array) -> Array:
    """Return hazard(t) - t of the standard normal distribution, for t >= 0."""
    capped = jnp.where(t < _ASYMPTOTIC_THRESHOLD, t, _ASYMPTOTIC_THRESHOLD)
    numerator = evaluate_polynomial(_EXCESS_NUMERATOR, capped)
    return numerator / (1 + t * evaluate_polynomial(_EXCESS_DENOMINATOR, capped))


@jax.custom_jvp
def _compute_hazard(t: Array) -> Array:
    return t + _compute_hazard_excess(t)


_compute_hazard.defjvps(lambda dt, hazard, t: hazard * _compute_hazard_excess(t) * dt)


def _compute_log_pdf(t: Array) -> Array:
    return -t * t / 2 - _LOG_SQRT_2PI


@jax.custom_jvp
def _compute_reversed_hazard(t: Array) -> Array:
    """Return pdf(t) / cdf(t) of the standard normal distribution, for t >= 0."""
    density, hazard = exp(_compute_log_pdf(t)), _compute_hazard(t)
    return density * hazard / (hazard - density)


_compute_reversed_hazard.defjvps(lambda dt, ratio, t: -ratio * (t + ratio) * dt)


@jax.custom_jvp
def compute_normal_log_tails(t: Array) -> tuple[Array, Array]:
    """Return log P(Z > t) and log P(Z < t) for a standard normal Z and t >= 0."""
    hazard = _compute_hazard(t)
    return _compute_log_pdf(t) - log(hazard), log1p(-exp(_compute_log_pdf(t)) / hazard)


compute_normal_log_tails.defjvps(
    lambda dt, _, t: (-_compute_hazard(t) * dt, _compute_reversed_hazard(t) * dt)
)
