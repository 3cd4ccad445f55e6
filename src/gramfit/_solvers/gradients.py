"""The gradient of a fit, for autograd.

With the solution and its whitener W held constant, coef + W'W A'(y - A coef) equals the solution
and has its first derivative in A and y. So autograd follows one refinement step, and no solver.
"""

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import no_gradient
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.solution import Solution, solve_with
from gramfit._status import Method
from gramfit._sums.residuals import sum_residuals
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import finite_or_zero


def with_gradient(solution: Solution, rows: Rows, basis: Basis) -> Solution:
    """Tie the coefficients to rows whose backend tracks gradients."""
    bk, xp = rows.bk, rows.bk.xp
    if np.isin(bk.to_numpy(solution.method), (Method.WIDE, Method.DESCENT)).any():
        raise no_gradient("a fit by descent, or one with more terms than rows")

    def step(ids: Selection) -> Array:
        own = pick(solution, ids, bk)
        sums = sum_residuals(rows.select(ids), own.scaling, finite_or_zero(own.coef, xp), basis)
        return solve_with(finite_or_zero(own.whitener, xp), sums.projected, xp)[0]

    steps = map_slabs(step, rows.classes(), 0, bk)
    return solution._replace(coef=solution.coef + bk.only_derivative(steps))
