"""Evaluation of a link on arrays: its values, derivatives and inverse, and its validation.

The linear predictor `eta` may have any shape. `shapes` holds the link's shape parameters along its
last axis, and its other axes broadcast with `eta`. Derivatives are with respect to the `Point`,
which is `eta` followed by the shape parameters. `total_size` is as in `map_rows_stacked`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbin.array_types import FloatArray
from jaxbin.core.links import LINEAR, Link, identity
from jaxbin.core.protocols import Family, bind_static
from jaxbin.errors import InputError
from jaxbin.execution.row_functions import map_rows_stacked
from jaxbin.families import get_family
from jaxbin.families.binomial import MAX_LOG_PROBABILITY, Binomial

_GRID_SIZE = 8192  # At most `MAX_NUMPY_LENGTH`, so that a table needs no compilation.
_MAX_INVERSION_STEPS = 8
_REMEDY = "Pass a JAX function f(eta, *shapes) -> (log p, log(1 - p)) whose p increases with eta."


def compute_log_probabilities(link: Link, eta: Any, shapes: Any, total_size: float = 0) -> Any:
    """Return `log p` and `log(1 - p)`, of shape (2, *eta.shape). Infinite `eta` gives limits."""
    return _map_points(Binomial.compute_log_probabilities, Binomial(link), eta, shapes, total_size)


def compute_link_gradients(link: Link, eta: FloatArray, shapes: Any) -> FloatArray:
    """Return the gradients of `log p` and `log(1 - p)`, of shape (2, point size, *eta.shape)."""
    gradients = _map_points(_differentiate_terms, Binomial(link), eta, shapes)
    return gradients.reshape(2, 1 + len(link.shapes), *eta.shape)


def compute_link_hessians(link: Link, eta: FloatArray, shapes: Any) -> FloatArray:
    """Return the Hessians of `log p` and `log(1 - p)`: (2, point size, point size, *eta.shape)."""
    hessians = _map_points(_differentiate_terms_twice, Binomial(link), eta, shapes)
    return hessians.reshape(2, *(1 + len(link.shapes),) * 2, *eta.shape)


def compute_probabilities(
    link: Link, eta: Any, shapes: Any, total_size: float = 0, is_log: bool = False
) -> Any:
    """Return p and then its gradient, of shape (1 + point size, *eta.shape).

    Entry 1, the derivative with respect to `eta`, is the density. With `is_log`, log p replaces p.
    """
    return _map_points(_differentiate_mean, _get_mean_model(link, is_log), eta, shapes, total_size)


def compute_densities(link: Link, eta: Any, shapes: Any, is_log: bool = False) -> Any:
    """Return the density dp/deta and then its gradient, of shape (1 + point size, *eta.shape).

    With `is_log`, log p replaces p.
    """
    return _map_points(_differentiate_density, _get_mean_model(link, is_log), eta, shapes)


def can_leave_range(link: Link) -> bool:
    """Return whether some predictor is invalid, as its probability is outside of [0, 1]."""
    return link.has_boundary or (not link.is_builtin and any(tabulate_link(link).exits_range))


def mask_out_of_range(values: Any, link: Link, eta: Any, shapes: Any) -> Any:
    """Return `values`, with NaN at each predictor whose probability is outside of [0, 1]."""
    is_invalid = (compute_log_probabilities(link, eta, shapes) > MAX_LOG_PROBABILITY).any(axis=0)
    return eta.__array_namespace__().where(is_invalid, np.nan, values)


def approximate_quantile(link: Link, level: Any) -> Any:
    """Return the approximate `eta` at which p is the fraction `level` of its range."""
    table, xp = tabulate_link(link), jnp if isinstance(level, Array) else np
    return xp.interp(xp.log(level) - xp.log1p(-level), table.log_odds, table.eta)


def invert_link(link: Link, p: FloatArray, shapes: Any) -> FloatArray:
    """Return the `eta` that gives each probability in `p`, or NaN where there is none.

    Interpolation on a grid gives the initial values, which Newton's method refines in log-odds.
    """
    if link == LINEAR:
        return p
    target, grid = np.log(p) - np.log1p(-p), _get_predictor_grid()
    with np.errstate(all="ignore"):
        log_odds = np.subtract(*compute_log_probabilities(link, grid, shapes))
        eta = np.interp(target, log_odds[np.isfinite(log_odds)], grid[np.isfinite(log_odds)])
        for _ in range(_MAX_INVERSION_STEPS):
            residual = np.subtract(*compute_log_probabilities(link, eta, shapes)) - target
            if not (np.abs(residual) > 1e-14 * (1 + np.abs(target))).any():
                break
            eta = eta - residual / np.subtract(*compute_link_gradients(link, eta, shapes)[:, 0])
    return np.where(np.abs(residual) < 1e-9, eta, np.nan)


@lru_cache(maxsize=1)
def _get_predictor_grid() -> FloatArray:
    """Return increasing values of `eta` that are dense near zero and extend to about ±2e8."""
    return np.sinh(np.linspace(-20, 20, _GRID_SIZE))


class LinkTable(NamedTuple):
    """A link's log-odds on a grid of `eta`, after rescaling the range of p to (0, 1)."""

    eta: FloatArray
    log_odds: FloatArray
    is_concave: bool  # Whether both log probabilities are concave, so that a maximum is unique.
    # Whether p falls below 0, and whether it exceeds 1. `eta` cannot diverge in such a direction.
    exits_range: tuple[bool, bool]


@lru_cache(maxsize=64)
def tabulate_link(link: Link) -> LinkTable:
    """Tabulate `link` at its starting shapes. Raise `InputError` if it is not a valid link."""
    eta = _get_predictor_grid()
    try:
        logs = compute_log_probabilities(link, eta, link.shapes)
    except (TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Link {link.name!r} failed: {cause}\n{_REMEDY}") from error
    with np.errstate(all="ignore"):
        p, q = np.exp(logs)
        slope = np.diff(logs[:, ::8]) / np.diff(eta[::8])
        convex_mask = np.diff(slope) > 1e-6 * np.maximum(np.abs(slope[:, 1:]), 1e-3)
    is_concave = not (link.shapes or convex_mask[:, np.abs(eta[8:-8:8]) < 5].any())
    exits_above, exits_below = (logs > MAX_LOG_PROBABILITY).any(axis=1).tolist()
    valid_mask = ~np.isnan(p + q)
    eta, p, q = eta[valid_mask], p[valid_mask], q[valid_mask]
    if not valid_mask.any() or np.abs(p + q - 1).max() > 1e-6:
        raise InputError(f"The two probabilities of link {link.name!r} do not sum to 1. {_REMEDY}")
    if p[0] >= p[-1] or np.diff(p).min() < -1e-9:
        raise InputError(f"The probability of link {link.name!r} does not rise. {_REMEDY}")
    interior_mask = (p > p[0]) & (q > q[-1])
    log_odds = np.log(p[interior_mask] - p[0]) - np.log(q[interior_mask] - q[-1])
    return LinkTable(eta[interior_mask], log_odds, is_concave, (exits_below, exits_above))


class _LogMean(NamedTuple):
    """The part of a `Family` that predicts, with the logarithm of the mean of `family`."""

    family: Any

    @property
    def auxiliary_starts(self) -> tuple[float, ...]:
        return self.family.auxiliary_starts

    def predict_mean(self, *point: Array) -> Array:
        if isinstance(self.family, Binomial):  # Accurate where the probability underflows.
            return self.family.compute_log_probabilities(*point)[0]
        return jnp.log(self.family.predict_mean(*point))


def _get_mean_model(link: Link, is_log: bool) -> Any:
    family = get_family(LINEAR if link.function is identity else link)  # Defined below 0 too.
    return _LogMean(family) if is_log else family


def _map_points(
    function: Callable[..., Any], family: Family, eta: Any, shapes: Any, total_size: float = 0
) -> Any:
    """Apply `function(family, *point)` at each `eta`, and stack its outputs on a first axis."""
    shapes = shapes if hasattr(shapes, "shape") else np.array(shapes)
    auxiliary = (shapes[..., k] for k in range(len(family.auxiliary_starts)))
    return map_rows_stacked(bind_static(function, family), eta, *auxiliary, total_size=total_size)


def _differentiate_terms(family: Binomial, *point: Array) -> Any:
    return _zero_nonfinite(jax.jacfwd(lambda point: family.link(*point))(point))


def _differentiate_terms_twice(family: Binomial, *point: Array) -> Any:
    return _zero_nonfinite(jax.jacfwd(jax.jacfwd(lambda point: family.link(*point)))(point))


def _differentiate_mean(family: Family, *point: Array) -> Any:
    gradient, mean = jax.jacfwd(lambda p: (family.predict_mean(*p),) * 2, has_aux=True)(point)
    return mean, _zero_nonfinite(gradient)


def _differentiate_density(family: Family, *point: Array) -> Any:
    density = jax.jacfwd(family.predict_mean)
    return _zero_nonfinite(jax.jacfwd(lambda p: (density(*p),) * 2, has_aux=True)(point)[::-1])


def _zero_nonfinite(derivatives: Any) -> Any:
    """Zero the derivatives that overflow far in a tail, where their multipliers vanish faster."""
    return jax.tree.map(lambda value: jnp.where(jnp.isfinite(value), value, 0.0), derivatives)
