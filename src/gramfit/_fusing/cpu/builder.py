"""Writing one function of LLVM IR as text: names, loops and integer arithmetic."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

Integer = int | str
"""A constant, or the name of a 64-bit value."""
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_LONG_BLOCK = 600
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'


@dataclass
class Loop:
    """A loop's counter, and the values that it carries. Its body replaces those."""

    index: str
    values: list[str]


class Function:
    """A function that returns nothing."""

    def __init__(self, name: str, parameters: str) -> None:
        self._header = f"define void @{name}({parameters}) {_ATTRIBUTES} {{"
        self.entry: list[str] = []
        """Instructions that run before all others."""
        self._lines: list[str] = []
        self._numbers, self._block, self._block_start = itertools.count(), "entry", 0

    @property
    def text(self) -> str:
        """The function's definition."""
        return "\n".join([self._header, "entry:", *self.entry, *self._lines, "ret void", "}", ""])

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block, self._block_start = label, len(self._lines)

    def end_block_if_long(self) -> None:
        """Start a new basic block, as LLVM's time on one grows faster than its length."""
        if len(self._lines) - self._block_start < _LONG_BLOCK:
            return
        # LLVM joins blocks again unless it believes that they may be left. `%first` is never -1.
        label, never = f"part{next(self._numbers)}", self.let("icmp eq i64 %first, -1")
        self.do(f"br i1 {never}, label %{label}_exit, label %{label}")
        self._enter(f"{label}_exit")
        self.do("ret void")
        self._enter(label)

    def integer(self, op: str, a: Integer, b: Integer) -> Integer:
        """Apply an instruction such as "add" or "sdiv", or the intrinsic "smin" or "smax"."""
        if isinstance(a, int) and isinstance(b, int) and op in _FOLDED:
            return int(_FOLDED[op](a, b))
        if (op, b) in (("add", 0), ("sub", 0), ("mul", 1)):
            return a
        if op == "mul" and 0 in (a, b):
            return 0
        if op in ("smin", "smax"):
            return self.let(f"call i64 @llvm.{op}.i64(i64 {a}, i64 {b})")
        return self.let(f"{op} i64 {a}, {b}")

    def offset(self, kind: str, pointer: str, *steps: tuple[Integer, Integer]) -> str:
        """Move a pointer by some elements of a type. Each step is an index and its stride."""
        for index, stride in steps:
            if (count := self.integer("mul", index, stride)) != 0:
                pointer = self.let(f"getelementptr {kind}, ptr {pointer}, i64 {count}")
        return pointer

    def read_integer(self, table: str, index: Integer) -> str:
        """Read from a table of 64-bit integers."""
        return self.let(f"load i64, ptr {self.offset('i64', table, (index, 1))}, align 1")

    @contextmanager
    def loop(
        self,
        start: Integer,
        stop: Integer,
        step: Integer = 1,
        carried: Sequence[str] = (),
        kind: str = "",
    ) -> Iterator[Loop]:
        """Repeat over `range(start, stop, step)`, carrying some values of one type."""
        label, before = f"loop{next(self._numbers)}", self._block
        names = [f"%{label}_{k}" for k in range(len(carried))]
        loop = Loop(f"%{label}_index", list(names))
        self.do(f"br label %{label}")
        self._enter(label)
        head = len(self._lines)
        goes_on = self.let(f"icmp slt i64 {loop.index}, {stop}")
        self.do(f"br i1 {goes_on}, label %{label}_body, label %{label}_end")
        self._enter(f"{label}_body")
        yield loop
        following = self.let(f"add nsw i64 {loop.index}, {step}")
        self._lines[head:head] = [
            f"{loop.index} = phi i64 [{start}, %{before}], [{following}, %{self._block}]",
            *(
                f"{name} = phi {kind} [{first}, %{before}], [{later}, %{self._block}]"
                for name, first, later in zip(names, carried, loop.values, strict=True)
            ),
        ]
        self.do(f"br label %{label}")
        self._enter(f"{label}_end")
        loop.values = names
