"""Choosing a scaling: a guess from a few rows, or a measurement of them all."""

from typing import NamedTuple

from gramfit._basis.terms import Basis, basis_for
from gramfit._devices import Backend, compiled
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile, used_by_any
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.columns import Range
from gramfit._sums.design import design_of
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._sums.scaling import Scaling, no_scaling
from gramfit._types import Array
from gramfit.kernels._algebra import dot_over_rows, nonzero

# With this many targets on one X, their weighted Gram matrices are best made as one product.
_POOLED_TARGETS = 16
# Centres keep this few bits of the range, so that whole numbers are centred with no rounding.
_CENTRE_BITS = 30


def pools_targets(rows: Rows) -> bool:
    """Tell whether many targets share X but have weights or gaps of their own."""
    return rows.n_problems >= _POOLED_TARGETS and rows.shares_x and not rows.shares_design


@compiled
def _sums(tile: Tile, *, n_features: int, bk: Backend) -> tuple[Array, Array, Array]:
    """Return the sums of the weights (B,), of weighted x (features, B) and of weighted y (B,)."""
    x, y, w = bk.floats(tile.x[:n_features, ...]), bk.floats(tile.y), tile.w
    if w is None:
        total = bk.full((1,), float(y.shape[-1]))
        return total, bk.xp.sum(x, axis=-1), bk.xp.sum(y, axis=-1)
    present = w != 0
    in_use = used_by_any(w, bk) if x.shape[1] == 1 else present
    sum_x = dot_over_rows(bk.keep_where(in_use, x), w, bk.xp)
    return bk.xp.sum(w, axis=-1), sum_x, bk.xp.vecdot(bk.keep_where(present, y), w)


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
    y_center = sum_y / nonzero(total, bk.xp)
    if pools_targets(rows):
        sum_x, total = (bk.xp.sum(a, axis=-1, keepdims=True) for a in (sum_x, total))
    return Scaling(sum_x / nonzero(total, bk.xp), y_center)


class _Extremes(NamedTuple):
    x: Range
    y: Range
    heaviest: Array


@compiled
def _extremes(tile: Tile, *, n_features: int, bk: Backend) -> _Extremes:
    heaviest = bk.full((1,), 1.0) if tile.w is None else bk.xp.max(tile.w, axis=-1)
    x = tile.x[:n_features, ...]
    return _Extremes(Range.of(x, tile.w, bk), Range.of(tile.y, tile.w, bk), heaviest)


@compiled
def _covering(extremes: _Extremes, *, centred: bool, bk: Backend) -> Scaling:
    center, scale = extremes.x.cover(bk, centred=centred)
    y_center, y_scale = extremes.y.cover(bk, centred=centred)
    w_scale = power_of_two_above(bk.xp.sqrt(extremes.heaviest), bk)
    return Scaling(center, y_center, scale, y_scale, w_scale)


@compiled
def _scaled_sums(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> tuple[Array, Array]:
    design = design_of(tile, scaling, basis, bk, constant_apart=True)
    ones = design.columns[0, ...] if design.constant is None else design.constant
    return design.transposed_times(ones, bk.xp), dot_over_rows(ones[None, ...], design.y, bk.xp)[
        0, :
    ]


def measure_scaling(rows: Rows, basis: Basis) -> Scaling:
    """Centre each problem on its own weighted means, and scale it by its own range."""
    bk, xp = rows.bk, rows.bk.xp
    extremes = reduce_tiles(
        rows,
        _grid(rows),
        lambda tile, _: _extremes(tile, n_features=basis.n_features, bk=bk),
        lambda a, b: _Extremes(
            a.x.united(b.x, xp), a.y.united(b.y, xp), xp.maximum(a.heaviest, b.heaviest)
        ),
    )
    rough = _covering(extremes, centred=basis.centred, bk=bk)
    if not basis.centred:
        return rough

    linear = basis_for(basis.n_features, 1)
    sums, sum_y = reduce_tiles(
        rows,
        _grid(rows),
        lambda tile, ids: _scaled_sums(tile, pick(rough, ids, bk), basis=linear, bk=bk),
    )
    steps = 2.0**_CENTRE_BITS / nonzero(sums[0, :], xp)
    return rough._replace(
        center=rough.center + xp.round(sums[1:, :] * steps) * 2.0**-_CENTRE_BITS * rough.scale,
        y_center=rough.y_center + xp.round(sum_y * steps) * 2.0**-_CENTRE_BITS * rough.y_scale,
    )
