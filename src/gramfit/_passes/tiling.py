"""Passes over the rows: tile by tile, in threads where the backend has them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gramfit._devices import stop_if_abandoned
from gramfit._passes.records import as_index, join, join_classes, map_fields
from gramfit._passes.rows import LONG_SUBSET, Rows, Tile, count_rows
from gramfit._types import Array

# A product with many targets needs this many of them, and of rows, to run at full speed.
_TARGETS_PER_TILE = 512
_FEWEST_ROWS = 64
# Temporaries that are as large as a tile of targets.
_COPIES_OF_TARGETS = 2
_RUNS_PER_THREAD = 4
_SUBSET_SHRINK = 4
_WORTH_A_THREAD = 2**19


def _runs(length: int, size: int) -> list[range]:
    """Cut into nearly equal runs. No length gives one empty run."""
    if length <= size:
        return [range(length)]
    size = -(-length // -(-length // size))
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def tile_grid(
    rows: Rows, width: int, *, shared: bool = False, min_rows: int = 1
) -> tuple[list[range], list[range]]:
    """Return the runs of problems and of rows whose pairs are the tiles.

    Each row needs `width` values of working memory: once if `shared`, otherwise per problem.
    """
    if rows.bk.tracer:
        return [range(1)], [range(1)]
    budget, n_rows = rows.bk.tile_elements, max(rows.n_rows, 1)
    each = (
        (width + _COPIES_OF_TARGETS * rows.n_problems)
        if shared and rows.n_problems > 1
        else width * rows.n_problems
    )
    if n_rows * each > 2 * _WORTH_A_THREAD:
        # A job of few tiles is cut finer, so that every thread gets one.
        budget = min(budget, max(_WORTH_A_THREAD, n_rows * each // rows.bk.thread_count() + each))
    if shared and rows.n_problems > 1:
        most = max(_TARGETS_PER_TILE, 4 * width, budget // (_COPIES_OF_TARGETS * n_rows))
        n_problems = min(rows.n_problems, most)
        floor = max(min_rows, min(_FEWEST_ROWS, budget // width))
        tile_rows = max(floor, budget // (width + _COPIES_OF_TARGETS * n_problems))
    elif rows.subsets is not None and n_rows > LONG_SUBSET:
        # Short runs of many subsets read nearby rows, and seldom reach the padding.
        tile_rows = max(min_rows, LONG_SUBSET, budget // (_SUBSET_SHRINK * width * rows.n_problems))
        n_problems = max(1, budget // (width * tile_rows))
    else:
        tile_rows = max(min_rows, budget // width)
        n_problems = max(1, budget // (width * n_rows))
    return _runs(rows.n_problems, n_problems), _runs(rows.n_rows, tile_rows)


def add_records[Record](a: Record, b: Record) -> Record:
    """Add two records field by field."""
    return map_fields(lambda u, v: u + v, a, b)


def tree_reduce[Record](
    items: Iterable[Record], combine: Callable[[Record, Record], Record]
) -> Record:
    """Combine items as a balanced tree, so that rounding errors grow with the logarithm."""
    pending: list[Record] = []
    for position, item in enumerate(items, start=1):
        pending.append(item)
        # Each trailing zero bit of the count completes one subtree.
        for _ in range((position & -position).bit_length() - 1):
            pending[-2:] = [combine(*pending[-2:])]
    while len(pending) > 1:
        pending[-2:] = [combine(*pending[-2:])]
    return pending[0]


def _visitor[Record](
    rows: Rows, function: Callable[[Tile, range, range], Record]
) -> Callable[[range, range], Record]:
    if rows.progress:
        rows.progress.expect(rows.n_problems * rows.n_rows)

    def visit(problems: range, run: range) -> Record:
        stop_if_abandoned()
        result = function(rows.read(problems, run), problems, run)
        if rows.progress:
            rows.progress.advance(len(problems) * len(run))
        return result

    return visit


def reduce_tiles[Record](
    rows: Rows,
    grid: tuple[Sequence[range], Sequence[range]],
    function: Callable[[Tile, range], Record],
    combine: Callable[[Record, Record], Record] = add_records,
) -> Record:
    """Compute a record for each tile, combine these along the rows, and join the problems."""
    bk = rows.bk
    if tracer := bk.tracer:
        traced: Record = tracer.over_rows(function(tracer.any_row(rows), range(1)), combine)
        return traced
    problem_runs, row_runs = grid
    if (
        rows.subsets
        and len(row_runs) > 1
        and len(classes := rows.subsets.classes(roughly=False)) > 1
    ):
        room = len(problem_runs[0]) * len(row_runs[0])

        def of_like_length(ids: Any) -> Record:
            part, tile_rows = rows.select(ids), max(len(row_runs[0]), room // len(ids))
            own = _runs(len(ids), room // tile_rows), _runs(part.n_rows, tile_rows)
            return reduce_tiles(part, own, lambda t, run: function(t, ids[as_index(run)]), combine)

        return join_classes(bk.map(of_like_length, classes), classes, bk)
    visit = _visitor(rows, lambda tile, problems, _: function(tile, problems))
    if len(problem_runs) == len(row_runs) == 1:
        return visit(problem_runs[0], row_runs[0])

    n_threads = bk.thread_count()
    wanted = 1 if n_threads == 1 else -(-_RUNS_PER_THREAD * n_threads // len(problem_runs))
    n_shares = min(wanted, len(row_runs))
    bounds = [len(row_runs) * share // n_shares for share in range(n_shares + 1)]
    tasks = [
        (problems, row_runs[bounds[share] : bounds[share + 1]])
        for problems in problem_runs
        for share in range(n_shares)
    ]
    partial = bk.map(
        lambda task: tree_reduce((visit(task[0], run) for run in task[1]), combine), tasks
    )
    parts = [
        tree_reduce(partial[start : start + n_shares], combine)
        for start in range(0, len(partial), n_shares)
    ]
    return join(parts, [len(run) for run in problem_runs], bk, same_if_shared=rows.subsets is None)


def over_uploads[Record](
    rows: Rows, function: Callable[[Rows, range], Record], *, min_rows: int = 1
) -> Record:
    """Copy each tile to the device, compute a record of its rows, and add these along the rows."""
    grid = tile_grid(rows, rows.x.operand.n_features + 3, shared=rows.shares_x, min_rows=min_rows)
    return reduce_tiles(rows, grid, lambda tile, ids: function(Rows.of_tile(tile, rows.bk), ids))


def count_present(rows: Rows) -> Array:
    """Count each problem's rows: (B,)."""
    if not rows.weighted:
        return rows.bk.full((1,), rows.n_rows, rows.bk.int_dtype)
    grid = tile_grid(rows, rows.x.operand.n_features + 2, shared=rows.shares_x)
    return reduce_tiles(rows, grid, lambda tile, _: count_rows(tile, rows.bk))


def fill_tiles(
    rows: Rows,
    grid: tuple[Sequence[range], Sequence[range]],
    function: Callable[[Tile, range, range, Array], Array],
    n_outputs: int,
    dtype: Any,
    order: tuple[int, int, int] = (0, 1, 2),
) -> Array:
    """Make an array (outputs, problems, rows), whose axes lie in memory in `order`.

    `function(tile, problems, run, out)` fills and returns the part `out`.
    """
    bk, xp = rows.bk, rows.bk.xp
    problem_runs, row_runs = grid
    if bk.tracer:
        out = bk.empty((n_outputs, 1, 1), dtype)
        traced = function(bk.tracer.any_row(rows), range(1), range(1), out)
        traced.memory_order = order
        return traced
    shape = (n_outputs, rows.n_problems, rows.n_rows)
    if not all(shape):
        return bk.empty(shape, dtype)

    if not bk.mutable:
        visit = _visitor(
            rows,
            lambda tile, p, run: function(
                tile, p, run, bk.empty((n_outputs, len(p), len(run)), dtype)
            ),
        )
        strips = [xp.concat([visit(p, run) for run in row_runs], axis=2) for p in problem_runs]
        return xp.concat(strips, axis=1)

    stored = bk.empty(tuple(shape[axis] for axis in order), dtype)
    out = xp.permute_dims(stored, tuple(order.index(axis) for axis in range(3)))
    visit = _visitor(
        rows,
        lambda tile, p, run: function(tile, p, run, out[:, p.start : p.stop, run.start : run.stop]),
    )
    tiles = [(p, run) for p in problem_runs for run in row_runs]
    # Threads that wrote neighbouring tiles would each fault in the same huge pages.
    shares = _runs(len(tiles), -(-len(tiles) // bk.thread_count()))
    bk.map(lambda share: [visit(*tiles[k]) for k in share], shares)
    return out


def write_tiles(
    rows: Rows,
    grid: tuple[Sequence[range], Sequence[range]],
    function: Callable[[Tile, range, range], Array],
    n_outputs: int,
    dtype: Any,
) -> Array:
    """Collect what `function(tile, problems, run)` returns, as (outputs, problems, rows)."""
    bk = rows.bk

    def fill(tile: Tile, problems: range, run: range, out: Array) -> Array:
        return bk.put(out, ..., bk.xp.astype(function(tile, problems, run), dtype, copy=False))

    return fill_tiles(rows, grid, fill, n_outputs, dtype)
