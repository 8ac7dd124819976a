"""Learn the states of stateful transforms (means, recurrences, knots) from weights or a stream.

For a stream, each transform has a `Learner`, a generator that requests one pass at a time. It
yields a kernel, a function of one block's values and repeat counts, and is sent the sum of the
kernel's results over all blocks. All learners can therefore share each pass over the data.
"""

import inspect
import operator
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxbin.array_types import FloatArray, NumericArray
from jaxbin.config import CONFIG
from jaxbin.data.formula.categorical_functions import cut_like_pandas, cut_like_r
from jaxbin.data.formula.expression_values import convert_to_float
from jaxbin.data.formula.expressions import Call, Constant, Expression, TransformStates
from jaxbin.data.formula.splines import build_b_spline, build_natural_spline
from jaxbin.data.frames import Table
from jaxbin.data.streaming.concatenation import concatenate_tables
from jaxbin.errors import InputError

type Learner = Generator[Callable[[Any, FloatArray], Any], Any, Any]

_HISTOGRAM_BIN_COUNT = 4096


class _BoundCall(NamedTuple):
    """A call of a stateful transform, recorded while an expression is evaluated."""

    node: Call
    arguments: dict[str, Any]  # By parameter name, with defaults applied. The first is the data.
    rows: NumericArray  # The indices of the table rows from which the data come.
    state: dict[str, Any]

    @property
    def values(self) -> FloatArray:
        """The data argument, as float64."""
        return np.asarray(convert_to_float(next(iter(self.arguments.values()))), float)


class _StopEvaluation(InputError):
    """Ends an evaluation early. `Expression.evaluate` would wrap anything but an `InputError`."""


def learn_weighted_states(
    expressions: Sequence[Expression], table: Table, weights: FloatArray
) -> TransformStates:
    """Return the states that `table` gives when its rows are repeated by frequency `weights`."""
    states: TransformStates = {}
    for expression in (expr for expr in expressions if expr.is_stateful):
        expression.evaluate(_repeat_rows(expression, table, _count_repeats(weights)), states)
    return states


def _count_repeats(weights: FloatArray, totals: Any = None) -> FloatArray:
    """Convert frequency `weights` to integer repeat counts, at least 1 for a positive weight.

    Weights that are fractional, or whose sum exceeds a limit, are rescaled to sum to that limit.
    If `weights` cover only one block, `totals` is the sum of `_sum_weights` over all blocks.
    """
    weight_sum, nonzero_count, has_fractions = _sum_weights(weights) if totals is None else totals
    limit = max(CONFIG.max_repeated_rows, 4 * nonzero_count)
    scaled = weights * limit / weight_sum if weight_sum > limit or has_fractions else weights
    return np.rint(scaled).clip(min=1) * (weights > 0)


def learn_streamed_states(
    expressions: Sequence[Expression], pilot: Table, reduce_blocks: Any, is_weighted: bool
) -> TransformStates:
    """Return the states that the transforms in `expressions` would learn from all streamed rows.

    Args:
        expressions: The formula's expressions. Those without a stateful transform are skipped.
        pilot: A sample of the rows, which gives the initial approximations.
        reduce_blocks: `reduce_blocks(kernel, combine)` makes one pass over the stream. It calls
            `kernel(table, weights)` on each block and reduces the results with `combine`.
        is_weighted: Whether the rows have frequency weights.
    """
    states: TransformStates = {}
    learners = [_learn_expression(expr, pilot, states) for expr in expressions if expr.is_stateful]
    kernels = {learner: k for learner in learners if (k := next(learner, None)) is not None}
    weight_totals = None
    if kernels and is_weighted:
        weight_totals = reduce_blocks(lambda _, weights: _sum_weights(weights), operator.add)

    def apply_kernels(table: Table, weights: FloatArray) -> list[Any]:
        counts = weights if weight_totals is None else _count_repeats(weights, weight_totals)
        return [kernel(table, counts) for kernel in kernels.values()]

    while kernels:
        sums = reduce_blocks(apply_kernels, lambda a, b: list(map(operator.add, a, b, strict=True)))
        for learner, total in zip(list(kernels), sums, strict=True):
            try:
                kernels[learner] = learner.send(total)
            except StopIteration:
                del kernels[learner]
    return states


def learns_from_rows(expression: Expression, table: Table) -> bool:
    """Return whether a transform in `expression` learns parameters, such as a mean, from rows."""
    return any(map(_depends_on_rows, _record_calls(expression, table, {})))


def _sum_weights(weights: FloatArray) -> FloatArray:
    """Return the sum of `weights`, their nonzero count, and 1 if any is fractional, else 0."""
    return np.array([weights.sum(), np.count_nonzero(weights), (weights % 1).any()])


def _repeat_rows(expression: Expression, table: Table, counts: FloatArray) -> Table:
    """Return the columns that `expression` reads, with row i repeated `counts[i]` times."""
    rows = np.repeat(np.arange(counts.size), counts.astype(np.intp))
    return table.select_columns(expression.columns).take_rows(rows)


def _learn_expression(
    expression: Expression, pilot: Table, output_states: TransformStates
) -> Learner:
    """Learn the transforms in `expression`, and add their states to `output_states`.

    They are learned sequentially, since one may be the argument of the next. The yielded kernels
    take a block's table, whereas those of `_LEARNERS` take the values of a transform's argument.
    """
    states: TransformStates = {}
    calls = [call for call in _record_calls(expression, pilot, states) if _depends_on_rows(call)]
    if not all(map(_is_streamable, calls)):  # Load all rows of the expression's columns instead.
        tables = yield lambda table, counts: [_repeat_rows(expression, table, counts)]
        states, calls = {}, []
        expression.evaluate(concatenate_tables(tables), states)
    for node in {call.node.state_key: call.node for call in calls}.values():

        def apply_kernel(kernel: Any, table: Table, counts: FloatArray, node: Call = node) -> Any:
            recorded = _record_calls(expression, table, states, node)
            if not recorded or recorded[-1].node is not node:  # Every row's argument is missing.
                return kernel(np.empty(0), np.empty(0))
            return kernel(recorded[-1].values, counts[recorded[-1].rows])

        call, total = _record_calls(expression, pilot, states, node)[-1], None
        learner = _LEARNERS[node.function](call)
        while True:
            try:
                total = yield partial(apply_kernel, learner.send(total))
            except StopIteration:
                break
    output_states |= states


def _record_calls(
    expression: Expression, table: Table, states: TransformStates, stop_node: Call | None = None
) -> list[_BoundCall]:
    """Return the calls of stateful transforms in evaluation order, through any `stop_node`."""
    calls: list[_BoundCall] = []

    def record_call(
        node: Call, args: list[Any], kwargs: dict[str, Any], rows: NumericArray
    ) -> None:
        bound = inspect.signature(node.function).bind(*args, **kwargs)
        bound.apply_defaults()
        state = states.setdefault(node.state_key or "", {})
        calls.append(_BoundCall(node, bound.arguments, rows, state))
        if node is stop_node:
            raise _StopEvaluation

    with suppress(_StopEvaluation):
        expression.evaluate(table, states, record_call)
    return calls


def _has_constant_parameters(node: Call) -> bool:
    """Return whether every argument of `node` but the data is a constant."""
    return all(isinstance(n, Constant) for n in (*node.arguments[1:], *node.keywords.values()))


def _depends_on_rows(call: _BoundCall) -> bool:
    """Return whether `call` learned its state from the rows. cut() does so given a bin count."""
    if call.node.function in (cut_like_r, cut_like_pandas) and _has_constant_parameters(call.node):
        return np.size(call.arguments.get("breaks", call.arguments.get("bins", 0))) == 1
    return bool(call.state)


def _is_streamable(call: _BoundCall) -> bool:
    """Return whether `call` has an entry in `_LEARNERS` that its pilot values can initialize."""
    if call.node.function not in _LEARNERS or not _has_constant_parameters(call.node):
        return False
    values, degree = call.values, call.arguments.get("degree", 1)
    return bool(values.ndim == 1 and np.isfinite(values).all() and np.unique(values).size > degree)


def _learn_recurrence(pilot_values: FloatArray, degree: int) -> Learner:
    """Learn the three-term recurrence of the monic orthogonal polynomials, in one pass.

    Moments are accumulated in the pilot's polynomial basis, which is nearly orthogonal on the
    full data and therefore well conditioned.

    Returns:
        The recurrence's alpha, shape (degree,), and the squared norms, shape (degree + 1,).
    """
    pilot_state: dict[str, Any] = {}
    TRANSFORMS["poly"](pilot_values, degree, _state=pilot_state)
    center = pilot_state["alpha"][0]
    squared_norms = np.array([pilot_state["norms2"][k] for k in range(degree + 1)])

    def compute_moments(x: FloatArray, counts: FloatArray) -> FloatArray:
        polynomials = np.asarray(TRANSFORMS["poly"](x, degree, _state=pilot_state))
        basis = np.column_stack([np.full(x.size, squared_norms[0] ** -0.5), polynomials])
        return np.array([basis.T * (counts * factor) @ basis for factor in (1, x - center)])

    gram, moments = yield compute_moments
    cholesky = np.linalg.cholesky(gram)
    jacobi = np.linalg.solve(cholesky, np.linalg.solve(cholesky, moments).T)
    return jacobi.diagonal()[:-1] + center, cholesky.diagonal() ** 2 * squared_norms


def _learn_poly(call: _BoundCall) -> Learner:
    """Learn the state of poly()."""
    alpha, squared_norms = yield from _learn_recurrence(call.values, call.arguments["degree"])
    call.state.update(alpha=dict(enumerate(alpha)), norms2=dict(enumerate(squared_norms)))


def _learn_scale(call: _BoundCall) -> Learner:
    """Learn the state of center(), scale() or standardize()."""
    (mean,), (row_count, sum_of_squares) = yield from _learn_recurrence(call.values, 1)
    arguments, state = call.arguments, call.state
    if arguments.get("center", True) is True:
        state["center"] = mean
    if arguments.get("scale", arguments.get("rescale")) is True:
        sum_of_squares += row_count * (mean - (state["center"] or 0)) ** 2
        state["scale"] = np.sqrt(sum_of_squares / (row_count - state["ddof"]))


def _learn_spline(call: _BoundCall) -> Learner:
    """Learn a spline's bounds and knots, which are exact quantiles, in two passes.

    The first pass builds a histogram whose edges are the pilot's quantiles. The second collects
    the values of only the bins that contain a required order statistic.
    """
    state, (low, high) = call.state, call.state["requested_bounds"]
    bounds = -np.inf if low is None else low, np.nextafter(np.inf if high is None else high, np.inf)
    pilot_quantiles = np.quantile(call.values, np.linspace(0, 1, _HISTOGRAM_BIN_COUNT))
    edges = np.unique([*pilot_quantiles.clip(*bounds), *bounds])

    def compute_histogram(x: FloatArray, counts: FloatArray) -> Any:
        return np.bincount(edges.searchsorted(x, "right"), counts, edges.size + 1)[1:-1]

    bin_cumsum = np.cumsum((yield compute_histogram))
    ranks = np.r_[0, state["knot_probabilities"], 1] * (bin_cumsum[-1] - 1)
    integer_ranks = np.array([np.floor(ranks), np.ceil(ranks)])
    bins = bin_cumsum.searchsorted(integer_ranks, "right")

    def collect_bin_values(x: FloatArray, counts: FloatArray) -> list[FloatArray]:
        mask = np.logical_or.reduce([(x >= edges[b]) & (x < edges[b + 1]) for b in np.unique(bins)])
        mask &= counts > 0
        values, inverse = np.unique(x[mask], return_inverse=True)
        return [np.array([values, np.bincount(inverse, counts[mask], values.size)])]

    values, counts = np.hstack((yield collect_bin_values))
    order = np.argsort(values)
    values, value_cumsum = values[order], np.r_[0, counts[order].cumsum()]
    # The number of rows below each required bin that were not collected.
    skipped_counts = np.r_[0, bin_cumsum][bins] - value_cumsum[values.searchsorted(edges[bins])]
    below, above = values[value_cumsum[1:].searchsorted(integer_ranks - skipped_counts, "right")]
    knots = below + (above - below) * (ranks % 1)
    low, high = float(knots[0] if low is None else low), float(knots[-1] if high is None else high)
    interior_knots = knots[1:-1].tolist() if state["knot_probabilities"].size else state["knots"]
    state.update(knots=interior_knots, bounds=(low, high))


_LEARNERS: dict[Any, Callable[[_BoundCall], Learner]] = {
    **{TRANSFORMS[name]: _learn_scale for name in ("center", "scale", "standardize")},
    TRANSFORMS["poly"]: _learn_poly,
    build_b_spline: _learn_spline,
    build_natural_spline: _learn_spline,
}
