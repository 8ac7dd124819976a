"""Build a design for published coefficients, which were estimated elsewhere. Data are optional."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.design import Design
from jaxbin.data.formula.column_selection import ResolvedFormula
from jaxbin.data.formula.design_builder import FormulaEncoder, assemble_design, sum_offsets
from jaxbin.data.formula.materializer import Materializer
from jaxbin.data.formula.parser import split_formula
from jaxbin.data.formula.predictors import Predictors, evaluate_expressions, read_table, select_rows
from jaxbin.data.formula.source_text import normalize_term_calls, normalize_term_name
from jaxbin.data.formula.transform_states import learns_from_rows
from jaxbin.data.frames import Frame, FrameSnapshot, Table
from jaxbin.data.response import Response
from jaxbin.data.validation import format_values, read_floats
from jaxbin.data.variables.classification import format_level
from jaxbin.data.variables.term_structure import build_unknown_name_error
from jaxbin.errors import InputError

_BASELINE = "(baseline)"  # Treatment-coded coefficient names do not include the first level.


def build_published_design(
    formula: Any, names: list[str], data: Any, scope: Mapping[str, Any]
) -> Design:
    """Build the design of `formula` for published coefficients. Its response is a placeholder.

    Args:
        formula: The model formula. The left-hand side is optional and only names the outcome.
        names: The coefficients' names, from which factor levels are inferred if `data` is None.
        data: Data from which to learn levels and transform states, or None for a design of 0 rows.
        scope: The caller's variables and functions, which the formula may name.
    """
    if not isinstance(formula, str):
        raise InputError(
            f"The formula is of type {type(formula).__name__}. Pass text such as 'y ~ x'."
        )
    left, _, right = formula.rpartition("~")
    # Only the right-hand side is resolved, since the data need not contain the outcome.
    outcome = split_formula(f"{left.strip() or '`the outcome`'} ~ 1").outcome.expr

    def resolve_predictors(frame: Frame, scope: Mapping[str, Any]) -> Predictors:
        return ResolvedFormula.from_formula(f"`the outcome` ~{right}", frame, {}, scope).predictors

    if data is None:  # Every name that is not a function or a module is then a model variable.
        functions = {n: v for n, v in scope.items() if callable(v) or isinstance(v, ModuleType)}
        frame = Frame(_build_synthetic_data(resolve_predictors(Frame({}), functions), names))
    else:
        frame = Frame(data)
    predictors, states = resolve_predictors(frame, scope), dict[str, Any]()
    table = read_table(frame, predictors.expressions, predictors.columns)
    evaluated = evaluate_expressions(predictors.expressions, table, states, {})
    complete = np.ones(len(table.labels), bool)
    for result in evaluated.values():
        complete &= ~result.missing
    if data is None and any(learns_from_rows(expr, table) for expr in predictors.expressions):
        term = next(term for term, state in states.items() if state)
        raise InputError(
            f"The term {term!r} depends on the data that the model was fitted to. Pass those as "
            "data=, or write the transform with explicit constants, as in I(x - 40)."
        )
    values, row_count = select_rows(evaluated, complete), int(np.count_nonzero(complete))
    materializer = Materializer(values, row_count, table.text_columns)
    columns, spec = materializer.build_columns(predictors.terms)
    encoder_class = _PublishedEncoder if data is None else FormulaEncoder
    fitted = predictors.bind_states(states, table)
    snapshot = FrameSnapshot(frame.copy_shallow(), {})
    encoder = encoder_class(spec, materializer.column_structure, fitted, table, snapshot)
    offset = None if data is None else sum_offsets(predictors, values, None, row_count)
    row_count = 0 if data is None else row_count  # The synthetic rows only define the columns.
    response = Response(outcome, "1", np.ones(row_count, bool), np.zeros(row_count, bool))
    columns = {name: column[:row_count] for name, column in columns.items()}
    design = assemble_design(formula, columns, response, offset, encoder)
    return design if complete.all() else replace(design, complete_mask=complete, used_mask=complete)


def read_coefficients(coef: Any) -> dict[str, float]:
    """Return `coef`, a mapping or a pandas Series, as a dict of finite floats by term name."""
    if not isinstance(coef, Mapping | pd.Series):
        raise InputError(
            "coef must map each term to its value, as in {'Intercept': -1.6, 'x': 1.7}."
        )
    names = [str(name) for name in dict(coef)]
    values = read_floats(list(dict(coef).values()), "coef", len(names))
    if not np.isfinite(values).all():
        index = np.argmin(np.isfinite(values))
        raise InputError(f"coef is {values[index]} for {names[index]!r}. Give a finite number.")
    return dict(zip(names, values.tolist(), strict=True))


def align_coefficients(coef: dict[str, float], terms: tuple[str, ...]) -> FloatArray:
    """Return the values of `coef` in the order of `terms`. Raise if their names do not match."""
    coef = {normalize_term_name(name, terms): value for name, value in coef.items()}
    if unknown_names := [name for name in coef if name not in terms]:
        raise build_unknown_name_error("term", unknown_names[0], list(terms))
    if missing_terms := [term for term in terms if term not in coef]:
        raise InputError(
            f"coef has no value for {format_values(missing_terms)}. Give each a number, or "
            "remove it from the formula; '0 +' removes the intercept."
        )
    return np.array([coef[term] for term in terms])


def align_covariance(vcov: Any, names: list[str], terms: tuple[str, ...]) -> FloatArray:
    """Validate a published covariance matrix, and reorder it to match `terms`.

    Args:
        vcov: A frame labelled with `names`, a matrix in the order of `names`, or None.
        names: The coefficients' names, as the caller spelled and ordered them.
        terms: The design's column names.

    Returns:
        A symmetric matrix of shape (len(terms), len(terms)), all NaN if `vcov` is None.
    """
    if vcov is None:
        return np.full((len(terms),) * 2, np.nan)
    size = len(names)
    try:
        is_labelled = isinstance(vcov, pd.DataFrame) and set(vcov.columns) != set(range(size))
        matrix = np.array(vcov.loc[names, names] if is_labelled else vcov, float)
        with np.errstate(all="ignore"):
            scale = np.sqrt(np.where(matrix.diagonal() == 0, 1, matrix.diagonal()))
            corr = matrix / scale / scale[:, None]
        # Published matrices are rounded, so they are only approximately symmetric and definite.
        is_valid = matrix.shape == (size, size) and np.allclose(corr, corr.T, atol=1e-3)
        is_valid = is_valid and np.linalg.eigvalsh(corr).min() > -0.01
    except KeyError, TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"vcov must be a symmetric, positive definite {size} x {size} matrix, "
            "in the order of coef or labelled like it. Standard errors alone are not enough."
        )
    names = [normalize_term_name(name, terms) for name in names]
    order = [names.index(term) for term in terms]
    return ((matrix + matrix.T) / 2)[np.ix_(order, order)]


def _build_synthetic_data(predictors: Predictors, names: list[str]) -> pd.DataFrame:
    """Return rows with every factor level that the coefficient `names` imply.

    Numeric variables lie in [0.1, 0.9], which is in the domain of the common transforms.
    """
    column_levels: dict[str, list[str]] = {}
    for text, expression in predictors.factors.items():
        pattern = rf"(?:^|:){re.escape(text)}\[(T\.)?(.*?)\](?=:|$)"
        matches = [*re.findall(pattern, normalize_term_calls(name, [text])) for name in names]
        if matches and not expression.computed_columns:
            contrasts = list(dict.fromkeys(level for prefix, level in matches if prefix))
            baselines = dict.fromkeys(level for _, level in matches if level not in contrasts)
            column_levels[expression.columns[0]] = [*(baselines or [_BASELINE]), *contrasts]
    row_count = max([12, *map(len, column_levels.values())])
    columns: dict[str, Any] = dict.fromkeys(predictors.columns, np.linspace(0.1, 0.9, row_count))
    for name, levels in column_levels.items():
        columns[name] = pd.Categorical.from_codes(np.arange(row_count) % len(levels), levels)
    return pd.DataFrame(columns, index=range(row_count))


@dataclass(frozen=True)
class _PublishedEncoder(FormulaEncoder):
    """The encoder of a published model without data.

    It matches levels as strings, and maps a level that no coefficient names to the baseline.
    """

    def get_variables(self, mask: Mask | None) -> Mapping[str, Any]:
        """Return only the categorical variables, since the numeric values are synthetic."""
        variables = super().get_variables(mask)
        return {name: v for name, v in variables.items() if isinstance(v, pd.Categorical)}

    def _read_new_rows(self, frame: Frame, offset: Any) -> tuple[Table, FloatArray | None]:
        table, offset_values = super()._read_new_rows(frame, offset)
        for name, values in self.get_variables(None).items():
            column = table.columns[name].cat.remove_unused_categories()
            new_levels = list(map(format_level, column.cat.categories))
            levels = list(values.categories)
            unseen = [level for level in new_levels if level not in levels]
            if _BASELINE in levels and unseen:
                casefolded = [level.casefold() for level in levels]
                similar = difflib.get_close_matches(unseen[0].casefold(), casefolded, cutoff=0.85)
                if similar or len(unseen) > 1:  # A similar name suggests a misspelled level.
                    raise InputError(
                        f"The factor {name!r} holds {format_values(unseen)}, and it is unclear "
                        f"which is the baseline; the coefficients name {format_values(levels[1:])}",
                        "Correct the values, or build the model with data=.",
                    )
                new_levels[new_levels.index(unseen[0])] = _BASELINE
            table.columns[name] = column.cat.rename_categories(new_levels)
        return table, offset_values
