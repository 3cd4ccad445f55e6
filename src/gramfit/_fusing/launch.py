"""Running a function as one kernel, where the backend has a compiler and that pays."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gramfit._devices import Backend
from gramfit._fusing.arguments import Arguments, Field
from gramfit._fusing.cuda import CudaPrinter
from gramfit._fusing.graph import UntraceableError
from gramfit._fusing.printing import Printer
from gramfit._fusing.program import Output, Program
from gramfit._fusing.python import BLOCK, PythonPrinter
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows, Tile
from gramfit._types import Array

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

_PRINTERS: dict[str, type[Printer]] = {"cuda": CudaPrinter, "python": PythonPrinter}
# What a problem with no rows counts for, when deciding whether a job is worth a kernel.
_ROWS_PER_SOLVE = 16
# A large kernel takes seconds to compile, and on a few threads of a GPU it is slow to run too.
_MOST_SERIAL_OPERATIONS, _FEW_THREADS = 1000, 32
_REDUCTIONS = {"add": "sum", "minimum": "min", "maximum": "max"}


class _Kernel:
    """A program, and its source for each layout of its arguments."""

    def __init__(self, program: Program, language: str) -> None:
        self.program, self._language = program, language
        self._sources: dict[tuple[Any, ...], tuple[str, list[str]]] = {}

    def run(self, values: dict[str, Any], bk: Backend) -> None:
        # Most strides are 0 or 1. As constants they save registers and address arithmetic.
        constants = {n: v for n, v in values.items() if isinstance(v, int) and v in (0, 1)}
        if (layout := tuple(constants.items())) not in self._sources:
            printer = _PRINTERS[self._language](self.program, constants)
            body = printer.body()
            used = set(re.findall(r"\w+", "\n".join(body)))
            known = [printer.let(n, str(v), "int") for n, v in constants.items() if n in used]
            given = {n: v for n, v in values.items() if n in used and n not in constants}
            self._sources[layout] = printer.source(known + body, given), list(given)
        source, names = self._sources[layout]
        n_groups = -(-values["n_problems"] // (BLOCK if self._language == "python" else 1))
        bk.launch(source, [values[name] for name in names], n_groups * values["n_lanes"])


@functools.lru_cache(maxsize=1024)
def _kernel_for(
    function: Callable[..., Any], forms: tuple[Any, ...], settings: tuple[Any, ...], language: str
) -> _Kernel | None:
    try:
        return _Kernel(Program(function, forms, dict(settings)), language)
    except UntraceableError:
        return None


def _backend_of(args: tuple[Any, ...], settings: dict[str, Any]) -> Backend:
    bk: Backend = settings["bk"] if "bk" in settings else args[0].bk
    return bk


class _Call:
    """One launch: its arguments, its kernel and the arrays that it writes."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        settings: dict[str, Any],
        n_steps: int,
    ) -> None:
        self.bk = bk = _backend_of(args, settings)
        self.arguments = arguments = Arguments(args, bk)
        counts = [rows.n_problems for rows in arguments.rows]
        self.n_problems = max(counts + [f.shape[-1] for f in arguments.fields.values() if f.ndim])
        self.n_rows = max((rows.n_rows for rows in arguments.rows), default=0)
        # Targets on one design are a matrix product, whose work a kernel would repeat for each.
        if self.n_problems > 1 and any(
            rows.shares_design and rows.x.operand.n_features for rows in arguments.rows
        ):
            raise UntraceableError
        if self.n_problems * (self.n_rows or n_steps * _ROWS_PER_SOLVE) < bk.fusing.least_rows:
            raise UntraceableError
        kernel = _kernel_for(function, arguments.forms, tuple(settings.items()), bk.fusing.language)
        if kernel is None:
            raise UntraceableError
        self.kernel, self.program = kernel, kernel.program
        n_threads = self.n_problems * (max(1, self.n_rows) if self.program.splits else 1)
        is_large = len(self.program.nodes) > _MOST_SERIAL_OPERATIONS
        if is_large and n_threads < _FEW_THREADS and not bk.on_host:
            raise UntraceableError
        for field in (field for field in self.program.fields if not field.by_value):
            array = arguments.fields[field.name]
            self.bind(field.name, array.reshape(-1, array.shape[-1], 1))

    def bind(self, name: str, array: Array) -> None:
        self.arguments.bind(name, array, "entry", "problem", "along")

    def room_for(self, output: Output, n_lanes: int) -> Array:
        """Make an output (entries, problems, lanes or rows)."""
        n_along = self.n_rows if output.loop is not None else n_lanes if output.reduction else 1
        shape = (len(output.values), self.n_problems if output.varies else 1, n_along)
        order = output.symbols.memory_order or (0, 1, 2)
        stored = self.bk.empty(tuple(shape[axis] for axis in order), output.symbols.dtype)
        self.bind(output.name, array := stored.transpose(*map(order.index, range(3))))
        return array

    def run(self, *, n_lanes: int = 1, n_steps: int = 1, lane_rows: int = 0) -> None:
        # A GPU's lanes take turns at the rows, so that neighbouring threads read neighbours.
        gap = n_lanes if n_steps == 1 and not self.bk.on_host else 1
        self.arguments.values.update(
            n_problems=int(self.n_problems),
            n_lanes=int(n_lanes),
            n_steps=int(n_steps),
            row_gap=int(gap),
            lane_rows=int(lane_rows),
            problems_lie_together=int(self.arguments.problems_lie_together),
        )
        self.kernel.run(self.arguments.values, self.bk)
        for rows in self.arguments.rows:
            if rows.progress:
                rows.progress.expect(rows.n_problems * rows.n_rows)
                rows.progress.advance(rows.n_problems * rows.n_rows)


def fused(function: Callable[..., Result], *args: Any, **settings: Any) -> Result | None:
    """Run a function as one kernel, or return None if the portable path should run it.

    Its arguments are `Rows`, records with the batch last, and hashable settings. It has `Rows`
    first, or the keyword `bk`. Each problem's result must follow from that problem alone.
    """
    try:
        call = _Call(function, args, settings, 1)
    except UntraceableError:
        return None
    bk, program = call.bk, call.program
    if bk.on_host and {"minimum", "maximum"} & {output.reduction for output in program.outputs}:
        # A compiled loop that passes NaN on takes these one value at a time, and NumPy by vectors.
        return None
    lane_rows = 1 if program.fills and program.splits and not bk.on_host else bk.fusing.lane_rows
    n_lanes = max(1, -(-call.n_rows // lane_rows))
    if n_lanes > 1 and not program.splits:
        return None
    arrays = {output: call.room_for(output, n_lanes) for output in program.outputs}
    if arrays:
        call.run(n_lanes=n_lanes)

    def finished(part: Any) -> Array:
        if isinstance(part, Field):
            return call.arguments.fields[part.name]
        if not isinstance(part, Output):
            is_uniform = part.size and (part == part.flat[0]).all()
            return (
                bk.full(part.shape, part.item(0), part.dtype)
                if is_uniform
                else bk.from_numpy(part.copy())
            )
        array = arrays[part]
        if part.loop is not None:
            return array
        if part.reduction and array.shape[-1] > 1:
            array = getattr(bk.xp, _REDUCTIONS[part.reduction])(array, axis=-1)
        return array.reshape(*part.symbols.shape[:-1], array.shape[1])

    result: Result = map_fields(finished, program.result)
    return result


def fusable(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark a function that `fused` can run. It runs as it is written wherever that declines."""

    @functools.wraps(function)
    def run(*args: Any, **settings: Any) -> Result:
        result = (
            None
            if _backend_of(args, settings).fusing is None
            else fused(function, *args, **settings)
        )
        return function(*args, **settings) if result is None else result

    return run


def _for_each_row(rows: Rows, *records: Any, of: Callable[..., Array], **settings: Any) -> Array:
    result = of(rows.bk.tracer.any_row(rows), *records, **settings)
    result.memory_order = (0, 1, 2)
    return result


def fused_on_tile(
    function: Callable[..., Array], tile: Tile, *records: Any, **settings: Any
) -> Array:
    """Call a function that gives values for each row of a tile, as one kernel if that can be."""
    if (bk := settings["bk"]).fusing:
        rows = Rows.of_tile(tile, bk)
        if (result := fused(_for_each_row, rows, *records, of=function, **settings)) is not None:
            return result
    return function(tile, *records, **settings)


def fused_steps(
    step: Callable[..., Array], *args: Any, n_steps: int, batch_size: int = 0, **settings: Any
) -> Array | None:
    """Repeat `args[-1] = step(*args)` in one kernel, or return None if the portable path should.

    That state is (p, B). Given `Rows`, each step reads the next `batch_size` of them, and the
    result is the last state (p, B, 1). Otherwise it is every state: (p, B, steps).
    """
    try:
        call = _Call(step, args, settings, n_steps)
    except UntraceableError:
        return None
    bk, state = call.bk, args[-1]
    if batch_size > bk.fusing.lane_rows or state.shape[-1] < call.n_problems:
        return None
    states = bk.empty((1 if batch_size else 1 + n_steps, *state.shape)).transpose(1, 2, 0)
    states[..., 0] = state
    later = states if batch_size else states[..., 1:]
    call.bind(list(call.arguments.fields)[-1], states)
    call.bind(call.program.outputs[0].name, later)
    call.run(n_steps=n_steps, lane_rows=batch_size)
    return later
