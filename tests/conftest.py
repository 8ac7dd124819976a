"""JAX settings and fixtures for every test."""

import os
from contextlib import ExitStack

import jax
import pytest

import jaxbin as jb
from jaxbin.config import override_config
from tests.support.conversions import CONVERTERS, write_dataset
from tests.support.generators import make_clustered_dataset, make_survey

# The sharding tests need several devices. Other tests use only the default device.
jax.config.update("jax_num_cpu_devices", 3)
os.environ["MPLBACKEND"] = "agg"

# Resolve jaxbin's lazy imports now. A module that is first imported while a test has patched one
# of its dependencies would keep the mock for the rest of the session.
for public_name in jb.__all__:
    getattr(jb, public_name)


@pytest.fixture
def configure():
    """Return a function that overrides fields of `jaxbin.config.CONFIG` until the test ends."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(override_config(**changes))


@pytest.fixture(params=["compiled_loop", "host_loop"])
def driver(request, configure):
    """Run the test under the compiled loop, and under the host loop that large data use."""
    if request.param == "host_loop":
        configure(max_compiled_loop_elements=0)


@pytest.fixture
def survey():
    return make_survey()


@pytest.fixture
def dataset():
    return make_clustered_dataset()


@pytest.fixture(params=[*CONVERTERS, "stream"])
def convert(request, configure, tmp_path_factory):
    """Return a function that converts a pandas frame to one of the input types of `jb.fit`."""
    if request.param != "stream":
        return CONVERTERS[request.param]
    configure(
        max_in_memory_elements=0,
        stream_block_elements=1000,
        stream_pilot_elements=0,
        min_stream_pilot_rows=200,
    )
    return lambda frame: write_dataset(
        [frame[:7], frame[7:260], frame[260:]], tmp_path_factory.mktemp("dataset")
    )
