"""Running a function as one kernel, where the backend has a compiler and that pays.

Whether a call is compiled depends only on its shapes and types, never on earlier calls.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Card
from gramfit._fusing.arguments import Arguments, Field
from gramfit._fusing.graph import UntraceableError
from gramfit._fusing.program import Output, ProductOutput, Program
from gramfit._passes.hosted import backend_of_call
from gramfit._passes.records import batch_length, copied, map_fields
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import tree_reduce
from gramfit._types import Array

# What a problem with no rows counts for, when deciding whether a job is worth a kernel.
_ROWS_PER_SOLVE = 16
# With up to this many terms, reading the targets costs more than making the terms for each.
_FEW_TERMS = 5
_REDUCTIONS = {"add": "sum", "minimum": "min", "maximum": "max"}
_FEWEST_LANES_AT_ONCE, _ROOM_PER_LANE = 16, 64


@functools.lru_cache(maxsize=1024)
def _kernel_for(
    function: Callable[..., Any],
    signature: tuple[Any, ...],
    settings: tuple[Any, ...],
    state: str | None,
    target: Any,
) -> Any:
    """Return a kernel, or the reason that there can be none."""
    try:
        program = Program(function, signature, dict(settings), state)
        if isinstance(target, Card):
            from gramfit._fusing.cuda.kernel import CudaKernel

            return CudaKernel(program, target)
        from gramfit._fusing.cpu.kernel import CpuKernel

        return CpuKernel(program, target)
    except UntraceableError as error:
        return str(error)


def _measure(args: tuple[Any, ...], settings: dict[str, Any]) -> tuple[int, int]:
    """Return the number of rows in all the problems of a call, and of terms in each."""
    n_values, width = 0, 0
    for arg in (*args, *settings.values()):
        if isinstance(arg, Rows):
            n_values = max(n_values, arg.n_values)
            width = max(width, arg.x.operand.n_features)
        elif isinstance(arg, Basis):
            width = max(width, arg.n_terms)
    return n_values or batch_length(args[0]) * _ROWS_PER_SOLVE, width


def _joined_lanes(array: Array, op: str, bk: Backend) -> Array:
    """Combine the results (entries, problems, lanes) of several lanes, as a balanced tree."""
    if not bk.on_host and array.shape[-1] > 1:
        return getattr(array, _REDUCTIONS[op])(axis=-1)
    is_new = array.shape[-1] == 1
    while (count := array.shape[-1]) > 1:
        half = array[..., : count // 2]
        getattr(bk.xp, op)(half, array[..., count - count // 2 :], out=half)
        array = array[..., : count - count // 2]
    return array[..., 0] if is_new else array[..., 0].copy()


class _Call:
    """A kernel with its arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        settings: dict[str, Any],
        takes_steps: bool = False,
    ) -> None:
        self.bk = bk = backend_of_call(args, settings)
        width = _measure(args, settings)[1]
        try:
            target = bk.compilation_target()
        except RuntimeError as error:
            raise UntraceableError(str(error)) from None
        if any(isinstance(arg, Rows) and _is_a_matrix_product(arg, width) for arg in args):
            raise UntraceableError("its targets share a design, which makes it a matrix product")
        self.arguments = arguments = Arguments(args, bk)
        state = list(arguments.fields)[-1] if takes_steps else None
        kernel = _kernel_for(function, arguments.signature, tuple(settings.items()), state, target)
        if isinstance(kernel, str):
            raise UntraceableError(kernel)
        self.kernel, self.program = kernel, kernel.program
        self.n_lanes: int = kernel.count_lanes(arguments)
        for field in (field for field in self.program.fields if not field.by_value):
            array = arguments.fields[field.name]
            arguments.bind_entries(field.name, array.reshape(-1, array.shape[-1], 1))

    def _room_for(self, outputs: list[Any], n_lanes: int) -> tuple[Array, list[slice]]:
        """Make one array (entries, problems, lanes or rows), and give each output a part of it."""
        arguments, first = self.arguments, outputs[0]
        if isinstance(first, ProductOutput):
            sizes = [table.n_sums for table in self.kernel.tables]
            shape, order = [arguments.n_problems, n_lanes], (2, 1, 0)
        else:
            sizes = [len(output.values) for output in outputs]
            n_along = n_lanes if first.loop is None else arguments.n_rows
            shape = [arguments.n_problems if first.varies else 1, n_along]
            # Each thread of a CPU writes whole lanes. A GPU reduces along the last axis.
            order = first.symbols.memory_order or ((2, 0, 1) if self.bk.on_host else (0, 1, 2))
        shape.insert(0, sum(sizes))
        stored = self.bk.empty(tuple(shape[axis] for axis in order), first.dtype)
        array = stored.transpose(*map(order.index, range(3)))
        ends = itertools.accumulate(sizes, initial=0)
        parts = list(itertools.starmap(slice, itertools.pairwise(ends)))
        for output, part in zip(outputs, parts, strict=True):
            arguments.bind_entries(output.name, array[part])
        return array, parts

    def _run_lanes(self, lanes: range) -> dict[Any, Array]:
        arguments, bk, program = self.arguments, self.bk, self.program
        # Outputs whose lanes are combined alike share an array, so that one operation serves all.
        alike: dict[Any, list[Any]] = {"products": program.products} if program.products else {}
        for out in program.outputs:
            is_joined = out.reduction and len(lanes) > 1
            alike.setdefault(
                (out.reduction, out.dtype, out.varies) if is_joined else out, []
            ).append(out)
        rooms = [(outputs, *self._room_for(outputs, len(lanes))) for outputs in alike.values()]
        if rooms:
            self.kernel.run(arguments, lanes, self.n_lanes)
        arrays: dict[Any, Array] = {}
        for outputs, array, parts in rooms:
            if reduction := outputs[0].reduction:
                array = _joined_lanes(array, reduction, bk)
            elif outputs[0].loop is None:
                array = array[..., 0]
            arrays |= {output: array[part] for output, part in zip(outputs, parts, strict=True)}
        for rows in arguments.rows:
            if rows.progress:
                done = rows.n_values * lanes.stop // self.n_lanes
                rows.progress.advance(done - rows.n_values * lanes.start // self.n_lanes)
        return arrays

    def run(self) -> Any:
        """Run the kernel, and return the function's result."""
        arguments, bk, program, n_lanes = self.arguments, self.bk, self.program, self.n_lanes
        if n_lanes > 1 and not program.splits:
            raise UntraceableError("its problems are long, and their rows cannot be shared out")
        for rows in arguments.rows:
            if rows.progress:
                rows.progress.expect(rows.n_values)
        step = n_lanes
        if program.products or (bk.on_host and not program.fills):
            # Taking the lanes in rounds bounds the memory of their sums, and lets Ctrl-C through.
            n_sums = _ROOM_PER_LANE + sum(len(out.values) for out in program.outputs)
            n_sums += sum(table.n_sums for table in self.kernel.tables)
            step = max(_FEWEST_LANES_AT_ONCE, bk.tile_elements // (n_sums * arguments.n_problems))
        arrays = tree_reduce(
            (self._run_lanes(range(n_lanes)[k : k + step]) for k in range(0, n_lanes, step)),
            lambda a, b: {
                out: getattr(bk.xp, out.reduction)(a[out], b[out]) if out.reduction else a[out]
                for out in a
            },
        )
        return map_fields(lambda part: self._finished(part, arrays), program.result)

    def _finished(self, part: Any, arrays: dict[Any, Array]) -> Array:
        bk = self.bk
        if isinstance(part, Field):
            return self.arguments.fields[part.name]
        if isinstance(part, ProductOutput):
            places = self.kernel.tables[self.program.products.index(part)].places
            return arrays[part][self.kernel.on_device(places, bk)]
        if isinstance(part, Output):
            array = arrays[part]
            shape = (*part.symbols.shape[:-1], array.shape[1])
            return array if part.loop is not None else array.reshape(shape)
        if part.size and (part == part.flat[0]).all():
            return bk.full(part.shape, part.item(0), part.dtype)
        return bk.from_numpy(part.copy())


def _is_a_matrix_product(rows: Rows, width: int) -> bool:
    """Tell whether many targets share a design, whose terms a kernel would make for each."""
    return (
        rows.n_problems > 1
        and rows.shares_design
        and rows.x.operand.n_features > 0
        and width > _FEW_TERMS
    )


def fused[Result](function: Callable[..., Result], *args: Any, **settings: Any) -> Result | None:
    """Run a function as one kernel, or return None if the portable path should run it.

    Its arguments are `Rows`, records with the batch last, and hashable settings. It has `Rows`
    first, or the keyword `bk`. Each problem's result must follow from that problem alone.
    """
    if not _is_worth_compiling(function, args, settings):
        return None
    try:
        result: Result = _Call(function, args, settings).run()
    except UntraceableError as reason:
        _explain(function, reason)
        return None
    return result


def _is_worth_compiling(
    function: Callable[..., Any], args: tuple[Any, ...], settings: dict[str, Any], n_passes: int = 1
) -> bool:
    if (bk := backend_of_call(args, settings)).fusing is None:
        return False
    n_rows, width = _measure(args, settings)
    if not (is_large := bk.compiles(n_passes * n_rows * (width + 2))):
        _explain(function, "it is too small to gain from that")
    return is_large


def _explain(function: Callable[..., Any], reason: object) -> None:
    if os.environ.get("GRAMFIT_STRICT_JIT") == "1":
        message = f"The step `{function.__name__.strip('_')}` was not compiled: {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def fusable[Result, **Parameters](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Mark a function that `fused` can run. It runs as it is written wherever that declines."""

    @functools.wraps(function)
    def run(*args: Any, **settings: Any) -> Result:
        result = fused(function, *args, **settings)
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
    step: Callable[..., Any], *args: Any, n_steps: int, batch_size: int = 0, **settings: Any
) -> tuple[Array, ...] | None:
    """Repeat a step in one kernel, or return None if the portable path should.

    The state is `args[-1]`, of shape (p, B). A step returns the next state, or a tuple of that and
    some values (B,) to record. Given `Rows`, each step reads the next `batch_size` of them.
    The result is the last state, followed by each record (steps, B).
    """
    bk, state = backend_of_call(args, settings), args[-1]
    n_passes = 1 if batch_size else n_steps
    if not _is_worth_compiling(step, args, settings, n_passes) or batch_size > bk.fusing.lane_rows:
        return None
    try:
        call = _Call(step, args, settings, takes_steps=True)
        if state.shape[-1] < call.arguments.n_problems or call.program.products:
            raise UntraceableError("its problems share a state, or have too many terms")
    except UntraceableError as reason:
        _explain(step, reason)
        return None
    state, (following, *recorded) = copied(state, bk), call.program.outputs
    for name in (call.program.state, following.name):
        call.arguments.bind_entries(name, state[..., None])
    records = [bk.empty((n_steps, state.shape[-1])) for _ in recorded]
    for output, record in zip(recorded, records, strict=True):
        call.arguments.bind_entries(output.name, record.T[None, ...])
    call.kernel.run(call.arguments, range(1), 1, n_steps=int(n_steps), lane_rows=int(batch_size))
    return state, *records
