"""float32 products for float32 input, where they cost no accuracy.

A float32 Gram matrix takes half the time. If the terms are nearly uncorrelated it is still a
fine preconditioner, and one float64 refinement then gives the float64 answer.
"""

from gramfit._engine.centering import guess_scaling
from gramfit._engine.moments import sum_moments
from gramfit._engine.normal import solve_normal
from gramfit._engine.residuals import refine
from gramfit._engine.rows import Rows
from gramfit._engine.solution import Goal, Pending, Solution, inverse_trace
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import diagonal
from gramfit._status import Status
from gramfit._types import Array

# With fewer terms, the second pass costs more than the narrow products save.
_FEWEST_TERMS = 64
# Higher powers are always too correlated.
_HIGHEST_DEGREE = 2
_PILOT_ROWS_PER_TERM = 4
_ROWS_PER_TERM = 24
# Each unit of variance inflation, summed over the terms, adds about 1e-8 to the standard errors.
_EXCESS_INFLATION = 100
_SAFE_SQUARE = 1e24
_LARGEST_STEP = 1e-5
# Below this share of the total, the RSS is no longer large beside the error of one correction.
_NEAR_EXACT = 1e-7


def _applies(rows: Rows, basis: Basis) -> bool:
    return (
        basis.n_terms >= _FEWEST_TERMS
        and basis.degree <= _HIGHEST_DEGREE
        and rows.n_problems == 1
        and not rows.weighted
        and rows.n_rows >= _ROWS_PER_TERM * basis.size
        and rows.bk.dtype != rows.bk.xp.float32
        and rows.x.read(range(1), slice(0, 1), rows.bk).dtype == rows.bk.xp.float32
    )


def fit_in_float32(
    rows: Rows, ridge: Array, rounding: Array, basis: Basis, goal: Goal
) -> Solution | None:
    """Return the fit, or None if this problem needs float64 products."""
    if not _applies(rows, basis):
        return None
    bk, xp, size = rows.bk, rows.bk.xp, basis.size
    scaling = guess_scaling(rows, basis)
    scaling = scaling._replace(center=bk.floats(xp.astype(scaling.center, xp.float32)))
    # A pilot on a few rows saves the pass when the answer would be no.
    for part in (rows.sample(_PILOT_ROWS_PER_TERM * size), rows):
        moments = sum_moments(part, scaling, basis, xp.float32)
        solution = solve_normal(moments, scaling, ridge, rounding, basis=basis, goal=goal, bk=bk)
        norms = diagonal(moments.gram, bk)
        # Few rows inflate the variances by this much on their own.
        inflation = inverse_trace(solution.whitener, norms, bk) * (1 - size / part.n_rows)
        squares = norms / part.n_rows
        suitable = (
            (inflation < 1.25 * size + _EXCESS_INFLATION)
            & xp.all((squares < _SAFE_SQUARE) & (squares > 1 / _SAFE_SQUARE), axis=0)
            & ((solution.status == int(Status.OK)) | (solution.status == int(Pending.REFINE)))
        )
        if not bk.to_numpy(suitable).all():
            return None

    # The size of the correction shows how good the Gram matrix was.
    refined = refine(rows, ridge, solution, basis)
    step = bk.sum_products((refined.coef - solution.coef) ** 2, norms)
    trusted, near_exact = bk.to_numpy(
        xp.concat([step <= _LARGEST_STEP**2 * refined.tss, refined.rss < _NEAR_EXACT * refined.tss])
    )
    if not trusted:
        return None
    return refine(rows, ridge, refined, basis) if near_exact else refined
