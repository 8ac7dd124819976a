"""Estimate a lower bound on the time of the headline cases from this machine's peak rates.

Evaluating a row needs one exponential, and its Hessian term p(p + 1)/2 multiply-adds. A fit to a
million rows needs four passes over X and one Hessian; a small fit, four evaluations with Hessians.
Memory reads, exponentials and arithmetic are assumed to overlap perfectly, so the bound is the
largest of the three.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from formatting import format_seconds
from timing import time_fastest


class Case(NamedTuple):
    fit_count: int
    row_count: int
    column_count: int
    # The remaining counts are per fit.
    evaluation_count: int
    hessian_count: int
    memory_pass_count: int  # Passes over rows that no other fit shares.


CASES = {
    "floor-tall": Case(1, 1_000_000, 20, 4, 1, 4),
    "floor-many": Case(10_000, 200, 5, 4, 4, 1),
    "floor-bootstrap": Case(2000, 1000, 10, 4, 1, 0),
}
CASE_NAMES = list(CASES)
HEADER = ["Case", "Passes over X", "Exponentials", "X'WX", "Lower bound"]


def run_case(case_name, with_peers):
    case = CASES[case_name]
    read_seconds, exp_seconds, multiply_add_seconds = _measure_operation_costs()
    total_rows, hessian_size = case.fit_count * case.row_count, math.comb(case.column_count + 1, 2)
    components = {
        "memory_seconds": total_rows * case.memory_pass_count * case.column_count * read_seconds,
        "exp_seconds": total_rows * case.evaluation_count * exp_seconds,
        "hessian_seconds": total_rows * case.hessian_count * hessian_size * multiply_add_seconds,
    }
    return {"seconds": max(components.values()), **components}


def format_cells(case_name, record):
    keys = "memory_seconds", "exp_seconds", "hessian_seconds", "seconds"
    return [case_name, *(format_seconds(record[key]) for key in keys)]


def _measure_operation_costs():
    """Return the seconds per float64 read, exponential and multiply-add, using all cores."""
    core_count, values = os.cpu_count(), np.ones(20_000_000)
    with ThreadPoolExecutor(core_count) as pool:
        partitions = np.array_split(values, core_count)
        read_seconds = time_fastest(lambda: list(pool.map(np.max, partitions)), 10) / values.size
    block, matrix = np.linspace(-3, 3, 2**13), np.ones((1500, 1500))
    exp_seconds = time_fastest(lambda: np.exp(block), 10) / block.size / core_count
    return read_seconds, exp_seconds, time_fastest(lambda: matrix @ matrix, 10) / len(matrix) ** 3
