"""How the engine's results reach the user: with the batch in front, and with labels."""

import math
import sys
from collections.abc import Callable

from gramfit._devices import Backend, backend_of
from gramfit._inputs.coordinates import Dims, with_labels
from gramfit._model.fitted import Fitted
from gramfit._passes.records import as_index, copied, pick
from gramfit._types import Array, Data

_SLAB_PROBLEMS = 4096
_FEW_TERMS = 8


def _by_slabs(
    part: Callable[[range], Array], step: int, batch: tuple[int, ...], bk: Backend
) -> Array:
    """Store `part(ids)`, which is (..., problems), for each slab of the batch: (*batch, ...)."""
    count = math.prod(batch)
    with bk.scope(0):
        like = part(range(1))
        out = bk.empty((count, *like.shape[:-1]), like.dtype)

        def store(first: int) -> None:
            values = part(ids := range(first, min(first + step, count)))
            if like.ndim != 2 or like.shape[0] > _FEW_TERMS:
                bk.put(out, (as_index(ids), ...), bk.xp.moveaxis(values, -1, 0))
                return
            # A transposing copy is slow when its inner loop is so short.
            for k in range(like.shape[0]):
                bk.put(out, (as_index(ids), k), values[k, :])

        bk.map(store, range(0, count, step))
        out = bk.xp.reshape(out, (*batch, *like.shape[:-1]))
    return bk.publish(out)


def _slab_size(width: int, bk: Backend) -> int:
    # A kernel makes no temporaries.
    each = (2 if bk.fusing else 8) * max(1, width)
    return max(_SLAB_PROBLEMS, bk.tile_elements // each) if bk.mutable else sys.maxsize


def per_problem(values: Array, batch: tuple[int, ...], bk: Backend) -> Array:
    """Return the engine's (..., 1 or B) as the user's (*batch, ...), in memory of its own."""
    xp, rest = bk.xp, tuple(values.shape[:-1])
    if batch and values.shape[-1] > (step := _slab_size(math.prod(rest), bk)):
        return _by_slabs(lambda ids: pick(values, ids, bk), step, batch, bk)
    with bk.scope():
        if batch:
            values = xp.broadcast_to(values, (*rest, math.prod(batch)))
            values = xp.permute_dims(values, (len(rest), *range(len(rest))))
        values = xp.reshape(copied(values, bk), (*batch, *rest))
    return bk.publish(values)


def in_slabs(compute: Callable[[Fitted], Array], fitted: Fitted) -> Array:
    """Compute a statistic as the user's (*batch, ...). A large batch is worked a slab at a time."""
    bk, step = fitted.bk, _slab_size(fitted.basis.size, fitted.bk)
    if math.prod(fitted.batch) > step:
        return _by_slabs(lambda ids: compute(fitted.select(ids)), step, fitted.batch, bk)
    with bk.scope():
        values = compute(fitted.whole())
    return per_problem(values, fitted.batch, bk)


def labelled(values: Array, fitted: Fitted, dims: Dims | None, *trailing: str) -> Data:
    """Name the axes of results (*batch, *trailing), if y was a DataArray."""
    if dims is None or fitted.bk.tracks_gradient:
        return values
    own = {} if fitted.groups is None else {"group": fitted.groups}
    every = ["intercept"] * fitted.basis.intercept + fitted.terms if trailing else []
    names = {"term": every[int(fitted.basis.intercept) :], "row": every, "column": every}
    own |= {name: names.get(name) for name in trailing}
    return with_labels(backend_of(values).to_numpy(values), dims.batch, dims.coords, own)
