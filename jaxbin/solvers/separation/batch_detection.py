"""Certify aliasing and separation for many batch members at once, from their last iterates."""

from typing import NamedTuple

import numpy as np

from jaxbin.array_types import FloatArray, Mask
from jaxbin.core.links import Link
from jaxbin.execution.batch_data import BatchData
from jaxbin.execution.threads import split_range
from jaxbin.solvers.separation.detection import is_saturated
from jaxbin.solvers.separation.member_cones import MemberCones

_BLOCK_ELEMENTS = 2**18


class SeparationCertificate(NamedTuple):
    """Each field has a leading member axis, and is valid only where `decided_mask` is true."""

    decided_mask: Mask  # (members,)
    separated_mask: Mask  # This field and the next two are those of `MemberCones`.
    kept_mask: Mask
    coef: FloatArray
    limits: FloatArray  # (members, columns). What to add to each coefficient: 0, ±inf or NaN.
    direction: FloatArray  # (members, columns). It moves every separated row, and no other.


def certify_separation(
    link: Link | None, data: BatchData, coef: FloatArray, fixed_mask: Mask, with_limits: bool
) -> SeparationCertificate:
    """Try to prove that each member of `data` is aliased or separated.

    Args:
        link: The link, or None to test for aliasing only.
        coef: The last iterates, of shape (members, columns).
        fixed_mask: The columns that serve as an offset, of shape (columns,).
        with_limits: Whether to find the signs of diverging coefficients, whose limits are
            otherwise NaN.
    """
    member_count, row_count = data.shape
    member_elements = data.column_count * (row_count + data.column_count)
    certificates = [
        _certify_block(link, data.take(members), coef[members], fixed_mask, with_limits)
        for members in split_range(0, member_count, max(_BLOCK_ELEMENTS // member_elements, 1))
    ]
    return SeparationCertificate(*map(np.concatenate, zip(*certificates, strict=True)))


def _certify_block(
    link: Link | None, data: BatchData, coef: FloatArray, fixed_mask: Mask, with_limits: bool
) -> SeparationCertificate:
    x, saturated = data.to_dense(), np.zeros(data.shape, bool)
    if link is not None:
        eta = (x @ coef[..., None])[..., 0] + (0 if data.offset is None else data.offset)
        saturated = is_saturated(link, eta, data.response)
    cones = MemberCones.from_iterates(data, x, coef, saturated, fixed_mask)
    limits = np.where(cones.undetermined_mask, np.nan, 0.0)
    if with_limits:
        limits = cones.compute_limits(np.eye(data.column_count)[None])
    return SeparationCertificate(*cones[:4], limits, cones.separating_direction)
