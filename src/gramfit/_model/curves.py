"""Fitted polynomials at new points: values, their variances, and slopes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.fitted import BasisTransform, derivative
from gramfit._basis.polynomials import with_constant, with_crossed
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, backend_of, compiled
from gramfit._fusing.launch import fused
from gramfit._passes.hashing import row_keys
from gramfit._passes.records import map_fields, pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import tile_grid, write_tiles
from gramfit._sums.absorbed import Absorbed
from gramfit._sums.design import (
    TileDesign,
    design_of,
    mixed_features,
    scaled_features,
    with_weights,
)
from gramfit._sums.nested import HornerDesign, NestedDesign, design_to_multiply, terms_held
from gramfit._sums.scaling import Scaling
from gramfit._sums.scores import unexplained_share
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import apply_to_rows, product, sum_over_terms, sum_squares, transposed


class Curves(NamedTuple):
    """What evaluating B fits needs, in scaled units."""

    scaling: Scaling
    coef: Array
    inv_cholesky: Array = None
    sandwich: Array = None
    """What stands for the inverse Cholesky factor in standard errors, if anything does."""
    unestimable: Array = None
    error_scale: Array = None
    noise: Array = None
    """(B,): the deviation of a row whose scaled weight is 1, or NaN where it is not defined."""
    weight: Array = None
    """(B,): the weight of a new row that is given none."""
    quantile: Array = None
    """(B,): the half-width of an interval, in standard errors."""
    freedom: Array = None
    rank: Array = None
    """(B,), or NaN where the inverse Cholesky factor is that of another problem."""
    undetermined: Array = None
    dropped: Array = None
    null_vector: Array = None
    bounds: Array = None
    problem_ids: Array = None
    empty_counter: Array = None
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


def _values(design: TileDesign | NestedDesign | HornerDesign, curves: Curves, bk: Backend) -> Array:
    scaled = design.times(curves.coef, bk.xp)
    return _in_y_units(scaled, curves.scaling) + curves.scaling.y_center[:, None]


def _variance(inv_cholesky: Array, vectors: Array, bk: Backend) -> Array:
    """Return |W v|^2 for each point: (r, k, B), (k, B, m) -> (B, m)."""
    return sum_squares(apply_to_rows(inv_cholesky, vectors, bk.xp), bk.xp)


@compiled
def _predict(tile: Tile, curves: Curves, *, basis: Basis, bk: Backend) -> Array:
    design = design_to_multiply(Tile(tile.x, None, None), curves.scaling, curves.coef, basis, bk)
    return _values(design, curves, bk)[None, ...]


def _errors(curves: Curves) -> Array:
    return curves.inv_cholesky if curves.sandwich is None else curves.sandwich


@compiled
def _interval(tile: Tile, curves: Curves, *, observation: bool, basis: Basis, bk: Backend) -> Array:
    xp, design = bk.xp, design_of(Tile(tile.x, None, None), curves.scaling, basis, bk)
    terms, middle = design.columns, _values(design, curves, bk)
    spread = reach = xp.sqrt(_variance(_errors(curves), terms, bk))
    spread = spread * curves.error_scale[:, None]
    if curves.sandwich is not None and not (
        curves.null_vector is None and curves.unestimable is None
    ):
        reach = xp.sqrt(_variance(curves.inv_cholesky, terms, bk))
    if curves.unestimable is not None:
        # An observation interval assumes one variance for all rows, which the classic error needs.
        instead = reach * curves.noise[:, None] if observation else float("nan")
        is_lost = xp.abs(sum_over_terms(curves.unestimable, terms, xp)) > reach
        spread = xp.where(is_lost, instead, spread)
    if curves.null_vector is not None:
        # The data say nothing of points that break a dependence among the terms.
        seen = xp.abs(sum_over_terms(curves.null_vector, terms, xp)) <= 10 * (1 + reach)
        spread = xp.where(seen, spread, float("nan"))
    if observation:
        noise = (curves.noise * curves.scaling.units(bk).w)[:, None]
        weight = curves.weight[:, None] if tile.w is None else tile.w
        spread = xp.hypot(spread, noise / xp.sqrt(weight))
    half = _in_y_units(spread * curves.quantile[:, None], curves.scaling)
    return xp.stack(xp.broadcast_arrays(middle - half, middle + half))


@compiled
def _influence(tile: Tile, curves: Curves, *, basis: Basis, bk: Backend) -> Array:
    """Return the leverage, the residual over the deviation without its row, and Cook's distance."""
    xp, design = bk.xp, design_of(with_weights(tile, curves.scaling, bk), curves.scaling, basis, bk)
    leverage = _variance(curves.inv_cholesky, design.columns, bk)
    rest, freedom = unexplained_share(leverage, xp), curves.freedom[:, None]
    ratio = (design.y - design.times(curves.coef, xp)) / curves.noise[:, None] / xp.sqrt(rest)
    # Known errors are not estimated, so leaving a row out does not change them.
    shrink = xp.where(xp.isinf(freedom), 1.0, (freedom - 1) / (freedom - ratio * ratio))
    cooks = ratio * ratio * leverage / (rest * curves.rank[:, None])
    leverage = xp.where(
        xp.isnan(design.y + (curves.coef[0, :] + curves.rank)[:, None]), float("nan"), leverage
    )
    return xp.stack(xp.broadcast_arrays(leverage, ratio * xp.sqrt(shrink), cooks))


def _crossed_slopes(
    terms: Array, coef: Array, shape: BasisTransform, basis: Basis, bk: Backend
) -> Array:
    """Differentiate monomials by their coefficients, which leaves one product: (c, B, m)."""
    lowered = bk.full((len(basis.crossed), *coef.shape), 0.0)
    for place, (_, holders, powers, below) in enumerate(basis.occurrences):
        own = bk.take(coef, holders) * bk.constant(powers[:, None])
        lowered = bk.put(lowered, (place, ...), bk.put_along(lowered[place, ...], below, own, 0))
    if shape.mixing is not None:
        lowered = product(
            transposed(shape.whitening(len(basis.crossed), bk), bk.xp), lowered, bk.xp
        )
    return apply_to_rows(lowered, terms, bk.xp)


def _variance_in_terms(root: Array, *, held: Any, vectors: Array, bk: Backend) -> Array:
    return _variance(transposed(bk.take(root, held), bk.xp), vectors, bk)


def _variance_of(curves: Curves, basis: Basis, bk: Backend) -> Callable[..., Array]:
    """Return a function that gives variances, or NaN where the residuals cannot estimate them.

    Its argument maps a root (1 + terms, r, B) of a covariance to the variances under it.
    """
    roots = [transposed(_errors(curves), bk.xp)]
    if curves.unestimable is not None:
        roots += [curves.unestimable[:, None, :], transposed(curves.inv_cholesky, bk.xp)]
    roots = [with_constant(root, basis, bk) for root in roots]

    def variances(under: Callable[[Array], Array]) -> Array:
        found, *checks = map(under, roots)
        return bk.xp.where(checks[0] > checks[1], float("nan"), found) if checks else found

    return variances


@compiled
def _slopes(tile: Tile, curves: Curves, *, basis: Basis, bk: Backend) -> Array:
    """Return the slopes, then their standard errors if `curves` has any: (outputs, B, m)."""
    xp, x, shape = bk.xp, tile.x, curves.scaling.shape
    scaling, nan, tile = curves.scaling, float("nan"), Tile(tile.x, None, None)
    coef, has_errors = with_constant(curves.coef, basis, bk), curves.inv_cholesky is not None
    mixed = basis.crossed and mixed_features(scaled_features(tile, scaling, bk), shape, basis, bk)
    terms = design_of(tile, scaling, basis.with_constant, bk).columns
    # A feature that enters once has one slope everywhere.
    features = slice(1, 1 + basis.n_features)
    size = (basis.n_features, max(coef.shape[-1], terms.shape[1]), terms.shape[2])
    value = bk.put(bk.empty(size), ..., coef[features, :, None])
    if has_errors:
        variances = _variance_of(curves, basis, bk)
        errors = xp.sqrt(
            variances(lambda root: sum_squares(transposed(root[features, ...], xp), xp))
        )
        error = bk.put(bk.empty(size), ..., errors[..., None])
    by_terms = has_errors or shape.nodes is not None
    if basis.crossed and not by_terms:
        value = with_crossed(value, _crossed_slopes(terms, coef, shape, basis, bk), basis, bk)
    for place, (feature, holders, _, _) in enumerate(basis.occurrences if by_terms else ()):
        # Whitening spreads a feature over the later ones.
        held = holders if shape.mixing is None else slice(None)
        slopes = bk.take(derivative(terms, mixed, place, shape, basis, bk), held)
        value = bk.put(value, (feature, ...), sum_over_terms(bk.take(coef, held), slopes, xp))
        if not has_errors:
            continue
        variance = variances(partial(_variance_in_terms, held=held, vectors=slopes, bk=bk))
        if curves.undetermined is not None and curves.dropped is None:
            unknown = xp.any(
                bk.take(with_constant(curves.undetermined, basis, bk), holders), axis=0
            )
            variance = xp.where(unknown[:, None], nan, variance)
        error = bk.put(error, (feature, ...), xp.sqrt(variance))
    units = scaling.units(bk)
    per_unit = xp.where(xp.any(xp.isnan(x), axis=0), nan, (units.y / units.x)[..., None])

    def unless(marked: Array | None, values: Array) -> Array:
        if marked is None:
            return values
        return xp.where(with_constant(marked, basis, bk)[features, :, None], nan, values)

    value = unless(curves.dropped, value * per_unit)
    if not has_errors:
        return value
    return xp.concat(
        [value, unless(curves.undetermined, error * per_unit * curves.error_scale[:, None])]
    )


def _past_gaps(
    function: Callable[[Tile, Curves], Array], tile: Tile, curves: Curves, bk: Backend
) -> Array:
    """Compute on zeros in place of NaN. Otherwise 0 times NaN would spoil every gradient."""
    xp, nan = bk.xp, float("nan")
    has_gap, has_no_fit = xp.isnan(tile.x), xp.any(xp.isnan(curves.coef), axis=0)
    is_absent = has_gap if tile.w is None else has_gap | (tile.w == 0)
    x, coef = xp.where(is_absent, 0.0, tile.x), xp.where(has_no_fit, 0.0, curves.coef)
    scaling = map_fields(lambda part: xp.where(xp.isnan(part), 1.0, part), curves.scaling)
    values = function(tile._replace(x=x), curves._replace(coef=coef, scaling=scaling))
    return xp.where(xp.any(has_gap, axis=0) | has_no_fit[:, None], nan, values)


def _over_points(
    points: Points,
    curves: Curves,
    function: Callable[[Tile, Curves], Array],
    n_outputs: int,
    width: int,
    bk: Backend,
    finish: Callable[[Array], Array] = lambda values: values,
) -> Array:
    """Apply `function` tile by tile: -> (outputs, problems, rows)."""
    xp, rows = bk.xp, points.rows

    def at(tile: Tile, fits: Selection) -> Array:
        own = pick(curves, fits, bk)
        values = _past_gaps(function, tile, own, bk) if bk.tracks_gradient else function(tile, own)
        if own.empty_counter is None:
            return values
        count = (
            sum_over_terms(own.empty_counter[1:, :], bk.floats(tile.x), xp)
            + own.empty_counter[0, :, None]
        )
        return xp.where(count > 0.5, float("nan"), values)

    def block(tile: Tile, problems: range, run: range) -> Array:
        fits = points.fits if len(points.fits) == 1 else points.fits[problems.start : problems.stop]
        if points.groups is None:
            values = at(tile, fits)
        else:
            # Each row becomes a problem of one point.
            shape, codes = (len(problems), len(run)), points.groups[run.start : run.stop]
            first = np.broadcast_to(np.asarray(fits) * points.n_groups, shape[:1])[:, None]
            ids = backend_of(codes).indices(first) + codes

            def turned(part: Array) -> Array:
                lead = part.shape[:-2]
                return xp.reshape(
                    xp.broadcast_to(part, (*lead, *shape)), (*lead, math.prod(shape), 1)
                )

            values = at(map_fields(turned, tile), ids.ravel())
            values = xp.reshape(values, (n_outputs, *shape))
        return finish(values if tile.w is None else xp.where(tile.w != 0, values, float("nan")))

    matrices = (curves.scaling.center, curves.inv_cholesky, curves.sandwich, curves.unestimable)
    shared = rows.shares_design and points.groups is None and n_outputs <= 2
    shared = shared and all(part is None or part.shape[-1] == 1 for part in matrices)
    if points.groups is not None and curves.inv_cholesky is not None:
        width += curves.inv_cholesky.shape[0] * curves.inv_cholesky.shape[1]
    return write_tiles(rows, tile_grid(rows, width, shared=shared), block, n_outputs, points.dtype)


def _own_values(rows: Rows, curves: Curves, *, basis: Basis, dtype: Any) -> Array:
    return values_at(Points(rows, range(rows.n_problems), dtype), curves, basis)


def values_at(points: Points, curves: Curves, basis: Basis) -> Array:
    """Return the fitted values: (1, problems, rows)."""
    bk, width = points.rows.bk, terms_held(basis, points.rows.n_problems * points.n_groups) + 1
    if (
        points.groups is None
        and curves.empty_counter is None
        and (split := Absorbed.of(points.rows, basis, with_gaps=True))
    ):
        coef, effects = split.split(curves.scaling, curves.coef)
        others = points._replace(rows=split.rows, dtype=bk.dtype)
        values = values_at(others, Curves(split.scaling_of(curves.scaling), coef), split.basis)
        effects = pick(effects * curves.scaling.units(bk).y, points.fits, bk)
        return bk.xp.astype(values + split.at_rows(effects), points.dtype)
    if (
        bk.fusing
        and points.groups is None
        and bk.compiles(points.rows.n_values * (basis.n_terms + 2))
    ):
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


def _set_aside(
    tile: Tile, curves: Curves, clipped_row_hashes: Any, basis: Basis, bk: Backend
) -> Array:
    """Tell which rows (B, m) lie beyond a robust fit's bounds, or were clipped early."""
    design = design_of(tile._replace(w=None), curves.scaling, basis, bk)
    missed = _in_y_units(design.y - design.times(curves.coef, bk.xp), curves.scaling)
    missed = missed if tile.w is None else missed * bk.xp.sqrt(tile.w)
    found = (missed < curves.bounds[0, :, None]) | (missed > curves.bounds[1, :, None])
    if clipped_row_hashes is None:
        return found
    keys = row_keys(tile, curves.problem_ids, bk)
    return found | bk.from_numpy(
        clipped_row_hashes.take(np.searchsorted(clipped_row_hashes, keys), mode="clip") == keys
    )


def influence_at(points: Points, curves: Curves, basis: Basis, clipped_row_hashes: Any) -> Array:
    """Return leverages, studentized residuals and Cook's distances: (3, problems, rows)."""
    bk = points.rows.bk

    def of_kept(tile: Tile, own: Curves) -> Array:
        values = _influence(tile, own, basis=basis, bk=bk)
        # Only clipping numbers its problems, and leaves rows out.
        if own.problem_ids is None:
            return values
        return bk.xp.where(
            _set_aside(tile, own, clipped_row_hashes, basis, bk), float("nan"), values
        )

    return _over_points(points, curves, of_kept, 3, 2 * basis.size + 9, bk)


def outliers_at(points: Points, curves: Curves, basis: Basis, clipped_row_hashes: Any) -> Array:
    """Tell which rows a robust fit set aside: (1, problems, rows)."""
    bk = points.rows.bk

    def beyond(tile: Tile, own: Curves) -> Array:
        return bk.floats(_set_aside(tile, own, clipped_row_hashes, basis, bk))[None, ...]

    # A level may lack rows because all of them were set aside.
    points, curves = points._replace(dtype=bk.xp.bool), curves._replace(empty_counter=None)
    return _over_points(points, curves, beyond, 1, basis.size + 8, bk, lambda values: values == 1)


def slopes_at(points: Points, curves: Curves, basis: Basis) -> Array:
    """Return each feature's slope, then each one's error if asked: (outputs, problems, rows)."""
    bk, n_outputs = points.rows.bk, basis.n_features * (1 if curves.inv_cholesky is None else 2)
    width = (1 if curves.inv_cholesky is None else 3) * basis.size + 2 * n_outputs
    # Each row of a group has its own copy of every derivative's coefficients.
    width += 0 if points.groups is None else len(basis.crossed) * basis.size
    return _over_points(points, curves, partial(_slopes, basis=basis, bk=bk), n_outputs, width, bk)
