"""The fast path: a Cholesky solve of the moments, and an estimate of its error."""

from gramfit._backends import Backend, kernel
from gramfit._engine.moments import Moments, sum_moments
from gramfit._engine.rows import Rows
from gramfit._engine.scaling import Scaling
from gramfit._engine.solution import (
    Goal,
    Pending,
    Solution,
    all_ok,
    inverse_trace,
    mark_empty,
    near_rounding,
    penalty_root,
    recode,
    solve_with,
)
from gramfit._engine.summation import RANDOM_ROUNDING, summation_error
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import apply, batch_first, batch_last, cholesky, diagonal, sum_squares
from gramfit._types import Array

# Past this ratio of y's sum of squares to its centred one, the centre was a poor guess.
_OFF_CENTRE = 1e3


def _penalty(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    # Problems that share a scaling share the matrix for a ridge of 1.
    root = penalty_root(scaling, bk.full((1,), 1.0), basis, bk)
    if not (basis.crossed and basis.intercept):
        return root * root * ridge
    columns = bk.xp.permute_dims(root, (1, 2, 0))
    return batch_last(batch_first(bk.cross(columns, columns), bk) * ridge[:, None, None], bk)


def _in_range(moments: Moments, squared_norms: Array, scaling: Scaling, bk: Backend) -> Array:
    """Tell where unscaled sums kept clear of overflow and underflow."""
    xp = bk.xp
    large = float(bk.limits.max) ** 0.6
    terms_fit = xp.all((squared_norms < large) & (squared_norms > 1 / large), axis=0)
    # A y that equals its centre is truly constant, unless it is so small that squares vanish.
    y_size = moments.yy + scaling.y_center**2 * squared_norms[0, :]
    return terms_fit & (moments.yy < large) & (y_size > 1 / large)


@kernel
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
    """Solve the normal equations, and say in `status` what each problem still needs.

    `entry_error` is a moment's error, in units of eps times the norms of its two columns.
    """
    xp = bk.xp
    gram, cross, yy, n_obs = moments
    system = gram if ridge is None else gram + _penalty(scaling, ridge, basis, bk)
    whitener = cholesky(system, bk)
    coef, whitened = solve_with(whitener, cross, bk)
    if ridge is None:
        rss = yy - sum_squares(whitened, bk)
    else:
        rss = yy - bk.sum_products(coef, 2 * cross - apply(gram, coef, bk))
    tss = yy - cross[0, :] ** 2 / gram[0, 0, :] if basis.intercept else yy

    # Rounding in the sums acts as noise of size eps * sqrt(size) on the right-hand side.
    own_norms = diagonal(gram, bk)
    norms = own_norms if ridge is None else diagonal(system, bk)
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

    status = recode(all_ok(bk), ~accurate, Pending.FACTOR if goal.thorough else Pending.REFINE, bk)
    retry = guessed and not goal.thorough
    status = recode(status, ~sound, Pending.RESCALE if retry else Pending.FACTOR, bk)
    if guessed:
        status = recode(status, ~xp.isfinite(yy + xp.sum(own_norms, axis=0)), Pending.CHECK, bk)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    return Solution(scaling, coef, whitener, rss, tss, n_obs, rank, status)


def fit_normal(
    rows: Rows, scaling: Scaling, ridge: Array, rounding: Array, basis: Basis, goal: Goal
) -> Solution:
    """Fit a slab by the normal equations."""
    moments = sum_moments(rows, scaling, basis)
    # A thorough goal leaves room for the worst case already.
    error = RANDOM_ROUNDING if goal.thorough else summation_error(rows, scaling, basis)
    solution = solve_normal(
        moments, scaling, ridge, rounding, error, basis=basis, goal=goal, bk=rows.bk
    )
    return mark_empty(solution, rows.bk) if rows.weighted else solution
