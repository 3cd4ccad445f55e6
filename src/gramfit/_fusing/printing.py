"""The lines that CUDA C and Python share. Only numbers and our own names ever enter them.

A kernel works on problem `b`, in one `lane` of its rows. Row `i` of those is at `row` in memory.
Besides each array and its strides, it takes:

    n_problems, n_lanes   how many of each there are
    row_gap               `n_lanes` if the lanes take turns at the rows, as on a GPU, or else 1
    lane_rows             the rows of each lane, or 0 for equal shares
    n_steps               how many lanes one thread takes in order; in descent, each is a step

`accumulate` is a sum that the compiler may reorder to use vectors, and `plus` one that it may not.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from gramfit._fusing.arguments import RowsForm, Source
from gramfit._fusing.graph import NEUTRAL, Node, Scalar
from gramfit._fusing.program import Output, Program

_MOST_INTERLEAVED = 7
_ROWS_AHEAD = 24
_TEMPLATES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-({})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
    "logical_not": "{} == 0",
    "sqrt": "sqrt({})",
    "log": "log({})",
    "abs": "fabs({})",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
    "where": "choose({}, {}, {})",
}


def indented(lines: Iterable[str]) -> list[str]:
    """Move lines one level in."""
    return [f"    {line}" for line in lines]


class Printer(ABC):
    """Writes one program. A subclass gives a language's syntax and its way to share the work."""

    constants: ClassVar[dict[str, str]]
    """How the language spells what Python prints as True, False, inf and nan."""

    def __init__(self, program: Program, known: dict[str, int]) -> None:
        self.program, self.known = program, known

    @abstractmethod
    def body(self) -> list[str]:
        """Return the kernel's statements."""

    @abstractmethod
    def source(self, body: list[str], parameters: dict[str, Any]) -> str:
        """Return the whole kernel, given a value of each parameter."""

    @abstractmethod
    def let(self, name: str, value: str, kind: str = "float") -> str:
        """Define a float, a bool or an int."""

    @abstractmethod
    def converted(self, value: str, dtype: Any) -> str:
        """Convert a value to a NumPy type."""

    @abstractmethod
    def for_rows(self, body: list[str]) -> list[str]:
        """Repeat for each row `i` from `start` up to `stop`."""

    def text(self, value: Scalar) -> str:
        """Return how to refer to a value."""
        if isinstance(value, Node):
            return f"v{value.number}"
        word = repr(value if isinstance(value, bool) else abs(float(value)))
        word = self.constants.get(word, word)
        return f"(-{word})" if math.copysign(1, value) < 0 else word

    def loaded(self, name: str, dtype: Any, place: str) -> str:
        """Read an array's element, as a float unless it is a truth value."""
        return (
            f"({name}[{place}] != 0)"
            if dtype.kind == "b"
            else self.converted(f"{name}[{place}]", float)
        )

    def in_row(self, source: Source, feature: int, row: str = "row") -> str:
        """Return where a source has one feature of a row."""
        name = source.name
        start = (
            f"{name}_starts[b * {name}_starts_problem]"
            if source.is_listed
            else f"b * {name}_problem"
        )
        if source.is_packed:
            return f"{start} + {row} * {source.n_features or 1} + {feature}"
        return f"{start} + {row} * {name}_row" + f" + {feature} * {name}_feature" * bool(feature)

    def looking_ahead(self, form: RowsForm, row: str) -> list[str]:
        """Ask for a row that will be needed soon."""
        return []

    def defined(self, node: Node) -> str:
        """Compute one node."""
        if node.op == "load":
            source, feature, _ = node.args
            value = self.loaded(source.name, source.dtype, self.in_row(source, feature))
        else:
            value = _TEMPLATES[node.op].format(*map(self.text, node.args))
        return self.let(f"v{node.number}", value, "bool" if node.is_truth else "float")

    def place_in(self, name: str, entry: Any, along: str = "lane") -> str:
        """Return where a field or an output has one of its entries."""
        return f"{entry} * {name}_entry + b * {name}_problem + {along} * {name}_along"

    def stored(self, output: Output, along: str) -> list[str]:
        """Write all of an output's entries."""
        return [
            f"{output.name}[{self.place_in(output.name, k, along)}] = "
            + self.converted(self.text(value), output.symbols.dtype)
            for k, value in enumerate(output.values)
        ]

    def row_loop(self, loop: int) -> list[str]:
        """Run one loop over this lane's rows."""
        program, form = self.program, self.program.loops[loop]
        name, sums, count, row = form.name, program.sums(loop), f"{form.name}_count", "i"
        inside = []
        if form.is_ordered:
            length, first = (f"{name}_{k}[b * {name}_{k}_problem]" for k in ("lengths", "starts"))
            count, row = length, f"{name}_order[{first} + i]"
            ahead = f"{name}_order[{first} + min(i + {_ROWS_AHEAD}, {length} - 1)]"
            inside += self.looking_ahead(form, ahead)
        inside.append(self.let("row", row, "int"))
        inside += [self.defined(node) for node in program.nodes if node.loop == loop]
        # Vectors of rows would have to be gathered, which is slower than one row at a time.
        is_scattered = form.is_ordered or any(
            s and s.is_packed and (s.n_features or 0) > _MOST_INTERLEAVED for s in form.sources
        )
        for total in sums:
            op = total.args[0].replace("add", "plus" if is_scattered else "accumulate")
            inside.append(f"v{total.number} = {op}(v{total.number}, {self.text(total.args[1])})")
        for output in program.outputs:
            inside += self.stored(output, "i") if output.loop == loop else []
        return [
            *(self.let(f"v{total.number}", self.text(NEUTRAL[total.args[0]])) for total in sums),
            # Lanes take turns at the rows, or runs of `lane_rows`, or else equal shares of them.
            f"share = choose(lane_rows > 0, lane_rows, quotient({count} + n_lanes - 1, n_lanes))",
            "start = choose(row_gap > 1, lane, lane * share)",
            f"stop = min({count}, start + share * row_gap)",
            *self.for_rows(inside),
        ]
