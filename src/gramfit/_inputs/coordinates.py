"""xarray's dimensions and coordinates: kept, compared and put back. xarray is never imported."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._inputs.arrays import is_labelled
from gramfit._inputs.shapes import Layout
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

    def rolling(self, coords: Coords) -> Dims:
        """Return the dimensions of a model with a window for each row, which has `coords`."""
        points = f"{self.rows}_new"
        order = (*(points if dim == self.rows else dim for dim in self.order), self.rows)
        return Dims(order, points, self.coords | coords, self.features)

    def before_rolling(self) -> Dims:
        """Undo `rolling`."""
        *order, rows = self.order
        return self._replace(
            order=tuple(rows if dim == self.rows else dim for dim in order), rows=rows
        )

    def widened(self, n_axes: int, name: str) -> Dims:
        """Name further leading axes, up to `n_axes` of batch."""
        extra = [f"{name}_{k}" if k else name for k in range(n_axes - len(self.batch))]
        return self._replace(order=(*extra, *self.order))


def _labels_of(index: Any) -> Any:
    """Return an index as an array. That of a stacked dimension has a field for each level."""
    if not hasattr(index, "levels"):
        return np.asarray(index)
    levels = [np.asarray(index.get_level_values(k)) for k in range(index.nlevels)]
    levels = [level.astype(str) if level.dtype.hasobject else level for level in levels]
    names = [str(k if name is None else name) for k, name in enumerate(index.names)]
    types = [(name, level.dtype) for name, level in zip(names, levels, strict=True)]
    return np.asarray(np.rec.fromarrays(levels, types))


def coords_of(array: Any, dims: Sequence[str]) -> Coords:
    """Return the coordinates that lie along `dims` alone."""
    stacked = {name for name, index in array.indexes.items() if hasattr(index, "levels")}
    return {
        name: (coord.dims, _labels_of(array.indexes[name]) if name in stacked else coord.values)
        for name, coord in array.coords.items()
        if coord.dims and set(coord.dims) <= set(dims) and (name in dims or name not in stacked)
    }


def with_labels(values: Array, dims: Sequence[str], coords: Coords, own: Mapping[str, Any]) -> Data:
    """Return a DataArray, unless the program has not imported xarray.

    `own` gives our further dimensions, with their labels or None. A name that is taken gains a _.
    """
    if (xarray := sys.modules.get("xarray")) is None:
        return values
    dims, coords, stacked = list(dims), dict(coords), {}
    for name, labels in own.items():
        while name in dims or name in coords:
            name += "_"
        dims.append(name)
        coords |= {} if labels is None else {name: ((name,), np.asarray(labels))}
    for name, (along, labels) in list(coords.items()):
        if labels.dtype.names:
            stacked[name] = [
                key + "_" * (key in coords or key in dims) for key in labels.dtype.names
            ]
            coords |= {
                new: (along, labels[key])
                for new, key in zip(stacked[name], labels.dtype.names, strict=True)
            }
            del coords[name]
    array = xarray.DataArray(values, dims=dims, coords=coords)
    return array.set_index(stacked) if stacked else array


def _check_equal(dim: str, first: tuple[str, Any], other: tuple[str, Any]) -> None:
    a, b = _labels_of(first[1]), _labels_of(other[1])
    if a.dtype.names or b.dtype.names:
        equal = a.dtype.names == b.dtype.names and a.tolist() == b.tolist()
    else:
        # A model file keeps objects, such as intervals, as text.
        as_text = {a.dtype.kind, b.dtype.kind} == {"O", "U"}
        equal = np.array_equal(*((a.astype(str), b.astype(str)) if as_text else (a, b)))
    if not equal:
        raise ValueError(
            f"{first[0]} and {other[0]} have different coordinates along {dim!r}, so their values "
            "may not match. Align them with `xr.align`, or pass `.values` to pair by position."
        )


def check_aligned(arguments: Mapping[str, Any], rows: str | None, known: Dims | None) -> None:
    """Refuse unequal coordinates among arguments and a model. A pandas index counts as `rows`."""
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
    check_aligned(arguments, next(iter(first.dims), None), None)
    for name, data in labelled.items():
        if [d for d in data.dims if d in first.dims] != [d for d in first.dims if d in data.dims]:
            raise ValueError(
                f"`{name}` has the dimensions {data.dims}, in another order than {first.dims}. "
                "Transpose it."
            )
