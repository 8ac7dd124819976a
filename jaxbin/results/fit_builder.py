"""Build the result of the right class for a design and its solution."""

from jaxbin.data.design import Design
from jaxbin.data.groups import GroupKind
from jaxbin.data.options import Options
from jaxbin.fitted.model import Model
from jaxbin.results.fit import Fit
from jaxbin.solvers.solution import Solution
lazy from jaxbin.inference.grouped_inference import compute_grouped_covariance
lazy from jaxbin.results.conditional import ConditionalFit
lazy from jaxbin.results.fixed_effects import FixedEffectsFit
lazy from jaxbin.results.grouped_fit import GroupedFit
lazy from jaxbin.results.random_intercept import RandomInterceptFit


def build_fit(design: Design, options: Options, solution: Solution) -> Fit | GroupedFit:
    """Build a fit from a `solution` that was just computed on `design`."""
    if design.grouping is None:
        return Fit._from_solution(design, options, solution)
    model = Model(design, options.link, solution)
    fields = model, compute_grouped_covariance(model, options), options
    match design.grouping.spec.kind:
        case GroupKind.ABSORBED:
            return FixedEffectsFit(*fields)
        case GroupKind.CONDITIONAL:
            return ConditionalFit(*fields)
    return RandomInterceptFit(*fields)
