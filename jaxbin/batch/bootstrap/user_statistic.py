"""Evaluate and differentiate the `statistic` of a bootstrap, a Python function of coefficients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.validation import format_values
from jaxbin.errors import InputError
from jaxbin.execution.compilation import enable_float64

_DIFFERENCE_STEP = 1e-4  # The step of the central differences, in standard errors.


class Coefficients(np.ndarray):
    """A coefficient vector that is also indexed by term name, at 1/50 of the cost of a Series."""

    term_indices: Mapping[str, int]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return np.array([self[item] for item in key])
        if isinstance(key, str):
            if (key := normalize_term_name(key, self.term_indices)) not in self.term_indices:
                terms = format_values(list(self.term_indices))
                raise InputError(f"There is no term {key!r}. The terms are {terms}.")
            key = self.term_indices[key]
        return np.asarray(self)[key]

    def __array_finalize__(self, source: Any) -> None:
        self.term_indices = getattr(source, "term_indices", {})


@dataclass(frozen=True)
class UserStatistic:
    """A user's `function` of the coefficients of `terms`, with one or more scalar components."""

    function: Callable[[Any], Any]
    terms: tuple[str, ...]

    def compute_names(self, coef: FloatArray) -> tuple[str, ...]:
        """Return the keys of the function's result at `coef`, or default names if it has none.

        Raises:
            InputError: `function` is not callable, or does not return numbers.
        """
        if not callable(self.function):
            raise InputError(f"statistic={self.function!r} must be a function of the coefficients.")
        (result,), size = self._call_function(coef[None]), self(coef[None]).size
        if isinstance(result, Mapping | pd.Series):
            return tuple(map(str, result.keys()))
        return ("statistic",) if size == 1 else tuple(f"statistic{i}" for i in range(size))

    def __call__(self, coefs: FloatArray) -> FloatArray:
        """Map `coefs` of shape (replicates, terms) to values of shape (replicates, components)."""
        results = self._call_function(coefs)
        try:
            if results[0] is None:
                raise TypeError("it returned None")
            if isinstance(first := results[0], Mapping):
                results = [[np.asarray(result[key]).item() for key in first] for result in results]
            return np.array(results, float).reshape(len(coefs), -1)
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(
                "statistic must return a number, or a vector or dict of numbers with the same "
                f"length in every replicate: {error}."
            ) from error

    def compute_jacobian(self, coef: FloatArray, std_errors: FloatArray) -> FloatArray:
        """Return the Jacobian at `coef` by central differences, shape (components, terms).

        The steps are proportional to `std_errors`. A term whose error is zero or NaN is not varied.
        """
        steps = _DIFFERENCE_STEP * np.nan_to_num(std_errors)
        differences = self(coef + np.diag(steps)) - self(coef - np.diag(steps))
        return (differences / np.where(steps > 0, 2 * steps, np.inf)[:, None]).T

    def _call_function(self, coefs: FloatArray) -> list[Any]:
        """Return the unconverted results for a copy of each row of `coefs`."""
        term_indices = {term: i for i, term in enumerate(self.terms)}
        rows = [row.view(Coefficients) for row in coefs.copy()]
        for row in rows:
            row.term_indices = term_indices
        with enable_float64():
            return list(map(self.function, rows))
