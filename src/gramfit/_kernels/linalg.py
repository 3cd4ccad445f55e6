"""Factorizations of many matrices at once, with the batch on the last axis.

None of them raises or waits for the device. Many small matrices are worked with whole-array
steps, because libraries loop over them, and a few large ones go to the library.
"""

import numpy as np

from gramfit._backends import Backend, kernel
from gramfit._types import Array

SMALL_MATRIX = 24
_MANY_MATRICES = 48
_INVERSE_BLOCK = 48
_SWEPT_COLUMNS = 8
# On longer columns the host's library outruns whole-array steps, even though it loops.
_SHORT_RUN = 100


def _many_and_small(size: int, count: int) -> bool:
    return size <= SMALL_MATRIX and count >= _MANY_MATRICES


def batch_first(matrices: Array, bk: Backend) -> Array:
    """Move the batch axis: (r, c, B) -> (B, r, c)."""
    return bk.xp.permute_dims(matrices, (2, 0, 1))


def batch_last(matrices: Array, bk: Backend) -> Array:
    """Move the batch axis: (B, r, c) -> (r, c, B)."""
    return bk.xp.permute_dims(matrices, (1, 2, 0))


def transposed(matrices: Array, bk: Backend) -> Array:
    """Transpose each matrix: (r, c, B) -> (c, r, B)."""
    return bk.xp.permute_dims(matrices, (1, 0, 2))


def apply(matrices: Array, vectors: Array, bk: Backend) -> Array:
    """Multiply: (r, c, 1 or B), (c, 1 or B) -> (r, B)."""
    return bk.combine(vectors, transposed(matrices, bk))


def diagonal(matrices: Array, bk: Backend) -> Array:
    """Return the diagonals: (p, p, B) -> (p, B)."""
    return bk.xp.linalg.diagonal(batch_first(matrices, bk)).T


def sum_squares(values: Array, bk: Backend) -> Array:
    """Sum squares along the first axis."""
    return bk.sum_products(values, values)


def safe_norm(values: Array, bk: Backend) -> Array:
    """Return norms along the first axis, even where the squares would overflow or underflow."""
    largest = nonzero(bk.xp.max(bk.xp.abs(values), axis=0), bk)
    return largest * bk.xp.sqrt(sum_squares(values / largest, bk))


def nonzero(values: Array, bk: Backend) -> Array:
    """Replace zeros with ones, to make a divisor."""
    return bk.xp.where(values == 0, 1.0, values)


def finite_or_zero(values: Array, bk: Backend) -> Array:
    """Replace NaN and infinity, on which some libraries raise for the whole batch."""
    return bk.xp.where(bk.xp.isfinite(values), values, 0.0)


def stack_rows(blocks: list[Array], bk: Backend) -> Array:
    """Join arrays along the first axis, broadcasting the batch axis."""
    count = max(block.shape[-1] for block in blocks)
    return bk.xp.concat([bk.xp.broadcast_to(b, (*b.shape[:-1], count)) for b in blocks])


def _invert_upper(upper: Array, bk: Backend) -> Array:
    """Invert a stack (B, p, p) by halves, since the standard has no triangular solve."""
    size = upper.shape[-1]
    if size <= _INVERSE_BLOCK:
        return bk.invert(upper)
    head, tail = slice(0, size // 2), slice(size // 2, size)
    top, bottom = _invert_upper(upper[:, head, head], bk), _invert_upper(upper[:, tail, tail], bk)
    inverse = bk.put(bk.full(upper.shape, 0.0), (..., head, head), top)
    inverse = bk.put(inverse, (..., tail, tail), bottom)
    return bk.put(inverse, (..., head, tail), -(top @ upper[:, head, tail]) @ bottom)


def whitener_of(factor: Array, bk: Backend, usable: Array | None = None) -> Array:
    """Return the inverse transpose of upper factors (p, p, B), or NaN for a singular one."""
    xp = bk.xp
    if usable is None:
        usable = xp.all(diagonal(factor, bk) != 0, axis=0) & xp.all(
            xp.isfinite(factor), axis=(0, 1)
        )
    safe = xp.where(usable, factor, bk.eye(factor.shape[0])[..., None])
    inverse = _invert_upper(batch_first(safe, bk), bk)
    return xp.where(usable, xp.permute_dims(inverse, (2, 1, 0)), float("nan"))


def cholesky(gram: Array, bk: Backend) -> Array:
    """Factor Gram matrices (p, p, B) as R'R, and return the whiteners W = inverse(R').

    W holds NaN or infinity where the matrix is not positive definite.
    """
    xp = bk.xp
    size, _, count = gram.shape
    if not _many_and_small(size, count):
        factor = xp.permute_dims(bk.cholesky(batch_first(gram, bk)), (2, 1, 0))
        # A library that gives up part way leaves numbers that do not rebuild the diagonal.
        wanted = diagonal(gram, bk)
        rebuilt = xp.abs(sum_squares(factor, bk) - wanted) <= 8 * size * bk.eps * wanted
        return whitener_of(factor, bk, xp.all(rebuilt & (diagonal(factor, bk) > 0), axis=0))

    # Row k of [R | W] follows from the rows above it, and is zero outside these columns.
    rows = bk.full((size, 2 * size, count), 0.0)
    for k in range(size):
        live = slice(k, size + k)
        row = bk.put(bk.full((size, count), 0.0), (slice(0, size - k), ...), gram[k, k:, :])
        if k:
            row = row - bk.combine(rows[:k, k, :], rows[:k, live, :])
        reciprocal = 1 / xp.sqrt(row[0, :])
        rows = bk.compute_into(rows, (k, live, ...), "multiply", row, reciprocal)
        rows = bk.put(rows, (k, size + k, ...), reciprocal)
    return rows[:, size:, :]


def _sweep(columns: Array, n_pivots: int, bk: Backend) -> tuple[list[Array], Array, Array]:
    """Take each of the first columns out of those after it, one at a time."""
    size, count, _ = columns.shape
    units, factor = [], bk.full((n_pivots, size, count), 0.0)
    for k in range(n_pivots):
        first = columns[0, ...]
        products = bk.project(columns, first)
        products = products / bk.xp.sqrt(nonzero(products[0, :], bk))
        units.append(first / nonzero(products[0, :], bk)[:, None])
        factor = bk.put(factor, (k, slice(k, size), ...), products)
        columns = columns[1:, ...] - products[1:, :, None] * units[-1]
    return units, factor, columns


def _gram_schmidt(columns: Array, n_pivots: int, bk: Backend) -> tuple[list[Array], Array, Array]:
    """Orthogonalize by modified Gram-Schmidt, whose R is as good as Householder's.

    columns (c, B, m) -> the first `n_pivots` as unit vectors Q, R (n_pivots, c, B), and what
    is left of the other columns. Halving the columns turns most of the work into products.
    """
    xp, size = bk.xp, columns.shape[0]
    if size <= _SWEPT_COLUMNS:
        return _sweep(columns, n_pivots, bk)
    half = n_pivots if n_pivots < size else size // 2
    units, head, _ = _gram_schmidt(columns[:half, ...], half, bk)
    q, rest = (transposed(a, bk) for a in (xp.stack(units), columns[half:, ...]))
    # Rounding leaves Q short of orthogonal. This gives what a sweep would, one column at a time.
    overlaps = xp.tril(q @ q.mT, k=-1) + bk.eye(half)
    beside = _invert_upper(overlaps.mT, bk).mT @ (q @ rest.mT)
    rest = transposed(rest - beside.mT @ q, bk)
    factor = xp.concat([head, batch_last(beside, bk)], axis=1)
    if half == n_pivots:
        return units, factor, rest
    more, tail, rest = _gram_schmidt(rest, size - half, bk)
    tail = xp.concat([bk.full((size - half, half, tail.shape[-1]), 0.0), tail], axis=1)
    return units + more, xp.concat([factor, tail]), rest


def upper_factor(columns: Array, bk: Backend) -> Array:
    """Return R of the QR factorizations: (p, B, m) -> (p, p, B)."""
    size, count, length = columns.shape
    # A device's library takes one matrix at a time. So does the host's, but its calls are cheap.
    if not bk.on_host or (
        size <= _SWEPT_COLUMNS and count >= _MANY_MATRICES and length <= _SHORT_RUN
    ):
        return _gram_schmidt(columns, size, bk)[1]
    return padded(batch_last(bk.qr_r(batch_last(columns, bk)), bk), size, 0, bk)


def padded(array: Array, length: int, axis: int, bk: Backend) -> Array:
    """Lengthen one axis with zeros."""
    shape = list(array.shape)
    shape[axis] = length - shape[axis]
    return bk.xp.concat([array, bk.full(tuple(shape), 0.0)], axis=axis) if shape[axis] else array


def qr_run(size: int) -> int:
    """Return the most rows that one QR of `size` columns is given.

    On repeated values, such as indicators, a library's rounding grows in line with the rows.
    Short runs keep it below what the ruling on rank allows for.
    """
    return max(256, 8 * size)


def _reduce_runs(columns: Array, targets: Array, bk: Backend) -> tuple[Array, Array, Array]:
    """Factor each of k runs of rows.

    (p, 1 or B, k, m), (B, k, m) -> R' (p, 1 or B, k, p), Q'y (B, k, p), rss (B, k)
    """
    xp = bk.xp
    size, count, n_runs, length = columns.shape
    if count < targets.shape[0] and not bk.on_host:
        _, r, rest = _gram_schmidt(xp.concat([columns[:, 0, ...], targets]), size, bk)
        r = xp.permute_dims(r, (1, 2, 0))
        return r[:size, None, ...], r[size:, ...], bk.dot_rows(rest, rest)
    if count < targets.shape[0]:
        q, r = xp.linalg.qr(xp.permute_dims(columns[:, 0, ...], (1, 2, 0)))
        targets = transposed(targets, bk)
        projected = targets @ q
        rest = targets - projected @ q.mT
        factor = padded(batch_first(r, bk), size, -1, bk)[:, None, ...]
        return factor, padded(transposed(projected, bk), size, -1, bk), bk.dot_rows(rest, rest).T

    both = xp.concat([columns, xp.broadcast_to(targets, (1, *columns.shape[1:]))])
    both = xp.reshape(both, (size + 1, count * n_runs, length))
    r = xp.permute_dims(upper_factor(both, bk), (1, 2, 0))
    r = xp.reshape(r, (size + 1, count, n_runs, size + 1))
    return r[:size, ..., :size], r[size, ..., :size], r[size, ..., size] ** 2


@kernel
def triangularize(columns: Array, targets: Array, *, bk: Backend) -> tuple[Array, Array, Array]:
    """Reduce least-squares problems by QR, a run of rows at a time.

    columns (p, 1 or B, m), targets (1 or B, m) -> R (p, p, 1 or B), Q'y (p, B) and the sum of
    squares of y outside Q (B). Columns that the targets share are factored once.
    """
    xp = bk.xp
    size, rss = columns.shape[0], 0.0
    while True:
        n_runs = -(-columns.shape[-1] // qr_run(size))
        run = -(-columns.shape[-1] // n_runs)
        columns, targets = (
            xp.reshape(padded(a, n_runs * run, -1, bk), (*a.shape[:-1], n_runs, run))
            for a in (columns, targets)
        )
        columns, targets, outside = _reduce_runs(columns, targets, bk)
        columns, targets = (
            xp.reshape(a, (*a.shape[:-2], n_runs * size)) for a in (columns, targets)
        )
        rss = rss + xp.sum(outside, axis=-1)
        if n_runs == 1:
            return batch_first(columns, bk), targets.T, rss


def retriangularize(factor: Array, projected: Array, bk: Backend) -> tuple[Array, Array, Array]:
    """Apply `triangularize` to matrices (r, p, 1 or B) and their right-hand sides (r, 1 or B)."""
    return triangularize(bk.xp.permute_dims(factor, (1, 2, 0)), projected.T, bk=bk)


def power_of_two(exponent: Array, bk: Backend) -> Array:
    """Return 2 to whole exponents, kept so small that the reciprocal is a normal number too.

    A table makes it exact. CUDA's `pow` is not, and a scale that rounds costs five digits.
    """
    xp, table = bk.xp, bk.powers_of_two
    middle = table.shape[0] // 2
    place = xp.where(exponent > -middle, exponent + middle, 0.0)
    place = xp.astype(xp.where(place < 2 * middle, place, 2.0 * middle), bk.int_dtype)
    return xp.reshape(xp.take(table, xp.reshape(place, (-1,))), exponent.shape)


def power_of_two_above(values: Array, bk: Backend) -> Array:
    """Round up to a power of two. Zero becomes one."""
    xp = bk.xp
    return power_of_two(xp.ceil(xp.log2(nonzero(values, bk))), bk)


def split_high(values: Array, axis: int | tuple[int, ...], length: int, bk: Backend) -> Array:
    """Keep so few leading bits that `length` products of such numbers sum with no rounding."""
    bits = (bk.limits.nmant - int(np.ceil(np.log2(length + 1)))) // 2
    largest = bk.xp.max(bk.xp.abs(values), axis=axis, keepdims=True)
    grid = power_of_two_above(largest * 2.0**-bits, bk)
    return bk.xp.round(values / grid) * grid
