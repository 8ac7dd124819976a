"""The option `natural_response`, and the control rows of an assay, whose log dose is -inf."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import CONTROL_OFFSET, Link
from jaxbin.data.response import Response
from jaxbin.errors import InputError
from jaxbin.execution.design_matrix import DesignMatrix


def apply_natural_response(link: Link, option: Any) -> Link:
    """Return `link` with the caller's `natural_response`: None, a rate, or "estimate"."""
    if option is None:
        return link
    if link.has_boundary:
        raise InputError(
            f"natural_response needs a distribution of tolerances, which link {link.name!r} is "
            "not. Use 'probit', 'logit' or 'cloglog'."
        )
    if option is True or (isinstance(option, str) and option.strip().lower() == "estimate"):
        return link.add_natural_response(None)
    if not (isinstance(option, Real) and 0 <= float(option) < 1):
        raise InputError(
            f"natural_response={option!r} must be 'estimate', or a proportion from 0 to below 1."
        )
    return link.add_natural_response(float(option))


def encode_controls(
    x: DesignMatrix, offset: FloatArray | None
) -> tuple[DesignMatrix, FloatArray | None]:
    """Return `x` and `offset`, with zeros and `CONTROL_OFFSET` in each row that holds -inf."""
    control_mask = np.concatenate([np.isneginf(b).any(axis=1) for _, b in x.iterate_blocks()])
    if not control_mask.any():
        return x, offset
    values = x.read(slice(None))
    values[control_mask] = 0
    offset = np.where(control_mask, CONTROL_OFFSET, 0.0 if offset is None else offset)
    return replace(x, parts=(values,)), offset


def find_controls(offset: FloatArray | None) -> Mask | None:
    """Return the mask of the rows that `encode_controls` marked, or None if there are none."""
    mask = None if offset is None else offset == CONTROL_OFFSET
    return mask if mask is not None and mask.any() else None


def require_valid_controls(link: Link, response: Response, offset: FloatArray | None) -> None:
    """Raise `InputError` if the outcomes of the control rows contradict the model."""
    if (mask := find_controls(offset)) is None:
        return
    if mask.all():
        raise InputError("Every row is a control, with a dose of 0. Add the dosed rows.")
    controls, dosed = (response.take(np.flatnonzero(rows)).totals for rows in (mask, ~mask))
    if controls[0] and link.natural_response == 0:
        raise InputError("natural_response=0, but some controls respond. Pass 'estimate'.")
    if controls[0] > controls[1] and controls[0] * dosed[1] > controls[1] * dosed[0]:
        raise InputError(
            "Most controls have the event, and the dosed rows have it less often. With "
            "natural_response, the event must be the response to the dose: count deaths, not "
            "survivors."
        )
