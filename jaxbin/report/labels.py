"""Validate the models that a table or plot compares, and label their terms and outcomes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.variables.classification import format_level
from jaxbin.data.variables.term_structure import Factor
from jaxbin.errors import InputError
from jaxbin.fitted.model import Model
lazy from jaxbin.results.regression import Regression

type NamedFits = list[tuple[str | None, Regression]]  # The name is None if the caller gave none.
type Labels = Mapping[str, str]
_BASIS_NAMES = dict.fromkeys(("bs", "ns", "cr", "cc", "cs"), "spline") | {"poly": "degree"}
_NEGATIVE_EVENTS = ("0", "false", "no", "n")


def parse_models(fits: Any, max_count: int) -> NamedFits:
    """Validate `fits` and return from 1 to `max_count` (name, fit) pairs.

    `fits` is one model, an iterable of models, a mapping from name to model, or a batch, whose
    members are named by their group keys.
    """
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(fits, Mapping):
        pairs = fits.items()
    elif hasattr(fits, "_solved"):
        groups = fits.groups.head(max_count + 1).itertuples(index=False)
        pairs = zip((", ".join(map(format_level, group)) for group in groups), fits, strict=False)
    else:
        is_collection = isinstance(fits, Iterable) and not isinstance(fits, str)
        pairs = ((None, fit) for fit in (fits if is_collection else [fits]))
    models = [(key if key is None else str(key), fit) for key, fit in islice(pairs, max_count + 1)]
    for _, fit in models:
        if not hasattr(fit, "_covariance"):
            raise InputError(
                f"A {type(fit).__name__} is not a model. Pass a result of jb.fit or another "
                "fitting function, a list of results, or a dict from names to results."
            )
    if not 0 < len(models) <= max_count:
        raise InputError(f"Pass from 1 to {max_count} models. For more, use the tidy() of a batch.")
    return models


def parse_labels(labels: Any, fits: Iterable[Regression]) -> Labels:
    """Validate `labels` and return it with each key spelled as in `fits`.

    A key that no model has is allowed, so that one mapping can be reused across tables and plots,
    unless it differs only in case from an unlabeled name.
    """
    if not (labels is None or hasattr(labels, "items")):
        raise InputError(f"labels={labels!r} must map names to labels, as in {{'age': 'Age'}}.")
    if labels is None or not len(labels):
        return {}
    known_names: set[str] = set()
    for model in (fit._model for fit in fits):
        structure = model.design.encoder.term_structure
        known_names.update(model.terms, structure.terms)
        known_names.update(structure.factors_by_variable, structure.factor_by_component)
        known_names.update([model.design.response.name], (f.name for f in structure.factors))
    resolved = {
        normalize_term_name(str(name), known_names): str(text) for name, text in labels.items()
    }
    unlabeled = {name.casefold(): name for name in known_names - resolved.keys()}
    for name in resolved:
        if name not in known_names and (expected := unlabeled.get(name.casefold())) is not None:
            raise InputError(
                f"labels has the key {name!r}, which differs only in case from the name "
                f"{expected!r}. Spell it {expected!r}."
            )
    return resolved


def label_terms(model: Model, labels: Labels | None) -> list[str]:
    """Return a display label for each of `model.terms`.

    If `labels` is None, the terms keep their formula syntax. Any mapping, even an empty one,
    selects readable labels, such as "x × group: b" for "x:group[T.b]".
    """
    if labels is None:
        return list(model.terms)
    structure, defaults = model.design.encoder.term_structure, list(model.terms)
    for j, column in enumerate(structure.columns):
        factors = structure.factor_by_component
        parts = [label_factor_column(factors[name], name, labels) for name in column.components]
        defaults[j] = " × ".join(parts) or defaults[j]
    return list(map(labels.get, model.terms, defaults, strict=True))


def label_effects(model: Model, table: pd.DataFrame, labels: Labels) -> list[str]:
    """Return a display label for each row of the marginal effects `table`.

    A continuous or binary variable has its own label. A factor has "label: level vs baseline".
    """

    def label_effect(term: str, contrast: str) -> str:
        name, variable = labels.get(term, term), model.variables[term]
        if variable.kind == "binary" or not variable.labels:
            return name
        baseline = variable.labels[0]
        return f"{name}: {contrast.removesuffix(f' - {baseline}')} vs {baseline}"

    return list(map(label_effect, table.term, table.contrast, strict=True))


def drop_intercept(terms: Sequence[str]) -> list[str]:
    """Return `terms` without the intercept, unless it is the only term."""
    return [term for term in terms if term != "Intercept"] or list(terms)


def has_outcomes(fit: Regression) -> bool:
    """Return whether `fit` has outcome data. A model from `jb.from_coefficients` has none."""
    return hasattr(fit, "nobs")


def label_outcomes(models: Sequence[Model], labels: Labels) -> list[str]:
    """Return a display label for each model's outcome, with " = event" unless that is implied.

    An event is implied if all `models` of that outcome share it, and either it is 1 or True, or
    the outcome is in `labels` and the event is not a negation such as "no".
    """
    events = [(m.design.response.name, (m.design.response.event or "1").strip("'")) for m in models]

    def label_outcome(name: str, event: str) -> str:
        is_shared = all(other == event for other_name, other in events if other_name == name)
        is_labeled = name in labels and event.lower() not in _NEGATIVE_EVENTS
        is_implied = is_shared and (event in ("1", "True") or is_labeled)
        return labels.get(name, name) + ("" if is_implied else f" = {event}")

    return [label_outcome(name, event) for name, event in events]


def label_factor_column(factor: Factor, column_name: str, labels: Labels) -> str:
    """Return the label of one encoded column of a formula factor, such as "group[T.b]"."""
    function, _, arguments = factor.name.partition("(")
    is_plain = re.split(r"[,)]", arguments)[:1] == [*factor.variables]  # As in bs(x, df=4).
    if (basis := _BASIS_NAMES.get(function)) and is_plain and factor.name not in labels:
        variable = labels.get(factor.variables[0], factor.variables[0])
        number = factor.components.index(column_name) + 1
        return labels.get(column_name, f"{variable} ({basis} {number})")
    name = factor.variables[0] if factor.levels and factor.name not in labels else factor.name
    if name not in labels and name not in factor.variables:  # A transform, such as np.log(x).
        name = re.sub(r"^I\((\w+) \*\* ([23])\)$", lambda m: m[1] + "²³"[m[2] == "3"], name)
        name = re.sub(r"[^\W²³]+", lambda m: labels.get(m[0], m[0]), name.replace("np.", ""))
    else:
        name = labels.get(name, name)
    level = column_name.removeprefix(factor.name)[1:-1].removeprefix("T.")
    return labels.get(column_name, f"{name}: {level}" if level else name)
