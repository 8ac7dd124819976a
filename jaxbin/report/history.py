"""Convert the solver's iteration log to a data frame and to text."""

import numpy as np
import pandas as pd

from jaxbin.array_types import FloatArray
from jaxbin.core.newton import IterationRecord
from jaxbin.report.text import align_rows


def build_history_frame(log: FloatArray, loglik_constant: float) -> pd.DataFrame:
    """Return the iteration history, with one row for the initial point and one per step.

    Args:
        log: One `IterationRecord` per row, shape (step_count + 1, field_count).
        loglik_constant: The parameter-independent part of the log-likelihood, which `log` omits.
    """
    records = IterationRecord(*log.T)
    columns = {
        "iteration": np.arange(len(log)),
        "loglik": records.loglik + loglik_constant,
        "score": np.sqrt(np.abs(records.decrement)),
        "step": np.concatenate([[np.nan], records.step_size[:-1]])[: len(log)],
    }
    return pd.DataFrame(columns)


def format_history(history: pd.DataFrame) -> str:
    """Format `history`, the result of `build_history_frame`, as a plain-text table."""
    rows = [("Iteration", "Log-likelihood", "Score", "Step")]
    for iteration, loglik, score, step in history.itertuples(index=False):
        rows.append((str(iteration), f"{loglik:.8f}", f"{score:.2e}", f"{step:.3g}" * (step > 0)))
    return "\n".join(align_rows(rows))
