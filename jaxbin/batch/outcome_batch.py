"""A batch whose members are outcome columns that share one formula's design."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray, Mask, NumericArray
from jaxbin.batch.array_batch import CLUSTER_KEYS, ArrayMembers
from jaxbin.data.arrays import DesignColumns
from jaxbin.data.design import Design, require_finite
from jaxbin.data.frames import Frame
from jaxbin.data.response_encoding import NamedVector, encode_like, is_fractional
from jaxbin.data.validation import format_value, read_vector
from jaxbin.data.variables.term_structure import TermStructure
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory
from jaxbin.execution.threads import split_range
lazy from jaxbin.data.formula.design_builder import build_predictor_design

_READ_ELEMENTS = 2**22


@dataclass(frozen=True, kw_only=True)
class OutcomeMembers(ArrayMembers):
    """One member for each outcome. A row in which the outcome is missing has zero weight."""

    full_design: Design  # The rows whose predictors are complete. Its response is unused.
    names: tuple[str, ...]

    @classmethod
    def from_formula(
        cls, formula: Any, data: Any, outcomes: Any, arguments: Mapping[str, Any], scope: Any
    ) -> OutcomeMembers:
        """Validate the arguments of `fit_outcomes`. `arguments` has the caller's `DataOptions`."""
        names = (
            (outcomes,)
            if isinstance(outcomes, str)
            else tuple(outcomes if np.iterable(outcomes) else ())
        )
        if not names or len(set(names)) < len(names):
            raise InputError("outcomes must list at least one column's name, and each only once.")
        frame = Frame(data)
        frame = frame.collect_columns(frame.column_names)
        indices = frame.get_column_indices(list(names))
        design, options = build_predictor_design(formula, frame, arguments, scope, names)
        require_finite(design.x, design.terms, transformed=True)
        require_memory(4.0 * len(names) * len(design.x), "The outcomes", "Fit fewer at once.")
        event = arguments.get("event")
        y, absent_mask, fractional = _read_outcomes(frame, indices, design, options, event)
        values = {"y": y} | {
            name: vector.values for name, vector in options.items() if name != "offset"
        }
        values |= dict(zip(CLUSTER_KEYS, design.clusters, strict=False))
        values |= {} if design.offset is None else {"offset": design.offset}
        is_binary = not (fractional or options.keys() & {"trials", "failures"})
        label = format_value(1 if event is None else event) if is_binary else None
        columns = DesignColumns(design.x, design.terms, design.constant, None, None)
        absent = absent_mask if absent_mask.any() else None
        fields = columns, None, values, label, np.full(len(names), -1), fractional, absent
        return cls(*fields, full_design=design, names=names)

    @property
    def term_structure(self) -> TermStructure:
        return self.full_design.encoder.term_structure

    def get_keys(self, members: IndexArray) -> pd.DataFrame:
        return pd.DataFrame({"outcome": [self.names[member] for member in members]})

    def build_design(self, member: int) -> Design:
        design, full = super().build_design(member), self.full_design
        encoder: Any = full.encoder
        design = replace(
            full,
            response=replace(design.response, name=(name := self.names[member])),
            formula=f"{name if name.isidentifier() else f'`{name}`'} {full.formula}",
            encoder=replace(encoder, outcome_expressions=()),
        )
        if self.absent_mask is None or self.absent_mask[member].all():
            return design
        absent = full.expand_rows(1.0 * self.absent_mask[member])  # NaN in the dropped rows.
        used_mask = absent == 0
        complete_mask = (
            np.ones(used_mask.size, bool)
            if full.complete_mask is None
            else full.complete_mask.copy()
        )
        complete_mask[absent == 1] = False
        design = design.take_rows(np.flatnonzero(~self.absent_mask[member]))
        return replace(design, used_mask=used_mask, complete_mask=complete_mask)


def _read_outcomes(
    frame: Frame, indices: IndexArray, design: Design, options: dict[str, NamedVector], event: Any
) -> tuple[NumericArray, Mask, bool]:
    """Return the outcomes in the rows of `design`, with 0 where they are missing.

    The results are those values and the mask of the missing ones, each of shape (outcomes, rows),
    and whether the outcomes are fractional.
    """
    rows: Any = slice(None) if design.used_mask is None else design.used_mask
    counts = {name: options[name] for name in options.keys() & {"trials", "failures"}}
    text_columns, parts, masks, kinds = set(frame.find_non_numeric(indices)), [], [], {}
    for chunk in split_range(0, len(indices), _READ_ELEMENTS // len(design.x) + 1):
        names = [frame.column_names[index] for index in indices[chunk]]
        is_numeric = np.array([name not in text_columns for name in names])
        y = np.full((len(names), len(design.x)), -1.0)
        if is_numeric.any():
            y[is_numeric] = frame.read_numeric(indices[chunk][is_numeric])[rows].T
        is_missing = np.isnan(y)
        is_plain = ((y == 0) | (y == 1) | is_missing).all(axis=1) & (event is None and not counts)
        for i in np.flatnonzero(~is_plain):
            column = frame.read_columns([names[i]]).columns[names[i]]
            values = read_vector(column, names[i], len(column))[rows]
            is_missing[i] = pd.isna(values)
            if (present := ~is_missing[i]).any():
                outcome = NamedVector(names[i], values[present])
                kinds[not counts and event is None and is_fractional(outcome.values)] = names[i]
                vectors = {name: vector.take(present) for name, vector in counts.items()}
                y[i, present] = encode_like(True in kinds, outcome, event, vectors).successes
        if is_plain.any():
            kinds[False] = names[is_plain.argmax()]
        y[is_missing] = 0
        parts.append(y if counts or True in kinds else y == 1)
        masks.append(is_missing)
    if len(kinds) > 1:
        raise InputError(
            f"The outcome {kinds[True]!r} is fractional and {kinds[False]!r} is binary, so their "
            "standard errors differ in kind. Fit them in separate calls."
        )
    return np.concatenate(parts), np.concatenate(masks), True in kinds
