"""Named arrays in one buffer. A compiled call costs microseconds for each array that it passes."""

import math
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass


class RecordLayout:
    """Each field's slice and shape. Instances are interned, so they are compared by identity."""

    def __init__(self, *shapes: tuple[str, tuple[int, ...]]) -> None:
        edges = [0, *accumulate(math.prod(shape) for _, shape in shapes)]
        self.fields = {
            name: (slice(*edges[i : i + 2]), shape) for i, (name, shape) in enumerate(shapes)
        }
        self.size, self.cache_key = edges[-1], shapes

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_layout, self.cache_key


@cache
def _get_layout(*shapes: tuple[str, tuple[int, ...]]) -> RecordLayout:
    return RecordLayout(*shapes)


@register_dataclass
@dataclass(frozen=True)
class PackedRecord:
    """`values` has shape (total size,), or (total size, members). So does each field, if flat."""

    values: Any
    layout: RecordLayout = field(metadata={"static": True})

    @classmethod
    def allocate(cls, member_shape: tuple[int, ...], **shapes: tuple[int, ...]) -> PackedRecord:
        """Return a NumPy record of zeros, whose transpose is contiguous."""
        layout = _get_layout(*shapes.items())
        return cls(np.zeros((*member_shape, layout.size)).T, layout)

    @classmethod
    def pack(cls, member_shape: tuple[int, ...], **fields: Any) -> PackedRecord:
        """Concatenate traced arrays, each of which ends with the axes of `member_shape`."""
        rank = len(member_shape)
        layout = _get_layout(*((name, v.shape[: v.ndim - rank]) for name, v in fields.items()))
        return cls(jnp.concatenate([v.reshape(-1, *member_shape) for v in fields.values()]), layout)

    def __getitem__(self, name: str) -> Any:
        """Return a field. For a NumPy record, any array is a view that can be assigned to."""
        span, shape = self.layout.fields[name]
        values = self.values[span if shape else span.start]
        return values.reshape(shape + self.values.shape[1:]) if len(shape) > 1 else values
