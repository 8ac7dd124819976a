"""A sample of the random problem families, and a regression case for each bug that they found."""

import numpy as np
import pytest

import jaxbin as jb
from jaxbin.core.newton import TerminationReason
from jaxbin.solvers.convergence_checks import require_maximum
from jaxbin.solvers.recovery import require_column_space
from jaxbin.solvers.solution import EMPTY_LOG
from jaxbin.solvers.state import SolverResult
from tests.support import random_problems


@pytest.mark.parametrize("link", random_problems.LINKS)
@pytest.mark.parametrize("family", [5, 6, 8, 9])
def test_single_and_batched_fits_agree_with_the_oracle(family, link):
    outcomes = [outcome for *_, outcome in random_problems.check_family(family, 12, [link])]
    assert not [outcome for outcome in outcomes if outcome.startswith("wrong")]
    assert {"converged", "separated"} & set(outcomes)


@pytest.mark.parametrize(
    ("link", "family", "member"),
    [
        pytest.param("logit", 1, 39, id="step after the curvature underflows"),
        pytest.param("cloglog", 5, 8, id="standard error set by a tail row"),
        pytest.param("logit", 109, 19, id="tail row in a regrouped member"),
        pytest.param("logit", 37, 27, id="narrow cone of separating directions"),
        pytest.param("logit", 5, 26, id="small separation margin"),
        pytest.param("logit", 95, 16, id="nearly aliased member"),
        pytest.param("logit", 157, 12, id="overshoot to a low-curvature region"),
        pytest.param("loglog", 17, 19, id="maximum far from the start"),
        pytest.param("loglog", 12, 9, id="long steps with no usable Hessian"),
        pytest.param("logit", 56, 15, id="fitted row on a narrow cone boundary"),
        pytest.param("cauchit", 1, 16, id="information ill-conditioned by weights"),
        pytest.param("cauchit", 10, 35, id="predictor rounding above the tolerance"),
    ],
)
def test_previously_failing_problems_are_solved(link, family, member):
    problem = random_problems.make_problem(family, member)
    fits = jb.fit_many(
        **{k: v[None] for k, v in problem.arguments.items()}, link=random_problems.LINKS[link]
    )
    member_result = fits.status[0], fits.coef[0], fits.se[0], fits.predict(scale="link")[0]
    outcomes = dict(
        random_problems.compare_with_reference(
            problem, random_problems.ExactSolution.from_problem(problem), link, member_result
        )
    )
    assert outcomes["single"] == outcomes["batch"]
    assert outcomes["single"] in ("converged", "separated")


def test_flat_term_raises_even_with_large_estimates():
    """The solver result is hard-coded, since rounding decides whether it reaches this maximum."""
    problem, link = random_problems.make_problem(36, 0), random_problems.LINKS["stukel"]
    design = jb.fit_arrays(**problem.arguments, ridge=1)._model.design
    params = np.array([-1.3e7, -2.6e7, -2.3e7, -7.6e6, 2.1e7])

    def check_maximum(last_se):
        inverse = np.diag([3.9e7, 7.9e7, 6.9e7, 2.3e7, last_se]) ** 2
        run = SolverResult(TerminationReason.CONVERGED, params, -0.57, inverse, EMPTY_LOG)
        require_maximum(design, link, design.row_data, require_column_space(design), run, 100)

    check_maximum(3.3e7)
    with pytest.raises(jb.ConvergenceError, match="flat in 'x4'"):
        check_maximum(3.3e11)
