"""The centres and scales in which a problem is worked, and the way back to the user's units.

Scales are powers of two, so they change no rounding and only guard against overflow. The fast
path therefore goes without them, and checks afterwards that it stayed in range.
"""

from typing import NamedTuple

from gramfit._basis.polynomials import per_term, shift_coefficients, with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._sums.powers_of_two import power_of_two, power_of_two_above
from gramfit._types import Array


class Scaling(NamedTuple):
    """Work is done on (x - center) / scale, (y - y_center) / y_scale and sqrt(w) / w_scale."""

    center: Array
    """(features, B)"""
    y_center: Array
    """(B,)"""
    scale: Array = None
    y_scale: Array = None
    w_scale: Array = None

    @property
    def absent_value(self) -> int:
        """What a scale of None stands for."""
        return 1

    @property
    def offset(self) -> Array:
        """What the scaled features lack of the user's origin: (features, B)."""
        return self.center if self.scale is None else self.center / self.scale

    def with_scales(self, bk: Backend) -> "Scaling":
        """Spell out scales of one."""
        if self.scale is not None:
            return self
        one = bk.full((1,), 1.0)
        return self._replace(scale=bk.xp.ones_like(self.center), y_scale=one, w_scale=one)


def no_scaling(basis: Basis, bk: Backend) -> Scaling:
    """Return the user's own units."""
    return Scaling(bk.full((basis.n_features, 1), 0.0), bk.full((1,), 0.0))


def scale_for(spread: Array, center: Array, bk: Backend) -> Array:
    """Return the scale for a column. A constant one is scaled by its size."""
    size = bk.xp.abs(center)
    return power_of_two_above(bk.xp.where(spread > 0, spread, size), bk)


def about_user_origin(coef: Array, scaling: Scaling, basis: Basis, bk: Backend) -> Array:
    """Undo the centring of the features: (coefficients, ..., B) -> (1 + terms, ..., B)."""
    coef = with_constant(coef, basis, bk)
    if not (basis.intercept and basis.n_features):
        return coef
    return shift_coefficients(coef, -scaling.offset, basis=basis, bk=bk)


def unscale(values: Array, scaling: Scaling, top: Array, basis: Basis, bk: Backend) -> Array:
    """Multiply values (1 + terms, B) by the power of two `top`, over each term's scale."""
    if scaling.scale is None:
        return values
    xp = bk.xp
    exponent = xp.round(xp.log2(top) - per_term(xp.log2(scaling.scale), basis, bk, "add"))
    # The factor may overflow where the product does not, so it is applied in halves.
    half = xp.floor(exponent / 2)
    return values * power_of_two(half, bk) * power_of_two(exponent - half, bk)
