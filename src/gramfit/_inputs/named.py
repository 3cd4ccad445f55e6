"""xarray arguments, matched by the names of their dimensions. xarray is never imported here."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gramfit._inputs.arrays import is_dask, is_labelled
from gramfit._inputs.options import check_integer
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import Layout, find_layout
from gramfit._types import Array, Data

Coords = dict[str, tuple[tuple[str, ...], Any]]
"""The dimensions and the values of each coordinate."""


class Dims(NamedTuple):
    """The dimensions of y, and the coordinates of those that make the batch."""

    order: tuple[str, ...]
    rows: str
    coords: Coords
    features: str | None = None
    """The dimension of X that holds several features."""

    @property
    def batch(self) -> tuple[str, ...]:
        """The dimensions that hold problems."""
        return tuple(dim for dim in self.order if dim != self.rows)

    @property
    def layout(self) -> Layout:
        """Where the rows lie."""
        axis = self.order.index(self.rows) - len(self.order)
        return Layout(None if axis == -1 else axis)

    def widened(self, n_axes: int, name: str) -> "Dims":
        """Name further leading axes, up to `n_axes` of batch."""
        extra = [f"{name}_{k}" if k else name for k in range(n_axes - len(self.batch))]
        return self._replace(order=(*extra, *self.order))


class Arranged(NamedTuple):
    """Arguments that pair by position."""

    X: Data
    y: Data
    weights: Data
    groups: Data
    axis: Any
    dims: Dims | None = None


def coords_of(array: Any, dims: Sequence[str]) -> Coords:
    """Return the coordinates that lie along `dims` alone."""
    return {
        name: (coord.dims, coord.values)
        for name, coord in array.coords.items()
        if set(coord.dims) <= set(dims)
        and coord.dims
        and not hasattr(array.indexes.get(name), "levels")
    }


def with_labels(values: Array, dims: Sequence[str], coords: Coords) -> Data:
    """Return a DataArray, unless the program has not imported xarray."""
    xarray = sys.modules.get("xarray")
    return values if xarray is None else xarray.DataArray(values, dims=tuple(dims), coords=coords)


def _check_equal(dim: str, first: tuple[str, Any], other: tuple[str, Any]) -> None:
    if not np.array_equal(np.asarray(first[1]), np.asarray(other[1])):
        raise ValueError(
            f"{first[0]} and {other[0]} have different coordinates along {dim!r}, so their values "
            "may not match. Align them with `xr.align`, or pass `.values` to pair by position."
        )


def _check_aligned(arguments: Mapping[str, Any], rows: str | None, known: Dims | None) -> None:
    seen = {
        name: ("the model", values)
        for name, (dims, values) in (known.coords if known else {}).items()
        if dims == (name,)
    }
    for name, data in arguments.items():
        indexes = (
            {d: data.indexes[d] for d in data.dims if d in data.indexes}
            if is_labelled(data)
            else {}
        )
        if rows and not is_labelled(data) and hasattr(data, "iloc"):
            indexes = {rows: data.index}
        for dim, index in indexes.items():
            _check_equal(dim, seen.setdefault(dim, (f"`{name}`", index)), (f"`{name}`", index))


def check_same_dims(a: Dims | None, b: Dims | None) -> None:
    """Raise unless two batches have the same dimensions and coordinates, where both have any."""
    if a and b and a.batch != b.batch:
        raise ValueError(f"One part has the dimensions {a.batch}, and the other has {b.batch}.")
    for dim in set(a.batch) & set(a.coords) & set(b.coords) if a and b else ():
        _check_equal(dim, ("One part", a.coords[dim][1]), ("the other", b.coords[dim][1]))  # type: ignore[union-attr]


def check_coordinates(arguments: Mapping[str, Any]) -> None:
    """Refuse DataArrays that would be paired wrongly by position."""
    if not any(map(is_labelled, arguments.values())):
        return
    labelled = {name: data for name, data in arguments.items() if is_labelled(data)}
    first = next(iter(labelled.values()))
    _check_aligned(arguments, next(iter(first.dims), None), None)
    for name, data in labelled.items():
        if [d for d in data.dims if d in first.dims] != [d for d in first.dims if d in data.dims]:
            raise ValueError(
                f"`{name}` has the dimensions {data.dims}, in another order than {first.dims}. "
                "Transpose it."
            )


def by_feature_names(
    name: str, X: Data, schema: Schema | None
) -> tuple[Data, tuple[str, ...] | None]:
    """Name a DataArray's features by its last coordinate, and put them in a model's order."""
    if not is_labelled(X):
        return X, None
    X = _one_array(X)
    if X.ndim < 2 or X.dims[-1] not in X.indexes:
        return X, None
    names = tuple(map(str, X.indexes[X.dims[-1]]))
    if schema is None or schema.columns is None or schema.n_columns == len(names) == 1:
        return X, names if len(set(names)) == len(names) else None
    if absent := [column for column in schema.names if column not in names]:
        raise ValueError(f"`{name}` lacks the features {absent[:20]} along {X.dims[-1]!r}.")
    same = list(names) == schema.names
    return X if same else X[..., [names.index(column) for column in schema.names]], names


def _one_array(X: Data) -> Data:
    """Make each variable of a Dataset a feature."""
    if not hasattr(X, "data_vars"):
        return X
    if len({variable.dtype.kind in "mMO" and variable.dtype for variable in X.values()}) > 1:
        raise TypeError("`X` is a Dataset that mixes dates with others. Convert them to numbers.")
    return X.to_dataarray("feature").transpose(..., "feature")


def _transposed(
    array: Any, lead: Sequence[str], last: Sequence[str], *, whole: bool = False
) -> Any:
    """Order dimensions as `lead` and `last`. Those that it lacks get a length of 1 where needed."""
    start = next((k for k, dim in enumerate(lead) if dim in array.dims or whole), len(lead))
    wanted = (*lead[start:], *last)
    absent = [dim for dim in wanted if dim not in array.dims]
    return array.drop_vars(absent, errors="ignore").expand_dims(absent).transpose(*wanted)


def _unwrapped(data: Data) -> Data:
    """Expose the Dask array under a DataArray, so that it stays chunked."""
    return data.data if is_labelled(data) and is_dask(getattr(data, "data", None)) else data


def _features_last(X: Any, dims: Dims, schema: Schema | None) -> Data:
    arranged = _transposed(X, dims.batch, (dims.rows, dims.features or "feature"))
    if dims.features is None and schema is None and isinstance(X.name, str):
        arranged = arranged.assign_coords(feature=[X.name])
    return by_feature_names("X", arranged, schema)[0]


def _rows_dim(X: Data, y: Any, axis: Any) -> str:
    if isinstance(axis, str):
        if axis not in y.dims:
            raise ValueError(f"`axis` is {axis!r}, but the dimensions of `y` are {y.dims}.")
        return axis
    if axis is not None:
        return str(y.dims[check_integer("axis", axis, -y.ndim, y.ndim - 1)])
    if not is_labelled(X):
        layout = find_layout(tuple(np.shape(X)) or (1,), y.shape, None)
        return str(y.dims[0 if layout.column else -1])
    shared = [dim for dim in y.dims if dim in X.dims]
    if len(shared) != 1:
        raise ValueError(
            f"`X` has the dimensions {X.dims} and `y` has {y.dims}. They must share the one that "
            'holds the rows, and if they share several, name it, as in `axis="time"`.'
        )
    return str(shared[0])


def arranged(
    X: Data,
    y: Data,
    weights: Data,
    groups: Data,
    axis: Any,
    known: Dims | None = None,
    schema: Schema | None = None,
) -> Arranged:
    """Arrange arguments by the dimensions of y, with its rows last. Others pass through.

    `known` and `schema` are those of a model, or of earlier chunks.
    """
    if not is_labelled(y) or hasattr(y, "data_vars"):
        if isinstance(axis, str):
            raise TypeError(f"`axis` is the name {axis!r}, so `y` must be an xarray DataArray.")
        if not any(map(is_labelled, (X, weights, groups))):
            return Arranged(X, y, weights, groups, axis)
        check_coordinates({"X": X, "y": y, "weights": weights, "groups": groups})
        X = _unwrapped(by_feature_names("X", X, schema)[0])
        return Arranged(X, y, _unwrapped(weights), _unwrapped(groups), axis)

    X = _one_array(X)
    rows = known.rows if known and known.rows in y.dims else _rows_dim(X, y, axis)
    _check_aligned({"X": X, "y": y, "weights": weights, "groups": groups}, rows, known)
    kept = tuple(known.batch) if known else ()
    own = [dim for dim in X.dims if dim not in (*y.dims, *kept)] if is_labelled(X) else []
    features = known.features if known and known.features in own else next(reversed(own), None)
    order = (*(dim for dim in own if dim != features), *y.dims)
    if known:
        order = (
            *(dim for dim in order if dim not in (*kept, rows)),
            *(rows if dim == known.rows else dim for dim in known.order),
        )
    dims = Dims(order, rows, {}, features)
    dims = dims._replace(coords=(known.coords if known else {}) | coords_of(y, dims.batch))

    for name, data in {"X": X, "weights": weights, "groups": groups}.items():
        allowed = {"X": (*order, features), "weights": order, "groups": (rows,)}[name]
        if is_labelled(data) and not ({rows} if name == "X" else set()) <= set(data.dims) <= set(
            allowed
        ):
            raise ValueError(
                f"`{name}` has the dimensions {data.dims}, which do not fit those of `y`, "
                f"{y.dims}, with the rows along {rows!r}."
            )
    if is_labelled(X):
        X = _features_last(X, dims, schema)
        dims = dims._replace(coords=coords_of(X, dims.batch) | dims.coords)
    if is_labelled(weights):
        is_vector = weights.dims == (rows,)
        weights = _transposed(weights, dims.batch, (rows,), whole=not is_vector).data
    elif np.ndim(weights) == y.ndim > 1:
        weights = array_namespace(weights).moveaxis(weights, y.dims.index(rows), -1)
    y = _transposed(y, dims.batch, (rows,), whole=np.ndim(weights) > 1)
    return Arranged(X, y.data, weights, groups.data if is_labelled(groups) else groups, -1, dims)


def arranged_points(
    X: Data, groups: Data, known: Dims | None, schema: Schema
) -> tuple[Data, Data, Dims | None]:
    """Arrange new rows for a model. Also returns the dimensions of its predictions."""
    if not is_labelled(X):
        return X, _unwrapped(groups), known
    X = _one_array(X)
    if known is None:
        check_coordinates({"X": X, "groups": groups})
        plain = Dims(X.dims[:1], X.dims[0], coords_of(X, X.dims[:1])) if 0 < X.ndim < 3 else None
        return _unwrapped(by_feature_names("X", X, schema)[0]), _unwrapped(groups), plain
    own = [dim for dim in X.dims if dim not in (*known.batch, known.features)]
    features = known.features
    if features not in X.dims:
        features = own.pop() if schema.n_columns > 1 and own and own[-1] != known.rows else None
    rows = known.rows if known.rows in own or not own else own[-1]
    X = X if rows in X.dims else X.expand_dims(rows)
    _check_aligned({"X": X, "groups": groups}, rows, known)
    order = (
        *(dim for dim in own if dim != rows),
        *(rows if dim == known.rows else dim for dim in known.order),
    )
    dims = Dims(order, rows, known.coords | coords_of(X, order), features)
    return _unwrapped(_features_last(X, dims, schema)), _unwrapped(groups), dims
