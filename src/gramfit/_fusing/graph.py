"""Scalar arithmetic on symbols. Each distinct operation is recorded once."""

from typing import Any, TypeAlias

import numpy as np

# Tracing gives up here, after about a tenth of a second.
MOST_TRACED = 20_000
_TRUTH_VALUED = {"less", "less_equal", "equal", "not_equal"}
_TRUTH_VALUED |= {"logical_and", "logical_or", "logical_not"}
_COMMUTATIVE = {"add", "multiply", "equal", "not_equal", "logical_and", "logical_or"}
NEUTRAL = {"add": 0.0, "minimum": np.inf, "maximum": -np.inf}
"""Where each kind of reduction starts."""
_UNCHANGED_BY = {"add": 0, "multiply": 1, "logical_and": True, "logical_or": False}
# Triangular matrices are full of known zeros, which stay zero even beside NaN.
_SETTLED_BY = {"multiply": 0, "logical_and": False, "logical_or": True}


class UntraceableError(Exception):
    """A function is too large to fuse, or uses what a kernel lacks. It runs unfused."""


class Node:
    """A float or a truth value. Whole numbers are floats until they are stored."""

    __slots__ = ("args", "graph", "is_truth", "loop", "loops_before", "number", "op", "varies")

    def __init__(self, graph: "Graph", op: str, args: tuple[Any, ...]) -> None:
        self.graph, self.op, self.args, self.number = graph, op, args, len(graph.nodes)
        inputs = self.inputs
        self.is_truth: bool = op in _TRUTH_VALUED or (op == "where" and is_truth(args[1]))
        self.varies: bool = any(node.varies for node in inputs)
        """Whether it differs between problems."""
        self.loop: int | None = next((n.loop for n in inputs if n.loop is not None), None)
        """The loop over rows that it belongs to, if it differs between rows."""
        self.loops_before: int = max((node.loops_before for node in inputs), default=0)
        """How many loops must have ended before it is known."""

    @property
    def inputs(self) -> list["Node"]:
        """The nodes that it is computed from."""
        return [arg for arg in self.args if isinstance(arg, Node)]


Scalar: TypeAlias = Node | float | bool


def is_truth(value: Scalar) -> bool:
    """Tell a truth value from a number."""
    return value.is_truth if isinstance(value, Node) else isinstance(value, bool)


class Graph:
    """The nodes of one trace, each after its inputs."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Any, ...], Node] = {}

    def node(self, op: str, *args: Any, **facts: Any) -> Node:
        """Return the node for an operation. `facts` replace what it would inherit."""
        key = (op, *args)
        if key not in self.nodes:
            if len(self.nodes) > MOST_TRACED:
                raise UntraceableError
            self.nodes[key] = node = Node(self, op, args)
            for name, value in facts.items():
                setattr(node, name, value)
        return self.nodes[key]


def _rank(value: Scalar) -> int:
    return value.number if isinstance(value, Node) else MOST_TRACED + 1


def computed(op: str, *args: Scalar) -> Scalar:
    """Apply the NumPy function named `op`, at once if constants settle the result."""
    if op in _COMMUTATIVE:
        args = tuple(sorted(args, key=_rank))
    first, last = args[0], args[-1]
    if op == "where" and not isinstance(first, Node):
        return args[1] if first else last
    nodes = [arg for arg in args if isinstance(arg, Node)]
    if not nodes:
        constant: Scalar = getattr(np, op)(*args).item()
        return constant
    if last == _SETTLED_BY.get(op):
        return last
    if last == _UNCHANGED_BY.get({"subtract": "add", "divide": "multiply"}.get(op, op)):
        return first
    return nodes[0].graph.node(op, *args)
