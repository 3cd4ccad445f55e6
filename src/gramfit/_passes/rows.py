"""The rows of a flat batch of problems, read one tile at a time."""

from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST, Backend, backend_of
from gramfit._passes.operand import Operand, View
from gramfit._passes.progress import Progress
from gramfit._passes.records import as_index
from gramfit._types import Array, Indices, Selection

# Targets on one X are worth a slab of their own once they hold this many values.
_SHARED_RUN_VALUES = 2**15
# Subsets whose lengths are within a factor of 2 ** (1 / 2) are padded to one length.
_CLASSES_PER_DOUBLING = 2
# This much padding in all costs less than the calls that further classes would make.
_FREE_PADDING = 2**16
LONG_SUBSET = 2048
_DOUBLINGS_PER_ROUGH_CLASS = 6


class Tile(NamedTuple):
    """A block of rows for B problems. A first axis of 1 in place of B is shared."""

    x: Array
    """(features, B, rows)"""
    y: Array
    """(B, rows), or None when there is no target."""
    w: Array
    """(B, rows), or None for all ones. A row of weight 0 may hold any values."""


def count_rows(tile: Tile, bk: Backend) -> Array:
    """Count the rows of a tile that are present: (B,)."""
    if tile.w is None:
        return bk.full((1,), tile.x.shape[-1], bk.int_dtype)
    return bk.xp.astype(bk.xp.sum(bk.floats(tile.w != 0), axis=-1), bk.int_dtype)


def used_by_any(w: Array, bk: Backend) -> Array:
    """Tell which rows some problem gives weight to: (B, m) -> (1, m)."""
    return bk.xp.sum(w.T, axis=-1)[None, :] != 0


def by_label(labels: Array) -> list[Selection]:
    """Return the places of each distinct label, in rising order."""
    order = np.argsort(labels, kind="stable")
    return list(np.split(order, np.flatnonzero(np.diff(labels[order])) + 1))


class Subsets(NamedTuple):
    """Gives problem i the rows `order[starts[i] : starts[i] + lengths[i]]`."""

    order: Array
    """On the host, or on the device that holds all the rows."""
    starts: Indices
    lengths: Indices

    def sample(self, size: int) -> Subsets:
        """Return up to `size` evenly spaced rows of each."""
        bk, lengths = backend_of(self.order), np.minimum(self.lengths, size)
        places = (
            np.minimum(np.arange(size), lengths[:, None] - 1)
            * (self.lengths // size).clip(1)[:, None]
        )
        order = self.order[bk.indices((self.starts[:, None] + places).ravel())]
        return Subsets(order, np.arange(len(lengths)) * size, lengths)

    def classes(self, *, roughly: bool) -> list[Selection]:
        """Sort the problems by length. For a pass, long ones need only be `roughly` alike."""
        doublings = np.log2(np.maximum(self.lengths, 1 + _FREE_PADDING // len(self.lengths)))
        labels = np.ceil(_CLASSES_PER_DOUBLING * doublings)
        if roughly:
            beyond = -1 - (doublings.max() - doublings) // _DOUBLINGS_PER_ROUGH_CLASS
            labels = np.where(self.lengths > LONG_SUBSET, beyond, labels)
        return by_label(labels)

    def positions(self, problems: range, places: Indices) -> tuple[Array, Array]:
        """Return row numbers (problems, places), and which are padding, or None if none is."""
        bk, which = backend_of(self.order), (slice(problems.start, problems.stop), None)
        starts, lengths = self.starts[which], self.lengths[which]
        is_whole, places = places.max() < lengths.min(), bk.indices(places)
        if is_whole:
            return self.order[bk.indices(starts) + places], None
        padding = places >= bk.indices(lengths)
        return self.order[bk.xp.where(padding, 0, bk.indices(starts) + places)], padding


class Category(NamedTuple):
    """Some features of an operand that are one category's indicators."""

    features: range
    codes: Indices
    """For each row: 1 + the place of its indicator, 0 if it has none, or -1 for a gap."""
    has_gaps: bool
    subsets: Subsets
    """The rows of each code from 0 up."""
    rest: Operand


class Rows(NamedTuple):
    """Where the rows of `n_problems` problems are, and which of them count."""

    bk: Backend
    n_problems: int
    n_rows: int
    x: View
    y: View | None = None
    w: View | None = None
    masks: tuple[View, ...] = ()
    """Booleans that are true where a row is absent."""
    gaps: tuple[str, ...] = ()
    """Those of "x", "y" and "w" in which NaN marks an absent row."""
    subsets: Subsets | None = None
    step: int = 1
    shuffle: Indices | None = None
    """The order in which to read each problem's rows."""
    origin: tuple[int, ...] = (0,)
    """Where these problems and rows start, if they are a partition of larger arrays."""
    progress: Progress | None = None
    unit_weights: bool = False
    """Whether every row that counts has a weight of 1."""
    fits_ones: bool = False
    """Whether y is read as 1, once its gaps are known."""

    @classmethod
    def of_tile(cls, tile: Tile, bk: Backend) -> Rows:
        """Return the rows that a tile holds."""
        x = Operand("X", bk.xp.permute_dims(tile.x, (1, 2, 0)), bk, has_features=True)
        operands = [x, *(None if a is None else Operand("y", a, bk) for a in tile[1:])]
        views: list[Any] = [each and View(each, range(each.count)) for each in operands]
        return cls(bk, max(len(view.ids) for view in views if view), x.n_rows, *views)

    @property
    def n_values(self) -> int:
        """The number of rows in all the problems."""
        return int(self.subsets.lengths.sum()) if self.subsets else self.n_problems * self.n_rows

    @property
    def needs_uploads(self) -> bool:
        """Whether a device's kernels can read these rows only once a tile has been copied there."""
        bk, views = self.bk, (self.x, self.y, self.w, *self.masks)
        if bk.on_host or not (bk.fusing and self.n_rows):
            return False
        return not all(bk.same_place(view.operand.source) for view in views if view)

    @property
    def weighted(self) -> bool:
        """Whether tiles may carry weights."""
        return bool(self.w or self.masks or self.gaps or self.subsets or not self.n_rows)

    @property
    def shares_x(self) -> bool:
        """Whether all problems have the same features."""
        return self.n_problems == 1 or (self.x.shared and self.subsets is None)

    @property
    def shares_design(self) -> bool:
        """Whether all problems have the same features and the same weights."""
        sources = (self.w, *self.masks, self.y if "y" in self.gaps else None)
        return self.shares_x and all(view is None or view.shared for view in sources)

    def select(self, ids: Selection) -> Rows:
        """Return the rows of some problems."""
        if isinstance(ids, range) and len(ids) == self.n_problems:
            return self
        subsets, n_rows = self.subsets, self.n_rows
        if subsets is not None:
            index = as_index(ids)
            subsets = Subsets(subsets.order, subsets.starts[index], subsets.lengths[index])
            n_rows = int(subsets.lengths.max())
        return self._replace(
            n_problems=len(ids),
            n_rows=n_rows,
            x=self.x.select(ids),
            y=self.y and self.y.select(ids),
            w=self.w and self.w.select(ids),
            masks=tuple(mask.select(ids) for mask in self.masks),
            subsets=subsets,
        )

    def distinct(self) -> tuple[Indices, Indices] | None:
        """Return the first of each set of problems with the same rows, and each problem's set.

        A grid of penalties repeats problems in this way. The result is None if none is repeated.
        """
        ids = [
            view.ids for view in (self.x, self.y, self.w, *self.masks) if view and not view.shared
        ]
        if self.subsets or self.n_problems == 1 or any(isinstance(own, range) for own in ids):
            return None
        keys = np.zeros(self.n_problems, np.intp)
        for own in ids:
            keys = np.unique(keys * (np.max(own) + 1) + own, return_inverse=True)[1]
        firsts = np.unique(keys, return_index=True)[1]
        ordered = np.sort(firsts)
        places = np.searchsorted(ordered, firsts)[keys]
        return (ordered, places) if len(firsts) < self.n_problems else None

    def only(self, row_numbers: Indices) -> Rows:
        """Give every problem the same few rows. Problems that share a design still do."""
        return self._replace(shuffle=row_numbers, n_rows=len(row_numbers))

    def in_subsets(self, subsets: Subsets) -> Rows:
        """Give each problem only some of the rows."""
        return self._replace(subsets=subsets, n_rows=int(subsets.lengths.max()))

    def without_features(self) -> Rows:
        """Return rows whose x is empty, and so is shared by all problems."""
        nothing = Operand("X", np.empty((self.x.operand.n_rows, 0)), HOST, has_features=True)
        return self._replace(x=View(nothing, range(1)))

    def sample(self, size: int) -> Rows:
        """Return `size` evenly spaced rows, or all if skipping would save nothing."""
        if self.n_rows <= 4 * size:
            return self._replace(progress=None) if self.progress else self
        if self.subsets is not None:
            return self._replace(progress=None).in_subsets(self.subsets.sample(size))
        return self._replace(n_rows=size, step=self.n_rows // size, progress=None)

    def classes(self, *, roughly: bool = True) -> list[Selection]:
        """Sort the problems into sets that are best worked together."""
        everything: list[Selection] = [range(self.n_problems)]
        if self.n_problems == 1:
            return everything
        if self.subsets is not None:
            return self.subsets.classes(roughly=roughly)
        is_worth_it = self.n_problems * self.n_rows >= _SHARED_RUN_VALUES * self.x.operand.count
        return (
            by_label(self.x.ids)
            if is_worth_it and not isinstance(self.x.ids, range)
            else everything
        )

    def read(self, problems: range, rows: range) -> Tile:
        """Return a tile, with every kind of absent row turned into a weight of 0."""
        bk, xp = self.bk, self.bk.xp
        if not self.n_rows:
            nothing = bk.full((1, 1), 0.0)
            return Tile(bk.full((self.x.operand.n_features, 1, 1), 0.0), nothing, nothing)
        index: slice | Indices = slice(
            rows.start * self.step, (rows.stop - 1) * self.step + 1, self.step
        )
        absent = []
        if self.shuffle is not None:
            index = self.shuffle[None, index]
        if self.subsets is not None:
            places = (
                np.arange(index.start, index.stop, index.step)
                if isinstance(index, slice)
                else index
            )
            index, padding = self.subsets.positions(problems, places)
            absent += [] if padding is None else [bk.indices(padding)]

        x = bk.operand(self.x.read(problems, index, bk))
        x = xp.permute_dims(x, (2, 0, 1)) if x.ndim == 3 else x[None, ...]
        y = self.y and bk.operand(self.y.read(problems, index, bk))
        target = bk.full(tuple(y.shape), 1.0) if y is not None and self.fits_ones else y
        if not (self.w or self.masks or self.gaps or absent):
            return Tile(x, target, None)

        w = self.w and bk.floats(self.w.read(problems, index, bk))
        for view in self.masks:
            mask = view.read(problems, index, bk)
            absent.append(xp.any(mask, axis=-1) if mask.ndim == 3 else mask)
        for name in self.gaps:
            gaps = xp.isnan({"x": x, "y": y, "w": w}[name])
            absent.append(xp.any(gaps, axis=0) if name == "x" else gaps)
        if w is not None:
            # A negative weight has to spoil the sums, which is where bad input is noticed.
            w = xp.where(w < 0, float("nan"), w)
        if absent:
            present = ~absent[0]
            for other in absent[1:]:
                present = present & ~other
            w = bk.floats(present) if w is None else bk.keep_where(present, w)
        return Tile(x, target, bk.floats(w != 0) if self.unit_weights else w)
