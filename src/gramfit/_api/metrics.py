"""Errors of predictions."""

from collections.abc import Callable
from typing import Any

from gramfit._devices import Backend, compiled, run_within_memory
from gramfit._fusing.launch import fusable
from gramfit._inputs.arrays import choose_backend, is_labelled
from gramfit._inputs.coordinates import check_coordinates, coords_of, with_labels
from gramfit._inputs.frames import as_frame, check_indexes, column_names
from gramfit._inputs.kinds import NUMBERS, check_kinds
from gramfit._inputs.options import check_integer
from gramfit._inputs.problem import make_rows, read_numbers
from gramfit._model.inference import explained_share
from gramfit._model.publishing import per_problem
from gramfit._passes.operand import Operand
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile, count_rows
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.columns import column_spread
from gramfit._sums.finite import check_finite
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._types import Array, Data


def _pair_rows(y: Data, pred: Data, axis: int | None) -> tuple[Rows, tuple[int, ...]]:
    """Check a pair of arguments. The predictions take the place of the features."""
    frames = {"y": as_frame("y", y), "pred": as_frame("pred", pred)}
    check_indexes(frames)
    names = [None if frame is None else tuple(column_names(frame)) for frame in frames.values()]
    same_names = set(names[0] or ()) == set(names[1] or ())
    actual = read_numbers("y", y, frames["y"])
    guess = read_numbers("pred", pred, frames["pred"], names[0] if same_names else None)
    if NUMBERS not in (actual.kind, guess.kind):
        check_kinds(["`pred`"], [guess.kind], [actual.kind], "in `y`")
    shape = actual.shape
    if shape != guess.shape:
        raise ValueError(
            f"`y` has shape {shape} and `pred` has shape {guess.shape}, but they must be equal. "
            "Nothing is broadcast here; `a[:, 0]` makes a column a vector."
        )
    if not shape or 0 in shape:
        raise ValueError(f"`y` and `pred` must have rows, but their shape is {shape}.")
    if axis is not None:
        axis = check_integer("axis", axis, -len(shape), len(shape) - 1)
        actual, guess = actual.with_last(axis), guess.with_last(axis)
    elif shape[1:] == (1,):
        actual, guess = actual.indexed((..., 0)), guess.indexed((..., 0))
    elif len(shape) > 1:
        raise ValueError(
            f"`y` and `pred` have shape {shape}, so say which axis holds the rows: `axis=0` for "
            "(rows, targets), or `axis=-1` for (..., rows)."
        )
    batch, bk = actual.shape[:-1], choose_backend(None, actual, guess)
    return make_rows(
        bk, batch, Operand("pred", guess.array, guess.source), guess.mask, actual
    ), batch


def _gaps(tile: Tile, bk: Backend) -> Array:
    gaps = bk.floats(tile.y) - tile.x[0, ...]
    return gaps if tile.w is None else bk.keep_where(tile.w != 0, gaps)


@compiled
def _tile_sums(tile: Tile, unit: Array, *, squared: bool, bk: Backend) -> tuple[Array, Array]:
    gaps = _gaps(tile, bk) if unit is None else _gaps(tile, bk) / unit[:, None]
    total = bk.xp.vecdot(gaps, gaps) if squared else bk.xp.sum(bk.xp.abs(gaps), axis=-1)
    return total, count_rows(tile, bk)


@fusable
def _total_error(rows: Rows, unit: Array, *, squared: bool) -> tuple[Array, Array]:
    bk = rows.bk
    return reduce_tiles(
        rows,
        tile_grid(rows, 4, shared=True),
        lambda tile, ids: _tile_sums(tile, pick(unit, ids, bk), squared=squared, bk=bk),
    )


def _mean_error(rows: Rows, *, squared: bool) -> tuple[Array, Array, Array]:
    """Return the mean absolute or squared error, the unit that it is in, and the count of rows."""
    bk = rows.bk
    grid = tile_grid(rows, 4, shared=True)

    def mean(unit: Array) -> tuple[Array, Array]:
        total, count = _total_error(rows, unit, squared=squared)
        return total / bk.floats(count), bk.floats(count)

    error, count = mean(None)
    large = float(bk.limits.max) ** 0.9
    if bk.to_numpy((error < large) & (error > 1 / large)).all():
        return error, bk.full((1,), 1.0), count
    check_finite(rows)
    largest = reduce_tiles(
        rows, grid, lambda tile, _: bk.xp.max(bk.xp.abs(_gaps(tile, bk)), axis=-1), bk.xp.maximum
    )
    unit = power_of_two_above(largest, bk)
    return mean(unit)[0], unit, count


def _measure(y: Data, pred: Data, axis: Any, metric: Callable[[Rows], Array]) -> Array:
    if is_labelled(y) and is_labelled(pred) and set(y.dims) == set(pred.dims):
        pred = pred.transpose(*y.dims)
    check_coordinates({"y": y, "pred": pred})
    named = next(filter(is_labelled, (y, pred)), None)
    if named is not None and isinstance(axis, str):
        axis = named.get_axis_num(axis)
    rows, batch = _pair_rows(y, pred, axis)
    values = per_problem(
        run_within_memory(rows.bk, lambda bk: metric(rows._replace(bk=bk))), batch, rows.bk
    )
    if named is None or not batch:
        return values
    dims = [dim for dim in named.dims if dim != named.dims[axis]]
    return with_labels(values, dims, coords_of(named, dims), {})


def mean_squared_error(y: Data, pred: Data, axis: int | str | None = None) -> Array:
    """Return the mean of ``(y - pred)**2``.

    Parameters
    ----------
    y, pred : array, of equal shapes
        NaN is an error, and masked rows are left out.
    axis : int or str, optional
        The rows axis, or the name of an xarray dimension.
        It is needed unless the inputs are vectors or columns.

    Returns
    -------
    array, shaped like `y` without its rows axis

    Examples
    --------
    >>> import gramfit as gf
    >>> print(gf.mean_squared_error([1, 2], [1, 4]))
    2.0
    """

    def metric(rows: Rows) -> Array:
        error, unit, _ = _mean_error(rows, squared=True)
        return error * unit * unit

    return _measure(y, pred, axis, metric)


def root_mean_squared_error(y: Data, pred: Data, axis: int | str | None = None) -> Array:
    """Return the square root of `mean_squared_error`, which takes the same arguments.

    Returns
    -------
    array, shaped like `y` without its rows axis

    Examples
    --------
    >>> import gramfit as gf
    >>> print(gf.root_mean_squared_error([1, 2], [4, 5]))
    3.0
    """

    def metric(rows: Rows) -> Array:
        error, unit, _ = _mean_error(rows, squared=True)
        return rows.bk.xp.sqrt(error) * unit

    return _measure(y, pred, axis, metric)


def mean_absolute_error(y: Data, pred: Data, axis: int | str | None = None) -> Array:
    """Return the mean of ``abs(y - pred)``. The arguments are those of `mean_squared_error`.

    Returns
    -------
    array, shaped like `y` without its rows axis

    Examples
    --------
    >>> import gramfit as gf
    >>> print(gf.mean_absolute_error([1, 2], [1, 4]))
    1.0
    """

    def metric(rows: Rows) -> Array:
        error, unit, _ = _mean_error(rows, squared=False)
        return error * unit

    return _measure(y, pred, axis, metric)


def r2_score(y: Data, pred: Data, axis: int | str | None = None) -> Array:
    """Return 1 - RSS / TSS. The arguments are those of `mean_squared_error`.

    Returns
    -------
    array, shaped like `y` without its rows axis
        A constant `y` gives 1 if it is predicted exactly, and 0 if not.

    Examples
    --------
    >>> import gramfit as gf
    >>> print(gf.r2_score([1, 2, 3], [1, 2, 4]))
    0.5
    """

    def metric(rows: Rows) -> Array:
        error, unit, count = _mean_error(rows, squared=True)
        spread = column_spread(rows)
        ratio = unit / spread.scaling.units(rows.bk).y
        rss = rows.bk.xp.where(error == 0, error, error * count * ratio**2)
        return explained_share(rss, spread.squares, rows.bk)

    return _measure(y, pred, axis, metric)
