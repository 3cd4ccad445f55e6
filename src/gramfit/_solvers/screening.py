"""Dependent terms in a large design, found without QR.

The Gram matrix shows which terms may be dependent, but only to half the digits. One pass over the
rows then shows whether they are.
"""

import numpy as np

from gramfit._devices import Backend
from gramfit._passes.records import pick
from gramfit._solvers.noise import noise_of, rounding_floor
from gramfit._solvers.normal import solve_normal
from gramfit._solvers.solution import Solution, Stage, factor_of, solve_with
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import CLEAR_OF_NOISE, SUSPECT
from gramfit._sums.centering import Choice
from gramfit._sums.factor import Factor
from gramfit._sums.moments import Moments
from gramfit._sums.residuals import sum_residuals
from gramfit._sums.resolution import resolution_of
from gramfit._sums.rounding import SummationError
from gramfit._types import Array
from gramfit.kernels._algebra import batch_first, batch_last, diagonal, nonzero, sum_squares
from gramfit.kernels._cholesky import invert_cholesky

# Added to the diagonal, this keeps a dependent term's pivot above rounding and below the next.
_LIFT = 1e-12


def _suspects(gram: Array, bk: Backend) -> Array:
    """Tell which terms (p, B) add almost nothing to the earlier ones."""
    xp, squares = bk.xp, nonzero(diagonal(gram, bk.xp), bk.xp)
    lifted = gram + _LIFT * squares * bk.eye(gram.shape[0])[..., None]
    whitener = batch_last(invert_cholesky(batch_first(lifted, xp), xp), xp)
    return SUSPECT * squares * diagonal(whitener, xp) ** 2 > 1


def _vanish_on_rows(task: Task, solution: Solution, factor: Factor) -> bool:
    """Tell whether a random sum of the relations is within its rounding of zero."""
    bk, xp, basis, blind = task.bk, task.bk.xp, task.basis, solution.blind
    sums = sum_residuals(
        task.rows.select(range(1)), pick(factor.scaling, range(1), bk), blind, basis, with_y=False
    )
    # The Gram matrix left a little of the kept terms in the relations.
    left = xp.abs(sums.rss - solve_with(solution.whitener, sums.projected, xp)[1])
    floor = rounding_floor(factor.n_obs, 0, basis, bk)
    noise = noise_of(factor._replace(sizes=None), task.rounding, floor, basis, bk)
    allowed = sum_squares(blind * (noise.own + noise.given), xp)
    real = xp.min(xp.where(solution.dropped, xp.abs(blind) * noise.expected, xp.inf), axis=0)
    return bool(bk.to_numpy((left <= allowed) & (allowed * CLEAR_OF_NOISE**2 < real * real)).all())


def screen(task: Task, choice: Choice, moments: Moments, error: SummationError) -> Solution | None:
    """Return the fit with no ridge and its factor, if dependent terms were all that was wrong."""
    bk, goal = task.bk, task.goal._replace(inverse=task.goal.coef, for_factor=True)
    suspects = _suspects(moments.gram, bk)
    if not bk.to_numpy(suspects).any():
        return None
    solution = solve_normal(
        moments,
        choice._replace(dependent=suspects),
        None,
        task.rounding,
        error,
        guessed=True,
        basis=task.basis,
        goal=goal,
        bk=bk,
    )
    pending = bk.to_numpy(solution.pending)
    if not np.isin(pending, (Stage.DONE, Stage.REFINE)).all():
        return None
    factor = factor_of(solution, bk=bk)._replace(resolution=resolution_of(task.rows, task.rounding))
    return solution._replace(factor=factor) if _vanish_on_rows(task, solution, factor) else None
