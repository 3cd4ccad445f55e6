"""Kernels that repeat a step, with the state in registers.

With no rows, one thread takes each problem, and keeps its fields in shared memory. Otherwise a warp
shares each mini-batch, and all its threads follow the same state.
"""

from gramfit._fusing.cuda.statements import (
    WARP,
    Body,
    Statements,
    block,
    row_at,
    row_count,
    shared_among,
    written,
)
from gramfit._fusing.program import Program


def problems_per_block(program: Program) -> int:
    """Return how many problems a block takes. It is one warp, as steps have few to spread."""
    return 1 if program.loops else WARP


def _over_batch(program: Program, loop: int, code: Statements) -> list[str]:
    rows, sums = program.loops[loop], program.sums(loop)
    stop = f"min({row_count(rows)}, (step + 1) * lane_rows)"
    uses = [([total.args[1]], code.accumulated(total)) for total in sums]
    return [
        *map(code.started, sums),
        *block(
            f"for (Index i = step * lane_rows + threadIdx.x; i < {stop}; i += {WARP})",
            [row_at(rows, "i"), *code.computed(program.inside(loop), uses)],
        ),
        *(line for total in sums for line in shared_among(total, WARP)),
    ]


def steps_body(program: Program, most_shared_values: int) -> Body:
    """Write the kernel."""
    code, (following, *recorded) = Statements(), program.outputs
    fields = [node for node in program.nodes if node.op == "field" and not node.args[0].by_value]
    state = {
        node: f"state[{node.args[1]}]" for node in fields if node.args[0].name == program.state
    }
    others = [node for node in fields if node not in state and not program.loops]
    # Reading these as volatile keeps the compiler from moving them all to registers, which spills.
    places = state | {
        node: f"held[{k * WARP}]" for k, node in enumerate(others[: most_shared_values // WARP])
    }
    copying = [f"{place} = {code.text(node)}" for node, place in places.items()]
    code.places, entries = places, range(len(following.values))

    step: list[str] = []
    for loop in range(len(program.loops)):
        step += [*map(code.defined, program.before(loop)), *_over_batch(program, loop, code)]
    step += code.computed(program.before(len(program.loops)), code.stores(recorded, "step"))
    step += (f"double next{k} = {code.text(following.values[k])}" for k in entries)
    step += (f"state[{k}] = next{k}" for k in entries)
    per_block = problems_per_block(program)
    lines = [
        f"Index b = blockIdx.x * (Index){per_block} + threadIdx.x % {per_block}",
        "if (b >= n_problems) return",
        "volatile double *held = shared + threadIdx.x",
        f"double state[{len(entries)}]",
        *copying,
        *block("for (Index step = 0; step < n_steps; step++)", step),
        *block(
            f"if (threadIdx.x < {per_block})",
            (written(following, k, "0", f"state[{k}]") for k in entries),
        ),
    ]
    return Body(lines, WARP, (len(places) - len(state)) * WARP)
