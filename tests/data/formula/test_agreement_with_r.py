"""Random formulas give the same model as R. `tests/reference/formulas.R` generates them."""

import json
import re

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxbin as jb
from tests.support import REFERENCE_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore::jaxbin.SeparationWarning")
EXPECTED = json.loads((REFERENCE_DIRECTORY / "formulas.json").read_text())
PANDAS_FRAME = pd.read_csv(REFERENCE_DIRECTORY / "formulas.csv")
POLARS_FRAME = pl.read_csv(REFERENCE_DIRECTORY / "formulas.csv", null_values="NA")
FRAMES = [PANDAS_FRAME, POLARS_FRAME, pa.table(POLARS_FRAME.to_arrow())]
MISSING_MARGIN_ERROR = re.compile(r"without .*, and R and Python then fit different models")


def test_random_formulas_give_the_rank_row_count_and_loglik_of_r():
    mismatches, error_count = [], 0
    for index, model in enumerate(EXPECTED["models"]):
        try:
            fit = jb.fit(model["formula"], FRAMES[index % 3])
        except jb.InputError as error:
            error_count += 1
            if not MISSING_MARGIN_ERROR.search(str(error)):
                mismatches.append((model, str(error)))
            continue
        expected = model["rank"], model["nobs"], pytest.approx(model["loglik"], abs=1e-6)
        if (fit.rank, fit.nobs, fit.loglik) != expected:
            mismatches.append((model, (fit.rank, fit.nobs, fit.loglik)))
    assert not mismatches
    assert error_count <= 0.05 * len(EXPECTED["models"])


def test_new_rows_are_encoded_like_the_fitted_rows():
    """The new rows come from another library, in another order, and lack most levels."""
    rows = [7, 3, 11, 250, 4]
    for index, model in enumerate(EXPECTED["models"][:200]):
        try:
            fit = jb.fit(model["formula"], FRAMES[index % 3])
        except jb.InputError:
            continue
        expected = fit.predict().to_numpy()[rows]
        actual = fit.predict(PANDAS_FRAME.iloc[rows] if index % 3 else POLARS_FRAME[rows])
        assert_allclose(actual, expected, rtol=1e-9, err_msg=model["formula"])


@pytest.mark.parametrize("basis", EXPECTED["bases"], ids=lambda basis: basis["term"])
def test_coefficients_and_extrapolation_match_r(basis):
    fit = jb.fit(f"y ~ {basis['term']}", PANDAS_FRAME)
    assert_allclose(fit.coef, basis["coef"], rtol=1e-6, atol=1e-8)
    assert_allclose(fit.predict(EXPECTED["new_rows"], "link"), basis["predictor"], rtol=1e-6)
