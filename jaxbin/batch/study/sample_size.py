"""Search for the sample size at which a simulated test reaches a target power.

The probit of the power is close to linear in the square root of the sample size. So a line through
a few sizes near the target locates it more precisely than bisection on noisy estimates would.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from jaxbin.array_types import IndexArray
from jaxbin.errors import InputError

_COARSE_REPS = 200
_INITIAL_SIZE, _MAX_GROWTH = 100, 8.0
_LOCAL_RATIOS = np.array([0.7, 0.85, 1, 1.18, 1.4])
_MAX_ROUNDS = 16

# Maps sample sizes and a replicate count to the rejection rates, on common random numbers.
type SimulatePower = Callable[[list[int], int], list[float]]


class SizeRange(NamedTuple):
    """The sample sizes to consider: the multiples of `step` from `minimum` to `maximum`."""

    minimum: int
    maximum: int
    step: int

    def round_up(self, sizes: object) -> IndexArray:
        """Return the smallest allowed size that is at least each of `sizes`, or the maximum."""
        multiples = np.ceil(np.clip(sizes, self.minimum, self.maximum) / self.step - 1e-9)  # type: ignore[call-overload]
        return np.minimum(multiples, self.maximum // self.step).astype(int) * self.step


class SearchResult(NamedTuple):
    root_size: float  # The square root of the size at which the fitted line reaches the target.
    root_size_mcse: float
    powers: dict[int, float]  # The rejection rates of the sizes that were run with all replicates.


def search_sample_size(
    simulate: SimulatePower, target: float, alpha: float, sizes: SizeRange, reps: int
) -> SearchResult:
    """Return where the power of a test of size `alpha` reaches `target`.

    Raises:
        InputError: The power is below `target` at the largest of `sizes`, or is not monotonic.
    """
    size = _find_approximate_size(simulate, target, alpha, sizes, min(reps, _COARSE_REPS))
    powers, (smallest, largest) = dict[int, float](), sizes.round_up([0, math.inf]).tolist()
    for _ in range(_MAX_ROUNDS):
        window = _choose_local_sizes(size, sizes)
        if new_sizes := [n for n in window if n not in powers]:
            powers |= zip(new_sizes, simulate(new_sizes, reps), strict=True)
        rates = np.array([powers[n] for n in window])
        root, slope = _fit_probit_line(np.sqrt(window), rates, target, reps)
        if window[0] == smallest and rates[0] >= target:
            return SearchResult(math.sqrt(smallest), 0.0, powers)
        if window[-1] == largest and rates[-1] < target and not root**2 <= largest:
            raise _build_unreachable_error(largest, rates[-1], target)
        if slope > 0 and (window[0] <= root**2 <= window[-1] or root**2 < window[0] == smallest):
            # The sizes share their random numbers, so pooling them may not reduce the error.
            probit_mcse = math.sqrt(target * (1 - target) / reps) / _compute_density(ndtri(target))
            return SearchResult(root, float(probit_mcse / slope), powers)
        fallback = size * (2 if rates.mean() < target else 0.5)
        size = int(sizes.round_up(np.clip(root**2, size / 2, size * 2) if slope > 0 else fallback))
    raise InputError(
        f"The power is not monotonic near {target:g} at n={size:,}. Raise reps, or "
        "inspect it with jb.study."
    )


def _find_approximate_size(
    simulate: SimulatePower, target: float, alpha: float, sizes: SizeRange, reps: int
) -> int:
    """Extrapolate from a few replicates, as for a z test, until the size is stable within 25%."""
    size, critical = int(sizes.round_up(_INITIAL_SIZE)), -ndtri(alpha / 2)
    for _ in range(_MAX_ROUNDS):
        (rate,) = simulate([size], reps)
        if size == sizes.round_up(math.inf) and rate < target - 4 * math.sqrt(0.25 / reps):
            raise _build_unreachable_error(size, rate, target)
        shift = max(_to_probit(rate, reps) + critical, 1e-3)
        growth = np.clip(((ndtri(target) + critical) / shift) ** 2, 1 / _MAX_GROWTH, _MAX_GROWTH)
        previous, size = size, int(sizes.round_up(size * growth))
        if 0.8 <= size / previous <= 1.25:
            break
    return size


def _choose_local_sizes(size: int, sizes: SizeRange) -> list[int]:
    """Return a few sorted sizes around `size`, with its neighbors if `sizes.step` is large."""
    neighbors = size + np.array([-1, 1]) * sizes.step
    candidates = np.r_[size * _LOCAL_RATIOS, neighbors if sizes.step > 0.15 * size else []]
    return np.unique(sizes.round_up(candidates)).tolist()


def _fit_probit_line(
    roots: np.ndarray, rates: np.ndarray, target: float, reps: int
) -> tuple[float, float]:
    """Return where the line of probit(`rates`) on `roots` meets `target`, and its slope."""
    if roots.size < 2:
        return math.nan, 0.0
    probits = _to_probit(rates, reps)
    weights = _compute_density(probits) / np.sqrt(ndtr(probits) * ndtr(-probits))
    slope, intercept = np.polyfit(roots, probits, 1, w=weights)
    return (
        (max((ndtri(target) - intercept) / slope, 0), slope) if slope > 1e-12 else (math.nan, 0.0)
    )


def _to_probit(rates: np.ndarray | float, reps: int) -> np.ndarray:
    return ndtri(np.clip(rates, 0.5 / reps, 1 - 0.5 / reps))


def _compute_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def _build_unreachable_error(size: int, rate: float, target: float) -> InputError:
    return InputError(
        f"No sample size up to max_n={size:,} reaches a power of {target:g}; there it is "
        f"{rate:.2f}. Check that the term's true value is not zero, or raise max_n."
    )
