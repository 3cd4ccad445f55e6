"""Windows of rows, and the blocks from which their sums are made.

Rows are cut into blocks one window long. A window is then the end of one block and the start of
the next, so its sums are two running totals, and nothing is ever subtracted.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import as_slice
from gramfit._devices import Backend
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows, Subsets, Tile
from gramfit._passes.slabs import collect
from gramfit._types import Array, Indices, Selection

# What a slab knows of its design takes this many values for each row, however small a target is.
_LEAST_VALUES_PER_ROW = 32


class Blocks(NamedTuple):
    """Some blocks of one length. The last of a group may hold fewer rows."""

    order: Indices | None
    """The rows, group by group, or None if they are one group."""
    starts: Indices
    lengths: Indices
    follows: Any
    """Whether the block before is of the same group."""
    length: int

    def before(self) -> Blocks:
        """Return the block before each that has one."""
        return self._replace(starts=self.starts[self.follows] - self.length)

    @property
    def later(self) -> slice | Indices:
        """The blocks that have one before them."""
        return as_slice(np.flatnonzero(self.follows))

    def added_to_later(self, values: Array, extra: Array, bk: Backend) -> Array:
        """Add `extra` (..., later blocks, rows) to the start of `values` (..., blocks, rows)."""
        later = self.later
        if not isinstance(later, slice):
            spread = bk.full((*extra.shape[:-2], extra.shape[-1], len(self.starts)), 0.0)
            extra, later = bk.put_along(spread, later, extra.mT, -1).mT, slice(None)
        key = (..., later, slice(0, extra.shape[-1]))
        return bk.add_into(values, key, extra)

    @property
    def real(self) -> slice | Indices:
        """Which places of the flattened blocks hold a row."""
        if (self.lengths[:-1] == self.length).all():
            return slice(0, int(self.lengths.sum()))
        return np.flatnonzero(np.arange(self.length) < self.lengths[:, None])

    @property
    def row_numbers(self) -> Selection:
        """The rows, block by block."""
        if self.order is None:
            return range(self.starts[0], self.starts[-1] + self.lengths[-1])
        return self._padded_rows()[self.real]

    def _padded_rows(self) -> Indices:
        assert self.order is not None
        return self.order.take((self.starts[:, None] + np.arange(self.length)).ravel(), mode="clip")

    def read(self, rows: Rows, problems: range) -> Tile:
        """Return a tile whose rows have the two axes (blocks, length). Padding holds anything."""
        bk, size, first = rows.bk, len(self.starts) * self.length, int(self.starts[0])
        if self.order is None:
            tile = rows.read(problems, range(first, min(first + size, rows.n_rows)))
        else:
            tile = rows._replace(shuffle=self._padded_rows()).read(problems, range(size))

        def in_blocks(part: Array) -> Array:
            part, lead = bk.floats(part), part.shape[:-1]
            if part.shape[-1] < size:
                part = bk.xp.concat([part, bk.full((*lead, size - part.shape[-1]), 0.0)], axis=-1)
            return bk.xp.reshape(part, (*lead, len(self.starts), self.length))

        return map_fields(in_blocks, tile)


class Windows(NamedTuple):
    """One window for each row: it and the rows before it in its group, up to `length` in all."""

    groups: Subsets
    """They hold every row, and lie in their order. One group needs no `order`."""
    length: int

    @property
    def is_grouped(self) -> bool:
        """Whether there are several groups."""
        return len(self.groups.starts) > 1

    def blocks(self, most_rows: int) -> Iterator[Blocks]:
        """Yield all the blocks, about `most_rows` rows at a time."""
        order = self.groups.order if self.is_grouped else None
        short = self.groups._replace(lengths=np.minimum(self.groups.lengths, self.length))
        for ids in short.classes(roughly=False):
            first, lengths = self.groups.starts[ids], self.groups.lengths[ids]
            length = int(short.lengths[ids].max())
            counts = -(-lengths // length)
            places = length * (
                np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            )
            starts, held = np.repeat(first, counts) + places, np.repeat(lengths, counts) - places
            for k in range(0, len(starts), step := max(1, most_rows // length)):
                own = slice(k, k + step)
                yield Blocks(
                    order, starts[own], held[own].clip(max=length), places[own] > 0, length
                )

    def ending_on(self, row_numbers: Indices) -> Subsets:
        """Return the rows of some windows."""
        order, starts, lengths = self.groups
        places = np.arange(lengths.sum())
        if self.is_grouped:
            places[order] = places.copy()
        ends = places[row_numbers] + 1
        first = np.maximum(starts[np.searchsorted(starts, ends) - 1], ends - self.length)
        return Subsets(order if self.is_grouped else places, first, ends - first)

    def previous(self) -> Selection:
        """Return the row before each in its group, or -1."""
        order, starts, lengths = self.groups
        if not self.is_grouped:
            return range(-1, lengths[0] - 1)
        previous: Indices = np.empty_like(order)
        previous[order[1:]] = order[:-1]
        previous[order[starts]] = -1
        return previous


def in_windows(rows: Rows, windows: Windows, ids: Indices) -> Rows:
    """Make a problem of each of some windows, which are numbered by problem and then by row."""
    problems, ends = np.divmod(ids, rows.n_rows)
    return rows.select(problems).in_subsets(windows.ending_on(ends))


def flattened[Record](record: Record, n_problems: int, bk: Backend) -> Record:
    """Join the last two axes of each field, which are (problems or 1, windows)."""

    def flat(part: Array) -> Array:
        *lead, _, count = part.shape
        return bk.xp.reshape(
            bk.xp.broadcast_to(part, (*lead, n_problems, count)), (*lead, n_problems * count)
        )

    return map_fields(flat, record)


def over_windows[Record](
    rows: Rows, windows: Windows, each: int, function: Callable[[range, Blocks], Record]
) -> Record:
    """Make a record of every window of every problem. Each needs `each` values of memory."""
    n_rows, room = rows.n_rows, max(1, rows.bk.tile_elements // each)
    cuts = list(windows.blocks(min(room, rows.bk.tile_elements // _LEAST_VALUES_PER_ROW)))
    step = max(1, room // n_rows) if len(cuts) == 1 or windows.is_grouped else 1
    slabs: list[tuple[range, Blocks]] = []
    places: list[Selection] = []
    for blocks in cuts:
        ends = blocks.row_numbers
        for first in range(0, rows.n_problems, step):
            slabs.append((problems := range(first, min(first + step, rows.n_problems)), blocks))
            if isinstance(ends, range):
                places.append(range(first * n_rows + ends.start, problems[-1] * n_rows + ends.stop))
            else:
                places.append((np.array(problems)[:, None] * n_rows + ends).ravel())
    return collect(lambda slab: function(*slab), slabs, places, rows.bk)
