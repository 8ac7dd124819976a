"""Exception and warning classes. Each message gives the cause, then the remedy."""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, ClassVar

PACKAGE_DIRECTORY = (
    f"{Path(__file__).parent}{os.sep}"  # A warning points at the first frame outside.
)


class InputError(ValueError):
    """The data or an option is invalid.

    A subclass of `ValueError`. The message names the argument, the cause and the remedy.
    """

    def __init__(
        self, cause: str = "", remedy: str = "", position: int | None = None, consequence: str = ""
    ) -> None:
        """Build the message "{cause} at position {position}, so {consequence}. {remedy}".

        Empty fields are omitted, so `InputError(text)` has the message `text`. Each argument is
        kept as an attribute, which handlers read instead of parsing the message.

        Args:
            cause: What is invalid. It has no final period if another field follows.
            remedy: Complete sentences that say how to correct the input.
            position: The zero-based index of the invalid row.
            consequence: A clause that says why `cause` is an error.
        """
        self.cause, self.remedy, self.consequence = cause, remedy, consequence
        self.set_position(position)

    def set_position(self, position: int | None) -> None:
        """Set the index of the invalid row, or remove it with None, and rebuild the message."""
        self.position = position
        message = self.cause if position is None else f"{self.cause} at position {position}"
        message += f", so {self.consequence}" if self.consequence else ""
        # Unpickling calls the constructor with `args`, then restores the attributes.
        self.args = (f"{message}. {self.remedy}" if self.remedy else message,)


class StudyError(InputError):
    """A study stopped, because its generator or a measure raised, or generated invalid data.

    A subclass of `InputError`. Its `__cause__` is the original exception.
    """

    replicate: int = 0
    """The index of the replicate that failed."""
    grid_point: Mapping[str, Any] = MappingProxyType({})
    """The value of each design factor in that replicate."""
    partial: Any = None
    """The `Study` of the replicates that had finished, or None. It is also `Interrupted.latest`."""

    def _keep_partial(self, partial: Any) -> None:
        """Store `partial`, and add its location to the message."""
        self.partial = Interrupted.latest = partial
        self.cause += " The finished replicates are in jb.Interrupted.latest."
        self.set_position(None)


class ConvergenceError(RuntimeError):
    """The solver terminated without reaching a maximum of the likelihood.

    A subclass of `RuntimeError`.
    """


class SeparationWarning(UserWarning):
    """Some outcomes are predicted perfectly, so some coefficients have no finite estimate.

    A subclass of `UserWarning`. The option `firth=True` gives finite estimates under separation.
    """


class Interrupted(KeyboardInterrupt):
    """A batch of fits was interrupted by Ctrl-C.

    A subclass of `KeyboardInterrupt`.

    Args:
        message: The text that reports how many fits finished.
        partial: The result of the finished fits, or None if no fit finished. It is stored as the
            attribute `partial`.
    """

    latest: ClassVar[Any] = None
    """The `partial` of the most recent interruption, available even if it was not caught."""

    def __init__(self, message: str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = Interrupted.latest = partial


def import_optional(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The dotted name of the module.
        extra: The name of jaxbin's extra that installs it, for the error message.
        feature: The feature that requires it, for the error message.

    Returns:
        The module.

    Raises:
        ModuleNotFoundError: If the module is not installed.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {module.partition('.')[0]}. In jaxbin's clone, run: "
            f"pip install '.[{extra}]'",
            name=error.name,
        ) from error
