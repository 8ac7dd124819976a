"""The likelihood-ratio test of two fits, with the checks that one is nested in the other."""

from dataclasses import replace

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.core.links import Link, find_finite_predictors
from jaxbin.data.design import Design
from jaxbin.errors import InputError
from jaxbin.execution.link_evaluation import compute_log_probabilities
from jaxbin.fitted.model import Model
from jaxbin.inference.hypothesis_tests import TEST_NAMES, HypothesisTester, TestResult
from jaxbin.solvers.rank import compute_column_space


def compare_nested_models(smaller: HypothesisTester, larger: HypothesisTester) -> TestResult:
    """Test `smaller` against `larger`. Raise InputError unless they are nested on the same rows."""
    smaller, larger = smaller.materialize_rows(), larger.materialize_rows()
    small, large = smaller.model, larger.model
    for tester in (smaller, larger):
        tester.resolve_kind("lr")
        tester.model.get_predictor()
    require_same_rows(small.design, large.design)
    if _describe_groups(small.design) != _describe_groups(large.design):
        raise InputError(
            "The fits differ in their groups or quadrature_points, so their likelihood ratio is "
            "not chi-square. Give both the same groups. A random intercept has variance_test."
        )
    if small.solution.firth != large.solution.firth:
        raise InputError("Only one of the fits has Firth's penalty. Fit both in the same way.")
    if not _is_nested(small, large):
        remedy = (
            "The first contains the second; pass the smaller one first."
            if _is_nested(large, small)
            else "Compare them by aic or bic."
        )
        cause = "terms or offset" if is_link_nested(large.link, small.link) else "link"
        raise InputError(
            f"The fits are not nested: the second cannot reproduce the first's {cause}. {remedy}"
        )
    df = large.solution.rank - small.solution.rank
    if df <= 0:
        raise InputError("The two fits are the same model, so there is nothing to test.")
    if large.solution.firth:
        return _test_with_firth(small, larger)
    gain = max(large.solution.loglik - small.solution.loglik, 0.0)
    return TestResult(TEST_NAMES["lr"], 2 * gain / larger.covariance.dispersion, df)


def _describe_groups(design: Design) -> object:
    spec = design.grouping and design.grouping.spec
    return spec and (spec.kind, set(spec.factors), spec.quadrature_points)


def _test_with_firth(small: Model, larger: HypothesisTester) -> TestResult:
    """Refit `small` under the larger model's Firth penalty, as two penalties are not comparable."""
    large = larger.model
    if not (_is_column_subset(small.design, large.design) and set(small.terms) <= set(large.terms)):
        raise InputError(
            "Under Firth's penalty the smaller model must be the larger with some coefficients "
            "left out. Write them with the same terms, or use the larger's joint_test."
        )
    dropped = [term for term in large.terms if term not in small.terms]
    return larger.test_terms(dropped, "lr")._replace(name=TEST_NAMES["lr"])


def require_same_rows(a: Design, b: Design) -> None:
    """Raise `InputError` unless the designs have the same rows, outcomes and weights."""
    mask_a, mask_b = a.used_mask, b.used_mask
    has_masks = mask_a is not None and mask_b is not None and mask_a.shape == mask_b.shape
    if len(a.x) != len(b.x) or (has_masks and np.any(mask_a != mask_b)):
        raise InputError(
            f"The fits use different rows ({a.response.nobs:,} and {b.response.nobs:,}), perhaps "
            "because of missing values. Drop the incomplete rows first, and refit both models."
        )
    if not all(map(np.array_equal, a.response.counts, b.response.counts, strict=True)):
        raise InputError(
            "The fits differ in their outcomes, trials or weights, or in the order of their rows. "
            "Fit both to the same data."
        )


def _is_nested(small: Model, large: Model) -> bool:
    a, b = small.design, large.design
    if not is_link_nested(large.link, small.link):
        return False
    if _is_column_subset(a, b):
        return True
    # If a generic linear predictor of `small` is in the column space of `large`, all of them are.
    offset = 0 if b.offset is None else b.offset
    eta = a.row_data.compute_predictor(_make_generic_coefficients(a)) - offset
    x = replace(b.x, parts=(*b.x.parts, eta[:, None]))
    return not compute_column_space(x, b.row_data.present_mask).kept_mask[-1]


def is_link_nested(large: Link, small: Link) -> bool:
    """Whether `small` is `large`, perhaps with some shapes fixed at their starting values."""
    if large.function == small.function:
        return True
    eta = np.linspace(-4, 4, 9)
    large_logs = compute_log_probabilities(large, eta, large.shapes)
    small_logs = compute_log_probabilities(small, eta, small.shapes)
    has_fewer_shapes = not small.shapes or set(small.shape_names) < set(large.shape_names)
    return has_fewer_shapes and np.allclose(large_logs, small_logs, rtol=1e-10)


def _is_column_subset(a: Design, b: Design) -> bool:
    """Whether the offsets are equal, and each column of `a` equals the same-named one of `b`."""
    indices = {term: j for j, term in enumerate(b.terms)}
    if not indices.keys() >= set(a.terms):
        return False
    beta, embedded = _make_generic_coefficients(a), np.zeros(b.x.column_count)
    embedded[[indices[term] for term in a.terms]] = beta
    eta_a, eta_b = a.row_data.compute_predictor(beta), b.row_data.compute_predictor(embedded)
    return bool(
        np.abs(eta_a - eta_b).max()
        <= 1e-12 * np.abs(eta_a).max(where=find_finite_predictors(eta_a), initial=0)
    )


def _make_generic_coefficients(design: Design) -> FloatArray:
    """Return coefficients in general position, which weight all columns about equally."""
    scales = np.abs(design.x.read_sample(256)).max(axis=0)
    return np.sqrt(np.arange(2, scales.size + 2) + np.pi) / np.where(scales > 0, scales, 1)
