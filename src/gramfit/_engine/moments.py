"""One pass over the rows, for the sums that the normal equations need."""

from typing import Any, NamedTuple

from gramfit._backends import Backend, kernel
from gramfit._engine.centering import pools_targets
from gramfit._engine.design import (
    Design,
    design_of,
    expand,
    keeps_layout,
    scaled_target,
    weighted_system,
)
from gramfit._engine.records import pick
from gramfit._engine.rows import Rows, Tile, count_rows, used_by_any
from gramfit._engine.scaling import Scaling
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis
from gramfit._kernels.gram import bordered, gram_plan, moment_pairs, multiply_blocks, unpack_gram
from gramfit._types import Array


class Moments(NamedTuple):
    """Weighted sums over the rows, in scaled units."""

    gram: Array
    """(p, p, B), or its distinct entries while they are being summed."""
    cross: Array
    """(p, B): terms times y."""
    yy: Array
    n_obs: Array


@kernel
def _tile_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, planned: bool, dtype: Any, bk: Backend
) -> Moments:
    if keeps_layout(basis):
        design, y = design_of(tile, scaling, basis, bk, dtype)
        gram = bk.floats(bk.cross(design.columns, design.columns))
        gram = (gram, None if design.constant is None else design.project(design.constant, bk))
    else:
        terms, y = weighted_system(tile, scaling, basis, bk, dtype)
        design = Design(terms[int(not basis.intercept) :, ...])
        plan = gram_plan(basis, planned=planned)
        gram = bk.floats(multiply_blocks(terms, plan, bk))
    return Moments(gram, design.project(y, bk), bk.dot_rows(y, y), count_rows(tile, bk))


@kernel
def _pooled_moments(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> Moments:
    terms = expand(tile.x, scaling, basis, bk, keep=used_by_any(tile.w, bk))
    pairs = moment_pairs(basis)
    y = scaled_target(tile, scaling, bk)
    weighted = y * tile.w
    return Moments(
        bk.project(bk.take(terms, pairs.left) * bk.take(terms, pairs.right), tile.w),
        bk.project(terms[int(not basis.intercept) :, ...], weighted),
        bk.dot_rows(weighted, y),
        count_rows(tile, bk),
    )


def _sum_pooled(rows: Rows, scaling: Scaling, basis: Basis) -> Moments:
    bk, pairs = rows.bk, moment_pairs(basis)
    sums = reduce_tiles(
        rows,
        tile_grid(rows, basis.size + 3 * len(pairs.left), shared=True),
        lambda tile, ids: _pooled_moments(tile, pick(scaling, ids, bk), basis=basis, bk=bk),
    )
    return sums._replace(gram=unpack_gram(sums.gram, pairs.layout, basis.size, bk))


def sum_moments(rows: Rows, scaling: Scaling, basis: Basis, dtype: Any = None) -> Moments:
    """Read the rows once. Unweighted rows may have their products made in another `dtype`."""
    if pools_targets(rows) and scaling.scale is None:
        return _sum_pooled(rows, scaling, basis)
    bk, size = rows.bk, basis.size
    # Planning costs about as much as these rows do. XLA is slow on the plan's thin slices.
    planned = bk.mutable and rows.n_problems * rows.n_rows > 1000 + size * (1 + size // 250)
    # Each tile writes a Gram matrix, which must cost little beside its products.
    min_rows = min(8 * size, 8192, max(size, -(-rows.n_rows // bk.thread_count())))
    sums = reduce_tiles(
        rows,
        tile_grid(rows, size + 1, shared=rows.shares_design, min_rows=min_rows),
        lambda tile, ids: _tile_moments(
            tile, pick(scaling, ids, bk), basis=basis, planned=planned, dtype=dtype, bk=bk
        ),
    )
    if keeps_layout(basis):
        return sums._replace(gram=bordered(*sums.gram, bk=bk))
    layout = gram_plan(basis, planned=planned).layout
    return sums._replace(gram=unpack_gram(sums.gram, layout, size, bk))
