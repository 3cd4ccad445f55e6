"""A traced function as a program: loops over rows, with straight-line code between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gramfit._fusing.arguments import TYPES, Field
from gramfit._fusing.graph import Graph, Node, Scalar, UntraceableError
from gramfit._fusing.symbols import Symbols
from gramfit._fusing.tracer import Tracer
from gramfit._passes.records import map_fields

# Past these, compiling takes too long and the sums leave the registers. Matrix products then win.
_MOST_OPERATIONS = 4000
_MOST_SUMS = 120


@dataclass(frozen=True, eq=False)
class Output:
    """One array of the result."""

    name: str
    symbols: Symbols
    values: list[Scalar]
    loop: int | None
    """The loop that stores it, if it has a value for each row."""
    varies: bool
    reduction: str | None
    """How the values of several lanes of rows combine, if they do."""


class Program:
    """What one function computes for one form of arguments."""

    def __init__(
        self, function: Callable[..., Any], forms: tuple[Any, ...], settings: dict[str, Any]
    ) -> None:
        tracer = Tracer()
        self._given: dict[int, tuple[Any, Field]] = {}

        def stand_in(form: Any) -> Any:
            symbols = tracer.symbols_for(form)
            if isinstance(form, Field):
                self._given[id(symbols)] = symbols, form
            return symbols

        with tracer.scope():
            result = function(
                *map_fields(stand_in, forms),
                **{name: tracer.symbols_for(value) for name, value in settings.items()},
            )
        self.loops = tracer.loops
        self.outputs: list[Output] = []
        self.result = map_fields(self._output, result)
        """The result's record. It holds outputs, constants, and fields that passed through."""
        self.nodes = self._needed(tracer.graph)
        self.fields: list[Field] = [
            *dict.fromkeys(n.args[0] for n in self.nodes if n.op == "field")
        ]
        n_sums = sum(node.op == "reduce" for node in self.nodes)
        if len(self.nodes) > _MOST_OPERATIONS or n_sums > _MOST_SUMS:
            raise UntraceableError
        self.fills = any(out.loop is not None for out in self.outputs)
        """Whether it gives values for each row."""
        self.splits = len(self.loops) == 1 and all(
            out.reduction or all(getattr(v, "loops_before", 0) == 0 for v in out.values)
            for out in self.outputs
        )
        """Whether a problem's rows can be shared among several lanes."""

    def _output(self, symbols: Symbols) -> Any:
        if id(symbols) in self._given:
            return self._given[id(symbols)][1]
        if symbols.dtype not in TYPES:
            raise UntraceableError
        values = symbols.values.ravel().tolist()
        nodes = [value for value in values if isinstance(value, Node)]
        if not nodes and symbols.memory_order is None:
            return symbols.values.astype(symbols.dtype)
        loop = None if symbols.memory_order is None else len(self.loops) - 1
        kinds = {v.args[0] if isinstance(v, Node) and v.op == "reduce" else None for v in values}
        output = Output(
            f"out{len(self.outputs)}",
            symbols,
            values,
            loop,
            loop is not None or any(node.varies for node in nodes),
            kinds.pop() if len(kinds) == 1 else None,
        )
        self.outputs.append(output)
        return output

    def _needed(self, graph: Graph) -> list[Node]:
        needed = {v for out in self.outputs for v in out.values if isinstance(v, Node)}
        for node in reversed(graph.nodes.values()):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in graph.nodes.values() if node in needed]

    def before(self, loop: int) -> list[Node]:
        """Return the straight-line code that comes just before a loop, or after the last."""
        return [
            node
            for node in self.nodes
            if node.loop is None
            and node.loops_before == loop
            and node.op not in ("field", "reduce")
        ]

    def sums(self, loop: int) -> list[Node]:
        """Return what a loop accumulates."""
        return [node for node in self.nodes if node.op == "reduce" and node.args[2] == loop]
