"""Choosing a scaling and a basis: by a guess from a few rows, or by measuring them all."""

from typing import NamedTuple

import numpy as np

from gramfit._basis.fitted import BasisTransform, is_far, nodes_through_origin
from gramfit._basis.polynomials import with_crossed
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.hosted import hosted
from gramfit._passes.records import map_fields, pick
from gramfit._passes.rows import Rows, Tile, used_by_any
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.columns import Range
from gramfit._sums.design import root_weights, scaled_features, scaled_target
from gramfit._sums.nodes import count_few_values, leja_points, newton_scaling, surplus_powers
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._sums.scaling import Scaling, no_scaling
from gramfit._sums.whitening import mixing_for
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import (
    apply,
    diagonal,
    dot_over_rows,
    nonzero,
    outer_over_rows,
    product,
    transposed,
)

# With this many targets on one X, their weighted Gram matrices are best made as one product.
_POOLED_TARGETS = 16
# Centres keep this few bits of the deviation, so that whole numbers stay short when centred.
_CENTRE_BITS = 6
_SAMPLE = 256
# From this degree, the monomials of one feature lose too many digits on any data.
_NEWTON_DEGREE = 10
# A look at the sample costs about as much as a pass over a design of this many values.
_WORTH_A_SURVEY = 2**21
# Correlation that inflates the highest terms' variances by less than this is left alone.
_HARMLESS_INFLATION = 100


class Preconditioner(NamedTuple):
    """A scaling, and the terms that were seen to be dependent while choosing it."""

    scaling: Scaling
    dependent: Array | None = None
    """(p, B)"""


class _Means(NamedTuple):
    """Weighted sums over the rows, of scaled values."""

    weight: Array
    x: Array
    y: Array
    xx: Array | None = None
    yy: Array | None = None
    pairs: Array | None = None
    """(c, c, B): of the crossed features' products."""


def pools_targets(rows: Rows) -> bool:
    """Tell whether many targets share X but have weights or gaps of their own."""
    return rows.n_problems >= _POOLED_TARGETS and rows.shares_x and not rows.shares_design


def takes_newton_basis(basis: Basis) -> bool:
    """Tell whether monomials are not worth trying."""
    return len(basis.crossed) == 1 and basis.degree >= _NEWTON_DEGREE


def is_one_large_design(rows: Rows, basis: Basis) -> bool:
    """Tell whether a pass over the rows costs much more than a close look at a sample."""
    return (
        rows.shares_design and basis.n_features > 0 and rows.n_rows * basis.size >= _WORTH_A_SURVEY
    )


def _grid(rows: Rows) -> tuple[list[range], list[range]]:
    return tile_grid(rows, rows.x.operand.n_features + 3, shared=rows.shares_design)


@compiled
def _plain_sums(tile: Tile, *, n_features: int, bk: Backend) -> _Means:
    xp, x, y, w = bk.xp, bk.floats(tile.x[:n_features, ...]), bk.floats(tile.y), tile.w
    if w is None:
        return _Means(bk.full((1,), float(y.shape[-1])), xp.sum(x, axis=-1), xp.sum(y, axis=-1))
    present = w != 0
    in_use = used_by_any(w, bk) if x.shape[1] == 1 else present
    sum_x = dot_over_rows(bk.keep_where(in_use, x), w, xp)
    return _Means(xp.sum(w, axis=-1), sum_x, xp.vecdot(bk.keep_where(present, y), w))


@compiled
def _scaled_sums(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> _Means:
    xp, root = bk.xp, root_weights(tile, scaling, bk)
    x, y = scaled_features(tile, scaling, bk), scaled_target(tile, scaling, bk)
    x, y = (x, y) if root is None else (x * root, y * root)
    root = bk.full((1, y.shape[-1]), 1.0) if root is None else root
    crossed = (
        bk.take(x, basis.crossed_index) if len(basis.crossed) > 1 and not basis.chosen else None
    )
    return _Means(
        xp.vecdot(root, root),
        dot_over_rows(x, root, xp),
        dot_over_rows(root[None, ...], y, xp)[0, :],
        xp.vecdot(x, x),
        xp.vecdot(y, y),
        None if crossed is None else outer_over_rows(crossed, crossed, xp),
    )


def _means_about(rows: Rows, scaling: Scaling, basis: Basis) -> _Means:
    bk = rows.bk
    sums = reduce_tiles(
        rows,
        _grid(rows),
        lambda t, ids: _scaled_sums(t, pick(scaling, ids, bk), basis=basis, bk=bk),
    )
    weight = nonzero(sums.weight, bk.xp)
    return map_fields(lambda total: total / weight, sums)


def _short_mean(center: Array, scale: Array, mean: Array, square: Array, bk: Backend) -> Array:
    """Return the mean in the user's units, rounded as far as the deviation allows."""
    xp, variance = bk.xp, square - mean * mean
    grid = power_of_two_above(xp.sqrt(xp.abs(variance)), bk) * 2.0**-_CENTRE_BITS
    short = xp.round((center / scale + mean) / grid) * grid * scale
    # Where one row's weight hides the deviation, the centre must be that row.
    return xp.where(variance > 1e3 * bk.eps * square, short, center + mean * scale)


@compiled
def _recentred(rough: Scaling, means: _Means, *, bk: Backend) -> Scaling:
    units = rough.units(bk)
    return rough._replace(
        center=_short_mean(rough.center, units.x, means.x, means.xx, bk),
        y_center=_short_mean(rough.y_center, units.y, means.y, means.yy, bk),
    )


def _whitened(
    scaling: Scaling, means: _Means, n_distinct: Array, rounding: Array, basis: Basis, bk: Backend
) -> tuple[Scaling, Array]:
    """Also returns the share of each crossed feature's variance that mixing leaves."""
    xp, index = bk.xp, basis.crossed_index
    mean, square = bk.take(means.x, index), bk.take(means.xx, index)
    pairs = means.pairs - mean[:, None, :] * mean if basis.intercept else means.pairs
    # Mixing a feature of few values would hide which of its powers are dependent.
    is_number = bk.from_numpy(~np.isin(basis.crossed, basis.booleans))[:, None]
    mixable = is_number & (bk.take(n_distinct, index) > basis.degree)
    noise = bk.take(rounding, index) * xp.sqrt(bk.take(scaling.offset, index) ** 2 + square)
    mixing, shares = mixing_for(pairs, mixable, noise, bk=bk)
    shape = BasisTransform(mixing)
    if not basis.intercept:
        whitening = shape.whitening(len(basis.crossed), bk)
        centers = apply(whitening, mean, xp)
        squares = diagonal(
            product(product(whitening, pairs, xp), transposed(whitening, xp), xp), xp
        )
        far = is_far(centers, xp.sqrt(xp.abs(squares - centers * centers)), xp)
        shape = shape._replace(nodes=nodes_through_origin(xp.where(far, centers, 0.0), basis, bk))
    return scaling._replace(shape=shape), shares


@hosted
def _surveyed(rows: Rows, rounding: Array, *, whole: Rows, basis: Basis) -> Preconditioner:
    """Look at a sample of one large design, for correlated features and those of few values.

    The same rows are given as `whole`, to be read on their own device if all must be.
    """
    bk, crossed = rows.bk, basis.crossed
    guess = at_means(centring_sample(rows, basis), basis)
    sample = rows.sample(max(_SAMPLE, 8 * len(crossed)))
    # Skewed features need many rows for their covariance, and high powers magnify its error.
    means = _means_about(
        rows.sample(
            max(sample.n_rows, min(16 * (basis.size - len(basis.uncrossed)), rows.n_rows // 16))
        ),
        guess,
        basis,
    )
    scaling = _recentred(guess, means, bk=bk) if basis.centred else guess
    if not basis.crossed:
        return Preconditioner(scaling)
    n_distinct, dependent = count_few_values(whole, sample, rounding, basis), None
    if bk.any_true(n_distinct <= basis.degree):
        dependent = surplus_powers(n_distinct, basis, bk)
    if len(crossed) > 1 and not basis.chosen:
        whitened, shares = _whitened(scaling, means, n_distinct, rounding, basis, bk)
        if bk.to_numpy(shares).min() < _HARMLESS_INFLATION ** (-1 / basis.degree):
            scaling = whitened
    return Preconditioner(scaling, dependent)


@fusable
def _plain_totals(rows: Rows, n_features: int) -> _Means:
    return reduce_tiles(
        rows, _grid(rows), lambda tile, _: _plain_sums(tile, n_features=n_features, bk=rows.bk)
    )


def feature_sums(rows: Rows) -> tuple[Array, Array]:
    """Return the features' sums (features, B) over the rows that count, and their number (B,).

    Rows of weight 0 are omitted and all others count once, so an indicator sums to an exact count.
    Problems that share a design share one result.
    """
    rows = (rows.select(range(1)) if rows.shares_design else rows)._replace(unit_weights=True)

    def slab(ids: Selection) -> tuple[Array, Array]:
        sums = _plain_totals(rows.select(ids), rows.x.operand.n_features)
        # Adding zeros broadcasts the sums to every problem of the slab.
        return sums.x + 0 * sums.weight, sums.weight

    return map_slabs(slab, rows.classes(), 0, rows.bk)


def centring_sample(rows: Rows, basis: Basis, *, monomials: bool = True) -> Rows:
    """Return enough rows to find a centre."""
    # High powers suffer more from a centre that is a little off.
    degree = basis.degree if monomials else 1
    size = 16 * max(1, degree - 1) ** 2 if rows.n_problems > 1 else _SAMPLE
    # If most groups are short, a table of their samples would cost more than all their rows.
    return rows.sample(size if rows.n_values > 4 * size * rows.n_problems else rows.n_rows)


def at_means(rows: Rows, basis: Basis) -> Scaling:
    """Centre on the means of the rows, which are a sample."""
    bk, xp = rows.bk, rows.bk.xp
    if not basis.centred:
        return no_scaling(basis, bk)
    sums = _plain_totals(rows, basis.n_features)
    if not rows.weighted:
        return Scaling(sums.x / sums.weight, sums.y / sums.weight)
    sum_x, weight = sums.x, sums.weight
    if pools_targets(rows):
        sum_x, weight = (xp.sum(a, axis=-1, keepdims=True) for a in (sum_x, weight))
    return Scaling(sum_x / nonzero(weight, xp), sums.y / nonzero(sums.weight, xp))


def guess_scaling(
    rows: Rows, rounding: Array, basis: Basis, *, nodes: bool = True
) -> Preconditioner:
    """Choose from a few rows. The solver finds out if that was not good enough.

    Without `nodes`, the terms are monomials of the features or of a mixture of them.
    """
    newton = nodes and takes_newton_basis(basis)
    if not newton and is_one_large_design(rows, basis):
        return _with_nodes_if(nodes, _surveyed(rows, rounding, whole=rows, basis=basis))
    guess = at_means(centring_sample(rows, basis, monomials=not newton), basis)
    if newton:
        # A sample must reach close to the ends of the range, where the nodes crowd.
        sample, crossed = rows.sample(16 * basis.degree**2), np.array(basis.crossed)
        points = leja_points(sample, crossed, rounding, basis, pooled=pools_targets(rows))
        return Preconditioner(newton_scaling(guess, points, basis, rows.bk))
    return Preconditioner(guess)


def _with_nodes_if(allowed: bool, choice: Preconditioner) -> Preconditioner:
    shape = choice.scaling.shape if allowed else BasisTransform(choice.scaling.shape.mixing)
    return choice._replace(scaling=choice.scaling._replace(shape=shape))


class _Extremes(NamedTuple):
    x: Range
    y: Range
    heaviest: Array


@compiled
def _extremes(tile: Tile, *, n_features: int, bk: Backend) -> _Extremes:
    heaviest = bk.full((1,), 1.0) if tile.w is None else bk.xp.max(tile.w, axis=-1)
    x = tile.x[:n_features, ...]
    return _Extremes(Range.of(x, tile.w, bk), Range.of(tile.y, tile.w, bk), heaviest)


@compiled
def _covering(extremes: _Extremes, *, centred: bool, bk: Backend) -> Scaling:
    center, scale = extremes.x.cover(bk, centred=centred)
    y_center, y_scale = extremes.y.cover(bk, centred=centred)
    w_scale = power_of_two_above(bk.xp.sqrt(extremes.heaviest), bk)
    return Scaling(center, y_center, scale, y_scale, w_scale)


def _measured(rows: Rows, basis: Basis) -> tuple[Scaling, _Means, Range]:
    bk, xp = rows.bk, rows.bk.xp
    extremes = reduce_tiles(
        rows,
        _grid(rows),
        lambda tile, _: _extremes(tile, n_features=basis.n_features, bk=bk),
        lambda a, b: _Extremes(
            a.x.united(b.x, xp), a.y.united(b.y, xp), xp.maximum(a.heaviest, b.heaviest)
        ),
    )
    scaling = _covering(extremes, centred=basis.intercept, bk=bk)
    means = _means_about(rows, scaling, basis)
    if basis.intercept:
        scaling = _recentred(scaling, means, bk=bk)
    if basis.intercept and rows.w is not None:
        # Uneven weights can put the mean far from the middle, where its sums cancel.
        means = _means_about(rows, scaling, basis)
        scaling = _recentred(scaling, means, bk=bk)
    if basis.intercept and not basis.centred:
        far = is_far(scaling.offset, xp.sqrt(xp.abs(means.xx - means.x * means.x)), xp)
        scaling = scaling._replace(center=xp.where(far, scaling.center, 0.0))
    return scaling, means, extremes.x


def measure_units(rows: Rows, basis: Basis, *, exact_means: bool = False) -> Scaling:
    """Centre each problem near its weighted means and scale it by its range, for monomials."""
    scaling = _measured(rows, basis)[0]
    if not (exact_means and basis.centred):
        return scaling
    means, units = _means_about(rows, scaling, basis), scaling.units(rows.bk)
    return scaling._replace(
        center=scaling.center + means.x * units.x, y_center=scaling.y_center + means.y * units.y
    )


def measure_scaling(
    rows: Rows, rounding: Array, basis: Basis, *, nodes: bool = True
) -> Preconditioner:
    """Measure the units, and fit each problem a basis of its own. `nodes` is as for a guess."""
    bk, xp = rows.bk, rows.bk.xp
    scaling, means, (low, high) = _measured(rows, basis)
    if not basis.n_features:
        return Preconditioner(scaling)
    constant = high - low <= rounding * xp.abs(low) if basis.intercept else (high == 0) & (low == 0)
    n_distinct = xp.where(constant, bk.constant(1.0), xp.inf)
    if basis.crossed:
        points = leja_points(rows, np.array(basis.crossed), rounding, basis)
        n_distinct = with_crossed(n_distinct, points.n_distinct(basis, bk), basis, bk)
        if len(basis.crossed) > 1 and not basis.chosen:
            scaling, _ = _whitened(scaling, means, n_distinct, rounding, basis, bk)
        elif nodes and len(basis.crossed) == 1:
            scaling = newton_scaling(scaling, points, basis, bk)
    return _with_nodes_if(nodes, Preconditioner(scaling, surplus_powers(n_distinct, basis, bk)))
