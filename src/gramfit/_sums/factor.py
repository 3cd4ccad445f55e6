"""The triangular factor of [terms, y], which stands for the rows in any least-squares fit.

A Gram matrix has lost half the digits for good, and a stream cannot be read again to win them
back. A factor keeps them, and two factors merge by QR.
"""

from typing import NamedTuple

import numpy as np

from gramfit._basis.fitted import BasisTransform, in_monomials, nodes_through_origin
from gramfit._basis.origin import shift_terms
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._passes.records import map_fields, pick
from gramfit._passes.rows import Rows, Tile, count_rows
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.design import design_of
from gramfit._sums.qr import triangularize
from gramfit._sums.resolution import Resolution
from gramfit._sums.scaling import Scaling
from gramfit._sums.whitening import unmixing
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_last,
    product,
    safe_norm,
    stack_rows,
    sum_squares,
    transposed,
)

# QR sweeps a tile many times, so its tiles are smaller than those of a product.
_QR_SHRINK = 4


class Factor(NamedTuple):
    """For any scaled `coef`, the rows' sum of squares is |qty - upper coef|^2 + rss."""

    scaling: Scaling
    upper: Array
    """(r, p, B). The constant's column, if there is one, is zero below the first row."""
    qty: Array
    """(r, B)"""
    rss: Array
    n_obs: Array
    sizes: Array | None = None
    """(p, B): how large each column was before a change of origin cancelled some of it."""
    resolution: Resolution | None = None
    dependent: Array | None = None
    """(p, B): the terms that are already known to be."""
    log_weights: Array | None = None
    """`Solution.log_weights`, which a stream carries along."""
    counts: Array | None = None
    """(features, B): the features' plain sums, which count each level's rows."""

    def lengths(self, xp: Namespace) -> Array:
        """Return the length (p, B) that each column's rounding is relative to."""
        norms = safe_norm(self.upper, xp)
        return norms if self.sizes is None else xp.maximum(norms, self.sizes)

    def where_seen(self, seen: Array, xp: Namespace) -> Factor:
        """Return the factor with no rows in the problems that are not `seen` (B,)."""
        sums = self._replace(scaling=None, resolution=None)  # type: ignore[arg-type]
        sums = map_fields(lambda a: xp.where(seen, a, xp.zeros_like(a)), sums)
        resolution = self.resolution and self.resolution.where_seen(seen, xp)
        return sums._replace(scaling=self.scaling, resolution=resolution)

    def error_of(self, coef: Array, xp: Namespace) -> Array:
        """Return the residual sum of squares (B,) for scaled coefficients (p, B)."""
        return self.rss + sum_squares(self.qty - apply(self.upper, coef, xp), xp)

    def total(self, basis: Basis, xp: Namespace) -> Array:
        """Return the sum of squares of y (B,), about its mean if there is an intercept."""
        return self.rss + sum_squares(self.qty[int(basis.intercept) :, :], xp)


@compiled
def _tile_factor(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> Factor:
    design = design_of(tile, scaling, basis, bk)
    return Factor(scaling, *triangularize(design.columns, design.y, bk=bk), count_rows(tile, bk))


@compiled
def stacked(a: Factor, b: Factor, *, bk: Backend) -> Factor:
    """Return the factor of the rows of two factors that have the same scaling."""
    both = a._replace(
        qty=stack_rows([a.qty, b.qty], bk.xp),
        rss=a.rss + b.rss,
        n_obs=a.n_obs + b.n_obs,
    )
    return with_columns(both, stack_rows([a.upper, b.upper], bk.xp), bk)


def factor_rows(rows: Rows, scaling: Scaling, basis: Basis) -> Factor:
    """Factor a slab by QR, which loses nothing however ill-conditioned it is."""
    bk = rows.bk
    width = (basis.size + 1) * (_QR_SHRINK if bk.on_host else 2)
    return reduce_tiles(
        rows,
        tile_grid(rows, width, shared=rows.shares_design, min_rows=8 * min(basis.size, 1024)),
        lambda tile, ids: _tile_factor(tile, pick(scaling, ids, bk), basis=basis, bk=bk),
        lambda a, b: stacked(a, b, bk=bk),
    )


def with_columns(factor: Factor, columns: Array, bk: Backend) -> Factor:
    """Return the factor of other columns (r, p, B), which lie in the same r rows."""
    upper, qty, rss = triangularize(batch_last(columns, bk.xp), factor.qty.T, bk=bk)
    return factor._replace(upper=upper, qty=qty, rss=factor.rss + rss)


@compiled
def in_monomial_columns(factor: Factor, *, basis: Basis, bk: Backend) -> Factor:
    """Undo the mixing of the features. The factor stays triangular."""
    xp, kept = bk.xp, slice(int(not basis.intercept), None)
    backwards = unmixing(factor.scaling.shape, basis, bk) - bk.eye(len(basis.crossed))[..., None]
    columns = in_monomials(BasisTransform(backwards), basis, bk)[kept, kept, :]
    return factor._replace(
        scaling=factor.scaling._replace(shape=BasisTransform()),
        upper=product(factor.upper, columns, xp),
        sizes=None if factor.sizes is None else apply_transposed(xp.abs(columns), factor.sizes, xp),
    )


@compiled
def _through_origin(factor: Factor, *, basis: Basis, bk: Backend) -> Factor:
    """Keep the polynomials that vanish at the origin, in terms that are still mostly centred."""
    xp, scaling, offset = bk.xp, factor.scaling, factor.scaling.offset
    # A feature is its centred self plus a multiple of the constant.
    linear = shift_terms(bk.eye(1 + basis.n_terms)[:, :, None], offset, basis=basis, bk=bk)
    columns, shape = transposed(linear, xp), BasisTransform()
    if basis.crossed:
        centers = bk.take(offset, basis.crossed_index)
        shape = BasisTransform(nodes=nodes_through_origin(centers, basis, bk))
        is_product = bk.from_numpy(np.arange(1 + basis.n_terms) > basis.n_features)[:, None]
        products = in_monomials(BasisTransform(nodes=shape.nodes - centers), basis, bk)
        columns = xp.where(is_product, products, columns)
    whole = factor._replace(
        scaling=scaling._replace(
            center=xp.zeros_like(offset), y_center=bk.full((1,), 0.0), shape=shape
        ),
        qty=factor.qty + factor.upper[:, 0, :] * (scaling.y_center / scaling.units(bk).y),
        sizes=apply_transposed(xp.abs(columns[:, 1:, :]), factor.lengths(xp), xp),
    )
    return with_columns(whole, product(factor.upper, columns[:, 1:, :], xp), bk)


def restrict(factor: Factor, wanted: Basis, bk: Backend) -> Factor:
    """Cut a factor that has a constant down to a lower degree, or to no intercept."""
    size = 1 + wanted.n_terms
    if size < factor.upper.shape[1]:
        scaling, kept = factor.scaling, slice(0, wanted.n_features)
        scale = None if scaling.scale is None else scaling.scale[kept, :]
        factor = factor._replace(
            scaling=scaling._replace(center=scaling.center[kept, :], scale=scale),
            upper=factor.upper[:size, :size, :],
            qty=factor.qty[:size, :],
            rss=factor.rss + sum_squares(factor.qty[size:, :], bk.xp),
        )
    factor = factor._replace(sizes=None if factor.sizes is None else factor.sizes[:size, :])
    return factor if wanted.intercept else _through_origin(factor, basis=wanted, bk=bk)
