"""The gradient of a fit, for autograd.

With the solution and its inverse Cholesky factor W held constant, coef + W'W A'(y - A coef)
equals the solution and has its first derivative in A and y. So autograd follows one refinement
step, and no solver.
"""

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, no_gradient
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._solvers.solution import Solution, solve_with
from gramfit._status import Method
from gramfit._sums.design import design_of
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import dot_over_rows, finite_or_zero


def _projected(tile: Tile, scaling: Scaling, coef: Array, basis: Basis, bk: Backend) -> Array:
    """Return A'w(y - A coef). The weight's root has no derivative at 0, so it is not taken."""
    xp, x, y, w = bk.xp, *tile
    if w is not None:
        # A row of weight 0 may hold anything, but if it is finite its weight has a gradient.
        x, y = (xp.where(xp.isfinite(a), a, 0.0) for a in (x, y))
    design = design_of(Tile(x, y, None), scaling, basis, bk)
    columns, residual = design.columns, design.y - design.times(finite_or_zero(coef, xp), xp)
    if w is not None:
        usable = xp.all(xp.isfinite(tile.x), axis=0) & xp.isfinite(
            tile.y * residual * xp.sum(columns, axis=0)
        )
        residual = xp.where(usable, residual, 0.0) * w / scaling.units(bk).w[:, None] ** 2
        columns = finite_or_zero(columns, xp)
    return dot_over_rows(columns, residual, xp)


def with_gradient(solution: Solution, rows: Rows, basis: Basis) -> Solution:
    """Tie the coefficients to rows whose backend tracks gradients."""
    bk, xp = rows.bk, rows.bk.xp
    if np.isin(bk.to_numpy(solution.method), (Method.WIDE, Method.DESCENT)).any():
        raise no_gradient("a fit by descent, or one with more terms than rows")

    def step(ids: Selection) -> Array:
        own, part = pick(solution, ids, bk), rows.select(ids)
        xtr = reduce_tiles(
            part,
            tile_grid(part, basis.size + 2),
            lambda tile, run: _projected(tile, *pick((own.scaling, own.coef), run, bk), basis, bk),
        )
        return solve_with(finite_or_zero(own.inv_cholesky, xp), xtr, xp)[0]

    steps = map_slabs(step, rows.classes(), 0, bk)
    return solution._replace(coef=solution.coef + bk.only_derivative(steps))
