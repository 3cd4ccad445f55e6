"""Whitening the features. A complete polynomial spans the same space after any affine map."""

import numpy as np

from gramfit._basis.fitted import BasisTransform
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._types import Array
from gramfit.kernels._algebra import diagonal, transposed
from gramfit.kernels._cholesky import inv_cholesky_of

# A feature with less than this share of its variance left is too uncertain to take out of others.
_LEAST_SHARE = 1e-10
_ABOVE_ROUNDING = 1e3


@compiled
def mixing_for(
    covariance: Array, mixable: Array, noise: Array, *, bk: Backend
) -> tuple[Array, Array]:
    """Take out of each feature what the earlier ones explain.

    covariance (c, c, B); mixable (c, B) says which take part, and noise (c, B) is their rounding.
    Returns the mixing (c, c, B), and the share of each feature's variance that is left (c, B).
    """
    xp, identity = bk.xp, bk.eye(covariance.shape[0])[..., None]
    variance = diagonal(covariance, xp)
    least = _LEAST_SHARE * variance + (_ABOVE_ROUNDING * noise) ** 2
    rest = xp.where(mixable[:, None, :] & mixable, covariance, 0.0)
    whitening = identity + xp.zeros_like(rest)
    for k in range(covariance.shape[0] - 1):
        later = bk.from_numpy(np.arange(covariance.shape[0]) > k)[:, None]
        usable = later & (rest[k, k, :] > least[k, :])
        slopes = xp.where(usable, rest[:, k, :] / rest[k, k, :], 0.0)[:, None, :]
        whitening, rest = whitening - slopes * whitening[k, ...], rest - slopes * rest[k, ...]
    shares = xp.where(mixable & (variance > 0), diagonal(rest, xp) / variance, 1.0)
    return whitening - identity, shares


def unmixing(shape: BasisTransform, basis: Basis, bk: Backend) -> Array:
    """Return the matrices (c, c, B) that take mixed features back to the features."""
    return inv_cholesky_of(transposed(shape.whitening(len(basis.crossed), bk), bk.xp), bk.xp)
