"""The contract of `RowSource` and `Family`, for every pair of them."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats

from jaxbin.batch.driver import BatchDriver
from jaxbin.core.likelihood import Likelihood
from jaxbin.core.links import LINKS
from jaxbin.core.newton import TOLERANCE, StoppingCriteria, TerminationReason
from jaxbin.core.objective import Objective
from jaxbin.core.penalties import RidgePenalty
from jaxbin.core.protocols import Family
from jaxbin.execution.batch_data import BatchData, SamplingDesign
from jaxbin.execution.design_matrix import DesignMatrix
from jaxbin.execution.device_arrays import DeviceArrayProxy
from jaxbin.execution.placement import Devices
from jaxbin.execution.row_data import RowData
from jaxbin.execution.sources.cpu import ResidentSource, ThreadedSource
from jaxbin.execution.sources.device import DeviceSource
from jaxbin.execution.sources.selection import open_solver_source
from jaxbin.execution.sources.streaming import StreamedRows
from jaxbin.execution.sources.uncompiled import NumpySource
from jaxbin.families.binomial import Binomial, BinomialCounts
from jaxbin.families.least_squares import LeastSquares, WeightedOutcomes
from jaxbin.fitted.score_sums import open_score_sums
from jaxbin.solvers.driver import maximize
from jaxbin.solvers.state import InitialState, Problem

ROW_COUNT, COLUMN_COUNT = 1301, 8  # The row count is a multiple of no block length or device count.
COEF = np.linspace(-0.3, 0.4, COLUMN_COUNT)
ALL_FREE = np.ones(COLUMN_COUNT, bool)


@dataclass(frozen=True)
class Poisson(Family):
    """A family that jaxbin does not know, to show that the protocol is sufficient."""

    def compute_loglik_terms(self, eta):
        return -jnp.exp(eta), eta

    def compute_expected_hessian(self, exposure_gradient, count_gradient):
        return ((exposure_gradient[0] * count_gradient[0],),)


class Case(NamedTuple):
    family: Family
    sample: RowData
    reference: sm.GLM
    constant: float  # The terms of the reference's log-likelihood that the family omits.


@pytest.fixture(scope="module", params=["binomial", "least_squares", "poisson"])
def case(request):
    rng = np.random.default_rng(5)
    columns = rng.standard_normal((ROW_COUNT, COLUMN_COUNT - 1))
    columns[:, 2:] *= rng.random((ROW_COUNT, COLUMN_COUNT - 3)) < 0.1
    x, offset = sm.add_constant(columns), rng.normal(0, 0.2, ROW_COUNT)
    eta, weights = x @ COEF + offset, rng.integers(0, 3, ROW_COUNT).astype(float)
    if request.param == "binomial":
        y = 1.0 * (rng.standard_normal(ROW_COUNT) < eta)
        family, response = Binomial(LINKS["probit"]), BinomialCounts(weights * y, weights * (1 - y))
        reference, constant = sm.families.Binomial(sm.families.links.Probit()), 0.0
    elif request.param == "poisson":
        y = rng.poisson(np.exp(eta))
        family, response = Poisson(), WeightedOutcomes(weights, weights * y)
        reference, constant = sm.families.Poisson(), weights @ (stats.poisson.logpmf(y, 1) + 1)
    else:
        y = eta + rng.standard_normal(ROW_COUNT)
        family, response = LeastSquares(), WeightedOutcomes(weights, weights * y)
        reference, constant = sm.families.Gaussian(), weights @ stats.norm.logpdf(y)
    used = weights > 0
    model = sm.GLM(y[used], x[used], reference, offset=offset[used], freq_weights=weights[used])
    return Case(family, RowData(DesignMatrix((columns,), True), response, offset), model, constant)


def create_placement(device_count=3):
    return Devices(tuple(jax.devices("cpu")[:device_count]), is_accelerated=True).create_placement()


def replace_columns(sample, convert):
    return sample._replace(x=DesignMatrix((convert(sample.x.parts[0]),), True))


def move_to_devices(sample, placement):
    with placement.enter_scope():
        return replace_columns(
            sample, lambda columns: DeviceArrayProxy(jnp.asarray(columns), placement)
        )


def split_into_parts(sample):
    parts = [sample.take(rows) for rows in (slice(7), slice(7, 900), slice(900, None))]
    return StreamedRows(lambda f, combine: reduce(combine, map(f, parts)), ROW_COUNT, COLUMN_COUNT)


SOURCES = {
    "resident": ResidentSource,
    "row_major": ThreadedSource,
    "column_major": lambda sample: ThreadedSource(replace_columns(sample, np.asfortranarray)),
    "numpy": NumpySource,
    "sparse": lambda sample: NumpySource(replace_columns(sample, sparse.csr_array)),
    "uploaded": lambda sample: DeviceSource(sample, create_placement()),
    "uploaded_in_parts": lambda sample: DeviceSource(sample, create_placement(), max_rows=1000),
    "device_array": lambda s: DeviceSource(
        move_to_devices(s, create_placement()), create_placement()
    ),
    "streaming": lambda sample: open_solver_source(split_into_parts(sample), None),
}


@pytest.mark.parametrize("source_name", SOURCES)
def test_sources_give_the_likelihood_and_its_derivatives(case, source_name):
    source = SOURCES[source_name](case.sample)
    loglik, score, curvature, _ = source.reduce_blocks(Likelihood(case.family), COEF)
    assert_allclose(loglik + case.constant, case.reference.loglike(COEF, scale=1), rtol=1e-11)
    assert_allclose(score, case.reference.score(COEF, scale=1), rtol=1e-9)
    hessian = case.reference.hessian(COEF, scale=1, observed=True)
    assert_allclose(np.triu(curvature.information), np.triu(-hessian), rtol=1e-6, atol=1e-9)


def assert_is_maximum(case, stop, params, inverse):
    assert stop == TerminationReason.CONVERGED
    expected = case.reference.fit(tol=1e-13).params
    assert_allclose(params, expected, atol=1e-8)
    hessian = case.reference.hessian(expected, scale=1, observed=True)
    assert_allclose(inverse, np.linalg.inv(-hessian), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("storage", ["resident", "threaded", "sparse", "device", "streaming"])
def test_the_driver_fits_any_family(case, storage, configure):
    rows = {
        "sparse": replace_columns(case.sample, sparse.csr_array),
        "streaming": split_into_parts(case.sample),
    }
    if storage != "resident":
        configure(max_compiled_loop_elements=0)
    placement = create_placement() if storage == "device" else None
    problem = Problem(Objective(case.family), rows.get(storage, case.sample), placement)
    result = maximize(problem, InitialState(np.zeros(COLUMN_COUNT), ALL_FREE), 0.0, 50)
    assert_is_maximum(case, result.termination, result.params, result.inverse)


def test_a_ridge_applies_to_any_family(case):
    strengths = np.arange(COLUMN_COUNT) * 20.0
    problem = Problem(Objective(case.family, RidgePenalty(strengths)), case.sample)
    result = maximize(problem, InitialState(np.zeros(COLUMN_COUNT), ALL_FREE), 0.0, 50)
    score = case.reference.score(result.params, scale=1)
    assert_allclose(score, strengths * result.params, atol=1e-7)
    assert_allclose(result.penalty, -strengths @ result.params**2 / 2)


@pytest.mark.parametrize("is_on_devices", [False, True], ids=["cpu", "devices"])
def test_the_batch_driver_fits_any_family(case, is_on_devices):
    response, offset = jax.tree.map(lambda v: np.tile(v, (2, 1)), case.sample.vectors[:2])
    data = BatchData(case.sample.x, None, response, offset)
    placement = create_placement() if is_on_devices else None
    driver = BatchDriver(data, np.full(2, ROW_COUNT), None, placement)
    starts, limits = np.array([0 * COEF, COEF]), StoppingCriteria(TOLERANCE, 0.0, 50)
    runs = driver.maximize(Objective(case.family), data, starts, ALL_FREE, ~ALL_FREE, limits)
    for member in zip(runs.termination, runs.params, runs.inverse, strict=True):
        assert_is_maximum(case, *member)


@pytest.mark.parametrize("storage", ["dense", "sparse", "device"])
def test_cluster_variances_apply_to_any_family(case, storage):
    convert = {
        "dense": lambda sample: sample,
        "sparse": lambda sample: replace_columns(sample, sparse.csr_array),
        "device": lambda sample: move_to_devices(sample, create_placement()),
    }
    sample = convert[storage](case.sample._replace(offset=case.sample.compute_predictor(COEF)))
    codes = np.arange(ROW_COUNT) % 17
    scores = open_score_sums(case.family, sample, np.zeros(0), SamplingDesign(clusters=(codes,)))
    variances, cluster_counts = scores.compute_cluster_variances()
    cluster_scores = np.eye(17)[codes[case.sample.present_mask]].T @ case.reference.score_obs(
        COEF, scale=1
    )
    assert cluster_counts.tolist() == [[17]]
    assert_allclose(variances[0, 0], cluster_scores.T @ cluster_scores * 17 / 16, rtol=1e-9)
