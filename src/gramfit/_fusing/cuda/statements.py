"""The statements of CUDA C that every kernel is made of, for problem `b` and row `i`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices.cuda_source import FLOAT32_CONVERSIONS
from gramfit._fusing.arguments import RowsSignature, Source
from gramfit._fusing.graph import NEUTRAL, Node, Scalar
from gramfit._fusing.program import Output, ProductOutput

WARP = 32
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
PRELUDE = (
    FLOAT32_CONVERSIONS
    + """\
typedef long long Index;
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define UNDEFINED __longlong_as_double(0x7ff8000000000000LL)
static __device__ double minimum(double a, double b) { return a < b || a != a ? a : b; }
static __device__ double maximum(double a, double b) { return a > b || a != a ? a : b; }
"""
)
_CONSTANTS = {"True": "true", "False": "false", "inf": "INFINITE", "nan": "UNDEFINED"}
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
    "logical_not": "!{}",
    "sqrt": "sqrt({})",
    "log": "log({})",
    "abs": "fabs({})",
    "trunc": "trunc({})",
    "float32": "to_float64(to_float32({}))",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
    "where": "{} ? {} : {}",
}


class Body(NamedTuple):
    """A kernel's statements, and what launching them takes."""

    lines: list[str]
    n_threads: int
    shared_values: int
    """The length of the array `shared`."""
    blocks_at_once: int = 0
    """How many blocks a multiprocessor must have registers for. With 0, the compiler chooses."""


def block(head: str, lines: Iterable[str]) -> list[str]:
    """Put statements in braces."""
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def unrolled(head: str, lines: Iterable[str], factor: int | None = None) -> list[str]:
    """Return a loop that the compiler unrolls by a factor, or else completely."""
    return block(f'_Pragma("unroll {factor or ""}") {head}', lines)


def c_type(dtype: Any) -> str:
    """Return C's name for a NumPy type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def loaded(name: str, dtype: Any, place: str) -> str:
    """Read an array's element, as a double unless it is a truth value."""
    if dtype.kind == "b":
        return f"({name}[{place}] != 0)"
    return f"{'to_float64' if dtype == np.float32 else '(double)'}({name}[{place}])"


def written(output: Output | ProductOutput, entry: int | str, along: str, value: str) -> str:
    """Write one entry of an output, in its own type."""
    cast = "to_float32" if output.dtype == np.float32 else f"({c_type(output.dtype)})"
    return f"{output.name}[{_place_in(output.name, entry, along)}] = {cast}({value})"


def _place_in(name: str, entry: int | str, along: str) -> str:
    return f"{entry} * {name}_entry + b * {name}_problem + {along} * {name}_along"


def start_of(source: Source) -> str:
    """Return where problem `b` starts in a source."""
    name = source.name
    if source.is_listed:
        return f"{name}_starts[b * {name}_starts_problem]"
    return f"b * {name}_problem"


def in_row(source: Source, column: int | str) -> str:
    """Read one column of the current `row`."""
    name = source.name
    place = f"{start_of(source)} + row * {name}_row + {column} * {name}_column"
    return loaded(name, source.dtype, place)


def row_count(rows: RowsSignature) -> str:
    """Return the number of rows in problem `b`."""
    name = rows.name
    return f"{name}_lengths[b * {name}_lengths_problem]" if rows.is_ordered else f"{name}_count"


def row_at(rows: RowsSignature, position: str) -> str:
    """Declare `row`, which is where the problem's row at some position lies in memory."""
    name = rows.name
    if not rows.is_ordered:
        return f"Index row = {position}"
    first = f"{name}_starts[b * {name}_starts_problem]"
    return f"Index row = {name}_order[({first} + {position}) * {name}_order_problem]"


def combined(total: Node, a: str, b: str) -> str:
    """Combine two parts of a sum, a minimum or a maximum."""
    return _TEMPLATES[total.args[0]].format(a, b)


def shared_among(total: Node, n_threads: int) -> list[str]:
    """Combine the totals of neighbouring threads by a butterfly, after which each has the whole."""
    own = f"v{total.number}"
    return [
        f"{own} = {combined(total, own, f'__shfl_xor_sync(~0u, {own}, {1 << k})')}"
        for k in range(n_threads.bit_length() - 1)
    ]


class Statements:
    """Writes the nodes of a program."""

    def __init__(self) -> None:
        self.places: dict[Node, str] = {}
        """The loads and fields that are read from a copy on the chip, and where that is."""

    def text(self, value: Scalar) -> str:
        """Return how to refer to a value."""
        if not isinstance(value, Node):
            word = repr(value if isinstance(value, bool) else abs(float(value)))
            word = _CONSTANTS.get(word, word)
            return f"(-{word})" if math.copysign(1, value) < 0 else word
        if value.op != "field":
            return f"v{value.number}"
        field, entry = value.args
        if field.by_value:
            return str(field.name)
        return self.places.get(value) or loaded(
            field.name, field.dtype, _place_in(field.name, entry, "0")
        )

    def defined(self, node: Node) -> str:
        """Compute one node."""
        if node.op == "load":
            return declared(node, self.places.get(node) or in_row(*node.args[:2]))
        return declared(node, _TEMPLATES[node.op].format(*map(self.text, node.args)))

    def started(self, total: Node) -> str:
        """Declare a sum, a minimum or a maximum over the rows."""
        return declared(total, self.text(NEUTRAL[total.args[0]]))

    def accumulated(self, total: Node) -> str:
        """Take the current row into a sum, a minimum or a maximum."""
        own = self.text(total)
        return f"{own} = {combined(total, own, self.text(total.args[1]))}"

    def computed(
        self, nodes: list[Node], uses: Iterable[tuple[Iterable[Scalar], str]]
    ) -> list[str]:
        """Compute nodes. Each use is a statement that comes as soon as its values are known.

        A value that is stored at once needs no register until the end.
        """
        position = {node: k for k, node in enumerate(nodes, start=1)}
        lines = [[], *([self.defined(node)] for node in nodes)]
        for values, statement in uses:
            known = (position.get(value, 0) for value in values if isinstance(value, Node))
            lines[max(known, default=0)].append(statement)
        return [line for some in lines for line in some]

    def stores(self, outputs: Iterable[Output], along: str) -> list[tuple[list[Scalar], str]]:
        """Return the uses that write all the entries of some outputs."""
        return [
            ([value], written(output, k, along, self.text(value)))
            for output in outputs
            for k, value in enumerate(output.values)
        ]


def declared(node: Node, value: str) -> str:
    """Declare the variable of a node."""
    return f"{'bool' if node.is_truth else 'double'} v{node.number} = {value}"
