"""A basis fitted to the data, for where monomials would lose digits.

Monomials make each term of degree k + 1 as a term of degree k times a feature u. Here it is times

    stretch[k] * (u + mixing @ u - nodes[k])

`mixing` whitens several features. `nodes` make a Newton basis of one. Each term is still its
monomial plus earlier terms, so the first terms of both bases span the same polynomials.
"""

from typing import NamedTuple

import numpy as np

from gramfit._basis.polynomials import with_crossed
from gramfit._basis.terms import Basis, as_slice
from gramfit._devices import Backend, Namespace
from gramfit._types import Array, Indices


class BasisTransform(NamedTuple):
    """How the c crossed features become factors. What is absent changes nothing."""

    mixing: Array | None = None
    """(c, c, B), zero on and above the diagonal."""
    nodes: Array | None = None
    """(degree, c, B)"""
    stretch: Array | None = None
    """(degree, c, B): powers of two, which keep the terms within the range of floats."""

    @property
    def ones_if_absent(self) -> tuple[str, ...]:
        """The fields for which None stands for 1."""
        return ("stretch",)

    @property
    def is_plain(self) -> bool:
        """Whether the terms are monomials."""
        return self.mixing is None and self.nodes is None

    def whitening(self, n_crossed: int, bk: Backend) -> Array:
        """Return the matrices (c, c, B) that take the features to the mixed ones."""
        identity = bk.eye(n_crossed)[..., None]
        return identity if self.mixing is None else identity + self.mixing

    def factor(self, k: int, mixed: Array) -> Array:
        """Return what the terms of degree k are multiplied by, given mixed features (c, B, m)."""
        if self.nodes is not None:
            mixed = mixed - self.nodes[k, :, :, None]
        return mixed if self.stretch is None else mixed * self.stretch[k, :, :, None]

    def slope(self, k: int, n_crossed: int, bk: Backend) -> Array:
        """Return the derivative (c, c, B) of each factor of degree k by each feature."""
        whitening = self.whitening(n_crossed, bk)
        return whitening if self.stretch is None else whitening * self.stretch[k, :, None, :]


def is_far(mean: Array, deviation: Array, xp: Namespace) -> Array:
    """Tell where a model with no intercept gains by centring a feature.

    Near the origin it loses: a term that is tiny on all rows would be a difference of large ones.
    """
    return xp.abs(mean) > 2 * deviation


def nodes_through_origin(centers: Array, basis: Basis, bk: Backend) -> Array:
    """Return nodes for a model with no intercept. Only one factor of a term need vanish at 0."""
    return bk.constant(np.arange(basis.degree) > 0)[:, None, None] * centers


def in_monomials(shape: BasisTransform, basis: Basis, bk: Backend) -> Array:
    """Return the coefficients of each fitted term on the monomials: (1 + terms, 1 + terms, B).

    The matrix is upper triangular, with a column for each fitted term.
    """
    xp, c, size = bk.xp, len(basis.crossed), 1 + basis.n_terms
    count = max(part.shape[-1] for part in shape if part is not None)

    def times_factors(polynomials: Array, k: int, places: Indices) -> Array:
        """Multiply polynomials (size, n, B) of degree k, each by one of the factors."""
        at_origin = shape.factor(k, bk.full((c, count, 1), 0.0))[..., 0]
        slopes = bk.take(shape.slope(k, c, bk), places)
        result = polynomials * bk.take(at_origin, places)
        for place, (_, terms, _, lowered) in enumerate(basis.occurrences):
            raised = bk.take(polynomials, lowered) * slopes[:, place, :]
            result = bk.put_along(result, terms, bk.take(result, terms) + raised, 0)
        return result

    first = bk.eye(size)[:, : 1 + basis.n_features, None] + bk.full((1, 1, count), 0.0)
    crossed = times_factors(xp.broadcast_to(first[:, :1, :], (size, c, count)), 0, np.arange(c))
    linear = with_crossed(xp.moveaxis(first[:, 1:, :], 1, 0), xp.moveaxis(crossed, 1, 0), basis, bk)
    parts = [first[:, :1, :], xp.moveaxis(linear, 0, 1)]
    for k, level in enumerate(basis.levels, start=1):
        parts.append(times_factors(bk.take(parts[-1], level.sources, 1), k, level.places))
    return xp.concat(parts, axis=1)


def by_horner(coef: Array, shape: BasisTransform, basis: Basis, bk: Backend) -> Array:
    """Turn polynomials (1 + terms, [k,] B) in a Newton basis into monomials, with no matrix."""
    (feature,) = basis.crossed
    assert shape.nodes is not None
    places = np.r_[0, 1 + feature, 1 + basis.n_features : 1 + basis.n_terms]
    count = max(coef.shape[-1], *(part.shape[-1] for part in shape if part is not None))
    coef = bk.put(bk.empty((*coef.shape[:-1], count)), ..., coef)
    powers = bk.take(coef, as_slice(places))
    for k in reversed(range(basis.degree)):
        higher, lower = (slice(k + 1, None), ...), (slice(k, -1), ...)
        if shape.stretch is not None:
            powers = bk.compute_into(
                powers, higher, "multiply", powers[higher], shape.stretch[k, 0, :]
            )
        powers = bk.compute_into(
            powers, lower, "subtract", powers[lower], powers[higher] * shape.nodes[k, 0, :]
        )
    return bk.put_along(coef, as_slice(places), powers, 0)


def derivative(
    terms: Array, mixed: Array, place: int, shape: BasisTransform, basis: Basis, bk: Backend
) -> Array:
    """Differentiate terms (1 + terms, B, m) by one crossed feature, with the product rule."""
    c = len(basis.crossed)

    def slope(k: int) -> Array:
        return shape.slope(k, c, bk)[:, place, :, None]

    zeros = bk.full((1 + basis.n_features, *terms.shape[1:]), 0.0)
    first = with_crossed(zeros[1:, ...], slope(0) + zeros[:c, ...], basis, bk)
    parts, below = [zeros[:1, ...], first], 1
    for k, (start, sources, places) in enumerate(basis.levels, start=1):
        carried = bk.take(parts[-1], sources) * bk.take(shape.factor(k, mixed), places)
        parts.append(carried + bk.take(terms, below + sources) * bk.take(slope(k), places))
        below = start
    return bk.xp.concat(parts)
