"""A new baseline for problems that lack a category's first level.

The other levels then add up to the constant, so the solver drops the last. If that is all, the
model moves the baseline afterwards. If more are dependent, what is dropped follows from the
baseline, and the problem is solved again without that level's terms.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import copied, map_fields, patch
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._sums.factor import Factor, with_columns
from gramfit._sums.merging import rescaled
from gramfit._types import Array, Indices

LEAST_SHARE = 1e-13
"""A level's share of the rows below this is the rounding of a mean."""


def _holding(features: Any, basis: Basis) -> Any:
    """Tell which terms (1 + terms, B) hold any of some features (features, B)."""
    # A factor of -1 is no feature.
    return np.pad(features, [(0, 1), (0, 0)])[basis.factors].any(axis=1)


def _next_levels(means: Any, dropped: Any, categories: Sequence[range], basis: Basis) -> Any:
    """Mark the new baselines (features, B) of the problems that must be solved again."""
    found, again = np.zeros(means.shape, bool), False
    for features in categories:
        own = np.isin(np.arange(len(means)), features)[:, None]
        present = own & (means >= LEAST_SHARE)
        lacks_first = 1 - means[features].sum(axis=0) < LEAST_SHARE
        found |= present & (present.cumsum(axis=0) == 1) & lacks_first
        n_dropped = (dropped & _holding(present, basis)[-len(dropped) :]).sum(axis=0)
        own_terms = _holding(own, basis)
        has_more = n_dropped * len(features) > own_terms.sum()
        # Moving the baseline adds to the terms that the category multiplies, so they must be kept.
        rests = np.isin(np.arange(1 + basis.n_terms), basis.around(features))[:, None]
        has_more |= (dropped & (rests & ~own_terms)[-len(dropped) :]).any(axis=0)
        # With no intercept, the level that is dropped may be another category's.
        again = again | (lacks_first & (has_more | (not basis.intercept)))
    return found & again


def _without(whole: Factor, features: Array, terms: Array, basis: Basis, bk: Backend) -> Factor:
    """Return the factor as if some features (features, B), and so their terms, were 0."""
    xp, scaling = bk.xp, whole.scaling
    plain = scaling._replace(center=xp.where(features, 0.0, scaling.center))
    whole = rescaled(whole, plain, basis=basis, bk=bk)
    emptied = with_columns(whole, xp.where(terms, 0.0, whole.upper), bk)
    return emptied._replace(sizes=xp.where(terms, 0.0, whole.sizes))


def with_next_baselines(
    task: Task,
    solution: Solution,
    categories: Sequence[range],
    means_of: Callable[[], Array],
    factor_of: Callable[[Indices], Factor],
    solver: Callable[[Task, Factor], Solution],
) -> Solution:
    """Solve again those that need it. `factor_of` gives their factor, which has a constant."""
    bk, basis, count = task.bk, task.basis, task.n_problems
    if not categories or solution.dropped is None:
        return solution
    means, dropped = (
        np.broadcast_to(bk.to_numpy(a), (a.shape[0], count)) for a in (means_of(), solution.dropped)
    )
    features = _next_levels(means, dropped, categories, basis)
    if not len(ids := np.flatnonzero(features.any(axis=0))):
        return solution
    terms = bk.from_numpy(_holding(features[:, ids], basis))
    whole = _without(
        factor_of(ids), bk.from_numpy(features[:, ids]), terms, basis.with_constant, bk
    )
    found = solver(task.select(ids), whole)
    # These terms vanish in the factor alone, so rows of that level break no dependence.
    blind = bk.xp.where(terms[int(not basis.intercept) :, :], 0.0, found.blind)
    pending = None if solution.pending is None else found.pending
    # The solution shares its scaling with a factor that may be needed again.
    solution = map_fields(lambda array: copied(array, bk), solution)
    return patch(solution, ids, found._replace(blind=blind, pending=pending), count, bk)
