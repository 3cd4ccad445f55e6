"""The one driver. Each problem goes from stage to stage only as far as its error estimate asks.

A step solves some problems, and says in `pending` which stage each needs next. The host reads
those codes once for each stage, whatever the number of problems or tiles.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gramfit._passes.finite import check_finite
from gramfit._passes.records import patch, pick
from gramfit._solvers.normal import fit_normal
from gramfit._solvers.refinement import refine
from gramfit._solvers.solution import Solution, Stage, code, factor_of
from gramfit._solvers.task import Task
from gramfit._solvers.triangular import decompose, rounding_floor, solve_as_given, solve_denoised
from gramfit._solvers.wide import fit_wide, is_wide
from gramfit._status import Method
from gramfit._sums.centering import guess_scaling, measure_scaling
from gramfit._sums.factor import Factor, factor_rows

Step = Callable[[Task, Any], Solution]
"""Takes some problems, and their solutions so far if there are any."""

_POLISHING_STEPS = 2
_SMALL_FACTOR = 6


def escalate(task: Task, steps: Mapping[Stage, Step]) -> Solution:
    """Take the first of the steps, and then each one that some problem asks for."""
    bk = task.bk
    solution = next(iter(steps.values()))(task, None)
    while (pending := bk.to_numpy(solution.pending)).any():
        stage = Stage(pending[pending > 0].min())
        ids = np.flatnonzero(np.broadcast_to(pending, task.n_problems) == stage)
        if task.has_one_matrix and task.basis.size > _SMALL_FACTOR and stage != Stage.REFINE:
            # Targets on one design go together, so that they keep sharing a large factor.
            ids = np.arange(task.n_problems)
        so_far = solution if len(ids) == task.n_problems else pick(solution, ids, bk)
        part = steps[stage](task.select(ids), so_far)
        solution = patch(solution, ids, part, task.n_problems, bk)
    return solution._replace(pending=None)


def _slabbed(step: Step) -> Step:
    return lambda task, so_far: task.in_slabs(step, so_far)


@_slabbed
def _guessed(task: Task, _: None) -> Solution:
    return fit_normal(task, guess_scaling(task.rows, task.basis))


@_slabbed
def _measured(task: Task, _: Solution) -> Solution:
    return fit_normal(task, measure_scaling(task.rows, task.basis))


def _checked(task: Task, solution: Solution) -> Solution:
    check_finite(task.rows)
    return _measured(task, solution)


def _factored(task: Task) -> Factor:
    return factor_rows(task.rows, measure_scaling(task.rows, task.basis), task.basis)


def _by_qr(task: Task, _: Solution) -> Solution:
    solution = solve(task._replace(given_rows=None, factor=task.in_slabs(_factored)))
    if task.goal.thorough and task.ridge is None:
        for _step in range(_POLISHING_STEPS):
            solution = task.in_slabs(partial(refine, extended=True), solution)
    return solution._replace(pending=code(Stage.DONE, task.bk))


def _on_factor(solver: Callable[..., Solution], task: Task, _: Solution | None) -> Solution:
    assert task.factor is not None
    floor = rounding_floor(task.factor.n_obs, task.n_merges, task.basis, task.bk)
    return solver(task.factor, task.ridge, task.rounding, floor, basis=task.basis, bk=task.bk)


ON_ROWS: dict[Stage, Step] = {
    Stage.GUESSED: _guessed,
    Stage.CHECK: _checked,
    Stage.MEASURED: _measured,
    Stage.QR: _by_qr,
    Stage.REFINE: _slabbed(refine),
}
ON_FACTOR: dict[Stage, Step] = {
    Stage.QR: _slabbed(partial(_on_factor, solve_as_given)),
    Stage.DENOISE: _slabbed(partial(_on_factor, solve_denoised)),
    Stage.DECOMPOSE: _slabbed(partial(_on_factor, decompose)),
}


def solve(task: Task) -> Solution:
    """Fit every problem."""
    if task.given_rows is None:
        return escalate(task, ON_FACTOR)
    wide = is_wide(task.rows.n_rows, task.basis)
    if wide or task.basis.n_features < task.rounding.shape[0]:
        # Neither these solvers nor a constant's sums would show NaN in the features.
        check_finite(task.rows)
    if not wide:
        return escalate(task, ON_ROWS)
    all_ridged = task.ridge is not None and bool(task.bk.to_numpy(task.ridge).all())
    step = partial(fit_wide, height=task.rows.n_rows, all_ridged=all_ridged)
    return escalate(
        task,
        {s: _slabbed(partial(step, stage=s)) for s in (Stage.MEASURED, Stage.QR, Stage.DECOMPOSE)},
    )


def reduce_to_factor(task: Task) -> Factor:
    """Reduce the rows to a factor, by the normal equations wherever that loses nothing."""
    bk = task.bk
    if task.rows.n_rows <= task.basis.size or task.basis.n_features < task.rounding.shape[0]:
        check_finite(task.rows)
        return task.in_slabs(_factored)
    # Refinement mends the coefficients but not the factor, which later merges depend on.
    task = task._replace(ridge=None, goal=task.goal._replace(refinable=0.0))
    unsolved = {"method": code(Method.QR, bk), "pending": code(Stage.DONE, bk)}
    solution = escalate(task, ON_ROWS | {Stage.QR: lambda _, so_far: so_far._replace(**unsolved)})
    ids = np.flatnonzero(
        np.broadcast_to(bk.to_numpy(solution.method), task.n_problems) == Method.QR
    )
    factor = factor_of(solution, bk=bk)
    return (
        patch(factor, ids, task.select(ids).in_slabs(_factored), task.n_problems, bk)
        if len(ids)
        else factor
    )
