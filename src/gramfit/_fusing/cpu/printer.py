"""One program as one function of LLVM IR.

An item of work is a block of problems in one lane, which is a share of their rows. Straight-line
code takes vectors across the problems. Values pass between the parts of a program through slots in
the workspace, each with a number for every problem of the block.

A loop over rows takes its vectors along the rows of one problem. It takes them across problems
instead if those are neighbours in memory, as the pixels of a time-first cube are.

Targets on one design share much of the work, such as the Gram matrix and its factorization. An item
does that work first, for one vector of problems. The other problems read it from the same slots.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gramfit._fusing.arguments import RowsSignature, Source
from gramfit._fusing.blocks import BlockTable
from gramfit._fusing.cpu import products
from gramfit._fusing.cpu.builder import Function, Integer
from gramfit._fusing.cpu.memory import Elements, Parameters, RowArray
from gramfit._fusing.cpu.vectors import Vectors, element_type
from gramfit._fusing.graph import NEUTRAL, Node, Scalar, is_truth
from gramfit._fusing.program import Program

# A loop across problems reads this many rows at a time, each of which is a stream of its own.
_ROWS_PER_SWEEP = 8
# A shorter loop is printed twice, so that only its last vector pays for a mask.
_MOST_NODES_PRINTED_TWICE = 300
_LISTED_ROWS_AHEAD = 24
# The tile stays in a core's own cache. Longer columns gain nothing.
_TILE_VALUES, _MOST_TILE_ROWS, _FEWEST_TILE_ROWS = 2**16, 256, 32


class Schedule(NamedTuple):
    """How a kernel uses vectors."""

    row_width: int
    problem_width: int
    across_problems: bool
    """Whether loops over rows take their vectors across problems."""
    block: int
    """The most problems in an item of work."""


class _Values:
    """The vectors of one stretch of code, each computed or fetched when it is first needed."""

    def __init__(self, vectors: Vectors, fetch: Callable[[Node], str | None]) -> None:
        self._vectors, self._fetch = vectors, fetch
        self._known: dict[Node, str] = {}

    def __call__(self, value: Scalar) -> str:
        if not isinstance(value, Node):
            return self._vectors.constant(value)
        if value in self._known:
            return self._known[value]
        if (fetched := self._fetch(value)) is not None:
            # Reading it again costs less than keeping it in a register.
            return self._vectors.to_truth(fetched) if value.is_truth else fetched
        vectors, args = self._vectors, [*map(self, value.args)]
        if value.op == "where":
            result = vectors.select(*args[:3], kind=vectors.truth if value.is_truth else "")  # type: ignore[misc]
        else:
            result = vectors.apply(value.op, *args)
        return self._known.setdefault(value, result)

    def number(self, value: Scalar) -> str:
        return self._vectors.to_number(self(value)) if is_truth(value) else self(value)

    def forget(self, node: Node) -> None:
        self._known.pop(node, None)


class Printer:
    """Prints a program for one schedule and one set of unit strides."""

    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        unit_strides: dict[str, int],
        tables: list[BlockTable],
    ) -> None:
        self._program, self._schedule, self._tables = program, schedule, tables
        self._code = code = Function(
            "kernel", "ptr noalias %parameters, i64 %first, i64 %last, ptr noalias %workspace"
        )
        self.parameters = Parameters(code, unit_strides)
        self._across = Vectors(code, schedule.problem_width)
        self._along = Vectors(code, schedule.row_width)
        # The padding keeps slots from competing for the same sets of the cache.
        self._slot_size = schedule.block + schedule.problem_width * (schedule.block > 8)
        self._field_slots = {f: self._reserve(math.prod(f.lead)) for f in program.fields}
        self._slots: dict[Node, int] = {}
        self._varies: bool | None = None
        """Whether the code being printed is that of each problem or of all. None is both."""
        rows = _TILE_VALUES // max(1, len(program.columns)) // 8 * 8
        self._tile_rows = min(max(rows, _FEWEST_TILE_ROWS), _MOST_TILE_ROWS)
        self._column_stride = self._tile_rows + 8 * (self._tile_rows % 16 == 0)
        self._tile = self.parameters.reserve(len(program.columns) * self._column_stride)
        self._item()
        self.source = code.text + "".join(
            products.sum_blocks(shape, self._column_stride, schedule.row_width)
            for shape in sorted({table.shape for table in tables})
        )

    def _reserve(self, n_slots: int) -> int:
        return self.parameters.reserve(n_slots * self._slot_size)

    def _workspace(self, *steps: tuple[Integer, Integer]) -> str:
        return self._code.offset("double", "%workspace", *steps)

    def _slot_of(self, node: Node) -> int | None:
        if node.op == "field":
            return self._field_slots[node.args[0]] + int(node.args[1]) * self._slot_size
        return self._slots.get(node)

    def _place_of(self, node: Node, j: Integer) -> str | None:
        """Point to a node's slot at problem `j` of the block, if it has a slot."""
        if (slot := self._slot_of(node)) is None:
            return None
        return self._workspace((0 if self._varies and not node.varies else j, 1), (slot, 1))

    def _due(self, nodes: Iterable[Node]) -> list[Node]:
        """Keep the nodes that belong to the code being printed."""
        return [node for node in nodes if self._varies in (None, node.varies)]

    def _give_slots(self, nodes: list[Node]) -> int:
        first = self._reserve(len(nodes))
        self._slots |= {node: first + k * self._slot_size for k, node in enumerate(nodes)}
        return first

    def _item(self) -> None:
        code, get, program = self._code, self.parameters.get, self._program
        with code.loop("%first", "%last") as item:
            own_lane, block = (
                code.integer(op, item.index, get("n_blocks")) for op in ("udiv", "urem")
            )
            base = code.integer("mul", block, get("block"))
            count = code.integer("smin", get("block"), code.integer("sub", get("n_problems"), base))
            if self._schedule.across_problems:
                # The last block starts early enough to fill its vectors, and repeats some problems.
                extra = code.integer("and", code.integer("sub", 0, count), self._across.width - 1)
                base, count = code.integer("sub", base, extra), code.integer("add", count, extra)
            self._base, self._count = base, count
            self._copy_fields(0, changing=False)
            with code.loop(own_lane, code.integer("add", own_lane, get("n_steps"))) as step:
                self._lane = step.index
                self._copy_fields(self._lane, changing=True)
                kinds = {node.varies for node in program.nodes if node.op == "load"}
                if len(kinds) == 2 and not (self._tables or program.state):
                    self._varies = False
                    self._count = code.integer("smin", count, self._across.width)
                    self._loops()
                    self._before_loop(len(program.loops))
                    self._varies, self._count = True, count
                self._loops()
                self._finish()

    def _loops(self) -> None:
        for loop in range(len(self._program.loops)):
            self._before_loop(loop)
            if self._varies is not False or self._sums(loop):
                across = self._schedule.across_problems
                (self._loop_across_problems if across else self._loop_along_rows)(loop)

    def _copy(
        self, name: str, dtype: Any, first: int, size: int, count: Integer, move: Any
    ) -> None:
        """Call `move(vectors, slot, place)` on each entry of an array, for `count` problems."""
        code, get = self._code, self.parameters.get
        stride, width = self.parameters.stride(f"{name}_problem"), self._across.width
        whole = code.integer("and", count, -width) if stride in (0, 1) and width > 1 else 0
        with code.loop(0, size) as entry:
            steps = (entry.index, get(f"{name}_entry")), (self._base, stride)
            start = code.offset(element_type(dtype), get(name, "ptr"), *steps)
            slots = self._workspace((first, 1), (entry.index, self._slot_size))
            for low, high, step in [(0, whole, width)] * (whole != 0) + [(whole, count, 1)]:
                with code.loop(low, high, step) as j:
                    place = code.offset(element_type(dtype), start, (j.index, stride))
                    move(Vectors(code, step), code.offset("double", slots, (j.index, 1)), place)

    def _copy_fields(self, lane: Integer, *, changing: bool) -> None:
        """Copy the fields that change from step to step, or else the others, into their slots."""
        code, parameters = self._code, self.parameters
        for field, first in self._field_slots.items():
            if field.by_value and not changing:
                value = self._across.splat(parameters.get(field.name, "double"))
                with code.loop(0, self._count, self._across.width) as j:
                    self._across.store(value, self._workspace((first, 1), (j.index, 1)))
            if field.by_value or changing != (field.name == self._program.state):
                continue
            is_shared = parameters.stride(f"{field.name}_problem") == 0

            def move(
                vectors: Vectors, slot: str, place: str, f: Any = field, one: bool = is_shared
            ) -> None:
                along = (lane, parameters.get(f"{f.name}_along")) if changing else (0, 0)
                place = code.offset(element_type(f.dtype), place, along)
                vectors.store((vectors.broadcast if one else vectors.load)(place, f.dtype), slot)

            self._copy(field.name, field.dtype, first, math.prod(field.lead), self._count, move)

    def _straight_line(self, nodes: list[Node], kept: Iterable[tuple[Scalar, int]]) -> None:
        """Compute nodes for every problem of the block, and write some values to slots."""
        vectors, own, wanted = self._across, set(nodes), dict[Any, list[int]]()
        with self._code.loop(0, self._count, vectors.width) as j:
            here = self._workspace((j.index, 1))

            def place(slot: int) -> str:
                return self._code.offset("double", here, (slot, 1))

            def fetch(node: Node) -> str | None:
                return None if node in own else vectors.load(self._place_of(node, j.index) or "")

            values = _Values(vectors, fetch)
            for value, slot in kept:
                if value in own:
                    wanted.setdefault(value, []).append(slot)
                else:
                    vectors.store(values.number(value), place(slot))
            for node in nodes:
                values(node)
                for slot in wanted.get(node, ()):
                    vectors.store(values.number(node), place(slot))
                self._code.end_block_if_long()

    def _before_loop(self, loop: int) -> None:
        program, nodes = self._program, self._due(self._program.before(loop))
        later = {node for user in {*program.nodes} - {*nodes} for node in user.inputs}
        later |= {*program.columns, *(value for out in program.outputs for value in out.values)}  # type: ignore[arg-type]
        self._give_slots(kept := [node for node in nodes if node in later])
        if kept:
            self._straight_line(nodes, [(node, self._slots[node]) for node in kept])

    def _finish(self) -> None:
        code, program = self._code, self._program
        outputs = {
            out: self._reserve(len(out.values)) for out in program.outputs if out.loop is None
        }
        kept = [
            (value, first + k * self._slot_size)
            for output, first in outputs.items()
            for k, value in enumerate(output.values)
        ]
        self._straight_line(self._due(program.before(len(program.loops))), kept)
        for output, first in outputs.items():

            def move(vectors: Vectors, slot: str, place: str, out: Any = output) -> None:
                along = self._lane, self.parameters.get(f"{out.name}_along")
                place = code.offset(element_type(out.symbols.dtype), place, along)
                vectors.store(vectors.load(slot), place, out.symbols.dtype)

            # An output that all problems share is written by the first alone.
            only_first = code.integer("smax", code.integer("sub", 1, self._base), 0)
            count = self._count if output.varies else only_first
            self._copy(output.name, output.symbols.dtype, first, len(output.values), count, move)

    def _share_of(self, n_rows: Integer) -> tuple[Integer, Integer]:
        """Return this lane's rows: a run of `lane_rows`, or else an equal share of them."""
        code, get = self._code, self.parameters.get
        rounded_up = code.integer("add", n_rows, code.integer("sub", get("n_lanes"), 1))
        if not self._program.splits and not self._program.state:
            return 0, n_rows
        size = (
            get("lane_rows")
            if self._program.state
            else code.integer("udiv", rounded_up, get("n_lanes"))
        )
        start = code.integer("mul", code.integer("add", self._lane, get("first_lane")), size)
        return start, code.integer("smin", n_rows, code.integer("add", start, size))

    def _sources(self, loop: int) -> list[Source]:
        return [*dict.fromkeys(n.args[0] for n in self._program.inside(loop) if n.op == "load")]

    def _prefetch(self, loop: int, elements: Elements, vectors: Vectors) -> None:
        for source in self._sources(loop):
            RowArray(source, ("row", "column"), elements, vectors, self.parameters).prefetch()

    def _row_body(
        self, loop: int, elements: Elements, j: Integer, totals: list[str], mask: str, column: str
    ) -> list[str]:
        """Work on one vector of elements, and return the new totals.

        `j` is the first problem's place in the block. `column` points into the tile's first column.
        """
        program, code, across = self._program, self._code, self._schedule.across_problems
        vectors = self._across if across else self._along
        arrays: dict[Source, RowArray] = {}
        in_tile: dict[Node, str] = {}

        def fetch(node: Node) -> str | None:
            if node in in_tile:
                return vectors.load(in_tile[node])
            if node.op == "load":
                if (source := node.args[0]) not in arrays:
                    axes = "row", "column"
                    arrays[source] = RowArray(source, axes, elements, vectors, self.parameters)
                return arrays[source].load(node.args[1])
            place = self._place_of(node, j)
            return place and (vectors.load if across else vectors.broadcast)(place)

        values = _Values(vectors, fetch)
        numbers = {value: k for k, value in enumerate(program.columns) if isinstance(value, Node)}
        uses: dict[Any, list[int]] = {}
        for k, total in enumerate(sums := self._sums(loop)):
            uses.setdefault(total.args[1] if total.inputs else None, []).append(k)

        def finish(value: Any) -> None:
            for k in uses.pop(value, ()):
                op, term = sums[k].args[:2]
                new = vectors.apply(op, totals[k], values(term))
                totals[k] = vectors.select(mask, new, totals[k]) if mask else new

        def to_tile(value: Scalar, number: int) -> str:
            place = code.offset("double", column, (number, self._column_stride))
            # Keeping these stores in order spares LLVM a slow search for a better one.
            code.do(f"store volatile {vectors.kind} {values(value)}, ptr {place}, align 1")
            return place

        totals = list(totals)
        for node in self._due(program.inside(loop)):
            if node.op != "load":
                values(node)
            finish(node)
            if node in numbers:
                in_tile[node] = to_tile(node, numbers[node])
                values.forget(node)
            code.end_block_if_long()
        for value in list(uses):
            finish(value)
        for number, value in enumerate(program.columns):
            if value not in in_tile:
                to_tile(value, number)
        for output in program.outputs:
            if output.loop == loop and self._varies is not False:
                target = Source(output.name, output.symbols.dtype, len(output.values), True, False)
                array = RowArray(target, ("along", "entry"), elements, vectors, self.parameters)
                array.store(lambda k, own=output.values: values.number(own[k]))
        return totals

    def _sums(self, loop: int) -> list[Node]:
        return sorted(self._due(self._program.sums(loop)), key=lambda total: total.args[0])

    def _loop_across_problems(self, loop: int) -> None:
        code, vectors, sums = self._code, self._across, self._sums(loop)
        start, stop = self._share_of(self.parameters.get(f"{self._program.loops[loop].name}_count"))
        self._give_slots(sums)
        neutral = [NEUTRAL[total.args[0]] for total in sums]
        self._straight_line(
            [], [(v, self._slots[total]) for v, total in zip(neutral, sums, strict=True)]
        )
        with (
            code.loop(start, stop, _ROWS_PER_SWEEP) as sweep,
            code.loop(0, self._count, vectors.width) as j,
        ):
            end = code.integer("smin", stop, code.integer("add", sweep.index, _ROWS_PER_SWEEP))
            problem = code.integer("add", self._base, j.index)
            with code.loop(
                sweep.index, end, 1, [*map(vectors.constant, neutral)], vectors.kind
            ) as row:
                ahead = code.integer("add", row.index, _ROWS_PER_SWEEP)
                self._prefetch(loop, Elements(problem, ahead, "problem"), vectors)
                elements = Elements(problem, row.index, "problem")
                row.values = self._row_body(loop, elements, j.index, row.values, "", "")
            for total, value in zip(sums, row.values, strict=True):
                slot = self._workspace((j.index, 1), (self._slots[total], 1))
                vectors.store(vectors.apply(total.args[0], vectors.load(slot), value), slot)

    def _loop_along_rows(self, loop: int) -> None:
        code, vectors, sums = self._code, self._along, self._sums(loop)
        width, group = vectors.width, self._across.width
        first_slot, raw = self._give_slots(sums), self.parameters.reserve(len(sums) * group * width)
        with code.loop(0, self._count, group) as first:
            end = code.integer("smin", group, code.integer("sub", self._count, first.index))
            with code.loop(0, end) as k:
                totals = self._one_problem(loop, code.integer("add", first.index, k.index))
                for number, total in enumerate(totals):
                    steps = (k.index, width), (raw + number * group * width, 1)
                    vectors.store(total, self._workspace(*steps))
            # Reducing several problems' vectors together takes half the shuffles.
            done = 0
            for op, same in itertools.groupby(total.args[0] for total in sums):
                with code.loop(done, done := done + len(list(same))) as s:
                    own = self._workspace((raw, 1), (s.index, group * width))
                    parts = [
                        vectors.load(code.offset("double", own, (n, width))) for n in range(group)
                    ]
                    result = vectors.reduce_each(op, parts * (width // group))
                    slot = self._workspace(
                        (first_slot, 1), (s.index, self._slot_size), (first.index, 1)
                    )
                    self._across.store(vectors.shuffle(result, result, range(group)), slot)

    def _one_problem(self, loop: int, j: Integer) -> list[str]:
        """Loop over a lane of one problem's rows, and return the vectors of its totals."""
        code, vectors, parameters = self._code, self._along, self.parameters
        rows, problem = self._program.loops[loop], code.integer("add", self._base, j)
        if rows.is_ordered:
            n_rows = parameters.of_problem(f"{rows.name}_lengths", problem)
        else:
            n_rows = parameters.get(f"{rows.name}_count")
        start, stop = self._share_of(n_rows)
        totals = [vectors.constant(NEUTRAL[total.args[0]]) for total in self._sums(loop)]
        if not self._tables:
            return self._run_of_rows(loop, j, n_rows, start, stop, totals)
        targets = []
        for output, table in zip(self._program.products, self._tables, strict=True):
            steps = [(problem, "problem"), (self._lane, "along")]
            strides = [(index, parameters.get(f"{output.name}_{axis}")) for index, axis in steps]
            targets.append(code.offset("double", parameters.get(output.name, "ptr"), *strides))
            with code.loop(0, table.n_sums, vectors.width) as k:
                vectors.store(
                    vectors.constant(0.0), code.offset("double", targets[-1], (k.index, 1))
                )
        with code.loop(start, stop, self._tile_rows, totals, vectors.kind) as tile:
            end = code.integer("smin", stop, code.integer("add", tile.index, self._tile_rows))
            neutral = self._run_of_rows(loop, j, n_rows, tile.index, end, totals)
            pairs = zip(self._sums(loop), tile.values, neutral, strict=True)
            tile.values = [vectors.apply(total.args[0], a, b) for total, a, b in pairs]
            self._sum_tile(rows, n_rows, tile.index, end, targets)
        return tile.values

    def _sum_tile(
        self,
        rows: RowsSignature,
        n_rows: Integer,
        start: Integer,
        stop: Integer,
        targets: list[str],
    ) -> None:
        code, vectors, tile = self._code, self._along, self._workspace((self._tile, 1))
        length = code.integer("sub", stop, start)
        whole = code.integer("and", length, -vectors.width)
        # A last vector that is not full holds rows that belong elsewhere, which must become zeros.
        with code.loop(whole, length, vectors.width) as last:
            mask = self._partial_vector(rows, n_rows, code.integer("add", start, last.index), stop)[
                1
            ]
            with code.loop(0, len(self._program.columns)) as column:
                place = code.offset("double", tile, (column.index, self._column_stride), (whole, 1))
                vectors.store(
                    vectors.select(mask, vectors.load(place), vectors.constant(0.0)), place
                )
        for output, table, target in zip(
            self._program.products, self._tables, targets, strict=True
        ):
            columns = self.parameters.get(f"{output.name}_table", "ptr")
            name, blocks = (
                products.function_name(table.shape),
                f"ptr {columns}, i64 {len(table.columns)}",
            )
            code.do(f"call void @{name}(ptr {tile}, i64 {length}, {blocks}, ptr {target})")

    def _partial_vector(
        self, rows: RowsSignature, n_rows: Integer, row: Integer, stop: Integer
    ) -> tuple[Integer, str]:
        """Return where to start a vector so that it stays in the array, and its wanted elements."""
        code, vectors = self._code, self._along
        first = row
        if not rows.is_ordered:
            first = code.integer("smin", row, code.integer("sub", n_rows, vectors.width))
        return first, vectors.between(
            code.integer("sub", row, first), code.integer("sub", stop, first)
        )

    def _elements(self, loop: int, problem: Integer, row: Integer, last: Integer) -> Elements:
        """Describe a vector of rows. Those from a table repeat row `last` rather than pass it."""
        code, parameters, rows = self._code, self.parameters, self._program.loops[loop]
        if not rows.is_ordered:
            return Elements(problem, row, "row")
        first = parameters.of_problem(f"{rows.name}_starts", problem)
        stride = parameters.stride(f"{rows.name}_order_problem")
        order = code.offset("i64", parameters.get(f"{rows.name}_order", "ptr"), (first, stride))
        places = [
            code.integer("smin", code.integer("add", row, k), last)
            for k in range(self._along.width)
        ]
        listed = [code.read_integer(order, code.integer("mul", place, stride)) for place in places]
        return Elements(problem, row, "row", listed)

    def _run_of_rows(
        self,
        loop: int,
        j: Integer,
        n_rows: Integer,
        start: Integer,
        stop: Integer,
        totals: list[str],
    ) -> list[str]:
        code, vectors, program = self._code, self._along, self._program
        rows, problem = program.loops[loop], code.integer("add", self._base, j)
        parts, last = [(start, stop, True)], code.integer("sub", n_rows, 1)
        if (
            totals
            and len(program.inside(loop)) <= _MOST_NODES_PRINTED_TWICE
            and not rows.is_ordered
        ):
            spare = code.integer("and", code.integer("sub", stop, start), vectors.width - 1)
            middle = code.integer("smax", start, code.integer("sub", stop, spare))
            parts = [(start, middle, False), (middle, stop, True)]
        for low, high, may_be_partial in parts:
            with code.loop(low, high, vectors.width, totals, vectors.kind) as row:
                first: Integer = row.index
                mask = ""
                if may_be_partial:
                    first, mask = self._partial_vector(rows, n_rows, row.index, stop)
                if rows.is_ordered:
                    ahead = code.integer("add", first, _LISTED_ROWS_AHEAD)
                    self._prefetch(loop, self._elements(loop, problem, ahead, last), vectors)
                elif loop and not any(source.is_listed for source in self._sources(loop)):
                    # The first loop of the next block skips rows, which defeats the hardware.
                    following = code.integer("add", problem, self.parameters.get("block"))
                    self._prefetch(loop, Elements(following, first, "row"), vectors)
                column = self._workspace(
                    (self._tile, 1), (code.integer("sub", row.index, start), 1)
                )
                elements = self._elements(loop, problem, first, last)
                row.values = self._row_body(loop, elements, j, row.values, mask, column)
            totals = row.values
        return totals
