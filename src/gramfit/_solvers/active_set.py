"""An active-set method for least squares with an L1 penalty and bounds.

The objective is quadratic between breakpoints, which are the bounds and, under a lasso, 0. Each
iteration holds some variables at their breakpoints and takes a Newton step in the others. No step
crosses a breakpoint, so the objective never rises, and zeros and active bounds are exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import Backend, Namespace
from gramfit._fusing.launch import fusable
from gramfit._passes.records import padded, patch, pick
from gramfit._solvers.solution import solve_with
from gramfit._solvers.tolerances import Goal
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_first,
    batch_last,
    dot_over_terms,
    product,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import SMALL_MATRIX, invert_cholesky

_FEWEST_ENTERING = 16
_MOST_ITERATIONS = 100, 10
"""A number for any problem, and a number for each variable."""
_ROUNDINGS = 16


class Quadratic(NamedTuple):
    """Minimize |target - columns x|²/2 + sum(ridge x²/2 + lasso |x|) for lower <= x <= upper."""

    columns: Array
    """(r, k, B)"""
    gram: Array
    """(k, k, B): that of the columns, plus the ridge. Its diagonal is 1 or 0."""
    target: Array
    ridge: Array
    lasso: Array
    lower: Array
    upper: Array


class Iterate(NamedTuple):
    """The state of the iteration."""

    x: Array
    """(k, B)"""
    may_enter: Array
    """(k, B): which variables may leave a breakpoint in the next step."""
    is_optimal: Array
    trace: Array
    """(B,): that of the inverse of the moving variables' Gram matrix, with the damping."""
    moves: Array
    """(k, B): the variables of the last step. One that tried to enter may not have left 0."""


Newton = Callable[[Array, Array], tuple[Array, Array]]
"""Given which variables move and their slopes, returns the step and `Iterate.trace`."""


def damping(size: int, bk: Backend) -> float:
    """Return what is added to the Gram matrix's diagonal, so that dependent terms can be factored.

    It changes only the steps. The gradient is exact, so the iteration ends at the same answer.
    """
    return 2 * (size + 2) * bk.eps


def _masked(gram: Array, rows: Array, columns: Array, shift: float | None, bk: Backend) -> Array:
    """Keep the entries of the variables that move. A block on the diagonal has a `shift`."""
    if shift is None:
        return bk.xp.where(rows[:, None, :] & columns, gram, 0.0)
    identity = bk.eye(gram.shape[0])[..., None]
    return bk.xp.where(rows[:, None, :] & columns, gram + shift * identity, identity)


def _inv_cholesky(system: Array, xp: Namespace) -> Array:
    return batch_last(invert_cholesky(batch_first(system, xp), xp), xp)


def _trace(inv_cholesky: Array, xp: Namespace) -> Array:
    return xp.sum(sum_squares(inv_cholesky, xp), axis=0)


def _newton_on_all(gram: Array, bk: Backend, moves: Array, slope: Array) -> tuple[Array, Array]:
    inv_cholesky = _inv_cholesky(_masked(gram, moves, moves, damping(gram.shape[0], bk), bk), bk.xp)
    return -solve_with(inv_cholesky, slope, bk.xp)[0], _trace(inv_cholesky, bk.xp)


class NewtonOnSome:
    """Factors only the variables that move in some problem, in the order in which they entered.

    A step changes few of them, so the factor of all those before the first change is kept.
    """

    def __init__(self, gram: Array, bk: Backend) -> None:
        self._gram, self._bk = gram, bk
        self._order: Indices = np.empty(0, np.intp)
        self._moves: Any = False
        self._inv_cholesky: Array = None
        self._trace: Array = None

    def _extended(self, kept: Indices, new: Indices, moves: Array) -> Array:
        """Return the inverse Cholesky factor of the kept variables, followed by new ones."""
        bk, xp, rows = self._bk, self._bk.xp, self._bk.take(self._gram, new)
        own, shift = bk.take(moves, new), damping(moves.shape[0], bk)
        corner = _masked(bk.take(rows, new, 1), own, own, shift, bk)
        if not len(kept):
            return _inv_cholesky(corner, xp)
        head = self._inv_cholesky[: len(kept), : len(kept), :]
        side = _masked(bk.take(rows, kept, 1), own, bk.take(moves, kept), None, bk)
        side = product(side, transposed(head, xp), xp)
        tail = _inv_cholesky(corner - product(side, transposed(side, xp), xp), xp)
        below = xp.concat([-product(tail, product(side, head, xp), xp), tail], axis=1)
        return xp.concat([padded(head, below.shape[1], 1, bk), below])

    def _update(self, moves: Array, marked: Any) -> None:
        bk, order, is_wanted = self._bk, self._order, marked.any(axis=-1)
        is_wanted[0] |= not is_wanted.any()
        n_kept = np.argmax(np.r_[(marked != self._moves).any(axis=-1)[order], True])
        for kept in (order[:n_kept], order[:0]):
            listed = np.r_[
                order[len(kept) :], np.flatnonzero(np.bincount(order, minlength=len(marked)) == 0)
            ]
            if len(new := listed[is_wanted[listed]]):
                inv_cholesky = self._extended(kept, new, moves)
            else:
                inv_cholesky = self._inv_cholesky[: len(kept), : len(kept), :]
            trace = _trace(inv_cholesky, bk.xp)
            # Extending an ill-conditioned factor loses digits that a new one has.
            if not (len(kept) and bk.any_true(~(trace < bk.eps**-0.5))):
                break
        self._order, self._moves, self._inv_cholesky, self._trace = (
            np.r_[kept, new],
            marked,
            inv_cholesky,
            trace,
        )

    def __call__(self, moves: Array, slope: Array) -> tuple[Array, Array]:
        """Do what `Newton` says."""
        bk = self._bk
        if not np.array_equal(marked := bk.to_numpy(moves), self._moves):
            self._update(moves, marked)
        step = -solve_with(self._inv_cholesky, bk.take(slope, self._order), bk.xp)[0]
        return bk.put_along(bk.full(tuple(slope.shape), 0.0), self._order, step, 0), self._trace


def _clipped(x: Array, low: Array, high: Array, xp: Namespace) -> Array:
    return xp.minimum(xp.maximum(x, low), high)


def at_breakpoint(x: Array, problem: Quadratic) -> Array:
    """Tell which variables (k, B) lie at a bound, or at 0 under a lasso."""
    return (x <= problem.lower) | (x >= problem.upper) | ((x == 0) & (problem.lasso > 0))


def _steepest(enters: Array, slope: Array, is_held: Array, bk: Backend) -> Array:
    """Let the free variables at most double in number, which keeps a sparse fit's matrix small."""
    xp, size = bk.xp, slope.shape[0]
    steepness = xp.where(enters, xp.abs(slope), 0.0)
    count = xp.maximum(xp.sum(bk.floats(~is_held), axis=0), bk.full((1,), float(_FEWEST_ENTERING)))
    places = xp.astype(size - count, bk.int_dtype)[None, :]
    return enters & (steepness >= xp.take_along_axis(xp.sort(steepness, axis=0), places, axis=0))


def _iterated(problem: Quadratic, state: Iterate, newton: Newton, bk: Backend) -> Iterate:
    xp, x, (columns, _, target, ridge, lasso, lower, upper) = bk.xp, state.x, problem
    gradient = ridge * x - apply_transposed(columns, target - apply(columns, x, xp), xp)
    length = xp.sqrt(sum_squares(target, xp))

    # The optimality conditions are that no variable gains by moving up or down.
    above = gradient + xp.where(x >= 0, lasso, -lasso)
    below = gradient + xp.where(x > 0, lasso, -lasso)
    rises, falls = (above < -bk.eps * length) & (x < upper), (below > bk.eps * length) & (x > lower)
    is_held, slope = at_breakpoint(x, problem), xp.where(falls, below, above)
    violates = is_held & (rises | falls)
    enters = violates & state.may_enter
    if x.shape[0] > SMALL_MATRIX and bk.any_true(
        xp.sum(bk.floats(enters), axis=0) > _FEWEST_ENTERING
    ):
        enters = _steepest(enters, slope, is_held, bk)
    moves = enters | ~is_held
    slope = xp.where(moves, slope, 0.0)
    step, trace = newton(moves, slope)
    gain = -dot_over_terms(slope, step, xp)

    # Either stop at the first breakpoint, or project the whole step. Take the lower of the two.
    is_positive = (x > 0) | ((x == 0) & ~falls)
    low = xp.where((lasso > 0) & is_positive & (lower < 0), 0.0, lower)
    high = xp.where((lasso > 0) & ~is_positive & (upper > 0), 0.0, upper)
    edge = xp.where(step > 0, high, low)
    room = xp.where(step == 0, xp.inf, (edge - x) / step)
    share = xp.minimum(xp.min(room, axis=0), bk.full((1,), 1.0))
    stopped = xp.where(room <= share, edge, _clipped(x + share * step, low, high, xp))
    projected = _clipped(x + step, low, high, xp)
    move = projected - x
    change = dot_over_terms(slope + ridge * move / 2, move, xp)
    change = change + sum_squares(apply(columns, move, xp), xp) / 2
    following = xp.where(change < -gain * share * (1 - share / 2), projected, stopped)

    rounding = _ROUNDINGS * bk.eps * (length + xp.sum(xp.abs(x), axis=0))
    tolerance = rounding + (Goal.usual(bk).coef + _ROUNDINGS * bk.eps * xp.sqrt(trace)) * length
    is_optimal = (gain <= tolerance * tolerance) & ~xp.any(violates & ~state.may_enter, axis=0)
    for end in (low, high):
        following = xp.where(is_optimal & (xp.abs(following - end) <= rounding), end, following)
    # New variables enter only after a whole step. So the set that moves shrinks until there is one.
    may_enter = (share >= 1) | (enters & (room > 0) & (following == x))
    return Iterate(following, may_enter, is_optimal, trace, moves)


@fusable
def _iterated_on_all(problem: Quadratic, state: Iterate, *, bk: Backend) -> Iterate:
    return _iterated(problem, state, partial(_newton_on_all, problem.gram, bk), bk)


def minimize(
    problem: Quadratic, start: Array, bk: Backend, newton: Newton | None = None
) -> Iterate:
    """Iterate from a point (k, B) until every problem meets the optimality conditions."""
    xp, (size, count) = bk.xp, start.shape
    x, ids = _clipped(start, problem.lower, problem.upper, xp), np.arange(count)
    blank = bk.full((count,), False, xp.bool), bk.full((count,), 0.0)
    may_enter, moves = (bk.full((size, count), True, xp.bool) for _ in range(2))
    whole = state = Iterate(x, may_enter, *blank, moves)
    newton = newton or NewtonOnSome(problem.gram, bk)
    for _ in range(_MOST_ITERATIONS[0] + _MOST_ITERATIONS[1] * size):
        if size > SMALL_MATRIX:
            state = _iterated(problem, state, newton, bk)
        else:
            state = _iterated_on_all(problem, state, bk=bk)
        # An optimal problem stays so, and iterating it costs less than setting it aside at once.
        still = np.flatnonzero(~bk.to_numpy(state.is_optimal))
        if 2 * len(still) <= len(ids):
            whole = patch(whole, ids, state, count, bk)
            if not len(still):
                return whole
            ids, (problem, state) = ids[still], pick((problem, state), still, bk)
            newton = NewtonOnSome(problem.gram, bk)
    return patch(whole, ids, state, count, bk)


def is_dependence(problem: Quadratic, is_free: Array, noise: Array, bk: Backend) -> Array:
    """Tell where (B,) the free variables' weakest directions vanish on the rows, up to `noise`."""
    xp, newton = bk.xp, NewtonOnSome(problem.gram, bk)
    random = bk.constant(np.random.default_rng(0).normal(size=(is_free.shape[0], 1)))
    weak = xp.where(is_free, random, 0.0)
    for _ in range(4):
        slope = apply_transposed(problem.columns, apply(problem.columns, weak, xp), xp)
        weak = weak + newton(is_free, xp.where(is_free, slope + problem.ridge * weak, 0.0))[0]
    left = sum_squares(apply(problem.columns, weak, xp), xp)
    return left + dot_over_terms(weak, problem.ridge * weak, xp) <= sum_squares(weak * noise, xp)
