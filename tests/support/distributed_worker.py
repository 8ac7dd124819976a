"""One of the two processes of `tests/execution/test_distributed.py`.

Usage: python -m tests.support.distributed_worker PROCESS_INDEX PORT OUTPUT_DIRECTORY
"""

import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import pyarrow.dataset as ds
from jaxlib import _jax

import jaxbin as jb
from jaxbin.config import CONFIG
from tests.support.generators import make_dataset

FORMULA = "y ~ scale(x) + z * flag + region"
STUDY_OPTIONS = {"coef": [0, 1], "n": 30, "reps": 101}


def make_full_dataset():
    """Return the rows of both processes, sorted by `region`, with no event in one `year`."""
    data = make_dataset().sort_values("region", ignore_index=True)
    return data.assign(y=data.y * (data.year != 2003))


def make_fit_calls(data, files, empty_or_full_data, **options):
    """Return, by name, functions that fit a model to the rows of this process."""
    return {
        "formula": lambda: jb.fit(FORMULA, data, cluster="firm", offset="shift", **options),
        "separated": lambda: jb.fit("y ~ x + C(year)", data, sampling_weights="sw", **options),
        "arrays": lambda: jb.fit_arrays(data[["x", "z"]].to_numpy(), data.y.to_numpy(), **options),
        "files": lambda: jb.fit(FORMULA, files, link="probit", **options),
        "empty": lambda: jb.fit(FORMULA, empty_or_full_data, **options),
    }


def compute_tables(fit):
    return fit.tidy(), fit.effects(), fit.goodness().to_frame()


def capture_input_error(call):
    """Return the message of the `InputError` that `call` raises, or None."""
    try:
        call()
    except jb.InputError as error:
        return str(error)


def main(process_index, port, output_directory):
    # JAX passes no hostname to gloo, which would bind to the address of the machine's hostname.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
    CONFIG.stream_pilot_elements, CONFIG.min_stream_pilot_rows = 0, 400
    warnings.simplefilter("ignore", jb.SeparationWarning)

    full_data = make_full_dataset()
    data = full_data[:700] if process_index == 0 else full_data[700:]
    data.to_parquet(output_directory / f"{process_index}.parquet")
    calls = make_fit_calls(
        data,
        ds.dataset(output_directory / f"{process_index}.parquet"),
        full_data[: process_index * len(full_data)],
        devices="all",
    )
    results = {name: compute_tables(call()) for name, call in calls.items()}
    results["device"] = calls["arrays"]().device
    results["pickled"] = pickle.dumps(jb.fit("y ~ x", data.assign(note="private"), devices="all"))
    results["local_nobs"] = jb.fit("y ~ x", data).nobs
    study = jb.study(**STUDY_OPTIONS, devices="all")
    results["study"] = study.seed, study.replicates
    results["error_messages"] = [
        capture_input_error(
            lambda: jb.fit("y ~ x", data.drop(columns=["x"][:process_index]), devices="all")
        ),
        capture_input_error(
            lambda: jb.fit(
                "y ~ x", data.assign(w=1 - 2 * process_index), freq_weights="w", devices="all"
            )
        ),
        capture_input_error(lambda: jb.fit("y ~ x" + " + z" * process_index, data, devices="all")),
        capture_input_error(
            lambda: jb.fit("y ~ x", data, link=["logit", "probit"][process_index], devices="all")
        ),
        capture_input_error(lambda: jb.fit("y ~ x", data, event=process_index, devices="all")),
        capture_input_error(lambda: jb.fit("y ~ x", data, ridge=-process_index, devices="all")),
        capture_input_error(lambda: jb.study([0, 1], 10 * process_index, devices="all")),
        capture_input_error(lambda: jb.fit_by("y ~ x", data, "flag", devices="all")),
    ]
    (output_directory / f"{process_index}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
