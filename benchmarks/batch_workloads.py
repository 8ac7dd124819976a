"""The batch workloads: their data, their jaxbin call and the verification of their members."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from problems import Problem, make_problem, solve_reference
from scipy import sparse
from scipy.special import expit, ndtr

import jaxbin as jb

# The number of members compared with their reference solution in every timed run.
VERIFIED_MEMBER_COUNT = 24


class BatchSpec(NamedTuple):
    member_count: int
    row_count: int
    column_count: int  # Includes the intercept.
    link: str = "logit"


class Workload:
    """A batch of fits.

    Subclasses define `run_jaxbin()`, which returns `coef` and `se` (or None) with one row for each
    member, and `get_problem(member_index)`, which returns one member as a `Problem`.
    """

    first_members = range(VERIFIED_MEMBER_COUNT)  # The members verified for a peer.

    def __init__(self, spec):
        self.spec, self.rng = spec, np.random.default_rng(0)
        self.cdf = expit if spec.link == "logit" else ndtr
        self.coef = self.rng.standard_normal(spec.column_count) / np.sqrt(spec.column_count)

    def make_verifier(self, member_indices):
        """Return `verify(coef, se)` for these members. `coef` may hold only the last columns."""
        references = {index: solve_reference(self.get_problem(index)) for index in member_indices}

        def verify(coef, se, allow_expected=False):
            column_count = np.shape(coef)[1]
            return all(
                reference.select_last(column_count).verify(
                    coef[index], None if se is None else se[index], allow_expected
                )
                for index, reference in references.items()
            )

        return verify


class ManyWorkload(Workload):
    """`fit_many`. With `with_separation`, every twentieth member is completely separated."""

    kind = "many"

    def __init__(self, spec, with_separation=False):
        super().__init__(spec)
        self.X = self.rng.standard_normal((spec.member_count, spec.row_count, spec.column_count))
        self.X[..., 0] = 1
        eta = self.X @ self.coef
        self.y = (self.rng.random(eta.shape) < self.cdf(eta)).astype(float)
        self.separated_mask = (np.arange(spec.member_count) % 20 == 7) & with_separation
        self.y[self.separated_mask] = eta[self.separated_mask] > self.coef[0]

    def run_jaxbin(self):
        fits = jb.fit_many(self.X, self.y, link=self.spec.link, progress=False)
        if not np.array_equal(fits.status == "separated", self.separated_mask):
            raise AssertionError("The members with status 'separated' are not the expected ones.")
        return fits.coef, fits.se

    def make_verifier(self, member_indices):
        return super().make_verifier([i for i in member_indices if not self.separated_mask[i]])

    def get_problem(self, member_index):
        return Problem(self.spec.link, self.X[member_index], self.y[member_index])


class GroupsWorkload(ManyWorkload):
    """`fit_by` on the data of `ManyWorkload`, as a frame with shuffled rows."""

    def __init__(self, spec):
        super().__init__(spec)
        frame = pd.DataFrame(self.X[..., 1:].reshape(-1, spec.column_count - 1)).add_prefix("x")
        groups = np.repeat(range(spec.member_count), spec.row_count)
        self.frame = frame.assign(y=self.y.ravel(), group=groups).sample(frac=1, random_state=0)

    def run_jaxbin(self):
        fits = jb.fit_by("y ~ .", self.frame, "group", link=self.spec.link, progress=False)
        return fits.coef, fits.se


class BootstrapWorkload(Workload):
    """A fit and its bootstrap. `get_problem` uses the weights of the latest `run_jaxbin`."""

    kind = "bootstrap"

    def __init__(self, spec):
        super().__init__(spec)
        self.problem = make_problem(spec.row_count, spec.column_count, spec.link)

    def run_jaxbin(self):
        fit = jb.fit_arrays(self.problem.X, self.problem.y, link=self.spec.link)
        self.result = fit.bootstrap(self.spec.member_count, seed=0, progress=False)
        self.result.se  # noqa: B018  Computing this property is part of the timed work.
        return self.result.coef, None

    def get_problem(self, member_index):
        counts = self.result.weights(member_index).astype(int)
        row_indices = np.repeat(np.arange(self.spec.row_count), counts)
        return Problem(self.spec.link, self.problem.X[row_indices], self.problem.y[row_indices])


class ScanWorkload(Workload):
    """`scan` over int8 genotypes with allele frequency 0.3."""

    kind = "scan"

    def __init__(self, spec):
        super().__init__(spec)
        self.problem = make_problem(spec.row_count, spec.column_count - 1, spec.link)
        self.frame = pd.DataFrame(self.problem.X[:, 1:]).add_prefix("c").assign(y=self.problem.y)
        allele_shape = 2, spec.row_count, spec.member_count
        self.candidates = (self.rng.random(allele_shape, np.float32) < 0.3).sum(0, np.int8)

    def run_jaxbin(self):
        table = jb.scan("y ~ .", self.frame, self.candidates, link=self.spec.link, progress=False)
        return table[["estimate"]].to_numpy(), table[["std_error"]].to_numpy()

    def get_problem(self, member_index):
        X = np.c_[self.problem.X, self.candidates[:, member_index]]
        return Problem(self.spec.link, X, self.problem.y)


class GenotypesWorkload(ScanWorkload):
    """`scan` with 10% events, and allele frequencies that are log-uniform from 0.0005 to 0.5."""

    def __init__(self, spec, test="lr", is_sparse=False):
        Workload.__init__(self, spec)
        X = make_problem(spec.row_count, spec.column_count - 1).X
        y = 1.0 * (X[:, 1:] @ self.coef[2:] / 2 - 2.3 > self.rng.logistic(size=len(X)))
        self.problem, self.test = Problem(spec.link, X, y), test
        self.frame = pd.DataFrame(X[:, 1:]).add_prefix("c").assign(y=y)
        frequencies = np.exp(self.rng.uniform(np.log(0.0005), np.log(0.5), spec.member_count))
        alleles = self.rng.random((2, len(X), spec.member_count), np.float32) < frequencies
        self.candidates = alleles.sum(0, np.int8)
        self.argument = sparse.csc_array(self.candidates) if is_sparse else self.candidates

    def run_jaxbin(self):
        self.result = table = jb.scan("y ~ .", self.frame, self.argument, self.test, progress=False)
        if self.test == "score":
            return table[["statistic"]].to_numpy(), None
        return table[["estimate"]].to_numpy(), table[["std_error"]].to_numpy()

    def make_verifier(self, member_indices):
        if self.test != "score":
            return super().make_verifier([i for i in member_indices if not self.result.firth[i]])
        X, y = self.problem.X, self.problem.y
        p = expit(X @ solve_reference(self.problem).coef)
        columns, root_weights = self.candidates[:, member_indices], np.sqrt(p * (1 - p))[:, None]
        information = np.linalg.lstsq(X * root_weights, columns * root_weights)[1]
        expected = ((y - p) @ columns) ** 2 / information
        return lambda statistic, _: np.allclose(statistic[member_indices, 0], expected, rtol=1e-6)


class StudyWorkload(Workload):
    """`study` and its summary. `get_problem` uses the draws of the latest `run_jaxbin`."""

    kind = "study"

    def run_jaxbin(self):
        member_count, row_count, column_count, link = self.spec
        self.result = jb.study(
            self.coef, row_count, member_count, link=link, seed=0, progress=False
        )
        self.result.summary()
        table = self.result.replicates
        return tuple(
            table[name].to_numpy().reshape(-1, column_count) for name in ("estimate", "std_error")
        )

    def get_problem(self, member_index):
        frame = self.result.data(member_index)
        X = np.c_[np.ones(len(frame)), frame.drop(columns="y")]
        return Problem(self.spec.link, X, frame.y.to_numpy(float))
