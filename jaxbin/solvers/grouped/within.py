"""Regressions on the absorbed effects, weighted by the information at a solution."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import LINEAR, Link
from jaxbin.data.design import Design
from jaxbin.execution.group_chunks import Backend, map_elements
from jaxbin.execution.link_evaluation import compute_densities, compute_link_gradients
from jaxbin.families import get_family
from jaxbin.solvers.grouped.intercepts import TINY, RowDerivatives, bind_row_derivatives
from jaxbin.solvers.grouped.panel import Panel


@dataclass(frozen=True)
class WithinRegression:
    """Per-row arrays cover all rows of `design`, and are zero where `eta` is not finite."""

    design: Design
    link: Link
    eta: FloatArray
    information: str  # "observed" or "expected".
    shapes: Any = ()  # The values of the link's shapes.

    @cached_property
    def row_mask(self) -> Mask:
        """The rows that determine the finite estimates."""
        return np.isfinite(self.eta)

    @cached_property
    def derivatives(self) -> RowDerivatives:
        response = self.design.response
        statistics = response.weighted_outcomes if self.link == LINEAR else response.counts
        function = bind_row_derivatives(get_family(self.link), self.information)
        rows = map_elements(function, self._finite_eta, statistics, *self.shapes)
        return RowDerivatives(*map(self._zero_omitted_rows, rows))

    @cached_property
    def residuals(self) -> FloatArray:
        """Each row's change in `eta` for a unit of each parameter, once the effects are refitted.

        For a coefficient, that is its column less the fitted values. Shape (rows, parameters).
        """
        x = self.design.x.read(slice(None)) * self.row_mask[:, None]
        if self.row_mask.any():
            x -= self.project_columns(x, self.panel.drop_secondary())
            x = x - self.project_columns(x) if self.panel.level_count else x
        if cross_weights := [row[0] for row in self.derivatives.shape_weights]:
            return np.hstack([x, -self.project_products(np.column_stack(cross_weights))])
        return x

    def compute_scores(self) -> FloatArray:
        """Return each row's score without the part in the effects, of shape (rows, parameters)."""
        scores = self.derivatives.gradient[:, None] * self.residuals
        for j, values in enumerate(self.derivatives.shape_gradients, self.design.x.column_count):
            scores[:, j] += values
        return scores

    def project_products(self, products: FloatArray) -> FloatArray:
        """Return `project_columns` of the columns whose `products` with the weights are given."""
        weights = self.derivatives.weight[:, None]
        is_present = abs(weights) > TINY
        return self.project_columns(np.where(is_present, products, 0) / (weights + ~is_present))

    @cached_property
    def panel(self) -> Panel:
        assert self.design.grouping is not None
        return Panel.from_grouping(self.design.grouping, self.row_mask, Backend())

    def project_columns(self, columns: FloatArray, panel: Panel | None = None) -> FloatArray:
        """Return the fitted values of `columns`, of shape (rows, columns)."""
        if not self.row_mask.any():
            return np.zeros(columns.shape)
        panel = panel or self.panel
        with panel.backend.enter_scope():
            fitted = panel.project_columns(
                panel.split_rows(self.derivatives.weight), panel.split_rows(columns)
            )
        return panel.merge_rows(fitted, np.zeros(columns.shape))

    def compute_effect_variances(self) -> FloatArray:
        """Return the leading term of the variance of each row's sum of effects."""
        assert self.design.grouping is not None
        weights = self.derivatives.weight
        terms = (1 / (np.bincount(c, weights) + TINY)[c] for c in self.design.grouping.codes)
        return np.sum(list(terms), axis=0) * self.row_mask

    def compute_score_biases(self) -> FloatArray:
        """Return each row's part of the bias that estimating the effects gives the score.

        This is the term of Fernández-Val and Weidner (2016), for the expected information.
        """
        success, failure = compute_link_gradients(self.link, self._finite_eta, ())[:, 0]
        curvature = compute_densities(self.link, self._finite_eta, ())[1]
        skews = self.design.response.compute_trials() * (success - failure) * curvature
        return -skews * self.compute_effect_variances() / 2

    def _zero_omitted_rows(self, values: Any) -> Any:
        if isinstance(values, tuple):
            return tuple(map(self._zero_omitted_rows, values))
        return np.where(self.row_mask, values, 0.0)

    @cached_property
    def _finite_eta(self) -> FloatArray:
        return np.where(self.row_mask, self.eta, 0.5 if self.link.name == "identity" else -1.0)
