"""Iterative refinement: correcting coefficients by their residuals on the rows."""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._solvers.solution import (
    Solution,
    Stage,
    code,
    mark_unrepresentable,
    penalty_root,
    recode,
    solve_with,
)
from gramfit._solvers.task import Task
from gramfit._status import Method
from gramfit._sums.residuals import Residuals, sum_residuals
from gramfit._types import Array
from gramfit.kernels._algebra import apply, apply_transposed, dot_over_terms, sum_squares


@compiled
def _corrected(
    solution: Solution, sums: Residuals, ridge: Array | None, *, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Return the coefficients after one Newton step, and their residual sum of squares."""
    xp = bk.xp
    if ridge is None:
        step, explained = solve_with(solution.whitener, sums.projected, xp)
        rss = sums.rss - explained
    else:
        root = penalty_root(solution.scaling, ridge, basis, bk)
        pull = apply_transposed(root, apply(root, solution.coef, xp), xp)
        step, explained = solve_with(solution.whitener, sums.projected - pull, xp)
        curvature = explained - sum_squares(apply(root, step, xp), xp)
        rss = sums.rss - 2 * dot_over_terms(step, sums.projected, xp) + curvature
    return solution.coef + step, xp.where(rss < 0, 0.0, rss)


def refine(task: Task, solution: Solution, *, extended: bool = False) -> Solution:
    """Correct a slab's coefficients by one step, and take its sums of squares from the rows."""
    bk, basis = task.bk, task.basis
    sums = sum_residuals(task.rows, solution.scaling, solution.coef, basis, extended=extended)
    coef, rss = _corrected(solution, sums, task.ridge, basis=basis, bk=bk)
    method = recode(solution.method, solution.method == int(Method.NORMAL), Method.REFINED, bk)
    refined = solution._replace(coef=coef, rss=rss, method=method, pending=code(Stage.DONE, bk))
    return mark_unrepresentable(refined, basis, bk)
