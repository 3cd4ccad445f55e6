"""Sums of products of scores, which are the middle of a sandwich estimate of the covariance.

A row's score is its terms times its residual. Scores are whitened before they are multiplied, so
that an ill-conditioned basis costs no more digits here than it did in the fit.
"""

from typing import NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.records import as_index, pick
from gramfit._passes.rows import Rows, Subsets, Tile, count_rows
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import add_records, fold_pairwise, reduce_tiles, tile_grid
from gramfit._sums.design import design_of, with_weights
from gramfit._sums.products import sum_products, sum_times
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import apply_to_rows, outer_over_rows, sum_squares

# A row whose leverage is this close to 1 is fitted exactly, and says nothing of its own variance.
_ROUNDING_OF_LEVERAGE = 1e-10


class ScoredFit(NamedTuple):
    """What scores are taken about."""

    scaling: Scaling
    coef: Array
    whitener: Array


class Cells(NamedTuple):
    """The rows of each cluster. Problem i has `counts[i]` of the subsets, from `firsts[i]` on."""

    subsets: Subsets
    firsts: Indices
    counts: Indices


def unexplained_share(leverage: Array, xp: Namespace) -> Array:
    """Return 1 - leverage, or NaN where that is only rounding."""
    return xp.where(1 - leverage > _ROUNDING_OF_LEVERAGE, 1 - leverage, float("nan"))


@compiled
def _scores(tile: Tile, fit: ScoredFit, *, power: int, basis: Basis, bk: Backend) -> Array:
    """Return whitened scores (r, B, m), each over (1 - leverage) to half of `power`."""
    xp, design = bk.xp, design_of(with_weights(tile, fit.scaling, bk), fit.scaling, basis, bk)
    residuals = design.y - design.times(fit.coef, xp)
    whitened = apply_to_rows(fit.whitener, design.columns, xp)
    if power:
        rest = unexplained_share(sum_squares(whitened, xp), xp)
        residuals = xp.where(
            rest > 0, residuals / (rest if power == 2 else xp.sqrt(rest)), 0.0 * residuals
        )
    out = bk.scratch((whitened.shape[0], *residuals.shape), "terms")
    return bk.compute_into(out, ..., "multiply", whitened, residuals)


@fusable
def independent_products(rows: Rows, fit: ScoredFit, *, power: int, basis: Basis) -> Array:
    """Sum each row's score times itself: (r, r, B)."""
    bk = rows.bk

    def products(tile: Tile, ids: range) -> Array:
        scores = _scores(tile, pick(fit, ids, bk), power=power, basis=basis, bk=bk)
        return sum_products(scores, scores, bk)

    return reduce_tiles(rows, tile_grid(rows, 6 * basis.size, min_rows=basis.size), products)


def _bartlett(scores: Array, lags: int, bk: Backend) -> Array:
    """Bartlett's weights count the windows of lags + 1 rows that hold both rows of a pair."""
    xp, width = bk.xp, min(lags + 1, scores.shape[-1])
    running = xp.cumulative_sum(scores, axis=-1)
    total = running[..., -1:]
    parts = [running[..., :width], total - running[..., -width:-1]]
    parts += [running[..., width:] - running[..., :-width]] * (width < scores.shape[-1])
    products = sum(outer_over_rows(part, part, xp) for part in parts if part.shape[-1])
    return (products + (lags + 1 - width) * outer_over_rows(total, total, xp)) / (lags + 1)


def nearby_products(rows: Rows, fit: ScoredFit, *, lags: int, basis: Basis) -> Array:
    """Sum the products of scores up to `lags` rows apart, for groups of like length."""
    bk = rows.bk

    def products(tile: Tile, ids: range) -> Array:
        return _bartlett(_scores(tile, pick(fit, ids, bk), power=0, basis=basis, bk=bk), lags, bk)

    problems, runs = tile_grid(rows, 6 * basis.size, min_rows=max(basis.size, 8 * lags))
    # Each tile reaches back to its neighbour's last rows, whose own pairs then count twice.
    overlaps = [range(run.start - lags, run.start) for run in runs[1:] if lags]
    longer = [range(max(0, run.start - lags), run.stop) for run in runs]
    total = reduce_tiles(rows, (problems, longer), products)
    return total - reduce_tiles(rows, (problems, overlaps), products) if overlaps else total


@fusable
def _summed_scores(rows: Rows, scaling: Scaling, coef: Array, basis: Basis) -> tuple[Array, Array]:
    bk, xp = rows.bk, rows.bk.xp

    def sums(tile: Tile, ids: range) -> tuple[Array, Array]:
        own = pick(scaling, ids, bk)
        design = design_of(with_weights(tile, own, bk), own, basis, bk)
        residuals = design.y - design.times(pick(coef, ids, bk), xp)
        return sum_times(design.columns, residuals, bk), count_rows(tile, bk)

    return reduce_tiles(rows, tile_grid(rows, 4 * basis.size), sums)


def clustered_products(
    rows: Rows, fit: ScoredFit, cells: Cells, basis: Basis
) -> tuple[Array, Array]:
    """Sum each cluster's total score times itself (r, r, B), and count the clusters with rows."""
    bk, xp, count = rows.bk, rows.bk.xp, rows.n_problems
    order, starts, lengths = cells.subsets

    def of_some(places: Indices) -> tuple[Array, Array]:
        # Each cluster of each problem is worked as a problem of its own.
        real, owners = places < cells.counts[:, None], np.repeat(np.arange(count), len(places))
        which = np.where(real, cells.firsts[:, None] + places, 0).ravel()
        subsets = Subsets(order, starts[which], lengths[which] * real.ravel())
        each = rows._replace(subsets=None).select(owners).in_subsets(subsets)

        def slab(ids: Selection) -> tuple[Array, Array]:
            return _summed_scores(
                each.select(ids), *pick(fit[:2], owners[as_index(ids)], bk), basis
            )

        totals, n_obs = map_slabs(slab, each.classes(), basis.size, bk)
        scores = apply_to_rows(fit.whitener, xp.reshape(totals, (-1, *real.shape)), xp)
        seen = xp.reshape(xp.broadcast_to(bk.floats(n_obs > 0), owners.shape), real.shape)
        return outer_over_rows(scores, scores, xp), xp.sum(seen, axis=-1)

    most, step = max(1, int(cells.counts.max())), max(1, bk.tile_elements // (count * basis.size))
    runs = (np.arange(first, min(first + step, most)) for first in range(0, most, step))
    return fold_pairwise(map(of_some, runs), add_records)
