"""The moments of every window, about a row that it holds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gramfit._basis.gram_plan import MomentPairs, moment_pairs
from gramfit._basis.terms import Basis, as_slice
from gramfit._devices import Backend, stop_if_abandoned
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.slabs import collect
from gramfit._passes.windows import Blocks, Windows
from gramfit._sums.design import design_of
from gramfit._sums.moments import Moments
from gramfit._sums.qr import padded
from gramfit._sums.rounding import SummationError, sequential_error
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import finite_or_zero, nonzero

Record = TypeVar("Record")

_RUN = 16
_SLABS_PER_TILE = 2


class Sums(NamedTuple):
    """Sums over windows, whose last two axes are (problems or 1, windows)."""

    center: Array
    y_center: Array
    products: Array | None
    """The distinct entries of the Gram matrix, the count of rows, and the weights' logarithms."""
    targets: Array
    """Each term times y, then y times y."""


def _pairs(basis: Basis) -> MomentPairs:
    return moment_pairs(basis, repeats=basis.intercept and not (basis.flags or basis.chosen))


def running_error(length: int) -> SummationError:
    """Return the rounding of running totals over windows of this length."""
    return SummationError(sequential_error(_RUN * (2 + length.bit_length())), may_repeat=0.0)


def _running(values: Array, bk: Backend) -> Array:
    """Return running totals along the last axis. `values` may be overwritten.

    Each short run is one product with a triangle of ones. That is quicker than a library's
    cumulative sum, and rounds far less.
    """
    xp, (*lead, length) = bk.xp, values.shape
    if length <= 2 * _RUN:
        return xp.cumulative_sum(values, axis=-1)
    runs = xp.reshape(padded(values, length + -length % _RUN, -1, bk), (-1, _RUN))
    before = _running(xp.reshape(xp.sum(runs, axis=-1), (math.prod(lead), -1)), bk)
    runs, key = xp.reshape(runs, (*before.shape, _RUN)), (slice(None), slice(1, None), 0)
    runs = bk.compute_into(runs, key, "add", runs[key], before[:, :-1])
    totals = xp.matmul(xp.reshape(runs, (-1, _RUN)), bk.constant(np.tri(_RUN).T))
    return xp.reshape(totals, (*lead, -1))[..., :length]


def _first_present(values: Array, w: Array | None, bk: Backend) -> Array:
    if w is None:
        return values[..., 0]
    xp, shape = bk.xp, np.broadcast_shapes(values.shape, w.shape)
    at = xp.broadcast_to(xp.argmax(bk.floats(w != 0), axis=-1)[..., None], (*shape[:-1], 1))
    return finite_or_zero(
        xp.take_along_axis(xp.broadcast_to(values, shape), at, axis=-1)[..., 0], xp
    )


def _totals(
    tile: Tile, center: Array, y_center: Array, basis: Basis, bk: Backend, *, gram: bool, logs: bool
) -> list[Array]:
    """Return running totals within blocks: for the targets, and with `gram` for the products."""
    xp, length = bk.xp, tile.y.shape[-1]
    # Padding to whole runs costs less here than once the values have multiplied.
    tile = map_fields(
        lambda a: padded(a, length + -length % _RUN * (length > 2 * _RUN), -1, bk), tile
    )
    shape = (*center.shape[1:], tile.y.shape[-1])

    def flat(part: Array, n_lead: int) -> Array:
        lead = part.shape[:n_lead]
        return xp.reshape(
            xp.broadcast_to(part, (*lead, *shape)), (*lead, shape[0] * shape[1], shape[2])
        )

    rows = Tile(flat(tile.x, 1), None, None if tile.w is None else flat(tile.w, 0))
    scaling = Scaling(xp.reshape(center, (center.shape[0], shape[0] * shape[1])), y_center)
    terms = xp.reshape(design_of(rows, scaling, basis, bk).columns, (basis.size, *shape))
    y = tile.y - y_center[..., None]
    y = y if tile.w is None else bk.keep_where(tile.w != 0, y) * xp.sqrt(tile.w)
    targets = bk.scratch((basis.size + 1, *y.shape), "target")
    targets = bk.compute_into(targets, (slice(0, -1), ...), "multiply", terms, y)
    totals = [_running(bk.compute_into(targets, (-1, ...), "multiply", y, y), bk)]
    if gram:
        left, right, _ = _pairs(basis)
        products = bk.scratch((len(left) + 1 + logs, *shape), "left terms")
        for k, (i, j) in enumerate(zip(left.tolist(), right.tolist(), strict=True)):
            products = bk.compute_into(products, (k, ...), "multiply", terms[i, ...], terms[j, ...])
        products = bk.put(
            products, (len(left), ...), 1.0 if tile.w is None else bk.floats(tile.w != 0)
        )
        if logs:
            products = bk.put(products, (-1, ...), xp.log(nonzero(tile.w, xp)))
        totals.append(_running(products, bk))
    return [total[..., :length] for total in totals]


def _window_sums(rows: Rows, problems: range, blocks: Blocks, basis: Basis, *, gram: bool) -> Sums:
    bk, xp, tile = rows.bk, rows.bk.xp, blocks.read(rows, problems)
    tile = tile._replace(x=tile.x[: basis.n_features, ...])
    center, y_center = (_first_present(a, tile.w, bk) for a in (tile.x, tile.y))
    if not basis.centred:
        center, y_center = xp.zeros_like(center), xp.zeros_like(y_center)
    options = {"gram": gram, "logs": rows.w is not None}
    totals = _totals(tile, center, y_center, basis, bk, **options)
    if blocks.follows.any() and blocks.length > 1:
        later, before = (
            as_slice(np.flatnonzero(blocks.follows)),
            blocks.before().read(rows, problems),
        )
        backwards = map_fields(lambda a: xp.flip(a[..., 1:], axis=-1), before)
        backwards = backwards._replace(x=backwards.x[: basis.n_features, ...])
        ends = _totals(
            backwards,
            bk.take(center, later, -1),
            bk.take(y_center, later, -1),
            basis,
            bk,
            **options,
        )
        for k, end in enumerate(ends):
            if not isinstance(later, slice):
                spread = bk.full((*end.shape[:2], blocks.length - 1, len(blocks.starts)), 0.0)
                end = bk.put_along(spread, later, end.mT, -1).mT
            key = (..., later if isinstance(later, slice) else slice(None), slice(0, -1))
            totals[k] = bk.compute_into(
                totals[k], key, "add", totals[k][key], xp.flip(end, axis=-1)
            )

    def by_window(part: Array) -> Array:
        lead = part.shape[:-2]
        part = xp.broadcast_to(part, (*lead, len(blocks.starts), blocks.length))
        return bk.take(
            xp.reshape(part, (*lead, len(blocks.starts) * blocks.length)), blocks.real, -1
        )

    sums = Sums(center[..., None], y_center[..., None], totals[1] if gram else None, totals[0])
    return map_fields(by_window, sums)


def as_moments(sums: Sums, basis: Basis, bk: Backend) -> tuple[Moments, Scaling, Array | None]:
    """Unpack sums whose problems and windows are one axis. Also returns the weights' logarithms."""
    assert sums.products is not None
    xp, (left, _, layout) = bk.xp, _pairs(basis)
    gram = xp.reshape(bk.take(sums.products, layout), (basis.size, basis.size, -1))
    n_obs = xp.astype(sums.products[len(left), :], bk.int_dtype)
    logs = sums.products[-1, :] if sums.products.shape[0] > len(left) + 1 else None
    return (
        Moments(gram, sums.targets[:-1, :], sums.targets[-1, :], n_obs),
        Scaling(sums.center, sums.y_center),
        logs,
    )


def flattened(record: Record, n_problems: int, bk: Backend) -> Record:
    """Join the last two axes of each field, which are (problems or 1, windows)."""

    def flat(part: Array) -> Array:
        *lead, _, count = part.shape
        return bk.xp.reshape(
            bk.xp.broadcast_to(part, (*lead, n_problems, count)), (*lead, n_problems * count)
        )

    return map_fields(flat, record)


def over_windows(
    rows: Rows,
    windows: Windows,
    basis: Basis,
    finish: Callable[[Sums, Selection], Record],
    *,
    gram: bool = True,
) -> Record:
    """Make a record of every window of every problem, by `finish(sums, last rows)` on each slab."""
    bk, n_rows = rows.bk, rows.n_rows
    room = max(
        1, bk.tile_elements // _SLABS_PER_TILE // (basis.size + 1) // (basis.size if gram else 1)
    )
    slabs: list[Any] = []
    places: list[Selection] = []
    step, cuts = max(1, room // n_rows), [(b, b.row_numbers) for b in windows.blocks(room)]
    for first in range(0, rows.n_problems, step):
        problems = range(first, min(first + step, rows.n_problems))
        for blocks, ends in cuts:
            slabs.append((problems, blocks, ends))
            if isinstance(ends, range):
                places.append(range(first * n_rows + ends.start, problems[-1] * n_rows + ends.stop))
            else:
                places.append((np.array(problems)[:, None] * n_rows + ends).ravel())

    def of_slab(slab: tuple[range, Blocks, Selection]) -> Record:
        stop_if_abandoned()
        return finish(_window_sums(rows, *slab[:2], basis, gram=gram), slab[2])

    return collect(of_slab, slabs, places, bk)
