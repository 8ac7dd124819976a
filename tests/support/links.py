"""User-defined link functions. Each returns the log-probabilities of success and of failure."""

import jax.numpy as jnp
from jax.nn import log_sigmoid


def evaluate_log_link(eta):
    """Evaluate the log link, whose probability exceeds 1 where `eta > 0`."""
    return eta, jnp.log(-jnp.expm1(eta))


def evaluate_scobit_link(eta, log_power):
    """Evaluate the skewed logit, in which P(failure) is `expit(-eta) ** exp(log_power)`."""
    log_q = jnp.exp(log_power) * log_sigmoid(-eta)
    return jnp.log(-jnp.expm1(log_q)), log_q
