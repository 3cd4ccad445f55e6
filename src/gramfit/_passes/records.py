"""Operations on records: named tuples of arrays whose last axis runs over problems.

A last axis of length 1 is shared by every problem, and a field that is None holds 0 throughout,
or 1 if the record names it in `ones_if_absent`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from gramfit._devices import Backend
from gramfit._types import Array, Indices, Selection


def _with_absent_filled(arrays: tuple[Any, ...], ones: bool) -> tuple[Any, ...]:
    given = [array for array in arrays if array is not None]
    if len(given) in (0, len(arrays)):
        return arrays

    def filled(array: Array) -> Array:
        xp = array_namespace(array)
        return (xp.ones_like if ones else xp.zeros_like)(array[..., :1])

    filler = map_fields(filled, given[0])
    return tuple(filler if array is None else array for array in arrays)


def map_fields[Record](function: Callable[..., Any], first: Record, *others: Any) -> Record:
    """Apply `function` to the matching arrays of several records."""
    if isinstance(first, tuple):
        groups: Iterable[tuple[Any, ...]] = zip(first, *others, strict=True)
        if others:
            ones, names = getattr(first, "ones_if_absent", ()), getattr(first, "_fields", first)
            groups = [
                _with_absent_filled(g, bool(ones) and n in ones)
                for g, n in zip(groups, names, strict=True)
            ]
        fields = [map_fields(function, *group) for group in groups]
        rebuilt: Any = first._make(fields) if hasattr(first, "_make") else tuple(fields)
    elif first is None:
        rebuilt = None
    else:
        rebuilt = function(first, *others)
    return rebuilt  # type: ignore[no-any-return]


def batch_length(record: Any) -> int:
    """Return the number of problems that a record holds."""
    if isinstance(record, tuple):
        return max([batch_length(field) for field in record if field is not None], default=1)
    return int(record.shape[-1]) if getattr(record, "ndim", 0) else 1


def as_index(ids: Selection) -> slice | Indices:
    """Return a selection in the form that arrays take."""
    return slice(ids.start, ids.stop) if isinstance(ids, range) else ids


def as_array(ids: Selection) -> Indices:
    """Spell out a selection. NumPy would walk through a range one number at a time."""
    return np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids


def pick[Record](record: Record, ids: Selection, bk: Backend) -> Record:
    """Return the record of some problems."""
    index = as_index(ids)
    return map_fields(lambda a: a if a.shape[-1] == 1 else bk.take(a, index, -1), record)


def pick_repeating[Record](record: Record, ids: Selection, bk: Backend) -> Record:
    """Do what `pick` does, where a field that is shorter than the batch repeats itself."""
    last = ids[-1] if isinstance(ids, range) else ids.max()
    places = functools.cache(lambda n: as_array(ids) % n)

    def field(array: Array) -> Array:
        return pick(array, places(array.shape[-1]) if 1 < array.shape[-1] <= last else ids, bk)

    return map_fields(field, record)


def moved[Record](record: Record, source: Backend, target: Backend) -> Record:
    """Return a record on another backend."""
    if target.same_place(source):
        return record
    return map_fields(lambda array: target.receive(array, source), record)


def copied(array: Array, bk: Backend) -> Array:
    """Return a copy in C order."""
    return bk.put(bk.empty(tuple(array.shape), array.dtype), ..., array)


def _spread(array: Array, count: int, bk: Backend) -> Array:
    return bk.xp.broadcast_to(array, (*array.shape[:-1], count))


def join[Record](
    parts: Sequence[Record], counts: Sequence[int], bk: Backend, *, same_if_shared: bool = False
) -> Record:
    """Join the records of consecutive runs of problems.

    `same_if_shared` promises that a field which one run shares is the same in every run.
    """
    if len(parts) == 1:
        return parts[0]

    def concat(*arrays: Array) -> Array:
        if same_if_shared and arrays[0].shape[-1] < counts[0]:
            return arrays[0]
        spread = [_spread(a, count, bk) for a, count in zip(arrays, counts, strict=True)]
        return bk.xp.concat(spread, axis=-1)

    return map_fields(concat, *parts)


def join_classes[Record](
    parts: Sequence[Record], classes: Sequence[Selection], bk: Backend
) -> Record:
    """Join the records of sets of problems that may interleave, into the problems' own order."""
    joined = join(parts, [len(ids) for ids in classes], bk)
    if all(isinstance(ids, range) for ids in classes):
        in_order = all(a[-1] < b[0] for a, b in itertools.pairwise(classes))
    else:
        in_order = len(parts) == 1 and bool((np.diff(classes[0]) > 0).all())
    return joined if in_order else pick(joined, np.argsort(np.concatenate(classes)), bk)


def patch[Record](record: Record, ids: Indices, part: Record, count: int, bk: Backend) -> Record:
    """Replace some of `count` problems. The arrays of `record` may be overwritten."""
    if len(ids) == count:
        return part

    visited: set[int] = set()

    def write(old: Array, new: Array) -> Array:
        if old is new:
            return old
        # Two fields may be one array, though their replacements differ.
        is_repeated = id(old) in visited
        visited.add(id(old))
        if is_repeated or old.shape[-1] < count:
            old = copied(_spread(old, count, bk), bk)
        return bk.put_along(old, ids, _spread(new, len(ids), bk), -1)

    return map_fields(write, record, part)


def pairs_merged[Record](
    record: Record, count: int, merged: Callable[[Record, Record], Record], bk: Backend
) -> Record:
    """Merge problems 0 and 1, 2 and 3 and so on. The last of an odd count stays as it is."""
    pairs = merged(*(pick(record, np.arange(k, count - count % 2, 2), bk) for k in (0, 1)))
    return (
        join([pairs, pick(record, range(count - 1, count), bk)], [count // 2, 1], bk)
        if count % 2
        else pairs
    )


def padded(array: Array, length: int, axis: int, bk: Backend) -> Array:
    """Lengthen one axis with zeros."""
    shape = list(array.shape)
    shape[axis] = length - shape[axis]
    return bk.xp.concat([array, bk.full(tuple(shape), 0.0)], axis=axis) if shape[axis] else array
