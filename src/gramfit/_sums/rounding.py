"""How much rounding a long sum collects, in units of eps.

On varied values the roundings cancel. On a few values repeated, each addition rounds the same
way, and the error grows in line with the length of the sum.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gramfit._basis.polynomials import with_crossed
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._passes.hosted import hosted
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.design import mixed_features, scaled_features
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._sums.scaling import Scaling
from gramfit._types import Array

RANDOM_ROUNDING = 2.0

# The worst seen in OpenBLAS and MKL, which split a short sum into lanes and a long one into blocks.
SHORT_SUM = 2048
_ROWS_PER_EPS_IN_SHORT_SUM = 32
_ROWS_PER_EPS = 128
_SAMPLE = 256
_SHORT_X, _SHORT_Y = 12, 40


class SummationError(NamedTuple):
    """A moment's error (B,), in units of eps times the norms of its two columns."""

    bound: Array = RANDOM_ROUNDING
    likely: Array = RANDOM_ROUNDING
    may_repeat: Array = 1.0
    """0 where no feature was seen to take few values."""


def _are_short(values: Array, bits: int, bk: Backend) -> Array:
    """Tell where all values (..., m) are multiples of a step that is `bits` below the largest."""
    xp = bk.xp
    steps = (
        values * (2.0**bits / power_of_two_above(xp.max(xp.abs(values), axis=-1), bk))[..., None]
    )
    return xp.all(steps == xp.round(steps), axis=-1)


def _over_sample(rows: Rows, function: Callable[[Tile, range], Array]) -> Array:
    sample = rows.sample(_SAMPLE)
    problems = tile_grid(sample, rows.x.operand.n_features + 1, shared=rows.shares_x)[0]
    return reduce_tiles(sample, (problems, [range(sample.n_rows)]), function)


def holds_short_numbers(rows: Rows) -> Array:
    """Tell which problems (B,) have an x and a y of few bits, as whole numbers are."""
    bk = rows.bk

    def is_short(tile: Tile, _: range) -> Array:
        x, y = (
            bk.floats(a) if tile.w is None else bk.keep_where(tile.w != 0, a)
            for a in (tile.x, tile.y)
        )
        return bk.xp.all(_are_short(x, _SHORT_X, bk), axis=0) & _are_short(y, _SHORT_Y, bk)

    return _over_sample(rows, is_short)


def repeats_whole_rows(rows: Rows) -> bool:
    """Tell whether one problem has few distinct rows, so that its residuals round alike too."""
    bk, xp = rows.bk, rows.bk.xp
    if rows.n_problems > 1 or rows.n_rows <= SHORT_SUM:
        return False

    def share(tile: Tile, _: range) -> Array:
        ordered = xp.sort(
            xp.sum(bk.floats(tile.x), axis=0) + math.pi * bk.floats(tile.y), axis=-1, stable=False
        )
        return xp.mean(bk.floats(ordered[:, 1:] == ordered[:, :-1]), axis=-1)

    return bool(bk.to_numpy(_over_sample(rows, share))[0] > 0.5)


@compiled
def _share_repeated(
    tile: Tile, scaling: Scaling, *, bits: int, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Return the largest share (B,) of a factor's values that repeat, and that of those that round.

    Those of at most `bits` bits, as centred indicators are, sum with no rounding.
    """
    xp, x = bk.xp, scaled_features(tile._replace(w=None), scaling, bk)
    if scaling.shape.mixing is not None:
        x = with_crossed(x, mixed_features(x, scaling.shape, basis, bk), basis, bk)
    ordered = xp.sort(x, axis=-1, stable=False)
    repeats = xp.mean(bk.floats(ordered[..., 1:] == ordered[..., :-1]), axis=-1)
    rounded = xp.where(_are_short(ordered, bits, bk), 0.0, repeats)
    return xp.max(repeats, axis=0), xp.max(rounded, axis=0)


def sequential_error(length: Array) -> Array:
    """Return the bound for a short sum."""
    return RANDOM_ROUNDING + length / _ROWS_PER_EPS_IN_SHORT_SUM


def error_of_short_sums(rows: Rows, basis: Basis) -> SummationError:
    """Allow for the worst, which costs less than looking. A batch will seldom all meet it."""
    if not basis.n_features:
        return SummationError()
    short = sequential_error(rows.n_rows)
    return SummationError(short, short if rows.n_problems == 1 else RANDOM_ROUNDING)


def summation_error(rows: Rows, scaling: Scaling, basis: Basis) -> SummationError:
    """Return the error of each problem's moments."""
    if rows.n_rows <= SHORT_SUM or not basis.n_features:
        return error_of_short_sums(rows, basis)
    bk, short = rows.bk, sequential_error(SHORT_SUM)
    longest = min(rows.n_rows, bk.tile_elements // (basis.size + 1))
    bits = (0 if rows.w else bk.limits.nmant - longest.bit_length()) // (2 * basis.degree)
    # Products of factors with different nodes are not known to be short.
    bits = bits if scaling.shape.nodes is None else 0
    rows = rows.select(range(1)) if rows.shares_x else rows
    return _by_sample(rows, scaling, worst=short + longest / _ROWS_PER_EPS, bits=bits, basis=basis)


@hosted
def _by_sample(rows: Rows, scaling: Scaling, *, worst: float, **settings: Any) -> SummationError:
    """Give the `worst` error to the problems that repeat values which round."""
    bk = rows.bk
    repeated, rounded = _over_sample(
        rows, lambda tile, ids: _share_repeated(tile, pick(scaling, ids, bk), bk=bk, **settings)
    )
    error = bk.xp.where(rounded < 0.5, bk.constant(RANDOM_ROUNDING), worst)
    return SummationError(error, error, bk.floats(repeated >= 0.5))
