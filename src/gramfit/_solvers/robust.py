"""Robust fits: a weighted fit, repeated. A slab's weights exist only while it is being fitted."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._fusing.launch import fusable, fused_on_tile
from gramfit._passes.hashing import row_keys
from gramfit._passes.operand import Operand, View
from gramfit._passes.records import as_index, copied, map_fields, patch, pick
from gramfit._passes.rows import Rows, Subsets, Tile
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import reduce_tiles, tile_grid, write_tiles
from gramfit._solvers.losses import Clip, Huber, Loss, clip_bounds, huber_scale, median_size
from gramfit._solvers.solution import Solution, recode
from gramfit._solvers.task import Task
from gramfit._status import Status
from gramfit._sums.columns import Range, sum_log_weights
from gramfit._sums.design import design_of
from gramfit._sums.finite import check_finite
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import finite_or_zero, safe_norm

_MOST_FITS = 200
_LEAST_KEPT = 0.25
# Huber's fit has settled once no residual moves by more than this share of the scale.
_SETTLED = 1e-7
# The last rounds of a slab fit few problems, so their fixed cost calls for large slabs.
_LARGER_SLABS = 3

Solve = Callable[[Task], Solution]


def _with_weights(rows: Rows, w: Array) -> Rows:
    """Replace the weights by some (problems, rows) that are 0 in every absent row."""
    return rows._replace(
        w=View(Operand("weights", w, rows.bk), range(rows.n_problems)), masks=(), gaps=()
    )


def _for_each_row(rows: Rows, basis: Basis, function: Callable[[Tile, range], Array]) -> Array:
    """Collect a value for each row: (1, problems, rows)."""
    bk, grid = rows.bk, tile_grid(rows, basis.size + 3, shared=rows.shares_design)

    def spread(tile: Tile, ids: range, _: range) -> Array:
        values = function(tile, ids)
        return bk.xp.broadcast_to(values, (1, len(ids), values.shape[-1]))

    return write_tiles(rows, grid, spread, 1, bk.dtype)


@fusable
def _weighted_residuals(rows: Rows, scaling: Scaling, coef: Array, basis: Basis) -> Array:
    bk = rows.bk

    def of_tile(tile: Tile, run: range) -> Array:
        own, own_coef = pick((scaling, coef), run, bk)
        design = design_of(tile._replace(w=None), own, basis, bk)
        missed = design.y - design.times(own_coef, bk.xp)
        missed = missed if own.y_scale is None else missed * own.y_scale[:, None]
        return missed if tile.w is None else bk.keep_where(tile.w != 0, missed) * bk.xp.sqrt(tile.w)

    return _for_each_row(rows, basis, of_tile)


def _huber_weights(tile: Tile, limit: Array, *, bk: Backend) -> Array:
    """Return the weights (1, B, m) for a tile whose one feature is the residuals."""
    xp, limit = bk.xp, limit[:, None]
    return finite_or_zero(limit / xp.maximum(xp.abs(tile.x), limit), xp)


@fusable
def _largest_move(rows: Rows) -> Array:
    """Return the largest weighted difference (B,) between the one feature and y."""
    xp = rows.bk.xp
    return reduce_tiles(
        rows,
        tile_grid(rows, 3),
        lambda tile, _: xp.max(xp.abs(tile.x[0, ...] - tile.y) * tile.w, axis=-1),
        xp.maximum,
    )


class _Slab:
    """Some problems, with their targets and weights at hand."""

    def __init__(self, task: Task, solver: Solve, *, sets_aside: bool) -> None:
        rows, bk, xp = task.rows, task.bk, task.bk.xp
        if rows.subsets is not None:
            rows = Rows.of_tile(rows.read(range(rows.n_problems), range(rows.n_rows)), bk)
        self.task, self.bk, self._solver = task._replace(given_rows=rows), bk, solver
        self._sets_aside = sets_aside
        self.w = None if not rows.weighted else self.for_each_row(lambda tile, _: tile.w)
        self.present = None if self.w is None else self.w != 0
        y = self.for_each_row(lambda tile, _: bk.floats(tile.y))
        self.root = bk.full((1, 1), 1.0) if self.w is None else xp.sqrt(self.w)
        sizable = y != 0 if self.present is None else (y != 0) & self.present
        size = finite_or_zero(median_size(y * self.root, sizable, bk), xp)
        self.floor = xp.maximum(64 * bk.eps * size, bk.constant(bk.limits.tiny))
        """(B, 1): residuals within this are rounding."""

    def for_each_row(self, function: Callable[[Tile, range], Array]) -> Array:
        """Collect a value for each row: (problems, rows)."""
        return _for_each_row(self.task.rows, self.task.basis, function)[0, ...]

    def residuals(self, ids: Indices, solution: Solution) -> Array:
        """Return weighted residuals (problems, rows) in the user's units, with 0 in absent rows."""
        rows = self.task.select(ids).rows
        return _weighted_residuals(rows, solution.scaling, solution.coef, self.task.basis)[0, ...]

    def own(self, values: Array | None, ids: Indices) -> Array:
        """Return some problems' part of an array (problems or 1, ...)."""
        is_all = values is None or values.shape[0] in (1, len(ids))
        return values if is_all else self.bk.take(values, ids)

    def fit(self, ids: Indices, factors: Array | None = None, y: Array | None = None) -> Solution:
        """Fit some problems with their weights times `factors`, or with another target."""
        task, bk = self.task.select(ids), self.bk
        rows, w = task.rows, self.own(self.w, ids)
        if factors is not None:
            rows = _with_weights(rows, factors if w is None else factors * w)
        if y is not None:
            rows = rows._replace(y=View(Operand("y", y, bk), range(len(ids))))
        # Weights that only steer the fit must not change its penalty.
        standard = None if self._sets_aside or factors is None else task.rows
        solution = self._solver(task._replace(given_rows=rows, standard_rows=standard))
        size = task.basis.size
        inv_cholesky = bk.xp.broadcast_to(
            solution.inv_cholesky, (size, size, solution.inv_cholesky.shape[-1])
        )
        # Each problem's part is about to be replaced on its own.
        return map_fields(
            lambda array: copied(array, bk), solution._replace(inv_cholesky=inv_cholesky)
        )


def _still_open(is_open: Array, solution: Solution, bk: Backend) -> Indices:
    return np.flatnonzero(bk.to_numpy(is_open & (solution.n_obs > 0)))


def _huber(slab: _Slab, loss: Huber) -> Solution:
    bk, xp, ids = slab.bk, slab.bk.xp, np.arange(slab.task.n_problems)
    everyone, plain = ids, slab.fit(ids)
    final = slab.residuals(ids, plain)
    residuals = final
    for _ in range(_MOST_FITS):
        floor = slab.own(slab.floor, ids)
        scale = xp.maximum(huber_scale(residuals, slab.own(slab.present, ids), bk), floor)
        limit = finite_or_zero(loss.threshold * scale, xp)
        before = Tile(residuals[None, ...], None, None)
        factors = fused_on_tile(_huber_weights, before, limit[:, 0], bk=bk)[0, ...]
        solution = slab.fit(ids, factors)
        residuals = slab.residuals(ids, solution)
        # A wild row's own residual rounds coarsely, and matters only as far as its weight does.
        moved = _largest_move(Rows.of_tile(Tile(before.x, residuals, factors), bk))
        del before, factors
        if len(ids) == len(everyone):
            final, last = residuals, solution
        else:
            final = bk.put_along(final, ids, residuals, 0)
            last = patch(last, ids, solution, len(everyone), bk)
        still = _still_open(moved > (_SETTLED * scale + floor)[:, 0], solution, bk)
        if not len(ids := ids[still]):
            break
        residuals = slab.own(residuals, still)
    solution = _with_huber_errors(slab, plain, last, final, loss)
    return _unconverged(solution, ids, slab)


def _with_huber_errors(
    slab: _Slab, plain: Solution, last: Solution, residuals: Array, loss: Huber
) -> Solution:
    """Fit Huber's pseudo-observations, whose classic errors are those of the robust fit.

    They are the fitted values plus clipped residuals, so their fit has the same coefficients.
    """
    bk, xp, task, n_obs = slab.bk, slab.bk.xp, slab.task, slab.bk.floats(plain.n_obs)
    scale = xp.maximum(huber_scale(residuals, slab.present, bk), slab.floor)
    limit = loss.threshold * scale
    clipped = xp.minimum(xp.maximum(residuals, -limit), limit)
    share = 1 - xp.sum(bk.floats(clipped != residuals), axis=-1) / n_obs
    gain = (1 + bk.floats(plain.rank) / n_obs * (1 - share) / share) / share

    def fitted(tile: Tile, run: range) -> Array:
        scaling, coef = pick((last.scaling, last.coef), run, bk)
        values = design_of(Tile(tile.x, None, None), scaling, task.basis, bk).times(coef, xp)
        return values * scaling.units(bk).y[:, None] + scaling.y_center[:, None]

    spread, size = safe_norm(clipped.T, xp), safe_norm(residuals.T, xp)
    pseudo = clipped / slab.root
    del clipped
    pseudo = pseudo + slab.for_each_row(fitted)
    factors = None if slab.w is None else xp.ones_like(residuals)
    solution = slab.fit(np.arange(task.n_problems), factors, pseudo)
    ours, theirs = solution.scaling.units(bk), plain.scaling.units(bk)
    unit, freedom = ours.y * ours.w, n_obs - bk.floats(solution.rank)
    noise = gain * spread / unit / xp.sqrt(xp.where(freedom > 0, freedom, float("nan")))
    wrong = last.status == int(Status.INACCURATE)
    return solution._replace(
        rss=xp.where(n_obs > 0, (size / unit) ** 2, float("nan")),
        tss=plain.tss * (theirs.y * theirs.w / unit) ** 2,
        status=recode(solution.status, wrong, Status.INACCURATE, bk),
        centred=plain.centred,
        log_weights=None if task.rows.w is None else sum_log_weights(task.rows),
        robust=solution.robust._replace(sandwich=solution.inv_cholesky * noise),
        outliers=solution.outliers._replace(
            robust_scale=scale[:, 0], bounds=xp.stack([-limit[:, 0], limit[:, 0]])
        ),
    )


def _unconverged(solution: Solution, ids: Indices, slab: _Slab) -> Solution:
    failed = slab.bk.from_numpy(np.isin(np.arange(slab.task.n_problems), ids))
    return solution._replace(status=recode(solution.status, failed, Status.NOT_CONVERGED, slab.bk))


def _clipped(
    slab: _Slab, loss: Clip, problem_ids: Array, clipped_row_hashes: list[Any]
) -> Solution:
    bk, xp, count = slab.bk, slab.bk.xp, slab.task.n_problems
    everyone = ids = np.arange(count)
    whole = solution = slab.fit(ids)
    present = bk.full((count, slab.task.rows.n_rows), True, xp.bool)
    present = present if slab.present is None else present & slab.present
    kept, bounds = copied(present, bk), bk.empty((2, count))
    for _ in range(_MOST_FITS):
        residuals, before = slab.residuals(ids, solution), slab.own(kept, ids)
        low, high = clip_bounds(residuals, before, loss, slab.own(slab.floor, ids), bk)
        bounds = bk.put_along(bounds, ids, xp.stack([low[:, 0], high[:, 0]]), -1)
        after = before & (residuals >= low) & (residuals <= high)
        still = _still_open(xp.any(after != before, axis=-1), solution, bk)
        if not len(ids := ids[still]):
            break
        after = bk.take(after, still)
        kept, solution = bk.put_along(kept, ids, after, 0), slab.fit(ids, bk.floats(after))
        whole = patch(whole, ids, solution, count, bk)
    rows, residuals = slab.task.rows, slab.residuals(everyone, whole)
    inside = (residuals >= bounds[0, :, None]) & (residuals <= bounds[1, :, None])
    problems, places = np.nonzero(bk.to_numpy(present & ~kept & inside))
    if len(problems):
        one_each = Subsets(places, np.arange(len(places)), np.ones_like(places))
        tile = rows.select(problems).in_subsets(one_each).read(range(len(places)), range(1))
        clipped_row_hashes.append(row_keys(tile, bk.take(problem_ids, problems), bk).ravel())
    # Clipping has found no curve if it leaves few rows, or nothing of y to explain.
    n_given, n_kept = (xp.sum(bk.floats(marked), axis=-1) for marked in (present, kept))
    y = slab.for_each_row(lambda tile, _: bk.floats(tile.y))
    before, after = (Range.of(y, bk.floats(marked), bk) for marked in (present, kept))
    eroded = (whole.n_obs <= whole.rank) | (n_kept < _LEAST_KEPT * n_given)
    eroded = (eroded | ((after.low == after.high) & (before.low < before.high))) & (
        n_kept < n_given
    )
    logs = (
        None
        if rows.w is None
        else sum_log_weights(_with_weights(rows, bk.keep_where(kept, slab.w)))
    )
    whole = whole._replace(
        log_weights=logs, outliers=whole.outliers._replace(bounds=bounds, problem_ids=problem_ids)
    )
    return _unconverged(whole, np.union1d(ids, np.flatnonzero(bk.to_numpy(eroded))), slab)


def solve_robustly(
    task: Task, loss: Loss, solver: Solve, numbers: Indices | None
) -> tuple[Solution, Any]:
    """Fit every problem until it has converged. `numbers` are their places in a larger batch.

    Also returns the sorted keys of the rows that an early fit set aside, though they lie
    within the last one's bounds.
    """
    clipped_row_hashes: list[Any] = []

    def slab(ids: Selection) -> Solution:
        own = _Slab(task.select(ids), solver, sets_aside=isinstance(loss, Clip))
        if isinstance(loss, Huber):
            return _huber(own, loss)
        return _clipped(
            own,
            loss,
            task.bk.constant(ids if numbers is None else numbers[as_index(ids)]),
            clipped_row_hashes,
        )

    def each(ids: Selection) -> int:
        return max(task.rows.select(ids).n_rows // _LARGER_SLABS, task.basis.size**2)

    check_finite(task.rows)
    solution = map_slabs(slab, task.rows.classes(roughly=False), each, task.bk)
    return solution, np.unique(np.concatenate(clipped_row_hashes)) if clipped_row_hashes else None
