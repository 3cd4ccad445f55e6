"""Some problems of a batch, by position or by label."""

import math
import numbers
from typing import Any, Literal

import numpy as np

from gramfit._inputs.coordinates import Dims
from gramfit._inputs.labels import kind_of, places_among, plain_array
from gramfit._inputs.shapes import Layout
from gramfit._model.fitted import Fitted
from gramfit._passes.records import as_array

By = Literal["either", "label", "position"]
"""How a key is read: by `model[key]`, `model.loc[key]` or `model.iloc[key]`."""


def _targets_axis(fitted: Fitted) -> int | None:
    has_several = len(fitted.targets or ()) > 1
    return (
        len(fitted.batch) - 1 - (fitted.groups is not None or fitted.previous is not None)
        if has_several
        else None
    )


def axis_labels(fitted: Fitted) -> list[Any]:
    """Return the labels along each axis of the batch, or None for one that has none."""
    labels: list[Any] = [None] * len(fitted.batch)
    for axis, dim in enumerate(fitted.dims.batch if fitted.dims else ()):
        labels[axis] = fitted.dims.coords.get(dim, (None, None))[1]  # type: ignore[union-attr]
    if (at := _targets_axis(fitted)) is not None:
        labels[at] = np.array(fitted.targets)
    return labels if fitted.groups is None else [*labels[:-1], fitted.groups]


def _place_of(label: Any, labels: Any) -> int:
    """Return where a label is, or -1."""
    if labels is None or isinstance(label, slice) or label is ...:
        return -1
    keys = [labels[name] for name in labels.dtype.names] if labels.dtype.names else [labels]
    label = label.item() if isinstance(label, np.void) else label
    parts = label if isinstance(label, tuple) else (label,)
    if len(parts) != len(keys) or any(np.ndim(part) for part in parts):
        return -1
    matches = np.ones(len(labels), bool)
    for key, part in zip(keys, parts, strict=True):
        if key.dtype.kind == "M" and isinstance(part, str):
            matches &= np.datetime_as_string(key, "auto") == part
        else:
            wanted = plain_array(
                [
                    key.dtype.type(part)
                    if key.dtype.kind == "f" and isinstance(part, float)
                    else part
                ]
            )
            matches &= places_among(key.astype(str) if key.dtype.hasobject else key, wanted) == 0
    return int(np.argmax(matches)) if matches.any() else -1


def _ambiguous(number: int, labels: Any, what: str) -> KeyError:
    return KeyError(
        f"{number} is both the label of one {what} and the position of another, "
        f"{labels.item(number)!r}. Write `model.loc[{number}]` for the label, or "
        f"`model.iloc[{number}]` for the position."
    )


def _position(fitted: Fitted, axis: int, labels: Any, item: Any, by: By) -> int | slice:
    """Read one item of a key."""
    if isinstance(item, slice):
        ends = (item.start, item.stop)
        is_labelled = by == "label" and ends != (None, None)
        if is_labelled or not all(isinstance(end, numbers.Integral | None) for end in ends):
            raise TypeError(f"A slice of a model goes by position, but this one is {item}.")
        return item
    is_integer = isinstance(item, numbers.Integral) and not isinstance(item, np.timedelta64)
    if is_integer and (by == "position" or labels is None):
        return int(item)
    if by == "position":
        raise TypeError(f"`iloc` takes integers and slices, but it was given {item!r}.")
    is_targets = axis == _targets_axis(fitted)
    place = _place_of(str(item) if is_integer and is_targets else item, labels)
    if is_integer and by == "either":
        is_groups = fitted.groups is not None and axis == len(fitted.batch) - 1
        is_other = -len(labels) <= item < len(labels) and place not in (-1, item % len(labels))
        if is_other and (is_groups or is_targets):
            raise _ambiguous(int(item), labels, "group" if is_groups else "target")
        if not (is_groups and kind_of(labels) == "numbers"):
            return int(item)
    if place < 0:
        raise KeyError(
            f"Axis {axis} of the batch has no label {item!r}. For a position, use `model.iloc`."
        )
    return place


def _positions(fitted: Fitted, key: Any, by: By) -> list[int | slice]:
    """Return an integer or a slice for each axis."""
    labels, n_axes = axis_labels(fitted), len(fitted.batch)
    if by == "label" and (index := [own for own in fitted.row_keys if own.kind[0] == "index"]):
        values, codes = index[0].coded()
        if len(index) > 1 or len(values) < len(codes):
            raise KeyError("The rows have no single, unique index. Select with `model.iloc`.")
        labels[-1] = values[codes]
    items = list(key) if isinstance(key, tuple) else [key]
    if by == "label" or (by == "either" and not isinstance(key, numbers.Integral)):
        for axis in reversed(range(n_axes)):
            if (place := _place_of(key, labels[axis])) >= 0:
                return [place if k == axis else slice(None) for k in range(n_axes)]
    at = next((k for k, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (n_axes - len(items) + (at < len(items)))
    if len(items) > n_axes:
        raise IndexError(
            f"The batch has shape {fitted.batch}, so it cannot take the index {key!r}."
        )
    return [_position(fitted, axis, labels[axis], item, by) for axis, item in enumerate(items)]


def _dims_left(dims: Dims, items: list[int | slice]) -> Dims:
    index = dict(zip(dims.batch, items, strict=False))
    gone = {dim for dim, item in index.items() if not isinstance(item, slice)}
    coords = {
        name: (left, values[tuple(map(index.__getitem__, along))])
        for name, (along, values) in dims.coords.items()
        if (left := tuple(dim for dim in along if dim not in gone))
    }
    return dims._replace(order=tuple(dim for dim in dims.order if dim not in gone), coords=coords)


def indexed(fitted: Fitted, key: Any, by: By = "either") -> Fitted:
    """Return the state of the problems that `key` names."""
    items = _positions(fitted, key, by)
    ids = np.arange(math.prod(fitted.batch)).reshape(fitted.batch)[(*items, ...)]
    if not ids.size:
        raise IndexError(f"The index {key!r} picks no problem of a batch of shape {fitted.batch}.")
    part = fitted.select(ids.ravel())._replace(batch=ids.shape)
    if (axis := _targets_axis(fitted)) is not None:
        part = part._replace(
            targets=tuple(np.atleast_1d(np.array(fitted.targets)[items[axis]]).tolist())
        )
    if fitted.groups is not None:
        last = items.pop()
        part = part._replace(groups=fitted.groups[last] if isinstance(last, slice) else None)
    if fitted.previous is not None:
        kept = np.arange(len(fitted.previous))[items[-1]]
        places = np.full(len(fitted.previous) + 1, -1)
        places[kept] = np.arange(kept.size).reshape(kept.shape)
        part = part._replace(
            previous=places[as_array(fitted.previous)[kept]] if kept.ndim else None,
            row_keys=tuple(key.at(kept) for key in fitted.row_keys if kept.ndim),
        )
    if fitted.dims is not None:
        return part.with_dims(_dims_left(fitted.dims, items))
    if fitted.layout.axis is not None:
        before = [
            isinstance(item, slice) for item in items[: fitted.layout.axis % (len(items) + 1)]
        ]
        n_after = sum(isinstance(item, slice) for item in items) - sum(before)
        target_axes = n_after if fitted.layout.target_axes and any(before) else 0
        axis = -1 - n_after if target_axes else sum(before)
        part = part._replace(layout=Layout(axis if n_after else None, False, target_axes))
    return part
