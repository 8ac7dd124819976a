"""A model's predictions for new rows together with their outcomes, as a model of those rows."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.data.arrays import DesignColumns, assemble_design
from jaxbin.data.options import DataOptions, require_known_options
from jaxbin.data.streaming.arrow_datasets import is_dataset
from jaxbin.errors import PACKAGE_DIRECTORY, InputError, SeparationWarning
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.fitted.model import Model
from jaxbin.solvers.solution import EMPTY_LOG, Solution
lazy from jaxbin.data.formula.new_outcomes import read_new_outcomes


def evaluate_new_rows(
    model: Model, newdata: Any, y: Any, options: Mapping[str, Any], row_mask: Any = True
) -> Model:
    """Return a model of the usable rows of `newdata`, whose one column is the linear predictor.

    Nothing is refitted. `y` and `options` are as in `read_new_outcomes`, with any `offset`.
    Only the rows in `row_mask` are considered.
    """
    require_known_options(options, [*DataOptions.__annotations__, "y"])
    if newdata is None:
        raise InputError("newdata is missing. Pass the rows to evaluate the model on.")
    solution, options = model.require_solution(), dict(options)
    newdata = newdata.collect() if hasattr(type(newdata), "collect") else newdata  # Read it once.
    newdata = newdata.to_table() if is_dataset(newdata) else newdata
    rows = model.design.encoder.encode(newdata, options.pop("offset", None))
    eta, offset = np.full((2, rows.complete_mask.size), np.nan)
    if len(rows.x):
        offset[rows.complete_mask] = 0.0 if rows.offset is None else rows.offset
        eta[rows.complete_mask] = values = solution.compute_predictor(rows.x, None)
        if not solution.is_regular and np.isnan(values[~np.isnan(rows.x @ solution.coef)]).any():
            warn_of_undetermined_rows()
    if solution.groups is not None:  # Absorbed effects are estimates, and no part of a null model.
        eta, offset, rows = eta + offset, 0.0 * np.isnan(eta), rows._replace(offset=None)
    predicted_mask: Mask = ~np.isnan(eta + offset) & row_mask
    response, clusters, survey, used = read_new_outcomes(
        model.design, newdata, y, options, predicted_mask
    )
    columns = DesignColumns(DesignMatrix((eta[used, None],)), ("predictor",), None, None, None)
    design = assemble_design(columns, response, None if rows.offset is None else offset[used])
    design = replace(
        design,
        clusters=clusters,
        survey=survey,
        complete_mask=used,
        used_mask=used,
        is_immutable=True,
    )
    params = np.r_[1.0, solution.shapes]
    fixed = Solution(params, np.eye(params.size), np.nan, EMPTY_LOG, np.ones(1, bool))
    return Model(design, model.link, fixed)


def warn_of_undetermined_rows() -> None:
    """Warn that some rows are omitted, since separation or aliasing leaves them no prediction."""
    warnings.warn(
        "Separation or aliasing leaves some rows without a prediction, and the measures omit them. "
        "Fit with ridge= to predict every row, or merge the rare levels.",
        SeparationWarning,
        skip_file_prefixes=(PACKAGE_DIRECTORY,),
    )
