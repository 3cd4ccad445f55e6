"""Normalization."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gramfit._devices import HOST, Backend, backend_for_state, compiled, run_within_memory
from gramfit._fusing.launch import fusable
from gramfit._inputs.arrays import choose_backend
from gramfit._inputs.batches import broadcast_batches
from gramfit._inputs.coordinates import Dims, check_same_dims, coords_of
from gramfit._inputs.features import Features, read_features
from gramfit._inputs.frame_results import frame_like
from gramfit._inputs.frames import as_frame, column_names, is_category, is_series
from gramfit._inputs.options import check_choice, check_integer
from gramfit._inputs.problem import make_rows
from gramfit._inputs.schema import Schema
from gramfit._model.publishing import per_problem
from gramfit._passes.operand import Operand, View, broadcast_ids
from gramfit._passes.records import moved, pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import fill_tiles, tile_grid
from gramfit._sums.columns import Spread, column_range, column_spread
from gramfit._sums.finite import NotFiniteError, check_finite
from gramfit._types import Array, Data
from gramfit.kernels._algebra import nonzero
from gramfit.kernels.normalize import deviation


def _columns_as_targets(features: Features, bk: Backend) -> Rows:
    """Make each column a problem of its own, so that it has its own gaps."""
    values = features.values.with_last(-2)
    names = None if features.schema.columns is None else tuple(features.schema.names)
    columns = Operand(
        "X", values.array, values.source, batch_ends_in_columns=True, column_names=names
    )
    rows = make_rows(bk, columns.batch, columns, values.mask)
    return rows._replace(y=View.broadcast(columns, columns.batch)).without_features()


@fusable
def _deviation_of(spread: Spread, *, ddof: int, bk: Backend) -> Array:
    xp, freedom = bk.xp, bk.floats(spread.n_obs) - ddof
    unit = xp.where(spread.squares == 0, 1.0, spread.scaling.units(bk).y)
    return deviation(spread.squares, xp.where(freedom > 0, freedom, float("nan")), xp) * unit


def _mean_and_deviation(rows: Rows, ddof: int) -> tuple[Array, Array]:
    try:
        spread = column_spread(rows)
    except NotFiniteError as error:
        if not error.is_gap:
            raise
        spread = column_spread(rows._replace(gaps=("y",)))
    return spread.mean, _deviation_of(spread, ddof=ddof, bk=rows.bk)


def _least_and_range(rows: Rows) -> tuple[Array, Array]:
    bk, xp = rows.bk, rows.bk.xp
    low, high = column_range(rows)
    if not bk.to_numpy(xp.isfinite(high - low)).all():
        rows = rows._replace(gaps=("y",))
        low, high = column_range(rows)
        if bk.to_numpy((high >= low) & ~xp.isfinite(high - low)).any():
            check_finite(rows)
            raise ValueError("The range of a column of `X` overflows a float. Scale it down first.")
    low = xp.where(high >= low, low, float("nan"))
    return low, nonzero(high - low, xp)


@compiled
def _rescale(
    x: Array, out: Array, center: Array, scale: Array, *, inverse: bool, bk: Backend
) -> Array:
    steps = (
        [("multiply", scale), ("add", center)]
        if inverse
        else [("subtract", center), ("divide", scale)]
    )
    work = out if out.dtype == bk.dtype else bk.scratch_like(out, tuple(out.shape), "features")
    for operation, values in steps:
        x = work = bk.by_column(work, operation, x, values)
    return work if out.dtype == bk.dtype else bk.put(out, ..., bk.xp.astype(work, out.dtype))


@fusable
def _rescaled(rows: Rows, statistics: Any, *, inverse: bool, dtype: Any, order: Any) -> Array:
    bk, n_columns = rows.bk, rows.x.operand.n_features

    def fill(tile: Tile, problems: range, _: range, out: Array) -> Array:
        own = pick(statistics, problems, bk)
        if not bk.tracks_gradient:
            return _rescale(tile.x, out, *own, inverse=inverse, bk=bk)
        # Otherwise 0 times NaN would spoil the gradient of the statistics.
        x = bk.xp.where(is_gap := bk.xp.isnan(tile.x), 0.0, tile.x)
        return bk.xp.where(is_gap, float("nan"), _rescale(x, out, *own, inverse=inverse, bk=bk))

    return fill_tiles(rows, tile_grid(rows, n_columns), fill, n_columns, dtype, order)


def _batch_dims(features: Features) -> Dims | None:
    X = features.labelled
    if X is None or X.ndim < 3:
        return None
    return Dims(X.dims[:-1], X.dims[-2], coords_of(X, X.dims[:-2]))


@dataclass(frozen=True, eq=False)
class Scaler:
    """Statistics of training rows, by which any rows are scaled. Get one from `fit_scaler`.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit_scaler([1, 2, 3])
    <Scaler: center [2.], scale [1.]>
    """

    _bk: Backend
    _statistics: tuple[Array, Array]
    """The centre and the scale, each (features, B)."""
    _batch: tuple[int, ...]
    _schema: Schema
    _passed: tuple[str, ...] = ()
    """The categories of a frame, which pass through."""
    _dims: Dims | None = None

    @property
    def center(self) -> Array:
        """Each column's mean or minimum: (..., features)."""
        return per_problem(self._statistics[0], self._batch, self._bk)

    @property
    def scale(self) -> Array:
        """Each column's deviation or range, or 1 if it is constant: (..., features)."""
        return per_problem(self._statistics[1], self._batch, self._bk)

    def transform(self, X: Data) -> Data:
        """Return ``(X - center) / scale``.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features) or (rows,)
            A frame's columns are matched by name. NaN stays NaN.

        Returns
        -------
        array or frame
            Of the shape, kind and float type of `X`.

        Examples
        --------
        >>> import gramfit as gf
        >>> gf.fit_scaler([1, 2, 3]).transform([5])
        array([3.])
        """
        return self._apply(read_features(X, self._schema), inverse=False)

    def inverse_transform(self, X: Data) -> Data:
        """Return ``X * scale + center``, which undoes `transform` and takes the same shapes.

        Examples
        --------
        >>> import gramfit as gf
        >>> gf.fit_scaler([1, 2, 3]).inverse_transform([3])
        array([5.])
        """
        return self._apply(read_features(X, self._schema._replace(kinds=None)), inverse=True)

    def _apply(self, features: Features, *, inverse: bool) -> Data:
        home = backend_for_state(features.values.source, self._bk)
        features = features._replace(values=features.values.for_work_on(home))
        values, frame = features.values, features.frame
        check_same_dims(self._dims, _batch_dims(features))
        batch = broadcast_batches(
            {f"`X` of shape {features.given_shape}": values.shape[:-2], "the scaler": self._batch}
        )
        names = () if frame is None or is_series(frame) else column_names(frame)
        if (
            extra := sorted({*names} - {*self._schema.names, *self._passed})
            if len(names) > self._schema.n_columns
            else []
        ):
            raise ValueError(
                f"`X` has columns that the scaler was not fitted on: {extra}. Drop them."
            )

        def job(bk: Backend, x: Operand) -> Array:
            rows = make_rows(bk, batch, x)
            statistics = pick(
                moved(self._statistics, self._bk, bk), broadcast_ids(self._batch, batch), bk
            )
            options = {"dtype": values.float_type, "order": features.memory_order}
            out = _rescaled(rows, statistics, inverse=inverse, **options)
            out = bk.xp.reshape(bk.xp.permute_dims(out, (1, 2, 0)), (*batch, *values.shape[-2:]))
            return out[..., 0] if len(features.given_shape) == 1 and frame is None else out

        out = values.source.publish(features.transformed(home, job))
        if frame is not None and not batch:
            return frame_like(frame, out, features.table.names)  # type: ignore[union-attr]
        if features.labelled is not None and features.labelled.shape == out.shape:
            return features.labelled.copy(deep=False, data=out).drop_attrs(deep=False)
        if values.mask is None:
            return out
        return np.ma.array(
            out, mask=np.broadcast_to(values.mask.reshape(features.given_shape), out.shape).copy()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Scaler._restore, (
            moved(self._statistics, self._bk, HOST),
            self._batch,
            self._schema,
            self._passed,
            self._dims,
        )

    @staticmethod
    def _restore(*state: Any) -> Scaler:
        return Scaler(HOST, *state)

    def __repr__(self) -> str:
        return f"<Scaler: center {self.center}, scale {self.scale}>"


def _read(X: Data) -> Features:
    """Read the columns that hold numbers or dates."""
    frame = as_frame("X", X)
    if frame is not None and not is_series(frame):
        numbers = [j for j, series in enumerate(frame.iter_columns()) if not is_category(series)]
        if 0 < len(numbers) < frame.shape[1]:
            return read_features(frame[:, numbers].to_native(), numbers_only=True)._replace(
                frame=frame
            )
    return read_features(X, numbers_only=True)


def _fit(features: Features, method: str, ddof: int, backend: str | None) -> Scaler:
    values, frame = features.values, features.frame
    passed = () if frame is None else tuple({*column_names(frame)} - {*features.schema.names})
    if 0 in values.shape:
        raise ValueError(f"`X` has shape {features.given_shape}, so there are no rows to measure.")
    *batch, _, n_columns = values.shape

    def job(bk: Backend) -> tuple[Array, Array]:
        rows = _columns_as_targets(features, bk)
        center, scale = _mean_and_deviation(rows, ddof) if method == "z" else _least_and_range(rows)
        return bk.xp.reshape(center, (-1, n_columns)).T, bk.xp.reshape(scale, (-1, n_columns)).T

    bk = choose_backend(backend, values)
    return Scaler(
        bk,
        run_within_memory(bk, job),
        tuple(batch),
        features.schema,
        passed,
        _batch_dims(features),
    )


def fit_scaler(
    X: Data, method: Literal["z", "minmax"] = "z", ddof: int = 1, *, backend: str | None = None
) -> Scaler:
    """Measure each column, so that new rows can be scaled as these are.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features) or (rows,)
        Features or a target. NaN and masked values are left out of the statistics. A frame's
        categories pass through unchanged.
    method : {"z", "minmax"}
        Scale by the mean and standard deviation, or by the minimum and range.
    ddof : int, default 1
        The variance divides by `rows - ddof`. scikit-learn's `StandardScaler` uses 0.
    backend : str, optional
        Where to measure, as for `fit`.

    Returns
    -------
    Scaler

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit_scaler([10, 20, 50], "minmax").transform([30])
    array([0.5])
    """
    method_name = check_choice("method", method, ("z", "minmax"))
    return _fit(_read(X), method_name, check_integer("ddof", ddof, 0), backend)


def normalize_z(X: Data, ddof: int = 1, *, backend: str | None = None) -> Data:
    """Give each column a mean of 0 and a standard deviation of 1.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features) or (rows,)
        A constant column becomes 0, and NaN stays NaN.
    ddof : int, default 1
        The variance divides by `rows - ddof`.
    backend : str, optional
        Where to measure, as for `fit`.

    Returns
    -------
    array or frame
        Of the shape, kind and float type of `X`.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.normalize_z([10, 20, 30])
    array([-1.,  0.,  1.])
    """
    features = _read(X)
    return _fit(features, "z", check_integer("ddof", ddof, 0), backend)._apply(
        features, inverse=False
    )


def normalize_minmax(X: Data, *, backend: str | None = None) -> Data:
    """Make each column run from 0 to 1.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features) or (rows,)
        A constant column becomes 0, and NaN stays NaN.
    backend : str, optional
        Where to measure, as for `fit`.

    Returns
    -------
    array or frame
        Of the shape, kind and float type of `X`.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.normalize_minmax([10, 20, 50])
    array([0.  , 0.25, 1.  ])
    """
    features = _read(X)
    return _fit(features, "minmax", 0, backend)._apply(features, inverse=False)
