"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type NumericArray = NDArray[Any]  # Any real dtype, including bool.
type IndexArray = NDArray[np.intp]
type RowSelection = slice | NDArray[np.intp]
