"""The public function that builds a regression table of several models."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxbin.data.options import parse_count
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.report.labels import parse_labels, parse_models
from jaxbin.report.regression_table import (
    ModelComparison,
    parse_exponentiate,
    parse_rows,
    parse_stars,
)
from jaxbin.results.table import Table

_MAX_MODELS = 100
_MAX_DIGITS = 16


def table(
    fits: Any,
    *more: Any,
    layout: Literal["tight", "wide"] = "tight",
    labels: Mapping[str, str] | None = None,
    exponentiate: bool | Sequence[bool] = False,
    effects: bool = False,
    intervals: bool = False,
    level: float = 0.95,
    stars: bool | Sequence[float] = True,
    digits: int | None = None,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    reference: bool = False,
    rows: Mapping[str, Any] | None = None,
    statistics: str | Sequence[str] | None = None,
    notes: str | Sequence[str] | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> Table:
    """Build a regression table that shows models side by side.

    Args:
        fits: A model, a list of models, a dict from column heading to model, or a `Fits`.
        *more: Further models, if `fits` is a single model.
        layout: `"tight"` puts standard errors below the estimates, and `"wide"` beside them.
        labels: A mapping from terms, variables and outcomes to display text. A variable's label
            also applies to its levels, transforms and interactions. Any mapping, even `{}`, also
            simplifies the other term names: `C(race)[T.2]` becomes `race: 2`, and a spline's
            first column `age (spline 1)`.
        exponentiate: Whether to show odds (logit), risk (log) and hazard (cloglog) ratios. Other
            models are unchanged. A list has one flag per model.
        effects: Whether to show average marginal effects, which are comparable across links.
        intervals: Whether to show Wald confidence intervals instead of standard errors.
        level: The confidence level of the intervals.
        stars: The p-value thresholds for significance stars, or False for no stars. The default
            is 0.05, 0.01 and 0.001.
        digits: The number of decimals. The default is 3, or more where a standard error would
            round to zero.
        keep: The rows to show, in order: coefficients, formula terms or variables.
        drop: The rows to omit, named as in `keep`.
        reference: Whether each factor has a row for its reference level.
        rows: Further footer rows: a mapping from each label to one value, or to one per model.
        statistics: The footer rows: any of `nobs`, `trials`, `clusters`, `df_resid`, `loglik`,
            `null_loglik`, `deviance`, `pearson_chi2`, `aic`, `bic`, `r_squared`, `sigma`,
            `mcfadden`, `mcfadden_adjusted`, `cox_snell`, `nagelkerke`, `mckelvey_zavoina`,
            `efron`, `tjur`, `brier`, `auc`, `accuracy`, and `test` for each model's `model_test`.
        notes: Text that replaces the default notes on standard errors, stars, dropped rows,
            aliasing and separation.
        caption: The title of the table.
        label: The LaTeX label of the table.

    Returns:
        A table that renders as text, Markdown, HTML or LaTeX.

    Examples:
        >>> import jaxbin as jb
        >>> data, links = jb.datasets.beetles(), ("logit", "probit")
        >>> fits = {k: jb.fit("killed ~ log_dose", data, trials="exposed", link=k) for k in links}
        >>> jb.table(fits, drop="Intercept", statistics="aic", notes=[])
        ---------------------------------------
        Outcome: killed     logit      probit
        ---------------------------------------
        log_dose          34.270***   19.728***
                          (2.912)     (1.484)
        ---------------------------------------
        AIC               41.43       40.32
        ---------------------------------------
    """
    models = parse_models([fits, *more] if more else fits, _MAX_MODELS)
    exponentiate_flags = parse_exponentiate(exponentiate, models)
    if effects and any(exponentiate_flags):
        raise InputError("With effects=True, estimates are not exponentiated. Omit either option.")
    comparison = ModelComparison(
        models,
        parse_choice("layout", layout, ("tight", "wide")) == "wide",
        None if labels is None else parse_labels(labels, (fit for _, fit in models)),
        exponentiate_flags,
        effects,
        intervals,
        level,
        parse_stars(stars),
        None if digits is None else min(parse_count("digits", digits, minimum=0), _MAX_DIGITS),
        reference,
        parse_rows(rows, len(models)),
    )
    if notes is not None:
        notes = [notes] if isinstance(notes, str) else list(map(str, notes or ()))
    title = None if caption is None else str(caption)
    return Table(comparison.build_grid(keep, drop, statistics, notes, title), label)
