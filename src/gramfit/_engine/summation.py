"""How much rounding a long sum collects, in units of eps.

On varied values the roundings cancel. On a few values repeated, each addition rounds the same
way, and the error grows in line with the length of the sum.
"""

from gramfit._backends import Backend, kernel
from gramfit._engine.rows import Rows
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis
from gramfit._types import Array

RANDOM_ROUNDING = 2.0

# The worst seen in OpenBLAS and MKL, which split a short sum into lanes and a long one into blocks.
_SHORT_SUM = 2048
_ROWS_PER_EPS_IN_SHORT_SUM = 32
_ROWS_PER_EPS = 128
_SAMPLE = 64


@kernel
def _share_repeated(x: Array, *, bk: Backend) -> Array:
    """Return the largest share of a feature's values that repeat: (features, B, m) -> (B,)."""
    ordered = bk.xp.sort(x, axis=-1, stable=False)
    repeats = bk.floats(ordered[..., 1:] == ordered[..., :-1])
    return bk.xp.max(bk.xp.mean(repeats, axis=-1), axis=0)


def summation_error(rows: Rows, basis: Basis) -> Array:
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
    share = reduce_tiles(
        sample,
        (tile_grid(sample, basis.n_features)[0], [range(sample.n_rows)]),
        lambda tile, _: _share_repeated(bk.floats(tile.x), bk=bk),
    )
    longest = min(rows.n_rows, bk.tile_elements // (basis.size + 1))
    return bk.xp.where(share < 0.5, bk.constant(RANDOM_ROUNDING), short + longest / _ROWS_PER_EPS)
