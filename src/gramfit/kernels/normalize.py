"""Normalization: z = (x - mean) / deviation.

Sums are taken of d = x - c, for a centre c near the mean. Sums of x itself would cancel.

    mean = c + sum(d) / n        sum((x - mean)^2) = sum(d^2) - sum(d)^2 / n
"""

from gramfit._devices import Namespace, namespace_of
from gramfit._types import Array

_SAMPLE_STEP = 16


def standardize(X: Array, ddof: int = 1) -> Array:
    """Give each column a mean of 0 and a standard deviation of 1.

    Parameters
    ----------
    X : array of floats, shape (..., rows, features)
        A constant column becomes 0. NaN spoils its column.
    ddof : int, default 1
        The variance divides by `rows - ddof`.

    Returns
    -------
    array, shape (..., rows, features)

    Examples
    --------
    >>> import numpy as np
    >>> from gramfit import kernels
    >>> kernels.standardize(np.array([[1.0], [2.0], [3.0]])).T
    array([[-1.,  0.,  1.]])
    """
    xp, columns, count = namespace_of(X), X.mT, X.shape[-2]
    # The mean of every k-th row is within sqrt(k) deviations of the true mean, so few digits
    # cancel. Measuring it from the first row keeps a constant column exact.
    first, sample = columns[..., 0], columns[..., :: min(_SAMPLE_STEP, 1 + count // _SAMPLE_STEP)]
    center = first + xp.sum(sample - first[..., None], axis=-1) / sample.shape[-1]
    deviations = X - center[..., None, :]
    shift, squares = about_the_mean(0.0, *sum_deviations(deviations.mT, xp), count)
    scores = deviations - shift[..., None, :]
    scores /= deviation(squares, count - ddof, xp)[..., None, :]
    return scores


def sum_deviations(deviations: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return sum(d) and sum(d^2) over the last axis. Those of several tiles add up."""
    return xp.sum(deviations, axis=-1), xp.vecdot(deviations, deviations)


def about_the_mean(
    center: Array, total: Array, squares: Array, count: Array
) -> tuple[Array, Array]:
    """Turn the sums about a centre into the mean, and the sum of squares about it."""
    shift = total / count
    return center + shift, squares - total * shift


def deviation(squares: Array, freedom: Array, xp: Namespace) -> Array:
    """Return the standard deviation, or 1 for a constant column so that it can be divided by."""
    return xp.sqrt(xp.where(squares == 0, 1.0, squares / freedom))
