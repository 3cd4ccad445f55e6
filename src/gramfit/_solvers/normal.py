"""The fast path: a Cholesky solve of the moments, and an estimate of its error."""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._solvers.solution import (
    Goal,
    Solution,
    Stage,
    all_ok,
    code,
    inverse_trace,
    mark_empty,
    mark_unrepresentable,
    near_rounding,
    penalty_root,
    recode,
)
from gramfit._solvers.task import Task
from gramfit._status import Method
from gramfit._sums.moments import Moments, sum_moments
from gramfit._sums.rounding import RANDOM_ROUNDING, summation_error
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    batch_first,
    batch_last,
    diagonal,
    dot_over_terms,
    outer_over_rows,
)
from gramfit.kernels.normal_equations import solve_moments

# Past this ratio of y's sum of squares to its centred one, the centre was a poor guess.
_OFF_CENTRE = 1e3


def _penalty(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    # Problems that share a scaling share the matrix for a ridge of 1.
    root = penalty_root(scaling, bk.full((1,), 1.0), basis, bk)
    if not (basis.crossed and basis.intercept):
        return root * root * ridge
    columns = bk.xp.permute_dims(root, (1, 2, 0))
    return batch_last(
        batch_first(outer_over_rows(columns, columns, bk.xp), bk.xp) * ridge[:, None, None], bk.xp
    )


def _in_range(moments: Moments, squared_norms: Array, scaling: Scaling, bk: Backend) -> Array:
    """Tell where unscaled sums kept clear of overflow and underflow."""
    xp = bk.xp
    large = float(bk.limits.max) ** 0.6
    terms_fit = xp.all((squared_norms < large) & (squared_norms > 1 / large), axis=0)
    # A y that equals its centre is truly constant, unless it is so small that squares vanish.
    y_size = moments.yy + scaling.y_center**2 * squared_norms[0, :]
    return terms_fit & (moments.yy < large) & (y_size > 1 / large)


@compiled
def solve_normal(
    moments: Moments,
    scaling: Scaling,
    ridge: Array,
    rounding: Array,
    entry_error: Array = RANDOM_ROUNDING,
    *,
    basis: Basis,
    goal: Goal,
    bk: Backend,
) -> Solution:
    """Solve the normal equations, and say in `pending` what each problem still needs.

    `entry_error` is a moment's error, in units of eps times the norms of its two columns.
    """
    xp = bk.xp
    gram, cross, yy, n_obs = moments
    system = gram if ridge is None else gram + _penalty(scaling, ridge, basis, bk)
    coef, explained, whitener = solve_moments(batch_first(system, xp), cross.T, xp)
    coef, whitener = coef.T, batch_last(whitener, xp)
    if ridge is None:
        rss = yy - explained
    else:
        rss = yy - dot_over_terms(coef, 2 * cross - apply(gram, coef, xp), xp)
    tss = yy - cross[0, :] ** 2 / gram[0, 0, :] if basis.intercept else yy

    # Rounding in the sums acts as noise of size eps * sqrt(size) on the right-hand side.
    own_norms = diagonal(gram, xp)
    norms = own_norms if ridge is None else diagonal(system, xp)
    trace = inverse_trace(whitener, norms, bk)
    sizes = norms * coef * coef
    size = yy + xp.sum(sizes, axis=0)
    # The intercept only makes up for the centre of y, so it is no part of the yardstick.
    yardstick = size - (yy - tss + sizes[0, :]) if basis.intercept else size
    gram_error = entry_error * bk.eps * trace
    accurate = gram_error**2 * size <= goal.coef**2 * yardstick
    if goal.rss is not None:
        accurate = accurate & (entry_error * bk.eps * size <= goal.rss * rss)

    doubtful = near_rounding(trace, norms, scaling, rounding, basis, bk)
    if ridge is not None:
        doubtful = doubtful & (ridge == 0)
    sound = (gram_error <= max(goal.refinable, goal.coef)) & ~doubtful & (yy <= _OFF_CENTRE * tss)
    guessed = scaling.scale is None
    if guessed:
        sound = sound & _in_range(moments, norms, scaling, bk)
    if guessed and ridge is not None and basis.intercept:
        # A ridge hides a constant column from the trace, and only an exact centre makes it zero.
        along_ones = gram[0, 1:, :] ** 2 / gram[0, 0, :]
        sound = sound & xp.all(along_ones <= (1 - 1 / _OFF_CENTRE) * own_norms[1:, :], axis=0)

    pending = recode(
        code(Stage.DONE, bk), ~accurate, Stage.QR if goal.thorough else Stage.REFINE, bk
    )
    retry = guessed and not goal.thorough
    pending = recode(pending, ~sound, Stage.MEASURED if retry else Stage.QR, bk)
    if guessed:
        pending = recode(pending, ~xp.isfinite(yy + xp.sum(own_norms, axis=0)), Stage.CHECK, bk)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    return Solution(
        scaling, coef, whitener, rss, tss, n_obs, rank, all_ok(bk), code(Method.NORMAL, bk), pending
    )


def fit_normal(task: Task, scaling: Scaling) -> Solution:
    """Fit a slab by the normal equations."""
    rows, basis, goal, bk = task.rows, task.basis, task.goal, task.bk
    moments = sum_moments(rows, scaling, basis)
    # A thorough goal leaves room for the worst case already.
    error = RANDOM_ROUNDING if goal.thorough else summation_error(rows, scaling, basis)
    solution = solve_normal(
        moments, scaling, task.ridge, task.rounding, error, basis=basis, goal=goal, bk=bk
    )
    return mark_unrepresentable(mark_empty(solution, bk) if rows.weighted else solution, basis, bk)
