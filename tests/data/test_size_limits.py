"""Oversized requests fail before allocating, and unusual inputs are read or raise with a hint."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxbin as jb

OVERSIZED_CALLS_SCRIPT = """
import resource
import numpy as np, pandas as pd, jaxbin as jb
rows, rng = 20_000, np.random.default_rng(0)
data = pd.DataFrame(rng.normal(size=(rows, 40))).add_prefix("v")
names = list(data)
data = data.assign(y=data.v0 > rng.logistic(size=rows), id=range(rows), g=np.arange(rows) % 3000)
fit = jb.fit("y ~ v0", data)
formulas = [
    "." + "**6", "*".join(names), f"({'+'.join(names)})**3", "(v0 + v1 + v2)**1000",
    "+".join(f"I(v0 + {i})" for i in range(100_000)), ":".join(f"C({v} > 0)" for v in names),
    "C(id)", "C(g):C(id % 2999)", "bs(v0, df=1000000)", "poly(v0, 100000)",
]
calls = [lambda f=f: jb.fit("y ~ " + f, data) for f in formulas] + [
    lambda: jb.fit_arrays(np.broadcast_to(1.0, (rows, 10**6)), data.y),
    lambda: jb.fit_many(data.v0, np.broadcast_to(data.y, (10**9, rows))),
    lambda: fit.bootstrap(10**10),
    lambda: jb.study([0, 1], 10**12, 2),
]
data_bytes = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + 2**30, resource.RLIM_INFINITY))
for call in calls:
    try:
        print(repr(call()))
    except jb.InputError as error:
        print(str(error)[:300])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_DATA")
def test_oversized_requests_raise_within_memory_and_time_limits():
    output = subprocess.check_output(
        [sys.executable, "-c", OVERSIZED_CALLS_SCRIPT], text=True, timeout=120
    )
    assert len(output.splitlines()) == 14
    for line in output.splitlines():
        assert "limit" in line or "GiB of memory" in line


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc/self/maps")
def test_compiled_programs_are_evicted_before_the_memory_map_limit(survey, monkeypatch, configure):
    clear_calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: clear_calls.append(True))
    link = jb.Link(lambda eta: (jax.nn.log_sigmoid(eta), jax.nn.log_sigmoid(-eta)))
    configure(max_memory_maps=10)
    jb.fit("y ~ x", survey, link=link).predict()
    assert clear_calls
    clear_calls.clear()
    jb.fit("y ~ x", survey, link=link)
    assert len(clear_calls) <= 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["Y ", "x"], "only in case or padding"),
        (["y;x", "z"], "sep=';'"),
        (["Report", "Unnamed: 1"], "skiprows="),
    ],
)
def test_misparsed_header_raises_with_a_hint(survey, columns, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit("y ~ x", survey[["y", "x"]].set_axis(columns, axis=1))


def test_record_array_is_accepted_as_a_frame(survey):
    expected, records = jb.fit("y ~ x + age", survey).coef, survey[["y", "x", "age"]].to_records()
    assert_allclose(jb.fit("y ~ x + age", records).coef, expected)
    assert_allclose(jb.fit_arrays(records[["x", "age"]], survey.y).coef, expected)


def test_list_of_sparse_matrices_raises(survey):
    with pytest.raises(jb.InputError, match="list of sparse"):
        jb.fit_many([sparse.csr_array(np.c_[survey.x])] * 2, survey.y)
