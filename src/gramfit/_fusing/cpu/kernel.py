"""Choosing a schedule for a call on the CPU, and running its kernel in threads."""

import itertools
import math
from typing import Any

import numpy as np

from gramfit._devices import Backend, llvm
from gramfit._fusing.arguments import Arguments
from gramfit._fusing.cpu.printer import Printer, Schedule
from gramfit._fusing.cpu.products import blocks_for
from gramfit._fusing.graph import UntraceableError
from gramfit._fusing.program import Program
from gramfit._types import Indices

# A block along the rows stays in the cache between its loops. One across problems reads long runs.
_BLOCK_ALONG_ROWS, _BLOCK_ACROSS_PROBLEMS, _VALUES_PER_BLOCK = 64, 512, 2**12
# With more slots than this, a vector for each would push the loop's data out of the nearest cache.
_MOST_VECTOR_SLOTS = 256
# A lane with a table of sums must be long enough to pay for writing that table.
_PRODUCT_LANE_ROWS, _FEWEST_PRODUCT_LANES = (2**9, 2**14), 16
_SHARES_PER_THREAD = 8
# Starting threads costs about as much as this many scalar operations, a load counting as four.
_WORTH_THREADS = 2**22


def _as_integer(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(value.__array_interface__["data"][0])
    return int(value.view(np.int64) if isinstance(value, np.float64) else value)


class CpuKernel:
    """A program, and its machine code for each layout of its arguments."""

    def __init__(self, program: Program, processor: llvm.Processor) -> None:
        self.program, self._processor = program, processor
        self.tables = [blocks_for(output, processor) for output in program.products]
        self._compiled: dict[Any, tuple[Any, list[str], int]] = {}
        self._n_slots = sum(math.prod(field.lead) for field in program.fields)

    def count_lanes(self, arguments: Arguments) -> int:
        """Return the number of shares that each problem's rows are cut into."""
        length = arguments.bk.fusing.lane_rows
        if self.tables:
            length = arguments.n_problems * arguments.n_rows // _FEWEST_PRODUCT_LANES + 1
            length = np.clip(length, *_PRODUCT_LANE_ROWS)
        return max(1, -(-arguments.n_rows // int(length)))

    def on_device(self, table: Indices, bk: Backend) -> Indices:
        """Return one of the kernel's own tables, where the backend can read it."""
        return table

    def schedule(self, arguments: Arguments) -> Schedule:
        """Decide how to use vectors, from the shapes and strides alone."""
        width, count, program = self._processor.vector_width, arguments.n_problems, self.program
        lengths = [rows.n_rows for rows in arguments.rows if rows.subsets is None is rows.shuffle]
        shortest = min(lengths, default=math.inf)
        can_cross = len(lengths) == len(arguments.rows) and not (self.tables or program.state)
        is_short = shortest < (2 * width if count >= width else width)
        if can_cross and (is_short or (arguments.problems_lie_together and count >= width)):
            return Schedule(width, width if count >= width else 1, True, _BLOCK_ACROSS_PROBLEMS)
        if shortest < width:
            raise UntraceableError("its problems have fewer rows than a vector holds")
        if count == 1 or (program.loops and self._n_slots > _MOST_VECTOR_SLOTS) or self.tables:
            return Schedule(width, 1, False, 1)
        return Schedule(width, width, False, _BLOCK_ALONG_ROWS)

    def _machine_code(self, schedule: Schedule, strides: dict[str, int]) -> tuple[Any, ...]:
        if (key := (schedule, *strides.items())) not in self._compiled:
            printer = Printer(self.program, schedule, strides, self.tables)
            function, parameters = (
                llvm.compile_kernel(printer.source, self._processor),
                printer.parameters,
            )
            self._compiled[key] = function, parameters.names, parameters.workspace_size
        return self._compiled[key]

    def run(self, arguments: Arguments, lanes: range, n_lanes: int, **steps: int) -> None:
        """Run some of the lanes, whose results go to the start of each output."""
        bk, count, schedule = arguments.bk, arguments.n_problems, self.schedule(arguments)
        function, names, workspace_size = self._machine_code(schedule, arguments.unit_strides)
        width = max((rows.x.operand.n_features + 2 for rows in arguments.rows), default=0)
        row_values, group = arguments.n_rows * width, schedule.problem_width
        if schedule.across_problems and arguments.problems_lie_together:
            block = min(schedule.block, count // group * group)
        else:
            block = max(group, _VALUES_PER_BLOCK // max(1, row_values) // group * group)
            block = min(block, schedule.block, max(group, count // group * group))
        n_blocks = -(-count // block)
        values = {"n_steps": 1, **arguments.values, **steps}
        values |= {"n_problems": count, "n_lanes": n_lanes, "first_lane": lanes.start}
        values |= {"block": block, "n_blocks": n_blocks}
        for output, table in zip(self.program.products, self.tables, strict=True):
            values[f"{output.name}_table"] = table.columns
        parameters = np.array([_as_integer(values[name]) for name in names], np.int64)

        def run_share(items: tuple[int, int]) -> None:
            workspace = bk.put(bk.empty((workspace_size + 8,)), ..., 0.0)
            aligned = _as_integer(workspace) + -_as_integer(workspace) % 64
            function(_as_integer(parameters), *items, aligned)

        n_items, n_shares = n_blocks * len(lanes), 1
        n_operations = len(self.program.nodes) + sum(table.n_sums for table in self.tables)
        each = (n_operations + 4 * width) * max(arguments.n_rows, 8, values["n_steps"])
        if count * each >= _WORTH_THREADS and bk.thread_count() > 1:
            n_shares = min(n_items, _SHARES_PER_THREAD * bk.thread_count())
        ends = [n_items * share // n_shares for share in range(n_shares + 1)]
        bk.map(run_share, list(itertools.pairwise(ends)))
