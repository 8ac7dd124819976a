"""Expose the plot functions as methods of a result's `plot` attribute."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, NoReturn

from jaxbin.errors import InputError
from jaxbin.plot import batch_results, curves, diagnostics, estimates, link_functions


@dataclass(frozen=True, repr=False)
class _Plots:
    """The base class of the accessors, which pass `_result` to each plot function."""

    _result: Any

    def __repr__(self) -> str:
        names = (f"{name}()" for name in vars(type(self)) if not name.startswith("_"))
        return f"<Plots: {', '.join(names)}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f".plot is not callable. Call one of its methods: {self!r}.")


type _PlotFunction[T, **P, R] = Callable[Concatenate[T, P], R]


def _wrap_plot[**P, R](plot: _PlotFunction[Any, P, R]) -> _PlotFunction[_Plots, P, R]:
    """Wrap `plot` as an accessor method that passes `_result` as the first argument."""

    @wraps(plot)
    def call_plot(self: _Plots, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return plot(self._result, *args, **kwargs)

    return call_plot


class ModelPlots(_Plots):
    """The plots of one model, available as `fit.plot`."""

    probability = _wrap_plot(curves.probability)
    effects = _wrap_plot(estimates.effects)
    coefficients = _wrap_plot(estimates.coefficients)
    roc = _wrap_plot(diagnostics.roc)
    calibration = _wrap_plot(diagnostics.calibration)
    residuals = _wrap_plot(diagnostics.residuals)
    latent = _wrap_plot(link_functions.latent)


class BootstrapPlots(_Plots):
    """The plots of a bootstrap, available as `boot.plot`."""

    distribution = _wrap_plot(batch_results.distribution)


class StudyPlots(_Plots):
    """The plots of a Monte Carlo study, available as `study.plot`."""

    mean = _wrap_plot(batch_results.mean)
    bias = _wrap_plot(batch_results.bias)
    rmse = _wrap_plot(batch_results.rmse)
    coverage = _wrap_plot(batch_results.coverage)
    power = _wrap_plot(batch_results.power)
