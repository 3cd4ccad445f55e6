"""Choosing the shape of a call's kernel on a GPU, and launching it."""

import re
from typing import Any

import numpy as np

from gramfit._fusing.arguments import Arguments
from gramfit._fusing.blocks import block_table
from gramfit._fusing.cuda.lanes import lanes_body
from gramfit._fusing.cuda.products import BLOCK_SHAPE, geometry_for, products_body
from gramfit._fusing.cuda.statements import PRELUDE, block, c_type
from gramfit._fusing.graph import UntraceableError
from gramfit._fusing.program import Output, ProductOutput, Program

_THREADS = 128
# A large kernel takes seconds to compile, and on a few threads it is slow to run too.
_MOST_SERIAL_OPERATIONS, _FEW_THREADS = 1000, 32
# A thread that sums products takes between these many rows, and enough blocks to fill a card.
_PRODUCT_LANE_ROWS, _ENOUGH_BLOCKS = (128, 2048), 512


class CudaKernel:
    """A program, and its source for each layout of its arguments."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.tables = [block_table(output, BLOCK_SHAPE) for output in program.products]
        self._geometry = geometry_for(program, self.tables) if self.tables else None
        self._sources: dict[Any, tuple[str, list[str]]] = {}

    def count_lanes(self, arguments: Arguments) -> int:
        """Return the number of shares that each problem's rows are cut into."""
        program = self.program
        n_threads = arguments.n_problems * (max(1, arguments.n_rows) if program.splits else 1)
        if len(program.nodes) > _MOST_SERIAL_OPERATIONS and n_threads < _FEW_THREADS:
            raise UntraceableError("it is a large kernel for very few threads")
        length = 1 if program.fills and program.splits else arguments.bk.fusing.lane_rows
        if self._geometry:
            slices = self._geometry.n_slices
            length = slices * np.clip(n_threads // (slices * _ENOUGH_BLOCKS), *_PRODUCT_LANE_ROWS)
        return int(max(1, -(-arguments.n_rows // length)))

    def results_per_lane(self, output: Output | ProductOutput) -> int:
        """Return how many partial sums of an output each lane writes."""
        if self._geometry is None:
            return 1
        return self._geometry.tile_rows if isinstance(output, Output) else self._geometry.n_slices

    def _declared(self, name: str, value: Any) -> str:
        if np.isscalar(value):
            return f"{'double' if isinstance(value, float) else 'Index'} {name}"
        outputs = [output.name for output in self.program.outputs]
        is_output = name in outputs + [output.name for output in self.program.products]
        # A step reads the state that the one before it wrote, so those two arrays overlap.
        pointer = "*" if self.program.state else "*__restrict__ "
        return f"{'const ' * (not is_output)}{c_type(value.dtype)} {pointer}{name}"

    def _source(
        self, values: dict[str, Any], constants: dict[str, int], n_threads: int
    ) -> tuple[str, list[str]]:
        program, geometry = self.program, self._geometry
        body = products_body(program, self.tables, geometry) if geometry else lanes_body(program)
        used = set(re.findall(r"\w+", "\n".join(body)))
        known = [f"const Index {name} = {v}" for name, v in constants.items() if name in used]
        names = [name for name in values if name in used and name not in constants]
        declared = ", ".join(self._declared(name, values[name]) for name in names)
        head = f'extern "C" __global__ void __launch_bounds__({n_threads}) kernel({declared})'
        lines = (
            line if line.endswith(("{", "}")) else f"{line};" for line in block(head, known + body)
        )
        return "\n".join([PRELUDE, *lines, ""]), names

    def run(self, arguments: Arguments, lanes: range, n_lanes: int, **steps: int) -> None:
        """Run some of the lanes. Only a kernel that sums products takes fewer than all."""
        bk, count = arguments.bk, arguments.n_problems
        values = {**arguments.values, **steps, "n_problems": count, "n_lanes": n_lanes}
        n_blocks, n_threads = -(-count * n_lanes // _THREADS), _THREADS
        if geometry := self._geometry:
            n_blocks, n_threads = count * len(lanes) * geometry.n_groups, geometry.n_threads
            values["table"] = bk.indices(np.concatenate([table.columns for table in self.tables]))
            values |= {"first_lane": lanes.start, "n_lanes_now": len(lanes)}
        # As constants, these save registers and address arithmetic.
        constants = arguments.unit_strides | {
            "problems_lie_together": int(arguments.problems_lie_together),
            **{name: 1 for name in ("n_problems", "n_lanes") if values[name] == 1},
        }
        if (layout := tuple(constants.items())) not in self._sources:
            self._sources[layout] = self._source(values, constants, n_threads)
        source, names = self._sources[layout]
        bk.launch(source, [values[name] for name in names], n_blocks, n_threads)
