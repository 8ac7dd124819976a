"""Reference implementations independent of jaxbin: mpmath links and an exact simplex method."""

from fractions import Fraction

import mpmath as mp
import numpy as np
from scipy import special

LINKS = ("logit", "probit", "cloglog", "loglog", "cauchit")

CDF = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(np.minimum(eta, 50))),
    "loglog": lambda eta: np.exp(-np.exp(np.minimum(-eta, 50))),
    "cauchit": lambda eta: 0.5 + np.arctan(eta) / np.pi,
}
# The link that results from exchanging success and failure. Other links are symmetric.
REFLECTED_LINKS = {"cloglog": "loglog", "loglog": "cloglog", "stukel": "reflected_stukel"}
# Stukel's shapes for positive and for negative `eta`. "reflected_stukel" swaps them.
STUKEL_SHAPES = (0.2, -0.3)


def compute_log_cdf(link, eta):
    """Return log F(eta) and its first two derivatives, in closed form at mpmath's precision."""
    eta = mp.mpf(eta)
    if link in ("stukel", "reflected_stukel"):
        is_negative = eta < 0 if link == "stukel" else eta <= 0
        a = mp.mpf(STUKEL_SHAPES[is_negative == (link == "stukel")])
        t = abs(eta)
        sign = -1 if is_negative else 1
        rate = mp.exp(min(a * t, 600)) if a > 0 else 1 / (1 - a * t)
        transformed = sign * (rate - 1 if a > 0 else mp.log(rate)) / a
        value, slope, curvature = compute_log_cdf("logit", transformed)
        rate_slope = sign * a * rate ** (1 if a > 0 else 2)
        return value, slope * rate, curvature * rate**2 + slope * rate_slope
    if link == "loglog":
        return -mp.exp(-eta), mp.exp(-eta), -mp.exp(-eta)
    if link == "logit":
        cdf, survival = 1 / (1 + mp.exp(-eta)), 1 / (1 + mp.exp(eta))
        density, density_log_slope = cdf * survival, survival - cdf
    elif link == "probit":
        cdf, survival, density, density_log_slope = mp.ncdf(eta), mp.ncdf(-eta), mp.npdf(eta), -eta
    elif link == "cloglog":
        t = mp.exp(min(eta, 30))
        cdf, survival, density, density_log_slope = -mp.expm1(-t), mp.exp(-t), t * mp.exp(-t), 1 - t
    else:
        cdf, survival = mp.atan2(1, -eta) / mp.pi, mp.atan2(1, eta) / mp.pi
        density, density_log_slope = 1 / (mp.pi * (1 + eta**2)), -2 * eta / (1 + eta**2)
    slope = density / cdf
    log_cdf = mp.log(cdf) if cdf < 0.5 else mp.log1p(-survival)
    return log_cdf, slope, slope * (density_log_slope - slope)


def compute_log_survival(link, eta):
    """Return log(1 - F(eta)) and its first two derivatives."""
    value, slope, curvature = compute_log_cdf(REFLECTED_LINKS.get(link, link), -eta)
    return value, -slope, curvature


def refine_estimates(link, X, successes, failures, offset, beta, max_steps=2):
    """Take up to `max_steps` Newton steps from `beta` in 50-digit arithmetic.

    Returns the coefficients, their standard errors and the log-likelihood.
    """
    X = [list(map(mp.mpf, row)) for row in np.asarray(X, float).tolist()]
    rows = list(
        zip(X, *(np.asarray(v, float).tolist() for v in (successes, failures, offset)), strict=True)
    )

    def evaluate_loglik(beta):
        terms = []
        for x, success_count, failure_count, row_offset in rows:
            eta = mp.fdot(x, beta) + row_offset
            sides = ((success_count, compute_log_cdf), (failure_count, compute_log_survival))
            side_terms = [[count * v for v in side(link, eta)] for count, side in sides if count]
            terms.append([sum(term[k] for term in side_terms) for k in range(3)])
        values, slopes, curvatures = zip(*terms, strict=True)
        columns = list(zip(*X, strict=True))
        weighted = [[-w * v for w, v in zip(curvatures, column, strict=True)] for column in columns]
        information = mp.matrix([[mp.fdot(a, b) for a in columns] for b in weighted])
        return mp.fsum(values), mp.matrix([mp.fdot(c, slopes) for c in columns]), information

    with mp.workdps(50):
        beta = mp.matrix(list(beta))
        loglik, score, information = evaluate_loglik(beta)
        for remaining_steps in reversed(range(max_steps)):
            scale = mp.diag([abs(information[j, j]) ** -0.5 for j in range(len(beta))])
            covariance = scale * (scale * information * scale) ** -1 * scale
            step = covariance * score
            if not remaining_steps:
                break
            relative_step = max(abs(mp.fdot(x, step)) / (50 + abs(mp.fdot(x, beta))) for x in X)
            step *= mp.sign(mp.fdot(step, score)) / max(1, relative_step)
            for _ in range(60):
                if (candidate := evaluate_loglik(beta + step))[0] >= loglik:
                    beta, (loglik, score, information) = beta + step, candidate
                    break
                step /= 2
            if abs(mp.fdot(step, score)) < 1e-40 * abs(loglik) and remaining_steps > 1:
                break
        se = [
            mp.sqrt(covariance[j, j]) if covariance[j, j] > 0 else mp.nan for j in range(len(beta))
        ]
        return np.array(list(beta + step), float), np.array(se, float), float(loglik)


def detect_separation(X, successes, failures):
    """Return the mask of separated rows, and each coefficient's limit.

    A limit is 0 for a finite coefficient, and otherwise ±inf or NaN.
    The arithmetic is exact, so two rows tie only if their floating-point values are equal.
    """
    ratios = np.vectorize(Fraction, otypes=[object])(np.asarray(X, float))
    X = np.vectorize(int, otypes=[object])(ratios * max(r.denominator for r in ratios.flat))
    signed_rows = np.concatenate([X[successes > 0], -X[failures > 0]])
    row_indices = np.concatenate([np.flatnonzero(successes > 0), np.flatnonzero(failures > 0)])
    is_strict = np.zeros(len(signed_rows), bool)
    while not is_strict.all():
        ray = find_cone_direction(signed_rows, signed_rows[~is_strict].sum(axis=0))
        if ray is None:
            break
        is_strict |= signed_rows @ ray > 0
    limits = np.zeros(X.shape[1])
    unit_vectors = np.eye(X.shape[1], dtype=int).astype(object)
    for j, unit_vector in enumerate(unit_vectors if is_strict.any() else []):
        can_increase, can_decrease = (
            find_cone_direction(signed_rows, sign * unit_vector) is not None for sign in (1, -1)
        )
        limits[j] = [[0, -np.inf], [np.inf, np.nan]][can_increase][can_decrease]
    return np.isin(np.arange(len(X)), row_indices[is_strict]), limits


def find_cone_direction(rows, objective):
    """Return a vector d with `rows @ d >= 0` and `objective @ d > 0`, or None if there is none.

    By Farkas' lemma there is none if a nonnegative combination of `rows` equals `-objective`.
    Phase one of the simplex method, in integers and with Bland's rule, finds that combination or d.
    """
    (row_count, column_count), signs = rows.shape, np.where(objective > 0, -1, 1).astype(object)
    tableau = np.c_[(rows * signs).T, np.eye(column_count, dtype=int), -objective * signs]
    tableau = np.vstack(
        [tableau, tableau.sum(axis=0) - np.r_[[0] * row_count, [1] * column_count, 0]]
    )
    basis, divisor = list(range(row_count, row_count + column_count)), 1
    while (entering := np.flatnonzero(tableau[-1, :row_count] > 0)).size:
        column = tableau[:, entering[0]]
        candidates = np.flatnonzero(column[:-1] > 0)
        leaving = min(candidates, key=lambda i: (Fraction(tableau[i, -1], column[i]), basis[i]))
        row, basis[leaving] = tableau[leaving], entering[0]
        tableau = (tableau * column[leaving] - np.outer(column, row)) // divisor
        tableau[leaving], divisor = row, column[leaving]
    return -(tableau[-1, row_count:-1] + divisor) * signs if tableau[-1, -1] else None


def find_independent_columns(X):
    """Return the mask of the columns that increase the rank, from left to right."""
    scaled = X / np.maximum(np.abs(X).max(axis=0, initial=0), 1e-300)
    ranks = [
        np.linalg.matrix_rank(scaled[:, :j], 1e-11) if j and len(X) else 0
        for j in range(X.shape[1] + 1)
    ]
    return np.diff(ranks) > 0


def find_estimable_columns(X):
    """Return the mask of the columns that are not linear combinations of the others."""
    rank = find_independent_columns(X).sum()
    submatrices = (np.delete(X, j, axis=1) for j in range(X.shape[1]))
    return np.array([find_independent_columns(x).sum() < rank for x in submatrices])
