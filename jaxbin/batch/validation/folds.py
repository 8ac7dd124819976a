"""Assign a design's rows to the folds of a cross-validation."""

from typing import Any

import numpy as np

from jaxbin.array_types import IndexArray
from jaxbin.data.design import Design
from jaxbin.data.group_labels import factorize_row_labels
from jaxbin.data.options import parse_count
from jaxbin.errors import InputError
from jaxbin.execution.memory import require_memory
from jaxbin.fitted.score_kernels import invert_positive


def assign_folds(design: Design, folds: Any, repeats: int, seed: int) -> tuple[Design, IndexArray]:
    """Return the design to cross-validate, and each row's fold from 0, of shape (repeats, rows).

    `folds` is a count, a column name or a label for each row. Random folds keep clusters whole.
    Without clusters they split a row's frequency weight, so the design then repeats such rows.
    """
    if isinstance(folds, str) or np.ndim(folds):
        if repeats > 1:
            raise InputError("folds are given, so every repeat would be the same. Omit repeats.")
        labels = factorize_row_labels(design, folds, "folds")
        if not labels.any():
            raise InputError("folds has one value, which leaves no rows to fit. Use at least two.")
        return design, labels[None]
    fold_count = parse_count("folds", folds, 2)
    if len(design.clusters) > 1:
        raise InputError(
            "Folds cannot keep two-way clusters whole. Pass folds as labels, or choose one "
            "dimension with fit.with_vcov(cluster=...)."
        )
    design = design if design.clusters else design.expand_frequencies()
    require_memory(48.0 * repeats * len(design.x), f"{repeats:,} repeats", "Reduce repeats.")
    units = design.clusters[0] if design.clusters else np.arange(len(design.x))
    trials = np.bincount(units, design.response.compute_trials())
    rates = np.bincount(units, design.response.successes) * invert_positive(trials)
    if fold_count > (present := np.flatnonzero(trials)).size:
        noun = "clusters" if design.clusters else "rows"
        raise InputError(
            f"folds={fold_count:,} is more than the {present.size:,} {noun}. Use fewer."
        )
    ranks = np.unique(rates[present], return_inverse=True)[1]
    ranks = ranks.astype(np.min_scalar_type(ranks.max()))  # For NumPy's radix sort.
    labels = np.zeros((repeats, trials.size), np.intp)
    for repeat, unit_labels in enumerate(labels):
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(repeat,)))
        unit_labels[present] = _stratify_units(rng, ranks, fold_count)
    return design, labels[:, units]


def _stratify_units(rng: np.random.Generator, ranks: IndexArray, fold_count: int) -> IndexArray:
    """Sort the units by the `ranks` of their event rates, and give each run of them every fold."""
    shuffled = rng.permutation(ranks.size)
    keys = ranks.astype(np.min_scalar_type(ranks.max()))  # NumPy sorts narrow integers by radix.
    order, labels = shuffled[np.argsort(keys[shuffled], stable=True)], np.empty_like(shuffled)
    cycles = np.tile(np.arange(fold_count), (-(-ranks.size // fold_count), 1))
    # With many distinct rates the order is fixed, so each run needs its own permutation.
    labels[order] = (rng.permuted(cycles, axis=1) if ranks.max() > 1 else cycles).flat[: ranks.size]
    return labels
