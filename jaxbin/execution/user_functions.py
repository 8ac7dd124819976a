"""Wrappers that validate the JAX functions that users pass, such as a study's generator.

Every study traces its functions again, and their programs are keyed by those traces. So a repeated
study compiles nothing, yet sees any change to a global variable that a function reads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src.config import check_static_indices  # JAX has no public context for this option.

from jaxbin.array_types import FloatArray
from jaxbin.core.tracing import TracedFunction, compute_fingerprint, trace_in_float64
from jaxbin.errors import InputError
from jaxbin.execution.compilation import enable_float64, jit_on_host
from jaxbin.execution.random_draws import call_sampler, draw_replicates, trace_sampler
from jaxbin.execution.threads import split_range

PER_ROW_OPTIONS = ("trials", "failures", "offset", "freq_weights", "sampling_weights")
_ESTIMAND_CHUNK_LENGTH = 1024  # Members are padded to this count, so that one program is compiled.


@dataclass(frozen=True, eq=False)
class UserCovariateSampler:
    """The user's `covariates(key, n)`, which must return shape (n, column_count)."""

    function: Callable[..., Any]
    column_count: int

    def __call__(self, key: Array, row_count: int) -> Array:
        shape = f"(n, {self.column_count})"
        contract = f"covariates(key, n) must return an {shape} array, a column for each slope"
        with _report_trace_errors(contract):
            x = _to_matrix(self.function(key, row_count))
        if x.shape != (row_count, self.column_count):
            raise InputError(f"{contract}, but for n={row_count} its shape is {x.shape}.")
        return x


@dataclass(frozen=True, eq=False)
class UserDataGenerator:
    """The user's `generate(key, n, coef)`, as a sampler with the signature of `DataGenerator`."""

    function: Callable[..., Any]
    row_count: int

    def __call__(self, key: Array, coef: Array, fixed_x: None) -> dict[str, Array]:
        """Return `X`, of shape (rows, columns), and `y` and any options, of shape (rows,)."""
        contract = (
            "generate(key, n, coef) must return (X, y), with n rows each, or (X, y, options) with "
            f"a dict of any of {', '.join(PER_ROW_OPTIONS)} and cluster"
        )
        n = self.row_count
        with _report_trace_errors(contract):
            result = self.function(key, n, coef)
        match result:
            case (x, y):
                options = {}
            case (x, y, Mapping() as mapping) if set(mapping) <= {*PER_ROW_OPTIONS, "cluster"}:
                options = dict(mapping)
            case _:
                raise InputError(f"{contract}, but its result has a different structure.")
        with _report_trace_errors(contract):
            arrays = {"X": _to_matrix(x), "y": jnp.asarray(y)}
        for name, values in options.items():
            arrays[name] = jnp.full(n, values) if np.ndim(values) == 0 else jnp.asarray(values)
        for name, values in arrays.items():
            if values.ndim != 1 + (name == "X") or len(values) != n:
                raise InputError(f"{contract}, but for n={n} {name} has shape {values.shape}.")
        return arrays


def require_pure_sampler(sampler: Callable[..., Any], element_count: int, *args: Any) -> None:
    """Raise `InputError` if two traces of `sampler(key, *args)` give different values for one key.

    NumPy's generators run only during tracing, so every replicate would get the same draws.
    `element_count` is as in `draw_replicates`.
    """
    first, second = (
        draw_replicates(call_sampler, 0, np.arange(1), None, element_count, trace, *args)
        for trace in (trace_sampler(sampler, *args), trace_sampler(sampler, *args))
    )
    if not all(np.array_equal(first[name], second[name], equal_nan=True) for name in first):
        raise InputError(
            "The function that draws the data gave two results for one key, so it has another "
            "source of randomness, such as numpy.random. Draw only with jax.random, from the key."
        )


@dataclass(frozen=True, eq=False)
class Estimand:
    """The user's `estimand(coef)`, with standard errors by the delta method."""

    function: Callable[[Array], Any]
    _traces: dict[int, TracedFunction] = field(default_factory=dict)  # By parameter count.

    def __call__(self, coef: FloatArray, vcov: FloatArray) -> dict[str, FloatArray]:
        """Evaluate the estimands for each member of a batch.

        Args:
            coef: The estimates, of shape (members, parameters).
            vcov: Their covariances, of shape (members, parameters, parameters).

        Returns:
            By estimand name, the values and the standard errors, of shape (2, members). Both are
            NaN where the estimand depends on a coefficient that is not finite.
        """
        coef, vcov, parts = np.where(np.isfinite(coef), coef, np.nan), np.nan_to_num(vcov), []
        if (size := coef.shape[1]) not in self._traces:
            self._traces[size] = TracedFunction.from_function(
                self._apply_delta_method, coef[0], vcov[0]
            )
        for members in split_range(0, len(coef), _ESTIMAND_CHUNK_LENGTH):
            padded = np.resize(np.arange(members.start, members.stop), _ESTIMAND_CHUNK_LENGTH)
            parts.append(_map_members(self._traces[size], coef[padded], vcov[padded]))
        return {name: np.hstack([p[name] for p in parts])[:, : len(coef)] for name in parts[0]}

    def compute_fingerprint(self, parameter_count: int) -> str:
        """Return a digest of the function's jaxpr, for a `coef` of length `parameter_count`."""
        jaxpr, _ = trace_in_float64(self.compute_values, np.zeros(parameter_count))
        return compute_fingerprint(jaxpr)

    def compute_values(self, coef: Array) -> dict[str, Array]:
        """Return each estimand's scalar value by name, at `coef` of shape (parameters,)."""
        return _evaluate_by_name(self.function, "estimand", coef)

    def _apply_delta_method(self, coef: Array, vcov: Array) -> dict[str, Array]:
        values = self.compute_values(coef)
        gradients = jax.jacfwd(self.compute_values)(jnp.nan_to_num(coef, nan=1.0))
        return {  # Adding 0 × value propagates a NaN value to its standard error.
            name: jnp.array([values[name], jnp.sqrt(g @ vcov @ g) + 0 * values[name]])
            for name, g in gradients.items()
        }


def differentiate_function(
    function: Any, points: FloatArray, label: str, names: Sequence[str] = ()
) -> tuple[tuple[str, ...], FloatArray, FloatArray]:
    """Evaluate a user's JAX `function` of a vector at each of `points`, of shape (sets, size).

    It is run eagerly, since it is called only once or twice. It may index the vector by `names`.

    Returns:
        The names of its outputs, which are based on `label` unless it returns a dict. Then their
        values, of shape (sets, outputs), and their Jacobians, of shape (sets, outputs, size).
    """
    if not callable(function):
        raise InputError(f"{label}={function!r} must be a JAX function of a vector.")
    output_names: list[str] = []

    def evaluate(vector: Array) -> Array:
        try:
            outputs = _evaluate_by_name(function, label, vector)
        except InputError as error:
            if not (names and isinstance(error.__cause__, TypeError)):
                raise
            outputs = _evaluate_by_name(function, label, _NamedVector(vector, tuple(names)))
        output_names[:] = outputs
        return jnp.array(list(outputs.values()))

    with enable_float64(), jax.default_device("cpu"):
        values = jax.vmap(evaluate)(jnp.asarray(points))
        jacobians = jax.vmap(jax.jacfwd(evaluate))(np.where(np.isfinite(points), points, 1.0))
    return tuple(output_names), np.array(values), np.array(jacobians)


@dataclass(frozen=True)
class _NamedVector:
    """A traced vector that is also indexed by name."""

    values: Array
    names: tuple[str, ...]

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, str) and key not in self.names:
            raise IndexError(f"There is no term {key!r}. The terms are {', '.join(self.names)}.")
        return self.values[self.names.index(key) if isinstance(key, str) else key]


def _evaluate_by_name(function: Callable[[Any], Any], label: str, vector: Any) -> dict[str, Array]:
    """Return each scalar of `function(vector)`, by its key or else by `label` and its index."""
    with _report_trace_errors(f"{label} must return a number, a vector or a dict of numbers"):
        values = function(vector)
        if not isinstance(values, Mapping):
            outputs = jnp.ravel(jnp.asarray(values))
            suffixes = map(str, range(outputs.size)) if outputs.size > 1 else [""]
            values = {label + s: v for s, v in zip(suffixes, outputs, strict=True)}
        return {str(name): jnp.asarray(v, float).reshape(()) for name, v in values.items()}


@jit_on_host()
def _map_members(function: TracedFunction, coef: Array, vcov: Array) -> dict[str, Array]:
    return jax.vmap(lambda *args: function(*args), out_axes=1)(coef, vcov)


def _to_matrix(values: Any) -> Array:
    x = jnp.asarray(values)
    return x[:, None] if x.ndim == 1 else x


@contextmanager
def _report_trace_errors(contract: str) -> Iterator[None]:
    """Convert an error from tracing a user's function to an `InputError` that states `contract`.

    An index out of range is such an error. By default JAX would read the last element instead.
    """
    try:
        with check_static_indices(True):
            yield
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{contract}, using only jax.numpy and jax.random. It failed: {cause}"
        ) from error
