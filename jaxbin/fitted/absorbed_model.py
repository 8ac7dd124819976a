"""A model with absorbed effects as a plain one, whose offset includes the estimated effects."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.data.design import Design, EncodedRows
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import AtSettings
from jaxbin.fitted.group_effects import AbsorbedEffects, find_levels
from jaxbin.fitted.model import Model
from jaxbin.solvers.grouped.within import WithinRegression
from jaxbin.solvers.solution import Solution


@dataclass(frozen=True, eq=False)
class AbsorbedModel(Model):
    """It predicts as `source` does. Its `solution` is regular, with the finite coefficients."""

    source: Model = field(kw_only=True)

    @classmethod
    def from_model(cls, source: Model) -> AbsorbedModel:
        design, solution = source.design, source.require_solution()
        assert solution.groups is not None
        offset = np.nan_to_num(solution.groups.eta, nan=0.0, posinf=np.inf, neginf=-np.inf)
        offset -= design.x @ solution.coef
        encoder: Any = _EffectsEncoder(design, solution)
        design = replace(design, offset=offset, encoder=encoder, grouping=None)
        return cls(
            design, source.link, replace(solution, aliases=None, separation=None), source=source
        )

    @property
    def effects(self) -> AbsorbedEffects:
        return cast("_EffectsEncoder", self.design.encoder).effects

    @property
    def undetermined_mask(self) -> Mask:
        """The columns that cannot vary alone, as they are absorbed, aliased or diverging."""
        solution = self.source.solution
        return ~solution.kept_mask if solution.is_regular else solution.limit_dependent_mask

    def parse_settings(self, at: Any, others: Any = None) -> AtSettings:
        if (settings := super().parse_settings(at, others)).center:
            raise InputError(
                "With absorbed effects there is no typical group to evaluate at. Average over the "
                "rows instead, and set any variables with a dict, as in at={'x': 'mean'}."
            )
        return settings

    def __reduce__(self) -> tuple[Any, ...]:
        return AbsorbedModel.from_model, (self.source,)


def build_within(model: Model, information: str) -> WithinRegression:
    """Return the regression on the absorbed effects of `model`, weighted by this `information`."""
    assert model.solution.groups is not None
    eta, shapes = model.solution.groups.eta, model.solution.shapes
    return WithinRegression(model.design, model.link, eta, information, shapes)


class _EffectsEncoder:
    """The `Encoder` of `design`, which also adds each row's effects to its offset."""

    def __init__(self, design: Design, solution: Solution) -> None:
        self._design, self._solution = design, solution

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._design.encoder, name)

    @cached_property
    def effects(self) -> AbsorbedEffects:
        return AbsorbedEffects.from_solution(self._design, self._solution, self._row_effects)

    def encode(self, data: Any, offset: Any) -> EncodedRows:
        design, separation = self._design, self._solution.separation
        rows = design.encoder.encode(data, offset)
        effects = self.effects.look_up(find_levels(design, data))
        if separation is not None and len(rows.x):
            is_limit = (rows.x.read(slice(None)) @ separation.directions).any(axis=1)
            effects[np.flatnonzero(rows.complete_mask)[is_limit]] = np.nan
        if data is None:
            fitted = design.expand_rows(self._row_effects)
            effects = np.where(np.isnan(fitted), effects, fitted)
        effects = effects[rows.complete_mask]
        return rows._replace(offset=effects if rows.offset is None else rows.offset + effects)

    @cached_property
    def _row_effects(self) -> FloatArray:
        assert self._solution.groups is not None
        return self._solution.groups.eta - self._design.row_data.compute_predictor(
            self._solution.coef
        )
