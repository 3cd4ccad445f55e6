"""Building polynomial terms. They lie along the first axis, with the constant first."""

from collections.abc import Callable

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._types import Array

Factors = Callable[[int], Array]
"""Gives, for k from 1 up, what each crossed feature multiplies the terms of degree k by."""


def fill_products(
    terms: Array,
    basis: Basis,
    bk: Backend,
    factors: Factors | None = None,
    operation: str = "multiply",
) -> Array:
    """Complete a buffer (1 + terms, ...) or (terms, ...) whose terms of degree 1 are written.

    By default the factors are those same terms, which gives monomials.
    """
    if not basis.levels:
        return terms
    shift = 1 + basis.n_terms - terms.shape[0]
    first = terms[1 - shift : 1 - shift + basis.n_features, ...]
    if factors is None:
        crossed = bk.take(first, basis.crossed_index)
        factors = lambda _: crossed  # noqa: E731
    if not bk.mutable:
        # Each write would copy the buffer, so a whole degree is made at once.
        parts = [terms[: 1 - shift, ...], first]
        for k, level in enumerate(basis.levels, start=1):
            pair = bk.take(parts[-1], level.sources), bk.take(factors(k), level.places)
            parts.append(getattr(bk.xp, operation)(*pair))
        return bk.xp.concat(parts)
    for k, steps in enumerate(basis.products(shift), start=1):
        values = factors(k)
        for target, source, place in steps:
            factor = values[place : place + 1, ...]
            terms = bk.compute_into(terms, (target, ...), operation, bk.take(terms, source), factor)
    return terms


def per_term(values: Array, basis: Basis, bk: Backend, operation: str = "multiply") -> Array:
    """Multiply, or add, one value per feature over each term: (features, B) -> (1 + terms, B)."""
    terms = bk.full((1 + basis.n_terms, values.shape[-1]), float(operation == "multiply"))
    terms = bk.put(terms, (slice(1, 1 + basis.n_features), ...), values)
    return fill_products(terms, basis, bk, operation=operation)


def with_constant(values: Array, basis: Basis, bk: Backend) -> Array:
    """Give values per coefficient a zero row for the constant, if the basis has none."""
    if basis.intercept:
        return values
    return bk.xp.concat([bk.full((1, *values.shape[1:]), 0, values.dtype), values])


def with_crossed(values: Array, crossed: Array, basis: Basis, bk: Backend) -> Array:
    """Return values per feature (features, ...), with those of the crossed features replaced."""
    if not len(basis.uncrossed):
        return crossed
    shape = np.broadcast_shapes(values.shape[1:], crossed.shape[1:])
    whole = bk.put(bk.empty((basis.n_features, *shape), values.dtype), ..., values)
    return bk.put_along(whole, basis.crossed_index, crossed, 0)
