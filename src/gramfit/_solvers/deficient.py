"""Rank and minimum-norm solutions, by singular value decomposition.

A combination q of the terms counts as zero if rounding the input could have made it. Changing
feature j by its relative precision e_j changes q by e_j x_j dq/dx_j. That is again a polynomial
in the basis, so its size follows from the summary's factor. Judged this way, high powers of one
float32 feature stay independent, while Celsius and Fahrenheit do not.
"""

import math
from collections.abc import Callable

import numpy as np

from gramfit._basis.polynomials import shift_coefficients, shift_terms, with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._solvers.solution import solve_with
from gramfit._sums.factor import Factor
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_first,
    batch_last,
    finite_or_zero,
    nonzero,
    safe_norm,
    sum_squares,
    transposed,
)

# A coefficient is determined if its unit vector is this close to the row space, when squared.
_OUTSIDE_ROW_SPACE = 1e-9


class UserTerms:
    """Maps between a summary's centred terms and the user's, the constant and scales aside."""

    def __init__(self, summary: Factor, floor: Array, basis: Basis, bk: Backend) -> None:
        self._basis, self._bk = basis, bk
        self._offset = summary.scaling.offset
        self._shifts = basis.intercept and bool(basis.crossed)
        first = int(basis.intercept)
        self.centred = transposed(summary.upper[first:, first:, :], bk.xp)
        """(terms, r, B): the summary's terms, less their means."""
        self.lengths = summary.lengths(bk.xp)[first:, :]
        """(terms, B): their norms, means included."""
        self._noise = 4 * floor * self._shifted(shift_terms, self.lengths, bk.xp.abs(self._offset))
        self._means = None
        if basis.intercept:
            means = summary.upper[0, ...] / nonzero(summary.upper[0, 0, :], bk.xp)
            self._means = shift_terms(means, self._offset, basis=basis, bk=bk)[1:, :]

    def _shifted(self, shift: Callable[..., Array], values: Array, offset: Array) -> Array:
        if not self._shifts:
            return values
        padded = self._bk.xp.concat([self._bk.xp.zeros_like(values[:1, ...]), values])
        return shift(padded, offset, basis=self._basis, bk=self._bk)[1:, ...]

    def terms(self, values: Array) -> Array:
        """Convert centred terms (terms, k, B) to the user's."""
        return self._shifted(shift_terms, values, self._offset)

    def scaled_coefficients(self, coef: Array) -> Array:
        """Convert coefficients (terms, k, B) of the user's terms to those of the summary's."""
        return self._shifted(shift_coefficients, coef, self._offset)

    def unit_weights(self, terms: Array) -> Array:
        """Return what gives each of the user's terms unit norm, or 0 for a constant one."""
        norms = safe_norm(transposed(terms, self._bk.xp), self._bk.xp)
        return self._bk.xp.where(norms > self._noise, 1 / norms, 0.0)

    def determined(self, row_space: Array, weights: Array) -> Array:
        """Tell which coefficients (p, B) are determined, given orthonormal rows (k, terms, B)."""
        bk = self._bk
        slopes = sum_squares(row_space, bk.xp) > 1 - _OUTSIDE_ROW_SPACE
        if self._means is None:
            return slopes
        # The intercept is the mean of y less this combination of the coefficients.
        means = bk.xp.where(slopes, 0.0, self._means * weights)
        inside = sum_squares(apply_transposed(transposed(row_space, bk.xp), means, bk.xp), bk.xp)
        intercept = inside >= (1 - _OUTSIDE_ROW_SPACE) * sum_squares(means, bk.xp)
        intercept = intercept & bk.xp.all((weights > 0) | (self._means == 0), axis=0)
        return bk.xp.concat([intercept[None, :], slopes])


def with_intercept(summary: Factor, whitener: Array, basis: Basis, bk: Backend) -> Array:
    """Extend the whitener of the centred terms (k, terms, B) to all coefficients."""
    if not basis.intercept:
        return whitener
    xp = bk.xp
    reciprocal = 1 / summary.upper[0, 0, :]
    means = summary.upper[0, 1:, :] * reciprocal
    first = -apply_transposed(transposed(whitener, xp), means, xp)
    lower = xp.concat([first[:, None, :], whitener], axis=1)
    return xp.concat([bk.put(xp.zeros_like(lower[:1, ...]), (0, 0, ...), reciprocal), lower])


def _input_noise(
    summary: Factor, rounding: Array, basis: Basis, bk: Backend
) -> tuple[Array, list[tuple[Indices, Array]]]:
    """Return how rounding changes the terms.

    That is the squared size of the change in each uncrossed feature (uncrossed, B), and for each
    crossed feature the terms that hold it and the change in each of them (terms, r, B).
    """
    columns = with_constant(transposed(summary.upper, bk.xp), basis, bk)
    offset = summary.scaling.offset
    once = basis.uncrossed
    whole = bk.take(columns, 1 + once) + bk.take(offset, once)[:, None, :] * columns[:1, ...]
    uncrossed = sum_squares(transposed(whole, bk.xp), bk.xp) * bk.take(rounding, once) ** 2
    crossed = []
    for feature, terms, powers, lowered in basis.occurrences:
        whole = bk.take(columns, terms) + offset[feature, :] * bk.take(columns, lowered)
        crossed.append(
            (terms - 1, whole * bk.constant(powers)[:, None, None] * rounding[feature, :])
        )
    return uncrossed, crossed


def _independent_directions(
    summary: Factor, user: UserTerms, rounding: Array, floor: Array, basis: Basis, bk: Backend
) -> tuple[Array, Array, Array]:
    """Return the SVD of the centred unit terms, batch first, with 0 for what counts as zero."""
    xp = bk.xp
    uncrossed, crossed = _input_noise(summary, rounding, basis, bk)
    lengths = nonzero(user.lengths, xp)

    # A term that is all noise would blur the directions of the others, so it goes first.
    noise = (floor * lengths) ** 2
    alone = [(terms, sum_squares(transposed(change, xp), xp)) for terms, change in crossed]
    for terms, squares in [(basis.uncrossed, uncrossed), *alone]:
        noise = bk.put_along(noise, terms, bk.take(noise, terms) + squares, 0)
    alive = safe_norm(transposed(user.centred, xp), xp) ** 2 > noise
    unit = xp.where(alive[:, None, :], user.centred / lengths[:, None, :], 0.0)
    u, s, vt = bk.xp.linalg.svd(
        xp.permute_dims(finite_or_zero(unit, xp), (2, 1, 0)), full_matrices=False
    )

    directions = xp.permute_dims(vt, (2, 1, 0)) / lengths[:, None, :]
    noise = apply_transposed(bk.take(directions, basis.uncrossed) ** 2, uncrossed, xp)
    for terms, change in crossed:
        moved = batch_first(change, xp).mT @ batch_first(bk.take(directions, terms), xp)
        noise = noise + xp.sum(moved**2, axis=1).T
    largest = xp.maximum(s[:, :1], bk.constant(1.0))
    keep = s > xp.hypot(xp.sqrt(noise.T), floor[:, None] * largest)
    vt = xp.where(keep[..., None] & alive.T[:, None, :], vt, 0.0)
    return u, xp.where(keep, s, 0.0), vt


def without_noise(summary: Factor, floor: Array, basis: Basis, bk: Backend) -> tuple[Factor, Array]:
    """Make dependent terms exactly so, and tell which problems had none.

    A weak ridge would otherwise fit the residual with the rounding that tells them apart.
    """
    xp, first = bk.xp, int(basis.intercept)
    user = UserTerms(summary, floor, basis, bk)
    # A ridge has one answer on the input as it is, so only our own rounding counts as noise.
    rounding = bk.full((basis.n_features, 1), 0.0)
    u, s, vt = _independent_directions(summary, user, rounding, floor, basis, bk)
    rows = batch_last(s[..., None] * vt, xp) * user.lengths
    rows = xp.concat([xp.zeros_like(rows[:, :first, :]), rows], axis=1)
    rotated = apply_transposed(batch_last(u, xp), summary.projected[first:, :], xp)
    kept = xp.where(s.T > 0, rotated, 0.0)
    independent = xp.all(s > 0, axis=-1)
    factor = xp.concat([summary.upper[:first, ...], rows])
    projected = xp.concat([summary.projected[:first, :], kept])
    cleaned = summary._replace(
        upper=xp.where(independent, summary.upper, factor),
        projected=xp.where(independent, summary.projected, projected),
        rss=summary.rss + sum_squares(rotated - kept, xp),
    )
    return cleaned, independent


def blind_direction(summary: Factor, whitener: Array, bk: Backend) -> Array:
    """Return a random polynomial (p, B) that vanishes on the rows, in units of its noise there."""
    xp, factor = bk.xp, summary.upper
    lengths = nonzero(summary.lengths(bk.xp), xp)
    blind = bk.constant(np.random.default_rng(0).normal(size=(factor.shape[1], 1))) / lengths
    for _ in range(2):
        blind = (
            blind
            - solve_with(whitener, apply_transposed(factor, apply(factor, blind, xp), xp), bk.xp)[0]
        )
    noise = xp.hypot(
        safe_norm(apply(factor, blind, xp), xp),
        4 * math.sqrt(bk.eps) * safe_norm(blind * lengths, xp),
    )
    return finite_or_zero(blind / noise, xp)


def solve_deficient(
    summary: Factor, rounding: Array, floor: Array, basis: Basis, bk: Backend
) -> tuple[Array, Array, Array, Array]:
    """Return the coefficients, whitener, rank and `aliased` of a summary of any rank."""
    xp = bk.xp
    first = int(basis.intercept)
    user = UserTerms(summary, floor, basis, bk)
    u, s, vt = _independent_directions(summary, user, rounding, floor, basis, bk)
    rank = xp.sum(xp.astype(s > 0, bk.int_dtype), axis=-1, dtype=bk.int_dtype)
    lengths = nonzero(user.lengths, xp).T

    # The fit fixes `rows @ coef`. Of the coefficients that agree, take the least in user terms.
    rows = vt * lengths[:, None, :]
    inverse = vt.mT / lengths[..., None]
    user_rows = user.terms(xp.permute_dims(rows, (2, 1, 0)))
    weights = user.unit_weights(user_rows * s.T)
    unit_rows = finite_or_zero(user_rows * weights[:, None, :], xp)
    u2, s2, vt2 = bk.xp.linalg.svd(xp.permute_dims(unit_rows, (2, 1, 0)), full_matrices=False)
    # Far from the origin the user's terms are nearly parallel, and no longer tell all rows apart.
    resolved = s2 > 8 * math.sqrt(bk.eps) * s2[:, :1]
    vt2 = xp.where(resolved[..., None], vt2, 0.0)
    least = (vt2.mT / nonzero(s2, xp)[:, None, :]) @ u2.mT * weights.T[..., None]
    least = batch_first(finite_or_zero(user.scaled_coefficients(batch_last(least, xp)), xp), xp)
    # What they miss is made up in the summary's own terms, so the fitted values are right.
    least = least + inverse - inverse @ (rows @ least)

    full = rank == basis.n_terms
    inverse = (
        xp.where(full[:, None, None], inverse, least) * xp.where(s > 0, 1 / s, 0.0)[:, None, :]
    )
    whitener = with_intercept(summary, xp.permute_dims(inverse, (2, 1, 0)), basis, bk)
    rotated = apply_transposed(batch_last(u, xp), summary.projected[first:, :], xp)
    coef = apply_transposed(whitener, xp.concat([summary.projected[:first, :], rotated]), xp)
    return coef, whitener, rank + first, ~(user.determined(batch_last(vt2, xp), weights) | full)
