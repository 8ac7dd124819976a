"""Public functions that simulate data from a known model."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from os import PathLike
from types import SimpleNamespace
from typing import Any

import pandas as pd

from jaxbin.api.single import get_caller_scope
from jaxbin.batch.study import task as studies
from jaxbin.batch.study.cells import Cell, CellSettings, build_cells, select_cell_devices
from jaxbin.batch.study.checkpoint import Checkpoint
from jaxbin.batch.study.datasets import FrameScenario
from jaxbin.batch.study.grid import parse_grid
from jaxbin.batch.study.sample_size import SizeRange, search_sample_size
from jaxbin.batch.study.scenarios import build_scenarios, compile_samplers
from jaxbin.core.links import Link
from jaxbin.core.sampling import Method
from jaxbin.data.formula.source_text import normalize_term_name
from jaxbin.data.options import parse_count, parse_link, parse_reps, require_known_options
from jaxbin.data.validation import format_values
from jaxbin.data.variables.term_structure import build_unknown_name_error
from jaxbin.errors import InputError
from jaxbin.execution.distributed import all_gather, compute_consistently
from jaxbin.execution.placement import Devices
from jaxbin.execution.random_draws import resolve_seed
from jaxbin.execution.user_functions import Estimand
from jaxbin.inference.wald import compute_critical_value
from jaxbin.report.labels import drop_intercept
from jaxbin.results.fit_builder import build_fit
from jaxbin.results.study import Study
lazy from jaxbin.results.sample_size import SampleSize

_CONFIRMATION_SEED_OFFSET = 2**63  # Far from the seeds that a user would try next.


def simulate(
    coef: Any,
    n: int | None = None,
    *,
    link: str | Link = "logit",
    covariates: Any = None,
    method: Method = "probability",
    seed: int | None = None,
) -> pd.DataFrame:
    """Simulate one data set, which equals replicate 0 of `jb.study` with the same arguments.

    Args:
        coef: The true coefficients, intercept first. A mapping also names the covariates.
        n: The sample size.
        link: The true link function.
        covariates: A fixed matrix or frame, or a JAX function `(key, n) -> X`. The default is
            independent standard normal covariates.
        method: How outcomes are drawn. With `"probability"`, y is 1 where a uniform draw is below
            the probability; with `"latent"`, where the column `latent` is above 0; and with
            `"utility"`, where the column `utility_1` exceeds `utility_0`.
        seed: The random seed.

    Returns:
        The covariates, the outcome `y`, any columns that `method` adds, and the `probability`.

    Examples:
        >>> import jaxbin as jb
        >>> data = jb.simulate([-1, 2], 100, link="probit", method="latent", seed=1)
        >>> list(data.columns), bool((data.y == (data.latent > 0)).all())
        (['x0', 'y', 'latent', 'probability'], True)
    """
    grid = list(
        build_scenarios(coef, n, parse_link(link), covariates, None, method, resolve_seed(seed))
    )
    if len(grid) > 1:
        raise InputError("jb.simulate takes one n and one coef vector. For a grid, use jb.study.")
    return grid[0].draw_frame(0, details=True)


def study(
    coef: Any = None,
    n: Any = None,
    reps: int = 1000,
    *,
    link: str | Link = "logit",
    covariates: Any = None,
    generate: Callable[..., Any] | None = None,
    generate_data: Callable[..., Any] | None = None,
    grid: Any = None,
    method: Method = "probability",
    formula: str | None = None,
    fits: Mapping[str, Mapping[str, Any] | str] | None = None,
    estimand: Callable[[Any], Any] | None = None,
    measures: Mapping[str, Callable[..., Any]] | None = None,
    truth: Any = None,
    seed: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    devices: Any = None,
    progress: bool | None = None,
) -> Study:
    """Run a Monte Carlo study: simulate data sets from a known model, and fit each one.

    Args:
        coef: The true coefficients, intercept first, or a list of such vectors for a grid. It
            is not needed with `generate_data`.
        n: The sample size, or a list of sample sizes for a grid.
        reps: The number of replicates at each grid point.
        link: The true link function, which is also the fitted link unless `fits` overrides it.
        covariates: A fixed matrix or frame, or a JAX function `(key, n) -> X`. The default is
            independent standard normal covariates, redrawn for each replicate.
        generate: A JAX function `(key, n, coef) -> (X, y)` that generates all of the data. It may
            return a dict of per-row options, such as `trials`, as a third value.
        generate_data: A plain Python function `(rng, **grid_point)` that draws one replicate from
            a `numpy.random.Generator`. It returns a frame or a dict of columns.
        grid: A mapping from each design factor to its values, which are crossed, or a frame with a
            row for each grid point. The generator receives the factors as keyword arguments.
        method: How outcomes are drawn: `"probability"`, `"latent"` or `"utility"`, as in
            `jb.simulate`.
        formula: The formula of each fit that has none. By default, `y` on the other columns.
        fits: A mapping from label to a formula, or to fit options: `formula`, the options of
            [`jb.fit`][jaxbin.fit] with per-row options by column name, `truth`, `measures`, and
            `interval="profile"` to compute coverage and rejection from the likelihood ratio.
        estimand: A JAX function of the coefficient vector that returns a scalar, a vector or a
            dict of scalars. These are reported as extra terms, with delta-method standard errors.
        measures: A mapping from label to a plain Python function `(fit, data)` of one replicate.
            It returns a number, a pair `(estimate, std_error)`, a test, a dict of those, or a table
            such as that of `fit.effects`. These are reported as extra terms.
        truth: The true values of the terms: a vector, a mapping from term to value, or a function
            that returns either, from any `coef` and the factors that it names. Required for bias,
            RMSE and coverage unless the fitted model is that of `coef`.
        seed: The random seed. Replicate r depends only on `seed` and r.
        checkpoint: A directory that stores completed replicates. The same call resumes from it,
            using the stored seed if `seed` is None. A different study raises `InputError`.
        devices: The JAX devices to distribute the replicates over, as in `jb.fit`.
        progress: Whether to show a progress bar. By default, it appears after one second.

    Returns:
        The estimates of every replicate, and their performance measures.

    Raises:
        StudyError: `generate_data` or a measure raised, or a replicate's data are invalid.

    Examples:
        >>> import jaxbin as jb
        >>> result = jb.study([0, 0.5], n=[50, 200], reps=500, seed=1)
        >>> result.summary().query("term == 'x0'").rejection.round(1).tolist()
        [0.3, 0.9]
    """
    return _run_study(**locals(), scope=get_caller_scope())


def find_sample_size(
    coef: Any = None,
    term: str | None = None,
    power: float = 0.8,
    *,
    level: float = 0.95,
    reps: int = 2000,
    min_n: int = 10,
    max_n: int = 100_000,
    step: int = 1,
    seed: int | None = None,
    **study_options: Any,
) -> SampleSize:
    """Find the smallest sample size at which the test of a term has a given power, by simulation.

    Args:
        coef: The true coefficients, intercept first. It is not needed with `generate_data`.
        term: The term, estimand or measure that is tested against zero. Optional if the model has
            only one slope.
        power: The target power.
        level: The test is two-sided, with the significance level `1 - level`.
        reps: The number of replicates at each sample size.
        min_n: The smallest sample size to consider.
        max_n: The largest sample size to consider.
        step: Only multiples of it are considered, such as 2 for two equal arms.
        seed: The random seed.
        **study_options: The options of [`jb.study`][jaxbin.study] other than `n` and `checkpoint`,
            for one fit and one grid point. `generate_data` receives the sample size as `n`.

    Returns:
        The sample size, with its Monte Carlo interval and the power curve.

    Raises:
        InputError: No sample size up to `max_n` reaches the power.

    Examples:
        >>> import jaxbin as jb
        >>> jb.find_sample_size([0, 0.5], step=10, seed=1).n
        140
    """
    defaults = {name: p.default for name, p in inspect.signature(study).parameters.items()}
    require_known_options(study_options, defaults.keys() - {"n", "checkpoint"})
    compute_critical_value(level)  # Validates `level`.
    if not (isinstance(power, Real) and 1 - level < power < 1):
        raise InputError(
            f"power={power!r} must lie between 1 - level, which is {1 - level:.3g}, and 1. For a "
            "power of 80% at a significance level of 5%, pass power=0.8 and level=0.95."
        )
    sizes = SizeRange(
        parse_count("min_n", min_n), parse_count("max_n", max_n), parse_count("step", step)
    )
    if sizes.maximum // sizes.step * sizes.step < sizes.minimum:
        raise InputError(f"No multiple of step={step} lies from min_n={min_n} to max_n={max_n}.")
    reps, seed = parse_count("reps", reps, 20), resolve_seed(seed)
    arguments = defaults | study_options | {"coef": coef, "scope": get_caller_scope()}

    def simulate_power(n: list[int], replicate_count: int, seed: int = seed) -> list[float]:
        nonlocal term
        table = _run_study(**arguments | {"n": n, "reps": replicate_count, "seed": seed}).summary(
            level
        )
        term = _select_tested_term(term, list(dict.fromkeys(table.term)))
        if len(rates := table.rejection[table.term == term]) != len(n):
            raise InputError("A sample size is for one design. Pass one coef, fit and grid point.")
        if rates.hasnans:
            raise InputError(f"{term!r} has no test, because of ridge or a missing standard error.")
        return rates.tolist()

    search = search_sample_size(simulate_power, power, 1 - level, sizes, reps)
    size = int(sizes.round_up(search.root_size**2))
    (confirmed,) = simulate_power([size], reps, (seed + _CONFIRMATION_SEED_OFFSET) % 2**64)
    return SampleSize(size, str(term), power, confirmed, reps, seed, level, search, sizes)


def _select_tested_term(term: Any, terms: list[str]) -> str:
    if term is None and len(slopes := drop_intercept(tuple(terms))) == 1:
        return slopes[0]
    if term is None:
        raise InputError(f"term is missing. Name one of {format_values(terms)}.")
    if (term := normalize_term_name(term, terms)) not in terms:
        raise build_unknown_name_error("term", term, terms)
    return str(term)


def _run_study(*, scope: Mapping[str, Any], **arguments: Any) -> Study:
    """Run `study` with all of its `arguments`. Formulas may name the variables in `scope`."""
    options = SimpleNamespace(**arguments)
    processes = Devices.from_option(options.devices).process_count

    def choose_seed() -> int:
        return resolve_seed(options.checkpoint and Checkpoint(options.checkpoint).read_seed())

    # By default, every process uses the seed of process 0.
    seed = all_gather(choose_seed, processes)[0] if options.seed is None else options.seed
    estimand = None if options.estimand is None else Estimand(options.estimand)

    def plan_study() -> tuple[list[Cell], int, Checkpoint | None]:
        link, reps = parse_link(options.link), parse_reps(options.reps)
        scenarios = _build_study_scenarios(options, link, resolve_seed(seed))
        defaults = {name: arguments[name] for name in ("truth", "measures", "devices")}
        defaults |= {} if options.formula is None else {"formula": options.formula}
        settings = CellSettings(link, estimand, defaults, reps, scope, build_fit)
        cells = select_cell_devices(build_cells(scenarios, options.fits, settings), reps)
        return cells, reps, None if options.checkpoint is None else Checkpoint(options.checkpoint)

    def get_comparison_key(plan: tuple[list[Cell], int, Checkpoint | None]) -> Any:
        return plan[1], *map(Cell.describe_design, plan[0])

    plan = compute_consistently(plan_study, get_comparison_key, processes, "their studies")
    cells, reps, checkpoint = plan
    build_result = partial(Study, seed=resolve_seed(seed))
    return studies.run_study(cells, reps, estimand, build_result, options.progress, checkpoint)


def _build_study_scenarios(options: SimpleNamespace, link: Link, seed: int) -> list[Any]:
    """Return the grid points of a study that has the arguments `given`."""
    if options.generate_data is None:
        if options.coef is None:
            raise InputError("The study has no model to draw from. Pass coef or generate_data.")
        model = link, options.covariates, options.generate, options.method
        scenarios = build_scenarios(options.coef, options.n, *model, seed, options.grid)
        compile_samplers(scenarios, options.progress)
        return scenarios
    has_model = any(v is not None for v in (options.coef, options.covariates, options.generate))
    if has_model or options.method != "probability" or not callable(options.generate_data):
        raise InputError(
            "generate_data must be a function generate_data(rng, **grid_point) -> frame. It draws "
            "all of the data, so omit coef, covariates, generate and method; pass the true values "
            "as truth."
        )
    return [
        FrameScenario(options.generate_data, p, seed) for p in parse_grid(options.grid, options.n)
    ]
