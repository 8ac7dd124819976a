"""Build a study's cells: each scenario with each fit specification, and the terms' true values."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray
from jaxbin.batch.study.datasets import FrameScenario, compute_code_fingerprint
from jaxbin.batch.study.formula_fits import FormulaModel
from jaxbin.batch.study.measures import BuildFit, Measures
from jaxbin.batch.study.performance import parse_truth, require_known_terms
from jaxbin.batch.study.scenarios import Scenario
from jaxbin.core.links import Link
from jaxbin.data.covariance_options import CovarianceOptions
from jaxbin.data.groups import GroupOptions
from jaxbin.data.options import DataOptions, Options, require_known_options
from jaxbin.data.validation import parse_choice
from jaxbin.errors import InputError
from jaxbin.execution.batch_data import SamplingDesign
from jaxbin.execution.user_functions import Estimand
from jaxbin.inference.hypothesis_tests import require_likelihood, require_no_ridge
lazy from jaxbin.data.formula.grouped_design import require_supported_options

_MODEL_OPTIONS = (
    "link",
    "firth",
    "ridge",
    *CovarianceOptions._fields,
    "solver",
    "start",
    "max_iter",
)
_FORMULA_OPTIONS = (
    "formula",
    "natural_response",
    *DataOptions.__annotations__,
    *GroupOptions.__annotations__,
)
_FIT_OPTIONS = (*_FORMULA_OPTIONS, *_MODEL_OPTIONS, "interval", "truth", "measures")


@dataclass(frozen=True)
class Cell:
    """One scenario, fitted with the options of one entry of `fits`."""

    scenario: Scenario | FrameScenario
    label: str  # The key in `fits`.
    options: Options
    terms: tuple[str, ...]  # The coefficients, the link's shapes, the estimands, then the measures.
    truth: FloatArray  # Each term's true value, or NaN if it is unknown.
    uses_profile: bool  # Whether coverage and rejection use likelihood-ratio tests, not Wald tests.
    parameter_count: int
    model: FormulaModel | None  # None if the scenario's arrays are fitted as they are.

    @property
    def sampling_design(self) -> SamplingDesign:
        """The kinds of weights and clusters that the replicates have."""
        source: Any = self.model or self.scenario
        return source.sampling_design

    @property
    def runs_python(self) -> bool:
        """Whether each replicate calls a Python function of the user's."""
        return isinstance(self.scenario, FrameScenario) or bool(self.model and self.model.measures)

    def compute_fingerprint(self, estimand: Estimand | None) -> str:
        """Return a digest of the functions and values that the replicates depend on.

        It covers what `describe_design` omits. Checkpoints store it, so its inputs must not change.
        """
        link = self.options.link
        parts = [
            self.scenario.compute_fingerprint(),
            estimand and estimand.compute_fingerprint(self.parameter_count),
            None if link.is_builtin else link.function.fingerprint,  # type: ignore[attr-defined]
            repr(link.function) if link.name == "stukel" else link.shapes,
            [None if v is None else v.tolist() for v in (self.truth, self.options.start)],
        ]
        if self.model and self.model.measures:
            parts += map(compute_code_fingerprint, self.model.measures.functions.values())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def describe_design(self) -> dict[str, Any]:
        """Return the JSON-serializable settings that the replicates depend on.

        Checkpoints store and compare them, so the keys and the values' formats must not change.
        """
        options, design = self.options, self.scenario.describe_design() | {"fit": self.label}
        if self.model is not None:
            design["formula"] = self.model.formula.text
            design["per-row options"] = repr(sorted(self.model.formula.arguments.items()))
        return design | {
            "terms": list(self.terms),
            "link": options.link.name,
            "firth": options.firth,
            "ridge": options.ridge,
            **options.variance._asdict(),
            "interval": "profile" if self.uses_profile else "wald",
            "max_iter": options.max_iter,
        }


class CellSettings(NamedTuple):
    """What all cells of a study have in common."""

    link: Link  # The true link, which is also the default fitted link.
    estimand: Estimand | None  # A function of the parameters, whose outputs become more terms.
    defaults: dict[str, Any]  # The options of a fit that does not override them, such as `truth`.
    reps: int
    scope: Mapping[str, Any]  # The caller's variables and functions, which a formula may name.
    build_fit: BuildFit


def build_cells(scenarios: list[Any], fits: Any, settings: CellSettings) -> list[Cell]:
    """Return a cell for each scenario and each entry of `fits`, with `fits` varying fastest.

    Args:
        scenarios: The points of the study's grid.
        fits: The caller's mapping from labels to fit options, or None for one ML fit.
    """
    fits = {"ML": {}} if fits is None else fits
    if isinstance(fits, Mapping):
        fits = {k: {"formula": v} if isinstance(v, str) else v for k, v in fits.items()}
    is_mapping = isinstance(fits, Mapping) and all(isinstance(v, Mapping) for v in fits.values())
    if not (is_mapping and fits):
        example = "{'crude': 'y ~ x', 'Firth': {'firth': True}}"
        raise InputError(f"fits={fits!r} must map labels to options, as in fits={example}.")
    for label, arguments in fits.items():
        require_known_options(arguments, _FIT_OPTIONS, f"The fit {label!r}")
    cells, truth_names = list[Cell](), dict[str, None]()
    for scenario in scenarios:
        draw_pilot = cache(lambda scenario=scenario: scenario.draw_pilot(settings.reps))
        if isinstance(scenario, FrameScenario) and not cells:
            scenario.require_pure_generator(draw_pilot())
        for label, arguments in fits.items():
            cell, names = _build_cell(scenario, draw_pilot, str(label), arguments, settings)
            cells.append(cell)
            if "truth" in arguments:
                require_known_terms(names, cell.terms)
            truth_names |= dict.fromkeys(names)
    require_known_terms(truth_names, tuple(dict.fromkeys(t for cell in cells for t in cell.terms)))
    return cells


def select_cell_devices(cells: list[Cell], reps: int) -> list[Cell]:
    """Return `cells` on the CPU if they are too small for a device, which compiles for each.

    Frames are encoded on the host, which takes longer than fitting them there.
    """
    sizes = [0 if c.model else c.scenario.row_count * len(c.terms) for c in cells]  # type: ignore[union-attr]
    devices = cells[0].options.devices.select_for_job(reps * float(np.mean(sizes)))
    return [replace(cell, options=cell.options._replace(devices=devices)) for cell in cells]


def _build_cell(
    scenario: Any, draw_pilot: Any, label: str, arguments: Mapping[str, Any], settings: CellSettings
) -> tuple[Cell, list[str]]:
    """Return the cell that fits `scenario` with `arguments`, and the names in its `truth`."""
    arguments, link, estimand = (
        settings.defaults | dict(arguments),
        settings.link,
        settings.estimand,
    )
    options = Options.from_arguments({"link": link} | arguments)
    options.variance.require_batch_support()
    interval = parse_choice("interval", arguments.get("interval", "wald"), ("wald", "profile"))
    formula_options = {name: arguments[name] for name in _FORMULA_OPTIONS if name in arguments}
    is_frame, model = isinstance(scenario, FrameScenario), None
    if is_frame or formula_options or arguments["measures"]:
        formula_options = scenario.default_arguments | formula_options
        model = FormulaModel.from_pilot(
            formula_options, settings.scope, draw_pilot(), scenario.keys
        )
    if model is not None and model.formula.groups is not None:
        require_supported_options(model.formula.groups, options)
        if model.formula.groups.bias_correction and interval == "profile":
            raise InputError("Corrected estimates have no profile intervals. Omit interval.")
    true_columns = () if is_frame else scenario.build_batch(1).terms
    columns = true_columns if model is None else model.terms
    options = options.replace_start(arguments.get("start"), columns)
    if model is not None and arguments["measures"]:
        factors = scenario.keys | scenario.point.arguments
        measures = Measures.from_argument(arguments["measures"], factors, settings.build_fit)
        host_options = options._replace(devices=options.devices.select_for_job(0))
        model = model.add_measures(measures, draw_pilot(), host_options)

    terms = columns + options.link.shape_names
    truth = dict.fromkeys(terms, np.nan)
    is_true_model = options.link == link and set(columns) == set(true_columns)
    if is_true_model and len(columns) == scenario.coef.size:
        truth |= zip(
            true_columns + link.shape_names, np.r_[scenario.coef, link.shapes], strict=True
        )
    derived = _evaluate_estimand(estimand, np.array(list(truth.values())))
    names = (*terms, *derived, *(model.measure_names if model else ()))
    if duplicates := [name for name in set(names) if names.count(name) > 1]:
        raise InputError(
            f"The estimand or measure {duplicates[0]!r} has the name of a term. Rename it."
        )
    overrides = parse_truth(_evaluate_truth(scenario, arguments["truth"]), names, len(terms))
    params = np.array([overrides.get(term, truth[term]) for term in terms])
    truth |= _evaluate_estimand(estimand, params) | overrides
    values = np.array([truth.get(name, np.nan) for name in names])
    cell = Cell(scenario, label, options, names, values, interval == "profile", len(terms), model)
    if cell.uses_profile:
        require_no_ridge(options)
        require_likelihood(cell.sampling_design, "a profile interval", "Omit interval.")
    return cell, list(overrides)


def _evaluate_truth(scenario: Any, truth: Any) -> Any:
    try:
        return scenario.evaluate_truth(truth) if callable(truth) else truth
    except TypeError as error:
        raise InputError(
            f"truth cannot be called: {error}. It receives any coef, and then the factors of grid "
            "that it names."
        ) from error


def _evaluate_estimand(estimand: Estimand | None, params: FloatArray) -> dict[str, float]:
    """Return each output of `estimand` at `params`, by name."""
    outputs = {} if estimand is None else estimand(params[None], np.zeros((1, *params.shape * 2)))
    return {name: values[0, 0] for name, values in outputs.items()}
