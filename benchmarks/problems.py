"""Synthetic regression problems and their NumPy reference solutions.

Also imported under Python 3.13.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, log_ndtr, ndtr


class Formula(NamedTuple):
    """A model for the response `y`, by term, so that each peer can translate it to its own API."""

    numeric: list[str]
    factors: list[str]
    interactions: list[tuple[str, str]]

    @property
    def text(self):
        return "y ~ " + " + ".join(
            [*self.numeric, *self.factors, *map(":".join, self.interactions)]
        )


# The model of every synthetic data frame: 19 design columns, including the intercept.
SYNTHETIC_FORMULA = Formula([f"x{j}" for j in range(10)], ["region", "plan"], [("x0", "x1")])
FRAME_LAYOUTS = "pandas", "polars"


class Problem(NamedTuple):
    """The data of one fit.

    Attributes:
        link: The name of the link function.
        X: The design matrix, shape (row_count, column_count). Its first column is the intercept.
        y: The 0/1 response, shape (row_count,).
        frame: The same data as a data frame, for the formula interfaces.
        formula: The model that produces `X` from `frame`.
        column_names: The names of the columns of `X`, if known.
    """

    link: str
    X: np.ndarray
    y: np.ndarray
    frame: object = None
    formula: Formula | None = None
    column_names: list[str] | None = None


def make_problem(row_count, column_count, link="logit", layout="C"):
    """Draw a `Problem` with standard normal covariates and a fixed seed.

    Args:
        row_count: The number of rows.
        column_count: The number of columns, including the intercept. Must be 19 for a frame.
        link: "logit" or "probit".
        layout: "C", "F" or "float32" for arrays; "pandas" or "polars" for a frame.
    """
    rng = np.random.default_rng(0)
    frame = formula = column_names = None
    if layout in FRAME_LAYOUTS:
        frame, design = _draw_frame(rng, row_count)
        X, formula, column_names = design.to_numpy(float), SYNTHETIC_FORMULA, list(design)
    else:
        X = rng.standard_normal((row_count, column_count))
        X[:, 0] = 1
    eta = X @ rng.standard_normal(column_count) / np.sqrt(column_count)
    y = (rng.random(row_count) < (expit if link == "logit" else ndtr)(eta)).astype(float)
    if frame is not None:
        frame["y"] = y
    if layout == "polars":
        import polars

        frame = polars.from_pandas(frame)
    X = np.asarray(X, "float32" if layout == "float32" else float, "F" if layout == "F" else "C")
    return Problem(link, X, y, frame, formula, column_names)


def _draw_frame(rng, row_count):
    """Return the covariates of `SYNTHETIC_FORMULA` and their design matrix, as data frames."""
    frame = pd.DataFrame({f"x{j}": rng.standard_normal(row_count) for j in range(10)})
    design = {"Intercept": np.ones(row_count), **frame}
    for name, levels in (("region", "abcde"), ("plan", "abcd")):
        frame[name] = rng.choice(list(levels), row_count)
        design |= {f"{name}[T.{level}]": frame[name] == level for level in levels[1:]}
    return frame, pd.DataFrame(design | {"x0:x1": frame.x0 * frame.x1})


def _compute_row_derivatives(problem, coef):
    """Return each row's score, observed information and expected information at `coef`."""
    sign = 2 * problem.y - 1
    z = sign * (problem.X @ coef)
    if problem.link == "logit":
        tail = expit(-z)
        return sign * tail, tail * (1 - tail), tail * (1 - tail)
    log_density = -(z**2) / 2 - np.log(2 * np.pi) / 2
    mills = np.exp(log_density - log_ndtr(z))  # The inverse Mills ratio.
    return sign * mills, mills * (mills + z), mills * np.exp(log_density - log_ndtr(-z))


def _invert_information(X, weights):
    weighted = X * np.sqrt(weights)[:, None]
    return np.linalg.inv(weighted.T @ weighted)


def add_standard_errors(problem, coef):
    """Return `coef` and its model-based standard errors, for peers that do not compute them."""
    coef = np.asarray(coef, float)
    observed = _compute_row_derivatives(problem, coef)[1]
    return coef, np.sqrt(np.diag(_invert_information(problem.X, observed)))


def matches_finite_coefficients(expected_coef, expected_se, coef, _se):
    """Return whether `coef` is within 1e-6 standard errors of each finite `expected_coef`."""
    finite = np.isfinite(expected_coef)
    return (np.abs(coef[finite] - expected_coef[finite]) <= 1e-6 * expected_se[finite]).all()


class Reference(NamedTuple):
    """Converged coefficients, with standard errors from the observed and expected information."""

    coef: np.ndarray
    observed_se: np.ndarray
    expected_se: np.ndarray

    def verify(self, coef, se, allow_expected=False):
        """Return whether `coef` is within 1e-6 standard errors and `se` within 1e-6 relative.

        `se` is not checked if None. With `allow_expected` it may match `expected_se` instead of
        `observed_se`.
        """
        candidates = [self.observed_se, self.expected_se][: 1 + allow_expected]
        is_close = np.abs(np.asarray(coef) - self.coef) <= 1e-6 * self.observed_se
        return is_close.all() and (
            se is None
            or any(np.abs(np.asarray(se) / candidate - 1).max() <= 1e-6 for candidate in candidates)
        )

    def select_last(self, column_count):
        """Return the reference for the last `column_count` coefficients."""
        return Reference(*(values[-column_count:] for values in self))


def solve_reference(problem):
    """Return the `Reference` of a logit or probit `problem`, by Newton's method in NumPy."""
    X, coef = problem.X.astype(float, copy=False), np.zeros(problem.X.shape[1])
    for _ in range(30):
        score, observed, expected = _compute_row_derivatives(problem, coef)
        covariance = _invert_information(X, observed)
        step, se = covariance @ (score @ X), np.sqrt(np.diag(covariance))
        coef += step
        if np.abs(step / se).max() < 1e-10:
            return Reference(coef, se, np.sqrt(np.diag(_invert_information(X, expected))))
    raise RuntimeError("The reference solution did not converge in 30 Newton iterations.")
