"""Invalid input raises an `InputError` that names the cause, and the data are not modified."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jaxbin as jb
from tests.support.generators import simulate_arrays


def corrupt_column(name, value):
    """Return a function for `DataFrame.assign` that sets row 7 of column `name` to `value`."""
    return lambda data: data[name].astype(type(value)).mask(data.index == 7, value)


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        ("y ~ x", {"y": lambda d: d.y + 1}, {}, r"'y' holds [12] and [12].*event="),
        ("y ~ x", {"y": corrupt_column("y", 9)}, {}, r"'y' has more than two values: .*9"),
        ("group ~ x", {}, {"event": "a"}, r"'group' has more than two values: .*'c'"),
        ("y ~ x", {"y": 1}, {}, r"'y' has no failures.* 1\."),
        ("y ~ x", {"y": "no"}, {}, r"'y' has no successes.*'no'"),
        ("y ~ x", {}, {"event": "maybe"}, r"event='maybe' is not a value"),
        ("y ~ x", {"y": corrupt_column("y", 1.25)}, {}, r"'y' has more than two values.*1.25"),
        (
            "y ~ x",
            {"y": corrupt_column("y", 8)},
            {"trials": "w"},
            r"'y' holds 8 where the trials 'w'",
        ),
        ("y ~ x", {"y": corrupt_column("y", 0.5)}, {"trials": "w"}, r"'y' holds 0.5.*whole"),
        ("y ~ x", {"w": corrupt_column("w", -1)}, {"failures": "w"}, r"'w' holds -1"),
        ("y ~ x", {}, {"trials": "w", "failures": "w"}, r"Pass one of them"),
        ("y ~ x", {"w": corrupt_column("w", -2)}, {"freq_weights": "w"}, r"'w' holds -2"),
        ("y ~ x", {"w": 0}, {"freq_weights": "w"}, r"nothing to fit"),
        ("y ~ x", {}, {"freq_weights": "group"}, r"'group' holds text"),
        ("y ~ x", {}, {"freq_weights": [1, 2]}, r"shape \(2,\), but the data have 300 rows"),
        ("y ~ x", {}, {"offset": pd.Series(0, range(1, 301))}, r"index of offset differs"),
        (
            "y ~ x",
            {"shift": corrupt_column("shift", np.inf)},
            {"offset": "shift"},
            r"'shift' holds inf",
        ),
        ("y ~ x", {"x": corrupt_column("x", -np.inf)}, {}, r"'x' holds -inf at position 7"),
        ("y ~ log(x)", {}, {}, r"'log\(x\)' holds nan.*transform"),
        (
            "y ~ x",
            {"x": corrupt_column("x", "n/a")},
            {},
            r"'x' holds numbers stored as text, such as 'n/a'",
        ),
        ("y ~ x", {"x": "1,5", "y": 1}, {"trials": 2}, r"'x' holds numbers .* '1,5'.*C\(x\)"),
        ("y ~ log(age)", {"age": corrupt_column("age", "?")}, {}, r"'age' holds numbers .* '\?'"),
        (
            "y ~ group",
            {"group": corrupt_column("group", "A")},
            {},
            r"'A' and 'a', which differ only in case",
        ),
        ("y ~ group", {"group": "a"}, {}, r"'group' is 'a' in every row"),
        ("y ~ id", {"id": [f"p{i}" for i in range(300)]}, {}, r"'id'.*like an identifier"),
        ("y ~ day", {"day": pd.Timestamp("2020")}, {}, r"'day' has type datetime"),
        ("y ~ x", {"x": np.nan}, {}, r"Every row has a missing value; column 'x'"),
        ("y ~ Age", {}, {}, r"no column 'Age'. Did you mean 'age'"),
        ("y ~ log(agee)", {}, {}, r"no column 'agee'. Did you mean 'age'"),
        ("y ~ nosuch(x)", {}, {}, r"nosuch"),
        ("y ~ x", {}, {"trials": "total"}, r"no column 'total'"),
        ("y ~ x +", {}, {}, r"cannot be read"),
        ("x + age", {}, {}, r"needs one ~"),
        ("y ~ x | group | x", {}, {}, r"more than one \|"),
        ("y + w ~ x", {}, {}, r"trials= or failures="),
        ("cbind(y, w) ~ x", {}, {"trials": 5}, r"Leave out trials="),
        ("y ~ x * offset(age)", {}, {}, r"crosses an offset"),
        ("y ~ y + x", {}, {}, r"also a predictor"),
        ("y ~ 0", {}, {}, r"no terms"),
        ("y ~ 0 + x", {"x": 0.0}, {}, r"Every column of the design is zero"),
        ("y ~ x", {}, {"link": "logistic"}, r"'logit', 'probit'"),
        ("y ~ x", {}, {"start": [0]}, r"each of the 2 terms"),
        ("y ~ x", {}, {"start": {"z": 1}}, r"start names 'z'"),
        ("y ~ x", {}, {"start": [0, np.nan]}, r"start is nan for 'x'"),
        ("y ~ x", {}, {"max_iter": 0}, r"max_iter=0"),
    ],
)
def test_invalid_formula_input_raises(formula, changes, options, message, survey):
    data = survey.assign(**changes)
    original = data.copy()
    with pytest.raises(jb.InputError, match=message):
        jb.fit(formula, data, **options)
    assert_frame_equal(data, original)


X, y = simulate_arrays(20, 2)
IS_MISSING = np.arange(20) == 3


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        (np.where(IS_MISSING[:, None], np.nan, X), y, {}, r"'x0' holds nan at position 3"),
        (np.ma.masked_array(X[:, 0], IS_MISSING), y, {}, r"'x0' holds nan at position 3"),
        (X, np.where(IS_MISSING, np.nan, y), {}, r"'y' holds nan at position 3"),
        (X, y, {"freq_weights": np.where(IS_MISSING, np.nan, 1)}, r"'freq_weights' holds nan"),
        (X, y, {"offset": np.where(IS_MISSING, np.nan, 1)}, r"'offset' holds nan"),
        (X, y[1:], {}, r"y has shape \(19,\), but the data have 20 rows"),
        (X[None], y, {}, r"X has shape \(1, 20, 2\)"),
        (X[:0], y[:0], {}, r"no rows"),
        (X * 1j, y, {}, r"'x0' has type complex"),
        ([[1, 2], [3]], [0, 1], {}, r"differ in length"),
        (pd.DataFrame({"g": ["a", "b"] * 10}), y, {}, r"'g' holds text.*jb.fit"),
        (pd.DataFrame(X), pd.Series(y)[::-1], {}, r"index of y differs"),
        (np.zeros((20, 5001)), y, {}, r"limit is 5,000"),
    ],
)
def test_invalid_array_input_raises(X, y, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit_arrays(X, y, **options)


def test_error_fields_describe_the_input_and_survive_pickling():
    with pytest.raises(jb.InputError) as exc_info:
        jb.fit_arrays([0.0, 1, np.inf, 3], [0, 1, 0, 1])
    error = exc_info.value
    assert (error.cause, error.position) == ("Column 'x0' holds inf", 2)
    assert error.remedy == "Correct it, or the transform that gives it, or drop the row."
    assert str(error) == f"{error.cause} at position 2. {error.remedy}"
    restored = pickle.loads(pickle.dumps(error))
    assert (restored.cause, restored.remedy, restored.position) == (error.cause, error.remedy, 2)
    assert str(restored) == str(error)


def test_error_for_weighted_proportions_suggests_a_valid_call():
    data = jb.datasets.beetles().assign(share=lambda d: d.killed / d.exposed)
    with pytest.raises(jb.InputError, match="wrong errors") as exc_info:
        jb.fit("share ~ log_dose", data, freq_weights="exposed")
    formula, trials = re.search(
        r'jb.fit\("(.*)", data, trials="(.*)"\)', str(exc_info.value)
    ).groups()
    assert_allclose(
        jb.fit(formula, data, trials=trials).se, [5.18071146334, 2.91214007064], rtol=1e-6
    )


@pytest.mark.parametrize("terms", ["C(id)", "name", "C(a) * C(b)"])
def test_column_limit_is_checked_before_allocation(terms):
    ids = np.arange(200_000)  # Dummy columns for these would take 40 GB.
    data = pd.DataFrame({"y": ids % 2, "id": ids, "a": ids % 97, "b": ids % 89})
    with pytest.raises(jb.InputError, match="limit is 5,000"):
        jb.fit(f"y ~ {terms}", data.assign(name="p" + data.id.astype(str)))


def test_arguments_of_the_wrong_type_raise(survey):
    with pytest.raises(jb.InputError, match="fit_arrays"):
        jb.fit(X, y)
    with pytest.raises(jb.InputError, match="fit_arrays"):
        jb.fit("y ~ x", X)
    with pytest.raises(jb.InputError, match="2 columns named 'x'"):
        jb.fit("y ~ x", survey.rename(columns={"age": "x"}))
