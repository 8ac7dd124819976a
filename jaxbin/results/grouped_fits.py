"""The result of `jb.fit_by` for a model with groups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.batch.likelihood_tests import build_rows_error
from jaxbin.data.frames import Frame
from jaxbin.errors import InputError
from jaxbin.inference.nested_models import compare_nested_models, require_same_rows
from jaxbin.postestimation.effects.requests import MarginRequest
from jaxbin.postestimation.predictions import SERIES_NAMES, require_scale
from jaxbin.results.fits import Fits


@dataclass(frozen=True, eq=False, repr=False)
class GroupedFits(Fits):
    """`Fits` whose members are `GroupedFit`s. What depends on their rows is computed by member."""

    @property
    def nobs(self) -> NumericArray:
        return np.array([fit.nobs for fit in self._members])

    def predict(
        self, newdata: Any = None, scale: Any = "response", *, offset: Any = None
    ) -> FloatArray | pd.Series:
        require_scale(scale)
        source: Any = self._solved.source
        if newdata is not None:
            frame = Frame(newdata)
            frame = frame.collect_columns(frame.column_names) if frame.is_lazy else frame
            newdata = frame.take_rows(slice(None))
        row_members = source.member_by_row if newdata is None else source.find_members(newdata)
        labels = source.full_design.encoder.encode(newdata, offset).labels
        if row_members is None:
            values = np.full((len(self), len(labels)), np.nan)
            for position, fit in self._fitted_members.items():
                values[position] = fit.predict(newdata, scale, offset=offset)
            return values
        values = np.full(row_members.size, np.nan)
        rows_by_member = pd.Series(row_members).groupby(row_members).indices
        for position, fit in self._fitted_members.items():
            if (rows := rows_by_member.get(self._member_indices[position])) is not None:
                values[rows] = fit.predict(
                    None if newdata is None else frame.take_rows(rows),
                    scale,
                    offset=np.asarray(offset)[rows] if np.ndim(offset) else offset,
                )
        return pd.Series(values, labels, name=SERIES_NAMES[scale])

    def goodness(self) -> NoReturn:
        self._raise_undefined()

    @cached_property
    def _fitted_members(self) -> dict[int, Any]:
        """The members that have a fit, by position."""
        return {i: fit for i, fit in enumerate(self._members) if not fit._model.solution.failure}

    @cached_property
    def _members(self) -> list[Any]:
        return list(self)

    @cached_property
    def _parameter_counts(self) -> FloatArray:
        return np.array(
            [np.nan if f._model.solution.failure else f._parameter_count for f in self._members]
        )

    def _build_margin_table(
        self, request: MarginRequest, hypothesis: Any, unconditional: bool, level: float
    ) -> pd.DataFrame:
        tables = {
            position: fit._build_margin_table(request, None, level, hypothesis, unconditional)
            for position, fit in self._fitted_members.items()
        }
        if not tables:
            raise InputError("No member has a fit. See .errors for the reasons.")
        example = next(iter(tables.values()))
        names = list(example.columns[example.columns.get_loc("estimate") :])
        blank = example.assign(**dict.fromkeys(names, np.nan))
        stacked = pd.concat([tables.get(position, blank) for position in range(len(self))])
        labels = example.drop(
            columns=[*names, "from_probability", "to_probability"], errors="ignore"
        )
        return self._build_table(dict(labels), {name: stacked[name].to_numpy() for name in names})

    def _find_profile_limits(self, level: float, term_mask: Mask) -> FloatArray:
        limits = np.full((len(self), 2, len(self.terms)), np.nan)
        for position, fit in self._fitted_members.items():
            limits[position] = fit._find_profile_limits(level, term_mask)
        return limits

    def _compute_lr_statistics(self, smaller: Any) -> list[NumericArray]:
        sources: list[Any] = [fits._solved.source for fits in (smaller, self)]
        require_same_rows(*(source.full_design for source in sources))
        if not np.array_equal(*(source.member_by_row for source in sources)):
            raise build_rows_error()
        statistics, df, error = np.full(len(self), np.nan), np.zeros(len(self), int), None
        for position in self._fitted_members.keys() & smaller._fitted_members.keys():
            testers = (fits._members[position]._tester for fits in (smaller, self))
            try:
                test = compare_nested_models(*testers)
            except InputError as failure:  # In one member, the added terms may be aliased.
                error = failure
            else:
                statistics[position], df[position] = test.statistic, test.df
        if error is not None and not df.any():
            raise error
        return [statistics, df]

    def _compute_by_member(self, function: Callable[..., Any], *args: Any) -> NoReturn:
        self._raise_undefined()

    def _raise_undefined(self) -> NoReturn:
        raise InputError(
            "A model with groups has no null log-likelihood, deviance or pseudo-R². Use aic, or "
            "jb.lr_test."
        )
