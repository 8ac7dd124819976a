"""The Newton loop as one compiled program, for rows that are resident in a buffer or on devices."""

from functools import partial
from typing import Any

import numpy as np

from jaxbin.core import newton
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import Optimum
from jaxbin.core.protocols import RowSource, bind_static
from jaxbin.execution.packed_record import PackedRecord
from jaxbin.execution.sources.base import HostSource
from jaxbin.solvers.state import InitialState, SolverResult


def run_compiled_loop(
    objective: Objective,
    source: HostSource,
    initial: InitialState,
    criteria: newton.StoppingCriteria,
) -> SolverResult:
    """Run Newton's method inside `source.run`. Any padded columns are zero and are not free."""
    column_count = source.row_data.column_count
    auxiliary_count = len(objective.family.auxiliary_starts)
    size = (source.padded_column_count or column_count) + auxiliary_count
    used: Any = slice(column_count)
    square: Any = used, used
    if auxiliary_count:
        used = np.r_[:column_count, size - auxiliary_count : size]
        square = np.ix_(used, used)
    vector_shapes = dict.fromkeys(("params", "movable_mask", "free_mask", "column_scale"), (size,))
    inputs = PackedRecord.allocate(
        (), criteria=(len(criteria),), inverse=(size, size), **vector_shapes
    )
    inputs["criteria"][:] = criteria
    for name in vector_shapes:
        if (values := getattr(initial, name)) is not None:
            inputs[name][used] = values
    if initial.inverse is not None:
        inputs["inverse"][square] = initial.inverse

    # The length is bucketed, to limit compilations.
    log_length = 2 ** max(8, int(criteria.max_iter).bit_length())
    skips_hessians = initial.column_scale is not None and not objective.is_firth
    padded = Objective(objective.family, objective.penalty.pad(used, size))
    outputs = source.run(bind_static(_iterate, log_length, skips_hessians), padded, inputs)
    optimum = Optimum._make(outputs[name] for name in Optimum._fields)
    optimum = optimum._replace(params=optimum.params[used], inverse=optimum.inverse[square])
    return SolverResult.from_optimum(
        outputs["termination"], optimum, outputs["log"][: int(outputs["iteration"]) + 1]
    )


def _iterate(
    log_length: int,
    skips_hessians: bool,
    source: RowSource,
    objective: Objective,
    inputs: PackedRecord,
) -> PackedRecord:
    evaluate = partial(objective.evaluate, source, active=inputs["free_mask"] > 0)
    state, log = newton.maximize(
        evaluate,
        objective.init(
            inputs["params"], inputs["movable_mask"] > 0, inputs["inverse"], inputs["column_scale"]
        ),
        newton.StoppingCriteria(*inputs["criteria"]),
        log_length,
        objective.penalty.has_approximate_hessian,
        partial(evaluate, information=None) if skips_hessians else None,
    )
    optimum = objective.penalty.extract_optimum(state)._asdict()
    return PackedRecord.pack(
        (), termination=state.termination, iteration=state.iteration, log=log, **optimum
    )
