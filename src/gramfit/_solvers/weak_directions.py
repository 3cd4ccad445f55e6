"""An orthonormal basis of one large design, from its Gram matrix and a few passes over its rows.

Rounding leaves an error E in the Gram matrix of unit columns. Along an eigenvector with eigenvalue
L, the inverse then has the relative error E / L. Most directions of a real table have a large L.
Only the few weak ones need their products with the design to be taken from the rows again.

Below E, an eigenvalue says nothing. Its direction may vanish on the rows, as it does when terms
are dependent, or it may be real. One random sum of all such directions tells which.

The design is A. An inverse Cholesky factor W (r, p) holds r polynomials, so that the columns
of A W' are orthonormal. The arrays here have no batch axis.
"""

import math
from typing import NamedTuple

import numpy as np

from gramfit._devices import Backend
from gramfit._passes.records import pick
from gramfit._solvers.noise import TYPICAL, Noise
from gramfit._solvers.task import Task
from gramfit._sums.residuals import sum_residuals
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero

# An eigenvalue this many times its own error belongs to a real direction.
_SURELY_REAL = 4
# Up to this many directions take a compiled pass each. More share one pass of matrix products.
_MOST_SINGLE_PASSES = 10
# A direction that shrinks below this share of its expected square is measured once more.
_SHRUNK = 1e-2
_MOST_ROUNDS = 3
# The error is measured on one random sum of columns, and a single column's can be well above it.
_TAIL = 30


class Span(NamedTuple):
    """The r directions in which a design does not vanish."""

    inv_cholesky: Array
    """(r, p)"""
    coordinates: Array
    """(r, p): W A'A, which is each column of the design in the orthonormal basis."""
    error: float = 0.0
    """The measured error of a column of `coordinates`, relative to its norm."""
    is_exact: bool = True
    """Whether the design vanishes outside the span with no help from its input's rounding."""

    def error_bound(self, bk: Backend) -> float:
        """Return a relative error that exceeds those of all the dependent columns together."""
        rank, size = self.inv_cholesky.shape
        return _TAIL * math.sqrt(size - rank) * (self.error + bk.eps)


def _eigenvectors(matrix: Array, bk: Backend) -> tuple[np.ndarray, Array]:
    """Return the eigenvalues in falling order, on the host, and the eigenvectors as rows."""
    values, vectors = np.linalg.eigh(bk.to_numpy(matrix))
    return values[::-1], bk.from_numpy(np.ascontiguousarray(vectors.T[::-1]))


def _on_rows(task: Task, scaling: Scaling, directions: Array) -> tuple[Array, Array]:
    """For polynomials D (k, p), return D A'A (k, p) and their squared norms on the rows (k,)."""
    bk, count = task.bk, directions.shape[0]
    scaling = pick(scaling, range(1), bk)
    singly = count <= _MOST_SINGLE_PASSES and bk.compiles(task.rows.n_values * task.basis.size)
    parts = [directions[k : k + 1, :] for k in range(count)] if singly else [directions]
    sums = [
        sum_residuals(
            task.rows.select(range(1) if part.shape[0] == 1 else np.zeros(count, np.intp)),
            scaling,
            -part.T,
            task.basis,
            with_y=False,
        )
        for part in parts
    ]
    return bk.xp.concat([s.xtr.T for s in sums]), bk.xp.concat([s.rss for s in sums])


def _remeasured(task: Task, scaling: Scaling, span: Span, n_weak: int, least: float) -> Span | None:
    """Take the last `n_weak` directions from the rows, and make the basis orthonormal again.

    A direction whose square shrinks below `least` is left out. Returns None if some direction is
    too weak to measure.
    """
    bk, xp, (inv_cholesky, coordinates, *_) = task.bk, task.bk.xp, span
    for _ in range(_MOST_ROUNDS):
        if not n_weak:
            break
        n_strong = inv_cholesky.shape[0] - n_weak
        measured = _on_rows(task, scaling, inv_cholesky[n_strong:, :])[0]
        # The strong directions are orthonormal already, so they need only leave the weak ones.
        overlaps = measured @ inv_cholesky[:n_strong, :].T
        weak = inv_cholesky[n_strong:, :] - overlaps @ inv_cholesky[:n_strong, :]
        measured = measured - overlaps @ coordinates[:n_strong, :]
        gram = measured @ weak.T
        if not bk.to_numpy(xp.all(xp.isfinite(gram))):
            return None
        values, vectors = _eigenvectors((gram + gram.T) / 2, bk)
        values = values[values > least]
        rotation = vectors[: len(values), :] / bk.constant(np.sqrt(values))[:, None]
        inv_cholesky = xp.concat([inv_cholesky[:n_strong, :], rotation @ weak])
        coordinates = xp.concat([coordinates[:n_strong, :], rotation @ measured])
        n_weak = int(np.count_nonzero(values < _SHRUNK))
    # The rows' own rounding blurs a direction by eps times the size of its polynomial.
    squares = xp.sum(inv_cholesky * inv_cholesky * xp.sum(coordinates * coordinates, axis=0))
    is_sharp = bk.to_numpy(squares) * bk.eps**2 <= task.goal.inverse**2
    return Span(inv_cholesky, coordinates) if is_sharp and not n_weak else None


def _probed(task: Task, scaling: Scaling, span: Span, lengths: Array, noise: Noise) -> Span | None:
    """Measure the error of a span, or return None if the design does not vanish outside it."""
    bk, xp, (inv_cholesky, coordinates, *_) = task.bk, task.bk.xp, span
    if inv_cholesky.shape[0] == inv_cholesky.shape[1]:
        return span
    probe = bk.constant(np.random.default_rng(0).normal(size=(1, lengths.shape[0]))) / lengths
    for _ in range(2):
        probe = probe - (probe @ coordinates.T) @ inv_cholesky
    products, square = _on_rows(task, scaling, probe)
    inside = products @ inv_cholesky.T
    outside = xp.abs(square[0] - xp.sum(inside * inside))
    own, given = (
        xp.sum((probe * part.T) ** 2) for part in (TYPICAL * noise.roundoff, noise.input_error)
    )
    if not bk.to_numpy(outside <= own + given):
        return None
    missed = xp.sum((inside - probe @ coordinates.T) ** 2) / xp.sum((probe * lengths) ** 2)
    error, is_exact = float(bk.to_numpy(xp.sqrt(missed))), bool(bk.to_numpy(outside <= own))
    return span._replace(error=error, is_exact=is_exact)


def span_of(
    task: Task, scaling: Scaling, gram: Array, entry_error: float, noise: Noise, *, lazily: bool
) -> Span | None:
    """Find the span of a design from its Gram matrix (p, p), whose entries err by `entry_error`.

    A polynomial vanishes if it is within the columns' `noise`. Returns None if only QR can
    tell, or, `lazily`, if any direction is weak.
    """
    bk, xp = task.bk, task.bk.xp
    lengths = xp.sqrt(nonzero(xp.linalg.diagonal(gram), xp))
    values, vectors = _eigenvectors(gram / lengths / lengths[:, None], bk)
    # Rounding must not give a column of zeros a tiny length, which would look like a real term.
    vectors = xp.where(xp.linalg.diagonal(gram) == 0, 0.0, vectors)
    error = (entry_error + values[0]) * bk.eps
    n_strong = int(np.count_nonzero(values * task.goal.inverse > error))
    n_real = int(np.count_nonzero(values > _SURELY_REAL * error))
    if not n_strong or (lazily and n_strong < n_real):
        return None
    roots = bk.constant(np.sqrt(np.maximum(values, _SURELY_REAL * error)))[:, None]
    inv_cholesky, coordinates = vectors / roots / lengths, vectors * roots * lengths

    # A weak direction's square starts near 1, and the errors of the strong ones blur this much.
    least = task.goal.inverse
    span = Span(inv_cholesky[:n_real, :], coordinates[:n_real, :])
    if not (found := _remeasured(task, scaling, span, n_real - n_strong, least)):
        return None
    if (probed := _probed(task, scaling, found, lengths, noise)) or lazily:
        return probed
    # Some real direction hides among the rounding, so all of those are measured.
    span = Span(
        xp.concat([found.inv_cholesky, inv_cholesky[n_real:, :]]),
        xp.concat([found.coordinates, coordinates[n_real:, :]]),
    )
    found = _remeasured(task, scaling, span, len(values) - n_real, least)
    return found and _probed(task, scaling, found, lengths, noise)


def with_accurate_inverse(
    task: Task, scaling: Scaling, inv_cholesky: Array, span: Span, lengths: Array
) -> Array | None:
    """Correct the kept terms' inverse Cholesky factor (r, p), where the span's error spoils it.

    Terms that are kept in their order can be far closer to dependent than the design as a whole.
    """
    bk, scaled = task.bk, inv_cholesky * lengths
    most = (task.goal.inverse / (_SURELY_REAL * max(span.error, bk.eps))) ** 2
    if bk.to_numpy(bk.xp.sum(scaled * scaled)) <= most:
        return inv_cholesky
    gains, vectors = _eigenvectors(scaled @ scaled.T, bk)
    inv_cholesky = bk.xp.flip(vectors, axis=0) @ inv_cholesky
    kept = Span(inv_cholesky, (inv_cholesky @ span.coordinates.T) @ span.coordinates)
    found = _remeasured(task, scaling, kept, int(np.count_nonzero(gains > most)), 0.0)
    return found.inv_cholesky if found and found.inv_cholesky.shape == inv_cholesky.shape else None
