"""The test suite. Its directories mirror the packages of jaxbin; `support` holds shared helpers."""

import atexit
import os
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("tests.support")

# Most of the suite's time is compilation. These variables must be set before NumPy and JAX are
# imported, and xdist's workers and the tests' subprocesses inherit them.
if "JAXBIN_CACHE_DIR" not in os.environ:
    os.environ["JAXBIN_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxbin-tests-")
    atexit.register(shutil.rmtree, os.environ["JAXBIN_CACHE_DIR"], ignore_errors=True)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would slow other workers.
# jaxbin's CPU programs set their own level. This applies to `jaxbin.core` and to accelerator
# programs, which run here on CPU devices.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
