"""A call's arguments, as the forms that decide its kernel and the values that the kernel takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._devices import Backend
from gramfit._fusing.graph import UntraceableError
from gramfit._passes.operand import View
from gramfit._passes.records import as_index, map_fields
from gramfit._passes.rows import Rows, Subsets
from gramfit._types import Array

# On the host, rows that lie further apart than this are quicker to work a tile at a time.
_NEAR_BYTES = 256
# A column's statistics cost so little that they gain only where its values are neighbours.
_NEAR_COLUMN_BYTES = 16
TYPES = frozenset(map(np.dtype, "?bhilBHILfd"))


@dataclass(frozen=True)
class Field:
    """An array whose last axis runs over problems."""

    name: str
    lead: tuple[int, ...]
    dtype: Any
    varies: bool
    by_value: bool = False
    """Whether it is a Python float, which a kernel takes as a parameter."""


@dataclass(frozen=True)
class Source:
    """One of the arrays that rows are read from."""

    name: str
    dtype: Any
    n_features: int | None
    varies: bool
    is_listed: bool
    """Whether a table gives the start of each problem."""
    is_packed: bool
    """Whether its rows lie whole, one after another. Known strides let a CPU use vectors."""


@dataclass(frozen=True)
class RowsForm:
    """What a kernel must know of some `Rows`. Their number is not part of that."""

    name: str
    sources: tuple[Source | None, ...]
    """x, y, w and the masks."""
    gaps: tuple[str, ...]
    evenly: bool
    fits_ones: bool
    is_ordered: bool
    """Whether a table gives the rows, as with groups and shuffling."""


class Arguments:
    """The forms of a call's arguments, and its kernel's parameters by name."""

    def __init__(self, args: tuple[Any, ...], bk: Backend) -> None:
        self.bk = bk
        self.values: dict[str, Any] = {}
        self.fields: dict[str, Array] = {}
        self.rows: list[Rows] = []
        self.problems_lie_together = False
        self.forms = tuple(
            self._rows(arg) if isinstance(arg, Rows) else map_fields(self._leaf, arg)
            for arg in args
        )

    def _leaf(self, value: Any) -> Any:
        if not (isinstance(value, float) or hasattr(value, "shape")):
            return value
        name = f"field{len(self.fields)}"
        if isinstance(value, float) and not self.bk.on_host:
            self.fields[name] = self.values[name] = np.float64(value)
            return Field(name, (), np.dtype(float), varies=False, by_value=True)
        self.fields[name] = value = self.bk.constant([value]) if isinstance(value, float) else value
        return Field(name, value.shape[:-1], value.dtype, value.shape[-1] > 1)

    def bind(self, name: str, array: Array, *axes: str) -> None:
        """Pass an array and its strides. Those along an axis of length 1 are 0."""
        self.values[name] = array
        for axis, length, stride in zip(axes, array.shape, array.strides, strict=False):
            self.values[f"{name}_{axis}"] = stride // array.itemsize if length > 1 else 0

    def _rows(self, rows: Rows) -> RowsForm:
        name, bk, subsets = f"rows{len(self.rows)}", self.bk, rows.subsets
        if not rows.n_rows or (subsets is not None and rows.shuffle is not None):
            raise UntraceableError
        self.rows.append(rows)
        if rows.shuffle is not None:
            subsets = Subsets(rows.shuffle, np.zeros(1, np.intp), np.array([rows.n_rows]))
        self.values[f"{name}_count"] = int(rows.n_rows)
        if subsets is not None:
            for part, indices in zip(subsets._fields, subsets, strict=True):
                self.bind(f"{name}_{part}", bk.indices(indices), "problem")
        taken = slice(None) if subsets else slice(0, rows.n_rows * rows.step, rows.step)
        sources = tuple(
            view and self._source(f"{name}_source{k}", view, taken)
            for k, view in enumerate((rows.x, rows.y, rows.w, *rows.masks))
        )
        return RowsForm(name, sources, rows.gaps, rows.evenly, rows.fits_ones, bool(subsets))

    def _source(self, name: str, view: View, taken: slice) -> Source:
        operand, bk, ids = view.operand, self.bk, view.ids
        if operand.has_features and not operand.n_features:
            return Source(name, None, 0, False, False, False)
        array = operand.as_stored(bk)
        if (
            array is None
            or array.dtype not in TYPES
            or any(s % array.itemsize for s in array.strides)
        ):
            raise UntraceableError
        n_lead = array.ndim - 1 - operand.has_features
        gap = 0 if view.shared or not bk.on_host else abs(array.strides[n_lead])
        if gap > (_NEAR_COLUMN_BYTES if operand.batch_ends_in_columns else _NEAR_BYTES):
            raise UntraceableError
        is_listed = n_lead > 1 or not isinstance(ids, range)
        array = array[(*[slice(None)] * n_lead, taken)]
        if is_listed:
            places = np.unravel_index(np.asarray(ids), array.shape[:n_lead])
            starts = np.dot(array.strides[:n_lead], places) // array.itemsize
            self.bind(f"{name}_starts", bk.indices(starts), "problem")
            self.bind(name, array, *["lead"] * n_lead, "row", "feature")
        else:
            self.bind(name, array[as_index(ids)], "problem", "row", "feature")
        width, row = operand.n_features or 1, self.values[f"{name}_row"]
        is_packed = row == width and (width == 1 or self.values[f"{name}_feature"] == 1)
        self.problems_lie_together |= 0 < abs(self.values.get(f"{name}_problem", 0)) < abs(row)
        n_features = operand.n_features if operand.has_features else None
        return Source(
            name, array.dtype, n_features, not view.shared, is_listed, is_packed and bk.on_host
        )
