"""QR factorizations of many matrices at once. None raises, or waits for the device."""

import numpy as np

from gramfit._devices import Backend, compiled
from gramfit._passes.records import copied, padded
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_first,
    batch_last,
    dot_over_rows,
    dot_over_terms,
    nonzero,
    product,
    safe_norm,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import inv_cholesky_of, invert_upper

_SWEPT_COLUMNS = 8
# On longer columns the host's library outruns whole-array steps, even though it loops.
_SHORT_RUN = 100


def _sweep(columns: Array, n_pivots: int, bk: Backend) -> tuple[list[Array], Array, Array]:
    """Take each of the first columns out of those after it, one at a time."""
    size, count, _ = columns.shape
    units, factor = [], bk.full((n_pivots, size, count), 0.0)
    for k in range(n_pivots):
        first = columns[0, ...]
        products = dot_over_rows(columns, first, bk.xp)
        products = products / bk.xp.sqrt(nonzero(products[0, :], bk.xp))
        units.append(first / nonzero(products[0, :], bk.xp)[:, None])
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
    q, rest = (transposed(a, xp) for a in (xp.stack(units), columns[half:, ...]))
    # Rounding leaves Q short of orthogonal. This gives what a sweep would, one column at a time.
    overlaps = xp.tril(q @ q.mT, k=-1) + bk.eye(half)
    beside = invert_upper(overlaps.mT, xp).mT @ (q @ rest.mT)
    rest = transposed(rest - beside.mT @ q, xp)
    factor = xp.concat([head, batch_last(beside, xp)], axis=1)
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
        size <= _SWEPT_COLUMNS and count >= bk.xp.many_matrices and length <= _SHORT_RUN
    ):
        return _gram_schmidt(columns, size, bk)[1]
    return padded(batch_last(bk.xp.linalg.qr_r(batch_last(columns, bk.xp)), bk.xp), size, 0, bk)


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
        return r[:size, None, ...], r[size:, ...], xp.vecdot(rest, rest)
    if count < targets.shape[0]:
        q, r = xp.linalg.qr(xp.permute_dims(columns[:, 0, ...], (1, 2, 0)))
        targets = transposed(targets, xp)
        qty = targets @ q
        rest = targets - qty @ q.mT
        factor = padded(batch_first(r, xp), size, -1, bk)[:, None, ...]
        return factor, padded(transposed(qty, xp), size, -1, bk), xp.vecdot(rest, rest).T

    both = xp.concat([columns, xp.broadcast_to(targets, (1, *columns.shape[1:]))])
    both = xp.reshape(both, (size + 1, count * n_runs, length))
    r = xp.permute_dims(upper_factor(both, bk), (1, 2, 0))
    r = xp.reshape(r, (size + 1, count, n_runs, size + 1))
    return r[:size, ..., :size], r[size, ..., :size], r[size, ..., size] ** 2


@compiled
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
            return batch_first(columns, xp), targets.T, rss


def orthonormalize(columns: Array, floor: Array, n_steps: int, bk: Backend) -> tuple[Array, Array]:
    """Orthonormalize columns (r, c, B), the longest first, until what is left is below `floor`.

    That order keeps light rows accurate beside heavy ones. `n_steps` is at most c. Returns the
    vectors (steps, r, B) and their lengths (steps, B), which are 0 once the columns have run out.
    """
    xp, (size, n_columns, count) = bk.xp, columns.shape
    units, lengths = bk.full((n_steps, size, count), 0.0), []
    columns, update = copied(columns, bk), bk.empty((size, n_columns, count))
    numbers = bk.from_numpy(np.arange(n_columns))[:, None]
    is_taken = bk.full((n_columns, count), False, xp.bool)
    for k in range(n_steps):
        # What is left of a chosen column is rounding, which may still outweigh the others.
        at = xp.argmax(xp.where(is_taken, -1.0, sum_squares(columns, xp)), axis=0)
        is_taken, earlier = is_taken | (numbers == at), units[: k + 1, ...]
        longest = xp.take_along_axis(columns, xp.broadcast_to(at, (size, 1, count)), axis=1)[
            :, 0, :
        ]
        longest = longest - apply_transposed(earlier, apply(earlier, longest, xp), xp)
        length = safe_norm(longest, xp)
        lengths.append(xp.where(length > floor, length, 0.0))
        unit = xp.where(length > floor, longest / length, 0.0)
        units = bk.put(units, (k, ...), unit)
        overlaps = apply_transposed(columns, unit, xp)
        update = bk.compute_into(update, ..., "multiply", unit[:, None, :], overlaps)
        columns = bk.compute_into(columns, ..., "subtract", columns, update)
    return units, xp.stack(lengths)


def solve_graded(system: Array, target: Array, bk: Backend) -> tuple[Array, Array, Array]:
    """Solve least squares whose rows and columns differ in size by many orders.

    Householder QR with row and column pivoting keeps the error of each row small beside that row
    (Powell and Reid, 1969). system (r, c, B), target (r, B) -> the solution (c, B), its inverse
    Cholesky factor (c, c, B), and the residual (r, B).
    """
    xp, (height, size, count) = bk.xp, system.shape
    rows, columns = (bk.from_numpy(np.arange(n))[:, None] for n in (height, size))
    mirrors, pivot_rows, uppers, pivot_columns = [], [], [], []
    for _ in range(size):
        longest = xp.argmax(sum_squares(system, xp), axis=0)
        column = xp.take_along_axis(system, xp.broadcast_to(longest, (height, 1, count)), axis=1)
        column, is_pivot = column[:, 0, :], columns == longest
        at = rows == xp.argmax(xp.abs(column), axis=0)
        unit = column / nonzero(safe_norm(column, xp), xp)
        mirror = xp.where(at, unit + xp.sign(unit), unit)
        mirror = mirror / xp.sqrt(nonzero(sum_squares(mirror, xp), xp) / 2)
        system = system - mirror[:, None, :] * apply_transposed(system, mirror, xp)
        uppers.append(apply_transposed(system, bk.floats(at), xp))
        system = xp.where(at[:, None, :] | is_pivot, 0.0, system)
        mirrors.append(mirror)
        pivot_rows.append(at)
        pivot_columns.append(is_pivot)

    qty = []
    for mirror, at in zip(mirrors, pivot_rows, strict=True):
        target = target - mirror * dot_over_terms(mirror, target, xp)
        qty.append(xp.sum(xp.where(at, target, 0.0), axis=0))
        target = xp.where(at, 0.0, target)
    for mirror in reversed(mirrors):
        target = target - mirror * dot_over_terms(mirror, target, xp)
    order = bk.floats(xp.stack(pivot_columns))
    upper = product(xp.stack(uppers), transposed(order, xp), xp)
    inv_cholesky = product(inv_cholesky_of(upper, xp), order, xp)
    return apply_transposed(inv_cholesky, xp.stack(qty), xp), inv_cholesky, target
