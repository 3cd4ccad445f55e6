"""How a kernel reaches its parameters, its arrays and its workspace."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gramfit._fusing.arguments import Source
from gramfit._fusing.cpu.builder import Function, Integer
from gramfit._fusing.cpu.vectors import Vectors, element_type

_CACHE_LINE = 64


class Parameters:
    """The kernel's table of 64-bit parameters, and the space that it needs to work in."""

    def __init__(self, code: Function, unit_strides: dict[str, int]) -> None:
        self._code, self.unit_strides = code, unit_strides
        self.names: list[str] = []
        self.workspace_size = 0

    def get(self, name: str, kind: str = "i64") -> str:
        """Return a parameter."""
        if name not in self.names:
            self._code.entry += [
                f"%{name}_place = getelementptr i64, ptr %parameters, i64 {len(self.names)}",
                f"%{name} = load {kind}, ptr %{name}_place",
            ]
            self.names.append(name)
        return f"%{name}"

    def stride(self, name: str) -> Integer:
        """Return a stride, as a constant if it is 0 or 1."""
        return self.unit_strides[name] if name in self.unit_strides else self.get(name)

    def of_problem(self, table: str, problem: Integer) -> str:
        """Read a problem's entry in a table of integers."""
        index = self._code.integer("mul", problem, self.stride(f"{table}_problem"))
        return self._code.read_integer(self.get(table, "ptr"), index)

    def reserve(self, n_values: int) -> int:
        """Set aside whole cache lines of the workspace, and return where they start."""
        first = self.workspace_size
        self.workspace_size += n_values + -n_values % (_CACHE_LINE // 8)
        return first


class Elements(NamedTuple):
    """The problem and the row of each element of a vector."""

    problem: Integer
    row: Integer
    axis: str
    """"problem" or "row": the one that counts up along the vector. The other is the same."""
    listed_rows: Sequence[Integer] = ()
    """The row of each element, if they come from a table."""


def _chunks(n_columns: int, most: int) -> Iterator[range]:
    """Cut columns into runs whose lengths are powers of two."""
    first = 0
    while first < n_columns:
        length = min(most, 1 << (n_columns - first).bit_length() - 1)
        yield range(first, first := first + length)


class RowArray:
    """An array with values for each row of each problem, as one vector of elements sees it.

    Every access stays inside the array, because the caller gives only elements that exist.
    """

    def __init__(
        self,
        source: Source,
        axes: tuple[str, str],
        elements: Elements,
        vectors: Vectors,
        parameters: Parameters,
    ) -> None:
        """Take the names of the array's strides along rows and columns as `axes`."""
        self._source, self._elements, self._vectors = source, elements, vectors
        self._parameters, self._code = parameters, vectors.function
        self._kind, self._loaded = element_type(source.dtype), dict[int, str]()
        self._row_stride, self._column_stride = (
            parameters.stride(f"{source.name}_{axis}") for axis in axes
        )
        self._step: Integer | None = self._row_stride
        """The stride between the vector's elements, or None if they are not evenly spaced."""
        if elements.listed_rows or (source.is_listed and elements.axis == "problem"):
            self._step = None
        elif elements.axis == "problem":
            self._step = parameters.stride(f"{source.name}_problem")
        self._pointers = self._element_pointers()
        most = vectors.width if self._column_stride == 1 and self._step not in (0, 1) else 1
        self._chunks = list(_chunks(source.n_columns, most))

    def _pointer(self, problem: Integer, row: Integer) -> str:
        name, parameters = self._source.name, self._parameters
        start: tuple[Integer, Integer]
        if self._source.is_listed:
            start = parameters.of_problem(f"{name}_starts", problem), 1
        else:
            start = problem, parameters.stride(f"{name}_problem")
        return self._code.offset(
            self._kind, parameters.get(name, "ptr"), start, (row, self._row_stride)
        )

    def _element_pointers(self) -> list[str]:
        (problem, row, _, listed), code, width = self._elements, self._code, self._vectors.width
        if listed:
            return [self._pointer(problem, own) for own in listed]
        if self._step is None:
            return [self._pointer(code.integer("add", problem, k), row) for k in range(width)]
        pointers = [self._pointer(problem, row)]
        for _ in range(0 if self._step in (0, 1) else width - 1):
            pointers.append(code.offset(self._kind, pointers[-1], (self._step, 1)))
        return pointers

    def _at_column(self, column: int) -> list[str]:
        step = column, self._column_stride
        return [self._code.offset(self._kind, pointer, step) for pointer in self._pointers]

    def load(self, column: int) -> str:
        """Read one column. Its neighbours in memory are read with it."""
        if column not in self._loaded:
            chunk = next(chunk for chunk in self._chunks if column in chunk)
            pointers, vectors, dtype = (
                self._at_column(chunk.start),
                self._vectors,
                self._source.dtype,
            )
            if self._step in (0, 1):
                found = [(vectors.load if self._step else vectors.broadcast)(pointers[0], dtype)]
            else:
                found = vectors.load_transposed(pointers, len(chunk), dtype)
            self._loaded.update(zip(chunk, found, strict=True))
        return self._loaded[column]

    def store(self, value_of: Any) -> None:
        """Write every column, given a function from its number to its vector."""
        for chunk in self._chunks:
            values, pointers = [*map(value_of, chunk)], self._at_column(chunk.start)
            if self._step in (0, 1):
                self._vectors.store(values[0], pointers[0], self._source.dtype)
            else:
                self._vectors.store_transposed(values, pointers, self._source.dtype)

    def prefetch(self) -> None:
        """Ask for these elements ahead of their use. This is only a hint, and never faults."""
        per_line = _CACHE_LINE // self._source.dtype.itemsize if self._column_stride == 1 else 1
        n_columns = self._source.n_columns
        # Narrow rows that follow one another share their cache lines.
        every = max(1, per_line // n_columns) if self._column_stride == 1 and self._step else 1
        for column in range(0, n_columns, per_line) if self._step != 0 else ():
            for pointer in self._at_column(column)[::every]:
                self._code.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")
