"""Choosing a scaling: a guess from a few rows, or a measurement of them all."""

from typing import NamedTuple

from gramfit._backends import Backend, kernel
from gramfit._engine.design import design_of
from gramfit._engine.records import pick
from gramfit._engine.rows import Rows, Tile, used_by_any
from gramfit._engine.scaling import Scaling, no_scaling, scale_for
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis, basis_for
from gramfit._kernels.linalg import nonzero, power_of_two_above
from gramfit._types import Array

# With this many targets on one X, their weighted Gram matrices are best made as one product.
_POOLED_TARGETS = 16
# Centres keep this few bits of the range, so that whole numbers are centred with no rounding.
_CENTRE_BITS = 30


def pools_targets(rows: Rows) -> bool:
    """Tell whether many targets share X but have weights or gaps of their own."""
    return rows.n_problems >= _POOLED_TARGETS and rows.shares_x and not rows.shares_design


@kernel
def _sums(tile: Tile, *, n_features: int, bk: Backend) -> tuple[Array, Array, Array]:
    """Return the sums of the weights (B,), of weighted x (features, B) and of weighted y (B,)."""
    x, y, w = bk.floats(tile.x[:n_features, ...]), bk.floats(tile.y), tile.w
    if w is None:
        total = bk.full((1,), float(y.shape[-1]))
        return total, bk.reduce_rows("sum", x), bk.reduce_rows("sum", y)
    present = w != 0
    in_use = used_by_any(w, bk) if x.shape[1] == 1 else present
    sum_x = bk.project(bk.keep_where(in_use, x), w)
    return bk.reduce_rows("sum", w), sum_x, bk.dot_rows(bk.keep_where(present, y), w)


def _grid(rows: Rows) -> tuple[list[range], list[range]]:
    return tile_grid(rows, rows.x.operand.n_features + 3, shared=rows.shares_design)


def guess_scaling(rows: Rows, basis: Basis) -> Scaling:
    """Centre on the means of a few rows. The solver finds out if that was not good enough."""
    bk = rows.bk
    if not basis.centred:
        return no_scaling(basis, bk)
    # High powers suffer more from a centre that is a little off.
    sample = rows.sample(16 * max(1, basis.degree - 1) ** 2 if rows.n_problems > 1 else 256)
    total, sum_x, sum_y = reduce_tiles(
        sample, _grid(sample), lambda tile, _: _sums(tile, n_features=basis.n_features, bk=bk)
    )
    if not rows.weighted:
        return Scaling(sum_x / total, sum_y / total)
    y_center = sum_y / nonzero(total, bk)
    if pools_targets(rows):
        sum_x, total = (bk.xp.sum(a, axis=-1, keepdims=True) for a in (sum_x, total))
    return Scaling(sum_x / nonzero(total, bk), y_center)


class Extremes(NamedTuple):
    """The largest of each quantity over the rows that count, or -inf if none does."""

    x: Array
    minus_x: Array
    y: Array
    minus_y: Array
    w: Array


@kernel
def _extremes(tile: Tile, *, n_features: int, bk: Backend) -> Extremes:
    xp = bk.xp
    found = []
    for values in (bk.floats(tile.x[:n_features, ...]), bk.floats(tile.y)):
        high = low = values
        if tile.w is not None:
            present = tile.w != 0
            high, low = xp.where(present, values, -xp.inf), xp.where(present, values, xp.inf)
        found += [bk.reduce_rows("max", high), -bk.reduce_rows("min", low)]
    heaviest = bk.full((1,), 1.0) if tile.w is None else bk.reduce_rows("max", tile.w)
    return Extremes._make([*found, heaviest])


def find_extremes(rows: Rows, n_features: int) -> Extremes:
    """Return the range of each feature and target, in one pass."""
    bk = rows.bk
    return reduce_tiles(
        rows,
        _grid(rows),
        lambda tile, _: _extremes(tile, n_features=n_features, bk=bk),
        lambda a, b: Extremes._make(map(bk.xp.maximum, a, b)),
    )


@kernel
def _cover(high: Array, minus_low: Array, *, centred: bool, bk: Backend) -> tuple[Array, Array]:
    """Return a centre and a scale that bring a range within [-1, 1]."""
    xp = bk.xp
    seen = high >= -minus_low
    high, low = xp.where(seen, high, 0.0), xp.where(seen, -minus_low, 0.0)
    if not centred:
        return xp.zeros_like(high), power_of_two_above(xp.maximum(high, -low), bk)
    half = high / 2 - low / 2
    return low + half, scale_for(half, high, bk)


@kernel
def _scaled_sums(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> tuple[Array, Array]:
    design, y = design_of(tile, scaling, basis, bk)
    ones = design.columns[0, ...] if design.constant is None else design.constant
    return design.project(ones, bk), bk.project(ones[None, ...], y)[0, :]


def measure_scaling(rows: Rows, basis: Basis) -> Scaling:
    """Centre each problem on its own weighted means, and scale it by its own range."""
    bk, xp = rows.bk, rows.bk.xp
    extremes = find_extremes(rows, basis.n_features)
    center, scale = _cover(extremes.x, extremes.minus_x, centred=basis.centred, bk=bk)
    y_center, y_scale = _cover(extremes.y, extremes.minus_y, centred=basis.centred, bk=bk)
    rough = Scaling(center, y_center, scale, y_scale, power_of_two_above(xp.sqrt(extremes.w), bk))
    if not basis.centred:
        return rough

    linear = basis_for(basis.n_features, 1)
    sums, sum_y = reduce_tiles(
        rows,
        _grid(rows),
        lambda tile, ids: _scaled_sums(tile, pick(rough, ids, bk), basis=linear, bk=bk),
    )
    steps = 2.0**_CENTRE_BITS / nonzero(sums[0, :], bk)
    return rough._replace(
        center=center + xp.round(sums[1:, :] * steps) * 2.0**-_CENTRE_BITS * scale,
        y_center=y_center + xp.round(sum_y * steps) * 2.0**-_CENTRE_BITS * y_scale,
    )
