"""Iterative refinement: correcting coefficients by their residuals on the rows."""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._fusing.launch import fusable
from gramfit._solvers.estimates import lacks_digits
from gramfit._solvers.solution import Solution, Stage, code, recode, solve_with
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import LARGEST_STEP, WORTH_EXTENDING
from gramfit._status import Method
from gramfit._sums.residuals import (
    Residuals,
    residual_squares,
    sum_extended_residuals,
    sum_residuals,
)
from gramfit._sums.rounding import holds_short_numbers, repeats_whole_rows
from gramfit._sums.scaling import penalty_root
from gramfit._types import Array
from gramfit.kernels._algebra import apply, apply_transposed, dot_over_terms, sum_squares

_EXTENDED_STEPS = 2


@fusable
@compiled
def _corrected(
    solution: Solution, sums: Residuals, ridge: Array | None, *, basis: Basis, bk: Backend
) -> tuple[Array, Array, Array]:
    """Return the coefficients after one Newton step, their RSS, and the step's squared length."""
    xp = bk.xp
    if ridge is None:
        step, moved = solve_with(solution.inv_cholesky, sums.xtr, xp)
        return solution.coef + step, sums.rss - moved, moved
    root = penalty_root(solution.scaling, ridge, basis, bk)
    pull = apply_transposed(root, apply(root, solution.coef, xp), xp)
    step, moved = solve_with(solution.inv_cholesky, sums.xtr - pull, xp)
    curvature = moved - sum_squares(apply(root, step, xp), xp)
    return (
        solution.coef + step,
        sums.rss - 2 * dot_over_terms(step, sums.xtr, xp) + curvature,
        moved,
    )


def refine(task: Task, solution: Solution) -> Solution:
    """Correct a slab's coefficients by one step, and take its sums of squares from the rows."""
    bk, xp, basis, scaling = task.bk, task.bk.xp, task.basis, solution.scaling
    # Mixed features have rounded already, so more bits in their residuals would gain nothing.
    rounds_alike = scaling.shape.mixing is None and repeats_whole_rows(task.rows)
    summed = sum_extended_residuals if rounds_alike else sum_residuals
    sums = summed(task.rows, scaling, solution.coef, basis)
    coef, rss, moved = _corrected(solution, sums, task.ridge, basis=basis, bk=bk)
    # The step's own error is that of the inverse, which must not swamp what is left.
    pending = recode(code(Stage.DONE, bk), ~(rss >= task.goal.inverse * moved), Stage.RECOUNT, bk)
    if not task.goal.for_factor and task.ridge is None and scaling.shape.mixing is None:
        # Only on short numbers, such as whole ones, can the scaled coefficients be exact.
        cancels = lacks_digits(coef, bk.eps * xp.abs(coef), scaling, WORTH_EXTENDING, basis, bk)
        pending = recode(pending, cancels & holds_short_numbers(task.rows), Stage.EXTEND, bk)
    pending = recode(pending, ~(moved <= LARGEST_STEP**2 * solution.tss), Stage.QR, bk)
    return solution._replace(coef=coef, rss=rss, method=code(Method.REFINED, bk), pending=pending)


def recount(task: Task, solution: Solution) -> Solution:
    """Take a slab's residual sums of squares straight from the rows."""
    rss = residual_squares(task.rows, solution.scaling, solution.coef, task.basis)
    return solution._replace(rss=rss, pending=code(Stage.DONE, task.bk))


def extend(task: Task, solution: Solution) -> Solution:
    """Refine a slab with residuals of about 20 more bits, where the steps shrink."""
    xp, coef, steps = task.bk.xp, solution.coef, []
    for _ in range(_EXTENDED_STEPS):
        sums = sum_extended_residuals(task.rows, solution.scaling, coef, task.basis)
        so_far = solution._replace(coef=coef)
        coef, _, moved = _corrected(so_far, sums, task.ridge, basis=task.basis, bk=task.bk)
        steps.append((moved, sums.rss))
    (first, rss_before), (last, rss) = steps[0], steps[-1]
    diverges = (last > first) & (last > task.goal.coef**2 * solution.tss)
    solution = solution._replace(
        coef=xp.where(diverges, solution.coef, coef), rss=xp.where(diverges, rss_before, rss)
    )
    return solution._replace(pending=code(Stage.DONE, task.bk))
