"""Statistics of plain columns, for scalers and metrics. Each column is the y of one problem."""

from typing import NamedTuple

import numpy as np

from gramfit._devices import Backend, Namespace, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.records import patch, pick
from gramfit._passes.rows import Rows, Tile, count_rows
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.design import root_weights, scaled_target
from gramfit._sums.finite import check_finite
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._sums.scaling import Scaling, scale_for
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero
from gramfit.kernels.normalize import about_the_mean, sum_deviations

_SAMPLE = 256


class Range(NamedTuple):
    """The least and greatest values of the rows that count, or inf and -inf if none does."""

    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array, w: Array | None, bk: Backend) -> Range:
        """Measure a tile's values (..., B, m), given its weights."""
        xp = bk.xp
        low = high = values = bk.floats(values)
        if w is not None:
            low, high = xp.where(w != 0, values, xp.inf), xp.where(w != 0, values, -xp.inf)
        return cls(xp.min(low, axis=-1), xp.max(high, axis=-1))

    def united(self, other: Range, xp: Namespace) -> Range:
        """Return the range of both."""
        return Range(xp.minimum(self.low, other.low), xp.maximum(self.high, other.high))

    def cover(self, bk: Backend, *, centred: bool) -> tuple[Array, Array]:
        """Return a centre, and a power of two that then brings the values within [-1, 1]."""
        xp = bk.xp
        seen = self.high >= self.low
        low, high = xp.where(seen, self.low, 0.0), xp.where(seen, self.high, 0.0)
        if not centred:
            return xp.zeros_like(high), power_of_two_above(xp.maximum(high, -low), bk)
        half = high / 2 - low / 2
        return low + half, scale_for(half, high, bk)


class Spread(NamedTuple):
    """Each column's weighted mean, and its sum of squares about that in scaled units."""

    scaling: Scaling
    mean: Array
    squares: Array
    n_obs: Array


def _grid(rows: Rows) -> tuple[list[range], list[range]]:
    return tile_grid(rows, 3, shared=True)


@fusable
def column_range(rows: Rows) -> Range:
    """Return the range of each column, in one pass."""
    bk = rows.bk
    return reduce_tiles(
        rows, _grid(rows), lambda t, _: Range.of(t.y, t.w, bk), lambda a, b: a.united(b, bk.xp)
    )


@compiled
def _tile_sums(tile: Tile, scaling: Scaling, *, bk: Backend) -> tuple[Array, ...]:
    """Return the sums of weighted deviations, of their squares and of weights, and the count."""
    xp, count = bk.xp, count_rows(tile, bk)
    deviations, root = scaled_target(tile, scaling, bk), root_weights(tile, scaling, bk)
    if root is None:
        return *sum_deviations(deviations, xp), bk.floats(count), count
    weighted = deviations * root
    return xp.vecdot(weighted, root), xp.vecdot(weighted, weighted), xp.vecdot(root, root), count


@fusable
def _sums_about(rows: Rows, scaling: Scaling) -> tuple[Array, ...]:
    bk = rows.bk
    return reduce_tiles(
        rows, _grid(rows), lambda t, ids: _tile_sums(t, pick(scaling, ids, bk), bk=bk)
    )


@fusable
def _spread_from(sums: tuple[Array, ...], scaling: Scaling, *, bk: Backend) -> tuple[Spread, Array]:
    total, squares, weight, n_obs = sums
    unit = 1.0 if scaling.y_scale is None else scaling.y_scale
    mean, centred = about_the_mean(scaling.y_center / unit, total, squares, weight)
    large = float(bk.limits.max) ** 0.6
    is_sound = (centred >= squares / 2) & (centred < large) & (centred > 1 / large)
    return Spread(scaling, mean * unit, centred, n_obs), ~is_sound


def _spread_about(rows: Rows, scaling: Scaling) -> tuple[Spread, Array]:
    """Also returns where digits cancelled, or the squares came near the end of the range."""
    return _spread_from(_sums_about(rows, scaling), scaling, bk=rows.bk)


def _carefully(rows: Rows) -> Spread:
    """Scale by the range, which keeps squares within that of floats and a constant exact."""
    bk = rows.bk
    check_finite(rows)
    center, scale = column_range(rows).cover(bk, centred=True)
    w_scale = bk.full((1,), 1.0)
    if rows.w is not None:
        heaviest = reduce_tiles(
            rows, _grid(rows), lambda t, _: bk.xp.max(t.w, axis=-1), bk.xp.maximum
        )
        w_scale = power_of_two_above(bk.xp.sqrt(heaviest), bk)
    scaling = Scaling(bk.empty((0, 1)), center, bk.empty((0, 1)), scale, w_scale)
    first, _ = _spread_about(rows, scaling)
    return _spread_about(rows, scaling._replace(y_center=first.mean))[0]


def column_spread(rows: Rows) -> Spread:
    """Return each column's mean and sum of squares. Most take one pass, about a sample's mean."""
    bk = rows.bk
    plain = Scaling(bk.empty((0, 1)), bk.full((1,), 0.0))
    guess, _ = _spread_about(rows.sample(_SAMPLE), plain)
    spread, in_doubt = _spread_about(rows, plain._replace(y_center=guess.mean))
    if not len(ids := np.flatnonzero(np.broadcast_to(bk.to_numpy(in_doubt), rows.n_problems))):
        return spread
    if bk.tracks_gradient:
        # Sums that are NaN would spoil the gradient, even once they are replaced.
        return _carefully(rows)
    return patch(spread, ids, _carefully(rows.select(ids)), rows.n_problems, bk)


def log_powers(w: Array, xp: Namespace) -> list[Array]:
    """Return the logarithms of weights, and their squares. An absent row gives 0."""
    logs = xp.log(nonzero(w, xp))
    return [logs, logs * logs]


@fusable
def _log_weights(rows: Rows) -> Array:
    xp = rows.bk.xp
    grid = tile_grid(rows, rows.x.operand.n_features + 4, shared=rows.shares_x)
    return reduce_tiles(
        rows, grid, lambda t, _: xp.stack([xp.sum(a, axis=-1) for a in log_powers(t.w, xp)])
    )


def sum_log_weights(rows: Rows) -> Array:
    """Return the sums (2, B) of `log_powers`.

    The first is part of the log-likelihood. Together they tell whether the weights are equal.
    """
    if rows.w is None:
        return rows.bk.full((2, 1), 0.0)
    rows = rows.select(range(1)) if rows.shares_design else rows
    return map_slabs(lambda ids: _log_weights(rows.select(ids)), rows.classes(), 0, rows.bk)
