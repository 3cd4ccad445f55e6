"""Estimates of the error in each column of a triangular factor, and of its effect on a fit.

A term is collinear if its pivot is no larger than the error in its column. The pivot is the norm of
what the earlier terms leave unexplained. This file estimates that error, and the pivot that a real
term would have. Norms are Euclidean norms over the weighted rows, in scaled units.

The formulas are first-order estimates, not bounds. The ranges of the data come from a sample of the
rows, which `Resolution` describes. Each constant that is called empirical was chosen on the
ill-conditioned problems of `tests/test_harsh.py`.
"""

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
"""The share of its worst case that rounding usually reaches. This is empirical."""
# The pointwise bound puts all the error on one light row. Empirically, this share of it is reached.
_POINTWISE_SHARE = 1e-2
# With no intercept, other features may supply the constant. The spread of y then counts as at least
# this share of its size, so that a constant y can pass.
_LEAST_SPREAD = 1e-7
# Data is even if its range is at most this many times its bulk width, and no scaled weight is below
# the reciprocal of this. The largest scaled weight lies between 1/4 and 1.
_EVEN_RATIO = 16
# Input that is this many times less precise than our arithmetic decides the error of any fit.
_COARSE_RATIO = 1e4


class Noise(NamedTuple):
    """Estimates for each column of a factor, of shape (p, B) unless another is given."""

    norms: Array
    roundoff: Array
    """The norm of the error from our arithmetic."""
    input_error: Array
    """The norm of the error from the rounding of the input."""
    min_pivot: Array
    """The smallest pivot that a real term would have, if the features were independent."""
    quarter_width: Array
    """(features, B): a quarter of a feature's bulk width. Each power multiplies a pivot by it."""
    inherent: Array
    """(B,): whether the data is even, or the input error is far above the roundoff.

    In both cases, rounding the input differently would move the fit about as far as roundoff does.
    """


def rounding_floor(n_obs: Array, n_merges: int, basis: Basis, bk: Backend) -> Array:
    """Return the relative roundoff (B,) of a factor's columns: eps (8 + 2 sqrt(merges) + m / 4).

    QR sums runs of at most `qr_run` rows. Each addition errs by at most eps / 2 of a partial sum,
    which is on average half of the total. So m additions err by m eps / 4 if all have one sign, as
    they do on repeated values. Each of the p reflections is counted as one more addition. Merges
    round independently, so their errors add in squares. The 8 is an empirical allowance for making
    the terms, and for combining the runs.
    """
    longest_sum = bk.xp.minimum(bk.floats(n_obs), bk.constant(qr_run(basis.size))) + basis.size
    return bk.eps * (8 + 2 * math.sqrt(n_merges) + longest_sum / 4)


def _absolute_error_in_terms(
    relative: Array, norms: Array, n_obs: Array, basis: Basis, bk: Backend
) -> Array:
    """Return the sum over a term's crossed features j of e_j |term / x_j|: (1 + terms, B).

    e_j is the root mean square error of feature j. A whitened feature may be small on just the rows
    where the rest of its term is large. Its error is not small there, so a relative error fails.
    The derivative would also multiply each part by the feature's power. That is left out, so this
    can be low by the degree. `_propagated` uses it only where it exceeds an estimate with powers.
    """
    xp = bk.xp
    if not basis.intercept:
        norms = stack_rows([xp.sqrt(bk.floats(n_obs))[None, :], norms], xp)
    in_a_row = relative * norms[1 : 1 + basis.n_features, :] / norms[0, :]
    noise = bk.full((norms.shape[0], max(norms.shape[-1], in_a_row.shape[-1])), 0.0)
    for feature, terms, _, lowered in basis.occurrences:
        of_feature = in_a_row[feature, :] * bk.take(norms, lowered)
        noise = bk.put_along(noise, terms, bk.take(noise, terms) + of_feature, 0)
    return finite_or_zero(noise, xp)


def _propagated(
    factor: Factor, norms: Array, precision: Array, least_spread: Array, basis: Basis, bk: Backend
) -> Array:
    """Return the error (p, B) in each term, if the raw features have a relative `precision`.

    `feature_noise` gives the relative error d_j of each centred feature. Relative errors add in a
    product, so a term with the powers a_j has the error |term| sum(a_j d_j). For whitened
    features, the larger of that and `_absolute_error_in_terms` is returned.

    d_j grows with the feature's centre over its spread, which counts as at least `least_spread`.
    Infinity there makes the precision relative to the centred feature.
    """
    kept = (slice(int(not basis.intercept), None), ...)
    relative = feature_noise(factor.scaling, norms**2, precision, basis, bk, least_spread)
    error = norms * per_term(relative, basis, bk, "add")[kept]
    if factor.scaling.shape.mixing is None:
        return error
    absolute = _absolute_error_in_terms(relative, norms, factor.n_obs, basis, bk)
    return bk.xp.maximum(error, absolute[kept])


def _min_pivot(
    factor: Factor, norms: Array, quarter_width: Array, basis: Basis, bk: Backend
) -> Array:
    """Return sqrt(least weight) times the product of (w_j / 4) ** a_j, for the powers a_j: (p, B).

    On an interval of width w, every monic polynomial of degree a reaches 2 (w / 4) ** a somewhere.
    That is the peak of the Chebyshev polynomial. So if the rows fill the interval, lower powers
    leave about that much of x ** a unexplained in some row, which may be the lightest. This is a
    heuristic, and it is too high for a few rows that lie in tight clusters.
    """
    assert factor.resolution is not None
    xp, stretch, kept = bk.xp, factor.scaling.shape.stretch, slice(int(not basis.intercept), None)
    lightest = factor.resolution.lightest / factor.scaling.units(bk).w
    # A feature that the sample saw as constant may still vary. Its scale is then about its width.
    # That matters only beside rows so light that roundoff could hide a pivot of this size.
    is_unseen = xp.isinf(quarter_width) & (lightest < bk.eps**0.5)
    quarter_width = xp.where(is_unseen, 1 / 4, quarter_width)
    pivots = lightest * per_term(quarter_width, basis, bk)[kept, :]
    if stretch is None:
        return pivots
    if len(basis.uncrossed) and not basis.intercept:
        # Other features may supply the constant that this Newton basis lacks, and so explain most
        # of a term. The estimate for monomials holds then, in the units of the stretched terms.
        powers = np.isin(basis.factors[kept, :], basis.crossed).sum(axis=1)
        for k in range(basis.degree):
            has_power = bk.from_numpy(powers > k)[:, None]
            pivots = xp.where(has_power, pivots * stretch[k, 0, :], pivots)
        return pivots
    # A Newton basis is nearly orthogonal, so each pivot is a large share of its column's norm.
    # The share of a quarter is empirical.
    is_newton = xp.any(stretch != 1, axis=(0, 1))
    is_power = bk.from_numpy(np.isin(basis.factors[kept, 0], basis.crossed))[:, None]
    return xp.where(is_newton & is_power, norms / 4, pivots)


def _is_even(factor: Factor, basis: Basis, bk: Backend) -> Array:
    """Tell which problems (B,) fill most of their range, and have no far heavier rows.

    Only in those is every row's rounding about as large as the norm of its column suggests.
    """
    assert factor.resolution is not None
    low, high = pick_features(factor.resolution.x, basis)
    bulk = factor.resolution.detail[: basis.n_features, :]
    least_weight = (factor.resolution.lightest / factor.scaling.units(bk).w) ** 2
    return bk.xp.all(_EVEN_RATIO * bulk >= high - low, axis=0) & (_EVEN_RATIO * least_weight >= 1)


def noise_of(factor: Factor, rounding: Array, floor: Array, basis: Basis, bk: Backend) -> Noise:
    """Estimate the errors of a factor's columns.

    `rounding` (features, B) is the input's relative precision. `floor` is the `rounding_floor`.
    """
    assert factor.resolution is not None
    xp, norms = bk.xp, safe_norm(factor.upper, bk.xp)
    quarter_width = factor.resolution.detail[: basis.n_features, :] / factor.scaling.units(bk).x / 4
    roundoff = floor * factor.lengths(xp)
    if factor.scaling.shape.mixing is not None:
        # Whitening rounds relative to the centred features, which it then mostly cancels.
        two_roundings = xp.full_like(rounding, 2 * bk.eps)
        roundoff = roundoff + _propagated(factor, norms, two_roundings, xp.inf, basis, bk)
    input_error = _propagated(factor, norms, rounding, finite_or_zero(quarter_width, xp), basis, bk)
    is_coarse = (input_error >= _COARSE_RATIO * roundoff)[int(basis.intercept) :, :]
    inherent = _is_even(factor, basis, bk) | xp.all(is_coarse, axis=0)
    min_pivot = _min_pivot(factor, norms, quarter_width, basis, bk)
    return Noise(norms, roundoff, input_error, min_pivot, quarter_width, inherent)


def fitted_error(
    factor: Factor, inv_cholesky: Array, shift: Array, basis: Basis, bk: Backend
) -> Array:
    """Return the relative error (B,) of fitted values that move by `shift` in the weighted norm.

    It is the larger of two measures. The first is shift / |y - mean|, which hides light rows.
    The second is the move of one row over the range of y, times `_POINTWISE_SHARE`. A row of weight
    w moves by at most shift / sqrt(w). By the Cauchy-Schwarz inequality, it also moves by at most
    shift |W a|, where a holds its terms. That norm is usually largest at the edge of the data. It
    is estimated from the monomials there, without the cross terms of the sum of squares.

    With no intercept, both measures are relative to the size of y. They are still relative to its
    spread if other features may supply the constant.
    """
    xp, scaling, units = bk.xp, factor.scaling, factor.scaling.units(bk)
    assert factor.resolution is not None
    (low, high), y = pick_features(factor.resolution.x, basis), factor.resolution.y
    reach = xp.maximum(high - scaling.center, scaling.center - low) / units.x
    edge = per_term(finite_or_zero(reach, xp), basis, bk)[int(not basis.intercept) :, :]
    leverage = xp.sqrt(dot_over_terms(sum_squares(inv_cholesky, xp), edge * edge, xp))
    gain = units.w / factor.resolution.lightest
    gain = xp.where(leverage < gain, leverage, gain)
    spread, weighted = (y.high - y.low) / units.y, shift / xp.sqrt(factor.total(basis, xp))
    if not basis.intercept:
        size = xp.maximum(y.high, -y.low) / units.y
        # Other features may supply the constant, and then a large mean must not hide the error.
        may_supply = xp.any(low == high, axis=0) | bool(len(basis.uncrossed) or basis.booleans)
        least = xp.where(may_supply, _LEAST_SPREAD * size, size)
        spread = xp.minimum(size, xp.maximum(spread, least))
        weighted = xp.where(spread > 0, weighted * size / spread, weighted)
    pointwise = xp.where(spread > 0, shift * gain / spread, 0.0)
    return xp.where(shift == 0, 0.0, xp.maximum(weighted, pointwise * _POINTWISE_SHARE))


def pick_features(extent: Range, basis: Basis) -> Range:
    """Return the ranges of the features that a basis uses."""
    return Range(extent.low[: basis.n_features, :], extent.high[: basis.n_features, :])
