"""Run the peers' R scripts, which do their own timing, through the `Rscript` on `PATH`."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def find_r_version(package):
    """Return the version of an R package, or None if it cannot be loaded."""
    if not shutil.which("Rscript"):
        return None
    command = ["Rscript", "-e", f"library({package}); cat(format(packageVersion('{package}')))"]
    process = subprocess.run(command, capture_output=True, text=True)
    return None if process.returncode else process.stdout


def run_r_script(file_name, *arguments):
    """Run a script in `peers`. Return the seconds and the other values that it prints."""
    command = ["Rscript", Path(__file__).parent / "peers" / file_name, *map(str, arguments)]
    seconds, *values = map(float, subprocess.check_output(command, text=True).split())
    return seconds, np.array(values)


def run_r_script_on_frame(file_name, frame, *arguments):
    """Return `run_r_script` of a script whose first argument is a CSV file."""
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(path := Path(directory, "data.csv"), index=False)
        return run_r_script(file_name, path, *arguments)
