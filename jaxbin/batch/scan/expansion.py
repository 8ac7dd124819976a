"""The null model's log-likelihood as a quartic polynomial, with a bound on its error.

A rare candidate moves the other coefficients very little, so this polynomial can replace a pass
over all rows. Its variables are the displacements of the whitened coefficients of `NullProjection`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxbin.array_types import FloatArray, Mask
from jaxbin.batch.scan.projection import NullProjection
from jaxbin.core.likelihood import Curvature, Evaluation, Likelihood, differentiate_fitted_row
from jaxbin.core.linalg import PackedTriangle, get_packed_indices, unpack_triangle
from jaxbin.core.penalties import Penalty
from jaxbin.core.protocols import Family, RowSource, bind_static
from jaxbin.execution.row_functions import map_rows
from jaxbin.execution.threads import split_range

# On the sum of three worst cases: an estimate's error in standard errors, the relative error of its
# standard error, and the absolute error of its statistic.
_MAX_ERROR = 5e-7
# Each row's information is interpolated at these shifts of its predictor.
_NODES = np.linspace(-0.02, 0.02, 5)
_BLOCK_ELEMENTS = 2**17
_TYPICAL_ERROR_RATIO = 0.03  # Of a rare candidate's error to the bound, without an effect.


@register_dataclass
@dataclass(frozen=True)
class ExpansionPenalty(Penalty):
    """Adds the polynomial to a batch's likelihood. The last parameter is not one of its variables.

    `observed` and `expected` hold the Taylor coefficients of each kind of information, as tensors
    with 2, 3 and 4 axes of columns.
    """

    score: Any
    third_moment: Any
    observed: tuple[Any, ...]
    expected: tuple[Any, ...]

    def evaluate(
        self, source: RowSource, kernel: Likelihood, params: Any, active: Any, *args: Any
    ) -> Evaluation:
        loglik, score, curvature, _ = source.reduce_blocks(kernel, params, *args)
        shift, padding = params[:-1], ((0, 1), (0, 0))
        terms = _expand_information(self.observed, shift)
        products = [(term * shift).sum(axis=1) for term in terms]
        gradient = self.score[:, None] - products[0] - products[1] / 2 - products[2] / 3
        slope = self.score[:, None] - products[0] / 2 - products[1] / 6 - products[2] / 12
        if args:  # Firth's penalty adds half the trace of covariance × the information's gradient.
            linear, quadratic = (jnp.tensordot(t, args[0][:-1, :-1], 2) for t in self.expected[1:])
            gradient += linear / 2 + (quadratic * shift).sum(axis=1)
        if curvature is not None:
            if kernel.information == "expected":
                terms = _expand_information(self.expected, shift)
            information = jnp.pad(terms[0] + terms[1] + terms[2], ((0, 1), *padding))
            curvature = Curvature(
                unpack_triangle(curvature.information) + information,
                curvature.third_moment + jnp.pad(self.third_moment[:, None], padding),
            )
        loglik += (slope * shift).sum(axis=0)
        return Evaluation(loglik, score + jnp.pad(gradient, padding), curvature)


def _expand_information(tensors: tuple[Any, ...], shift: Any) -> list[Any]:
    """Return the terms of degree 0, 1 and 2 in `shift`, each (columns, columns, members)."""
    squares = shift[:, None] * shift
    return [tensors[0][..., None], tensors[1] @ shift, jnp.tensordot(tensors[2], squares, 2)]


class NullExpansion(NamedTuple):
    """The polynomial, and the size of the first term that it omits."""

    penalty: ExpansionPenalty
    x: FloatArray
    remainders: FloatArray  # (rows,). The absolute third derivative of each row's information.
    max_remainder: float  # The largest Σ remainder × |x|³ × (x @ direction)², for a unit direction.

    @classmethod
    def from_projection(
        cls, projection: NullProjection, family: Family, response: Any
    ) -> NullExpansion:
        """Expand around the coefficients of `projection`, omitting the constant term."""
        x, response = projection.x, response._make(np.asarray(v, float) for v in response)
        tensors, remainders = [], projection.weights
        for kind in ("observed",) if family.has_canonical_link else ("observed", "expected"):
            function = bind_static(differentiate_fitted_row, family, kind)
            values = [map_rows(function, (projection.eta + t,), response)[1][0][0] for t in _NODES]
            coefficients = np.einsum(
                "kt,tn->kn", -np.linalg.inv(np.vander(_NODES, increasing=True)), values
            )
            tensors.append(_sum_moments(x, coefficients))
            remainders = np.maximum(remainders, 6 * np.abs(coefficients[3]))
        third_moment = np.einsum("i,ij,ij,ij->j", projection.weights, np.abs(x), x, x)
        penalty = ExpansionPenalty(projection.score, third_moment, tensors[0], tensors[-1])
        moments = np.einsum("ij,ik->jk", x * (remainders * np.vecdot(x, x) ** 1.5)[:, None], x)
        return cls(penalty, x, remainders, float(np.linalg.eigvalsh(moments)[-1]))

    @property
    def max_share(self) -> float:
        """The share of the rows up to which a candidate with no effect is usually accurate."""
        return float((_MAX_ERROR / (_TYPICAL_ERROR_RATIO * self.max_remainder)) ** 0.4)

    def is_accurate(self, params: FloatArray, inverse: FloatArray, is_firth: bool) -> Mask:
        """Return whether the omitted term is negligible at each member's maximum.

        `params` has shape (members, parameters), and `inverse` is their covariance.
        """
        variances = inverse[:, -1, -1:]
        couplings = inverse[:, :-1, -1] / np.sqrt(np.where(variances > 0, variances, 1))
        shift_norms, coupling_norms = np.linalg.norm([params[:, :-1], couplings], axis=2)
        errors = self.max_remainder * _bound_errors(shift_norms, coupling_norms, 1.0 * is_firth)
        # That bound takes no pass over the rows, and usually suffices. This one is much tighter.
        indices = np.flatnonzero((errors > _MAX_ERROR) & (errors < 1e4 * _MAX_ERROR))
        leverages = np.vecdot(self.x, self.x) if is_firth and indices.size else 0.0
        for index in indices:
            shifts, row_couplings = np.abs(
                np.array([params[index, :-1], couplings[index]]) @ self.x.T
            )
            errors[index] = np.einsum(
                "i,i", self.remainders, _bound_errors(shifts, row_couplings, leverages)
            )
        return errors <= _MAX_ERROR


def _bound_errors(shifts: Any, couplings: Any, leverages: Any) -> Any:
    """Return a row's contribution to the errors, per unit of its remainder.

    Args:
        shifts: The absolute change in its predictor.
        couplings: Its predictor's absolute covariance with the candidate's standardized estimate.
        leverages: Its predictor's variance under Firth's penalty, and otherwise zero.
    """
    # The terms are the errors of the estimate, of its standard error and of the statistic.
    plain = shifts * (couplings * (shifts / 24 + couplings / 12) + shifts * shifts / 60)
    return shifts * shifts * (plain + leverages * (couplings / 4 + shifts / 6))


def _sum_moments(x: FloatArray, coefficients: FloatArray) -> tuple[FloatArray, ...]:
    """Return Σ coefficients[k] × the outer product of k + 2 copies of a row, for k = 0, 1, 2."""
    (i, j), column_count = get_packed_indices(x.shape[1]), x.shape[1]
    sums = np.zeros((1 + column_count + i.size, i.size))
    for rows in split_range(0, len(x), _BLOCK_ELEMENTS // i.size):
        columns, (constant, linear, quadratic) = x[rows].T.copy(), coefficients[:3, rows]
        pairs = columns[i] * columns[j]
        sums += np.vstack([constant, linear * columns, quadratic * pairs]) @ pairs.T
    index = unpack_triangle(PackedTriangle(np.arange(i.size)))  # type: ignore[arg-type]
    return (
        sums[0][index],
        sums[1 : 1 + column_count][:, index],
        sums[1 + column_count :][index][..., index],
    )
