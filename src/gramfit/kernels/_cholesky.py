"""Inverses of triangular factors. Nothing here raises, or waits for the device."""

from array_api_compat import device

from gramfit._devices import Namespace
from gramfit._types import Array
from gramfit.kernels._algebra import apply_transposed, batch_first, batch_last, diagonal

SMALL_MATRIX = 32
"""Libraries loop over a stack, so many matrices up to this size are worked by whole-array steps."""


def _zeros(shape: tuple[int, ...], like: Array, xp: Namespace) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=device(like))


def invert_upper(upper: Array, xp: Namespace) -> Array:
    """Invert a stack (B, p, p) by halves, since the standard has no triangular solve."""
    size = upper.shape[-1]
    if size <= xp.largest_inverse:
        return xp.linalg.inv(upper)
    head, tail = slice(0, size // 2), slice(size // 2, size)
    top, bottom = invert_upper(upper[:, head, head], xp), invert_upper(upper[:, tail, tail], xp)
    inverse = xp.written(_zeros(upper.shape, upper, xp), (..., head, head), top)
    inverse = xp.written(inverse, (..., tail, tail), bottom)
    return xp.written(inverse, (..., head, tail), -(top @ upper[:, head, tail]) @ bottom)


def inv_cholesky_of(upper: Array, xp: Namespace) -> Array:
    """Return the inverse transposes of upper factors (p, p, B), or NaN for a singular one."""
    usable = xp.all(diagonal(upper, xp) != 0, axis=0) & xp.all(xp.isfinite(upper), axis=(0, 1))
    identity = xp.eye(upper.shape[0], dtype=upper.dtype, device=device(upper))
    inverse = invert_upper(batch_first(xp.where(usable, upper, identity[..., None]), xp), xp)
    return xp.where(usable, xp.permute_dims(inverse, (2, 1, 0)), float("nan"))


def _by_whole_arrays(gram: Array, xp: Namespace) -> Array:
    """Eliminate on [gram | I], which turns it into [R | W]."""
    size, _, count = gram.shape
    rows = _zeros((size, 2 * size, count), gram, xp)
    for k in range(size):
        # Row k follows from the rows above it, and is zero outside these columns.
        live = slice(k, size + k)
        row = xp.written(_zeros((size, count), gram, xp), (slice(0, size - k), ...), gram[k, k:, :])
        if k:
            row = row - apply_transposed(rows[:k, live, :], rows[:k, k, :], xp)
        reciprocal = 1 / xp.sqrt(row[0, :])
        rows = xp.written(rows, (k, live, ...), row * reciprocal)
        rows = xp.written(rows, (k, size + k, ...), reciprocal)
    return rows[:, size:, :]


def invert_cholesky(gram: Array, xp: Namespace) -> Array:
    """Factor Gram matrices (..., p, p) as LL', and return W = inverse(L).

    W holds NaN or infinity where a matrix is not positive definite.
    """
    size = gram.shape[-1]
    flat = xp.reshape(gram, (-1, size, size))
    if size <= SMALL_MATRIX and flat.shape[0] >= xp.many_matrices and not xp.factors_small_stacks:
        inv_cholesky = batch_first(_by_whole_arrays(batch_last(flat, xp), xp), xp)
    else:
        inv_cholesky = invert_upper(xp.linalg.cholesky(flat).mT, xp).mT
    return xp.reshape(inv_cholesky, gram.shape)
