"""Kernels in which a team of neighbouring threads shares the rows of one lane of problem `b`.

A team reads consecutive rows, so its loads are coalesced, and combines its sums by shuffles. It
then hands them over through shared memory, and one thread finishes each problem. Teams take several
problems in turn, so that no thread is idle for that last part.
"""

from typing import Any, NamedTuple

from gramfit._fusing.arguments import Arguments, Source
from gramfit._fusing.cuda.statements import (
    WARP,
    Body,
    Statements,
    block,
    declared,
    in_row,
    loaded,
    row_at,
    row_count,
    shared_among,
    start_of,
    unrolled,
    written,
)
from gramfit._fusing.graph import Node
from gramfit._fusing.program import Output, Program, in_order_of_use

_THREADS = 128
# Each multiprocessor should get this many threads, to hide the latency of memory.
_THREADS_TO_FILL = 2048
# A thread takes between these many rows of a long problem. Rounding grows with their number.
_ROWS_PER_THREAD = (16, 2048)
_LONGEST_UNSPLIT = 256
# Eight doubles are two whole sectors. Larger teams only spend more on shuffles.
_USUAL_TEAM, _SMALLEST_TEAM = 8, 4
_MOST_KEPT_ROWS, _MOST_KEPT_VALUES = 8, 32
# Shared memory for each purpose, in doubles. More would leave room for too few blocks.
_MOST_STAGED, _MOST_HANDED_OVER = 3584, 2560
_LOADS_IN_FLIGHT, _MOST_UNROLLED_OPERATIONS = 8, 400


class Teams(NamedTuple):
    """How a block's threads share the work."""

    size: int
    n_threads: int
    n_turns: int = 1
    kept_rows: int = 0
    """The rows that each thread holds in registers, if two loops read the same ones."""
    staged: frozenset[str] = frozenset()
    """The row-major arrays that pass through shared memory, so that their accesses coalesce."""
    stage_width: int = 0
    """The distance between staged rows. It is odd, which spreads a column over the banks."""

    @property
    def items_per_block(self) -> int:
        """The number of lanes, of any problems, that a block takes."""
        return self.n_threads // self.size * self.n_turns


def _power_of_two_from(count: float) -> int:
    return 1 << max(0, int(-(-count // 1)) - 1).bit_length()


class TeamKernel:
    """Chooses the teams for a call of a program, and writes their statements."""

    def __init__(self, program: Program, n_multiprocessors: int) -> None:
        self._program, self._enough_threads = program, n_multiprocessors * _THREADS_TO_FILL
        loops = range(len(program.loops))
        self._last = [output for output in program.outputs if output.loop is None]
        for_rows = [v for out in program.outputs if out.loop is not None for v in out.values]
        self._by_team = {
            *in_order_of_use([*for_rows, *(s for k in loops for s in program.sums(k))])
        }
        self._by_one = [n for n in program.nodes if n not in self._by_team and n.op != "field"]
        used = [value for output in self._last for value in output.values]
        used += [node for user in self._by_one for node in user.inputs]
        self._handed_over: list[Any] = [
            *dict.fromkeys(v for v in used if v in self._by_team and v.op != "field")
        ]
        self._sources = [[*dict.fromkeys(n.args[0] for n in program.loads(k))] for k in loops]
        self._rereads = len(loops) == 2 and program.loops[0] == program.loops[1]
        self._one_row_each = program.fills and program.splits

    def _row_major(self, arguments: Arguments) -> dict[str, int]:
        """Return the width of each loop's widest source, and of each output, if it is row-major."""
        program, widths = self._program, {}
        for rows, sources in zip(program.loops, self._sources, strict=True):
            widest = max(sources, key=lambda source: source.n_columns, default=None)
            if widest and not rows.is_ordered and arguments.values[f"{widest.name}_column"] == 1:
                widths[widest.name] = widest.n_columns
        for output in program.outputs:
            if output.loop is not None and output.symbols.memory_order[-1] == 0:  # type: ignore[index]
                widths[output.name] = len(output.values)
        return {name: n for name, n in widths.items() if 1 < n < _MOST_STAGED // WARP}

    def _team_size(self, arguments: Arguments, length: float) -> int:
        if arguments.problems_lie_together or length < _SMALLEST_TEAM:
            return 1
        rows_each = _MOST_KEPT_ROWS if self._rereads else 8 * _MOST_KEPT_ROWS
        wanted = max(
            _USUAL_TEAM, length / rows_each, self._enough_threads / 2 / arguments.n_problems
        )
        return max(_SMALLEST_TEAM, min(WARP, _power_of_two_from(min(wanted, length / 4))))

    def plan(self, arguments: Arguments) -> tuple[Teams, int]:
        """Choose the teams, and the number of lanes in a problem, from shapes and strides alone."""
        program, count, longest = self._program, arguments.n_problems, arguments.n_rows
        if not program.loops:
            return Teams(1, _THREADS), 1
        length = max(rows.n_values / rows.n_problems for rows in arguments.rows)
        size, widths = self._team_size(arguments, length), self._row_major(arguments)
        if self._one_row_each:
            size = min(WARP, _power_of_two_from(length)) if widths and size > 1 else 1
            n_lanes = -(-longest // size)
        elif not program.splits:
            n_lanes = -(-longest // arguments.bk.fusing.lane_rows)
        else:
            least, most = _ROWS_PER_THREAD
            each = min(max(int(count * length) // self._enough_threads, least), most)
            n_lanes = 1 if longest <= _LONGEST_UNSPLIT else -(-longest // (size * each))

        kept = _power_of_two_from(longest / size)
        if not self._rereads or kept > min(_MOST_KEPT_ROWS, _MOST_KEPT_VALUES / self._n_loads):
            kept = 0
        widths = {} if kept or size == 1 else widths
        width, n_threads = max(widths.values()) | 1 if widths else 0, _THREADS
        while n_threads * width > _MOST_STAGED:
            n_threads //= 2
        n_turns = min(
            size,
            _MOST_HANDED_OVER * size // (n_threads * max(1, len(self._handed_over))),
            count * n_lanes * size // self._enough_threads,
        )
        n_turns = 1 if self._one_row_each else 1 << max(0, n_turns.bit_length() - 1)
        return Teams(size, n_threads, n_turns, kept, frozenset(widths), width), n_lanes

    @property
    def _n_loads(self) -> int:
        return max(1, sum(source.n_columns for source in self._sources[-1]))

    def _moving(self, teams: Teams, width: int, count: str, statement: str) -> list[str]:
        """Have a team visit its rows' values in the order of memory. Value `e` is in row `r`."""
        lines = [
            f"int e = member + k * {teams.size}, r = e / {width}",
            f"double *staged = stage + e + r * {teams.stage_width - width}",
            f"if (r < {count} - first) {statement}",
        ]
        return unrolled(
            f"for (int k = 0; k < {width}; k++)", lines, min(width, 2 * _LOADS_IN_FLIGHT)
        )

    def _staged_loads(self, teams: Teams, source: Source, count: str) -> list[str]:
        name, width = source.name, source.n_columns
        place = f"{start_of(source)} + first * {name}_row + e + r * ({name}_row - {width})"
        copying = self._moving(
            teams, width, count, f"*staged = {loaded(name, source.dtype, place)}"
        )
        return [*copying, "__syncwarp()"]

    def _staged_stores(self, teams: Teams, output: Output, count: str) -> list[str]:
        # The output is dense, so the entries past the end of one row are those of the next.
        storing = written(output, "e", "first", "*staged")
        return ["__syncwarp()", *self._moving(teams, len(output.values), count, storing)]

    def _loop(self, teams: Teams, loop: int, code: Statements) -> list[str]:
        program, size = self._program, teams.size
        rows, sums, loads = program.loops[loop], program.sums(loop), program.loads(loop)
        count, before, after, in_stage = row_count(rows), list[str](), list[str](), {}
        for source in (source for source in self._sources[loop] if source.name in teams.staged):
            in_stage = {node.args[1]: node for node in loads if node.args[0] == source}
            code.places |= {node: f"own_row[{k}]" for k, node in in_stage.items()}
            before = self._staged_loads(teams, source, count)
        uses: list[Any] = [([total.args[1]], code.accumulated(total)) for total in sums]
        for output in (output for output in program.outputs if output.loop == loop):
            if output.name in teams.staged and not after:
                # A result takes the place of a staged value, which must have been read by then.
                uses += [
                    ([value, in_stage.get(k)], f"own_row[{k}] = {code.text(value)}")
                    for k, value in enumerate(output.values)
                ]
                after = self._staged_stores(teams, output, count)
            else:
                uses += code.stores([output], "i")
        work = [row_at(rows, "i"), *code.computed(program.inside(loop), uses)]
        guarded = ["Index i = first + member", *before, *block(f"if (i < {count})", work), *after]
        stride = f"(n_lanes * {size})"
        if self._one_row_each:
            # With one row to a thread, a loop would only tempt the compiler to hoist every field.
            return block("", [f"Index first = lane * {size}", *guarded])
        if teams.kept_rows:
            head = f"for (int k = 0; k < {teams.kept_rows}; k++)"
            return unrolled(head, [f"Index first = k * {size}", *guarded])
        if before or after:
            # Every thread of a warp must reach its barriers, so all take the same number of trips.
            head = f"for (Index start = 0; start < {count}; start += {stride})"
            return unrolled(
                head, [f"Index first = start + lane * {size}", *guarded, "__syncwarp()"], 1
            )
        first = f"lane * {size} + member"
        factor = min(_LOADS_IN_FLIGHT // max(1, len(loads)), _MOST_UNROLLED_OPERATIONS // len(work))
        head = f"for (int k = 0, n = ({count} - ({first}) + {stride} - 1) / {stride}; k < n; k++)"
        return unrolled(head, [f"Index i = {first} + k * {stride}", *work], max(1, factor))

    def _kept(self, teams: Teams, code: Statements) -> list[str]:
        """Read a thread's rows into registers, once for both loops."""
        rows, reads = self._program.loops[0], dict[str, str]()
        for node in (*self._program.loads(0), *self._program.loads(1)):
            source, column = node.args[:2]
            reads[name := f"{source.name}_kept{column}"] = in_row(source, column)
            code.places[node] = f"{name}[k]"
        lines = [
            row_at(rows, f"member + k * {teams.size}"),
            *(f"{name}[k] = {value}" for name, value in reads.items()),
        ]
        return [
            *(f"double {name}[{teams.kept_rows}]" for name in reads),
            *unrolled(
                f"for (int k = 0; k < {teams.kept_rows}; k++)",
                block(f"if (member + k * {teams.size} < {row_count(rows)})", lines),
            ),
        ]

    def _over_rows(self, teams: Teams, code: Statements) -> list[str]:
        program = self._program
        lines = self._kept(teams, code) if teams.kept_rows else []
        for loop in range(len(program.loops)):
            lines += (code.defined(node) for node in program.before(loop) if node in self._by_team)
            lines += map(code.started, sums := program.sums(loop))
            lines += self._loop(teams, loop, code)
            lines += (line for total in sums for line in shared_among(total, teams.size))
        return lines

    def body(self, teams: Teams) -> Body:
        """Write the kernel."""
        code, size, n_items = Statements(), teams.size, teams.items_per_block
        n_staged = teams.n_threads * teams.stage_width
        held: dict[Node, str] = {
            node: f"shared[{n_staged + k * n_items} + slot]"
            for k, node in enumerate(self._handed_over if size > 1 else ())
        }
        first = f"blockIdx.x * (Index){n_items}"
        locating = [
            f"Index item = min({first} + slot, n_problems * n_lanes - 1)",
            "Index b = problems_lie_together ? item % n_problems : item / n_lanes",
            "Index lane = problems_lie_together ? item / n_problems : item % n_lanes",
        ]
        finding = [
            "int slot = threadIdx.x",
            f"if (slot >= min(n_problems * n_lanes - {first}, (Index){n_items})) return",
            *locating,
        ]
        over_rows = self._over_rows(teams, code)
        finishing = code.computed(self._by_one, code.stores(self._last, "lane"))
        if size == 1:
            return Body(
                ["const int member = 0", *finding, *over_rows, *finishing], teams.n_threads, 0
            )
        # A team past the end repeats the last item, because its warp needs it for the shuffles.
        each_turn = [
            f"int slot = turn * {teams.n_threads // size} + threadIdx.x / {size}",
            *locating,
            *over_rows,
            *block("if (member == 0)", (f"{at} = {code.text(node)}" for node, at in held.items())),
        ]
        lines = [
            f"int member = threadIdx.x % {size}",
            f"double *own_row = shared + threadIdx.x * {teams.stage_width}",
            f"double *stage = own_row - member * {teams.stage_width}",
            *unrolled(f"for (int turn = 0; turn < {teams.n_turns}; turn++)", each_turn, 1),
        ]
        if finishing:
            lines += [
                "__syncthreads()",
                *finding,
                *map(declared, held, held.values(), strict=True),
                *finishing,
            ]
        return Body(lines, teams.n_threads, n_staged + len(held) * n_items)
