"""PLINK 2: logistic scans of genotypes, through the `plink2` on `PATH`.

The whole process is timed, from a binary genotype file that is in the page cache.
"""

import os
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import INACCURATE, time_call

_BED_HEADER = bytes([0x6C, 0x1B, 0x01])
_BED_CODES = np.array([3, 2, 0], np.uint8)  # For 0, 1 and 2 copies of the first allele.


def find_version():
    if not shutil.which("plink2"):
        return None
    return subprocess.check_output(["plink2", "--version"], text=True).split()[1]


def get_batch_timers(case_name):
    if not case_name.startswith("genotypes"):
        return {}
    return {"PLINK 2": partial(time_scan, ["cc-residualize"] * case_name.endswith("score"))}


def _write_inputs(workload, directory):
    (row_count, candidate_count), frame = workload.candidates.shape, workload.frame
    codes = _BED_CODES[workload.candidates.T].reshape(candidate_count, -1, 4)
    packed = np.bitwise_or.reduce(codes << np.arange(0, 8, 2, dtype=np.uint8), axis=2)
    (directory / "data.bed").write_bytes(_BED_HEADER + packed.tobytes())
    variants = (f"1 v{j} 0 {j + 1} A C\n" for j in range(candidate_count))
    (directory / "data.bim").write_text("".join(variants))
    names = [f"s{i}" for i in range(row_count)]
    samples = (f"{name} {name} 0 0 1 {y + 1:.0f}\n" for name, y in zip(names, frame.y, strict=True))
    (directory / "data.fam").write_text("".join(samples))
    covariates = pd.DataFrame({"#FID": names, "IID": names}).join(frame.drop(columns="y"))
    covariates.to_csv(directory / "covariates", sep=" ", index=False)


def time_scan(modifiers, workload):
    """Time `--glm firth-fallback` on every core. It computes in float32, so the check is loose."""
    command = ["plink2", "--bfile", "data", "--covar", "covariates", "--out", "result"]
    command += ["--threads", str(os.process_cpu_count()), "--glm", "hide-covar", "omit-ref"]
    command += ["firth-fallback", *modifiers]
    with tempfile.TemporaryDirectory() as directory:
        _write_inputs(workload, Path(directory))
        run = partial(subprocess.run, command, cwd=directory, capture_output=True, check=True)
        seconds = statistics.median(time_call(run)[0] for _ in range(3))
        table = pd.read_csv(next(Path(directory).glob("result.*.glm.*")), sep="\t")
    errors = np.abs(table.Z_STAT**2 - workload.result.statistic)
    return seconds if errors.median() < 0.05 else INACCURATE
