"""Fitting a design: count each problem's levels, mask the terms that it lacks, and solve."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.operand import MaskedFeatures, View
from gramfit._passes.records import join_classes
from gramfit._solvers.columns import solve_factor
from gramfit._solvers.design import Design, empty_features, empty_levels, terms_holding
from gramfit._solvers.driver import distinct_factor, solve
from gramfit._solvers.ridge_path import solve_sharing
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._sums.centering import feature_sums
from gramfit._sums.factor import Factor, with_columns
from gramfit._sums.merging import rescaled
from gramfit._types import Array


def find_empty_levels(design: Design, counts: Array, n_obs: Array, bk: Backend) -> Any:
    """Read the counts of the levels back, and return the empty ones (levels, B) or None."""
    if counts is None or not design.categories:
        return None
    return empty_levels(bk.to_numpy(counts), bk.to_numpy(n_obs), design.categories)


def _counts_levels(design: Design) -> bool:
    return design.may_have_empty_levels and bool(design.categories)


def whole_factor(task: Task, design: Design) -> Factor:
    """Reduce rows to the factor of the basis and a constant, with the counts of their levels."""
    factor = distinct_factor(task._replace(basis=task.basis.with_constant))
    return factor._replace(counts=feature_sums(task.rows)[0]) if _counts_levels(design) else factor


def _with_mask(task: Task, design: Design, empty: Any) -> tuple[Task, Any]:
    """Return the features (features, B) to read as 0, and a task that knows how many terms go."""
    masked = design.masked_features(empty, task.is_penalized)
    n_masked = terms_holding(masked, task.basis).sum(axis=0)
    return task._replace(n_masked=task.bk.constant(n_masked)), masked


def _masked_factor(whole: Factor, masked: Any, basis: Basis, bk: Backend) -> Factor:
    """Return the factor as if some features (features, B), and so their terms, were 0."""
    xp, scaling, terms = bk.xp, whole.scaling, bk.from_numpy(terms_holding(masked, basis))
    plain = scaling._replace(center=xp.where(bk.from_numpy(masked), 0.0, scaling.center))
    whole = rescaled(whole, plain, basis=basis, bk=bk)
    emptied = with_columns(whole, xp.where(terms, 0.0, whole.upper), bk)
    return emptied._replace(sizes=xp.where(terms, 0.0, whole.sizes))


def solve_whole(task: Task, whole: Factor, design: Design) -> Solution:
    """Fit a design by the factor of its basis and a constant."""
    bk, empty = task.bk, find_empty_levels(design, whole.counts, whole.n_obs, task.bk)
    if empty is not None:
        task, masked = _with_mask(task, design, empty)
        whole = _masked_factor(whole, masked, task.basis.with_constant, bk)
    return design.finished(solve_factor(task, whole, design, empty), empty, task.penalty, bk)


def solve_rows(
    task: Task, design: Design, solver: Callable[[Task], Solution] = solve_sharing
) -> Solution:
    """Fit a design to rows that are at hand. Only a plain design can take another `solver`."""
    bk, rows, count = task.bk, task.rows, task.n_problems
    if not design.is_plain:
        return solve_whole(task, whole_factor(task, design), design)._replace(pending=None)
    empty = find_empty_levels(design, *feature_sums(rows), bk) if _counts_levels(design) else None
    if empty is None:
        return solver(task)
    task, masked = _with_mask(task, design, empty)
    # The indicators of empty levels are 0 already, and kernels can read such rows as they lie.
    must_mask = (masked & ~empty_features(empty, design.categories, len(masked))).any(axis=0)
    must_mask = np.broadcast_to(
        must_mask if solver in (solve, solve_sharing) else must_mask.any(), count
    )

    def solved(ids: Any) -> Solution:
        part = task.select(ids)
        if must_mask[ids[0]]:
            x = MaskedFeatures(part.rows.x, masked[:, ids % masked.shape[-1]], len(ids))
            part = part._replace(given_rows=part.rows._replace(x=View(x, range(x.count))))
        return solver(part)

    classes = [ids for kind in (False, True) if len(ids := np.flatnonzero(must_mask == kind))]
    parts = [
        _with_square_inv_cholesky(solved(ids), bk) if len(classes) > 1 else solved(ids)
        for ids in classes
    ]
    return design.finished(join_classes(parts, classes, bk), empty, task.penalty, bk)


def _with_square_inv_cholesky(solution: Solution, bk: Backend) -> Solution:
    """Spell out the one row of NaN that a wide problem has, so that others can be joined to it."""
    shape = (solution.coef.shape[0], *solution.inv_cholesky.shape[1:])
    return solution._replace(inv_cholesky=bk.xp.broadcast_to(solution.inv_cholesky, shape))
