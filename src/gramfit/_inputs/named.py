"""xarray arguments, arranged by the names of their dimensions so that they pair by position."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from gramfit._inputs.arrays import as_host_array, as_values, is_dataset, is_labelled, refuse_dataset
from gramfit._inputs.coordinates import Dims, check_aligned, check_coordinates, coords_of
from gramfit._inputs.kinds import DATES, NUMBERS, check_dates_differ, kind_of_array
from gramfit._inputs.options import check_integer
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import find_layout
from gramfit._inputs.stored import is_lazy
from gramfit._passes.operand import as_days
from gramfit._types import Data

_KINDS = "_feature_kind"


class Arranged(NamedTuple):
    """Arguments that pair by position."""

    X: Data
    y: Data
    weights: Data
    groups: Data
    axis: Any
    dims: Dims | None = None


def by_feature_names(
    name: str, X: Data, schema: Schema | None
) -> tuple[Data, tuple[str, ...] | None]:
    """Name a DataArray's features by its last coordinate, and put them in a model's order."""
    if not is_labelled(X):
        return X, None
    X = _one_array(X, schema)
    if X.ndim < 2 or X.dims[-1] not in X.indexes:
        return X, None
    names = tuple(map(str, X.indexes[X.dims[-1]]))
    if schema is None or schema.columns is None:
        return X, names if len(set(names)) == len(names) else None
    if absent := [column for column in schema.names if column not in names]:
        raise ValueError(f"`{name}` lacks the features {absent[:20]} along {X.dims[-1]!r}.")
    same = list(names) == schema.names
    return X if same else X[..., [names.index(column) for column in schema.names]], names


def _one_array(X: Data, schema: Schema | None) -> Data:
    """Make each variable of a Dataset a feature. A model takes only those that it knows."""
    if not is_dataset(X):
        return X
    if schema is not None and schema.columns is not None:
        own = {str(name): name for name in X.data_vars}
        if absent := [column for column in schema.names if column not in own]:
            raise ValueError(f"`X` lacks the features {absent[:20]} among its variables.")
        X = X[[own[column] for column in schema.names]]
    kinds = [DATES if v.dtype == object else kind_of_array(v.data, v.dtype) for v in X.values()]
    if len(set(kinds)) == 1:
        return X.to_dataarray("feature").transpose(..., "feature")
    # One array holds one type, so each variable becomes plain numbers and keeps its kind aside.
    plain = {
        name: _as_numbers(str(name), variable, is_new=schema is None)
        for name, variable in X.items()
    }
    X = X.assign({name: numbers for name, (numbers, _) in plain.items()}).to_dataarray("feature")
    kinds = [kind for _, kind in plain.values()]
    if schema is not None and schema.origins:
        X = X - np.reshape(schema.origins, (-1, *[1] * (X.ndim - 1)))
    return X.assign_coords({_KINDS: ("feature", kinds)}).transpose(..., "feature")


def _as_numbers(name: str, variable: Any, *, is_new: bool) -> tuple[Any, str]:
    """Return a variable of a Dataset with dates as days and without units, and its kind."""
    kind = kind_of_array(variable.data, variable.dtype)
    if kind == NUMBERS and variable.dtype != object:
        return variable, kind
    values = as_values(f"X[{name!r}]", variable)
    if is_new and values.array.dtype.kind == "M":
        known = values.array[~np.isnat(values.array)]
        check_dates_differ(name, as_days(np.ptp(known)) if known.size else 0)
    numbers = as_days(values.array) if values.array.dtype.kind in "mM" else values.array
    return variable.copy(data=numbers), values.kind


def feature_kinds(X: Data) -> tuple[str, ...] | None:
    """Return the kind of each feature, if X was made from a Dataset of several kinds."""
    return (
        tuple(X.coords[_KINDS].values.tolist()) if is_labelled(X) and _KINDS in X.coords else None
    )


def _is_unnamed(data: Data) -> bool:
    return data.dims == tuple(f"dim_{k}" for k in range(data.ndim)) and not data.indexes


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
    return data.data if is_labelled(data) and is_lazy(data) and not feature_kinds(data) else data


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
    for name, data in (("y", y), ("weights", weights), ("groups", groups)):
        refuse_dataset(name, data)
    if is_labelled(y) and not (known or isinstance(axis, str)) and _is_unnamed(y):
        # Names that xarray made up say nothing of which axes belong together.
        y = y.data
    if not is_labelled(y):
        if isinstance(axis, str):
            raise TypeError(f"`axis` is the name {axis!r}, so `y` must be an xarray DataArray.")
        if not any(map(is_labelled, (X, weights, groups))):
            return Arranged(X, y, weights, groups, axis)
        check_coordinates({"X": X, "y": y, "weights": weights, "groups": groups})
        X = _unwrapped(by_feature_names("X", X, schema)[0])
        return Arranged(X, y, _unwrapped(weights), _unwrapped(groups), axis)

    X = _one_array(X, schema)
    rows = known.rows if known and known.rows in y.dims else _rows_dim(X, y, axis)
    check_aligned({"X": X, "y": y, "weights": weights, "groups": groups}, rows, known)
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
        weights = weights if is_array_api_obj(weights) else as_host_array(weights)
        weights = array_namespace(weights).moveaxis(weights, y.dims.index(rows), -1)
    y = _transposed(y, dims.batch, (rows,), whole=np.ndim(weights) > 1)
    return Arranged(X, y.data, weights, groups.data if is_labelled(groups) else groups, -1, dims)


def arranged_points(
    X: Data, groups: Data, known: Dims | None, schema: Schema
) -> tuple[Data, Data, Dims | None]:
    """Arrange new rows for a model. Also returns the dimensions of its predictions."""
    if not is_labelled(X):
        return X, _unwrapped(groups), known
    X = _one_array(X, schema)
    if known is None:
        check_coordinates({"X": X, "groups": groups})
        is_table = X.ndim == 2 or X.ndim == schema.n_columns == 1
        plain = Dims(X.dims[:1], X.dims[0], coords_of(X, X.dims[:1])) if is_table else None
        return _unwrapped(by_feature_names("X", X, schema)[0]), _unwrapped(groups), plain
    own = [dim for dim in X.dims if dim not in (*known.batch, known.features)]
    features = known.features
    if features not in X.dims:
        features = own.pop() if schema.n_columns > 1 and own and own[-1] != known.rows else None
    rows = known.rows if known.rows in own or not own else own[-1]
    X = X if rows in X.dims else X.expand_dims(rows)
    check_aligned({"X": X, "groups": groups}, rows, known)
    order = (
        *(dim for dim in own if dim != rows),
        *(rows if dim == known.rows else dim for dim in known.order),
    )
    dims = Dims(order, rows, known.coords | coords_of(X, order), features)
    return _unwrapped(_features_last(X, dims, schema)), _unwrapped(groups), dims


def laid_out(name: str, data: Data, X: Data, dims: Dims | None) -> Data:
    """Return a value for each of the points `X` as an array that has its axes in their order."""
    if not is_labelled(data):
        return data
    refuse_dataset(name, data)
    if dims is None:
        check_coordinates({"X": X, name: data})
        return data.compute().data
    check_aligned({name: data}, dims.rows, dims)
    if not set(data.dims) <= set(dims.order):
        raise ValueError(
            f"`{name}` has the dimensions {data.dims}, but the predictions have {dims.order}."
        )
    return _transposed(data, dims.order, (), whole=True).compute().data
