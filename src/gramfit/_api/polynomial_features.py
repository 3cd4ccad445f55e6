"""`polynomial_features` and `add_intercept`."""

import math

from gramfit._basis.polynomials import fill_products
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled, run_within_memory
from gramfit._inputs.features import Features, read_features
from gramfit._inputs.frame_results import new_frame
from gramfit._inputs.frames import is_series
from gramfit._inputs.limits import check_result
from gramfit._inputs.options import ModelOptions, check_flag
from gramfit._inputs.problem import make_rows
from gramfit._passes.rows import Tile
from gramfit._passes.tiling import fill_tiles, tile_grid
from gramfit._types import Array, Data


@compiled
def _write_terms(tile: Tile, out: Array, *, basis: Basis, bk: Backend) -> Array:
    first = int(basis.intercept)
    if basis.intercept:
        out = bk.put(out, (0, ...), 1.0)
    x = bk.xp.astype(tile.x[: basis.n_features, ...], out.dtype, copy=False)
    out = fill_products(bk.put(out, (slice(first, first + basis.n_features), ...), x), basis, bk)
    return out if tile.w is None else bk.put(out, ..., bk.xp.where(tile.w != 0, out, float("nan")))


def polynomial_features(X: Data, degree: int, bias: bool = False) -> Array:
    """Return the matrix of polynomial terms. `fit` does not need it.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features) or (rows,)
        A masked row gives NaN.
    degree : int
        The highest degree of a term.
    bias : bool, default False
        Whether to start with a column of ones.

    Returns
    -------
    array or frame, shape (..., rows, terms)
        In scikit-learn's `PolynomialFeatures` order, and in the float type of `X`. A frame
        gives a frame, whose columns are named as in `Model.terms`.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.polynomial_features([[2, 3]], degree=2)
    array([[2., 3., 4., 6., 9.]])
    """
    features = read_features(X, numbers_only=True)
    terms, basis = _expanded(features, degree, bias)
    if features.frame is None or is_series(features.frame):
        return terms
    return new_frame(
        features.frame, terms, ["1"] * bias + features.schema.term_names(basis)
    ).to_native()


def _expanded(features: Features, degree: int, bias: bool) -> tuple[Array, Basis]:
    options = ModelOptions.checked(degree, check_flag("bias", bias), 0.0, "raise", ())
    values, basis = features.values, options.basis(features.schema._replace(booleans=()))
    shape = (*values.shape[:-1], basis.size)
    check_result(basis, 8 * math.prod(shape), f"the matrix for {math.prod(shape[:-1]):,} rows")

    def job(bk: Backend) -> Array:
        rows = make_rows(bk, shape[:-2], features.operand(), values.mask)
        # The output is the only buffer, so tiles need only keep their features in cache.
        out = fill_tiles(
            rows,
            tile_grid(rows, 4 * basis.n_features + 4),
            lambda tile, _, __, out: _write_terms(tile, out, basis=basis, bk=bk),
            basis.size,
            values.float_type,
            (1, 0, 2) if basis.crossed else features.memory_order,
        )
        return bk.xp.reshape(bk.xp.permute_dims(out, (1, 2, 0)), shape)

    return values.source.publish(run_within_memory(values.source, job)), basis


def add_intercept(X: Data) -> Array:
    """Return `X` with a first column of ones.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features) or (rows,)

    Returns
    -------
    array, shape (..., rows, 1 + features)

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.add_intercept([[2, 3]])
    array([[1., 2., 3.]])
    """
    return _expanded(read_features(X, numbers_only=True), 1, bias=True)[0]
