"""The normal equations for a category of many levels, with no matrix of levels by levels.

Indicators that are not centred share no rows, so their Gram matrix D is diagonal. With the other
terms' Gram matrix G, and their sums C in each level, the whole Gram matrix and its inverse Cholesky
factor are

    [ D  C' ]        [ D^(-1/2)     0 ]
    [ C  G  ]  and   [ -V C D^(-1)  V ]

Here V is the inverse Cholesky factor of G - C D^(-1) C', which is the Gram matrix within the
levels. This is the usual factorization in another order, so the same tests judge its errors.
"""

from gramfit._solvers.normal import SolvedSystem, next_stage
from gramfit._solvers.solution import LevelInverse, Solution, Stage, all_ok, code, solve_with
from gramfit._solvers.task import Task
from gramfit._status import Method
from gramfit._sums.absorbed import Absorbed
from gramfit._sums.centering import Preconditioner
from gramfit._sums.moments import sum_moments
from gramfit._sums.rounding import SummationError
from gramfit.kernels._algebra import diagonal, sum_squares
from gramfit.kernels._cholesky import invert_cholesky


def solve_fixed_effects(
    task: Task, choice: Preconditioner, error: SummationError
) -> Solution | None:
    """Solve in a guessed basis, or return None if the problem needs the whole Gram matrix."""
    bk, xp, basis = task.bk, task.bk.xp, task.basis
    if choice.dependent is not None or not basis.intercept:
        return None
    if not (split := Absorbed.of(task.rows, basis)):
        return None
    scaling = split.with_plain_indicators(choice.scaling)
    grams, xty_by_level, yy, n_obs = split.moments_by_level(scaling, sum_moments)
    grams, yy = grams[:, :, 0, :], xp.sum(yy, axis=-1)
    # The baseline comes first. It has no indicator, so nothing is taken from its Gram matrix.
    weights, sums = grams[0, 0, 1:], grams[0, :, 1:]
    means = sums / weights
    within = grams[..., 0] + xp.sum(grams[..., 1:] - sums[:, None, :] * means, axis=-1)
    inner, totals = invert_cholesky(within, xp), xp.sum(grams, axis=-1, keepdims=True)
    inv_cholesky = LevelInverse(
        split.in_order(inner.T, -(inner @ means).T).T[..., None],
        split.in_order(xp.zeros_like(totals[0, ...]), 1 / xp.sqrt(weights[:, None])),
    )
    own = split.in_order(diagonal(totals, xp), weights[:, None])
    first_row = split.in_order(totals[0, ...], weights[:, None])
    xty = split.in_order(xp.sum(xty_by_level, axis=-1), xty_by_level[0, :, 1:].T)

    coef, explained = solve_with(inv_cholesky, xty, xp)
    rss, tss = yy - explained, yy - xty[0, :] ** 2 / own[0, :]
    inflated = (sum_squares(inv_cholesky.rows, xp) + inv_cholesky.diagonal**2) * own
    solved = SolvedSystem(coef, inflated, own, own, first_row, yy, tss, rss)
    given = solved, Preconditioner(scaling), None, task.rounding, error
    pending = next_stage(*given, guessed=True, basis=basis, goal=task.goal, bk=bk)
    if bk.any_true(pending == int(Stage.MEASURED)):
        return None
    n_obs = xp.sum(n_obs[:1, :], axis=-1, dtype=bk.int_dtype)
    rank, method = bk.full((1,), basis.size, bk.int_dtype), code(Method.NORMAL, bk)
    return Solution(scaling, coef, inv_cholesky, rss, tss, n_obs, rank, all_ok(bk), method, pending)
