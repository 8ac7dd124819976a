"""Relative potency: the ratio of the doses at which two preparations have the same effect."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.data.validation import format_values, require_scalar
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import AtSettings
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.wald import compute_critical_value, parse_probabilities
from jaxbin.postestimation.effective_dose import DoseResponse, resolve_dose_name
from jaxbin.postestimation.effects.table_labels import build_labels


def build_potency_table(
    model: Model,
    covariance: Covariance,
    by: Any,
    reference: Any,
    p: Any,
    name: Any,
    settings: AtSettings,
    level: float,
) -> pd.DataFrame:
    """Return the table of `Regression.relative_potency`, whose `variable` is `name`."""
    name, variables = resolve_dose_name(model, name), model.variables
    factors = [v for v in variables.term_structure.factors_by_variable if variables[v].labels]
    if by is None and len(factors) == 1:
        by = factors[0]
    if by not in factors or {by, name} & settings.grid[0].keys():
        raise InputError(
            "by must name a factor that identifies the preparations, and at must set neither it "
            f"nor the dose. The model's factors are {format_values(factors) or 'none'}."
        )
    if p is not None:
        require_scalar("p", p)
        p = float(parse_probabilities("p", p)[0])
    critical, labels, rows = compute_critical_value(level, covariance.df), [], []
    variable = variables[by]
    values = variable.labels if variable.kind == "factor" else (0, 1)
    for setting in settings.grid:
        curves = [
            DoseResponse.from_setting(model, covariance, name, setting | {by: v}, settings.center)
            for v in values
        ]
        # A level of controls has no dose response.
        indices = [i for i, curve in enumerate(curves) if curve.has_predictor] or [0]
        if reference is not None:
            codes = [variables.parse_value(by, v)[0] for v in values]
            baseline = codes.index(variables.parse_value(by, reference)[0])
        else:
            baseline = indices[0]
        for index in (i for i in indices if i != baseline):
            pair = curves[baseline], curves[index]
            labels.append((by, f"{values[index]} / {values[baseline]}", setting))
            rows.append(
                _compare_curves(*pair, critical) if p is None else _divide_doses(*pair, p, critical)
            )
    names = "estimate", "std_error", "conf_low", "conf_high"
    columns = dict(zip(names, np.reshape(rows, (-1, 4)).T, strict=True))
    return pd.DataFrame(build_labels(labels, settings) | columns)


def _compare_curves(standard: DoseResponse, test: DoseResponse, critical: float) -> list[float]:
    """Return the constant ratio of doses, its standard error and Fieller's limits."""
    (dose, _), (high_dose, _) = (standard.differentiate_dose(p) for p in (0.5, 0.75))
    if math.isnan(dose):
        return [math.nan] * 4
    test_dose, error, low, high = test.match_row(standard.build_row(dose), critical)
    high_ratio = high_dose / test.differentiate_dose(0.75)[0]
    if abs(high_ratio * test_dose / dose - 1) > 1e-7:
        raise InputError(
            "The ratio of doses varies with the response, as the curves are not parallel in log "
            "dose. Fit a common slope, as in 'y ~ drug + log(dose)', or choose a response with p=."
        )
    ratio = dose / test_dose
    return [ratio, ratio * error / test_dose, dose / high, math.inf if low <= 0 else dose / low]


def _divide_doses(
    standard: DoseResponse, test: DoseResponse, p: float, critical: float
) -> list[float]:
    """Return the ratio of the doses that give `p`, with a delta-method interval of its log."""
    (dose, gradient), (test_dose, test_gradient) = (
        curve.differentiate_dose(p) for curve in (standard, test)
    )
    if not (dose > 0 and test_dose > 0):
        return [math.nan] * 4
    log_gradient = gradient / dose - test_gradient / test_dose
    ratio, (error,) = dose / test_dose, standard.covariance.compute_std_errors(log_gradient[None])
    return [ratio, ratio * error, *ratio * np.exp(np.array([-critical, critical]) * error)]
