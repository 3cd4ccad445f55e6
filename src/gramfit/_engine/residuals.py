"""Residuals taken from the rows, and the refinement that uses them."""

from gramfit._backends import Backend, kernel
from gramfit._engine.design import design_of, weighted_system
from gramfit._engine.records import pick
from gramfit._engine.rows import Rows, Tile
from gramfit._engine.scaling import Scaling
from gramfit._engine.solution import Pending, Solution, penalty_root, recode, solve_with
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import apply, split_high, sum_squares
from gramfit._status import Status
from gramfit._types import Array


@kernel
def _tile_residuals(
    tile: Tile,
    scaling: Scaling,
    coef: Array,
    *,
    basis: Basis,
    extended: bool,
    with_y: bool,
    bk: Backend,
) -> tuple[Array, Array]:
    if not extended:
        design, y = design_of(tile, scaling, basis, bk)
        residual = (y if with_y else 0.0) - design.times(coef, bk)
        return design.project(residual, bk), bk.dot_rows(residual, residual)

    terms, y = weighted_system(tile, scaling, basis, bk)
    terms = terms[int(not basis.intercept) :, ...]
    # Products of the leading parts are exact, so cancellation leaves about 20 more bits.
    length = max(terms.shape[0], terms.shape[2])
    terms_high, coef_high = split_high(terms, (0, 2), length, bk), split_high(coef, 0, length, bk)
    terms_low = terms - terms_high
    leading = y - bk.evaluate(coef_high, terms_high)
    trailing = bk.evaluate(coef - coef_high, terms_high) + bk.evaluate(coef, terms_low)
    residual = leading - trailing
    high = split_high(residual, 1, length, bk)
    low = (leading - high) - trailing
    rest = bk.project(terms_low, high) + bk.project(terms, low)
    return bk.project(terms_high, high) + rest, bk.dot_rows(residual, residual)


def sum_residuals(
    rows: Rows,
    scaling: Scaling,
    coef: Array,
    basis: Basis,
    *,
    extended: bool = False,
    with_y: bool = True,
) -> tuple[Array, Array]:
    """Return the terms times the residuals (p, B) and the residual sum of squares (B,).

    Without `with_y` the target counts as zero, which gives the Gram matrix times `-coef`.
    """
    bk = rows.bk
    shared = rows.shares_design and scaling.center.shape[-1] == 1
    return reduce_tiles(
        rows,
        tile_grid(rows, basis.size + 2, shared=shared),
        lambda tile, ids: _tile_residuals(
            tile,
            *pick((scaling, coef), ids, bk),
            basis=basis,
            extended=extended,
            with_y=with_y,
            bk=bk,
        ),
    )


@kernel
def _corrected(
    solution: Solution, gradient: Array, rss: Array, ridge: Array, *, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    if ridge is None:
        step, whitened = solve_with(solution.whitener, gradient, bk)
        rss = rss - sum_squares(whitened, bk)
    else:
        root = penalty_root(solution.scaling, ridge, basis, bk)
        pull = bk.combine(apply(root, solution.coef, bk), root)
        step, whitened = solve_with(solution.whitener, gradient - pull, bk)
        curvature = sum_squares(whitened, bk) - sum_squares(apply(root, step, bk), bk)
        rss = rss - 2 * bk.sum_products(step, gradient) + curvature
    return solution.coef + step, bk.xp.where(rss < 0, 0.0, rss)


def refine(
    rows: Rows, ridge: Array, solution: Solution, basis: Basis, *, extended: bool = False
) -> Solution:
    """Correct a slab's coefficients by one step, and take its sums of squares from the rows."""
    gradient, rss = sum_residuals(rows, solution.scaling, solution.coef, basis, extended=extended)
    coef, rss = _corrected(solution, gradient, rss, ridge, basis=basis, bk=rows.bk)
    status = recode(solution.status, solution.status == int(Pending.REFINE), Status.OK, rows.bk)
    return solution._replace(coef=coef, rss=rss, status=status)
