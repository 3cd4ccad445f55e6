"""Residuals taken from the rows."""

from functools import partial
from typing import NamedTuple

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.design import design_of
from gramfit._sums.powers_of_two import split_high
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import dot_over_rows, sum_over_terms


class Residuals(NamedTuple):
    """Weighted sums of the residuals y - terms @ coef."""

    projected: Array
    """(p, B): times each term. It is minus half the gradient of `rss`."""
    rss: Array


@compiled
def _tile_residuals(
    tile: Tile, scaling: Scaling, coef: Array, *, with_y: bool, basis: Basis, bk: Backend
) -> Residuals:
    xp, design = bk.xp, design_of(tile, scaling, basis, bk, constant_apart=True)
    residual = (design.y if with_y else 0.0) - design.times(coef, xp)
    return Residuals(design.transposed_times(residual, xp), xp.vecdot(residual, residual))


@compiled
def _extended_residuals(
    tile: Tile, scaling: Scaling, coef: Array, *, basis: Basis, bk: Backend
) -> Residuals:
    """Products of the leading parts are exact, so cancellation leaves about 20 more bits."""
    xp, design = bk.xp, design_of(tile, scaling, basis, bk)
    terms = design.columns
    length = max(terms.shape[0], terms.shape[2])
    terms_high, coef_high = split_high(terms, (0, 2), length, bk), split_high(coef, 0, length, bk)
    terms_low = terms - terms_high
    leading = design.y - sum_over_terms(coef_high, terms_high, xp)
    trailing = sum_over_terms(coef - coef_high, terms_high, xp) + sum_over_terms(
        coef, terms_low, xp
    )
    residual = leading - trailing
    high = split_high(residual, 1, length, bk)
    low = (leading - high) - trailing
    rest = dot_over_rows(terms_low, high, xp) + dot_over_rows(terms, low, xp)
    return Residuals(dot_over_rows(terms_high, high, xp) + rest, xp.vecdot(residual, residual))


def sum_residuals(
    rows: Rows,
    scaling: Scaling,
    coef: Array,
    basis: Basis,
    *,
    extended: bool = False,
    with_y: bool = True,
) -> Residuals:
    """Read the rows once. Without `with_y` the target is zero, which gives -gram @ coef."""
    bk = rows.bk
    function = _extended_residuals if extended else partial(_tile_residuals, with_y=with_y)
    shared = rows.shares_design and scaling.center.shape[-1] == 1
    return reduce_tiles(
        rows,
        tile_grid(rows, basis.size + 2, shared=shared),
        lambda tile, ids: function(tile, *pick((scaling, coef), ids, bk), basis=basis, bk=bk),
    )
