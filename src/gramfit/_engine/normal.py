"""The fast path: one pass for the moments, a Cholesky solve, and an estimate of its error."""

from typing import Any, NamedTuple

from gramfit._backends import Backend, kernel
from gramfit._engine.centering import pools_targets
from gramfit._engine.design import (
    Design,
    design_of,
    expand,
    keeps_layout,
    scaled_target,
    weighted_system,
)
from gramfit._engine.records import pick
from gramfit._engine.rows import Rows, Tile, count_rows, used_by_any
from gramfit._engine.scaling import Scaling
from gramfit._engine.solution import (
    Goal,
    Pending,
    Solution,
    all_ok,
    inverse_trace,
    mark_empty,
    near_rounding,
    penalty_root,
    recode,
    solve_with,
)
from gramfit._engine.summation import RANDOM_ROUNDING, summation_error
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis
from gramfit._kernels.gram import bordered, gram_plan, moment_pairs, multiply_blocks, unpack_gram
from gramfit._kernels.linalg import apply, batch_first, batch_last, cholesky, diagonal, sum_squares
from gramfit._types import Array

# Past this ratio of y's sum of squares to its centred one, the centre was a poor guess.
_OFF_CENTRE = 1e3


class Moments(NamedTuple):
    """Weighted sums over the rows, in scaled units."""

    gram: Array
    """(p, p, B), or its distinct entries while they are being summed."""
    cross: Array
    """(p, B): terms times y."""
    yy: Array
    n_obs: Array


@kernel
def _tile_moments(
    tile: Tile, scaling: Scaling, *, basis: Basis, planned: bool, dtype: Any, bk: Backend
) -> Moments:
    if keeps_layout(basis):
        design, y = design_of(tile, scaling, basis, bk, dtype)
        gram = bk.floats(bk.cross(design.columns, design.columns))
        gram = (gram, None if design.constant is None else design.project(design.constant, bk))
    else:
        terms, y = weighted_system(tile, scaling, basis, bk, dtype)
        design = Design(terms[int(not basis.intercept) :, ...])
        gram = bk.floats(multiply_blocks(terms, gram_plan(basis, planned=planned), bk))
    return Moments(gram, design.project(y, bk), bk.dot_rows(y, y), count_rows(tile, bk))


@kernel
def _pooled_moments(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> Moments:
    terms = expand(tile.x, scaling, basis, bk, keep=used_by_any(tile.w, bk))
    pairs = moment_pairs(basis)
    y = scaled_target(tile, scaling, bk)
    weighted = y * tile.w
    return Moments(
        bk.project(bk.take(terms, pairs.left) * bk.take(terms, pairs.right), tile.w),
        bk.project(terms[int(not basis.intercept) :, ...], weighted),
        bk.dot_rows(weighted, y),
        count_rows(tile, bk),
    )


def sum_moments(rows: Rows, scaling: Scaling, basis: Basis, dtype: Any = None) -> Moments:
    """Read the rows once. Unweighted rows may have their products made in another `dtype`."""
    bk, size = rows.bk, basis.size
    if pools_targets(rows) and scaling.scale is None:
        pairs = moment_pairs(basis)
        layout = pairs.layout
        sums = reduce_tiles(
            rows,
            tile_grid(rows, size + 3 * len(pairs.left), shared=True),
            lambda tile, ids: _pooled_moments(tile, pick(scaling, ids, bk), basis=basis, bk=bk),
        )
    else:
        # XLA is several times slower on the plan's thin slices than on the whole product.
        planned = bk.mutable and rows.n_problems * rows.n_rows > 1000 + size * (1 + size // 250)
        plan = gram_plan(basis, planned=planned)
        # Each tile writes a Gram matrix, which must cost little beside its products.
        min_rows = min(2 * size, 4096)
        sums = reduce_tiles(
            rows,
            tile_grid(rows, basis.size + 1, shared=rows.shares_design, min_rows=min_rows),
            lambda tile, ids: _tile_moments(
                tile, pick(scaling, ids, bk), basis=basis, planned=planned, dtype=dtype, bk=bk
            ),
        )
        if keeps_layout(basis):
            return sums._replace(gram=bordered(*sums.gram, bk=bk))
        layout = plan.layout  # type: ignore[assignment]
    return sums._replace(gram=unpack_gram(sums.gram, layout, size, bk))


def _penalty(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    # Problems that share a scaling share the matrix for a ridge of 1.
    root = penalty_root(scaling, bk.full((1,), 1.0), basis, bk)
    if not (basis.crossed and basis.intercept):
        return root * root * ridge
    columns = bk.xp.permute_dims(root, (1, 2, 0))
    return batch_last(batch_first(bk.cross(columns, columns), bk) * ridge[:, None, None], bk)


def _in_range(moments: Moments, squared_norms: Array, scaling: Scaling, bk: Backend) -> Array:
    """Tell where unscaled sums kept clear of overflow and underflow."""
    xp = bk.xp
    large = float(bk.limits.max) ** 0.6
    terms_fit = xp.all((squared_norms < large) & (squared_norms > 1 / large), axis=0)
    # A y that equals its centre is truly constant, unless it is so small that squares vanish.
    y_size = moments.yy + scaling.y_center**2
    return terms_fit & (moments.yy < large) & (y_size > 1 / large)


@kernel
def solve_normal(
    moments: Moments,
    scaling: Scaling,
    ridge: Array,
    rounding: Array,
    entry_error: Array = RANDOM_ROUNDING,
    *,
    basis: Basis,
    goal: Goal,
    bk: Backend,
) -> Solution:
    """Solve the normal equations, and say in `status` what each problem still needs.

    `entry_error` is a moment's error, in units of eps times the norms of its two columns.
    """
    xp = bk.xp
    gram, cross, yy, n_obs = moments
    system = gram if ridge is None else gram + _penalty(scaling, ridge, basis, bk)
    whitener = cholesky(system, bk)
    coef, whitened = solve_with(whitener, cross, bk)
    if ridge is None:
        rss = yy - sum_squares(whitened, bk)
    else:
        rss = yy - bk.sum_products(coef, 2 * cross - apply(gram, coef, bk))
    tss = yy - cross[0, :] ** 2 / gram[0, 0, :] if basis.intercept else yy

    # Rounding in the sums acts as noise of size eps * sqrt(size) on the right-hand side.
    own_norms = diagonal(gram, bk)
    norms = own_norms if ridge is None else diagonal(system, bk)
    trace = inverse_trace(whitener, norms, bk)
    sizes = norms * coef * coef
    size = yy + xp.sum(sizes, axis=0)
    # The intercept only makes up for the centre of y, so it is no part of the yardstick.
    yardstick = size - (yy - tss + sizes[0, :]) if basis.intercept else size
    gram_error = entry_error * bk.eps * trace
    accurate = gram_error**2 * size <= goal.coef**2 * yardstick
    if goal.rss is not None:
        accurate = accurate & (entry_error * bk.eps * size <= goal.rss * rss)

    doubtful = near_rounding(trace, norms, scaling, rounding, basis, bk)
    if ridge is not None:
        doubtful = doubtful & (ridge == 0)
    sound = (gram_error <= max(goal.refinable, goal.coef)) & ~doubtful & (yy <= _OFF_CENTRE * tss)
    guessed = scaling.scale is None
    if guessed:
        sound = sound & _in_range(moments, norms, scaling, bk)
    if guessed and ridge is not None and basis.intercept:
        # A ridge hides a constant column from the trace, and only an exact centre makes it zero.
        along_ones = gram[0, 1:, :] ** 2 / gram[0, 0, :]
        sound = sound & xp.all(along_ones <= (1 - 1 / _OFF_CENTRE) * own_norms[1:, :], axis=0)

    status = recode(all_ok(bk), ~accurate, Pending.FACTOR if goal.thorough else Pending.REFINE, bk)
    retry = guessed and not goal.thorough
    status = recode(status, ~sound, Pending.RESCALE if retry else Pending.FACTOR, bk)
    if guessed:
        status = recode(status, ~xp.isfinite(yy + xp.sum(own_norms, axis=0)), Pending.CHECK, bk)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    return Solution(scaling, coef, whitener, rss, tss, n_obs, rank, status)


def fit_normal(
    rows: Rows, scaling: Scaling, ridge: Array, rounding: Array, basis: Basis, goal: Goal
) -> Solution:
    """Fit a slab by the normal equations."""
    moments = sum_moments(rows, scaling, basis)
    # A thorough goal leaves room for the worst case already.
    error = RANDOM_ROUNDING if goal.thorough else summation_error(rows, basis)
    solution = solve_normal(
        moments, scaling, ridge, rounding, error, basis=basis, goal=goal, bk=rows.bk
    )
    return mark_empty(solution, rows.bk) if rows.weighted else solution
