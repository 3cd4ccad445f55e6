"""How fine the data are, which a factor alone cannot show.

Beside one wild value or one heavy weight, all other rows look alike, and real terms look
dependent. These few numbers tell a term that is dependent from one that arithmetic has lost.
"""

from typing import NamedTuple

from gramfit._devices import Backend, Namespace, compiled
from gramfit._passes.rows import Rows, Tile, used_by_any
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.columns import Range
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero

_SAMPLE = 64


class Resolution(NamedTuple):
    """From a sample of the rows, in the user's units."""

    x: Range
    """(features, B)"""
    y: Range
    detail: Array
    """(features, B): the width of a feature's bulk, or infinity if it was not seen to vary."""
    lightest: Array
    """(B,): the root of the least weight of all the rows."""

    def where_seen(self, seen: Array, xp: Namespace) -> Resolution:
        """Return that of no rows in the problems that are not `seen` (B,)."""

        def lows(values: Array) -> Array:
            return xp.where(seen, values, xp.inf)

        x, y = (Range(lows(extent.low), -lows(-extent.high)) for extent in (self.x, self.y))
        return Resolution(x, y, lows(self.detail), lows(self.lightest))

    def united(self, other: Resolution, xp: Namespace) -> Resolution:
        """Return the resolution of the rows of both."""
        detail = xp.minimum(self.detail, other.detail)
        for ours, theirs in zip(self.x, other.x, strict=True):
            # Rows that arrive one at a time show their spacing only here.
            gap = xp.abs(ours - theirs)
            shows = xp.isinf(self.detail + other.detail) & (gap > 1e-6 * xp.abs(ours))
            detail = xp.where(shows & (gap < detail), gap, detail)
        lightest = xp.minimum(self.lightest, other.lightest)
        return Resolution(self.x.united(other.x, xp), self.y.united(other.y, xp), detail, lightest)


@compiled
def _of_tile(tile: Tile, rounding: Array, *, only_gaps: bool, bk: Backend) -> Resolution:
    xp, w, x = bk.xp, tile.w, bk.floats(tile.x[: rounding.shape[0], ...])
    present = w if w is None or x.shape[1] > 1 else bk.floats(used_by_any(w, bk))
    ordered = xp.sort(
        x if present is None else xp.where(present != 0, x, xp.inf), axis=-1, stable=False
    )
    ordered = xp.concat([ordered, ordered[..., -1:]], axis=-1)
    gaps = ordered[..., 1:] - ordered[..., :-1]
    real = xp.isfinite(gaps) & (gaps > rounding[..., None] * xp.abs(ordered[..., 1:]))
    count = xp.sum(xp.astype(real, bk.int_dtype), axis=-1, dtype=bk.int_dtype)
    # The median gap times their number is about the range, but ignores outliers and empty space.
    middle = xp.astype(bk.floats(count) / 2 - 0.25, bk.int_dtype)[..., None]
    gaps = xp.sort(xp.where(real, gaps, xp.inf), axis=-1, stable=False)
    detail = xp.take_along_axis(gaps, middle, axis=-1)[..., 0] * nonzero(bk.floats(count), xp)
    y, lightest = Range.of(tile.y, w, bk), bk.full((1,), 1.0)
    if w is not None:
        least = xp.where(y.low <= y.high, lightest, xp.inf) if only_gaps else Range.of(w, w, bk).low
        lightest = xp.sqrt(least)
    return Resolution(Range.of(x, present, bk), y, detail, lightest)


def _least_weight(rows: Rows) -> Array:
    """Return each problem's least weight (B,) among the rows that count."""
    bk, rows = rows.bk, rows._replace(progress=None)
    rows = rows if "x" in rows.gaps else rows.without_features()
    grid = tile_grid(rows, rows.x.operand.n_features + 4, shared=rows.shares_design)
    return reduce_tiles(rows, grid, lambda tile, _: Range.of(tile.w, tile.w, bk).low, bk.xp.minimum)


def resolution_of(rows: Rows, rounding: Array) -> Resolution:
    """Measure a sample of each problem's rows."""
    sample = rows.sample(_SAMPLE)
    problems = tile_grid(sample, 4 * rounding.shape[0] + 2, shared=rows.shares_x)[0]
    if rows.shares_x and not rows.shares_design:
        problems = [range(rows.n_problems)]
    grid = (problems, [range(sample.n_rows)])
    found = reduce_tiles(
        sample, grid, lambda tile, _: _of_tile(tile, rounding, only_gaps=rows.w is None, bk=rows.bk)
    )
    if rows.w is None or sample.n_rows == rows.n_rows:
        return found
    # A few light rows can be all that determines a term, and a sample would miss them.
    return found._replace(lightest=rows.bk.xp.sqrt(_least_weight(rows)))
