"""Select and format the fit statistics below the estimates, for `jb.table` and maketables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.inference.covariance import Covariance
from jaxbin.inference.hypothesis_tests import TEST_NAMES
from jaxbin.report.grid import Cell, Row
from jaxbin.report.labels import has_outcomes
from jaxbin.report.text import format_count, format_fixed, format_p_value
lazy from jaxbin.results.regression import Regression

_COUNT_LABELS = {
    "nobs": "Observations",
    "trials": "Trials",
    "clusters": "Clusters",
    "df_resid": "Residual df",
    "df": "Degrees of freedom",
}
_TWO_DECIMAL_LABELS = {
    "loglik": "Log-likelihood",
    "null_loglik": "Null log-likelihood",
    "deviance": "Deviance",
    "pearson_chi2": "Pearson's χ²",
    "aic": "AIC",
    "bic": "BIC",
    "lr": "LR χ²",
    "wald": "Wald χ²",
}
_THREE_DECIMAL_LABELS = {
    "r_squared": "R²",
    "sigma": "Residual std. error",
    "mcfadden": "McFadden's R²",
    "mcfadden_adjusted": "McFadden's adjusted R²",
    "cox_snell": "Cox and Snell's R²",
    "nagelkerke": "Nagelkerke's R²",
    "mckelvey_zavoina": "McKelvey and Zavoina's R²",
    "efron": "Efron's R²",
    "tjur": "Tjur's R²",
    "brier": "Brier score",
    "auc": "AUC",
    "accuracy": "Share classified correctly",
    "p_value": "p-value",
}
_LABELS = _COUNT_LABELS | _TWO_DECIMAL_LABELS | _THREE_DECIMAL_LABELS
_TEST_KEYS = ("lr", "wald", "df", "p_value")  # The rows that the name "test" selects.
_CHOICES = (*(key for key in _LABELS if key not in _TEST_KEYS), "test")
# These require a call to `fit.goodness()`.
_GOODNESS_KEYS = {"pearson_chi2", "mcfadden_adjusted", "cox_snell", "nagelkerke"}
_GOODNESS_KEYS |= {"mckelvey_zavoina", "efron", "tjur", "brier"}
_DEFAULT = ("nobs", "trials", "clusters", "r_squared", "sigma", "loglik", "aic", "mcfadden", "test")
# Maps the statistic names of maketables to those of jaxbin.
_MAKETABLES_KEYS = {
    "N": "nobs",
    "n_clusters": "clusters",
    "r2": "r_squared",
    "rmse": "sigma",
    "pseudo_r2": "mcfadden",
    "ll": "loglik",
    "llnull": "null_loglik",
}


def build_statistic_rows(fits: Sequence[Regression], names: Any) -> list[Row]:
    """Return a table row for each requested statistic that at least one of `fits` has.

    `names` is the `statistics` option of `jb.table`: one name, several, or None for the default.
    """
    names = _DEFAULT if names is None else [names] if isinstance(names, str) else names or ()
    names = [parse_choice("statistics", name, _CHOICES) for name in names]
    columns = [_compute_statistics(fit, names) for fit in fits] if names else []
    keys = (key for name in names for key in (_TEST_KEYS if name == "test" else [name]))
    rows = ([_format_label(key), *(_format_statistic(key, c) for c in columns)] for key in keys)
    return [row for row in rows if any(cell.text for cell in row[1:])]


def get_maketables_defaults(statistics: Mapping[str, float]) -> list[str]:
    """Return the maketables names of the default statistics that are present in `statistics`."""
    return [key for key in ("N", "r2", "pseudo_r2", "ll") if _MAKETABLES_KEYS[key] in statistics]


def get_maketables_value(key: str, statistics: Mapping[str, float], covariance: Covariance) -> Any:
    """Return the statistic that maketables names `key`, or None if it is unavailable."""
    if key == "se_type":
        return "clustered" if covariance.cluster_counts else covariance.options.vcov
    return statistics.get(_MAKETABLES_KEYS.get(key, key))


def _compute_statistics(fit: Any, names: Sequence[str]) -> dict[str, float]:
    """Return the basic statistics of `fit`, and the expensive ones that `names` requests."""
    values = fit._collect_statistics()
    if not has_outcomes(fit) or fit._model.solution.failure is not None:
        return values
    if "loglik" in values and not _GOODNESS_KEYS.isdisjoint(names):
        values |= fit.goodness().to_dict()
    if not fit._model.design.response.fractional:
        if "auc" in names:
            values["auc"] = fit.roc().auc
        if "accuracy" in names:
            values["accuracy"] = fit.classification().accuracy
    return values | (_run_model_test(fit) if "test" in names and "r_squared" not in values else {})


def _run_model_test(fit: Any) -> dict[str, float]:
    """Return the statistics of `fit.model_test()`; none for a ridge fit or a NaN p-value."""
    try:
        test = fit.model_test()
    except InputError:
        if not fit._options.ridge:
            raise
        return {}
    key = "lr" if test.name.startswith(TEST_NAMES["lr"]) else "wald"
    values = {key: test.statistic, "df": test.df, "p_value": test.p_value}
    return {} if math.isnan(test.p_value) else values


def _format_label(key: str) -> Cell:
    text = _LABELS[key]
    return Cell(text, ascii_text=text.replace("χ²", "chi2").replace("²", "-squared"))


def _format_statistic(key: str, statistics: Mapping[str, float]) -> Cell:
    """Format `statistics[key]`. A missing or NaN value gives an empty cell."""
    if math.isnan(value := statistics.get(key, math.nan)):
        return Cell()
    if key in _COUNT_LABELS:
        return Cell(format_count(round(value, 1)), is_numeric=True)
    decimals = 2 if key in _TWO_DECIMAL_LABELS else 3
    text = format_p_value(value) if key == "p_value" else format_fixed(value, decimals)
    return Cell(text, is_numeric=True)
