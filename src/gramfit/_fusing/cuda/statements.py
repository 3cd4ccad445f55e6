"""The statements of CUDA C that every kernel is made of, for problem `b` and row `i`."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gramfit._devices.cuda_source import FLOAT32_CONVERSIONS
from gramfit._fusing.arguments import RowsSignature, Source
from gramfit._fusing.graph import NEUTRAL, Node, Scalar
from gramfit._fusing.program import Output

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


def block(head: str, lines: Iterable[str]) -> list[str]:
    """Put statements in braces."""
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def c_type(dtype: Any) -> str:
    """Return C's name for a NumPy type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def _loaded(name: str, dtype: Any, place: str) -> str:
    """Read an array's element, as a double unless it is a truth value."""
    if dtype.kind == "b":
        return f"({name}[{place}] != 0)"
    return f"{'to_float64' if dtype == np.float32 else '(double)'}({name}[{place}])"


def _place_in(name: str, entry: int, along: str) -> str:
    return f"{entry} * {name}_entry + b * {name}_problem + {along} * {name}_along"


def text(value: Scalar) -> str:
    """Return how to refer to a value."""
    if isinstance(value, Node):
        if value.op != "field":
            return f"v{value.number}"
        field, entry = value.args
        if field.by_value:
            return str(field.name)
        return _loaded(field.name, field.dtype, _place_in(field.name, entry, "lane"))
    word = repr(value if isinstance(value, bool) else abs(float(value)))
    word = _CONSTANTS.get(word, word)
    return f"(-{word})" if math.copysign(1, value) < 0 else word


def _in_row(source: Source, column: int) -> str:
    name = source.name
    start = (
        f"{name}_starts[b * {name}_starts_problem]" if source.is_listed else f"b * {name}_problem"
    )
    return _loaded(name, source.dtype, f"{start} + row * {name}_row + {column} * {name}_column")


def defined(node: Node) -> str:
    """Compute one node."""
    if node.op == "load":
        value = _in_row(*node.args[:2])
    else:
        value = _TEMPLATES[node.op].format(*map(text, node.args))
    return f"{'bool' if node.is_truth else 'double'} v{node.number} = {value}"


def stored(output: Output, along: str) -> list[str]:
    """Write all of an output's entries."""
    dtype = output.symbols.dtype
    cast = "to_float32" if dtype == np.float32 else f"({c_type(dtype)})"
    return [
        f"{output.name}[{_place_in(output.name, k, along)}] = {cast}({text(value)})"
        for k, value in enumerate(output.values)
    ]


def locate_rows(rows: RowsSignature) -> tuple[str, str]:
    """Return a problem's number of rows, and the statement that finds row `i` in memory."""
    name = rows.name
    if not rows.is_ordered:
        return f"{name}_count", "Index row = i"
    count, first = (f"{name}_{k}[b * {name}_{k}_problem]" for k in ("lengths", "starts"))
    return count, f"Index row = {name}_order[({first} + i) * {name}_order_problem]"


def started(total: Node) -> str:
    """Declare a sum, a minimum or a maximum over the rows."""
    return f"double v{total.number} = {text(NEUTRAL[total.args[0]])}"


def accumulated(total: Node) -> str:
    """Take the current row into a sum, a minimum or a maximum."""
    return f"v{total.number} = {_TEMPLATES[total.args[0]].format(text(total), text(total.args[1]))}"
