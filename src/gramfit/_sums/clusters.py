"""Sums of products of the clusters' total scores.

A combination of terms that is nonzero in one cluster only, such as that cluster's own intercept, is
orthogonal to the residuals. Its score is 0 in every cluster, so no variance can be found for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._fusing.launch import fusable
from gramfit._passes.records import as_index, patch, pick
from gramfit._passes.rows import Rows, Subsets, Tile, count_rows
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import add_records, fold_pairwise, reduce_tiles, tile_grid
from gramfit._sums.design import design_of, with_weights
from gramfit._sums.products import sum_times
from gramfit._sums.scaling import Scaling
from gramfit._sums.scores import ScoredFit, ScoreSums
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import (
    apply,
    apply_to_rows,
    apply_transposed,
    batch_first,
    batch_last,
    diagonal,
    finite_or_zero,
    nonzero,
    outer_over_rows,
    product,
    sum_squares,
)
from gramfit.kernels._cholesky import invert_cholesky

# Each step of inverse iteration shrinks a direction by the shift over its eigenvalue.
_INVERSE_ITERATIONS = 4


class Cells(NamedTuple):
    """The rows of each cluster. Problem i has `counts[i]` of the subsets, from `firsts[i]` on."""

    subsets: Subsets
    firsts: Indices
    counts: Indices

    def select(self, ids: Selection) -> Cells:
        """Return the clusters of some problems."""
        return Cells(self.subsets, self.firsts[as_index(ids)], self.counts[as_index(ids)])


@fusable
def _summed_scores(rows: Rows, scaling: Scaling, coef: Array, basis: Basis) -> tuple[Array, Array]:
    bk, xp = rows.bk, rows.bk.xp

    def sums(tile: Tile, ids: range) -> tuple[Array, Array]:
        own = pick(scaling, ids, bk)
        design = design_of(with_weights(tile, own, bk), own, basis, bk)
        residuals = design.y - design.times(pick(coef, ids, bk), xp)
        return sum_times(design.columns, residuals, bk), count_rows(tile, bk)

    return reduce_tiles(rows, tile_grid(rows, 4 * basis.size), sums)


def _squared_hat_blocks(rows: Rows, fit: ScoredFit, basis: Basis) -> Array:
    """Return the square (r, r, B) of the Gram matrix of each cluster's whitened terms."""
    bk = rows.bk

    def gram(tile: Tile, ids: range) -> Array:
        own = pick(fit, ids, bk)
        design = design_of(with_weights(tile, own.scaling, bk), own.scaling, basis, bk)
        whitened = apply_to_rows(own.whitener, design.columns, bk.xp)
        return outer_over_rows(whitened, whitened, bk.xp)

    block = reduce_tiles(rows, tile_grid(rows, 4 * basis.size, min_rows=basis.size), gram)
    return product(block, block, bk.xp)


def _sum_over_clusters(
    rows: Rows,
    cells: Cells,
    width: int,
    of_each: Callable[[Rows, Indices], Any],
    summed: Callable[[Any, tuple[int, ...]], Any],
) -> Any:
    """Treat each cluster as a problem of its own, which takes `width` values of memory.

    `of_each` gets the rows of some clusters and the problems that own them. `summed` gets the
    results for a run of clusters, and their shape (problems, clusters).
    """
    bk, count, (order, starts, lengths) = rows.bk, rows.n_problems, cells.subsets

    def of_run(places: Indices) -> Any:
        real, owners = places < cells.counts[:, None], np.repeat(np.arange(count), len(places))
        which = np.where(real, cells.firsts[:, None] + places, 0).ravel()
        subsets = Subsets(order, starts[which], lengths[which] * real.ravel())
        each = rows._replace(subsets=None).select(owners).in_subsets(subsets)
        found = map_slabs(
            lambda ids: of_each(each.select(ids), owners[as_index(ids)]), each.classes(), width, bk
        )
        return summed(found, real.shape)

    most, step = max(1, int(cells.counts.max())), max(1, bk.tile_elements // (count * width))
    runs = (np.arange(first, min(first + step, most)) for first in range(0, most, step))
    return fold_pairwise(map(of_run, runs), add_records)


def _null_part(matrix: Array, probe: Array, shift: float, bk: Backend) -> tuple[Array, Array]:
    """Project the probe onto the null space of matrices (r, r, B), and return their nullity too.

    Eigenvalues well below `shift` count as 0.
    """
    xp = bk.xp
    shifted = finite_or_zero(matrix, xp) / shift + bk.eye(matrix.shape[0])[..., None]
    root = batch_last(invert_cholesky(batch_first(shifted, xp), xp), xp)
    for _ in range(_INVERSE_ITERATIONS):
        probe = apply_transposed(root, apply(root, probe, xp), xp)
    return probe, xp.sum(sum_squares(root, xp), axis=0)


def _unestimable(rows: Rows, fit: ScoredFit, cells: Cells, sums: ScoreSums, basis: Basis) -> Array:
    """Project the probe onto the directions (r, B) in which every cluster's score must be 0."""
    bk, xp, size = rows.bk, rows.bk.xp, sums.middle.shape[0]
    largest = xp.maximum(xp.max(diagonal(sums.middle, xp), axis=0), fit.variance)
    middle = sums.middle / nonzero(largest, xp)
    found, nullity = _null_part(middle, fit.probe, size**0.5 * bk.eps**0.75, bk)
    # The scores of G clusters span at most G - 1 directions. If they span that many, or the fit is
    # exact, then a direction may be missing by chance. The design has to tell.
    in_doubt = (size - nullity > sums.n_clusters - 1.5) | (largest == 0)
    if not len(ids := np.flatnonzero(np.broadcast_to(bk.to_numpy(in_doubt), rows.n_problems))):
        return found
    own = pick(fit, ids, bk)
    squares = _sum_over_clusters(
        rows.select(ids),
        cells.select(ids),
        basis.size**2,
        lambda part, owners: _squared_hat_blocks(part, pick(own, owners, bk), basis),
        lambda blocks, shape: xp.sum(xp.reshape(blocks, (size, size, *shape)), axis=-1),
    )
    # This is the middle that independent noise of variance 1 would give on average.
    expected = bk.eye(size)[..., None] - squares
    exact = _null_part(expected, fit.probe, 8 * bk.eps**0.5, bk)[0]
    return patch(found, ids, exact, rows.n_problems, bk)


def clustered_products(rows: Rows, fit: ScoredFit, cells: Cells, basis: Basis) -> ScoreSums:
    """Sum each cluster's total score times itself, and count the clusters that have rows."""
    bk, xp = rows.bk, rows.bk.xp

    def totals(part: Rows, owners: Indices) -> tuple[Array, Array]:
        return _summed_scores(part, *pick(fit[:2], owners, bk), basis)

    def products(found: tuple[Array, Array], shape: tuple[int, ...]) -> ScoreSums:
        scores = apply_to_rows(fit.whitener, xp.reshape(found[0], (-1, *shape)), xp)
        seen = xp.reshape(xp.broadcast_to(bk.floats(found[1] > 0), (shape[0] * shape[1],)), shape)
        return ScoreSums(outer_over_rows(scores, scores, xp), None, xp.sum(seen, axis=-1))

    sums: ScoreSums = _sum_over_clusters(rows, cells, basis.size, totals, products)
    return sums._replace(unestimable=_unestimable(rows, fit, cells, sums, basis))
