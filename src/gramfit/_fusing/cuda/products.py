"""Kernels that sum many products from a tile in shared memory.

A block of threads takes one lane of one problem, a tile of rows at a time. Its threads copy the
tile's input to shared memory, and compute the tile's columns from that. Then each adds up one
register block of products, while the next tile's input is on its way. All partial sums are added in
a fixed order, so results repeat bit for bit.
"""

import math

import numpy as np

from gramfit._devices import Card
from gramfit._fusing.arguments import Arguments, Source
from gramfit._fusing.blocks import block_table
from gramfit._fusing.cuda.statements import (
    WARP,
    Body,
    Statements,
    block,
    combined,
    in_row,
    loaded,
    row_at,
    row_count,
    shared_among,
    start_of,
    unrolled,
    written,
)
from gramfit._fusing.graph import Node, UntraceableError
from gramfit._fusing.program import Program, in_order_of_use
from gramfit._types import Array

_SHAPE = (4, 6)
# A thread needs about 128 registers, and a multiprocessor has 65,536.
_FEWEST_THREADS, _MOST_THREADS = 256, 512
_FEWEST_TILE_ROWS = 4
_RESIDENT = 512
# Each value on its way from global memory holds two of a thread's registers.
_LOADS_IN_FLIGHT = 8
# Warps that share out the columns each repeat what their own columns need.
_MOST_REPEATS = 3
# A longer kernel spills registers and is slow to compile.
_MOST_OPERATIONS = 4000
# A thread takes between these many rows. Rounding grows with their number.
_ROWS_PER_THREAD, _BLOCKS_PER_MULTIPROCESSOR = (128, 8192), 8


def _position(column: Array) -> Array:
    """Return a column's place in a row of the tile. Gaps spread strided reads over the banks."""
    return column + column // 16


class ProductKernel:
    """Sizes the blocks and the tile for a program, and writes their statements."""

    def __init__(self, program: Program, card: Card) -> None:
        if len(program.nodes) > _MOST_OPERATIONS:
            raise UntraceableError("its terms take too many operations for a GPU's threads")
        self._program, self._card = program, card
        self.tables = [block_table(output, _SHAPE) for output in program.products]
        self.positions = _position(np.concatenate([table.columns for table in self.tables]))
        """(register blocks, their columns): where each lies in a row of the tile."""
        self.n_groups = -(-len(self.positions) // _MOST_THREADS)
        """The number of thread blocks among which the register blocks are shared."""
        self._group_size = -(-len(self.positions) // self.n_groups)
        self._n_threads = max(_FEWEST_THREADS, self._group_size + -self._group_size % WARP)
        self._n_slices = self._n_threads // self._group_size
        """The number of threads that take turns at the rows of one register block."""
        self._sources: list[Source] = [*dict.fromkeys(n.args[0] for n in program.loads(0))]

        # Odd distances between rows spread a column over the banks.
        self._stride = (_position(len(program.columns) - 1) + 1) | 1
        widths = sum(source.n_columns | 1 for source in self._sources)
        in_flight = _LOADS_IN_FLIGHT * self._n_threads // max(1, widths)
        fitting = card.shared_bytes // 8 // (self._stride + widths)
        rows = min(self._n_threads, max(WARP, in_flight), fitting)
        if rows < _FEWEST_TILE_ROWS:
            raise UntraceableError("its terms do not fit in shared memory")
        self._tile_rows = rows - rows % WARP or rows
        self._shared_values = max(
            self._tile_rows * (self._stride + widths),
            self._n_threads * _SHAPE[1],
            len(program.sums(0)) * self._n_threads // WARP,
        )

    def count_lanes(self, arguments: Arguments) -> int:
        """Return the number of shares that each problem's rows are cut into."""
        least, most = (n * self._n_slices for n in _ROWS_PER_THREAD)
        enough = _BLOCKS_PER_MULTIPROCESSOR * self._card.n_multiprocessors
        per_wave = max(1, enough // (arguments.n_problems * self.n_groups))
        n_lanes = per_wave * -(-arguments.n_rows // (most * per_wave))
        return min(n_lanes, -(-arguments.n_rows // least))

    def _fetching(self, source: Source, by_rows: bool, offset: int) -> tuple[list[str], ...]:
        """Return a source's declaration, its loads, and their stores to shared memory.

        Threads visit a tile's values `e` in the order of memory. Each is in row `r` and column `c`.
        """
        name, width, n_rows = source.name, source.n_columns, self._tile_rows
        rows, count = self._program.loops[0], -(-width * n_rows // self._n_threads)
        head = f"for (int k = 0; k < {count}; k++)"
        finding = f"int e = threadIdx.x + k * {self._n_threads}, "
        finding += (
            f"r = e / {width}, c = e % {width}"
            if by_rows
            else f"r = e % {n_rows}, c = e / {n_rows}"
        )
        load = [row_at(rows, "next + r"), f"{name}_next[k] = {in_row(source, 'c')}"]
        if by_rows and not rows.is_ordered:
            place = f"{start_of(source)} + next * {name}_row + e + r * ({name}_row - {width})"
            load = [f"{name}_next[k] = {loaded(name, source.dtype, place)}"]
        is_wanted = f"e < n_next * {width}" if by_rows else f"r < n_next && c < {width}"
        store = f"shared[{offset} + r * {width | 1} + c] = {name}_next[k]"
        return (
            [f"double {name}_next[{count}] = {{0}}"],
            unrolled(head, [finding, *block(f"if ({is_wanted})", load)]),
            unrolled(head, [finding, f"if (e < {width * n_rows}) {store}"]),
        )

    def _filling(self, code: Statements) -> list[str]:
        """Compute a tile. If it has few rows, each warp takes only some of the columns."""
        program, per_part = self._program, self._tile_rows + -self._tile_rows % WARP
        columns = program.columns
        for n_parts in range(self._n_threads // per_part, 0, -1):
            parts = np.array_split(np.arange(len(columns)), n_parts)
            needs = (in_order_of_use(columns[k] for k in numbers) for numbers in parts)
            if sum(map(len, needs)) <= _MOST_REPEATS * len(program.nodes):
                break
        lines = []
        for part, numbers in enumerate(parts):
            uses = [
                ([columns[k]], f"own_row[{_position(k)}] = {code.text(columns[k])}")
                for k in numbers
            ]
            if part == 0:
                uses += (([total.args[1]], code.accumulated(total)) for total in program.sums(0))
            nodes = in_order_of_use(values[0] for values, _ in uses)
            work = code.computed([node for node in nodes if node.loop is not None], uses)
            lines += block(f"if (part == {part})", work)
        return [
            f"int part = threadIdx.x / {per_part}, r = threadIdx.x % {per_part}",
            f"double *own_row = shared + r * {self._stride}",
            *block("if (r < n_here)", lines),
        ]

    def _multiplying(self) -> list[str]:
        (height, width), n_slices = _SHAPE, self._n_slices
        lines = [f"double f{k} = shared[c{k} + r * {self._stride}]" for k in range(height + width)]
        lines += [f"s{k} += f{k // width} * f{height + k % width}" for k in range(height * width)]
        head = f"for (int r = 0; r < n_here - slice; r += {n_slices})"
        return block("if (multiplies)", unrolled(head, lines, 2))

    def _writing_products(self) -> list[str]:
        """Add up the slices through shared memory, one row of the register blocks at a time."""
        (height, width), size, lines = _SHAPE, self._group_size, []
        adding = [
            "double sum = 0",
            f"for (int k = 0; k < {self._n_slices}; k++) sum += shared[e + k * {size * width}]",
            f"int own = group * {size} + e / {width}",
        ]
        for i in range(height):
            stores, before = [], 0
            for output, table in zip(self._program.products, self.tables, strict=True):
                entry = f"((own - {before}) * {height * width} + {i * width} + e % {width})"
                condition = f"own >= {before} && own < {(before := before + len(table.columns))}"
                stores.append(f"if ({condition}) {written(output, entry, 'lane', 'sum')}")
            head = f"for (int e = threadIdx.x; e < {size * width}; e += {self._n_threads})"
            lines += [
                "__syncthreads()",
                *(f"shared[threadIdx.x * {width} + {j}] = s{i * width + j}" for j in range(width)),
                "__syncthreads()",
                *block(head, adding + stores),
            ]
        return lines

    def _writing_others(self, code: Statements) -> list[str]:
        """Combine the sums that each thread took of its own rows."""
        sums, n_warps = self._program.sums(0), -(-self._tile_rows // WARP)
        at = {total: f"shared[{k * n_warps} + warp]" for k, total in enumerate(sums)}
        adding = [f"{code.text(t)} = {combined(t, code.text(t), at[t])}" for t in sums]
        return [
            "__syncthreads()",
            f"int warp = threadIdx.x / {WARP}",
            *block(
                f"if (warp < {n_warps})",
                [
                    *(line for total in sums for line in shared_among(total, WARP)),
                    *(f"if (threadIdx.x % {WARP} == 0) {at[t]} = {code.text(t)}" for t in sums),
                ],
            ),
            "__syncthreads()",
            "if (group != 0 || threadIdx.x != 0) return",
            *block(f"for (warp = 1; warp < {n_warps}; warp++)", adding),
            *code.computed([], code.stores(self._program.outputs, "lane")),
        ]

    def body(self, strides: dict[str, int]) -> Body:
        """Write the kernel for the strides that are known."""
        program, code, n_rows, size = self._program, Statements(), self._tile_rows, self._group_size
        declaring, loading, storing = list[str](), list[str](), list[str]()
        offset = n_rows * self._stride
        for source in self._sources:
            by_rows = strides.get(f"{source.name}_column") == 1
            declaration, loads, stores = self._fetching(source, by_rows, offset)
            declaring, loading, storing = declaring + declaration, loading + loads, storing + stores
            own: list[Node] = [node for node in program.loads(0) if node.args[0] == source]
            row = f"{offset} + r * {source.n_columns | 1}"
            code.places |= {node: f"shared[{row} + {node.args[1]}]" for node in own}
            offset += n_rows * (source.n_columns | 1)
        counting = f"n_next = min(stop - next, (Index){n_rows})"
        each_tile = [
            *storing,
            "int n_here = n_next",
            f"next += {n_rows}",
            counting,
            *loading,
            "__syncthreads()",
            *self._filling(code),
            "__syncthreads()",
            *self._multiplying(),
        ]
        count, n_sides = row_count(program.loops[0]), sum(_SHAPE)
        lines = [
            f"int group = blockIdx.x % {self.n_groups}, item = blockIdx.x / {self.n_groups}",
            "Index b = item / n_lanes_now, lane = item % n_lanes_now",
            f"Index share = ({count} + n_lanes * {n_rows} - 1) / (n_lanes * {n_rows}) * {n_rows}",
            f"Index next = (first_lane + lane) * share, stop = min({count}, next + share)",
            f"int own = group * {size} + threadIdx.x % {size}, slice = threadIdx.x / {size}",
            f"bool multiplies = own < {len(self.positions)} && slice < {self._n_slices}",
            *(
                f"int c{k} = multiplies ? table[own * {n_sides} + {k}] + slice * {self._stride} : 0"
                for k in range(n_sides)
            ),
            *(f"double s{k} = 0" for k in range(math.prod(_SHAPE))),
            *map(code.defined, program.before(0)),
            *map(code.started, program.sums(0)),
            *declaring,
            f"int {counting}",
            *loading,
            *block("while (next < stop)", each_tile),
            *self._writing_products(),
            *self._writing_others(code),
        ]
        return Body(
            lines, self._n_threads, self._shared_values, max(1, _RESIDENT // self._n_threads)
        )
