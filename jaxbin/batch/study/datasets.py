"""Generate a study's replicates as frames, with the caller's Python function."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import IndexArray
from jaxbin.batch.study.grid import GridPoint, bind_factors, format_point
from jaxbin.data.stacked_frames import copy_frame, count_rows, stack_frames
from jaxbin.errors import InputError, StudyError
from jaxbin.execution.scheduler import check_cancelled

PILOT_REPLICATES, PILOT_ROWS = 32, 2**16  # The limits on the data that define a study's terms.


class Datasets(NamedTuple):
    """The data of some replicates."""

    replicates: IndexArray
    frames: list[Any] | None  # One for each replicate. If it is None, `stacked` has their rows.
    stacked: pd.DataFrame | None = None  # The replicates then have equal numbers of rows.
    failure: StudyError | None = None  # That of the next replicate, if generating it failed.

    def stack(self) -> tuple[Any, IndexArray]:
        """Return one frame of all rows, in which dataset i has `bounds[i] : bounds[i + 1]`."""
        if self.frames is not None:
            return stack_frames(self.frames), np.cumsum([0, *map(count_rows, self.frames)])
        return self.stacked, np.arange(len(self.replicates) + 1) * self._row_count

    def get_frame(self, index: int) -> Any:
        """Return the data of the replicate at position `index`."""
        if self.frames is None:
            return self.take(index, index + 1).stacked
        frame = self.frames[index]
        return pd.DataFrame(frame) if isinstance(frame, dict) else frame

    def take(self, start: int, stop: int) -> Datasets:
        """Return the replicates at the positions from `start` to `stop`."""
        replicates = self.replicates[start:stop]
        if self.frames is not None:
            return Datasets(replicates, self.frames[start:stop])
        assert self.stacked is not None
        rows = self.stacked.iloc[start * self._row_count : stop * self._row_count]
        return Datasets(replicates, None, rows.reset_index(drop=True))

    @property
    def _row_count(self) -> int:
        assert self.stacked is not None
        return len(self.stacked) // len(self.replicates)


@dataclass(frozen=True, eq=False)
class FrameScenario:
    """A grid point whose data come from `generate_data(rng, **point.arguments)`."""

    generate_data: Callable[..., Any]
    point: GridPoint
    seed: int
    # The pilot's frames or their errors, so that no replicate is generated twice.
    _unfitted: dict[int, Any] = field(default_factory=dict)

    @property
    def keys(self) -> dict[str, Any]:
        """The table columns that identify the scenario."""
        return self.point.labels

    @property
    def default_arguments(self) -> dict[str, Any]:
        """The formula and per-row options of a fit that specifies none."""
        return {"formula": "y ~ ."}

    def evaluate_truth(self, function: Callable[..., Any]) -> Any:
        return bind_factors(function, self.point.arguments)()

    def describe_design(self) -> dict[str, Any]:
        """Return this scenario's part of `Cell.describe_design`."""
        return {"seed": self.seed, "grid point": format_point(self.keys)}

    def compute_fingerprint(self) -> str:
        return compute_code_fingerprint(self.generate_data)

    def draw_frame(self, replicate: int, placement: Any = None) -> Any:
        """Return the data of one `replicate`."""
        return Datasets(np.array([replicate]), [self._generate_frame(replicate)]).get_frame(0)

    def draw_datasets(self, replicates: IndexArray, max_rows: float = np.inf) -> Datasets:
        """Generate `replicates` in order, until one fails or there are more than `max_rows`."""
        frames, row_count, failure = [], 0, None
        for replicate in replicates.tolist():
            check_cancelled()
            try:
                if (frame := self._unfitted.pop(replicate, None)) is None:
                    frame = self._generate_frame(replicate)
                elif isinstance(frame, StudyError):
                    raise frame
            except StudyError as error:
                failure = error
                break
            frames.append(frame)
            if (row_count := row_count + count_rows(frame)) > max_rows:
                break
        return Datasets(replicates[: len(frames)], frames, failure=failure)

    def draw_pilot(self, reps: int) -> Datasets:
        """Return the first few of `reps` replicates, or raise the error of replicate 0."""
        pilot = self.draw_datasets(np.arange(min(reps, PILOT_REPLICATES)), PILOT_ROWS)
        if not pilot.frames:
            raise pilot.failure  # type: ignore[misc]
        if count_rows(pilot.frames[-1]) <= PILOT_ROWS:
            self._unfitted.update(enumerate([*pilot.frames, pilot.failure]))
        return pilot

    def require_pure_generator(self, pilot: Datasets) -> None:
        """Raise `InputError` unless replicate 0 is again as it is in `pilot`."""
        first, second = pilot.get_frame(0), self.draw_frame(0)
        if not first.equals(second):
            raise InputError(
                "generate_data gave two results for one seed, so it has another source of "
                "randomness. Draw only from its first argument: replace np.random.normal with "
                "rng.normal, and pass random_state=rng to SciPy and pandas."
            )

    def _generate_frame(self, replicate: int) -> Any:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(replicate,)))
        try:
            return copy_frame(self.generate_data(rng, **self.point.arguments))
        except Exception as error:
            raise build_study_error("generate_data", error, replicate, self.keys) from error


def build_study_error(
    subject: str, error: Exception, replicate: int, keys: dict[str, Any]
) -> StudyError:
    """Return the error for a `subject` that raised `error` at the grid point `keys`."""
    location = f"replicate {replicate}" + f" at the grid point {format_point(keys)}" * bool(keys)
    detail = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    failure = StudyError(f"{subject} failed in {location}. {detail.removesuffix('.')}.")
    failure.replicate, failure.grid_point = replicate, keys
    return failure


def compute_code_fingerprint(function: Callable[..., Any]) -> str:
    """Return a digest of the bytecode of `function`, or a unique value if it has none."""

    def describe_code(code: Any) -> Any:
        if not isinstance(code, CodeType):
            return code
        return code.co_code, code.co_names, *map(describe_code, code.co_consts)

    if (code := getattr(getattr(function, "func", function), "__code__", None)) is None:
        return secrets.token_hex()
    return hashlib.sha256(repr(describe_code(code)).encode()).hexdigest()
