"""Programs as Python, for Numba.

Each part of a program runs for a block of problems before the next starts. Loops over rows then
take vectors along the rows, and straight-line code takes them along the problems. Values pass
between the parts in the small array `held`.
"""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from gramfit._fusing.arguments import RowsForm, Source
from gramfit._fusing.graph import Node, Scalar, is_truth
from gramfit._fusing.printing import Printer, indented
from gramfit._fusing.program import Program

BLOCK = 32
_CACHE_LINE = 64


def _in_each_cache_line(source: Source) -> list[int]:
    last = (source.n_features or 1) - 1
    return [*range(0, last, _CACHE_LINE // source.dtype.itemsize if source.is_packed else 1), last]


def _for_problems(body: list[str]) -> list[str]:
    return ["for j in range(width):", *indented(["b = base + j", *body])] if body else []


class PythonPrinter(Printer):
    """Python, with the primitives of `_devices/numba_primitives.py`."""

    constants: ClassVar[dict[str, str]] = {}

    def __init__(self, program: Program, known: dict[str, int]) -> None:
        super().__init__(program, known)
        self._n_slots = 0
        self._fields = {field: self._slots(math.prod(field.lead)) for field in program.fields}
        self._held: dict[Node, int] = {}

    def _slots(self, count: int) -> int:
        self._n_slots += count
        return self._n_slots - count

    def let(self, name: str, value: str, kind: str = "float") -> str:
        return f"{name} = {value}"

    def converted(self, value: str, dtype: Any) -> str:
        return f"{np.dtype(dtype).name.replace('bool', 'uint8')}({value})"

    def for_rows(self, body: list[str]) -> list[str]:
        return ["for i in range(start, stop):", *indented(body)]

    def looking_ahead(self, form: RowsForm, row: str) -> list[str]:
        return [f"ahead = {row}"] + [
            f"prefetch({source.name}, {self.in_row(source, feature, 'ahead')})"
            for source in form.sources
            if source and source.dtype is not None
            for feature in _in_each_cache_line(source)
        ]

    def text(self, value: Scalar) -> str:
        if not isinstance(value, Node) or not (value.op == "field" or value in self._held):
            return super().text(value)
        slot = (
            self._held[value]
            if value in self._held
            else self._fields[value.args[0]] + value.args[1]
        )
        return f"(held[{slot * BLOCK} + j] != 0)" if value.is_truth else f"held[{slot * BLOCK} + j]"

    def _hold(self, value: Scalar, slot: int) -> str:
        text = self.text(value)
        return f"held[{slot * BLOCK} + j] = {f'float64({text})' if is_truth(value) else text}"

    def _passed_on(self, nodes: Iterable[Node]) -> list[str]:
        slots = {node: self._slots(1) for node in nodes}
        lines = [self._hold(node, slot) for node, slot in slots.items()]
        self._held |= slots
        return lines

    def _copied(self, name: str, first: int, size: int, statement: str) -> list[str]:
        ends = {
            "held": f"held[({first} + k) * {BLOCK} + j]",
            "array": f"{name}[{self.place_in(name, 'k')}]",
        }
        return [f"for k in range({size}):", *indented(_for_problems([statement.format(**ends)]))]

    def body(self) -> list[str]:
        program, lines, last = self.program, [], len(self.program.loops)
        for field, first in self._fields.items():
            lines += self._copied(field.name, first, math.prod(field.lead), "{held} = {array}")
        for loop in range(last):
            nodes = program.before(loop)
            later = {n for user in {*program.nodes} - {*nodes} for n in user.inputs}
            later |= {v for out in program.outputs for v in out.values if isinstance(v, Node)}
            computing = [*map(self.defined, nodes)]
            lines += _for_problems(computing + self._passed_on(n for n in nodes if n in later))
            lines += _for_problems(self.row_loop(loop) + self._passed_on(program.sums(loop)))
        computing, storing = [*map(self.defined, program.before(last))], []
        for output in (out for out in program.outputs if out.loop is None):
            first = self._slots(len(output.values))
            computing += [self._hold(value, first + k) for k, value in enumerate(output.values)]
            statement = "{array} = " + self.converted("{held}", output.symbols.dtype)
            storing += self._copied(output.name, first, len(output.values), statement)
        lines += _for_problems(computing) + storing
        return [
            f"held = on_stack({max(1, self._n_slots) * BLOCK})",
            f"n_blocks = quotient(n_problems + {BLOCK - 1}, {BLOCK})",
            "for item in range(first_item, last_item):",
            "    first = quotient(item, n_blocks)",
            f"    base = (item - first * n_blocks) * {BLOCK}",
            f"    width = min({BLOCK}, n_problems - base)",
            "    for lane in range(first, first + n_steps):",
            *indented(indented(lines)),
        ]

    def source(self, body: list[str], parameters: dict[str, Any]) -> str:
        unpacked = [
            f"{name} = given[{k}]"
            if np.isscalar(value)
            else f"{name} = pointer(given[{k}], {self.converted('0', value.dtype)})"
            for k, (name, value) in enumerate(parameters.items())
        ]
        return "\n".join(
            ["def kernel(given, first_item, last_item):", *indented(unpacked + body), ""]
        )
