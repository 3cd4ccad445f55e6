"""A fit for each window. Running sums solve most, and the rest are fitted by their own rows."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gramfit._basis.terms import Basis, as_slice, basis_for
from gramfit._devices import Backend
from gramfit._fusing.launch import fusable
from gramfit._passes.records import (
    as_index,
    join_classes,
    pairs_merged,
    patch,
    pick,
    pick_repeating,
)
from gramfit._passes.rows import Rows, Subsets, Tile
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._passes.windows import Blocks, Windows, flattened, in_windows, over_windows
from gramfit._solvers.constant import centred_where, is_exact, spans_constant
from gramfit._solvers.design import Design
from gramfit._solvers.estimates import inflation
from gramfit._solvers.normal import least_rss_share, solve_more_targets, solve_normal
from gramfit._solvers.pipeline import find_empty_levels, solve_rows, solve_whole, whole_factor
from gramfit._solvers.solution import Solution, Stage, mark_empty
from gramfit._solvers.task import Task
from gramfit._status import Status
from gramfit._sums.centering import Preconditioner
from gramfit._sums.factor import Factor
from gramfit._sums.finite import check_finite
from gramfit._sums.merging import merge
from gramfit._sums.nodes import surplus_powers
from gramfit._sums.scaling import Scaling
from gramfit._sums.sliding import Sums, as_moments, running_error, window_sums
from gramfit._sums.sliding_targets import SharedWindows
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import diagonal, stack_rows

# A longer window is put together from the factors of pieces of this length, whatever its own is.
_PIECE = 32
_LONG = 4 * _PIECE
# Long windows that their factors cannot solve are read whole, up to this many times the rows.
_MOST_REREAD = 1024
_READS_PER_FACTORING = 16
_TARGET_COPIES = 3


def _room(basis: Basis) -> int:
    return 2 * basis.size * (basis.size + 1)


def _holds_tiny_values(rows: Rows) -> bool:
    bk, xp = rows.bk, rows.bk.xp

    def count(tile: Tile, _: range) -> Array:
        sizes = [xp.abs(bk.floats(a)) for a in (tile.x, tile.w) if a is not None]
        return sum(xp.sum(bk.floats((a > 0) & (a < bk.limits.tiny**0.2)))[None] for a in sizes)

    return bool(
        bk.to_numpy(
            reduce_tiles(rows, tile_grid(rows, 3 * rows.x.operand.n_features + 3), count)
        ).any()
    )


@fusable
def _constant_features(sums: Sums, least: Array, *, basis: Basis, bk: Backend) -> Array:
    """Tell where (features, B) a feature is constant. About one of its values, it is exactly 0."""
    moments, first = as_moments(sums, basis, bk)[0], int(basis.intercept)
    is_constant = diagonal(moments.gram, bk.xp)[first : first + basis.n_features, :] == 0
    return is_constant & (moments.n_obs >= least)


def _as_z_scores(scaling: Scaling, gram: Array, basis: Basis, bk: Backend) -> Scaling:
    """Return the same working units, as if the user's features had been z-scored.

    A ridge penalizes the user's coefficients, so this changes the penalty and nothing else.
    """
    xp, features = bk.xp, (slice(1, 1 + basis.n_features), slice(None))
    means = gram[0, ...][features] / gram[0, 0, :]
    variances = diagonal(gram, xp)[features] / gram[0, 0, :] - means * means
    deviations = xp.where(variances > 0, xp.sqrt(variances), 1.0)
    return scaling._replace(center=-means / deviations, scale=1 / deviations)


@fusable
def _from_sums(
    sums: Sums,
    dependent: Array,
    min_obs: Array,
    *given: Any,
    standardized: bool,
    bk: Backend,
    **settings: Any,
) -> Solution:
    moments, scaling, logs = as_moments(sums, settings["basis"], bk)
    units = _as_z_scores(scaling, moments.gram, settings["basis"], bk) if standardized else scaling
    solution = solve_normal(
        moments, Preconditioner(units, dependent), *given, guessed=True, bk=bk, **settings
    )
    return mark_empty(solution._replace(scaling=scaling, log_weights=logs), bk, min_obs)


def _window_solver(
    task: Task, windows: Windows, min_obs: int, standardized: bool = False
) -> Callable[[Sums], Solution]:
    """Return a function that solves windows, given their sums."""
    bk, xp, basis, error = task.bk, task.bk.xp, task.basis, running_error(windows.length)
    squares_may_vanish = functools.cache(lambda: _holds_tiny_values(task.rows))
    # As an array, the limit is an argument of the kernels, and each window length needs no others.
    least = bk.indices(np.array([[min_obs], [max(min_obs, basis.size)]]))

    def solved(sums: Sums) -> Solution:
        is_constant, dependent = _constant_features(sums, least[1, :], basis=basis, bk=bk), None
        if bk.any_true(is_constant) and not squares_may_vanish():
            dependent = surplus_powers(xp.where(is_constant, bk.constant(1.0), xp.inf), basis, bk)
        given = sums, dependent, least[0, :], task.ridge, task.rounding, error
        return _from_sums(*given, standardized=standardized, basis=basis, goal=task.goal, bk=bk)

    return solved


def _each_alone(task: Task, windows: Windows, min_obs: int, standardized: bool) -> Solution:
    bk, basis, solved = task.bk, task.basis, _window_solver(task, windows, min_obs, standardized)

    def slab(problems: range, blocks: Blocks) -> Solution:
        sums = window_sums(task.rows, problems, blocks, basis)
        every = [range(sums.y_center.shape[0])]
        return map_slabs(lambda ids: solved(pick(sums, ids, bk)), every, basis.size**2 // 2, bk)

    return over_windows(task.rows, windows, _room(basis), slab)


class _Targets:
    """Solves targets on the windows that end in some blocks, whose `designs` are factored."""

    def __init__(
        self, task: Task, blocks: Blocks, designs: Solution, share: Array, min_obs: int
    ) -> None:
        bk, xp = task.bk, task.bk.xp
        self.blocks, self._task, self._inv_cholesky = blocks, task, designs.inv_cholesky
        is_sound = (designs.pending == int(Stage.DONE)) & (designs.n_obs >= min_obs)
        self._least_share = xp.where(is_sound, share, xp.inf)
        self._empty = np.flatnonzero(bk.to_numpy(designs.n_obs < min_obs))
        finite = xp.where(is_sound, designs.inv_cholesky, 0.0)
        self._windows = SharedWindows(task.rows, blocks, task.basis, finite)

    def solved(self, problems: range) -> tuple[Array, ...]:
        """Return y's centre, coef, rss, tss, and which windows must be fitted again."""
        bk, (y_center, yy, whitened) = self._task.bk, self._windows.sums(problems)
        given = self._inv_cholesky, self._least_share, whitened, yy
        coef, rss, tss, trusted = solve_more_targets(*given, basis=self._task.basis, bk=bk)
        if len(self._empty):
            at = as_slice(self._empty)
            coef, rss = (bk.put_along(a, at, bk.full((1,), float("nan")), -1) for a in (coef, rss))
            trusted = bk.put_along(trusted, at, bk.full((1,), True, bk.xp.bool), -1)
        return flattened((y_center, coef, rss, tss, ~trusted), len(problems), bk)


def _on_one_design(task: Task, windows: Windows, min_obs: int) -> Solution:
    """Factor each window once for all the targets. The result holds one set of its matrices."""
    bk, xp, basis, error = task.bk, task.bk.xp, task.basis, running_error(windows.length)

    solved = _window_solver(task, windows, min_obs)

    def factored(problems: range, blocks: Blocks) -> tuple[Solution, Array]:
        sums = window_sums(task.rows, problems, blocks, basis)
        # No term explains this target, so the verdict is on the design alone.
        unexplained = bk.constant(np.r_[np.zeros(basis.size), 1.0][:, None])
        sums = sums._replace(totals=stack_rows([unexplained, sums.totals[basis.size + 1 :, :]], xp))
        solution, squares = solved(sums), diagonal(as_moments(sums, basis, bk)[0].gram, xp)
        return solution, xp.sum(inflation(solution.inv_cholesky, squares, xp), axis=0)

    shared, traces = over_windows(task.rows.select(range(1)), windows, _room(basis), factored)
    latest: _Targets | None = None

    def targets(problems: range, blocks: Blocks) -> tuple[Array, ...]:
        # The slabs of some blocks come one after another, so what they share is made about once.
        nonlocal latest
        if (own := latest) is None or own.blocks is not blocks:
            designs, trace = pick((shared, traces), blocks.row_numbers, bk)
            share = least_rss_share(trace, error.bound, task.goal, bk)
            latest = own = _Targets(task, blocks, designs, share, min_obs)
        return own.solved(problems)

    y_center, coef, rss, tss, again = over_windows(
        task.rows, windows, _TARGET_COPIES * (basis.size + 1), targets
    )
    scaling, pending = shared.scaling._replace(y_center=y_center), bk.xp.astype(again, xp.int8)
    return shared._replace(scaling=scaling, coef=coef, rss=rss, tss=tss, pending=pending)


def _factor_of(task: Task, rows: Rows, design: Design) -> Factor:
    return whole_factor(Task.on_rows(rows, task.basis, None, task.rounding), design)


def _merged_runs(
    pieces: Factor, count: int, first: Indices, last: Indices, basis: Basis, bk: Backend
) -> Factor:
    """Merge the pieces from each `first` up to its `last`, by a tree over all `count` of them."""
    merged = partial(merge, basis=basis, bk=bk)
    total = pick(pieces, first * 0, bk).where_seen(bk.from_numpy(first < 0), bk.xp)
    while (is_open := first < last).any():
        for at, wanted in ((first, first % 2 == 1), (last - 1, last % 2 == 1)):
            part = pick(pieces, at.clip(0, count - 1), bk)
            total = merged(total, part.where_seen(bk.from_numpy(wanted & is_open), bk.xp))
        first, last = (first + 1) // 2, last // 2
        pieces = pairs_merged(pieces, count, merged, bk) if count > 1 else pieces
        count = (count + 1) // 2
    return total


def _by_pieces(task: Task, windows: Windows, ids: Indices, design: Design) -> Solution:
    """Fit long windows by the factors of the whole pieces that they hold, and of their two ends."""
    bk, rows, full = task.bk, task.rows, task.basis.with_constant
    own = in_windows(rows, windows, ids)
    assert own.subsets is not None
    (order, starts, lengths), n_pieces = own.subsets, rows.n_rows // _PIECE
    problems, owners = np.unique(ids // rows.n_rows, return_inverse=True)
    offsets = np.tile(_PIECE * np.arange(n_pieces), len(problems))
    every = Subsets(order, offsets, np.full(len(offsets), _PIECE))
    pieces = _factor_of(task, rows.select(np.repeat(problems, n_pieces)).in_subsets(every), design)
    first, last = -(-starts // _PIECE), (starts + lengths) // _PIECE
    runs, run_of = np.unique(
        np.stack([first, last]) + owners * n_pieces, axis=1, return_inverse=True
    )
    middles = _merged_runs(pieces, len(offsets), runs[0], runs[1], full, bk)
    head = Subsets(order, starts, first * _PIECE - starts)
    tail = Subsets(order, last * _PIECE, starts + lengths - last * _PIECE)

    def slab(some: Selection) -> Solution:
        whole = pick(middles, run_of[as_index(some)], bk)
        for end in (head, tail):
            if (part := own.in_subsets(end).select(some)).n_rows:
                whole = merge(whole, _factor_of(task, part, design), basis=full, bk=bk)
        merging = task._replace(n_problems=len(some), n_merges=2 * n_pieces.bit_length())
        return solve_whole(merging, whole, design)._replace(pending=None)

    return map_slabs(slab, [range(len(ids))], full.size**2, bk)


def _refitted(task: Task, windows: Windows, ids: Indices, design: Design) -> Solution:
    bk, rows = task.bk, task.rows

    def by_rows(some: Indices) -> Solution:
        own = in_windows(rows, windows, some)
        return solve_rows(task._replace(n_problems=len(some), given_rows=own), design)

    lengths = windows.ending_on(ids % rows.n_rows).lengths
    # Factoring the pieces of a whole series costs as much as reading it several times.
    is_long = (lengths > _LONG) & (
        lengths.sum() > _READS_PER_FACTORING * rows.n_rows * len(np.unique(ids // rows.n_rows))
    )
    classes = [np.flatnonzero(is_long == kind) for kind in (False, True)]
    parts = [by_rows(ids[classes[0]])] if len(classes[0]) else []
    if len(long := ids[classes[1]]):
        found = _by_pieces(task, windows, long, design)
        failed = np.flatnonzero(
            np.broadcast_to(bk.to_numpy(found.status), len(long)) == Status.INACCURATE
        )
        if 0 < len(failed) * windows.length <= _MOST_REREAD * rows.n_rows * rows.n_problems:
            found = patch(found, failed, by_rows(long[failed]), len(long), bk)
        parts.append(found)
    return join_classes(parts, [places for places in classes if len(places)], bk)


def _window_counts(rows: Rows, windows: Windows) -> tuple[Array, Array]:
    """Return the features' plain sums (features, B) in each window, and its number of rows."""
    rows = rows._replace(unit_weights=True)
    basis = basis_for(rows.x.operand.n_features, 1, (), False).with_constant

    def slab(problems: range, blocks: Blocks) -> tuple[Array, Array]:
        gram = as_moments(window_sums(rows, problems, blocks, basis), basis, rows.bk)[0].gram
        return gram[0, 1:, :], gram[0, 0, :]

    return over_windows(rows, windows, _room(basis), slab)


def _solved(task: Task, windows: Windows, design: Design, min_obs: int) -> Solution:
    bk, rows, count = task.bk, task.rows, task.n_problems * task.rows.n_rows
    is_shared = rows.n_problems > 1 and rows.shares_design and task.ridge is None
    if is_shared:
        solution = _on_one_design(task, windows, min_obs)
    else:
        solution = _each_alone(task, windows, min_obs, design.standardized)
    is_direct = design.is_direct
    unsolved = (
        bk.xp.astype(solution.pending, bk.xp.bool) if is_direct else solution.n_obs >= min_obs
    )
    solution = solution._replace(pending=None)
    if design.categories and is_direct:
        empty = find_empty_levels(design, *_window_counts(rows, windows), bk)
        solution = solution if empty is None else pick_repeating(solution, range(count), bk)
        solution = design.finished(solution, empty, task.ridge, bk)
    if len(ids := bk.read_nonzero(unsolved)[0]):
        ids = (np.arange(0, count, unsolved.shape[0])[:, None] + ids).ravel()
        solution = pick_repeating(solution, range(count), bk)
        again = _refitted(task, windows, ids, design)._replace(
            log_weights=pick(solution.log_weights, ids, bk)
        )
        solution = patch(solution, ids, again, count, bk)
    return solution


def _span_a_constant(task: Task, windows: Windows, min_obs: int) -> Array:
    """Tell in which windows the features add up to a constant."""
    bk, rows, count = task.bk, task.rows, task.n_problems * task.rows.n_rows
    if bk.to_numpy(spans_constant(task)).all():
        return bk.full((1,), True, bk.xp.bool)
    rows = (rows.select(range(1)) if rows.shares_design else rows)._replace(fits_ones=True)
    ones = Task.on_rows(rows, basis_for(task.basis.n_features, 1, (), False), None, task.rounding)
    found = _solved(ones, windows, Design(ones.basis), min_obs)
    return pick_repeating(
        is_exact(found, task.rounding, bk.xp) & (found.n_obs >= min_obs), range(count), bk
    )


def solve_windows(task: Task, windows: Windows, design: Design, min_obs: int) -> Solution:
    """Fit every window of every problem. A field as long as the rows is shared by the problems."""
    check_finite(task.rows)
    bk, solution = task.bk, _solved(task, windows, design, min_obs)
    if task.basis.intercept or not design.is_plain:
        return solution
    if not bk.any_true(spans := _span_a_constant(task, windows, min_obs)):
        return solution
    constant = task._replace(basis=basis_for(0, 0), ridge=None, rounding=task.rounding[:0, :])
    means = _solved(constant, windows, Design(constant.basis), min_obs)
    return centred_where(solution, spans, means.tss, means.scaling, bk)
