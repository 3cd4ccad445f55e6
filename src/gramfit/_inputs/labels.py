"""Labels, as in groups and categories, turned into integer codes on the host."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from gramfit._inputs.arrays import from_objects, is_missing
from gramfit._types import Indices


class Coded(NamedTuple):
    """The distinct labels, and each row's place among them, or -1 if it has none."""

    labels: Any
    codes: Indices


def code_objects(values: list[Any]) -> Coded:
    """Code Python values by hashing. The labels are a list, in order of first appearance."""
    places = dict.fromkeys(values, -1)
    labels = [label for label in places if not is_missing(label)]
    places.update(zip(labels, range(len(labels)), strict=True))
    return Coded(labels, np.fromiter(map(places.__getitem__, values), np.intp, len(values)))


def _sorted_objects(name: str, values: list[Any]) -> Coded:
    labels, codes = code_objects(values)
    array = np.array(labels, dtype=object)
    n_text = sum(isinstance(label, str) for label in labels)
    if any(isinstance(label, datetime.date) for label in labels):
        array = from_objects(name, array)
    elif n_text in (0, len(labels)):
        array = np.array(labels)
    if array.dtype == object or array.ndim != 1:
        kinds = ", ".join(sorted({type(label).__name__ for label in labels}))
        raise TypeError(
            f"`{name}` must hold labels of one kind (text, numbers or dates), but it holds "
            f"{kinds}. Convert them to text."
        )
    distinct, places = np.unique(array, return_inverse=True)
    return Coded(distinct, np.append(places, -1)[codes])


def code_array(name: str, values: Any) -> Coded:
    """Code a vector of labels. The labels come back as a sorted array."""
    kind = values.dtype.kind
    if kind in "OUT":
        return _sorted_objects(name, values.tolist())
    if kind in "iu" and values.size and int(values.max()) - int(values.min()) < 4 * values.size:
        # Counting is several times quicker than sorting.
        low = values.min()
        offsets = np.subtract(values, low, dtype=np.intp, casting="unsafe")
        seen = np.bincount(offsets) > 0
        return Coded(
            np.flatnonzero(seen).astype(values.dtype) + low, (np.cumsum(seen) - 1)[offsets]
        )
    labels = np.unique(values)
    if kind not in "fmM":
        return Coded(labels, np.searchsorted(labels, values))
    labels = labels[~np.isnan(labels)]
    return Coded(labels, np.where(np.isnan(values), -1, np.searchsorted(labels, values)))


def order_by_code(codes: Indices, n_codes: int) -> tuple[Indices, Indices, Indices]:
    """Sort rows by code, stably. Returns the order, and where each code starts and its length."""
    counts = np.bincount(codes + 1, minlength=n_codes + 1)
    # Packing the row into the key allows a plain sort, which is far quicker than a stable argsort.
    bits = len(codes).bit_length()
    if bits + n_codes.bit_length() < 63:
        keys = (codes << bits) | np.arange(len(codes))
        keys.sort()
        order = keys & ((1 << bits) - 1)
    else:
        order = np.argsort(codes, kind="stable")
    return order, np.cumsum(counts)[:-1], counts[1:]
