"""The result of the bootstrap of a model with groups."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.batch.bootstrap.group_resampling import GroupResampler
from jaxbin.batch.bootstrap.intervals import compute_scaled_skewness
from jaxbin.errors import InputError
from jaxbin.fitted.evaluation_data import EvaluationData
from jaxbin.inference.grouped_inference import compute_cluster_influences
from jaxbin.postestimation.effects.requests import MarginRequest
from jaxbin.results.bootstrap import Bootstrap
from jaxbin.results.regression import Regression


@dataclass(frozen=True, eq=False, repr=False)
class GroupedBootstrap(Bootstrap):
    """The bootstrap of `_fit`. It retains only the coefficients, so its margins need refits."""

    _fit: Regression

    def weights(self, replicate: Any = None) -> NoReturn:
        raise InputError(
            "A group that is drawn twice becomes two groups, so no weights reproduce a replicate "
            "of a model with groups. Use coef or apply."
        )

    def validate(self, level: float = 0.95, *, progress: bool | None = None) -> NoReturn:
        raise InputError(
            "A replicate omits some groups, so a model with groups has no optimism. Use the fit's "
            "validate, with new data."
        )

    @property
    def _response_model(self) -> Any:
        return self._fit._response_model

    def _compute_replicate_margins(
        self,
        request: MarginRequest,
        data: EvaluationData,
        estimates: FloatArray,
        unconditional: bool,
    ) -> FloatArray:
        assert self._scheme.clusters is not None
        resampler = GroupResampler(
            self._model, self._options, self._scheme.clusters, len(self), self.seed
        )
        values = resampler.compute_margins(request, data, estimates.size, unconditional)
        return np.where(np.isnan(estimates), np.nan, values)

    def _compute_acceleration(self) -> FloatArray:
        assert self._scheme.clusters is not None
        influences = compute_cluster_influences(self._model, self._scheme.clusters)
        values = self._gradients @ influences.T[: self._gradients.shape[1]]
        return np.array([compute_scaled_skewness(row - row.mean(), 1.0) for row in values])
