"""Links: pure functions from a linear predictor to `(log p, log(1 - p))`.

They are written so that autodiff stays accurate in both tails. The smaller of the two
probabilities is computed in log space, and the larger from it with `log1p`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbin.core import special
from jaxbin.core.special import arccot, exp, log, log1p
from jaxbin.core.tracing import FrozenFunction
from jaxbin.errors import InputError

type LogProbabilities = tuple[Array, Array]

# The offset of an assay's control row. It stands for -inf, and stays finite in sums and products.
CONTROL_OFFSET = -1e100
MAX_CONTROL_PREDICTOR = -1e50

_INITIAL_NATURAL_RESPONSE = 0.05
_CLOGLOG_SERIES = (1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800)


@dataclass(frozen=True, init=False)
class Link:
    """A link function, defined by a JAX function of the linear predictor.

    Any value that `f` captures is frozen when the link is constructed.

    Args:
        f: A JAX function of scalars, `f(eta, *shapes) -> (log p, log(1 - p))`. The probability `p`
            must increase with the linear predictor `eta`.
        shapes: The starting values of any shape parameters, as a sequence or a mapping from name
            to value. They are estimated with the coefficients, and follow them in `coef`.
        name: The link's label in results. By default, the name of `f`.

    >>> from jax.nn import log_sigmoid
    >>> Link(lambda eta: (log_sigmoid(1.7 * eta), log_sigmoid(-1.7 * eta)), name="ogive")
    Link('ogive')
    """

    function: Callable[..., LogProbabilities]
    shapes: tuple[float, ...]
    shape_names: tuple[str, ...]
    name: str

    def __init__(
        self,
        f: Callable[..., LogProbabilities],
        shapes: Sequence[float] | Mapping[str, float] = (),
        name: str | None = None,
    ) -> None:
        if not callable(f):
            raise InputError(f"f={f!r} must be a JAX function f(eta) -> (log p, log(1 - p)).")
        try:
            numbered: dict[str, Any] = {f"shape{i}": value for i, value in enumerate(shapes, 1)}
            starts_by_name = shapes if isinstance(shapes, Mapping) else numbered
            starts = tuple(float(value) for value in starts_by_name.values())
        except (TypeError, ValueError) as error:
            raise InputError(
                f"shapes={shapes!r} is not a set of starting values. "
                "Pass numbers, as in shapes=(0.5,) or shapes={'skew': 0.5}."
            ) from error
        name = name or getattr(f, "__name__", "custom").replace("<lambda>", "custom")
        if not (isinstance(f, FrozenFunction) or getattr(f, "__module__", None) == __name__):
            f = FrozenFunction(f, 1 + len(starts))
        # The dataclass is frozen, because a link is part of the cache key of compiled programs.
        vars(self).update(function=f, shapes=starts, shape_names=tuple(starts_by_name), name=name)

    def __call__(self, eta: Array, *shapes: Array) -> LogProbabilities:
        """Return `log p` and `log(1 - p)` at the scalar `eta` and the values of the `shapes`."""
        return self.function(eta, *shapes)

    def __repr__(self) -> str:
        return f"Link({self.name!r})"

    @property
    def is_builtin(self) -> bool:
        """Whether jaxbin defines this link, so that its function is not a caller's."""
        if isinstance(self.function, _FixedShapes | _NaturalResponse | _Averaged):
            return self.function.link.is_builtin
        return not isinstance(self.function, FrozenFunction)

    @property
    def has_boundary(self) -> bool:
        """Whether this is the log or the identity link, whose p is 0 or 1 at a finite `eta`."""
        return self.function in (log_link, identity)

    @property
    def has_likelihood(self) -> bool:
        """Whether a model with this link is binomial. If not, its fitted p may exceed 1."""
        return self.function not in (linear, poisson)

    @property
    def natural_response(self) -> float | None:
        """The fixed rate of natural response; NaN if it is the last shape, and None without one."""
        if not isinstance(self.function, _NaturalResponse):
            return None
        return math.nan if self.function.rate is None else self.function.rate

    @property
    def tolerance_link(self) -> Link:
        """This link without any natural response: the distribution function of the tolerances."""
        return self.function.link if isinstance(self.function, _NaturalResponse) else self

    def add_natural_response(self, rate: float | None) -> Link:
        """Return the link p = rate + (1 - rate) F, where F is `tolerance_link`.

        A `rate` of None is estimated, as the shape `natural_response`.
        """
        base = self.tolerance_link
        shapes = dict(zip(base.shape_names, base.shapes, strict=True))
        shapes |= {"natural_response": _INITIAL_NATURAL_RESPONSE} if rate is None else {}
        return Link(_NaturalResponse(base, rate), shapes, self.name)

    def average_over_intercepts(self, sd: float) -> Link:
        """Return the mean of this link over a normal intercept, whose SD is the last shape."""
        # The trapezoid rule needs a spacing that is small on the scale of the link too.
        return Link(
            _Averaged(self, 32 * 4 ** math.ceil(math.log(max(0.75 * sd, 1), 4))),
            dict(zip(self.shape_names, self.shapes, strict=True)) | {"random_sd": sd},
            self.name,
        )

    @staticmethod
    def stukel(a1: float | None = None, a2: float | None = None) -> Link:
        """Return Stukel's generalized logit, which has one shape parameter for each tail.

        A shape of zero gives the logit's tail, and a positive shape gives a shorter one.

        Args:
            a1: The fixed shape for probabilities above one half, or None to estimate it as the
                term `alpha1`.
            a2: The fixed shape for probabilities below one half, or None to estimate it as the
                term `alpha2`.

        Returns:
            A link for the option `link`.
        """
        for name, value in (("a1", a1), ("a2", a2)):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise InputError(f"{name}={value!r} must be a finite number, or None to fit it.")
        fixed = (None if value is None else float(value) for value in (a1, a2))
        shapes = {name: 0.0 for name, value in (("alpha1", a1), ("alpha2", a2)) if value is None}
        return Link(_Stukel(*fixed), shapes, "stukel")

    def replace_shapes(self, shapes: Iterable[float]) -> Link:
        """Return this link with `shapes` as the starting values of its shape parameters."""
        return Link(self.function, dict(zip(self.shape_names, shapes, strict=True)), self.name)

    def fix_shapes(self) -> Link:
        """Return this link with its shape parameters fixed at their starting values."""
        if not self.shapes:
            return self
        if isinstance(self.function, _Stukel) and not any((*astuple(self.function), *self.shapes)):
            return LINKS["logit"]  # Equivalent, and probably compiled already.
        return Link(_FixedShapes(self), name=self.name)


@dataclass(frozen=True)
class _FixedShapes:
    """`link` at its starting shapes. Unlike a closure it compares by value, so jit caches hit."""

    link: Link

    def __call__(self, eta: Array) -> LogProbabilities:
        return self.link(eta, *map(jnp.asarray, self.link.shapes))


@dataclass(frozen=True)
class _NaturalResponse:
    """Abbott's p = rate + (1 - rate) F, where F is `link`. A `rate` of None is the last shape."""

    link: Link
    rate: float | None

    @property
    def fingerprint(self) -> str:
        """That of a caller's `link`."""
        return self.link.function.fingerprint  # type: ignore[attr-defined]

    def __call__(self, eta: Array, *shapes: Array) -> LogProbabilities:
        rate = shapes[-1] if self.rate is None else jnp.asarray(self.rate)
        is_control = eta < MAX_CONTROL_PREDICTOR
        log_f, log_s = self.link(jnp.where(is_control, 0.0, eta), *shapes[: len(self.link.shapes)])
        log_q = log1p(-rate) + jnp.where(is_control, 0.0, log_s) + jnp.where(rate < 0, jnp.nan, 0.0)
        p = rate + (1 - rate) * jnp.where(is_control, 0.0, exp(log_f))
        return jnp.where(p < 0.5, log(p), log1p(-exp(jnp.where(p < 0.5, -1.0, log_q)))), log_q


@dataclass(frozen=True)
class _Averaged:
    """The mean of `link` at eta + last shape × normal z, with `side_count` nodes on each side."""

    link: Link
    side_count: int

    def __call__(self, eta: Array, *shapes: Array) -> LogProbabilities:
        nodes = np.linspace(-8, 8, 2 * self.side_count + 1)
        weights = np.exp(-(nodes**2) / 2)
        log_p, log_q = jax.vmap(lambda v: self.link(v, *shapes[:-1]))(eta + shapes[-1] * nodes)
        return tuple(log((exp(v) * weights / weights.sum()).sum()) for v in (log_p, log_q))  # type: ignore[return-value]


def logit(eta: Array) -> LogProbabilities:
    """Return the log probabilities under the logistic distribution."""
    abs_eta = _compute_abs(eta)
    log_body = -log1p(exp(-abs_eta))
    return _assign_tails(eta, log_body - abs_eta, log_body)


def probit(eta: Array) -> LogProbabilities:
    """Return the log probabilities under the standard normal distribution."""
    return _assign_tails(eta, *special.compute_normal_log_tails(_compute_abs(eta)))


def cauchit(eta: Array) -> LogProbabilities:
    """Return the log probabilities under the standard Cauchy distribution."""
    tail = arccot(_compute_abs(eta)) / math.pi
    return _assign_tails(eta, log(tail), log1p(-tail))


def cloglog(eta: Array) -> LogProbabilities:
    """Return the log probabilities of the minimum Gumbel distribution, p = 1 - exp(-exp(eta))."""
    # Each branch of a `where` gets an argument at which it is finite, to avoid NaN gradients.
    safe_exp = exp(jnp.where(eta > 700, 0.0, eta))
    hazard, capped = jnp.where(eta > 700, jnp.inf, safe_exp), jnp.where(eta < 10, safe_exp, 1e4)
    return _complement_exponential(capped, eta), -hazard


def _complement_exponential(t: Array, log_t: Array) -> Array:
    """Return log(1 - exp(-t))."""
    is_small = t < 0.1
    small = jnp.where(is_small, t, 0.0)
    # The series of log((1 - exp(-t)) / t), whose closed-form derivatives suffer cancellation.
    series = small * (-1 / 2 + small * special.evaluate_polynomial(_CLOGLOG_SERIES, small * small))
    closed_form = log1p(-exp(-jnp.where(is_small, 1.0, t)))
    return jnp.where(is_small, log_t + series, closed_form)


def loglog(eta: Array) -> LogProbabilities:
    """Return the log probabilities of the maximum Gumbel distribution, p = exp(-exp(-eta))."""
    log_q, log_p = cloglog(-eta)
    return log_p, log_q


@dataclass(frozen=True)
class _Stukel:
    """Stukel's link, with the shapes for positive and negative `eta`. None marks a free shape.

    Checkpoints store a digest of its `repr`, so the class and field names must not change.
    """

    above: float | None
    below: float | None

    def __call__(self, eta: Array, *shapes: Array) -> LogProbabilities:
        free_shapes = iter(shapes)
        above, below = (next(free_shapes) if a is None else a for a in (self.above, self.below))
        u = jnp.where(eta < 0, below, above) * _compute_abs(eta)
        return logit(eta * special.compute_stukel_scale(0, u))


def linear(eta: Array) -> LogProbabilities:
    """Return the log probabilities under the identity link, p = eta.

    The linear probability model has no likelihood, because p may be outside [0, 1].
    """
    return jnp.log(eta), jnp.log1p(-eta)


def log_link(eta: Array) -> LogProbabilities:
    """Return the log probabilities under p = exp(eta), which are valid where `eta` <= 0."""
    return eta, _complement_exponential(-eta, jnp.log(jnp.where(eta > -1, -eta, 1.0)))


def identity(eta: Array) -> LogProbabilities:
    """Return the log probabilities under p = eta. Unlike `linear`, it is fitted by likelihood."""
    return linear(eta)


def poisson(eta: Array) -> LogProbabilities:
    """Return the output of `log_link`, for the model that is fitted by Poisson's likelihood."""
    return log_link(eta)


LINKS = {f.__name__: Link(f) for f in (logit, probit, cloglog, loglog, cauchit)}
LINKS["stukel"] = Link.stukel()
LINKS |= {"log": Link(log_link, name="log"), "identity": Link(identity)}
LINEAR, POISSON = Link(linear), Link(poisson, name="log")


def find_finite_predictors(eta: Any) -> Any:
    """Return the mask of the linear predictors that are finite, and are not those of controls."""
    return (eta > MAX_CONTROL_PREDICTOR) & (eta < math.inf)


def resolve_link(link: object) -> Link:
    """Return `link` if it is a Link, or else the built-in link of that name."""
    if isinstance(link, Link):
        return link
    if isinstance(link, str) and (builtin := LINKS.get(link.strip().lower())):
        return builtin
    raise InputError(
        f"link={link!r} is not known. Use one of {', '.join(map(repr, LINKS))}, or wrap a custom "
        "function in jb.Link."
    )


def _compute_abs(eta: Array) -> Array:
    """Return |eta|, with derivative +1 at zero to match the branch in `_assign_tails`."""
    return jnp.where(eta < 0, -eta, eta)


def _assign_tails(eta: Array, log_tail: Array, log_body: Array) -> LogProbabilities:
    """Return a symmetric link's output from log P(Z > |eta|) and log P(Z < |eta|)."""
    return jnp.where(eta < 0, log_tail, log_body), jnp.where(eta < 0, log_body, log_tail)
