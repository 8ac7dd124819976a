"""The base class of array-like objects that convert to NumPy arrays only when they are read."""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class LazyArray(NDArrayOperatorsMixin):
    """An array in other storage. NumPy's operators and attributes apply to `materialize()`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def materialize(self) -> Any:
        """Return all values as a NumPy array."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return self.materialize()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.materialize(), name)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        arrays = (x.materialize() if isinstance(x, LazyArray) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __array_namespace__(self) -> Any:
        return np

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.materialize(), dtype, copy=copy or None)
