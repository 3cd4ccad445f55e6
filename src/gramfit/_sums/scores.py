"""Sums of products of scores, which are the middle of a sandwich estimate of the covariance.

A row's score is its terms times its residual. Scores are whitened before they are multiplied, so
that an ill-conditioned basis costs no more digits here than it did in the fit.
"""

import operator
from typing import NamedTuple

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.records import map_fields, pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.design import design_of, with_weights
from gramfit._sums.products import sum_products, sum_times
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import apply_to_rows, outer_over_rows, sum_over_terms, sum_squares

# A row whose leverage is this close to 1 is fitted exactly, and says nothing of its own variance.
_ROUNDING_OF_LEVERAGE = 1e-10


class ScoredFit(NamedTuple):
    """The fit whose scores are summed."""

    scaling: Scaling
    coef: Array
    inv_cholesky: Array
    variance: Array
    """(B,): the mean squared residual, or 0 if that is so small that rounding may show."""
    probe: Array
    """(r, 1): a random vector in whitened coordinates."""


class ScoreSums(NamedTuple):
    """What the second pass finds, in whitened coordinates."""

    middle: Array
    """(r, r, B)"""
    unestimable: Array = None
    """(r, B): the probe's projection onto the directions in which every score is always 0."""
    n_clusters: Array = None


def unexplained_share(leverage: Array, xp: Namespace) -> Array:
    """Return 1 - leverage, or NaN where that is only rounding."""
    return xp.where(1 - leverage > _ROUNDING_OF_LEVERAGE, 1 - leverage, float("nan"))


@compiled
def _scores(
    tile: Tile, fit: ScoredFit, *, power: int, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Return whitened scores (r, B, m), each over (1 - leverage) to half of `power`.

    Also returns the probe's projection (r, B) onto the rows of leverage 1.
    """
    xp, design = bk.xp, design_of(with_weights(tile, fit.scaling, bk), fit.scaling, basis, bk)
    residuals = design.y - design.times(fit.coef, xp)
    whitened = apply_to_rows(fit.inv_cholesky, design.columns, xp)
    leverage = sum_squares(whitened, xp)
    if power:
        rest = unexplained_share(leverage, xp)
        residuals = xp.where(
            rest > 0, residuals / (rest if power == 2 else xp.sqrt(rest)), 0.0 * residuals
        )
    along = xp.where(1 - leverage < bk.eps**0.5, sum_over_terms(fit.probe, whitened, xp), 0.0)
    out = bk.scratch((whitened.shape[0], *residuals.shape), "terms")
    unestimable = sum_times(whitened, along, bk)
    return bk.compute_into(out, ..., "multiply", whitened, residuals), unestimable


@fusable
def independent_products(rows: Rows, fit: ScoredFit, *, power: int, basis: Basis) -> ScoreSums:
    """Sum each row's score times itself."""
    bk = rows.bk

    def products(tile: Tile, ids: range) -> ScoreSums:
        scores, unestimable = _scores(tile, pick(fit, ids, bk), power=power, basis=basis, bk=bk)
        return ScoreSums(sum_products(scores, scores, bk), unestimable)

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


def nearby_products(rows: Rows, fit: ScoredFit, *, lags: int, basis: Basis) -> ScoreSums:
    """Sum the products of scores up to `lags` rows apart, for groups of like length."""
    bk = rows.bk

    def products(tile: Tile, ids: range) -> ScoreSums:
        scores, unestimable = _scores(tile, pick(fit, ids, bk), power=0, basis=basis, bk=bk)
        return ScoreSums(_bartlett(scores, lags, bk), unestimable)

    problems, runs = tile_grid(rows, 6 * basis.size, min_rows=max(basis.size, 8 * lags))
    # Each tile reaches back to its neighbour's last rows, whose own pairs then count twice.
    overlaps = [range(run.start - lags, run.start) for run in runs[1:] if lags]
    longer = [range(max(0, run.start - lags), run.stop) for run in runs]
    total = reduce_tiles(rows, (problems, longer), products)
    if not overlaps:
        return total
    return map_fields(operator.sub, total, reduce_tiles(rows, (problems, overlaps), products))
