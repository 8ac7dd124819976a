"""Fast, exact regression for binary outcomes and proportions, on JAX."""

from jaxbin import core
lazy import jaxbin.datasets as datasets
lazy import jaxbin.plot as plot
lazy import jaxbin.sklearn as sklearn  # noqa: F401
lazy from jaxbin.api.batches import fit_by, fit_many, fit_outcomes, scan
lazy from jaxbin.api.other_estimators import (
    fit_lpm,
    fit_min_chi2,
    fit_risk_ratio,
    from_coefficients,
)
lazy from jaxbin.api.simulation import find_sample_size, simulate, study
lazy from jaxbin.api.single import fit, fit_arrays, fit_conditional
lazy from jaxbin.api.tables import table
lazy from jaxbin.api.tools import auc_test, describe, lr_test, to_grouped, to_ungrouped
lazy from jaxbin.core.links import Link
lazy from jaxbin.errors import (
    ConvergenceError,
    InputError,
    Interrupted,
    SeparationWarning,
    StudyError,
)
lazy from jaxbin.results.bootstrap import Bootstrap
lazy from jaxbin.results.conditional import ConditionalFit
lazy from jaxbin.results.diagnostics import (
    ChiSquareTest,
    Classification,
    PermutationTest,
    Roc,
    WildBootstrapTest,
)
lazy from jaxbin.results.fit import Fit
lazy from jaxbin.results.fits import Fits
lazy from jaxbin.results.fixed_effects import FixedEffectsFit
lazy from jaxbin.results.grouped_fit import GroupedFit
lazy from jaxbin.results.linear import LinearFit, MinChi2Fit
lazy from jaxbin.results.random_intercept import RandomInterceptFit
lazy from jaxbin.results.regression import Regression
lazy from jaxbin.results.risk_ratio import RiskRatioFit
lazy from jaxbin.results.sample_size import SampleSize
lazy from jaxbin.results.study import Study
lazy from jaxbin.results.table import Table

__version__ = "0.1.0"
__all__ = [
    "Bootstrap",
    "ChiSquareTest",
    "Classification",
    "ConditionalFit",
    "ConvergenceError",
    "Fit",
    "Fits",
    "FixedEffectsFit",
    "GroupedFit",
    "InputError",
    "Interrupted",
    "LinearFit",
    "Link",
    "MinChi2Fit",
    "PermutationTest",
    "RandomInterceptFit",
    "Regression",
    "RiskRatioFit",
    "Roc",
    "SampleSize",
    "SeparationWarning",
    "Study",
    "StudyError",
    "Table",
    "WildBootstrapTest",
    "auc_test",
    "core",
    "datasets",
    "describe",
    "find_sample_size",
    "fit",
    "fit_arrays",
    "fit_by",
    "fit_conditional",
    "fit_lpm",
    "fit_many",
    "fit_min_chi2",
    "fit_outcomes",
    "fit_risk_ratio",
    "from_coefficients",
    "lr_test",
    "plot",
    "scan",
    "simulate",
    "study",
    "table",
    "to_grouped",
    "to_ungrouped",
]


def __dir__() -> list[str]:
    """List the public names. `sklearn` is omitted: `help` would import it without its extra."""
    return __all__
