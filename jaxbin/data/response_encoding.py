"""Convert an outcome, its trials and its weights to per-row counts of successes and failures."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray, Mask, NumericArray
from jaxbin.data.column_types import normalize_text
from jaxbin.data.response import Response
from jaxbin.data.validation import format_value, format_values, raise_if_invalid, read_floats
from jaxbin.errors import InputError

# Conventional (non-event, event) labels, for which the caller need not pass `event`.
_BOOLEAN_LABELS = {("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true")}
_IS_EVENT_BY_LABEL = {label: bool(i) for pair in _BOOLEAN_LABELS for i, label in enumerate(pair)}
_INTEGER_TOLERANCE = 1e-7  # The relative distance within which a count is rounded to an integer.


class NamedVector(NamedTuple):
    """A per-row vector, and the name of the column or argument that it came from."""

    name: str
    values: Any

    def __str__(self) -> str:
        return repr(self.name)

    def take(self, rows: Any) -> NamedVector:
        """Return the vector restricted to `rows`, an index array or a mask."""
        return NamedVector(self.name, self.values[rows])


def encode_response(outcome: NamedVector, event: Any, options: dict[str, NamedVector]) -> Response:
    """Validate a binary, fractional or grouped outcome, and return its weighted counts.

    Args:
        outcome: An ndarray or a `Categorical`, of shape (row_count,).
        event: The value of a binary outcome that is a success, or None to infer it.
        options: Any of `trials`, `failures`, `freq_weights` and `sampling_weights`, as float
            arrays of shape (row_count,). The sampling weights are not rescaled.
    """
    trials, failures = options.get("trials"), options.get("failures")
    label, fractional = None, False
    counts: tuple[NumericArray, NumericArray]
    if trials is not None or failures is not None:
        counts = _encode_grouped(outcome, event, trials, failures)
    elif event is None and (successes := read_indicator(outcome.values)) is not None:
        label, counts = "True" if outcome.values.dtype == bool else "1", (successes, ~successes)
    elif event is None and is_fractional(outcome.values):
        fractional = True
        counts = outcome.values.astype(float), 1 - outcome.values.astype(float)
    else:
        label, successes = encode_binary(outcome, event)
        counts = successes, ~successes
    return _apply_weights(outcome.name, label, counts, fractional, options)


def encode_like(
    fractional: bool, outcome: NamedVector, event: Any, options: dict[str, NamedVector]
) -> Response:
    """Return the response of rows whose outcome is known to be `fractional`, or not to be.

    The other arguments are those of `encode_response`. The rows may all have the same outcome.
    """
    values = outcome.values
    if event is not None and (values == values[0]).all():
        successes = np.full(len(values), _normalize_value(values[0]) == _normalize_value(event))
        counts, label = (successes, ~successes), format_value(event)
        return _apply_weights(outcome.name, label, counts, False, options).normalize_weights()
    response = encode_response(outcome, event, options).normalize_weights()
    if response.fractional and not fractional:
        is_fraction = values % 1 != 0
        raise_if_invalid(
            f"The outcome {outcome}", values, is_fraction, "The model's is binary, so recode it."
        )
    return replace(response, event=None, fractional=True) if fractional else response


class ResponseCoding(NamedTuple):
    """The outcome's coding in the pilot sample, which applies to every block of a stream.

    It cannot be inferred from a block, which may hold only some of the outcome's values.
    """

    event_label: str | None
    fractional: bool
    event_values: list[Any]  # Every spelling of the event in a binary outcome.

    @classmethod
    def from_response(cls, outcome: NamedVector, event: Any, response: Response) -> ResponseCoding:
        """Return the coding by which `outcome` and `event` gave `response`."""
        event_values = []
        if response.event is not None:
            _, first_rows = np.unique(pd.factorize(outcome.values)[0], return_index=True)
            is_event = encode_binary(outcome, event)[1]
            event_values = list(outcome.values[first_rows[is_event[first_rows]]])
        return cls(response.event, response.fractional, event_values)

    def encode(self, outcome: NamedVector, options: dict[str, NamedVector]) -> Response:
        """Return the weighted counts of `outcome`. The sampling weights are not rescaled."""
        if self.event_label is None and not self.fractional:
            return encode_response(outcome, None, options)
        counts: tuple[NumericArray, NumericArray]
        if self.fractional:
            counts = outcome.values.astype(float), 1 - outcome.values.astype(float)
        else:
            successes = np.zeros(len(outcome.values), bool)
            for value in self.event_values:
                successes |= np.asarray(outcome.values == value)
            counts = successes, ~successes
        return _apply_weights(outcome.name, self.event_label, counts, self.fractional, options)


def _apply_weights(
    name: str, label: str | None, counts: Any, fractional: bool, options: dict[str, NamedVector]
) -> Response:
    """Return the response whose (successes, failures) are `counts` times any weights."""
    freq_weights = _validate_weights(options.get("freq_weights"))
    sampling_weights = _validate_weights(options.get("sampling_weights"))
    for weights in (freq_weights, sampling_weights):
        counts = counts if weights is None else (counts[0] * weights, counts[1] * weights)
    return Response(name, label, counts[0], counts[1], freq_weights, sampling_weights, fractional)


def build_response(outcome: NamedVector, event: Any, options: dict[str, NamedVector]) -> Response:
    """Return the response of a single fit, with its sampling weights rescaled to average 1.

    The arguments are those of `encode_response`.

    Raises:
        InputError: The outcome is invalid, or has no successes or no failures.
    """
    response = encode_response(outcome, event, options).normalize_weights()
    if not any(response.totals):
        raise InputError("No row has both trials and weight above 0, so there is nothing to fit.")
    if 0 in response.totals:
        absent_class = "failures" if response.totals[0] else "successes"
        first_value = outcome.values[np.argmax(response.compute_frequencies() > 0)]
        raise InputError(
            f"The outcome {outcome} has no {absent_class}: the first row used holds "
            f"{format_value(first_value)}. A model needs both successes and failures; "
            "check the column and any filter."
        )
    return response


def _validate_weights(weights: NamedVector | None) -> FloatArray | None:
    """Return the values of any `weights`, after checking that they are finite and non-negative."""
    if weights is None:
        return None
    invalid_mask = ~(np.isfinite(weights.values) & (weights.values >= 0))
    remedy = "Weights must be finite and 0 or more."
    raise_if_invalid(f"The weight {weights}", weights.values, invalid_mask, remedy)
    return weights.values


def _encode_grouped(
    outcome: NamedVector, event: Any, trials: NamedVector | None, failures: NamedVector | None
) -> tuple[FloatArray, FloatArray]:
    """Return the successes and failures of an `outcome` that counts successes."""
    if trials is not None and failures is not None:
        raise InputError("Both trials and failures were given", "Pass one of them.")
    if event is not None:
        raise InputError("With trials or failures the outcome is a count", "Leave out event.")
    values = read_floats(outcome.values, f"The outcome {outcome}", len(outcome.values))
    hint = " If it is a proportion, multiply it by the trials and round."
    successes = _round_counts(f"The outcome {outcome}", values, hint)
    if failures is not None:
        return successes, _round_counts(f"The failures {failures}", failures.values)
    assert trials is not None
    failure_counts = _round_counts(f"The trials {trials}", trials.values) - successes
    if failure_counts.min() < 0:
        row = np.argmax(failure_counts < 0)
        raise InputError(
            f"The outcome {outcome} holds {format_value(successes[row])} where the trials "
            f"{trials} holds {format_value(trials.values[row])}",
            f"Successes cannot exceed trials; if {trials} counts failures, pass it as failures=.",
        )
    return successes, failure_counts


def _round_counts(name: str, values: FloatArray, hint: str = "") -> FloatArray:
    """Return `values` rounded, after checking that they are close to non-negative integers."""
    rounded = np.rint(values)
    with np.errstate(invalid="ignore"):
        is_integer = np.abs(values - rounded) <= _INTEGER_TOLERANCE * np.maximum(rounded, 1)
    remedy = f"Counts must be whole numbers, 0 or more.{hint}"
    raise_if_invalid(name, values, ~(is_integer & (rounded >= 0)), remedy)
    return rounded


def read_indicator(values: Any) -> Mask | None:
    """Return the mask `values == 1` if `values` is an ndarray of only 0 and 1, and else None."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return None
    if values.dtype == bool or (values.dtype == np.uint8 and values.max(initial=0) < 2):
        return values.view(bool).copy()
    successes = values == 1
    return successes if np.count_nonzero(successes) == np.count_nonzero(values != 0) else None


def is_fractional(values: Any) -> bool:
    """Return whether `values` is a float array within [0, 1] that has an entry in (0, 1)."""
    if not (isinstance(values, np.ndarray) and values.dtype.kind == "f"):
        return False
    return bool(((values > 0) & (values < 1)).any() and values.min() >= 0 and values.max() <= 1)


def encode_binary(outcome: NamedVector, event: Any) -> tuple[str, Mask]:
    """Return the event's label, and the mask of the rows where `outcome` equals the event.

    If `event` is None, it is inferred from conventional labels such as "no" and "yes".
    """
    codes, distinct = pd.factorize(outcome.values)
    if codes.min() < 0:
        remedy = "Drop the missing values, or use jb.fit, which drops incomplete rows."
        raise InputError(f"The outcome {outcome} holds nan", remedy, position=int(codes.argmin()))
    # All spellings of one value share a key. Labels and messages use the first spelling.
    keys = [_normalize_value(value) for value in distinct[:1000]]
    spellings: dict[Any, Any] = {}
    for key, value in zip(keys, distinct, strict=False):
        spellings.setdefault(key, value)
    if len(spellings) > 2 or len(distinct) > len(keys):
        values_text = format_values(list(spellings.values()))
        raise InputError(
            f"The outcome {outcome} has more than two values: {values_text}",
            "Recode it to two, and any code for missing to NaN. If it counts successes, pass "
            "trials= or failures=; a fraction must lie between 0 and 1.",
        )
    event_key = _find_event_key(outcome, spellings, event)
    is_event = np.array([key == event_key for key in keys])
    return format_value(spellings.get(event_key, 1)), is_event[codes]


def _normalize_value(value: Any) -> Any:
    """Return a key for `value` that ignores case, padding and type: 1.0, ' 1', 'Yes' give True."""
    text = normalize_text(str(value)).casefold()
    with suppress(ValueError):
        text = f"{float(text):.17g}"
    return _IS_EVENT_BY_LABEL.get(text, text)


def _find_event_key(outcome: NamedVector, spellings: dict[Any, Any], event: Any) -> Any:
    """Return the event's key. `spellings` maps each key of `outcome` to its original value."""
    values_text = " and ".join(map(format_value, spellings.values()))
    if event is not None:
        if (event_key := _normalize_value(event)) not in spellings:
            raise InputError(
                f"event={format_value(event)} is not a value of the outcome {outcome}, "
                f"which holds {values_text}."
            )
        return event_key
    if all(isinstance(key, bool) for key in spellings):
        return True
    if len(spellings) == 1:
        return next(iter(spellings))
    choices = " or ".join(f"event={format_value(value)}" for value in spellings.values())
    cause, remedy = f"The outcome {outcome} holds {values_text}", f"Name it, with {choices}."
    raise InputError(cause, remedy, consequence="it is unclear which is the event")


def build_weighted_fractions_error(name: str, weights: Any, formula: str | None) -> InputError:
    """Return the error for a fractional outcome `name` that has the frequency `weights`.

    R's `glm` reads such weights as numbers of trials, whereas jaxbin would read them as repeated
    observations of each fraction. The message shows the call that is equivalent to R's, with
    `formula`, or with arrays if `formula` is None.
    """
    trials_name = weights if isinstance(weights, str) else "trials"
    if formula is None:
        call = f"jb.fit_arrays(X, np.round(y * {trials_name}), trials={trials_name})"
    else:
        left, right = formula.split("~", 1)
        column = trials_name if trials_name.isidentifier() else f"`{trials_name}`"
        count_formula = f"I(round({left.strip()} * {column})) ~{right}"
        call = f'jb.fit("{count_formula}", data, trials="{trials_name}")'
    return InputError(
        f"The outcome {name!r} holds proportions, and as frequency weights their totals would give "
        f"wrong errors. Pass counts of successes with their trials:\n    {call}\n"
        "If the weights do count repeated observations of each fraction, pass vcov='robust'."
    )
