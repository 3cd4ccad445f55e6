"""A call's arguments, as the signature that decides its kernel and the values that it takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._devices import Backend
from gramfit._fusing.graph import UntraceableError
from gramfit._passes.operand import Operand, StoredArrays, View
from gramfit._passes.records import as_index, map_fields
from gramfit._passes.rows import Rows, Subsets
from gramfit._types import Array

TYPES = frozenset(map(np.dtype, "?bhiqBHIQfd"))
# An operand of up to this many values is converted whole if a kernel cannot read it as it is.
_SMALL_OPERAND = 2**16


@dataclass(frozen=True, eq=False)
class _Named:
    """Compares by its fields, and hashes by its name alone, which a trace does very often."""

    name: str

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)


@dataclass(frozen=True, eq=False)
class Field(_Named):
    """An array whose last axis runs over problems."""

    lead: tuple[int, ...]
    dtype: Any
    varies: bool
    by_value: bool = False
    """Whether it is a Python float, which a kernel takes as a parameter."""


@dataclass(frozen=True, eq=False)
class Source(_Named):
    """One of the arrays that rows are read from."""

    dtype: Any
    n_columns: int
    varies: bool
    is_listed: bool
    """Whether a table gives the start of each problem."""


@dataclass(frozen=True)
class OperandSignature:
    """How one argument is stored: as one array, or as an array for each column of a frame."""

    sources: tuple[Source, ...]
    codes: tuple[Field | None, ...]
    """For each categorical column of a frame, the code of each indicator."""
    n_features: int | None


@dataclass(frozen=True)
class RowsSignature:
    """What a kernel must know of some `Rows`. Their number is not part of that."""

    name: str
    operands: tuple[OperandSignature | None, ...]
    """x, y, w and the masks."""
    gaps: tuple[str, ...]
    unit_weights: bool
    fits_ones: bool
    is_ordered: bool
    """Whether a table gives the rows, as with groups and shuffling."""


def _is_readable(array: Array) -> bool:
    return array.dtype in TYPES and not any(stride % array.itemsize for stride in array.strides)


def _readable(operand: Operand, bk: Backend) -> StoredArrays:
    stored = operand.as_stored(bk)
    if stored and all(map(_is_readable, stored.arrays)):
        return stored
    if operand.count * operand.n_rows * max(1, operand.n_features) > _SMALL_OPERAND:
        reason = "has a type that kernels do not read" if stored else "is on another device"
        raise UntraceableError(f"`{operand.name}` {reason}")
    whole = operand.read(range(operand.count), slice(0, operand.n_rows), bk)
    return StoredArrays((whole if _is_readable(whole) else bk.xp.astype(whole, bk.dtype),))


class Arguments:
    """The signature of a call's arguments, and its kernel's parameters by name."""

    def __init__(self, args: tuple[Any, ...], bk: Backend) -> None:
        self.bk = bk
        self.values: dict[str, Any] = {}
        self.unit_strides: dict[str, int] = {}
        """The strides that are 0 or 1, which a kernel may take as constants."""
        self.fields: dict[str, Array] = {}
        self.rows: list[Rows] = []
        self.problems_lie_together = False
        """Whether neighbouring problems are closer in memory than neighbouring rows are."""
        # Rows that are given twice get one name, so that a kernel can read them once.
        distinct = {id(arg): arg for arg in args if isinstance(arg, Rows)}
        named = {key: self._rows(rows) for key, rows in distinct.items()}
        self.signature = tuple(named.get(id(arg)) or map_fields(self._leaf, arg) for arg in args)
        counts = [field.shape[-1] for field in self.fields.values() if field.ndim]
        self.n_problems = int(max(counts + [rows.n_problems for rows in self.rows]))
        self.n_rows = int(max((rows.n_rows for rows in self.rows), default=0))

    def _leaf(self, value: Any) -> Any:
        if not (isinstance(value, float) or hasattr(value, "shape")):
            return value
        name = f"field{len(self.fields)}"
        if isinstance(value, float):
            self.fields[name] = self.values[name] = np.float64(value)
            return Field(name, (), np.dtype(float), varies=False, by_value=True)
        if not (value.ndim and _is_readable(value)):
            raise UntraceableError(f"it is given an array of {value.dtype} and shape {value.shape}")
        self.fields[name] = value
        return Field(name, value.shape[:-1], value.dtype, value.shape[-1] > 1)

    def bind(self, name: str, array: Array, *axes: str) -> None:
        """Pass an array and its strides. Those along an axis of length 1 are 0."""
        self.values[name] = array
        for axis, length, n_bytes in zip(axes, array.shape, array.strides, strict=False):
            self.values[key := f"{name}_{axis}"] = stride = n_bytes // array.itemsize * (length > 1)
            if stride in (0, 1):
                self.unit_strides[key] = stride
            else:
                self.unit_strides.pop(key, None)

    def bind_entries(self, name: str, array: Array) -> None:
        """Pass a field or an output, as (entries, problems, lanes or rows)."""
        self.bind(name, array, "entry", "problem", "along")

    def _rows(self, rows: Rows) -> RowsSignature:
        name, bk, subsets = f"rows{len(self.rows)}", self.bk, rows.subsets
        if not rows.n_rows or (subsets is not None and rows.shuffle is not None):
            raise UntraceableError("it has no rows, or shuffles the rows of groups")
        self.rows.append(rows)
        if rows.shuffle is not None:
            subsets = Subsets(rows.shuffle, np.zeros(1, np.intp), np.array([rows.n_rows]))
        self.values[f"{name}_count"] = int(rows.n_rows)
        if subsets is not None:
            for part, indices in zip(subsets._fields, subsets, strict=True):
                table = bk.xp.astype(bk.indices(indices), np.int64, copy=False)
                self.bind(f"{name}_{part}", table, "problem")
        taken = slice(None) if subsets else slice(0, rows.n_rows * rows.step, rows.step)
        operands = tuple(
            view and self._operand(f"{name}_operand{k}", view, taken)
            for k, view in enumerate((rows.x, rows.y, rows.w, *rows.masks))
        )
        return RowsSignature(
            name, operands, rows.gaps, rows.unit_weights, rows.fits_ones, bool(subsets)
        )

    def _operand(self, name: str, view: View, taken: slice) -> OperandSignature:
        operand = view.operand
        if operand.has_features and not operand.n_features:
            return OperandSignature((), (), 0)
        arrays, codes = _readable(operand, self.bk)
        return OperandSignature(
            tuple(self._source(f"{name}_{k}", a, view, taken) for k, a in enumerate(arrays)),
            tuple(own if own is None else self._leaf(own[:, None]) for own in codes),
            operand.n_features if operand.has_features else None,
        )

    def _source(self, name: str, array: Array, view: View, taken: slice) -> Source:
        array, ids = array if view.operand.has_features else array[..., None], view.ids
        n_lead = array.ndim - 2
        is_listed = n_lead > 1 or not isinstance(ids, range)
        array = array[..., taken, :]
        if is_listed:
            places = np.unravel_index(np.asarray(ids), array.shape[:n_lead])
            starts = np.dot(array.strides[:n_lead], places) // array.itemsize
            self.bind(f"{name}_starts", self.bk.indices(starts.astype(np.int64)), "problem")
            self.bind(name, array, *["lead"] * n_lead, "row", "column")
        else:
            self.bind(name, array[as_index(ids)], "problem", "row", "column")
        gap = abs(self.values[f"{name}_lead" if is_listed else f"{name}_problem"])
        self.problems_lie_together |= not view.shared and 0 < gap < abs(self.values[f"{name}_row"])
        return Source(name, array.dtype, array.shape[-1], not view.shared, is_listed)
