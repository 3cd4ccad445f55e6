"""Kernels that sum many products from a tile in shared memory.

A block of threads takes one lane of one problem, a tile of rows at a time. First its threads
compute the tile's columns. Then each adds up one register block of products. Every thread writes
its own sums, which are added in a fixed order afterwards, so results repeat bit for bit.
"""

from typing import NamedTuple

import numpy as np

from gramfit._fusing.blocks import BlockTable
from gramfit._fusing.cuda.statements import (
    accumulated,
    block,
    defined,
    locate_rows,
    started,
    stored,
    text,
)
from gramfit._fusing.graph import Node, UntraceableError
from gramfit._fusing.program import Program, in_order_of_use

BLOCK_SHAPE = (4, 6)
_WARP = 32
# A thread needs about 128 registers, and a multiprocessor has 65,536.
_FEWEST_THREADS, _MOST_THREADS = 256, 512
# Every card from compute capability 7.5 on gives a block this much without being asked.
_SHARED_VALUES = 48 * 1024 // 8
_FEWEST_TILE_ROWS = 4
# Warps that share out the columns each repeat what their own columns need.
_MOST_REPEATS = 3
# A longer kernel spills registers and is slow to compile.
_MOST_OPERATIONS = 4000


class Geometry(NamedTuple):
    """How a block's threads share the work."""

    n_threads: int
    n_groups: int
    """The number of thread blocks among which the register blocks are shared."""
    group_size: int
    """The number of register blocks in each."""
    tile_rows: int
    stride: int
    """The distance between the tile's rows. It is odd, which spreads a column over the banks."""

    @property
    def n_slices(self) -> int:
        """The number of threads that take turns at the rows of one register block."""
        return self.n_threads // self.group_size


def geometry_for(program: Program, tables: list[BlockTable]) -> Geometry:
    """Size a block of threads, and its tile."""
    n_blocks, stride = sum(len(table.columns) for table in tables), len(program.columns) | 1
    n_groups = -(-n_blocks // _MOST_THREADS)
    group_size = -(-n_blocks // n_groups)
    n_threads = max(_FEWEST_THREADS, group_size + -group_size % _WARP)
    if (tile_rows := min(n_threads, _SHARED_VALUES // stride)) < _FEWEST_TILE_ROWS:
        raise UntraceableError("its terms do not fit in shared memory")
    if len(program.nodes) > _MOST_OPERATIONS:
        raise UntraceableError("its terms take too many operations for a GPU's threads")
    return Geometry(n_threads, n_groups, group_size, tile_rows, stride)


def _filling(program: Program, geometry: Geometry) -> list[str]:
    """Compute a tile. If it has few rows, each warp takes only some of the columns."""
    per_part = geometry.tile_rows + -geometry.tile_rows % _WARP
    parts = np.array_split(np.arange(len(program.columns)), geometry.n_threads // per_part)
    needs = (in_order_of_use(program.columns[k] for k in numbers) for numbers in parts)
    if sum(map(len, needs)) > _MOST_REPEATS * len(program.nodes):
        parts = [np.concatenate(parts)]
    lines = []
    for part, numbers in enumerate(parts):
        body, sums = [locate_rows(program.loops[0])[1]], program.sums(0) if part == 0 else []
        own = {program.columns[k]: k for k in numbers if isinstance(program.columns[k], Node)}
        for node in in_order_of_use([*own, *(total.args[1] for total in sums)]):
            body += [] if node.loop is None else [defined(node)]
            if node in own:
                body.append(f"tile[r * {geometry.stride} + {own[node]}] = {text(node)}")
        body += [
            f"tile[r * {geometry.stride} + {k}] = {text(program.columns[k])}"
            for k in numbers
            if program.columns[k] not in own
        ]
        lines += block(f"if (part == {part})", [*body, *map(accumulated, sums)])
    return [
        f"int part = threadIdx.x / {per_part}, r = threadIdx.x % {per_part}",
        "Index i = first + r",
        *block("if (r < n_here)", lines),
    ]


def products_body(program: Program, tables: list[BlockTable], geometry: Geometry) -> list[str]:
    """Return a kernel's statements."""
    (height, width), count = BLOCK_SHAPE, locate_rows(program.loops[0])[0]
    sides, size = range(height + width), height * width
    n_blocks = sum(len(table.columns) for table in tables)
    multiplying = [f"double f{k} = tile[r * {geometry.stride} + c{k}]" for k in sides]
    multiplying += [f"s{k} += f{k // width} * f{height + k % width}" for k in range(size)]
    each_tile = [
        f"int n_here = min(stop - first, (Index){geometry.tile_rows})",
        *_filling(program, geometry),
        "__syncthreads()",
        *block(
            f"for (int r = slice; multiplies && r < n_here; r += {geometry.n_slices})", multiplying
        ),
        "__syncthreads()",
    ]
    writing, before = [], 0
    for output, table in zip(program.products, tables, strict=True):
        name, lane = output.name, f"(lane * {geometry.n_slices} + slice)"
        start = f"{name} + b * {name}_problem + {lane} * {name}_along + (own - {before}) * {size}"
        condition = (
            f"multiplies && own >= {before} && own < {(before := before + len(table.columns))}"
        )
        writing += block(
            f"if ({condition})",
            [f"double *sums = {start}", *(f"sums[{k}] = s{k}" for k in range(size))],
        )
    along = f"(lane * {geometry.tile_rows} + threadIdx.x)"
    others = [line for output in program.outputs for line in stored(output, along)]
    return [
        f"__shared__ double tile[{geometry.tile_rows * geometry.stride}]",
        f"Index group = blockIdx.x % {geometry.n_groups}, item = blockIdx.x / {geometry.n_groups}",
        "Index b = item / n_lanes_now, lane = item % n_lanes_now",
        f"Index share = ({count} + n_lanes - 1) / n_lanes, start = (first_lane + lane) * share",
        f"Index stop = min({count}, start + share)",
        f"int own = group * {geometry.group_size} + threadIdx.x % {geometry.group_size}",
        f"int slice = threadIdx.x / {geometry.group_size}",
        f"bool multiplies = own < {n_blocks} && slice < {geometry.n_slices}",
        *(f"int c{k} = multiplies ? table[own * {len(sides)} + {k}] : 0" for k in sides),
        *(f"double s{k} = 0" for k in range(size)),
        *map(defined, program.before(0)),
        *map(started, program.sums(0)),
        *block(
            f"for (Index first = start; first < stop; first += {geometry.tile_rows})", each_tile
        ),
        *writing,
        *block(f"if (group == 0 && threadIdx.x < {geometry.tile_rows})", others),
    ]
