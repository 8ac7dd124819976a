"""Rejects the formulas whose interactions R and formulaic encode as different models.

R codes a factor by contrasts if the remainder of its term is a subset of an earlier term, even if
that term does not span the remainder, as `x:z` does not span `x` in `x:z + x:g`. R's model then
depends on the baseline level, and has a smaller column space than formulaic's.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from jaxbin.errors import InputError

type Term = tuple[str, ...]


def require_same_span_as_r(terms: Sequence[Term], categorical: Collection[str]) -> None:
    """Raise if R's coding of `terms` would span a smaller column space than formulaic's.

    Args:
        terms: The factor names of each term, in order of degree. The intercept is the empty tuple.
        categorical: Names of the factors whose full-rank coding spans the intercept.
    """
    # A term spans one subspace for each subset of its factors that have a full-rank coding. A
    # subspace is identified by the factors that remain when that subset is dropped.
    spanned_by_r: set[frozenset[str]] = set()
    required: dict[frozenset[str], Term] = {}
    terms_by_factor: dict[str, list[frozenset[str]]] = defaultdict(list)
    replaces_intercept = () not in terms
    for term in terms:
        term_categoricals, factors = [name for name in term if name in categorical], frozenset(term)
        full_rank_in_r = []
        for name in term_categoricals:
            margin = factors - {name}
            earlier = min((terms_by_factor[other] for other in margin), key=len, default=[margin])
            if replaces_intercept or not any(margin <= earlier_term for earlier_term in earlier):
                full_rank_in_r.append(name)
            replaces_intercept = False
        spanned_by_r.update(_list_subspaces(factors, full_rank_in_r))
        for subspace in _list_subspaces(factors, term_categoricals):
            required.setdefault(subspace, term)
        for name in term:
            terms_by_factor[name].append(factors)
    for subspace, term in required.items():
        if subspace not in spanned_by_r:
            missing_term = ":".join(name for name in term if name in subspace) or "1"
            raise InputError(
                f"The formula has the term {':'.join(term)!r} without {missing_term!r}, and R and "
                f"Python then fit different models. Add {missing_term} to the formula."
            )


def _list_subspaces(factors: frozenset[str], droppable: list[str]) -> Iterator[frozenset[str]]:
    """Yield `factors` without each subset of `droppable`."""
    for drop_count in range(len(droppable) + 1):
        yield from (factors.difference(dropped) for dropped in combinations(droppable, drop_count))
