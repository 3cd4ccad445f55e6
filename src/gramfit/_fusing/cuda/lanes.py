"""Kernels in which a thread takes problem `b` in one `lane` of its rows.

Lanes take turns at the rows, so that neighbouring threads read neighbouring memory.
"""

from gramfit._fusing.cuda.statements import (
    accumulated,
    block,
    defined,
    locate_rows,
    started,
    stored,
)
from gramfit._fusing.program import Program


def _row_loop(program: Program, loop: int) -> list[str]:
    (count, row), sums = locate_rows(program.loops[loop]), program.sums(loop)
    inside = [row, *map(defined, program.inside(loop)), *map(accumulated, sums)]
    for output in program.outputs:
        inside += stored(output, "i") if output.loop == loop else []
    head = f"for (Index i = lane; i < {count}; i += n_lanes)"
    if program.state:
        head = f"for (Index i = lane * lane_rows; i < min({count}, (lane + 1) * lane_rows); i++)"
    elif program.fills and program.splits:
        # With one row to a thread, a loop would only tempt the compiler to hoist every coefficient.
        head, inside = f"if (lane < {count})", ["Index i = lane", *inside]
    return [*map(started, sums), *block(head, inside)]


def lanes_body(program: Program) -> list[str]:
    """Return a kernel's statements."""
    lines: list[str] = []
    for loop in range(len(program.loops) + 1):
        lines += map(defined, program.before(loop))
        lines += _row_loop(program, loop) if loop < len(program.loops) else []
    for output in program.outputs:
        lines += stored(output, "lane") if output.loop is None else []
    return [
        "Index item = blockIdx.x * (Index)blockDim.x + threadIdx.x",
        "if (item >= n_problems * n_lanes) return",
        "Index b = problems_lie_together ? item % n_problems : item / n_lanes",
        "Index lane = problems_lie_together ? item / n_problems : item % n_lanes",
        *(block("for (; lane < n_steps; lane++)", lines) if program.state else lines),
    ]
