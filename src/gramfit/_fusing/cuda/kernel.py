"""Choosing the shape of a call's kernel on a GPU, and launching it."""

import re
from typing import Any

import numpy as np

from gramfit._devices import Backend, Card
from gramfit._fusing.arguments import Arguments
from gramfit._fusing.cuda.products import ProductKernel
from gramfit._fusing.cuda.statements import PRELUDE, Body, block, c_type
from gramfit._fusing.cuda.steps import problems_per_block, steps_body
from gramfit._fusing.cuda.teams import TeamKernel
from gramfit._fusing.graph import UntraceableError
from gramfit._fusing.program import Program
from gramfit._types import Array, Indices

# A large kernel takes seconds to compile, and on a few threads it is slow to run too.
_MOST_SERIAL_OPERATIONS, _FEW_THREADS = 1000, 32


class CudaKernel:
    """A program, and its source for each layout of its arguments."""

    def __init__(self, program: Program, card: Card) -> None:
        self.program, self._card = program, card
        self._products = ProductKernel(program, card) if program.products else None
        self._teams = TeamKernel(program, card.n_multiprocessors)
        self.tables = self._products.tables if self._products else []
        self._row_widths = {
            f"{source.name}_row": source.n_columns
            for source in (node.args[0] for node in program.nodes if node.op == "load")
        }
        self._sources: dict[Any, tuple[str, list[str], Body]] = {}
        self._uploaded: dict[tuple[int, int], Array] = {}

    def count_lanes(self, arguments: Arguments) -> int:
        """Return the number of shares that each problem's rows are cut into."""
        program = self.program
        if program.state:
            return 1
        n_threads = arguments.n_problems * (max(1, arguments.n_rows) if program.splits else 1)
        if len(program.nodes) > _MOST_SERIAL_OPERATIONS and n_threads < _FEW_THREADS:
            raise UntraceableError("it is a large kernel for very few threads")
        if self._products:
            return self._products.count_lanes(arguments)
        return self._teams.plan(arguments)[1]

    def on_device(self, table: Indices, bk: Backend) -> Array:
        """Return one of the kernel's own tables, which is uploaded once to each device."""
        if (key := (id(table), bk.device.id)) not in self._uploaded:
            self._uploaded[key] = bk.from_numpy(table)
        return self._uploaded[key]

    def _declared(self, name: str, value: Any) -> str:
        if np.isscalar(value):
            return f"{'double' if isinstance(value, float) else 'Index'} {name}"
        program = self.program
        is_output = name in [o.name for o in program.outputs] + [o.name for o in program.products]
        # The state is overwritten in place. Beside a tile, the compiler would move every field
        # out of the loop and into registers, if it knew that none can change.
        may_change = program.state or (program.products and name.startswith("field"))
        pointer = "*" if may_change else "*__restrict__ "
        return f"{'const ' * (not is_output)}{c_type(value.dtype)} {pointer}{name}"

    def _source(
        self, body: Body, values: dict[str, Any], constants: dict[str, int]
    ) -> tuple[str, list[str], Body]:
        used = set(re.findall(r"\w+", "\n".join(body.lines)))
        known = [f"const Index {name} = {v}" for name, v in constants.items() if name in used]
        names = [name for name in values if name in used and name not in constants]
        declared = ", ".join(self._declared(name, values[name]) for name in names)
        bounds = f"__launch_bounds__({body.n_threads}, {body.blocks_at_once})"
        head = f'extern "C" __global__ void {bounds} kernel({declared})'
        statements = block(head, ["extern __shared__ double shared[]", *known, *body.lines])
        lines = (line if line.endswith(("{", " }")) else f"{line};" for line in statements[:-1])
        return "\n".join([PRELUDE, *lines, "}", ""]), names, body._replace(lines=[])

    def run(self, arguments: Arguments, lanes: range, n_lanes: int, **steps: int) -> None:
        """Run some of the lanes. Only a kernel that sums products takes fewer than all."""
        bk, count, products, teams = arguments.bk, arguments.n_problems, self._products, None
        values = {**arguments.values, **steps, "n_problems": count, "n_lanes": n_lanes}
        if products:
            n_blocks = count * len(lanes) * products.n_groups
            values["table"] = self.on_device(products.positions, bk)
            values |= {"first_lane": lanes.start, "n_lanes_now": len(lanes)}
        elif steps:
            n_blocks = -(-count // problems_per_block(self.program))
        else:
            teams = self._teams.plan(arguments)[0]
            n_blocks = -(-count * n_lanes // teams.items_per_block)
        # As constants, these save registers and address arithmetic.
        constants = arguments.unit_strides | {
            "problems_lie_together": int(arguments.problems_lie_together),
            **{name: 1 for name in ("n_problems", "n_lanes") if values[name] == 1},
            **{name: width for name, width in self._row_widths.items() if values[name] == width},
        }
        if (layout := (teams, *constants.items())) not in self._sources:
            if products:
                body = products.body(constants)
            elif teams:
                body = self._teams.body(teams)
            else:
                body = steps_body(self.program, self._card.shared_bytes // 8)
            self._sources[layout] = self._source(body, values, constants)
        source, names, body = self._sources[layout]
        given = [values[name] for name in names]
        bk.launch(source, given, n_blocks, body.n_threads, 8 * body.shared_values)
