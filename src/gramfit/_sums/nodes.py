"""Leja points, at which a Newton basis is well conditioned on any data.

Term k + 1 is term k times (x - node), where the node is the x of the row at which |term k| sqrt(w)
is largest. So a feature with only k distinct values makes term k exactly zero. Each tile picks its
own points, and the winners of two tiles play again, which takes one pass whatever the degree.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.fitted import BasisTransform
from gramfit._basis.polynomials import with_crossed
from gramfit._basis.terms import Basis, as_slice
from gramfit._devices import Backend, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.records import copied, moved
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.powers_of_two import power_of_two, power_of_two_above
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import batch_last, finite_or_zero, nonzero, stack_rows


class Leja(NamedTuple):
    """The points of c features, each (degree + 1, c, B)."""

    nodes: Array
    roots: Array
    """The root of the weight at each node, or 0 once the distinct values have run out."""
    peaks: Array
    """A power of two above each term's largest value, once the one before is scaled to its own."""

    def n_distinct(self, basis: Basis, bk: Backend) -> Array:
        """Count distinct values (c, B), up to degree + 1. With no intercept, 0 is always one."""
        return bk.xp.sum(bk.floats(self.roots > 0), axis=0) + float(not basis.intercept)


@compiled
def _choose(x: Array, root: Array, rounding: Array, *, basis: Basis, bk: Backend) -> Leja:
    """Pick among rows (c, B, m). Values that differ only by their rounding count as one."""
    xp = bk.xp
    shape = np.broadcast_shapes(x.shape, root.shape)
    x, root = xp.broadcast_to(x, shape), xp.broadcast_to(root, shape)
    size, found = root, []
    for k in range(basis.degree + 1):
        at = xp.argmax(size, axis=-1)[..., None]
        peak, node, own = (xp.take_along_axis(a, at, axis=-1) for a in (size, x, root))
        own, peak = xp.where(peak > 0, own, 0.0), power_of_two_above(peak, bk)
        if k == 0 and not basis.intercept:
            node, own = xp.zeros_like(node), xp.zeros_like(own)
        found.append((node[..., 0], own[..., 0], peak[..., 0]))
        if k < basis.degree:
            gap = xp.abs(x - node)
            size = size / peak * bk.keep_where(gap > rounding[..., None] * xp.abs(node), gap)
    return Leja(*(xp.stack(list(field)) for field in zip(*found, strict=True)))


def leja_points(
    rows: Rows, features: Indices, rounding: Array, basis: Basis, *, pooled: bool = False
) -> Leja:
    """Find the points of some features. If `pooled`, one set serves all the targets on one X."""
    bk, xp, index = rows.bk, rows.bk.xp, as_slice(features)
    choose = partial(_choose, basis=basis, bk=bk)
    rounding = bk.take(rounding, index)

    def of_tile(tile: Tile, _: range) -> Leja:
        x = copied(bk.floats(bk.take(tile.x, index)), bk)
        if tile.w is None:
            return choose(x, bk.full((1, 1, 1), 1.0), rounding)
        w = bk.floats(xp.all(xp.isfinite(tile.x), axis=0)) if pooled else tile.w
        return choose(bk.keep_where(w != 0, x), xp.sqrt(w)[None, ...], rounding)

    def of_both(a: Leja, b: Leja) -> Leja:
        x, root = (
            batch_last(stack_rows(list(pair), xp), xp)
            for pair in ((a.nodes, b.nodes), (a.roots, b.roots))
        )
        return choose(x, root, rounding)

    rows = rows.select(range(1)) if pooled or rows.shares_design else rows
    return reduce_tiles(rows, tile_grid(rows, 6 * len(features)), of_tile, of_both)


@compiled
def _count_strangers(
    tile: Tile, nodes: Array, rounding: Array, *, index: Any, bk: Backend
) -> Array:
    xp, x = bk.xp, bk.floats(bk.take(tile.x, np.array(index)))
    is_new = True if tile.w is None else tile.w != 0
    for k in range(nodes.shape[0]):
        node = nodes[k, :, :, None]
        is_new = is_new & ~(xp.abs(x - node) <= rounding[..., None] * xp.abs(node))
    return xp.sum(bk.floats(is_new), axis=-1)


@fusable
def _strangers(rows: Rows, nodes: Array, rounding: Array, features: tuple[int, ...]) -> Array:
    count = partial(_count_strangers, index=features, bk=rows.bk)
    grid = tile_grid(rows, 3 * len(features))
    return reduce_tiles(rows, grid, lambda tile, _: count(tile, nodes, rounding))


def count_few_values(rows: Rows, sample: Rows, rounding: Array, basis: Basis) -> Array:
    """Count the values (features, 1) of one design's crossed features, where they are few.

    With more than `degree` values a feature has infinity, and so does a boolean.
    The `sample` may be on another backend than the rows, and the arrays are on that one.
    """
    bk, xp, crossed = (
        sample.bk,
        sample.bk.xp,
        np.setdiff1d(basis.crossed, basis.booleans).astype(np.intp),
    )
    counts = bk.full((basis.n_features, 1), xp.inf)
    if not len(crossed):
        return counts
    points = leja_points(sample, crossed, rounding, basis)
    seen = points.n_distinct(basis, bk)
    if not len(places := np.flatnonzero(bk.to_numpy(seen) <= basis.degree)):
        return counts
    # Checking all the rows against the sample's values costs far less than finding their own.
    few, seen = crossed[places], bk.take(seen, places)
    nodes = bk.take(xp.where(points.roots > 0, points.nodes, points.nodes[0, ...]), places, 1)
    one, home = rows.select(range(1)), rows.bk
    nodes, rounding = moved((nodes, rounding), bk, home)
    n_unseen = _strangers(one, nodes, home.take(rounding, few), tuple(few.tolist()))
    counts = bk.put_along(counts, few, seen, 0)
    if not len(again := few[np.flatnonzero(home.to_numpy(n_unseen))]):
        return counts
    found = leja_points(rows, again, rounding, basis).n_distinct(basis, home)
    return bk.put_along(counts, again, moved(found, home, bk), 0)


def newton_scaling(scaling: Scaling, points: Leja, basis: Basis, bk: Backend) -> Scaling:
    """Give the one crossed feature a Newton basis, with no centre to round its differences."""
    xp = bk.xp
    growth = xp.where(points.roots[1:, ...] > 0, xp.log2(points.peaks[1:, ...]), float("nan"))
    known = xp.sum(bk.floats(~xp.isnan(growth)), axis=0)
    # In these units the leading coefficients stay near 1, however high the degree.
    scale = power_of_two(
        xp.round(xp.sum(finite_or_zero(growth, xp), axis=0) / nonzero(known, xp)), bk
    )
    stretch = xp.where(xp.isnan(growth), 1.0, scale / points.peaks[1:, ...])
    return scaling._replace(
        center=with_crossed(scaling.center, xp.zeros_like(scale), basis, bk),
        scale=with_crossed(scaling.units(bk).x, scale, basis, bk),
        shape=BasisTransform(None, points.nodes[:-1, ...] / scale, stretch),
    )


def surplus_powers(n_distinct: Array, basis: Basis, bk: Backend) -> Array:
    """Tell which coefficients (p, B) hold a feature to a power that its values do not allow.

    `n_distinct` is (features, B). Of k values, the k-th power is a sum of lower ones.
    """
    limit = bk.xp.concat([n_distinct, bk.full((1, n_distinct.shape[-1]), 1.0)])
    factors, surplus = basis.factors[int(not basis.intercept) :], None
    for features in factors.T:
        power = np.count_nonzero(factors == features[:, None], axis=1) * (features >= 0)
        here = bk.constant(power[:, None]) >= bk.take(limit, features % (basis.n_features + 1))
        surplus = here if surplus is None else surplus | here
    return surplus
