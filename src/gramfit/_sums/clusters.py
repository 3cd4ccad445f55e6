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
from gramfit._passes.tiling import add_records, reduce_tiles, tile_grid, tree_reduce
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
def _summed_scores(
    rows: Rows, scaling: Scaling, coef: Array, *, has_target: bool, basis: Basis
) -> tuple[Array, Array]:
    bk, xp = rows.bk, rows.bk.xp

    def sums(tile: Tile, ids: range) -> tuple[Array, Array]:
        own = pick(scaling, ids, bk)
        design = design_of(with_weights(tile, own, bk), own, basis, bk)
        fitted = design.times(pick(coef, ids, bk), xp)
        residuals = design.y - fitted if has_target else fitted
        return sum_times(design.columns, residuals, bk), count_rows(tile, bk)

    return reduce_tiles(rows, tile_grid(rows, 4 * basis.size), sums)


def _squared_hat_blocks(rows: Rows, fit: ScoredFit, basis: Basis) -> Array:
    """Return the square (r, r, B) of the Gram matrix of each cluster's whitened terms."""
    bk = rows.bk

    def gram(tile: Tile, ids: range) -> Array:
        own = pick(fit, ids, bk)
        design = design_of(with_weights(tile, own.scaling, bk), own.scaling, basis, bk)
        whitened = apply_to_rows(own.inv_cholesky, design.columns, bk.xp)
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
    return tree_reduce(map(of_run, runs), add_records)


def _null_part(matrix: Array, probe: Array, shift: float, bk: Backend) -> Array:
    """Project the probe onto the null space of matrices (r, r, B).

    Eigenvalues well below `shift` count as 0.
    """
    xp = bk.xp
    shifted = finite_or_zero(matrix, xp) / shift + bk.eye(matrix.shape[0])[..., None]
    root = batch_last(invert_cholesky(batch_first(shifted, xp), xp), xp)
    for _ in range(_INVERSE_ITERATIONS):
        probe = apply_transposed(root, apply(root, probe, xp), xp)
    return probe


def _score_products(
    rows: Rows, fit: ScoredFit, cells: Cells, basis: Basis, *, has_target: bool = True
) -> ScoreSums:
    """Sum the clusters' scores times themselves. With no target, the fit is the residual."""
    bk, xp = rows.bk, rows.bk.xp

    def totals(part: Rows, owners: Indices) -> tuple[Array, Array]:
        return _summed_scores(part, *pick(fit[:2], owners, bk), has_target=has_target, basis=basis)

    def products(found: tuple[Array, Array], shape: tuple[int, ...]) -> ScoreSums:
        scores = apply_to_rows(fit.inv_cholesky, xp.reshape(found[0], (-1, *shape)), xp)
        seen = xp.reshape(xp.broadcast_to(bk.floats(found[1] > 0), (shape[0] * shape[1],)), shape)
        middle = outer_over_rows(scores, scores, xp) if has_target else xp.vecdot(scores, scores)
        return ScoreSums(middle, None, xp.sum(seen, axis=-1))

    sums: ScoreSums = _sum_over_clusters(rows, cells, basis.size, totals, products)
    return sums


def _by_the_design(rows: Rows, fit: ScoredFit, cells: Cells, basis: Basis) -> Array:
    """Do what `_unestimable` does without the residuals, which takes longer."""
    bk, xp, size = rows.bk, rows.bk.xp, fit.inv_cholesky.shape[0]
    squares = _sum_over_clusters(
        rows,
        cells,
        basis.size**2,
        lambda part, owners: _squared_hat_blocks(part, pick(fit, owners, bk), basis),
        lambda blocks, shape: xp.sum(xp.reshape(blocks, (size, size, *shape)), axis=-1),
    )
    # This is the middle that independent noise of variance 1 would give on average.
    expected = bk.eye(size)[..., None] - squares
    return _null_part(expected, fit.probe, 8 * bk.eps**0.5, bk)


def _unestimable(rows: Rows, fit: ScoredFit, cells: Cells, middle: Array, basis: Basis) -> Array:
    """Project the probe onto the directions (r, B) in which every cluster's score must be 0."""
    bk, xp = rows.bk, rows.bk.xp
    largest = nonzero(xp.maximum(xp.max(diagonal(middle, xp), axis=0), fit.variance), xp)
    found = _null_part(middle / largest, fit.probe, middle.shape[0] ** 0.5 * bk.eps**0.75, bk)
    found = xp.where(xp.any(fit.inv_cholesky != 0, axis=1), found, 0.0)
    length, in_doubt = sum_squares(found, xp), fit.variance == 0
    if bk.any_true(is_singular := length > bk.eps):
        # Scores also miss a direction if clusters are few, or if some residuals happen to be 0.
        # Only a direction that splits into separate clusters keeps its length in their sums.
        along = fit._replace(coef=apply_transposed(fit.inv_cholesky, found, xp))
        kept = xp.sum(_score_products(rows, along, cells, basis, has_target=False).middle, axis=0)
        in_doubt = in_doubt | (is_singular & (length - kept > 8 * bk.eps**0.5 * length))
    if not len(ids := np.flatnonzero(np.broadcast_to(bk.to_numpy(in_doubt), rows.n_problems))):
        return found
    exact = _by_the_design(rows.select(ids), pick(fit, ids, bk), cells.select(ids), basis)
    return patch(found, ids, exact, rows.n_problems, bk)


def clustered_products(rows: Rows, fit: ScoredFit, cells: Cells, basis: Basis) -> ScoreSums:
    """Sum each cluster's total score times itself, and count the clusters that have rows."""
    sums = _score_products(rows, fit, cells, basis)
    return sums._replace(unestimable=_unestimable(rows, fit, cells, sums.middle, basis))
