"""Binary regression as pure JAX functions of arrays, for use inside `jit`, `vmap` and `grad`.

The functions require JAX's 64-bit mode. Only the names in `__all__` are public.
"""

from jaxbin.core.functions import (
    Result,
    fit,
    information,
    log_probabilities,
    loglik,
    predict,
    score,
)

__all__ = ["Result", "fit", "information", "log_probabilities", "loglik", "predict", "score"]
