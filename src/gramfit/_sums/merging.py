"""Merging the factors of two sets of rows, each in units of its own."""

from typing import NamedTuple

from gramfit._basis.fitted import is_far
from gramfit._basis.origin import shift_terms
from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._sums.factor import Factor, stacked
from gramfit._sums.scaling import Scaling, scale_for
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero, safe_norm, sum_squares, transposed


@compiled
def rescaled(factor: Factor, new: Scaling, *, basis: Basis, bk: Backend) -> Factor:
    """Express a factor that has an intercept in other units. It stays triangular."""
    xp = bk.xp
    old, to = factor.scaling.units(bk), new.units(bk)
    features = slice(1, 1 + basis.n_features)
    # The old units of a zero column mean nothing, and their ratio to the new could overflow.
    has_rows = factor.n_obs > 0
    varies = xp.any(factor.upper[:, features, :] != 0, axis=0)
    y_varies = xp.any(factor.qty != 0, axis=0) | (factor.rss != 0)
    weight = xp.where(has_rows, old.w / to.w, 0.0)
    stretch = xp.where(varies, old.x / to.x, 0.0)
    y_stretch = xp.where(y_varies, old.y / to.y, 0.0) * weight
    shift = xp.where(has_rows, factor.scaling.center / to.x - new.offset, 0.0)
    y_shift = xp.where(has_rows, factor.scaling.y_center / to.y - new.y_center / to.y, 0.0)

    units = per_term(stretch, basis, bk) * weight
    columns = shift_terms(
        transposed(factor.upper, xp) * units[:, None, :], shift, basis=basis, bk=bk
    )
    sizes = shift_terms(safe_norm(factor.upper, xp) * units, xp.abs(shift), basis=basis, bk=bk)
    if factor.sizes is not None:
        sizes = xp.maximum(sizes, factor.sizes * units)
    qty = factor.qty * y_stretch + columns[0, ...] * y_shift
    rss = factor.rss * y_stretch**2
    upper = transposed(columns, xp)
    return factor._replace(scaling=new, upper=upper, qty=qty, rss=rss, sizes=sizes, dependent=None)


class _Spread(NamedTuple):
    center: Array
    mean: Array
    deviation: Array


def _spreads(factor: Factor, basis: Basis, bk: Backend) -> tuple[Array, _Spread, _Spread]:
    """Return the root of the total weight, and where x and y lie in the user's units."""
    xp = bk.xp
    scaling, units = factor.scaling, factor.scaling.units(bk)
    root = nonzero(factor.upper[0, 0, :], xp)
    x = factor.upper[:, 1 : 1 + basis.n_features, :] / root
    x_mean = scaling.center + x[0, ...] * units.x
    y_mean = scaling.y_center + factor.qty[0, :] / root * units.y
    y_deviation = xp.sqrt(factor.total(basis, bk.xp)) / xp.abs(root) * units.y
    return (
        xp.abs(factor.upper[0, 0, :]) * units.w,
        _Spread(scaling.center, x_mean, xp.sqrt(sum_squares(x[1:, ...], xp)) * units.x),
        _Spread(scaling.y_center, y_mean, y_deviation),
    )


def factor_means(factor: Factor, basis: Basis, bk: Backend) -> Array:
    """Return the features' weighted means (features, B), or NaN where there are no rows."""
    return bk.xp.where(factor.n_obs > 0, _spreads(factor, basis, bk)[1].mean, float("nan"))


def factor_deviations(factor: Factor, basis: Basis, bk: Backend) -> Array:
    """Return the features' weighted standard deviations (features, B), with a `ddof` of 0."""
    return _spreads(factor, basis, bk)[1].deviation


def _covering(
    a: _Spread, b: _Spread, share_a: Array, share_b: Array, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Return a centre and a scale for two sets of values, given the roots of their shares."""
    xp = bk.xp
    mean_a = xp.where(share_a > 0, a.mean, b.mean)
    gap = xp.where(share_b > 0, b.mean, mean_a) - mean_a
    mean = mean_a + share_b**2 * gap
    within = xp.hypot(share_a * a.deviation, share_b * b.deviation)
    deviation = xp.hypot(within, share_a * share_b * gap)
    # Each change of centre rounds the factor, so a long stream keeps one while it serves.
    center = xp.where(xp.abs(mean - a.center) <= deviation / 8, a.center, mean)
    if not basis.centred:
        center = xp.where(is_far(mean, deviation, xp), center, 0.0)
    return center, scale_for(deviation, center, bk)


@compiled
def merge(a: Factor, b: Factor, *, basis: Basis, bk: Backend) -> Factor:
    """Return the factor of the rows of two factors that have an intercept."""
    (root_a, x_a, y_a), (root_b, x_b, y_b) = _spreads(a, basis, bk), _spreads(b, basis, bk)
    root = nonzero(bk.xp.hypot(root_a, root_b), bk.xp)
    shares = (root_a / root, root_b / root)
    center, scale = _covering(x_a, x_b, *shares, basis, bk)
    y_center, y_scale = _covering(y_a, y_b, *shares, basis, bk)
    scaling = Scaling(center, y_center, scale, y_scale, scale_for(root, root, bk))
    a, b = (rescaled(part, scaling, basis=basis, bk=bk) for part in (a, b))
    assert a.resolution is not None
    assert b.resolution is not None
    resolution = a.resolution.united(b.resolution, bk.xp)
    logs = None if a.log_weights is None else a.log_weights + b.log_weights
    sizes = bk.xp.hypot(a.sizes, b.sizes)
    counts = None if a.counts is None else a.counts + b.counts
    return stacked(a, b, bk=bk)._replace(
        sizes=sizes, resolution=resolution, log_weights=logs, counts=counts
    )
