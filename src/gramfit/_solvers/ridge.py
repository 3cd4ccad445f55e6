"""A ridge on a factor whose terms may be dependent, or whose units differ by many orders."""

import math
from typing import NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._solvers.elimination import Elimination, eliminate
from gramfit._solvers.estimates import inflation, relative_change
from gramfit._solvers.noise import TYPICAL, Noise, fitted_error
from gramfit._solvers.tolerances import flagged_past
from gramfit._sums.factor import Factor
from gramfit._sums.qr import solve_graded
from gramfit._sums.scaling import across_levels, weighted_terms
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    finite_or_zero,
    product,
    safe_norm,
    stack_rows,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import inv_cholesky_of

# A change of origin rounds each coefficient at most about this many times.
_ROUNDINGS = 16


class RidgeFit(NamedTuple):
    """The answer to a ridge."""

    coef: Array
    """(p, B), in scaled units."""
    inv_cholesky: Array
    user_coef: Array
    """(terms, B), in the user's units."""
    error: Array


def _with_penalties(
    found: Elimination, roots: tuple[Array, Array], noise: Noise, bk: Backend
) -> tuple[Array, Array]:
    """Return polynomials as columns (p, p, B), and the penalty's rows for each of them.

    The relations are recombined so that each holds one of the user's dropped terms, as in
    x^3 copy - x^4. Such a relation often has no lower terms. Beside large units, the rounding that
    stands in their place would outweigh the terms that it has, so it is set to zero.
    """
    xp, (root, magnitudes), dropped = bk.xp, roots, found.dropped
    columns, identity = transposed(found.polynomials, xp), bk.eye(root.shape[0])[..., None]
    # A relation's noise reaches its coefficients through the polynomials that were kept before it.
    gains = xp.sqrt(xp.cumulative_sum(xp.where(dropped, 0.0, columns) ** 2, axis=1))
    blur = TYPICAL * gains * safe_norm(columns * noise.roundoff[:, None, :], xp)
    blur = blur + _ROUNDINGS * bk.eps * xp.abs(columns)

    both_dropped = dropped[:, None, :] & dropped
    among_dropped = xp.where(both_dropped, product(root, columns, xp), identity)
    recombined = transposed(inv_cholesky_of(among_dropped, xp), xp)
    columns = product(columns, recombined, xp)
    penalties = product(root, columns, xp)
    rounding = product(magnitudes, product(blur, xp.abs(recombined), xp), xp)
    penalties = xp.where(dropped & (xp.abs(penalties) <= rounding), 0.0, penalties)
    return columns, xp.where(both_dropped, identity, penalties)


def _answer(
    found: Elimination, roots: tuple[Array, Array], noise: Noise, basis: Basis, bk: Backend
) -> tuple[Array, Array, Array, Array]:
    """Solve in the polynomials of an elimination, where dependent terms are exactly so.

    A weak ridge would otherwise fit the residual with the rounding that tells them apart. Returns
    the coefficients, their part that does not vanish on the rows, the inverse Cholesky factor,
    and `root @ coef`.
    """
    xp, (columns, penalties) = bk.xp, _with_penalties(found, roots, noise, bk)
    size = columns.shape[0]
    upper = xp.where(found.dropped, 0.0, bk.eye(size)[..., None])
    system = stack_rows([across_levels(penalties, basis, bk), upper], xp)
    target = stack_rows([bk.full((size, 1), 0.0), found.qty], xp)
    amounts, inv_cholesky, residual = solve_graded(system, target, bk)
    coef, seen = (apply(columns, a, xp) for a in (amounts, xp.where(found.dropped, 0.0, amounts)))
    # As a product, `root @ coef` can cancel to nothing but rounding. As a residual it does not.
    penalized = across_levels(-residual[:size, :], basis, bk, -0.5)
    return coef, seen, product(inv_cholesky, transposed(columns, xp), xp), penalized


def solve_ridge(factor: Factor, noise: Noise, ridge: Array, basis: Basis, bk: Backend) -> RidgeFit:
    """Solve a factor of any rank. A second solve, of a factor with added noise, shows the error."""
    xp, scalings = bk.xp, (factor.scaling, factor.scaling.without_cancellation(bk.xp))
    root, magnitudes = (weighted_terms(scaling, ridge, basis, bk) for scaling in scalings)
    roots = root, magnitudes
    # A ridge has one answer on the input as it is, so only our own rounding counts as noise.
    noise = noise._replace(input_error=xp.zeros_like(noise.input_error))
    found = eliminate(factor, noise, basis, bk)
    coef, seen, inv_cholesky, penalized = _answer(found, roots, noise, basis, bk)

    random = np.random.default_rng(0).uniform(-1, 1, (*factor.upper.shape[:2], 1))
    nudge = bk.constant(random / math.sqrt(len(random))) * noise.roundoff * TYPICAL
    jostled = factor._replace(upper=factor.upper + nudge, dependent=found.dropped)
    other, _, _, other_penalized = _answer(
        eliminate(jostled, noise, basis, bk), roots, noise, basis, bk
    )
    shift = (
        safe_norm(apply(factor.upper, other - coef, xp), xp)
        + xp.sqrt(sum_squares(coef * noise.roundoff, xp)) * TYPICAL
    )
    error = fitted_error(factor, inv_cholesky, shift, basis, bk)

    # A ridge can add huge polynomials that vanish on the rows, but whose rounding does not.
    predicting = xp.where(error > flagged_past(bk), seen, coef)

    error = xp.maximum(error, relative_change(coef, other, factor.scaling, basis, bk))
    change = safe_norm(other_penalized - penalized, xp) / safe_norm(penalized, xp)
    error = xp.maximum(error, finite_or_zero(change, xp))
    # What was dropped as noise may have been real, and then this is its share of the fit.
    leeway = xp.sum(inflation(inv_cholesky, noise.roundoff**2, xp), axis=0)
    error = xp.where(xp.any(found.dropped, axis=0), xp.maximum(error, 10 * leeway), error)
    units = factor.scaling.units(bk)
    user_coef = penalized[int(basis.intercept) :, :] / xp.sqrt(ridge) * units.w * units.y
    return RidgeFit(predicting, inv_cholesky, finite_or_zero(user_coef, xp), error)
