"""The result of a conditional logit."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxbin.fitted.model import Model
from jaxbin.postestimation.predictions import SERIES_NAMES, compute_predictions, require_scale
from jaxbin.results.grouped_fit import GroupedFit
lazy from jaxbin.data.formula.grouped_design import combine_labels
lazy from jaxbin.data.frames import Frame


@dataclass(frozen=True, eq=False, repr=False)
class ConditionalFit(GroupedFit):
    """A conditional logit, from `jb.fit_conditional`. Its coefficients are log odds ratios.

    It estimates no intercepts, so it has no effects on the probability. It has the other members of
    [`GroupedFit`][jaxbin.GroupedFit].
    """

    def predict(
        self,
        newdata: Any = None,
        scale: Literal["response", "link"] = "response",
        *,
        offset: Any = None,
    ) -> pd.Series:
        """Predict each row's probability of being the event, if its group has exactly one.

        Args:
            newdata: The rows to predict, with their groups. The default is the model's input rows.
            scale: `"response"` for those probabilities, which sum to 1 in each group, or `"link"`
                for the linear predictor without any intercept.
            offset: The offset of `newdata`, as in `Fit.predict`.

        Returns:
            One value per row. An aliased term counts as zero. A separated fit gives NaN.
        """
        require_scale(scale)
        design, solution = self._model.design, self._model.require_solution()
        model = Model(design, self.link, replace(solution, aliases=None, separation=None))
        eta = compute_predictions(model, newdata, offset, "link")
        eta *= 1.0 if solution.separation is None else np.nan
        if scale == "link":
            return eta
        read_labels = design.encoder.get_column if newdata is None else Frame(newdata).read_labels
        codes = combine_labels(list(map(read_labels, self._grouping.spec.columns))).factorize()[0]
        odds = np.exp(eta - eta.groupby(codes).transform("max")).where(codes >= 0)
        copies = design.expand_rows(design.response.compute_trials()) if newdata is None else 1.0
        totals = (odds * copies).groupby(codes).transform("sum")
        return (odds / totals.where(totals > 0)).rename(SERIES_NAMES[scale])

    @property
    def _response_model(self) -> Model:
        self._raise_undefined(
            "intercepts, and so no probabilities outside a group",
            "Use tidy(exponentiate=True), or absorb the groups as in 'y ~ x | id'.",
        )

    @property
    def _display_name(self) -> str:
        return "Conditional logit"

    def _collect_group_rows(self) -> dict[tuple[str, str], str]:
        return {("Conditional on {}", self._grouping.spec.names[0]): "Yes"}
