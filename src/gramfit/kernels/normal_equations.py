"""The normal equations: the beta that minimizes |A beta - y|^2 solves A'A beta = A'y.

With A'A = LL' and the inverse Cholesky factor W = inverse(L), the answer is beta = W'W A'y.
The same W gives the standard errors, since W'W is the covariance of beta for unit noise.
"""

from array_api_compat import device

from gramfit._devices import Namespace, namespace_of
from gramfit._types import Array
from gramfit.kernels._algebra import has_shared_matrices, matvec
from gramfit.kernels._cholesky import invert_cholesky


def solve_normal_equations(A: Array, y: Array, ridge: float | Array = 0.0) -> Array:
    """Return the `beta` that minimizes ``sum((A @ beta - y)**2) + ridge * sum(beta**2)``.

    The relative error is about eps times the square of the condition number of `A`, once its
    columns have unit norm. `gramfit.normal_equation` estimates that error, and mends it.

    Parameters
    ----------
    A : array of floats, shape (..., rows, terms)
        With independent columns. A problem whose factorization fails gets NaN or infinity.
    y : array of floats, shape (..., rows)
        Leading axes broadcast. Targets on one `A` share its factorization, as they do for `A` of
        shape (batch, 1, rows, terms) and `y` of shape (batch, targets, rows).
    ridge : float or array, shape (...), default 0
        The penalty on every column. Gradients flow through it too.

    Returns
    -------
    array, shape (..., terms)

    Examples
    --------
    >>> import numpy as np
    >>> from gramfit import kernels
    >>> A = np.array([[1.0, 0], [1, 1], [1, 2]])
    >>> kernels.solve_normal_equations(A, np.array([1.0, 3, 5])).round(9)
    array([1., 2.])
    """
    xp = namespace_of(A)
    gram, xty = xp.sum_in_blocks(lambda A, y: (A.mT @ A, matvec(A.mT, y, xp)), A, y)
    if not (isinstance(ridge, int | float) and ridge == 0):
        strength = ridge if isinstance(ridge, int | float) else ridge[..., None, None]
        gram = gram + strength * xp.eye(A.shape[-1], dtype=gram.dtype, device=device(A))
    if xp.solve_stack is None:
        return solve_moments(gram, xty, xp)[0]
    if has_shared_matrices(gram, xty):
        return xp.solve_stack(gram[..., 0, :, :], xty.mT).mT
    return xp.solve_stack(gram, xty[..., None])[..., 0]


def solve_moments(gram: Array, xty: Array, xp: Namespace) -> tuple[Array, Array, Array]:
    """Solve gram beta = xty, for A'A (..., p, p) and A'y (..., p).

    Returns beta, the sum of squares of y that it explains, and the inverse Cholesky factor.
    """
    inv_cholesky = invert_cholesky(gram, xp)
    return *solve_whitened(inv_cholesky, xty, xp), inv_cholesky


def solve_whitened(inv_cholesky: Array, xty: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return W'W xty and |W xty|^2. Given A' times the residuals, that corrects a beta."""
    whitened = matvec(inv_cholesky, xty, xp)
    return matvec(inv_cholesky.mT, whitened, xp), xp.vecdot(whitened, whitened)
