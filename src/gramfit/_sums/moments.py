"""One pass over the rows, for the sums that the normal equations need."""

from functools import partial
from typing import NamedTuple

from gramfit._basis.gram_plan import ProductPlan, gram_plan, repeats_moments
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._fusing.launch import fused
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile, count_rows, used_by_any
from gramfit._passes.tiling import over_uploads, reduce_tiles, tile_grid
from gramfit._sums.absorbed import Absorbed
from gramfit._sums.design import design_of, scaled_target
from gramfit._sums.products import sum_products, sum_times
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import dot_over_rows

_FEWEST_PLANNED_ROWS, _FEWEST_PLANNED_TERMS = 1500, 16


class Moments(NamedTuple):
    """Weighted sums over the rows, in scaled units."""

    gram: Array
    """(p, p, B)"""
    xty: Array
    """(p, B): terms times y."""
    yy: Array
    n_obs: Array


def _own_terms(terms: Array, basis: Basis, bk: Backend) -> Array:
    """Keep the terms of a basis, among those that its plan multiplies."""
    return terms if terms.shape[0] == basis.size else bk.take(terms, basis.complete[1])


@compiled
def _tile_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, planned: bool, bk: Backend
) -> Moments:
    expanded, plan = gram_plan(basis, monomials=True) if planned else (basis, None)
    terms, y = design_of(tile, scaling, expanded, bk)
    gram, xty = (
        sum_products(terms, terms, bk, plan),
        sum_times(_own_terms(terms, basis, bk), y, bk),
    )
    return Moments(gram, xty, bk.xp.vecdot(y, y), count_rows(tile, bk))


def _moments(rows: Rows, scaling: Scaling, basis: Basis) -> Moments:
    bk, planned = rows.bk, scaling.shape.nodes is None and repeats_moments(basis)
    if not bk.tracer:
        # Several small products pay only on many rows and terms, and XLA is slow on them.
        is_large = rows.n_values > _FEWEST_PLANNED_ROWS and basis.size >= _FEWEST_PLANNED_TERMS
        planned = planned and is_large and bk.mutable
    of_tile = partial(_tile_moments, basis=basis, planned=planned, bk=bk)
    # Each tile writes a Gram matrix, which must cost little beside its products.
    grid = tile_grid(
        rows, basis.size + 2, shared=rows.shares_design, min_rows=min(8 * basis.size, 8192)
    )
    return reduce_tiles(rows, grid, lambda tile, ids: of_tile(tile, pick(scaling, ids, bk)))


@compiled
def _pooled_tile(
    tile: Tile, scaling: Scaling, *, bases: tuple[Basis, Basis], plan: ProductPlan, bk: Backend
) -> Moments:
    xp, (basis, expanded) = bk.xp, bases
    shared = Tile(tile.x, None, bk.floats(used_by_any(tile.w, bk)))
    terms = design_of(shared, scaling, expanded, bk).columns
    left, right = (bk.take(terms, side) for side in plan.distinct_pairs)
    y = scaled_target(tile, scaling, bk)
    weighted = y * tile.w
    return Moments(
        dot_over_rows(left * right, tile.w, xp),
        dot_over_rows(_own_terms(terms, basis, bk), weighted, xp),
        xp.vecdot(weighted, y),
        count_rows(tile, bk),
    )


def _pooled_moments(rows: Rows, scaling: Scaling, basis: Basis) -> Moments:
    """Take each problem's moments as its weights times one table of products of terms."""
    bk, (expanded, plan) = rows.bk, gram_plan(basis, monomials=scaling.shape.nodes is None)
    of_tile = partial(_pooled_tile, bases=(basis, expanded), plan=plan, bk=bk)
    # Each tile makes the table anew, and writes all of its problems' moments.
    width, min_rows = basis.size + 2 * len(plan.distinct), bk.tile_elements // 2048
    grid = tile_grid(rows, width, shared=True, min_rows=min_rows)
    sums = reduce_tiles(rows, grid, lambda tile, ids: of_tile(tile, pick(scaling, ids, bk)))
    gram = bk.take(sums.gram, plan.among_distinct)
    return sums._replace(gram=bk.xp.reshape(gram, (basis.size, basis.size, -1)))


def sum_moments(rows: Rows, scaling: Scaling, basis: Basis, *, pooled: bool = False) -> Moments:
    """Read the rows once. Targets on one X can be `pooled` if they share its scaling too."""
    if split := Absorbed.of(rows, basis):
        return Moments(*split.moments(scaling, sum_moments))
    if rows.needs_uploads:
        return over_uploads(
            rows,
            lambda own, ids: sum_moments(own, pick(scaling, ids, own.bk), basis, pooled=pooled),
        )
    portable = _pooled_moments if pooled else _moments
    return fused(_moments, rows, scaling, basis) or portable(rows, scaling, basis)
