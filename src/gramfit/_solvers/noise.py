"""How well a factor's columns are known, and what that leaves of an answer."""

import math
from typing import NamedTuple

import numpy as np

from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._solvers.estimates import feature_noise
from gramfit._sums.columns import Range
from gramfit._sums.factor import Factor
from gramfit._sums.qr import qr_run
from gramfit._types import Array
from gramfit.kernels._algebra import (
    dot_over_terms,
    finite_or_zero,
    safe_norm,
    stack_rows,
    sum_squares,
)

TYPICAL = 1 / 8
"""The share of its bound that rounding usually reaches."""
# The bound on a light row has all the noise fall on it, though that stays mostly with heavy rows.
_REACHED = 1e-2
_LEAST_SPREAD = 1e-7
_EVEN = 16
_COARSE = 1e4


class Noise(NamedTuple):
    """Norms for each column, (p, B), in the factor's units."""

    norms: Array
    own: Array
    """The error from our arithmetic."""
    given: Array
    """The error from the input's rounding."""
    expected: Array
    """The least that a real term would add to the earlier ones, if features were unrelated."""
    detail: Array
    """(features, B): what each power of a feature multiplies that by."""
    inherent: Array
    """(B,): whether the input's rounding surely moves a fit as far as our own does."""


def rounding_floor(n_obs: Array, n_merges: int, basis: Basis, bk: Backend) -> Array:
    """Return the relative error that our own arithmetic leaves in a factor's columns: (B,)."""
    longest_sum = bk.xp.minimum(bk.floats(n_obs), bk.constant(qr_run(basis.size))) + basis.size
    return bk.eps * (8 + 2 * math.sqrt(n_merges) + longest_sum / 4)


def _on_other_factors(
    relative: Array, norms: Array, n_obs: Array, basis: Basis, bk: Backend
) -> Array:
    """Return the noise (1 + terms, B) of each factor, times the rest of its term.

    A mixed feature may cancel on just the rows where the rest is large. Its rounding does not.
    """
    xp = bk.xp
    if not basis.intercept:
        norms = stack_rows([xp.sqrt(bk.floats(n_obs))[None, :], norms], xp)
    in_a_row = relative * norms[1 : 1 + basis.n_features, :] / norms[0, :]
    noise = bk.full((norms.shape[0], max(norms.shape[-1], in_a_row.shape[-1])), 0.0)
    for feature, terms, _, lowered in basis.occurrences:
        own = in_a_row[feature, :] * bk.take(norms, lowered)
        noise = bk.put_along(noise, terms, bk.take(noise, terms) + own, 0)
    return finite_or_zero(noise, xp)


def noise_of(factor: Factor, rounding: Array, floor: Array, basis: Basis, bk: Backend) -> Noise:
    """Estimate the noise of a factor, given its input's precision and its `rounding_floor`."""
    xp, scaling, kept = bk.xp, factor.scaling, slice(int(not basis.intercept), None)
    assert factor.resolution is not None
    norms, units = safe_norm(factor.upper, xp), scaling.units(bk)
    # Each power of a uniform feature is a quarter of its range beyond the lower ones.
    detail = factor.resolution.detail[: basis.n_features, :] / units.x / 4

    def carried(precision: Array, floor: Array) -> Array:
        relative = feature_noise(scaling, norms**2, precision, basis, bk, floor)
        noise = norms * per_term(relative, basis, bk, "add")[kept, :]
        if scaling.shape.mixing is None:
            return noise
        return xp.maximum(
            noise, _on_other_factors(relative, norms, factor.n_obs, basis, bk)[kept, :]
        )

    own = floor * factor.lengths(xp)
    if scaling.shape.mixing is not None:
        # Mixing rounds relative to the features, which it mostly cancels.
        own = own + carried(xp.full_like(rounding, 2 * bk.eps), xp.inf)
    expected = factor.resolution.lightest / units.w * per_term(detail, basis, bk)[kept, :]
    if scaling.shape.stretch is not None and len(basis.uncrossed) and not basis.intercept:
        # Other features may bring the constant that a Newton basis lacks, and leave little of it.
        powers = np.isin(basis.factors[kept, :], basis.crossed).sum(axis=1)
        for k in range(basis.degree):
            holds = bk.from_numpy(powers > k)[:, None]
            expected = xp.where(holds, expected * scaling.shape.stretch[k, 0, :], expected)
    elif scaling.shape.stretch is not None:
        # A Newton basis has no small terms. Counting values has found those that are zero.
        is_newton = xp.any(scaling.shape.stretch != 1, axis=(0, 1))
        is_power = bk.from_numpy(np.isin(basis.factors[kept, 0], basis.crossed))[:, None]
        expected = xp.where(is_newton & is_power, norms / 4, expected)
    low, high = pick_features(factor.resolution.x, basis)
    # Column norms are a fair guide with no wild values, tight clusters or far heavier rows.
    even = xp.all(_EVEN * 4 * detail * units.x >= high - low, axis=0)
    even = even & (_EVEN * (factor.resolution.lightest / units.w) ** 2 >= 1)
    given = carried(rounding, finite_or_zero(detail, xp))
    is_coarse = xp.all((given >= _COARSE * own)[int(basis.intercept) :, :], axis=0)
    return Noise(norms, own, given, expected, detail, even | is_coarse)


def fitted_error(factor: Factor, whitener: Array, shift: Array, basis: Basis, bk: Backend) -> Array:
    """Return the relative error (B,) of fitted values that move by `shift` in the weighted norm.

    That norm hides light rows. One of them moves by at most shift / sqrt(w), and by at most shift
    times its leverage, which is largest at the edge of the data.
    """
    xp, scaling, units = bk.xp, factor.scaling, factor.scaling.units(bk)
    assert factor.resolution is not None
    (low, high), y = pick_features(factor.resolution.x, basis), factor.resolution.y
    reach = xp.maximum(high - scaling.center, scaling.center - low) / units.x
    edge = per_term(finite_or_zero(reach, xp), basis, bk)[int(not basis.intercept) :, :]
    leverage = xp.sqrt(dot_over_terms(sum_squares(whitener, xp), edge * edge, xp))
    gain = units.w / factor.resolution.lightest
    gain = xp.where(leverage < gain, leverage, gain)
    spread, weighted = (y.high - y.low) / units.y, shift / xp.sqrt(factor.total(basis, xp))
    if not basis.intercept:
        size = xp.maximum(y.high, -y.low) / units.y
        # Other features may supply the constant, and then a large mean must not hide the error.
        may_supply = xp.any(low == high, axis=0) | bool(len(basis.uncrossed) or basis.flags)
        least = xp.where(may_supply, _LEAST_SPREAD * size, size)
        spread = xp.minimum(size, xp.maximum(spread, least))
        weighted = xp.where(spread > 0, weighted * size / spread, weighted)
    pointwise = xp.where(spread > 0, shift * gain / spread, 0.0)
    return xp.where(shift == 0, 0.0, xp.maximum(weighted, pointwise * _REACHED))


def pick_features(extent: Range, basis: Basis) -> Range:
    """Return the ranges of the features that a basis uses."""
    return Range(extent.low[: basis.n_features, :], extent.high[: basis.n_features, :])
