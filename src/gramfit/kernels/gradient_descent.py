"""Gradient descent on the cost |A beta - y|^2 / (2 rows).

Its gradient is A'(A beta - y) / rows. That is also (A'A beta - A'y) / rows, so after one pass to
make the Gram matrix, a step no longer reads the rows.
"""

import itertools
from collections.abc import Callable, Iterator

from gramfit._devices import Namespace, namespace_of
from gramfit._types import Array
from gramfit.kernels._algebra import matvec


def descend(A: Array, y: Array, beta: Array, rate: Array, steps: int) -> tuple[Array, Array]:
    """Repeat ``beta -= rate / rows * A.T @ (A @ beta - y)``.

    Parameters
    ----------
    A : array of floats, shape (..., rows, terms)
    y : array of floats, shape (..., rows)
    beta : array of floats, shape (..., terms)
        Where to start.
    rate : float or array, shape (...)
    steps : int
        At least 1. Under `jax.jit` it must be static.

    Returns
    -------
    beta : array, shape (..., terms)
    costs : array, shape (..., steps)
        The cost after each step, good to about eps times the cost at the start.

    Examples
    --------
    >>> import numpy as np
    >>> from gramfit import kernels
    >>> A = np.array([[1.0, -1], [1, 0], [1, 1]])
    >>> beta, costs = kernels.descend(A, np.array([1.0, 3, 5]), np.zeros(2), 0.5, 100)
    >>> beta.round(9), costs.shape
    (array([3., 2.]), (100,))
    """
    xp, n_rows = namespace_of(A), A.shape[-2]
    rate = rate[..., None] if getattr(rate, "ndim", 0) else rate

    def sums(A: Array, y: Array, beta: Array) -> tuple[Array, Array, Array]:
        # Descent runs on the move from the start, whose target is the residual there.
        residual = y - matvec(A, beta, xp)
        return A.mT @ A, matvec(A.mT, residual, xp), xp.vecdot(residual, residual) / 2

    gram, xty, at_start = (total / n_rows for total in xp.sum_in_blocks(sums, A, y, beta))
    path = iterate(gram_gradient(gram, xty, xp), lambda g: rate * g, xp.zeros_like(xty))
    changes = []
    for move, gradient in itertools.islice(path, steps):
        # A quadratic changes by the move times the mean of the gradients at its two ends.
        changes.append(xp.vecdot(move, gradient - xty))
    return beta + move, xp.moveaxis(xp.stack(changes) / 2 + at_start, 0, -1)


def iterate[Gradient](
    gradient_at: Callable[[Array], Gradient], step_for: Callable[[Gradient], Array], beta: Array
) -> Iterator[tuple[Array, Gradient]]:
    """Descend from `beta` without end, yielding each new beta and the gradient there.

    Every descent in gramfit is this loop. They differ in where the gradient comes from, and in
    the step that it leads to: a fixed rate, a conjugate direction or an epoch of mini-batches.
    """
    gradient = gradient_at(beta)
    while True:
        beta = beta - step_for(gradient)
        gradient = gradient_at(beta)
        yield beta, gradient


def gram_gradient(gram: Array, xty: Array, xp: Namespace) -> Callable[[Array], Array]:
    """Return the function beta -> gram beta - xty, for (..., p, p) and (..., p)."""
    return lambda beta: matvec(gram, beta, xp) - xty
