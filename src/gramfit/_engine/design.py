"""A tile's terms and target in scaled units. They live in scratch memory, until the next tile."""

from typing import Any, NamedTuple

from gramfit._backends import Backend
from gramfit._engine.rows import Tile
from gramfit._engine.scaling import Scaling
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import stack_rows
from gramfit._kernels.polynomials import fill_products
from gramfit._types import Array


def _standardized(
    values: Array, center: Array, scale: Array, purpose: str, bk: Backend, dtype: Any = None
) -> Array:
    """Return (values - center) / scale, laid out as `values` are: (..., B, m)."""
    count = max(values.shape[-2], center.shape[-1])
    out = bk.scratch_like(values, (*values.shape[:-2], count, values.shape[-1]), purpose, dtype)
    if scale is not None:
        # Scaling first keeps the difference from overflowing.
        values = out = bk.by_column(out, "multiply", values, 1 / scale)
        center = center / scale
    return bk.by_column(out, "subtract", values, center)


def expand(
    x: Array, scaling: Scaling, basis: Basis, bk: Backend, keep: Array = None, dtype: Any = None
) -> Array:
    """Build the scaled terms of a tile: (features, B, m) -> (1 + terms, B, m).

    Where `keep` is false the features count as 0, whatever they hold.
    """
    count = max(x.shape[1], scaling.center.shape[1], 1 if keep is None else keep.shape[0])
    terms = bk.put(
        bk.scratch((1 + basis.n_terms, count, x.shape[2]), "terms", dtype), (0, ...), 1.0
    )
    if not basis.n_features:
        return terms
    features = (slice(1, 1 + basis.n_features), ...)
    if scaling.scale is None and keep is None and (basis.crossed or not bk.is_row_major(x)):
        center = bk.xp.astype(scaling.center, terms.dtype, copy=False)
        terms = bk.compute_into(
            terms,
            features,
            "subtract",
            x if dtype is None else bk.xp.astype(x, dtype, copy=False),
            center[..., None],
        )
    else:
        # A large block is quicker to read in its own order, and then turn in cache.
        u = _standardized(x, scaling.center, scaling.scale, "features", bk)
        terms = bk.put(terms, features, u if keep is None else bk.keep_where(keep, u))
    return fill_products(terms, basis, bk)


def scaled_target(tile: Tile, scaling: Scaling, bk: Backend) -> Array:
    """Return a tile's scaled y (B, m), with 0 in absent rows."""
    if tile.y is None:
        return None
    y = _standardized(tile.y, scaling.y_center, scaling.y_scale, "target", bk)
    return y if tile.w is None else bk.keep_where(tile.w != 0, y)


def _root_weights(tile: Tile, scaling: Scaling, bk: Backend) -> Array:
    root = bk.xp.sqrt(tile.w)
    return root if scaling.w_scale is None else root / scaling.w_scale[:, None]


class Design(NamedTuple):
    """A tile's design. Linear terms stay in the input's layout, with the constant kept apart."""

    columns: Array
    """(p or p - 1, B, m)"""
    constant: Array = None
    """(B, m), if it is a column of the design but not among `columns`."""

    def times(self, coef: Array, bk: Backend) -> Array:
        """Return the design times coefficients (p, B): (B, m)."""
        if self.constant is None:
            return bk.evaluate(coef, self.columns)
        return bk.evaluate(coef[1:, :], self.columns) + coef[0, :, None] * self.constant

    def project(self, values: Array, bk: Backend) -> Array:
        """Return the transposed design times values (B, m): (p, B)."""
        products = bk.floats(
            bk.project(self.columns, bk.xp.astype(values, self.columns.dtype, copy=False))
        )
        if self.constant is None:
            return products
        return stack_rows([bk.project(self.constant[None, ...], values), products], bk)


def keeps_layout(basis: Basis) -> bool:
    """Tell whether a basis is worked in the input's own layout."""
    return basis.n_features > 0 and not basis.crossed


def design_of(
    tile: Tile, scaling: Scaling, basis: Basis, bk: Backend, dtype: Any = None
) -> tuple[Design, Array]:
    """Return the design and y, times the roots of the weights. Linear terms may be in `dtype`."""
    if not keeps_layout(basis):
        terms, y = weighted_system(tile, scaling, basis, bk)
        return Design(terms[int(not basis.intercept) :, ...]), y
    y = scaled_target(tile, scaling, bk)
    if tile.w is None and not basis.intercept and scaling.scale is None:
        return Design(bk.xp.astype(tile.x, bk.dtype if dtype is None else dtype, copy=False)), y
    columns = _standardized(tile.x, scaling.center, scaling.scale, "features", bk, dtype)
    if tile.w is None:
        return Design(columns, bk.ones_row(columns.shape[-1]) if basis.intercept else None), y
    root = _root_weights(tile, scaling, bk)
    columns = bk.keep_where(root != 0, columns)
    columns = bk.compute_into(columns, ..., "multiply", columns, root)
    return Design(columns, root if basis.intercept else None), y * root


def weighted_system(
    tile: Tile, scaling: Scaling, basis: Basis, bk: Backend, dtype: Any = None
) -> tuple[Array, Array]:
    """Return all the terms as one array (1 + terms, B, m), and y, weighted as in `design_of`."""
    y = scaled_target(tile, scaling, bk)
    if tile.w is None:
        return expand(tile.x, scaling, basis, bk, dtype=dtype), y
    root = _root_weights(tile, scaling, bk)
    terms = expand(tile.x, scaling, basis, bk, keep=root != 0)
    return bk.compute_into(terms, ..., "multiply", terms, root), y * root
