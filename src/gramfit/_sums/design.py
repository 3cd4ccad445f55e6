"""A tile's terms and target in scaled units. They live in scratch memory, until the next tile."""

from typing import NamedTuple

from gramfit._basis.fitted import BasisTransform
from gramfit._basis.polynomials import fill_products, with_crossed
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, is_row_major
from gramfit._passes.records import copied
from gramfit._passes.rows import Tile
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import apply_to_rows, sum_over_terms


class TileDesign(NamedTuple):
    """The system `columns @ coef = y` of one tile, with each row times the root of its weight."""

    columns: Array
    """(p, B, m)"""
    y: Array
    """(B, m), or None when there is no target."""

    def times(self, coef: Array, xp: Namespace) -> Array:
        """Return the design times coefficients (p, B): (B, m)."""
        return sum_over_terms(coef, self.columns, xp)


def _standardized(
    values: Array, center: Array, scale: Array | None, purpose: str, bk: Backend
) -> Array:
    """Return (values - center) / scale, laid out as `values` are: (..., B, m)."""
    count = max(values.shape[-2], center.shape[-1], 1 if scale is None else scale.shape[-1])
    out = bk.scratch_like(values, (*values.shape[:-2], count, values.shape[-1]), purpose)
    if scale is not None:
        # Scaling first keeps the difference from overflowing.
        values = out = bk.by_column(out, "multiply", values, 1 / scale)
        center = center / scale
    return bk.by_column(out, "subtract", values, center)


def scaled_target(tile: Tile, scaling: Scaling, bk: Backend) -> Array:
    """Return a tile's scaled y (B, m), with 0 in absent rows."""
    y = _standardized(tile.y, scaling.y_center, scaling.y_scale, "target", bk)
    return y if tile.w is None else bk.keep_where(tile.w != 0, y)


def scaled_features(tile: Tile, scaling: Scaling, bk: Backend) -> Array:
    """Return a tile's scaled features (features, B, m), with 0 in absent rows."""
    x = tile.x[: scaling.center.shape[0], ...]
    x = _standardized(x, scaling.center, scaling.scale, "features", bk)
    return x if tile.w is None else bk.keep_where(tile.w != 0, x)


def mixed_features(features: Array, shape: BasisTransform, basis: Basis, bk: Backend) -> Array:
    """Return the crossed ones among scaled features, whitened if the basis says so: (c, B, m)."""
    crossed = bk.take(features, basis.crossed_index)
    if shape.mixing is not None:
        return apply_to_rows(shape.whitening(len(basis.crossed), bk), crossed, bk.xp)
    return copied(crossed, bk) if is_row_major(crossed) else crossed


def root_weights(tile: Tile, scaling: Scaling, bk: Backend) -> Array | None:
    """Return the scaled roots of a tile's weights (B, m), or None if all are 1."""
    if tile.w is None:
        return None
    root = bk.xp.sqrt(tile.w)
    return root if scaling.w_scale is None else root / scaling.w_scale[:, None]


def with_weights(tile: Tile, scaling: Scaling, bk: Backend) -> Tile:
    """Spell out weights of 1 if the scaling has a unit for them, as that of merged rows does."""
    if tile.w is not None or scaling.w_scale is None:
        return tile
    return tile._replace(w=bk.full((1, tile.x.shape[-1]), 1.0))


def _expanded(tile: Tile, root: Array | None, scaling: Scaling, basis: Basis, bk: Backend) -> Array:
    """Build the constant and the terms, each times `root`: (1 + terms, B, m)."""
    x = tile.x
    own = [part.shape[-1] for part in (scaling.center, *scaling.shape) if part is not None]
    count = max(x.shape[1], *own, 1 if root is None else root.shape[0])
    shape = (1 + basis.n_terms, count, x.shape[2])
    # Linear terms keep the layout of the input, which saves transposing it.
    terms = bk.scratch(shape, "terms") if basis.crossed else bk.scratch_like(x, shape, "terms")
    terms = bk.put(terms, (0, ...), 1.0 if root is None else root)
    if not basis.n_features:
        return terms
    features = (slice(1, 1 + basis.n_features), ...)
    if root is None and scaling.shape.is_plain and scaling.scale is None:
        terms = bk.compute_into(terms, features, "subtract", x, scaling.center[..., None])
        return fill_products(terms, basis, bk)
    first = scaled_features(tile, scaling, bk)
    if basis.crossed:
        mixed = mixed_features(first, scaling.shape, basis, bk)
        first = with_crossed(first, scaling.shape.factor(0, mixed), basis, bk)
    # Products inherit the weight from the terms of degree 1, which saves a sweep of them all.
    terms = (
        bk.put(terms, features, first)
        if root is None
        else bk.compute_into(terms, features, "multiply", first, root)
    )
    return fill_products(terms, basis, bk, lambda k: scaling.shape.factor(k, mixed))


def design_of(tile: Tile, scaling: Scaling, basis: Basis, bk: Backend) -> TileDesign:
    """Return a tile's design matrix and target, centred, scaled and weighted."""
    root = root_weights(tile, scaling, bk)
    y = None if tile.y is None else scaled_target(tile, scaling, bk)
    y = y if root is None or y is None else y * root
    if basis.is_linear and not basis.intercept and root is None and scaling.scale is None:
        # Nothing needs centring, scaling, weighting or expanding, so the input is the matrix.
        return TileDesign(bk.floats(tile.x), y)
    # The first column is the constant, which a model with no intercept leaves out.
    return TileDesign(_expanded(tile, root, scaling, basis, bk)[int(not basis.intercept) :, ...], y)
