"""One pass over the rows, for the sums that the normal equations need."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.gram_plan import device_plan, gram_plan, moment_pairs
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._fusing.launch import fusable, fused_on_tile
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile, count_rows, used_by_any
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.absorbed import Absorbed
from gramfit._sums.design import Design, design_of, scaled_target
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import dot_over_rows, outer_over_rows


class Moments(NamedTuple):
    """Weighted sums over the rows, in scaled units."""

    gram: Array
    """(p, p, B), or its distinct entries while they are being summed."""
    cross: Array
    """(p, B): terms times y."""
    yy: Array
    n_obs: Array


def _with_target(gram: Array, design: Design, tile: Tile, bk: Backend) -> Moments:
    cross = design.transposed_times(design.y, bk.xp)
    return Moments(gram, cross, bk.xp.vecdot(design.y, design.y), count_rows(tile, bk))


@compiled
def _linear_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend
) -> tuple[Moments, Array | None]:
    """Return moments whose Gram matrix lacks the constant, and the constant's row of it."""
    xp, design = bk.xp, design_of(tile, scaling, basis, bk, constant_apart=True)
    first = None if design.constant is None else design.transposed_times(design.constant, xp)
    return _with_target(
        outer_over_rows(design.columns, design.columns, xp), design, tile, bk
    ), first


@compiled
def _bordered(inner: Array, first: Array, *, bk: Backend) -> Array:
    """Give Gram matrices (p - 1, p - 1, B) a first row and column (p, B)."""
    gram = bk.empty((first.shape[0], *first.shape))
    gram = bk.put(gram, (slice(1, None), slice(1, None), ...), inner)
    return bk.put(bk.put(gram, (0, ...), first), (slice(None), 0, ...), first)


@compiled
def _planned_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, planned: bool, bk: Backend
) -> Moments:
    xp, design = bk.xp, design_of(tile, scaling, basis, bk)
    terms = design.columns
    products = [
        outer_over_rows(bk.take_to_scratch(terms, left, "left terms"), terms[right, ...], xp)
        for left, right in gram_plan(basis, planned=planned).blocks
    ]
    flat = [xp.reshape(block, (-1, terms.shape[1])) for block in products]
    return _with_target(flat[0] if len(flat) == 1 else xp.concat(flat), design, tile, bk)


def _in_plan_order(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> Array:
    design = design_of(tile, scaling, basis, bk)
    y = bk.xp.broadcast_to(design.y, (1, *design.columns.shape[1:]))
    return bk.take(bk.xp.concat([design.columns, y]), device_plan(basis)[0])


def _device_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Return the distinct moments of the terms and y, and the count of rows."""
    xp, columns = bk.xp, fused_on_tile(_in_plan_order, tile, scaling, basis=basis, bk=bk)
    products = (
        outer_over_rows(columns[left, ...], columns[right, ...], xp)
        for left, right in device_plan(basis)[1].blocks
    )
    return xp.concat([xp.reshape(p, (-1, columns.shape[1])) for p in products]), count_rows(
        tile, bk
    )


@compiled
def _pooled_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, repeats: bool, only_gaps: bool, bk: Backend
) -> Moments:
    """Each problem's moments are its weights times one table of products of terms."""
    xp, pairs = bk.xp, moment_pairs(basis, repeats=repeats)
    shared = Tile(tile.x, None, bk.floats(used_by_any(tile.w, bk)))
    terms = design_of(shared, scaling, basis, bk).columns
    y = scaled_target(tile, scaling, bk)
    gram = dot_over_rows(bk.take(terms, pairs.left) * bk.take(terms, pairs.right), tile.w, xp)
    # Weights of 0 and 1 leave y as it is, and the constant's moment counts them.
    weighted = y if only_gaps else y * tile.w
    n_obs = (
        xp.astype(gram[int(pairs.layout[0]), :], bk.int_dtype)
        if only_gaps
        else count_rows(tile, bk)
    )
    return Moments(gram, dot_over_rows(terms, weighted, xp), xp.vecdot(weighted, y), n_obs)


@fusable
def sum_moments(rows: Rows, scaling: Scaling, basis: Basis, *, pooled: bool = False) -> Moments:
    """Read the rows once. Targets on one X can be `pooled` if they share its scaling too."""
    if split := Absorbed.of(rows, basis):
        return Moments(*split.moments(scaling, sum_moments))
    bk, size, (complete, kept) = rows.bk, basis.size, basis.complete
    # The moments of all powers repeat themselves, which pays unless most terms are flags'.
    if basis.flags and complete.size > 1.5 * size:
        complete, kept = basis.with_constant, slice(int(not basis.intercept), None)

    def summed(function: Callable[..., Any], width: int, shared: bool, min_rows: int = 1) -> Any:
        grid = tile_grid(rows, width, shared=shared, min_rows=min_rows)
        return reduce_tiles(rows, grid, lambda t, ids: function(t, pick(scaling, ids, bk), bk=bk))

    # Each tile writes a Gram matrix, which must cost little beside its products.
    min_rows = min(8 * size, 8192, max(size, -(-rows.n_rows // bk.thread_count())))
    shape = (complete.size + 1, rows.shares_design, min_rows)
    layout: Indices | None
    # Only in a complete basis of monomials is each product of terms one of a few moments.
    repeats = scaling.shape.nodes is None and not (complete.flags or complete.chosen)
    if pooled and not bk.tracer:
        pairs = moment_pairs(complete, repeats=repeats)
        layout = pairs.layout
        sums = summed(
            partial(_pooled_moments, basis=complete, repeats=repeats, only_gaps=rows.w is None),
            size + 2 * len(pairs.left),
            True,
            # Each tile makes the table anew, and writes all of its problems' moments.
            bk.tile_elements // 2048,
        )
    elif bk.tracer:
        sums = summed(partial(_planned_moments, basis=complete, planned=False), *shape)
        # A trace leaves out the products that nothing uses.
        pairs = moment_pairs(complete, repeats=repeats)
        layout = (pairs.left * complete.size + pairs.right)[pairs.layout]
    elif basis.is_linear:
        sums, first = summed(partial(_linear_moments, basis=basis), *shape)
        gram = sums.gram if first is None else _bordered(sums.gram, first, bk=bk)
        return Moments(gram, sums.cross, sums.yy, sums.n_obs)
    elif repeats and basis.crossed and not bk.on_host and (rows.n_problems == 1 or not shape[1]):
        entries, n_obs = summed(partial(_device_moments, basis=complete), *shape)
        places = np.reshape(device_plan(complete)[1].layout, (complete.size + 1, -1))  # type: ignore[arg-type]
        cross, layout = bk.take(entries, places[-1]), places[:-1, :-1].ravel()
        sums = Moments(entries, cross[:-1, :], cross[-1, :], n_obs)
    else:
        # Planning costs about as much as these rows do. XLA is slow on the plan's thin slices.
        planned = bk.mutable and rows.n_problems * rows.n_rows > 1000 + size * (1 + size // 250)
        planned = planned and repeats
        layout = gram_plan(complete, planned=planned).layout
        sums = summed(partial(_planned_moments, basis=complete, planned=planned), *shape)

    entries = sums.gram if layout is None else bk.take(sums.gram, layout)
    gram = bk.xp.reshape(entries, (complete.size, complete.size, entries.shape[-1]))
    return Moments(
        bk.take(bk.take(gram, kept), kept, 1), bk.take(sums.cross, kept), sums.yy, sums.n_obs
    )
