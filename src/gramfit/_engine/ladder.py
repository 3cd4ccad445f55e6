"""The ladder of methods. Each problem climbs only as far as its error estimate demands.

1. Normal equations about a guessed centre: one pass.
2. The same in measured units, if the guess was poor or the sums left the range of floats.
3. One step of refinement against the rows.
4. QR, and a decomposition where its factor is singular.

The host reads the status codes once per rung, whatever the number of problems or tiles.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gramfit._engine.centering import guess_scaling, measure_scaling
from gramfit._engine.float32 import fit_in_float32
from gramfit._engine.normal import fit_normal
from gramfit._engine.records import patch, pick
from gramfit._engine.residuals import refine
from gramfit._engine.rows import Rows, over_slabs
from gramfit._engine.solution import Goal, Pending, Solution, mark_unrepresentable
from gramfit._engine.summary import Summary, factor_rows, summary_of
from gramfit._engine.triangular import solve_summary
from gramfit._engine.validity import check_finite
from gramfit._engine.wide import fit_wide, is_wide
from gramfit._kernels.basis import Basis, basis_for
from gramfit._types import Array, Indices

_POLISHING_STEPS = 2
_SMALL_FACTOR = 6


class _Climb:
    """The solutions so far, and who waits for which rung."""

    def __init__(self, rows: Rows, ridge: Array, solution: Solution) -> None:
        self.rows, self.ridge, self.solution = rows, ridge, solution
        self._status = rows.bk.to_numpy(solution.status)

    @property
    def done(self) -> bool:
        return bool(self._status.min() >= 0)

    def waiting(self, *stages: Pending) -> Indices:
        """Return the problems at these stages."""
        found = np.zeros(self.rows.n_problems, dtype=bool)
        for stage in stages:
            found |= self._status == stage
        # Targets on one design climb together, so that they keep sharing a large factor.
        _, size, count = self.solution.whitener.shape
        one_matrix = self.rows.shares_design and count == 1 and size > _SMALL_FACTOR
        if one_matrix and stages != (Pending.REFINE,) and found.any():
            found[:] = True
        return np.flatnonzero(found)

    def select(self, ids: Indices) -> Rows:
        return self.rows if len(ids) == self.rows.n_problems else self.rows.select(ids)

    def redo(self, ids: Indices, rung: Callable[[Rows, Array], Solution]) -> None:
        """Replace the solutions of some problems."""
        if len(ids):
            bk = self.rows.bk
            part = rung(self.select(ids), pick(self.ridge, ids, bk))
            self.solution = patch(self.solution, ids, part, self.rows.n_problems, bk)
            self._status = bk.to_numpy(self.solution.status)


def _climb_normal(rows: Rows, ridge: Array, rounding: Array, basis: Basis, goal: Goal) -> _Climb:
    """Take the first three rungs. What is left waits for QR."""
    bk = rows.bk

    def guessed(part: Rows, ridge: Array) -> Solution:
        return fit_normal(part, guess_scaling(part, basis), ridge, rounding, basis, goal)

    def measured(part: Rows, ridge: Array) -> Solution:
        solution = fit_normal(part, measure_scaling(part, basis), ridge, rounding, basis, goal)
        return mark_unrepresentable(solution, basis, bk)

    def refined(part: Rows, ridge: Array, solution: Solution) -> Solution:
        return mark_unrepresentable(refine(part, ridge, solution, basis), basis, bk)

    if basis.n_features < rounding.shape[0]:
        # A constant's sums never meet the features.
        check_finite(rows)
    climb = _Climb(rows, ridge, over_slabs(guessed, rows, basis.size, ridge))
    if climb.done:
        return climb
    if len(ids := climb.waiting(Pending.CHECK)):
        check_finite(climb.select(ids))
    ids = climb.waiting(Pending.CHECK, Pending.RESCALE)
    climb.redo(ids, lambda part, ridge: over_slabs(measured, part, basis.size, ridge))
    ids = climb.waiting(Pending.REFINE)
    climb.redo(
        ids,
        lambda part, ridge: over_slabs(
            refined, part, basis.size, ridge, pick(climb.solution, ids, bk)
        ),
    )
    return climb


def _factor(rows: Rows, basis: Basis) -> Summary:
    return over_slabs(lambda part, _: factor_rows(part, basis), rows, basis.size, None)


def _solve_wide(rows: Rows, ridge: Array, rounding: Array, basis: Basis) -> Solution:
    def rung(part: Rows, ridge: Array, stage: Pending | None = None) -> Solution:
        return over_slabs(
            lambda slab, ridge: fit_wide(
                slab, ridge, rounding, basis, rows.n_rows, stage, all_ridged=all_ridged
            ),
            part,
            math.isqrt(basis.size * rows.n_rows),
            ridge,
        )

    check_finite(rows)
    all_ridged = ridge is not None and bool(rows.bk.to_numpy(ridge).all())
    climb = _Climb(rows, ridge, rung(rows, ridge))
    for stage in (Pending.FACTOR, Pending.DECOMPOSE):
        climb.redo(climb.waiting(stage), partial(rung, stage=stage))
    return climb.solution


def solve(rows: Rows, ridge: Array, rounding: Array, basis: Basis) -> Solution:
    """Fit every problem.

    `ridge` is (1 or B,) or None, and `rounding` (features,) is the input's relative precision.
    """
    if is_wide(rows.n_rows, basis):
        return _solve_wide(rows, ridge, rounding, basis)
    goal = Goal.for_call(rows, basis)

    def polished(part: Rows, ridge: None, solution: Solution) -> Solution:
        for _ in range(_POLISHING_STEPS):
            solution = refine(part, ridge, solution, basis, extended=True)
        return solution

    def by_qr(part: Rows, ridge: Array) -> Solution:
        solution = solve_summary(_factor(part, basis), ridge, rounding, basis, rows.bk)
        if goal.thorough and ridge is None:
            return over_slabs(polished, part, basis.size, None, solution)
        return solution

    if (quick := fit_in_float32(rows, ridge, rounding, basis, goal)) is not None:
        return quick
    climb = _climb_normal(rows, ridge, rounding, basis, goal)
    if not climb.done:
        climb.redo(climb.waiting(Pending.FACTOR), by_qr)
    return climb.solution


def fit_mean(rows: Rows) -> Solution:
    """Fit a constant to y, which gives its mean and its sum of squares however it is scaled."""
    return solve(rows, None, rows.bk.empty((0,)), basis_for(0, 0))


def summarize(rows: Rows, rounding: Array, basis: Basis) -> Summary:
    """Reduce the rows to a summary, by the normal equations wherever that loses nothing."""
    bk = rows.bk
    goal = Goal.for_call(rows, basis)
    if rows.n_rows <= basis.size:
        check_finite(rows)
        return _factor(rows, basis)
    # Refinement mends the coefficients but not the factor, which later merges depend on.
    goal = goal._replace(refinable=0.0)
    climb = _climb_normal(rows, None, rounding, basis, goal)
    ids = climb.waiting(Pending.FACTOR)
    if len(ids) == rows.n_problems:
        return _factor(rows, basis)
    summary = summary_of(climb.solution, bk=bk)
    if not len(ids):
        return summary
    return patch(summary, ids, _factor(rows.select(ids), basis), rows.n_problems, bk)
