"""The mergeable summary of some rows: a triangular factor of [terms, y].

A summed Gram matrix has lost half the digits for good, and a stream cannot be read again to
win them back. A triangular factor keeps them, and two of them merge by QR.
"""

from typing import NamedTuple

from gramfit._backends import Backend, kernel
from gramfit._engine.centering import measure_scaling
from gramfit._engine.design import weighted_system
from gramfit._engine.records import pick
from gramfit._engine.rows import Rows, Tile, count_rows
from gramfit._engine.scaling import Scaling, scale_for
from gramfit._engine.solution import Solution
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import (
    apply,
    finite_or_zero,
    nonzero,
    power_of_two_above,
    retriangularize,
    safe_norm,
    stack_rows,
    sum_squares,
    transposed,
    triangularize,
    whitener_of,
)
from gramfit._kernels.polynomials import per_term, shift_terms, with_constant
from gramfit._types import Array

# QR sweeps a tile many times, so its tiles are smaller than those of a product.
_QR_SHRINK = 4


class Summary(NamedTuple):
    """For any scaled `coef`, the rows' sum of squares is |projected - factor coef|^2 + rss."""

    scaling: Scaling
    factor: Array
    """(r, p, B). The constant's column, if there is one, is zero below the first row."""
    projected: Array
    """(r, B)"""
    rss: Array
    n_obs: Array
    sizes: Array = None
    """(p, B): how large each column was before a change of origin cancelled some of it."""

    def lengths(self, bk: Backend) -> Array:
        """Return the length (p, B) that each column's rounding is relative to."""
        norms = safe_norm(self.factor, bk)
        return norms if self.sizes is None else bk.xp.maximum(norms, self.sizes)

    def error_of(self, coef: Array, bk: Backend) -> Array:
        """Return the residual sum of squares (B,) for scaled coefficients (p, B)."""
        return self.rss + sum_squares(self.projected - apply(self.factor, coef, bk), bk)

    def total(self, basis: Basis, bk: Backend) -> Array:
        """Return the sum of squares of y (B,), about its mean if there is an intercept."""
        return self.rss + sum_squares(self.projected[int(basis.intercept) :, :], bk)


@kernel
def _tile_summary(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> tuple[Array, ...]:
    terms, y = weighted_system(tile, scaling, basis, bk)
    reduced = triangularize(terms[int(not basis.intercept) :, ...], y, bk=bk)
    return (*reduced, count_rows(tile, bk))


@kernel
def _stacked(a: tuple[Array, ...], b: tuple[Array, ...], *, bk: Backend) -> tuple[Array, ...]:
    """Merge the fields of two summaries that have the same scaling."""
    factor, projected, rss = retriangularize(
        stack_rows([a[0], b[0]], bk), stack_rows([a[1], b[1]], bk), bk
    )
    return factor, projected, rss + a[2] + b[2], a[3] + b[3]


def factor_rows(rows: Rows, basis: Basis) -> Summary:
    """Summarize a slab by QR, which loses nothing however ill-conditioned it is."""
    bk = rows.bk
    scaling = measure_scaling(rows, basis)
    width = (basis.size + 1) * (_QR_SHRINK if bk.on_host else 2)
    fields = reduce_tiles(
        rows,
        tile_grid(rows, width, shared=rows.shares_design, min_rows=8 * min(basis.size, 1024)),
        lambda tile, ids: _tile_summary(tile, pick(scaling, ids, bk), basis=basis, bk=bk),
        lambda a, b: _stacked(a, b, bk=bk),
    )
    return Summary(scaling, *fields)


@kernel
def summary_of(solution: Solution, *, bk: Backend) -> Summary:
    """Return the summary that an accurate full-rank fit with no ridge stands for."""
    factor = finite_or_zero(transposed(whitener_of(transposed(solution.whitener, bk), bk), bk), bk)
    coef, rss = finite_or_zero(solution.coef, bk), finite_or_zero(solution.rss, bk)
    return Summary(solution.scaling, factor, apply(factor, coef, bk), rss, solution.n_obs)


@kernel
def rescaled(summary: Summary, new: Scaling, *, basis: Basis, bk: Backend) -> Summary:
    """Express a summary that has an intercept in other units. It stays triangular."""
    xp = bk.xp
    old, to = summary.scaling.with_scales(bk), new.with_scales(bk)
    features = slice(1, 1 + basis.n_features)
    # The old units of a zero column mean nothing, and their ratio to the new could overflow.
    has_rows = summary.n_obs > 0
    varies = xp.any(summary.factor[:, features, :] != 0, axis=0)
    y_varies = xp.any(summary.projected != 0, axis=0) | (summary.rss != 0)
    weight = xp.where(has_rows, old.w_scale / to.w_scale, 0.0)
    stretch = xp.where(varies, old.scale / to.scale, 0.0)
    y_stretch = xp.where(y_varies, old.y_scale / to.y_scale, 0.0) * weight
    shift = xp.where(has_rows, old.center / to.scale - to.offset, 0.0)
    y_shift = xp.where(has_rows, old.y_center / to.y_scale - to.y_center / to.y_scale, 0.0)

    units = per_term(stretch, basis, bk) * weight
    columns = shift_terms(
        transposed(summary.factor, bk) * units[:, None, :], shift, basis=basis, bk=bk
    )
    sizes = shift_terms(safe_norm(summary.factor, bk) * units, xp.abs(shift), basis=basis, bk=bk)
    if summary.sizes is not None:
        sizes = xp.maximum(sizes, summary.sizes * units)
    projected = summary.projected * y_stretch + columns[0, ...] * y_shift
    rss = summary.rss * y_stretch**2
    return Summary(new, transposed(columns, bk), projected, rss, summary.n_obs, sizes)


class _Spread(NamedTuple):
    center: Array
    mean: Array
    deviation: Array


def _spreads(summary: Summary, basis: Basis, bk: Backend) -> tuple[Array, _Spread, _Spread]:
    """Return the root of the total weight, and where x and y lie in the user's units."""
    xp = bk.xp
    scaling = summary.scaling.with_scales(bk)
    root = nonzero(summary.factor[0, 0, :], bk)
    x = summary.factor[:, 1 : 1 + basis.n_features, :] / root
    x_mean = scaling.center + x[0, ...] * scaling.scale
    y_mean = scaling.y_center + summary.projected[0, :] / root * scaling.y_scale
    y_deviation = xp.sqrt(summary.total(basis, bk)) / xp.abs(root) * scaling.y_scale
    return (
        xp.abs(summary.factor[0, 0, :]) * scaling.w_scale,
        _Spread(scaling.center, x_mean, xp.sqrt(sum_squares(x[1:, ...], bk)) * scaling.scale),
        _Spread(scaling.y_center, y_mean, y_deviation),
    )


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
    if not basis.centred:
        return xp.zeros_like(mean), power_of_two_above(xp.hypot(mean, deviation), bk)
    # Each change of centre rounds the factor, so a long stream keeps one while it serves.
    center = xp.where(xp.abs(mean - a.center) <= deviation / 8, a.center, mean)
    return center, scale_for(deviation, center, bk)


@kernel
def merge(a: Summary, b: Summary, *, basis: Basis, bk: Backend) -> Summary:
    """Return the summary of the rows of two summaries that have an intercept."""
    (root_a, x_a, y_a), (root_b, x_b, y_b) = _spreads(a, basis, bk), _spreads(b, basis, bk)
    root = nonzero(bk.xp.hypot(root_a, root_b), bk)
    shares = (root_a / root, root_b / root)
    center, scale = _covering(x_a, x_b, *shares, basis, bk)
    y_center, y_scale = _covering(y_a, y_b, *shares, basis, bk)
    scaling = Scaling(center, y_center, scale, y_scale, scale_for(root, root, bk))
    a, b = (rescaled(part, scaling, basis=basis, bk=bk) for part in (a, b))
    factor, projected, rss, n_obs = _stacked(a[1:5], b[1:5], bk=bk)
    return Summary(scaling, factor, projected, rss, n_obs, bk.xp.hypot(a.sizes, b.sizes))


def held_out_sums(
    summary: Summary, solution: Solution, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Try a solution on the rows of a summary with the same terms and a constant.

    Returns their RSS and their sum of squares about their mean, each (B,) and in the solution's
    scaled units.
    """
    full = basis.for_merging
    there = rescaled(summary, solution.scaling, basis=full, bk=bk)
    rss = there.error_of(with_constant(solution.coef, basis, bk), bk)
    return rss, there.total(full, bk)


def with_columns(summary: Summary, factor: Array, bk: Backend) -> Summary:
    """Return a summary whose columns are `factor`, a combination of those of `summary`."""
    factor, projected, rss = retriangularize(factor, summary.projected, bk)
    return summary._replace(factor=factor, projected=projected, rss=summary.rss + rss)


def restrict(summary: Summary, wanted: Basis, bk: Backend) -> Summary:
    """Cut a summary that has a constant down to a lower degree, or to no intercept."""
    size, first = 1 + wanted.n_terms, int(not wanted.intercept)
    sizes = None if summary.sizes is None else summary.sizes[first:size, :]
    if size < summary.factor.shape[1]:
        scaling, kept = summary.scaling, slice(0, wanted.n_features)
        scale = None if scaling.scale is None else scaling.scale[kept, :]
        summary = Summary(
            scaling._replace(center=scaling.center[kept, :], scale=scale),
            summary.factor[:size, :size, :],
            summary.projected[:size, :],
            summary.rss + sum_squares(summary.projected[size:, :], bk),
            summary.n_obs,
        )
    if not wanted.intercept:
        summary = with_columns(summary, summary.factor[:, 1:, :], bk)
    return summary._replace(sizes=sizes)
