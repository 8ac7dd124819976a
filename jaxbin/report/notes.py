"""Write the notes below a summary or table: penalties, standard errors, data and separation."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from jaxbin.array_types import Mask
from jaxbin.data.bioassay import find_controls
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.design import Design
from jaxbin.data.groups import GroupKind
from jaxbin.data.options import Options
from jaxbin.data.survey import ReplicateSurvey
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance
from jaxbin.report.text import format_count, format_number, join_names
from jaxbin.solvers.solution import Solution

_INFORMATION_NAMES = {
    "observed": "the observed information",
    "expected": "the expected information",
    "opg": "the outer product of the scores",
}


def describe_convergence(model: Model, options: Options) -> str:
    """Return the note on the device and, unless `model` is separated, the iteration count."""
    solution, device = model.solution, options.devices.name
    if solution.separation is not None:
        return f"Fitted on {device}."
    return f"Converged in {format_count(len(solution.log) - 1, 'iteration')} on {device}."


def describe_penalties(firth: bool, ridge: float, is_fallback: bool = False) -> Iterator[str]:
    """Yield one note per active penalty. `is_fallback` means that separation enabled `firth`."""
    if firth:
        reason = ", because the data are separated" if is_fallback else ""
        yield f"Estimates carry Firth's penalty{reason}; the log-likelihood leaves it out."
    if ridge:
        yield (
            f"Estimates carry a ridge penalty of {ridge:g}, so they have no tests. The errors "
            "include the penalty and the log-likelihood leaves it out."
        )


def describe_errors(covariance: Covariance, terms: Sequence[str], source: str | None = None) -> str:
    """Return the note on how the standard errors were computed, and on their limitations.

    Args:
        covariance: The estimated covariance of the coefficients.
        terms: The coefficient names.
        source: Replaces the name of the information matrix, as in "least squares".
    """
    description = describe_vcov(covariance.options, source, covariance.dispersion)
    note = f"Standard errors are {description}."
    if covariance.survey is not None:
        note = f"Standard errors are {covariance.survey.describe_errors()}."
    elif covariance.cluster_counts:
        cluster_counts = " and ".join(f"{n:,}" for n in covariance.cluster_counts)
        variant = f" ({covariance.options.vcov})" * covariance.options.corrects_for_few_clusters
        note = f"Standard errors are clustered{variant}, in {cluster_counts} clusters."
        note += " Negative variances were removed from the matrix." * covariance.is_repaired
        if min(covariance.cluster_counts) <= len(covariance.inner):
            note += " With no more clusters than parameters, they are unreliable."
    if covariance.bias_reduction is not None and covariance.options.df is None:
        note += f" Tests and intervals use Satterthwaite's df, at least {covariance.df:.3g}."
    elif covariance.df < np.inf:
        note += f" Tests and intervals use t({covariance.df:,g})."
    if covariance.undefined_mask is not None and covariance.cluster_counts:
        is_refitted = covariance.options.vcov == "CR3" or isinstance(
            covariance.survey, ReplicateSurvey
        )
        causes = "the clusters tie" if covariance.survey is None else "all clusters were sampled"
        note += f" There is none for {_join_terms(terms, covariance.undefined_mask)}: " + (
            "a refit with some rows omitted has no finite estimate of such a term."
            if is_refitted
            else f"the model fits each cluster's own value of such a term, or {causes}, "
            "which leaves no variation between clusters."
        )
    return note


def describe_vcov(
    options: CovarianceOptions, source: str | None = None, dispersion: float = 0
) -> str:
    """Return the phrase that completes "Standard errors are ..." for an unclustered estimator.

    Args:
        options: The resolved covariance options.
        source: Replaces the name of the information matrix.
        dispersion: The estimated Pearson dispersion. Use 0 for a batch, which has one per member.
    """
    information = _INFORMATION_NAMES[options.information or "observed"]
    if options.is_sandwich:
        variant = "" if options.vcov == "robust" else f" ({options.vcov})"
        return f"robust{variant}" + ("" if source else f", with {information}")
    phrase = f"from {source or information}"
    if options.dispersion == 1:
        return phrase
    if options.dispersion == "pearson":
        return f"{phrase}, with Pearson's dispersion" + f" of {dispersion:.4g}" * bool(dispersion)
    return f"{phrase}, with a dispersion of {options.dispersion:.4g}"


def describe_rows(design: Design) -> Iterator[str]:
    """Yield the notes on the dropped rows, weights and offset of `design`."""
    if design.incomplete_count:
        yield f"{format_count(design.incomplete_count, 'row')} dropped for missing values."
    if design.response.freq_weights is not None:
        yield "Rows are counted with their frequency weights."
        if design.response.nobs % 1:
            yield "These are not whole numbers. Survey weights belong in sampling_weights."
    if design.response.sampling_weights is not None:
        yield "Rows carry sampling weights, scaled to a mean of 1."
    if (control_mask := find_controls(offset := design.offset)) is not None:
        yield f"Controls at dose 0: {format_count(int(control_mask.sum()), 'row')}."
    if offset is not None and (control_mask is None or offset[~control_mask].any()):
        yield "The linear predictor includes an offset."


def describe_data(model: Model) -> Iterator[str]:
    """Yield the notes on the rows, aliased terms, unidentified shapes and separation of `model`."""
    model = getattr(model, "source", model)  # An `AbsorbedModel` has its effects in its offset.
    design, solution = model.design, model.solution
    yield from describe_rows(design)
    if not solution.kept_mask.all():
        aliased = _join_terms(design.terms, ~solution.kept_mask)
        has_intercepts = design.grouping and design.grouping.spec.kind is not GroupKind.RANDOM
        basis = "the groups' intercepts and earlier terms" if has_intercepts else "earlier terms"
        label = "Absorbed" if has_intercepts else "Aliased"
        yield f"{label} (a linear combination of {basis}, so not estimated): {aliased}."
    unidentified = ~solution.estimated_mask[design.x.column_count :]
    if solution.shapes.size and unidentified.any():
        shape_names = join_names(compress(model.link.shape_names, unidentified))
        yield f"No row bears on the shape {shape_names}."
    if solution.separation is not None:
        yield describe_separation(model)
    if (rate := model.link.natural_response) is not None:
        value = "estimated" if np.isnan(rate) else f"fixed at {rate:g}"
        yield f"The natural response is {value}, and doses are corrected for it."
        if solution.boundary is not None:
            yield (
                "Its estimate is on the boundary at 0, so it and the predictions have no standard "
                "errors. For those, refit with natural_response=0."
            )
    elif (boundary := solution.boundary) is not None:
        alternative = "jb.fit_risk_ratio" if model.link.name == "log" else "jb.fit_lpm"
        yield (
            f"The maximum is on the boundary: the fitted probability is 0 or 1 in "
            f"{format_count(boundary.row_count, 'row')}. That invalidates the standard error of "
            f"{_join_terms(design.terms, boundary.affected_mask)}. Use "
            f"tidy(interval='profile'), or {alternative}."
        )


def describe_separation(model: Model) -> str:
    """Return the note on the separation of `model` and its effect on the other results."""
    cause = describe_divergence(model.design, model.solution)
    return f"{cause} The other results are their limiting values."


def describe_divergence(design: Design, solution: Solution) -> str:
    """Return the sentence that counts the separated rows and names the diverging coefficients."""
    assert solution.separation is not None
    estimates = solution.estimates[: len(design.terms)]
    diverges = ~np.isfinite(estimates) & solution.kept_mask
    pairs = zip(design.terms, estimates, strict=True)
    names = [term and f"{term} ({format_number(v) or 'either sign'})" for term, v in pairs]
    terms = _join_terms(names, diverges)
    rows = format_count(solution.separation.row_count, "row")
    cause = f"the outcome is predicted perfectly in {rows}"
    return f"Separation: {cause}, so there is no finite estimate of {terms}."


def _join_terms(terms: Sequence[str], mask: Mask) -> str:
    """List the `terms` in `mask`. An empty name marks a row that a table omits, and is counted."""
    selected = list(compress(terms, mask))
    parts = [join_names(filter(None, selected))]
    if omitted_count := selected.count(""):
        parts.append(f"{format_count(omitted_count, 'coefficient')} not shown")
    return " and ".join(filter(None, parts))
