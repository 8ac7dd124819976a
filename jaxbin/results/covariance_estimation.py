"""The covariance of a single fit, including the kinds that refit it as a batch."""

from typing import Any

from jaxbin.array_types import FloatArray
from jaxbin.data.options import Options
from jaxbin.execution.placement import Devices
from jaxbin.fitted.model import Model
from jaxbin.inference.covariance import Covariance, compute_covariance
from jaxbin.inference.replicate_covariance import FactorSource, apply_replicates
lazy from jaxbin.batch.reweighted_fits import fit_reweighted


def build_batch_options(
    options: Options, job: str, model: Model, fit_count: int, devices: Any
) -> Options:
    """Return the options for `fit_count` refits of `model`, on `devices` or on the fit's."""
    fit_devices = options.devices
    default_devices = None if fit_devices.is_automatic else fit_devices.local_devices or None
    resolved = Devices.from_option(default_devices if devices is None else devices)
    resolved.require_local(job)
    resolved = resolved.select_for_job(fit_count * len(model.design.x) * len(model.terms))
    return options._replace(firth=model.solution.firth, solver="auto", devices=resolved)


def estimate_covariance(model: Model, options: Options) -> Covariance:
    """Return the covariance of `model`, from a batch of refits if its design or `vcov` needs it."""
    if options.variance.corrects_for_few_clusters:
        model = model.materialize_rows()

    def refit_replicates(count: int, get_factors: FactorSource) -> FloatArray:
        batch_options = build_batch_options(options, "Refitting", model, count, None)
        return fit_reweighted(model, batch_options, count, get_factors)

    return apply_replicates(model, compute_covariance(model, options), refit_replicates)
