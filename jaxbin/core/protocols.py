"""The interfaces between likelihoods, kernels and the storage of the rows.

A *kernel* is a hashable function `kernel(block, *args)` of one `RowBlock`. A `RowSource` sums it
over all rows, wherever they are stored. A `Family` defines the likelihood of one row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxbin.core.design_blocks import DesignBlock

type Point = tuple[Any, ...]  # A row's linear predictor, then the auxiliary parameters.
type Form = tuple[Point, ...]  # A square matrix over the coordinates of a `Point`.


class Kernel(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class RowBlock(NamedTuple):
    """Consecutive rows. Each array has shape (rows,), or (rows, members) in a batch."""

    design: DesignBlock
    # A NamedTuple of weighted sufficient statistics, whose property `weights` is each row's total
    # weight. The log-likelihood is linear in them, so a row of zeros is absent, as padding is.
    response: Any
    offset: Any
    extras: Any = None  # A pytree of other per-row arrays that a kernel needs.


class Family(Protocol):
    """A likelihood, as hashable functions of one row's scalars. Autodiff differentiates them."""

    @property
    def auxiliary_starts(self) -> tuple[float, ...]:
        """The starting values of the parameters that follow the coefficients."""
        return ()

    @property
    def has_canonical_link(self) -> bool:
        """Whether the observed information equals the expected information."""
        return False

    @property
    def is_quadratic(self) -> bool:
        """Whether each term is at most quadratic in `eta`, and accepts a Python float."""
        return False

    def compute_loglik_terms(self, eta: Array, *auxiliary: Array) -> tuple[Array, ...]:
        """Return one term for each field of the response. Their inner product is the loglik."""

    def compute_expected_hessian(self, *term_gradients: Point) -> Form:
        """Return the expected Hessian for a weight of 1, from the gradients of the terms."""

    def predict_mean(self, eta: Array, *auxiliary: Array) -> Array:
        """Return the expected outcome."""


class RowSource(Protocol):
    """The rows of one model or of some members of a batch."""

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        """Return the sum of the pytrees `kernel(block, *args)` over all blocks."""

    def map_members(self, function: Callable[..., Any], *args: Any) -> Any:
        """Apply a JAX function of one model's arrays to each member, or to the only model."""
        return function(*args)


class SingleBlockSource(RowSource):
    """Rows that form one block."""

    def __init__(self, block: RowBlock) -> None:
        self.block = block

    def reduce_blocks(self, kernel: Kernel, *args: Any) -> Any:
        return kernel(self.block, *args)


class StaticPartial(NamedTuple):
    """Like `functools.partial`, but compared by value, so that it can key a compiled program."""

    function: Callable[..., Any]
    static_args: tuple[Any, ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*self.static_args, *args)


def bind_static(function: Callable[..., Any], *static_args: Any) -> Any:
    """Return `function` with its first arguments bound to these hashable values."""
    return StaticPartial(function, static_args)


def scale_response[T: tuple[Any, ...]](response: T, factors: Any) -> T:
    """Return `response` with each row's weight multiplied by its factor."""
    return type(response)(*(values * factors for values in response))
