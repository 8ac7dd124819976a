"""Generalized variance inflation factors (Fox and Monette, 1992)."""

import numpy as np
import pandas as pd

from jaxbin.core.protocols import bind_static
from jaxbin.errors import InputError
from jaxbin.fitted import score_kernels
from jaxbin.fitted.model import Model


def build_inflation_table(model: Model) -> pd.DataFrame:
    """Return the table of `Fit.vif`, from the expected information of the coefficients."""
    design, solution = model.design, model.require_solution()
    if design.constant is None:
        raise InputError("Variance inflation factors need a model with an intercept. Add one.")
    if solution.separation is not None:
        raise InputError("A separated fit has no finite variances to inflate. Fit with firth=True.")
    kernel, count = bind_static(score_kernels.sum_information, "expected"), len(design.terms)
    root = solution.root  # It keeps the precision of an ill-conditioned design.
    information = model.build_score_sums(root).reduce(kernel)[0]
    if root is None:
        kept = np.flatnonzero(solution.estimated_mask)
        root, information = np.eye(len(information))[:, kept], information[np.ix_(kept, kept)]
    factor = np.linalg.solve(np.linalg.cholesky(information), root[:count].T).T
    slope_mask = solution.kept_mask & (np.arange(count) != design.constant.column)
    factor = factor[slope_mask] / np.linalg.norm(factor[slope_mask], axis=1, keepdims=True)
    # The slopes' correlation matrix is `factor @ factor.T`, and its inverse is `dual @ dual.T`.
    dual, positions = np.linalg.pinv(factor).T, np.cumsum(slope_mask) - 1
    is_aliased = np.zeros(count, bool) if solution.aliases is None else solution.aliases.any(axis=1)
    terms, factors = design.encoder.term_structure.terms, []
    for columns in terms.values():
        blocks = (
            [matrix[positions[columns]] for matrix in (factor, dual)]
            if not is_aliased[columns].any()
            else []
        )
        log_factor = sum(np.linalg.slogdet(block @ block.T)[1] for block in blocks)
        factors.append(np.exp(log_factor) if blocks else np.inf)
    df = np.array(list(map(len, terms.values())), int)
    return pd.DataFrame(
        {
            "term": list(terms),
            "vif": factors,
            "df": df,
            "se_inflation": np.array(factors) ** (0.5 / df),
        }
    )
