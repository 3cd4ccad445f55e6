"""Working a large batch a slab at a time, in threads where the backend has them."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gramfit._devices import Backend
from gramfit._passes.records import as_index, copied, join_classes, map_fields
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import batch_last
from gramfit.kernels._cholesky import SMALL_MATRIX

# A slab's matrices stay in cache, and its whole-array steps are long enough to hide their calls.
_SLABS_PER_TILE = 4
_FEWEST_PROBLEMS = 640


def _cut(ids: Selection, size: int, multiple: int = 1) -> list[Selection]:
    """Cut into nearly equal runs of at most `size`, as many as `multiple` divides if several."""
    n_runs = -(-len(ids) // size)
    if n_runs <= 1:
        return [ids]
    size = -(-len(ids) // (-(-n_runs // multiple) * multiple))
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _room_for(like: Array, count: int, bk: Backend) -> Array:
    """Make an empty field. Large matrices are each kept in one piece, as libraries want them."""
    if like.ndim == 3 and like.shape[1] > SMALL_MATRIX:
        return batch_last(bk.empty((count, *like.shape[:-1]), like.dtype), bk.xp)
    return bk.empty((*like.shape[:-1], count), like.dtype)


def map_slabs[Record](
    function: Callable[[Selection], Record],
    classes: Sequence[Selection],
    elements_each: int | Callable[[Selection], int],
    bk: Backend,
) -> Record:
    """Compute a record for all problems, a slab at a time so that temporaries stay bounded.

    Each class lists problems in rising order, and no slab mixes classes. A problem needs about
    `elements_each` values of working memory, which may depend on its class. With 0,
    all go in one slab.
    """

    def size(ids: Selection) -> int:
        room = bk.tile_elements // max(
            1, elements_each(ids) if callable(elements_each) else elements_each
        )
        return max(1, room // _SLABS_PER_TILE, min(room, _FEWEST_PROBLEMS))

    if len(classes) == 1 and (not elements_each or len(classes[0]) <= size(classes[0])):
        return function(classes[0])
    slabs = [slab for ids in classes for slab in _cut(ids, size(ids), bk.thread_count())]
    ends = itertools.accumulate(map(len, slabs), initial=0)
    places = slabs if len(classes) > 1 else list(itertools.starmap(range, itertools.pairwise(ends)))
    return collect(function, slabs, places, bk)


def collect[Record](
    function: Callable[[Any], Record],
    slabs: Sequence[Any],
    places: Sequence[Selection],
    bk: Backend,
) -> Record:
    """Compute a record for each slab, and put its problems in their `places` in one batch."""
    # With fewer slabs than threads, the threads are better spent inside each slab.
    run = (
        bk.map if len(slabs) >= bk.thread_count() else lambda f, items: [f(item) for item in items]
    )
    if not bk.mutable:
        return join_classes(run(function, slabs), places, bk)

    # Each slab is stored as soon as it is done, so that the results exist only once.
    count, lock = sum(map(len, places)), threading.Lock()
    results: list[Record] = []

    def widened(out: Array, _: Array) -> Array:
        return (
            out
            if out.shape[-1] == count
            else copied(bk.xp.broadcast_to(out, (*out.shape[:-1], count)), bk)
        )

    def store(task: tuple[Any, Selection]) -> None:
        part, place = function(task[0]), as_index(task[1])
        with lock:
            if not results:
                results.append(map_fields(lambda a: _room_for(a, count, bk), part))
            # A slab may bring a field that the earlier ones left out.
            results[0] = room = map_fields(widened, results[0], part)
        filled = map_fields(lambda out, a: bk.put_along(out, place, a, -1), room, part)
        if not bk.on_host:
            # Some libraries write to a copy. Those of the host have threads, and write in place.
            results[0] = filled

    run(store, list(zip(slabs, places, strict=True)))
    return results[0]
