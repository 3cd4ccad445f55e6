"""A traced function as a program: loops over rows, with straight-line code between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._fusing.arguments import TYPES, Field
from gramfit._fusing.graph import Node, Scalar, UntraceableError, identity_of
from gramfit._fusing.symbols import Symbols
from gramfit._fusing.tracer import MOST_SUMS, ProductSums, Tracer
from gramfit._passes.records import map_fields

# Past these, compiling takes longer than it saves. Sums of products save the most.
_MOST_OPERATIONS, _MOST_OPERATIONS_WITH_PRODUCTS = 5000, 10_000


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

    @property
    def dtype(self) -> Any:
        """The type in which it is stored."""
        return self.symbols.dtype


@dataclass(frozen=True, eq=False)
class ProductOutput:
    """An array of the result that holds sums of products of the tile's columns."""

    name: str
    sums: ProductSums
    left: list[int]
    """The column of the tile for each of the left factors."""
    right: list[int]
    reduction = "add"
    dtype = np.dtype(float)


def in_order_of_use(roots: Iterable[Scalar]) -> list[Node]:
    """List the nodes that some values need, depth first, so that each is used soon after."""
    listed: dict[Node, None] = {}
    stack = [root for root in roots if isinstance(root, Node)][::-1]
    while stack:
        if waiting := [node for node in stack[-1].inputs if node not in listed]:
            stack += waiting[::-1]
        else:
            listed[stack.pop()] = None
    return list(listed)


class Program:
    """What one function computes for one signature of arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: tuple[Any, ...],
        settings: dict[str, Any],
        state: str | None = None,
    ) -> None:
        self.state = state
        """The field that the result replaces after each step, if the kernel takes steps."""
        tracer = Tracer()
        self._given: dict[int, tuple[Any, Field]] = {}

        def stand_in(form: Any) -> Any:
            symbols = tracer.symbols_for(form)
            if isinstance(form, Field):
                self._given[id(symbols)] = symbols, form
            return symbols

        with tracer.scope():
            result = function(
                *map_fields(stand_in, signature),
                **{name: tracer.symbols_for(value) for name, value in settings.items()},
            )
        self.loops = tracer.loops
        self.outputs: list[Output] = []
        self.products: list[ProductOutput] = []
        self.columns: list[Scalar] = []
        """The values of each row that go into a tile, from which `products` are summed."""
        self._column_numbers: dict[Any, int] = {}
        self.result = map_fields(self._output, result)
        """The result's record. It holds outputs, constants, and fields that passed through."""
        self.nodes = in_order_of_use(
            [*self.columns, *(value for output in self.outputs for value in output.values)]
        )
        self.fields: list[Field] = [
            *dict.fromkeys(n.args[0] for n in self.nodes if n.op == "field")
        ]
        self.fills = any(out.loop is not None for out in self.outputs)
        """Whether it gives values for each row."""
        self.splits = len(self.loops) == 1 and all(
            out.reduction or all(getattr(v, "loops_before", 0) == 0 for v in out.values)
            for out in self.outputs
        )
        """Whether a problem's rows can be shared among several lanes."""
        self._check_limits()

    def _check_limits(self) -> None:
        most = _MOST_OPERATIONS_WITH_PRODUCTS if self.products else _MOST_OPERATIONS
        if (n_operations := sum(node.op != "field" for node in self.nodes)) > most:
            raise UntraceableError(f"it has {n_operations:,} operations, and the limit is {most:,}")
        if any(len(self.sums(loop)) > 2 * MOST_SUMS for loop in range(len(self.loops))):
            raise UntraceableError(f"it has over {2 * MOST_SUMS} sums")
        if self.products and not (self.splits and all(out.reduction for out in self.outputs)):
            raise UntraceableError("it has a large table of sums beside other work")
        if self.fills and self.loops[-1].is_ordered:
            raise UntraceableError("it writes a value for each row of a group")

    def _column(self, value: Scalar) -> int:
        number = self._column_numbers.setdefault(identity_of(value), len(self.columns))
        if number == len(self.columns):
            self.columns.append(value)
        return number

    def _output(self, symbols: Symbols | ProductSums) -> Any:
        if isinstance(symbols, ProductSums):
            left, right = ([*map(self._column, side)] for side in (symbols.left, symbols.right))
            self.products.append(ProductOutput(f"sums{len(self.products)}", symbols, left, right))
            return self.products[-1]
        given, field = self._given.get(id(symbols), (None, None))
        values = symbols.values.ravel().tolist()
        nodes = [value for value in values if isinstance(value, Node)]
        if given is not None and [n.args for n in nodes] == [
            (field, k) for k in range(len(values))
        ]:
            return field
        if symbols.dtype not in TYPES:
            raise UntraceableError(f"it returns {symbols.dtype}")
        if not nodes and symbols.memory_order is None:
            return symbols.values.astype(symbols.dtype)
        loop = None if symbols.memory_order is None else len(self.loops) - 1
        if any(node.loop not in (None, loop) for node in nodes):
            raise UntraceableError("it returns a row's value after the pass over the rows")
        kinds = {v.args[0] if isinstance(v, Node) and v.op == "reduce" else None for v in values}
        output = Output(
            f"out{len(self.outputs)}",
            symbols,
            values,
            loop,
            loop is not None or any(node.varies for node in nodes),
            kinds.pop() if len(kinds) == 1 and loop is None else None,
        )
        self.outputs.append(output)
        return output

    def before(self, loop: int) -> list[Node]:
        """Return the straight-line code that comes just before a loop, or after the last."""
        return [
            node
            for node in self.nodes
            if node.loop is None
            and node.loops_before == loop
            and node.op not in ("field", "reduce")
        ]

    def inside(self, loop: int) -> list[Node]:
        """Return what a loop computes for each row."""
        return [node for node in self.nodes if node.loop == loop]

    def loads(self, loop: int) -> list[Node]:
        """Return what a loop reads from each row."""
        return [node for node in self.inside(loop) if node.op == "load"]

    def sums(self, loop: int) -> list[Node]:
        """Return what a loop accumulates."""
        return [node for node in self.nodes if node.op == "reduce" and node.args[2] == loop]
