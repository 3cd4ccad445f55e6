"""Labels, as in groups and categories, turned into integer codes."""

import contextlib
import datetime
import itertools
import numbers
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST, Backend
from gramfit._inputs.arrays import from_objects, is_missing
from gramfit._passes.rows import Subsets
from gramfit._types import Array, Indices

_KINDS = {"U": "text", "S": "bytes", "M": "dates", "m": "durations"}


class Coded(NamedTuple):
    """The distinct labels, and each row's place among them, or -1 if it has none."""

    labels: Any
    codes: Array
    """On the host, unless labels on a device were all present. None if those are sorted already."""
    orders: tuple[Any, ...] = ()
    """For each key, its labels in their declared order, or None if they sort."""

    @property
    def has_gaps(self) -> bool:
        """Whether some row has no label."""
        return isinstance(self.codes, np.ndarray) and self.codes.min(initial=0) < 0


def kind_of(labels: Any) -> str:
    """Name the kind of an array of labels. Labels of different kinds never match."""
    if labels.dtype.names:
        return ", ".join(f"{key} ({kind_of(labels[key])})" for key in labels.dtype.names)
    return _KINDS.get(labels.dtype.kind, "numbers")


def code_objects(values: list[Any]) -> Coded:
    """Code Python values by hashing. The labels are a list, in order of first appearance."""
    places = dict.fromkeys(values, -1)
    labels = [label for label in places if not is_missing(label)]
    places.update(zip(labels, range(len(labels)), strict=True))
    return Coded(labels, np.fromiter(map(places.__getitem__, values), np.intp, len(values)))


def plain_array(labels: list[Any]) -> Any:
    """Return distinct labels as an array that needs no pickle, and keeps them distinct."""
    kinds = set(map(type, labels))

    def all_are(kind: Any) -> bool:
        return all(issubclass(one, kind) for one in kinds)

    if kinds and (
        all_are(datetime.date | np.datetime64) or all_are(datetime.timedelta | np.timedelta64)
    ):
        return from_objects("groups", np.fromiter(labels, object))[0]
    if all_are(numbers.Real | np.bool_):
        exact = [label.item() if isinstance(label, np.generic) else label for label in labels]
        for dtype in (None, np.int64, np.uint64):
            with contextlib.suppress(OverflowError):
                array = np.array(exact, dtype)
                if array.dtype != object and array.tolist() == exact:
                    return array
    elif all_are(str) or len(kinds) == 1:
        # Intervals, periods and the like are known by their text.
        texts = list(map(str, labels))
        if len({text.rstrip("\0") for text in texts}) == len(texts):
            return np.array(texts)
    raise TypeError(
        "`groups` must hold labels of one kind (text, numbers or dates) that one array can tell "
        f"apart, but it holds {', '.join(sorted(kind.__name__ for kind in kinds))}. "
        "Convert them to text."
    )


def sorted_labels(coded: Coded) -> Coded:
    """Turn a list of labels into a sorted array."""
    labels = plain_array(coded.labels)
    order = np.argsort(labels)
    return Coded(labels[order], np.append(np.argsort(order), -1)[coded.codes])


def code_array(values: Any) -> Coded:
    """Code a vector of labels. The labels come back as a sorted array."""
    kind = values.dtype.kind
    if kind in "OUT":
        return sorted_labels(code_objects(values.tolist()))
    is_whole = kind in "iu" and values.size
    if is_whole and (span := int(values.max()) - int(low := values.min())) < 4 * values.size:
        # Marking is several times quicker than sorting.
        offsets = values.astype(np.intp, copy=False)
        offsets = offsets - low.astype(np.intp) if low else offsets
        seen = np.zeros(span + 1, bool)
        # A sample often shows that the labels leave no number out.
        for part in (offsets[::64], offsets):
            seen[part] = True
            if seen.all():
                break
        labels = np.flatnonzero(seen).astype(values.dtype) + low
        return Coded(labels, offsets if seen.all() else (np.cumsum(seen) - 1)[offsets])
    labels = np.unique(values)
    if kind not in "fmM":
        return Coded(labels, np.searchsorted(labels, values))
    labels = labels[~np.isnan(labels)]
    return Coded(labels, np.where(np.isnan(values), -1, np.searchsorted(labels, values)))


def places_among(labels: Any, known: Any) -> Indices:
    """Return the place of each label among known ones, or -1."""
    if labels.dtype.kind == known.dtype.kind and len(known) and kind_of(labels) == kind_of(known):
        common = np.promote_types(labels.dtype, known.dtype)
        labels, known, order = labels.astype(common), known.astype(common), np.argsort(known)
        places = order[np.searchsorted(known[order], labels).clip(max=len(known) - 1)]
        return np.asarray(np.where(known[places] == labels, places, -1), np.intp)
    # NumPy would compare mixed numbers as floats, which merges large integers.
    same_kind = kind_of(labels) == kind_of(known)
    place = {label: k for k, label in enumerate(known.tolist())} if same_kind else {}
    return np.array([place.get(label, -1) for label in labels.tolist()], dtype=np.intp)


def declared_order(labels: Any, orders: tuple[Any, ...]) -> Indices:
    """Return the order of sorted labels, if some of their keys declare one."""
    if all(order is None for order in orders):
        return np.arange(len(labels))
    keys = [labels[name] for name in labels.dtype.names] if labels.dtype.names else [labels]
    ranks = [
        np.unique(key, return_inverse=True)[1]
        if order is None
        else places_among(key, order) % (len(order) + 1)
        for key, order in zip(keys, orders, strict=True)
    ]
    return np.lexsort(ranks[::-1])


def all_labels(a: Any, b: Any, orders: tuple[Any, ...] = ()) -> Any:
    """Return the union of two arrays of labels of one kind, in order."""
    if a.dtype.kind == b.dtype.kind:
        both = np.union1d(a, b)
    else:
        both = np.sort(plain_array(list({*a.tolist(), *b.tolist()})))
    return both[declared_order(both, orders)]


def subsets_by_code(codes: Array, n_codes: int, bk: Backend = HOST) -> Subsets:
    """Give each code its rows, in their order. Those with the code -1 are left out."""
    order, counts = bk.order_by_code(codes, n_codes)
    return Subsets(order, np.cumsum(counts)[:-1], counts[1:])


def united_orders(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the declared orders of two chunks as one, with the second's new labels last."""

    def united(ours: Any, theirs: Any) -> Any:
        if ours is None or theirs is None:
            return theirs if ours is None else ours
        return np.concatenate([ours, theirs[places_among(theirs, ours) < 0]])

    return tuple(itertools.starmap(united, itertools.zip_longest(a, b)))
