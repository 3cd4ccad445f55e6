"""Powers of two, by which numbers scale with no rounding."""

import numpy as np

from gramfit._devices import Backend
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero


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
    return power_of_two(xp.ceil(xp.log2(nonzero(values, xp))), bk)


def split_high(values: Array, axis: int | tuple[int, ...], length: int, bk: Backend) -> Array:
    """Keep so few leading bits that `length` products of such numbers sum with no rounding."""
    bits = (bk.limits.nmant - int(np.ceil(np.log2(length + 1)))) // 2
    largest = bk.xp.max(bk.xp.abs(values), axis=axis, keepdims=True)
    grid = power_of_two_above(largest * 2.0**-bits, bk)
    return bk.xp.round(values / grid) * grid
