"""Validate the options that select a fit's covariance estimator, and resolve their defaults."""

import math
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import SamplingDesign

Information = Literal["observed", "expected", "opg"]
Vcov = Literal["model", "robust", "HC0", "HC1", "HC2", "HC3", "CR2", "CR3"]
Dispersion = float | Literal["pearson"]


class CovarianceOptions(NamedTuple):
    """The covariance options. None selects the default, which depends on the data.

    Checkpoints store the field names, so they must not change.
    """

    information: Information | None = None
    vcov: Vcov | None = None
    dispersion: Dispersion = 1.0
    df: float | None = None  # The degrees of freedom of t tests, and of F tests' denominator.

    @classmethod
    def from_arguments(
        cls, information: Any = None, vcov: Any = None, dispersion: Any = 1, df: Any = None
    ) -> CovarianceOptions:
        """Validate the caller's arguments, and normalize their types and spelling."""
        if df is not None and not _is_positive_number(df):
            raise InputError(f"df={df!r} must be a positive number, or math.inf for z tests.")
        df = None if df is None else float(df)
        if information is not None:
            information = parse_choice("information", information, get_args(Information))
        if isinstance(vcov, str) and vcov.strip().lower().startswith("cluster"):
            raise InputError(f"vcov={vcov!r} is not known. Name the clusters with cluster=.")
        if vcov is not None:
            vcov = parse_choice("vcov", vcov, get_args(Vcov))
        if isinstance(dispersion, str):
            return cls(information, vcov, parse_choice("dispersion", dispersion, ("pearson",)), df)
        if not (_is_positive_number(dispersion) and math.isfinite(dispersion)):
            raise InputError(f"dispersion={dispersion!r} must be 'pearson' or a positive number.")
        return cls(information, vcov, float(dispersion), df)

    def resolve_defaults(self, sampling_design: SamplingDesign, firth: bool) -> CovarianceOptions:
        """Return these options with the defaults for `information` and `vcov` filled in.

        Args:
            sampling_design: The data's weights and clusters, which decide the default `vcov`.
            firth: Whether the fit uses Firth's penalty.
        """
        if sampling_design.clusters and self.vcov in ("model", "HC2", "HC3"):
            raise InputError(
                f"vcov={self.vcov!r} treats the rows as independent, so it cannot go with cluster "
                "or a survey design. Leave out one of them, or use vcov='HC1'."
            )
        if self.corrects_for_few_clusters and len(sampling_design.clusters) != 1:
            raise InputError(
                f"vcov={self.vcov!r} needs one cluster dimension. Pass it as cluster=."
            )
        if self.vcov == "CR2" and self.information not in (None, "expected"):
            raise InputError("vcov='CR2' uses the expected information. Omit information.")
        is_quasi = sampling_design.fractional and self.dispersion == 1
        has_sampling_weights = sampling_design.sampling_weights is not None
        is_robust = is_quasi or sampling_design.clusters or has_sampling_weights
        vcov = self.vcov or ("robust" if is_robust else "model")
        is_expected = firth or "HC" in vcov or vcov == "CR2"
        information = self.information or ("expected" if is_expected else "observed")
        return CovarianceOptions(information, vcov, self.dispersion, self.df)

    @property
    def corrects_for_few_clusters(self) -> bool:
        return self.vcov in ("CR2", "CR3")

    def require_batch_support(self) -> None:
        """Raise `InputError` if these options are only for a single fit."""
        if self.corrects_for_few_clusters:
            raise InputError(
                f"vcov={self.vcov!r} is computed for one fit at a time. Call with_vcov on a member "
                "of the batch or, in a study, on the fit that measures= receives."
            )

    @property
    def is_sandwich(self) -> bool:
        """Whether the covariance is a sandwich estimator. The defaults must be resolved."""
        return self.vcov != "model"

    def resolve_df(self, cluster_counts: Any = ()) -> Any:
        """Return `df`, or by default the smallest cluster count minus 1, but at least 1.

        `cluster_counts` has shape (..., cluster_dimensions), and the default has shape (...).
        Without clusters the default is infinite, which gives z tests.
        """
        if self.df is not None or not np.shape(cluster_counts)[-1]:
            return self.df or math.inf
        return np.maximum(np.min(cluster_counts, axis=-1) - 1.0, 1.0)

    def is_inverse_information(self, firth: bool) -> bool:
        """Return whether the covariance equals the inverse information that the solver returns."""
        solver_information = "expected" if firth else "observed"
        return (self.information, self.vcov, self.dispersion) == (solver_information, "model", 1)


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
