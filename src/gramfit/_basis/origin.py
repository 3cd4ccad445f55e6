"""Moving polynomials to another origin. Terms lie along the first axis, the constant first."""

import functools

from gramfit._basis.terms import Basis, as_slice
from gramfit._devices import Backend, compiled
from gramfit._types import Array, Indices


@functools.lru_cache(maxsize=64)
def _shift_steps(basis: Basis) -> list[tuple[int, slice | Indices, slice | Indices]]:
    # Synthetic division: step k turns one more factor u into u + h wherever u's power is >= k.
    return [
        (feature, as_slice(terms[powers >= k]), as_slice(lowered[powers >= k]))
        for feature, terms, powers, lowered in basis.occurrences
        for k in range(1, powers.max() + 1)
    ]


@functools.lru_cache(maxsize=128)
def _uncrossed(basis: Basis, first: int) -> slice | Indices:
    return as_slice(first + basis.uncrossed)


def _own_copy(values: Array, offset: Array, bk: Backend) -> tuple[Array, Array]:
    """Return values that may be written to, and offsets, both ready to broadcast together."""
    xp = bk.xp
    offset = xp.reshape(offset, (offset.shape[0], *[1] * (values.ndim - 2), offset.shape[-1]))
    shape = (*values.shape[:-1], max(values.shape[-1], offset.shape[-1]))
    return bk.put(bk.empty(shape), ..., values), offset


def _add_rows(values: Array, rows: slice | Indices, extra: Array, bk: Backend) -> Array:
    return bk.put_along(values, rows, bk.take(values, rows) + extra, 0)


@compiled
def shift_terms(values: Array, offset: Array, *, basis: Basis, bk: Backend) -> Array:
    """Turn the terms of u, or any linear measure of them, into those of u + offset.

    values (1 + terms, ..., B), offset (features, B) -> (1 + terms, ..., B)
    """
    values, offset = _own_copy(values, offset, bk)
    if len(basis.uncrossed):
        extra = bk.take(offset, _uncrossed(basis, 0)) * values[:1, ...]
        values = _add_rows(values, _uncrossed(basis, 1), extra, bk)
    for feature, terms, lowered in _shift_steps(basis):
        values = _add_rows(values, terms, offset[feature, ...] * bk.take(values, lowered), bk)
    return values


@compiled
def shift_coefficients(coef: Array, offset: Array, *, basis: Basis, bk: Backend) -> Array:
    """Turn a polynomial in u + offset into one in u. This is the transpose of `shift_terms`.

    coef (1 + terms, ..., B), offset (features, B) -> (1 + terms, ..., B)
    """
    coef, offset = _own_copy(coef, offset, bk)
    for feature, terms, lowered in reversed(_shift_steps(basis)):
        coef = _add_rows(coef, lowered, offset[feature, ...] * bk.take(coef, terms), bk)
    if len(basis.uncrossed):
        once = bk.take(coef, _uncrossed(basis, 1))
        extra = bk.xp.sum(bk.take(offset, _uncrossed(basis, 0)) * once, axis=0, keepdims=True)
        coef = _add_rows(coef, slice(0, 1), extra, bk)
    return coef
