"""How much rounding a long sum collects, in units of eps.

On varied values the roundings cancel. On a few values repeated, each addition rounds the same
way, and the error grows in line with the length of the sum.
"""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._sums.scaling import Scaling
from gramfit._types import Array

RANDOM_ROUNDING = 2.0

# The worst seen in OpenBLAS and MKL, which split a short sum into lanes and a long one into blocks.
_SHORT_SUM = 2048
_ROWS_PER_EPS_IN_SHORT_SUM = 32
_ROWS_PER_EPS = 128
_SAMPLE = 64


@compiled
def _share_repeated(x: Array, center: Array, *, bits: int, bk: Backend) -> Array:
    """Return the largest share of a feature's values that repeat: (features, B, m) -> (B,).

    Centred values of at most `bits` bits, as those of indicators are, sum with no rounding.
    """
    xp = bk.xp
    ordered = xp.sort(x, axis=-1, stable=False) - center[..., None]
    repeats = xp.mean(bk.floats(ordered[..., 1:] == ordered[..., :-1]), axis=-1)
    steps = (
        ordered * (2.0**bits / power_of_two_above(xp.max(xp.abs(ordered), axis=-1), bk))[..., None]
    )
    return xp.max(xp.where(xp.all(steps == xp.round(steps), axis=-1), 0.0, repeats), axis=0)


def summation_error(rows: Rows, scaling: Scaling, basis: Basis) -> Array:
    """Return the error to expect of each problem's moments: (B,), or one number."""
    bk = rows.bk
    short = RANDOM_ROUNDING + min(rows.n_rows, _SHORT_SUM) / _ROWS_PER_EPS_IN_SHORT_SUM
    if not basis.n_features:
        return RANDOM_ROUNDING
    if rows.n_rows <= _SHORT_SUM:
        # Allowing for the worst costs less here than looking.
        return short
    sample = rows.sample(_SAMPLE)
    if rows.shares_x:
        sample = sample.select(range(1))
    longest = min(rows.n_rows, bk.tile_elements // (basis.size + 1))
    spare = 0 if rows.w else bk.limits.nmant - longest.bit_length()
    share = reduce_tiles(
        sample,
        (tile_grid(sample, basis.n_features)[0], [range(sample.n_rows)]),
        lambda tile, ids: _share_repeated(
            bk.floats(tile.x),
            pick(scaling.center, ids, bk),
            bits=spare // (2 * basis.degree),
            bk=bk,
        ),
    )
    return bk.xp.where(share < 0.5, bk.constant(RANDOM_ROUNDING), short + longest / _ROWS_PER_EPS)
