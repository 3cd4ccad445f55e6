"""Residuals taken from the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gramfit._basis.gram_plan import projection_plan
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import add_records, over_uploads, reduce_tiles, tile_grid
from gramfit._sums.absorbed import Absorbed
from gramfit._sums.design import design_of, with_weights
from gramfit._sums.nested import HornerDesign, design_to_multiply, horner_design, terms_held
from gramfit._sums.powers_of_two import split_high
from gramfit._sums.products import sum_products, sum_times
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import dot_over_rows, sum_over_terms

# Shorter sums leave their terms more exact bits.
_SHORTER_TILES = 16


class Residuals(NamedTuple):
    """Weighted sums of the residuals y - terms @ coef."""

    xtr: Array
    """(p, B): times each term. It is minus half the gradient of `rss`."""
    rss: Array


@compiled
def _tile_residuals(
    tile: Tile, scaling: Scaling, coef: Array, y_share: Array, *, basis: Basis, bk: Backend
) -> Residuals:
    xp, design = bk.xp, design_of(tile, scaling, basis, bk)
    # A kernel computes only what is used, so it never makes the terms of the highest degree.
    is_nested = bk.tracer and basis.levels and scaling.shape.nodes is None
    polynomial = horner_design(tile, design, scaling, basis, bk) if is_nested else design
    residual = design.y * y_share[:, None] - polynomial.times(coef, xp)
    if isinstance(polynomial, HornerDesign):
        lower = design.columns[: -len(basis.levels[-1].places), ...]
        multiples = xp.concat([residual[None, ...], polynomial.factors[0] * residual])
        xtr = sum_products(lower, multiples, bk, projection_plan(basis))
    else:
        xtr = sum_times(design.columns, residual, bk)
    return Residuals(xtr, xp.vecdot(residual, residual))


@compiled
def _extended_residuals(
    tile: Tile, scaling: Scaling, coef: Array, *, basis: Basis, bk: Backend
) -> tuple[Residuals, Array]:
    """Products of the leading parts are exact, so cancellation leaves about 20 more bits.

    Also returns what `xtr` lacks.
    """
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
    return Residuals(dot_over_rows(terms_high, high, xp), xp.vecdot(residual, residual)), rest


def _add_exactly(a: tuple[Residuals, Array], b: tuple[Residuals, Array]) -> tuple[Residuals, Array]:
    """Add the sums of two tiles, and keep what the addition rounds away."""
    (ours, our_rest), (theirs, their_rest) = a, b
    total = add_records(ours, theirs)
    taken = total.xtr - ours.xtr
    lost = (ours.xtr - (total.xtr - taken)) + (theirs.xtr - taken)
    return total, our_rest + their_rest + lost


def _summed(
    rows: Rows,
    scaling: Scaling,
    coef: Array,
    width: int,
    function: Callable[..., Any],
    combine: Any = add_records,
) -> Any:
    shared = rows.shares_design and scaling.center.shape[-1] == 1
    return reduce_tiles(
        rows,
        tile_grid(rows, width, shared=shared),
        lambda tile, ids: function(tile, *pick((scaling, coef), ids, rows.bk), bk=rows.bk),
        combine,
    )


@fusable
def _residual_sums(
    rows: Rows, scaling: Scaling, coef: Array, y_share: Array, basis: Basis
) -> Residuals:
    def function(tile: Tile, own: Scaling, own_coef: Array, bk: Backend) -> Residuals:
        return _tile_residuals(tile, own, own_coef, y_share, basis=basis, bk=bk)

    sums: Residuals = _summed(rows, scaling, coef, basis.size + 2, function)
    return sums


def sum_residuals(
    rows: Rows, scaling: Scaling, coef: Array, basis: Basis, *, with_y: bool = True
) -> Residuals:
    """Read the rows once. Without `with_y` the target is zero, which gives -gram @ coef."""
    if split := Absorbed.of(rows, basis):
        return Residuals(*split.residuals(scaling, coef, partial(sum_residuals, with_y=with_y)))
    if rows.needs_uploads:
        return over_uploads(
            rows,
            lambda own, ids: sum_residuals(
                own, *pick((scaling, coef), ids, own.bk), basis, with_y=with_y
            ),
        )
    # As a number, the choice needs no second kernel.
    return _residual_sums(rows, scaling, coef, rows.bk.full((1,), float(with_y)), basis)


@compiled
def _tile_squares(tile: Tile, scaling: Scaling, coef: Array, *, basis: Basis, bk: Backend) -> Array:
    design = design_to_multiply(with_weights(tile, scaling, bk), scaling, coef, basis, bk)
    residual = design.y - design.times(coef, bk.xp)
    return bk.xp.vecdot(residual, residual)


@fusable
def _squares(rows: Rows, scaling: Scaling, coef: Array, basis: Basis) -> Array:
    width = terms_held(basis, rows.n_problems) + 2
    return _summed(rows, scaling, coef, width, partial(_tile_squares, basis=basis))


def residual_squares(rows: Rows, scaling: Scaling, coef: Array, basis: Basis) -> Array:
    """Read the rows once, for the residual sum of squares alone: (B,)."""
    if Absorbed.of(rows, basis):
        return sum_residuals(rows, scaling, coef, basis).rss
    return _squares(rows, scaling, coef, basis)


def sum_extended_residuals(rows: Rows, scaling: Scaling, coef: Array, basis: Basis) -> Residuals:
    """Read the rows once, with about 20 more bits."""
    function, width = partial(_extended_residuals, basis=basis), _SHORTER_TILES * (basis.size + 2)
    sums, rest = _summed(rows, scaling, coef, width, function, _add_exactly)
    return Residuals(sums.xtr + rest, sums.rss)
