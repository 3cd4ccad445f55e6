"""Finding NaN and infinity in the rows. The fast path only comes here when its sums are spoilt."""

import numpy as np

from gramfit._devices import Backend
from gramfit._fusing.launch import fusable
from gramfit._passes.operand import Operand, View
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._types import Array


class NotFiniteError(ValueError):
    """A row that counts holds NaN or infinity, or has a negative weight."""

    def __init__(self, message: str, is_gap: bool = False) -> None:
        super().__init__(message)
        self.is_gap = is_gap


def _invalid_rows(tile: Tile, bk: Backend) -> Array:
    xp = bk.xp
    valid = xp.all(xp.isfinite(tile.x), axis=0) & xp.isfinite(tile.y)
    if tile.w is not None:
        valid = (valid & xp.isfinite(tile.w)) | (tile.w == 0)
    return ~valid


def _describe(rows: Rows, row: int) -> NotFiniteError:
    """Word the error for one invalid row of a single problem."""
    for view in (rows.w, rows.x, rows.y):
        if view is None:
            continue
        values = rows.bk.to_numpy(view.read(range(1), slice(row, row + 1), rows.bk)).ravel()
        invalid = ~np.isfinite(values) | ((values < 0) & (view is rows.w))
        if invalid.any():
            break
    assert view is not None
    operand, column = view.operand, int(np.argmax(invalid))
    value = values[column]
    problem = [int(i) for i in np.unravel_index(view.ids[0], operand.batch)]
    # With groups, operands have one more axis, which is of no interest here.
    problem = problem[: len(problem) - (rows.subsets is not None)]
    for axis, start in zip(reversed(range(len(problem))), rows.origin[-2::-1], strict=False):
        problem[axis] += start
    place = f"row {rows.origin[-1] + row}"
    if operand.has_features or operand.batch_ends_in_columns:
        column = column if operand.has_features else problem.pop()
        place += f", column {operand.column_names[column] if operand.column_names else column!r}"
    if problem:
        place += f" of problem {tuple(problem)}"
    if np.isnan(value):
        found, mend = "NaN", 'Fill it or drop that row, as missing="omit" does in a fit.'
    elif np.isinf(value):
        found, mend = f"infinity ({value})", "Replace it, or mask that row."
    else:
        found, mend = f"the negative value {value}", "Weights must be 0 or more."
    return NotFiniteError(f"`{operand.name}` holds {found} at {place}. {mend}", found == "NaN")


@fusable
def _count_invalid(rows: Rows) -> Array:
    bk = rows.bk
    grid = tile_grid(rows, rows.x.operand.n_features + 2, shared=rows.shares_x)
    return reduce_tiles(
        rows, grid, lambda t, _: bk.xp.sum(bk.floats(_invalid_rows(t, bk)), axis=-1)
    )


def check_finite(rows: Rows) -> None:
    """Raise for the first invalid row that counts, if there is one."""
    bk = rows.bk
    width = rows.x.operand.n_features + 2
    for ids in rows.classes():
        part = rows.select(ids)
        if bk.any_true(counts := _count_invalid(part)):
            problem = np.flatnonzero(bk.to_numpy(counts))[0]
            one = part.select(range(problem, problem + 1))
            for run in tile_grid(one, width)[1]:
                for offset in np.flatnonzero(
                    bk.to_numpy(_invalid_rows(one.read(range(1), run), bk))
                ):
                    row = run.start + int(offset)
                    if one.subsets is not None:
                        row = int(one.subsets.order[one.subsets.starts[0] + row])
                    raise _describe(one, row)


def check_if_spoilt(rows: Rows, sums: Array) -> None:
    """Search the rows only if some sums over them are not finite."""
    if rows.bk.any_true(~rows.bk.xp.isfinite(sums)):
        check_finite(rows)


@fusable
def _totals(rows: Rows) -> Array:
    bk, operand = rows.bk, rows.x.operand
    grid = tile_grid(rows, 1 + operand.n_features, shared=not operand.has_features)
    return reduce_tiles(rows, grid, lambda tile, _: bk.xp.sum(bk.floats(tile.x), axis=-1))


def holds_nan(operand: Operand) -> bool:
    """Tell whether an operand may hold NaN, looking where it lives."""
    bk = operand.source
    whole = Rows(bk, operand.count, operand.n_rows, View.broadcast(operand, operand.batch))
    # Gaps are usually everywhere, so a sample saves the pass.
    some = whole.select(np.arange(0, operand.count, operand.count // 1024 | 1)).sample(16)
    with bk.scope(0):
        return any(bk.any_true(bk.xp.any(bk.xp.isnan(_totals(rows)))) for rows in (some, whole))
