"""Fitted polynomials at new points: values, their variances, and slopes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.fitted import derivative
from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, backend_of, compiled
from gramfit._fusing.launch import fused
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import tile_grid, write_tiles
from gramfit._sums.design import Design, design_of, mixed_features, scaled_features
from gramfit._sums.nested import NestedDesign, design_to_multiply, terms_held
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import apply_to_rows, sum_over_terms, sum_squares, transposed


class Curves(NamedTuple):
    """What evaluating B fits needs, in scaled units."""

    scaling: Scaling
    coef: Array
    whitener: Array = None
    noise: Array = None
    """(B,): the deviation of a row whose scaled weight is 1, or NaN where it is not defined."""
    quantile: Array = None
    """(B,): the half-width of an interval, in standard errors."""
    undetermined: Array = None
    dropped: Array = None
    blind: Array = None
    lacking: Array = None
    """(1 + features, B): a line that is 0 only at rows whose levels the problem has."""


class Points(NamedTuple):
    """Where to evaluate, and which fit answers for each point."""

    rows: Rows
    fits: Selection
    """The fit for each of the rows' problems. With groups, it is counted in runs of groups."""
    dtype: Any
    groups: Array = None
    """Each row's group."""
    n_groups: int = 1


def _in_y_units(values: Array, scaling: Scaling) -> Array:
    return values if scaling.y_scale is None else values * scaling.y_scale[:, None]


def _values(design: Design | NestedDesign, curves: Curves, bk: Backend) -> Array:
    scaled = design.times(curves.coef, bk.xp)
    return _in_y_units(scaled, curves.scaling) + curves.scaling.y_center[:, None]


def _variance(whitener: Array, vectors: Array, bk: Backend) -> Array:
    """Return |W v|^2 for each point: (r, k, B), (k, B, m) -> (B, m)."""
    return sum_squares(apply_to_rows(whitener, vectors, bk.xp), bk.xp)


@compiled
def _predict(x: Array, curves: Curves, *, basis: Basis, bk: Backend) -> Array:
    design = design_to_multiply(Tile(x, None, None), curves.scaling, curves.coef, basis, bk)
    return _values(design, curves, bk)[None, ...]


@compiled
def _interval(x: Array, curves: Curves, *, observation: bool, basis: Basis, bk: Backend) -> Array:
    design = design_of(Tile(x, None, None), curves.scaling, basis, bk)
    terms, middle = design.columns, _values(design, curves, bk)
    spread = bk.xp.sqrt(_variance(curves.whitener, terms, bk))
    if curves.blind is not None:
        # The data say nothing of points that break a dependence among the terms.
        seen = bk.xp.abs(sum_over_terms(curves.blind, terms, bk.xp)) <= 10 * (1 + spread)
        spread = bk.xp.where(seen, spread, float("nan"))
    if observation:
        w_scale = curves.scaling.w_scale
        spread = bk.xp.hypot(spread, bk.constant(1.0) if w_scale is None else w_scale[:, None])
    half = _in_y_units(spread * (curves.noise * curves.quantile)[:, None], curves.scaling)
    return bk.xp.stack([middle - half, middle + half])


@compiled
def _slopes(x: Array, curves: Curves, *, basis: Basis, bk: Backend) -> Array:
    """Return the slopes, then their standard errors: (2 features, B, m)."""
    xp = bk.xp
    scaling, nan, tile = curves.scaling, float("nan"), Tile(x, None, None)
    coef = with_constant(curves.coef, basis, bk)
    whitener = with_constant(transposed(curves.whitener, xp), basis, bk)
    mixed = basis.crossed and mixed_features(
        scaled_features(tile, scaling, bk), scaling.shape, basis, bk
    )
    terms = design_of(tile, scaling, basis.with_constant, bk).columns

    # A feature that enters once has one slope everywhere.
    features = slice(1, 1 + basis.n_features)
    shape = (basis.n_features, max(coef.shape[-1], terms.shape[1]), terms.shape[2])
    errors = xp.sqrt(sum_squares(transposed(whitener[features, ...], xp), xp))
    value = bk.put(bk.empty(shape), ..., coef[features, :, None])
    error = bk.put(bk.empty(shape), ..., errors[..., None])
    for place, (feature, holders, _, _) in enumerate(basis.occurrences):
        # Whitening spreads a feature over the later ones.
        held = holders if scaling.shape.mixing is None else slice(None)
        slopes = bk.take(derivative(terms, mixed, place, scaling.shape, basis, bk), held)
        variance = _variance(transposed(bk.take(whitener, held), xp), slopes, bk)
        if curves.undetermined is not None and curves.dropped is None:
            unknown = xp.any(
                bk.take(with_constant(curves.undetermined, basis, bk), holders), axis=0
            )
            variance = xp.where(unknown[:, None], nan, variance)
        value = bk.put(value, (feature, ...), sum_over_terms(bk.take(coef, held), slopes, xp))
        error = bk.put(error, (feature, ...), xp.sqrt(variance))

    units = scaling.units(bk)
    per_unit = xp.where(xp.any(xp.isnan(x), axis=0), nan, (units.y / units.x)[..., None])

    def unless(flags: Array | None, values: Array) -> Array:
        return (
            values
            if flags is None
            else xp.where(with_constant(flags, basis, bk)[features, :, None], nan, values)
        )

    error = unless(curves.undetermined, error * per_unit * curves.noise[:, None])
    return xp.concat([unless(curves.dropped, value * per_unit), error])


def _over_points(
    points: Points,
    curves: Curves,
    function: Callable[[Array, Curves], Array],
    n_outputs: int,
    width: int,
    bk: Backend,
) -> Array:
    """Apply `function` tile by tile: -> (outputs, problems, rows)."""
    xp, rows = bk.xp, points.rows

    def at(x: Array, fits: Selection) -> Array:
        own = pick(curves, fits, bk)
        values = function(x, own)
        if own.lacking is None:
            return values
        count = sum_over_terms(own.lacking[1:, :], bk.floats(x), xp) + own.lacking[0, :, None]
        return xp.where(count > 0.5, float("nan"), values)

    def block(tile: Tile, problems: range, run: range) -> Array:
        fits = points.fits if len(points.fits) == 1 else points.fits[problems.start : problems.stop]
        if points.groups is None:
            values = at(tile.x, fits)
        else:
            # Each row becomes a problem of one point.
            shape, codes = (len(problems), len(run)), points.groups[run.start : run.stop]
            first = np.broadcast_to(np.asarray(fits) * points.n_groups, shape[:1])[:, None]
            ids = backend_of(codes).indices(first) + codes
            x = xp.broadcast_to(tile.x, (tile.x.shape[0], *shape))
            x = xp.reshape(x, (x.shape[0], shape[0] * shape[1], 1))
            values = at(x, ids.ravel())
            values = xp.reshape(values, (n_outputs, *shape))
        return values if tile.w is None else xp.where(tile.w != 0, values, float("nan"))

    shared = rows.shares_x and curves.scaling.center.shape[-1] == 1 and points.groups is None
    shared = shared and (
        curves.whitener is None or (curves.whitener.shape[-1] == 1 and n_outputs <= 2)
    )
    if points.groups is not None and curves.whitener is not None:
        width += curves.whitener.shape[0] * curves.whitener.shape[1]
    return write_tiles(rows, tile_grid(rows, width, shared=shared), block, n_outputs, points.dtype)


def _own_values(rows: Rows, curves: Curves, *, basis: Basis, dtype: Any) -> Array:
    return values_at(Points(rows, range(rows.n_problems), dtype), curves, basis)


def values_at(points: Points, curves: Curves, basis: Basis) -> Array:
    """Return the fitted values: (1, problems, rows)."""
    bk, width = points.rows.bk, terms_held(basis, points.rows.n_problems * points.n_groups) + 1
    if bk.fusing and points.groups is None:
        own = pick(curves, points.fits, bk)
        values = fused(_own_values, points.rows, own, basis=basis, dtype=points.dtype)
        if values is not None:
            return values
    return _over_points(
        points, curves, lambda x, c: _predict(x, c, basis=basis, bk=bk), 1, width, bk
    )


def intervals_at(points: Points, curves: Curves, basis: Basis, *, observation: bool) -> Array:
    """Return the lower and upper ends of intervals: (2, problems, rows)."""
    bk = points.rows.bk
    return _over_points(
        points,
        curves,
        lambda x, c: _interval(x, c, observation=observation, basis=basis, bk=bk),
        2,
        2 * basis.size + 6,
        bk,
    )


def slopes_at(points: Points, curves: Curves, basis: Basis) -> Array:
    """Return each feature's slope, then each one's standard error: (2 features, problems, rows)."""
    bk = points.rows.bk
    n_outputs = 2 * basis.n_features
    return _over_points(
        points,
        curves,
        lambda x, c: _slopes(x, c, basis=basis, bk=bk),
        n_outputs,
        3 * basis.size + 2 * n_outputs,
        bk,
    )
