"""Run a pickled call in the `.peers` environment, which has Python 3.13.

The call does its own timing, so process startup and serialization are not measured. The
environment's packages are listed in subprocess_requirements.txt.
"""

import pickle
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

PYTHON_PATH = Path(__file__).parents[1] / ".peers/bin/python"


def run_in_subprocess(call):
    """Return the result of `call()` under `PYTHON_PATH`. Both must be picklable."""
    return pickle.loads(subprocess.check_output([PYTHON_PATH, __file__], input=pickle.dumps(call)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with redirect_stdout(sys.stderr):  # Reserves stdout for the pickled result.
        result = pickle.load(sys.stdin.buffer)()
    pickle.dump(result, sys.stdout.buffer)
