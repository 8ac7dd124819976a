"""Random ill-conditioned problems, checked against an exact linear program and mpmath.

Usage, from the repository root:

    python -m tests.support.random_problems [PROBLEM_COUNT]

Each problem is fitted under every link, singly and in a batch. The exit status is 1 if any
result is wrong.
"""

import faulthandler
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import jaxbin as jb
from tests.support import oracle

LINKS = {name: name for name in oracle.LINKS} | {"stukel": jb.Link.stukel(*oracle.STUKEL_SHAPES)}
FAMILY_SIZE = 50  # The problems of one family have the same shape, and form one batch.
FAMILY_TIMEOUT_SECONDS = 900  # A family that takes longer counts as a hang.


class Problem(NamedTuple):
    """The arguments of `jb.fit_arrays` for one problem, and its unscaled design."""

    X: np.ndarray
    y: np.ndarray
    trials: np.ndarray
    freq_weights: np.ndarray
    offset: np.ndarray
    unscaled: np.ndarray  # X before its columns were scaled, whose rounding breaks exact ties.

    @property
    def arguments(self):
        return {name: self._asdict()[name] for name in self._fields[:-1]}

    @property
    def counts(self):
        return self.freq_weights * self.y, self.freq_weights * (self.trials - self.y)


def make_problem(family, member):
    """Return the problem with the seed `[family, member]`. Its shape depends only on `family`.

    Problems have tiny samples, near and exact separation and collinearity, outliers, and extreme
    weights, offsets and column scales.
    """
    n, p = (4, 7, 12, 25, 40)[family % 5], 1 + family // 5 % 4
    rng = np.random.default_rng([family, member])
    column_samplers = [
        lambda: rng.standard_normal(n),
        lambda: rng.random(n) < 0.2,
        lambda: rng.integers(-2, 3, n),
        lambda: rng.standard_cauchy(n),
    ]
    X = np.column_stack([np.ones(n), *(column_samplers[rng.integers(4)]() for _ in range(p))])
    if p > 1 and rng.random() < 0.2:
        X[:, 1] = np.round(X[:, 1] * 2**30) / 2**30  # Makes the next line exact in float64.
        X[:, -1] = X[:, 1] - 2 * X[:, 0] + rng.choice([0, 1e-3, 1e-5]) * rng.standard_normal(n)
    offset = rng.choice([0, 0, 0, 1, 5]) * rng.standard_normal(n) + rng.choice([0, 0, 0, 100])
    eta = X @ rng.standard_normal(p + 1) * rng.choice([0.3, 1, 4]) + offset - offset.mean()
    trials = rng.integers(1, rng.choice([2, 2, 5]), n)
    y = rng.binomial(trials, oracle.CDF[rng.choice(oracle.LINKS)](eta))
    if (variant := rng.random()) < 0.15:  # The classes overlap, or not, by a tiny margin.
        X[:, 1] = rng.standard_normal(n)
        y = trials * (X[:, 1] > 0)
        X[:2, 1:] = X[0, 1:]
        X[:2, 1], y[:2] = (0, rng.choice([-1e-2, -1e-5, 0, 1e-5])), (0, trials[1])
    elif variant < 0.25:
        X[0, 1] = rng.choice([-1, 1]) * 10.0 ** rng.integers(2, 5)
    weights = [np.ones(n), rng.integers(0, 3, n), 10.0 ** rng.integers(-3, 7, n)][rng.integers(3)]
    column_scales = np.r_[1, 10.0 ** (rng.integers(-6, 7, p) * (rng.random() < 0.3))]
    return Problem(X * column_scales, y, trials, weights.astype(float), offset, X)


class ExactSolution(NamedTuple):
    """The separation and aliasing of a problem, which are the same under every link."""

    separated: np.ndarray
    limits: np.ndarray  # 0 for a finite coefficient, and otherwise ±inf or NaN.
    fitted_rows: np.ndarray  # Mask of the rows that are weighted and not separated.
    fitted_columns: np.ndarray  # Mask of the columns that are independent on `fitted_rows`.

    @classmethod
    def from_problem(cls, problem):
        X, is_weighted = problem.unscaled, problem.freq_weights > 0
        is_independent = oracle.find_independent_columns(X[is_weighted])
        limits = np.full(X.shape[1], np.nan)
        separated, limits[is_independent] = oracle.detect_separation(
            X[:, is_independent], *problem.counts
        )
        fitted_rows = is_weighted & ~separated
        return cls(separated, limits, fitted_rows, oracle.find_independent_columns(X[fitted_rows]))

    def refine_estimates(self, problem, link, eta, max_steps):
        """Return the stacked coefficients and errors, and the loglik, of the maximum near `eta`."""
        result, loglik = np.full((2, self.limits.size), np.nan), np.nan
        if self.fitted_rows.any():
            X = problem.X[self.fitted_rows][:, self.fitted_columns]
            offset = problem.offset[self.fitted_rows]
            scale = np.abs(X).max(axis=0)
            start = np.linalg.lstsq(X / scale, eta[self.fitted_rows] - offset)[0] / scale
            counts = (count[self.fitted_rows] for count in problem.counts)
            with suppress(ZeroDivisionError):  # The information is singular even in 50 digits.
                *result[:, self.fitted_columns], loglik = oracle.refine_estimates(
                    link, X, *counts, offset, start, max_steps
                )
        return result, loglik

    def compute_expected(self, problem, link, eta):
        return self.refine_estimates(problem, link, eta, max_steps=2)[0]

    def find_mismatch(
        self, problem, status, coef, se, eta, expected, estimable=True, rounding_tolerance=0
    ):
        """Return a label that starts with "wrong", or None if the result is correct.

        `expected` stacks the reference coefficients and errors. `estimable` masks the coefficients
        that must be reported.
        """
        limits = np.where(estimable, self.limits, np.nan)
        if status != ("separated" if self.separated.any() else "converged"):
            return "wrong status"
        if not np.array_equal(np.where(np.isfinite(coef), 0, coef), limits, equal_nan=True):
            return "wrong limit"
        if not (eta == np.where(problem.y > 0, np.inf, -np.inf))[self.separated].all():
            return "wrong prediction"
        is_finite = limits == 0
        tolerance = 1e-6 * expected[1] + rounding_tolerance
        is_close = (np.abs([coef, se] - expected) <= tolerance).all(axis=0)
        is_correct = is_close[is_finite].all() and np.isnan(se[~is_finite]).all()
        return None if is_correct else "wrong number"

    def classify_result(self, problem, link, result, estimable=True):
        """Return the outcome of `result`, which is its status if correct, and the expected values.

        `result` is (status, coef, se, eta). If changing the last bit of X moves the reference by
        more than 1e-6 of a standard error, the tolerance is widened in proportion.
        """
        expected = self.compute_expected(problem, link, result[3])
        mismatch = self.find_mismatch(problem, *result, expected, estimable)
        if mismatch != "wrong number":
            return mismatch or str(result[0]), expected
        perturbations = 1 + 2e-16 * np.random.default_rng(0).choice([-1, 1], (4, *problem.X.shape))
        perturbed = [
            self.compute_expected(problem._replace(X=problem.X * factor), link, result[3])
            for factor in perturbations
        ]
        rounding_tolerance = 10 * np.abs(perturbed - expected).max(axis=0)
        mismatch = self.find_mismatch(problem, *result, expected, estimable, rounding_tolerance)
        return mismatch or "limited by rounding", expected

    def classify_failure(self, problem, link, attained_loglik=np.nan):
        """Return the outcome of a fit that did not converge.

        Failure is correct if a linear predictor's standard error is so large that float64 cannot
        locate the maximum. If `attained_loglik` exceeds the reference's under a non-concave link,
        the reference found a lower local maximum and cannot decide.
        """
        if not self.fitted_rows.any():
            return "wrong failure"
        (_, se), loglik = self.refine_estimates(problem, link, 0 * problem.offset, max_steps=400)
        column_scales = (
            np.abs(problem.X[self.fitted_rows]).max(axis=0) * problem.freq_weights.max() ** 0.5
        )
        if not (se * column_scales < 1e7)[self.fitted_columns].all():
            return "too flat"
        is_higher = link in ("cauchit", "stukel") and attained_loglik > loglik + 1e-6 * abs(loglik)
        return "failed at a higher maximum" if is_higher else "wrong failure"


def check_family(family, member_count=FAMILY_SIZE, links=LINKS):
    """Yield (mode, link, member, outcome) for each fit. Incorrect outcomes start with "wrong"."""
    problems = [make_problem(family, member) for member in range(member_count)]
    exact_solutions = [
        ExactSolution.from_problem(p) if all(map(np.any, p.counts)) else None for p in problems
    ]
    stacked = Problem(*map(np.stack, zip(*problems, strict=True))).arguments
    for name in links:
        fits = jb.fit_many(**stacked, link=LINKS[name], progress=False)
        predictors = fits.predict(scale="link")
        for i, (problem, exact) in enumerate(zip(problems, exact_solutions, strict=True)):
            member = fits.status[i], fits.coef[i], fits.se[i], predictors[i]
            for mode, outcome in compare_with_reference(problem, exact, name, member):
                yield mode, name, i, outcome


def compare_with_reference(problem, exact, link, member_result):
    """Yield (mode, outcome) for the single fit of `problem`, and for its batch `member_result`."""
    status, expected = member_result[0], None
    try:
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", jb.SeparationWarning)
            fit = jb.fit_arrays(**problem.arguments, link=LINKS[link])
            eta = fit.predict(problem.X, "link", offset=problem.offset).to_numpy()
    except jb.InputError:
        yield "single", "one outcome" if exact is None else "wrong failure"
    except jb.ConvergenceError as error:
        failure_outcome = exact.classify_failure(
            problem, link, getattr(error, "flat_objective", np.nan)
        )
        yield "single", failure_outcome
        if status == "not_converged":
            yield "batch", failure_outcome
            return
    else:
        result = fit.status, fit.coef.to_numpy(), fit.se.to_numpy(), eta
        outcome, expected = exact.classify_result(problem, link, result)
        yield "single", outcome
    if exact is None:
        expected_status = "separated" if problem.freq_weights.any() else "invalid"
        yield "batch", "one outcome" if status == expected_status else "wrong status"
    elif status == "not_converged":
        yield "batch", exact.classify_failure(problem, link)
    else:
        estimable = oracle.find_estimable_columns(problem.X[problem.freq_weights > 0])
        if expected is not None and not exact.find_mismatch(
            problem, *member_result, expected, estimable
        ):
            yield "batch", status
        else:
            outcome, _ = exact.classify_result(problem, link, member_result, estimable)
            is_other_maximum = outcome == status and link == "cauchit" and expected is not None
            yield "batch", "another maximum" if is_other_maximum else outcome


def _check_family_with_timeout(family):
    faulthandler.dump_traceback_later(FAMILY_TIMEOUT_SECONDS, exit=True)
    try:
        return list(check_family(family))
    except Exception as error:
        return [("any", repr(error), 0, "wrong exception")]


if __name__ == "__main__":
    problem_count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    families, outcome_counts = range(-(-problem_count // FAMILY_SIZE)), Counter()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        all_results = pool.map(_check_family_with_timeout, families)
        for family, results in zip(families, all_results, strict=True):
            for mode, link, member, outcome in results:
                outcome_counts[mode, outcome] += 1
                if outcome.startswith("wrong"):
                    print(
                        f"{outcome}: {mode}, {link}, make_problem({family}, {member})", flush=True
                    )
    for (mode, outcome), outcome_count in sorted(outcome_counts.items()):
        print(f"{mode:7}{outcome:27}{outcome_count:7,}")
    sys.exit(any(outcome.startswith("wrong") for _, outcome in outcome_counts))
