"""The products that the kernels share, each named for what it sums over.

`matvec` has its batch in front, as the public kernels do. The others have it last, as the engine
does, so that a step on many small matrices is one long loop. A batch of 1 is shared by all.
"""

from gramfit._devices import Namespace, is_row_major
from gramfit._types import Array


def has_shared_matrices(matrices: Array, vectors: Array) -> bool:
    """Tell whether each matrix (..., 1, r, c) serves several vectors (..., vectors, c)."""
    return bool(matrices.ndim > 2 and vectors.ndim > 1 and matrices.shape[-3] == 1)


def matvec(matrices: Array, vectors: Array, xp: Namespace) -> Array:
    """Multiply: (..., r, c), (..., c) -> (..., r)."""
    if matrices.ndim == 3 and matrices.shape[0] == 1 and vectors.ndim == 2:
        return xp.matmul(matrices[0, ...], vectors.T).T
    if matrices.ndim == 2:
        return matrices @ vectors if vectors.ndim == 1 else vectors @ matrices.mT
    if has_shared_matrices(matrices, vectors):
        return vectors @ matrices[..., 0, :, :].mT
    return xp.matvec(matrices, vectors)


def batch_first(matrices: Array, xp: Namespace) -> Array:
    """Move the batch axis: (r, c, B) -> (B, r, c)."""
    return xp.permute_dims(matrices, (2, 0, 1))


def batch_last(matrices: Array, xp: Namespace) -> Array:
    """Move the batch axis: (B, r, c) -> (r, c, B)."""
    return xp.permute_dims(matrices, (1, 2, 0))


def transposed(matrices: Array, xp: Namespace) -> Array:
    """Transpose each matrix: (r, c, B) -> (c, r, B)."""
    return xp.permute_dims(matrices, (1, 0, 2))


def diagonal(matrices: Array, xp: Namespace) -> Array:
    """Return the diagonals: (p, p, B) -> (p, B)."""
    return xp.linalg.diagonal(batch_first(matrices, xp)).T


def apply(matrices: Array, vectors: Array, xp: Namespace) -> Array:
    """Multiply: (r, c, B), (c, B) -> (r, B)."""
    return matvec(batch_first(matrices, xp), vectors.T, xp).T


def apply_transposed(matrices: Array, vectors: Array, xp: Namespace) -> Array:
    """Multiply by the transposes: (r, c, B), (r, B) -> (c, B)."""
    return matvec(xp.permute_dims(matrices, (2, 1, 0)), vectors.T, xp).T


def product(a: Array, b: Array, xp: Namespace) -> Array:
    """Multiply matrices: (r, k, B), (k, c, B) -> (r, c, B)."""
    return outer_over_rows(xp.permute_dims(a, (0, 2, 1)), batch_last(b, xp), xp)


def apply_to_rows(matrices: Array, block: Array, xp: Namespace) -> Array:
    """Multiply each row of data: (r, k, B), (k, B, m) -> (r, B, m)."""
    if matrices.shape[-1] == block.shape[1] == 1:
        return xp.matmul(matrices[..., 0], block[:, 0, :])[:, None, :]
    return transposed(batch_first(matrices, xp) @ transposed(block, xp), xp)


def dot_over_terms(a: Array, b: Array, xp: Namespace) -> Array:
    """Sum `a * b` along the first axis."""
    return xp.vecdot(a, b, axis=-a.ndim)


def sum_squares(values: Array, xp: Namespace) -> Array:
    """Sum squares along the first axis."""
    return dot_over_terms(values, values, xp)


def safe_norm(values: Array, xp: Namespace) -> Array:
    """Return norms along the first axis, even where the squares would overflow or underflow."""
    largest = nonzero(xp.max(xp.abs(values), axis=0), xp)
    return largest * xp.sqrt(sum_squares(values / largest, xp))


def outer_over_rows(left: Array, right: Array, xp: Namespace) -> Array:
    """Sum the products of each pair of terms: (l, B, m), (r, B, m) -> (l, r, B)."""
    if left.shape[1] == right.shape[1] == 1:
        # A single problem stays 2-D, where a device takes the transpose for free.
        return xp.matmul(left[:, 0, :], right[:, 0, :].T)[..., None]
    return batch_last(xp.matmul(transposed(left, xp), batch_last(right, xp)), xp)


def dot_over_rows(terms: Array, values: Array, xp: Namespace) -> Array:
    """Sum each term times each problem's values: (p, B, m), (B, m) -> (p, B)."""
    if terms.shape[1] == 1:
        return xp.matmul(terms[:, 0, :], values.T)
    if is_row_major(terms):
        return (values[:, None, :] @ batch_last(terms, xp))[:, 0, :].T
    return xp.vecdot(terms, values[None, ...])


def sum_over_terms(coef: Array, terms: Array, xp: Namespace) -> Array:
    """Evaluate polynomials: (p, B), (p, B, m) -> (B, m)."""
    if terms.shape[1] == 1:
        return xp.matmul(coef.T, terms[:, 0, :])
    if is_row_major(terms):
        return (batch_last(terms, xp) @ coef.T[..., None])[..., 0]
    return dot_over_terms(coef[..., None], terms, xp)


def nonzero(values: Array, xp: Namespace) -> Array:
    """Replace zeros with ones, to make a divisor."""
    return xp.where(values == 0, 1.0, values)


def finite_or_zero(values: Array, xp: Namespace) -> Array:
    """Replace NaN and infinity."""
    return xp.where(xp.isfinite(values), values, 0.0)


def stack_rows(blocks: list[Array], xp: Namespace) -> Array:
    """Join arrays along the first axis, broadcasting the batch axis."""
    count = max(block.shape[-1] for block in blocks)
    return xp.concat([xp.broadcast_to(b, (*b.shape[:-1], count)) for b in blocks])
