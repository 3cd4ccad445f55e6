"""Dependent terms, found in order.

Each column of the factor loses what the kept columns before it explain. What is left is a
polynomial q: the term, less earlier ones. If q is no larger on the rows than its own rounding, the
term is dropped. All problems take each step together, so nothing waits for the device.
"""

from typing import NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import padded
from gramfit._solvers.noise import TYPICAL, Noise
from gramfit._solvers.tolerances import CLEAR_OF_LOSS, CLEAR_OF_NOISE
from gramfit._solvers.weak_directions import Span
from gramfit._sums.factor import Factor
from gramfit._sums.scaling import Scaling, about_user_origin
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    finite_or_zero,
    nonzero,
    product,
    safe_norm,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import inv_cholesky_of


class Elimination(NamedTuple):
    """A change of basis, to polynomials that are orthonormal on the rows or vanish there."""

    polynomials: Array
    """(p, p, B): row k has the coefficients of term k less what earlier terms explain."""
    qty: Array
    """(p, B): y along each polynomial, or 0 for one that vanishes."""
    dropped: Array
    """(p, B)"""
    lost: Array
    """(B,): whether a term was dropped that may well be real."""


def eliminate(factor: Factor, noise: Noise, basis: Basis, bk: Backend) -> Elimination:
    """Orthogonalize the columns in order."""
    xp, first, known = bk.xp, int(not basis.intercept), factor.dependent
    height, size, count = factor.upper.shape
    count = max(
        count,
        noise.input_error.shape[-1],
        noise.min_pivot.shape[-1],
        1 if known is None else known.shape[-1],
    )
    units, polynomials = bk.full((size, height, count), 0.0), bk.full((size, size, count), 0.0)
    identity, no = bk.eye(size)[..., None], bk.full((count,), False, xp.bool)
    centred = safe_norm(factor.upper[1 - first :, ...], xp) if height > 1 else noise.roundoff
    # These terms have multiples that the basis may lack.
    loose = np.arange(basis.n_terms) if basis.chosen else basis.uncrossed
    enters_once = bk.constant(np.isin(np.arange(size) + first - 1, loose))[:, None]
    # With no constant, the earlier terms explain more of each than `expected` allows for.
    margin = CLEAR_OF_LOSS ** (1 if basis.intercept else 2)
    # By term number, with the constant as 0.
    pivots, spreads = [bk.full((1,), xp.inf)] * first, [no] * first
    dropped, lost, by_noise, fits_rounding = [], no, no, no

    for k in range(size):
        rest, q = factor.upper[:, k, :], identity[:, k, :]
        for again in (False, True) if k else ():
            # The second round also mends what the first one's rounding did to q.
            rest = apply(factor.upper, q, xp) if again else rest
            overlaps = apply(units[:k, ...], rest, xp)
            rest = rest - apply_transposed(units[:k, ...], overlaps, xp)
            q = q - apply_transposed(polynomials[:k, ...], overlaps, xp)
        pivot = safe_norm(rest, xp)
        own, given = (
            xp.sqrt(sum_squares(q * part, xp)) for part in (noise.roundoff, noise.input_error)
        )

        # A multiple of a dependent term is dependent, and that of a nearly dependent one is small.
        inherited, expected = no, noise.min_pivot[k, :]
        for feature, divisor in basis.divisors(k + first):
            inherited = inherited | spreads[divisor]
            share = pivots[1 + feature] / centred[1 + feature - first, :]
            least = (
                pivots[divisor] * noise.quarter_width[feature, :] * xp.where(share < 1, share, 1.0)
            )
            expected = xp.where(least < expected, least, expected)
        # Rounding that is as large as a real term says nothing, so the input is taken as exact.
        within_rounding = ~(pivot > given)
        given = xp.where(given * CLEAR_OF_NOISE < expected, given, expected / CLEAR_OF_NOISE)
        certain = inherited if known is None else inherited | known[k, :]
        drop = certain | ~(pivot > own + given)
        may_be_real = own * margin > expected
        if factor.scaling.shape.mixing is not None and k + first > basis.n_features:
            # Mixed products seldom round as far as their bound, so a pivot near it is a term.
            may_be_real = may_be_real | (pivot > 2 * TYPICAL * own + given)
        lost = lost | (drop & ~certain & (fits_rounding | may_be_real))
        by_noise = by_noise | (drop & ~certain)
        fits_rounding = fits_rounding | (within_rounding & ~drop)

        # A relation with a feature that enters once cannot be multiplied within the basis.
        closed = sum_squares(q * noise.norms * enters_once, xp) <= (own + given) ** 2
        spreads.append(drop & (closed | inherited))
        pivots.append(xp.where(drop, centred[k, :], pivot))
        dropped.append(drop)
        units = bk.put(units, (k, ...), xp.where(drop, 0.0, rest / pivot))
        polynomials = bk.put(polynomials, (k, ...), xp.where(drop, q, q / pivot))

    if factor.scaling.shape.mixing is None:
        # Later monomials still hold a dropped one, and its rounding then hides their own part.
        lost = lost | (by_noise & fits_rounding)
    return Elimination(polynomials, apply(units, factor.qty, xp), xp.stack(dropped), lost)


def _likely_dependent(columns: Array, blur: Array, bk: Backend) -> np.ndarray:
    """Guess which columns (p, r) are sums of earlier ones, to within their `blur` (p,)."""
    # Each column is extended by its blur. What remains of a dependent one is then mostly blur.
    extended = bk.xp.concat([columns.T, bk.eye(blur.shape[0]) * blur])
    remains = bk.xp.linalg.qr(extended)[0][columns.shape[1] :, :]
    shares: np.ndarray = bk.to_numpy(sum_squares(remains, bk.xp))
    return shares > 0.5


def _has_marked_divisor(marked: np.ndarray, basis: Basis) -> np.ndarray:
    """Tell which terms (p,) are a marked term times a feature."""
    by_number = np.pad(marked, (int(not basis.intercept), 0))
    found = np.zeros_like(by_number)
    for _, terms, _, lowered in basis.occurrences:
        found[terms] |= by_number[lowered]
    return found[-len(marked) :]


def eliminate_at_once(
    factor: Factor, noise: Noise, span: Span, basis: Basis, bk: Backend
) -> Elimination | None:
    """Give the result of `eliminate` by matrix products, for the factor of one design's `span`.

    The dependent terms are guessed, and then the guess is checked. Returns None unless every term
    is a clear case.
    """
    xp, (rank, size, _) = bk.xp, factor.upper.shape
    columns, roundoff = factor.upper[..., 0].T, noise.roundoff[:, 0]
    blur = roundoff + span.error_bound(bk) * nonzero(noise.norms[:, 0], xp)
    is_dropped = _likely_dependent(columns, blur, bk)
    if len(kept := np.flatnonzero(~is_dropped)) != rank:
        return None

    units, upper = xp.linalg.qr(bk.take(columns, kept).T)
    others, dropped = np.flatnonzero(is_dropped), bk.from_numpy(is_dropped)
    order = np.argsort(np.r_[kept, others])
    inv_cholesky = inv_cholesky_of(upper[..., None], xp)[..., 0]
    inv_cholesky = bk.take(padded(inv_cholesky, size, 1, bk), order, 1)
    # Each dropped term loses what the kept terms before it explain. A second round corrects that.
    relations, is_earlier = bk.take(bk.eye(size), others), bk.from_numpy(kept < others[:, None])
    for _ in range(2):
        explained = xp.where(is_earlier, xp.matmul(xp.matmul(relations, columns), units), 0.0)
        relations = relations - xp.matmul(explained, inv_cholesky)
    polynomials = bk.take(xp.concat([inv_cholesky, relations]), order)

    pivots, squares = xp.sqrt(sum_squares(xp.matmul(polynomials, columns).T, xp)), polynomials**2
    own, given, blur = (
        xp.sqrt(squares @ part**2) for part in (roundoff, noise.input_error[:, 0], blur)
    )
    # A multiple of a dependent term is dependent. Any other's noise must be well below a real term.
    margin = CLEAR_OF_LOSS ** (1 if basis.intercept else 2)
    is_noise = (
        own * margin + given * (0 if span.is_exact else CLEAR_OF_NOISE)
    ) ** 2 < noise.min_pivot[:, 0] ** 2
    is_noise = is_noise | bk.from_numpy(_has_marked_divisor(is_dropped, basis))
    is_real = pivots > CLEAR_OF_LOSS * blur + given
    if bk.any_true(~xp.where(dropped, is_noise & (pivots <= blur), is_real)):
        return None
    qty = bk.take(padded(units.T @ factor.qty, size, 0, bk), order)
    lost = bk.full((1,), False, xp.bool)
    return Elimination(polynomials[..., None], qty, dropped[:, None], lost)


def alias_map_of(
    relations: Array, dropped: Array, scaling: Scaling, basis: Basis, bk: Backend
) -> Array:
    """Return F (p, p, B) such that coef + F coef has none of the user's dropped terms.

    A kept term of a fitted basis can hold a dropped monomial. Adding the relations, which vanish
    on the rows, takes it out again.
    """
    xp, identity = bk.xp, bk.eye(basis.size)[..., None]
    to_user = about_user_origin(identity, scaling, basis, bk)[int(not basis.intercept) :, ...]
    columns = xp.where(dropped, transposed(relations, xp), 0.0)
    among_dropped = xp.where(dropped[:, None, :] & dropped, product(to_user, columns, xp), identity)
    inverse = transposed(inv_cholesky_of(among_dropped, xp), xp)
    amounts = product(inverse, xp.where(dropped[:, None, :], to_user, 0.0), xp)
    return finite_or_zero(-product(columns, amounts, xp), xp)
