"""Scalar arithmetic on symbols. Each distinct operation is recorded once.

Every simplification here gives the value that NumPy would, for NaN, infinity and -0.0 too.
"""

from typing import Any

import numpy as np

# Tracing gives up here, after about a tenth of a second.
MOST_TRACED = 20_000
_TRUTH_VALUED = {"less", "less_equal", "equal", "not_equal"}
_TRUTH_VALUED |= {"logical_and", "logical_or", "logical_not"}
_COMMUTATIVE = {"add", "multiply", "equal", "not_equal", "logical_and", "logical_or"}
_COMMUTATIVE |= {"minimum", "maximum"}
NEUTRAL = {"add": 0.0, "minimum": np.inf, "maximum": -np.inf}
"""Where each kind of reduction starts."""
# Adding +0.0 is not among these, because it turns -0.0 into +0.0.
_UNCHANGED_BY = {
    "add": -0.0,
    "subtract": 0.0,
    "multiply": 1.0,
    "divide": 1.0,
    "minimum": np.inf,
    "maximum": -np.inf,
    "logical_and": True,
    "logical_or": False,
}
_SETTLED_BY = {"logical_and": False, "logical_or": True}


class UntraceableError(Exception):
    """A call cannot be compiled, and takes the portable path. The message gives the reason."""


class Node:
    """A float64 or a truth value. Whole numbers are floats until they are stored."""

    __slots__ = (
        *("args", "graph", "inputs", "is_truth", "loop"),
        *("loops_before", "number", "op", "varies"),
    )

    def __init__(self, graph: Graph, op: str, args: tuple[Any, ...]) -> None:
        self.graph, self.op, self.args, self.number = graph, op, args, len(graph.nodes)
        self.inputs: list[Node] = [arg for arg in args if isinstance(arg, Node)]
        """The nodes that it is computed from."""
        self.is_truth: bool = op in _TRUTH_VALUED or (op == "where" and is_truth(args[1]))
        self.varies = False
        """Whether it differs between problems."""
        self.loop: int | None = None
        """The loop over rows that it belongs to, if it differs between rows."""
        self.loops_before = 0
        """How many loops must have ended before it is known."""
        for node in self.inputs:
            self.varies |= node.varies
            self.loops_before = max(self.loops_before, node.loops_before)
            self.loop = self.loop if node.loop is None else node.loop
            if node.loop not in (None, graph.open_loop):
                raise UntraceableError("it uses a row's value after the pass over the rows")


type Scalar = Node | float | bool


def is_truth(value: Scalar) -> bool:
    """Tell a truth value from a number."""
    return value.is_truth if isinstance(value, Node) else isinstance(value, bool)


def identity_of(value: Any) -> Any:
    """Return a key that tells 0.0 from -0.0 and 1.0 from True, and takes NaN as equal to NaN."""
    return value.hex() if isinstance(value, float) else value


class Graph:
    """The nodes of one trace, each after its inputs."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.open_loop: int | None = None

    def node(self, op: str, *args: Any, **facts: Any) -> Node:
        """Return the node for an operation. `facts` replace what it would inherit."""
        key = (op, *map(identity_of, args))
        if key not in self.nodes:
            check_size(len(self.nodes))
            self.nodes[key] = node = Node(self, op, args)
            for name, value in facts.items():
                setattr(node, name, value)
        return self.nodes[key]


def check_size(n_values: int) -> None:
    """Give up on a trace that has grown too large."""
    if n_values > MOST_TRACED:
        raise UntraceableError(f"it computes over {MOST_TRACED:,} values for one row or problem")


def _rank(value: Scalar) -> int:
    return value.number if isinstance(value, Node) else MOST_TRACED + 1


def _selected(condition: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    if not isinstance(condition, Node):
        return chosen if condition else other
    if isinstance(chosen, Node) and chosen.op == "where" and chosen.args[0] is condition:
        chosen = chosen.args[1]
    if identity_of(chosen) == identity_of(other):
        return chosen
    if isinstance(chosen, bool) and isinstance(other, bool):
        return condition if chosen else computed("logical_not", condition)
    return condition.graph.node("where", condition, chosen, other)


def _by_branch(op: str, args: tuple[Scalar, ...], nodes: list[Node]) -> Scalar | None:
    """Apply an operation inside the branches of a selection, if that costs nothing.

    A missing row has a weight of `where(present, 1, 0)`. This removes its square root, and the
    products with it.
    """
    condition = nodes[0].args[0]
    if not all(node.op == "where" and node.args[0] is condition for node in nodes):
        return None
    chosen, other = ([a.args[k] if isinstance(a, Node) else a for a in args] for k in (1, 2))
    is_free = not any(isinstance(a, Node) for a in chosen) or (op == "multiply" and 1 in chosen)
    if not is_free or any(isinstance(a, Node) for a in other):
        return None
    return _selected(condition, computed(op, *chosen), computed(op, *other))


def computed(op: str, *args: Scalar) -> Scalar:
    """Apply the NumPy function named `op`, at once if constants settle the result."""
    if op == "where":
        return _selected(*args)
    if op in _COMMUTATIVE and _rank(args[0]) > _rank(args[1]):
        args = args[::-1]
    nodes = [arg for arg in args if isinstance(arg, Node)]
    if not nodes:
        result = getattr(np, op)(*args).item()
        return result if isinstance(result, bool) else float(result)
    last = identity_of(args[-1])
    if last is _SETTLED_BY.get(op):
        return args[-1]
    if last == identity_of(_UNCHANGED_BY.get(op)):
        return args[0]
    simpler = _by_branch(op, args, nodes) if nodes[0].op == "where" else None
    return nodes[0].graph.node(op, *args) if simpler is None else simpler
