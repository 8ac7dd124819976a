"""`jb.fit_outcomes`: each member equals the single fit of its outcome."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support.assertions import assert_member_matches, assert_same_table, call_without_warnings
from tests.support.conversions import CONVERTERS
from tests.support.generators import make_dataset

TERMS = "~ x + scale(z) + region"
OUTCOMES = ["y", "with gaps", "text", "logical", "separated"]


@pytest.fixture(scope="module")
def data():
    data = make_dataset(250, 6)
    return data.assign(
        x=data.x.where(data.index % 13 > 0),
        **{"with gaps": data.flag.where(data.index % 4 > 0)},
        text=data.k.map(lambda k: "yes" if k > 2 else "no").where(data.index % 9 > 0),
        logical=data.share > 0.5,
        separated=data.y * (data.region != "west"),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"link": "probit", "offset": "shift", "freq_weights": "w"},
        {"sampling_weights": "sw", "cluster": "firm"},
        {"vcov": "HC1"},
    ],
)
def test_members_equal_single_fits_on_their_own_complete_rows(data, options):
    fits = jb.fit_outcomes(TERMS, data, OUTCOMES, **options)
    effects, goodness = fits.effects().groupby("outcome"), fits.goodness()
    assert fits.groups.outcome.tolist() == OUTCOMES
    for i, name in enumerate(OUTCOMES):
        single = call_without_warnings(jb.fit, f"`{name}` {TERMS}", data, **options)
        assert_member_matches(fits, i, single)
        expected = single.effects()
        assert_same_table(
            effects.get_group(name)[expected.columns].reset_index(drop=True), expected
        )
        assert_same_table(fits[name].effects(), expected)
        assert_allclose(fits.predict()[i], single.predict(), atol=1e-7)
        assert_allclose(fits[name].residuals(), single.residuals(), atol=1e-6)
        assert_allclose(goodness.tjur[i], single.goodness().tjur, rtol=1e-6)
        assert_allclose(fits[name].roc(data).auc, single.roc().auc)


@pytest.mark.parametrize("kind", CONVERTERS)
def test_every_kind_of_frame_and_a_dot_give_the_same_fits(data, kind):
    frame = CONVERTERS[kind](data[["x", "region", *OUTCOMES]])
    expected = jb.fit_outcomes("~ x + region", data, OUTCOMES).tidy()
    assert_same_table(jb.fit_outcomes("~ .", frame, OUTCOMES).tidy(), expected)


def test_counts_fractions_and_named_events_are_outcomes(data):
    rows = data.assign(k2=(data.m - data.k).where(data.index % 3 > 0), rest=1 - data.share)
    rows = rows.assign(
        arm=np.where(data.y, "case", "control"), arm2=np.where(data.flag, "case", "x")
    )
    for names, options in [
        (["k", "k2"], {"trials": "m"}),
        (["share", "rest"], {}),
        (["arm", "arm2"], {"event": "case"}),
    ]:
        fits = jb.fit_outcomes("~ x", rows, names, **options)
        for i, name in enumerate(names):
            assert_member_matches(fits, i, jb.fit(f"{name} ~ x", rows, **options))


def test_an_empty_outcome_is_invalid_and_names_select_members(data):
    fits = jb.fit_outcomes("~ x", data.assign(empty=np.nan), ["y", "empty", "text"])
    assert fits.status.tolist() == ["converged", "invalid", "converged"]
    assert "total weight 0" in fits.errors[1]
    assert_allclose(pickle.loads(pickle.dumps(fits))[["text", "y"]].coef, fits.coef[[2, 0]])
    with pytest.raises(jb.InputError, match="no outcome 'txt'"):
        fits["txt"]


@pytest.mark.parametrize(
    ("formula", "outcomes", "message"),
    [
        ("y ~ x", ["y"], "has a left side"),
        ("~ x", [], "at least one"),
        ("~ x", ["y", "y"], "only once"),
        ("~ x", ["y", "absent"], "no column 'absent'"),
        ("~ x", ["y", "k"], "'k' has more than two values"),
        ("~ x", ["y", "share"], "'share' is fractional and 'y' is binary"),
        ("~ x", ["share", "y"], "'share' is fractional and 'y' is binary"),
    ],
)
def test_invalid_arguments_get_an_error_with_the_cause(data, formula, outcomes, message):
    with pytest.raises(jb.InputError, match=message):
        jb.fit_outcomes(formula, data, outcomes)
