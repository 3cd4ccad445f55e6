"""Reading blocks from a user's array without ever copying the whole of it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST, Backend, strides_of
from gramfit._passes.records import as_index
from gramfit._types import Array, Indices, Selection


def as_days(times: Any) -> Any:
    """Convert NumPy dates to days since 1970, and durations to days. NaT becomes NaN."""
    unit, _ = np.datetime_data(times.dtype)
    if unit in ("Y", "M"):
        times = times.astype(f"{times.dtype.kind}8[D]")
    if times.dtype.kind == "M":
        times = times - np.datetime64(0, "D")
    # Whole days and the rest convert separately, so that every unit gives the same number.
    day = np.timedelta64(1, "D")
    rest = times % day
    return (times - rest) / day + rest.astype("m8[ns]") / day


@dataclass(frozen=True)
class Columns:
    """A table (rows, columns) whose columns are separate vectors, as a data frame's often are."""

    vectors: tuple[Any, ...]
    n_rows: int
    dtype: Any
    """The float type that holds them all."""
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        """The shape that the joined array would have."""
        return self.n_rows, len(self.vectors)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if len(self.vectors) == 1:
            return np.array(self.vectors[0][:, None], dtype or self.dtype, copy=copy)
        return np.array(self.vectors, dtype or self.dtype).reshape(self.shape[::-1]).T


def column_of(table: Any, j: int) -> Any:
    """Return one column of an array (rows, columns), or of `Columns`."""
    return table.vectors[j] if isinstance(table, Columns) else table[:, j]


class StoredArrays(NamedTuple):
    """The memory of an operand, as a kernel reads it."""

    arrays: tuple[Array, ...]
    """One array (*problems, rows, ...), or one for each column of a frame."""
    codes: tuple[Array | None, ...] = ()
    """For each column that is a category, the code that each of its indicators stands for."""


def features_from_columns(
    columns: list[Array], codes: Sequence[Array | None], bk: Backend
) -> Array:
    """Stack columns (B, m) as features (features, B, m). Codes (k, 1, 1) make k indicators."""
    parts = []
    for column, own in zip(map(bk.floats, columns), codes, strict=True):
        if own is None:
            parts.append(column[None, ...])
        else:
            # Subtracting a column from itself keeps the NaN of a missing value.
            parts.append(bk.floats(column == own) + (column - column))
    return bk.xp.concat(parts)


class Operand:
    """An argument, arranged as (*batch, rows) or (*batch, rows, features)."""

    largest_category: Any = None
    """A `Category`, if many of the features are the indicators of one."""

    def __init__(
        self,
        name: str,
        array: Array,
        source: Backend,
        *,
        has_features: bool = False,
        batch_ends_in_columns: bool = False,
        column_names: tuple[str, ...] | None = None,
    ) -> None:
        self.name = name
        self.source = source
        self.column_names = column_names
        self.has_features = has_features
        self.batch_ends_in_columns = batch_ends_in_columns
        n_lead = array.ndim - 1 - has_features
        self.batch: tuple[int, ...] = tuple(array.shape[:n_lead])
        self.count = math.prod(self.batch)
        self.n_rows: int = array.shape[n_lead]
        self.n_features: int = array.shape[-1] if has_features else 0
        if n_lead == 0:
            array = array[None, ...]
        elif n_lead > 1 and self._batch_is_evenly_spaced(array):
            array = source.xp.reshape(array, (self.count, *array.shape[n_lead:]))
        self._array = array
        self._lead = tuple(array.shape[: array.ndim - 1 - has_features])

    def _batch_is_evenly_spaced(self, array: Array) -> bool:
        strides = strides_of(array)
        if strides is None:
            return True
        axes = [axis for axis in zip(self.batch, strides, strict=False) if axis[0] > 1]
        return all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(axes))

    def as_stored(self, bk: Backend) -> StoredArrays | None:
        """Return the operand's memory, if `bk` can read it as it lies."""
        return StoredArrays((self._array,)) if bk.same_place(self.source) else None

    def _decoded(self, block: Array) -> Array:
        return as_days(block) if self.source is HOST and block.dtype.kind in "mM" else block

    def read(self, ids: Selection, rows: slice | Indices, bk: Backend) -> Array:
        """Return (problems, rows, ...) on `bk`. `rows` may list each problem's own rows."""
        source = self.source
        if bk.same_place(source):
            return bk.gathered(self._block(ids, rows))
        # Selecting from an array is work for its own device, which may not be the current one.
        with source.scope():
            block = source.to_numpy(self._block(ids, rows))
        if block.dtype not in bk.uploaded_types:
            block = block.astype(np.float64, copy=False)
        return bk.from_numpy(block)

    def _block(self, ids: Selection, rows: slice | Indices) -> Array:
        array, source = self._array, self.source
        if isinstance(rows, slice):
            if isinstance(ids, range) and len(self._lead) == 1:
                block = array[as_index(ids), rows, ...]
            else:
                part = array[(*[slice(None)] * len(self._lead), rows, ...)]
                block = source.gather(part, np.unravel_index(np.asarray(ids), self._lead))
        elif self._lead == (1,):
            block = source.gather(array[0, ...], (rows,))
        else:
            # NumPy 2.4 unravels a column of over 8,192 positions wrongly, so this is a vector.
            lead = (axis[:, None] for axis in np.unravel_index(np.asarray(ids), self._lead))
            block = source.gather(array, (*lead, rows))
        return self._decoded(block)


class FrameOperand(Operand):
    """The features of a data frame. Each column is read where it lies, a block at a time."""

    def __init__(
        self, name: str, table: Any, codes: Sequence[Array | None], names: tuple[str, ...] | None
    ) -> None:
        """Take each column's `codes`, as `StoredArrays` holds them."""
        self.name, self.source, self.column_names, self._codes = name, HOST, names, tuple(codes)
        self.has_features, self.batch_ends_in_columns = True, False
        self.batch, self.count, self.n_rows = (), 1, table.shape[0]
        self.n_features = sum(1 if own is None else len(own) for own in codes)
        self._vectors = [column_of(table, j) for j in range(len(codes))]

    def level_codes(self) -> list[Indices]:
        """Return each categorical column's level numbers, with 0 for a missing value."""
        pairs = zip(self._vectors, self._codes, strict=True)
        return [np.nan_to_num(v + 1).astype(np.intp) for v, codes in pairs if codes is not None]

    def as_stored(self, bk: Backend) -> StoredArrays | None:
        """Return the columns, if `bk` is the host."""
        arrays = tuple(vector[None, :, None] for vector in self._vectors)
        return StoredArrays(arrays, self._codes) if bk.same_place(HOST) else None

    def _block(self, ids: Selection, rows: slice | Indices) -> Array:
        columns = [np.atleast_2d(vector[rows]) for vector in self._vectors]
        codes = [own if own is None else own[:, None, None] for own in self._codes]
        return features_from_columns(columns, codes, HOST).transpose(1, 2, 0)


def broadcast_ids(own: tuple[int, ...], batch: tuple[int, ...]) -> Selection:
    """Return each problem's place in a batch shape that broadcasts to `batch`, or the only one."""
    count = math.prod(own)
    if count in (1, math.prod(batch)):
        return range(count)
    return np.broadcast_to(np.arange(count).reshape(own), batch).ravel()


class View(NamedTuple):
    """An operand as some problems see it."""

    operand: Operand
    ids: Selection
    """Each problem's place in the operand's own batch, or one place that all of them share."""

    @classmethod
    def broadcast(cls, operand: Operand, batch: tuple[int, ...]) -> View:
        """View an operand from a batch that its own broadcasts to."""
        return cls(operand, broadcast_ids(operand.batch, batch))

    @property
    def shared(self) -> bool:
        """Whether every problem sees the same values."""
        return len(self.ids) == 1

    def select(self, problems: Selection) -> View:
        """View from some of the problems."""
        if self.shared:
            return self
        if isinstance(self.ids, range) and not isinstance(problems, range):
            return View(self.operand, self.ids.start + problems)
        ids: Selection = self.ids[as_index(problems)]  # type: ignore[assignment]
        if isinstance(ids, np.ndarray) and np.all(ids == ids[0]):
            return View(self.operand, range(ids[0], ids[0] + 1))
        return View(self.operand, ids)

    def read(self, problems: range, rows: slice | Indices, bk: Backend) -> Array:
        """Return a block for a run of the problems."""
        ids = self.ids if self.shared else self.ids[problems.start : problems.stop]
        return self.operand.read(ids, rows, bk)


class MaskedFeatures(Operand):
    """Features of which each problem reads some as 0."""

    def __init__(self, view: View, masked: Any, n_problems: int) -> None:
        """Take the features (features, problems or 1) to mask, on the host."""
        vars(self).update(vars(view.operand), largest_category=None)
        self._view, self._kept = view, (~masked).T[:, None, :].astype(float)
        self.count = n_problems if len(self._kept) > 1 else len(view.ids)
        self.batch = (self.count,)

    def as_stored(self, bk: Backend) -> None:
        """Return None, as no array holds these values."""

    def read(self, ids: Selection, rows: slice | Indices, bk: Backend) -> Array:
        """Return (problems, rows, features) on `bk`."""
        block = self._view.select(ids).read(range(len(ids)), rows, bk)
        kept = self._kept if len(self._kept) == 1 else self._kept[as_index(ids)]
        return bk.floats(block) * bk.constant(kept)
