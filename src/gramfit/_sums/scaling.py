"""The units and the basis in which a problem is worked, and the way back to the user's.

Scales are powers of two, so they change no rounding and only guard against overflow. The fast
path therefore goes without them, and checks afterwards that it stayed in range.
"""

from typing import NamedTuple

import numpy as np

from gramfit._basis.fitted import BasisTransform, by_horner, in_monomials
from gramfit._basis.origin import shift_coefficients
from gramfit._basis.polynomials import per_term, with_constant
from gramfit._basis.terms import Basis, as_slice
from gramfit._devices import Backend, Namespace
from gramfit._passes.records import copied
from gramfit._sums.powers_of_two import power_of_two, power_of_two_above
from gramfit._types import Array
from gramfit.kernels._algebra import apply, product, stack_rows


class Scaling(NamedTuple):
    """Work is done on (x - center) / scale, (y - y_center) / y_scale and sqrt(w) / w_scale."""

    center: Array
    """(features, B)"""
    y_center: Array
    """(B,)"""
    scale: Array | None = None
    y_scale: Array | None = None
    w_scale: Array | None = None
    shape: BasisTransform = BasisTransform()
    """How the scaled features become terms."""

    @property
    def ones_if_absent(self) -> tuple[str, ...]:
        """The fields for which None stands for 1."""
        return ("scale", "y_scale", "w_scale")

    @property
    def offset(self) -> Array:
        """What the scaled features lack of the user's origin: (features, B)."""
        return self.center if self.scale is None else self.center / self.scale

    def without_cancellation(self, xp: Namespace) -> Scaling:
        """Put every centre and node on the far side of the origin, where all contributions add."""
        mixing, nodes = self.shape.mixing, self.shape.nodes
        shape = self.shape._replace(
            mixing=None if mixing is None else xp.abs(mixing),
            nodes=None if nodes is None else -xp.abs(nodes),
        )
        return self._replace(center=-xp.abs(self.center), shape=shape)

    def units(self, bk: Backend) -> Units:
        """Return the scales, with those that are absent spelled out."""
        one = bk.full((1,), 1.0)
        return Units(
            bk.xp.ones_like(self.center) if self.scale is None else self.scale,
            one if self.y_scale is None else self.y_scale,
            one if self.w_scale is None else self.w_scale,
        )


class Units(NamedTuple):
    """The scales of the features (features, B), of y (B,) and of the weights' roots (B,)."""

    x: Array
    y: Array
    w: Array


def no_scaling(basis: Basis, bk: Backend) -> Scaling:
    """Return the user's own units."""
    return Scaling(bk.full((basis.n_features, 1), 0.0), bk.full((1,), 0.0))


def scale_for(spread: Array, center: Array, bk: Backend) -> Array:
    """Return the scale for a column. A constant one is scaled by its size."""
    size = bk.xp.abs(center)
    return power_of_two_above(bk.xp.where(spread > 0, spread, size), bk)


def _in_monomial_terms(coef: Array, shape: BasisTransform, basis: Basis, bk: Backend) -> Array:
    """Convert polynomials (1 + terms, [k,] B) in a fitted basis."""
    # Features that enter once stay as they are, and there may be thousands of them.
    once = 1 + basis.uncrossed
    others = np.delete(np.arange(1 + basis.n_terms), once)
    conversion = in_monomials(shape, basis.of_crossed, bk)
    multiply = apply if coef.ndim == 2 else product
    converted = multiply(conversion, bk.take(coef, as_slice(others)), bk.xp)
    if not len(once):
        return converted
    joined = stack_rows([converted, bk.take(coef, once)], bk.xp)
    return bk.take(joined, np.argsort(np.r_[others, once]))


def about_user_origin(coef: Array, scaling: Scaling, basis: Basis, bk: Backend) -> Array:
    """Express polynomials by monomials of x / scale: (p, [k,] B) -> (1 + terms, [k,] B)."""
    coef = with_constant(coef, basis, bk)
    if len(basis.crossed) == 1 and not scaling.shape.is_plain:
        coef = by_horner(coef, scaling.shape, basis, bk)
        # A Newton basis has no centre, and on the host it costs nothing to look.
        if bk.on_host and bk.mutable and not bk.xp.any(scaling.center != 0):
            return coef
    elif not scaling.shape.is_plain:
        coef = _in_monomial_terms(coef, scaling.shape, basis, bk)
    if not (basis.intercept and basis.n_features):
        return coef
    return shift_coefficients(coef, -scaling.offset, basis=basis, bk=bk)


def unscale(values: Array, scaling: Scaling, basis: Basis, bk: Backend) -> Array:
    """Put coefficients (1 + terms, B) of the monomials of x / scale in the user's units."""
    if scaling.scale is None:
        return values
    xp, units = bk.xp, scaling.units(bk)
    exponent = xp.round(xp.log2(units.y) - per_term(xp.log2(units.x), basis, bk, "add"))
    # The factor may overflow where the product does not, so it is applied in halves.
    half = xp.floor(exponent / 2)
    return values * power_of_two(half, bk) * power_of_two(exponent - half, bk)


def penalty_weights(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    """Return the root of the ridge on each term about the user's origin: (1 + terms, B)."""
    xp = bk.xp
    weights = xp.sqrt(ridge)[None, :]
    if scaling.scale is not None:
        units = scaling.units(bk)
        weights = weights / units.w * per_term(1 / units.x, basis, bk)
    is_term = bk.from_numpy(np.arange(1 + basis.n_terms) > 0)
    return xp.where(is_term[:, None] & (ridge > 0), weights, 0.0)


def across_levels(values: Array, basis: Basis, bk: Backend, power: float = 0.5) -> Array:
    """Multiply values for each term (1 + terms or terms, ...) by a power of the levels' penalty.

    With K levels, the effects b are the baseline's b0 and b0 + d for the K - 1 coefficients d. The
    intercept makes up for any b0, so the least |b|^2 is d'(I - 11'/K)d. That matrix has the
    eigenvalue 1/K along the vector of ones, and 1 along all others.
    """
    first = values.shape[0] - basis.n_terms
    values = copied(values, bk) if basis.level_runs else values
    for run in basis.level_runs:
        own = (slice(first + run.start, first + run.stop), ...)
        mean = bk.xp.sum(values[own], axis=0) / len(run)
        values = bk.put(values, own, values[own] + ((len(run) + 1) ** -power - 1) * mean)
    return values


def weighted_terms(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    """Return the triangle (p, p, B) that gives the user's coefficients, times the ridge's root."""
    shift = about_user_origin(bk.eye(basis.size)[..., None], scaling, basis, bk)
    root = penalty_weights(scaling, ridge, basis, bk)[:, None, :] * shift
    return root[int(not basis.intercept) :, ...]


def penalty_root(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    """Return P (p, p, B) such that |P coef|^2 is the ridge penalty in scaled units."""
    return across_levels(weighted_terms(scaling, ridge, basis, bk), basis, bk)
